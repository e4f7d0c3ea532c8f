"""Evaluates `[[hazard_ratio]]` and `[[survival]]` requests, with defaults for omitted ones."""

from collections.abc import Iterator
from dataclasses import replace

from longwise.errors import LimitError, ModelError
from longwise.model.parameters import ParameterValues
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.results import DerivedResult, Priority
from longwise.posterior.estimands.survival.catalog import EventCatalog
from longwise.posterior.estimands.survival.hazard_ratios import build_hazard_ratio_result
from longwise.posterior.estimands.survival.plan import SurvivalPlan
from longwise.posterior.estimands.survival.presentation import build_survival_result
from longwise.spec.survival import HazardRatioSpec, SurvivalSpec


def build_stated_hazard_ratios(
    context: EstimandContext,
    request: HazardRatioSpec,
    values: ParameterValues,
    chain_count: int,
    location: str,
) -> DerivedResult:
    result = build_hazard_ratio_result(
        EventCatalog(context, location), request, values, chain_count, location
    )
    if result is None:
        raise ModelError(f"{location}: the events have no covariate or association with a hazard ratio.")
    return result


def build_stated_survival(plan: SurvivalPlan, *, is_curve: bool) -> DerivedResult:
    """Without stated times, the table has round times, and with `is_curve` further ones between them."""
    request, times = plan.request, plan.curve_times if is_curve else plan.table_times
    if request.measure == "restricted_mean" and not request.times:
        times = times[-1:]
    return build_survival_result(plan, plan.names, request.measure, times, mediation=request.mediation)


def validate_event_requests(context: EstimandContext, values: ParameterValues) -> None:
    """Raise an error for an invalid request. `values` is one draw of placeholders."""
    model = context.model
    for number, request in enumerate(model.hazard_ratio, 1):
        build_stated_hazard_ratios(context, request, values, 1, f"{model.origin}: hazard_ratio {number}")
    for number, survival_request in enumerate(model.survival, 1):
        location = f"{model.origin}: survival {number}"
        SurvivalPlan(EventCatalog(context, location), survival_request, values, 1, location)


def _build_default_results(plan: SurvivalPlan) -> Iterator[DerivedResult]:
    catalog, last_time = plan.catalog, plan.table_times[-1:]
    measures = {name: catalog.get_default_measure(name) for name in plan.names}
    for measure in dict.fromkeys(measures.values()):
        names = [name for name in plan.names if measures[name] == measure]
        yield build_survival_result(plan, names, measure, plan.curve_times)
    if all(catalog.equations[name].event.dropout for name in plan.names):
        return
    if names := [name for name in plan.names if measures[name] != "count"]:
        yield build_survival_result(plan, names, "restricted_mean", last_time)
    if names := plan.list_mediated_events():
        yield build_survival_result(plan, names, "hazard_ratio", plan.table_times, mediation=True)
        yield replace(build_survival_result(plan, names, None, last_time, mediation=True), findings=())


def build_event_results(
    context: EstimandContext, values: ParameterValues, chain_count: int
) -> Iterator[DerivedResult]:
    """Yield the requested results or the defaults. Those of dropout alone support the outcomes' results."""
    model, catalog = context.model, EventCatalog(context, f"{context.model.origin}: survival")
    is_dropout = {name: equation.event.dropout for name, equation in catalog.equations.items()}
    for number, request in enumerate(model.hazard_ratio, 1):
        location = f"{model.origin}: hazard_ratio {number}"
        result = build_stated_hazard_ratios(context, request, values, chain_count, location)
        yield replace(result, priority=Priority.REQUESTED)
    if not model.hazard_ratio:
        try:
            default = build_hazard_ratio_result(
                catalog, HazardRatioSpec(), values, chain_count, "hazard_ratio"
            )
        except LimitError:
            default = None
        if default:
            priority = Priority.SUPPORTING if all(is_dropout.values()) else Priority.EVENT
            yield replace(default, priority=priority)
    for number, survival_request in enumerate(model.survival, 1):
        plan = SurvivalPlan(
            catalog, survival_request, values, chain_count, f"{model.origin}: survival {number}"
        )
        yield replace(build_stated_survival(plan, is_curve=True), priority=Priority.REQUESTED)
    for has_dropout, priority in (
        () if model.survival else ((False, Priority.EVENT), (True, Priority.SUPPORTING))
    ):
        if names := tuple(name for name in is_dropout if is_dropout[name] == has_dropout):
            plan = SurvivalPlan(catalog, SurvivalSpec(of=names), values, chain_count, "survival")
            yield from (replace(result, priority=priority) for result in _build_default_results(plan))
