"""A Kalman filter that takes one observation at a time, and its reverse-mode derivative.

Each SIMD lane has one recursion for the state's covariance P. It has `replicate_count` recursions for the state's
mean a, on data whose cross-products sum to those of the lane's `count` series. With B = 2 Pbar, an observation r with
the loadings z and the noise variance h gives

    forward   f = z'Pz + h;  k = Pz / f;  w = (r - z'a) / f;  a += k f w;  P -= f k k'
              log likelihood -= (count log f + sum f w^2) / 2
    reverse   u = w - k'abar = -rbar;  s = sum w abar;  g = s - Bk;  c = sum w^2 - count / f - k'(s + g) = 2 hbar
              abar += z u;  B += z g' + g z' + c z z'

and a transition gives

    forward   a = T a;  P = T P T' + Q
    reverse   Qbar = B / 2;  Tbar = sum abar a' + B T P;  abar = T'abar;  B = T'BT

Only the lower triangles of P and B are stored. No covariance is inverted, so h or a variance may be 0.
"""

import math

from longwise.compiled.cache import CompiledFunction, inlined, kernel
from longwise.compiled.elementary import log
from longwise.compiled.matrices import (
    GATHER_INDICES_SIZE,
    as_matrix,
    dot,
    gather_indexed,
    get_column,
    scatter_add_indexed,
)
from longwise.compiled.memory import IntPointer, Pointer, Struct, VectorPointer, call_indirect
from longwise.compiled.simd import reduce_sum, select_less, splat, widen
from longwise.inference.density.kernel.structs import KernelWorker

# The words of a step. ACTIVE_SIZE is the number of leading state elements that this or a later step depends on.
# TRANSITION is the index of the table row's gather indices, or 0 if no transition precedes the observation.
ACTIVE_SIZE, TRANSITION, NOISE_INDEX, LOADING_START, TERM_START, DATA_START, HISTORY_START = range(7)
WORDS_PER_STEP = 7
_STEPS_PER_LOGARITHM = 4


class FilterBlock(Struct):
    """`LANE_COUNT` patterns, whose observations are aligned in steps."""

    step_count: int
    replicate_count: int
    steps: IntPointer  # (step_count + 1, WORDS_PER_STEP); the last row ends the ranges
    loading_elements: IntPointer  # the state element of each loading
    term_coefficients: IntPointer  # each covariate's index among the kernel's parameters
    table_rows: IntPointer  # gather indices: of the initial covariance, and then of each transition
    # The count. Then, for each step: 1 unless it is padding, the loadings, and each replicate's y and covariates.
    data: VectorPointer


class FilterLikelihood(Struct):
    """Each table is a sequence of entries among the kernel's parameters, and an entry is a vector over its rows."""

    blocks: Pointer[FilterBlock]
    state_size: int
    static_size: int  # the leading state elements, which no transition changes
    # For each other element: the range of the nonzero columns in its row of T. The ranges form diagonal blocks.
    column_starts: IntPointer
    column_stops: IntPointer
    initial_offset: int  # the lower triangle of the initial P, by rows
    initial_row_count: int
    innovation_offset: int  # the lower triangle of Q, by rows
    transition_offset: int  # all of T, by rows
    transition_row_count: int
    # Function addresses, or 0 if the state is static, so that such a model does not compile them.
    run_transition: int
    reverse_transition: int


def compute_work_size(state_size: int, replicate_count: int) -> int:
    """Return the number of SIMD vectors of scratch memory before the history."""
    return state_size * (4 * state_size + 2 + replicate_count)


@kernel
def _apply_congruence(
    model: FilterLikelihood,
    scratch: VectorPointer,
    transition_memory: VectorPointer,
    row_memory: VectorPointer,
) -> None:
    """Replace the first matrix M of `scratch` by T M T'.

    The dynamic elements' rows of M are written to `row_memory`, and those of M T' to the second matrix.
    """
    size, first = model.state_size, model.static_size
    matrix, product = as_matrix(scratch, size), as_matrix(scratch + size * size, size)
    transition, rows = as_matrix(transition_memory, size - first), as_matrix(row_memory, size)
    starts, stops = model.column_starts, model.column_stops
    for i in range(size - first):
        for j in range(size):
            rows[i, j] = product[i, j] = matrix[max(first + i, j), min(first + i, j)]
        for j in range(size - first):
            product[i, first + j] = dot(rows[i] + first, transition[j], starts[j], stops[j])
    for i in range(size - first):
        for j in range(first + i + 1):
            matrix[first + i, j] = dot(transition[i], get_column(product, j), starts[i], stops[i])


@inlined
def _add_table_entries(
    model: FilterLikelihood, worker: KernelWorker, first: int, offset: int, row_count: int, rows: IntPointer
) -> None:
    """Add a table's covariance to that of the state elements from `first` on."""
    covariance, entries = as_matrix(worker.scratch, model.state_size), worker.parameters + offset
    for i in range(first, model.state_size):
        for j in range(first, i + 1):
            covariance[i, j] += gather_indexed(entries, rows)
            entries = entries + row_count


