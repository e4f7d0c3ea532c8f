"""Read Parquet files, one column at a time."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.parquet import ParquetFile

from longwise.errors import DataError
from longwise.tables.column import Column, RowOrigin
from longwise.tables.frames import ONE_BASED_SUFFIX, Sheet, read_arrow_field
from longwise.tables.size import check_row_count


def read_parquet(path: Path, name: str) -> Sheet:
    with _translate_read_errors(name):
        file = ParquetFile(pa.BufferReader(path.read_bytes()))  # in memory, so no handle stays open
        dictionary_types = _read_dictionary_types(file)
    check_row_count(name, file.metadata.num_rows)
    origin = RowOrigin(name, np.arange(1, file.metadata.num_rows + 1), ONE_BASED_SUFFIX)
    schema = file.schema_arrow

    def read_column(column_index: int) -> Column:
        field = schema.field(column_index)
        with _translate_read_errors(name):
            cells = file.read([field.name], use_threads=False).column(0)
        if field.name in dictionary_types and not pa.types.is_dictionary(cells.type):
            cells = _encode_dictionary(cells, is_ordered=dictionary_types[field.name].ordered)
        return read_arrow_field(cells, field, origin)

    return Sheet(origin, schema.names, read_column, is_case_sensitive=True)


def _read_dictionary_types(file: ParquetFile) -> dict[str, pa.DictionaryType]:
    """Return the types of the categorical columns. PyArrow restores only those with text levels."""
    encoded_schema = (file.metadata.metadata or {}).get(b"ARROW:schema")
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded_schema))) if encoded_schema else ()
    return {field.name: field.type for field in schema if pa.types.is_dictionary(field.type)}


def _encode_dictionary(cells: pa.ChunkedArray, *, is_ordered: bool) -> pa.ChunkedArray:
    """Encode `cells` with sorted levels, since Parquet stores no order for levels that are not text."""
    levels = cells.unique().drop_null().sort()
    indices = pc.index_in(cells, levels).combine_chunks()
    return pa.chunked_array([pa.DictionaryArray.from_arrays(indices, levels, ordered=is_ordered)])


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{name} cannot be read as a Parquet file ({error}). Save it again.") from None
