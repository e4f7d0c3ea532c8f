"""Predictive checks and sensitivity to the priors, as tables and figures."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from longwise.arrays import FloatArray
from longwise.design.encoding.scope import format_level
from longwise.evaluation.predictive_checks import PredictiveChecks
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.results import pivot_texts
from longwise.posterior.estimands.survival.catalog import EventCatalog
from longwise.posterior.estimands.survival.presentation import MEASURE_LABELS
from longwise.report.canvas import (
    COLOURS,
    MAX_PANELS,
    TEXT_COLOUR,
    PanelFigure,
    create_panels,
    get_series_style,
)
from longwise.report.content import ReportBlock, ReportChart, ReportTable, truncate_table
from longwise.report.estimates import MAX_FOREST_ROWS, create_row_panels, get_visit_order, split_by_column
from longwise.report.parameters import format_full_names
from longwise.report.phrases import get_outcome_labels
from longwise.report.scales import TimeAxis, set_spaced_ticks

_TAIL_PROBABILITY, _MAX_SENSITIVITY_ROWS = 0.025, 20
_BAR_COLOUR = "#c9d0d8"
_REPLICATE_STYLE: dict[str, Any] = {"color": COLOURS[0]}
_OBSERVED_STYLE: dict[str, Any] = {"color": TEXT_COLOUR, "marker": "o", "linestyle": ""}
_POINTS_CAPTION = "Points are the data; lines and bands are the replicates' medians and 95% intervals."


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:#.3g}".rstrip(".")


class CheckBlockBuilder:
    """Builds the report blocks of `checks`. `stage` is "posterior" or "prior"."""

    def __init__(
        self,
        checks: PredictiveChecks,
        context: EstimandContext,
        privacy_filter: Callable[[str], str],
        stage: str,
    ) -> None:
        self._checks, self._context, self._privacy_filter, self._stage = (
            checks,
            context,
            privacy_filter,
            stage,
        )
        self._labels = get_outcome_labels(context)

    def _format_outcome_label(self, outcome: str) -> str:
        return self._privacy_filter(self._labels.get(outcome) or self._context.get_label(outcome))

    def _label_outcomes(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(outcome=table["outcome"].map(self._format_outcome_label))

    def _build_chart_blocks(
        self, name: str, title: str, caption: str, table: pd.DataFrame, draw: Any
    ) -> Iterator[ReportBlock]:
        limits = [
            ("outcome", MAX_PANELS, "outcomes"),
            ("outcome2", MAX_FOREST_ROWS, "rows"),
            ("arm", len(COLOURS), "arms"),
        ]
        table, truncation_note = truncate_table(table, [limit for limit in limits if limit[0] in table])
        if len(table):
            clipped_columns = {
                column: table[column].astype(float).clip(-1e100, 1e100)
                for column in ("lower", "median", "upper")
            }
            draw = partial(draw, self._label_outcomes(table).assign(**clipped_columns))
            yield ReportBlock(
                title,
                charts=[
                    ReportChart(f"{self._stage}-{name}", title, f"{caption} {truncation_note}".strip(), draw)
                ],
            )

    def build_overall_block(self) -> ReportBlock:
        checks, title = self._checks, f"{self._stage.capitalize()} predictive checks"
        if checks.overall.empty and len(checks.events):
            return ReportBlock(
                title, " ".join(checks.notices), files={f"{self._stage}-events": checks.events}
            )
        if checks.overall.empty:
            return ReportBlock(title, "There are too few subjects for these checks.")
        table = self._label_outcomes(checks.overall)
        texts = [
            f"{_format_number(row.observed)}{'*' * (abs(row.p - 0.5) > 0.5 - _TAIL_PROBABILITY)} "
            f"({_format_number(row.lower)}, {_format_number(row.upper)})"
            for row in table.itertuples()
        ]
        wide = pivot_texts(
            [table["outcome"].tolist()], [statistic.capitalize() for statistic in table["statistic"]], texts
        )
        tables = {
            field.name: getattr(checks, field.name) for field in fields(checks) if field.name != "sensitivity"
        }
        files = {
            f"{self._stage}-{name.replace('_', '-')}": check_table
            for name, check_table in tables.items()
            if isinstance(check_table, pd.DataFrame) and len(check_table)
        }
        caption = "Each observed statistic, then the 95% interval of its replicates; * marks one outside it."
        if self._stage == "prior":
            caption += " Vague priors give replicates that vary far more than the data; log and logit predictors are capped."
        return ReportBlock(
            title, " ".join([caption, *checks.notices]), tables=[ReportTable(wide)], files=files
        )

    def build_distribution_blocks(self) -> Iterator[ReportBlock]:
        caption = (
            "Bars are the data; lines and bands are the replicates' medians and 95% intervals. "
            "A bar that pools rare values can stand higher than its neighbours."
        )
        title_suffix = " under the priors" * (self._stage == "prior")
        for name, title in ("rootogram", "Rootograms"), ("histogram", "Distributions"):
            draw = partial(_draw_frequencies, is_count=name == "rootogram")
            yield from self._build_chart_blocks(
                f"{name}s", title + title_suffix, caption, getattr(self._checks, name), draw
            )
        yield from self._build_chart_blocks(
            "event-curves",
            f"Events over time{title_suffix}",
            f"{_POINTS_CAPTION} Each is a Kaplan-Meier estimate, or its analogue for competing or recurrent events.",
            self._checks.events,
            self._draw_event_curves,
        )

    def _draw_event_curves(self, table: pd.DataFrame) -> PanelFigure:
        panel_tables = split_by_column(table, "outcome")
        styles = {name: get_series_style(index) for index, name in enumerate(split_by_column(table, "arm"))}
        panel_figure = create_panels(
            list(panel_tables),
            height=92,
            legend=[
                (self._privacy_filter(self._format_arm_label(name)), style)
                for name, style in styles.items()
                if len(styles) > 1
            ],
            x_labels=self._privacy_filter(EventCatalog(self._context).get_time_label()),
            y_labels=[MEASURE_LABELS[rows["statistic"].iloc[0]] for rows in panel_tables.values()],
        )
        for axes, rows in zip(panel_figure.axes, panel_tables.values(), strict=True):
            for name, arm_rows in split_by_column(rows, "arm").items():
                style = styles[name] | {"linestyle": ""}
                _draw_band(axes, arm_rows["time"].to_numpy(float), arm_rows, style, style["color"])
        return panel_figure

    def build_pattern_blocks(self) -> Iterator[ReportBlock]:
        checks = self._checks
        grouping_label = " and ".join(
            self._context.get_label(column) for column in (checks.time, checks.arm) if column
        )
        for statistic, noun in ("mean", "Means"), ("sd", "Spreads"):
            rows = checks.over_time[checks.over_time["statistic"] == statistic]
            yield from self._build_chart_blocks(
                noun.lower(), f"{noun} by {grouping_label}", _POINTS_CAPTION, rows, self._draw_time_profiles
            )
        log_note = " Counts are taken as log(1 + count)." * (not checks.rootogram.empty)
        caption = _POINTS_CAPTION + log_note
        yield from self._build_chart_blocks(
            "visits", "Correlation across visits", caption, checks.across_visits, _draw_lag_correlations
        )
        pairs = checks.across_outcomes.assign(
            outcome2=checks.across_outcomes["outcome2"].map(self._format_outcome_label)
        )
        caption = f"Points are the data, and bars the replicates' 95% intervals.{log_note}"
        yield from self._build_chart_blocks(
            "outcomes", "Correlation across outcomes", caption, pairs, _draw_outcome_correlations
        )

    def _draw_time_profiles(self, table: pd.DataFrame) -> PanelFigure:
        time, arm, context = self._checks.time, self._checks.arm, self._context
        arm_labels = {
            name: self._privacy_filter(self._format_arm_label(name)) if arm else ""
            for name in split_by_column(table, "arm")
        }
        if not time:
            table, arm_labels = table.assign(time=table["arm"].map(arm_labels), arm=""), {"": ""}
        time_axis = TimeAxis(
            table["time"],
            lambda value: self._privacy_filter(context.format_level_label(time or "", value)),
            get_visit_order(context, time),
        )
        styles = {name: get_series_style(index) for index, name in enumerate(arm_labels)}
        panel_tables = split_by_column(table, "outcome")
        panel_figure = create_panels(
            list(panel_tables),
            height=92,
            legend=[(arm_labels[name], style) for name, style in styles.items() if len(arm_labels) > 1],
            x_labels=self._privacy_filter(context.get_label(time or arm or "")),
            y_labels=table["statistic"].iloc[0],
        )
        for axes, rows in zip(panel_figure.axes, panel_tables.values(), strict=True):
            for name, arm_rows in split_by_column(rows, "arm").items():
                _draw_band(
                    axes,
                    time_axis.get_coordinates(arm_rows["time"]),
                    arm_rows,
                    styles[name] | {"linestyle": ""},
                    styles[name]["color"],
                    is_connected=context.design.roles.is_time_ordered,
                )
            time_axis.set_ticks(axes)
        return panel_figure

    def _format_arm_label(self, name: str) -> str:
        arm, context = self._checks.arm or "", self._context
        return next(
            (
                context.format_full_label(arm, level)
                for level in context.list_levels(arm)
                if format_level(level) == name
            ),
            name,
        )


def _draw_band(
    axes: Axes,
    x: FloatArray,
    rows: pd.DataFrame,
    point_style: dict[str, Any],
    colour: str,
    *,
    is_connected: bool = True,
) -> None:
    """Plot the replicates' interval and the observed values. Unless `is_connected`, each of `x` gets a separate bar."""
    lower, median, upper, observed = rows[["lower", "median", "upper", "observed"]].to_numpy(float).T
    if is_connected and len(x) > 1:
        axes.fill_between(x, lower, upper, color=colour, alpha=0.16, lw=0)
        axes.plot(x, median, color=colour, lw=0.8)
    else:
        axes.vlines(x, lower, upper, colour, alpha=0.3, lw=6)
        axes.plot(x, median, "_", color=colour)
    axes.plot(x, observed, **point_style)


