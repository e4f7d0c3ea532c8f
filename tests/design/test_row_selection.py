"""The keys `where` and `redcap`, and the order of ADaM visits."""

import io

import numpy as np
import pandas as pd
import pytest
from known_posteriors import make_known_fit, make_visit_data

import longwise
from longwise import DataError, ModelError
from longwise.api.fitting import load_and_prepare_model
from longwise.design import MAIN, load_tables
from longwise.spec import load_model_spec

PARAMETERS = pd.DataFrame(
    {
        "id": [1, 1, 2, 2, 3, 3],
        "code": ["FEV1", "SMOKE", "FEV1", "FEV1", "FEV1", "FEV1"],
        "flag": ["Y", None, None, "Y", "N", None],
        "week": [0, 0, 0, 4, None, 8],
        "y": ["1", "never", "3", "4", "5", "6"],
    }
)
REDCAP_EXPORT = """\
study_no,redcap_event_name,redcap_repeat_instrument,redcap_repeat_instance,age,sex,weight,dose,score
7,enrolment_arm_1,,,40,,,,
7,enrolment_arm_1,history,1,,f,,,
7,baseline_arm_1,,,,,70,,10
7,week_4_arm_1,,,,,,,11
7,week_4_arm_1,medication,1,,,,5,
7,week_12_arm_1,,,,,72,,12
7,week_12_arm_1,medication,1,,,,6,
8,enrolment_arm_2,,,50,,,,
8,enrolment_arm_2,history,1,,m,,,
8,baseline_arm_2,,,,,80,,20
8,week_4_arm_2,,,,,81,,
9,enrolment_arm_2,,,60,,,,
"""


def load_main_table(data, units=None, formula="y ~ 1", **keys):
    return load_tables(load_model_spec(formula, **keys), data, units)[MAIN]


def read_cells(table, name):
    return [None if pd.isna(value) else value for value in table.read_covariate(name)]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("code == 'FEV1' and flag == 'Y'", [1, 4]),
        ("code == 'FEV1' and flag != 'Y'", [3, 5, 6]),
        ("code == 'FEV1' and flag not in ('Y', 'N')", [3, 6]),
        ("code == 'FEV1' and flag == ''", [3, 6]),
        ("flag != ''", [1, 4, 5]),
        ("week > 0", [4, 6]),
        ("code != 'SMOKE' and not week > 0", [1, 3, 5]),
        ("week == 8 or flag == 'N'", [5, 6]),
    ],
)
def test_where_selects_rows_before_cells_are_parsed(where, expected):
    assert load_main_table(PARAMETERS, where=where).read_numbers("y").tolist() == expected


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ("code == 'FEV'", ModelError, "no level 'FEV'.*FEV1"),
        ("cod == 'FEV1'", DataError, "where: .* no column 'cod'"),
        ("week > 8", DataError, "no row"),
        ("week", ModelError, "not a condition"),
        ("week >", ModelError, "where"),
    ],
)
def test_invalid_where_is_rejected(where, error, message):
    with pytest.raises(error, match=message):
        load_main_table(PARAMETERS, where=where)


def test_errors_keep_file_row_numbers(tmp_path):
    PARAMETERS.to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(DataError, match="row 3"):
        load_main_table(tmp_path / "rows.csv", where="flag == ''").read_numbers("y")


def test_where_applies_before_and_after_joins_and_to_joined_table():
    subjects = pd.DataFrame({"id": [2, 2, 3], "version": [1, 2, 2], "itt": ["N", "Y", "N"]})
    table = load_main_table(
        PARAMETERS,
        {"subjects": subjects},
        where="id != 1 and itt == 'Y'",
        join={"subjects": {"on": "id", "where": "version == 2"}},
    )
    assert table.read_numbers("y").tolist() == [3, 4]
    assert "keeps 2 of its 6 rows, by id, itt" in table.notes[-1]


