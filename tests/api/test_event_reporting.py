"""Results and counts for event data in common layouts: composite endpoints, clocks in days, and joined tables."""

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_design
from event_data import DEATH, make_event_data, make_joint_model
from small_fits import run_small_fit

import longwise
from longwise import derived
from longwise.design.events.competing import find_competing_events
from longwise.posterior.data_summary import count_observations


def make_endpoints(subject_count=300):
    """Return exponential times to relapse and death, and their composite `pfs`, censored at 4."""
    rng = np.random.default_rng(0)
    relapse, death = rng.exponential([[3], [4]], (2, subject_count))
    relapse[0] = death[0] = 1.0  # a tie of two distinct events
    first_time = np.minimum(np.minimum(relapse, death), 4)
    return pd.DataFrame(
        {
            "id": np.arange(subject_count),
            "dose": 10 * (np.arange(subject_count) % 2),
            "first_time": first_time,
            "pfs_time": first_time,
            "death_time": np.minimum(death, 4),
            "relapse": 1 * (relapse == first_time),
            "pfs": 1 * (first_time < 4),
            "death": 1 * (death < 4),
            "first_death": 1 * (death == first_time),
        }
    )


def make_endpoint_model(time_columns, formula="1"):
    events = [
        {"name": name, "time": time, "indicator": name, "formula": formula, "baseline": "weibull"}
        for name, time in time_columns.items()
    ]
    return {"subject": "id", "event": events}


@pytest.mark.parametrize(
    ("time_columns", "expected"),
    [
        ({"pfs": "pfs_time", "death": "death_time"}, [[], []]),
        ({"pfs": "first_time", "relapse": "first_time"}, [[], []]),
        ({"pfs": "pfs_time", "relapse": "first_time"}, [[], []]),
        ({"relapse": "first_time", "death": "death_time"}, [["death"], []]),
        ({"relapse": "first_time", "first_death": "first_time"}, [["first_death"], ["relapse"]]),
    ],
)
def test_composite_event_does_not_compete_with_its_component(time_columns, expected):
    data = make_endpoints()
    design = make_design(make_endpoint_model(time_columns), data)
    assert list(find_competing_events(design, np.arange(len(data))).values()) == expected


def test_composite_survival_counts_each_death_once():
    data = make_endpoints()
    fit = run_small_fit(make_endpoint_model({"pfs": "pfs_time", "death": "death_time"}), data, draws=100)
    result = derived.survival(fit, times=2)
    expected = [(data[column] > 2).mean() for column in ("pfs_time", "death_time")]
    assert list(result.table["event"]) == ["pfs", "death"]
    # The tolerance is the standard error of the observed proportion.
    np.testing.assert_allclose(result.table["estimate"], expected, atol=0.028)
    assert set(result.wide.index.get_level_values(-1)) == {"time 2"}
    assert list(fit.predict_risk(landmark=0, horizon=2, ids=[1]).risks["event"]) == ["pfs", "death"]


def test_association_states_the_link_scale():
    marker = {"formula": "n ~ t + (1 | id)", "family": "poisson"}
    fit = run_small_fit(
        make_joint_model("value(n)", [marker], baseline="weibull"), make_event_data(30), draws=50
    )
    assert list(fit.hazard_ratios()["row"]) == ["value(n), per unit on the log scale"]


def test_numeric_arm_compares_its_two_codes():
    model = make_endpoint_model({"relapse": "first_time", "death": "death_time"}, "dose") | {"arm": "dose"}
    fit = run_small_fit(model, make_endpoints(), draws=50)
    for at, comparison, difference in ({}, "10 against 0", 10), ({"dose": 10}, "0 against 10", -10):
        draws = fit.hazard_ratios("death", at=at, summary=False)
        assert set(draws["comparison"]) == {comparison}
        np.testing.assert_allclose(np.log(draws["value"]), difference * fit.draws()["coefficient death dose"])
    assert "same hazard of death before and after relapse" in derived.survival(fit, times=2).caption


@pytest.fixture(scope="module")
def joined_inputs():
    data = make_event_data(40)
    data = data.assign(t=365 * data["t"], end=365 * data["end"])
    visits = data.dropna()[["id", "t", "y"]]
    visits.loc[0, "y"] = np.nan
    marker = {"formula": "y ~ t + t:arm + (1 + t | id)"}
    model = make_joint_model("arm + slope(y) + area(y)", [marker], baseline="weibull")
    return visits, data.drop_duplicates("id")[["id", "arm", "end", "status"]], model


@pytest.fixture(scope="module")
def joined_fit(joined_inputs, tmp_path_factory):
    visits, subjects, model = joined_inputs
    directory = tmp_path_factory.mktemp("joined")
    subjects.to_csv(directory / "subjects.csv", index=False)
    join = {"subjects": {"data": str(directory / "subjects.csv"), "on": "id"}}
    run_small_fit(model | {"join": join}, visits, draws=50).save(directory / "fit")
    return longwise.load(directory / "fit"), (directory / "fit" / "report.html").read_text()


def test_slope_and_area_in_days_are_per_hundred_days(joined_fit):
    fit, _ = joined_fit
    draws = fit.hazard_ratios(summary=False)
    for term, increment in ("slope(y)", 0.01), ("area(y)", 100):
        rows = draws[draws["covariate"] == term]
        assert set(rows["comparison"]) == {f"per {increment} units"}
        np.testing.assert_allclose(
            np.log(rows["value"]), increment * fit.draws()[f"coefficient death {term}"], atol=1e-9
        )
    with pytest.raises(longwise.ModelError, match=r"^hazard_ratio: per"):
        fit.hazard_ratios(per={"slope(y)": -1})


def test_main_result_states_the_total_effect(joined_fit):
    _, report = joined_fit
    assert "This is the direct effect only, without the part through y." in report
    assert "the hazard ratio (death, drug against control, total) is" in report


def test_rows_added_for_joined_subjects_are_not_missing_values(joined_inputs, joined_fit):
    row_count, (fit, report) = len(joined_inputs[0]), joined_fit
    assert count_observations(fit.design).loc[0, ["values", "missing"]].tolist() == [row_count - 1, 1]
    assert f"y: 1 of {row_count} values missing." in fit.notices
    assert f": {row_count} rows" in report
    assert f"The data had {row_count} records of 40 subjects" in report


@pytest.mark.parametrize(
    ("indicator", "message"),
    [("status", "State which value is the event"), ("code", "code == 2"), ("CNSR", "CNSR == 0")],
)
def test_ambiguous_indicator_column_is_rejected(indicator, message):
    data = make_event_data().drop_duplicates("id")
    data = data.assign(code=1 + (data["status"] == "dead"), CNSR=1 * (data["status"] != "dead"))
    with pytest.raises(longwise.ModelError, match=message):
        make_design({"event": DEATH | {"indicator": indicator}}, data)
