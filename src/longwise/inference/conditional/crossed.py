"""Whitened coordinates for the unknown effects of groups outside the tree, such as those of a new site."""

from collections.abc import Mapping

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.inference.conditional.density import ConditionalDensity
from longwise.inference.conditional.hmc import BlockHMC
from longwise.inference.density.subjects import find_components
from longwise.inference.hmc.blocks import InterpretedBlockKernel, LatentBlocks
from longwise.model.parameters import ParameterValues
from longwise.model.structure import Group

_MAX_NEWTON_STEPS, _NEWTON_TOLERANCE = 20, 0.1
_PROBE_COUNT, _FINITE_DIFFERENCE_STEP = 16, 1e-4


class _GroupCoordinates:
    """One group's effects b, with b[level] = center + scale @ u at each level where `is_free`.

    The prior is b_j = A_j b_(j-1) + N(0, inv(P_j)), where A_j = 0 unless the group is a latent process.
    """

    def __init__(self, group: Group, is_free: BoolArray, start: int) -> None:
        self.group, self.is_free = group, is_free
        self.gap = group.gap if group.is_process else np.full(len(is_free), np.inf)
        self._distinct_gaps, self._gap_index = np.unique(self.gap, return_inverse=True)
        self.center: FloatArray = np.zeros((is_free.sum(), len(group.effects)))
        self.indices = start + np.arange(self.center.size).reshape(self.center.shape)  # in u
        # The likelihood's negative Hessian in each free level's effects.
        self.curvature: FloatArray = np.zeros((*self.center.shape, len(group.effects)))

    def set_globals(self, values: ParameterValues, fixed_effects: FloatArray | None) -> None:
        name, size = self.group.name, len(self.group.effects)
        self._effects = np.zeros((len(self.gap), size)) if fixed_effects is None else fixed_effects.copy()
        covariance = values.compute_covariance(name)[None]
        powers: FloatArray = np.zeros((1, size, size))
        if self.group.is_process:
            process, transition = self.group.process, values.transition[name]
            covariance = process.compute_innovation_covariance(covariance, transition, self._distinct_gaps)
            powers = process.compute_transition(transition, self._distinct_gaps)
        self._precision, self._transition = (
            np.linalg.inv(covariance)[self._gap_index],
            powers[self._gap_index],
        )
        backward = self._transition.mT @ self._precision @ self._transition
        precision = (self._precision + np.roll(backward, -1, axis=0))[self.is_free] + self.curvature
        self.scale = np.linalg.inv(np.linalg.cholesky(precision)).mT

    def compute_effects(self, u: FloatArray) -> FloatArray:
        self._effects[self.is_free] = self.center + np.matvec(self.scale, u[self.indices])
        return self._effects

    def compute_log_prior(self, effects: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The log density of each level given the one before, and the gradient of their sum."""
        innovations = effects - np.matvec(self._transition, np.roll(effects, 1, axis=0))
        weighted = np.matvec(self._precision, innovations)
        gradient = np.roll(np.vecmat(weighted, self._transition), -1, axis=0) - weighted
        return -np.vecdot(innovations, weighted) / 2, gradient


class CrossedCoordinates:
    """The log density of the free crossed effects at a fixed `z`, in whitened coordinates u.

    `is_fixed` marks the levels that are given, by group. Subjects and free levels that depend on each other form one
    block. The whitening affects efficiency only.
    """

    def __init__(
        self,
        density: ConditionalDensity,
        design: Design,
        subject_index: IntArray,
        is_fixed: Mapping[str, BoolArray],
    ) -> None:
        self._density, self._groups, size = density, dict[str, _GroupCoordinates](), 0
        for group in density.crossed_groups:
            is_free = ~is_fixed.get(group.name, np.zeros(len(group.labels), bool))
            if is_free.any():
                self._groups[group.name] = _GroupCoordinates(group, is_free, size)
                size += self._groups[group.name].center.size
        self.z: FloatArray | float = 0.0
        self.block_index = np.empty(size, np.int64)
        self._assign_blocks(design, subject_index)

    def _assign_blocks(self, design: Design, subject_index: IntArray) -> None:
        """Find the connected components of subjects and levels.

        A level's node represents its term of the prior, which in a latent process involves the previous level.
        """
        node_count, edges, nodes = self._density.subject_count, [np.empty((2, 0), np.int64)], {}
        for name, coordinates in self._groups.items():
            nodes[name] = node_count + np.arange(len(coordinates.gap))
            node_count += len(coordinates.gap)
            for table, level in coordinates.group.level.items():
                subjects = subject_index[design.records[table].row]
                edges.append(np.array([subjects, nodes[name][level]])[:, coordinates.is_free[level]])
            successors = nodes[name][np.isfinite(coordinates.gap) & np.roll(coordinates.is_free, 1)]
            edges.append(np.array([successors - 1, successors]))
        blocks = find_components(np.hstack(edges), node_count)
        self.block_count, self._subject_blocks = int(blocks.max()) + 1, blocks[: self._density.subject_count]
        self._level_blocks = {name: blocks[indices] for name, indices in nodes.items()}
        for name, coordinates in self._groups.items():
            self.block_index[coordinates.indices] = self._level_blocks[name][coordinates.is_free, None]

    def set_globals(self, values: ParameterValues, fixed_effects: Mapping[str, FloatArray]) -> None:
        for name, coordinates in self._groups.items():
            coordinates.set_globals(values, fixed_effects.get(name))

    def set_position(self, u: FloatArray) -> dict[str, FloatArray]:
        """Writes the effects at u to the density, and returns them."""
        effects = {name: coordinates.compute_effects(u) for name, coordinates in self._groups.items()}
        self._density.set_crossed_effects(effects)
        return effects

    def compute_log_densities(self, u: FloatArray) -> FloatArray:
        effects = self.set_position(u)
        log_densities = np.bincount(
            self._subject_blocks, self._density.compute_log_densities(self.z), self.block_count
        )
        for name, coordinates in self._groups.items():
            log_prior = coordinates.compute_log_prior(effects[name])[0]
            log_densities += np.bincount(self._level_blocks[name], log_prior, self.block_count)
        return log_densities

    def compute_gradient(self, u: FloatArray) -> FloatArray:
        effects, gradient = self.set_position(u), np.empty(len(u))
        for name, level_gradients in self._density.compute_crossed_gradients(self.z, self._groups).items():
            coordinates = self._groups[name]
            level_gradients += coordinates.compute_log_prior(effects[name])[1]
            gradient[coordinates.indices] = np.vecmat(level_gradients[coordinates.is_free], coordinates.scale)
        return gradient

    def make_hmc(self, rng: np.random.Generator) -> BlockHMC:
        """Return a sampler of u, with one chain for each block."""
        blocks = LatentBlocks(self.block_index, self.block_count, self.compute_log_densities)
        return BlockHMC(
            InterpretedBlockKernel(blocks, self.compute_gradient, rng),
            self.compute_log_densities,
            self.compute_gradient,
        )

    def move_center_to_mode(self) -> None:
        """Moves u = 0 to the mode at z = 0, by Newton steps with the whitening as the Hessian, and backtracking."""
        self.z, u, step_sizes = 0.0, np.zeros(len(self.block_index)), np.ones(self.block_count)
        log_densities = None
        for _ in range(_MAX_NEWTON_STEPS):
            gradient = self.compute_gradient(u)
            if np.abs(gradient).max() < _NEWTON_TOLERANCE:
                break
            log_densities = self.compute_log_densities(u) if log_densities is None else log_densities
            proposal = u + step_sizes[self.block_index] * gradient
            proposed_densities = self.compute_log_densities(proposal)
            is_better = proposed_densities >= log_densities
            u = np.where(is_better[self.block_index], proposal, u)
            log_densities = np.where(is_better, proposed_densities, log_densities)
            step_sizes = np.where(is_better, np.minimum(2 * step_sizes, 1), step_sizes / 4)
        for name, effects in self.set_position(u).items():
            self._groups[name].center = effects[self._groups[name].is_free]

    def estimate_curvature(self, rng: np.random.Generator) -> None:
        """Estimates each level's block of the Hessian at the center. It takes effect at the next `set_globals`.

        All levels are perturbed at once, with random signs, so that their cross terms average to 0.
        """
        center = self.set_position(np.zeros(len(self.block_index)))
        gradients = self._density.compute_crossed_gradients(0.0, self._groups)
        for name, coordinates in self._groups.items():
            is_free, curvature = coordinates.is_free, np.zeros_like(coordinates.curvature)
            for effect, _ in np.ndindex(curvature.shape[1], _PROBE_COUNT):
                scale = np.linalg.norm(coordinates.scale[:, effect], axis=1)
                step = _FINITE_DIFFERENCE_STEP * scale * rng.choice([-1, 1], len(scale))
                effects = center[name].copy()
                effects[is_free, effect] += step
                self._density.set_crossed_effects(center | {name: effects})
                change = self._density.compute_crossed_gradients(0.0, [name])[name] - gradients[name]
                curvature[:, effect] -= change[is_free] / step[:, None] / _PROBE_COUNT
            eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(curvature + curvature.mT) / 2)
            coordinates.curvature = eigenvectors * np.maximum(eigenvalues, 0)[:, None, :] @ eigenvectors.mT
