"""Events are read from the long table or a joined one, and invalid input is rejected with its location."""

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_design
from event_data import DEATH, MARKER, make_event_data, make_joint_model

from longwise import DataError, ModelError
from longwise.api.fitting import load_and_prepare_model
from longwise.model.structure import MAIN

SUBJECT_COLUMNS = ["id", "arm", "end", "status"]


def list_intervals(design, event_index=0):
    event = design.events[event_index]
    ids = design.records[MAIN].frame["id"].iloc[event.rows].astype(str)
    return list(zip(ids, event.start.tolist(), event.stop.tolist(), event.count.tolist(), strict=True))


def test_each_subject_counts_once_even_without_a_measurement():
    data = make_event_data()
    expected = [(row.id, 0, row.end, row.status == "dead") for row in data.drop_duplicates("id").itertuples()]
    assert list_intervals(make_design(make_joint_model(), data.sample(frac=1, random_state=0))) == expected


def test_scale_counts_each_subject_once():
    design = make_design(make_joint_model("scale(age)"), make_event_data())
    index = [key.term for key in design.coefficients].index("scale(age)")
    linear = design.events[0].hazard_at_stop.linear
    assert linear.matrix[:, linear.coefficients == index].std(ddof=1) == pytest.approx(1)


def test_joined_table_adds_its_unmeasured_subjects():
    data, model = make_event_data(), make_joint_model("arm + age + value(y)")
    subjects = data.drop_duplicates("id")
    tables = {"events": subjects[SUBJECT_COLUMNS], "baseline": subjects[["id", "age"]]}
    joins = {name: {"on": "id"} for name in tables}
    design = make_design(model, data.dropna()[["id", "arm", "t", "y"]], tables, join=joins)
    expected = make_design(model, data)
    assert list_intervals(design) == list_intervals(expected)
    np.testing.assert_array_equal(*(d.events[0].hazard_at_stop.linear.matrix for d in (design, expected)))
    assert np.isfinite(design.responses[0].y).sum() == data["y"].count()
    assert any("1 subject with no row" in warning for warning in design.warnings)


@pytest.mark.parametrize(
    ("where", "is_kept"),
    [("t > 0", "end > 0"), ("arm == 'drug'", "arm == 'drug'"), ("age > 50", "age > 50 and id != 's11'")],
)
def test_where_excludes_joined_subjects_only_by_their_own_columns(where, is_kept):
    data = make_event_data()
    subjects = data.drop_duplicates("id")
    visits, tables = data.dropna()[["id", "arm", "age", "t", "y"]], {"events": subjects[SUBJECT_COLUMNS]}
    design = make_design(make_joint_model(), visits, tables, join={"events": {"on": "id"}}, where=where)
    assert [row[0] for row in list_intervals(design)] == subjects.query(is_kept)["id"].tolist()


def test_adam_tables_may_share_column_names():
    data = make_event_data()
    visits = data.dropna()[["id", "t"]].assign(AVAL=data["y"], PARAMCD="BILI")
    deaths = data.drop_duplicates("id")[["id"]].assign(AVAL=data["end"], CNSR=1 * (data["status"] != "dead"))
    adtte = pd.concat([deaths.assign(PARAMCD="OS"), deaths.assign(PARAMCD="PFS", AVAL=0.1)])
    model = make_joint_model(
        "value(AVAL)", [{"formula": "AVAL ~ t + (1 | id)"}], time="days", indicator="CNSR == 0"
    )
    join = {"adtte": {"on": "id", "where": "PARAMCD == 'OS'", "columns": {"days": "AVAL"}}}
    design = make_design(model, visits, {"adtte": adtte}, join=join, where="PARAMCD == 'BILI'")
    assert list_intervals(design) == list_intervals(make_design(make_joint_model(), data))


def test_recurrences_in_a_joined_table_become_intervals():
    visits = pd.DataFrame(
        {"id": list("aabbb"), "t": [0, 1, 0, 1, 2], "y": [1, 3, 2, 2, 5], "age": [4, 4, 7, 7, 7]}
    )
    relapses = pd.DataFrame({"id": list("aaabc"), "day": [2, 0.5, 3, 2.5, 1], "relapse": [1, 1, 0, 0, 1]})
    event = {
        "name": "relapse",
        "time": "day",
        "indicator": "relapse",
        "recurrent": True,
        "formula": "(1 | id)",
    }
    model = make_joint_model() | {"event": event, "join": {"relapses": {"on": "id"}}}
    design = make_design(model, visits, {"relapses": relapses})
    expected = [("a", 0, 0.5, 1), ("a", 0.5, 2, 1), ("a", 2, 3, 0), ("b", 0, 2.5, 0), ("c", 0, 1, 1)]
    assert list_intervals(design) == expected
    y = design.responses[0].y
    assert y[np.isfinite(y)].tolist() == visits["y"].tolist()


