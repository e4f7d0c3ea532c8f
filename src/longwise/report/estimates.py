"""Figures of estimates: profiles with bands, forest plots and heat maps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from longwise.arrays import BoolArray
from longwise.posterior.estimands import DerivedResult, PlotSpec
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.results import format_interval_level
from longwise.report import canvas, networks, survival
from longwise.report.canvas import (
    COLOURS,
    GREY,
    MAX_PANELS,
    TEXT_COLOUR,
    PanelFigure,
    create_panels,
    get_series_style,
)
from longwise.report.content import ReportChart, truncate_table
from longwise.report.dropout import draw_tipping_points
from longwise.report.scales import TimeAxis, set_ratio_scale, set_row_labels, wrap_row_labels

MAX_FOREST_ROWS, _MAX_HEAT_MAP_ROWS, _MAX_ANNOTATED_ROWS = 40, 24, 8
_ESTIMATE_COLUMNS = ["estimate", "lower", "upper"]
_HOLLOW_POINTS: dict[str, Any] = {"marker": "o", "linestyle": "", "color": GREY, "markerfacecolor": "white"}
_OBSERVED_MEAN_STYLE: dict[str, Any] = {
    "linestyle": "",
    "markerfacecolor": "none",
    "markersize": 5.5,
    "gid": "observed",
}
_CAPTIONS = {
    "network": networks.CAPTION,
    "survival": survival.CAPTION,
    "profile": "Lines are posterior medians, and bands {level} intervals.",
    "forest": "Points are posterior medians, and lines {level} intervals.",
    "estimand": "Points are pooled estimates, and lines {level} intervals.",
    "tipping point": "Lines are pooled estimates, and bands {level} intervals. A dotted line marks a tipping point.",
    "heat map": "Posterior medians, from -1 (blue) through 0 (white) to 1 (red).",
}


def build_charts(
    result: DerivedResult, context: EstimandContext, privacy_filter: Callable[[str], str]
) -> Iterator[ReportChart]:
    """Yield the chart of `result`, if it has one. A large table is truncated, which the caption states."""
    plot, table = result.plot, result.table
    if plot is None:
        return
    if plot.kind == "heat map" and "kind" in table:
        table = table[table["kind"] != "autocorrelation"]
    if plot.kind == "survival":
        table = table[table["contrast"] == ""]
    table = table[np.isfinite(table[_ESTIMATE_COLUMNS].to_numpy(float)).all(axis=1)]
    limits = [(plot.panel, MAX_PANELS, "panels"), (plot.colour, len(COLOURS), "lines")]
    limits.append((plot.y, MAX_FOREST_ROWS if plot.kind == "forest" else _MAX_HEAT_MAP_ROWS, "rows"))
    table, truncation_note = truncate_table(table, limits)
    if table.empty:
        return
    draw = {
        "profile": partial(draw_profiles, table, plot, context, privacy_filter, result.observed_means),
        "estimand": partial(_draw_estimand, table, plot),
        "forest": partial(draw_forest_plot, table, plot),
        "tipping point": partial(draw_tipping_points, table, plot),
        "survival": partial(survival.draw_survival_curves, table, plot),
        "network": partial(networks.draw_networks, table, plot),
        "heat map": partial(draw_heat_map, table, plot),
    }[plot.kind]
    caption = _CAPTIONS[plot.kind].format(level=format_interval_level(plot.level))
    if result.observed_means is not None:
        caption += " Hollow markers are the observed means, which are not adjusted for covariates or dropout."
    if plot.kind != "heat map" and _find_prior_dependent_rows(table).any():
        caption += " A grey point rests on the prior, and is no evidence of an effect of that size."
    yield ReportChart(result.name, result.title, f"{caption} {truncation_note}".strip(), draw)


def _find_prior_dependent_rows(table: pd.DataFrame) -> BoolArray:
    """Return a mask of the rows that are unmarked although their interval excludes `no_effect`, as under separation."""
    if "marked" not in table:
        return np.zeros(len(table), bool)
    excludes_null = (table["lower"] > table["no_effect"]) | (table["upper"] < table["no_effect"])
    return (excludes_null & ~table["marked"].astype(bool)).to_numpy(bool)


def get_visit_order(context: EstimandContext, column: str | None) -> tuple[str, ...]:
    """Return the levels of `column` in chronological order, or () unless it is a text time with a known order."""
    roles = context.design.roles
    return (roles.visit_order or ()) if column == roles.time else ()


def split_by_column(table: pd.DataFrame, column: str | None) -> dict[str, pd.DataFrame]:
    return {str(key): rows for key, rows in table.groupby(column, sort=False)} if column else {"": table}


def _get_panel_scale(rows: pd.DataFrame, plot: PlotSpec) -> tuple[str, bool, float | None]:
    """Return a panel's axis label, whether its scale is logarithmic, and its null value. Each can differ by outcome."""
    contrasts = rows["contrast"].unique() if "contrast" in rows else []
    if len(contrasts) != 1 or not contrasts[0]:
        null_values = rows["no_effect"].dropna().unique() if "no_effect" in rows else []
        return (
            plot.value_label,
            plot.is_log_scale,
            null_values[0] if len(null_values) == 1 else plot.reference,
        )
    return contrasts[0], "ratio" in contrasts[0] and (rows["lower"] > 0).all(), rows["no_effect"].iloc[0]


