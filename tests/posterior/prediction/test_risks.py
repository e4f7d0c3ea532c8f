"""Dynamic risks and outcomes at known parameters, against dense quadrature."""

import known_joint_model as joint
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

from longwise import DataError, ModelError

DRAW_COUNT = 2000
DATA = joint.simulate_subjects(30, seed=1)
NEW_ROWS = pd.DataFrame(
    {"id": list("pppqqr"), "t": [0, 1, 3, 0, 0.5, 4], "x": [1, 1, 1, 0, 0, 1], "y": [2, 4, 9, 0, 0, 3]}
)
SURVIVOR = DATA.query("end > 3 and status == 'death'")["id"].iloc[0]


@pytest.fixture(scope="module")
def fit():
    return joint.make_point_mass_fit(joint.make_model(), DATA)


def assert_summary(row, values, weights):
    """The mean of `row` must be that of `values` within Monte Carlo error, and so must its sd."""
    mean = np.average(values, weights=weights)
    variance, fourth_moment = (np.average((values - mean) ** power, weights=weights) for power in (2, 4))
    assert abs(row["mean"] - mean) < 4.5 * np.sqrt(variance / DRAW_COUNT)
    assert abs(row["sd"] ** 2 - variance) < 4.5 * np.sqrt((fourth_moment - variance**2) / DRAW_COUNT)


def assert_matches_quadrature(prediction, data, family="gaussian", entry=0):
    assert len(prediction.risks)
    for (subject, landmark), risks in prediction.risks.groupby(["id", "landmark"], observed=True):
        rows = data[data["id"] == subject]
        history, x = rows.assign(y=rows["y"].where(rows["t"] <= landmark)), rows["x"].iloc[0]
        weights = joint.compute_joint_density(history, landmark, family=family, entry=entry)
        for _, row in risks.iterrows():
            names = row["event"].split(" or ")
            assert_summary(
                row,
                sum(joint.compute_incidence(name, x, landmark, row["horizon"]) for name in names),
                weights,
            )
        row = prediction.outcomes[prediction.outcomes["id"] == subject].iloc[-1]
        eta = joint.INTERCEPT + joint.SLOPE * row["time"] + joint.EFFECT_GRID
        assert_summary(row, eta if family == "gaussian" else np.exp(eta), weights)


@pytest.mark.parametrize(("family", "landmark"), [("gaussian", 2.5), ("gaussian", 0), ("poisson", 2.5)])
def test_new_subjects_match_quadrature(family, landmark):
    fit = joint.make_point_mass_fit(joint.make_model(family), joint.simulate_subjects(30, 1, family))
    prediction = fit.predict_risk(NEW_ROWS, landmark=landmark, horizon=[0.7, 3], draws=DRAW_COUNT)
    assert len(prediction.risks) == 3 * 3 * 2
    assert_matches_quadrature(prediction, NEW_ROWS, family)


def test_default_landmark_is_last_measurement(fit):
    prediction = fit.predict_risk(NEW_ROWS, horizon=2, draws=DRAW_COUNT)
    assert prediction.risks["landmark"].tolist() == [3, 0.5, 4] * 3
    assert_matches_quadrature(prediction, NEW_ROWS)


@pytest.mark.parametrize(
    "rows", [None, DATA, DATA.query("t == 0")[["id", "t", "x"]]], ids=["none", "all", "ids"]
)
def test_known_subject_uses_nothing_after_landmark(fit, rows):
    prediction = fit.predict_risk(rows, landmark=1.5, horizon=2, ids=SURVIVOR, draws=DRAW_COUNT)
    assert set(prediction.risks["subject_is"]) == {"known"}
    assert_matches_quadrature(prediction, DATA)


def test_subject_with_earlier_event_has_no_risk(fit):
    risks = fit.predict_risk(landmark=2, horizon=1, draws=20).risks.query("event == 'death'")
    expected_ids = DATA.query("end <= 2 and status != 'censored'")["id"].unique()
    assert risks.loc[risks["mean"].isna(), "id"].tolist() == risks.loc[risks["note"] != "", "id"].tolist()
    assert risks.loc[risks["mean"].isna(), "id"].tolist() == expected_ids.tolist() != []


