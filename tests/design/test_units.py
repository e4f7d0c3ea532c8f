"""Units, totals and enrolment, on a survey row_id expected values are calculated by hand."""

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_design, make_survey_data, make_survey_model, tabulate_observations

from longwise.design import build_design, load_tables
from longwise.errors import DataError, LimitError, ModelError
from longwise.spec import Model
from longwise.tables import Table

RULE = {"at_least_one": ["acts"], "where": "visit == 0 and (status == 'neg' or steady == 0)"}


def build_survey_design(visit_changes=None, partner_changes=None, *, read_outcomes=True, **keys):
    """Build the survey's design with some cells changed. Each argument maps (row, column) to a new value."""
    visits, partners = make_survey_data()
    for frame, changes in ((visits, visit_changes), (partners, partner_changes)):
        for location, value in (changes or {}).items():
            frame.loc[location] = value
    return make_design(make_survey_model(**keys), visits, {"partner": partners}, read_outcomes=read_outcomes)


def get_remainders(design):
    return tabulate_observations(design)["remainder"].dropna().to_dict()


def list_constraint_members(design):
    selected = tabulate_observations(design).query("constraint_index >= 0")
    return [sorted(names) for names in selected.groupby("constraint_index").groups.values()]


def test_survey_has_expected_records_effects_and_remainders():
    design = build_survey_design()
    records, group = design.records["partner"], design.groups["partner"]
    assert list(records.size) == [1] * 6 + [1, 2, 1]
    assert list(records.frame["steady"][records.unlisted]) == [0, 0, 0]
    assert (group.kind, group.effects) == ("units", (("acts", "Intercept"),))
    assert (list(group.level["partner"][6:]), len(group.labels)) == ([6, 7, 9], 10)
    assert [effect.outcome for effect in design.groups["id"].effects] == [
        "n_pos",
        "n_neg",
        "acts[pos]",
        "acts[neg]",
    ]
    assert list(design.groups["id"].level["partner"]) == [0, 0, 0, 1, 1, 2, 0, 0, 2]
    assert get_remainders(design) == {"A0:pos": 5, "A0:neg": 5, "C0:neg": 4}
    assert len(design.remainders) == 2


def test_totals_by_type_give_separate_remainders():
    visits, partners = make_survey_data()
    visits = visits.assign(pos=[6, 2, 0, 0, 0], neg=[4, 0, 3, 0, 4])
    design = make_design(make_survey_model(total={"neg": "neg", "pos": "pos"}), visits, {"partner": partners})
    assert get_remainders(design) == {"A0:pos": 2, "A0:neg": 3, "C0:neg": 4}


@pytest.mark.parametrize(
    ("visit_changes", "partner_changes", "expected", "warning"),
    [
        ({(0, "total"): np.nan}, {}, {"C0:neg": 4}, "total: missing in 1 row"),
        ({(0, "n_pos"): np.nan}, {}, {"C0:neg": 4}, "number of units is missing in 1 row"),
        (
            {},
            {(0, "acts"): np.nan},
            {"A0:1": 9, "A0:pos": 9, "A0:neg": 9, "C0:neg": 4},
            "1 of 6 values missing",
        ),
        ({}, {(0, "steady"): np.nan}, {"A0:pos": 5, "A0:neg": 5, "C0:neg": 4}, "left out, in 1 unit"),
        ({}, {(0, "steady"): np.nan, (0, "acts"): np.nan}, {"C0:neg": 4}, "total: not used in 1 row"),
    ],
)
def test_missing_values_update_remainders_with_warning(visit_changes, partner_changes, expected, warning):
    design = build_survey_design(visit_changes, partner_changes)
    assert get_remainders(design) == expected
    assert warning in " ".join(design.warnings)


def test_every_contradictory_total_is_listed_or_treated_as_missing():
    changes = {(0, "total"): 4, (1, "total"): 1, (2, "total"): 9}
    with pytest.raises(
        DataError, match=r"(?s)3 totals.*id A, visit 0.*id A, visit 1.*id B, visit 0.*no unit is unlisted"
    ):
        build_survey_design(changes)
    design = build_survey_design(changes, contradictory_totals="missing")
    assert get_remainders(design) == {"C0:neg": 4}
    assert "treated as missing in 3 rows" in " ".join(design.warnings)


