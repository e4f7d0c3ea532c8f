"""Processes with cross-lags, and several processes on one series, against the dense reference density."""

from dataclasses import replace

import density_checks
import numpy as np
import pandas as pd
import pytest
import reference_density
from cross_lag_data import make_residual_model, simulate_diary

from longwise.api.fitting import load_and_prepare_model
from longwise.inference.density.model_density import ModelDensity
from longwise.inference.density.target import DensityTarget
from longwise.inference.density.transitions import estimate_start_diagonal
from longwise.inference.hmc import initialization
from longwise.inference.hmc.kernel import HMCKernel
from longwise.model.parameters import unflatten_values

STATED_PRIORS = {
    "var1.transition": "uniform(lower=-0.6, upper=0.9)",
    "var1.transition.y.count": "fixed(value=0.1)",
    "var1.innovation": "inverse_wishart(df=5, scale=2)",
}


def make_irregular_diary(subject_count=4):
    rng = np.random.default_rng(0)
    data = simulate_diary(rng, subject_count, 9, missing_rate=0.2)
    data = data.assign(w=30 * data["w"] + 500, count=rng.poisson(3, len(data)), day=data["t"] // 5)
    return data[rng.random(len(data)) < 0.7]


@pytest.mark.parametrize(
    ("right_sides", "priors"),
    [
        ({"y": "var1(t | id)", "w": "var1(t | id)"}, {}),
        ({"y": "x + (1 | id) + var1(t | id)", "count": "(1 + x | id) + var1(t | id)"}, STATED_PRIORS),
        (dict.fromkeys(["y", "w", "count"], "(1 | id) + var1(t | id:day)"), {}),
        (dict.fromkeys(["y", "count"], "var1(t | id, by=arm)"), STATED_PRIORS),
        ({"y": "var1(t | id) + ar1(t | id)", "w": "var1(t | id)", "count": "(1 | id) + car1(t | id)"}, {}),
        ({"y": "ar1(t | id) + car1(t | id)"}, {}),
    ],
)
def test_latent_process_density_equals_reference(right_sides, priors):
    outcomes = [
        {"formula": f"{name} ~ {right_side}", "family": "poisson" if name == "count" else "gaussian"}
        for name, right_side in right_sides.items()
    ]
    prepared_model = load_and_prepare_model({"outcome": outcomes, "priors": priors}, make_irregular_diary())
    density_checks.assert_equals_reference(
        prepared_model.design, prepared_model.priors, np.random.default_rng(1)
    )


@pytest.mark.parametrize(
    ("right_side", "residual", "partial_row_stride"),
    [
        ("1", "var1(t | id)", None),
        ("x + offset(x) + (1 + x | id)", "var1(t | id)", None),
        ("shared(x) + (1 | id)", "var1(t | id:day)", None),
        ("arm + (1 | id)", "var1(t | id, by=arm)", None),
        ("x + (1 | id)", "var1(t | id)", 4),
        ("x + (1 | id)", "var1(t | id)", 19),
        ("arm + (1 | id)", "var1(t | id:day, by=arm)", 4),
    ],
)
def test_residual_process_equals_noise_free_reference(right_side, residual, partial_row_stride):
    data, rng = make_irregular_diary(6), np.random.default_rng(1)
    if partial_row_stride:
        data.loc[data.index[::partial_row_stride], "w"] = np.nan
    prepared_model = load_and_prepare_model(make_residual_model(right_side, residual), data)
    design, priors = prepared_model.design, prepared_model.priors
    target = DensityTarget(ModelDensity(design, priors, allow_compression=True))
    assert bool(target.density.marginal.layout) == bool(partial_row_stride)
    noise_free_responses = (
        replace(response, data={"known_sd": np.zeros(len(response.y))}) for response in design.responses
    )
    noise_free = replace(design, responses=tuple(noise_free_responses))
    differences = []
    for position in (density_checks.draw_position(target, rng) for _ in range(3)):
        values = unflatten_values(design, target.compute_reported_values(position))
        differences.append(
            density_checks.compute_marginal_difference(target, priors, position)
            + reference_density.compute_log_marginal_likelihood(design, values)
            - reference_density.compute_log_marginal_likelihood(noise_free, values)
        )
        effects = target.compute_effects(position, rng)
        for response in design.responses:
            (eta,) = reference_density.compute_predictors(design, response, values, effects)[1]
            assert np.nanmax(np.abs(eta - response.y)) < 5 * response.data["known_sd"][0]
    assert np.ptp(differences) < 1e-5
    gradient = np.zeros(len(position))
    target.evaluate_log_density(position, gradient)
    expected_gradient = density_checks.compute_jacobian(
        lambda point: np.array([density_checks.evaluate_log_density(target, point)]),
        position,
        range(len(position)),
    )[0]
    np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-6, atol=1e-6)


def test_unstable_transition_has_no_density():
    prepared_model = load_and_prepare_model(make_residual_model(), make_irregular_diary())
    target = DensityTarget(ModelDensity(prepared_model.design, prepared_model.priors, allow_compression=True))
    rng, outcomes = np.random.default_rng(2), set()
    for position in (density_checks.draw_position(target, rng, scale=5) for _ in range(40)):
        position[np.array(target.coordinate_kinds) != "transition"] = 0
        transition = unflatten_values(
            prepared_model.design, target.compute_reported_values(position)
        ).transition
        is_stable = np.abs(np.linalg.eigvals(transition["residual"])).max() < 1
        outcomes.add((is_stable, np.isfinite(density_checks.evaluate_log_density(target, position))))
    assert outcomes == {(True, True), (False, False)}


@pytest.mark.parametrize("autocorrelation", [-0.6, 0.93])
def test_optimiser_finds_latent_process_under_noise(autocorrelation):
    """Local modes have a process or noise sd near 0. The standard errors here are below a tenth of each true sd."""
    rng = np.random.default_rng(3)
    states = rng.normal(size=(60, 150, 2))
    for step in range(1, 150):
        states[:, step] += autocorrelation * states[:, step - 1]
    subject, t = np.divmod(np.arange(6000), 100)
    data = pd.DataFrame(rng.normal(states[:, 50:]).reshape(-1, 2), columns=["y", "w"]).assign(id=subject, t=t)
    model = load_and_prepare_model(
        {"outcome": [{"formula": f"{name} ~ var1(t | id)"} for name in "yw"]}, data
    )
    target = DensityTarget(ModelDensity(model.design, model.priors, allow_compression=True))
    for _ in range(3):
        kernel = HMCKernel(target, rng)
        initialization.initialize_position(kernel)
        initialization.maximize_lbfgs(kernel, 200)
        values = unflatten_values(model.design, target.compute_reported_values(kernel.position))
        np.testing.assert_allclose(values.sd["var1"], (1 - autocorrelation**2) ** -0.5, rtol=0.3)
        np.testing.assert_allclose(np.concatenate(values.family), 1, rtol=0.3)


@pytest.mark.parametrize("wave_count", [3, 20])
def test_start_of_independent_waves_is_near_zero(wave_count):
    """The standard error is about 1.5 / sqrt(4,000 pairs)."""
    rng = np.random.default_rng(4)
    subject, t = np.divmod(np.arange(6000), wave_count)
    data = pd.DataFrame(rng.normal(subject[:, None], size=(6000, 2)), columns=["y", "w"]).assign(
        id=subject, t=t
    )
    design = load_and_prepare_model(make_residual_model("1 + (1 | id)"), data).design
    np.testing.assert_allclose(
        estimate_start_diagonal(design.groups["residual"], design.responses), 0, atol=0.1
    )
