"""Splits structured residuals into an effect of the series and independent noise, so that they join the tree.

With R the covariance of a series' residuals, the noise has a variance c below R's smallest eigenvalue, and the
effect has the covariance R - c I. The split is exact, and a missed visit is an element that no row loads on.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import IntArray
from longwise.compiled.tape import Tape, sum_elements
from longwise.design import Design
from longwise.inference.density import covariance as covariances
from longwise.inference.density.residuals.tracing import (
    FIRST_VARIANCE_ENTRY,
    ONE_ENTRY,
    has_common_visits,
    index_covariance_entries,
    trace_covariance_entries,
)
from longwise.model.covariance.structured import StructuredResidual
from longwise.model.structure import Effect, Group, Loading, Response


@dataclass(frozen=True, eq=False, kw_only=True)
class ResidualGroup(Group):
    """The effects of one response's series. Series with the same covariance matrix share a row of the table."""

    response_index: int
    residual: StructuredResidual
    table_index: IntArray  # (levels,)
    table_strata: IntArray  # (matrices,)
    table_visits: IntArray  # (matrices, effects); -1 for padding


def add_residual_groups(design: Design) -> Design:
    """Return `design` with a `ResidualGroup` for each structured response that has values."""
    groups, responses = dict(design.groups), list(design.responses)
    for index, response in enumerate(design.responses):
        if response.residual and not np.isnan(response.y).all():
            group, responses[index] = _build_residual_group(design, response, index)
            groups[group.name] = group
    return (
        design
        if len(groups) == len(design.groups)
        else replace(design, groups=groups, responses=tuple(responses))
    )


def remove_residual_groups(design: Design) -> Design:
    """Return `design` with only the groups that have parameters and priors of their own."""
    groups = {name: group for name, group in design.groups.items() if not isinstance(group, ResidualGroup)}
    return replace(design, groups=groups)


def _build_residual_group(
    design: Design, response: Response, response_index: int
) -> tuple[ResidualGroup, Response]:
    residual, observed = response.residual, np.flatnonzero(~np.isnan(response.y))
    assert residual is not None
    row_level = np.unique(residual.row_series_index, return_inverse=True)[1]
    level_count, level = int(row_level.max()) + 1, row_level[response.records[observed]]
    visit_index = residual.visit_index[observed]
    size = int(np.bincount(level).max())
    strata = np.zeros(level_count, np.int64)
    strata[level] = residual.stratum_index[observed]
    if has_common_visits(residual, size):
        size, effect_index = len(residual.visits), visit_index
        visits = np.tile(np.arange(size), (level_count, 1))
    else:
        effect_index = pd.Series(visit_index).groupby(level).rank().to_numpy(np.int64) - 1
        visits = np.full((level_count, size), -1)
        visits[level, effect_index] = visit_index
    table, table_index = np.unique(np.column_stack([strata, visits]), axis=0, return_inverse=True)
    group = ResidualGroup(
        name=f"the residual structure of {response.name}",
        kind="group",
        effects=tuple(Effect(response.name, str(index)) for index in range(size)),
        blocks=(tuple(range(size)),),
        labels=pd.DataFrame(index=range(level_count)),
        level={name: row_level[records.row] for name, records in design.records.items()},
        columns=residual.columns,
        response_index=response_index,
        residual=residual,
        table_index=table_index.ravel(),
        table_strata=table[:, 0],
        table_visits=table[:, 1:],
    )
    indicators = np.zeros((len(response.y), size))
    indicators[observed, effect_index] = 1
    (predictor,) = response.predictors
    loadings = predictor.loadings | {group.name: Loading(indicators, np.arange(size))}
    return group, replace(response, predictors=(replace(predictor, loadings=loadings),))


def trace_residual_matrices(
    tape: Tape, group: ResidualGroup, parameters: np.ndarray, matrix_indices: IntArray
) -> np.ndarray:
    """Return R, whose elements are vectors over `matrix_indices`, which are rows of the group's table."""
    keys, indices = index_covariance_entries(
        group.residual, group.table_strata[matrix_indices], group.table_visits[matrix_indices]
    )
    # Padding gets a variance on the scale of the data, since it enters the bound on c.
    indices[indices == ONE_ENTRY] = FIRST_VARIANCE_ENTRY
    entries, size = trace_covariance_entries(tape, group.residual, parameters, keys), len(group.effects)
    covariance = np.zeros((size, size), object)
    for j, k in zip(*np.triu_indices(size), strict=True):
        covariance[j, k] = covariance[k, j] = entries.take(indices[:, j, k])
    return covariance


def trace_split(tape: Tape, group: ResidualGroup, parameters: np.ndarray) -> tuple[Any, list[Any]]:
    """Return the sd of the noise, and the group's table: the factor of R - c I by rows, then a zero transition.

    Each entry of the table is a vector over the distinct matrices R.
    """
    size, matrix_count = len(group.effects), len(group.table_strata)
    covariance = trace_residual_matrices(tape, group, parameters, np.arange(matrix_count))
    traces = covariances.compute_trace_of_inverse(
        covariances.compute_upper_cholesky(covariance), np.eye(size)
    )
    # The norm is at least every trace(inv(R)), which is at least the reciprocal of R's smallest eigenvalue.
    noise_variance = 0.9 / np.sqrt(sum_elements(traces * traces))
    for index in range(size):
        covariance[index, index] = covariance[index, index] - noise_variance
    table = [*covariances.compute_upper_cholesky(covariance).ravel(), *[0.0] * size]
    return np.sqrt(noise_variance), [entry + np.zeros(matrix_count) for entry in table]
