"""The default table and figure of each smooth: the outcome's mean over the range of the smoothed column."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from longwise.design.encoding.scope import format_level, is_date
from longwise.formula.expressions import iterate_columns
from longwise.formula.smooths import find_smooth
from longwise.posterior.estimands.context import EstimandContext

_POINTS_PER_INTERVAL = 4  # between the 10 to 25 round values of a continuous column
_MAX_BY_LEVELS = 8


def list_smooth_quantities(context: EstimandContext) -> Iterator[dict[str, Any]]:
    """Yield the keys of one `[[quantity]]` for each smoothed column and `by` factor."""
    names_by_columns: dict[tuple[str, ...], dict[str, None]] = {}
    for response in context.design.responses:
        right_sides = context.design.encoder.equations[response.name].right_sides
        mean_sides = right_sides[: response.family.count_mean_predictors(response.data)]
        for term in (term for side in mean_sides for term in side.terms if find_smooth(term)):
            by_columns = (name for node in term[1:] for name in iterate_columns(node))
            columns = (next(iterate_columns(term[0])), *by_columns)
            names_by_columns.setdefault(columns, {})[response.name] = None
    for (column, *by_names), names in names_by_columns.items():
        if column in context.averaged_columns:
            continue
        factors = [name for name in by_names if len(context.list_levels(name)) <= _MAX_BY_LEVELS]
        title = " by ".join(map(context.get_label, [column, *factors]))
        vary: dict[str, list[Any]] = {column: _list_grid_points(context, column)} | {
            name: [] for name in factors
        }
        yield {"title": f"Smooth of {title}", "of": list(names), "vary": vary}


def _list_grid_points(context: EstimandContext, column: str) -> list[str]:
    levels = context.list_levels(column)
    if context.is_continuous(column) and not is_date(context.get_values(column)):
        points = np.linspace(levels[0], levels[-1], (len(levels) - 1) * _POINTS_PER_INTERVAL + 1)
        levels = [float(f"{point:.12g}") for point in points]
    return [format_level(level) for level in levels]
