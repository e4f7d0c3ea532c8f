"""The lower limit of an sd whose posterior has a thin tail towards 0."""

import numpy as np
import pandas as pd
import pytest
from small_studies import MAX_STANDARD_ERRORS, run_short_fit

from longwise.inference.density.model_density import ModelDensity
from longwise.inference.density.target import DensityTarget
from longwise.inference.run import sample_posterior
from longwise.inference.settings import Settings

SUBJECT_COUNT, VISIT_COUNT = 60, 2


def prepare_random_intercept_model(intercept_prior):
    """Return outcomes (subjects, visits) with between-subject sd 0.6 and within-subject sd 1, and their model."""
    rng = np.random.default_rng(1)
    means, contrasts = rng.normal(size=(2, SUBJECT_COUNT, 1))
    means *= np.sqrt(0.6**2 + 1 / VISIT_COUNT) / means.std()
    outcomes = means + contrasts / contrasts.std() * [1, -1] / np.sqrt(2)
    data = pd.DataFrame({"id": np.arange(SUBJECT_COUNT).repeat(VISIT_COUNT), "y": outcomes.ravel()})
    priors = {"coefficients": "flat()", "residual": {"sd": "half_normal(sd=2)"}, "id": intercept_prior}
    return outcomes, run_short_fit("y ~ 1 + (1 | id)", data, priors=priors, draws=4).prepared_model


def test_lower_limits_of_converged_runs_match_quadrature():
    outcomes, prepared_model = prepare_random_intercept_model({"sd": "half_normal(sd=2)"})
    edges, residual_sd, means = np.linspace(0, 2, 1001), np.linspace(0.6, 1.8, 200), outcomes.mean(axis=1)
    intercept_sd = (edges[1:, None] + edges[:-1, None]) / 2
    variance = intercept_sd**2 + residual_sd**2 / VISIT_COUNT
    log_posterior = (
        -SUBJECT_COUNT * (VISIT_COUNT - 1) * np.log(residual_sd)
        - ((outcomes - means[:, None]) ** 2).sum() / (2 * residual_sd**2)
        - (SUBJECT_COUNT - 1) / 2 * np.log(variance)
        - SUBJECT_COUNT * means.var() / (2 * variance)
        - (intercept_sd**2 + residual_sd**2) / 8
    )
    weights = np.exp(log_posterior - log_posterior.max()).sum(axis=1)
    cdf = np.append(0, weights.cumsum() / weights.sum())
    assert 0.01 < weights[0] / weights.max() < 0.2  # the tail reaches 0

    runs = [
        sample_posterior(
            prepared_model.design, prepared_model.priors, Settings(seed=seed, threads=1), store_effects=False
        )
        for seed in range(16)
    ]
    probabilities = np.interp([np.quantile(run.values[..., 1], 0.025) for run in runs], edges, cdf)
    assert abs(probabilities.mean() - 0.025) < MAX_STANDARD_ERRORS * np.sqrt(
        0.025 * 0.975 / (400 * len(runs))
    )
    assert not any(run.retry_count for run in runs)


@pytest.mark.parametrize(
    "prior",
    [
        {"sd": "half_normal(sd=2)"},
        {"sd": "uniform(lower=0, upper=5)"},
        {"precision": "gamma(shape=1, rate=0.1)"},
    ],
)
def test_reparameterization_converts_draws_and_preserves_posterior(prior):
    prepared_model = prepare_random_intercept_model(prior)[1]
    target = DensityTarget(ModelDensity(prepared_model.design, prepared_model.priors))

    def evaluate_all(positions):
        """Return the gradients, the parameter values and the log density of those values, up to a constant."""
        gradients, log_densities = np.zeros_like(positions), []
        for position, gradient in zip(positions, gradients, strict=True):
            jacobian = [
                target.compute_reported_values(position + step)
                - target.compute_reported_values(position - step)
                for step in 1e-6 * np.eye(3)
            ]
            log_densities.append(
                target.evaluate_log_density(position, gradient) - np.linalg.slogdet(jacobian)[1]
            )
        return (
            gradients,
            np.array([target.compute_reported_values(position) for position in positions]),
            log_densities,
        )

    positions = np.random.default_rng(2).normal(scale=0.4, size=(20, 3))
    initial_positions = positions.copy()
    gradients, expected_values, expected_log_densities = evaluate_all(positions)
    target.reparameterize(positions, gradients)
    expected_gradients, values, log_densities = evaluate_all(positions)
    assert not np.allclose(positions, initial_positions)
    assert values == pytest.approx(expected_values)
    assert gradients == pytest.approx(expected_gradients)
    assert log_densities == pytest.approx(expected_log_densities, abs=1e-6)
