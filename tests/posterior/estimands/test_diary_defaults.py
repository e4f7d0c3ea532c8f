"""Default tables of models with a cyclic covariate, `lag()` or frequency weights, at known parameter values."""

import numpy as np
import pandas as pd
import pytest
from known_posteriors import make_known_fit, make_visit_data
from scipy.special import expit

from longwise.simulation.values import format_parameter_label


@pytest.fixture
def diary():
    rows = [
        (f"p{i}", 12 * day + beep, day, 9 + 2 * beep)
        for i in range(12)
        for day in range(3)
        for beep in range(6)
    ]
    data, rng = pd.DataFrame(rows, columns=["id", "slot", "day", "hour"]), np.random.default_rng(0)
    return data.assign(stress=rng.normal(size=len(data)) + 2 * (data.slot > 0), y=rng.normal(size=len(data)))


def compute_results(terms, data, coefficients):
    values = {f"coefficient y {term}": value for term, value in coefficients.items()}
    fit = make_known_fit(f"y ~ {terms} + (1 | id)", data, values, jitter=1e-9, time="slot")
    return {result.title: result for result in fit.results()}


@pytest.mark.parametrize("terms", ["hour", "s(hour)"])
def test_cycle_without_trend_has_no_mean_slope(diary, terms):
    results = compute_results(terms, diary, {})
    assert "Profiles over time" in results
    assert "Mean slopes" not in results


@pytest.mark.parametrize(("trend", "expected"), [("slot", 0.5), ("day", 0.5 * 2 / 29)])
def test_mean_slope_excludes_cycle(diary, trend, expected):
    results = compute_results(f"{trend} + hour", diary, {trend: 0.5, "hour": 0.3})
    assert results["Mean slopes"].table["estimate"].item() == pytest.approx(expected)
    assert results["Effects of the covariates"].table["estimate"].iloc[0] == pytest.approx(0.5)


def test_diary_profile_averages_covariate_over_all_rows(diary):
    profile = compute_results("stress + hour", diary, {"stress": 1})["Profiles over time"]
    assert profile.table["estimate"].to_numpy() == pytest.approx(diary.stress.mean())
    assert "stress over all their rows" in profile.caption


def make_series(times, time):
    """Return data with an arm, in which `stress` is lower at the first time and then fluctuates."""
    data, rng = make_visit_data(40, len(times)), np.random.default_rng(0)
    time_index = np.tile(np.arange(len(times)), 40)
    stress = rng.normal(size=len(data)) + 2 * (time_index > 0)
    return data.drop(columns="week").assign(**{time: pd.Series(times)[time_index].array}, stress=stress)


def compute_profile(data, time, terms="stress", **keys):
    values = {f"coefficient y {term}": 1 for term in terms.split(" + ")}
    fit = make_known_fit(
        f"y ~ arm * {time} + {terms} + (1 | id)", data, values, jitter=1e-10, time=time, **keys
    )
    return next(result for result in fit.results() if result.title == "Profiles over time")


@pytest.mark.parametrize(
    ("time", "times", "keys", "is_diary"),
    [
        ("day", range(7), {}, True),
        ("beep", range(4), {}, True),
        ("time", range(14), {}, True),
        ("hours", np.arange(20) * 2.5, {}, True),
        ("date", pd.date_range("2024-03-01", periods=7), {"time_unit": "days"}, True),
        ("day", range(7), {"profile": {"day": 0}}, False),
        ("day", range(0, 98, 7), {}, False),
        ("week", range(24), {}, False),
        ("time", range(6), {}, False),
    ],
)
def test_covariate_is_averaged_over_all_rows_only_in_a_diary(time, times, keys, is_diary):
    data = make_series(times, time)
    profile = compute_profile(data, time, **keys)
    expected = data.stress.mean() if is_diary else data.groupby("id").stress.first().mean()
    assert profile.table["estimate"].to_numpy() == pytest.approx(expected, abs=1e-4)
    assert ("stress over all their rows" in profile.caption) == is_diary
    assert profile.observed_means is None


@pytest.mark.parametrize(
    ("outcome", "family", "inverse_link", "tolerance"),
    [("y", "gaussian", np.positive, 1e-9), ("m", "poisson", np.exp, 1e-3), ("b", "bernoulli", expit, 1e-3)],
)
def test_sample_of_a_long_diary_reproduces_the_average_over_all_rows(
    outcome, family, inverse_link, tolerance
):
    """The tolerance of a nonlinear mean is about a twentieth of its standard error in these data."""
    data, rng = make_series(range(100), "day"), np.random.default_rng(1)
    data = data.assign(caffeine=rng.gamma(1, 1, len(data)), is_ill=1.0 * (rng.random(len(data)) < 0.002))
    terms = {"stress": 0.3, "caffeine": -0.4, "is_ill": 1, "age": -0.02, "arm[drug]:stress": 0.2}
    values = {f"coefficient {outcome} {term}": value for term, value in terms.items()}
    formula = f"{outcome} ~ arm * stress + caffeine + is_ill + age + (1 | id)"
    fit = make_known_fit(formula, data, values, family=family, time="day")
    eta = -0.4 * data.caffeine + data.is_ill - 0.02 * data.age
    expected = [inverse_link(eta + slope * data.stress).mean() for slope in (0.3, 0.5)]
    actual = fit.quantity(vary="arm", over="subjects", mean="typical")["estimate"].to_numpy()
    assert actual == pytest.approx(expected, rel=tolerance)


