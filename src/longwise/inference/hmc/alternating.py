"""Alternates HMC on the latent blocks, given the dense coordinates, with HMC on the dense coordinates given them.

Joint HMC needs more steps as subjects are added, and this does not. The dense coordinates' conditional variance is
below their marginal one, which would make them autocorrelated, so their trajectories overshoot to cancel that.
"""

import math

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.cache import CompiledFunction
from longwise.compiled.memory import allocate_aligned_zeros
from longwise.inference.hmc.blocks import BlockKernel, LatentBlocks
from longwise.inference.hmc.integrator import DIVERGENCE_THRESHOLD
from longwise.inference.hmc.kernel import HMCInfo, HMCKernel

_QUARTER_PERIOD, _MAX_JITTER = math.pi / 2, 0.1
_MAX_STEP_COUNT, _INITIAL_STEP_SIZE = 192, 0.5
MAX_STEP_SIZE = _QUARTER_PERIOD * (1 + _MAX_JITTER)  # at which every trajectory has one step
# The step size is adapted to the blocks' mean acceptance rate, and a block below the minimum rate is slowed down.
_MEAN_ACCEPTANCE, _MIN_BLOCK_ACCEPTANCE, _MIN_BLOCK_SPEED = 0.96, 0.65, 0.1
_STEP_SIZE_GAIN, _BLOCK_SPEED_GAIN = 1.5, 0.15
# This proportion of the latent trajectories have finer steps, with which a block can enter and leave a stiff tail.
_FINE_PROPORTION, _SUBSTEP_COUNT = 0.05, 4
_MAX_OVERRELAXATION = 0.75


