"""Both signs of an ar1 autocorrelation get their exact posterior mass where most time gaps are even."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from small_studies import MAX_STANDARD_ERRORS, assert_means, run_short_fit

from longwise.inference.density.reflection import (
    AutocorrelationCoordinate,
    CorrelationCoordinates,
    ProcessCoordinates,
    Reflection,
)
from longwise.inference.diagnostics import compute_diagnostics

INNOVATION_VARIANCE = 1 - 0.8**2


def get_autocorrelation_draws(fit):
    return fit.to_datatree()["posterior"]["autocorrelation"].to_numpy()


def simulate_counts(schedules, autocorrelation, seed):
    rng, rows = np.random.default_rng(seed), []
    for subject, times in enumerate(schedules):
        covariance = autocorrelation ** np.abs(np.subtract.outer(times, times))
        counts = rng.poisson(np.exp(1 + np.linalg.cholesky(covariance) @ rng.normal(size=len(times))))
        rows += [(subject, time, count) for time, count in zip(times, counts, strict=True)]
    return pd.DataFrame(rows, columns=["id", "week", "y"]).assign(log_exposure=1.0)


def compute_count_posterior(data, grid):
    """Return the probability of each autocorrelation in `grid`, by a forward filter on a grid of states."""
    states = np.linspace(-8, 6, 141)
    log_likelihood = np.zeros(len(grid))
    for index, autocorrelation in enumerate(grid):
        variance = INNOVATION_VARIANCE / (1 - autocorrelation**2)
        transitions = {}
        for gap in 1, 2, 3:
            transition = autocorrelation**gap
            transitions[gap] = softmax(
                -((states - transition * states[:, None]) ** 2) / (2 * variance * (1 - transition**2)), axis=1
            )
        for rows in data.to_numpy()[:, 1:3].reshape(data["id"].nunique(), -1, 2):
            weights = np.exp(-(states**2) / (2 * variance)) / np.sqrt(variance)
            for gap, count in zip(np.diff(rows[:, 0], prepend=rows[0, 0]), rows[:, 1], strict=True):
                weights = weights @ transitions[gap] if gap else weights
                weights = weights * np.exp(count * (1 + states) - np.exp(1 + states))
            log_likelihood[index] += np.log(weights.sum())
    return softmax(log_likelihood)


@pytest.mark.parametrize("method", ["hmc", "gibbs"])
@pytest.mark.parametrize("lower", [-1, -0.85])
def test_counts_with_few_odd_gaps_match_quadrature(method, lower):
    data = simulate_counts([(0, 2, 4)] * 60 + [(0, 1, 4)] * 2, -0.8, seed=1)
    edges = np.linspace(lower, 1, 121)
    grid = (edges[1:] + edges[:-1]) / 2
    probabilities = compute_count_posterior(data, grid)
    assert 0.05 < probabilities[grid < 0].sum() < 0.95
    assert probabilities[np.abs(grid) < 0.3].sum() < 1e-4
    priors = {
        "coefficients": "fixed(value=0)",
        "ar1": {
            "innovation": f"fixed(value=[[{INNOVATION_VARIANCE}]])",
            "autocorrelation": f"uniform(lower={lower}, upper=1)",
        },
    }
    model = {"outcome": [{"formula": "y ~ 1 + offset(log_exposure) + ar1(week | id)", "family": "poisson"}]}
    draws = get_autocorrelation_draws(run_short_fit(model, data, priors=priors, method=method, draws=1500))
    assert_means(
        np.concatenate([draws < 0, draws**2], axis=2),
        [probabilities[grid < 0].sum(), probabilities @ grid**2],
    )


def test_dominant_negative_mode_is_sampled():
    data = simulate_counts([(0, 2, 4)] * 90 + [(0, 1, 4)] * 30, -0.85, seed=2)
    grid = np.linspace(-0.975, 0.975, 40)
    assert compute_count_posterior(data, grid)[grid > 0].sum() < 1e-6
    model = {"outcome": [{"formula": "y ~ 1 + ar1(week | id)", "family": "poisson"}]}
    for method in "hmc", "gibbs":
        assert (get_autocorrelation_draws(run_short_fit(model, data, method=method)) < 0).all()


def build_bivariate_covariance(times, autocorrelations, stationary_correlation):
    """Return the covariance of two unit-variance series, ordered by time and then by outcome."""
    time, outcome = np.repeat(times, 2), np.tile([0, 1], len(times))
    lags = np.subtract.outer(time, time)
    later_outcome = np.where(lags >= 0, outcome[:, None], outcome)
    correlation = np.where(
        outcome[:, None] == outcome, 1, np.asarray(stationary_correlation)[..., None, None]
    )
    return correlation * autocorrelations[..., later_outcome] ** np.abs(lags)


def test_sign_patterns_of_two_outcomes_match_quadrature():
    rng, residual_variance = np.random.default_rng(3), 0.25 * np.eye(6)
    schedules = [(0, 2, 4)] * 40 + [(0, 1, 4)]
    values = np.array(
        [
            rng.multivariate_normal(
                np.zeros(6), build_bivariate_covariance(times, np.array([0.7, 0.7]), 0.1) + residual_variance
            )
            for times in schedules
        ]
    )
    axis = np.linspace(-0.975, 0.975, 40)
    grid = np.array(list(itertools.product(axis, repeat=3)))
    autocorrelations, innovation_correlation = grid[:, :2], grid[:, 2]
    stationary_correlation = (
        innovation_correlation
        * np.sqrt((1 - autocorrelations**2).prod(axis=1))
        / (1 - autocorrelations.prod(axis=1))
    )
    log_likelihood = 0
    for times, rows in (schedules[0], values[:-1]), (schedules[-1], values[-1:]):
        covariance = (
            build_bivariate_covariance(times, autocorrelations, stationary_correlation) + residual_variance
        )
        log_likelihood -= len(rows) * np.linalg.slogdet(covariance)[1] / 2
        log_likelihood -= np.einsum("gab,ab->g", np.linalg.inv(covariance), rows.T @ rows) / 2
    expected = np.bincount((autocorrelations < 0) @ [1, 2], softmax(log_likelihood))
    assert expected.min() > 0.01

    data = pd.DataFrame(values.reshape(-1, 2), columns=["a", "b"])
    data = data.assign(id=np.arange(len(schedules)).repeat(3), week=np.ravel(schedules))
    priors = {
        "coefficients": "fixed(value=0)",
        "residual": {"sd": "fixed(value=0.5)"},
        "ar1": {
            "sd": "fixed(value=1)",
            "correlation": "lkj(eta=1)",
            "autocorrelation": "uniform(lower=-1, upper=1)",
        },
    }
    model = {"outcome": [{"formula": f"{name} ~ 1 + ar1(week | id)"} for name in "ab"]}
    patterns = (get_autocorrelation_draws(run_short_fit(model, data, priors=priors, draws=2000)) < 0) @ [1, 2]
    assert_means(1.0 * (patterns[..., None] == np.arange(4)), expected)


@pytest.mark.slow
def test_gibbs_matches_hmc_on_two_count_outcomes():
    schedules = [(0, 2, 4)] * 30 + [(0, 1, 4)]
    data = simulate_counts(schedules, 0.8, seed=4).assign(z=simulate_counts(schedules, -0.8, seed=5)["y"])
    model = {"outcome": [{"formula": f"{name} ~ 1 + ar1(week | id)", "family": "poisson"} for name in "yz"]}
    means, errors = [], []
    for method in "hmc", "gibbs":
        patterns = (get_autocorrelation_draws(run_short_fit(model, data, method=method, draws=1500)) < 0) @ [
            1,
            2,
        ]
        indicators = 1.0 * (patterns[..., None] == np.arange(4))
        means.append(indicators.mean(axis=(0, 1)))
        errors.append(compute_diagnostics(indicators).mcse)
    assert np.max(errors) < 0.03
    assert (np.abs(means[0] - means[1]) < MAX_STANDARD_ERRORS * np.hypot(*errors)).all()


def test_a_reflection_is_an_involution_with_the_stated_jacobian():
    bounds = [(-1, 1), (-0.7, 0.9), (-1, 1), (-1, 1)]
    process = ProcessCoordinates(
        [AutocorrelationCoordinate(*bound, index, 0.3, index) for index, bound in enumerate(bounds)],
        [CorrelationCoordinates(np.arange(4), np.arange(4, 10))],
    )
    initial = np.random.default_rng(1).normal(scale=0.3, size=10)

    def apply_reflection(position, orientations):
        position = position.copy()
        reflection = Reflection(process, np.array([1, 2]), [np.empty(0, int)] * 4, orientations)
        return position, reflection.propose(position)

    orientations = np.ones(4)
    proposed, log_jacobian = apply_reflection(initial, orientations)
    assert apply_reflection(proposed, orientations)[0] == pytest.approx(initial)
    assert (orientations == 1).all()
    differences = [
        apply_reflection(initial + step, np.ones(4))[0] - apply_reflection(initial - step, np.ones(4))[0]
        for step in 1e-6 * np.eye(10)
    ]
    assert log_jacobian == pytest.approx(np.linalg.slogdet(np.array(differences) / 2e-6)[1], abs=1e-6)
