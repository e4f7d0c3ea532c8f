import zipfile
from datetime import date

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
from table_files import get_levels, read_table_from_text

from longwise import limits
from longwise.errors import DataError, LimitError
from longwise.spec.source import FileSource
from longwise.tables import read_table

FRAME = pd.DataFrame(
    {
        "id": [1.0, 2.0, 3.0],
        "arm": ["b", None, "a"],
        "y": [1.234, np.nan, 3.0],
        "day": pd.to_datetime(["2020-03-04", None, "2021-01-02"]),
    }
)
WRITERS = {
    "xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2, startcol=1),
    "parquet": pd.DataFrame.to_parquet,
    "sav": pyreadstat.write_sav,
    "por": pyreadstat.write_por,
    "dta": pyreadstat.write_dta,
    "xpt": pyreadstat.write_xport,
}
FRAME_CONVERTERS = {
    "pandas": lambda frame: frame,
    "indexed": lambda frame: frame.set_index("id"),
    "objects": lambda frame: frame.astype(object),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow-backed": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.Table.from_pandas,
}


def assert_table_equals_frame(table):
    assert list(table.read_ids("id")) == ["1", "2", "3"]
    assert get_levels(table.read_covariate("arm")) == ["a", "b"]
    assert list(table.read_covariate("arm").cat.codes) == [1, -1, 0]
    np.testing.assert_array_equal(table.read_numbers("y"), FRAME["y"])
    np.testing.assert_array_equal(table.read_covariate("day"), FRAME["day"])


@pytest.mark.parametrize("suffix", WRITERS)
def test_file_formats_parse_to_same_table(tmp_path, suffix):
    WRITERS[suffix](FRAME, str(tmp_path / f"data.{suffix}"))
    assert_table_equals_frame(read_table(tmp_path / f"data.{suffix}"))


@pytest.mark.parametrize("suffix", WRITERS)
def test_truncated_file_is_rejected(tmp_path, suffix):
    path = tmp_path / f"data.{suffix}"
    WRITERS[suffix](pd.concat([FRAME] * 100), str(path))
    path.write_bytes(path.read_bytes()[:-1001])
    with pytest.raises(DataError, match=f"data.{suffix}"):
        read_table(path)


@pytest.mark.parametrize("frame_type", FRAME_CONVERTERS)
def test_frame_types_parse_to_same_table(frame_type):
    assert_table_equals_frame(read_table(FRAME_CONVERTERS[frame_type](FRAME)))


@pytest.mark.parametrize("suffix", [*WRITERS, "xls", "sas7bdat", "rds"])
@pytest.mark.parametrize("content", [b"", b"id,y\n1,2\n"])
def test_file_with_wrong_suffix_is_rejected(tmp_path, suffix, content):
    with pytest.raises(DataError, match=f"data.{suffix}"):
        read_table_from_text(tmp_path, content, f"data.{suffix}")


@pytest.mark.parametrize("frame_type", ["pandas", "nullable", "polars", "arrow"])
def test_typed_cells_keep_their_values(frame_type):
    frame = pd.DataFrame({"long": [2**60, 2**60 + 1], "ok": [True, False], "x": [1, 2], "X": [3, 4]})
    table = read_table(FRAME_CONVERTERS[frame_type](frame.assign(nested=[[1], [2]])))
    assert list(table.read_ids("long")) == [str(2**60), str(2**60 + 1)]
    assert list(table.read_outcome("ok")) == [1, 0]
    assert list(table.read_covariate("ok")) == ["TRUE", "FALSE"]
    assert list(table.read_numbers("X")) == [3, 4]
    with pytest.raises(DataError, match="nested"):
        table.read_numbers("nested")


def test_declared_level_order_is_preserved(tmp_path):
    order = ["low", "mid", "high", "unused"]
    cells = ["high", "low", "mid"]
    frame = pd.DataFrame({"x": pd.Categorical(cells, order), "n": pd.Categorical([1, 2, 10], [10, 1, 2])})
    polars_frame = pl.DataFrame(
        {"x": pl.Series(cells, dtype=pl.Enum(order)), "z": pl.Series(cells[::-1], dtype=pl.Categorical)}
    )
    frame.to_parquet(tmp_path / "a.parquet")
    polars_frame.write_parquet(tmp_path / "b.parquet")
    for data in (frame, polars_frame, tmp_path / "a.parquet", tmp_path / "b.parquet"):
        assert get_levels(read_table(data).read_covariate("x")) == order[:3]
    for data in (polars_frame, tmp_path / "b.parquet"):
        assert get_levels(read_table(data).read_covariate("z")) == sorted(cells)
    assert get_levels(read_table(frame).read_covariate("n")) == ["10", "1", "2"]


