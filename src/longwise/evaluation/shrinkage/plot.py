"""The shrinkage plot. Labels from users' data are drawn literally, with mathtext disabled."""

import math
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_APPROACHES = ["separate", "hierarchical", "pooled"]
_MAX_PANEL_COLUMNS = 3
_COLORMAP = ListedColormap(colormaps["viridis_r"](np.linspace(0.12, 1, 256)))  # omits the pale yellows


def plot_shrinkage(subjects: pd.DataFrame, title: str) -> Figure:
    """Return a figure with a panel for each effect, and a line for each subject in each panel."""
    terms = subjects.groupby("term", sort=False)
    column_count, row_count = min(len(terms), _MAX_PANEL_COLUMNS), math.ceil(len(terms) / _MAX_PANEL_COLUMNS)
    figure = Figure((3.8 * column_count + 1.4, 4 * row_count + 0.6), layout="constrained")
    color_norm = Normalize(subjects["measurements"].min() - 0.5, subjects["measurements"].max() + 0.5)
    for panel_index, (term, rows) in enumerate(terms):
        axes = figure.add_subplot(row_count, column_count, panel_index + 1)
        lines = _draw_panel(axes, rows, color_norm)
        axes.set_title(textwrap.fill(str(term), 38), parse_math=False)
    ticks = MaxNLocator(integer=True, min_n_ticks=1)
    figure.colorbar(lines, ax=figure.axes, label="measurements", ticks=ticks, aspect=30)
    figure.suptitle(textwrap.fill(title, 45 * column_count), parse_math=False)
    if rank_deficient_count := rows["separate"].isna().sum():
        note = (
            f"Rings: {rank_deficient_count:,} of {len(rows):,} with too few measurements for a separate fit."
        )
        figure.supxlabel(note, fontsize="small")
    return figure


def _draw_panel(axes: Axes, rows: pd.DataFrame, color_norm: Normalize) -> LineCollection:
    values, is_rank_deficient = rows[_APPROACHES].to_numpy(), rows["separate"].isna().to_numpy()
    points: Any = np.stack(np.broadcast_arrays(np.arange(3.0), values), axis=-1)
    color_options: dict[str, Any] = {
        "cmap": _COLORMAP,
        "norm": color_norm,
        "alpha": float(np.clip(8 / len(rows) ** 0.5, 0.1, 0.9)),
    }
    lines = LineCollection(points, array=rows["measurements"].to_numpy(), linewidths=0.8, **color_options)
    axes.add_collection(lines)
    x, y = points[~is_rank_deficient].reshape(-1, 2).T
    axes.scatter(x, y, s=9, c=np.repeat(rows["measurements"][~is_rank_deficient], 3), **color_options)
    axes.plot(
        *points[is_rank_deficient, 1].T, "o", markerfacecolor="white", markeredgecolor="#D55E00", markersize=5
    )
    axes.set_xticks(range(3), _APPROACHES)
    axes.set_xlim(-0.2, 2.2)
    axes.spines[["top", "right"]].set_visible(False)
    return lines
