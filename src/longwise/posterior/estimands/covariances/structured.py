"""The contribution of a residual structure to the covariance of an outcome at two times."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.design.encoding.scope import format_level
from longwise.errors import ModelError
from longwise.model.covariance.structured import StructuredResidual
from longwise.model.structure import Response
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariances.nesting import get_row_groups, is_nested


def list_structure_columns(context: EstimandContext) -> set[str]:
    """Return the columns on which a structured residual's variance depends."""
    residuals = [response.residual for response in context.design.responses if response.residual]
    return {residual.by for residual in residuals if residual.by} | {
        residual.time for residual in residuals if residual.sd_count > 1
    }


def has_inseparable_residual(context: EstimandContext, response: Response) -> bool:
    """Return whether a residual structure holds the variation between subjects, since no subject effect does."""
    return response.residual is not None and not any(
        name in response.predictors[0].loadings and is_nested(levels, context.subject_index)
        for name, levels in get_row_groups(context.design).items()
    )


def compute_structured_covariance(
    context: EstimandContext,
    residual: StructuredResidual,
    parameters: FloatArray,
    profile: Mapping[str, Any],
    times: Sequence[Any],
    location: str,
) -> FloatArray:
    """Return the draws of the residuals' covariance at two `times`, in the stratum of `profile`.

    A time of None is that of `profile`.
    """
    if residual.time != context.time and times[0] != times[1]:
        raise ModelError(
            f"{location}: the residual structure is over {residual.time}, and not over {context.time}."
        )
    visits = [
        profile[residual.time] if time is None or residual.time != context.time else time for time in times
    ]
    stratum_index = (
        _find_level(residual.strata, residual.by, profile[residual.by], location) if residual.by else 0
    )
    if residual.sd_count == 1 and visits[0] == visits[1]:
        visit_indices = [0, 0]
    elif (
        residual.sd_count == 1
        and residual.structure.can_extrapolate
        and _has_numeric_times(residual, context)
    ):
        gap = float(np.ptp(context.convert_to_numbers(residual.time, visits)))
        if residual.structure.spacing == "steps" and gap % residual.step:
            raise ModelError(f"{location}: the time difference must be a multiple of {residual.step:g}.")
        residual, visit_indices = replace(residual, times=np.array([0, gap])), [0, 1]
    else:
        visit_indices = [_find_level(residual.visits, residual.time, visit, location) for visit in visits]
    return residual.compute_covariance(parameters, np.array(visit_indices), stratum_index)[..., 0, 1]


def _has_numeric_times(residual: StructuredResidual, context: EstimandContext) -> bool:
    """Return whether `residual.times` holds the column's values, rather than the codes of a factor."""
    terms = (equation.residual for equation in context.design.encoder.equations.values())
    is_factor_call = any(
        term and term.time == residual.time and term.visit_node.kind == "call" for term in terms
    )
    return not is_factor_call and context.get_values(residual.time).dtype != "category"


def _find_level(levels: tuple[str, ...], column: str, value: Any, location: str) -> int:
    if (label := format_level(value)) not in levels:
        raise ModelError(
            f"{location}: the residual structure has no parameters at {column} = {label}. "
            f"Set {column} to one of {', '.join(levels[:12])}."
        )
    return levels.index(label)
