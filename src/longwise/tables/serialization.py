"""Serialize columns as arrays and JSON.

Cells are stored unparsed, so a loaded fit parses them identically. A `NumericColumn` is stored as its values.
The columns share arrays, because netCDF takes milliseconds to write or to read each one.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from longwise.arrays import IntArray, NamedArrays
from longwise.tables.column import Column, ParseOptions, RowOrigin, make_string_array
from longwise.tables.numeric_column import NumericColumn


def pack_columns(
    origin: RowOrigin,
    columns: Sequence[Column | NumericColumn],
    notes: Sequence[str],
    ordinal_outcomes: Collection[str],
) -> NamedArrays:
    """Serialize `columns`. Only those named in `ordinal_outcomes` keep their unobserved levels."""
    # netCDF restricts the characters in names, so column names are in the JSON.
    arrays: NamedArrays = {"rows": (("row",), origin.rows)}
    if encoded := [column for column in columns if isinstance(column, Column)]:
        dtype = np.min_scalar_type(max(len(column.value) for column in encoded))
        codes = np.stack([column.codes for column in encoded], dtype=dtype, casting="unsafe")
        arrays["codes"] = (("encoded_column", "row"), codes)
        arrays["entry_values"] = (("entry",), np.concatenate([column.value for column in encoded]))
    if numbers := [column.values for column in columns if isinstance(column, NumericColumn)]:
        arrays["numbers"] = (("numeric_column", "row"), np.stack(numbers))
    names_by_content = {origin.rows.astype(np.int64).tobytes(): "rows"}

    def add_indices(indices: IntArray) -> str:
        """Add `indices` to `arrays` unless it has an equal array, and return that array's name."""
        name = names_by_content.setdefault(indices.astype(np.int64).tobytes(), f"indices_{len(arrays)}")
        arrays.setdefault(name, (("row",), indices))
        return name

    descriptions = []
    for column in columns:
        cells = column if isinstance(column, Column) else column.metadata
        descriptions.append(
            _describe_column(cells, column.name in ordinal_outcomes)
            | {
                "entry_count": len(column.value) if isinstance(column, Column) else None,
                "rows": add_indices(cells.origin.rows),
                "header_indices": None if cells.header_indices is None else add_indices(cells.header_indices),
            }
        )
    description = {
        "origin": [origin.file, origin.numbering_suffix],
        "notes": list(notes),
        "columns": descriptions,
    }
    arrays["description"] = (("byte",), np.frombuffer(json.dumps(description).encode(), np.uint8))
    return arrays


def _describe_column(column: Column, is_ordinal_outcome: bool) -> dict[str, Any]:
    return {
        "name": column.name,
        "origin": [column.origin.file, column.origin.numbering_suffix],
        "headers": column.headers,
        "levels": _get_levels_in_use(column),
        "unsorted_levels": column.unsorted_levels,
        "ordered": column.is_ordered,
        "ordinal_levels": column.ordinal_levels if is_ordinal_outcome else None,
        "shared_labels": _get_shared_labels_in_use(column),
        "reading": asdict(column.parse_options),
        "text": column.text.to_pylist() if column.has_text.any() else None,
    }


def _get_levels_in_use(column: Column) -> list[str] | None:
    """Omit unobserved levels, since a categorical still lists the ids of removed participants."""
    if column.levels is None:
        return None
    used_levels = set(column.format_entries().to_pylist())
    return [level for level in column.levels if level.strip() in used_levels]


def _get_shared_labels_in_use(column: Column) -> list[str]:
    labels = set(column.strip_label_codes().to_pylist()) if column.shared_labels else set()
    return [label for label in column.shared_labels if label in labels]


def unpack_columns(
    arrays: Mapping[str, np.ndarray],
) -> tuple[RowOrigin, list[Column | NumericColumn], list[str]]:
    description = json.loads(arrays["description"].tobytes())
    file, numbering_suffix = description["origin"]
    columns = list(_iterate_columns(arrays, description["columns"]))
    return RowOrigin(file, arrays["rows"], numbering_suffix), columns, description["notes"]


def _iterate_columns(
    arrays: Mapping[str, np.ndarray], descriptions: Sequence[dict[str, Any]]
) -> Iterator[Column | NumericColumn]:
    encoded_count = numeric_count = entry_start = 0
    for index, description in enumerate(descriptions):
        if "entry_count" not in description:  # Formats 1 and 2 have numbered arrays for each column.
            rows_name = f"rows_{index}" if f"rows_{index}" in arrays else "rows"
            names = {"rows": rows_name, "header_indices": f"header_{index}"}
            yield _build_column(
                arrays, description | names, arrays[f"codes_{index}"], arrays[f"value_{index}"]
            )
        elif (entry_count := description["entry_count"]) is None:
            metadata = _build_column(arrays, description, np.empty(0, np.int64), np.empty(0))
            yield NumericColumn(metadata, arrays["numbers"][numeric_count])
            numeric_count += 1
        else:
            value = arrays["entry_values"][entry_start : entry_start + entry_count]
            yield _build_column(arrays, description, arrays["codes"][encoded_count], value)
            encoded_count, entry_start = encoded_count + 1, entry_start + entry_count


def _build_column(
    arrays: Mapping[str, np.ndarray], description: dict[str, Any], codes: np.ndarray, value: np.ndarray
) -> Column:
    file, numbering_suffix = description["origin"]
    return Column(
        codes=codes.astype(np.int64),
        text=make_string_array(description["text"] or [None] * len(value)),
        value=value,
        origin=RowOrigin(file, arrays[description["rows"]], numbering_suffix),
        headers=tuple(description["headers"]),
        name=description["name"],
        levels=None if description["levels"] is None else tuple(description["levels"]),
        is_ordered=description.get("ordered", False),
        ordinal_levels=None
        if description.get("ordinal_levels") is None
        else tuple(description["ordinal_levels"]),
        unsorted_levels=tuple(description.get("unsorted_levels", ())),
        shared_labels=tuple(description.get("shared_labels", ())),
        is_stored=True,
        parse_options=ParseOptions(**description["reading"]),
        header_indices=arrays.get(description["header_indices"]),
    )
