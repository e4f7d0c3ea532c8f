"""Apply the value labels of SPSS, Stata, SAS and R's haven package to a column of codes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from longwise.tables.column import Column, make_string_array


def apply_value_labels(column: Column, labels: Mapping[Any, str]) -> Column:
    """Replace codes with `labels`. A label that several codes share gets each code as a suffix: `- (2)`."""
    cells = zip(column.text.to_pylist(), column.value.tolist(), strict=True) if labels else ()
    codes = [value if text is None else text for text, value in cells]
    if not any(code in labels for code in codes):
        return column  # labels on missing codes alone do not make a factor
    # Stata's and SAS's lettered missing codes are keys too, but never cells of a numeric column.
    labels = {
        code: label.strip()
        for code, label in labels.items()
        if isinstance(code, str) == column.has_text.any()
    }
    shared_labels = tuple(label for label, count in Counter(labels.values()).items() if count > 1)
    levels = {
        code: f"{label} ({code if isinstance(code, str) else format(code, '.15g')})".lstrip()
        if label in shared_labels
        else label
        for code, label in sorted(labels.items())
    }
    return replace(
        column,
        text=make_string_array([levels.get(code, code if isinstance(code, str) else None) for code in codes]),
        levels=tuple(levels.values()),
        shared_labels=shared_labels,
    )
