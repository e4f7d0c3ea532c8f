"""The Kalman filter over patterns equals the dense reference density, and its gradient equals finite differences."""

import math

import numpy as np
import pandas as pd
import pytest
from cross_lag_data import simulate_diary
from density_checks import assert_equals_reference, build_target, draw_position, evaluate_log_density
from design_helpers import make_design
from random_models import simulate_ragged_panel

from longwise.design.priors.resolution import resolve_priors
from longwise.inference.density.marginal import likelihood


@pytest.fixture
def forced_filter(monkeypatch):
    monkeypatch.setattr(likelihood, "_count_tree_operations", lambda *_: math.inf)


def check_filter(outcomes, data, **model_keys):
    outcomes = [{"formula": outcome} if isinstance(outcome, str) else outcome for outcome in outcomes]
    design = make_design({"outcome": outcomes, **model_keys}, data)
    target = assert_equals_reference(
        design, resolve_priors(design, {}), np.random.default_rng(1), allow_compression=True
    )
    return target.density.marginal.layout


def simulate_visits(subject_count, visit_count, outcome_count, missing_rate=0.0):
    rng = np.random.default_rng(0)
    subject, t = np.divmod(np.arange(subject_count * visit_count), visit_count)
    data = pd.DataFrame({"id": subject, "t": t, "arm": subject % 2, "x": rng.normal(size=len(t))})
    for index in range(outcome_count):
        y = rng.normal(size=subject_count)[subject] + rng.normal(size=len(t))
        data[f"y{index}"] = np.where(rng.random(len(t)) < missing_rate, np.nan, y)
    return data.sample(frac=1, random_state=0)


@pytest.mark.usefixtures("forced_filter")
@pytest.mark.parametrize(
    "outcomes",
    [
        ["y ~ x + offset(w)"],
        ["y ~ 0 + (1 | id)"],
        ["y ~ x + (0 + I(t > 0) | id)"],
        ["y ~ x + (1 | site) + (1 + t | id) + (1 | id:t)"],
        ["y ~ x + ar1(t | id)", "y2 ~ patchy + ar1(t | id)", "y3 ~ x"],
        ["y ~ shared(x) + (1 | site) + (1 | id) + car1(time | id)", "y2 ~ shared(x) + (1 + x | id)"],
        ["y ~ ar1(t | id) + car1(t | id)"],
        ["y ~ s(x) + (1 | id)"],
        [{"formula": "y ~ x + (1 | id)", "known_sd": "sd"}],
        [{"formula": "sd ~ x + (1 + t | id)", "family": "log_normal"}],
    ],
    ids=str,
)
def test_ragged_panel_matches_reference(outcomes):
    rng = np.random.default_rng(2)
    data = simulate_ragged_panel(rng, 7)
    check_filter(outcomes, data.assign(sd=rng.uniform(0.5, 2, len(data))))


@pytest.mark.usefixtures("forced_filter")
@pytest.mark.parametrize("groups", ["", "+ (1 | id)", "+ (1 + x | id) + ar1(t | id)"])
def test_correlated_residuals_match_reference(groups):
    data = simulate_visits(6, 4, 3, missing_rate=0.2)
    check_filter([f"y{index} ~ x {groups}" for index in range(3)], data, correlated_residuals=True)


@pytest.mark.usefixtures("forced_filter")
@pytest.mark.parametrize(
    ("right_side", "residual"),
    [
        ("(1 | id)", "ar1h(t | id, by=arm)"),
        ("(1 + t | id)", "car1(x | id)"),
        ("(1 + x | id)", "toep(t | id:period)"),
    ],
)
def test_residual_structure_with_subject_effects_matches_reference(right_side, residual):
    data = simulate_visits(6, 6, 1, missing_rate=0.2)
    data["period"] = data["t"] // 3
    check_filter([{"formula": f"y0 ~ x + {right_side}", "residual": residual}], data)


