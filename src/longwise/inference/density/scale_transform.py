"""An adaptive coordinate for a scale parameter, which shortens the posterior's left tail.

A likelihood that depends on a variance v through v + b is flat for v far below b. In log v that region is a long,
thin tail, which a chain enters rarely and in which the metric of the bulk does not fit. The transform

    v = b ((1 + exp(u))^exponent - 1),    u = gain x + shift

makes log(v + b) linear in the sampler's coordinate x over the bulk, and gives the tail a length comparable to the
bulk's. It is a bijection with its Jacobian, so its parameters affect only the speed of mixing. They start at
b = exponent = 1, where log v = u, and are chosen once during the warm-up.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from longwise.arrays import FloatArray
from longwise.compiled.tape import TracedVector, softplus

# Candidates for b over the posterior median of v.
_LOG_OFFSET_RATIOS = np.log([1 / 64, 1 / 16, 1 / 4, 1 / 2, 1, 2, 4])
# The posterior sd of u. Under a prior that is flat in the sd, the left tail's density is exp(u / 2).
_BULK_SD = 5.0


class _Candidates(NamedTuple):
    """Each array has a row for each candidate."""

    parameters: FloatArray  # gain, shift, exponent, log b
    positions: FloatArray
    gradients: FloatArray


class ScaleTransform:
    """Maps `coordinate` to `log_value`, the log of the scale parameter to the given `power`, up to a constant."""

    def __init__(self, coordinate: TracedVector, power: float) -> None:
        self.index, self._slope = coordinate.start, 2 / power  # log v = slope * log_value
        self._parameters = coordinate.tape.ensure_traced([self._slope, 0.0, 1.0, 0.0])
        gain, shift, exponent, log_offset = map(self._parameters.get_slice, range(4))
        argument = gain * coordinate + shift
        log_growth = exponent * softplus(argument)  # log(1 + v / b)
        tangent = np.tanh(0.5 * log_growth)
        log_proportion = np.log(2 * tangent / (1 + tangent))  # log(v / (v + b)), accurate for small v
        self.log_value = (log_offset + log_growth + log_proportion) / self._slope
        self.log_jacobian = np.log(exponent * gain / self._slope) - softplus(-argument) - log_proportion

    def adapt_parameters(self, tape_values: FloatArray, positions: FloatArray, gradients: FloatArray) -> None:
        """Set the parameters in `tape_values`, and convert this coordinate's warm-up draws in place.

        `positions` and `gradients` must come from the initial parameters. The product of their variances is at
        least 1, with equality for an independent Gaussian, and the candidate with the smallest product is chosen.
        """
        if not positions.std() > 0:
            return
        median = float(np.median(self._slope * positions))
        candidates = self._build_candidates(median + _LOG_OFFSET_RATIOS[:, None], positions, gradients)
        # All candidates' positions have the same variance, so only the gradients are compared.
        variances = candidates.gradients.var(axis=1)
        best_index = min(range(len(variances)), key=variances.item)
        if np.isfinite(candidates.gradients[best_index]).all():
            tape_values[self._parameters.tape_indices], positions[:], gradients[:] = (
                array[best_index] for array in candidates
            )

    def _build_candidates(
        self, log_offset: FloatArray, positions: FloatArray, gradients: FloatArray
    ) -> _Candidates:
        """The new coordinate keeps the mean and the sd of `positions`, so that the step size stays usable."""
        log_growth = np.logaddexp(0, self._slope * positions - log_offset)
        exponent = np.minimum(log_growth.std(axis=1, keepdims=True) / _BULK_SD, 1.0)
        sigmoid = -np.expm1(-log_growth / exponent)
        argument = log_growth / exponent + np.log(sigmoid)
        gain = np.copysign(argument.std(axis=1, keepdims=True) / positions.std(), self._slope)
        shift = argument.mean(axis=1, keepdims=True) - gain * positions.mean()
        log_variance_derivative = exponent * sigmoid / -np.expm1(-log_growth)
        log_jacobian_derivative = expit(-argument) - exponent * sigmoid / np.expm1(log_growth)
        return _Candidates(
            np.hstack([gain, shift, exponent, log_offset]),
            (argument - shift) / gain,
            gain * (gradients / self._slope * log_variance_derivative + log_jacobian_derivative),
        )
