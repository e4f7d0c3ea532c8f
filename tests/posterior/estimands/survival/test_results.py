"""Hazard ratios and standardised curves against formulas written out for each model."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from event_trials import MARKER_VALUES, make_event, make_joint_model, make_schedule
from scipy.integrate import cumulative_trapezoid
from small_fits import run_small_fit

import longwise

MODEL = make_joint_model(make_event("death", "age + arm * value(y)"), make_event("cure", "slope(y)"))
VALUES = MARKER_VALUES | {
    "death Intercept": -2.2,
    "shape death": 1.2,
    "death age": 0.5,
    "death arm[drug]": -0.3,
    "death value(y)": 0.8,
    "death arm[drug]:value(y)": 0.2,
    "cure Intercept": -2.0,
    "shape cure": 0.7,
    "cure slope(y)": -1.5,
}


@pytest.fixture(scope="module")
def trial():
    follow_up = {"duration": 6, "accrual": 2}
    return longwise.simulate(MODEL, make_schedule(120), VALUES, seed=1, follow_up=follow_up).data


@pytest.fixture(scope="module")
def fit(trial):
    return run_small_fit(MODEL, trial, draws=100)


def get_draw(fit, chain, draw):
    return fit.draws().rename(columns=lambda name: name.removeprefix("coefficient ")).loc[chain, draw]


def integrate_curves(p, ages, is_treated, is_marker_treated, stop):
    """Return survival, the incidence of death and the restricted mean at `stop`, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(12)
    z0, z1 = (grid.reshape(-1, 1, 1) for grid in np.meshgrid(nodes, nodes))
    weights, rho = (
        np.outer(weights, weights).ravel() / weights.sum() ** 2,
        p["correlation id y Intercept y t"],
    )
    slope = p["y t"] + p["y t:arm[drug]"] * is_marker_treated
    slope = slope + p["sd id y t"] * (rho * z0 + np.sqrt(1 - rho**2) * z1)
    t = stop * np.linspace(0, 1, 151) ** 3
    marker = p["y Intercept"] + p["sd id y Intercept"] * z0 + slope * t
    association = p["death value(y)"] + p["death arm[drug]:value(y)"] * is_treated
    linear = p["death Intercept"] + p["death arm[drug]"] * is_treated + p["death age"] * ages[:, None]
    death = cumulative_trapezoid(np.exp(linear + association * marker), t ** p["shape death"], initial=0)
    cure = np.exp(p["cure Intercept"] + p["cure slope(y)"] * slope) * t ** p["shape cure"]
    survival = np.exp(-death - cure)
    death_share = np.diff(death) / np.diff(death + cure)
    measures = survival[..., -1], (-np.diff(survival) * death_share).sum(-1), np.trapezoid(survival, t)
    return np.array([weights @ measure.mean(axis=1) for measure in measures])


def test_curves_equal_quadrature_over_covariates_and_effects(fit, trial):
    ages, parameters = trial.groupby("id")["age"].first().to_numpy(), get_draw(fit, 1, 40)
    expected = np.array([integrate_curves(parameters, ages, arm, arm, 4) for arm in (0, 1)])
    for index, measure in enumerate(["survival", "incidence", "restricted_mean"]):
        draws = fit.survival("death", measure=measure, times=4, summary=False).query(
            "chain == 1 and draw == 40"
        )
        assert list(draws["group"]) == ["control", "drug", "drug minus control"]
        # The tolerance is a twentieth of the posterior sd.
        tolerance = 0.002 * (4 if measure == "restricted_mean" else 1)
        np.testing.assert_allclose(
            draws["value"], [*expected[:, index], *np.diff(expected[:, index])], atol=tolerance
        )


def test_mediation_splits_the_total_effect(fit, trial):
    ages, p = trial.groupby("id")["age"].first().to_numpy(), get_draw(fit, 0, 7)
    control, direct, treated = (integrate_curves(p, ages, *arms, 4)[1] for arms in ((0, 0), (1, 0), (1, 1)))
    keys = {"times": 4, "mediation": True, "summary": False}
    draws = fit.survival("death", **keys).query("chain == 0 and draw == 7")
    assert list(draws["effect"]) == ["total", "direct", "through the markers"]
    np.testing.assert_allclose(
        draws["value"], [treated - control, direct - control, treated - direct], atol=0.002
    )
    ratios = fit.survival("death", measure="hazard_ratio", **keys).query("chain == 0 and draw == 7")
    log_direct = p["death arm[drug]"] + p["death arm[drug]:value(y)"] * (p["y Intercept"] + 4 * p["y t"])
    log_indirect = (p["death value(y)"] + p["death arm[drug]:value(y)"]) * 4 * p["y t:arm[drug]"]
    np.testing.assert_allclose(np.log(ratios["value"]), [log_direct + log_indirect, log_direct, log_indirect])


