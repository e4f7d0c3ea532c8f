"""Each default table is compared with a direct calculation at stated parameter values."""

import numpy as np
import pandas as pd
import pytest
from known_posteriors import make_known_fit, make_visit_data
from scipy.special import expit

from longwise import ModelError, derived

DATA = make_visit_data()
SUBJECTS = DATA[DATA["week"] == 0]
WEEKS = np.array([0, 2, 4, 6])
JITTER = 1e-9  # Needed because a default table without any uncertainty is omitted.


def get_results(formula, data, values, **keys):
    return {
        result.title: result
        for result in make_known_fit(formula, data, values, jitter=JITTER, **keys).results()
    }


def get_estimates(result):
    return result.table["estimate"].to_numpy()


def test_arms_are_compared_over_all_subgroups_with_counts_and_means():
    data = DATA.drop(index=[7, 15, 3])
    values = {
        "coefficient y arm[drug]": 1.0,
        "coefficient y age": 0.1,
        "coefficient y week:arm[drug]": 0.5,
        "coefficient y week:arm[drug]:site[b]": 2.0,
    }
    results = get_results("y ~ week * arm * site + age + (1 | id)", data, values)
    slope, control_mean = 0.5 + 2 * (SUBJECTS["site"] == "b").mean(), 0.1 * SUBJECTS["age"].mean()
    table = results["Arms compared"].table
    assert table["estimate"].to_numpy() == pytest.approx(1 + slope * WEEKS)
    assert table["reference_mean"].to_numpy() == pytest.approx(control_mean)
    assert table["arm_mean"].to_numpy() == pytest.approx(control_mean + 1 + slope * WEEKS)
    assert (table["arm_n"].tolist(), table["reference_n"].tolist()) == ([20, 20, 20, 18], [20, 20, 20, 19])
    assert results["Arms compared"].wide.iloc[-1].tolist()[::2][:2] == ["18", "19"]
    assert get_estimates(results["Arms compared in change from baseline"]) == pytest.approx(slope * WEEKS[1:])
    assert get_estimates(results["Differences in mean slope"]) == pytest.approx(slope)
    site_b = results["Groups compared by site"].table.query("site == 'b'")
    assert site_b["estimate"].to_numpy() == pytest.approx(2 * 0.5 * WEEKS, abs=1e-6)
    assert results["Effects of the covariates"].table["covariate"].tolist() == ["age"]
    assert {kind for result in results.values() for kind in result.table.get("subject", ())} == {"population"}


@pytest.mark.parametrize("subject_count", [12, 300])
def test_binary_outcome_is_standardised_over_covariates_and_effects(subject_count):
    data = make_visit_data(subject_count)
    values = {
        "coefficient b Intercept": -9.0,
        "coefficient b age": 0.2,
        "coefficient b week:arm[drug]": 0.2,
        "sd id b Intercept": 1.5,
    }
    results = get_results("b ~ week * arm + age + (1 | id)", data, values, family="bernoulli")
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)

    def compute_risk(shift, ages=data["age"].to_numpy()[::4]):  # noqa: B008
        return (expit(-9 + 0.2 * ages[:, None] + shift + 1.5 * nodes) @ weights).mean() / weights.sum()

    control, drug = compute_risk(0), np.array([compute_risk(0.2 * week) for week in WEEKS])
    assert get_estimates(results["Profiles over time"])[1::2] == pytest.approx(drug, rel=2e-5)
    assert get_estimates(results["Arms compared"]) == pytest.approx(drug - control, abs=2e-5)
    odds_ratios = drug / (1 - drug) * (1 - control) / control
    assert get_estimates(results["Odds ratios between arms"]) == pytest.approx(odds_ratios, rel=1e-4)
    assert get_estimates(results["Ratios of odds ratios between arms"]) == pytest.approx(
        odds_ratios[1:], rel=1e-4
    )


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_rates_are_per_unit_of_exposure_and_share_one_offset(family):
    data = DATA.assign(days=np.where(DATA["arm"] == "drug", 28, 14) + DATA["week"])
    values = {"coefficient n arm[drug]": -0.4, "coefficient n age": 0.02, "sd id n Intercept": 0.6}
    formula = "n ~ week + arm + age + offset(log(days)) + (1 | id)"
    results = get_results(formula, data, values, family=family)
    rate = np.exp(0.02 * SUBJECTS["age"] + 0.18).mean()
    assert get_estimates(results["Profiles over time"])[:2] == pytest.approx([rate, rate * np.exp(-0.4)])
    assert get_estimates(results["Arms compared"]) == pytest.approx(rate * np.expm1(-0.4))
    assert get_estimates(results["Ratios between arms"]) == pytest.approx(np.exp(-0.4))
    assert "per unit of exposure (days)" in results["Profiles over time"].caption
    fit = make_known_fit(formula, data, values, family=family)
    for over in ("profile", "subjects"):
        assert fit.quantity(compare="arm", over=over)["estimate"].item() == pytest.approx(np.exp(-0.4))
        assert fit.quantity(compare="week", over=over)["estimate"].to_numpy() == pytest.approx(1)


