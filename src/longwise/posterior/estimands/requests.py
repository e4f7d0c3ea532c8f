"""Evaluation of a model file's requests, with defaults for omitted ones, and their validation before sampling."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from longwise.design import Design
from longwise.errors import LimitError, ModelError, format_suggestion
from longwise.model.imputed import list_placeholders
from longwise.model.parameters import ParameterValues, list_parameters, unflatten_values
from longwise.posterior.estimands.baseline import build_baseline_result, list_default_columns
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariances.defaults import build_default_covariance_results
from longwise.posterior.estimands.covariances.plan import CovariancePlan
from longwise.posterior.estimands.covariances.presentation import build_covariance_result
from longwise.posterior.estimands.cross_lags import CrossLagResults
from longwise.posterior.estimands.quantities.captions import WITHHELD
from longwise.posterior.estimands.quantities.comparison import (
    build_comparison_result,
    is_least_squares_comparison,
)
from longwise.posterior.estimands.quantities.defaults import (
    DefaultQuantity,
    QuantityKeys,
    list_default_quantities,
    select_times,
)
from longwise.posterior.estimands.quantities.observed_means import tabulate_observed_means
from longwise.posterior.estimands.quantities.plan import QuantityPlan
from longwise.posterior.estimands.quantities.presentation import (
    build_quantity_result,
    make_empty_table,
    require_rows,
    select_axis_column,
)
from longwise.posterior.estimands.results import DerivedResult, Priority
from longwise.posterior.estimands.survival.catalog import EventCatalog
from longwise.posterior.estimands.survival.plan import SurvivalPlan
from longwise.posterior.estimands.survival.requests import (
    build_event_results,
    build_stated_hazard_ratios,
    build_stated_survival,
    validate_event_requests,
)
from longwise.posterior.result import Posterior, PreparedModel
from longwise.spec.quantities import BaselineSpec, CovarianceSpec, QuantitySpec, parse_result_spec
from longwise.spec.survival import HazardRatioSpec, SurvivalSpec


def get_pooled_draws(posterior: Posterior) -> tuple[ParameterValues, int]:
    """Return the draws of all chains along one axis, and the number of chains."""
    chain_count, draw_count, _ = posterior.samples.values.shape
    indices = np.divmod(np.arange(chain_count * draw_count), draw_count)
    return posterior.samples.build_values(posterior.design, *indices), chain_count


def _build_stated_result(plan: QuantityPlan, values: ParameterValues, chain_count: int) -> DerivedResult:
    build_result = build_comparison_result if is_least_squares_comparison(plan) else build_quantity_result
    return build_result(plan, values, chain_count)


def build_outcome_context(posterior: Posterior, location: str) -> EstimandContext:
    if not posterior.design.responses:
        raise ModelError(f"{location}: the model has no [[outcome]]. Use hazard_ratios() or survival().")
    return EstimandContext(posterior.prepared_model).outcome_context


def compute_hazard_ratios(posterior: Posterior, **keys: Any) -> DerivedResult:
    context, request = EstimandContext(posterior.prepared_model), parse_result_spec(HazardRatioSpec, keys)
    return build_stated_hazard_ratios(context, request, *get_pooled_draws(posterior), "hazard_ratio")


def plan_survival(posterior: Posterior, keys: dict[str, Any], *, is_curve: bool = False) -> SurvivalPlan:
    catalog, request = (
        EventCatalog(EstimandContext(posterior.prepared_model)),
        parse_result_spec(SurvivalSpec, keys),
    )
    return SurvivalPlan(catalog, request, *get_pooled_draws(posterior), "survival", is_curve=is_curve)


def compute_survival(posterior: Posterior, **keys: Any) -> DerivedResult:
    return build_stated_survival(plan_survival(posterior, keys), is_curve=False)


def compute_quantity(posterior: Posterior, **keys: Any) -> DerivedResult:
    plan = QuantityPlan(
        build_outcome_context(posterior, "quantity"), parse_result_spec(QuantitySpec, keys), "quantity"
    )
    return require_rows(_build_stated_result(plan, *get_pooled_draws(posterior)), "quantity")


def compute_covariance(posterior: Posterior, **keys: Any) -> DerivedResult:
    stated_request = parse_result_spec(CovarianceSpec, keys)
    return build_covariance_result(
        CovariancePlan(
            build_outcome_context(posterior, "covariance"),
            stated_request,
            "covariance",
            stated_request.component,
        ),
        *get_pooled_draws(posterior),
    )


def prepare_cross_lag_results(posterior: Posterior) -> CrossLagResults:
    return CrossLagResults(EstimandContext(posterior.prepared_model), *get_pooled_draws(posterior))


def compute_baseline(posterior: Posterior, **keys: Any) -> DerivedResult:
    model_keys = posterior.model.baseline.model_dump() if posterior.model.baseline else {}
    return build_baseline_result(
        EstimandContext(posterior.prepared_model),
        parse_result_spec(BaselineSpec, model_keys | keys),
        "baseline",
    )


def compute_requested_results(posterior: Posterior) -> list[DerivedResult]:
    """Return the baseline table, quantities, estimands and covariances, without ids or single subjects' values."""
    context = EstimandContext(posterior.prepared_model, is_private=True)
    values, chain_count = get_pooled_draws(posterior)
    results = list(_build_baseline_results(context))
    if posterior.design.events:
        results += build_event_results(context, values, chain_count)
    if posterior.design.responses:
        results += [
            *_build_quantity_results(context.outcome_context, values, chain_count),
            *_build_estimand_results(posterior),
            *_build_covariance_results(context.outcome_context, values, chain_count),
        ]
    if any(group.has_cross_lags for group in posterior.design.groups.values()):
        results += CrossLagResults(context, values, chain_count).build_all()
    return [
        replace(result, name=_make_file_name(number, result.title), draws=None)
        for number, result in enumerate(results, 1)
    ]


