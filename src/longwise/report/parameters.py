"""The report's blocks on the model parameters: the summary, the trace plots and the coefficient plot."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import compress

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.inference.samples import MAX_R_HAT, MIN_ESS
from longwise.model.structure import Parameter
from longwise.posterior.display import format_summary_tables
from longwise.posterior.estimands import DerivedResult, PlotSpec
from longwise.posterior.result import Posterior
from longwise.posterior.summary import LABEL_COLUMNS, find_converged_rows, format_short_name
from longwise.report.canvas import COLOURS, PanelFigure, create_panels
from longwise.report.content import ReportBlock, ReportChart, ReportTable

_TRACE_COUNT, _TRACE_POINT_COUNT, _MAX_ROWS = 6, 1600, 5000
_PRIOR_ONLY_NOTE = " Under separation, the size of a coefficient labelled (prior only) comes from its prior."


def format_full_names(table: pd.DataFrame) -> list[str]:
    parameters = map(Parameter._make, table[LABEL_COLUMNS].itertuples(index=False))
    return [
        f"{parameter.kind} {format_short_name(parameter)}".removeprefix("coefficient ")
        for parameter in parameters
    ]


def find_prior_only_parameters(posterior: Posterior) -> pd.Series:
    """For each summary row, return whether it is a coefficient that only its prior bounds, due to separation."""
    design, separation = posterior.design, posterior.prepared_model.priors.separation
    unbounded = set(compress(design.coefficients, separation.direction)) if separation else set()
    return pd.Series([parameter in unbounded for parameter in posterior.parameters], dtype=bool)


def _annotate_prior_only(summary: pd.DataFrame, is_prior_only: pd.Series) -> pd.DataFrame:
    terms = summary["term"]
    return summary.assign(term=terms.mask(is_prior_only[summary.index], terms + " (prior only)"))


def build_summary_blocks(
    summary: pd.DataFrame, withheld_count: int, is_prior_only: pd.Series
) -> Iterator[ReportBlock]:
    caption = (
        "Posterior means, sds and 95% equal-tailed intervals, with coefficients on the link scale. ESS is the "
        "smaller of the bulk and tail effective sample sizes, and ! marks a parameter that has not converged."
    )
    caption += f" {withheld_count:,} parameters that describe a single participant are withheld." * bool(
        withheld_count
    )
    if is_prior_only[summary.index].any():
        caption += _PRIOR_ONLY_NOTE
    yield ReportBlock(caption=caption, files={"parameters": summary})
    for title, table in format_summary_tables(_annotate_prior_only(summary, is_prior_only)):
        labels = [name for name in table if name in ("group", "outcome", "term", "with")]
        labels, text_column_count = labels[: len(labels) - ("with" in labels)], int("with" in labels)
        table = table.rename(columns={"with": "With", "mean": "Mean"})
        wide = table.set_index(labels) if labels else table.set_axis([""] * len(table))
        yield ReportBlock(
            title,
            tables=[
                ReportTable(
                    wide.rename_axis([None] * wide.index.nlevels), text_column_count, max_rows=_MAX_ROWS
                )
            ],
        )


def build_trace_blocks(posterior: Posterior, summary: pd.DataFrame) -> Iterator[ReportBlock]:
    """Plot the parameters with the worst R-hat or ESS. `summary` is redacted, and keeps the full summary's index."""
    min_ess = summary[["ess_bulk", "ess_tail"]].min(axis=1)
    threshold_ratio = np.maximum((summary["r_hat"] - 1) / (MAX_R_HAT - 1), MIN_ESS / min_ess)
    worst_rows = summary.loc[threshold_ratio.fillna(np.inf).nlargest(_TRACE_COUNT).index]
    if worst_rows.empty:
        return
    draws = posterior.samples.select_imputation(0).values[
        ..., np.flatnonzero(posterior.samples.is_free)[worst_rows.index]
    ]
    thinning = math.ceil(draws.shape[1] / max(_TRACE_POINT_COUNT // len(draws), 50))
    x_labels = [
        f"draw (R-hat {r_hat:.3f}, ESS {ess:,.0f})"
        for r_hat, ess in zip(worst_rows["r_hat"], min_ess[worst_rows.index], strict=True)
    ]
    caption = (
        "The parameters that mixed worst, with a colour for each chain. Chains that have converged overlap and do not drift."
        + f" One draw in {thinning} is shown." * (thinning > 1)
        + " The chains are those of the first imputation." * (posterior.samples.imputation_count > 1)
    )
    if unconverged_count := int((~find_converged_rows(summary)).sum()):
        caption += f" {unconverged_count:,} of the {len(summary):,} parameters have not converged."
    title = "Trace plots"
    yield ReportBlock(
        title,
        charts=[
            ReportChart(
                "traces",
                title,
                caption,
                partial(_draw_traces, draws, thinning, format_full_names(worst_rows), x_labels),
            )
        ],
    )


def _draw_traces(draws: FloatArray, thinning: int, names: list[str], x_labels: list[str]) -> PanelFigure:
    """Draw one panel for each parameter of `draws`, which has shape (chains, draws, parameters)."""
    panel_figure = create_panels(names, height=84, x_labels=x_labels)
    draw_indices = np.arange(0, draws.shape[1], thinning)
    for axes, chains in zip(panel_figure.axes, np.moveaxis(draws, 2, 0), strict=True):
        for chain_index, chain in enumerate(chains):
            axes.plot(
                draw_indices + 1,
                chain[draw_indices],
                color=COLOURS[chain_index % len(COLOURS)],
                lw=0.5,
                alpha=0.75,
            )
    return panel_figure


def build_coefficient_result(summary: pd.DataFrame, is_prior_only: pd.Series) -> DerivedResult:
    """Build the default forest plot. Intercepts dominate its scale, so they appear only if there is no other term."""
    table = summary[summary["kind"] == "coefficient"].rename(columns={"median": "estimate"})
    if (table["term"] != "Intercept").any():
        table = table[table["term"] != "Intercept"]
    is_marked = ((table["lower"] > 0) | (table["upper"] < 0)) & ~is_prior_only[table.index]
    table = _annotate_prior_only(table, is_prior_only).assign(no_effect=0.0, marked=is_marked)
    table = table.assign(panel=(table["outcome"].replace("", "shared") + " " + table["group"]).str.strip())
    plot = PlotSpec(
        "forest", y="term", panel="panel", value_label="coefficient, on the link scale", reference=0.0
    )
    return DerivedResult("coefficients", "Coefficients", "", table, pd.DataFrame(), plot)