def test_covariates_in_a_zero_part_are_averaged_within_monte_carlo_error():
    data = make_visit_data(150).assign(x=np.random.default_rng(0).normal(size=150).repeat(4))
    values = {"coefficient m x": 0.5, "sd id m Intercept": 0.0}
    fit = make_known_fit(
        "m ~ x + (1 | id)", data, values, family="hurdle_poisson", zero="x", draws=200, jitter=0.1
    )
    matrix = np.column_stack([np.ones(150), data["x"][::4]])
    count_coefficients, zero_coefficients = np.split(fit.samples.values.reshape(400, -1)[:, :4], 2, axis=1)
    rates = np.exp(count_coefficients @ matrix.T)
    draws = (expit(-zero_coefficients @ matrix.T) * rates / -np.expm1(-rates)).mean(axis=1)
    actual = fit.quantity(over="subjects")[["lower", "estimate", "upper"]].to_numpy()[0]
    assert actual == pytest.approx(np.quantile(draws, [0.025, 0.5, 0.975]), abs=0.01 * draws.std())


def test_contrast_of_a_column_in_both_a_term_and_the_offset_is_of_rates():
    fit = make_known_fit(
        "n ~ age + offset(log(age)) + (1 | id)", DATA, {"coefficient n age": 0.1}, family="poisson"
    )
    assert fit.quantity(each="age")["estimate"].item() == pytest.approx(np.exp(0.1))


@pytest.mark.parametrize("is_scheduled", [True, False])
def test_dependent_column_is_evaluated_from_time_and_arm(is_scheduled):
    noise = np.random.default_rng(0).uniform(0.9, 1.1, len(DATA))
    data = DATA.assign(week=DATA["week"] * (1 if is_scheduled else noise))
    data["treated"] = 1.0 * ((data["arm"] == "drug") & (data["week"] > 0))
    formula, values = "y ~ week + arm + treated + (1 | id)", {"coefficient y treated": 3.0}
    table = get_results(formula, data, values)["Arms compared"].table
    assert table.loc[table["week"] >= 2, "estimate"].to_numpy() == pytest.approx(3)
    assert table["estimate"][0] == pytest.approx(0, abs=1e-6)
    average = make_known_fit(formula, data, values).quantity(at={"week": 4}, over="subjects")
    assert average["estimate"].item() == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("labels", "changed_visits"),
    [
        ([-1, 0, 1, 2], [1, 2]),
        ([1, 2, 3, 4], None),
        (["Baseline", "Week 2", "Week 12", "Week 24"], ["Week 2", "Week 12", "Week 24"]),
        (["baseline", "the end", "early", "middle"], ["early", "middle", "the end"]),
        (["spring", "summer", "autumn", "winter"], None),
    ],
)
def test_change_is_shown_only_after_a_baseline(labels, changed_visits):
    data = DATA.assign(visit=np.tile(labels, 40))
    results = get_results("y ~ factor(visit) * arm + (1 | id)", data, {})
    assert sorted(results["Arms compared"].table["visit"]) == sorted(labels)
    change = results.get("Arms compared in change from baseline")
    assert (change and change.table["visit"].tolist()) == changed_visits


def test_baseline_table_and_averages_use_the_baseline_not_screening():
    data = DATA.assign(week=DATA["week"] - 2).drop(index=[0, 1]).sample(frac=1, random_state=0)
    results = get_results("y ~ week * arm + z + (1 | id)", data, {"coefficient y z": 1.0})
    total = results["Baseline characteristics"].table.query("group == 'Total (n=40)'").iloc[0]
    at_baseline = data.loc[data["week"] == 0, "z"]
    assert (total["n"], total["mean"]) == (39, pytest.approx(at_baseline.mean()))
    expected = (at_baseline.sum() + data.loc[2, "z"]) / 40
    assert get_estimates(results["Profiles over time"]) == pytest.approx(expected, abs=1e-6)