class AlternatingKernel:
    """Moves the position of `kernel`. It leaves that kernel's gradient out of date."""

    def __init__(self, kernel: HMCKernel, blocks: LatentBlocks, rng: np.random.Generator) -> None:
        self._kernel, self._blocks, self._rng = kernel, blocks, rng
        self._block_kernel = BlockKernel(blocks, kernel.target.context, rng)
        self._size = len(blocks.block_index)
        self._position, self._gradient = kernel.position[: self._size], allocate_aligned_zeros(self._size)
        # Given the latents, the dense coordinates are nearly independent standard normal along these columns.
        self.basis: FloatArray = np.eye(kernel.dense_size)
        self.angles = np.full(kernel.dense_size, _QUARTER_PERIOD)  # a trajectory's length along each column
        self.block_speeds, self.latent_step_size = np.ones(blocks.block_count), np.array([_INITIAL_STEP_SIZE])
        self._evaluation_count = -1  # of `kernel`, when `_log_densities` was computed

    def get_arrays(self) -> dict[str, FloatArray]:
        """Return the adapted state. After writing to it, evaluate the density of `kernel`."""
        return {name: getattr(self, name) for name in ("basis", "angles", "block_speeds", "latent_step_size")}

    def fit_metric(self, precision: FloatArray, conditional_means: FloatArray | None = None) -> None:
        """Set the basis and the angles from the conditional `precision`, and the conditional mean at each draw.

        Let v be the variance of those means along a column. If a draw's deviation from its conditional mean has the
        correlation -v with the previous one's, successive draws are uncorrelated.
        """
        eigenvalues, eigenvectors = np.linalg.eigh(precision)
        self.basis[:], self.angles[:] = eigenvectors / np.sqrt(eigenvalues), _QUARTER_PERIOD
        if conditional_means is not None:
            whitened = (conditional_means - conditional_means.mean(axis=0)) @ (self.basis * eigenvalues)
            variances, rotation = np.linalg.eigh(whitened.T @ whitened / len(whitened))
            self.basis[:] = self.basis @ rotation
            self.angles[:] = np.arccos(-np.clip(variances, 0, _MAX_OVERRELAXATION))

    def run_transition(self, step_size: float, *, use_surrogate: bool, is_adapting: bool = False) -> HMCInfo:
        """`step_size` and the returned acceptance rate are those of the dense coordinates."""
        kernel = self._kernel
        gradient_function = (
            kernel.target.float32_function if use_surrogate else kernel.target.float64_function
        )
        if self._evaluation_count != kernel.gradient_count:  # The position or the target may have changed.
            self._log_densities = self._blocks.compute_log_densities(self._position)
            self._evaluation_count = kernel.gradient_count
            self._update_scales()
        is_divergent, step_count = self._move_latents(gradient_function, is_adapting)
        info = self._move_dense_coordinates(gradient_function, step_size)
        kernel.set_log_density(float(self._log_densities.sum()))
        return info._replace(
            diverging=float(info.diverging or is_divergent), n_steps=info.n_steps + step_count
        )

    def _update_scales(self) -> None:
        speeds = np.append(self.block_speeds, 0)[self._blocks.block_index]
        self._block_kernel.scales[:] = self._kernel.scales[: self._size] * speeds

    def _choose_steps(self, step_size: float) -> tuple[float, int]:
        """Return a random factor for the trajectory's length, and the step count."""
        factor = 1 + _MAX_JITTER * self._rng.uniform(-1, 1)
        step_count = math.ceil(factor * _QUARTER_PERIOD / step_size)
        return factor, min(step_count, _MAX_STEP_COUNT)

    def _move_latents(self, gradient_function: CompiledFunction, is_adapting: bool) -> tuple[bool, int]:
        """Return whether a block's trajectory diverges even with fine steps, and the number of steps."""
        block_kernel, state = self._block_kernel, (self._position, self._log_densities)
        factor, step_count = self._choose_steps(self.latent_step_size[0])
        is_fine = self._rng.random() < _FINE_PROPORTION and not is_adapting
        length, fine_step_count = factor * _QUARTER_PERIOD, _SUBSTEP_COUNT * step_count
        step_count = fine_step_count if is_fine else step_count
        block_kernel.set_gradient_function(gradient_function)
        block_kernel.sample_momentum()
        errors = block_kernel.compute_proposal(*state, length, step_count)
        block_kernel.accept_proposal(*state, errors)
        is_divergent = errors > DIVERGENCE_THRESHOLD
        if is_divergent.any() and not (is_fine or is_adapting):
            # Those blocks have not moved, so this repeats their trajectories. It is a diagnosis and moves nothing.
            with self._blocks.restrict_evaluation(is_divergent):
                is_divergent &= (
                    block_kernel.compute_proposal(*state, length, fine_step_count) > DIVERGENCE_THRESHOLD
                )
        if is_adapting:
            self._adapt_latent_steps(np.exp(np.minimum(-errors, 0)))
        return bool(is_divergent.any()) and not is_adapting, step_count

    def _adapt_latent_steps(self, acceptance_rates: FloatArray) -> None:
        step_size = self.latent_step_size * math.exp(
            _STEP_SIZE_GAIN * (acceptance_rates.mean() - _MEAN_ACCEPTANCE)
        )
        self.latent_step_size[:] = np.minimum(step_size, MAX_STEP_SIZE)
        speeds = self.block_speeds * np.exp(_BLOCK_SPEED_GAIN * (acceptance_rates - _MIN_BLOCK_ACCEPTANCE))
        self.block_speeds[:] = np.clip(speeds, _MIN_BLOCK_SPEED, 1)
        self._update_scales()

    def _move_dense_coordinates(self, gradient_function: CompiledFunction, step_size: float) -> HMCInfo:
        """Drifts and kicks are scaled to form an exact rotation under a normal density with any mean."""
        kernel, (factor, step_count) = self._kernel, self._choose_steps(step_size)
        position, gradient = self._position[: kernel.dense_size], self._gradient[: kernel.dense_size]
        step_angles = factor * self.angles / step_count
        drifts, kicks = np.tan(step_angles / 2), np.sin(step_angles)
        initial_position, momentum = position.copy(), self._rng.standard_normal(kernel.dense_size)
        initial_energy = float(momentum @ momentum / 2 - self._log_densities.sum())
        for _ in range(step_count):
            position += self.basis @ (drifts * momentum)
            gradient_function(kernel.target.context, self._position, self._gradient)
            momentum += kicks * (gradient @ self.basis)
            position += self.basis @ (drifts * momentum)
        log_densities = self._blocks.compute_log_densities(self._position)
        energy = float(momentum @ momentum / 2 - log_densities.sum())
        error = energy - initial_energy if np.isfinite(energy) else math.inf
        if error < self._rng.standard_exponential():
            self._log_densities = log_densities
        else:
            position[:], energy = initial_position, initial_energy
        return HMCInfo(
            error > DIVERGENCE_THRESHOLD,
            math.exp(min(-error, 0)),
            step_count,
            factor * _QUARTER_PERIOD / step_count,
            energy + self._block_kernel.compute_kinetic_energy(),
        )
