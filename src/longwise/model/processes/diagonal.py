"""Processes whose transition matrix is diagonal, with one autocorrelation for each effect."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.model.processes.base import LatentProcess, list_states_by_rank

_MAX_SEQUENTIAL_STATES = 64


class DiagonalProcess(LatentProcess):
    parameter_kind = "autocorrelation"
    is_diagonal = True

    @abstractmethod
    def compute_noise_ratio(self, transition: FloatArray) -> FloatArray:
        """Return the elementwise ratio of the process noise to the stationary covariance."""

    def list_free_elements(self, blocks: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
        return [(index, index) for index in range(sum(map(len, blocks)))]

    def is_stable(self, transition: FloatArray) -> BoolArray:
        autocorrelation = get_diagonal(transition)
        return ((autocorrelation > self.bounds[0]) & (autocorrelation < self.bounds[1])).all(axis=-1)

    def compute_transition(self, transition: FloatArray, gap: FloatArray | float) -> FloatArray:
        return make_diagonal(_compute_powers(transition, gap))

    def compute_process_noise(self, stationary: FloatArray, transition: FloatArray) -> FloatArray:
        return stationary * self.compute_noise_ratio(transition)

    def compute_stationary_covariance(self, process_noise: FloatArray, transition: FloatArray) -> FloatArray:
        return process_noise / self.compute_noise_ratio(transition)

    def compute_innovation_covariance(
        self, stationary: FloatArray, transition: FloatArray, gap: FloatArray | float
    ) -> FloatArray:
        powers = _compute_powers(transition, gap)
        return stationary * (1 - powers[..., :, None] * powers[..., None, :])

    def accumulate_innovations(
        self, transition: FloatArray, gap: FloatArray, innovations: FloatArray
    ) -> FloatArray:
        """Long series use a prefix scan along the states, whose stride doubles in each pass."""
        distinct_gaps, gap_index = np.unique(gap, return_inverse=True)
        powers = _compute_powers(transition[..., None, :, :], distinct_gaps)
        if len(gap) and len(states_by_rank := list_states_by_rank(gap)) <= _MAX_SEQUENTIAL_STATES:
            for states in states_by_rank[1:]:
                previous = innovations.take(states - 1, axis=-2) * powers.take(gap_index[states], axis=-2)
                innovations[..., states, :] = previous + innovations.take(states, axis=-2)
            return innovations
        powers, stride = powers[..., gap_index, :], 1
        while powers.any():
            innovations[..., stride:, :] += powers[..., stride:, :] * innovations[..., :-stride, :]
            powers[..., stride:, :] *= powers[..., :-stride, :]
            stride *= 2
        return innovations


def get_diagonal(matrix: FloatArray) -> FloatArray:
    return np.diagonal(matrix, axis1=-2, axis2=-1)


def make_diagonal(diagonal: FloatArray) -> FloatArray:
    """Return (..., size, size) matrices with the given `diagonal`, (..., size)."""
    return np.where(np.eye(diagonal.shape[-1], dtype=bool), diagonal[..., None], 0.0)


def multiply_autocorrelations(transition: FloatArray) -> FloatArray:
    """Return the matrix of A_aa A_bb."""
    autocorrelation = get_diagonal(transition)
    return autocorrelation[..., :, None] * autocorrelation[..., None, :]


def _compute_powers(transition: FloatArray, gap: FloatArray | float) -> FloatArray:
    return np.power(get_diagonal(transition), np.asarray(gap)[..., None])