def test_profile_columns_are_fixed_and_other_columns_are_averaged():
    values = {"coefficient y age": 1.0, "coefficient y site[b]": 4.0}
    results = get_results("y ~ week + site + age + (1 | id)", DATA, values, profile={"age": 50})
    assert get_estimates(results["Profiles over time"]) == pytest.approx(50 + 4 * 13 / 40)
    assert "references site = a" in results["Effects of the covariates"].caption


@pytest.mark.parametrize(("outcome", "base"), [("log(n)", np.e), ("log10(n)", 10), ("I(log2(n))", 2)])
def test_ratio_of_a_log_outcome_is_of_geometric_means(outcome, base):
    values = {f"coefficient {outcome} Intercept": 5.0, f"coefficient {outcome} arm[drug]": -0.7}
    formula = f"{outcome} ~ arm + age + (1 | id)"
    ratio = make_known_fit(formula, DATA, values).quantity(compare="arm", contrast="ratio").iloc[0]
    assert (ratio["estimate"], ratio["scale"]) == (pytest.approx(base**-0.7), "geometric mean of n")
    assert get_estimates(get_results(formula, DATA, values)["Ratios between arms"]) == pytest.approx(
        base**-0.7
    )


@pytest.mark.parametrize(
    ("outcome", "family", "scale"),
    [("scale(n)", "gaussian", "outcome"), ("I(log(n) / 2)", "gaussian", "outcome"), ("n", "poisson", "link")],
)
def test_ratio_on_scale_without_true_zero_raises_model_error(outcome, family, scale):
    fit = make_known_fit(f"{outcome} ~ arm + (1 | id)", DATA, {}, family=family)
    with pytest.raises(ModelError, match="a ratio of"):
        fit.quantity(compare="arm", contrast="ratio", scale=scale)


def test_ordinal_profiles_keep_the_scores():
    data = DATA.assign(g=np.array([0, 5, 20])[DATA["n"] % 3])
    values = {
        "cutpoint g 0|5": -1.0,
        "cutpoint g 5|20": 1.0,
        "coefficient g age": 0.02,
        "sd id g Intercept": 0.0,
    }
    results = get_results("g ~ week + age + (1 | id)", data, values, family="ordinal")
    eta = 0.02 * SUBJECTS["age"]
    expected = (5 * expit(eta + 1) + 15 * expit(eta - 1)).mean()
    assert get_estimates(results["Profiles over time"]) == pytest.approx(expected, rel=2e-5)


def test_odds_ratio_that_only_the_prior_bounds_is_not_marked():
    data = DATA.assign(b=DATA["b"] * (DATA["arm"] == "control"))
    fit = make_known_fit(
        "b ~ arm + (1 | id)", data, {"coefficient b arm[drug]": -6.0}, family="bernoulli", jitter=0.3
    )
    ratios = next(result for result in fit.results() if result.title == "Odds ratios between arms")
    assert ratios.table["upper"].item() < 1
    assert not ratios.table["marked"].item()
    assert "separation" in ratios.caption


def test_covariate_constant_only_at_baseline_is_not_dependent_on_time():
    rng = np.random.default_rng(0)
    data = DATA[DATA["week"] < 4].iloc[np.r_[:60, 60:80:2]]
    data = data.assign(week=data["week"] * rng.uniform(1, 2, len(data)), x=data["z"] * (data["week"] > 0))
    fit = make_known_fit("y ~ week + x + (1 | id)", data, {"coefficient y x": 1.0})
    assert fit.quantity(vary={"week": [2.5, 3]}, over="subjects")["estimate"].tolist() == [0, 0]


def test_caption_of_censored_outcome_contains_before_censoring():
    assert (
        "before censoring" in derived.quantity(make_known_fit("y ~ week", DATA, {}, censor_below=-1)).caption
    )
    assert "censoring" not in derived.quantity(make_known_fit("y ~ week", DATA, {})).caption


def test_visit_without_values_in_one_arm_is_not_estimable():
    data = DATA[(DATA["week"] < 6) | (DATA["arm"] == "control")]
    comparison = get_results("y ~ factor(week) * arm + age + (1 | id)", data, {})["Arms compared"]
    assert pd.isna(get_estimates(comparison)).tolist() == [False, False, False, True]
    assert comparison.wide.iloc[-1].tolist()[:2] == ["0", "not estimable"]