def test_survival_before_delayed_entry_is_not_scored():
    fit = joint.make_point_mass_fit(joint.make_model(entry="start"), DATA.assign(start=DATA["end"] / 3))
    rows = NEW_ROWS.query("id == 'p'").assign(start=3)
    assert_matches_quadrature(fit.predict_risk(rows, landmark=4, horizon=1, draws=DRAW_COUNT), rows, entry=3)


def test_missing_covariate_gives_note(fit):
    rows = NEW_ROWS.assign(x=[None, 1, 1, None, None, 1])
    risks = fit.predict_risk(rows, horizon=1, draws=20).risks.query("event == 'death'")
    assert (
        risks["mean"].isna().tolist()
        == risks["note"].str.contains("covariate").tolist()
        == [False, True, False]
    )


@pytest.mark.parametrize(
    ("columns", "options", "end", "status"),
    [
        ({}, {}, 3, "censored"),
        ({"end": 5, "status": "death"}, {}, 5, "death"),
        ({"end": 1, "status": "censored"}, {}, 3, "censored"),
        ({"end": 5, "status": "death"}, {"landmark": 4}, 4, "censored"),
    ],
)
def test_new_subject_outcome_is_conditional_on_follow_up(fit, columns, options, end, status):
    rows = pd.DataFrame({"id": "p", "t": [0, 3, 6], "x": 1, "y": [2, 4, None], **columns})
    row = fit.predict(rows, draws=DRAW_COUNT, **options).iloc[-1]
    weights = joint.compute_joint_density(rows, end, status)
    assert_summary(row, joint.INTERCEPT + joint.SLOPE * 6 + joint.EFFECT_GRID, weights)


def test_known_subject_outcome_is_conditional_on_fitted_event(fit):
    fitted_rows = DATA[DATA["id"] == SURVIVOR]
    rows = pd.DataFrame({"id": SURVIVOR, "t": [0.5, 2.5], "x": fitted_rows["x"].iloc[0], "y": [3, None]})
    weights = joint.compute_joint_density(pd.concat([fitted_rows, rows]), fitted_rows["end"].iloc[0], "death")
    row = fit.predict(rows, draws=DRAW_COUNT).iloc[-1]
    assert_summary(row, joint.INTERCEPT + joint.SLOPE * 2.5 + joint.EFFECT_GRID, weights)
    with pytest.raises(DataError, match=r"value '20'.*later than the subject's event 'death'"):
        fit.predict(rows.assign(t=[0.5, 20], y=[None, 3]))


def test_model_without_events_predicts_after_landmark():
    fit = joint.make_point_mass_fit("y ~ t + (1 | id)", DATA)
    table, rows = fit.predict(landmark=1, draws=DRAW_COUNT), DATA[DATA["id"] == SURVIVOR]
    weights = joint.compute_joint_density(rows.query("t <= 1"), 0)
    for _, row in table[table["id"] == SURVIVOR].iterrows():
        assert_summary(row, joint.INTERCEPT + joint.SLOPE * row["t"] + joint.EFFECT_GRID, weights)
    with pytest.raises(ModelError, match=r"no \[\[event\]\]"):
        fit.predict_risk(horizon=1)


@pytest.mark.parametrize("landmark", [0, 2])
def test_event_model_alone_matches_adaptive_quadrature(landmark):
    """Without effects there is no Monte Carlo error, so this bounds the error of the integration."""
    fit = joint.make_point_mass_fit(
        {"event": joint.make_model(formula="x")["event"]}, DATA.drop_duplicates("id")
    )
    risks = fit.predict_risk(pd.DataFrame({"x": [1]}), landmark=landmark, horizon=6, draws=2).risks
    weibulls = [
        stats.weibull_min(shape, scale=np.exp(-(intercept + coefficient) / shape))
        for intercept, coefficient, _, shape in joint.HAZARDS.values()
    ]
    expected = [
        integrate.quad(
            lambda t, cause=cause, competitor=competitor: cause.pdf(t) * competitor.sf(t),
            landmark,
            landmark + 6,
        )[0]
        / (cause.sf(landmark) * competitor.sf(landmark))
        for cause, competitor in (weibulls, weibulls[::-1])
    ]
    assert risks["mean"].tolist() == pytest.approx([*expected, sum(expected)], abs=1e-4)
    with pytest.raises(ModelError, match="predict_risk"):
        fit.predict()


