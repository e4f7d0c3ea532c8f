"""The marginal likelihood of outcomes whose residuals are a vector autoregression, from sufficient statistics.

If each time has all of the outcomes or none, the residuals r are Markov over the observed times:

    -2 log p = sum_t (r_t, r_(t-h))' W_h (r_t, r_(t-h)) + log det Q_h,    W_h = [I, -A^h]' inv(Q_h) [I, -A^h],

where Q_h is the innovation covariance over the gap h. r is linear in w = (subject effects, coefficients, 1), so
the sum is a quadratic form w'Gw for each subject, and G is a fixed linear map of the elements of W. The subject
effects are then integrated out. The cost of a gradient does not depend on the length of the series.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.compiled.tape import Tape, TracedVector, sum_elements
from longwise.design import Design
from longwise.inference.density.covariance import GroupCovariance, compute_upper_cholesky, solve_upper
from longwise.inference.density.standardization import StandardizedDesign
from longwise.inference.density.tree import GroupTree, compute_series_indices, find_parent_indices
from longwise.model.processes.steps import accumulate_gaps
from longwise.model.structure import MAIN, Group

# The cross-products grow with the square of the column count. Above this, the kernel is the cheaper evaluation.
_MAX_COLUMN_COUNT = 200


@dataclass(frozen=True, eq=False)
class _ObservedSeries:
    """The observed times of one block of the process. `columns @ w` gives minus each outcome's standardised r."""

    block: tuple[int, ...]
    subject_index: IntArray  # (times,)
    gap: FloatArray  # (times,): since the previous observed time
    columns: FloatArray  # (times, columns)
    outcome_index: IntArray  # (columns,): the index in `block` of the residual that the column is part of
    w_index: IntArray  # (columns,): the element of w that the column multiplies


def find_incomplete_series(design: Design, tree: GroupTree) -> BoolArray:
    """Return whether each record is under a root that has a time with only some of a block's outcomes."""
    if not tree.levels or not (process := tree.levels[-1]).is_residual_process:
        return np.ones(len(design.records[MAIN]), bool)
    is_observed = np.zeros((len(process.labels), len(process.effects)), bool)
    for response in design.responses:
        if loading := response.predictors[0].loadings.get(process.name):
            rows, columns = np.nonzero(loading.matrix * ~np.isnan(response.y)[:, None])
            is_observed[process.level[MAIN][response.records[rows]], loading.effects[columns]] = True
    is_partial = np.any([np.diff(is_observed[:, block]).any(axis=1) for block in process.blocks], axis=0)
    root_index = compute_series_indices(tree.levels[0])[tree.levels[0].level[MAIN]]
    return np.isin(root_index, root_index[is_partial[process.level[MAIN]]])