def test_dropout_lies_between_the_last_measurement_and_the_next_visit():
    subjects = {"a": (2, 2, "alive"), "b": (1, 2, "alive"), "c": (0, 2, "alive"), "d": (1, 1.5, "dead")}
    data = pd.DataFrame(
        [
            (name, t, np.sin(t + end + last), end, status)
            for name, (last, end, status) in subjects.items()
            for t in range(last + 1)
        ],
        columns=["id", "t", "y", "end", "status"],
    )
    design = make_design(make_joint_model() | {"event": [{"name": "dropout", "dropout": True}, DEATH]}, data)
    expected = [("a", 0, 2, 0), ("b", 0, 1, 0), ("d", 0, 1, 0), ("b", 1, 2, 1), ("c", 0, 1, 1)]
    assert list_intervals(design) == expected
    assert design.events[0].is_interval_censored.tolist() == [False] * 3 + [True] * 2


def test_arm_without_events_is_reported_as_separation():
    data = make_event_data(30)
    data.loc[data["arm"] == "drug", "status"] = "alive"
    warnings = load_and_prepare_model(make_joint_model("arm + value(y)"), data).warnings
    assert any("death: no events at arm = drug" in warning for warning in warnings)


def set_cells(query, **values):
    def change_data(data):
        data.loc[data.query(query).index, list(values)] = list(values.values())
        return data

    return change_data


@pytest.mark.parametrize(
    ("change_data", "message"),
    [
        (
            set_cells("id == 's04'", end=0.5, entry=0.0),
            r"column 't'.*after the subject's time of 'death', end = 0.5.*id s04",
        ),
        (set_cells("id == 's04' and t == 1", end=9.0), r"column 'end'.*another value.*id s04"),
        (set_cells("id == 's04' and t == 1", status="alive"), r"column 'status'.*another value.*id s04"),
        (set_cells("id == 's04' and t == 1", age=1.0), r"column 'age'.*constant within a subject.*id s04"),
        (set_cells("id == 's04'", end=0.0), r"must be positive.*id s04"),
        (set_cells("id == 's04'", end=-1.0), r"must be positive.*id s04"),
        (set_cells("id == 's04'", entry=9.0), r"entry time.*id s04"),
        (set_cells("status == 'dead'", age=np.nan), r"no events of 'death'"),
        (lambda data: data.assign(t=data["t"] * 12), "different units.*id s"),
        (lambda data: data.assign(end=data["end"] * 12), "different units.*id s"),
        (lambda data: data.assign(end=data["end"] * 365), "different units.*id s"),
    ],
)
def test_invalid_data_are_rejected(change_data, message):
    with pytest.raises(DataError, match=message):
        make_design(make_joint_model("age + value(y)", entry="entry"), change_data(make_event_data(40)))


def test_measurements_may_follow_an_event_that_is_not_terminal():
    data = set_cells("id == 's04'", end=0.5)(make_event_data())
    assert ("s04", 0, 0.5, 1) in list_intervals(make_design(make_joint_model(terminal=False), data))


@pytest.mark.parametrize(
    ("formula", "marker", "message"),
    [
        ("value(w)", MARKER["formula"], "no outcome 'w'"),
        ("I(value(y)^2)", MARKER["formula"], "not inside a function"),
        ("value(y):slope(y)", MARKER["formula"], "not with slope"),
        ("end", MARKER["formula"], "own time"),
        ("t + value(y)", MARKER["formula"], "already is a function of t"),
        ("value(y)", "y ~ t + car1(t | id)", "latent process car1"),
        ("value(y)", "y ~ t + x + (1 | id)", r"column 'x'.*value\(y\) needs it at every time"),
        ("value(y)", "y ~ t + (1 | id) + (1 | id:relapse)", "effects of 'relapse'"),
        ("value(y)", "y ~ factor(t) + (1 | id)", r"factor\(t\) is undefined"),
        ("slope(y)", "y ~ arm + (1 | id)", r"slope\(y\) is 0"),
    ],
)
def test_undefined_association_is_rejected_by_name(formula, marker, message):
    with pytest.raises((ModelError, DataError), match=message):
        make_design(make_joint_model(formula, [{"formula": marker}]), make_event_data())


@pytest.mark.parametrize("id_column", ["id", "mouse"])
def test_long_table_without_subjects_is_rejected(id_column):
    with pytest.raises(ModelError, match="who the subjects are"):
        make_design({"event": DEATH}, make_event_data(30).rename(columns={"id": id_column}))


def test_subjects_censored_at_one_time_are_not_taken_for_a_long_table():
    data = pd.DataFrame({"end": [*range(1, 21), *[30] * 80], "status": ["dead"] * 20 + ["alive"] * 80})
    assert len(make_design({"event": DEATH}, data).events[0].rows) == 100
