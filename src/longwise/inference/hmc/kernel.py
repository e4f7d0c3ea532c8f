"""The HMC transition kernel: one chain's state and workspace, and its calls to the compiled trajectories."""

from collections.abc import Callable, Mapping, Sequence
from ctypes import c_void_p, cast
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.compiled.cache import CompiledFunction
from longwise.compiled.memory import Struct, allocate_aligned_zeros
from longwise.compiled.simd import LANE_COUNT
from longwise.inference.hmc import trajectory
from longwise.inference.hmc.blocks import LatentBlocks
from longwise.inference.hmc.integrator import HamiltonianDynamics, IntegratorState, advance_state, copy_state

MAX_DOUBLINGS = 10
# A batch of transitions cannot be interrupted, so their count times `gradient_cost` is bounded.
_MAX_BATCH_SIZE, _MAX_BATCH_COST = 128, 2_000_000


class Involution(Protocol):
    """A deterministic proposal that is its own inverse. It may change discrete state that the target holds."""

    def propose(self, position: FloatArray) -> float:
        """Change `position` in place, and return the log Jacobian: -inf where the proposal has no support."""

    def reject(self) -> None:
        """Restore the target's discrete state."""


class HMCTarget(Protocol):
    """A log density whose parameterisation may adapt to warm-up draws."""

    @property
    def float64_function(self) -> CompiledFunction: ...
    @property
    def float32_function(self) -> CompiledFunction:
        """A faster and possibly much less accurate version of `float64_function`, compiled on first use."""

    @property
    def context(self) -> Struct: ...
    @property
    def active_mask(self) -> BoolArray:
        """False for the coordinates that are padding, which stay at 0."""

    @property
    def coordinate_kinds(self) -> Sequence[str]:
        """The kind of each dense coordinate. The latent coordinates follow them, and are nearly standard normal."""

    @property
    def gradient_cost(self) -> int:
        """The approximate number of floats that one gradient evaluation processes."""

    @property
    def residual_count(self) -> int:
        """The number of structured residuals. Like the latent coordinates, it measures the amount of data."""

    def find_latent_blocks(self) -> LatentBlocks | None:
        """Return a partition of all the active latent coordinates into independent blocks, if there is one."""

    @property
    def is_adaptive(self) -> bool: ...
    def accumulate_draw(self, position: FloatArray) -> None: ...
    def update_sites(self, is_stationary: bool) -> None:
        """Refit the latent coordinates' whitening to the accumulated draws. The dense coordinates are unchanged."""

    def reparameterize(self, positions: FloatArray, gradients: FloatArray) -> None:
        """Adapt the dense coordinates, once, to (draws, dense_size) arrays, and convert the arrays in place."""

    def draw_involutions(self, rng: np.random.Generator, is_exhaustive: bool) -> Sequence[Involution]:
        """Return proposals between modes, chosen independently of the position.

        `is_exhaustive` adds those that are needed only to leave a minor mode early in the warm-up.
        """

    def get_state(self) -> dict[str, np.ndarray]: ...
    def restore_state(self, state: Mapping[str, np.ndarray]) -> None: ...


class HMCInfo(NamedTuple):
    """The statistics of one transition, under ArviZ's names."""

    diverging: float
    acceptance_rate: float
    n_steps: float
    step_size: float
    energy: float


