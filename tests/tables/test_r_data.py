"""R's files, which files/write_files.R wrote."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from table_files import get_levels, read_table_from_text

from longwise import DataError, LimitError
from longwise.spec.source import TableSource
from longwise.tables import read_tables

FILES = Path(__file__).parent / "files"


def read_file(name, **keys):
    return read_tables(TableSource(data=name, **keys), {}, FILES)[""]


def list_cells(table, name):
    column = table.get_column(name)
    return column.format_entries().take(column.codes).to_pylist()


@pytest.fixture(params=[("visits.rds", None), ("visits-version-2.rds", None), ("workspace.RData", "visits")])
def visits(request):
    return read_file(request.param[0], sheet=request.param[1])


def test_cells_equal_those_in_r(visits):
    expected = {
        "id": ["4", "3", "2", "1"],
        "count": ["1", None, "3", "4"],
        "score": ["0.5", None, None, "2"],
        "flag": ["TRUE", None, "FALSE", "TRUE"],
        "site": ["Zürich", None, "Zürich", "Bern"],
        "arm": ["placebo", "drug", None, "drug"],
        "explicit_na": ["b", "<NA>", "a", "b"],
        "dose": ["0.3", None, "1e+05", "2"],
        "date": ["1969-12-31", None, "2020-02-29", "2020-03-01"],
        "elapsed": ["01:30:00", None, "00:00:00", "26:00:00"],
        "sex": ["female", "male", None, "female"],
        "pain": ["3", None, None, "5"],
        "long": ["1", None, "0", "2"],
        "scaled": ["-1", "0", "1", None],
    }
    assert {name: list_cells(visits, name) for name in expected} == expected


def test_factors_keep_level_order(visits):
    assert get_levels(visits.read_covariate("arm")) == ["placebo", "drug"]
    assert get_levels(visits.read_covariate("sex")) == ["male", "female"]
    assert visits.get_column("grade").ordinal_levels == ("none", "mild", "severe")
    assert visits.get_column("grade").is_ordered


def test_times_keep_time_zone(visits):
    times = visits.read_covariate("time")
    assert [str(time) for time in times[[0, 2]]] == ["2020-03-28 23:30:00+01:00", "2020-03-29 23:30:00+02:00"]
    assert np.flatnonzero(times.isna()).tolist() == [1]


@pytest.mark.parametrize("name", ["matrix", "list"])
def test_non_atomic_column_is_rejected_when_used(visits, name):
    with pytest.raises(DataError, match=f"column '{name}'.*one value"):
        visits.get_column(name)


def test_sheet_selects_among_data_frames():
    with pytest.raises(DataError, match=r"several data frames: 'visits', 'baseline', 'study\$sites'\."):
        read_file("workspace.RData")
    assert list_cells(read_file("workspace.RData", sheet="study$sites"), "size") == ["7"]
    assert list_cells(read_file("baseline.rda"), "row.names") == ["a", "b"]


def test_compact_sequence_is_not_expanded_beyond_row_limit():
    with pytest.raises(LimitError, match="2,000,000,000 rows"):
        read_file("sequence.rds")


def test_truncated_file_is_rejected(tmp_path):
    content = gzip.decompress((FILES / "visits.rds").read_bytes())
    for length in range(0, len(content), 97):
        with pytest.raises(DataError, match="cannot be read as an R data file"):
            read_table_from_text(tmp_path, content[:length], "data.rds")
