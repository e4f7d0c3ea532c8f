import tomllib

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_formula_model, make_survey_data, make_survey_model
from known_posteriors import make_known_fit, make_visit_data

import longwise
from longwise.examples.trial import simulate_trial
from longwise.simulation.values import format_parameter_label

DATA = make_visit_data()


def format_results(results):
    return "\n".join(f"{result!r}{result.table.to_csv()}" for result in results)


def test_trial_model_file_reproduces_published_tables(tmp_path):
    trial = simulate_trial(200, seed=1)
    values = {format_parameter_label(row[:6]): row[6] for row in trial.truth.itertuples(index=False)}
    fit = make_known_fit(
        tomllib.loads(trial.model_text), trial.files["visits.csv"], values, trial.simulation.units
    )
    fit.save(tmp_path / "fit", report=False)
    results = {result.title.split(".")[0]: result for result in longwise.load(tmp_path / "fit").results()}
    assert ("", "Age, mean (sd)") in results["Table 2"].wide.index  # No formula uses this column.
    assert results["Table 3"].wide.shape == (6, 5)
    assert results["Table 3"].wide.loc[("Number of partners", "HIV-/unknown"), "Follow-up 1"] == "0.92*"
    assert results["Table 4"].wide.loc[("HIV+", "Site", "Milwaukee")].tolist() == ["0.34*", "0.68*", "1.29*"]
    assert (
        results["Table 5"].wide.loc[("Same partner", "Protected acts: HIV+"), "Unprotected acts: HIV+"]
        == "-1.44"
    )
    assert results["Figure 1"].table[results["Figure 1"].plot.panel].nunique() == 6
    assert sum(title.startswith("Seroadaptation") for title in results) == 3
    text = format_results(results.values())
    assert not any(name in text for name in trial.files["visits.csv"]["subject"].unique())


def test_model_without_requests_gives_default_tables():
    results = make_known_fit(
        "y ~ week * arm + site + (1 + week | id)", DATA, {}, draws=20, jitter=0.1
    ).results()
    assert [result.title for result in results] == [
        "Baseline characteristics",
        "Arms compared",
        "Arms compared in change from baseline",
        "Profiles over time",
        "Mean slopes",
        "Differences in mean slope",
        "Effects of the covariates",
        "Correlations over time",
        "Intraclass correlations (ICC)",
        "Correlations of the effects of id",
    ]
    for plot, table in ((result.plot, result.table) for result in results if result.plot):
        assert {plot.x, plot.y, plot.colour, plot.panel} - {None} <= set(table)


def test_results_omit_single_subject_levels():
    data = DATA.assign(name=DATA["id"].where(DATA["id"] < "person005", "others").str.replace("person", "Ann"))
    fit = make_known_fit("y ~ week + name + (1 | id)", data, {}, draws=20, jitter=0.1)
    text = format_results(fit.results())
    assert "Ann" not in text
    assert "person" not in text
    assert "withheld" in text


def test_baseline_table_uses_first_visit_without_baseline():
    data = DATA.drop(index=0).assign(week=DATA["week"] + 1).sample(frac=1, random_state=0)
    fit = make_known_fit("y ~ week * arm + (1 | id)", data, {}, baseline={"columns": ["site", "z"]})
    first_visits = data.sort_values("week").groupby("id").first()
    drug, table = (
        first_visits[first_visits["arm"] == "drug"],
        fit.baseline().set_index(["variable", "level", "group"]),
    )
    assert table.loc[("site", "b", "drug (n=20)"), "percent"] == pytest.approx(
        100 * (drug["site"] == "b").mean()
    )
    assert table.loc[("z", "", "Total (n=40)"), ["mean", "sd"]].tolist() == pytest.approx(
        [first_visits["z"].mean(), first_visits["z"].std()]
    )


def test_small_baseline_cells_are_pooled_or_withheld():
    is_target_subject = DATA["id"] == "person001"
    data = DATA.assign(
        site=DATA["site"].mask(is_target_subject, "island"),
        age=DATA["age"].where(is_target_subject | (DATA["arm"] == "control")),
    )
    fit = make_known_fit("y ~ week * arm + (1 | id)", data, {})
    table = fit.baseline(columns=["site", "age"])
    sites = table[table["variable"] == "site"]
    assert "island" not in set(sites["level"])
    assert sites["n"].min() >= 3
    assert list(sites.groupby("group", sort=False)["n"].sum()) == [20, 20, 40]
    assert table.dropna(subset="mean")["group"].tolist() == ["Total (n=40)"]
    assert "island" in set(fit.baseline(columns="site", smallest_cell=1)["level"])