def _draw_frequencies(table: pd.DataFrame, *, is_count: bool) -> PanelFigure:
    """Draw bins with equal widths. Ticks are at the bin centres if `is_count`, and otherwise at the bin edges."""
    panel_tables = split_by_column(table, "outcome")
    panel_figure = create_panels(
        list(panel_tables),
        height=92,
        legend=[("Data", {"color": _BAR_COLOUR, "linewidth": 6}), ("Replicates", _REPLICATE_STYLE)],
        x_labels="count (first in each bar)" if is_count else "value",
        y_labels="\N{SQUARE ROOT}frequency" if is_count else "frequency",
    )
    for axes, rows in zip(panel_figure.axes, panel_tables.values(), strict=True):
        values = rows[["observed", "lower", "median", "upper"]].to_numpy(float) ** (0.5 if is_count else 1)
        observed, lower, median, upper = np.vstack([values, values[-1:]]).T
        edges = np.arange(len(rows) + 1) - 0.5
        axes.fill_between(edges, observed, step="post", color=_BAR_COLOUR, lw=0)
        axes.fill_between(edges, lower, upper, step="post", alpha=0.22, lw=0, **_REPLICATE_STYLE)
        axes.step(edges, median, where="post", lw=1, **_REPLICATE_STYLE)
        tick_labels = [f"{start:.6g}" for start in rows["start"]]
        if is_count or len(rows) > 1:
            set_spaced_ticks(axes, edges[:-1] + 0.5 if is_count else edges[1:-1], tick_labels[not is_count :])
        axes.set(xlim=(edges[0] - 0.2, edges[-1] + 0.2), ylim=(0, None))
    return panel_figure


