"""Least-squares means, interval levels and thresholds.

The expected means are from emmeans 2.0.4, applied to mmrm 0.3.18's fit of `FIXED_EFFECTS + us(month | id)`.
"""

import numpy as np
import pandas as pd
import pytest
from known_posteriors import make_known_fit, make_visit_data
from small_fits import run_small_fit
from trial_data import load_beat_the_blues

from longwise import ModelError, derived

FIXED_EFFECTS = "bdi ~ baseline + length + drug * treatment + factor(month) * treatment"
MMRM_COEFFICIENTS = {
    "Intercept": 5.677570611,
    "baseline": 0.617246995,
    "length[>6m]": 0.518770286,
    "drug[Yes]": -4.615267260,
    "treatment[BtheB]": -4.493240243,
    "month[4]": -1.585475748,
    "month[6]": -3.153660295,
    "month[8]": -5.820362252,
    "drug[Yes]:treatment[BtheB]": 3.499044442,
    "month[4]:treatment[BtheB]": 0.442461759,
    "month[6]:treatment[BtheB]": 1.193163820,
    "month[8]:treatment[BtheB]": 2.841464660,
}
# In each list, TAU precedes BtheB.
MEANS_BY_MONTH = {
    "proportional": [18.114264, 15.170601, 16.528789, 14.027587, 14.960604, 13.210104, 12.293902, 12.191703],
    "equal": [17.817185, 15.073467, 16.231709, 13.930453, 14.663525, 13.112971, 11.996823, 12.09457],
}
MEANS_OVER_MONTHS = {"proportional": [15.966725, 13.913274], "equal": [15.177311, 13.552865]}
# From `~ treatment | drug * month`, whose weights count the rows of all months.
MONTH_8_MEANS_BY_DRUG = {
    "proportional": [14.337806, 12.686031, 9.722539, 11.569808],
    "equal": [14.304457, 12.652681, 9.689189, 11.536458],
}
DIFFERENCE_STANDARD_ERRORS = [1.7992, 2.1532, 2.1961, 2.1943]  # With proportional weights.
TREATMENTS = ["TAU", "BtheB"]


def make_trial_fit(**keys):
    values = {f"coefficient bdi {term}": value for term, value in MMRM_COEFFICIENTS.items()}
    return make_known_fit(
        f"{FIXED_EFFECTS} + (1 | id)",
        load_beat_the_blues(),
        values,
        reference={"treatment": "TAU"},
        arm="treatment",
        **keys,
    )


@pytest.mark.parametrize("weights", ["proportional", "equal"])
def test_least_squares_means_match_emmeans(weights):
    fit = make_trial_fit()
    by_month = fit.quantity(vary={"month": [], "treatment": TREATMENTS}, weights=weights)
    assert by_month["estimate"].tolist() == pytest.approx(MEANS_BY_MONTH[weights], abs=1e-5)
    assert by_month["at"].iloc[0].endswith(f"averaged over length and drug with {weights} weights")
    over_months = fit.quantity(vary={"treatment": TREATMENTS}, weights=weights)
    assert over_months["estimate"].tolist() == pytest.approx(MEANS_OVER_MONTHS[weights], abs=1e-5)


@pytest.mark.parametrize("weights", ["proportional", "equal"])
def test_subgroup_comparison_has_counts_means_and_differences(weights):
    result = derived.quantity(
        make_trial_fit(), compare="treatment", vary="drug", at={"month": 8}, weights=weights
    )
    expected = np.reshape(MONTH_8_MEANS_BY_DRUG[weights], (2, 2))
    assert result.table[["reference_mean", "arm_mean"]].to_numpy() == pytest.approx(expected, abs=1e-5)
    assert result.table["estimate"].tolist() == pytest.approx(expected[:, 1] - expected[:, 0], abs=1e-5)
    assert result.table[["reference_n", "arm_n"]].to_numpy().tolist() == [[17, 11], [8, 16]]
    assert result.title.startswith("Differences of least-squares means")