def test_lagged_covariance_uses_autocorrelation_of_later_outcome():
    values = {
        "sd ar1 y Intercept": 2.0,
        "sd residual y": 0.5,
        "correlation ar1 y Intercept z Intercept": 0.3,
        "autocorrelation ar1 y Intercept": 0.9,
        "autocorrelation ar1 z Intercept": 0.5,
    }
    fit = make_known_fit(
        make_formula_model("y ~ factor(week) + ar1(week | id)", "z ~ (1 | id) + ar1(week | id)"), DATA, values
    )
    assert fit.covariance()["estimate"].tolist() == pytest.approx([4.25, 0.6, 3, 0.9, 0.5])
    assert fit.covariance(lag=4)["estimate"].tolist() == pytest.approx(
        [4 * 0.81, 0.6 * 0.25, 0.6 * 0.81, 1.25]
    )
    assert fit.covariance(lag=20, correlation=True)["estimate"][0] == pytest.approx(4 * 0.9**10 / 4.25)


def test_covariances_over_time_include_random_slopes_and_visit_effects():
    values = {"sd id n week": 0.5, "sd id:week n Intercept": 2.0}
    fit = make_known_fit("n ~ week + (1 + week | id) + (1 | id:week)", DATA, values, family="poisson")
    assert fit.covariance(times=[2, 4])["estimate"].tolist() == pytest.approx([1 + 1 + 4, 1 + 2, 1 + 4 + 4])


def test_same_unit_covariance_includes_unit_effect():
    data, partners = make_survey_data()
    fit = make_known_fit(make_survey_model(), data, {"sd partner acts Intercept": 3.0}, {"partner": partners})
    table = fit.covariance().set_index(["units", "outcome", "outcome2"])["estimate"]
    assert (
        table["different units", "acts[pos]", "acts[pos]"],
        table["same unit", "acts[pos]", "acts[pos]"],
    ) == (1, 10)
    assert ("same unit", "acts[pos]", "acts[neg]") not in table


def test_subject_effects_and_curves_match_stated_effects():
    subject_effects = np.random.default_rng(0).normal(size=(40, 2))
    fit = make_known_fit(
        "n ~ week + (1 + week | id)",
        DATA,
        {"coefficient n week": 0.1},
        family="poisson",
        effects={"id": subject_effects},
    )
    assert fit.effects().set_index(["id", "term"]).loc[("person007", "week"), "estimate"] == pytest.approx(
        subject_effects[7, 1]
    )
    curve = fit.curves("person007")
    assert curve["estimate"].to_numpy() == pytest.approx(
        np.exp(subject_effects[7, 0] + (0.1 + subject_effects[7, 1]) * curve["week"])
    )
    pd.testing.assert_series_equal(
        curve["observed"], DATA["n"][28:32].astype(float), check_index=False, check_names=False
    )
    with pytest.raises(longwise.ModelError, match="no subject 'nobody'"):
        fit.curves("nobody")


def get_tabulated_times(data):
    results = make_known_fit("y ~ week * arm + (1 | id)", data, {}, draws=20, jitter=0.1).results()
    tables = {result.title: result.table for result in results}
    return tables["Profiles over time"]["week"], tables["Arms compared in change from baseline"]["week"]


@pytest.mark.parametrize("schedule", [[0, 4, 8, 12, 16, 24, 36, 48], range(10), range(0, 53, 4), range(53)])
def test_default_times_are_scheduled_visits_including_last(schedule):
    data = make_visit_data(visit_count=len(schedule)).assign(week=np.tile(schedule, 40))
    for times in get_tabulated_times(data):
        assert set(times) <= set(schedule)
        assert times.max() == schedule[-1]


def test_late_outlying_visits_are_trimmed_from_default_times():
    data = make_visit_data(subject_count=100, visit_count=7)
    time_factors = np.random.default_rng(0).uniform(1, 1.03, len(data)) + 0.5 * (data.index < 14)
    profile_times, comparison_times = get_tabulated_times(data.assign(week=data["week"] * time_factors))
    assert (profile_times.min(), profile_times.max()) == (0, 12)
    assert comparison_times.tolist() == [3, 6, 9, 12]