def _draw_lag_correlations(table: pd.DataFrame) -> PanelFigure:
    panel_tables, lag_axis = split_by_column(table, "outcome"), TimeAxis(table["lag"], str)
    panel_figure = create_panels(
        list(panel_tables), height=80, x_labels="visits apart", y_labels="correlation"
    )
    for axes, rows in zip(panel_figure.axes, panel_tables.values(), strict=True):
        _draw_band(axes, lag_axis.get_coordinates(rows["lag"]), rows, _OBSERVED_STYLE, COLOURS[0])
        lag_axis.set_ticks(axes)
    return panel_figure


def _draw_outcome_correlations(table: pd.DataFrame) -> PanelFigure:
    panel_tables = split_by_column(table, "outcome")
    row_names = [pd.Index(rows["outcome2"].unique()) for rows in panel_tables.values()]
    panel_figure = create_row_panels([f"{name}, with" for name in panel_tables], row_names, "correlation")
    for axes, rows, names in zip(panel_figure.axes, panel_tables.values(), row_names, strict=True):
        y = names.get_indexer(rows["outcome2"])
        axes.hlines(y, rows["lower"], rows["upper"], COLOURS[0], lw=6, alpha=0.3)
        axes.plot(rows["observed"].to_numpy(float), y, **_OBSERVED_STYLE)
        axes.set_xlim(-1.05, 1.05)
    return panel_figure


def build_sensitivity_block(table: pd.DataFrame) -> ReportBlock:
    title, files = "Sensitivity to the priors", {"prior-sensitivity": table}
    method = "the prior is raised to a power near 1 (power scaling)"
    sensitive_rows = table[table["sensitive"]].sort_values("sensitivity", ascending=False)
    if sensitive_rows.empty:
        return ReportBlock(title, f"No parameter's posterior moves appreciably when {method}.", files=files)
    rows = sensitive_rows.head(_MAX_SENSITIVITY_ROWS)
    wide = pd.DataFrame(
        {
            "Chiefly the prior on": rows["prior"],
            "Sensitivity": rows["sensitivity"].map("{:.2f}".format),
            "Shift": rows["shift"].map("{:+.2f}".format),
        }
    ).set_axis(pd.Index(format_full_names(rows), name="Parameter"))
    caption = (
        f"The posteriors of {len(sensitive_rows):,} of the {len(table):,} parameters move when {method}. The shift "
        "approximates the change in the posterior mean, in posterior sds, if the prior had twice its weight."
        + f" The {len(rows)} most sensitive are shown."
        * (len(rows) < len(sensitive_rows))
    )
    return ReportBlock(title, caption, tables=[ReportTable(wide, text_column_count=1)], files=files)
