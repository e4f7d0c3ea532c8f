"""Diagrams of networks: outcomes on a circle, with an edge for each estimate."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Circle, FancyArrowPatch

from longwise.arrays import FloatArray
from longwise.posterior.estimands import PlotSpec
from longwise.posterior.estimands.cross_lags import TEMPORAL
from longwise.report.canvas import COLOURS, GREY, PanelFigure, create_panels, wrap_text

CAPTION = (
    "Arrows lead from one step earlier, and loops are autoregressions. An edge's width shows its posterior median. "
    "Blue is positive and orange negative, and a dotted edge has a {level} interval that includes 0."
)
_NODE_RADIUS, _LOOP_RADIUS, _AXIS_LIMIT = 0.42, 0.2, 1.8
_HEIGHT, _LABEL_SIZE = 190.0, 7.0  # in points
_MAX_LABELLED_NODES = 3


def draw_networks(table: pd.DataFrame, plot: PlotSpec) -> PanelFigure:
    nodes = pd.unique(table[["outcome", "source"]].to_numpy().ravel())
    angles = np.pi - 2 * np.pi * np.arange(len(nodes)) / len(nodes)
    centres = dict(zip(nodes, np.column_stack([np.cos(angles), np.sin(angles)]), strict=True))
    radius = min(_NODE_RADIUS, 0.7 * np.sin(np.pi / max(len(nodes), 2)))
    panels = dict(list(table.groupby(plot.panel, sort=False)))
    points_per_unit, y_limit = _HEIGHT / (2 * _AXIS_LIMIT), _AXIS_LIMIT if len(nodes) > 2 else 2 * radius
    panel_figure = create_panels(list(map(str, panels)), height=2 * y_limit * points_per_unit, left_margin=16)
    for axes, edges in zip(panel_figure.axes, panels.values(), strict=True):
        axes.set(xlim=(-_AXIS_LIMIT, _AXIS_LIMIT), ylim=(-y_limit, y_limit), aspect="equal")
        axes.set_axis_off()
        for _, edge in edges.iterrows():
            label_position = _draw_edge(axes, edge, centres[edge["source"]], centres[edge["outcome"]], radius)
            if len(nodes) <= _MAX_LABELLED_NODES:
                text = f"{edge['estimate']:z.2f}".replace("-", "\N{MINUS SIGN}")
                box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
                axes.text(
                    label_position[0],
                    label_position[1],
                    text,
                    size=_LABEL_SIZE,
                    ha="center",
                    va="center",
                    bbox=box,
                )
        for name, (x, y) in centres.items():
            axes.add_patch(Circle((x, y), radius, facecolor="white", edgecolor=GREY, lw=0.8, zorder=2))
            label = wrap_text(name, 1.9 * radius * points_per_unit, font_size=_LABEL_SIZE)
            axes.text(x, y, label, size=_LABEL_SIZE, ha="center", va="center")
    return panel_figure


def _draw_edge(axes: Axes, edge: pd.Series, start: FloatArray, end: FloatArray, radius: float) -> FloatArray:
    """Draw `edge` between the nodes centred at `start` and `end`, and return the position of its label."""
    colour, line_style = COLOURS[int(edge["estimate"] < 0)], "-" if edge["marked"] else ":"
    width = 0.6 + 4 * min(abs(edge["estimate"]), 1)
    if edge["source"] == edge["outcome"]:
        x, y = start * (1 + radius + _LOOP_RADIUS / 2)
        axes.add_patch(Circle((x, y), _LOOP_RADIUS, fill=False, edgecolor=colour, lw=width, ls=line_style))
        return np.array([1.06 * x, y + (_LOOP_RADIUS + 0.2) * (1 if y > -0.1 else -1)])
    is_directed, direction = edge["network"] == TEMPORAL, (end - start) / np.linalg.norm(end - start)
    # The two arrows of a pair are parallel, on either side of the line between the centres.
    offset = is_directed * 0.35 * radius * np.array([direction[1], -direction[0]])
    start, end = start + radius * direction + offset, end - radius * direction + offset
    axes.add_patch(
        FancyArrowPatch(
            (start[0], start[1]),
            (end[0], end[1]),
            arrowstyle="-|>" if is_directed else "-",
            mutation_scale=9,
            shrinkA=0,
            shrinkB=0,
            color=colour,
            lw=width,
            ls=line_style,
        )
    )
    return (start + end) / 2 + offset
