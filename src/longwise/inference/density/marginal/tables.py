"""Records the filter's initial covariance, innovation covariances and transitions on the tape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.compiled.tape import Tape, TracedVector
from longwise.inference.density.covariance import compute_gram_matrix
from longwise.inference.density.marginal.series import ObservationSeries, StateComponent
from longwise.inference.density.parameters import TracedModel
from longwise.inference.density.residuals.split import ResidualGroup, trace_residual_matrices
from longwise.inference.density.transitions import compute_matrix_powers


class FilterTables(NamedTuple):
    """The tables and the column ranges of `FilterLikelihood`."""

    initial: TracedVector
    innovation: TracedVector
    transition: TracedVector
    column_starts: IntArray
    column_stops: IntArray


def trace_filter_tables(tape: Tape, series: ObservationSeries, model: TracedModel) -> FilterTables:
    initial, innovations, transitions, column_ranges = [], [], [], list[tuple[int, int]]()
    for index, component in enumerate(series.components):
        initial.append(_trace_covariance(tape, component, model, series.initial_rows[:, index, 1]))
        if index < series.static_count:
            continue
        gaps, matrix_indices = series.transition_rows[:, index].T
        covariance = _trace_covariance(tape, component, model, matrix_indices)
        transition = _trace_transition(tape, component, model, gaps)
        innovations.append(covariance - transition @ covariance @ transition.T)
        transitions.append(transition)
        block_size = component.size if component.group and component.group.has_cross_lags else 1
        for start in range(len(column_ranges), len(column_ranges) + component.size, block_size):
            column_ranges += [(start, start + block_size)] * block_size
    row_count = len(series.transition_rows)
    return FilterTables(
        _record_table(tape, initial, len(series.initial_rows), is_symmetric=True),
        _record_table(tape, innovations, row_count, is_symmetric=True),
        _record_table(tape, transitions, row_count, is_symmetric=False),
        *np.array(column_ranges, np.int64).reshape(-1, 2).T,
    )


def _trace_covariance(
    tape: Tape, component: StateComponent, model: TracedModel, matrix_indices: FloatArray
) -> np.ndarray:
    group = component.group
    if group is None:
        return compute_gram_matrix(model.residual_factors[component.residual_set_index])
    if isinstance(group, ResidualGroup):
        parameters = model.family_parameters[group.response_index]
        return trace_residual_matrices(tape, group, parameters, matrix_indices.astype(np.int64))
    covariance = model.groups[group.name]
    # A process's factor is NaN if its parameters give no stationary covariance, which the filter need not notice.
    return compute_gram_matrix(covariance.factor) if group.is_process else covariance.covariance


def _trace_transition(
    tape: Tape, component: StateComponent, model: TracedModel, gaps: FloatArray
) -> np.ndarray:
    """Return the transition matrix, whose elements are vectors over `gaps`."""
    group = component.group
    if group and group.has_cross_lags:
        return compute_matrix_powers(tape, model.groups[group.name].transition, gaps)
    transition, is_step = np.zeros((component.size,) * 2).astype(object), np.isfinite(gaps) & (gaps > 0)
    diagonal: Sequence[Any] = [0.0] * component.size
    if group and group.is_process:
        steps = tape.ensure_traced(np.where(is_step, gaps, 1))
        diagonal = [
            element * is_step for element in model.groups[group.name].compute_diagonal_transition(steps)
        ]
    for index, element in enumerate(diagonal):
        transition[index, index] = tape.ensure_traced(gaps == 0) + element
    return transition


def _record_table(
    tape: Tape, blocks: list[np.ndarray], row_count: int, *, is_symmetric: bool
) -> TracedVector:
    """Return the entries of the block-diagonal matrix of `blocks` by rows, each as a vector of `row_count` values."""
    size, start = sum(map(len, blocks)), 0
    tape_indices = np.full((size, size, row_count), tape.ensure_traced(0.0).start)
    for block in blocks:
        for (i, j), element in np.ndenumerate(block):
            tape_indices[start + i, start + j] = tape.ensure_traced(element).tape_indices
        start += len(block)
    return tape.record_gather((tape_indices[np.tril_indices(size)] if is_symmetric else tape_indices).ravel())
