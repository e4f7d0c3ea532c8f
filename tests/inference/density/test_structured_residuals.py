"""Both evaluations of a residual structure, by patterns and by the split, equal the dense reference."""

import numpy as np
import pandas as pd
import pytest
import reference_density
from density_checks import assert_equals_reference
from design_helpers import make_design
from random_models import list_covariance_priors, simulate_ragged_panel

from longwise.design.priors.draws import draw_values
from longwise.design.priors.resolution import resolve_priors
from longwise.errors import ModelError
from longwise.inference.conditional.likelihood import SubjectLikelihood
from longwise.model.covariance import STRUCTURES

POISSON_OUTCOME = {"formula": "c ~ x + (1 | id)", "family": "poisson"}


def make_visit_data(rng, subjects=9):
    data = simulate_ragged_panel(rng, subjects)
    return data[data["repeat"] == 0].reset_index(drop=True)


def make_outcome(name, right_side="x + offset(w)", by="", column="y"):
    time = "time" if name == "car1" else "t"
    return {"formula": f"{column} ~ {right_side}", "residual": f"{name}({time} | id{by and f', by={by}'})"}


def check_outcomes(outcomes, prior_texts=None, *, use_patterns, data=None):
    rng = np.random.default_rng(1)
    design = make_design({"outcome": outcomes}, make_visit_data(rng) if data is None else data)
    priors = resolve_priors(design, prior_texts or {})
    return assert_equals_reference(design, priors, rng, allow_compression=use_patterns).density


@pytest.mark.parametrize("use_patterns", [True, False])
@pytest.mark.parametrize("by", ["", "site"])
@pytest.mark.parametrize("name", STRUCTURES)
def test_each_structure_matches_reference(name, by, use_patterns):
    density = check_outcomes([make_outcome(name, by=by)], use_patterns=use_patterns)
    assert bool(density.patterns) == use_patterns


@pytest.mark.parametrize(
    "outcomes",
    [
        [make_outcome("us", "x + (1 | clinic)", by="site")],
        [make_outcome("toeph", "x + (1 | rater)")],
        [make_outcome("ar1h", "x + (1 | site) + (1 + I(id > 3) | clinic)"), POISSON_OUTCOME],
        [make_outcome("us", "x + (1 | clinic)"), POISSON_OUTCOME | {"formula": "c ~ (1 | clinic)"}],
        [make_outcome("car1", "x + (1 + t | id)")],
        [make_outcome("ar1", "x + (1 | id)"), POISSON_OUTCOME],
        [make_outcome("adh", "shared(x)"), POISSON_OUTCOME | {"formula": "c ~ shared(x) + ar1(t | id)"}],
        [make_outcome("csh", "1 + (1 | site)"), make_outcome("us", "patchy + (1 | site)", column="y2")],
        [make_outcome("us"), make_outcome("cs", column="y2"), {"formula": "y3 ~ patchy + (1 | id)"}],
        [make_outcome("cs", "1 + ar1(t | id)")],
    ],
    ids=lambda outcomes: ", ".join(outcome["formula"] for outcome in outcomes),
)
def test_structure_with_groups_and_other_outcomes_matches_reference(outcomes):
    check_outcomes(outcomes, use_patterns=True)


def test_each_prior_of_unstructured_covariance_matches_reference():
    rng = np.random.default_rng(2)
    data = make_visit_data(rng).query("t < 3")
    for prior_texts in list_covariance_priors(rng, "residual", [range(3)]):
        check_outcomes([make_outcome("us", by="site")], prior_texts, use_patterns=True, data=data)


@pytest.mark.parametrize(
    ("name", "prior_texts"),
    [
        ("csh", {"residual.correlation": "normal(mean=0.3, sd=0.4)", "residual.sd.t[0]": "fixed(value=2)"}),
        ("ad", {"residual.correlation": "beta(a=2, b=3)", "residual.precision": "gamma(shape=2, rate=1)"}),
        ("toep", {"residual.autocorrelation.lag[2]": "fixed(value=0)"}),
        ("ar1", {"residual.autocorrelation": "fixed(value=-0.4)", "residual.sd": "fixed(value=1.5)"}),
        ("car1", {"residual.autocorrelation": "uniform(lower=0.2, upper=0.9)"}),
    ],
)
@pytest.mark.parametrize("use_patterns", [True, False])
def test_stated_scalar_priors_match_reference(name, prior_texts, use_patterns):
    check_outcomes([make_outcome(name)], prior_texts, use_patterns=use_patterns)


@pytest.mark.parametrize("right_side", ["factor(t) * site + baseline", "t + x"])
def test_compressed_patterns_match_reference(right_side):
    rng, subject_count = np.random.default_rng(3), 150
    subject, t = np.divmod(np.arange(3 * subject_count), 3)
    data = pd.DataFrame({"id": subject, "t": t, "site": subject % 2, "x": rng.normal(size=len(t))})
    data["baseline"] = rng.normal(2000, 5, subject_count)[subject]
    data["y"] = np.where(rng.random(len(t)) < 0.15, np.nan, rng.normal(50, 2, len(t)))
    density = check_outcomes([make_outcome("us", right_side, by="site")], use_patterns=True, data=data)
    assert sum(len(lane.data) for lane in density.patterns[0]._lanes) < subject_count * 2 / 3


@pytest.mark.parametrize("outcome", [make_outcome("us", by="site"), make_outcome("car1", "x + (1 | id)")])
def test_subject_likelihoods_sum_to_marginal_likelihood(outcome):
    rng = np.random.default_rng(4)
    data = make_visit_data(rng)
    design = make_design({"outcome": [outcome]}, data)
    priors = resolve_priors(design, {"residual.sd": "uniform(lower=1, upper=3)"})
    values, likelihood = (
        draw_values(design, priors, rng),
        SubjectLikelihood(design, priors, data["id"].to_numpy()),
    )
    likelihood.set_globals(values, {})
    expected = reference_density.compute_log_marginal_likelihood(design, values)
    assert likelihood.draw_log_weights(rng, 1).sum() == pytest.approx(expected, rel=1e-8)


def test_structure_that_crosses_a_process_is_rejected():
    rng = np.random.default_rng(5)
    outcome = {"formula": "y ~ ar1(t | rater)", "residual": "cs(t | id)"}
    with pytest.raises(ModelError, match="must be nested"):
        check_outcomes([outcome], use_patterns=True, data=make_visit_data(rng))
