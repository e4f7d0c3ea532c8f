"""Decodes the tagged lists that r/R/encode.R makes of R values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from longwise.errors import ModelError
from longwise.families import FAMILIES
from longwise.families.names import find_equivalent_family, get_family_advice
from longwise.tables.frames import ONE_BASED_KEY, UNREADABLE_COLUMNS_KEY, VALUE_LABELS_KEY

_MAX_INTEGER = 2**63


def decode_value(encoded: Mapping[str, Any]) -> Any:
    value: Any = encoded.get("value")
    match encoded["type"]:
        case "scalar":  # R users write `seed = 1`, which is a double
            is_whole = isinstance(value, float) and value.is_integer() and abs(value) < _MAX_INTEGER
            return int(value) if is_whole else value
        case "list":
            return [decode_value(item) for item in value]
        case "mapping":
            return dict(zip(encoded["names"], map(decode_value, value), strict=True))
        case "frame":
            return _decode_frame(encoded["names"], value)
        case "handle":
            return value.target
    raise ValueError(f"unknown type {encoded['type']!r}")


def _decode_frame(headers: list[str], columns: list[Mapping[str, Any]]) -> pd.DataFrame:
    frame = pd.DataFrame(dict(enumerate(map(_decode_column, columns)))).set_axis(headers, axis="columns")
    named_columns = list(zip(headers, columns, strict=True))
    frame.attrs = {
        ONE_BASED_KEY: True,
        VALUE_LABELS_KEY: {
            header: dict(zip(column["codes"], column["labels"], strict=True))
            for header, column in named_columns
            if "labels" in column
        },
        UNREADABLE_COLUMNS_KEY: {
            header: column["reason"] for header, column in named_columns if "reason" in column
        },
    }
    return frame


def _decode_column(column: Mapping[str, Any]) -> Any:
    """Every column arrives as doubles, with NaN for each kind of `NA`. Text arrives as indices into `levels`."""
    values = np.array(column["values"], np.float64)
    match column["type"]:
        case "integer":
            return pd.array(values, "Int64") if np.isnan(values).any() else values.astype(np.int64)
        case "logical":
            return pd.array(values, "boolean")
        case "factor" | "text":
            codes = np.nan_to_num(values).astype(np.int64) - 1
            if column["type"] == "text":
                return pd.array(column["levels"], "str").take(codes, allow_fill=True)
            return pd.Categorical.from_codes(codes, pd.Index(column["levels"], "str"), column["is_ordered"])
        case "duration":
            return _convert_seconds(values)
        case "time":
            times = pd.DatetimeIndex(_convert_seconds(values) + np.datetime64(0, "us"))
            return times.tz_localize("UTC").tz_convert(column["zone"]) if column["zone"] else times
    return values


def _convert_seconds(seconds: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(seconds), np.round(seconds * 1e6), np.nan).astype("m8[us]")


def resolve_family(outcome: dict[str, Any]) -> dict[str, Any]:
    """Return `outcome` with our keys for its R family object, which arrives as a mapping of `name` and `link`."""
    outcome = dict(outcome)
    if isinstance(r_family := outcome.get("family"), Mapping):
        outcome |= _translate_family(r_family["name"], r_family["link"], outcome.get("link"))
    if outcome.get("family") == "binomial" and "trials" not in outcome:
        outcome["family"] = "bernoulli"  # as in glm()
    return outcome


def _translate_family(r_name: str, link: str, stated_link: str | None) -> dict[str, str]:
    name = find_equivalent_family(r_name, tuple(FAMILIES))
    if name is None or "(" in r_name:  # as in "Negative Binomial(2)", whose parameter is fixed
        advice = get_family_advice(r_name, tuple(FAMILIES)) or f"The families are {', '.join(FAMILIES)}."
        raise ModelError(f"family: there is no equivalent of R's family '{r_name}'. {advice}")
    if stated_link not in (None, link):
        raise ModelError(f"family: its link is '{link}', but link = '{stated_link}'. State the link once.")
    family = FAMILIES[name]
    # As in brms, the predictor of a log-normal is the mean of the log. In glmmTMB it is the log of the mean.
    expected_link = "identity" if name.endswith("log_normal") else family.link
    if link == expected_link:
        return {"family": name}
    if "link" in family.setting_keys:
        return {"family": name, "link": link}
    raise ModelError(
        f'family: {r_name}(link = "{link}") is not available. For {name} with its {expected_link} link, '
        f'which is a different model, write family = "{name}".'
    )
