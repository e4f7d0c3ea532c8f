"""The raw means of the data that correspond to a profile of model means."""

import numpy as np
import pandas as pd

from longwise.formula.expressions import iterate_columns
from longwise.model.structure import MAIN, Response
from longwise.posterior.estimands.quantities.plan import DerivedQuantity, QuantityPlan
from longwise.posterior.estimands.quantities.presentation import escape_column_name
from longwise.spec.quantities import BaselineSpec

_MAX_BINS, _MIN_SUBJECTS = 8, 2


def tabulate_observed_means(plan: QuantityPlan, axis: str) -> pd.DataFrame | None:
    """Return `DerivedResult.observed_means` for a profile along `axis`, or None if no quantity is comparable."""
    context, tables = plan.context, []
    for quantity in plan.quantities:
        if (means := _compute_observed_means(plan, quantity, axis)) is None or means.empty:
            continue
        levels = means.index.to_frame(index=False).set_axis(list(plan.grid.varied), axis=1)
        others = levels.drop(columns=axis)
        series = [
            ", ".join(map(context.format_full_label, others.columns, values, strict=True))
            for _, *values in others.itertuples()
        ]
        labels = pd.DataFrame(
            {"label": quantity.label, "series": series, escape_column_name(axis): levels[axis]}
        )
        tables.append(pd.concat([labels, means.reset_index(drop=True)], axis=1))
    return pd.concat(tables, ignore_index=True) if tables else None


def _compute_observed_means(plan: QuantityPlan, quantity: DerivedQuantity, axis: str) -> pd.DataFrame | None:
    """Return `mean` and `subjects` in each cell of the varied columns, or None if not comparable with `quantity`.

    If `axis` is continuous, its cells are quantile bins at their mean. Cells with too few subjects are omitted.
    """
    context, varied = plan.context, plan.grid.varied
    if not _is_comparable(plan, quantity) or any(
        context.get_source_table(name) != MAIN or (name != axis and context.is_continuous(name))
        for name in varied
    ):
        return None
    (response,) = quantity.responses
    is_observed = ~np.isnan(response.y)
    rows = context.design.records[MAIN].row[response.records[is_observed]]
    cells = pd.DataFrame(
        {index: context.get_values(name).iloc[rows].to_numpy() for index, name in enumerate(varied)}
    ).assign(
        mean=(response.y / response.data.get("trials", 1))[is_observed], subject=context.subject_index[rows]
    )
    axis_index, is_binned = list(varied).index(axis), context.is_continuous(axis)
    for index, (name, values) in enumerate(varied.items()):
        is_range = name == axis and is_binned
        cells = cells[
            cells[index].between(min(values), max(values)) if is_range else cells[index].isin(values)
        ]
    if is_binned:
        bin_index = np.floor((cells[axis_index].rank() - 0.5) / len(cells) * _MAX_BINS)
        cells[axis_index] = cells[axis_index].groupby(bin_index).transform("mean")
    means = cells.groupby(list(range(len(varied))), observed=True).agg(
        mean=("mean", "mean"), subjects=("subject", "nunique")
    )
    if axis == context.time:
        ranks = context.rank_times(means.index.get_level_values(axis_index))
        means = means.iloc[np.argsort(ranks, kind="stable")]
    smallest_cell = (context.model.baseline or BaselineSpec()).smallest_cell if context.is_private else 0
    return means[means["subjects"] >= max(_MIN_SUBJECTS, smallest_cell)]


def _is_comparable(plan: QuantityPlan, quantity: DerivedQuantity) -> bool:
    """Whether `quantity` is an uncensored outcome's own mean, with no other covariate held at a fixed value."""
    request, response = plan.request, quantity.responses[0]
    is_outcome_mean = (
        quantity.expression.is_plain
        and not (
            quantity.expression.estimands[0].is_total or plan.is_contrast or plan.is_rate or request.slope
        )
        and (
            response.family.link == "identity"
            or (request.scale == "outcome" and plan.mean_kind == "population")
        )
        and (request.enrolled or not plan.context.rules)
    )
    has_fixed_covariates = (
        bool(request.at) if plan.is_subject_average else bool(plan.format_fixed_values([quantity]))
    )
    return (
        is_outcome_mean
        and not has_fixed_covariates
        and not (plan.is_subject_average and _is_standardized(plan, response))
        and plan.context.imputation_count == 1  # otherwise the outcomes may be imputed
        and response.table == MAIN
        and response.family.support in ("continuous", "count", "binary")
        and response.data.keys() <= {"trials", "known_sd"}
    )


def _is_standardized(plan: QuantityPlan, response: Response) -> bool:
    """Whether the means adjust for a covariate whose distribution in the data may differ between their cells.

    Subject-level covariates are taken as balanced over the times, the arms and the comparison groups.
    """
    context, varied = plan.context, plan.grid.varied.keys()
    right_sides = context.design.encoder.equations[response.name].right_sides
    mean_sides = right_sides[: response.family.count_mean_predictors(response.data)]
    columns = {
        name for side in mean_sides for node in side.iterate_variables() for name in iterate_columns(node)
    }
    for name in (columns & context.dependencies.keys()) - varied:
        columns = (columns - {name}) | set(context.dependencies[name].determinants)
    other_columns = columns - varied - {context.arm}
    if not varied <= {context.time, context.arm, *context.design.roles.groups}:
        return bool(other_columns)
    return not all(map(context.is_constant_within_subjects, other_columns - context.averaged_columns))
