"""The difference between the levels of one factor at each visit, with each level's n and mean."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from operator import itemgetter

import numpy as np
import pandas as pd

from longwise.model.parameters import ParameterValues
from longwise.model.structure import Response
from longwise.posterior.estimands.quantities.captions import WITHHELD
from longwise.posterior.estimands.quantities.plan import QuantityPlan
from longwise.posterior.estimands.quantities.presentation import build_quantity_result, escape_column_name
from longwise.posterior.estimands.quantities.screening import find_withheld_contrasts, find_withheld_profiles
from longwise.posterior.estimands.results import (
    MAX_FINDINGS,
    DerivedResult,
    describe_estimates,
    format_estimates,
    format_mean,
    format_probability,
    format_threshold_probabilities,
    pivot_texts,
)

_STATISTIC_NAMES = {"probability": "probability", "score": "mean score"}  # By the first word of `scale`.


def is_least_squares_comparison(plan: QuantityPlan) -> bool:
    """Return whether `plan` is a difference of least-squares means between the levels of one factor."""
    request, context = plan.request, plan.context
    return (
        bool(request.weights)
        and len(request.compare) == 1
        and request.compare[0] != context.time
        and (context.is_factor(request.compare[0]) or context.is_indicator(request.compare[0]))
        and not (request.each or request.slope)
        and all(quantity.contrast_kind == "difference" for quantity in plan.quantities)
        and all(
            len(quantity.responses) == 1 and not quantity.responses[0].table for quantity in plan.quantities
        )
    )


def build_comparison_result(plan: QuantityPlan, values: ParameterValues, chain_count: int) -> DerivedResult:
    """Build the comparison table. `plan` must compare one column, which is not the time."""
    result = build_quantity_result(plan, values, chain_count)
    if result.table.empty:
        return result
    context, ((factor, reference),) = plan.context, plan.grid.references.items()
    distribution = plan.get_distribution(values)
    is_tabulated = np.concatenate([plan.select_contrasts(quantity) for quantity in plan.quantities])
    is_withheld = np.concatenate(find_withheld_profiles(plan, values))[is_tabulated]
    medians = [
        np.median(plan.evaluate_profiles(quantity, distribution), axis=0) for quantity in plan.quantities
    ]
    means = np.where(is_withheld, np.nan, np.concatenate(medians)[is_tabulated])
    counts = np.concatenate(
        [_count_subjects(plan, quantity.responses[0], factor) for quantity in plan.quantities]
    )[is_tabulated]
    prefix = "arm" if factor == context.arm else "group"
    table = result.table.assign(
        **{f"{prefix}_n": counts[:, 0], f"{prefix}_mean": means[:, 0]},
        reference=reference,
        reference_n=counts[:, 1],
        reference_mean=means[:, 1],
    )
    time = context.time if context.time in (*plan.grid.varied, *plan.request.at) else None
    is_continuous = time is not None and context.is_continuous(time)
    count_qualifier = " at that time or later" if is_continuous else " at that visit" * (time is not None)
    caption = (
        f"{result.caption} The means are the model's. Each number is its own median, so they need not subtract "
        f"exactly. n counts the subjects with a value{count_qualifier}."
    )

    formatted = [
        [format_mean(mean, lower, upper) for mean in pair]
        for pair, lower, upper in zip(means.tolist(), table["lower"], table["upper"], strict=True)
    ]
    mean_texts = np.where(is_withheld, WITHHELD, formatted)
    differences = np.where(
        np.concatenate(find_withheld_contrasts(plan, values))[is_tabulated], WITHHELD, format_estimates(table)
    )
    probabilities = format_threshold_probabilities(table)
    texts = np.column_stack(
        [counts[:, 0], mean_texts[:, 0], counts[:, 1], mean_texts[:, 1], differences, *probabilities.values()]
    )
    wide = _build_wide_table(plan, texts.ravel().tolist(), list(probabilities))
    findings = _list_findings(plan, table.assign(mean_text=mean_texts[:, 0], reference_text=mean_texts[:, 1]))
    return replace(result, caption=caption, table=table, wide=wide, findings=tuple(findings))


def _list_findings(plan: QuantityPlan, table: pd.DataFrame) -> Iterator[str]:
    """Yield a sentence on each outcome and level at the outcome's last tabulated time, unless there are many."""
    context, ((factor, reference),) = plan.context, plan.grid.references.items()
    time = context.time if context.time in plan.grid.varied else None
    if plan.grid.varied.keys() - {factor, time} or (time and not context.design.roles.is_time_ordered):
        return
    if time:
        ranks = pd.Series(context.rank_times(table[escape_column_name(time)]))
        table = table[ranks == ranks.groupby(table["quantity"]).transform("max")]
    table = table[table["lower"] < table["upper"]]
    if len(table) > MAX_FINDINGS:
        return
    rows = table.to_dict("records")
    for row, difference in zip(rows, describe_estimates(table, plan.request.level), strict=True):
        visit = f" at {context.format_full_label(time, row[escape_column_name(time)])}" if time else ""
        level, reference_level = (
            context.format_full_label(factor, value) for value in (row[escape_column_name(factor)], reference)
        )
        statistic = _STATISTIC_NAMES.get(row["scale"].partition(" of ")[0], "mean")
        statistic += " per unit of exposure" * row["scale"].endswith(" per unit of exposure")
        direction, probability = max(("lower", row["p_below"]), ("higher", row["p_above"]), key=itemgetter(1))
        yield (
            f"{row['label']}{visit}: the estimated {statistic} is {row['mean_text']} for {level} and "
            f"{row['reference_text']} for {reference_level}, a difference of {difference}. The posterior "
            f"probability that it is {direction} for {level} is {format_probability(probability)}."
        )