def _configure_value_axis(axes: Axes, rows: pd.DataFrame, plot: PlotSpec, *, is_vertical: bool) -> None:
    """Draw the reference line, and set a log scale for ratios. The value axis is y if `is_vertical`."""
    _, is_ratio, reference = _get_panel_scale(rows, plot)
    if reference is not None:
        (axes.axhline if is_vertical else axes.axvline)(reference, color=GREY, lw=0.7, ls="--", zorder=1)
    if is_ratio:
        values = np.append(rows[_ESTIMATE_COLUMNS].to_numpy(float), reference or 1.0)
        set_ratio_scale(axes, axes.yaxis if is_vertical else axes.xaxis, values)


def draw_profiles(
    table: pd.DataFrame,
    plot: PlotSpec,
    context: EstimandContext,
    privacy_filter: Callable[[str], str] = str,
    observed_means: pd.DataFrame | None = None,
) -> PanelFigure:
    assert plot.x
    column = plot.x if plot.x in context.input_columns else plot.x.removesuffix("_")
    panel_tables, series_names = split_by_column(table, plot.panel), list(split_by_column(table, plot.colour))
    time_axis = TimeAxis(
        table[plot.x],
        lambda value: privacy_filter(context.format_level_label(column, value)),
        get_visit_order(context, column),
    )
    style_overrides: dict[str, Any] = {} if time_axis.is_discrete else {"marker": ""}
    styles = {name: get_series_style(index) | style_overrides for index, name in enumerate(series_names)}
    panel_figure = create_panels(
        list(panel_tables),
        legend=list(styles.items()) if plot.colour else (),
        x_labels=privacy_filter(context.get_label(column)),
        y_labels=[_get_panel_scale(rows, plot)[0] for rows in panel_tables.values()],
    )
    for axes, (label, rows) in zip(panel_figure.axes, panel_tables.items(), strict=True):
        for name, series_rows in split_by_column(rows, plot.colour).items():
            x = time_axis.get_coordinates(series_rows[plot.x])
            x, (median, lower, upper) = (
                np.sort(x),
                series_rows[_ESTIMATE_COLUMNS].to_numpy(float)[np.argsort(x)].T,
            )
            axes.fill_between(x, lower, upper, color=styles[name]["color"], alpha=0.16, lw=0)
            if len(x) == 1:  # A band over one time point has zero width.
                axes.vlines(x, lower, upper, styles[name]["color"], alpha=0.3, lw=5)
            axes.plot(x, median, **styles[name])
            if observed_means is not None:
                is_in_series = observed_means["series"].eq(name) | (not plot.colour)
                means = observed_means[observed_means["label"].eq(label) & is_in_series]
                style = get_series_style(series_names.index(name)) | _OBSERVED_MEAN_STYLE
                axes.plot(time_axis.get_coordinates(means[plot.x]), means["mean"].to_numpy(), **style)
            if len(prior_dependent_rows := series_rows[_find_prior_dependent_rows(series_rows)]):
                axes.plot(
                    time_axis.get_coordinates(prior_dependent_rows[plot.x]),
                    prior_dependent_rows["estimate"].to_numpy(),
                    **_HOLLOW_POINTS,
                )
            if "observed" in series_rows:
                axes.plot(
                    time_axis.get_coordinates(series_rows[plot.x]),
                    series_rows["observed"],
                    "o",
                    color=TEXT_COLOUR,
                    mfc="none",
                )
        time_axis.set_ticks(axes)
        _configure_value_axis(axes, rows, plot, is_vertical=True)
    return panel_figure


def create_row_panels(titles: list[str], row_names: list[pd.Index], x_labels: list[str] | str) -> PanelFigure:
    """Create one panel for each of `titles`, as tall as its entry of `row_names` needs."""
    names = list(dict.fromkeys(name for panel_names in row_names for name in panel_names))
    width = canvas.PANEL_WIDTH
    if len(titles) == 1 or max(map(canvas.measure_text_width, names)) > 0.85 * width:
        width = canvas.WIDE_PANEL_WIDTH
    labels, left_margin = wrap_row_labels(names, 0.47 * width)
    row_height = 4 + 9 * max(canvas.count_max_lines(labels), 1)
    heights = [len(panel_names) * row_height + 8 for panel_names in row_names]
    panel_figure = create_panels(
        titles, height=heights, left_margin=left_margin, width=width, x_labels=x_labels
    )
    for axes, panel_names in zip(panel_figure.axes, row_names, strict=True):
        set_row_labels(axes, [labels[names.index(name)] for name in panel_names])
        axes.locator_params("x", nbins=3, min_n_ticks=2)
        axes.hlines(
            range(len(panel_names)), 0, 1, "#e9ecef", lw=0.5, transform=axes.get_yaxis_transform(), zorder=0
        )
    return panel_figure