def trace_complete_series(
    design: Design,
    tree: GroupTree,
    standardized_design: StandardizedDesign,
    coefficients: TracedVector,
    covariances: dict[str, GroupCovariance],
    is_selected: BoolArray,
) -> TracedVector | None:
    """Return the selected records' log likelihood up to a constant, or None if the model does not allow this form."""
    if not 0 < len(tree.levels) <= 2 or not tree.levels[-1].is_residual_process:
        return None
    process, subjects = tree.levels[-1], tree.levels[0] if len(tree.levels) == 2 else None
    if any(process.name not in response.predictors[0].loadings for response in design.responses):
        return None
    tape, effect_count = coefficients.tape, len(subjects.effects) if subjects else 0
    subject_count, size = len(subjects.labels) if subjects else 1, effect_count + coefficients.size + 1
    log_likelihood: Any = 0.0
    subject_terms, shared_terms = [], []
    for block in process.blocks:
        series = _collect_series(design, standardized_design, process, subjects, block, is_selected)
        if series is None:
            return None
        gaps, gap_index, gap_counts = np.unique(series.gap, return_inverse=True, return_counts=True)
        covariance = covariances[process.name].select_effects(block)
        factor, powers = covariance.compute_full_transition_table(tape, gaps)
        whitening = solve_upper(factor, np.hstack([np.eye(len(block)), -powers]))
        for diagonal in np.diag(factor):
            log_likelihood = log_likelihood - sum_elements(np.log(diagonal) * gap_counts.astype(float))
        weight_index = _record_weights(tape, whitening, len(gaps))
        subject_terms += _list_subject_terms(
            series, gap_index, weight_index, effect_count, size, subject_count
        )
        shared_terms += _list_shared_terms(series, gap_index, weight_index, effect_count, size)

    w = tape.concatenate_vectors([np.zeros(effect_count), coefficients, 1.0])
    targets, sources, weights = map(np.concatenate, zip(*shared_terms, strict=True))
    elements, element_index = np.unique(targets, return_inverse=True)
    shared_form = tape.record_linear_map(len(elements), element_index, sources, weights)
    log_likelihood -= 0.5 * sum_elements(shared_form * w.take(elements // size) * w.take(elements % size))
    if subjects is None:
        return log_likelihood
    subject_form = tape.record_linear_map(
        effect_count * size * subject_count, *map(np.concatenate, zip(*subject_terms, strict=True))
    )
    return log_likelihood + _integrate_effects(subject_form, w, covariances[subjects.name].factor)


def _collect_series(
    design: Design,
    standardized_design: StandardizedDesign,
    process: Group,
    subjects: Group | None,
    block: tuple[int, ...],
    is_selected: BoolArray,
) -> _ObservedSeries | None:
    effect_count = len(subjects.effects) if subjects else 0
    all_states, matrices, w_indices = [], [], []
    for effect in block:
        response_index, response, loading = next(
            (index, response, loading)
            for index, response in enumerate(design.responses)
            if effect in (loading := response.predictors[0].loadings[process.name]).effects
        )
        rows = np.flatnonzero(
            is_selected[response.records]
            & ~np.isnan(response.y)
            & loading.matrix[:, loading.effects == effect].any(axis=1)
        )
        states = process.level[MAIN][response.records[rows]]
        rows = rows[np.argsort(states)]
        fixed, coefficient_indices, offset = standardized_design.compute_fixed_columns(response_index, 0)
        random = standardized_design.compute_loadings(response_index, 0, subjects.name if subjects else "")
        matrix = np.column_stack([random, fixed, offset - response.y])[rows]
        w_index = np.r_[
            : random.shape[1], effect_count + coefficient_indices, effect_count + len(design.coefficients)
        ]
        is_used = matrix.any(axis=0)
        all_states.append(np.sort(states))
        matrices.append(matrix[:, is_used] / standardized_design.bases[process.name][effect, effect])
        w_indices.append(w_index[is_used])
    states, column_counts = all_states[0], [len(w_index) for w_index in w_indices]
    if not len(states) or sum(column_counts) > _MAX_COLUMN_COUNT:
        return None
    is_start = np.diff(compute_series_indices(process)[states], prepend=-1) > 0
    parent_indices = find_parent_indices(process, subjects) if subjects else None
    return _ObservedSeries(
        block,
        np.zeros_like(states) if parent_indices is None else parent_indices[states],
        np.where(is_start, np.inf, np.diff(accumulate_gaps(process.gap)[states], prepend=0)),
        np.hstack(matrices),
        np.repeat(np.arange(len(block)), column_counts),
        np.concatenate(w_indices),
    )


def _record_weights(tape: Tape, whitening: np.ndarray, gap_count: int) -> IntArray:
    """Record W = whitening' whitening, and return each element's tape index: (gaps, 2 effects, 2 effects)."""
    size = whitening.shape[1]
    tape_indices = np.empty((gap_count, size, size), np.int64)
    for a, b in zip(*np.tril_indices(size), strict=True):
        element = tape.ensure_traced(whitening[:, a] @ whitening[:, b])
        tape_indices[:, a, b] = tape_indices[:, b, a] = element.tape_indices
    return tape_indices


def _pair_with_previous(series: _ObservedSeries) -> tuple[FloatArray, IntArray, IntArray]:
    """Return the columns of (r_t, r_(t-h)), and each one's index in that vector and in w."""
    previous = np.roll(series.columns, 1, axis=0) * np.isfinite(series.gap)[:, None]
    return (
        np.hstack([series.columns, previous]),
        np.append(series.outcome_index, series.outcome_index + len(series.block)),
        np.tile(series.w_index, 2),
    )


LinearTerms = list[tuple[IntArray, IntArray, FloatArray]]  # targets, tape indices and weights


def _list_subject_terms(
    series: _ObservedSeries,
    gap_index: IntArray,
    weight_index: IntArray,
    effect_count: int,
    size: int,
    subject_count: int,
) -> LinearTerms:
    """Return the terms of the upper triangle of G's rows for the effects, as a flat (effects, size, subjects) array."""
    columns, r_index, w_index = _pair_with_previous(series)
    cell = gap_index * subject_count + series.subject_index
    order = np.argsort(cell)
    cells, starts = np.unique(cell[order], return_index=True)
    columns, (cell_gap, cell_subject) = columns[order], np.divmod(cells, subject_count)
    terms = []
    for i in np.flatnonzero(w_index < effect_count):
        products = np.add.reduceat(columns[:, i, None] * columns, starts) * (w_index >= w_index[i])
        cell_index, j = np.nonzero(products)
        targets = (w_index[i] * size + w_index[j]) * subject_count + cell_subject[cell_index]
        terms.append(
            (targets, weight_index[cell_gap[cell_index], r_index[i], r_index[j]], products[cell_index, j])
        )
    return terms


def _list_shared_terms(
    series: _ObservedSeries, gap_index: IntArray, weight_index: IntArray, effect_count: int, size: int
) -> LinearTerms:
    """Return the terms of G outside the effects' rows and columns, summed over subjects, as a flat (size, size) array."""
    columns, r_index, w_index = _pair_with_previous(series)
    is_shared = w_index >= effect_count
    columns, r_index, w_index = columns[:, is_shared], r_index[is_shared], w_index[is_shared]
    terms = []
    for gap, gap_weight_index in enumerate(weight_index):
        products = columns[gap_index == gap].T @ columns[gap_index == gap]
        i, j = np.nonzero(np.tril(products))
        weights = products[i, j] * np.where(i == j, 1, 2)
        terms.append((w_index[i] * size + w_index[j], gap_weight_index[r_index[i], r_index[j]], weights))
    return terms


def _integrate_effects(subject_form: TracedVector, w: TracedVector, factor: np.ndarray) -> Any:
    """Return the sum over subjects of log E exp(-b'Jb / 2 - g'b), for b = S e with the upper triangular `factor` S.

    With C C' = I + S'JS, each term is |inv(C) S'g|^2 / 2 - log det C.
    """
    effect_count = len(factor)
    subject_count = subject_form.size // (effect_count * w.size)
    information, gradient = np.empty(factor.shape, object), np.zeros((effect_count, 1)).astype(object)
    for a in range(effect_count):
        for b in range(a, w.size):
            element = subject_form.get_slice((a * w.size + b) * subject_count, subject_count)
            if b < effect_count:
                information[a, b] = information[b, a] = element
            else:
                gradient[a, 0] += element * w.get_slice(b)
    cholesky = compute_upper_cholesky(np.eye(effect_count) + factor.T @ information @ factor)
    whitened = solve_upper(cholesky, factor.T @ gradient)[:, 0]
    return sum(
        sum_elements(0.5 * whitened[a] * whitened[a] - np.log(cholesky[a, a] + np.zeros(subject_count)))
        for a in range(effect_count)
    )