def _count_subjects(plan: QuantityPlan, response: Response, factor: str) -> np.ndarray:
    """Return the numbers of subjects with a value of `response`, as (contrasts, 2): the level, then the reference."""
    context = plan.context
    # The default tables fix `[profile]` in `at`, which selects no subgroup.
    stated_columns = {*plan.grid.varied, *(() if plan.is_default else plan.request.at)} - {factor}
    count_columns = [
        name
        for name in stated_columns
        if name == context.time or context.is_factor(name) or context.is_indicator(name)
    ]
    rows = context.visits.find_observed_rows(response)
    levels, counts = context.get_values(factor).iloc[rows], []
    for contrast in plan.grid.contrasts:
        is_counted = np.ones(len(rows), bool)
        for name in count_columns:
            values, value = context.get_values(name).iloc[rows], contrast.signed_profiles[0][1][name]
            is_counted &= (values >= value if context.is_continuous(name) else values == value).to_numpy()
        selections = (
            rows[is_counted & (levels == profile[factor]).to_numpy()]
            for _, profile in contrast.signed_profiles
        )
        counts.append([len(np.unique(context.subject_index[selected])) for selected in selections])
    return np.array(counts)


def _build_wide_table(plan: QuantityPlan, texts: list[str], extra_headers: list[str]) -> pd.DataFrame:
    context, ((factor, reference),) = plan.context, plan.grid.references.items()
    levels = plan.grid.varied[factor]
    row_level_label = "This arm" if factor == context.arm else "This group"
    level_label = context.format_full_label(factor, levels[0]) if len(levels) == 1 else row_level_label
    labels = level_label, context.format_full_label(factor, reference)
    headers = [f"{label}: {statistic}" for label in labels for statistic in ("n", "mean")] + [
        "Difference",
        *extra_headers,
    ]
    names = [name for name in plan.grid.varied if name != factor or len(levels) > 1]
    row_labels = [
        (
            *quantity.facets,
            ", ".join(context.format_full_label(name, contrast.values[name]) for name in names),
        )
        for quantity in plan.quantities
        for contrast in compress(plan.grid.contrasts, plan.select_contrasts(quantity))
        for _ in headers
    ]
    return pivot_texts(list(zip(*row_labels, strict=True)), headers * (len(texts) // len(headers)), texts)