def test_recurrent_event_is_conditional_on_earlier_recurrences():
    event = {
        "name": "fall",
        "time": "end",
        "indicator": "fell == 1",
        "formula": "(1 | id)",
        "recurrent": True,
    }
    data = pd.DataFrame(
        {"id": list("aaaaabbc"), "end": [0.5, 1, 1.8, 2.5, 4, 3, 4, 4], "fell": [1, 1, 1, 1, 0, 1, 0, 0]}
    )
    values = {
        ("coefficient", "fall", "Intercept"): -1,
        ("shape", "fall", ""): 1.2,
        ("sd", "fall", "Intercept"): 0.8,
    }
    fit = joint.make_point_mass_fit({"subject": "id", "event": event | {"baseline": "weibull"}}, data, values)
    risks = fit.predict_risk(landmark=2, horizon=1, draws=DRAW_COUNT).risks.set_index(["id", "quantity"])
    rate = np.exp(joint.EFFECT_GRID - 1)
    for subject, count in ("a", 3), ("b", 0):
        weights = stats.norm.pdf(joint.EFFECT_GRID, 0, 0.8) * stats.poisson.pmf(count, rate * 2**1.2)
        expected_count = rate * (3**1.2 - 2**1.2)
        assert_summary(risks.loc[subject, "expected_count"], expected_count, weights)
        assert_summary(risks.loc[subject, "risk"], -np.expm1(-expected_count), weights)


def test_dropout_neither_competes_nor_follows_from_new_rows():
    """The hazard of dropout is constant, so it informs no effect."""
    model = joint.make_model()
    model["event"].append({"name": "dropout", "dropout": True, "baseline": "weibull"})
    values = joint.PARAMETER_VALUES | {
        ("coefficient", "dropout", "Intercept"): -1,
        ("shape", "dropout", ""): 1,
    }
    fit = joint.make_point_mass_fit(model, DATA[(DATA["id"] != SURVIVOR) | (DATA["t"] < 1)], values)
    prediction = fit.predict_risk(NEW_ROWS, landmark=2.5, horizon=2, ids="q", draws=DRAW_COUNT)
    is_dropout = prediction.risks["event"] == "dropout"
    assert prediction.risks.loc[is_dropout, "mean"].item() == pytest.approx(-np.expm1(-2 * np.exp(-1)))
    prediction.risks = prediction.risks[~is_dropout]
    assert_matches_quadrature(prediction, NEW_ROWS)


def test_plot_shows_history_and_risks(fit):
    prediction = fit.predict_risk(NEW_ROWS, landmark=2, horizon=3, ids="p", draws=50)
    outcome_axes, risk_axes = prediction.plot().axes
    assert outcome_axes.lines[-1].get_xydata().tolist() == [[0, 2], [1, 4]]
    assert [line.get_ydata()[-1] for line in risk_axes.lines[1:]] == prediction.risks["mean"].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 0}, "horizon must be"),
        ({"horizon": "2"}, "horizon must be"),
        ({"horizon": []}, "horizon must be"),
        ({"landmark": -1}, "landmark must be at least 0"),
        ({"landmark": np.nan}, "landmark must be a finite number"),
        ({"ids": "s999"}, "no subject 's999'"),
        ({"subjects": "typical"}, "typical subject has no history"),
    ],
)
def test_invalid_option_raises_model_error(fit, options, message):
    with pytest.raises(ModelError, match=message):
        fit.predict_risk(**{"horizon": 1} | options)
