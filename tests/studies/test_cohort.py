import numpy as np
import pandas as pd
import pytest

from longwise.errors import LimitError, ModelError
from longwise.spec import load_model_spec
from longwise.studies.cohort import CohortGenerator
from longwise.studies.plan import CohortSpec
from longwise.tables import read_table

MODEL = load_model_spec("y ~ month * arm + age + (1 | id)")
EQUAL_ALLOCATION = {"control": 1, "drug": 1}
PILOT = pd.DataFrame(
    {
        "id": ["01", "1", "01", "1", "01", "7"],
        "month": [0, 0, 3, 6, 6, 0],
        "arm": ["control", "drug", "control", "drug", "control", "drug"],
        "age": [30, 40, 30, 40, 30, 50],
        "y": 1.0,
        "name": "unused",
    }
)


def draw_cohort(subjects, visits=None, pilot=None, **keys):
    generator = CohortGenerator(
        CohortSpec(**{"time": "month"} | keys), MODEL, None if pilot is None else read_table(pilot)
    )
    return generator.draw_rows(subjects, visits, np.random.default_rng(0))


def test_arms_are_exact_and_crossed():
    rows = draw_cohort(60, 1, arms={"arm": {"control": 1, "drug": 2}, "diet": EQUAL_ALLOCATION})
    assert pd.crosstab(rows["arm"], rows["diet"]).to_numpy().tolist() == [[10, 10], [20, 20]]


def test_arms_are_allocated_by_cluster():
    rows = draw_cohort(60, 2, clusters={"clinic": 10}, arms={"arm": EQUAL_ALLOCATION})
    assert rows.groupby(["clinic", "arm"]).size().tolist() == [20] * 6
    assert (rows["arm"] == "drug").sum() == 60


def test_attendance_and_covariates_follow_the_plan():
    subject_count = 20_000
    rows = draw_cohort(
        subject_count,
        3,
        times=[0, 1, 6, 12],
        visit="visit",
        dropout=0.2,
        missed=0.1,
        shares={"smokes": 0.3},
        normal={"age": {"mean": 60, "sd": 8}},
        visit_shares={"ill": 0.5},
        visit_counts={"partners": 3},
    )
    tolerance = 4 / np.sqrt(subject_count)
    attendance = rows.groupby(["visit", "month"]).size() / subject_count
    assert attendance.to_dict() == pytest.approx(
        {(0, 0): 1, (1, 1): 0.8 * 0.9, (2, 6): 0.64 * 0.9}, abs=tolerance / 2
    )
    assert rows.groupby("id")[["smokes", "age", "ill"]].nunique().max().tolist() == [1, 1, 2]
    baseline = rows[rows["visit"] == 0]
    assert baseline["smokes"].mean() == pytest.approx(0.3, abs=tolerance / 2)
    assert [baseline["age"].mean(), baseline["age"].std()] == pytest.approx([60, 8], abs=8 * tolerance)
    assert baseline["partners"].mean() == pytest.approx(3, abs=2 * tolerance)


def get_subject_histories(rows):
    return {
        (subject_rows["age"].iloc[0], tuple(subject_rows["month"])) for _, subject_rows in rows.groupby("id")
    }


def test_pilot_is_resampled_by_subject():
    rows = draw_cohort(50, pilot=PILOT)
    assert set(rows) == {"id", "month", "arm", "age"}
    assert rows["id"].nunique() == 50
    assert get_subject_histories(rows) == {(30, (0, 3, 6)), (40, (0, 6)), (50, (0,))}


def test_resampling_relabels_nested_groups_but_not_outer_groups():
    pilot = read_table(pd.DataFrame({"site": "A", "id": [1, 1, 2, 2], "eye": [1, 2, 3, 4]}))
    generator = CohortGenerator(
        CohortSpec(subject="id"), load_model_spec("y ~ (1 | site) + (1 | id) + (1 | eye)"), pilot
    )
    assert generator.draw_rows(10, None, np.random.default_rng(0)).nunique().to_dict() == {
        "site": 1,
        "id": 10,
        "eye": 20,
    }


def test_cluster_column_is_not_used_as_subject():
    generator = CohortGenerator(CohortSpec(clusters={"clinic": 5}), load_model_spec("y ~ (1 | clinic)"), None)
    assert generator.draw_rows(10, None, np.random.default_rng(0))["clinic"].tolist() == [1] * 5 + [2] * 5


def test_missed_pilot_visit_counts_towards_visit_limit():
    assert get_subject_histories(draw_cohort(50, 2, PILOT)) == {(30, (0, 3)), (40, (0,)), (50, (0,))}


def test_irregular_visits_are_counted_within_each_subject():
    pilot = pd.DataFrame({"id": np.arange(9) // 3, "month": np.arange(9), "age": np.arange(9) // 3})
    assert get_subject_histories(draw_cohort(50, 2, pilot)) == {(0, (0, 1)), (1, (3, 4)), (2, (6, 7))}


def test_times_replace_pilot_schedule():
    assert get_subject_histories(draw_cohort(50, None, PILOT, times=[0, 12])) == {
        (age, (0, 12)) for age in (30, 40, 50)
    }
    with pytest.raises(ModelError, match="'age' changes between"):
        draw_cohort(50, None, PILOT.assign(age=range(6)), times=[0, 12])


@pytest.mark.parametrize(
    ("arguments", "keys", "pattern"),
    [
        ((10, 4), {"times": [0, 1]}, "only 2"),
        ((10, 4, PILOT), {}, "the pilot has only 3"),
        ((10, 2), {"times": [1, 0]}, "must increase"),
        ((10, 2), {"time": None}, "name the column"),
        ((10, None), {}, "number of visits"),
        ((None, 2), {}, "number of subjects"),
        ((10, 2), {"arms": {"arm": EQUAL_ALLOCATION}, "shares": {"arm": EQUAL_ALLOCATION}}, "two keys"),
        ((10, 2), {"arms": {"arm": "drug"}}, "rows.arms.arm"),
        ((100_000, 1000), {}, "past the limit"),
    ],
)
def test_invalid_cohort_spec_raises(arguments, keys, pattern):
    with pytest.raises((ModelError, LimitError), match=pattern):
        draw_cohort(*arguments, **keys)


def draw_from_pilot(formula, pilot, visits=None):
    return CohortGenerator(CohortSpec(), load_model_spec(formula), read_table(pilot)).draw_rows(
        10, visits, np.random.default_rng(0)
    )


def test_first_visits_of_a_pilot_follow_the_visit_order():
    pilot = pd.DataFrame({"id": np.arange(9) // 3, "visit": ["Week 12", "Week 2", "Baseline"] * 3})
    assert set(draw_from_pilot("y ~ visit + (1 | id)", pilot, 2)["visit"]) == {"Baseline", "Week 2"}
    with pytest.raises(ModelError, match=r"\[levels\]"):
        draw_from_pilot("y ~ visit + (1 | id)", pilot.assign(visit=list("abc") * 3), 2)


@pytest.mark.parametrize(("group", "row_count"), [("(1 | site/patient)", 2), ("ar1(t | patient:day)", 4)])
def test_pilot_is_resampled_by_the_resolved_subject(group, row_count):
    site, patient, t = (axis.ravel() for axis in np.indices((2, 3, 2)))
    pilot = pd.DataFrame({"site": site, "day": site, "patient": patient, "t": t})
    rows = draw_from_pilot(f"y ~ t + {group}", pilot)
    assert rows["patient"].value_counts().tolist() == [row_count] * 10