def test_hazard_ratios_follow_interactions_and_increments(fit):
    p = get_draw(fit, 0, 3)
    draws = fit.hazard_ratios(per={"age": 10}, at={"value(y)": 2}, summary=False).query(
        "chain == 0 and draw == 3"
    )
    expected = {
        "age, per 10 units": 10 * p["death age"],
        "arm, drug against control, at value(y) = 2": p["death arm[drug]"]
        + 2 * p["death arm[drug]:value(y)"],
        "value(y), per unit, at arm = control": p["death value(y)"],
        "value(y), per unit, at arm = drug": p["death value(y)"] + p["death arm[drug]:value(y)"],
        "slope(y), per unit": p["cure slope(y)"],
    }
    assert dict(zip(draws["row"], np.log(draws["value"]), strict=True)) == pytest.approx(expected)


def test_thinned_draws_keep_their_indices(fit):
    all_draws, thinned = (fit.survival("death", times=2, draws=count, summary=False) for count in (200, 100))
    assert set(thinned["draw"]) == set(range(0, 100, 2))
    expected = all_draws[all_draws["draw"] % 2 == 0]["value"]
    np.testing.assert_allclose(thinned["value"], expected, atol=0.002)


def test_report_is_complete_and_discloses_no_event_time(fit, trial, tmp_path):
    report, subjects = fit.report(), trial.groupby("id").first()
    report.write(tmp_path, report_format="docx")
    assert not report.failures
    assert "cause-specific hazard of death" in report.methods
    assert "Missing outcomes were assumed" not in report.methods
    counts = report.tables["events"].set_index("event")["events"]
    assert counts.to_dict() == {name: (subjects["status"] == name).sum() for name in ("death", "cure")}
    curves = next(table for name, table in report.tables.items() if "cumulative-incidence-by" in name)
    for (event, arm), rows in curves[curves["contrast"] == ""].groupby(["event", "group"]):
        in_arm = subjects[subjects["arm"] == arm]
        for column, times in (
            ("observed", in_arm["end"][in_arm["status"] == event]),
            ("at_risk", in_arm["end"]),
        ):
            edges = [*rows.dropna(subset=column)["time"], np.inf]
            assert len(edges) > 3
            assert not {1, 2} & {times.between(*pair, inclusive="right").sum() for pair in pairwise(edges)}
        for time, count in rows.dropna(subset="at_risk")[["time", "at_risk"]].to_numpy():
            assert count == (in_arm["end"] >= time).sum()
    assert not any(
        "age" in table.get("covariate", pd.Series()).to_numpy()
        for name, table in report.tables.items()
        if "hazard" not in name
    )
    assert set(report.tables["dropout"]["status"]) >= {"Seen until an event ended follow-up"}


def test_visits_after_an_event_are_not_counted_as_missing(trial):
    subjects = trial.groupby("id")[["end", "status"]].first()
    rows = make_schedule(120).join(subjects, on="id").merge(trial[["id", "t", "y"]], how="left")
    expected_count = (rows["y"].isna() & (rows["status"] == "censored")).sum()
    assert longwise.check(MODEL, rows).outcomes["missing"].item() == expected_count
    assert f"exclude: {expected_count} of" in " ".join(longwise.check(MODEL, trial).sizes)


def test_estimand_refuses_a_joint_model(fit):
    with pytest.raises(longwise.ModelError, match="joint model also learns"):
        fit.estimand(at={"t": 3})


def test_plot_draws_each_arms_step_curve(fit):
    figure = fit.plot("survival", of="death", times=[2, 4])
    assert [line.get_drawstyle() for line in figure.axes[0].lines].count("steps-post") == 2
    assert len(fit.plot("hazard_ratios").axes) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"survival": {"of": "deth"}}, "Did you mean 'death'"),
        ({"survival": {"measure": "count"}}, "not recurrent"),
        ({"survival": {"by": "age"}}, "is continuous"),
        ({"survival": {"times": 1, "start": 2}}, "after start"),
        ({"hazard_ratio": {"per": {"arm": 2}}}, "is a factor"),
        ({"hazard_ratio": {"at": {"weight": 2}}}, "no term 'weight'"),
    ],
)
def test_invalid_request_is_refused_before_sampling(trial, keys, message):
    with pytest.raises(longwise.ModelError, match=message):
        longwise.check(MODEL | keys, trial)


