"""Runs and tunes Markov chains for many independent blocks of coordinates, whose density changes between draws."""

from collections.abc import Callable

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.memory import allocate_aligned_zeros
from longwise.errors import LimitError
from longwise.inference.hmc.blocks import BlockKernel

# About pi / 2, after which a standard normal position is independent of the start.
_TRAJECTORY_LENGTHS = 1.4, 1.8
_MIN_STEP_COUNT, _MAX_STEP_COUNT = 3, 500
_MIN_TRANSITION_COUNT, _MAX_TRANSITION_COUNT = 3, 2000
_MAX_REJECTION_RATE, _MAX_SCALE = 0.2, 1.5
_MAX_AUTOCORRELATION, _MAX_SHIFT, _MAX_RESIDUAL_SHIFT = 0.25, 0.25, 0.02
# A shift costs two gradients. It is measured at this many consecutive draws, and afterwards at this interval.
_INITIAL_SHIFT_COUNT, _SHIFT_INTERVAL = 64, 7


class BlockHMC:
    """One Markov chain for each block of `kernel`.

    `evaluate_density` returns the blocks' terms at a position, and is called first after each change of the density.
    `compute_gradient` returns the gradient of their sum. With `allow_single_transition`, `transition_count` starts at 1,
    and stays below its usual minimum while `update_tuning` finds that sufficient.
    """

    def __init__(
        self,
        kernel: BlockKernel,
        evaluate_density: Callable[[FloatArray], FloatArray],
        compute_gradient: Callable[[FloatArray], FloatArray],
        *,
        allow_single_transition: bool = False,
    ) -> None:
        self._kernel, self._evaluate_density, self._compute_gradient = (
            kernel,
            evaluate_density,
            compute_gradient,
        )
        self._block_index, self._block_count = kernel.blocks.block_index, kernel.blocks.block_count
        self._is_active = self._block_index < self._block_count
        self.position: FloatArray = allocate_aligned_zeros(len(self._block_index))
        self._needs_scales = allow_single_transition
        self._set_tuning(_MIN_STEP_COUNT, 1 if allow_single_transition else _MIN_TRANSITION_COUNT)

    def _set_tuning(self, step_count: int, transition_count: int) -> None:
        if step_count > _MAX_STEP_COUNT or transition_count > _MAX_TRANSITION_COUNT:
            raise LimitError(
                "The latent effects could not be sampled given the stated outcomes, which are improbable under "
                "the fit. Check those outcomes, the rows' covariates, and that the fit has converged."
            )
        self._step_count, self.transition_count = step_count, transition_count
        self._sample_count, self._rejection_counts = 0, np.zeros(self._block_count)
        self._sums, self._squares, self._shift_squares = np.zeros((3, len(self.position)))
        self._gradient_sums, self._gradient_products = np.zeros((2, len(self.position)))
        self._shift_count = self._draw_count = 0
        self._residual_gradient: FloatArray | None = (
            None  # At `position`, if the next shift is to be measured.
        )

    def _compute_residual_gradient(self) -> FloatArray:
        """The gradient of the log density less that of a standard normal, at `position`."""
        return self._compute_gradient(self.position) + self.position

    def run_transitions(self, rng: np.random.Generator, count: int, step_count: int | None = None) -> None:
        """Update `position` in place by `count` transitions under the current density."""
        kernel, position = self._kernel, self.position
        kernel.rng, log_densities = rng, self._evaluate_density(position)
        if self._residual_gradient is not None:
            self._shift_squares += (self._compute_residual_gradient() - self._residual_gradient) ** 2
            self._shift_count += 1
        for length in rng.uniform(*_TRAJECTORY_LENGTHS, count).tolist():
            kernel.sample_momentum()
            errors = kernel.compute_proposal(position, log_densities, length, step_count or self._step_count)
            self._rejection_counts += ~kernel.accept_proposal(position, log_densities, errors)
            self._sample_count += 1
            self._sums += position
            self._squares += position * position
        self._draw_count, self._residual_gradient = self._draw_count + 1, None
        if self.transition_count < _MIN_TRANSITION_COUNT and (
            self._draw_count <= _INITIAL_SHIFT_COUNT or self._draw_count % _SHIFT_INTERVAL == 0
        ):
            self._residual_gradient = self._compute_residual_gradient()
            if (
                self._needs_scales
            ):  # The first pilot run is within the consecutive draws, at one transition each.
                self._gradient_sums += self._residual_gradient
                self._gradient_products += self._residual_gradient * position

    def update_tuning(self) -> bool:
        """Sets the scales once, or raises the step count or `transition_count` as needed. Returns whether it did.

        Steps shrink until no block rejects too often. A coordinate with a variance above 1, as under censoring,
        moves by a random walk, so `transition_count` is proportional to the largest variance.
        """
        sample_count = self._sample_count
        allowed_rejections = _MAX_REJECTION_RATE * sample_count
        is_active, scales = self._is_active, self._kernel.scales[self._is_active]
        variances = (self._squares / sample_count - (self._sums / sample_count) ** 2)[is_active] / scales**2
        variances /= 1 + 6 * np.sqrt(2 / sample_count)  # This discounts their sampling error.
        required_count = _MIN_TRANSITION_COUNT * variances.max()
        is_short = self.transition_count < _MIN_TRANSITION_COUNT
        if self._rejection_counts.max() > allowed_rejections + 3 * np.sqrt(allowed_rejections):
            self._set_tuning(self._step_count * 5 // 3, self.transition_count)
            self.position[:] = 0  # a chain that never moved may be where no step size succeeds
        elif self._needs_scales:
            # By Stein's identity, the variance is 1 + this covariance. That has far less noise than `variances`.
            covariances = (
                self._gradient_products - self._sums * self._gradient_sums / sample_count
            ) / sample_count
            self._kernel.scales[is_active] = np.sqrt(np.clip(1 + covariances[is_active], 1, _MAX_SCALE**2))
            self._needs_scales = False
            self._set_tuning(self._step_count, self.transition_count)
        elif is_short:
            if not self._has_enough_transitions(variances):
                self._set_tuning(self._step_count, self.transition_count + 1)
        elif required_count > self.transition_count:
            self._set_tuning(self._step_count, min(int(1.2 * required_count) + 1, 2 * self.transition_count))
        return not self._sample_count

    def _has_enough_transitions(self, variances: FloatArray) -> bool:
        """Whether `transition_count` decorrelates every coordinate, and absorbs the density's change between draws.

        In whitened coordinates, the change in the gradient is the shift of the mean in sds. A transition leaves
        that shift times its autocorrelation, which arises from rejections and from an incomplete rotation. A small
        autocorrelation is not measurable, so the shift for each transition is bounded too.
        """
        discounted_rejections = np.maximum(self._rejection_counts - 2 * np.sqrt(self._rejection_counts), 0)
        rejection_rates = discounted_rejections[self._block_index[self._is_active]] / self._sample_count
        autocorrelations = rejection_rates + np.cos(np.pi / 2 / np.sqrt(np.maximum(variances, 1)))
        autocorrelations **= self.transition_count
        shifts = (self._kernel.scales * np.sqrt(self._shift_squares / max(self._shift_count, 1)))[
            self._is_active
        ]
        return bool(
            autocorrelations.max() <= _MAX_AUTOCORRELATION
            and shifts.max() <= _MAX_SHIFT * self.transition_count
            and (autocorrelations * shifts).max() <= _MAX_RESIDUAL_SHIFT
        )
