"""Records a full transition matrix on the tape: its prior, its stationary covariance, and its powers.

The coordinates are the matrix's elements. Given a positive definite innovation covariance, the solution of the
Lyapunov equation is positive definite exactly if the matrix is stable. Elsewhere its Cholesky factor is NaN, which
truncates the prior. The density of each series' first state tends to 0 at that boundary, so trajectories avoid it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.compiled.tape import Tape
from longwise.inference.density.coordinates import CoordinateAllocator
from longwise.model.structure import Group, Response
from longwise.priors.distributions import Fixed
from longwise.priors.structure import CovariancePrior

# The change of a standardised element per unit of its coordinate, times the dimension. Initial coordinates lie
# within a few units of 0, so the initial matrix is stable.
_COORDINATE_SCALE = 0.25
# Noise weakens the data's autocorrelation, so the diagonal at coordinate 0 is this multiple of it, within a bound.
_START_FACTOR, _MAX_START_AUTOCORRELATION = 1.5, 0.8


def _estimate_autocorrelation(group: Group, response: Response) -> float:
    """Return the autocorrelation of `response` between consecutive states, around each series' mean."""
    is_observed = ~np.isnan(response.y)
    states = group.level[response.table][response.records[is_observed]]
    y = pd.Series(response.y[is_observed]).groupby(states).mean()
    by_series = y.groupby(np.cumsum(np.isinf(group.gap))[y.index])
    deviations, lengths = np.zeros((2, len(group.gap)))
    deviations[y.index], lengths[y.index] = y - by_series.transform("mean"), by_series.transform("size")
    pairs = np.column_stack([deviations, np.roll(deviations, 1)])
    if not (is_used := (group.gap == 1) & pairs.all(axis=1)).any():
        return 0.0
    # Centring gives n independent values the autocorrelation -1 / (n - 1).
    bias = -np.mean(1 / (lengths[is_used] - 1))
    return float(2 * pairs[is_used].prod(axis=1).sum() / (pairs[is_used] ** 2).sum() - bias)


def estimate_start_diagonal(group: Group, responses: Sequence[Response]) -> FloatArray:
    """Return the diagonal of the transition matrix at coordinate 0.

    From a diagonal of 0, or of the wrong sign, an optimiser often ends where a latent process's variance vanishes.
    """
    estimates = {
        response.name: _estimate_autocorrelation(group, response)
        for response in responses
        if any(effect.outcome == response.name for effect in group.effects)
    }
    diagonal = _START_FACTOR * np.array([estimates.get(effect.outcome, 0.0) for effect in group.effects])
    return diagonal.clip(-_MAX_START_AUTOCORRELATION, _MAX_START_AUTOCORRELATION)


def trace_transition(
    coordinates: CoordinateAllocator, group: Group, prior: CovariancePrior, start_diagonal: FloatArray
) -> np.ndarray:
    """Return the transition matrix of the standardised effects, and add its log prior."""
    scales, size = prior.compute_scales(), max(map(len, group.blocks))
    transition = np.zeros((len(scales), len(scales))).astype(object)
    for (row, column), distribution in zip(group.list_transition_elements(), prior.transition, strict=True):
        unit = float(scales[row] / scales[column])
        if isinstance(distribution, Fixed):
            transition[row, column] = float(distribution.value) / unit
            continue
        # `constrain_softplus` has unit slope far from the bounds, and is in units of `step` here.
        step = unit * _COORDINATE_SCALE / size
        unconstrained = coordinates.allocate("transition")
        if row == column and distribution.lower <= 0 <= distribution.upper:
            start = min(max(float(start_diagonal[row]), distribution.lower), distribution.upper)
            unconstrained = unconstrained + start / step
        value = step * coordinates.constrain_softplus(
            unconstrained, distribution.lower / step, distribution.upper / step
        )
        coordinates.add_log_prior(distribution.log_density(value))
        transition[row, column] = value / unit
    return transition


def solve_lyapunov(transition: np.ndarray, innovation: np.ndarray) -> np.ndarray:
    """Return L = A L A' + Sigma, by Gaussian elimination over the elements of L's lower triangle."""
    pairs = list(zip(*np.tril_indices(len(transition)), strict=True))
    system = np.empty((len(pairs), len(pairs) + 1), object)
    for i, (a, b) in enumerate(pairs):
        for j, (c, d) in enumerate(pairs):
            mirrored = transition[a, d] * transition[b, c] if c != d else 0.0
            system[i, j] = float(i == j) - transition[a, c] * transition[b, d] - mirrored
        system[i, -1] = innovation[a, b]
    for i in range(len(pairs)):
        system[i, i + 1 :] = system[i, i + 1 :] / system[i, i : i + 1]
        system[i + 1 :, i + 1 :] -= np.outer(system[i + 1 :, i], system[i, i + 1 :])
    stationary = np.empty(transition.shape, object)
    for i, (a, b) in reversed(list(enumerate(pairs))):
        system[:i, -1] -= system[:i, i] * system[i, -1:]
        stationary[a, b] = stationary[b, a] = system[i, -1]
    return stationary


def compute_matrix_powers(tape: Tape, transition: np.ndarray, gaps: FloatArray) -> np.ndarray:
    """Return the matrix whose elements are vectors over `gaps`: A^gap, which is 0 for an infinite gap."""
    exponents = np.rint(np.where(np.isinf(gaps), 0, gaps)).astype(np.int64)
    identity = np.eye(len(transition)).astype(object)
    powers: Any = identity * tape.ensure_traced(np.isfinite(gaps))
    for bit in range(int(exponents.max(initial=0)).bit_length()):
        transition = transition @ transition if bit else transition
        has_bit = tape.ensure_traced(exponents >> bit & 1)
        powers = powers @ (transition * has_bit + identity * (1.0 - has_bit))
    return powers
