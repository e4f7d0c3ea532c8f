"""Derived quantities and predictions under a dispersion formula, against calculations by hand."""

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_design
from known_posteriors import is_close_to_sample_mean, make_known_fit, make_visit_data
from scipy import stats

from longwise.errors import ModelError

DATA = make_visit_data().assign(cost=lambda data: np.exp(data["y"]))
ARM_RATIO, MEAN_SD, DISPERSION_SD, CORRELATION = 2.0, 0.8, 0.4, 0.5


def make_fit(outcome, *, has_effects=True, draws=4, **keys):
    """The mean's intercept is 1. The dispersion is 0.5 in the control arm and 1 in the other."""
    values = {
        f"coefficient {outcome} Intercept": 1,
        f"coefficient dispersion {outcome} Intercept": np.log(0.5),
        f"coefficient dispersion {outcome} arm[drug]": np.log(ARM_RATIO),
        f"sd id {outcome} Intercept": MEAN_SD,
    }
    if has_effects:
        values |= {
            f"sd id {outcome} dispersion:Intercept": DISPERSION_SD,
            f"correlation id {outcome} Intercept {outcome} dispersion:Intercept": CORRELATION,
        }
    dispersion = "arm" + " + (1 | id)" * has_effects
    return make_known_fit(
        f"{outcome} ~ arm + (1 | id)", DATA, values, dispersion=dispersion, draws=draws, **keys
    )


def draw_drug_arm_parameters(sample_size=400_000):
    rng = np.random.default_rng(0)
    first, second = rng.multivariate_normal([0, 0], [[1, CORRELATION], [CORRELATION, 1]], sample_size).T
    return rng, 1 + MEAN_SD * first, np.exp(DISPERSION_SD * second)


@pytest.mark.parametrize(
    ("outcome", "family", "expected"), [("y", "gaussian", 1), ("cost", "gamma", np.exp(1 + MEAN_SD**2 / 2))]
)
def test_population_mean_is_independent_of_dispersion(outcome, family, expected):
    assert make_fit(outcome, family=family).quantity(vary="arm")["estimate"].tolist() == pytest.approx(
        [expected] * 2
    )


def test_log_normal_population_mean_includes_each_arms_sd():
    estimates = make_fit("cost", family="log_normal", has_effects=False).quantity(vary="arm")["estimate"]
    assert estimates.tolist() == pytest.approx(np.exp(1 + (MEAN_SD**2 + np.array([0.25, 1])) / 2))


def test_log_normal_with_dispersion_effects_has_only_typical_means():
    fit = make_fit("cost", family="log_normal", jitter=1e-6)
    with pytest.raises(ModelError, match="infinite"):
        fit.quantity()
    comparison = next(result for result in fit.results() if result.title == "Arms compared")
    assert "typical" in comparison.caption
    assert comparison.table["estimate"].iloc[0] == pytest.approx(np.exp(1.5) - np.exp(1.125), rel=1e-4)


def test_truncated_population_mean_integrates_over_dispersion_effects():
    _, location, sd = draw_drug_arm_parameters()
    means = location + sd * np.exp(stats.norm.logpdf(location / sd) - stats.norm.logcdf(location / sd))
    estimate = make_fit("cost", truncate_below=0).quantity(at={"arm": "drug"})["estimate"][0]
    assert is_close_to_sample_mean(estimate, means)


def test_hurdle_population_mean_integrates_over_dispersion_effects():
    _, log_mean, shape = draw_drug_arm_parameters()
    means = 0.5 * np.exp(log_mean) / stats.nbinom.sf(0, shape, shape / (shape + np.exp(log_mean)))
    estimate = make_fit("m", family="hurdle_negative_binomial").quantity(at={"arm": "drug"})["estimate"][0]
    assert is_close_to_sample_mean(estimate, means)


def test_variance_includes_the_expected_residual_variance():
    fit = make_fit("y")
    for arm, sd in ("control", 0.5), ("drug", 1.0):
        expected = MEAN_SD**2 + sd**2 * np.exp(2 * DISPERSION_SD**2)
        assert fit.covariance(at={"arm": arm})["estimate"][0] == pytest.approx(expected)
    (icc,) = (result for result in fit.results() if "ICC" in result.title)
    assert "arm = control" in icc.caption
    assert icc.table["estimate"][0] == pytest.approx(
        MEAN_SD**2 / (MEAN_SD**2 + 0.25 * np.exp(2 * DISPERSION_SD**2))
    )


def test_predictive_interval_uses_a_known_subjects_sd():
    effects = np.zeros((40, 2))
    effects[1] = 2.0, np.log(3)
    rows = pd.DataFrame({"id": ["person000", "person001"], "arm": ["control", "drug"]})
    table = make_fit("y", draws=2000, effects={"id": effects}).predict(rows, kind="draw", draws=4000)
    sds = np.array([0.5, 3])
    assert (
        np.abs(table["upper"] - [1, 3] - 1.96 * sds) < 0.17 * sds
    ).all()  # 4 standard errors of the quantile


def test_predictive_interval_of_a_new_subject_mixes_over_sds():
    _, location, sd = draw_drug_arm_parameters(50_000)
    rows = pd.DataFrame({"id": ["new"], "arm": ["drug"]})
    row = make_fit("y", draws=10_000).predict(rows, kind="draw", draws=20_000).iloc[0]
    for bound, probability in (row["lower"], 0.025), (row["upper"], 0.975):
        assert stats.norm.cdf(bound, location, sd).mean() == pytest.approx(probability, abs=0.0045)


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"family": "poisson"}, "belongs to the family gaussian"),
        ({"known_sd": "cost"}, "both define the sd"),
        ({"residual": "us(week | id)"}, "cannot be combined"),
        ({"dispersion": 1}, "right side of a formula"),
    ],
)
def test_invalid_dispersion_is_refused(keys, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        make_design("n ~ arm", DATA, **{"dispersion": "arm"} | keys)
