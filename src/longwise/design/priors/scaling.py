"""Standardised coordinates, in which default priors are set and samplers move.

Each column of a predictor has the columns before it regressed out, and is scaled to the outcome's scale.
After an intercept that is centring and scaling. It also centres the covariates inside a product or a power,
so that `year * arm` is as well conditioned as `(year - 2000) * arm`. With no intercept, nothing is centred.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray, compute_r_factor
from longwise.design.design import Design
from longwise.design.priors.events import build_event_response
from longwise.model.structure import Predictor, Response
from longwise.priors.rules import DEFAULT_PRIOR_RULES, PriorRules


class _PredictorColumns(NamedTuple):
    """One predictor's columns for a subset of the parameters, and the typical value and scale of their sum."""

    matrix: FloatArray
    indices: IntArray
    location: float
    scale: float


def estimate_location_and_scale(response: Response, rules: PriorRules) -> tuple[float, float]:
    """Return a typical value of the first predictor of `response` minus its offset, and its plausible scale."""
    return _estimate_predictor_location_and_scale(response, 0, response.predictors[0].offset, rules)


def find_informative_observations(response: Response) -> BoolArray:
    """Return a mask of the observations that are observed or part of a known total; all of them if there are none."""
    is_informative = ~np.isnan(response.y) | (response.remainder >= 0)
    return is_informative if is_informative.any() else ~is_informative


def compute_coefficient_basis(
    design: Design, fixed_values: FloatArray, is_bounded: BoolArray, rules: PriorRules
) -> tuple[FloatArray, FloatArray]:
    """Return `shift` and `basis`, such that coefficients = shift + basis @ standardised coefficients.

    `fixed_values` is NaN for a free coefficient. The row of a coefficient in `is_bounded` is diagonal.
    """
    free_indices = np.flatnonzero(np.isnan(fixed_values))
    local_index = np.cumsum(np.isnan(fixed_values)) - 1
    column_sets = []
    for response, predictor_index, predictor in iterate_predictors(design):
        is_free = np.isnan(fixed_values[predictor.coefficients])
        offset = (
            predictor.offset + predictor.matrix[:, ~is_free] @ fixed_values[predictor.coefficients[~is_free]]
        )
        matrix = predictor.matrix[np.ix_(find_informative_observations(response), is_free)]
        indices = local_index[predictor.coefficients[is_free]]
        column_sets.append(
            _PredictorColumns(
                matrix,
                indices,
                *_estimate_predictor_location_and_scale(response, predictor_index, offset, rules),
            )
        )
    standardizing_map, target, order = _compute_standardizing_map(column_sets, len(free_indices))
    shift, basis = np.nan_to_num(fixed_values), np.zeros((len(fixed_values), len(fixed_values)))
    shift[free_indices] = _invert_triangular(standardizing_map, order) @ target
    standardizing_map[is_bounded[free_indices][:, None] & ~np.eye(len(free_indices), dtype=bool)] = 0
    basis[np.ix_(free_indices, free_indices)] = _invert_triangular(standardizing_map, order)
    return shift, basis


def compute_effect_basis(design: Design, group: str, block: Sequence[int], rules: PriorRules) -> FloatArray:
    """Return the matrix that maps the standardised effects of `block` to the user's effects."""
    local_index = np.full(len(design.groups[group].effects), -1)
    local_index[list(block)] = np.arange(len(block))
    column_sets = []
    for response, predictor_index, predictor in iterate_predictors(design):
        if loading := predictor.loadings.get(group):
            indices = local_index[loading.effects]
            matrix = loading.matrix[np.ix_(find_informative_observations(response), indices >= 0)]
            scale = _estimate_predictor_location_and_scale(
                response, predictor_index, predictor.offset, rules
            )[1]
            column_sets.append(_PredictorColumns(matrix, indices[indices >= 0], 0.0, scale))
    standardizing_map, _, order = _compute_standardizing_map(column_sets, len(block))
    return _invert_triangular(standardizing_map, order)


def iterate_predictors(design: Design) -> Iterator[tuple[Response, int, Predictor]]:
    """Yield each predictor that has observations, with its response and its index in `predictors`.

    Each event is represented by a response; see `design.priors.events`.
    """
    describe_response = partial(estimate_location_and_scale, rules=DEFAULT_PRIOR_RULES)
    events = (build_event_response(design, event, describe_response) for event in design.events)
    for response in (*design.responses, *events):
        for predictor_index, predictor in enumerate(response.predictors):
            if len(response.records):
                yield response, predictor_index, predictor


