"""The enrolment adjustment of a count or of a unit-level mean, evaluated at the points of the lattice."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.posterior.estimands.means.lattice import LatticeSampler
from longwise.posterior.estimands.means.outcomes import find_count_response
from longwise.posterior.estimands.means.predictor_distribution import (
    LowerTriangle,
    PredictorDistribution,
    UnitSharing,
    apply_cholesky_factor,
    compute_cholesky_factor,
    get_symmetric_entry,
)
from longwise.posterior.estimands.means.reference_grid import EncodedResponse, ReferenceGrid, ResponseKey

# The summed rate of any further units of a type is approximated by a log-normal with its exact mean and variance.
MAX_EXPLICIT_UNITS = 8

_TINY = 1e-30

# For each response that a rule sums, a 0/1 mask of the selected rows of the reference grid.
RuleSelection = dict[ResponseKey, FloatArray]


@dataclass(eq=False)
class EnrolmentIntegrand:
    """The adjustment for one profile on the lattice, as arrays of the shape (draws, points).

    In an average over subjects, the first lattice coordinate assigns a row of the reference grid to each
    point.
    """

    reference_grid: ReferenceGrid
    profile_index: int

    def __post_init__(self) -> None:
        reference_grid = self.reference_grid
        self.row_indices: IntArray = reference_grid.get_row_indices(self.profile_index)
        if len(self.row_indices) > 1:
            self.row_indices = self.row_indices[
                np.searchsorted(reference_grid.weights.cumsum(), LatticeSampler().next_uniform())
            ]
        self.encode_response = cache(
            lambda response_key: reference_grid.encode_response(response_key).select_rows(self.row_indices)
        )
        self.get_lag = cache(self._compute_lag)

    def make_sampler(self) -> LatticeSampler:
        """Return a sampler that skips the coordinate used to assign the rows, if there is one."""
        sampler = LatticeSampler()
        if len(self.row_indices) > 1:
            sampler.next_uniform()
        return sampler

    def _compute_lag(self, first_key: ResponseKey, second_key: ResponseKey) -> float:
        context = self.reference_grid.context
        if first_key.time == second_key.time or context.time is None:
            return 0.0
        # A latent process cannot have a categorical time, so any nonzero lag is equivalent.
        if context.get_values(context.time).dtype == "category":
            return 1.0
        times = [
            self.reference_grid.profiles[self.profile_index][context.time] if key.time is None else key.time
            for key in (first_key, second_key)
        ]
        return float(np.diff(context.convert_to_numbers(context.time, times))[0])

    def _compute_moments(
        self, distribution: PredictorDistribution, response_keys: Sequence[ResponseKey], sharing: UnitSharing
    ) -> tuple[list[FloatArray], LowerTriangle]:
        keyed_predictors = [
            (response_key, predictor)
            for response_key in response_keys
            for predictor in self.encode_response(response_key).predictors
        ]
        covariance = [
            [
                distribution.compute_covariance(first, second, sharing, self.get_lag(first_key, second_key))
                for second_key, second in keyed_predictors[: index + 1]
            ]
            for index, (first_key, first) in enumerate(keyed_predictors)
        ]
        return [distribution.compute_mean(predictor) for _, predictor in keyed_predictors], covariance

    def _get_selection_mask(self, selection: RuleSelection, response_key: ResponseKey) -> FloatArray:
        return selection[response_key][self.row_indices].astype(np.float32)

    def compute_count_adjustment(
        self,
        distribution: PredictorDistribution,
        response_key: ResponseKey,
        selection: RuleSelection,
        factor_key: ResponseKey | None,
    ) -> FloatArray:
        """Return the adjustment of a count on the main table.

        With `factor_key`, the count is a number of units, and its adjustment is multiplied by that response's
        mean per unit. The product is the adjustment of the total over the units.
        """
        response_keys = list(selection)
        means, covariance = self._compute_moments(
            distribution, [*response_keys, *filter(None, [factor_key])], "same unit"
        )
        encoded: EncodedResponse | None = self.encode_response(factor_key) if factor_key else None
        is_tilted = encoded is not None and encoded.family.link == "log"
        centres = [
            mean + get_symmetric_entry(covariance, i, len(response_keys)) if is_tilted else mean
            for i, mean in enumerate(means)
        ]
        etas = _sample_predictors(centres, covariance, self.make_sampler())
        rates = {
            key: self._get_selection_mask(selection, key) * _compute_rate(eta)
            for key, eta in zip(response_keys, etas, strict=False)
        }
        adjustment = rates[response_key] / _compute_expm1(sum(rates.values()) + _TINY)
        if encoded is None:
            return adjustment
        factor_etas = [eta.astype(float) for eta in etas[len(response_keys) :]]
        # Importance weight that corrects for the exponential tilting of the sampling distribution.
        weight = (
            np.exp(means[len(response_keys)] - factor_etas[0] + covariance[len(response_keys)][-1] / 2)
            if is_tilted
            else 1.0
        )
        return (
            adjustment
            * weight
            * encoded.family.mean(factor_etas, distribution.get_family_parameters(encoded), encoded.data)
        )

    def compute_unit_adjustment(
        self,
        distribution: PredictorDistribution,
        response_key: ResponseKey,
        selection: RuleSelection,
        count_selections: Sequence[RuleSelection],
        *,
        is_total: bool,
    ) -> FloatArray:
        """Return the adjustment per unit, for a subject with at least one unit of the type of `response_key`.

        If `is_total`, return the adjustment of the sum over those units, times the probability that there is
        one.
        """
        context, sampler = self.reference_grid.context, self.make_sampler()
        response_keys = sorted(selection, key=lambda key: key != response_key)
        count_keys = {
            key: find_count_response(context, key, self.reference_grid.location) for key in response_keys
        }
        predictor_keys = list(
            dict.fromkeys(
                [
                    *response_keys,
                    *count_keys.values(),
                    *(key for count_selection in count_selections for key in count_selection),
                ]
            )
        )
        eta = dict(
            zip(
                predictor_keys,
                _sample_predictors(
                    *self._compute_moments(distribution, predictor_keys, "different units"), sampler
                ),
                strict=True,
            )
        )
        probability, unit_counts = self._sample_unit_counts(
            list(dict.fromkeys(count_keys.values())), eta, count_selections, sampler
        )
        rate_sums: dict[ResponseKey, FloatArray] = {}
        for count_key, unit_count in unit_counts.items():
            same_type_keys = [key for key in response_keys if count_keys[key] == count_key]
            unit_sums = _sample_unit_sums(
                unit_count, self._compute_moments(distribution, same_type_keys, "unit alone")[1], sampler
            )
            for key, unit_sum in zip(same_type_keys, unit_sums, strict=True):
                rate_sums[key] = self._get_selection_mask(selection, key) * _compute_rate(eta[key]) * unit_sum
        adjustment = rate_sums[response_key] / _compute_expm1(sum(rate_sums.values()) + _TINY)
        return adjustment * probability if is_total else adjustment / unit_counts[count_keys[response_key]]

    def _sample_unit_counts(
        self,
        count_keys: Sequence[ResponseKey],
        eta: dict[ResponseKey, FloatArray],
        selections: Sequence[RuleSelection],
        sampler: LatticeSampler,
    ) -> tuple[FloatArray, dict[ResponseKey, FloatArray]]:
        """Return the probability that the first count is positive, and samples of all counts given that it is.

        The counts are sampled sequentially, conditional on the rules whose `selections` include them.
        """
        remaining_rates = [
            {
                response_key: self._get_selection_mask(selection, response_key)
                * _compute_rate(eta[response_key])
                for response_key in selection
            }
            for selection in selections
        ]
        unmet_masks = [np.ones(1, bool) for _ in selections]
        probabilities: list[FloatArray] = []
        unit_counts = {}
        for count_key in count_keys:
            probability = -_compute_expm1(-_compute_rate(eta[count_key]))
            for rates, is_unmet in zip(remaining_rates, unmet_masks, strict=True):
                if count_key in rates and is_unmet.any():
                    probability = probability / np.where(
                        is_unmet & (rates[count_key] > 0), -_compute_expm1(-sum(rates.values())), 1
                    )
            is_positive = (
                sampler.next_uniform().astype(np.float32) < probability if probabilities else np.ones(1, bool)
            )
            unmet_masks = [
                mask & ~(is_positive & (rates.pop(count_key, 0) > 0))
                for rates, mask in zip(remaining_rates, unmet_masks, strict=True)
            ]
            probabilities.append(probability)
            unit_counts[count_key] = is_positive * sampler.next_positive_poisson(eta[count_key])
        return probabilities[0], unit_counts


def _compute_rate(eta: FloatArray) -> FloatArray:
    return np.exp(np.clip(eta, -40, 30))


def _compute_expm1(x: FloatArray | float) -> FloatArray:
    """Return exp(x) - 1 without cancellation. NumPy vectorises tanh and exp on every CPU, but not expm1."""
    return np.tanh(x / 2) * (np.exp(x) + 1)


def _cast_to_float32(matrix: LowerTriangle) -> LowerTriangle:
    return [[entry.astype(np.float32) for entry in row] for row in matrix]


def _sample_predictors(
    means: Sequence[FloatArray], covariance: LowerTriangle, sampler: LatticeSampler
) -> list[FloatArray]:
    """Return correlated normal linear predictors at the lattice points, in single precision."""
    deviations = apply_cholesky_factor(
        _cast_to_float32(compute_cholesky_factor(covariance)), [sampler.next_normal() for _ in means]
    )
    return [mean.astype(np.float32) + deviation for mean, deviation in zip(means, deviations, strict=True)]


def _sample_unit_sums(
    unit_count: FloatArray, covariance: LowerTriangle, sampler: LatticeSampler
) -> list[FloatArray]:
    """Return, for each outcome, the sum of exp(unit effect) over `unit_count` units, as (draws, points).

    The points are sorted by their maximum count, so that each unit is evaluated only at the points that have
    it.
    """
    max_counts = np.fmax.reduce(unit_count)
    order = np.argsort(-max_counts)
    unit_count = unit_count.take(order, axis=1)
    cholesky_factor = _cast_to_float32(compute_cholesky_factor(covariance))
    sums = [np.zeros_like(unit_count) for _ in cholesky_factor]
    for unit_index in range(MAX_EXPLICIT_UNITS + 1):
        point_indices = order[: np.count_nonzero(max_counts > unit_index)]
        effects = apply_cholesky_factor(
            _select_points(cholesky_factor, point_indices),
            [sampler.next_normal()[point_indices] for _ in cholesky_factor],
        )
        remaining_count = np.maximum(unit_count[:, : len(point_indices)] - unit_index, 0)
        for unit_sum, row, effect in zip(
            sums, _select_points(_cast_to_float32(covariance), point_indices), effects, strict=True
        ):
            if unit_index < MAX_EXPLICIT_UNITS:
                unit_sum[:, : len(point_indices)] += np.exp(np.minimum(effect, 30)) * (remaining_count > 0)
            else:
                variance = np.clip(row[-1], _TINY, 60)
                log_scale_variance = np.log1p(np.expm1(variance) / np.maximum(remaining_count, 1))
                unit_sum[:, : len(point_indices)] += remaining_count * _compute_rate(
                    (variance - log_scale_variance) / 2 + np.sqrt(log_scale_variance / variance) * effect
                )
    return [unit_sum.take(np.argsort(order), axis=1) for unit_sum in sums]


def _select_points(matrix: LowerTriangle, point_indices: IntArray) -> LowerTriangle:
    return [[entry[:, point_indices] if entry.shape[1] > 1 else entry for entry in row] for row in matrix]
