import numpy as np
import pandas as pd
import pytest
from table_files import get_levels, read_column_from_cells

from longwise.errors import DataError, ModelError

NAN = np.nan


@pytest.mark.parametrize(
    ("cells", "keys", "expected"),
    [
        (["3.0", " +4 ", "1e3", "-.5", "\u22122"], {}, [3, 4, 1000, -0.5, -2]),
        (["", "NA", "N/A", "#N/A", "NaN", "NULL", ".", "1"], {}, [NAN] * 7 + [1]),
        (["1,234", "2,5"], {}, [1.234, 2.5]),
        (["1,234", "2,345.5"], {}, [1234, 2345.5]),
        (["1.234", "2.345,5", "1 000"], {}, [1234, 2345.5, 1000]),
        (["1.234", "2.345"], {}, [1.234, 2.345]),
        (["1,234", "7"], {"decimal": "."}, [1234, 7]),
        (["1,234", "7"], {"decimal": ","}, [1.234, 7]),
        (["-99", "-99.0", "?", "99"], {"missing": [-99, "?"]}, [NAN, NAN, NAN, 99]),
        (["-99,0", "1,5"], {"missing_in": {"x": -99}}, [NAN, 1.5]),
        (["-99", "0"], {"missing_in": {"id": -99}}, [-99, 0]),
        (["9.999", "9999", "1.5"], {"missing": [9999]}, [9.999, NAN, 1.5]),
        (["<50", "70"], {"recode": {"x": {"<50": 25}}}, [25, 70]),
        (["1", "2.0"], {"recode": {"x": {"1": 2, "2": 1}}}, [2, 1]),
    ],
)
def test_numerals_parse_to_expected_values(tmp_path, cells, keys, expected):
    table = read_column_from_cells(tmp_path, cells, **keys)
    for read_column in (table.read_numbers, table.read_outcome, table.read_covariate):
        np.testing.assert_array_equal(read_column("x"), expected)


def test_numerals_round_trip_exactly(tmp_path):
    values = np.exp(np.random.default_rng(1).normal(0, 30, 500))
    np.testing.assert_array_equal(read_column_from_cells(tmp_path, values.tolist()).read_numbers("x"), values)


@pytest.mark.parametrize(
    ("cells", "message_pattern"),
    [
        (["1", "2", "refused"], r"row 4, column 'x', value 'refused'.*missing = \["),
        (["<50", "<50", "<50", "60", "70"], "row 2.*not a number"),
        (["1", "Inf"], "row 3.*finite"),
        (["1", "1e999"], "row 3.*finite"),
        (["7", "1,234"], "row 3.*decimal = "),
        (["1.5", "1,234"], "row 3.*decimal = "),
        (["7", "1.234"], "row 3.*decimal = "),
        (["1.5", "2.5", "3,5"], "row 4.*decimal mark"),
        ([f"{number}%" for number in range(20)], "row 2.*unit"),
        (["a", "a", "A"], r"row 4.*recode\.x"),
        (["a b", "a b", "a  b"], r"row 4.*recode\.x"),
        (["neg", "neg", "neg."], r"row 4.*recode\.x"),
        (["a", "b", "n/a"], "row 4.*`missing`"),
        (["a", "b", "#REF!"], "row 4.*`missing`"),
        (["03/04/2020", "05/06/2020"], "row 2.*date_order"),
        (["13/04/20", "15/06/21"], "row 2.*date_order"),
        (["13/04/2020", "14/04/2020", "04/15/2020"], "row 4.*not a date"),
        (["2020-01-01", "2020-02-30"], "row 3.*not a date"),
        (["2020-01-01", "2020-01-02", "soon"], "row 4.*not a date"),
        (["3-Mar-55"], "row 2.*century"),
    ],
)
def test_ambiguous_covariate_is_rejected(tmp_path, cells, message_pattern):
    with pytest.raises(DataError, match=message_pattern):
        read_column_from_cells(tmp_path, cells).read_covariate("x")


@pytest.mark.parametrize(
    ("cells", "keys", "expected"),
    [
        (["b", "a", "", "C"], {}, ["C", "a", "b"]),
        (["a", "a ", " b"], {}, ["a", "b"]),
        (["TRUE", "FALSE"], {}, ["FALSE", "TRUE"]),
        (["10mg", "20mg"], {}, ["10mg", "20mg"]),
        (["10", "9", "11+"], {"types": {"x": "text"}}, ["9", "10", "11+"]),
        (["a", "A"], {"types": {"x": "exact"}}, ["A", "a"]),
        (["a", "A", "b", "b "], {"recode": {"x": {"A": "a", "b ": "b"}}}, ["a", "b"]),
        (["1", "2.0", "9"], {"recode": {"x": {"1": "m", "2": "f"}}, "missing": 9}, ["f", "m"]),
    ],
)
def test_factor_levels_have_expected_order(tmp_path, cells, keys, expected):
    assert get_levels(read_column_from_cells(tmp_path, cells, **keys).read_covariate("x")) == expected


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d %B %Y",
        "%b %d, %Y",
        "%d%b%Y",
        "%d-%b-%y",
    ],
)
def test_date_formats_parse_to_same_dates(tmp_path, date_format):
    dates = pd.to_datetime(["2020-04-03", "1999-12-25"])
    parsed_dates = read_column_from_cells(tmp_path, [*dates.strftime(date_format), ""]).read_covariate("x")
    assert list(parsed_dates[:2]) == list(dates)
    assert pd.isna(parsed_dates[2])


