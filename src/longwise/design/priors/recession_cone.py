"""The cone of directions d with `inequalities @ d >= 0` and `equalities @ d == 0`.

For a likelihood this is its recession cone: the directions in which it never decreases (Geyer, 2009). An
inequality that is strict somewhere in the cone belongs to a separated observation. Newton's method first
proves most inequalities tight, usually all of them, and a linear programme decides the rest.
"""

from typing import NamedTuple

import numpy as np

from longwise.arrays import BoolArray, FloatArray

_RANK_TOLERANCE = 1e-11  # relative, on the singular values of the column-scaled matrix
_TOLERANCE = 1e-6  # in whitened coordinates; 10 times the feasibility tolerance of HiGHS
_MIN_WEIGHT = 1e-8  # relative; a row with less weight is lost in the rounding of the Hessian
_FULL_NEWTON_STEPS, _MAX_NEWTON_STEPS = 10, 30
_MIN_CONSTRAINT_BATCH = 200


class RecessionCone(NamedTuple):
    is_strict: BoolArray  # for each inequality
    # A generic point of the cone's relative interior: every linear function that varies on the cone is
    # nonzero there. It is 0 if the cone is {0}.
    direction: FloatArray


def find_recession_cone(inequalities: FloatArray, equalities: FloatArray) -> RecessionCone:
    """Both matrices have one row for each constraint and one column for each parameter."""
    rng = np.random.default_rng(0)
    magnitudes = np.maximum(*(np.abs(rows).max(axis=0, initial=0) for rows in (inequalities, equalities)))
    magnitudes[magnitudes == 0] = 1
    rows, equalities = inequalities / magnitudes, _compute_triangular_factor(equalities / magnitudes)
    row_hashes = rows @ rng.uniform(1, 2, len(magnitudes))
    _, unique_indices, inverse_indices = np.unique(row_hashes, return_index=True, return_inverse=True)
    rows = rows[unique_indices]

    whitening, unconstrained = _compute_whitening(np.vstack([rows, equalities]))
    rows = rows @ whitening
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.finfo(float).tiny)
    basis = _compute_null_space(equalities @ whitening)
    basis = basis @ _compute_null_space(rows[_find_provably_tight_rows(rows @ basis)] @ basis)
    is_strict, interior = _find_strict_rows(rows @ basis)

    direction = np.zeros(len(basis))
    if is_strict.any():
        span = basis @ _compute_null_space(rows[~is_strict] @ basis)
        direction = span @ (span.T @ (basis @ interior))
        perturbation = span @ rng.normal(size=span.shape[1])
        relative_change = np.abs(rows[is_strict] @ perturbation) / (rows[is_strict] @ direction)
        direction += perturbation * 0.5 / relative_change.max()
    direction = whitening @ direction
    direction += unconstrained @ rng.normal(size=unconstrained.shape[1]) * (np.abs(direction).max() or 1)
    direction[np.abs(direction) < 1e-9 * np.abs(direction).max()] = 0
    return RecessionCone(is_strict[inverse_indices], direction / magnitudes)


def _compute_triangular_factor(matrix: FloatArray) -> FloatArray:
    """Return a square R with R'R = matrix'matrix."""
    return np.linalg.qr(np.vstack([matrix, np.zeros((matrix.shape[1],) * 2)]), mode="r")


def _compute_whitening(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return W such that `matrix @ W` has orthonormal columns, and a basis of the null space of `matrix`."""
    _, singular_values, vectors = np.linalg.svd(_compute_triangular_factor(matrix))
    is_nonzero = singular_values > _RANK_TOLERANCE * singular_values.max()
    return vectors[is_nonzero].T / singular_values[is_nonzero], vectors[~is_nonzero].T


def _compute_null_space(matrix: FloatArray) -> FloatArray:
    _, singular_values, vectors = np.linalg.svd(_compute_triangular_factor(matrix))
    return vectors[singular_values < _TOLERANCE].T


def _find_provably_tight_rows(rows: FloatArray) -> BoolArray:
    """Return a mask of rows that have a positive combination equal to 0, so that none can be strict.

    For the loss sum(exp(-rows @ d)) with terms w and Newton step s, the weights w (1 - rows @ s) combine the
    rows to 0. Rows whose weight does not become positive are dropped, and left to the linear programme.
    """
    indices, margins = np.arange(len(rows)), np.zeros(len(rows))
    is_tight = np.zeros(len(rows), bool)
    for iteration in range(_MAX_NEWTON_STEPS):
        if not len(indices):
            break
        weights = np.exp(margins.min() - margins)
        hessian = rows.T @ (weights[:, None] * rows)
        steps = rows @ np.linalg.lstsq(hessian, weights @ rows, rcond=1e-14)[0]
        is_negligible, is_diverging = weights < _MIN_WEIGHT, steps > 0.5
        if not (is_negligible | is_diverging).any():
            is_tight[indices] = True
            break
        margins += steps / max(1, -steps.min())
        retained = ~(is_negligible | (is_diverging & (iteration >= _FULL_NEWTON_STEPS)))
        if not retained.all():
            rows, indices, margins = rows[retained], indices[retained], margins[retained]
    return is_tight


def _find_strict_rows(rows: FloatArray) -> tuple[BoolArray, FloatArray]:
    """Return the largest set of rows that one d with `rows @ d >= 0` makes positive, and that d."""
    norms = np.linalg.norm(rows, axis=1)
    is_undecided = norms > _TOLERANCE
    rows = rows / np.maximum(norms, _TOLERANCE)[:, None]
    is_strict, interior = np.zeros(len(rows), bool), np.zeros(rows.shape[1])
    while is_undecided.any():
        direction = _maximize_total_margin(rows[is_undecided], rows[is_undecided | is_strict])
        is_positive = is_undecided & (rows @ direction > _TOLERANCE)
        if not is_positive.any():
            break
        is_strict |= is_positive
        is_undecided &= ~is_positive
        interior += direction
    return is_strict, interior


def _maximize_total_margin(objective_rows: FloatArray, constraint_rows: FloatArray) -> FloatArray:
    """Maximise sum(objective_rows @ d) subject to `constraint_rows @ d >= 0` and |d| <= 1 (Konis, 2007).

    Only the most violated constraints are added in each round, so the programme stays small.
    """
    from scipy.optimize import linprog  # slow to import, and most designs never need it

    cost = -objective_rows.mean(axis=0)
    batch_size = max(_MIN_CONSTRAINT_BATCH, 2 * len(cost))
    is_active = np.zeros(len(constraint_rows), bool)
    while True:
        active_rows = constraint_rows[is_active]
        direction = linprog(cost, A_ub=-active_rows, b_ub=np.zeros(len(active_rows)), bounds=(-1, 1)).x
        margins = np.where(is_active, 0, constraint_rows @ direction)
        violated = np.flatnonzero(margins < -_TOLERANCE / 1000)
        if not len(violated):
            return direction
        is_active[violated[np.argsort(margins[violated])[:batch_size]]] = True