def test_units_of_excluded_rows_are_excluded():
    model = load_model_spec(
        "acts ~ 1", per="partner", where="id != 1", units={"partner": {"within": "id", "where": "acts < 9"}}
    )
    partners = pd.DataFrame({"id": [1, 2, 2, 5], "partner": [1, 1, 2, 1], "acts": [1, 2, 9, 3]})
    tables = load_tables(model, pd.DataFrame({"id": [1, 2]}), {"partner": partners})
    assert tables["partner"].read_numbers("acts").tolist() == [2, 3]  # The design rejects the unknown id 5.


def test_filtered_fit_is_stored_simulated_and_predicted(tmp_path):
    data = make_visit_data()
    stacked = pd.concat([data.assign(code="A"), data.assign(code="B", y=100.0)])
    where = "code == 'A' and week > 0 and id != 'person001'"
    fit = make_known_fit("y ~ week + (1 | id)", stacked, {}, where=where)
    expected = data.query("week > 0 and id != 'person001'")["y"]
    fit.save(tmp_path / "fit", report=False)
    assert np.array_equal(longwise.load(tmp_path / "fit").design.responses[0].y, expected)
    assert len(fit.predict(stacked, subjects="typical", draws=4)) == len(data)
    values = dict.fromkeys(
        ["coefficient y Intercept", "coefficient y week", "sd id y Intercept", "sd residual y"], 1
    )
    assert len(longwise.simulate(fit.model, data[["id", "week"]], values).data) == len(data)


def test_avisitn_orders_avisit():
    data = make_visit_data(visit_count=3)
    data = data.assign(
        AVISITN=data["week"], AVISIT=data["week"].map({0: "Titration", 2: "Dosing", 4: "Exit"})
    )
    design = load_and_prepare_model("y ~ AVISIT * arm + (1 | id)", data).design
    assert design.roles.visit_order == ("Titration", "Dosing", "Exit")


@pytest.mark.parametrize("has_labels", [False, True])
def test_redcap_fields_are_copied_from_other_forms(has_labels, tmp_path):
    data = pd.read_csv(io.StringIO(REDCAP_EXPORT))
    if has_labels:
        data["redcap_event_name"] = data["redcap_event_name"].str.replace(
            r"_arm_(\d)", r" (Arm \1: A)", regex=True
        )
        data.columns = ["study_no", "Event Name", "Repeat Instrument", "Repeat Instance", *data.columns[4:]]
    data.to_csv(tmp_path / "export.csv", index=False)
    table = load_main_table(tmp_path / "export.csv", formula="score ~ age + sex + weight", redcap=True)
    expected = {
        "score": [10, 11, 12, 20, None, None],
        "age": [40, 40, 40, 50, 50, 60],
        "sex": ["f", "f", "f", "m", "m", None],
        "weight": [70, None, 72, 80, 81, None],
        "dose": [None, 5, 6, None, None, None],
        "redcap_event": ["baseline", "week_4", "week_12", "baseline", "week_4", "baseline"],
        "redcap_arm": ["arm 1"] * 3 + ["arm 2"] * 3,
    }
    assert {name: read_cells(table, name) for name in expected} == expected
    assert "age, sex copied" in " ".join(table.notes)


def test_redcap_rejects_conflicting_instances():
    data = pd.read_csv(io.StringIO(REDCAP_EXPORT + "7,enrolment_arm_1,history,2,,m,,,\n"))
    with pytest.raises(DataError, match=r"'sex'.*another value"):
        load_main_table(data, formula="score ~ sex", redcap=True)


def test_redcap_record_id_is_verified_after_columns_are_reordered():
    data = pd.read_csv(io.StringIO(REDCAP_EXPORT))
    data.insert(1, "site", "Leeds")
    with pytest.raises(DataError, match=r"'site'.*not the record id"):
        load_main_table(data, formula="score ~ age", redcap=True)
    stated = load_main_table(data, formula="score ~ age", redcap=True, subject="study_no")
    named = load_main_table(
        data.rename(columns={"study_no": "record_id"}), formula="score ~ age", redcap=True
    )
    assert read_cells(stated, "age") == read_cells(named, "age") == [40, 40, 40, 50, 50, 60]


def test_redcap_requires_event_or_instrument_column():
    with pytest.raises(DataError, match="redcap_event_name"):
        load_main_table(PARAMETERS, redcap=True)
