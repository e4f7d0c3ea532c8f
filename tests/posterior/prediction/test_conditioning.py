import numpy as np
import pandas as pd
import pytest
from small_fits import make_visits

from longwise.api.fitting import load_and_prepare_model
from longwise.model.parameters import list_parameters
from longwise.posterior.draws import DrawSubset
from longwise.posterior.prediction.conditioning import (
    draw_conditional_effects,
    draw_prior_effects,
    sample_bridge,
)
from longwise.posterior.prediction.new_data import build_new_design, match_levels

DRAW_COUNT, SD, AUTOCORRELATION = 40_000, np.array([1.0, 2.0]), np.array([0.8, 0.4])
STATIONARY_COVARIANCE = np.outer(SD, SD) * [[1, 0.5], [0.5, 1]]


def make_process_draws(kind, stored_effects):
    data = make_visits(2, 3).assign(t=[0, 1, 5] * 2, y=np.arange(6.0), w=np.arange(6.0) ** 2)
    prepared_model = load_and_prepare_model(
        {"outcome": [{"formula": f"{y} ~ 1 + {kind}(t | id)"} for y in "yw"]}, data
    )
    values_by_kind = {
        "sd": SD,
        "autocorrelation": AUTOCORRELATION,
        "correlation": [0.5],
        "coefficient": [0, 0],
    }
    flat_values = [
        values_by_kind[parameter.kind]["yw".index(parameter.outcome)]
        for parameter in list_parameters(prepared_model.design)
    ]
    return prepared_model, DrawSubset(
        prepared_model.design,
        np.tile(flat_values, (DRAW_COUNT, 1)),
        {kind: stored_effects[None]},
        np.zeros(DRAW_COUNT, int),
    )


def assert_conditional(samples, times, is_observed, values):
    """Compare `samples` with the dense Gaussian conditional of all states, ordered by time and then outcome."""

    def compute_cross_covariance(s, t):
        return (
            AUTOCORRELATION[:, None] ** (s - t) * STATIONARY_COVARIANCE
            if s >= t
            else compute_cross_covariance(t, s).T
        )

    joint_covariance = np.block([[compute_cross_covariance(s, t) for t in times] for s in times])
    coefficients = np.linalg.solve(
        joint_covariance[is_observed][:, is_observed], joint_covariance[is_observed][:, ~is_observed]
    )
    covariance = (
        joint_covariance[~is_observed][:, ~is_observed]
        - joint_covariance[~is_observed][:, is_observed] @ coefficients
    )
    sd = np.sqrt(np.diag(covariance))
    assert (abs(samples.mean(axis=0) - values @ coefficients) < 4.5 * sd / np.sqrt(DRAW_COUNT)).all()
    assert (abs(np.cov(samples.T) - covariance) < 4.5 * np.outer(sd, sd) * np.sqrt(2 / DRAW_COUNT)).all()


@pytest.mark.parametrize(("kind", "times"), [("ar1", [-2, 2, 4, 6, 9]), ("car1", [-0.5, 0.3, 2.5, 3.1, 5.2])])
def test_bridge_states_match_dense_conditional_distribution(kind, times):
    stored_effects = 2 * np.random.default_rng(1).normal(size=(6, 2))
    prepared_model, draws = make_process_draws(kind, stored_effects)
    design, tables = build_new_design(
        prepared_model, pd.DataFrame({"id": ["s001"] * 6 + ["z"], "t": [*times, 1, 1]}), {}
    )
    match = match_levels(prepared_model.design, design, tables, kind, use_fitted_levels=True)
    assert match.fitted_level[match.fitted_level >= 0].tolist() == [4]
    group = design.groups[kind]
    samples = sample_bridge(
        group, match.states.select(match.fitted_level < 0), draws, np.random.default_rng(2)
    )
    assert_conditional(
        samples[:, :5].reshape(DRAW_COUNT, -1),
        [0, 1, 5, *times],
        np.arange(16) < 6,
        stored_effects[3:].ravel(),
    )
    assert_conditional(samples[:, 5], [1], np.zeros(2, bool), np.empty(0))


@pytest.mark.parametrize("given_index", [0, 1])
def test_process_series_conditional_on_other_series_matches_dense_distribution(given_index):
    stored_effects = 2 * np.random.default_rng(1).normal(size=(6, 2))
    prepared_model, draws = make_process_draws("ar1", stored_effects)
    group, values = prepared_model.design.groups["ar1"], draws.values
    given_effects = draws.get_effects("ar1")[..., [given_index]]
    samples = draw_conditional_effects(
        group, values, np.array([given_index]), given_effects, np.random.default_rng(2)
    )
    assert np.allclose(samples[..., given_index], stored_effects[:, given_index])
    assert_conditional(
        samples[:, 3:, 1 - given_index],
        [0, 1, 5],
        np.arange(6) % 2 == given_index,
        stored_effects[3:, given_index],
    )


@pytest.mark.parametrize("first_sd", [0.0, 1.0])
def test_singular_process_has_finite_states_with_its_stationary_sds(first_sd):
    prepared_model, draws = make_process_draws("ar1", np.zeros((6, 2)))
    values, sd = draws.values, np.array([first_sd, 2.0])
    values.sd["ar1"][:], values.correlation["ar1"][:], values.transition["ar1"][:] = sd, 1, 0.8 * np.eye(2)
    samples = draw_prior_effects(prepared_model.design.groups["ar1"], values, np.random.default_rng(2))
    assert np.allclose(samples[..., 0], samples[..., 1] * first_sd / 2)
    assert (abs(samples.std(axis=0) - sd) <= 4.5 * sd / np.sqrt(2 * DRAW_COUNT)).all()
