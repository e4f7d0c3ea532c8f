"""The tables of a survival plan: model estimates beside nonparametric ones and the numbers at risk."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.posterior.estimands.covariates.labels import format_value
from longwise.posterior.estimands.results import (
    MAX_FINDINGS,
    DerivedResult,
    PlotSpec,
    Priority,
    compute_statistics,
    describe_estimates,
    describe_intervals,
    format_estimates,
    format_mean,
    pivot_texts,
)
from longwise.posterior.estimands.survival.nonparametric import EventHistory
from longwise.posterior.estimands.survival.plan import CurveDraws, SurvivalPlan
from longwise.posterior.estimands.survival.times import find_disclosable_times

MEASURE_LABELS = {
    "survival": "survival",
    "incidence": "cumulative incidence",
    "restricted_mean": "restricted mean survival",
    "count": "mean cumulative count",
    "hazard_ratio": "hazard ratio",
}
_DEFINITIONS = {
    "survival": "The probability of being free of the event",
    "incidence": "The probability of having had the event",
    "restricted_mean": "The mean time free of the event, up to the stated time",
    "count": "The mean number of events per subject",
    "hazard_ratio": "The ratio of a subject's hazards in two groups, as a geometric mean over the subjects",
}


def select_observed_intervals(plan: SurvivalPlan, name: str, level: object) -> EventHistory | None:
    """Return the intervals of the subjects whom a curve describes, or None if `at` fixes a continuous covariate."""
    if any(map(plan.context.is_continuous, plan.fixed_values)):
        return None
    values = plan.fixed_values | ({plan.by: level} if plan.by else {})
    intervals = plan.catalog.select_intervals(name, values).truncate(plan.start)
    return intervals if len(intervals.stop) else None


def get_estimator_name(plan: SurvivalPlan, name: str, measure: str) -> str:
    competitor_count = len(set(plan.catalog.absorbing_events[name]) - {name})
    if measure == "count":
        return "Ghosh-Lin" if competitor_count else "Nelson-Aalen"
    return "Aalen-Johansen" if measure == "incidence" and competitor_count else "Kaplan-Meier"


def _tabulate_observed(plan: SurvivalPlan, curve: CurveDraws, times: FloatArray) -> dict[str, FloatArray]:
    """Return the columns `observed` and `at_risk`. If private, they are NaN where they could disclose a time."""
    intervals = None if curve.contrast else select_observed_intervals(plan, curve.name, curve.level)
    if intervals is None:
        return {name: np.full(len(times), np.nan) for name in ("observed", "at_risk")}
    # All of a plan's tables select from the same times, so they cannot be differenced against each other.
    grid, min_cell_size = plan.curve_times, plan.catalog.min_cell_size
    is_tabulated, counts = np.isin(grid, plan.table_times), intervals.count_at_risk(grid)
    observed = intervals.estimate(curve.measure, grid, plan.start)
    at_risk = np.where(is_tabulated, counts, np.nan)
    if plan.context.is_private:
        is_counted = (
            intervals.is_absorbed if curve.measure in ("survival", "restricted_mean") else intervals.is_event
        )
        event_times = [(intervals.stop[is_counted], intervals.subject_index[is_counted])]
        is_shown = find_disclosable_times(event_times, grid, is_tabulated, min_cell_size) | (
            grid == plan.start
        )
        observed[~is_shown | (counts < min_cell_size)] = np.nan
        entry_times, exit_times = intervals.find_boundaries()
        subjects, is_late = np.arange(len(exit_times)), entry_times > plan.start
        # A subject who leaves at t is still at risk at t, and one who enters at t is not yet.
        changes = [(exit_times, subjects), (entry_times[is_late], subjects[is_late])]
        changes = [(np.nextafter(change_times, np.inf), indices) for change_times, indices in changes]
        is_shown = find_disclosable_times(
            changes, plan.table_times, plan.table_times == plan.start, min_cell_size
        )
        at_risk[is_tabulated] = np.where(
            is_shown & (counts[is_tabulated] >= min_cell_size), at_risk[is_tabulated], np.nan
        )
    indices = np.searchsorted(grid, times)
    return {"observed": observed[indices], "at_risk": at_risk[indices]}


def label_curve(plan: SurvivalPlan, curve: CurveDraws) -> dict[str, str]:
    context, by = plan.context, plan.by
    is_composite = curve.measure in ("survival", "restricted_mean")
    group = context.format_full_label(by, curve.level) if by else ""
    if by and curve.contrast:
        operator = "minus" if curve.contrast == "difference" else "against"
        group = f"{group} {operator} {context.format_full_label(by, plan.levels[0])}"
    return {
        "event": " or ".join(plan.catalog.absorbing_events[curve.name]) if is_composite else curve.name,
        "measure": curve.measure,
        "label": plan.catalog.format_absorbing_label(curve.name)
        if is_composite
        else context.get_label(curve.name),
        "group": group,
        "contrast": curve.contrast,
        "effect": curve.effect,
    }


def build_survival_result(
    plan: SurvivalPlan,
    names: Sequence[str],
    measure: str | None,
    times: FloatArray,
    *,
    mediation: bool = False,
) -> DerivedResult:
    """Tabulate `measure` at `times`, which are among `plan.curve_times`. The wide table has `plan.table_times`."""
    request = plan.request
    curves = list(plan.iterate_curves(names, measure, times, mediation=mediation))
    # At the start, a contrast is undefined or trivial.
    masks = [(times > plan.start) | (not curve.contrast) for curve in curves]
    labels = pd.concat(
        [
            pd.DataFrame(
                label_curve(plan, curve)
                | {"time": times[mask], "estimator": get_estimator_name(plan, curve.name, curve.measure)}
                | _tabulate_observed(plan, curve, times[mask])
            )
            for curve, mask in zip(curves, masks, strict=True)
        ],
        ignore_index=True,
    )
    draws = np.hstack([curve.draws[:, mask] for curve, mask in zip(curves, masks, strict=True)])
    draws = draws.reshape(plan.chain_count, -1, len(labels))
    statistics = compute_statistics(
        draws,
        labels["contrast"].map({"difference": 0.0, "ratio": 1.0}).to_numpy(float),
        level=request.level,
        imputation_count=plan.context.imputation_count,
    )
    observed_columns = ["observed", "estimator", "at_risk"]
    labels["estimator"] = labels["estimator"].where(labels["contrast"] == "", "")
    table = labels.drop(columns=observed_columns).join(statistics).join(labels[observed_columns])
    measures = list(dict.fromkeys(curve.measure for curve in curves))
    time_label = plan.catalog.get_time_label()
    title = " and ".join(MEASURE_LABELS[measure] for measure in measures)
    if measures == ["survival"] and all(plan.catalog.equations[name].event.dropout for name in names):
        title = "retention"
    if plan.by:
        by_label = plan.context.get_label(plan.by)
        title = (
            f"Effect of {by_label} through the markers: {title}" if mediation else f"{title} by {by_label}"
        )
    has_plot = len(times) > len(plan.table_times) and not (mediation or "hazard_ratio" in measures)
    return DerivedResult(
        "",
        request.title or title[0].upper() + title[1:],
        " ".join(_list_caption_sentences(plan, names, measures, table, mediation)),
        table,
        _build_wide_table(plan, table, time_label),
        PlotSpec("survival", time_label, None, "group", "label", level=request.level) if has_plot else None,
        draws,
        Priority.EVENT,
        _list_findings(plan, table, time_label) if len(times) == 1 or mediation else (),
        draw_stride=plan.draw_stride,
    )


def _build_wide_table(plan: SurvivalPlan, table: pd.DataFrame, time_label: str) -> pd.DataFrame:
    rows = table[table["time"].isin(plan.table_times) & (table["time"] > plan.start)]
    cells = []
    for (_, row), estimate in zip(rows.iterrows(), format_estimates(rows), strict=True):
        key = (row["label"], row["group"], f"{time_label} {format_value(float(row['time']))}")
        cells.append((*key, row["effect"].capitalize() or "Model", estimate))
        if not np.isnan(row["observed"]):
            cells.append((*key, row["estimator"], format_mean(row["observed"], row["lower"], row["upper"])))
        if not np.isnan(row["at_risk"]):
            cells.append((*key, "At risk", f"{row['at_risk']:,.0f}"))
    *index, columns, texts = zip(*cells, strict=True)
    wide = pivot_texts(index, columns, texts)
    return wide[sorted(wide, key=lambda column: column == "At risk")]


def _list_caption_sentences(
    plan: SurvivalPlan, names: Sequence[str], measures: Sequence[str], table: pd.DataFrame, mediation: bool
) -> Iterator[str]:
    context, catalog = plan.context, plan.catalog
    yield from (f"{_DEFINITIONS[measure]}." for measure in measures)
    if measures != ["hazard_ratio"]:
        if plan.start:
            yield f"The subjects are at risk from {catalog.get_time_label()} {format_value(plan.start)}."
        assignment = (
            f", with every subject given each level of {context.get_label(plan.by or '')} in turn"
            * bool(plan.by)
        )
        effects = " and over the distribution of the latent effects" * bool(context.design.groups)
        yield f"The model's estimates are averaged over the subjects' covariates{effects}{assignment}."
        for name in names:
            if competitors := catalog.list_later_competitors(name):
                yield (
                    f"They assume the same hazard of {' or '.join(map(context.get_label, competitors))} before and "
                    f"after {context.get_label(name)}{', given those effects' * bool(effects)}."
                )
    if plan.fixed_values:
        assignments = (context.format_assignment(*item) for item in plan.fixed_values.items())
        yield f"Every subject has {', '.join(assignments)}."
    if mediation:
        yield (
            "The direct effect changes the group while the associated outcomes keep their trajectories in the "
            "reference group. The rest of the total passes through those outcomes. A causal reading assumes that "
            "nothing unmodelled affects both them and the event."
        )
    null_values = " or ".join(map(format_value, table["no_effect"].dropna().unique().tolist()))
    mark_clause = f"; * marks an interval that excludes {null_values}" * bool(null_values)
    yield f"Values are {describe_intervals(plan.request.level)}{mark_clause}."
    if estimators := list(table.loc[table["observed"].notna(), "estimator"].unique()):
        yield f"{' and '.join(estimators)} estimates are not adjusted for covariates."
    if context.is_private and (table["contrast"] == "").any():
        yield f"Observed values that could reveal the times of fewer than {catalog.min_cell_size} subjects are withheld."
    if table["time"].max() > min(catalog.intervals[name].stop.max() for name in names):
        yield "Estimates after the end of follow-up are extrapolations of the baseline hazard."


def _list_findings(plan: SurvivalPlan, table: pd.DataFrame, time_label: str) -> tuple[str, ...]:
    """Return a sentence on each contrast, or without `plan.by` on each estimate, at the last time."""
    rows = table[table["time"] == table["time"].max()]
    rows = rows[rows["contrast"] != ""] if plan.by else rows
    if len(rows) > MAX_FINDINGS:
        rows = rows[rows["effect"].isin(("", "total"))]
    if len(rows) > MAX_FINDINGS:
        return ()
    findings = []
    for (_, row), estimate in zip(rows.iterrows(), describe_estimates(rows, plan.request.level), strict=True):
        subject = MEASURE_LABELS[row["measure"]]
        if row["contrast"] and row["measure"] != "hazard_ratio":
            subject = f"{row['contrast']} in {subject}"
        qualifiers = ", ".join(filter(None, (row["label"], row["group"], row["effect"])))
        findings.append(
            f"At {time_label} {format_value(float(row['time']))}, the {subject} ({qualifiers}) is {estimate}."
        )
    return tuple(findings)