@pytest.mark.parametrize(
    ("visit_changes", "partner_changes", "error", "message"),
    [
        ({(2, "n_neg"): 1}, {}, DataError, "'n_neg'.*lists 2.*id B, visit 0"),
        ({(2, "n_neg"): 1e9}, {}, LimitError, "'n_neg'.*limit"),
        ({(2, "total"): 3.5}, {}, DataError, "'total'.*whole number"),
        ({(1, "visit"): 0}, {}, DataError, "id A, visit 0 is also at"),
        ({}, {(5, "visit"): 7}, DataError, "no row with id C, visit 7"),
        ({}, {(5, "status"): "unsure"}, DataError, "'unsure'.*id C"),
        ({}, {(5, "status"): None}, DataError, "needs a type"),
        ({}, {(4, "partner"): 1}, DataError, "listed twice.*id B"),
        ({}, {(4, "acts"): -9}, DataError, "'acts', value '-9'.*id B"),
    ],
)
def test_invalid_unit_data_are_rejected(visit_changes, partner_changes, error, message):
    with pytest.raises(error, match=message):
        build_survey_design(visit_changes, partner_changes)


def test_unlisted_units_require_covariates_and_may_add_a_level():
    visits, partners = make_survey_data()
    model, units = make_survey_model("shared(kind)"), {"partner": partners.assign(kind=list("xyxyyx"))}
    with pytest.raises(ModelError, match=r"'kind'.*4 unlisted units"):
        make_design(model, visits, units)
    model["units"]["partner"]["unlisted"] = {"kind": "brief"}
    assert [coefficient.term for coefficient in make_design(model, visits, units).coefficients[-2:]] == [
        "kind[y]",
        "kind[brief]",
    ]


def test_column_in_both_tables_must_have_equal_values():
    visits, partners = make_survey_data()
    visits["age"], model = [30, 31, 40, 41, 50], make_survey_model("shared(center(age))")
    design = make_design(model, visits, {"partner": partners.merge(visits[["id", "visit", "age"]])})
    np.testing.assert_allclose(
        design.responses[2].predictors[0].matrix[:, 1], np.array([30, 31, 50, 30]) - 38.4
    )
    with pytest.raises(DataError, match="Rename"):
        make_design(model, visits, {"partner": partners.assign(age=20)})


def test_constraints_select_unlisted_units_by_stated_values():
    design = build_survey_design(enrolled=[{"at_least_one": ["n_pos", "n_neg"], "where": "visit == 0"}, RULE])
    assert list_constraint_members(design) == [["A0:2", "A0:neg", "A0:pos"], ["B0:1", "B0:2"], ["C0:neg"]]
    assert [list(response.constraint_index) for response in design.responses[:2]] == [[0, -1, 1, -1, 2]] * 2
    assert list(design.constraint_rules) == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("visit_changes", "partner_changes", "subjects"),
    [
        ({}, {(3, "steady"): np.nan}, "ABC"),  # the unmodelled count is 0
        ({}, {(4, "steady"): np.nan}, "AC"),  # the unmodelled count is positive
        ({}, {(0, "steady"): np.nan}, "BC"),  # the count is positive, and `where` is undetermined
        ({(2, "n_neg"): np.nan}, {}, "ABC"),  # the unit count is missing, but a modelled count is positive
        ({(4, "n_neg"): np.nan}, {}, "AB"),  # the unit count is missing, and no modelled count is positive
        ({(4, "total"): np.nan}, {}, "ABC"),  # a modelled count is missing
    ],
)
def test_unmodelled_counts_determine_constrained_subjects(visit_changes, partner_changes, subjects):
    design = build_survey_design(visit_changes, partner_changes, enrolled=[RULE])
    assert "".join(names[0][0] for names in list_constraint_members(design)) == subjects
    assert design.constraint_count == len(subjects)
    assert ("not applied to 1 subject" in " ".join(design.warnings)) == (subjects != "ABC")