@pytest.mark.parametrize(
    ("cell", "order", "expected"),
    [
        ("03/04/2020", "dmy", "2020-04-03"),
        ("03/04/2020 12:05 AM", "mdy", "2020-03-04 00:05"),
        ("03/04/20 1:05 pm", "ymd", "2003-04-20 13:05"),
        ("2020-03-04T10:00:01.5-03:30", None, "2020-03-04 13:30:01.5Z"),
    ],
)
def test_date_order_and_time_of_day_are_applied(tmp_path, cell, order, expected):
    assert read_column_from_cells(tmp_path, [cell], date_order=order).read_covariate("x")[0] == pd.Timestamp(
        expected
    )


def test_boolean_tokens_parse_only_in_outcome(tmp_path):
    table = read_column_from_cells(tmp_path, ["TRUE", "no", "Yes", "", "0"])
    np.testing.assert_array_equal(table.read_outcome("x"), [1, 0, 1, NAN, 0])
    with pytest.raises(DataError, match="not a number"):
        table.read_numbers("x")
    with pytest.raises(DataError, match="row 3"):
        read_column_from_cells(tmp_path, ["no", "2"]).read_outcome("x")


def test_ids_are_normalized_and_validated(tmp_path):
    assert list(read_column_from_cells(tmp_path, ["01", "1 ", "3.0"]).read_ids("x")) == ["01", "1", "3"]
    assert list(read_column_from_cells(tmp_path, ["1.1", "1.10", "1.0"]).read_ids("x")) == [
        "1.1",
        "1.10",
        "1.0",
    ]
    for invalid_id in ("", "NA", "n/a", "s1", "1.23457E+11"):
        with pytest.raises(DataError, match="row 4"):
            read_column_from_cells(tmp_path, ["S1", "S1", invalid_id]).read_ids("x")


def test_setting_for_unknown_column_is_rejected(tmp_path):
    with pytest.raises(ModelError, match=r"missing_in\.idd.*Did you mean 'id'"):
        read_column_from_cells(tmp_path, ["1"], missing_in={"idd": [9]})


@pytest.mark.parametrize("cells", [["Y", "N", ""], ["y", "n", "NA"], ["T", "F", "."]])
def test_boolean_initials_parse_in_outcome(tmp_path, cells):
    np.testing.assert_array_equal(read_column_from_cells(tmp_path, cells).read_outcome("x"), [1, 0, NAN])


@pytest.mark.parametrize(
    ("cells", "message_pattern"),
    [
        (["1", "0", "N"], "row 4.*if it means missing"),
        (["present", "absent", ""], r'recode.x = \{ "absent" = 0, "present" = 1 \}'),
        (["mild", "severe", "none"], "ordinal"),
        (["1", "-1e200"], "row 3.*cannot exceed"),
    ],
)
def test_invalid_outcome_is_rejected(tmp_path, cells, message_pattern):
    with pytest.raises(DataError, match=message_pattern):
        read_column_from_cells(tmp_path, cells).read_outcome("x")


def test_factor_codes_do_not_depend_on_earlier_columns_with_the_same_levels(tmp_path):
    for cells in ["drug", "control", "drug"], ["control", "drug ", "", "control"]:
        values = read_column_from_cells(tmp_path, cells).read_covariate("x")
        assert list(values.cat.categories) == ["control", "drug"]
        assert values.astype(object).fillna("").tolist() == [cell.strip() for cell in cells]


def test_factor_with_a_numeric_level_is_classified_by_its_own_frequencies(tmp_path):
    values = read_column_from_cells(tmp_path, ["0", "low", "low", "high"]).read_covariate("x")
    assert values.tolist() == ["0", "low", "low", "high"]
    with pytest.raises(DataError, match="this is not a number"):
        read_column_from_cells(tmp_path, ["0", "0", "0", "low", "high"]).read_covariate("x")


def test_categorical_ids_are_sorted_as_strings(tmp_path):
    ids = read_column_from_cells(tmp_path, ["2", "10", "2.0", "1"]).read_categorical_ids("x")
    assert list(ids.categories) == ["1", "10", "2"]
    assert list(ids) == ["2", "10", "2", "1"]
