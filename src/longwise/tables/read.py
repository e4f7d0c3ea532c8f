"""Build tables from the model file's data keys or the caller's data frames."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from longwise import limits
from longwise.errors import DataError, ModelError, format_suggestion
from longwise.spec.source import FileSource, Join, TableSource
from longwise.tables.clean import clean_column, normalize_name
from longwise.tables.column import Column
from longwise.tables.compression import COMPRESSED_SUFFIXES, read_decompressed, read_zip_member
from longwise.tables.dates import get_time_zone
from longwise.tables.frames import Sheet, read_frame
from longwise.tables.reshape import join_tables, reshape_to_long
from longwise.tables.size import check_size
from longwise.tables.table import LazyColumn, Table

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_STATISTICAL_SUFFIXES = (".sav", ".zsav", ".por", ".dta", ".sas7bdat", ".xpt")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_R_SUFFIXES = (".rds", ".rda", ".rdata")
_UNSUPPORTED_SUFFIXES = (
    *(".numbers", ".json", ".pkl", ".feather", ".fods", ".fst", ".qs", ".qs2"),
    *(".tar", ".tgz", ".7z", ".rar"),
)
_PER_COLUMN_KEYS = ("missing_in", "recode", "types", "earliest_year")

# Takes a table, its source, its name and a function that applies its joins, and returns the finished table.
type TableProcessor = Callable[[Table, FileSource, str, Callable[[Table], Table]], Table]


def read_tables(
    main: TableSource,
    units: Mapping[str, TableSource],
    base_directory: Path,
    data_overrides: Mapping[str, Any] | None = None,
    process_table: TableProcessor = lambda table, _source, _name, apply_joins: apply_joins(table),
) -> dict[str, Table]:
    """Return the main table under the key "", and each table of units under its name.

    `data_overrides` holds frames or paths that replace a source's `data`, under those keys or the name of a
    join. A source of units also has `within`; with `wide` and no data, its rows come from the main table's
    numbered columns.
    """
    data_overrides = data_overrides or {}
    _check_table_names(
        data_overrides, ["", *units, *main.join, *(name for unit in units.values() for name in unit.join)]
    )

    def open_table(source: FileSource, name: str) -> Table:
        return _open_table(source, name, base_directory, data_overrides)

    def finish_table(table: Table, source: TableSource, name: str) -> Table:
        return process_table(table, source, name, partial(_apply_joins, source, open_table, process_table))

    def assemble_table(source: TableSource, name: str) -> Table:
        table = open_table(source, name)
        return finish_table(reshape_to_long(table, source) if source.wide else table, source, name)

    tables = {"": assemble_table(main, "")}
    for name, unit in units.items():
        source = inherit_source_keys(unit, main)
        if source.wide and source.data is None and data_overrides.get(name) is None:
            unit_table = reshape_to_long(tables[""], source, keep=getattr(unit, "within", ()))
            tables[name] = finish_table(unit_table, source, name)
        else:
            tables[name] = assemble_table(source, name)
    if not len(tables[""]):
        raise DataError(f"{tables[''].name} has headers but no rows of data.")
    for prefix, source in {"": main, **{f"units.{name}.": unit for name, unit in units.items()}}.items():
        _check_named_columns(prefix, source, tables.values())
    set_time_unit = partial(Column.replace_parse_options, time_unit=getattr(main, "time_unit", None))
    return {name: table.map_columns(set_time_unit) for name, table in tables.items()}


def inherit_parse_options(table: Table, fitted_table: Table) -> Table:
    """Return `table` with the date and duration options of the same columns of `fitted_table`."""

    def inherit_column_options(column: Column) -> Column:
        if not fitted_table.has_column(column.name):
            return column
        fitted_column = fitted_table.get_column_metadata(column.name)
        zone = get_time_zone(fitted_column)
        return column.replace_parse_options(
            earliest_year=fitted_column.parse_options.earliest_year,
            time_unit=fitted_column.parse_options.time_unit,
            time_zone=zone or column.parse_options.time_zone,
            keeps_time_zone=fitted_column.parse_options.keeps_time_zone,
        )

    return table.map_columns(inherit_column_options)


def read_table(data: Any, source: FileSource | None = None, name: str | None = None) -> Table:
    """Read one frame or path without reshaping, for new data or a file that has no model yet."""
    source = source or FileSource()
    if isinstance(data, str | os.PathLike):
        sheet = _read_file(Path(data), name or os.fspath(data), source)
    else:
        sheet = read_frame(data, name or "the data frame")
    return Table(sheet.origin, _build_lazy_columns(sheet, source), sheet.notes)


def _apply_joins(
    source: TableSource,
    open_table: Callable[[FileSource, str], Table],
    process_table: TableProcessor,
    table: Table,
) -> Table:
    for name, join in source.join.items():
        joined_table = open_table(inherit_source_keys(join, source), name)
        joined_table = process_table(joined_table, join, name, lambda table: table)
        table = join_tables(
            table, joined_table.map_columns(partial(Column.replace_parse_options, join=name)), join.on
        )
        _check_named_columns(f"join.{name}.", join, [table])
    return table


def _open_table(
    source: FileSource, key: str, base_directory: Path, data_overrides: Mapping[str, Any]
) -> Table:
    data = data_overrides.get(key)
    if isinstance(data, str | os.PathLike):
        return read_table(data, source, Path(data).name)
    if data is not None:
        return read_table(data, source, _format_frame_name(key) if key else None)
    if source.data is None:
        table_label = f"the table '{key}'" if key else "the model"
        raise ModelError(
            f'No data were given for {table_label}. Add data = "FILE" to it, or pass a data frame.'
        )
    return read_table(base_directory / source.data, source, source.data)


def _format_frame_name(key: str) -> str:
    return f"the data frame '{key}'"


def find_source_joins(source: TableSource, table: Table, column: str) -> list[Join]:
    """Return the join that supplied `column` of an assembled `table`, if any.

    A fit stored in format 1 does not record it. The result is then every join that matches the file's name.
    """
    if (join_name := table.get_column(column).parse_options.join) is not None:
        return [source.join[join_name]]
    file = table.get_column(column).origin.file
    if file == table.name:
        return []
    file_joins = [
        join for key, join in source.join.items() if file.startswith(join.data or _format_frame_name(key))
    ]
    sheet_joins = [join for join in file_joins if file.endswith(f"sheet '{join.sheet}'")]
    return sheet_joins or file_joins or list(source.join.values())


def inherit_source_keys[Source: FileSource](source: Source, parent: FileSource) -> Source:
    """Return `source` with the keys of `parent` that parse cells. File layout keys are not inherited."""
    update: dict[str, Any] = {key: getattr(parent, key) | getattr(source, key) for key in _PER_COLUMN_KEYS}
    update["missing"] = (*parent.missing, *source.missing)
    update["decimal"] = source.decimal or parent.decimal
    update["date_order"] = source.date_order or parent.date_order
    return source.model_copy(update=update)


def _check_table_names(data_overrides: Mapping[str, Any], names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ModelError(f"Two tables are named '{name}'. Give each its own name in `units` and `join`.")
    for name in data_overrides:
        if name not in names:
            raise ModelError(
                f"Data were given for '{name}', which is no table of the model.{format_suggestion(name, names)}"
            )


def _check_named_columns(prefix: str, source: FileSource, tables: Iterable[Table]) -> None:
    """Reject a per-column key that names no column, since a missing code would then be read as data."""
    tables = list(tables)
    for key in _PER_COLUMN_KEYS:
        for name in getattr(source, key):
            if not any(table.has_column(name) for table in tables):
                column_names = [column for table in tables for column in table.columns]
                raise ModelError(
                    f"{prefix}{key}.{name}: {tables[0].make_missing_column_error(name, column_names)}"
                )


def _read_file(path: Path, name: str, source: FileSource) -> Sheet:
    try:
        _check_file(path, name, source)
        return _read_format(path, name, source)
    except OSError as error:
        raise DataError(f"{name} cannot be read: {error.strerror or error}.") from None


def _check_file(path: Path, name: str, source: FileSource) -> None:
    if not path.is_file():
        sibling_names = [sibling.name for sibling in path.parent.iterdir()] if path.parent.is_dir() else []
        advice = (
            format_suggestion(path.name, set(sibling_names) - {path.name})
            or " Paths are relative to the model file."
        )
        raise DataError(f"{name}: there is no file at {path}.{advice}")
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise DataError(f"{name}: {path.suffix} files are not read. Save it as CSV, .xlsx or Parquet.")
    if source.sheet is not None and path.suffix.lower() not in (*_WORKBOOK_SUFFIXES, *_R_SUFFIXES, ".zip"):
        raise ModelError(
            f"{name} is not a workbook, an R data file or a .zip archive. Remove the key `sheet`."
        )
    check_size(name, path.stat().st_size, limits.MAX_TABLE_FILE_BYTES, "bytes")


def _read_format(path: Path, name: str, source: FileSource) -> Sheet:
    suffix = path.suffix.lower()
    if suffix in _WORKBOOK_SUFFIXES:
        from longwise.tables.workbook import read_workbook

        return read_workbook(path, name, source)
    if suffix in _STATISTICAL_SUFFIXES:
        from longwise.tables.statistical import read_statistical

        return read_statistical(path, name)
    if suffix in _PARQUET_SUFFIXES:
        from longwise.tables.parquet import read_parquet

        return read_parquet(path, name)
    if suffix == ".zip":
        member_name, content = read_zip_member(path, name, source.sheet)
        return _read_content(content, member_name, f"{name}, file '{Path(member_name).name}'", source, None)
    content_name = path.stem if suffix in COMPRESSED_SUFFIXES else path.name
    return _read_content(read_decompressed(path, name), content_name, name, source, source.sheet)


def _read_content(
    content: bytes, content_name: str, name: str, source: FileSource, sheet: int | str | None
) -> Sheet:
    """Read decompressed `content` in the format that the suffix of `content_name` gives."""
    suffix = Path(content_name).suffix.lower()
    if suffix in _R_SUFFIXES:
        from longwise.tables.r_data import read_r_data

        return read_r_data(content, name, sheet)
    if suffix in (
        *_WORKBOOK_SUFFIXES,
        *_STATISTICAL_SUFFIXES,
        *_PARQUET_SUFFIXES,
        *_UNSUPPORTED_SUFFIXES,
        ".zip",
    ):
        raise DataError(f"{name} holds a {suffix} file. Extract it first.")
    from longwise.tables.delimited import read_delimited
    from longwise.tables.encoding import decode_text

    text = decode_text(content, name)
    del content  # A large file would otherwise be in memory a third time while its cells are split.
    return read_delimited(text, name, source)


def _build_lazy_columns(sheet: Sheet, source: FileSource) -> list[LazyColumn]:
    def load_column(column_index: int, name: str) -> Column:
        return clean_column(replace(sheet.read_column(column_index), name=name), source)

    def make_lazy_column(column_index: int, header: str, is_case_sensitive: bool) -> LazyColumn:
        return LazyColumn(
            header,
            partial(load_column, column_index),
            f"column {column_index + 1} of {sheet.origin.file}",
            is_case_sensitive,
            column_index,
        )

    renamed_indices = {
        name: _find_column_index(sheet, name, header) for name, header in source.columns.items()
    }
    return [
        *(make_lazy_column(column_index, name, True) for name, column_index in renamed_indices.items()),
        *(
            make_lazy_column(column_index, header, sheet.is_case_sensitive)
            for column_index, header in enumerate(sheet.headers)
            if column_index not in renamed_indices.values() and header not in renamed_indices
        ),
    ]


def _find_column_index(sheet: Sheet, name: str, header: int | str) -> int:
    file, headers = sheet.origin.file, sheet.headers
    if isinstance(header, int):
        if header > len(headers):
            raise ModelError(f"columns.{name} = {header}: {file} has only {len(headers)} columns.")
        return header - 1
    indices = [index for index, candidate in enumerate(headers) if candidate == header]
    indices = indices or [
        index
        for index, candidate in enumerate(headers)
        if normalize_name(candidate) == normalize_name(header)
    ]
    if not indices:
        raise ModelError(
            f"columns.{name}: {file} has no column '{header}'.{format_suggestion(header, headers)}"
        )
    if len(indices) > 1:
        column_numbers = " or ".join(str(index + 1) for index in indices)
        raise ModelError(
            f"columns.{name}: {file} has '{header}' more than once. Give its number: {column_numbers}."
        )
    return indices[0]
