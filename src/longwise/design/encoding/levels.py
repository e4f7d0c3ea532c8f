"""The order of a factor's levels."""

import json
from collections.abc import Collection, Iterable, Sequence

from longwise.design.encoding.expressions import BOOLEAN_LABELS
from longwise.design.encoding.scope import format_level


def find_level(value: object, names: Collection[str]) -> str | None:
    """Return the level that the model-file `value` denotes. A boolean also denotes `yes` or `no`, and 1 or 0."""
    if format_level(value) in names:
        return format_level(value)
    if not isinstance(value, bool):
        return None
    truth_values = BOOLEAN_LABELS | {"1": 1.0, "0": 0.0}
    return next((name for name in names if truth_values.get(name.casefold()) == value), None)


def sort_levels(names: Sequence[str], order: Iterable[object]) -> tuple[str, ...]:
    """Return `names` sorted by `order`, then those that it omits. Other entries of `order` are ignored."""
    level_names = dict.fromkeys(names)
    ordered_names = (name for value in order if (name := find_level(value, level_names)) is not None)
    return tuple(dict.fromkeys((*ordered_names, *names)))


def format_key(name: str) -> str:
    """Return the column name `name` as a TOML key, quoted if necessary."""
    return name if name.isidentifier() and name.isascii() else json.dumps(name, ensure_ascii=False)
