"""The interface of a stationary Gaussian Markov process, x_t = A^h x_(t-h) + N(0, L - A^h L A^h').

`transition` is A, the transition matrix over one unit of time, and `stationary` is the covariance L. Both have
the shape (..., effects, effects), and their leading axes broadcast with those of `gap`. The *process noise* is the
matrix that must be positive definite, and that priors describe.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.model.processes.steps import round_to_steps

_MIN_STATES_PER_GAP = 8  # Below this mean, one matrix product for each gap is slower than one for each state.


class TransitionPrior(NamedTuple):
    """The default prior of one element of the transition matrix."""

    text: str  # as in [priors]
    comment: str = ""  # appended to the element's description in the table of priors


class LatentProcess(ABC):
    name: ClassVar[str]
    description: ClassVar[str]  # a noun phrase for the report
    parameter_kind: ClassVar[str]  # of the transition's elements, in the summary and in [priors]
    is_discrete: ClassVar[bool]  # whether gaps are whole numbers of steps, as opposed to real times
    is_diagonal: ClassVar[bool]  # whether each effect depends on its own past only
    bounds: ClassVar[tuple[float, float]]  # the open interval that contains each element of the transition
    stability_requirement: ClassVar[str]  # the predicate of the error message if not `is_stable`
    has_data_dependent_prior: ClassVar[bool]  # whether `get_default_prior` uses its arguments

    @abstractmethod
    def list_free_elements(self, blocks: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
        """Return the (row, column) of each parameter in the transition. `blocks` partitions the effects."""

    @abstractmethod
    def get_default_prior(
        self, row: int, column: int, scales: FloatArray, median_gap: float
    ) -> TransitionPrior:
        """Return the default prior of one element, for effects with the given `scales`.

        Raise ValueError if the process has no default at `median_gap`.
        """

    @abstractmethod
    def is_stable(self, transition: FloatArray) -> BoolArray:
        """Return whether `transition` has a stationary distribution, with the shape of its leading axes."""

    @abstractmethod
    def compute_transition(self, transition: FloatArray, gap: FloatArray | float) -> FloatArray:
        """Return A^gap. It is 0 for the infinite gap that starts a series."""

    @abstractmethod
    def compute_process_noise(self, stationary: FloatArray, transition: FloatArray) -> FloatArray: ...

    @abstractmethod
    def compute_stationary_covariance(self, process_noise: FloatArray, transition: FloatArray) -> FloatArray:
        """Invert `compute_process_noise`."""

    def compute_innovation_covariance(
        self, stationary: FloatArray, transition: FloatArray, gap: FloatArray | float
    ) -> FloatArray:
        """Return the covariance of a state given the state `gap` before it; for an infinite gap, `stationary`."""
        power = self.compute_transition(transition, gap)
        return stationary - power @ stationary @ power.mT

    def accumulate_innovations(
        self, transition: FloatArray, gap: FloatArray, innovations: FloatArray
    ) -> FloatArray:
        """Return the states x_j = A^gap_j x_(j-1) + innovations_j. It overwrites `innovations`, (..., states, effects)."""
        distinct_gaps, gap_index = np.unique(gap, return_inverse=True)
        powers = self.compute_transition(transition[..., None, :, :], distinct_gaps)
        for states in list_states_by_rank(gap)[1:]:
            innovations[..., states, :] += np.matvec(
                powers[..., gap_index[states], :, :], innovations[..., states - 1, :]
            )
        return innovations

    def convert_to_steps(
        self, elapsed: FloatArray, step: float, date_unit: str | None
    ) -> tuple[FloatArray, BoolArray]:
        """Return the times `elapsed` as gaps of this process, and whether each is valid. See `round_to_steps`."""
        if self.is_discrete:
            return round_to_steps(elapsed, step, date_unit)
        return elapsed, np.ones(np.shape(elapsed), bool)

    @property
    def unit_text(self) -> str:
        return "per step" if self.is_discrete else "per unit of time"


def multiply_by_gap(matrices: FloatArray, gap_index: np.ndarray, vectors: FloatArray) -> FloatArray:
    """Multiply each of `vectors`, (..., states, n), by its gap's matrix in `matrices`, (..., gaps, m, n)."""
    if len(gap_index) < _MIN_STATES_PER_GAP * matrices.shape[-3]:
        return np.matvec(matrices[..., gap_index, :, :], vectors)
    counts = np.bincount(gap_index, minlength=matrices.shape[-3])
    products = vectors @ matrices[..., counts.argmax(), :, :].mT
    for index in np.flatnonzero(np.arange(len(counts)) != counts.argmax()):
        states = np.flatnonzero(gap_index == index)
        products[..., states, :] = vectors.take(states, axis=-2) @ matrices[..., index, :, :].mT
    return products


def list_states_by_rank(gap: FloatArray) -> list[np.ndarray]:
    """Return the indices of all series' first states, then those of their second states, and so on."""
    is_start = np.isinf(gap)
    rank = np.arange(len(gap)) - np.flatnonzero(is_start)[np.cumsum(is_start) - 1]
    return np.split(np.argsort(rank, kind="stable"), np.cumsum(np.bincount(rank))[:-1])


def standardize_transition(transition: FloatArray, sd: FloatArray) -> FloatArray:
    """Return the transition matrix of the effects divided by their `sd`, (..., effects)."""
    return transition * (sd[..., None, :] / np.where(sd > 0, sd, 1)[..., :, None])
