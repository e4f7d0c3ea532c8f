"""Tables that span several batches of cells, and continuous covariates, which are cached without their text."""

import csv
import io

import numpy as np
import pytest
from table_files import read_table_from_text

from longwise.errors import DataError
from longwise.tables import Table, dialect, records

ROW_COUNT = 300
NUMBERS = np.arange(ROW_COUNT) + 0.5


def read_numeric_table(tmp_path):
    lines = [f"{row:04},{x:.3f},{'NA' if row == 7 else -x},{'ab'[row % 2]}" for row, x in enumerate(NUMBERS)]
    return read_table_from_text(tmp_path, "\n".join(["id,x,z,arm", *lines]))


def serialize_table(table):
    return {name: array for name, (_, array) in table.to_arrays(table.columns).items()}


@pytest.mark.parametrize("line_terminator", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("block_length", [1, 2, 3, 7, 1000])
def test_batch_boundaries_do_not_change_records(monkeypatch, line_terminator, block_length):
    monkeypatch.setattr(records, "_BATCH_CELLS", block_length)
    monkeypatch.setattr(dialect, "_BLOCK_CHARACTERS", block_length)
    rows = [["a", "b", "c"], [], ["", "\t", ""], ["é", "two\r\nlines", ""], ["", "", "€"], ["1"], [], []]
    text = io.StringIO(newline="")
    csv.writer(text, lineterminator=line_terminator).writerows(rows)
    parsed = records.parse_records(text.getvalue(), ",", "data.csv")
    assert parsed.rows.to_pylist() == rows
    assert parsed.filled_widths.tolist() == [3, 0, 0, 2, 3, 1, 0, 0]


def test_original_text_is_available_after_reading_covariate(tmp_path):
    table = read_numeric_table(tmp_path)
    for name in "id", "x", "z":
        table.read_covariate(name)
    assert np.flatnonzero(table.is_missing("z")).tolist() == [7]
    assert table.read_ids("id")[12] == "0012"
    assert str(table.make_cell_error(2, "x", "bad.")) == "data.csv, row 4, column 'x', value '2.500': bad."


def test_modifying_covariate_does_not_change_table(tmp_path):
    table = read_numeric_table(tmp_path)
    values = table.read_covariate("x")
    values[0] = 99
    np.testing.assert_array_equal(table.read_covariate("x"), NUMBERS)


@pytest.mark.parametrize("methods", [("read_ids", "read_covariate"), ("read_covariate", "read_ids")])
def test_covariates_are_stored_as_numbers_and_ids_as_text(tmp_path, methods):
    rows = np.arange(2, ROW_COUNT)
    table = read_numeric_table(tmp_path).take(rows)
    for method in methods:
        getattr(table, method)("id")
    for name in "x", "z", "arm":
        table.read_covariate(name)
    arrays = serialize_table(table)
    assert arrays["numbers"].shape == (2, len(rows))
    restored = Table.from_arrays(serialize_table(Table.from_arrays(arrays)))
    assert list(restored.read_ids("id")) == [f"{row:04}" for row in rows]
    assert list(restored.read_covariate("arm")) == ["ab"[row % 2] for row in rows]
    np.testing.assert_array_equal(restored.read_covariate("x"), NUMBERS[rows])
    np.testing.assert_array_equal(restored.read_numbers("z"), np.where(rows == 7, np.nan, -NUMBERS[rows]))
    assert str(restored.make_cell_error(0, "x", "bad.")).startswith("data.csv, row 4, column 'x'")


@pytest.mark.parametrize("level", ["EU", "EU" * 200])
def test_bare_na_among_quoted_levels_is_missing_in_wide_file(tmp_path, level):
    numbers = ",".join(["0.123456789"] * 30)
    header = ",".join(f'"x{index}"' for index in range(30))
    text = f'"region",{header}\n"{level}",{numbers}\nNA,{numbers}\n"US",{numbers}\n'
    assert read_table_from_text(tmp_path, text).get_column("region").is_ambiguous_na is None
    unquoted_table = read_table_from_text(tmp_path, text.replace('"US"', "US"))
    assert unquoted_table.get_column("region").is_ambiguous_na.any()


def test_stray_text_in_continuous_covariate_is_located(tmp_path):
    table = read_table_from_text(tmp_path, "\n".join(["x,y", *(f"{x},1" for x in NUMBERS), "<5,1"]))
    with pytest.raises(DataError, match="row 302, column 'x', value '<5': this is not a number"):
        table.read_covariate("x")
