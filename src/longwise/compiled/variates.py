"""A NumPy `Generator` that draws large arrays of normal and Poisson variates with SIMD instructions."""

import math
from typing import Any

import numpy as np

from longwise.compiled.cache import CompiledFunction
from longwise.compiled.elementary import exp, log
from longwise.compiled.memory import DoubleVectorPointer
from longwise.compiled.simd import LANE_COUNT, reduce_sum, select_less, splat, sqrt

_MIN_TOTAL_COUNT = 1_000_000  # Fewer variates take less time than loading the machine code.
_MIN_ARRAY_SIZE = 2048
_MAX_INVERSION_RATE = 32.0
_NEGLIGIBLE_PROBABILITY = 1e-18  # It is below exp(-_MAX_INVERSION_RATE), and the resolution of a uniform.


@CompiledFunction
def transform_to_normals(values: DoubleVectorPointer, pair_count: int) -> float:
    """Overwrite `pair_count` pairs of vectors of uniforms on [0, 1) with their Box-Muller transform."""
    for pair in range(pair_count):
        radius = sqrt(-2.0 * log(1.0 - values[2 * pair]))
        quarter_angle = (values[2 * pair + 1] - 0.5) * (math.pi / 2)
        square, sine = quarter_angle * quarter_angle, splat(1.0)
        for degree in range(15, 1, -2):  # The Taylor series' next term is below 5e-17.
            sine = 1.0 - sine * (square * (1.0 / (degree * (degree - 1))))
        sine *= quarter_angle
        cosine = sqrt(1.0 - sine * sine)
        for _ in range(2):
            sine, cosine = 2.0 * sine * cosine, 1.0 - 2.0 * sine * sine
        values[2 * pair], values[2 * pair + 1] = radius * cosine, radius * sine
    return 0.0


@CompiledFunction
def transform_to_counts(values: DoubleVectorPointer, rates: DoubleVectorPointer, vector_count: int) -> float:
    """Overwrite uniforms on [0, 1) with their Poisson quantiles, by sequential search.

    The result is 0 for a rate that is not in (0, `_MAX_INVERSION_RATE`).
    """
    for index in range(vector_count):
        rate = select_less(rates[index], _MAX_INVERSION_RATE, rates[index], 0.0)
        probability, count, step = exp(-rate), splat(0.0), 0.0
        remainder = values[index] - probability
        while True:
            is_active = splat(0.0)
            for _ in range(3):  # The test for termination costs more than a step.
                step += 1.0
                probability *= rate * (1.0 / step)
                is_active = select_less(
                    remainder, 0.0, 0.0, select_less(_NEGLIGIBLE_PROBABILITY, probability, 1.0, 0.0)
                )
                count += is_active
                remainder -= probability
            if reduce_sum(is_active) == 0:
                break
        values[index] = count
    return 0.0


class SimdGenerator(np.random.Generator):
    """Its distributions are NumPy's. So are its streams, for the first `_MIN_TOTAL_COUNT` variates in large arrays."""

    _total_count = 0

    def _should_vectorize(self, size: int) -> bool:
        if size < _MIN_ARRAY_SIZE:
            return False
        self._total_count += size
        return self._total_count > _MIN_TOTAL_COUNT

    def standard_normal(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        count = int(np.prod(size or 0)) if out is None else out.size
        if dtype is not np.float64 or not self._should_vectorize(count):
            return super().standard_normal(size, dtype, out)
        result = self.random(size, out=out)
        values, pair_count = result.ravel("K"), count // (2 * LANE_COUNT)
        transform_to_normals(values, pair_count)
        super().standard_normal(out=values[pair_count * 2 * LANE_COUNT :])
        return result

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        if size is not None or not self._should_vectorize(np.size(lam)):
            return super().poisson(lam, size)
        rates = np.ascontiguousarray(lam, float).ravel()
        values, vector_count = self.random(len(rates)), len(rates) // LANE_COUNT
        transform_to_counts(values, rates, vector_count)
        counts, is_drawn = values.astype(np.int64), (rates >= 0) & (rates < _MAX_INVERSION_RATE)
        is_drawn[vector_count * LANE_COUNT :] = False
        remaining_indices = np.flatnonzero(~is_drawn)
        counts[remaining_indices] = super().poisson(rates[remaining_indices])  # It rejects invalid rates.
        return counts.reshape(np.shape(lam))