@pytest.mark.parametrize("time_term", ["week", "factor(week)"])
def test_baseline_rows_without_an_outcome_do_not_change_the_tables(time_term):
    formula, values = (
        f"y ~ age + {time_term} * arm + (1 | id)",
        {"coefficient y arm[drug]": -5.0, "coefficient y age": 0.1},
    )
    actual = get_results(formula, DATA.assign(y=DATA["y"].where(DATA["week"] > 0)), values)
    expected = get_results(formula, DATA[DATA["week"] > 0].reset_index(drop=True), values)
    assert "Arms compared in change from baseline" not in actual
    assert "withheld" not in actual["Profiles over time"].caption
    assert actual["Arms compared"].table["week"].tolist() == [2, 4, 6]
    assert get_estimates(actual["Arms compared"]) == pytest.approx(-5, abs=1e-6)
    for title in "Profiles over time", "Effects of the covariates":
        assert get_estimates(actual[title]) == pytest.approx(get_estimates(expected[title]), abs=1e-6)


def test_each_outcome_is_compared_only_within_its_observed_times():
    model = {"outcome": [{"formula": f"{name} ~ week * arm + (1 | id)"} for name in ("y", "change")]}
    results = get_results(model, DATA.assign(change=DATA["y"].where(DATA["week"] > 0)), {})
    weeks = results["Arms compared"].table.groupby("quantity")["week"].agg(list).to_dict()
    assert weeks == {"y": [0, 2, 4, 6], "change": [2, 4, 6]}
    assert len(results["Arms compared"].wide) == 7
    assert set(results["Arms compared in change from baseline"].table["quantity"]) == {"y"}


def test_effect_of_a_time_varying_covariate_starts_at_its_baseline_mean():
    data = DATA.assign(weight=70 + DATA["week"] + np.random.default_rng(0).normal(size=len(DATA)))
    results = get_results("y ~ week * arm + I(weight^2) + (1 | id)", data, {"coefficient y I(weight^2)": 1.0})
    baseline_mean = data.loc[data["week"] == 0, "weight"].mean()
    assert get_estimates(results["Effects of the covariates"]) == pytest.approx(2 * baseline_mean + 1)


def test_crossover_compares_the_treatments_and_not_the_sequences():
    is_active = (DATA["arm"] == "drug") == (DATA["week"] < 3)
    data = DATA.rename(columns={"arm": "group"}).assign(treatment=np.where(is_active, "B", "A"))
    formula = "y ~ treatment + factor(week) + group + (1 | id)"
    results = get_results(formula, data, {"coefficient y treatment[B]": 3.0})
    assert "Arms compared" not in results
    effects = results["Effects of the covariates"].table.query("covariate == 'treatment'")
    assert effects["estimate"].item() == pytest.approx(3)


def test_visits_in_unknown_order_are_compared_with_their_baseline():
    data = DATA.assign(
        visit=DATA["week"].map({0: "Baseline", 2: "Week 2", 4: "Week 4", 6: "End of treatment"})
    )
    values = {"coefficient y visit[Week 4]:arm[drug]": 2.0}
    table = get_results("y ~ visit * arm + (1 | id)", data, values)[
        "Arms compared in change from baseline"
    ].table
    assert table.set_index("visit")["estimate"].to_dict() == pytest.approx(
        {"End of treatment": 0, "Week 2": 0, "Week 4": 2}, abs=1e-6
    )


def test_table_too_large_to_average_is_evaluated_at_default_covariates(monkeypatch):
    values = {"coefficient y age": 0.1, "coefficient y site[b]": 2.0, "coefficient y site[c]": -1.0}
    fit = make_known_fit("y ~ age + site + (1 | id)", DATA, values, jitter=JITTER)
    # The covariate table has 5 profiles and 4 coefficients: 20 entries, or 800 when averaged over 40 subjects.
    monkeypatch.setattr("longwise.limits.MAX_MATRIX_ENTRIES", 100)
    results = {result.title: result for result in fit.results()}
    effects = results["Effects of the covariates"]
    assert get_estimates(effects) == pytest.approx([0.1, 2, -1])
    assert "averaged over the covariates" not in effects.caption
    assert "averaged over the covariates of 40 subjects" in results["Means"].caption
