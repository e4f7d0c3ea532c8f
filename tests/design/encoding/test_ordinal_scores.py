"""An ordinal outcome keeps the levels and scores that its data declare, also in a stored fit."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest

from longwise.design import build_design, load_tables
from longwise.spec import load_model_spec
from longwise.tables import Table

GRADES = ["none", "mild", "moderate", "severe"]


def build_ordinal_design(data, **keys):
    model = load_model_spec("grade ~ 1 + (1 | id)", family="ordinal", **keys)
    tables = load_tables(model, data, None)
    design = build_design(model, tables)
    stored_arrays = tables[""].to_arrays(design.used_columns[""])
    return design, {key: array for key, (_, array) in stored_arrays.items()}


def get_scores(design):
    family = design.responses[0].family
    return dict(zip(family.labels, family.scores.tolist(), strict=True))


def assert_scores(data, expected, **keys):
    design, arrays = build_ordinal_design(data, **keys)
    assert get_scores(design) == expected
    assert get_scores(build_design(design.model, {"": Table.from_arrays(arrays)})) == expected


def make_frame(cells, categories=None):
    frame = pd.DataFrame({"id": np.repeat([1, 2, 3], len(cells)), "grade": cells * 3})
    return frame.astype({"grade": pd.CategoricalDtype(categories, ordered=True)}) if categories else frame


@pytest.mark.parametrize("convert", [int, float, str])
def test_numeric_categories_are_used_as_scores(convert):
    frame = make_frame([*map(convert, (0, 1, 5))], [*map(convert, (0, 1, 2, 5))])
    assert_scores(frame, {"0": 0, "1": 1, "2": 2, "5": 5})


def test_unobserved_level_keeps_its_score(tmp_path):
    frame = make_frame(["none", "mild", "severe"], GRADES)
    enum = pl.from_pandas(frame).cast({"grade": pl.Enum(GRADES)})
    frame.to_parquet(tmp_path / "pandas.parquet")
    enum.write_parquet(tmp_path / "polars.parquet", row_group_size=2)
    for data in (frame, enum, tmp_path / "pandas.parquet", tmp_path / "polars.parquet"):
        assert_scores(data, {"none": 1, "mild": 2, "moderate": 3, "severe": 4})


def test_unobserved_level_that_means_missing_has_no_score():
    frame = make_frame(["none", "severe"], ["refused", *GRADES])
    keys = {"missing": "refused", "recode": {"grade": {"moderate": "mild"}}}
    assert_scores(frame, {"none": 1, "mild": 2, "severe": 3}, **keys)


def test_value_labels_keep_their_codes_as_scores(tmp_path):
    path, labels = tmp_path / "data.sav", dict(enumerate(GRADES)) | {9: "refused"}
    pyreadstat.write_sav(make_frame([0, 1, 3]), str(path), variable_value_labels={"grade": labels})
    assert_scores(path, {"none": 0, "mild": 1, "severe": 3})


def test_format_1_scores_are_consecutive():
    design, arrays = build_ordinal_design(make_frame([0, 1, 5], [0, 1, 2, 5]))
    description = json.loads(arrays["description"].tobytes())
    for column in description["columns"]:
        del column["ordinal_levels"]
    arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    assert get_scores(build_design(design.model, {"": Table.from_arrays(arrays)})) == {"0": 1, "1": 2, "5": 3}


def test_ordered_ids_of_removed_participants_are_not_stored():
    frame = make_frame(["none", "mild"], GRADES)
    frame["id"] = pd.Categorical.from_codes(frame["id"], ["withdrawn", "a", "b", "c"], ordered=True)
    assert b"withdrawn" not in build_ordinal_design(frame)[1]["description"].tobytes()
