"""The figures of `Fit.plot`: profiles, conditional effects and forest plots, drawn by the report's code."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from longwise.errors import ModelError, format_suggestion
from longwise.posterior.estimands import DerivedResult
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.quantities.observed_means import tabulate_observed_means
from longwise.posterior.estimands.quantities.plan import QuantityPlan
from longwise.posterior.estimands.quantities.presentation import (
    build_quantity_result,
    escape_column_name,
    require_rows,
)
from longwise.posterior.estimands.requests import build_outcome_context, get_pooled_draws
from longwise.posterior.result import Posterior
from longwise.report import estimates, parameters
from longwise.report.canvas import GREY, PanelFigure, use_report_style
from longwise.report.survival_plots import plot_hazard_ratios, plot_survival
from longwise.spec.quantities import QuantitySpec, parse_result_spec

PLOT_KINDS = ("profile", "effects", "forest", "survival", "hazard_ratios")
_GRID_POINT_COUNT = 25


def plot_estimates(
    posterior: Posterior,
    kind: str | None,
    x: str | None,
    by: str | None,
    observed: bool,
    keys: dict[str, Any],
) -> Figure:
    """The parameters are as for `Fit.plot`."""
    if kind is None:
        kind = "profile" if posterior.design.responses else "survival"
    if kind not in PLOT_KINDS:
        hint = (
            format_suggestion(str(kind), PLOT_KINDS) or " To plot a covariate, write plot('effects', 'age')."
        )
        raise ModelError(f"plot: kind must be one of {', '.join(PLOT_KINDS)}, not {kind!r}.{hint}")
    if kind in ("survival", "hazard_ratios"):
        if x is not None:
            raise ModelError(f"plot: {kind} takes no x. To compare the levels of '{x}', give it as by.")
        keys = keys if by is None else keys | {"by": by}
        return (
            plot_survival(posterior, observed, keys)
            if kind == "survival"
            else plot_hazard_ratios(posterior, keys)
        )
    if kind == "forest" and not (keys or x or by):
        coefficients = parameters.build_coefficient_result(
            posterior.summary, parameters.find_prior_only_parameters(posterior)
        )
        with use_report_style():
            return _draw_forest(coefficients).figure
    context = build_outcome_context(posterior, "plot")
    if kind == "profile" and (x := x or context.time) is None:
        raise ModelError("plot: the model has no time. Name the horizontal axis as x.")
    request = _build_request(context, kind, x, by, parse_result_spec(QuantitySpec, keys))
    plan = QuantityPlan(context, request, "plot")
    result = require_rows(build_quantity_result(plan, *get_pooled_draws(posterior)), "plot")
    assert result.plot
    with use_report_style():
        if kind == "forest" or x is None or request.each or not _is_ordered(context, x):
            return _draw_forest(_label_forest_rows(result, plan)).figure
        table = _select_finite_rows(result.table.assign(series=_format_labels(plan, result.table, x)))
        colour = "series" if table["series"].any() else None
        plot = replace(result.plot, kind="profile", x=escape_column_name(x), colour=colour, panel="label")
        means = tabulate_observed_means(plan, x) if observed else None
        panel_figure = estimates.draw_profiles(table, plot, context, observed_means=means)
        for axes, label in zip(panel_figure.axes, table["label"].unique(), strict=True):
            if means is not None and label in means["label"].to_numpy():
                note = "hollow: observed means"
                axes.text(1, 1.01, note, color=GREY, size=7, ha="right", transform=axes.transAxes)
        return panel_figure.figure


def _is_ordered(context: EstimandContext, column: str) -> bool:
    if column == context.time:
        return context.design.roles.is_time_ordered
    return not (context.is_factor(column) or context.is_indicator(column))


def _build_request(
    context: EstimandContext, kind: str, x: str | None, by: str | None, request: QuantitySpec
) -> QuantitySpec:
    """Add `x`, `by` and the defaults of `kind` to `request`."""
    update: dict[str, Any] = {}
    if kind == "profile":
        roles = context.design.roles
        if by is None and not (request.compare or request.vary.keys() - {x}):
            candidates = (name for name in (roles.arm, *roles.groups) if name in context.design.covariates)
            by = next((name for name in candidates if name != x and name not in request.at), None)
        if not (request.weights or "over" in request.model_fields_set):
            update = {"over": "subjects", "mean": request.mean or "population"}
    elif kind == "effects" and x is None:
        raise ModelError(
            f"plot: name a covariate as x. The model has {', '.join(context.design.covariates)}."
        )
    elif kind == "forest" and not (
        x or by or request.compare or request.each or request.vary or request.slope
    ):
        raise ModelError("plot: a forest of quantities needs x, by, compare, each, vary or slope.")
    vary: dict[str, tuple[Any, ...]] = {}
    for name, key in (x, "x"), (by, "by"):
        if name is not None:
            context.require_column(name, f"plot: {key}")
            is_curve = key == "x" and kind != "forest"
            vary[name] = request.vary.get(name) or _select_values(context, name, is_curve)
    other_columns = {name: values for name, values in request.vary.items() if name not in vary}
    return request.model_copy(update=update | {"vary": vary | other_columns})


def _select_values(context: EstimandContext, column: str, is_curve: bool) -> tuple[Any, ...]:
    """For a continuous number, return a fine grid if `is_curve` and else its quartiles. () is the default levels."""
    values = context.get_values(column)
    if values.dtype.kind != "f" or not context.is_continuous(column):
        return ()
    if not is_curve:
        return tuple(float(f"{quartile:.4g}") for quartile in values.quantile([0.25, 0.5, 0.75]))
    levels = context.list_levels(column)
    ends = (min(levels), max(levels)) if column == context.time else (values.min(), values.max())
    return tuple(np.linspace(*ends, _GRID_POINT_COUNT).tolist())


def _select_finite_rows(table: pd.DataFrame) -> pd.DataFrame:
    table = table[np.isfinite(table[["estimate", "lower", "upper"]].to_numpy(float)).all(axis=1)]
    if table.empty:
        raise ModelError("plot: none of these estimates is finite.")
    return table


def _format_labels(plan: QuantityPlan, table: pd.DataFrame, axis: str | None = None) -> list[str]:
    """Label each row of `table` by its varied columns other than `axis`, and by the references of a contrast."""
    context, names = plan.context, [name for name in plan.grid.varied if name != axis]
    references = ", ".join(context.format_full_label(*pair) for pair in plan.grid.references.items())
    return [
        " ".join(
            filter(
                None,
                [
                    ", ".join(map(context.format_full_label, names, values, strict=True)),
                    references and f"vs {references}",
                ],
            )
        )
        for _, *values in table[[escape_column_name(name) for name in names]].itertuples()
    ]


def _label_forest_rows(result: DerivedResult, plan: QuantityPlan) -> DerivedResult:
    assert result.plot
    if plan.request.each or not plan.grid.varied:
        return result
    plot = replace(result.plot, kind="forest", y="row", panel="label")
    return replace(result, table=result.table.assign(row=_format_labels(plan, result.table)), plot=plot)


def _draw_forest(result: DerivedResult) -> PanelFigure:
    assert result.plot
    return estimates.draw_forest_plot(_select_finite_rows(result.table), result.plot)