def _estimate_predictor_location_and_scale(
    response: Response, predictor_index: int, offset: FloatArray, rules: PriorRules
) -> tuple[float, float]:
    location, scale = response.family.estimate_predictor_location_and_scale(
        predictor_index, response.y, response.data
    )
    if rules.log_scale_covers_dispersion and is_log_mean(response, predictor_index):
        variance = _estimate_log_rate_variance(response)
        location, scale = location - variance / 2, max(scale, np.sqrt(variance))
    offset = offset[find_informative_observations(response)] if len(offset) else np.zeros(1)
    if rules.scale_covers_known_sd and "known_sd" in response.data and not np.isnan(response.y).all():
        # Estimates can agree more closely than their known sds predict, or be equal and have a sample sd of 0.
        sampling_sd = np.sqrt(
            np.mean(response.data["known_sd"][find_informative_observations(response)] ** 2)
        )
        scale = max(scale, sampling_sd) if np.nanmax(response.y) > np.nanmin(response.y) else sampling_sd
    if predictor_index == 0 and response.family.link == "identity":
        scale = np.hypot(scale, offset.std())  # the terms may have to cancel the offset
    return float(location - offset.mean()), float(scale)


def is_log_mean(response: Response, predictor_index: int) -> bool:
    """Whether a predictor is the log of a count's or a gamma's mean. A log-normal's is the mean of a log."""
    return predictor_index == 0 and response.family.has_log_mean


def _estimate_log_rate_variance(response: Response) -> float:
    """Return the moment estimate log(E[rate^2] / E[rate]^2), which is Var(log rate) for log-normal rates."""
    is_used = response.y > 0 if response.family.has_zero_part else ~np.isnan(response.y)
    y, offset = response.y[is_used], response.predictors[0].offset[is_used]
    if not y.any():
        return 0.0
    total, exposure = y.sum(), np.exp(offset - offset.max())
    # For a Poisson count E[y (y - 1)] is the squared mean, free of the sampling noise.
    second_moment = (y / total) @ ((y - (response.family.support == "count")) / total)
    return float(np.log(max(second_moment * exposure.sum() ** 2 / (exposure @ exposure), 1)))


def _compute_standardizing_map(
    column_sets: list[_PredictorColumns], size: int
) -> tuple[FloatArray, FloatArray, IntArray]:
    """Return the map to standardised parameters, their values at the locations, and an order that triangulates the
    map.

    The map is upper triangular in that order. It is one QR decomposition of all the predictors, computed in
    blocks: first each predictor's unshared columns, and then the residuals of the shared columns.
    """
    use_counts = np.zeros(size)
    for column_set in column_sets:
        use_counts[column_set.indices] += 1
    shared_indices = np.append(np.flatnonzero(use_counts != 1), size)  # the locations are one more column
    result, shared_residuals = np.zeros((size + 1, size + 1)), [np.zeros((0, len(shared_indices)))]
    for matrix, indices, location, scale in column_sets:
        order = np.lexsort((indices, use_counts[indices] > 1))
        columns, unshared_count = np.append(indices[order], size), np.count_nonzero(use_counts[indices] == 1)
        build_rows = partial(_build_rows_with_location, matrix, order, location)
        factor = _compute_upper_factor(build_rows, (len(matrix), len(columns)))
        rows = np.zeros((len(columns), size + 1))
        rows[:, columns] = factor / (scale * np.sqrt(len(matrix)))
        result[columns[:unshared_count]] = rows[:unshared_count]
        shared_residuals.append(rows[unshared_count:, shared_indices])
    residuals = np.vstack(shared_residuals)
    result[np.ix_(shared_indices, shared_indices)] = _compute_upper_factor(
        residuals.__getitem__, residuals.shape
    )
    result = result[:size] / np.sqrt(np.maximum(use_counts, 1))[:, None]
    # A column that the others span, as a group's slope may be, is scaled by its norm alone.
    column_norms = np.linalg.norm(result[:, :size], axis=0)
    dependent_indices = np.flatnonzero(np.diag(result) <= 1e-13 * column_norms)
    result[dependent_indices] = 0
    result[dependent_indices, dependent_indices] = np.where(column_norms > 0, column_norms, 1)[
        dependent_indices
    ]
    return result[:, :size], result[:, size], np.argsort(use_counts != 1, kind="stable")


def _build_rows_with_location(
    matrix: FloatArray, order: IntArray, location: float, rows: slice
) -> FloatArray:
    block = matrix[rows, order]
    return np.column_stack([block, np.full(len(block), location)])


def _compute_upper_factor(build_rows: Callable[[slice], FloatArray], shape: tuple[int, ...]) -> FloatArray:
    """Return the square upper triangular R with a nonnegative diagonal and R'R = X'X; see `compute_r_factor`."""
    factor = np.zeros((shape[1], shape[1]))
    if shape[0]:
        factor[: shape[0]] = compute_r_factor(build_rows, shape)
    return factor * np.where(np.diag(factor) < 0, -1, 1)[:, None]


def _invert_triangular(matrix: FloatArray, order: IntArray) -> FloatArray:
    """Invert `matrix`, which is upper triangular when permuted by `order`. Solving in that order keeps zeros exact."""
    inverse = np.empty_like(matrix)
    inverse[np.ix_(order, order)] = np.linalg.inv(matrix[np.ix_(order, order)])
    return inverse
