"""Read SPSS, Stata and SAS files. Value labels become levels, and declared missing values become null."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyreadstat

from longwise import limits
from longwise.errors import DataError
from longwise.tables import temporal
from longwise.tables.column import Column, RowOrigin, make_string_array
from longwise.tables.encoding import decode_text
from longwise.tables.frames import ONE_BASED_SUFFIX, Sheet, read_series
from longwise.tables.precision import widen_floats, widen_truncated
from longwise.tables.size import check_row_count, check_size
from longwise.tables.value_labels import apply_value_labels

# A transport file records no encoding. Latin-1 passes its bytes through unchanged, for `decode_text`.
_BYTE_ENCODING = "ISO-8859-1"
_READERS: dict[str, Any] = {
    ".sav": (pyreadstat.read_sav, temporal.apply_spss_format),
    ".zsav": (pyreadstat.read_sav, temporal.apply_spss_format),
    ".por": (pyreadstat.read_por, temporal.apply_spss_format),
    ".dta": (pyreadstat.read_dta, temporal.apply_stata_format),
    ".sas7bdat": (pyreadstat.read_sas7bdat, temporal.apply_sas_format),
    ".xpt": (partial(pyreadstat.read_xport, encoding=_BYTE_ENCODING), temporal.apply_sas_format),
}
_SAS_SUFFIXES = (".sas7bdat", ".xpt")
_TRANSPORT_RECORD_BYTES = 80
_DOUBLE_BYTES = 8


def read_statistical(path: Path, name: str) -> Sheet:
    suffix = path.suffix.lower()
    read_file, apply_format = _READERS[suffix]
    is_transport = suffix == ".xpt"
    # A transport file does not state its number of rows, so only its length reveals truncation.
    if is_transport and path.stat().st_size % _TRANSPORT_RECORD_BYTES:
        raise DataError(f"{name} is cut short, or is no SAS transport file. Copy or save it again.")
    try:
        _, metadata = read_file(str(path), metadataonly=True)
        row_count = metadata.number_rows or 0
        check_row_count(name, row_count)
        check_size(name, row_count * metadata.number_columns, limits.MAX_TABLE_CELLS, "cells")
        frame, metadata = read_file(str(path), disable_datetime_conversion=True)
        catalog = _read_catalogs(path) if suffix in _SAS_SUFFIXES else {}
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError) as error:
        raise DataError(f"{name} cannot be read as a {path.suffix} file ({error}). Save it again.") from None
    check_row_count(name, len(frame))
    origin, variables = RowOrigin(name, np.arange(1, len(frame) + 1), ONE_BASED_SUFFIX), list(frame.columns)
    headers = _decode_cells(variables, name) if is_transport else variables

    def read_column(index: int) -> Column:
        variable = variables[index]
        column = read_series(frame[variable], origin, headers[index])
        if is_transport and column.has_text.any():
            cells = _decode_cells(column.text.fill_null("").to_pylist(), f"{name}, column '{headers[index]}'")
            column = replace(column, text=make_string_array(cells))
        byte_count = metadata.variable_storage_width.get(variable, _DOUBLE_BYTES)
        display_format = metadata.original_variable_types.get(variable) or ""
        if metadata.readstat_variable_types[variable] == "float":
            column = replace(column, value=widen_floats(column.value.astype(np.float32)))
        elif suffix in _SAS_SUFFIXES and 0 < byte_count < _DOUBLE_BYTES:
            column = replace(column, value=widen_truncated(column.value, byte_count, is_ibm=is_transport))
        labels = catalog.get(temporal.get_format_name(display_format))
        column = apply_value_labels(column, labels or metadata.variable_value_labels.get(variable, {}))
        return apply_format(column, display_format) if column.has_value.any() else column

    return Sheet(origin, headers, read_column, is_case_sensitive=True)


def _decode_cells(cells: list[str], location: str) -> list[str]:
    """Decode a transport file's `cells` together, so that they all get the same encoding."""
    return decode_text("\0".join(cells).encode(_BYTE_ENCODING), location).split("\0") if cells else []


def _read_catalogs(path: Path) -> dict[str, dict]:
    """Return value labels by format name, from the SAS catalogs in the directory of `path`.

    The catalog with the same stem as `path` takes precedence.
    """
    return {
        temporal.get_format_name(format_name): labels
        for catalog in (path.with_name("formats.sas7bcat"), path.with_suffix(".sas7bcat"))
        if catalog.is_file()
        for format_name, labels in pyreadstat.read_sas7bcat(str(catalog))[1].value_labels.items()
    }
