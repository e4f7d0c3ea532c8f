"""Convert a REDCap export, which has a row for each record, event and repeating instrument, to a table of visits.

A form is a pair of an event and an instrument. The export leaves a field empty on the rows of every form that does
not collect it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from longwise.arrays import BoolArray, IntArray
from longwise.errors import DataError
from longwise.spec.source import FileSource
from longwise.tables.clean import clean_column, normalize_name
from longwise.tables.column import Column, make_text_column
from longwise.tables.table import LazyColumn, Table, wrap_column

EVENT_COLUMN, ARM_COLUMN = "redcap_event", "redcap_arm"
# Each has the header of a raw export, then that of an export with labels.
_RECORD_HEADERS = ("record_id", "record id")
_EVENT_HEADERS = ("redcap_event_name", "event name")
_INSTRUMENT_HEADERS = ("redcap_repeat_instrument", "repeat instrument")
_INSTANCE_HEADERS = ("redcap_repeat_instance", "repeat instance")
_ARM_SUFFIX = r"(?:_arm_(?P<number>\d+)[a-z]?| \(Arm (?P<labelled_number>\d+): .*\))$"


@dataclass(frozen=True, eq=False)
class _RowKeys:
    """Each row's indices of its record, its event and its form."""

    record: IntArray
    event: IntArray
    form: IntArray


def is_redcap_export(table: Table) -> bool:
    """Return whether `table` has a column of events or instruments, which follows its record id."""
    columns = (column for column in table.lazy_columns if column.file_index > 0)
    return any(normalize_name(column.header) in (*_EVENT_HEADERS, *_INSTRUMENT_HEADERS) for column in columns)


def is_metadata_column(name: str) -> bool:
    """Return whether `name` is the raw event or instrument, or an instrument's completion status."""
    name = normalize_name(name)
    return name in (*_EVENT_HEADERS, *_INSTRUMENT_HEADERS, "complete?") or name.endswith("_complete")


def find_record_column(table: Table) -> str:
    """Return the header of the record id, which has REDCap's default name or precedes the events' column."""
    for header in filter(table.has_column, _RECORD_HEADERS):
        return next(name for name in table.columns if normalize_name(name) == header)
    headers = {column.file_index: column.header for column in table.lazy_columns if column.header.strip()}
    indices = sorted(headers)
    for previous_index, index in pairwise(indices):
        if normalize_name(headers[index]) in (*_EVENT_HEADERS, *_INSTRUMENT_HEADERS):
            return headers[previous_index].strip()
    raise DataError(f'redcap: {table.name} has no record id before its events. Add subject = "COLUMN".')


def convert_redcap_export(
    table: Table,
    source: FileSource,
    subject: Sequence[str],
    outcomes: Sequence[str],
    covariates: Sequence[str],
) -> Table:
    """Return the rows of the forms that collect one of `outcomes`, with the fields of the other forms copied in.

    `subject` overrides the record id. The table's notes name those of `covariates` that are copied.
    """
    if not any(map(table.has_column, (*_EVENT_HEADERS, *_INSTRUMENT_HEADERS))):
        raise DataError(f"redcap: {table.make_missing_column_error(_EVENT_HEADERS[0])}")
    event_header, instrument_header = (
        next(filter(table.has_column, headers), None) for headers in (_EVENT_HEADERS, _INSTRUMENT_HEADERS)
    )
    event_names = pa.array(table.read_ids(event_header) if event_header else [""] * len(table), pa.string())
    events = pc.replace_substring_regex(event_names, _ARM_SUFFIX, "")
    instruments = table.get_column(instrument_header).codes if instrument_header else np.zeros(len(table))
    event_index = _factorize(events.to_numpy(zero_copy_only=False))
    if not subject:
        subject = [find_record_column(table)]
        _check_record_column(table, subject[0])
    keys = _RowKeys(
        _factorize(*map(table.read_ids, subject)),
        event_index,
        _factorize(event_index, instruments),
    )
    has_outcome = np.zeros(len(table), bool)
    for name in filter(table.has_column, outcomes):
        has_outcome |= ~table.is_missing(name)
    is_visit = np.isin(keys.form, keys.form[has_outcome]) | ~has_outcome.any()
    rows, event_rows = _select_rows(keys, is_visit)

    uncopied_names = {
        *map(normalize_name, outcomes),
        *_EVENT_HEADERS,
        *_INSTRUMENT_HEADERS,
        *_INSTANCE_HEADERS,
    }
    visits = table.take(rows)
    lazy_columns = [
        selected_column
        if normalize_name(column.header) in uncopied_names
        else replace(column, load=partial(_load_copied_column, column, keys, rows))
        for column, selected_column in zip(table.lazy_columns, visits.lazy_columns, strict=True)
    ]
    derived_cells = {EVENT_COLUMN: events.take(event_rows), ARM_COLUMN: _parse_arms(event_names).take(rows)}
    for name, cells in derived_cells.items() if event_header else ():
        column = replace(make_text_column(cells, visits.origin, name), name=name)
        lazy_columns.append(wrap_column(clean_column(column, source.model_copy(update={"missing": ()}))))
    result = Table(visits.origin, lazy_columns, table.notes)
    copied_names = [
        name
        for name in dict.fromkeys(filter(table.has_column, covariates))
        if (visits.is_missing(name) != result.is_missing(name)).any()
    ]
    if copied_names:
        result.notes += (f"{table.name}: {', '.join(copied_names)} copied to each record's other rows.",)
    if excluded_count := len(table) - len(rows):
        result.notes += (
            f"{table.name}: {excluded_count:,} of its rows are of events or instruments with no outcome, and "
            "supply only covariates.",
        )
    return result