def test_event_model_alone_with_delayed_entry_and_nonlinear_terms(tmp_path):
    rows = make_schedule(150, [0]).assign(
        dose=lambda rows: np.exp(rows["age"]), entry=lambda rows: 50 + rows["id"] / 15
    )
    model = {"arm": "arm", "event": make_event("death", "arm + log(dose)", entry="entry")}
    values = {"Intercept": -2.5, "shape": 1.0, "arm[drug]": -0.5, "log(dose)": 0.4}
    data = longwise.simulate(model, rows[["arm", "dose", "entry"]], values, seed=2, follow_up=75).data
    fit = run_small_fit(model, data, draws=100)
    p, ratios = get_draw(fit, 0, 0), fit.hazard_ratios(summary=False).query("chain == 0 and draw == 0")
    upper, lower = map(float, ratios["comparison"].iloc[1].split(" against "))
    assert (lower, upper) == pytest.approx(tuple(data["dose"].quantile([0.25, 0.75])), rel=0.05)
    np.testing.assert_allclose(
        ratios["value"], [np.exp(p["death arm[drug]"]), (upper / lower) ** p["death log(dose)"]]
    )
    curve = fit.survival(summary=False).query("chain == 0 and draw == 0 and group == 'control'")
    times = curve["time"].to_numpy()[:, None]
    assert times[0] > 50
    rates = np.exp(p["death Intercept"]) * data["dose"].to_numpy() ** p["death log(dose)"]
    expected = np.exp(-rates * (times ** p["shape death"] - times[0] ** p["shape death"])).mean(axis=1)
    np.testing.assert_allclose(curve["value"], expected, atol=1e-4)
    report = fit.report()
    report.write(tmp_path)
    assert not report.failures
    assert "data" not in report.tables
    assert "missing at random" not in report.methods
    with pytest.raises(longwise.ModelError, match=r"no \[\[outcome\]\]"):
        fit.quantity()


def test_conditions_separation_and_single_subjects_in_hazard_ratios():
    rows = make_schedule(120, [0]).assign(rare=lambda rows: (rows["id"] == 4) * 1.0)
    values = {"Intercept": -1.0, "shape": 1.0}
    data = longwise.simulate({"event": make_event()}, rows, values, seed=5, follow_up=5).data
    data["status"] = data["status"].where(data["arm"] == "control", "censored")
    fit = run_small_fit(
        {"arm": "arm", "event": make_event("death", "arm + I(age < -1) + rare")}, data, draws=100
    )
    draws = fit.hazard_ratios(summary=False).query("covariate == 'age'")
    assert set(draws["comparison"]) == {"I(age < -1) true against false"}
    np.testing.assert_allclose(np.log(draws["value"]), fit.draws().filter(like="age < -1").squeeze())
    table = next(result.table for result in fit.results() if result.title == "Hazard ratios").set_index(
        "covariate"
    )
    assert list(table.index) == ["arm", "age"]
    assert table.loc["arm", "upper"] < 1
    assert not table.loc["arm", "marked"]


def test_mean_count_integrates_the_frailty():
    model = {"subject": "id", "arm": "arm", "event": make_event("flare", "arm + (1 | id)", recurrent=True)}
    values = {"Intercept": -0.8, "shape": 0.8, "arm[drug]": -0.5, "sd id Intercept": 0.9}
    data = longwise.simulate(model, make_schedule(80, [0]), values, seed=3, follow_up=4).data
    fit = run_small_fit(model, data, draws=100)
    p, draws = get_draw(fit, 0, 0), fit.survival(times=3, summary=False).query("chain == 0 and draw == 0")
    control = 3 ** p["shape flare"] * np.exp(p["flare Intercept"] + p["sd id flare Intercept"] ** 2 / 2)
    ratio = np.exp(p["flare arm[drug]"])
    np.testing.assert_allclose(draws["value"], [control, control * ratio, ratio], rtol=0.005)
    expected_counts = data.query("status == 'flare' and end <= 3").groupby("arm").size() / 40
    np.testing.assert_allclose(fit.survival(times=3)["observed"][:2], expected_counts)
    checks = fit.checks().events
    assert len(checks) >= 4
    assert checks["p"].between(0.005, 0.995).all()


def test_predictive_check_reveals_a_wrong_baseline():
    rng = np.random.default_rng(4)
    times = np.where(rng.random(400) < 0.4, rng.exponential(0.5, 400), rng.normal(8, 1, 400))
    data = pd.DataFrame({"end": times, "status": "death"})
    checks = run_small_fit({"event": make_event()}, data, draws=100).checks().events
    np.testing.assert_allclose(checks["observed"], [(times > time).mean() for time in checks["time"]])
    assert (abs(checks["p"] - 0.5) > 0.49).any()