@pytest.mark.usefixtures("forced_filter")
@pytest.mark.parametrize(
    "process", ["var1(t | id)", "var1(t | id:day)", "var1(t | id, by=arm)", "var1(t | id) + ar1(t | id)"]
)
def test_latent_cross_lags_match_reference(process):
    rng = np.random.default_rng(0)
    data = simulate_diary(rng, 4, 8, missing_rate=0.2)
    data = data.assign(day=data["t"] // 4)[rng.random(len(data)) < 0.8]
    check_filter([f"{name} ~ x + (1 | id) + {process}" for name in "yw"], data)


@pytest.mark.usefixtures("forced_filter")
@pytest.mark.parametrize("missing_rate", [0, 0.1])
@pytest.mark.parametrize(
    ("right_side", "outcome_count", "keys"),
    [
        ("t * arm + (1 | id) + ar1(t | id)", 2, {}),
        ("x + (1 | id)", 5, {}),
        ("x + (1 | id) + ar1(t | id)", 1, {"weights": "count"}),
        ("x + (1 | id)", 1, {"weights": "count"}),
    ],
)
def test_shared_patterns_equal_the_tree(right_side, outcome_count, keys, missing_rate):
    """These data are too large for the reference's Jacobians. The tree's passes are held to it on smaller ones."""
    data = simulate_visits(300, 4, outcome_count, missing_rate).assign(count=lambda data: 1 + data["id"] % 3)
    outcomes = [{"formula": f"y{index} ~ {right_side}", **keys} for index in range(outcome_count)]
    design = make_design({"outcome": outcomes}, data)
    tree, filtered = (
        build_target(design, resolve_priors(design, {}), allow_compression=flag) for flag in (False, True)
    )
    position = draw_position(tree, np.random.default_rng(1))
    expected_gradient, gradient = np.zeros((2, len(position)))
    expected = tree.evaluate_log_density(position, expected_gradient)
    assert filtered.evaluate_log_density(position, gradient) == pytest.approx(expected, rel=1e-11)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-8, atol=1e-8)


def test_cost_does_not_grow_with_subjects_of_one_design():
    outcome = {"formula": "y0 ~ t * arm + (1 | id) + ar1(t | id)"}
    designs = (make_design({"outcome": [outcome]}, simulate_visits(count, 5, 1)) for count in (100, 1000))
    small, large = (
        build_target(design, resolve_priors(design, {}), allow_compression=True) for design in designs
    )
    assert small.gradient_cost == large.gradient_cost


def test_tree_is_chosen_for_few_large_roots():
    data = simulate_visits(400, 3, 1).assign(site=lambda data: data["id"] % 2)
    design = make_design({"outcome": [{"formula": "y0 ~ x + (1 | site) + (1 | id)"}]}, data)
    assert build_target(design, resolve_priors(design, {}), allow_compression=True).density.marginal is None


@pytest.mark.parametrize("subject_sd", [1e3, 1e7])
def test_large_variance_ratio_loses_no_accuracy(subject_sd):
    data, rng = simulate_visits(40, 6, 1), np.random.default_rng(1)
    data["y0"] += rng.normal(0, subject_sd, 40)[data["id"]]
    design = make_design({"outcome": [{"formula": "y0 ~ (1 | id) + ar1(t | id)"}]}, data)
    priors = resolve_priors(design, {"residual.sd": "fixed(value=1)", "ar1.sd": "fixed(value=1)"})
    tree, chosen = (build_target(design, priors, allow_compression=flag) for flag in (False, True))
    assert bool(chosen.density.marginal) == (subject_sd == 1e3)
    position = draw_position(tree, rng)
    assert evaluate_log_density(chosen, position) == pytest.approx(
        evaluate_log_density(tree, position), abs=1e-6
    )


def test_tree_layout_is_built_on_first_read_of_effects_and_changes_no_density():
    design = make_design("y0 ~ t * arm + (1 | id)", simulate_visits(40, 5, 1))
    target = build_target(design, resolve_priors(design, {}), allow_compression=True)
    rng = np.random.default_rng(1)
    position = draw_position(target, rng)
    expected = evaluate_log_density(target, position)
    assert "layout" not in vars(target.density)
    assert target.compute_effects(position, rng)["id"].shape == (40, 1)
    assert evaluate_log_density(target, position) == expected
