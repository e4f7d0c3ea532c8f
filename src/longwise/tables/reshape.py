"""Reshape numbered columns from wide to long format, and join tables on key columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from longwise import limits
from longwise.arrays import IntArray
from longwise.errors import DataError, ModelError
from longwise.spec.source import TableSource
from longwise.tables.clean import clean_column, normalize_name
from longwise.tables.column import Column, make_string_array, make_text_column
from longwise.tables.size import check_row_count, check_size
from longwise.tables.table import Table, wrap_column

_PATTERN = re.compile(r"([^{}]*)\{([^{}]+)\}([^{}]*)")
_NUMBER = r"\d+(?:\.\d+)?"


def reshape_to_long(table: Table, source: TableSource, keep: Sequence[str] | None = None) -> Table:
    """Return one row for each row and index of `source.wide`, with the columns in `keep` (by default, all)."""
    index_name = _parse_index_name(source.wide)
    headers = {name: _find_numbered_headers(table, name, pattern) for name, pattern in source.wide.items()}
    index_labels = list(
        dict.fromkeys(label for headers_by_label in headers.values() for label in headers_by_label)
    )
    check_row_count(f"{table.name}, with its numbered columns as rows,", len(table) * len(index_labels))
    check_size(table.name, len(table) * len(index_labels) * len(headers), limits.MAX_TABLE_CELLS, "cells")
    row_indices, label_indices = np.divmod(np.arange(len(table) * len(index_labels)), len(index_labels))

    columns = [
        clean_column(
            _stack_columns(
                table,
                name,
                [headers_by_label.get(label) for label in index_labels],
                row_indices,
                label_indices,
            ),
            source,
        )
        for name, headers_by_label in headers.items()
    ]
    retained_rows = np.flatnonzero(np.any([column.is_present[column.codes] for column in columns], axis=0))
    if keep is None and not len(retained_rows):
        raise DataError(f"{table.name}: the columns that `wide` names have no values.")
    index_column = make_text_column(
        make_string_array(index_labels).take(label_indices), table.origin.take(row_indices), index_name
    )
    source_without_codes = source.model_copy(update={"missing": ()})  # visit 9 is not the missing code 9
    columns.append(clean_column(replace(index_column, name=index_name), source_without_codes))

    long_table = table.take(row_indices[retained_rows])
    stacked_headers = {
        normalize_name(header)
        for headers_by_label in headers.values()
        for header in headers_by_label.values()
    }
    retained_columns = [
        lazy_column
        for lazy_column in long_table.lazy_columns
        if normalize_name(lazy_column.header) not in stacked_headers
    ]
    if keep is not None:
        retained_columns = [wrap_column(long_table.get_column(name)) for name in keep]
    for name in (index_name, *headers):
        if any(
            normalize_name(lazy_column.header) == normalize_name(name) for lazy_column in retained_columns
        ):
            raise ModelError(f"wide: {table.name} already has a column '{name}'. Choose another name.")
    notes = [
        *(table.notes if keep is None else ()),
        *(
            f"{table.name}: '{name}' is from {', '.join(headers_by_label.values())}."
            for name, headers_by_label in headers.items()
        ),
        f"{table.name}: {len(retained_rows):,} rows made, by '{index_name}'; "
        f"{len(row_indices) - len(retained_rows):,} more were empty.",
    ]
    return Table(
        long_table.origin,
        [*retained_columns, *(wrap_column(column.take(retained_rows)) for column in columns)],
        notes,
    )


def _parse_index_name(wide: Mapping[str, str]) -> str:
    matches = {name: _PATTERN.fullmatch(pattern) for name, pattern in wide.items()}
    first_match = next(iter(matches.values()))
    for name, match in matches.items():
        if (
            not first_match
            or not match
            or match[2] != first_match[2]
            or normalize_name(match[2]) == normalize_name(name)
        ):
            raise ModelError(
                f"wide.{name} = '{wide[name]}': each pattern needs one name in braces, the same in all, for "
                'the new column that numbers the rows. For example: wide = { cd4 = "cd4_{visit}" }.'
            )
    return wide[next(iter(wide))].partition("{")[2].partition("}")[0]


def _find_numbered_headers(table: Table, name: str, pattern: str) -> dict[str, str]:
    """Return the headers that match `pattern`, by their number, or by their text if none has a number."""
    prefix, _, suffix = map(re.escape, re.split(r"\{(.*)\}", pattern, flags=re.DOTALL))
    for label_pattern in (_NUMBER, ".+"):
        headers_by_label: dict[str, str] = {}
        for header in table.columns:
            if match := re.fullmatch(f"{prefix}({label_pattern}){suffix}", header, re.IGNORECASE):
                label = re.sub(r"^0+(?=\d)", "", match[1]) if label_pattern == _NUMBER else match[1]
                if headers_by_label.setdefault(label, header) != header:
                    raise DataError(
                        f"{table.name}: '{headers_by_label[label]}' and '{header}' are both {name} {label}. Rename one."
                    )
        if headers_by_label:
            return headers_by_label
    raise DataError(f"wide.{name} = '{pattern}' fits no header. {table.make_missing_column_error(pattern)}")


def _stack_columns(
    table: Table, name: str, headers: Sequence[str | None], row_indices: IntArray, label_indices: IntArray
) -> Column:
    """Stack the columns `headers` into one. A header of None contributes missing cells."""
    empty_column = make_text_column(pa.nulls(len(table)), table.origin, name)
    columns = [empty_column if header is None else table.get_column(header) for header in headers]
    offsets = np.cumsum([0, *(len(column.value) for column in columns)])
    codes = np.stack(
        [column.codes + offset for column, offset in zip(columns, offsets, strict=False)], axis=1
    )
    entries = pd.DataFrame(
        {
            "text": pa.concat_arrays([column.text for column in columns]).to_pandas(),
            "value": np.concatenate([column.value for column in columns]),
        }
    )
    merged_codes = entries.groupby(["text", "value"], dropna=False, sort=False).ngroup().to_numpy()
    distinct_entries = entries.iloc[np.unique(merged_codes, return_index=True)[1]]
    nonempty_columns = [column for column in columns if column.is_present.any()] or [
        column for column in columns if column is not empty_column
    ]
    first_column, reference_column = (
        nonempty_columns[0],
        max(nonempty_columns, key=lambda column: len(column.levels or ())),
    )
    declared_levels = [level for column in (reference_column, *columns) for level in column.levels or ()]
    is_ordered = all(
        column.is_ordered and _is_subsequence(column.levels or (), reference_column.levels or ())
        for column in nonempty_columns
    )
    for column in nonempty_columns:
        if column.parse_options.temporal != first_column.parse_options.temporal:
            column.raise_if_any(
                column.is_present,
                f"only some of the columns of wide.{name} hold durations. Give all one format.",
            )
    return Column(
        codes=merged_codes[codes.ravel()],
        text=make_string_array(distinct_entries["text"].to_numpy(object, na_value=None)),
        value=distinct_entries["value"].to_numpy(),
        origin=first_column.origin.take(row_indices),
        headers=tuple(header or name for header in headers),
        name=name,
        levels=tuple(dict.fromkeys(declared_levels)) or None,
        parse_options=first_column.parse_options,
        header_indices=label_indices,
        is_ordered=is_ordered,
        ordinal_levels=reference_column.ordinal_levels if is_ordered else None,
        shared_labels=tuple(dict.fromkeys(label for column in columns for label in column.shared_labels)),
    )


def _is_subsequence(levels: Sequence[str], all_levels: Sequence[str]) -> bool:
    remaining = iter(all_levels)
    return all(level in remaining for level in levels)


def join_tables(table: Table, right_table: Table, on: Sequence[str]) -> Table:
    """Add to `table` the columns of `right_table`, which must have exactly one row for each key in `on`."""
    keys = pd.MultiIndex.from_arrays([right_table.read_ids(name) for name in on])
    if keys.has_duplicates:
        duplicate_row = int(np.argmax(keys.duplicated()))
        raise right_table.make_cell_error(
            duplicate_row,
            on[0],
            f"an earlier row has the same {' and '.join(on)}. A joined table needs one row for each.",
        )
    rows = keys.get_indexer(pd.MultiIndex.from_arrays([table.read_ids(name) for name in on]))
    if (rows < 0).any():
        raise table.make_cell_error(
            int(np.argmax(rows < 0)),
            on[0],
            f"{right_table.name} has no row for this {' and '.join(on)}. Add one, with empty cells for what is "
            "unknown. Ids are text: 01 is not 1.",
        )
    aligned_table, key_names = right_table.take(rows), set(map(normalize_name, on))
    lazy_columns = [
        replace(lazy_column, load=partial(_load_shared_column, table, aligned_table))
        if aligned_table.has_column(lazy_column.header)
        and normalize_name(lazy_column.header) not in key_names
        else lazy_column
        for lazy_column in table.lazy_columns
    ]
    lazy_columns += [
        lazy_column for lazy_column in aligned_table.lazy_columns if not table.has_column(lazy_column.header)
    ]
    notes = [*table.notes, *right_table.notes]
    if unmatched_count := len(right_table) - len(np.unique(rows)):
        notes.append(f"{right_table.name}: {unmatched_count:,} of its rows match no row of {table.name}.")
    return Table(table.origin, lazy_columns, notes)


def _load_shared_column(table: Table, aligned_table: Table, name: str) -> Column:
    """Return the column `name` that both tables have, or raise `DataError` if their values differ."""
    left_column, right_column = table.get_column(name), aligned_table.get_column(name)
    left_text, right_text = (
        column.format_entries().to_numpy(zero_copy_only=False)[column.codes]
        for column in (left_column, right_column)
    )
    if (left_text != right_text).any():
        row = int(np.argmax(left_text != right_text))
        raise left_column.make_cell_error(
            row,
            f"{right_column.origin.format_location(row)} has another value in its column of this name. "
            "Rename one of the two with the key `columns`.",
        )
    return left_column
