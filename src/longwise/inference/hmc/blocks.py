"""HMC for independent blocks of nearly standard normal coordinates, which share gradients and accept separately.

An energy error grows with the number of coordinates that one acceptance covers. Here that is one block's, so the step
size does not shrink as blocks are added.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.compiled.cache import CompiledFunction, inlined
from longwise.compiled.memory import FloatPointer, Struct, allocate_aligned_zeros, call_indirect


class LatentBlocks(NamedTuple):
    """A partition of some coordinates. Given the others, the log density is a sum with one term for each block."""

    block_index: IntArray  # of each coordinate, or `block_count` for one in no block
    block_count: int
    # From a position to each block's term, which is -inf outside the support, followed by the rest of the log density.
    compute_log_densities: Callable[[FloatArray], FloatArray]
    # Within this context, only the terms and gradients of the blocks in the given mask need be valid.
    restrict_evaluation: Callable[[BoolArray], AbstractContextManager[object]] = nullcontext


class BlockDynamics(Struct):
    gradient_function: int  # the address of a function (context, position, gradient)
    context: int
    size: int
    position: FloatPointer
    momentum: FloatPointer
    gradient: FloatPointer
    scales: FloatPointer


@inlined
def _run_stage(dynamics: BlockDynamics, step_size: float, step_count: int, stage: int) -> None:
    """Kick by `gradient` unless `stage` is 0, then rotate to where the next gradient or the endpoint is evaluated."""
    position, momentum, gradient = dynamics.position, dynamics.momentum, dynamics.gradient
    scales, unit_tangent, is_interior = dynamics.scales, math.tan(step_size / 4), 0 < stage < step_count
    for i in range(dynamics.size):
        tangent = scales[i] * unit_tangent
        sine = 2 * tangent / (1 + tangent * tangent)
        cosine, x = 1 - sine * tangent, position[i]
        kick = 2 * sine * (gradient[i] + x)
        p = momentum[i] + (kick if (stage > 0) & (tangent != 0) else 0.0)  # a fixed one's may be NaN
        if is_interior:  # This step's second rotation and the next one's first form one.
            sine, cosine = 2 * sine * cosine, 1 - 2 * sine * sine
        position[i], momentum[i] = cosine * x + sine * p, cosine * p - sine * x


@CompiledFunction
def integrate_blocks(dynamics: BlockDynamics, step_size: float, step_count: int) -> float:
    """Each step is a rotation, which is exact for a standard normal, a kick by the rest of the force, and a rotation.

    The kick's size makes a constant force exact too. The endpoints need no gradient, and a force that depends on the
    position alone keeps the map reversible and volume-preserving, so `gradient_function` may be approximate.
    """
    for stage in range(step_count + 1):
        if stage:
            call_indirect(dynamics.gradient_function, dynamics.context, dynamics.position, dynamics.gradient)
        _run_stage(dynamics, step_size, step_count, stage)
    return 0.0


@CompiledFunction
def integrate_stage(dynamics: BlockDynamics, step_size: float, step_count: int, stage: int) -> float:
    """Run one stage of `integrate_blocks`, with a `gradient` that the caller has written."""
    _run_stage(dynamics, step_size, step_count, stage)
    return 0.0


class BlockKernel:
    """`scales` holds each coordinate's velocity. It is 0 for a coordinate in no block, which never moves."""

    def __init__(self, blocks: LatentBlocks, context: Struct | None, rng: np.random.Generator) -> None:
        self.blocks, self.rng, size = blocks, rng, len(blocks.block_index)
        self._proposal, self._momentum, gradient = (allocate_aligned_zeros(size) for _ in range(3))
        self._initial_momentum = np.zeros(size)
        self.scales: FloatArray = (blocks.block_index < blocks.block_count).astype(float)
        self._dynamics = BlockDynamics(
            context=context or 0,
            size=size,
            position=self._proposal,
            momentum=self._momentum,
            gradient=gradient,
            scales=self.scales,
        )

    def set_gradient_function(self, function: CompiledFunction) -> None:
        self._dynamics.set_fields(gradient_function=function)

    def _integrate_trajectory(self, step_size: float, step_count: int) -> None:
        integrate_blocks(self._dynamics, step_size, step_count)

    def sample_momentum(self) -> None:
        self.rng.standard_normal(out=self._initial_momentum)

    def compute_proposal(
        self, position: FloatArray, log_densities: FloatArray, length: float, step_count: int
    ) -> FloatArray:
        """Integrate from `position`, whose terms are `log_densities`, and return each block's energy error."""
        block_index, block_count, compute_log_densities, _ = self.blocks
        self._proposal[:], self._momentum[:] = position, self._initial_momentum
        self._integrate_trajectory(length / step_count, step_count)
        self._proposed_log_densities = compute_log_densities(self._proposal)[:block_count]
        squares = self._momentum * self._momentum - self._initial_momentum * self._initial_momentum
        kinetic_change = np.bincount(block_index, squares, block_count)[:block_count] / 2
        errors = kinetic_change + log_densities[:block_count] - self._proposed_log_densities
        return np.where(np.isnan(errors), np.inf, errors)

    def accept_proposal(
        self, position: FloatArray, log_densities: FloatArray, energy_errors: FloatArray
    ) -> np.ndarray:
        """Apply the Metropolis rule to each block, in place, and return which blocks moved."""
        is_accepted = energy_errors < self.rng.standard_exponential(len(energy_errors))
        np.copyto(position, self._proposal, where=np.append(is_accepted, False)[self.blocks.block_index])
        np.copyto(log_densities[: len(is_accepted)], self._proposed_log_densities, where=is_accepted)
        return is_accepted

    def compute_kinetic_energy(self) -> float:
        """Return that of the last sampled momentum, over the coordinates in blocks."""
        return float(self._initial_momentum @ (self._initial_momentum * (self.scales != 0)) / 2)


class InterpretedBlockKernel(BlockKernel):
    """A kernel whose gradient is the Python function `compute_gradient`."""

    def __init__(
        self,
        blocks: LatentBlocks,
        compute_gradient: Callable[[FloatArray], FloatArray],
        rng: np.random.Generator,
    ) -> None:
        super().__init__(blocks, None, rng)
        self._compute_gradient = compute_gradient

    def _integrate_trajectory(self, step_size: float, step_count: int) -> None:
        for stage in range(step_count + 1):
            if stage:
                self._dynamics.get_array("gradient")[:] = self._compute_gradient(self._proposal)
            integrate_stage(self._dynamics, step_size, step_count, stage)
