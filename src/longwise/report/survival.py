"""Figures of survival curves, with the observed estimates and the numbers at risk."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from longwise.arrays import FloatArray
from longwise.posterior.estimands import PlotSpec
from longwise.posterior.estimands.survival.presentation import MEASURE_LABELS
from longwise.report.canvas import GREY, LINE_HEIGHT, PanelFigure, create_panels, get_series_style

CAPTION = (
    "Lines are the model's posterior medians, and bands {level} intervals. Hollow markers are the observed "
    "estimates, at round times only."
)
_AXES_HEIGHT, _AXIS_LABEL_HEIGHT = 112.0, 36.0  # in points
type StepCurves = Mapping[tuple[str, str], tuple[FloatArray, FloatArray]]  # by panel and group: times, values


def draw_survival_curves(
    table: pd.DataFrame, plot: PlotSpec, step_curves: StepCurves | None = None
) -> PanelFigure:
    """Draw a panel for each event. `step_curves`, which disclose the event times, replace the observed markers."""
    table = table[table["contrast"] == ""]
    panel_tables = {str(label): rows for label, rows in table.groupby("label", sort=False)}
    styles = {group: get_series_style(index) for index, group in enumerate(table["group"].unique())}
    legend = [(group, style | {"marker": ""} if step_curves else style) for group, style in styles.items()]
    risk_table_height = LINE_HEIGHT * (len(styles) + 1) * table["at_risk"].notna().any()
    panel_figure = create_panels(
        list(panel_tables),
        height=_AXES_HEIGHT + risk_table_height,
        legend=legend if len(styles) > 1 else (),
        x_labels=plot.x or "",
        y_labels=[MEASURE_LABELS[rows["measure"].iloc[0]] for rows in panel_tables.values()],
    )
    for axes, (label, rows) in zip(panel_figure.axes, panel_tables.items(), strict=True):
        for group, curve in rows.groupby("group", sort=False):
            style, times = styles[group], curve["time"].to_numpy()
            axes.fill_between(times, curve["lower"], curve["upper"], color=style["color"], alpha=0.16, lw=0)
            axes.plot(times, curve["estimate"].to_numpy(), color=style["color"])
            if step_curves is None:
                axes.plot(
                    times, curve["observed"].to_numpy(), ls="", mfc="none", ms=4.5, gid="observed", **style
                )
            elif steps := step_curves.get((label, str(group))):
                axes.step(*steps, where="post", color=style["color"], lw=0.7, gid="observed")
        axes.set_ylim(0, 1.03 if rows["measure"].iloc[0] == "survival" else None)
        if risk_table_height:
            _draw_risk_table(axes, rows.dropna(subset="at_risk"), styles, risk_table_height)
    return panel_figure


def _draw_risk_table(axes: Axes, rows: pd.DataFrame, styles: Mapping[str, dict], table_height: float) -> None:
    """Shorten `axes` by `table_height` points, and write the numbers at risk below its label."""
    figure_height = axes.figure.bbox.height * 72 / axes.figure.dpi
    left, bottom, width, height = axes.get_position().bounds
    shift = table_height / figure_height
    axes.set_position((left, bottom + shift, width, height - shift))
    axes_height = (height - shift) * figure_height
    axes.xaxis.set_label_coords(0.5, -20 / axes_height)
    axes.text(
        -0.1, -_AXIS_LABEL_HEIGHT / axes_height, "At risk", color=GREY, size=7.5, transform=axes.transAxes
    )
    if rows["time"].nunique() > 2:
        axes.set_xticks(np.unique(rows["time"]))
    for row_number, (group, style) in enumerate(styles.items(), 1):
        y = -(_AXIS_LABEL_HEIGHT + LINE_HEIGHT * row_number) / axes_height
        for time, count in rows.loc[rows["group"] == group, ["time", "at_risk"]].to_numpy():
            transform = axes.get_xaxis_transform()
            axes.text(
                time, y, f"{count:,.0f}", color=style["color"], size=7.5, ha="center", transform=transform
            )
