"""Time zones, two-digit years and the level NA, as evaluated in a model's expressions."""

import csv
import json

import numpy as np
import pandas as pd
import pytest

from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.scope import Scope
from longwise.errors import DataError, ModelError
from longwise.spec import load_model_spec
from longwise.spec.equations import parse_equations
from longwise.tables import Table, read_table, read_tables
from longwise.tables.read import inherit_parse_options

# Summer time began in Berlin on 27 March 2022, and in New York on 13 March.
DATES = pd.to_datetime(["2022-02-27", "2022-02-28", "2022-03-28"])


def make_scope(data, term="x", **keys):
    model = load_model_spec(f"y ~ {term} + (1 | id)", **keys)
    return Scope(read_tables(model, {}, model.base_directory, {"": data})[""], model)


def evaluate_scope(scope):
    return (
        ExpressionEvaluator(scope)
        .evaluate(next(parse_equations(scope.model)[0].iterate_variables()))
        .tolist()
    )


def evaluate_expression(data, expression, **keys):
    return evaluate_scope(make_scope(data, f"I({expression})", **keys))


def reload_table(table, removed_option_keys=()):
    arrays = {key: array for key, (_, array) in table.to_arrays(table.columns).items()}
    description = json.loads(arrays["description"].tobytes())
    for column in description["columns"]:
        for key in removed_option_keys:
            del column["reading"][key]
    return Table.from_arrays(
        arrays | {"description": np.frombuffer(json.dumps(description).encode(), np.uint8)}
    )


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York"])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_dates_compare_in_column_time_zone(tmp_path, zone, suffix):
    frame, path = pd.DataFrame({"x": DATES.tz_localize(zone), "start": DATES[1]}), tmp_path / f"data.{suffix}"
    getattr(frame, f"to_{suffix}")(path)
    assert evaluate_expression(path, "x >= '2022-02-28'") == [0, 1, 1]
    assert evaluate_expression(path, "x == '2022-03-28'") == [0, 0, 1]
    assert evaluate_expression(path, "x == '2022-02-28T00:00Z'") == [0, 0, 0]
    assert evaluate_expression(path, "start == x") == [0, 1, 0]
    assert evaluate_expression(path, "x - start", time_unit="days") == [-1, 0, 28]
    assert evaluate_expression(path, "x - start", time_unit="hours") == [-24, 0, 28 * 24 - 1]


def test_columns_in_two_zones_compare_as_instants():
    frame = pd.DataFrame({"x": DATES.tz_localize("Europe/Berlin")})
    frame["same"] = frame["x"].dt.tz_convert("Asia/Tokyo")
    assert evaluate_expression(frame, "x - same", time_unit="days") == [0, 0, 0]
    assert evaluate_expression(frame, "x == same") == [1, 1, 1]


def test_offsets_of_several_zones_have_no_local_midnight():
    frame = pd.DataFrame({"x": ["2022-02-28T00:00+09:00", "2022-02-28T00:00-05:00", "2022-02-28T00:00Z"]})
    assert evaluate_expression(frame, "x >= '2022-02-28T00:00Z'") == [0, 1, 1]
    with pytest.raises(ModelError, match="several zones"):
        evaluate_expression(frame, "x >= '2022-02-28'")


def test_stored_dates_keep_time_zone_rule_of_their_format():
    scope = make_scope(pd.DataFrame({"x": DATES.tz_localize("Europe/Berlin")}), "I(x >= '2022-02-28')")
    assert evaluate_scope(Scope(reload_table(scope.table), scope.model)) == [0, 1, 1]
    format_1_table = reload_table(scope.table, ["time_zone", "keeps_time_zone"])
    assert evaluate_scope(Scope(format_1_table, scope.model)) == [0, 0, 1]


def test_new_rows_inherit_fitted_parse_options():
    fitted_rows = pd.DataFrame(
        {"x": DATES.tz_localize("Europe/Berlin"), "dob": "15-Aug-31", "wait": pd.Timedelta(0)}
    )
    scope = make_scope(fitted_rows, earliest_year={"dob": 1900}, time_unit="hours")
    new_rows = pd.DataFrame(
        {"x": ["2022-02-28", "2022-02-27T23:00Z"], "dob": "01-Jan-20", "wait": pd.Timedelta("90min")}
    )
    table = inherit_parse_options(read_table(new_rows), scope.table)
    assert table.read_covariate("x").tolist() == [fitted_rows["x"][1]] * 2
    assert table.read_covariate("dob")[0].year == 1920
    assert table.read_covariate("wait")[0] == 1.5


