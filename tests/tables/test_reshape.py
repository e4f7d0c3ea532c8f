import numpy as np
import pandas as pd
import pytest
from table_files import get_levels, read_table_from_text

from longwise.errors import DataError, ModelError
from longwise.spec.source import TableSource
from longwise.tables import Table, read_tables

WIDE = "id,arm,cd4_0,CD4_06,cd4_9,cd4_note,ill0\nA,x,10,-99,12,unused,no\nB,y,20,21,,unused,yes\n"
PATTERNS = {"cd4": "cd4_{month}", "ill": "ill{month}"}
VISITS = "id,visit,p1_status,p1_acts,p2_status,p2_acts\nA,0,pos,3,neg,-99\nA,1,,-99,,\nB,0,neg,1,,\n"
JOIN = {"subjects": {"data": "subjects.csv", "on": "id"}}


class UnitSource(TableSource):
    within: tuple[str, ...] = ("id", "visit")


def test_wide_columns_become_rows(tmp_path):
    table = read_table_from_text(tmp_path, WIDE, wide=PATTERNS, missing=[-99, 9])
    assert list(table.read_ids("id")) == ["A", "A", "B", "B"]
    assert list(table.read_numbers("month")) == [0, 9, 0, 6]
    assert list(table.read_numbers("cd4")) == [10, 12, 20, 21]
    np.testing.assert_array_equal(table.read_outcome("ill"), [0, np.nan, 1, np.nan])
    assert str(table.make_cell_error(3, "cd4", "")).startswith(
        "data.csv, row 3, column 'CD4_06' (read as 'cd4')"
    )
    assert "2 more were empty" in table.notes[-1]


def test_wide_index_accepts_text_and_renamed_columns(tmp_path):
    table = read_table_from_text(tmp_path, "id,y_pre,y_post\nA,1,2\n", wide={"y": "y_{time}"})
    assert list(table.read_ids("time")) == ["pre", "post"]
    table = read_table_from_text(
        tmp_path, "id,base,y3\nA,1,2\n", wide={"y": "y{time}"}, columns={"y0": "base"}
    )
    assert dict(zip(table.read_numbers("time"), table.read_numbers("y"), strict=True)) == {0: 1, 3: 2}


@pytest.mark.parametrize(
    ("wide", "message_pattern"),
    [
        ({"cd4": "cd4_"}, "braces"),
        ({"cd4": "cd4_{a}", "ill": "ill{b}"}, "the same in all"),
        ({"cd4": "cd8_{month}"}, "fits no header"),
        ({"cd4": "cd4_{arm}"}, "already has a column 'arm'"),
    ],
)
def test_invalid_wide_pattern_is_rejected(tmp_path, wide, message_pattern):
    with pytest.raises((DataError, ModelError), match=message_pattern):
        read_table_from_text(tmp_path, WIDE, wide=wide)


def test_units_are_reshaped_from_numbered_columns(tmp_path):
    (tmp_path / "visits.csv").write_text(VISITS, encoding="utf-8")
    partner = UnitSource(wide={"status": "p{partner}_status", "acts": "p{partner}_acts"})
    tables = read_tables(TableSource(data="visits.csv", missing=-99), {"partner": partner}, tmp_path)
    units = tables["partner"]
    assert len(tables[""]) == 3
    assert units.columns == ("id", "visit", "status", "acts", "partner")
    assert list(units.read_ids("id") + units.read_ids("visit") + units.read_ids("partner")) == [
        "A01",
        "A02",
        "B01",
    ]
    assert list(units.read_covariate("status")) == ["pos", "neg", "neg"]
    np.testing.assert_array_equal(units.read_numbers("acts"), [3, np.nan, 1])


def test_frames_override_files_and_inherit_missing_codes(tmp_path):
    data_overrides = {"": pd.DataFrame({"id": [1]}), "partner": pd.DataFrame({"acts": [-99, 1]})}
    main = TableSource(data="absent.csv", missing_in={"acts": -99})
    assert list(
        read_tables(main, {"partner": UnitSource()}, tmp_path, data_overrides)["partner"].is_missing("acts")
    ) == [
        1,
        0,
    ]
    with pytest.raises(ModelError, match="Did you mean 'partners'"):
        read_tables(main, {"partners": UnitSource()}, tmp_path, data_overrides)


def test_join_adds_subject_columns(tmp_path):
    (tmp_path / "subjects.csv").write_text("ID;age;visit\nC;unused;1\nB;-99;0\nA;30,5;0\n", encoding="utf-8")
    table = read_table_from_text(tmp_path, VISITS, join=JOIN, missing=-99)
    np.testing.assert_array_equal(table.read_numbers("age"), [30.5, 30.5, np.nan])
    assert str(table.make_cell_error(0, "age", "")).startswith("subjects.csv, row 4")
    assert "1 of its rows" in table.notes[-1]
    with pytest.raises(DataError, match=r"data\.csv, row 3.*subjects\.csv, row 4 has another value"):
        table.read_numbers("visit")


@pytest.mark.parametrize(
    ("subjects", "message_pattern"),
    [("id,age\nA,1\n", r"data\.csv, row 4.*'B'"), ("id,age\nA,1\nB,2\nA,3\n", r"subjects\.csv, row 4.*'A'")],
)
def test_join_requires_exactly_one_row_per_key(tmp_path, subjects, message_pattern):
    (tmp_path / "subjects.csv").write_text(subjects, encoding="utf-8")
    with pytest.raises(DataError, match=message_pattern):
        read_table_from_text(tmp_path, VISITS, join=JOIN)


def test_serialized_table_round_trips_only_requested_columns(tmp_path):
    (tmp_path / "data.csv").write_text(WIDE, encoding="utf-8")
    subjects = pd.DataFrame(
        {
            "id": ["B", "A"],
            "dose/day": pd.Categorical(["high", "lów"], ["lów", "high"]),
            "born": ["03/04/1980", None],
            "income": ["1,234", "5"],
            "size": [0.1 + 0.2, np.nan],
        }
    )
    source = TableSource(
        data="data.csv", wide=PATTERNS, join=JOIN, missing=-99, decimal=".", date_order="mdy"
    )
    table = read_tables(source, {}, tmp_path, {"subjects": subjects})[""]
    names = [*subjects.columns, "cd4", "month"]
    arrays = {name: array for name, (_, array) in table.to_arrays(names).items()}
    restored = Table.from_arrays(arrays)

    assert restored.columns == tuple(names)
    assert all(array.dtype.kind in "iuf" and b"unused" not in array.tobytes() for array in arrays.values())
    assert get_levels(restored.read_covariate("dose/day")) == ["lów", "high"]
    assert list(restored.read_ids("id")) == list(table.read_ids("id"))
    for name in names:
        pd.testing.assert_series_equal(
            restored.read_covariate(name), table.read_covariate(name), check_exact=True
        )
        assert str(restored.make_cell_error(3, name, "")) == str(table.make_cell_error(3, name, ""))