@inlined
def _reverse_table_entries(
    model: FilterLikelihood, worker: KernelWorker, first: int, offset: int, row_count: int, rows: IntPointer
) -> None:
    covariance_bar, entries_bar = as_matrix(worker.scratch, model.state_size), worker.parameters_bar + offset
    for i in range(first, model.state_size):
        for j in range(first, i + 1):
            scatter_add_indexed(entries_bar, rows, covariance_bar[i, j] * (0.5 if i == j else 1.0))
            entries_bar = entries_bar + row_count


@CompiledFunction
def run_transition(
    model: FilterLikelihood,
    worker: KernelWorker,
    replicate_count: int,
    rows: IntPointer,
    history: VectorPointer,
) -> float:
    """Write T, the dynamic rows of the previous P, and the previous dynamic means to `history`."""
    size, first, row_count = model.state_size, model.static_size, model.transition_row_count
    dynamic_size, starts, stops = size - first, model.column_starts, model.column_stops
    transition, entries = as_matrix(history, dynamic_size), worker.parameters + model.transition_offset
    for i in range(dynamic_size):
        for j in range(starts[i], stops[i]):
            transition[i, j] = gather_indexed(entries + (i * dynamic_size + j) * row_count, rows)
    _apply_congruence(model, worker.scratch, history, history + dynamic_size * dynamic_size)
    _add_table_entries(model, worker, first, model.innovation_offset, row_count, rows)
    for replicate in range(replicate_count):
        mean = worker.scratch + (size * (4 * size + 2 + replicate) + first)
        previous_mean = history + dynamic_size * (dynamic_size + size + replicate)
        for i in range(dynamic_size):
            previous_mean[i] = mean[i]
        for i in range(dynamic_size):
            mean[i] = dot(transition[i], previous_mean, starts[i], stops[i])
    return 0.0


@CompiledFunction
def reverse_transition(
    model: FilterLikelihood,
    worker: KernelWorker,
    replicate_count: int,
    rows: IntPointer,
    history: VectorPointer,
) -> float:
    size, first, row_count = model.state_size, model.static_size, model.transition_row_count
    dynamic_size, starts, stops, scratch = (
        size - first,
        model.column_starts,
        model.column_stops,
        worker.scratch,
    )
    transition, transposed = (
        as_matrix(history, dynamic_size),
        as_matrix(scratch + 2 * size * size, dynamic_size),
    )
    for i in range(dynamic_size):
        for j in range(starts[i], stops[i]):
            transposed[j, i] = transition[i, j]
    _reverse_table_entries(model, worker, first, model.innovation_offset, row_count, rows)
    _apply_congruence(model, scratch, transposed[0], scratch + 3 * size * size)
    product, previous_rows = as_matrix(scratch + size * size, size), as_matrix(transition[dynamic_size], size)
    means_bar = as_matrix(scratch + (size * (4 * size + 2) + first), size)
    previous_means = as_matrix(previous_rows[dynamic_size], dynamic_size)
    for i in range(dynamic_size):
        for j in range(starts[i], stops[i]):
            scatter_add_indexed(
                worker.parameters_bar + (model.transition_offset + (i * dynamic_size + j) * row_count),
                rows,
                dot(product[i], previous_rows[j], 0, size)
                + dot(get_column(means_bar, i), get_column(previous_means, j), 0, replicate_count),
            )
    for replicate in range(replicate_count):
        for i in range(dynamic_size):
            product[0, i] = means_bar[replicate, i]
        for i in range(dynamic_size):
            means_bar[replicate, i] = dot(transposed[i], product[0], starts[i], stops[i])
    return 0.0


@inlined
def _run_filter(model: FilterLikelihood, block: FilterBlock, worker: KernelWorker) -> float:
    """Return the log likelihood. Each step's history is k, 1 / f, each replicate's w, and then its transition's."""
    size, replicate_count, parameters = model.state_size, block.replicate_count, worker.parameters
    covariance, cross_covariance = as_matrix(worker.scratch, size), worker.scratch + 4 * size * size
    means, zero = as_matrix(cross_covariance + 2 * size, size), 0.0 * block.data[0]
    log_determinant, determinant, sum_of_squares = widen(zero), widen(splat(1.0)), widen(zero)
    _add_table_entries(model, worker, 0, model.initial_offset, model.initial_row_count, block.table_rows)
    for step_index in range(block.step_count):
        step = block.steps + step_index * WORDS_PER_STEP
        next_step, data = step + WORDS_PER_STEP, block.data + step[DATA_START]
        gain, next_size = worker.scratch + step[HISTORY_START], next_step[ACTIVE_SIZE]
        if step[TRANSITION]:
            rows = block.table_rows + step[TRANSITION] * GATHER_INDICES_SIZE
            call_indirect(
                model.run_transition,
                model,
                worker,
                replicate_count,
                rows,
                gain + (size + 1 + replicate_count),
            )
        loadings, elements = data + 1, block.loading_elements + step[LOADING_START]
        loading_count = next_step[LOADING_START] - step[LOADING_START]
        for i in range(step[ACTIVE_SIZE]):
            total = zero
            for k in range(loading_count):
                total += loadings[k] * covariance[max(i, elements[k]), min(i, elements[k])]
            cross_covariance[i] = total
        variance = (1.0 - data[0]) + data[0] * parameters[step[NOISE_INDEX]]
        for k in range(loading_count):
            variance += loadings[k] * cross_covariance[elements[k]]
        gain[size] = precision = 1.0 / select_less(variance, 0.0, math.nan, variance)
        determinant *= widen(variance)
        if (step_index + 1) % _STEPS_PER_LOGARITHM == 0 or step_index + 1 == block.step_count:
            log_determinant, determinant = log_determinant + log(determinant), widen(splat(1.0))
        for i in range(next_size):
            element = cross_covariance[i]
            gain[i] = element * precision
            for j in range(i + 1):
                covariance[i, j] -= element * gain[j]
        coefficients = block.term_coefficients + step[TERM_START]
        term_count = next_step[TERM_START] - step[TERM_START]
        for replicate in range(replicate_count):
            row, mean = loadings + (loading_count + replicate * (1 + term_count)), means[replicate]
            residual = row[0]
            for k in range(term_count):
                residual -= row[1 + k] * parameters[coefficients[k]]
            for k in range(loading_count):
                residual -= loadings[k] * mean[elements[k]]
            gain[size + 1 + replicate] = weighted = residual * precision
            sum_of_squares += widen(residual * weighted)
            for i in range(next_size):
                mean[i] += gain[i] * residual
    return -0.5 * reduce_sum(sum_of_squares + widen(block.data[0]) * log_determinant)