def test_two_valued_numeric_covariate_is_weighted_as_factor():
    data = make_visit_data().assign(flag=lambda rows: (rows.index < 40).astype(int))
    fit = make_known_fit("y ~ flag + (1 | id)", data, {"coefficient y flag": 1.0})
    estimates = [fit.quantity(weights=weights)["estimate"].item() for weights in ("equal", "proportional")]
    assert estimates == pytest.approx([0.5, 0.25])


def test_level_and_threshold_are_computed_from_draws():
    fit = make_known_fit("y ~ arm + (1 | id)", make_visit_data(), {}, draws=500, jitter=1.0)
    draws = fit.samples.values[..., 1].ravel()
    for keys in ({}, {"weights": "equal"}):
        result = derived.quantity(fit, compare="arm", level=0.8, threshold=-0.5, **keys)
        row = result.table.iloc[0]
        assert [row["lower"], row["upper"]] == pytest.approx(np.quantile(draws, [0.1, 0.9]))
        assert row["p_below_threshold"] == np.mean(draws < -0.5)
        assert row["p_above_threshold"] == np.mean(draws > -0.5)
        assert row["p_above"] == np.mean(draws > 0)
        assert "80% intervals" in result.caption
        assert result.wide["P(< -0.5)"].item() == f"{np.mean(draws < -0.5):.3f}"


def test_covariance_takes_component_level_and_threshold():
    fit = make_known_fit("y ~ arm + (1 | id)", make_visit_data(), {"sd id y Intercept": 2.0})
    result = derived.covariance(fit, component="between", level=0.9, threshold=3)
    assert result.table[["estimate", "p_above_threshold"]].to_numpy().tolist() == [[4, 1]]
    assert "90% intervals" in result.caption
    assert ">0.999" in result.wide.to_numpy()


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"level": 95}, "level"), ({"weights": "equal", "over": "subjects"}, "two different averages")],
)
def test_invalid_keys_are_rejected(keys, message):
    with pytest.raises(ModelError, match=message):
        make_known_fit("y ~ arm + (1 | id)", make_visit_data(), {}).quantity(**keys)


def test_mmrm_tables_match_mmrm_and_emmeans():
    data = load_beat_the_blues()
    priors = {
        "coefficients": "normal(mean=0, sd=1000)",
        "residual.covariance": "inverse_wishart(df=4, scale=0.01)",
    }
    fit = run_small_fit(
        FIXED_EFFECTS,
        data,
        residual="us(month | id)",
        reference={"treatment": "TAU"},
        priors=priors,
        draws=2000,
    )
    table = fit.quantity(compare="treatment", vary="month", weights="proportional")
    expected_means = np.reshape(MEANS_BY_MONTH["proportional"], (4, 2))
    # Under these vague priors, the posterior is centred on the REML estimates.
    tolerance = 4 * table["mcse"].max()
    assert table[["reference_mean", "arm_mean"]].to_numpy() == pytest.approx(expected_means, abs=tolerance)
    assert table["estimate"].tolist() == pytest.approx(np.diff(expected_means).ravel(), abs=tolerance)
    assert table["sd"].tolist() == pytest.approx(DIFFERENCE_STANDARD_ERRORS, rel=0.1)

    # The default table averages over the subjects, where emmeans averages over the rows with a value.
    default = next(result.table for result in fit.results() if result.title == "Arms compared")
    covariates = pd.DataFrame(
        {
            "baseline": data["baseline"],
            "length[>6m]": data["length"] == ">6m",
            "drug[Yes]": data["drug"] == "Yes",
        }
    )
    shifts = covariates.mean() - covariates[data["bdi"].notna()].mean()
    reference_shift = sum(MMRM_COEFFICIENTS[term] * shift for term, shift in shifts.items())
    arm_shift = reference_shift + MMRM_COEFFICIENTS["drug[Yes]:treatment[BtheB]"] * shifts["drug[Yes]"]
    assert default[["reference_mean", "arm_mean"]].to_numpy() == pytest.approx(
        expected_means + np.array([reference_shift, arm_shift]), abs=tolerance
    )
    assert default[["reference_n", "arm_n"]].to_numpy().tolist() == [[45, 52], [36, 37], [29, 29], [25, 27]]
