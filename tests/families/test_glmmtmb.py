"""Posterior means agree with the maximum likelihood estimates of glmmTMB, whose figures are stored here."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from small_fits import run_small_fit

from longwise.families import FAMILIES


def simulate_data(subject_count=100, visit_count=8):
    rng, subject_index = np.random.default_rng(1), np.arange(subject_count).repeat(visit_count)
    x = rng.normal(size=len(subject_index))
    eta, dispersion = 0.3 + 0.4 * x + rng.normal(0, 0.6, subject_count)[subject_index], np.exp(0.3 * x)

    def draw_proportions(shape):
        return rng.beta(shape * expit(eta), shape * expit(-eta))

    return pd.DataFrame(
        {
            "id": subject_index,
            "x": x,
            "y": rng.normal(eta, dispersion),
            "proportion": draw_proportions(10 * dispersion),
            "slider": np.choose(np.digitize(rng.logistic(eta), [-1.5, 2.5]), [0, draw_proportions(8), 1]),
            "successes": rng.binomial(12, draw_proportions(6)),
            "cost": rng.gamma(3, np.exp(eta) / 3) * (rng.logistic(1 - 0.5 * x) > 0),
            "count": rng.poisson(rng.gamma(2 * dispersion, 2 * np.exp(eta) / dispersion)),
            "weight": rng.choice([0, 0.5, 1, 3], len(x)),
            "duration": rng.gamma(3 * dispersion, np.exp(eta) / (3 * dispersion)),
            "score": eta + dispersion * rng.standard_t(4, len(x)),
        }
    )


BINOMIAL = {"family": "binomial", "trials": 12}
# The estimates and standard errors of glmmTMB 1.1.14 for `OUTCOME ~ x + (1 | id)`, in the order of the summary.
# Those of an sd, a shape or a df are of its log.
CASES = {
    "beta_family(), dispformula = ~x": (
        "proportion",
        {"family": "beta", "dispersion": "x"},
        [0.35851, 0.43315, 2.34200, 0.34137, -0.45664],
        [0.067245, 0.024523, 0.052222, 0.051330, 0.081156],
    ),
    "ordbeta()": (
        "slider",
        {"family": "ordered_beta"},
        [0.28975, 0.43643, -0.54668, 2.08720, -1.71890, 2.37030],
        [0.065073, 0.030192, 0.091591, 0.061448, 0.109280, 0.114130],
    ),
    "betabinomial()": (
        "successes",
        {"family": "beta_binomial", "trials": 12},
        [0.36175, 0.48307, -0.57228, 1.72030],
        [0.066870, 0.039307, 0.104020, 0.081670],
    ),
    "ziGamma('log'), ziformula = ~x": (
        "cost",
        {"family": "hurdle_gamma", "zero": "x"},
        [0.32909, 0.44084, -0.98520, 0.48389, -0.56002, 1.16540],
        [0.062211, 0.027462, 0.081617, 0.086261, 0.084193, 0.061141],
    ),
    "binomial('probit')": (
        "successes",
        BINOMIAL | {"link": "probit"},
        [0.22444, 0.29412, -0.93312],
        [0.041631, 0.014891, 0.081098],
    ),
    "binomial('cloglog')": (
        "successes",
        BINOMIAL | {"link": "cloglog"},
        [-0.15834, 0.31165, -0.86976],
        [0.044397, 0.015882, 0.081044],
    ),
    "gaussian(), dispformula = ~x": (
        "y",
        {"dispersion": "x"},
        [0.344430, 0.443940, 0.044343, 0.337590, -0.511460],
        [0.072252, 0.036677, 0.026826, 0.029490, 0.095387],
    ),
    "nbinom2(), dispformula = ~x": (
        "count",
        {"family": "negative_binomial", "dispersion": "x"},
        [1.73320, 0.41712, 0.66782, 0.46734, -0.45089],
        [0.071192, 0.032246, 0.077325, 0.083001, 0.086329],
    ),
    "Gamma('log'), dispformula = ~x": (
        "duration",
        {"family": "gamma", "dispersion": "x"},
        [0.34162, 0.40985, 1.08780, 0.31926, -0.51229],
        [0.063522, 0.022678, 0.050798, 0.056405, 0.078981],
    ),
    "t_family(), dispformula = ~x": (
        "score",
        {"family": "student_t", "dispersion": "x"},
        [0.36182, 0.39000, 0.00788, 0.31768, -0.44996, 1.48730],
        [0.078458, 0.042681, 0.047789, 0.035396, 0.101130, 0.168580],
    ),
    "ordbeta(), dispformula = ~x": (
        "slider",
        {"family": "ordered_beta", "dispersion": "x"},
        [0.29172, 0.43881, 2.08990, 0.031525, -0.54669, -1.71770, 2.37280],
        [0.065175, 0.030603, 0.061639, 0.064770, 0.091603, 0.109360, 0.114220],
    ),
    "betabinomial(), dispformula = ~x": (
        "successes",
        {"family": "beta_binomial", "trials": 12, "dispersion": "x"},
        [0.36253, 0.48360, 1.72250, 0.018601, -0.57188],
        [0.066961, 0.039388, 0.082333, 0.082464, 0.104010],
    ),
    "truncated_nbinom2(), ziformula = ~x, dispformula = ~x": (
        "count",
        {"family": "hurdle_negative_binomial", "zero": "x", "dispersion": "x"},
        [1.78090, 0.37876, -2.29950, -0.97203, 0.82800, 0.28444, -0.45670],
        [0.072478, 0.035423, 0.138580, 0.125820, 0.108120, 0.124340, 0.088310],
    ),
    "poisson(), weights = weight": (
        "count",
        {"family": "poisson", "weights": "weight"},
        [1.66660, 0.47870, -0.28941],
        [0.077008, 0.015979, 0.075626],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_posterior_matches_glmmtmb(case):
    outcome, keys, expected_estimates, standard_errors = CASES[case]
    summary = run_small_fit(f"{outcome} ~ x + (1 | id)", simulate_data(), **keys).summary
    is_positive, estimates = summary["kind"].isin(["sd", "shape", "df"]), summary["mean"].copy()
    sds = summary["sd"] / estimates.where(is_positive, 1)
    estimates[is_positive] = np.log(estimates[is_positive])
    # The priors and the skewness of a posterior move its mean from the maximum by a fraction of a standard error.
    assert (np.abs(estimates - expected_estimates) < 0.4 * np.array(standard_errors)).all()
    np.testing.assert_allclose(sds, standard_errors, rtol=0.2)


def test_hurdle_log_normal_likelihood_matches_glmmtmb():
    """In glmmTMB's lognormal(), the parameters are the logs of the positive values' mean and sd."""
    data, log_mean, log_sd = simulate_data(), 0.52726, 0.72347
    variance = np.log1p(np.exp(2 * (log_sd - log_mean)))
    eta = [np.array(log_mean - variance / 2), -0.98521 + 0.48388 * data["x"].to_numpy()]
    log_densities = FAMILIES["hurdle_log_normal"].log_density(
        data["cost"].to_numpy(), eta, [np.sqrt(variance)], {}
    )
    assert log_densities.sum() == pytest.approx(-1291.215895, abs=1e-4)
