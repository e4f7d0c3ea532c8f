"""Formatting of covariate values for labels and captions."""

from typing import Any

import pandas as pd

from longwise.design.encoding.scope import format_level


def format_value(value: Any) -> str:
    if isinstance(value, float) and value % 1:
        return f"{value:.{max(4, len(str(int(value))) + 1)}g}"
    return format_level(value.floor("s") if isinstance(value, pd.Timestamp) else value)