def test_daily_trial_keeps_drifting_and_treatment_affected_covariates_at_baseline():
    data = make_series(range(14), "day")
    data["weight"] = data.age + 0.5 * data.day + 0.1 * data.y
    data["marker"] = data.z + 2 * (data.day > 0) * (data.arm == "drug")
    profile, baseline = compute_profile(data, "day", "stress + weight + marker"), data[data.day == 0]
    expected = data.stress.mean() + baseline.weight.mean() + baseline.marker.mean()
    assert profile.table["estimate"].to_numpy() == pytest.approx(expected)
    assert "marker and weight at baseline; stress over all their rows" in profile.caption


@pytest.mark.parametrize(
    ("terms", "title", "has_observed_means"),
    [
        ("s(hour)", "Smooth of hour", True),
        ("s(hour) + stress", "Smooth of hour", False),
        ("s(hour) + day", "Smooth of hour", False),
        ("s(hour) + day", "Profiles over time", True),
    ],
)
def test_observed_means_accompany_only_unadjusted_curves(diary, terms, title, has_observed_means):
    assert (compute_results(terms, diary, {})[title].observed_means is not None) == has_observed_means


def test_effects_caption_names_within_subject_effects_and_only_tabulated_references():
    formula = "y ~ center(z, by=id) + mean(z, by=id) + arm + factor(b) + (1 | id)"
    fit = make_known_fit(formula, make_visit_data(), {}, dispersion="site", jitter=0.1, labels={"b": "Ill"})
    (caption,) = (result.caption for result in fit.results() if result.title == "Effects of the covariates")
    assert "own mean of z unchanged, with the references Ill = 0, " in caption
    assert "site =" not in caption


PERIODIC_TERMS = [
    "s(slot, period=12, k=4)",
    "sin(2 * pi * slot / 12) + cos(pi * (slot - 1) / 3)",
    "factor(slot %% 12)",
    "I(slot %% 12 >= 3)",
    "s(clock, period=24, k=4)",
]


def compute_periodic_results(terms, data, trend):
    """Return the results when every coefficient is 1, except that of `slot`, which is `trend`."""
    formula, data = f"y ~ {terms} + (1 | id)", data.assign(clock=9 + 2 * data.slot)
    parameters = make_known_fit(formula, data, {}, time="slot").design.coefficients
    values = {format_parameter_label(item): trend if item.term == "slot" else 1 for item in parameters}
    fit = make_known_fit(formula, data, values, jitter=1e-9, time="slot")
    return {result.title: result for result in fit.results()}


@pytest.mark.parametrize("terms", PERIODIC_TERMS)
def test_periodic_terms_alone_have_no_mean_slope(diary, terms):
    assert "Mean slopes" not in compute_periodic_results(terms, diary, 0)


@pytest.mark.parametrize("terms", PERIODIC_TERMS)
def test_slope_and_effect_of_time_exclude_periodic_terms(diary, terms):
    results = compute_periodic_results(f"slot + {terms}", diary, 0.5)
    assert results["Mean slopes"].table["estimate"].item() == pytest.approx(0.5)
    effect = results["Effects of the covariates"].table.iloc[0]
    assert effect["estimate"] == pytest.approx(0.5 * float(effect["level"].split()[0]))


def test_lag_caption_and_step_use_first_fitted_row(diary):
    diary["stress"] += diary.slot  # a drifting covariate is not momentary
    results = compute_results("stress + lag(stress) + slot", diary, {"stress": 1})
    expected = diary.stress[diary.slot == 1].mean()
    profile, effects = results["Profiles over time"], results["Effects of the covariates"]
    assert profile.table["estimate"].to_numpy() == pytest.approx(expected)
    assert "stress at their first visit with known lags" in profile.caption
    assert float(effects.table["level"].iloc[0].split()[-1]) == pytest.approx(expected, abs=1e-3)
    assert set(results["Baseline characteristics"].table["variable"]) == {"stress"}


def test_lag_grids_omit_rows_that_were_not_fitted(diary):
    results = compute_results("stress + lag(stress) + s(hour)", diary, {"stress": 1})
    fitted_rows, smooth = diary[diary.hour > 9], results["Smooth of hour"].table
    assert set(results["Profiles over time"].table["slot"].astype(float)) == set(fitted_rows.slot)
    assert smooth["hour"].astype(float).tolist() == [11, 13, 15, 17, 19]
    assert smooth["estimate"].to_numpy() == pytest.approx(fitted_rows.stress.mean())


def test_cyclic_step_starts_at_first_fitted_value(diary):
    effects = compute_results("lag(stress) + hour", diary, {"hour": 0.3})["Effects of the covariates"]
    assert "+1 from 11" in set(effects.table["level"])
    assert "hour = 11" in effects.caption


@pytest.mark.parametrize("keys", [{"weights": "proportional"}, {"weights": "equal"}, {}])
def test_frequency_weights_equal_repeated_rows(keys):
    data, formula, values = (
        make_visit_data(),
        "y ~ z + site + (1 | id)",
        {"coefficient y z": 2, "coefficient y site[b]": 1},
    )
    weighted_fit = make_known_fit(formula, data, values, weights="n")
    repeated_fit = make_known_fit(formula, data.loc[data.index.repeat(data.n)].reset_index(drop=True), values)
    actual, expected = weighted_fit.quantity(**keys), repeated_fit.quantity(**keys)
    assert actual["estimate"].item() == pytest.approx(expected["estimate"].item())
    assert actual["at"].item() == expected["at"].item()
