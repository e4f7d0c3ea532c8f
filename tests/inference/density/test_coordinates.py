"""The coordinate transforms cover each parameter's whole support, which a correct Jacobian does not imply."""

import numpy as np
import pytest
from density_checks import build_target, draw_position
from design_helpers import make_design
from random_models import STRUCTURES, build_random_design
from small_studies import simulate_growth_data

from longwise.design.priors.resolution import resolve_priors
from longwise.model.parameters import list_parameters


@pytest.mark.parametrize(
    ("right_side", "priors", "kind", "expected_bounds"),
    [
        ("0 + x", {"coefficients": "uniform(lower=-3, upper=0.5)"}, "coefficient", (-3, 0.5)),
        ("x", {"coefficients.x": "exponential(rate=1)"}, "coefficient", (0, np.inf)),
        ("(1 | id)", {}, "sd", (0, np.inf)),
        ("(1 | id)", {"id.precision": "uniform(lower=4, upper=25)"}, "sd", (0.2, 0.5)),
        ("(1 + x | id)", {"id.sd": "half_normal(sd=1)"}, "correlation", (-1, 1)),
        ("ar1(t | id)", {}, "autocorrelation", (-1, 1)),
        ("ar1(t | id)", {"ar1.autocorrelation": "beta(a=2, b=2)"}, "autocorrelation", (0, 1)),
        (
            "car1(s | id)",
            {"car1.autocorrelation": "uniform(lower=0.1, upper=0.9)"},
            "autocorrelation",
            (0.1, 0.9),
        ),
        ("car1(w | id)", {}, "autocorrelation", (0, 1)),
        (
            "car1(w | id)",
            {"car1.autocorrelation": "uniform(lower=0.3, upper=0.8)"},
            "autocorrelation",
            (0.3, 0.8),
        ),
    ],
)
def test_coordinates_cover_parameter_support(right_side, priors, kind, expected_bounds):
    design = make_design(
        f"count ~ {right_side}",
        simulate_growth_data(6).assign(w=lambda rows: 1.5 * rows["t"], s=lambda rows: 1e6 * rows["t"]),
        family="poisson",
    )
    target = build_target(design, resolve_priors(design, priors))
    parameter_index = max(i for i, parameter in enumerate(list_parameters(design)) if parameter.kind == kind)
    extreme_positions = (1e7 if kind == "coefficient" else 25) * np.eye(len(target.active_mask))[
        : len(target.coordinate_kinds)
    ]
    extreme_values = [
        target.compute_reported_values(position)[parameter_index]
        for position in (*extreme_positions, *-extreme_positions)
    ]
    np.testing.assert_allclose(
        np.minimum([min(extreme_values), max(extreme_values)], 1e6),
        np.minimum(expected_bounds, 1e6),
        atol=1e-5,
    )


@pytest.mark.parametrize("name", ["the trial's shape", "crossed slopes", "deep nesting, gaussian"])
def test_gradient_is_accurate_as_variances_approach_zero(name):
    """Near sd = 0 the likelihood is constant, so the gradient in log sd is that of the log Jacobian, 1."""
    rng = np.random.default_rng(1)
    design = build_random_design(STRUCTURES[name], rng)
    target = build_target(design, resolve_priors(design, {}))
    position, gradient = draw_position(target, rng), np.zeros(len(target.active_mask))
    sd_indices = [i for i, kind in enumerate(target.coordinate_kinds) if kind.endswith(" sd")]
    position[sd_indices] = -30
    assert np.isfinite(target.evaluate_log_density(position, gradient))
    assert len(sd_indices) > 1
    np.testing.assert_allclose(gradient[sd_indices], 1, atol=1e-8)


@pytest.mark.parametrize("coordinate", [-8, 0, 3])
def test_default_car1_posterior_is_invariant_to_time_unit(coordinate):
    """With gaps of 0.002, a weak autocorrelation per unit of time underflows to 0."""
    gradients = []
    for time_unit in 1, 0.002:
        rows = simulate_growth_data(6).assign(
            w=lambda frame, time_unit=time_unit: time_unit * frame["t"].rank(method="dense")
        )
        design = make_design("count ~ car1(w | id)", rows, family="poisson")
        target = build_target(design, resolve_priors(design, {}))
        position, gradient = np.zeros((2, len(target.active_mask)))
        position[target.coordinate_kinds.index("autocorrelation")] = coordinate
        assert np.isfinite(target.evaluate_log_density(position, gradient))
        gradients.append(gradient)
    np.testing.assert_allclose(*gradients, atol=1e-8)


@pytest.mark.parametrize("gap", [1, 12, 365, 100_000])
def test_initial_ar1_correlation_over_median_gap_is_one_half(gap):
    rows = simulate_growth_data(6)
    rows["w"] = gap * rows["t"].rank(method="dense") + (np.arange(len(rows)) == 1)
    design = make_design("count ~ ar1(w | id)", rows, family="poisson")
    target = build_target(design, resolve_priors(design, {}))
    parameter_index = [parameter.kind for parameter in list_parameters(design)].index("autocorrelation")
    assert (
        0.45
        < target.compute_reported_values(np.zeros(len(target.active_mask)))[parameter_index] ** gap
        < 0.55
    )