def test_subject_that_violates_rule_is_rejected():
    with pytest.raises(DataError, match=r"1 subject cannot have met this rule.*: id C\."):
        build_survey_design({(4, "total"): 0}, enrolled=[RULE])


def test_two_rules_on_one_count_are_rejected():
    with pytest.raises(ModelError, match="same counts of acts"):
        build_survey_design(enrolled=[RULE, {"at_least_one": ["acts[neg]"]}])


def test_two_rules_on_one_remainder_are_rejected():
    visits, partners = make_survey_data()
    rules = [{"at_least_one": [f"acts[{unit_type}]"], "where": "visit == 0"} for unit_type in ("pos", "neg")]
    visits = visits.assign(n_pos=[2, 1, 1, 0, 2], total=[10, 2, 4, 0, 4])
    with pytest.raises(DataError, match=r"id C, visit 0.*share one total"):
        make_design(make_survey_model(enrolled=rules), visits, {"partner": partners})


def test_misspelt_level_in_rule_gets_suggestion():
    with pytest.raises(ModelError, match="Did you mean 'neg'"):
        build_survey_design(enrolled=[{"at_least_one": ["acts"], "where": "status == 'negg'"}])


def test_design_is_invariant_to_row_order_and_id_dtype():
    visits, partners = make_survey_data()
    shuffled = {"partner": partners.iloc[[4, 2, 5, 0, 3, 1]].astype({"visit": str, "partner": float})}
    design = make_design(make_survey_model(enrolled=[RULE]), visits.iloc[::-1], shuffled)
    pd.testing.assert_frame_equal(
        tabulate_observations(design), tabulate_observations(build_survey_design(enrolled=[RULE]))
    )


def test_simulation_design_requires_no_outcomes():
    visits, partners = make_survey_data()
    model = make_survey_model(enrolled=[RULE])
    design = make_design(
        model, visits.drop(columns="total"), {"partner": partners.drop(columns="acts")}, read_outcomes=False
    )
    assert all(np.isnan(response.y).all() for response in design.responses)
    assert (len(design.remainders), list_constraint_members(design)) == (
        0,
        list_constraint_members(build_survey_design(enrolled=[RULE])),
    )
    before_units = make_design(
        model, visits[["id", "visit"]], {"partner": partners.iloc[:0]}, read_outcomes=False
    )
    assert [len(response.y) for response in before_units.responses] == [5, 5, 0, 0]
    assert before_units.coefficients == design.coefficients


def test_design_is_rebuilt_from_used_columns_and_json():
    visits, partners = make_survey_data()
    model = Model(**make_survey_model(enrolled=[RULE]))
    tables = load_tables(model, visits.assign(phone=1), {"partner": partners})
    original = build_design(model, tables)
    assert "phone" not in original.used_columns[""]
    stored = {
        name: Table.from_arrays(
            {key: array for key, (_, array) in table.to_arrays(original.used_columns[name]).items()}
        )
        for name, table in tables.items()
    }
    rebuilt = build_design(Model.model_validate_json(model.model_dump_json()), stored)
    pd.testing.assert_frame_equal(tabulate_observations(rebuilt), tabulate_observations(original))


@pytest.mark.parametrize(
    ("column", "cell", "row_id"),
    [("acts", "many", "id B, visit 0"), ("steady", "inf", "id B, visit 0"), ("visit", "", "id B")],
)
def test_unreadable_cell_error_names_subject(column, cell, row_id):
    visits, partners = make_survey_data()
    partners = partners.astype({column: str})
    partners.loc[3, column] = cell
    with pytest.raises(DataError, match=rf"column '{column}'.*This is the row of {row_id}\.$"):
        make_design(make_survey_model(), visits, {"partner": partners})


def test_count_above_exact_integer_range_is_rejected():
    visits, partners = make_survey_data()
    with pytest.raises(DataError, match=r"column 'acts'.*cannot exceed"):
        make_design(make_survey_model(), visits, {"partner": partners.assign(acts=1e30)})
