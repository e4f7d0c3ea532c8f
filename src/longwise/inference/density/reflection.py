"""Proposals that negate autocorrelations of an ar1 process, to move between the posterior's mirror modes.

A proposal keeps the stationary covariance, so over even gaps it leaves the likelihood unchanged. Each
autocorrelation's coordinate has an orientation of 1 or -1 on the tape, which the proposal negates too. The mirror
mode then has the same coordinates as the current one, and one metric serves both.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from longwise.arrays import BoolArray, FloatArray, IntArray


class AutocorrelationCoordinate(NamedTuple):
    """The autocorrelation is lower + (upper - lower) expit(orientation (coordinate + offset))."""

    lower: float
    upper: float  # equal to `lower` if the prior fixes the value
    position_index: int = 0
    offset: float = 0.0
    orientation_address: int = 0  # an index into the tape's values

    def compute_value(self, position: FloatArray, tape_values: FloatArray) -> float:
        log_odds = tape_values[self.orientation_address] * (position[self.position_index] + self.offset)
        return self.lower + (self.upper - self.lower) * float(expit(log_odds))


class CorrelationCoordinates(NamedTuple):
    """The partial correlations of one block's innovations."""

    effects: IntArray
    indices: IntArray


@dataclass(frozen=True, eq=False)
class ProcessCoordinates:
    autocorrelations: list[AutocorrelationCoordinate] = field(default_factory=list)  # one per effect
    correlations: list[CorrelationCoordinates] = field(default_factory=list)  # for blocks that estimate them


@dataclass(frozen=True, eq=False)
class Reflection:
    """An involution of the position and the orientations, which negates the autocorrelations of `effects`."""

    process: ProcessCoordinates
    effects: IntArray
    # Per effect of the process: the indices of the whitened states that are negated with its autocorrelation.
    latent_indices: list[IntArray]
    tape_values: FloatArray

    def propose(self, position: FloatArray) -> float:
        """Change `position` in place, and return the log Jacobian: -inf where the proposal has no support."""
        coordinates = self.process.autocorrelations
        current = np.array([entry.compute_value(position, self.tape_values) for entry in coordinates])
        proposed, log_jacobian = current.copy(), 0.0
        proposed[self.effects] *= -1
        self._negate_orientations()
        for effect in self.effects:
            position[self.latent_indices[effect]] *= -1
            lower, upper, index, offset, address = coordinates[effect]
            if lower != -upper:  # between symmetric bounds, the orientation alone negates the value
                old_value, new_value = current[effect], proposed[effect]
                if not (lower < new_value < upper and lower < old_value < upper):
                    return -math.inf
                position[index] = (
                    self.tape_values[address] * math.log((new_value - lower) / (upper - new_value)) - offset
                )
                log_jacobian += math.log(
                    (old_value - lower) * (upper - old_value) / ((new_value - lower) * (upper - new_value))
                )
        for effects, indices in self.process.correlations:
            old_value, new_value = current[effects], proposed[effects]
            ratios = (1 - np.outer(new_value, new_value)) / (1 - np.outer(old_value, old_value))
            if (ratios != 1).any():
                log_jacobian += _scale_correlations(position, indices, ratios)
        return log_jacobian

    def reject(self) -> None:
        self._negate_orientations()

    def _negate_orientations(self) -> None:
        for effect in self.effects:
            self.tape_values[self.process.autocorrelations[effect].orientation_address] *= -1


def _scale_correlations(position: FloatArray, indices: IntArray, ratios: FloatArray) -> float:
    """Multiply a block's correlation matrix elementwise by `ratios`, and return the log Jacobian.

    With the effects in reverse order, the factor of `covariance._trace_correlation_factor` is a Cholesky factor.
    """
    size = len(ratios)
    rows, columns = np.triu_indices(size, 1)
    rows, columns = size - 1 - rows, columns - rows - 1
    partial = np.eye(size)
    partial[rows, columns] = current = np.tanh(position[indices])
    factor = partial.copy()
    factor[:, 1:] *= np.sqrt(np.cumprod(1 - partial**2, axis=1))[:, :-1]
    try:
        factor = np.linalg.cholesky(factor @ factor.T * ratios[::-1, ::-1])
    except np.linalg.LinAlgError:
        return -math.inf
    remaining_variance = np.cumsum(factor[:, ::-1] ** 2, axis=1)[:, ::-1]
    proposed = factor[rows, columns] / np.sqrt(remaining_variance[rows, columns])
    position[indices] = np.arctanh(proposed)
    exponents = (size - columns) / 2  # of 1 - partial^2, in the Jacobian from coordinates to correlations
    return float(np.log(ratios).sum() / 2 + exponents @ (np.log1p(-(current**2)) - np.log1p(-(proposed**2))))


@dataclass(frozen=True, eq=False)
class ReflectionPlan:
    """The reflections of one process. The chains of a fit share it."""

    process: ProcessCoordinates
    latent_indices: list[IntArray]
    is_sign_ambiguous: BoolArray

    def draw_reflections(
        self, tape_values: FloatArray, rng: np.random.Generator, is_exhaustive: bool
    ) -> list[Reflection]:
        """Return one reflection for each effect, and a joint one, which strongly correlated effects need.

        Effects whose sign the time gaps identify are included only if `is_exhaustive`.
        """
        allows_both_signs = [entry.lower < 0 < entry.upper for entry in self.process.autocorrelations]
        effects = np.flatnonzero((self.is_sign_ambiguous | is_exhaustive) & allows_both_signs)
        subsets = list(effects[:, None])
        if len(effects) > 1:
            subsets.append(effects if rng.random() < 0.5 else effects[rng.random(len(effects)) < 0.5])
        return [Reflection(self.process, subset, self.latent_indices, tape_values) for subset in subsets]