def test_spss_labels_and_missing_values_are_applied(tmp_path):
    frame = pd.DataFrame(
        {"dose": [2.0, 1, 9], "ill": [1.0, 2, 2], "age": [30.0, 99, 41], "pain": [0.0, 4, 10]}
    )
    labels = {
        "dose": {1: "low", 2: "high", 9: "refused"},
        "ill": {1: "Yes", 2: "No"},
        "age": {99: "refused"},
        "pain": {0: "none", 10: "worst"},
    }
    path = str(tmp_path / "data.sav")
    pyreadstat.write_sav(frame, path, variable_value_labels=labels, missing_ranges={"dose": [9], "age": [99]})
    table = read_table(path)
    assert get_levels(table.read_covariate("dose")) == ["low", "high"]
    np.testing.assert_array_equal(table.read_numbers("dose"), [2, 1, np.nan])
    np.testing.assert_array_equal(table.read_covariate("age"), [30, np.nan, 41])
    assert list(table.read_outcome("ill")) == [1, 0, 0]
    assert list(table.read_ids("ill")) == ["Yes", "No", "No"]
    for read_column in (table.read_covariate, table.read_outcome):
        with pytest.raises(DataError, match=r"row 1 of the data.*types\.pain"):
            read_column("pain")
    assert list(read_table(path, FileSource(types={"pain": "number"})).read_covariate("pain")) == [0, 4, 10]
    assert get_levels(read_table(path, FileSource(types={"pain": "text"})).read_covariate("pain")) == [
        "none",
        "4",
        "worst",
    ]


def test_stata_labels_and_lettered_missing_values_are_applied(tmp_path):
    frame = pd.DataFrame({"dose": pd.Series([2, 1, "a"], dtype=object)})
    path, labels = str(tmp_path / "data.dta"), {"dose": {1: "low", 2: "high", "a": "refused"}}
    pyreadstat.write_dta(frame, path, variable_value_labels=labels, missing_user_values={"dose": ["a"]})
    assert list(read_table(path).read_covariate("dose").cat.codes) == [1, 0, -1]


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return workbook


def test_sheet_is_selected_by_name_or_number(tmp_path):
    path = tmp_path / "data.xlsx"
    rows = [["Title"], [], ["id", "y", "day"], ["01", "2,5", date(2020, 3, 4)], [], [1, 1.234, "5 Mar 2020"]]
    write_workbook(path, notes=[["read me"]], visits=rows)
    with pytest.raises(DataError, match=r"'notes', 'visits'.*sheet = "):
        read_table(path)
    with pytest.raises(DataError, match="Did you mean 'visits'"):
        read_table(path, FileSource(sheet="visit"))
    for sheet in ("visits", 3):
        table = read_table(path, FileSource(sheet=sheet), "data.xlsx")
        assert list(table.read_ids("id")) == ["01", "1"]
        assert list(table.read_numbers("y")) == [2.5, 1.234]
        assert list(table.read_covariate("day").dt.day) == [4, 5]
        assert table.format_location(1) == "data.xlsx, sheet 'visits', row 6"


def test_merged_cells_are_filled_and_recoded(tmp_path):
    workbook = write_workbook(
        tmp_path / "data.xlsx", visits=[["sex", "y"], [1, 5], [None, 6], [2, 7], [None, 8]]
    )
    workbook["visits"].merge_cells("A2:A3")
    workbook.save(tmp_path / "data.xlsx")
    sex = read_table(tmp_path / "data.xlsx", FileSource(recode={"sex": {"1": "m", "2": "f"}})).read_covariate(
        "sex"
    )
    assert get_levels(sex) == ["f", "m"]
    assert list(sex.cat.codes) == [1, 1, 0, -1]


def test_distant_cell_is_rejected_before_sheet_is_read(tmp_path):
    workbook = write_workbook(tmp_path / "data.xlsx", visits=[["y"], [1]])
    workbook["visits"]["AZ900000"] = "stray"
    workbook.save(tmp_path / "data.xlsx")
    with pytest.raises(LimitError, match="row 900,000 and column 52"):
        read_table(tmp_path / "data.xlsx")


def test_workbook_over_unpacked_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WORKBOOK_UNPACKED_BYTES", 10**6)
    with zipfile.ZipFile(tmp_path / "data.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 2 * 10**6)
    with pytest.raises(LimitError, match="unpacked"):
        read_table(tmp_path / "data.xlsx")
