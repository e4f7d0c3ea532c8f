"""The analysis of one data set, Rubin's rules and the tipping point, against independent calculations."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import expit, logit

from longwise.errors import ModelError
from longwise.posterior.estimands.dropout.analysis import ArmComparison, pool_estimates
from longwise.posterior.estimands.dropout.presentation import find_tipping_point

SUBJECT_COUNT = 300
ARM_INDEX = np.arange(SUBJECT_COUNT) % 3
X = np.random.default_rng(0).normal(size=SUBJECT_COUNT)
MATRIX = np.column_stack([np.eye(3)[ARM_INDEX], X])


def analyse_outcomes(y, link, contrast, offset=0.0, trials=1.0, covariates=(X, 2 * X + 1, 0 * X + 3)):
    ones = np.ones(SUBJECT_COUNT)
    comparison = ArmComparison(
        ARM_INDEX, np.column_stack(covariates), offset * ones, trials * ones, link, contrast, "estimand"
    )
    return comparison.analyse_outcomes(y[None].astype(float))


def test_ancova_matches_least_squares_and_ignores_collinear_covariates():
    y = X + ARM_INDEX + np.random.default_rng(1).normal(size=SUBJECT_COUNT)
    matrix = np.column_stack([np.ones(SUBJECT_COUNT), MATRIX[:, 1:]])
    coefficients, (squared_error,), *_ = np.linalg.lstsq(matrix, y)
    variances = squared_error / (SUBJECT_COUNT - 4) * np.diag(np.linalg.inv(matrix.T @ matrix))
    result = analyse_outcomes(y, "identity", "difference")
    np.testing.assert_allclose(result.estimates[0], coefficients[1:3])
    np.testing.assert_allclose(result.variances[0], variances[1:3])


@pytest.mark.parametrize(
    ("link", "contrast"),
    [
        ("log", "ratio"),
        ("log", "difference"),
        ("logit", "difference"),
        ("logit", "ratio"),
        ("logit", "odds ratio"),
    ],
)
def test_standardization_matches_infinitesimal_jackknife(link, contrast):
    rng, inverse_link = np.random.default_rng(2), np.exp if link == "log" else expit
    offset = rng.normal(0, 0.3, SUBJECT_COUNT) * (link == "log")
    trials = 1 if link == "log" else rng.integers(1, 4, SUBJECT_COUNT)
    mean = inverse_link(0.5 * X - 0.3 * ARM_INDEX + offset)
    y = rng.negative_binomial(2, 2 / (2 + mean)) if link == "log" else rng.binomial(trials, mean)
    transform = {"difference": np.positive, "ratio": np.log, "odds ratio": logit}[contrast]

    def estimate_contrasts(weights):
        def compute_score(coefficients):
            return weights * (y - trials * inverse_link(MATRIX @ coefficients + offset)) @ MATRIX

        *intercepts, slope = optimize.root(compute_score, np.zeros(4), tol=1e-13).x
        means = transform(
            [np.average(inverse_link(value + slope * X), weights=weights) for value in intercepts]
        )
        return means[1:] - means[0]

    expected = estimate_contrasts(np.ones(SUBJECT_COUNT))
    influences = [(estimate_contrasts(1 + 1e-4 * row) - expected) / 1e-4 for row in np.eye(SUBJECT_COUNT)]
    result = analyse_outcomes(y, link, contrast, offset, trials)
    np.testing.assert_allclose(result.estimates[0], expected, atol=1e-5)
    expected_variances = np.square(influences).sum(axis=0) * SUBJECT_COUNT / (SUBJECT_COUNT - 4)
    np.testing.assert_allclose(result.variances[0], expected_variances, rtol=1e-3)


def test_arm_without_events_has_a_difference_but_no_ratio():
    y = (ARM_INDEX != 1) * (np.arange(SUBJECT_COUNT) < 60)
    result = analyse_outcomes(y, "logit", "difference", covariates=[0 * X])
    np.testing.assert_allclose(result.estimates[0], [-0.2, 0], atol=1e-5)
    with pytest.raises(ModelError, match="ratio is 0 or infinite"):
        analyse_outcomes(y, "logit", "ratio")


def test_pooling_uses_barnard_rubin_degrees_of_freedom():
    pooled = pool_estimates(np.array([[1.0], [2.0], [3.0]]), np.full((3, 1), 4.0), 10, 0.9)
    # The total variance is 4 + 4 / 3, of which a quarter is due to the missing values.
    expected_df = 1 / (1 / 32 + 1 / (11 / 13 * 10 * 0.75))
    expected_interval = stats.t.interval(0.9, expected_df, 2, np.sqrt(16 / 3))
    np.testing.assert_allclose(pooled["df"], expected_df)
    np.testing.assert_allclose([pooled["lower"][0], pooled["upper"][0]], expected_interval)


def test_tipping_point_is_the_crossing_nearest_to_zero():
    deltas = np.array([9.0, 0, 3, 6])
    rows = pd.DataFrame({"delta": deltas, "lower": deltas - 8, "upper": deltas - 4, "contrast": "difference"})
    assert find_tipping_point(rows) == pytest.approx(4)
    assert np.isnan(find_tipping_point(rows[rows["delta"] < 4]))