@pytest.mark.parametrize(("name", "year"), [("x", 1939), ("x", 1955), ("birth_date", 1921), ("DOB", 1908)])
def test_ambiguous_two_digit_year_requires_earliest_year(name, year):
    frame = pd.DataFrame({name: [f"15-Aug-{year % 100:02}", "03-Apr-2020 10:30", "01-Jan-75"]})
    with pytest.raises(DataError, match=rf"row 0.*century.*earliest_year\.{name}"):
        make_scope(frame).read_covariate(name)
    assert list(make_scope(frame, earliest_year={name: 1900}).read_covariate(name).dt.year) == [
        year,
        2020,
        1975,
    ]


def test_two_digit_year_causing_negative_age_is_rejected():
    frame = pd.DataFrame({"seen": "2015-03-01", "x": ["01-Mar-14", "01-Mar-21"]})
    assert evaluate_expression(frame[:1], "seen - x", time_unit="days") == [365]
    with pytest.raises(DataError, match=r"row 1.*earliest_year\.x"):
        evaluate_expression(frame, "seen - x", time_unit="days")


def test_stored_two_digit_year_is_accepted():
    table = reload_table(read_table(pd.DataFrame({"dob": ["15-Aug-31"]})))
    assert table.read_covariate("dob")[0].year == 2031


def write_levels(directory, names, ids=(1, 1, 2, 2, 3, 3)):
    path = directory / "data.csv"
    pd.DataFrame({"id": ids, "x": np.repeat(names, 2)}).to_csv(path, quoting=csv.QUOTE_NONE)
    return path


@pytest.mark.parametrize("names", [["AS", "EU", "NA"], ["EMEA", "APAC", "NA"], ["ZA", "BW", "NA"]])
def test_na_resembling_level_is_rejected_until_declared(tmp_path, names):
    path = write_levels(tmp_path, names)
    with pytest.raises(DataError, match=r"row 6, column 'x', value 'NA'.*recode\.x.*missing_in\.x"):
        make_scope(path).read_covariate("x")
    assert make_scope(path, missing_in={"x": "NA"}).read_covariate("x").isna().sum() == 2
    assert make_scope(path, recode={"x": {"NA": "named"}}).read_covariate("x")[5] == "named"


def test_declared_category_na_is_rejected():
    with pytest.raises(DataError, match="'NA'"):
        make_scope(pd.DataFrame({"x": pd.Categorical(["north", "NA"])})).read_covariate("x")


@pytest.mark.parametrize(
    "names", [["F", "M"], ["YES", "NO"], ["AG", "GG"], ["II", "IV"], ["PBO", "TRT"], ["a", "b"]]
)
def test_na_among_other_text_is_missing(tmp_path, names):
    assert make_scope(write_levels(tmp_path, [*names, "NA"])).read_covariate("x").isna().sum() == 2


def test_na_is_missing_if_unquoted_or_varying_within_a_subject(tmp_path):
    path = write_levels(tmp_path, ["AS", "EU", "NA"], ids=(1, 1, 2, 2, 2, 3))
    assert make_scope(path).read_covariate("x").isna().sum() == 2
    path.write_text('"id","x"\n1,"CA"\n2,"NY"\n3,NA\n', encoding="utf-8")
    assert make_scope(path).read_covariate("x").isna().sum() == 1


def test_serial_dates_are_rejected_unless_time_unit_is_days():
    frame = pd.DataFrame({"visit_date": [44256, 44263], "income": [44256, 44263]})
    with pytest.raises(DataError, match=r"visit_date.*time_unit"):
        make_scope(frame, time_unit="weeks").read_covariate("visit_date")
    assert make_scope(frame, time_unit="weeks").read_covariate("income")[0] == 44256
    assert make_scope(frame, time_unit="days").read_covariate("visit_date")[0] == 44256


def test_point_in_workbook_text_is_ambiguous_among_integers(tmp_path):
    pd.DataFrame({"x": [870, "1.185"]}).to_excel(tmp_path / "data.xlsx", index=False)
    with pytest.raises(DataError, match=r"row 3.*decimal = "):
        make_scope(tmp_path / "data.xlsx").read_numbers("x")
    assert list(make_scope(tmp_path / "data.xlsx", decimal=",").read_numbers("x")) == [870, 1185]
