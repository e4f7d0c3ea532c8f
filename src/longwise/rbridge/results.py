"""Encodes results as the tagged lists that r/R/decode.R turns into R values."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from longwise.api.fit import Fit

type Encoded = dict[str, Any]

_FIT_MEMBERS = ("summary", "converged", "verdict", "notices", "priors", "versions")
_DRAW_COLUMNS = ["chain", "draw"]
_MAX_R_INTEGER = 2**31 - 1


@dataclass(frozen=True)
class Handle:
    """A reference to a Python object, which reticulate passes to R and back without converting it."""

    target: Any


def encode_value(value: Any) -> Encoded:
    """Encode `value`. An object with no counterpart in R becomes a handle, with its public data as a list."""
    if (encoded := _encode_data(value)) is not None:
        return encoded
    if isinstance(value, Fit):
        members = _encode_data({name: getattr(value, name) for name in _FIT_MEMBERS})
        return {"type": "fit", "handle": Handle(value), "members": members}
    if isinstance(value, list | tuple):  # of results
        return {"type": "list", "value": [encode_value(item) for item in value]}
    class_name = re.sub("(?<!^)(?=[A-Z])", "_", type(value).__name__).lower()
    if class_name == "figure":
        return {"type": "figure", "handle": Handle(value)}
    members = {name: _encode_data(getattr(value, name)) for name in _list_data_members(value)}
    return {
        "type": "result",
        "class": class_name,
        "handle": Handle(value),
        "members": _encode_mapping({name: member for name, member in members.items() if member}),
        "text": repr(value),
    }


def _list_data_members(value: Any) -> list[str]:
    names = [field.name for field in fields(value)] if is_dataclass(value) else list(vars(value))
    names += [
        name for name, member in vars(type(value)).items() if isinstance(member, property | cached_property)
    ]
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def _encode_mapping(items: Mapping[Any, Any]) -> Encoded:
    return {"type": "mapping", "names": [str(name) for name in items], "value": list(items.values())}


def _encode_data(value: Any) -> Encoded | None:
    """Encode scalars, arrays, frames and containers of them. Return None for anything else."""
    value = value.item() if isinstance(value, np.generic) else value
    match value:
        case int() if abs(value) > _MAX_R_INTEGER:
            return {"type": "plain", "value": float(value)}
        case None | str() | int() | float() | bytearray():
            return {"type": "plain", "value": value}
        case os.PathLike():
            return {"type": "plain", "value": os.fspath(value)}
        case np.ndarray():
            return {"type": "plain", "value": value}
        case pd.DataFrame():
            return _encode_frame(value)
        case Mapping():
            items = {name: _encode_data(item) for name, item in value.items()}
            return _encode_mapping(items) if all(items.values()) else None
        case list() | tuple():
            if all(isinstance(item, str) for item in value):
                return {"type": "strings", "value": list(value)}
            encoded_items = [_encode_data(item) for item in value]
            return {"type": "list", "value": encoded_items} if all(encoded_items) else None
    return None


def _encode_frame(frame: pd.DataFrame) -> Encoded:
    attributes = {name: value for name, value in frame.attrs.items() if not name.startswith("longwise.")}
    has_draw_indices = frame.index.names == _DRAW_COLUMNS or list(frame)[-3:] == [*_DRAW_COLUMNS, "value"]
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    elif frame.index.dtype.kind not in "iu":  # the row labels of a table for publication
        names = [*(f"heading{level or ''}" for level in range(frame.index.nlevels - 1)), "label"]
        frame = frame.reset_index(names=names, allow_duplicates=True)
    if has_draw_indices:  # R counts from 1
        frame = frame.assign(**{name: frame[name] + 1 for name in _DRAW_COLUMNS})
    return {
        "type": "frame",
        "names": [str(name) for name in frame.columns],
        "value": [_encode_column(series) for _, series in frame.items()],
        "row_count": len(frame),
        "attributes": _encode_data(attributes) or _encode_mapping({}),
    }


def _encode_column(series: pd.Series) -> Encoded:
    """Encode every column as doubles, with NaN for a missing value. Text becomes indices into `levels`."""
    if series.dtype == object:
        series = series.convert_dtypes()
    kind = series.dtype.kind
    if kind in "biuf":
        values = series.to_numpy(np.float64, na_value=np.nan)
        is_integer = kind in "iu" and not (np.abs(values) > _MAX_R_INTEGER).any()
        return {"type": "logical" if kind == "b" else "integer" if is_integer else "double", "values": values}
    if kind == "m":
        return {"type": "duration", "values": series.dt.total_seconds().to_numpy()}
    if kind == "M":
        zone = series.dt.tz
        is_date = zone is None and (series.dropna() == series.dropna().dt.normalize()).all()
        return {
            "type": "date" if is_date else "time",
            "values": (series - pd.Timestamp(0, tz=zone)).dt.total_seconds().to_numpy(),
            "zone": getattr(zone, "key", "UTC"),
        }
    is_factor = isinstance(series.dtype, pd.CategoricalDtype)
    codes, levels = (series.cat.codes.to_numpy(), series.cat.categories) if is_factor else series.factorize()
    return {
        "type": "factor" if is_factor else "text",
        "values": np.where(codes < 0, np.nan, codes + 1.0),
        "levels": [str(level) for level in levels],
        "is_ordered": is_factor and bool(series.cat.ordered),
    }