@inlined
def _reverse_filter(model: FilterLikelihood, block: FilterBlock, worker: KernelWorker) -> None:
    size, replicate_count, lanewise_bar = (
        model.state_size,
        block.replicate_count,
        worker.lanewise_parameters_bar,
    )
    covariance_bar, direction = as_matrix(worker.scratch, size), worker.scratch + 4 * size * size
    means_bar = as_matrix(direction + 2 * size, size)
    for step_index in range(block.step_count - 1, -1, -1):
        step = block.steps + step_index * WORDS_PER_STEP
        next_step, data = step + WORDS_PER_STEP, block.data + step[DATA_START]
        gain, next_size = worker.scratch + step[HISTORY_START], next_step[ACTIVE_SIZE]
        loadings, elements = data + 1, block.loading_elements + step[LOADING_START]
        loading_count, weighted = next_step[LOADING_START] - step[LOADING_START], gain + (size + 1)
        variance_bar = dot(weighted, weighted, 0, replicate_count) - block.data[0] * gain[size]
        for i in range(next_size):
            total = dot(weighted, get_column(means_bar, i), 0, replicate_count)
            direction[i] = element = total - (
                dot(covariance_bar[i], gain, 0, i) + dot(get_column(covariance_bar, i), gain, i, next_size)
            )
            variance_bar -= gain[i] * (total + element)
        for i in range(next_size, step[ACTIVE_SIZE]):
            direction[i] = 0.0
        variance_bar = 0.5 * variance_bar
        lanewise_bar[step[NOISE_INDEX]] += widen(data[0] * variance_bar)
        for k in range(loading_count):
            direction[elements[k]] += loadings[k] * variance_bar
        for k in range(loading_count):
            j, loading = elements[k], loadings[k]
            covariance_bar[j, j] += loading * direction[j]
            for i in range(step[ACTIVE_SIZE]):
                covariance_bar[max(i, j), min(i, j)] += loading * direction[i]
        coefficients = block.term_coefficients + step[TERM_START]
        term_count = next_step[TERM_START] - step[TERM_START]
        for replicate in range(replicate_count):
            row, mean_bar = loadings + (loading_count + replicate * (1 + term_count)), means_bar[replicate]
            predictor_bar = weighted[replicate] - dot(gain, mean_bar, 0, next_size)
            for k in range(term_count):
                lanewise_bar[coefficients[k]] += widen(row[1 + k] * predictor_bar)
            for k in range(loading_count):
                mean_bar[elements[k]] += loadings[k] * predictor_bar
        if step[TRANSITION]:
            rows = block.table_rows + step[TRANSITION] * GATHER_INDICES_SIZE
            call_indirect(
                model.reverse_transition, model, worker, replicate_count, rows, weighted + replicate_count
            )
    _reverse_table_entries(model, worker, 0, model.initial_offset, model.initial_row_count, block.table_rows)


@inlined
def _clear_state(size: int, replicate_count: int, scratch: VectorPointer) -> None:
    for i in range(size):
        for j in range(i + 1):
            scratch[i * size + j] = 0.0
    for i in range(size * replicate_count):
        scratch[size * (4 * size + 2) + i] = 0.0


@CompiledFunction
def add_filter_likelihood(model: FilterLikelihood, worker: KernelWorker, tile: int) -> float:
    """Return the log likelihood of block `tile`, and accumulate its gradient."""
    block = model.blocks[tile]
    _clear_state(model.state_size, block.replicate_count, worker.scratch)
    log_likelihood = _run_filter(model, block, worker)
    _clear_state(model.state_size, block.replicate_count, worker.scratch)
    _reverse_filter(model, block, worker)
    return log_likelihood
