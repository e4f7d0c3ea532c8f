"""The default tables of association: correlations between subjects, within subjects and in total, and the ICC."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import IntArray
from longwise.errors import LimitError, ModelError
from longwise.model.parameters import ParameterValues
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariances.nesting import (
    find_shared_groups,
    get_row_groups,
    has_repeated_observations,
    is_nested,
)
from longwise.posterior.estimands.covariances.plan import CovarianceComponent, CovariancePlan
from longwise.posterior.estimands.covariances.presentation import (
    build_covariance_result,
    build_effect_correlation_result,
    describe_scales,
    stack_draws,
)
from longwise.posterior.estimands.covariances.structured import has_inseparable_residual
from longwise.posterior.estimands.results import (
    INTERVAL_DESCRIPTION,
    DerivedResult,
    compute_statistics,
    format_estimates,
    pivot_texts,
)
from longwise.spec.quantities import CovarianceSpec, parse_result_spec


def build_default_covariance_results(
    context: EstimandContext, values: ParameterValues, chain_count: int, times: Sequence[str]
) -> Iterator[DerivedResult]:
    """Yield the default tables that apply to the model.

    `times` lists the values of the time column to tabulate. It is empty if the model has no time.
    """
    design = context.design
    for build_results in (_build_outcome_correlations, _build_time_correlations, _build_icc_table):
        with suppress(ModelError, LimitError):  # Skip a default table that does not apply to this model.
            yield from build_results(context, values, chain_count, times)
    for name, group in design.groups.items():
        if any(len({group.effects[index].term for index in block}) > 1 for block in group.blocks):
            yield build_effect_correlation_result(context, name, values, chain_count)


def _build_plan(
    context: EstimandContext, component: CovarianceComponent | None, **keys: Any
) -> CovariancePlan:
    return CovariancePlan(context, parse_result_spec(CovarianceSpec, keys), "covariance", component)


def _build_outcome_correlations(
    context: EstimandContext, values: ParameterValues, chain_count: int, times: Sequence[str]
) -> Iterator[DerivedResult]:
    design = context.design
    if len(design.analysis_responses) < 2 or not (design.groups or design.correlated_residuals):
        return
    yield build_covariance_result(_build_plan(context, None), values, chain_count)
    is_repeated = any(
        has_repeated_observations(design, index, context.subject_index) for index in design.analysis_responses
    )
    # Without a subject-level effect, the total cannot be split into between- and within-subject parts.
    components: tuple[CovarianceComponent, ...] = ()
    if (
        design.subject
        and is_repeated
        and find_shared_groups(design, context.subject_index)
        and not any(has_inseparable_residual(context, response) for response in design.responses)
    ):
        components = ("between", "within")
    assumptions = ""
    for component in components:
        result = build_covariance_result(
            _build_plan(context, component, correlation=True), values, chain_count
        )
        pairs = result.table.query("outcome != outcome2")
        if (pairs["estimate"].abs() > 0).any():
            yield result
        else:
            assumptions += f" The model assumes that the outcomes are uncorrelated {component} subjects."
    total = build_covariance_result(_build_plan(context, "total", correlation=True), values, chain_count)
    yield replace(total, caption=total.caption + assumptions)


def _build_time_correlations(
    context: EstimandContext, values: ParameterValues, chain_count: int, times: Sequence[str]
) -> Iterator[DerivedResult]:
    """Yield the correlations over `times` of a single outcome that has time slopes, a latent process or a
    residual structure.

    Under random intercepts alone every such correlation equals the ICC, so nothing is yielded.
    """
    design = context.design
    if len(design.analysis_responses) == 1 and times and (residual := design.analysis_responses[0].residual):
        for stratum in residual.strata:
            title = "Correlations over time" + f", {context.get_label(residual.by)} {stratum}" * bool(
                residual.by
            )
            at = {residual.by: stratum} if residual.by else {}
            plan = _build_plan(context, "total", title=title, correlation=True, times=times, at=at)
            yield build_covariance_result(plan, values, chain_count)
    elif len(design.analysis_responses) == 1 and times and design.groups:
        keys = {"title": "Correlations over time", "correlation": True, "times": times}
        plan = _build_plan(context, "total", **keys)
        if plan.has_time_slopes or any(group.is_process for group in design.groups.values()):
            yield build_covariance_result(plan, values, chain_count)


def _list_clusters(context: EstimandContext) -> dict[str, IntArray]:
    """Return the main rows' cluster indices for the subjects, and for each group that is not nested in them."""
    design = context.design
    cluster_indices = {":".join(design.subject): context.subject_index} if design.subject else {}
    groups = get_row_groups(design).items()
    return cluster_indices | {
        name: levels for name, levels in groups if not is_nested(levels, context.subject_index)
    }


def _build_icc_table(
    context: EstimandContext, values: ParameterValues, chain_count: int, times: Sequence[str]
) -> Iterator[DerivedResult]:
    design = context.design
    if not get_row_groups(design):
        return
    plan = _build_plan(context, "total")
    if times and plan.has_time_slopes:
        plan = _build_plan(context, "total", times=times)
    labels, draws = [], []
    for name, cluster_index in _list_clusters(context).items():
        shared_groups = find_shared_groups(design, cluster_index)
        for variable, proportions in plan.compute_variance_proportions(values, shared_groups):
            response = design.responses[variable.response_key.response_index]
            if cluster_index is context.subject_index and has_inseparable_residual(context, response):
                continue
            if proportions.any() and has_repeated_observations(
                design, variable.response_key.response_index, cluster_index
            ):
                labels.append((name, response.name, variable.label))
                draws.append(proportions)
    if not draws:
        return
    fixed_values = plan.format_fixed_values()
    table = pd.DataFrame(labels, columns=["group", "outcome", "row"]).assign(at=fixed_values)
    table = table.join(
        compute_statistics(stack_draws(draws, chain_count), np.nan, imputation_count=context.imputation_count)
    )
    wide = pivot_texts(
        [table["row"].tolist()], [f"Same {name}" for name in table["group"]], format_estimates(table)
    )
    caption = (
        "The proportion of the variance that the covariates leave which is due to the effects of the column's "
        f"group and of any group that contains it{f', at {fixed_values}' * bool(fixed_values)}, as {INTERVAL_DESCRIPTION}."
        f"{describe_scales(plan)}"
    )
    yield DerivedResult("", "Intraclass correlations (ICC)", caption, table, wide)
