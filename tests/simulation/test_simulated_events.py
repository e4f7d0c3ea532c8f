"""Simulated event times against their exact distributions, and the tables that record them."""

import numpy as np
import pandas as pd
import pytest
from event_trials import MARKER_VALUES, make_event, make_joint_model, make_schedule
from scipy import stats

import longwise

WEIBULL_VALUES = {"death Intercept": -1.5, "shape death": 1.0}


@pytest.mark.parametrize("shape", [0.4, 1.0, 2.5])
def test_weibull_times_after_entry_have_exponential_cumulative_hazards(shape):
    rows = pd.DataFrame({"entry": np.tile([0.0, 1.0], 1000), "x": np.repeat([0.0, 1.0], 1000)})
    model = {"event": make_event(formula="x", entry="entry")}
    values = {"Intercept": -0.5, "shape": shape, "x": 0.7}
    data = longwise.simulate(model, rows, values, seed=0, follow_up=40 ** (1 / shape)).data
    hazards = np.exp(-0.5 + 0.7 * data["x"]) * (data["end"] ** shape - data["entry"] ** shape)
    assert (data["status"] == "death").all()
    assert stats.kstest(hazards, "expon").pvalue > 0.001


def test_times_follow_each_subjects_trajectory_and_end_its_measurements():
    model, values = make_joint_model(make_event(formula="value(y)")), MARKER_VALUES | WEIBULL_VALUES
    simulation = longwise.simulate(model, make_schedule(2000), values | {"value(y)": 0.9}, seed=0)
    data, effects = simulation.data, simulation.effects["id"].astype(float).sort_values("id")
    subjects = data.groupby("id").first()
    slopes = 0.9 * (0.3 - 0.2 * (subjects["arm"] == "drug") + effects["y t"].to_numpy())
    hazards = (
        np.exp(-1.5 + 0.9 * effects["y Intercept"].to_numpy()) * np.expm1(slopes * subjects["end"]) / slopes
    )
    is_censored = subjects["status"] == "censored"
    # A censored exponential variable is completed by adding another.
    completed = hazards + is_censored * np.random.default_rng(1).exponential(size=2000)
    assert stats.kstest(completed, "expon").pvalue > 0.001
    assert (subjects["end"][is_censored] == 5).all()
    np.testing.assert_array_equal(data.groupby("id").size(), np.floor(subjects["end"]) + 1)


def test_competing_events_and_censoring_have_their_probabilities():
    events = [make_event(name, indicator=f"code == {code}") for name, code in (("death", 2), ("cure", 1))]
    values = {
        "death Intercept": np.log(0.2),
        "cure Intercept": np.log(0.1),
        "shape death": 1,
        "shape cure": 1,
    }
    follow_up = {"duration": 4, "accrual": 2, "loss_rate": 0.1}
    data = longwise.simulate(
        {"event": events}, pd.DataFrame({"id": range(4000)}), values, seed=0, follow_up=follow_up
    ).data
    exit_probability = 1 - (np.exp(-0.4 * 2) - np.exp(-0.4 * 4)) / (0.4 * 2)
    probabilities = np.array([1 - 0.75 * exit_probability, 0.25 * exit_probability, 0.5 * exit_probability])
    assert stats.chisquare(np.bincount(data["code"]), 4000 * probabilities).pvalue > 0.001


@pytest.mark.parametrize(
    "indicator", ["died", "died == 1", "died > 0", "died != 'alive'", "not alive", "code in [2, 3]"]
)
def test_original_model_reads_the_simulated_indicator(indicator):
    model = {"event": make_event(indicator=indicator)}
    data = longwise.simulate(model, pd.DataFrame({"id": range(60)}), WEIBULL_VALUES, seed=0, follow_up=5).data
    assert longwise.check(model, data).events["events"].item() == (data["end"] < 5).sum()


def test_recurrences_end_at_death_and_share_the_long_table():
    flare = make_event("flare", time="stop", indicator="flared", recurrent=True)
    model = make_joint_model(make_event(), flare)
    values = MARKER_VALUES | WEIBULL_VALUES | {"flare Intercept": -0.5, "shape flare": 1.0}
    data = longwise.simulate(model, make_schedule(500), values, seed=0).data
    subjects = data.groupby("id").agg({"end": "first", "stop": "max", "flared": "sum"})
    np.testing.assert_array_equal(subjects["stop"], subjects["end"])
    expected_count = np.exp(-0.5) * subjects["end"].sum()
    assert abs(subjects["flared"].sum() - expected_count) < 3.5 * np.sqrt(expected_count)
    summary = longwise.check(model, data)
    assert summary.events["events"].tolist()[1] == subjects["flared"].sum()
    assert summary.outcomes[["missing", "left out"]].to_numpy().tolist() == [[0, 0]]


def test_units_of_removed_visits_are_removed():
    model = make_joint_model(make_event()) | {
        "units": {"partner": {"within": ["id", "t"], "counts": "n"}},
        "outcome": [
            {"formula": "n ~ 1", "family": "poisson"},
            {"formula": "acts ~ 1", "family": "poisson", "per": "partner", "total": "total"},
        ],
    }
    values = WEIBULL_VALUES | {"n Intercept": 0.5, "acts Intercept": 1}
    simulation = longwise.simulate(model, make_schedule(30), values, seed=0)
    assert len(simulation.units["partner"]) == simulation.data["n"].sum()
    np.testing.assert_array_equal(simulation.sums["acts"], simulation.data["total"])
    assert longwise.check(model, simulation.data, units=simulation.units).parameter_count == 4


def test_dropout_removes_the_later_visits():
    model = make_joint_model({"name": "dropout", "dropout": True, "baseline": "weibull"})
    values = MARKER_VALUES | {"dropout Intercept": -1.5, "shape dropout": 1.0}
    data = longwise.simulate(model, make_schedule(2000), values, seed=0).data
    expected = -np.diff(np.exp(-np.exp(-1.5) * np.arange(6)), append=0)
    assert stats.chisquare(np.bincount(data.groupby("id").size())[1:], 2000 * expected).pvalue > 0.001
    with pytest.raises(longwise.ModelError, match="would count that as dropout"):
        longwise.simulate(model, make_schedule(10), values, follow_up={"loss_rate": 1}, seed=0)


@pytest.mark.parametrize(
    ("follow_up", "values", "message"),
    [
        (None, WEIBULL_VALUES, "give the time at which subjects are censored"),
        ("planned", WEIBULL_VALUES, "no column 'planned'"),
        ({"duration": 2, "accrual": 3}, WEIBULL_VALUES, "not after entry"),
        (2, WEIBULL_VALUES | {"shape death": 0}, "must be above 0"),
        (2, {"shape death": 1}, "give a value for"),
    ],
)
def test_invalid_input_is_refused(follow_up, values, message):
    with pytest.raises(longwise.LongwiseError, match=message):
        longwise.simulate(
            {"event": make_event()}, pd.DataFrame({"id": range(9)}), values, follow_up=follow_up
        )
