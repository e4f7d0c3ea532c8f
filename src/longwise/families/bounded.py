"""A wrapper that censors or truncates any family that has a `bounded_kernel`.

The bounds in `data` are inclusive and on the scale of `y`. A bound is infinite in a row where it does not apply.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.families.base import (
    ArraySequence,
    DataColumns,
    Family,
    FamilyParameter,
    FamilyWrapper,
    GaussianSites,
    Interval,
    SupportViolations,
    drop_missing,
)

# The keys whose values are bounds, each with the default that represents no bound.
CENSORING_LIMIT_DEFAULTS = {"censor_below": -np.inf, "censor_above": np.inf}
TRUNCATION_DEFAULTS = {"truncate_below": -np.inf, "truncate_above": np.inf}
BOUND_DEFAULTS = CENSORING_LIMIT_DEFAULTS | TRUNCATION_DEFAULTS | {"censored_to": np.inf}
# The keys that flag rows in which `y` is a bound: `censored` with one of `CENSORING_CODES`, the others with 1.
CENSORING_FLAG_KEYS = ("censored", "left_censored", "right_censored")
CENSORING_CODES = {"left": -1.0, "none": 0.0, "right": 1.0, "interval": 2.0}
BOUND_KEYS = (*BOUND_DEFAULTS, *CENSORING_FLAG_KEYS)

_REJECTION_ROUND_COUNT = 12


def _get_column_or_default(data: DataColumns, key: str) -> FloatArray:
    return data.get(key, np.array(BOUND_DEFAULTS.get(key, 0.0)))


def get_censoring_masks(y: FloatArray, data: DataColumns) -> tuple[BoolArray, BoolArray, BoolArray]:
    """Return the masks of left-censored (Y <= y), right-censored (Y >= y) and interval-censored rows."""
    censoring_code, is_observed = _get_column_or_default(data, "censored"), ~np.isnan(y)
    is_left_censored = (
        (y <= _get_column_or_default(data, "censor_below"))
        | (censoring_code == CENSORING_CODES["left"])
        | (_get_column_or_default(data, "left_censored") == 1)
    )
    is_right_censored = (
        (y >= _get_column_or_default(data, "censor_above"))
        | (censoring_code == CENSORING_CODES["right"])
        | (_get_column_or_default(data, "right_censored") == 1)
    )
    return (
        is_left_censored & is_observed,
        is_right_censored & is_observed,
        (censoring_code == CENSORING_CODES["interval"]) & is_observed,
    )


class BoundedFamily(FamilyWrapper):
    def __init__(self, inner: Family) -> None:
        assert inner.bounded_kernel
        super().__init__(inner)
        self.kernel, self.data_keys = inner.bounded_kernel, (*inner.data_keys, *BOUND_KEYS)

    def count_mean_predictors(self, data: DataColumns) -> int:
        is_truncated = TRUNCATION_DEFAULTS.keys() & data.keys()
        return len(self.predictors) if is_truncated else self.inner.count_mean_predictors(data)

    def find_unbounded_predictor(self, data: DataColumns) -> int | None:
        has_maximum = np.isfinite(_get_column_or_default(data, "truncate_above")).all()
        return None if has_maximum else self.inner.find_unbounded_predictor(data)

    def _to_exclusive_bound(self, inclusive_bound: FloatArray) -> FloatArray:
        """Convert an inclusive lower bound to the exclusive lower bound of an `Interval`."""
        return inclusive_bound - (self.support == "count")

    def _get_truncation_interval(self, data: DataColumns) -> Interval:
        lower = self._to_exclusive_bound(_get_column_or_default(data, "truncate_below"))
        return lower, _get_column_or_default(data, "truncate_above")

    def _get_censoring_interval(self, y: FloatArray, data: DataColumns) -> Interval:
        is_left_censored, is_right_censored, is_interval_censored = get_censoring_masks(y, data)
        truncation_lower, truncation_upper = self._get_truncation_interval(data)
        y = self.apply_censoring(y, data)
        upper = np.where(
            is_left_censored,
            y,
            np.where(is_interval_censored, _get_column_or_default(data, "censored_to"), np.inf),
        )
        lower = np.where(is_right_censored | is_interval_censored, self._to_exclusive_bound(y), -np.inf)
        return np.maximum(lower, truncation_lower), np.minimum(upper, truncation_upper)

    def is_censored(self, y: FloatArray, data: DataColumns) -> BoolArray:
        is_left_censored, is_right_censored, is_interval_censored = get_censoring_masks(y, data)
        return is_left_censored | is_right_censored | is_interval_censored

    def apply_censoring(self, y: FloatArray, data: DataColumns) -> FloatArray:
        return np.clip(
            y, _get_column_or_default(data, "censor_below"), _get_column_or_default(data, "censor_above")
        )

    def find_violations(self, y: FloatArray, data: DataColumns) -> SupportViolations:
        yield from self._find_bound_violations(data)
        yield from self.inner.find_violations(y, data)
        yield (
            y < _get_column_or_default(data, "truncate_below"),
            "",
            "a value cannot lie below truncate_below",
        )
        yield (
            y > _get_column_or_default(data, "truncate_above"),
            "",
            "a value cannot lie above truncate_above",
        )
        is_left_censored, is_right_censored, is_interval_censored = get_censoring_masks(y, data)
        yield (
            1 * is_left_censored + is_right_censored + is_interval_censored > 1,
            "",
            "a value must be only one of left-, right- and interval-censored",
        )
        yield (
            is_interval_censored & np.isinf(_get_column_or_default(data, "censored_to")),
            "",
            "an interval-censored value requires an upper bound in censored_to",
        )
        is_empty = self._is_empty(self._get_censoring_interval(y, data), data)
        yield (
            (is_left_censored | is_right_censored | is_interval_censored) & is_empty,
            "",
            "the censoring interval must overlap the family's support and the truncation interval",
        )

    def _find_bound_violations(self, data: DataColumns) -> SupportViolations:
        for key in (key for key in BOUND_DEFAULTS if key in data and self.support == "count"):
            yield (data[key] < 0) & np.isfinite(data[key]), key, "a bound on a count must be 0 or more"
            yield data[key] > np.floor(data[key]), key, "a bound on a count must be a whole number"
        if CENSORING_LIMIT_DEFAULTS.keys() <= data.keys():
            yield data["censor_below"] >= data["censor_above"], "censor_above", "it must exceed censor_below"
        for key in (key for key in TRUNCATION_DEFAULTS if key in data):
            yield (
                self._is_empty(self._get_truncation_interval(data), data),
                key,
                "the truncation interval must overlap the family's support",
            )
        if "truncate_below" in data and self.support == "count":
            truncation_lower = data["truncate_below"]
            message = "this bound is inclusive, so to exclude zeros it must be 1"
            yield (truncation_lower == 0) & (truncation_lower <= 0).all(), "truncate_below", message

    def _is_empty(self, interval: Interval, data: DataColumns) -> BoolArray:
        support_lower, support_upper = self.inner.get_support_interval(data)
        return np.maximum(interval[0], support_lower) >= np.minimum(interval[1], support_upper)

    def list_parameters(self, y: FloatArray, data: DataColumns) -> tuple[FamilyParameter, ...]:
        return self.inner.list_parameters(y, data)

    def get_residual_sd_index(self, data: DataColumns) -> int | None:
        return self.inner.get_residual_sd_index(data)

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        """Censoring multiplies a normal variable's sd by about `uncensored_proportion ** 0.75`, which is undone."""
        location, scale = self.inner.estimate_location_and_scale(y, data)
        uncensored_proportion = 1 - self.is_censored(y, data).sum() / (len(drop_missing(y)) + 1)
        return location, scale / uncensored_proportion**0.75 if self.support == "continuous" else scale

    def estimate_predictor_location_and_scale(
        self, predictor_index: int, y: FloatArray, data: DataColumns
    ) -> tuple[float, float]:
        if predictor_index:
            return self.inner.estimate_predictor_location_and_scale(predictor_index, y, data)
        return self.estimate_location_and_scale(y, data)

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        (site_precision, site_mean), *other_sites = self.inner.initialize_sites(y, data)
        return [(np.where(self.is_censored(y, data), 0.25, 1) * site_precision, site_mean), *other_sites]

    def compute_site_scale(self, parameters: Sequence[Any]) -> Any:
        return self.inner.compute_site_scale(parameters)

    def build_kernel_data(self, y: FloatArray, data: DataColumns) -> ArraySequence:
        inner_columns, is_censored = (
            self.inner.build_kernel_data(self.apply_censoring(y, data), data),
            self.is_censored(y, data),
        )
        lower, upper = self.inner.build_interval_data(self._get_censoring_interval(y, data), data)
        censoring = np.where(is_censored, lower, -np.inf), np.where(is_censored, upper, np.inf)
        truncation = self.inner.build_interval_data(self._get_truncation_interval(data), data)
        return np.broadcast_arrays(
            inner_columns[0], inner_columns[-1], 1.0 * is_censored, *censoring, *truncation
        )

    def compute_log_constant(self, y: FloatArray, data: DataColumns) -> FloatArray:
        return np.where(
            self.is_censored(y, data),
            0.0,
            self.inner.compute_log_constant(self.apply_censoring(y, data), data),
        )

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        if not TRUNCATION_DEFAULTS.keys() & data.keys():
            return self.inner.mean(eta, parameters, data)
        mean = self.inner.compute_truncated_mean(self._get_truncation_interval(data), eta, parameters, data)
        return np.clip(
            mean,
            _get_column_or_default(data, "truncate_below"),
            _get_column_or_default(data, "truncate_above"),
        )

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        """Use rejection sampling, then inverse-CDF sampling for the elements whose proposals were all rejected."""
        if not TRUNCATION_DEFAULTS.keys() & data.keys():
            return self.inner.draw_samples(rng, eta, parameters, data)
        shape = np.broadcast_shapes(*map(np.shape, (*eta, *parameters, *data.values())))
        samples = np.full(shape or 1, np.nan)
        pending_indices = np.nonzero(np.broadcast_to(~np.isnan(sum(eta)), samples.shape))

        def get_pending_arguments() -> tuple[ArraySequence, ArraySequence, DataColumns]:
            def select_pending(array: FloatArray) -> FloatArray:
                return np.broadcast_to(array, samples.shape)[pending_indices]

            pending_parameters = [
                np.ravel(parameter) if np.size(parameter) == 1 else select_pending(parameter)
                for parameter in parameters
            ]
            return (
                [*map(select_pending, eta)],
                pending_parameters,
                {key: select_pending(column) for key, column in data.items()},
            )

        for _ in range(_REJECTION_ROUND_COUNT):
            pending_arguments = get_pending_arguments()
            samples[pending_indices] = proposals = self.inner.draw_samples(rng, *pending_arguments)
            lower, upper = self._get_truncation_interval(pending_arguments[2])
            pending_indices = tuple(
                index[(proposals <= lower) | (proposals > upper)] for index in pending_indices
            )
        if len(pending_indices[0]):
            samples[pending_indices] = self._compute_truncated_quantile(
                np.log1p(-rng.random(len(pending_indices[0]))), *get_pending_arguments()
            )
        return samples.reshape(shape)

    def _compute_truncated_quantile(
        self, log_probability: FloatArray, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        """Return the smallest y at which the truncated distribution's log CDF is at least `log_probability`."""
        lower, upper, _ = np.broadcast_arrays(*self._get_truncation_interval(data), log_probability)
        support_lower, support_upper = self.inner.get_support_interval(data)
        lower, upper = np.maximum(lower, support_lower), np.minimum(upper, support_upper)
        log_target = (
            log_probability
            + self.inner.compute_log_interval_probability((lower, upper), eta, parameters, data).log_density
        )
        is_integer = self.support == "count"

        def is_below_quantile(y: FloatArray) -> BoolArray:
            # The negation treats NaN, from an interval whose probability is too small to compute, as 0.
            return ~(
                self.inner.compute_log_interval_probability((lower, y), eta, parameters, data).log_density
                >= log_target
            )

        return _bisect_quantile(
            is_below_quantile,
            np.maximum(lower, -1e100),
            np.minimum(upper, 2.0**53 if is_integer else 1e100),
            is_integer,
        )


def _bisect_quantile(
    is_below_quantile: Callable[[FloatArray], BoolArray],
    lower: FloatArray,
    upper: FloatArray,
    is_integer: bool,
) -> FloatArray:
    """Return the smallest y in (lower, upper] for which `is_below_quantile(y)` is false.

    Bisecting the floats' integer representations terminates within 64 iterations at any magnitude.
    """

    def to_ordinal(y: FloatArray) -> Any:
        return y.astype(np.int64) if is_integer else np.sign(y).astype(np.int64) * np.abs(y).view(np.int64)

    def from_ordinal(ordinals: Any) -> FloatArray:
        return ordinals.astype(float) if is_integer else np.copysign(np.abs(ordinals).view(float), ordinals)

    lower_ordinal, upper_ordinal = to_ordinal(lower), to_ordinal(upper)
    while (lower_ordinal + 1 < upper_ordinal).any():
        middle = np.maximum((lower_ordinal >> 1) + (upper_ordinal >> 1), lower_ordinal + 1)
        is_too_low = is_below_quantile(from_ordinal(middle)) & (middle < upper_ordinal)
        lower_ordinal, upper_ordinal = (
            np.where(is_too_low, middle, lower_ordinal),
            np.where(is_too_low, upper_ordinal, middle),
        )
    return from_ordinal(upper_ordinal)