def _check_record_column(table: Table, name: str) -> None:
    """Require `name` to identify a row together with the event, the instrument and the instance."""
    advice = 'If this column is not the record id, add subject = "COLUMN" to the model file.'
    column = table.get_column(name)
    column.raise_if_any(~column.is_present, f"a record id cannot be missing. {advice}")
    headers = filter(table.has_column, (name, *_EVENT_HEADERS, *_INSTRUMENT_HEADERS, *_INSTANCE_HEADERS))
    is_duplicate = pd.MultiIndex.from_arrays(
        [table.get_column(header).codes for header in headers]
    ).duplicated()
    if is_duplicate.any():
        reason = f"an earlier row has the same record, event and instance. {advice}"
        raise column.make_cell_error(int(is_duplicate.argmax()), reason)


def _factorize(*arrays: np.ndarray) -> IntArray:
    return pd.MultiIndex.from_arrays(arrays).factorize()[0].astype(np.int64)


def _parse_arms(event_names: pa.Array) -> pa.Array:
    matches = pc.extract_regex(event_names, _ARM_SUFFIX)
    numbers = (pc.struct_field(matches, name) for name in ("number", "labelled_number"))
    return pc.binary_join_element_wise("arm ", *numbers, "")


def _select_rows(keys: _RowKeys, is_visit: BoolArray) -> tuple[IntArray, IntArray]:
    """Return the rows to retain, and for each the row that supplies its event.

    A record with no visit retains its first row, as a missed visit at the most frequent event. It is then still
    one of the trial's subjects.
    """
    first_rows = np.unique(keys.record, return_index=True)[1]
    rows = np.union1d(
        np.flatnonzero(is_visit), first_rows[~np.isin(keys.record[first_rows], keys.record[is_visit])]
    )
    frequent_event = np.bincount(keys.event[is_visit]).argmax()
    return rows, np.where(is_visit[rows], rows, np.argmax(keys.event == frequent_event))


def _load_copied_column(lazy_column: LazyColumn, keys: _RowKeys, rows: IntArray, name: str) -> Column:
    """Return the field `name` on `rows`. A row whose form does not collect it takes the value of another row.

    That row has the same record and, if several events collect the field, the same event.
    """
    column = lazy_column.load(name)
    present_rows = np.flatnonzero(column.is_present[column.codes])
    is_single_event = len(np.unique(keys.event[present_rows])) == 1
    group = keys.record if is_single_event else keys.record * (keys.event.max() + 1) + keys.event
    groups, first_indices = np.unique(group[present_rows], return_index=True)
    first_rows = present_rows[first_indices]
    is_target = ~np.isin(keys.form[rows], keys.form[present_rows]) & np.isin(group[rows], groups)
    source_rows = rows.copy()
    source_rows[is_target] = first_rows[np.searchsorted(groups, group[rows[is_target]])]

    candidate_rows = present_rows[np.isin(group[present_rows], group[rows[is_target]])]
    reference_rows = first_rows[np.searchsorted(groups, group[candidate_rows])]
    text = column.format_entries().to_numpy(zero_copy_only=False)[column.codes]
    for index in np.flatnonzero(text[candidate_rows] != text[reference_rows])[:1]:
        raise column.make_cell_error(
            int(candidate_rows[index]),
            f"the same record has another value at {column.origin.format_location(int(reference_rows[index]))}, "
            "so neither can be copied to the rows of its other instruments. Remove one of them.",
        )
    return column.take(source_rows)
