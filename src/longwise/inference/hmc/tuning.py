"""The tuning parameters of a chain's transitions: which algorithm runs, and with which step size."""

import math
from dataclasses import dataclass

import numpy as np

from longwise.arrays import FloatArray
from longwise.inference.hmc import alternating
from longwise.inference.hmc.integrator import END_DRIFT, MIN_PROCESSED_STEPS
from longwise.inference.hmc.kernel import HMCInfo, HMCKernel

# A quarter period makes successive draws of a Gaussian independent. Longer trajectories raise the ESS of means, but
# lower that of sds and quantiles. A large posterior has more coordinates that the metric underestimates.
_TRAJECTORY_LENGTHS, _LARGE_TRAJECTORY_LENGTHS = (1.35, 1.95), (1.5, 1.9)
_STATIC_TARGET_ACCEPTANCE, _NUTS_TARGET_ACCEPTANCE, _ALTERNATING_TARGET_ACCEPTANCE = 0.89, 0.88, 0.94
_MAX_STEP_SIZE, _MIN_STEP_COUNT, _MAX_STEP_COUNT = 1.5, 2, 192
_INITIAL_STEP_SIZE, _RESTART_ADAPTATION_COUNT = 0.25, 4
_NOMINAL_MAX_ERROR = 3.0  # in standard errors: about the largest of 100 estimates
# Among static trajectories, the proportion of NUTS transitions, which cross a flat tail in one trajectory. NUTS has
# no correction at its endpoints, so its steps are shorter.
_NUTS_PROPORTION, _NUTS_STEP_FACTOR, _MAX_NUTS_STEP_SIZE = 0.1, 0.85, 0.8


@dataclass
class Tuning:
    is_large: bool  # if so, static trajectories are neither subdivided nor mixed with NUTS
    is_static: bool
    is_alternating: bool = False  # whether `AlternatingKernel` replaces joint static HMC
    use_surrogate: bool = False  # whether static HMC uses float32 gradients within a trajectory
    step_size: float = _INITIAL_STEP_SIZE
    adaptation_count: int = 0  # transitions that the step size has been adapted to
    mean_log_step_size: float = 0.0

    def run_transitions(
        self, kernel: HMCKernel, rng: np.random.Generator, count: int
    ) -> tuple[FloatArray, FloatArray]:
        nuts_proportion = _NUTS_PROPORTION if self.is_static and not self.is_large else 0
        nuts_steps = 0, min(_NUTS_STEP_FACTOR * self.step_size, _MAX_NUTS_STEP_SIZE)
        steps = [
            nuts_steps if selector < nuts_proportion else self._choose_steps(jitter)
            for selector, jitter in rng.random((count, 2)).tolist()
        ]
        return kernel.run_transitions(
            steps, use_surrogate=self.use_surrogate, allow_subdivision=not self.is_large
        )

    def _choose_steps(self, jitter: float) -> tuple[int, float]:
        """Return the step count, which is 0 for NUTS, and the step size.

        `jitter` is uniform on (0, 1), so that the length cannot resonate with any coordinate's period.
        """
        if not self.is_static:
            return 0, self.step_size
        shortest, longest = _LARGE_TRAJECTORY_LENGTHS if self.is_large else _TRAJECTORY_LENGTHS
        length = shortest + (longest - shortest) * jitter
        if not self.is_large and length <= _MIN_STEP_COUNT * self.step_size:
            return _MIN_STEP_COUNT, length / _MIN_STEP_COUNT
        end_shortening = 2 * (1 - END_DRIFT)
        step_count = max(math.ceil(length / self.step_size + end_shortening), MIN_PROCESSED_STEPS)
        return min(step_count, _MAX_STEP_COUNT), length / (step_count - end_shortening)

    def run_adaptation_transition(self, kernel: HMCKernel, rng: np.random.Generator) -> HMCInfo:
        return kernel.run_transition(
            *self._choose_steps(rng.random()),
            use_surrogate=self.use_surrogate,
            allow_subdivision=not self.is_large,
        )

    def adapt_step_size(self, info: HMCInfo) -> None:
        """Take a Robbins-Monro step on the log step size, and update its recency-weighted mean."""
        self.use_surrogate &= not info.diverging  # if rounding was the cause, no smaller step would help
        target_acceptance = _STATIC_TARGET_ACCEPTANCE if self.is_static else _NUTS_TARGET_ACCEPTANCE
        acceptance_error = info.acceptance_rate - (
            _ALTERNATING_TARGET_ACCEPTANCE if self.is_alternating else target_acceptance
        )
        self.adaptation_count += 1
        self.step_size = min(
            self.step_size * math.exp(acceptance_error * 3 / (self.adaptation_count + 4) ** 0.7),
            alternating.MAX_STEP_SIZE if self.is_alternating else _MAX_STEP_SIZE,
        )
        self.mean_log_step_size += (
            (math.log(self.step_size) - self.mean_log_step_size) * 2 / (self.adaptation_count + 1)
        )

    def restart_adaptation(self) -> None:
        self.adaptation_count = min(self.adaptation_count, _RESTART_ADAPTATION_COUNT)

    def stop_alternating(self) -> None:
        self.is_alternating, self.step_size, self.adaptation_count = False, _INITIAL_STEP_SIZE, 0

    def finish_adaptation(self) -> None:
        self.step_size = math.exp(self.mean_log_step_size)


def is_autocorrelated(positions: FloatArray, max_autocorrelation: float) -> bool:
    """Return whether a column of `positions` is constant, or has a lag-1 autocorrelation over `max_autocorrelation`.

    The largest of many estimates has a large error. Beyond `_NOMINAL_MAX_ERROR`, that is added to the threshold.
    """
    (draw_count, dimension), variances = positions.shape, positions.var(axis=0)
    excess_error = max(math.sqrt(2 * math.log(max(dimension, 1))) - _NOMINAL_MAX_ERROR, 0)
    threshold = max_autocorrelation + excess_error * max(1 - max_autocorrelation**2, 0) / math.sqrt(
        draw_count
    )
    # A coordinate's mean squared jump is 2 * variance * (1 - autocorrelation).
    return bool(((np.diff(positions, axis=0) ** 2).mean(axis=0) <= 2 * variances * (1 - threshold)).any())
