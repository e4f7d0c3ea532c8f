"""Cells are parsed according to their storage type or display format."""

import re
import string
import struct
import zipfile
from datetime import timedelta

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
from table_files import get_levels, read_table_from_text

from longwise.errors import DataError
from longwise.spec import load_model_spec
from longwise.spec.source import FileSource, TableSource
from longwise.tables import Table, read_table, read_tables, statistical
from longwise.tables.precision import widen_truncated

WRITERS = {"sav": pyreadstat.write_sav, "dta": pyreadstat.write_dta, "xpt": pyreadstat.write_xport}


def write_formatted(directory, suffix, display_format, values):
    path = directory / f"data.{suffix}"
    frame = pd.DataFrame({"id": 1.0, "x": np.array(values, float)})
    WRITERS[suffix](frame, str(path), variable_format={"x": display_format})
    return path


def read_with_model(data, **keys):
    model = load_model_spec("y ~ x", **keys)
    return read_tables(model, {}, model.base_directory, {"": data})[""]


def make_sources(directory, frame):
    frame.to_parquet(directory / "data.parquet")
    arrow_backed = pa.Table.from_pandas(frame).to_pandas(types_mapper=pd.ArrowDtype)
    return [frame, arrow_backed, pa.Table.from_pandas(frame), directory / "data.parquet"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_narrow_floats_widen_to_shortest_decimals(tmp_path, dtype):
    frame = pd.DataFrame({"x": np.array([0.1, 99.9, np.nan, 4112, -2.35], dtype)})
    sources = [*make_sources(tmp_path, frame), pl.from_pandas(frame)]
    sources.append(pd.DataFrame({"x": pd.Series(list(frame["x"].to_numpy()), dtype=object)}))
    if dtype == "float32":
        frame.to_stata(tmp_path / "data.dta")
        sources += [tmp_path / "data.dta", frame.astype("Float32"), frame.astype("category")]
    for data in sources:
        actual = read_table(data, FileSource(missing=99.9)).read_numbers("x")
        np.testing.assert_array_equal(actual, [0.1, np.nan, np.nan, 4112, -2.35])


@pytest.mark.parametrize("byte_count", [4, 5, 6])
def test_truncated_sas_numbers_widen_to_shortest_decimals(byte_count):
    decimals = [0.1, -99.9, 12.35, 7.0]
    ieee = [struct.unpack(">d", struct.pack(">d", x)[:byte_count].ljust(8, b"\0"))[0] for x in decimals]
    assert list(widen_truncated(np.array(ieee), byte_count, is_ibm=False)) == decimals
    resolution = 16.0 ** np.array([0, 2, 1, 1]) / 256 ** (byte_count - 1)
    assert (
        list(widen_truncated(np.trunc(decimals / resolution) * resolution, byte_count, is_ibm=True))
        == decimals
    )


def test_r_integer_na_is_missing(tmp_path):
    frame = pd.DataFrame({"x": np.array([-(2**31), 3], np.int32), "z": np.array([-(2**63), 3])})
    frame.to_csv(tmp_path / "data.csv")
    for data in (frame, frame.astype(float), pl.from_pandas(frame), tmp_path / "data.csv"):
        for name in "xz":
            np.testing.assert_array_equal(read_table(data).read_numbers(name), [np.nan, 3])


def test_categoricals_keep_their_type_and_order(tmp_path):
    order = ["low", "mid", "high"]
    frame = pd.DataFrame(
        {
            "site": pd.Categorical([10, 2, None, 1]),
            "x": pd.Categorical(["high", None, "low", "mid"], order, True),
        }
    )
    for data in make_sources(tmp_path, frame):
        table = read_table(data)
        assert get_levels(table.read_covariate("site")) == ["1", "2", "10"]
        assert list(table.read_covariate("site").cat.codes) == [2, 1, -1, 0]
        assert (table.get_column("x").levels, table.get_column("x").is_ordered) == (tuple(order), True)
    undeclared = pl.DataFrame({"x": pl.Series(["b", "a"], dtype=pl.Categorical)}).to_arrow()
    assert read_table(undeclared).get_column("x").levels is None


def test_wide_columns_keep_their_order(tmp_path):
    order = ["low", "mid", "high"]
    frame = pd.DataFrame(
        {"x0": pd.Categorical(["high"], order[::2], True), "x1": pd.Categorical(["mid"], order, True)}
    )
    column = read_tables(TableSource(wide={"x": "x{visit}"}), {}, tmp_path, {"": frame})[""].get_column("x")
    assert (column.ordinal_levels, column.is_ordered) == (tuple(order), True)


def test_codes_that_share_a_label_stay_distinct(tmp_path):
    path, frame = tmp_path / "data.sav", pd.DataFrame({"x": [3.0, 1, 2, 8, 9]})
    labels = {1: "never", 2: "-", 3: "-", 8: "refused", 9: "refused"}
    pyreadstat.write_sav(frame, str(path), variable_value_labels={"x": labels})
    table = read_table(path, FileSource(missing="refused"))
    assert get_levels(table.read_covariate("x")) == ["never", "- (2)", "- (3)"]
    merged = read_table(path, FileSource(missing=(8, 9), recode={"x": {"-": "often"}}))
    assert get_levels(merged.read_covariate("x")) == ["never", "often"]
    arrays = {key: array for key, (_, array) in read_table(path).to_arrays(["x"]).items()}
    assert list(Table.from_arrays(arrays).read_ids("x")) == ["3", "1", "2", "8", "9"]


SPSS_SECONDS = (np.datetime64("2020-03-04") - np.datetime64("1582-10-14")) / np.timedelta64(1, "s")
DAYS = 21978  # from 1960-01-01 to 2020-03-04


@pytest.mark.parametrize(
    ("suffix", "display_formats", "value", "expected"),
    [
        ("dta", "%td %tdDD/NN/CCYY %-tdMon_dd,_CCYY %d %dD_m_Y", DAYS, "2020-03-04"),
        ("dta", "%tc %tcCCYY-NN-DD_HH:MM %tcHH:MM", DAYS * 864e5 + 1500, "2020-03-04 00:00:01.5"),
        ("dta", "%tC", DAYS * 864e5 + 27_000, "2020-03-04"),
        ("dta", "%tw", 60 * 52 + 9, "2020-03-04"),
        ("dta", "%tm %tmCCYY-NN", -1, "1959-12-01"),
        ("dta", "%tq", 241, "2020-04-01"),
        ("dta", "%th", 121, "2020-07-01"),
        ("dta", "%ty", 2020, "2020-01-01"),
        ("sav", "DATE11 ADATE10 EDATE8 SDATE10 JDATE7 QYR8 MOYR8 WKYR10", SPSS_SECONDS, "2020-03-04"),
        ("sav", "DATETIME20 YMDHMS19", SPSS_SECONDS + 60, "2020-03-04 00:01"),
        ("xpt", "DATE9. YYMMDDN8. E8601DA10. MONYY7. WORDDATE18. YEAR4. NLDATE20.", DAYS, "2020-03-04"),
        ("xpt", "DATETIME22.3 E8601DN10. DTDATE9. TOD8.", DAYS * 86400 + 60, "2020-03-04 00:01"),
    ],
)
def test_date_display_formats_parse_to_timestamps(tmp_path, suffix, display_formats, value, expected):
    for display_format in display_formats.split():
        path = write_formatted(tmp_path, suffix, display_format, [value, np.nan])
        assert read_table(path).read_covariate("x").tolist() == [pd.Timestamp(expected), pd.NaT], (
            display_format
        )
        assert read_table(path, FileSource(types={"x": "number"})).read_covariate("x")[0] == value


def test_missing_code_in_stored_dates_requires_missing_in(tmp_path):
    path = write_formatted(tmp_path, "dta", "%td", [DAYS, -99])
    assert list(read_table(path, FileSource(missing_in={"x": -99})).is_missing("x")) == [False, True]
    with pytest.raises(DataError, match=r"row 2.*missing_in"):
        read_table(path, FileSource(missing=-99)).read_covariate("x")


def test_business_calendar_is_rejected(tmp_path):
    with pytest.raises(DataError, match=r"'x'.*business calendar"):
        read_table(write_formatted(tmp_path, "dta", "%tbsimple", [3])).read_covariate("x")


def test_durations_are_measured_in_time_unit(tmp_path):
    hours = np.array([26, 2, -0.5, 120, np.nan])
    durations = pd.DataFrame({"id": 1, "x": pd.to_timedelta(hours, "h")})
    workbook = openpyxl.Workbook()
    for row in [["id", "x"], *([1, None if np.isnan(x) else timedelta(hours=x)] for x in hours)]:
        workbook.active.append(row)
    workbook.save(tmp_path / "data.xlsx")
    formats = [
        ("sav", "TIME8"),
        ("sav", "DTIME11"),
        ("sav", "MTIME8"),
        ("xpt", "HHMM5."),
        ("dta", "%tcHH:MM"),
    ]

    def iterate_sources():
        yield from (*make_sources(tmp_path, durations), pl.from_pandas(durations), tmp_path / "data.xlsx")
        for suffix, display_format in formats:
            yield write_formatted(
                tmp_path, suffix, display_format, hours * (36e5 if suffix == "dta" else 3600)
            )

    for data in iterate_sources():
        np.testing.assert_array_equal(read_with_model(data, time_unit="hours").read_covariate("x"), hours)
        factor = read_with_model(data, types={"x": "text"}).read_covariate("x")
        assert get_levels(factor) == ["-00:30:00", "02:00:00", "26:00:00", "120:00:00"]
        with pytest.raises(DataError, match=r"'x'.*time_unit"):
            read_with_model(data).read_outcome("x")


def test_sas_format_with_a_width_keeps_its_labels(tmp_path, monkeypatch):
    # No library writes a catalog, so its reader is replaced.
    catalog = pyreadstat.metadata_container()
    catalog.value_labels = {"armf": {1.0: "placebo", 2.0: "active"}}
    monkeypatch.setattr(statistical.pyreadstat, "read_sas7bcat", lambda path: (None, catalog))
    (tmp_path / "formats.sas7bcat").touch()
    path = write_formatted(tmp_path, "xpt", "ARMF8.", [2, 1])
    assert get_levels(read_table(path).read_covariate("x")) == ["placebo", "active"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_transport_file_encoding_is_detected(tmp_path, encoding):
    path, expected = tmp_path / "data.xpt", ["µmol/L", "€ à", "Zürich"]
    placeholders = [letter * len(cell.encode(encoding)) for letter, cell in zip("jqz", expected, strict=True)]
    pyreadstat.write_xport(pd.DataFrame({"x": [*placeholders, ""], "y": 1.0}), str(path))
    content = path.read_bytes()
    for placeholder, cell in zip(placeholders, expected, strict=True):
        content = content.replace(placeholder.encode(), cell.encode(encoding))
    path.write_bytes(content)
    assert read_table(path).read_covariate("x").dropna().tolist() == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_first_character_does_not_change_the_encoding(tmp_path, encoding):
    for character in string.punctuation.translate({ord(c): None for c in '",'}) + "a1 Éµ€°":
        table = read_table_from_text(tmp_path, f"{character}n,x\n1,Genève\n2,Zürich\n".encode(encoding))
        assert get_levels(table.read_covariate("x")) == ["Genève", "Zürich"], character


def write_formula_workbook(path, saved_value):
    """Write a workbook whose second sheet has one formula, in B3, with the XML `saved_value`."""
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("visits")
    for row in (["raw", "x"], [1, 2], [2, "=A3*2"]):
        sheet.append(row)
    workbook.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, re.sub(rb"><f>A3\*2</f>(<v ?/>|<v></v>)", saved_value, content))
    return path


@pytest.mark.parametrize("saved_value", [b"><f>A3*2</f><v />", b"><f>A3*2</f>", b"><f>A3*2</f><v>0</v>"])
def test_uncalculated_formula_is_rejected(tmp_path, saved_value):
    path = write_formula_workbook(tmp_path / "data.xlsx", saved_value)
    assert list(read_table(path).read_numbers("raw")) == [1, 2]
    assert list(read_table(path, FileSource(last_row=2)).read_numbers("x")) == [2]
    with pytest.raises(DataError, match=r"row 3, column 'x'.*no saved value"):
        read_table(path).read_numbers("x")


@pytest.mark.parametrize(
    ("saved_value", "expected"),
    [
        (b"><f>A3*2</f><v>4</v>", 4),
        (b' t="str"><f>""</f><v></v>', np.nan),
        (b' t="e"><f>NA()</f><v>#N/A</v>', np.nan),
    ],
)
def test_calculated_formula_is_read(tmp_path, saved_value, expected):
    path = write_formula_workbook(tmp_path / "data.xlsx", saved_value)
    np.testing.assert_array_equal(read_table(path).read_numbers("x"), [2, expected])


def test_error_cell_is_rejected_until_declared(tmp_path):
    path = write_formula_workbook(tmp_path / "data.xlsx", b' t="e"><f>1/0</f><v>#DIV/0!</v>')
    with pytest.raises(DataError, match=r"row 3.*#DIV/0!"):
        read_table(path).read_numbers("x")
    assert list(read_table(path, FileSource(missing="#DIV/0!")).is_missing("x")) == [False, True]