class HMCKernel:
    def __init__(self, target: HMCTarget, rng: np.random.Generator) -> None:
        self.target, self._rng, self.dense_size = target, rng, len(target.coordinate_kinds)
        self._size = _round_up_to_lanes(len(target.active_mask))
        row_stride = _round_up_to_lanes(self.dense_size)
        self._active_mask = np.zeros(self._size)
        self._active_mask[: len(target.active_mask)] = target.active_mask
        self.max_batch_size = min(max(_MAX_BATCH_COST // target.gradient_cost, 1), _MAX_BATCH_SIZE)
        self._current, self._workspace = self._allocate_state(), self._allocate_workspace()
        self.position = self._current.get_array("position")
        self.gradient = self._current.get_array("gradient")
        self._vectors, self._statistics = map(self._workspace.get_array, ("vectors", "statistics"))
        self.gradient_count = 0
        cholesky_factor = allocate_aligned_zeros(self.dense_size, row_stride)
        self.cholesky_factor = cholesky_factor[:, : self.dense_size]
        self.scales, self._options = np.ones(self._size), (False, False)
        self._dynamics = HamiltonianDynamics(
            density_function=target.float64_function,
            surrogate_function=target.float64_function,
            context=target.context,
            size=self._size,
            dense_size=self.dense_size,
            cholesky_factor=cholesky_factor,
            row_stride=row_stride,
            scales=self.scales,
            uniform_function=cast(rng.bit_generator.ctypes.next_double, c_void_p).value,
            copy_function=copy_state,
            advance_function=advance_state,
            rng_state=rng.bit_generator.ctypes.state_address,
        )
        self._density_function = target.float64_function.bind_arguments(
            target.context, self.position, self.gradient
        )

    def _allocate_state(self) -> IntegratorState:
        return IntegratorState(
            **dict(
                zip(("position", "momentum", "gradient"), allocate_aligned_zeros(3, self._size), strict=True)
            )
        )

    def _allocate_workspace(self) -> trajectory.TrajectoryWorkspace:
        """The pages that only NUTS writes use no memory unless it runs."""
        stack = [
            dict(zip(("momentum_sum", "first_momentum", "last_momentum"), vectors, strict=True))
            for vectors in allocate_aligned_zeros(MAX_DOUBLINGS + 2, 3, self._size)
        ]
        return trajectory.TrajectoryWorkspace(
            vectors=allocate_aligned_zeros(self.max_batch_size, self._size),
            statistics=np.zeros((self.max_batch_size, trajectory.STATISTIC_COUNT)),
            active_mask=self._active_mask,
            ends=[self._allocate_state(), self._allocate_state()],
            proposal=self._allocate_state(),
            trial=self._allocate_state(),
            stack=[trajectory.Subtree(**vectors) for vectors in stack],
            max_doublings=MAX_DOUBLINGS,
            dense_weight=max(self._active_mask.sum() / max(self.dense_size, 1) - 1, 1),
        )

    def evaluate_density(self) -> float:
        """Update `gradient` and return the log density. Call it after changing `position` or the target."""
        self.gradient_count += 1
        log_density = self._density_function()
        self.set_log_density(log_density)
        return log_density

    def set_log_density(self, log_density: float) -> None:
        self._current.set_fields(log_density=log_density)

    def compute_surrogate_error(self) -> float:
        """Return the norm of the float32 gradient's error at `position`, in the units of the momentum."""
        surrogate_gradient = allocate_aligned_zeros(self._size)
        if not np.isfinite(
            self.target.float32_function(self.target.context, self.position, surrogate_gradient)
        ):
            return np.inf
        error = (surrogate_gradient - self.gradient) * self.scales
        error[: self.dense_size] = (
            self.cholesky_factor.T @ (surrogate_gradient - self.gradient)[: self.dense_size]
        )
        return float(np.linalg.norm(error))

    def sample_standard_normal(self, output: FloatArray) -> None:
        self._rng.standard_normal(out=output)  # type: ignore[type-var]
        output *= self._active_mask

    def run_transitions(
        self,
        steps: Sequence[tuple[int, float]],
        *,
        use_surrogate: bool = False,
        allow_subdivision: bool = False,
    ) -> tuple[FloatArray, FloatArray]:
        """Run a transition for each step count and step size in `steps`, of which there are at most `max_batch_size`.

        A step count of 0 selects NUTS, and the options apply to static HMC. Return the positions and the fields of
        `HMCInfo`, with a row for each transition, in arrays that the next call overwrites.
        """
        self._set_options(use_surrogate, allow_subdivision)
        vectors, statistics = self._vectors[: len(steps)], self._statistics[: len(steps)]
        statistics[:, trajectory.STEP_COUNT_COLUMN : trajectory.STEP_SIZE_COLUMN + 1] = steps
        self._rng.standard_normal(out=vectors)
        self.gradient_count += int(self._transitions_function(len(steps)))
        return vectors, statistics

    @cached_property
    def _transitions_function(self) -> Callable[[int], float]:
        return trajectory.run_transitions.bind_arguments(self._dynamics, self._current, self._workspace)

    def run_transition(self, step_count: int, step_size: float, **options: bool) -> HMCInfo:
        return HMCInfo(*self.run_transitions([(step_count, step_size)], **options)[1][0].tolist())

    def _set_options(self, use_surrogate: bool, allow_subdivision: bool) -> None:
        if (use_surrogate, allow_subdivision) != self._options:
            target, self._options = self.target, (use_surrogate, allow_subdivision)
            self._dynamics.set_fields(
                surrogate_function=target.float32_function if use_surrogate else target.float64_function
            )
            self._workspace.set_fields(allow_subdivision=allow_subdivision)

    def try_involutions(self, *, is_exhaustive: bool = False) -> bool:
        """Accept or reject each of the target's involutions, and return whether any was accepted.

        Barker's rule makes the choice between two modes of equal mass independent. Metropolis's rule would
        alternate between them, and thinned draws would then come from one mode.
        """
        is_any_accepted = False
        for involution in self.target.draw_involutions(self._rng, is_exhaustive):
            position = self.position.copy()
            gradient = self.gradient.copy()
            log_density = self._current.log_density
            log_ratio = involution.propose(self.position)
            if np.isfinite(log_ratio):
                log_ratio += self.evaluate_density() - log_density
            if self._rng.logistic() < log_ratio < np.inf:
                is_any_accepted = True
            else:
                involution.reject()
                self.position[:], self.gradient[:] = position, gradient
                self.set_log_density(log_density)
        return is_any_accepted


def _round_up_to_lanes(size: int) -> int:
    return -(-size // LANE_COUNT) * LANE_COUNT
