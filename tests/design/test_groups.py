import numpy as np
import pandas as pd
import pytest
from design_helpers import make_design, make_formula_model, make_panel_data

from longwise.errors import DataError, ModelError

DATA = make_panel_data()


@pytest.mark.parametrize(
    ("first", "second", "keys", "blocks"),
    [
        ("(t | id)", "(t | id)", {}, ((0, 1, 2, 3),)),
        ("(1 | id)", "(0 + t | id)", {}, ((0, 1),)),
        ("(t || id)", "(t || id)", {}, ((0, 2), (1, 3))),
        ("(t || id)", "(1 | id)", {}, ((0, 2), (1,))),
        ("(t | id) + (0 + x | id)", "(t | id) + (0 + x | id)", {}, ((0, 1, 3, 4), (2, 5))),
        ("(t | id)", "(t || id)", {"independent": ["id"]}, ((0, 1), (2,), (3,))),
        ("ar1(t | id)", "ar1(t | id)", {}, ((0, 1),)),
        ("ar1(t | id)", "ar1(t | id)", {"independent": ["ar1"]}, ((0,), (1,))),
        ("(1 | site:id)", "(1 | id:site)", {}, ((0, 1),)),
    ],
)
def test_effects_are_partitioned_into_blocks(first, second, keys, blocks):
    (group,) = make_design(make_formula_model(f"y ~ {first}", f"z ~ {second}", **keys), DATA).groups.values()
    assert group.blocks == blocks


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (make_formula_model("y ~ (t | id)", "z ~ (t || id)"), "one covariance"),
        ("y ~ (1 | id) + (t | id)", "twice"),
    ],
)
def test_conflicting_effects_are_rejected(model, message):
    with pytest.raises(ModelError, match=message):
        make_design(model, DATA)


def test_loadings_index_group_effects():
    design = make_design(make_formula_model("y ~ (1 | id)", "z ~ (x | id)"), DATA)
    assert design.groups["id"].effects == (("y", "Intercept"), ("z", "Intercept"), ("z", "x"))
    loading = design.responses[1].predictors[0].loadings["id"]
    assert list(loading.effects) == [1, 2]
    np.testing.assert_array_equal(loading.matrix[:, 1], DATA.x)


def test_ids_are_text_and_levels_are_sorted():
    data = pd.DataFrame({"id": ["1", "01", "2", "1"], "y": [1.0, 2, 3, 4]})
    group = make_design("y ~ (1 | id)", data).groups["id"]
    assert (list(group.labels["id"]), list(group.level[""])) == (["01", "1", "2"], [1, 0, 2, 1])


@pytest.mark.parametrize(
    ("right_side", "subject"),
    [
        ("x", None),
        ("(1 | site) + ar1(t | id)", ("id",)),
        ("(1 | id/t)", ("id",)),
        ("(1 | a) + (1 | id)", ("id",)),
    ],
)
def test_subject_is_resolved_from_groups(right_side, subject):
    assert make_design(f"y ~ {right_side}", DATA).subject == subject


def make_series_data(times):
    return pd.DataFrame({"id": list("baabab"), "t": times, "y": np.arange(6.0)})


def test_ar1_has_expected_step_gaps_and_shared_states():
    design = make_design("y ~ ar1(t | id)", make_series_data([7, 12, 0, 1, 12, 10]))
    process = design.groups["ar1"]
    assert (process.step, process.columns, process.time) == (3, ("id",), "t")
    assert list(process.gap) == [np.inf, 4, np.inf, 2, 1]
    assert list(process.level[""]) == [3, 1, 0, 2, 1, 4]
    assert process.labels.to_dict("list") == {"id": list("aabbb"), "t": [0, 12, 1, 7, 10]}
    assert design.warnings[0] == "ar1: one step is 3 of t."
    assert design.warnings[1].startswith("ar1: 2 of 6 rows share a state")


@pytest.mark.parametrize(
    ("term", "unit", "dates", "gaps"),
    [
        (
            "ar1",
            "weeks",
            ["2021-01-09", "2021-01-01", "2021-01-15", "2021-01-02", "2021-01-22", "2021-01-16"],
            [2, 1, 1, 1],
        ),
        (
            "ar1",
            "months",
            ["2021-03-01", "2021-01-31", "2021-02-28", "2021-02-01", "2021-05-31", "2022-03-01"],
            [1, 3, 1, 12],
        ),
        (
            "car1",
            "days",
            ["2021-01-09", "2021-01-01", "2021-01-04", "2021-01-02", "2021-01-06", "2021-01-10"],
            [3, 2, 7, 1],
        ),
    ],
)
def test_date_gaps_are_in_time_units(term, unit, dates, gaps):
    gap = make_design(f"y ~ {term}(t | id)", make_series_data(dates), time_unit=unit).groups[term].gap
    assert list(gap[np.isfinite(gap)]) == gaps
    with pytest.raises(ModelError, match="time_unit"):
        make_design(f"y ~ {term}(t | id)", make_series_data(dates))


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([0, 1, 2, 1.5, 3, 4], "'1.5'.*car1.*id b"),
        ([0, 1, 2, np.nan, 3, 4], "cannot be missing"),
        ([1] * 6, "two values"),
    ],
)
def test_invalid_process_times_are_rejected(times, message):
    with pytest.raises(DataError, match=message):
        make_design("y ~ ar1(t | id)", make_series_data(times))


def test_correlated_residuals_include_only_gaussian_outcomes():
    model = make_formula_model("y ~ 1", "t ~ 1", "z ~ 1", correlated_residuals=True)
    model["outcome"][1]["family"] = "poisson"
    assert make_design(model, DATA).correlated_residuals == ((0, 2),)
    model["outcome"][0]["known_sd"] = "w"
    with pytest.raises(ModelError, match="known sd"):
        make_design(model, DATA)


@pytest.mark.parametrize(("site_count", "subject"), [(4, ("site", "id")), (25, ("site", "id"))])
def test_site_alone_is_not_the_subject(site_count, subject):
    subject_index = np.arange(200) // 4
    data = pd.DataFrame(
        {"site": subject_index % site_count, "id": subject_index, "y": np.sin(np.arange(200))}
    )
    assert make_design("y ~ (1 | site/id)", data).subject == subject
