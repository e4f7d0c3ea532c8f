"""Weighted averages of means over the reference grid's rows of each profile (g-computation).

Within a profile, rows usually differ only by a shift s_i of the first linear predictor, so the average is
sum_i w_i f(s_i) for one smooth f. It is then evaluated at a few shifts instead of one per subject: at one if
f is linear or exponential, and otherwise at the Chebyshev nodes of the shifts' range. Rows that differ in
more, as with covariates in a zero part, are reduced to a weighted subset where that is accurate.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.errors import ModelError
from longwise.model.structure import Predictor
from longwise.posterior.estimands.dual import map_linear
from longwise.posterior.estimands.means.integrals import compute_expectation, is_exponential, is_linear
from longwise.posterior.estimands.means.predictor_distribution import PredictorDistribution
from longwise.posterior.estimands.means.reference_grid import EncodedResponse

_BLOCK_SIZE = 1 << 18  # Number of values evaluated per block.
_NODE_COUNTS = (6, 9, 13, 19, 28, 42, 64)
# Maximum relative interpolation error, on the _PROBE_COUNT draws with the widest range of shifts.
_INTERPOLATION_TOLERANCE = 1e-5
_PROBE_COUNT = 3
_SUBSET_SIZES = (8, 12, 18, 27, 40, 56)
_TRAINING_COUNT, _VALIDATION_COUNT = 80, 16  # Draws used to fit a subset, and to validate it.
# Maximum error as a fraction of the posterior sd. It is below the Monte Carlo error of any quantile.
_SUBSET_TOLERANCE = 0.01

# Maps shifts (draws, rows) and row weights to nodes and node weights, both (draws, nodes).
QuadratureRule = Callable[[FloatArray, FloatArray], tuple[FloatArray, FloatArray]]


def average_rows(
    distribution: PredictorDistribution,
    encoded_responses: Sequence[EncodedResponse],
    weights: FloatArray,
    *,
    is_link_scale: bool,
    is_rate: bool,
) -> Any:
    """Return the weighted mean of the product of `encoded_responses`, as (draws, profiles).

    Each profile has `len(weights)` consecutive rows.
    """
    for encoded in encoded_responses:
        if encoded.family.support == "nominal":
            name = distribution.context.design.responses[encoded.response_index].name
            raise ModelError(
                f"'{name}' is nominal, so it has no mean. Request the probability of a category."
            )
    row_indices = np.arange(len(encoded_responses[0].predictors[0].offset)).reshape(-1, len(weights))
    averager = _ProfileAverager(encoded_responses, weights, is_link_scale=is_link_scale, is_rate=is_rate)
    if len(weights) == 1 or encoded_responses[0].tangents:
        return averager.average_directly(distribution, row_indices)
    if (is_imputed := _find_imputed_patterns(encoded_responses, row_indices)).any():
        # The shortcuts below need covariates that are the same in every draw.
        options = {"is_link_scale": is_link_scale, "is_rate": is_rate}
        averager = _ProfileAverager(encoded_responses, weights[is_imputed], **options)
        imputed_sum = averager.average_directly(distribution, row_indices[:, is_imputed])
        if is_imputed.all():
            return imputed_sum
        complete = [encoded.select_rows(row_indices[:, ~is_imputed].ravel()) for encoded in encoded_responses]
        total = weights[~is_imputed].sum()
        return imputed_sum + total * average_rows(
            distribution, complete, weights[~is_imputed] / total, **options
        )
    if not averager.is_shift_only(distribution, row_indices):
        return np.column_stack([averager.average_subset(distribution, rows) for rows in row_indices])
    result = np.full((len(distribution), len(row_indices)), np.nan)
    batches: dict[bytes, list[int]] = {}  # Indices of the profiles with identical shifts.
    for profile_index, rows in enumerate(row_indices):
        if not any(
            np.isnan(predictor.offset[rows]).any()
            for encoded in encoded_responses
            for predictor in encoded.predictors
        ):
            shifts = [
                np.column_stack([predictor.matrix, predictor.offset])
                for predictor in averager.encode_shifts(rows)
            ]
            batches.setdefault(np.hstack(shifts).tobytes(), []).append(profile_index)
    for profile_indices in batches.values():
        result[:, profile_indices] = averager.average_batch(distribution, row_indices[profile_indices])
    return result


def _find_imputed_patterns(encoded_responses: Sequence[EncodedResponse], row_indices: IntArray) -> BoolArray:
    """Return a mask of the columns of `row_indices` in which some row has an imputed covariate."""
    is_imputed = np.zeros(row_indices.shape[1], bool)
    for predictor in (predictor for encoded in encoded_responses for predictor in encoded.predictors):
        for term in predictor.imputed_terms:
            is_imputed |= term.is_nonzero[row_indices].any(axis=0)
    return is_imputed


class _ProfileAverager:
    """Averaging strategies. In every method, `row_indices` has the shape (profiles, rows per profile)."""

    def __init__(
        self,
        encoded_responses: Sequence[EncodedResponse],
        weights: FloatArray,
        *,
        is_link_scale: bool,
        is_rate: bool,
    ) -> None:
        self.encoded_responses, self.weights, self.is_link_scale, self.is_rate = (
            encoded_responses,
            weights,
            is_link_scale,
            is_rate,
        )

    def _is_linear(self, distribution: PredictorDistribution) -> bool:
        return self.is_link_scale or (
            len(self.encoded_responses) == 1 and is_linear(distribution, self.encoded_responses[0])
        )

    def is_shift_only(self, distribution: PredictorDistribution, row_indices: IntArray) -> bool:
        """Return whether the rows of each profile differ only in the mean of the first linear predictor."""
        arrays = [column for encoded in self.encoded_responses for column in encoded.data.values()]
        for encoded in self.encoded_responses:
            arrays += [encoded.get_log_exposure()] * self.is_rate
            arrays += [
                array
                for predictor in encoded.predictors[1 : encoded.family.count_mean_predictors(encoded.data)]
                for array in (predictor.matrix, predictor.offset)
            ]
            if distribution.covariances and not self._is_linear(distribution):
                arrays += [
                    loading.matrix
                    for predictor in encoded.predictors
                    for loading in predictor.loadings.values()
                ]
        is_constant = all(
            ((array[row_indices] == array[row_indices[:, :1]]) | np.isnan(array[row_indices])).all()
            for array in arrays
        )
        return is_constant and (
            len(self.encoded_responses) == 1
            or all(map(partial(is_exponential, distribution), self.encoded_responses))
        )

    def encode_shifts(self, rows: IntArray) -> list[Predictor]:
        """Return each response's first predictor on `rows`, minus its value on `rows[0]`."""
        return [
            Predictor(
                predictor.matrix[rows] - predictor.matrix[rows[0]],
                predictor.coefficients,
                predictor.offset[rows] - predictor.offset[rows[0]],
                {},
            )
            for predictor in (encoded.predictors[0] for encoded in self.encoded_responses)
        ]

    def _evaluate(
        self, distribution: PredictorDistribution, rows: IntArray, shift: FloatArray | float = 0.0
    ) -> Any:
        encoded_responses = [encoded.select_rows(rows) for encoded in self.encoded_responses]
        log_exposure = (
            sum(encoded.get_log_exposure() for encoded in encoded_responses) if self.is_rate else 0.0
        )
        if self.is_link_scale:
            return distribution.compute_means(encoded_responses[0])[0] + shift - log_exposure
        return compute_expectation(distribution, encoded_responses, shift) / np.exp(log_exposure)

    def average_directly(self, distribution: PredictorDistribution, row_indices: IntArray) -> Any:
        """Evaluate every row and return the weighted sums, as (draws, profiles)."""
        profile_count, rows_per_profile = row_indices.shape
        block_length = max(_BLOCK_SIZE // len(distribution), 1)
        result: Any = np.zeros((len(distribution), profile_count))

        def sum_by_profile(flat_indices: IntArray, values: FloatArray) -> FloatArray:
            profile_indices, starts = np.unique(flat_indices // rows_per_profile, return_index=True)
            sums = np.zeros((len(distribution), profile_count))
            weighted = values * self.weights[flat_indices % rows_per_profile]
            sums[:, profile_indices] = np.add.reduceat(weighted, starts, axis=1)
            return sums

        for start in range(0, row_indices.size, block_length):
            flat_indices = np.arange(start, min(start + block_length, row_indices.size))
            values = self._evaluate(distribution, row_indices.flat[flat_indices])
            result = result + map_linear(partial(sum_by_profile, flat_indices), values)
        return result

    def _evaluate_in_blocks(self, distribution: PredictorDistribution, rows: IntArray) -> FloatArray:
        block_count = min(len(rows) * len(distribution) // _BLOCK_SIZE + 1, len(rows))
        return np.hstack([self._evaluate(distribution, block) for block in np.array_split(rows, block_count)])

    def average_subset(self, distribution: PredictorDistribution, rows: IntArray) -> FloatArray:
        """Average one profile over the smallest subset of `rows` that is accurate on the validation draws.

        Pivoted QR orders the rows, and least squares gives their weights. If no subset meets
        `_SUBSET_TOLERANCE`, all rows are evaluated.
        """
        from scipy.linalg import qr

        probe_count = _TRAINING_COUNT + _VALIDATION_COUNT
        if min(len(rows), len(distribution) // 2) > probe_count:
            probe_distribution = distribution.select_draws(
                np.linspace(0, len(distribution) - 1, probe_count).astype(int)
            )
            values = self._evaluate_in_blocks(probe_distribution, rows)
            expected = values @ self.weights
            training, validation = slice(_TRAINING_COUNT), slice(_TRAINING_COUNT, None)
            if np.isfinite(expected).all():
                pivots = qr(values[training], mode="r", pivoting=True)[1]
                for subset in (pivots[:size] for size in _SUBSET_SIZES):
                    weights = np.linalg.lstsq(values[training, subset], expected[training])[0]
                    errors = values[validation, subset] @ weights - expected[validation]
                    if np.abs(errors).max() <= _SUBSET_TOLERANCE * expected.std():
                        return self._evaluate_in_blocks(distribution, rows[subset]) @ weights
        return self.average_directly(distribution, rows[None])[:, 0]

    def average_batch(self, distribution: PredictorDistribution, row_indices: IntArray) -> FloatArray:
        """Average profiles with identical shifts, in closed form or by Chebyshev interpolation."""
        if self._is_linear(distribution):
            shift = self.encode_shifts(row_indices[0])[0]
            mean_row = Predictor(
                self.weights[None] @ shift.matrix, shift.coefficients, self.weights[None] @ shift.offset, {}
            )
            return self._evaluate(distribution, row_indices[:, 0], distribution.compute_mean(mean_row))
        if all(is_exponential(distribution, encoded) for encoded in self.encoded_responses):
            return self._apply_rule(distribution, row_indices, _compute_exponential_rule)
        shift = self.encode_shifts(row_indices[0])[0]
        widths = np.abs(distribution.coefficients[:, shift.coefficients]) @ np.ptp(shift.matrix, axis=0)
        probe_distribution = distribution.select_draws(np.argsort(widths)[-_PROBE_COUNT:])
        expected = self.average_directly(probe_distribution, row_indices)
        for node_count in (count for count in _NODE_COUNTS if count < len(self.weights)):
            quadrature_rule = partial(_compute_chebyshev_rule, node_count)
            if np.allclose(
                self._apply_rule(probe_distribution, row_indices, quadrature_rule),
                expected,
                rtol=_INTERPOLATION_TOLERANCE,
                atol=0,
            ):
                return self._apply_rule(distribution, row_indices, quadrature_rule)
        return self.average_directly(distribution, row_indices)

    def _apply_rule(
        self, distribution: PredictorDistribution, row_indices: IntArray, quadrature_rule: QuadratureRule
    ) -> FloatArray:
        shifts = self.encode_shifts(row_indices[0])
        block_length = max(_BLOCK_SIZE // 4 // len(self.weights), 1)
        blocks = (
            distribution.select_draws(slice(start, start + block_length))
            for start in range(0, len(distribution), block_length)
        )
        block_rules = [
            quadrature_rule(np.sum([block.compute_mean(shift) for shift in shifts], axis=0), self.weights)
            for block in blocks
        ]
        nodes, node_weights = (np.concatenate(arrays) for arrays in zip(*block_rules, strict=True))
        return np.column_stack(
            [
                (self._evaluate(distribution, rows[:1].repeat(nodes.shape[1]), nodes) * node_weights).sum(
                    axis=1
                )
                for rows in row_indices
            ]
        )


def _compute_exponential_rule(shifts: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return one node, at the largest shift, whose weight makes the rule exact for an exponential mean."""
    max_shift = shifts.max(axis=1, keepdims=True)
    return max_shift, np.exp(shifts - max_shift) @ weights[:, None]


def _compute_chebyshev_rule(
    node_count: int, shifts: FloatArray, weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return Chebyshev nodes, and weights that average the interpolating polynomial over `shifts`.

    The weights are a discrete cosine transform of the weighted moments of the Chebyshev polynomials T_k.
    """
    min_shift, max_shift = shifts.min(axis=1, keepdims=True), shifts.max(axis=1, keepdims=True)
    centre, radius = (max_shift + min_shift) / 2, (max_shift - min_shift) / 2
    doubled_argument = 2 * (shifts - centre) / np.where(radius > 0, radius, 1)
    previous, current = np.ones_like(shifts), doubled_argument / 2
    moments = [np.full(len(shifts), 0.5), current @ weights]
    for _ in range(2, node_count):
        previous, current = current, doubled_argument * current - previous
        moments.append(current @ weights)
    angles = np.pi * (np.arange(node_count) + 0.5) / node_count
    transform = 2 / node_count * np.cos(np.outer(np.arange(node_count), angles))
    return centre + radius * np.cos(angles), np.column_stack(moments) @ transform
