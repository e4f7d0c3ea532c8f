"""Subject-level effects and curves, for a report with `subjects=True`."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from longwise.model.structure import join_labels
from longwise.posterior import estimands
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.results import INTERVAL_DESCRIPTION, format_estimates, pivot_texts
from longwise.posterior.result import Posterior
from longwise.posterior.summary import format_effect_name
from longwise.report.canvas import COLOURS, GREY, MAX_PANELS, PanelFigure, create_panels
from longwise.report.content import ReportBlock, ReportChart, ReportTable, truncate_table
from longwise.report.estimates import draw_profiles, split_by_column

_MAX_PLOTTED_SUBJECTS, _MAX_OUTCOMES = 200, 6


def build_subject_blocks(posterior: Posterior, context: EstimandContext) -> Iterator[ReportBlock]:
    if not posterior.design.groups:
        yield ReportBlock(caption="The model has no latent effects, so subjects have none of their own.")
        return
    yield _build_effects_block(estimands.summarize_effects(posterior))
    if not posterior.design.responses:
        return
    curves = estimands.summarize_curves(posterior)
    charts = list(_build_curve_charts(curves, context)) if context.time and context.design.subject else []
    caption = "Each outcome's mean at each visit, given the subject's own effects."
    yield ReportBlock("Subjects' curves", caption, charts=charts, files={"subject-curves": curves})


def _build_effects_block(table: pd.DataFrame) -> ReportBlock:
    labels = table.iloc[:, : table.columns.get_loc("outcome")]
    names = [format_effect_name(*effect) for effect in zip(table["outcome"], table["term"], strict=True)]
    wide = pivot_texts([join_labels(labels).tolist()], names, format_estimates(table, show_marks=False))
    plotted_rows, truncation_note = truncate_table(
        table.assign(effect=names), [("effect", MAX_PANELS, "effects")]
    )
    caption = (
        f"Subjects are sorted by their medians. Beyond {_MAX_PLOTTED_SUBJECTS} subjects, evenly spaced ranks "
        f"are shown. {truncation_note}"
    ).strip()
    title = "Subjects' effects"
    return ReportBlock(
        title,
        f"On the link scale, as {INTERVAL_DESCRIPTION}.",
        tables=[ReportTable(wide.rename_axis([", ".join(labels)]), is_collapsed=True, max_rows=1000)],
        charts=[ReportChart("subject-effects", title, caption, partial(_draw_ranked_effects, plotted_rows))],
        files={"subject-effects": table},
    )


def _draw_ranked_effects(table: pd.DataFrame) -> PanelFigure:
    """Draw a caterpillar plot for each effect: the subjects' intervals, sorted by their medians."""
    panel_tables = split_by_column(table, "effect")
    panel_figure = create_panels(list(panel_tables), x_labels="rank", y_labels="effect")
    for axes, rows in zip(panel_figure.axes, panel_tables.values(), strict=True):
        ranks = np.unique(np.linspace(0, len(rows) - 1, _MAX_PLOTTED_SUBJECTS).round().astype(int))
        rows = rows.sort_values("estimate").iloc[ranks]
        axes.vlines(ranks + 1, rows["lower"], rows["upper"], COLOURS[0], lw=0.7, alpha=0.4)
        axes.plot(ranks + 1, rows["estimate"].to_numpy(), ".", color=COLOURS[0])
        axes.axhline(0, color=GREY, lw=0.7, ls="--")
    return panel_figure


def _build_curve_charts(table: pd.DataFrame, context: EstimandContext) -> Iterator[ReportChart]:
    id_column_count = len(context.design.subject or ())
    time_column = table.columns[id_column_count]
    table = table.assign(subject_name=join_labels(table.iloc[:, :id_column_count])).dropna(subset=time_column)
    plot = estimands.PlotSpec("profile", x=time_column, panel="subject_name")
    for number, (outcome, rows) in enumerate(
        list(split_by_column(table, "outcome").items())[:_MAX_OUTCOMES], 1
    ):
        rows, truncation_note = truncate_table(rows, [("subject_name", MAX_PANELS, "subjects")])
        caption = f"{context.get_label(outcome)}: medians with 95% bands. Circles are the data. {truncation_note}".strip()
        yield ReportChart(
            f"subject-curves-{number}", outcome, caption, partial(draw_profiles, rows, plot, context)
        )
