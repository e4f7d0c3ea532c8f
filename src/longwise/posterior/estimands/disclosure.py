"""Disclosure control: estimates that one subject's data determine.

An example is the mean of an arm at a visit that only one of its subjects attended.
"""

from collections.abc import Iterator

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray, compute_r_factor
from longwise.design import Design
from longwise.model.parameters import list_parameters

_TOLERANCE = 1e-7
_MAX_UNSCREENED_ENTRIES = 1 << 21  # The SVD of a design matrix takes five times its memory.
_SCREENING_LEVERAGE = 0.99  # Its distance from 1 far exceeds the rounding error of `_approximate_leverages`.


def find_single_subject_shift(design: Design, subject_index: IntArray) -> tuple[FloatArray, tuple[int, ...]]:
    """Return a parameter shift that changes fitted values only at leverage 1, and the subjects whose values change.

    An estimate that changes under the shift depends on one of those subjects alone. `subject_index` has one
    entry per main row.
    """
    all_parameters, rng = list_parameters(design), np.random.default_rng(0)
    shift, subject_indices = np.zeros(len(all_parameters)), set[int]()
    for response in design.responses if subject_index.any() else ():
        is_observed = ~np.isnan(response.y) | (response.remainder >= 0)
        row_subjects = subject_index[design.records[response.table].row[response.records[is_observed]]]
        scale = np.nanstd(response.y) if response.family.link == "identity" else 0.5
        for predictor in response.predictors:
            design_matrix = predictor.matrix[is_observed]
            if predictor.centre is not None:  # A common shift of the cutpoints acts as an intercept.
                design_matrix = np.column_stack(
                    [design_matrix + predictor.centre[:-1], -np.ones(len(design_matrix))]
                )
            # The weights are unequal so that the shift does not cancel in a contrast between two such subjects.
            change = sum(
                (
                    rng.uniform(1, 2) * direction
                    for direction in find_single_subject_directions(design_matrix, row_subjects)
                ),
                np.zeros(design_matrix.shape[1]),
            )
            predictor_change = np.abs(design_matrix @ change)
            subject_indices.update(
                row_subjects[predictor_change > _TOLERANCE**0.5 * predictor_change.max(initial=0)].tolist()
            )
            change *= scale or 1
            shift[predictor.coefficients] += change[: len(predictor.coefficients)]
            if predictor.centre is not None:
                shift[
                    [
                        parameter.kind == "cutpoint" and parameter.outcome == response.name
                        for parameter in all_parameters
                    ]
                ] = change[-1]
    for event in design.events:
        # The baseline's own columns are excluded: a late follow-up time can have a leverage near 1.
        linear = event.hazard_at_stop.linear
        is_constant = np.ptp(linear.matrix, axis=0) == 0 if len(linear.matrix) else False
        is_included = is_constant | np.isin(linear.coefficients, event.hazard_ratio_coefficients)
        for direction in find_single_subject_directions(
            linear.matrix[:, is_included], subject_index[event.rows]
        ):
            shift[linear.coefficients[is_included]] += rng.uniform(1, 2) * direction
    return shift, tuple(sorted(subject_indices))


def find_single_subject_directions(design_matrix: FloatArray, row_subjects: IntArray) -> Iterator[FloatArray]:
    """Yield vectors v for which `design_matrix @ v` is 0 on all rows but one subject's, whose leverage is then 1."""
    if not design_matrix.size:
        return
    column_norms = np.maximum(np.linalg.norm(design_matrix, axis=0), np.finfo(float).tiny)
    if design_matrix.size > _MAX_UNSCREENED_ENTRIES:
        leverages = _approximate_leverages(design_matrix, column_norms)
        if np.bincount(row_subjects, leverages).max() < _SCREENING_LEVERAGE:
            return
    basis, singular_values, right_vectors = np.linalg.svd(design_matrix / column_norms, full_matrices=False)
    is_nonzero = singular_values > _TOLERANCE**1.5 * singular_values[0]
    basis, to_coefficients = basis[:, is_nonzero], right_vectors[is_nonzero].T / singular_values[is_nonzero]
    for subject in np.flatnonzero(np.bincount(row_subjects, (basis**2).sum(axis=1)) > 1 - _TOLERANCE):
        _, subject_singular_values, subject_vectors = np.linalg.svd(
            basis[row_subjects == subject], full_matrices=False
        )
        for vector in subject_vectors[subject_singular_values > 1 - _TOLERANCE**1.5]:
            direction = to_coefficients @ vector
            yield (
                np.where(np.abs(direction) > _TOLERANCE * np.abs(direction).max(), direction, 0)
                / column_norms
            )


def _approximate_leverages(design_matrix: FloatArray, column_norms: FloatArray) -> FloatArray:
    """Return each row's leverage, computed in blocks of rows. The error is proportional to the condition number."""
    factor = compute_r_factor(lambda rows: design_matrix[rows] / column_norms, design_matrix.shape)
    _, singular_values, right_vectors = np.linalg.svd(factor, full_matrices=False)
    is_nonzero = singular_values > _TOLERANCE**1.5 * singular_values[0]
    to_basis = right_vectors[is_nonzero].T / singular_values[is_nonzero]
    blocks = np.array_split(design_matrix, design_matrix.size // _MAX_UNSCREENED_ENTRIES)
    return np.concatenate([((block / column_norms @ to_basis) ** 2).sum(axis=1) for block in blocks])


def find_changed_estimates(estimates: FloatArray) -> BoolArray:
    """Return where `estimates[0]`, computed without the shift, differs from `estimates[1]`, computed with it."""
    return ~np.isclose(estimates[0], estimates[1], rtol=_TOLERANCE, atol=0, equal_nan=True)
