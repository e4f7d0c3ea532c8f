"""Parse R's serialization format with rdata, and access the resulting objects. Nothing is evaluated."""

import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from rdata.parser import DEFAULT_ALTREP_MAP, CharFlags, RData, RObject, RObjectInfo, RObjectType, parse_data

from longwise import limits
from longwise.errors import DataError, LongwiseError
from longwise.tables.encoding import decode_text
from longwise.tables.size import check_row_count, check_size

_SIGNIFICANT_DIGITS = 15  # of R's `as.character`


def parse_r_file(content: bytes, name: str) -> RData:
    """Parse the decompressed `content` of an .rds or .RData file."""
    expanded_count = 0

    # rdata's own constructor has no size limit, and truncates a descending sequence.
    def expand_sequence(state: RObject) -> tuple[RObjectInfo, Any]:
        nonlocal expanded_count
        length, start, step = state.value
        expanded_count += int(length)
        check_row_count(name, int(length))
        check_size(name, expanded_count, limits.MAX_TABLE_CELLS, "cells")
        return _make_info(RObjectType.REAL), start + step * np.arange(int(length))

    constructors = {
        **DEFAULT_ALTREP_MAP,
        b"compact_intseq": expand_sequence,
        b"compact_realseq": expand_sequence,
        b"deferred_string": _expand_deferred_strings,
        b"wrap_list": DEFAULT_ALTREP_MAP[b"wrap_real"],
    }
    try:
        with warnings.catch_warnings(action="ignore"):  # on the suffix, which the content overrides
            return parse_data(content, altrep_constructor_dict=constructors)
    except LongwiseError:
        raise
    except Exception as error:  # rdata has no exception type for malformed input
        raise DataError(
            f"{name} cannot be read as an R data file ({str(error) or type(error).__name__}). It is truncated, or "
            "holds an unsupported object. In R, save the data frame alone with saveRDS()."
        ) from None


def _make_info(object_type: RObjectType) -> RObjectInfo:
    return RObjectInfo(type=object_type, object=False, attributes=False, tag=False, gp=0, reference=0)


def _expand_deferred_strings(state: RObject) -> tuple[RObjectInfo, Any]:
    """Evaluate a lazy `as.character(numbers)`. rdata's own constructor loses NA and prints 17 digits."""
    penalty, info = int(state.value[1].value[0]), _make_info(RObjectType.CHAR)
    return _make_info(RObjectType.STR), [
        RObject(info, None if np.isnan(number) else _format_number(number, penalty).encode(), None)
        for number in get_numbers(state.value[0])
    ]


def _format_number(number: float, scientific_penalty: int) -> str:
    if np.isinf(number):
        return "Inf" if number > 0 else "-Inf"
    rounded = float(f"{number:.{_SIGNIFICANT_DIGITS}g}") + 0.0
    fixed = np.format_float_positional(rounded, trim="-")
    scientific = np.format_float_scientific(rounded, trim="-")
    return scientific if len(fixed) > len(scientific) + scientific_penalty else fixed


def iterate_pairlist(node: RObject | None) -> Iterator[tuple[str, RObject]]:
    """Yield the names and values of a pairlist, such as an object's attributes or a workspace."""
    while node is not None and node.info.type == RObjectType.LIST:
        if node.tag is not None:
            symbol = node.tag.referenced_object or node.tag
            yield _decode_string(symbol.value.value, symbol.value.info.gp), node.value[0]
        node = node.value[1]


def get_attribute(r_object: RObject, key: str) -> RObject | None:
    return next((value for name, value in iterate_pairlist(r_object.attributes) if name == key), None)


def get_text_attribute(r_object: RObject, key: str) -> list[str | None]:
    """Return the strings of the attribute `key`, or an empty list if it is absent or is not text."""
    attribute = get_attribute(r_object, key)
    return get_strings(attribute) if attribute and attribute.info.type == RObjectType.STR else []


def get_strings(vector: RObject) -> list[str | None]:
    decode_distinct = cache(_decode_string)  # most cells repeat, and detecting an encoding is slow
    return [
        None if item.value is None else decode_distinct(item.value, item.info.gp) for item in vector.value
    ]


def get_numbers(vector: RObject) -> np.ndarray:
    """Return a logical, integer or double `vector` as float64, with NaN for every kind of NA."""
    numbers = np.ma.filled(np.ma.asarray(vector.value).astype(np.float64), np.nan)
    return np.where(np.isnan(numbers), np.nan, numbers)  # NA_real_ is a signalling NaN


def _decode_string(content: bytes, flags: int) -> str:
    if flags & CharFlags.LATIN1:
        return content.decode("cp1252", "replace")  # as R does
    if flags & CharFlags.UTF8 or content.isascii():
        return content.decode("utf-8", "replace")
    return decode_text(content, "A string of the R data file")