def draw_forest_plot(table: pd.DataFrame, plot: PlotSpec) -> PanelFigure:
    panel_tables = split_by_column(table, plot.panel)
    if not plot.panel and "contrast" in table and table["contrast"].nunique() > 1:
        panel_tables = split_by_column(table, "contrast")
    # If the rows are outcomes, their common contrast is the panel title.
    shared_title = table["row"].iloc[0] if "row" in table and not plot.panel else None
    titles = [name if shared_title is None else shared_title for name in panel_tables]
    row_names = [pd.Index(rows[plot.y].unique()) for rows in panel_tables.values()]
    panel_figure = create_row_panels(
        titles, row_names, [_get_panel_scale(rows, plot)[0] for rows in panel_tables.values()]
    )
    for axes, rows, names in zip(panel_figure.axes, panel_tables.values(), row_names, strict=True):
        y = names.get_indexer(rows[plot.y])
        is_prior_dependent = _find_prior_dependent_rows(rows)
        colours = np.where(is_prior_dependent, GREY, COLOURS[0]).tolist()
        axes.hlines(y, rows["lower"], rows["upper"], colours, lw=1.3)
        axes.plot(rows["estimate"].to_numpy(), y, "o", color=COLOURS[0])
        if is_prior_dependent.any():
            axes.plot(
                rows["estimate"].to_numpy()[is_prior_dependent], y[is_prior_dependent], **_HOLLOW_POINTS
            )
        _configure_value_axis(axes, rows, plot, is_vertical=False)
    return panel_figure


def _draw_estimand(table: pd.DataFrame, plot: PlotSpec) -> PanelFigure:
    from longwise.posterior.estimands.dropout.presentation import format_strategy  # slow to import

    strategies = table["strategy"].map(format_strategy)
    return draw_forest_plot(table.assign(strategy=strategies), replace(plot, y="strategy"))


def draw_heat_map(table: pd.DataFrame, plot: PlotSpec) -> PanelFigure:
    """Draw correlation matrices. If the names are too wide for the columns, those are labelled by row number."""
    panel_tables, names = split_by_column(table, plot.panel), pd.Index(table[plot.y].unique())
    row_count, width = len(names), canvas.WIDE_PANEL_WIDTH
    has_column_names = max(map(canvas.measure_text_width, names)) + 4 < min(44, 0.7 * width / row_count)
    row_names = (
        list(names) if has_column_names else [f"({number}) {name}" for number, name in enumerate(names, 1)]
    )
    labels, left_margin = wrap_row_labels(row_names, 0.36 * width)
    width = min(width, left_margin + canvas.RIGHT_MARGIN + max(44 * row_count, 130))
    axes_width = width - left_margin - canvas.RIGHT_MARGIN
    height = max(min(axes_width, 30 * row_count), row_count * (3 + 9 * canvas.count_max_lines(labels)))
    panel_figure = create_panels(list(panel_tables), height=height, left_margin=left_margin, width=width)
    for axes, rows in zip(panel_figure.axes, panel_tables.values(), strict=True):
        matrix = _build_heat_map_matrix(rows[rows[plot.x].isin(names)], plot, names)
        edges = np.arange(row_count + 1) - 0.5
        axes.pcolormesh(edges, edges, matrix, cmap="RdBu_r", vmin=-1, vmax=1, edgecolors="white", lw=0.8)
        for y, x in np.argwhere(np.isfinite(matrix)) if row_count <= _MAX_ANNOTATED_ROWS else ():
            text = f"{matrix[y, x]:z.2f}".replace("-", "\N{MINUS SIGN}")
            colour = "white" if abs(matrix[y, x]) > 0.6 else TEXT_COLOUR
            axes.text(
                x, y, text, ha="center", va="center", color=colour, size=min(8, axes_width / row_count / 3.3)
            )
        set_row_labels(axes, labels)
        tick_indices = range(0, row_count, 1 + row_count // 11)
        axes.xaxis.set_tick_params(length=0)
        axes.set_xticks(
            tick_indices, [labels[index] if has_column_names else f"({index + 1})" for index in tick_indices]
        )
        axes.spines["bottom"].set_visible(False)
    return panel_figure


def _build_heat_map_matrix(rows: pd.DataFrame, plot: PlotSpec, names: pd.Index) -> np.ndarray:
    """Mirror a triangular table into a square matrix. A lagged table is square, and overwrites its transpose."""
    matrix = np.full((len(names), len(names)), np.nan)
    y, x = names.get_indexer(rows[plot.y]), names.get_indexer(rows[plot.x])
    matrix[x, y] = rows["estimate"]
    matrix[y, x] = rows["estimate"]
    return matrix
