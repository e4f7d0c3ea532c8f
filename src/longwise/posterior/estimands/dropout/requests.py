"""The entry points: estimands from Python or from the model file, and imputed data sets."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from longwise import limits
from longwise.errors import LimitError, ModelError
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.dropout.events import read_event_rows
from longwise.posterior.estimands.dropout.plan import EstimandPlan
from longwise.posterior.estimands.dropout.presentation import build_estimand_result, list_assumptions
from longwise.posterior.estimands.dropout.refit import fit_imputation_model
from longwise.posterior.estimands.dropout.schedule import TrialSchedule
from longwise.posterior.estimands.results import DerivedResult
from longwise.posterior.result import Posterior, PreparedModel
from longwise.spec.estimands import MAX_IMPUTATIONS, EstimandSpec
from longwise.spec.quantities import parse_result_spec

_ANALYSIS_KEYS = ("contrast", "level", "imputations", "title")


def _build_plan(posterior: Posterior, keys: Mapping[str, Any], location: str) -> EstimandPlan:
    events = keys.get("events")
    is_table = hasattr(events, "columns") or isinstance(events, os.PathLike)
    spec_keys = {
        key: value for key, value in keys.items() if key != "events" or not (is_table or value is None)
    }
    request = parse_result_spec(EstimandSpec, spec_keys)
    return EstimandPlan(posterior.prepared_model, request, location, events if is_table else None)


def _evaluate_plan(posterior: Posterior, plan: EstimandPlan, *, is_private: bool) -> DerivedResult:
    plan.validate_analysis()
    imputation_model = fit_imputation_model(posterior, plan.is_excluded_row)
    notices = list(list_assumptions(plan))
    if imputation_model is not posterior and not imputation_model.converged:
        notices.append("The imputation model has not converged, so do not use these estimates.")
    with threadpool_limits(1):
        table = plan.estimate_contrasts(imputation_model)
    result = build_estimand_result(plan, table, is_private=is_private, notices=notices)
    result.table.attrs |= {"caption": result.caption, "notices": notices}
    return result


def compute_estimand(posterior: Posterior, **keys: Any) -> DerivedResult:
    return _evaluate_plan(posterior, _build_plan(posterior, keys, "estimand"), is_private=False)


def _iterate_requests(prepared_model: PreparedModel) -> Iterator[tuple[EstimandSpec, str]]:
    for number, request in enumerate(prepared_model.model.estimand, 1):
        yield request, f"{prepared_model.model.origin}: estimand {number}"


def compute_requested_estimands(posterior: Posterior) -> Iterator[DerivedResult]:
    for request, location in _iterate_requests(posterior.prepared_model):
        yield _evaluate_plan(
            posterior, EstimandPlan(posterior.prepared_model, request, location), is_private=True
        )


def prepare_estimands(prepared_model: PreparedModel) -> PreparedModel:
    """Validate each `[[estimand]]`, and replace its file of events by the rows, so that a stored fit has them."""
    model, requests = prepared_model.model, []
    for request, location in _iterate_requests(prepared_model):
        schedule = TrialSchedule(EstimandContext(prepared_model), request.compare, location)
        rows = read_event_rows(schedule, request.events, model.base_directory)
        requests.append(request.model_copy(update={"events": rows}))
        EstimandPlan(prepared_model, requests[-1], location).validate_analysis()
    return replace(prepared_model, model=model.model_copy(update={"estimand": tuple(requests)}))


def build_imputed_data(posterior: Posterior, count: int, **keys: Any) -> pd.DataFrame:
    """Return `count` stacked data sets, each with one row for each subject and visit of the outcome."""
    for key in keys.keys() & _ANALYSIS_KEYS:
        raise ModelError(
            f"imputed_data: '{key}' is a key of the analysis, and does not apply to imputed data."
        )
    count = limits.validate_integer("count", count, 1, MAX_IMPUTATIONS)
    plan = _build_plan(posterior, keys, "imputed_data")
    plan.request = request = plan.request.model_copy(update={"imputations": count})
    grid = plan.grid
    if len(request.strategy) > 1 or len(request.delta) > 1:
        raise ModelError("imputed_data: give one strategy and one delta.")
    if count * grid.y.size > limits.MAX_PREDICTED_VALUES:
        raise LimitError(
            f"imputed_data: {count * grid.y.size:,} rows exceed the limit of {limits.MAX_PREDICTED_VALUES:,}. "
            "Lower count."
        )
    is_imputed = plan.find_missing_cells(plan.is_measured_visit)
    imputation_model = fit_imputation_model(posterior, plan.is_excluded_row)
    batches = plan.iterate_imputations(imputation_model, request.strategy[0], is_imputed)
    y = np.tile(grid.y.ravel(), (count, 1))
    y[:, is_imputed.ravel()] = np.concatenate([values for _, values in batches])
    cells = np.flatnonzero(plan.is_measured_visit[grid.visit_index])
    schedule = plan.schedule
    columns = dict.fromkeys(
        [*schedule.subject_columns, schedule.time_column, schedule.arm_column, *grid.list_input_columns()]
    )
    rows = grid.frame[list(columns)].iloc[np.tile(cells, count)].reset_index(drop=True)
    rows = rows.rename(columns={name: f"{name} (data)" for name in ("imputation", "imputed")})
    rows.insert(0, "imputation", np.repeat(np.arange(1, count + 1), len(cells)))
    rows[grid.outcome], rows["imputed"] = y[:, cells].ravel(), np.tile(is_imputed.ravel()[cells], count)
    rows.attrs["notices"] = list(list_assumptions(plan))
    return rows
