import csv

import numpy as np
import pandas as pd
import pytest

from longwise.errors import StoreError
from longwise.storage.csv_export import write_csv


def write_and_read_csv(frame, tmp_path, delimiter=","):
    write_csv(frame, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=delimiter))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize("cell", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\rx", " =1"])
def test_formula_cells_are_escaped(tmp_path, cell, dtype):
    frame = pd.DataFrame({cell: pd.Series([cell, "a-b", None], dtype=dtype), "n": [1, 2, 3]})
    assert write_and_read_csv(frame, tmp_path) == [
        ["'" + cell, "n"],
        ["'" + cell, "1"],
        ["a-b", "2"],
        ["", "3"],
    ]
    assert frame.iloc[0, 0] == cell


def test_formula_after_semicolon_is_escaped(tmp_path):
    assert write_and_read_csv(pd.DataFrame({"a": ["x;=1+1"]}), tmp_path, ";")[1] == ["x", "'=1+1"]


def test_numbers_round_trip_exactly(tmp_path):
    values = -np.exp(np.random.default_rng(1).normal(0, 30, 50))
    frame = pd.DataFrame({"x": values, "mixed": pd.Series(values, dtype=object), "level": "-1"})
    assert [[float(cell) for cell in row] for row in write_and_read_csv(frame, tmp_path)[1:]] == [
        [x, x, -1] for x in values
    ]


def test_write_error_names_file(tmp_path):
    with pytest.raises(StoreError, match=r"out\.csv"):
        write_csv(pd.DataFrame({"a": [1]}), tmp_path / "absent" / "out.csv")