def _make_file_name(number: int, title: str) -> str:
    return "-".join([f"{number:02}", *re.findall(r"[a-z0-9]+", title.lower())[:7]])[:60]


def _iterate_requests(context: EstimandContext, key: str) -> Iterator[tuple[Any, str]]:
    """Yield each request under the model's `key`, with its location for error messages."""
    for number, stated_request in enumerate(getattr(context.model, key), 1):
        yield stated_request, f"{context.model.origin}: {key} {number}"


def _build_baseline_results(context: EstimandContext) -> Iterator[DerivedResult]:
    roles = context.design.roles
    # Without any evidence of a subject column, each row is a subject.
    is_subject_known = bool(roles.subject) or "subject" not in roles.evidence
    has_default_table = (
        is_subject_known
        and (context.time or context.arm)
        and set(list_default_columns(context)) - {context.arm}
    )
    if context.model.baseline or has_default_table:
        yield build_baseline_result(
            context, context.model.baseline or BaselineSpec(), f"{context.model.origin}: baseline"
        )


def _build_quantity_results(
    context: EstimandContext, values: ParameterValues, chain_count: int
) -> Iterator[DerivedResult]:
    requests = context.model.quantity
    main_request = min(requests, key=lambda request: not request.compare, default=None)
    for stated_request, location in _iterate_requests(context, "quantity"):
        plan = QuantityPlan(context, stated_request, location)
        result = _add_observed_means(plan, _build_stated_result(plan, values, chain_count))
        yield replace(result, priority=Priority.REQUESTED) if stated_request is main_request else result
    for default in () if requests else list_default_quantities(context):
        try:
            result = _build_default_result(context, default, values, chain_count)
        except LimitError:
            caption = "This table is too large to make by default. Request a part of it with [[quantity]]."
            yield DerivedResult("", default.keys["title"], caption, make_empty_table(), pd.DataFrame())
        except ModelError:  # The table does not apply to this model.
            continue
        else:
            if (result.table["lower"] < result.table["upper"]).any() or WITHHELD in result.wide.to_numpy():
                yield replace(result, priority=default.priority)


def _add_observed_means(plan: QuantityPlan, result: DerivedResult) -> DerivedResult:
    if result.plot and (axis := select_axis_column(plan)):
        return replace(result, observed_means=tabulate_observed_means(plan, axis))
    return result


