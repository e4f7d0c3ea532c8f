"""The report's table of dropout, and the tipping-point figure."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from longwise.errors import ModelError
from longwise.posterior.estimands import DerivedResult, PlotSpec
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.dropout.patterns import build_dropout_result
from longwise.report.canvas import GREY, PanelFigure, create_panels, get_series_style, use_report_style
from longwise.report.content import ReportBlock, ReportTable
from longwise.report.scales import set_ratio_scale


def build_dropout_blocks(context: EstimandContext) -> Iterator[ReportBlock]:
    if result := build_dropout_result(context):
        has_rows = not result.table.empty
        yield ReportBlock(
            result.title,
            result.caption,
            tables=[ReportTable(result.wide)] * has_rows,
            files={result.name: result.table} if has_rows else {},
        )


def render_tipping_points(result: DerivedResult) -> Figure:
    if result.plot is None or result.plot.kind != "tipping point":
        raise ModelError("A tipping-point plot needs several values of delta, as in delta=range(0, 11).")
    with use_report_style():
        return draw_tipping_points(result.table, result.plot).figure


def draw_tipping_points(table: pd.DataFrame, plot: PlotSpec) -> PanelFigure:
    """Draw the estimate against delta, with a panel for each comparison and a line for each strategy."""
    panel_tables = dict(list(table.groupby("comparison", sort=False)))
    styles: dict[Any, dict[str, Any]] = {
        strategy: get_series_style(index) | {"marker": ""}
        for index, strategy in enumerate(table["strategy"].unique())
    }
    panel_figure = create_panels(
        list(map(str, panel_tables)),
        legend=[(strategy.replace("_", " "), style) for strategy, style in styles.items()],
        x_labels="delta",
        y_labels=plot.value_label,
    )
    for axes, rows in zip(panel_figure.axes, panel_tables.values(), strict=True):
        for strategy, curve in rows.sort_values("delta").groupby("strategy"):
            style = styles[strategy]
            axes.fill_between(
                curve["delta"], curve["lower"], curve["upper"], color=style["color"], alpha=0.16, lw=0
            )
            axes.plot(curve["delta"].to_numpy(), curve["estimate"].to_numpy(), **style)
            for delta in curve["tipping_point"].dropna().unique():
                axes.axvline(delta, color=style["color"], lw=0.9, ls=":")
        axes.axhline(rows["no_effect"].iloc[0], color=GREY, lw=0.7, ls="--", zorder=1)
        if plot.value_label != "difference":
            set_ratio_scale(axes, axes.yaxis, rows[["lower", "upper", "no_effect"]].to_numpy(float).ravel())
    return panel_figure
