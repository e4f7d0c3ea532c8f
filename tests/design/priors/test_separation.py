import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

from longwise.design.build import build_design, load_tables
from longwise.design.priors.recession_cone import find_recession_cone
from longwise.design.priors.resolution import resolve_priors
from longwise.spec import load_model_spec

ROWS = pd.DataFrame(
    {
        "id": np.repeat([f"p{index}" for index in range(20)], 2),
        "visit": ["early", "late"] * 20,
        "arm": np.repeat(["active", "placebo"], 20),
        "x": np.random.default_rng(0).normal(size=40),
        "n": 3,
    }
)
BINARY, COUNTS = [0, 1, 1, 0, 0] * 4, [0, 1, 2, 3, 0] * 4


def find_unbounded_terms(formula, y, **keys):
    """Return the terms that only the prior bounds, and the warnings as one text."""
    model = load_model_spec(formula, **keys)
    design = build_design(model, load_tables(model, ROWS.assign(y=y)))
    priors = resolve_priors(design, model.flatten_priors())
    direction = priors.separation.direction if priors.separation else []
    terms = [
        f"{coefficient.group} {coefficient.term}".strip()
        for coefficient, step in zip(design.coefficients, direction, strict=False)
        if step
    ]
    return terms, " ".join(priors.warnings)


@pytest.mark.parametrize(
    ("y", "keys", "expected"),
    [
        (BINARY + [0] * 20, {"family": "bernoulli"}, "no events"),
        (BINARY + [1] * 20, {"family": "bernoulli"}, "only events"),
        (COUNTS + [3] * 20, {"family": "binomial", "trials": "n"}, "only events"),
        (COUNTS + [0] * 20, {"family": "poisson"}, "no events"),
        (COUNTS + [0] * 20, {"family": "negative_binomial"}, "no events"),
        (COUNTS + [0] * 20, {"family": "zero_inflated_poisson"}, "no events"),
        (COUNTS + [3] * 20, {"family": "ordinal"}, "only the category 3"),
        (COUNTS + [0] * 20, {"family": "gaussian", "censor_below": 0}, "only censored values"),
        ([1, 2] * 10 + [1] * 20, {"family": "poisson", "truncate_below": 1}, "only the extreme count"),
    ],
)
def test_separated_arm_is_named(y, keys, expected):
    terms, warnings = find_unbounded_terms("y ~ arm + x + (1 | id)", y, **keys)
    assert terms == ["arm[placebo]"]
    assert f"y: {expected} at arm = placebo (20 rows)." in warnings


@pytest.mark.parametrize("family", ["bernoulli", "poisson", "ordinal", "hurdle_poisson"])
def test_overlapping_data_have_no_separation(family):
    y = (BINARY if family == "bernoulli" else COUNTS) * 2
    assert find_unbounded_terms("y ~ arm * visit + x", y, family=family) == ([], "")


def test_separated_reference_level_involves_intercept():
    terms, _ = find_unbounded_terms("y ~ arm + x", [0] * 20 + BINARY, family="bernoulli")
    assert terms == ["Intercept", "arm[placebo]"]


def test_empty_cell_is_separated_only_with_interaction():
    y = BINARY + [1, 0, 0, 0] * 5
    assert find_unbounded_terms("y ~ arm + visit", y, family="bernoulli") == ([], "")
    terms, warnings = find_unbounded_terms("y ~ arm * visit", y, family="bernoulli")
    assert terms == ["arm[placebo]:visit[late]"]
    assert "no events at arm = placebo and visit = late (10 rows)" in warnings


def test_zero_part_without_zeros_is_separated():
    terms, warnings = find_unbounded_terms(
        "y ~ arm", COUNTS + [1, 2] * 10, family="hurdle_poisson", zero="arm"
    )
    assert terms == ["zero arm[placebo]"]
    assert "no zeros at arm = placebo" in warnings


def test_complete_separation_by_continuous_covariate():
    terms, warnings = find_unbounded_terms("y ~ I(2000 + x)", 1 * (ROWS["x"] > 0.2), family="bernoulli")
    assert len(terms) == 2
    assert "40 rows predicted perfectly by x" in warnings


def test_fixed_coefficient_is_not_separated():
    priors = {"coefficients.arm": "fixed(value=-1)"}
    assert find_unbounded_terms("y ~ arm", BINARY + [0] * 20, family="bernoulli", priors=priors) == ([], "")


def test_empty_end_category_leaves_coefficients_bounded():
    terms, warnings = find_unbounded_terms("y ~ arm", COUNTS * 2, family="ordinal", levels=[0, 1, 2, 3, 4])
    assert not terms
    assert "no row has the category 4" in warnings
    assert "separation" not in warnings


def test_warning_omits_subject_ids():
    _, warnings = find_unbounded_terms("y ~ id", [1, 2] * 19 + [0, 0], family="poisson", subject="id")
    assert "2 rows predicted perfectly by id" in warnings
    assert "p19" not in warnings


@pytest.mark.parametrize("seed", range(60))
def test_strict_rows_match_dense_linear_programme(seed):
    """The reference maximises sum(t) subject to rows @ d >= t and 0 <= t <= 1, with d free."""
    rng = np.random.default_rng(seed)
    row_count, equality_count = rng.integers(8, 70), rng.integers(0, 3)
    levels = np.eye(4)[rng.integers(0, 4, row_count)]
    x = np.column_stack([levels, rng.normal(size=row_count), rng.integers(0, 2, row_count)])
    signs = np.sign(rng.logistic(x @ rng.normal(0, 2, 6)))
    rows, equalities = signs[:, None] * x, x[:equality_count]
    reference = linprog(
        np.append(np.zeros(6), -np.ones(row_count)),
        np.hstack([-rows, np.eye(row_count)]),
        np.zeros(row_count),
        np.hstack([equalities, np.zeros((equality_count, row_count))]),
        np.zeros(equality_count),
        [(None, None)] * 6 + [(0, 1)] * row_count,
    )
    is_strict, direction = find_recession_cone(rows, equalities)
    np.testing.assert_array_equal(is_strict, reference.x[6:] > 0.5)
    assert (rows[is_strict] @ direction > 0).all()
    np.testing.assert_allclose(rows[~is_strict] @ direction, 0, atol=1e-7 * np.abs(direction).max())
