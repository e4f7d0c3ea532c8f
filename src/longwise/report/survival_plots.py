"""The figures of `Fit.plot` for events: survival curves with observed step curves, and hazard ratios."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from longwise.arrays import FloatArray
from longwise.errors import ModelError
from longwise.posterior.estimands import PlotSpec
from longwise.posterior.estimands.requests import compute_hazard_ratios, plan_survival
from longwise.posterior.estimands.survival.plan import SurvivalPlan
from longwise.posterior.estimands.survival.presentation import (
    build_survival_result,
    label_curve,
    select_observed_intervals,
)
from longwise.posterior.result import Posterior
from longwise.report.canvas import use_report_style
from longwise.report.estimates import draw_forest_plot
from longwise.report.survival import draw_survival_curves


def plot_hazard_ratios(posterior: Posterior, keys: dict[str, Any]) -> Figure:
    result = compute_hazard_ratios(posterior, **keys)
    assert result.plot
    with use_report_style():
        return draw_forest_plot(result.table.dropna(subset="estimate"), result.plot).figure


def plot_survival(posterior: Posterior, observed: bool, keys: dict[str, Any]) -> Figure:
    """`keys` are those of `[[survival]]`. Stated `times` are the ticks, and the last one ends the curves."""
    plan = plan_survival(posterior, keys, is_curve=True)
    if plan.request.mediation or plan.request.measure in ("hazard_ratio", "restricted_mean"):
        raise ModelError(
            'plot: a curve needs measure = "survival", "incidence" or "count", without mediation.'
        )
    table = build_survival_result(plan, plan.names, plan.request.measure, plan.curve_times).table
    plot = PlotSpec("survival", plan.catalog.get_time_label())
    with use_report_style():
        return draw_survival_curves(table, plot, dict(_iterate_step_curves(plan) if observed else ())).figure


def _iterate_step_curves(
    plan: SurvivalPlan,
) -> Iterator[tuple[tuple[str, str], tuple[FloatArray, FloatArray]]]:
    for curve in plan.iterate_curves(plan.names, plan.request.measure, plan.curve_times, mediation=False):
        if not curve.contrast and (intervals := select_observed_intervals(plan, curve.name, curve.level)):
            times = np.unique([plan.start, *np.minimum(intervals.stop, plan.curve_times[-1])])
            labels = label_curve(plan, curve)
            yield (
                (labels["label"], labels["group"]),
                (times, intervals.estimate(curve.measure, times, plan.start)),
            )