def _build_default_result(
    context: EstimandContext, default: DefaultQuantity, values: ParameterValues, chain_count: int
) -> DerivedResult:
    """Average over the subjects or, if that reference grid is too large, use the covariates' default values."""
    build_result = build_comparison_result if default.shows_levels else build_quantity_result

    def build_table(keys: QuantityKeys) -> DerivedResult:
        plan = QuantityPlan(context, parse_result_spec(QuantitySpec, keys), "quantity", is_default=True)
        return _add_observed_means(plan, build_result(plan, values, chain_count))

    try:
        return build_table(default.keys)
    except LimitError:
        return build_table(default.keys | {"over": "profile"})


def _build_estimand_results(posterior: Posterior) -> Iterator[DerivedResult]:
    if posterior.model.estimand:
        from longwise.posterior.estimands.dropout.requests import compute_requested_estimands

        yield from compute_requested_estimands(posterior)


def _build_covariance_results(
    context: EstimandContext, values: ParameterValues, chain_count: int
) -> Iterator[DerivedResult]:
    for stated_request, location in _iterate_requests(context, "covariance"):
        yield build_covariance_result(
            CovariancePlan(context, stated_request, location, stated_request.component), values, chain_count
        )
    if not context.model.covariance:
        times = (
            select_times(context, context.time)
            if context.time and context.design.roles.is_time_ordered
            else []
        )
        yield from build_default_covariance_results(context, values, chain_count, times)


def validate_requests(prepared_model: PreparedModel) -> None:
    """Raise an error for an invalid request, by evaluating each one at placeholder parameter values."""
    context = EstimandContext(prepared_model, is_private=True)
    _check_names(context)
    values = make_placeholder_values(context.design)
    if context.model.baseline:
        next(_build_baseline_results(context))
    validate_event_requests(context, values)
    if not context.design.responses and (context.model.quantity or context.model.covariance):
        raise ModelError(f"{context.model.origin}: [[quantity]] and [[covariance]] need an [[outcome]].")
    context = context.outcome_context
    for stated_request, location in _iterate_requests(context, "quantity"):
        if (plan := QuantityPlan(context, stated_request, location)).grid.contrasts:
            plan.compute_draws(values)
    for stated_request, location in _iterate_requests(context, "covariance"):
        list(
            CovariancePlan(context, stated_request, location, stated_request.component).compute_entries(
                values
            )
        )


def _check_names(context: EstimandContext) -> None:
    model, design = context.model, context.design
    for key, column in (("time", model.time), ("arm", model.arm)):
        if column is not None and not context.table.has_column(column):
            raise ModelError(f"{model.origin}: {key}: {context.table.make_missing_column_error(column)}")
        if column is not None and (
            column in (design.subject or ()) or context.get_values(column).nunique() < 2
        ):
            raise ModelError(
                f"{model.origin}: {key}: '{column}' is constant or is the subjects' id. Name another column."
            )
    process = next((group for group in design.groups.values() if group.is_process), None)
    if process and process.time != context.time:
        raise ModelError(
            f"{model.origin}: time must be '{process.time}', as in {process.name}, or be omitted."
        )
    for column in model.profile:
        context.get_default(context.require_column(column, f"{model.origin}: profile"))
    outcomes = (name for response in design.responses for name in (response.name, response.outcome))
    known_names = [
        *outcomes,
        *(event.name for event in design.events),
        *(
            coefficient.term
            for coefficient in design.coefficients
            if coefficient.outcome in design.event_encoders
        ),
        *model.units,
        *(name for columns in design.used_columns.values() for name in columns),
    ]
    known_names += [name for quantity in model.quantity for name in quantity.of]
    for name in model.labels:
        column = name.partition("[")[0]
        if name not in known_names and column not in known_names and not context.table.has_column(column):
            raise ModelError(
                f"{model.origin}: labels: there is no outcome or column '{column}'.{format_suggestion(column, known_names)}"
            )


def make_placeholder_values(design: Design) -> ParameterValues:
    flat_values = [
        0.5 * (parameter.kind in ("sd", "autocorrelation", "shape")) for parameter in list_parameters(design)
    ]
    family = tuple(
        np.array([[parameter.initial_value for parameter in response.parameters]])
        for response in design.responses
    )
    return replace(
        unflatten_values(design, np.array([flat_values])),
        family=family,
        imputed=list_placeholders(design.imputed_covariates)[None],
    )
