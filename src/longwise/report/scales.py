"""Axes with non-overlapping tick labels, for times of any type, ratios and named rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import date2num
from matplotlib.ticker import MaxNLocator, NullLocator

from longwise.arrays import FloatArray
from longwise.report.canvas import RIGHT_MARGIN, get_axes_width, measure_text_width, wrap_text

_MAX_DISCRETE_TIMES = 8


def set_spaced_ticks(axes: Axes, positions: FloatArray, labels: Sequence[str]) -> None:
    """Label every k-th of the x `positions`, with the smallest k at which adjacent labels do not overlap."""
    width = get_axes_width(axes)
    labels = [wrap_text(label, 0.3 * width, 1) for label in labels]
    half_widths = np.array([measure_text_width(label) / 2 for label in labels])
    first_position, span = positions[0], positions[-1] - positions[0] or 1.0
    left_padding, right_padding = max(half_widths[0] - 24, 8), max(half_widths[-1] - RIGHT_MARGIN + 2, 8)
    scale = (width - left_padding - right_padding) / span
    axes.set_xlim(first_position - left_padding / scale, first_position + span + right_padding / scale)
    offsets = (positions - first_position) * scale
    for step in range(1, len(offsets) + 1):
        if (
            np.diff(offsets[::step])
            >= half_widths[::step][1:] + half_widths[::step][:-1] + (3 if step == 1 else 9)
        ).all():
            axes.set_xticks(positions[::step], labels[::step])
            return


class TimeAxis:
    """The x axis of a profile. `values` are numbers, dates or factor levels, which `visit_order` sorts."""

    def __init__(
        self, values: pd.Series, format_label: Callable[[Any], str], visit_order: Sequence[str] = ()
    ) -> None:
        rank = {level: index for index, level in enumerate(visit_order)}
        times = pd.Index(
            sorted(values.drop_duplicates().tolist(), key=lambda value: rank.get(value, len(rank)))
        )
        self._times = times.sort_values() if times.dtype.kind in "ifM" else times
        self._format_label = format_label
        self._coordinates = self.get_coordinates(self._times.to_series())
        self.is_discrete = len(times) <= _MAX_DISCRETE_TIMES

    def get_coordinates(self, values: pd.Series) -> FloatArray:
        """Return the x coordinates of `values`. Numbers and dates need not be among the axis's own values."""
        if self._times.dtype.kind == "M":
            return date2num(pd.DatetimeIndex(values).to_pydatetime())
        return (
            values.to_numpy(float)
            if self._times.dtype.kind in "if"
            else self._times.get_indexer(values) * 1.0
        )

    def set_ticks(self, axes: Axes) -> None:
        times = self._times
        if times.dtype.kind in "if" and not self.is_discrete:
            return
        if times.dtype.kind == "M" and np.ptp(self._coordinates) > len(times):
            times = times.strftime("%Y-%m-%d")
        set_spaced_ticks(axes, self._coordinates, [self._format_label(time) for time in times.tolist()])


def set_ratio_scale(axes: Axes, axis: Axis, values: FloatArray) -> None:
    """Set a log scale on `axis` that covers `values`, with ticks at round numbers."""
    values = values[np.isfinite(values) & (values > 0)]
    log_range = np.log10([values.min(), values.max()]).clip(-100, 100) if len(values) else np.zeros(2)
    log_lower, log_upper = log_range + np.array([-1, 1]) * (0.06 * np.ptp(log_range) or 0.1)
    powers = np.arange(math.floor(log_lower), math.ceil(log_upper) + 1)
    if log_upper - log_lower < 0.7:
        ticks = np.asarray(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(10**log_lower, 10**log_upper))
    else:
        steps = [1, 2, 5] if log_upper - log_lower < 1.5 else [1, 3] if log_upper - log_lower < 2.2 else [1]
        ticks = np.outer(
            10.0 ** powers[powers % math.ceil((log_upper - log_lower) / 3.5) == 0], steps
        ).ravel()
    ticks = ticks[(ticks >= 10**log_lower) & (ticks <= 10**log_upper)]
    axes.set(**{f"{axis.axis_name}scale": "log", f"{axis.axis_name}lim": (10**log_lower, 10**log_upper)})  # type: ignore[attr-defined]
    axis.set_minor_locator(NullLocator())
    axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])


def wrap_row_labels(names: Sequence[str], max_width: float) -> tuple[list[str], float]:
    """Return `names` wrapped to `max_width`, and the left margin that they need, in points."""
    labels = [wrap_text(name, max_width) for name in names]
    return labels, max(*map(measure_text_width, labels), 10) + 14


def set_row_labels(axes: Axes, labels: Sequence[str]) -> None:
    axes.yaxis.set_tick_params(length=0)
    axes.set_yticks(range(len(labels)), labels, linespacing=1.0)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.spines["left"].set_visible(False)
