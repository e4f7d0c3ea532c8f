"""Draws the states of a latent process with a diagonal transition, given the whole series of some of its effects.

With the given effects ordered first, the Cholesky factor of an innovation's covariance maps standard normals to the
innovation. The given series determine the leading normals by forward substitution, and the others are drawn.
"""

import math

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.compiled.cache import CompiledFunction, inlined
from longwise.compiled.memory import FloatPointer, IntPointer, Struct
from longwise.model.parameters import ParameterValues
from longwise.model.processes.diagonal import get_diagonal
from longwise.model.structure import Group

_PIVOT_TOLERANCE = 1e-14  # A smaller conditional variance, relative to the marginal one, is rounding error.


class StateRecursion(Struct):
    """All arrays but `states` have their effects in the order of `effect_order`."""

    draw_count: int
    state_count: int
    gap_count: int
    effect_count: int
    given_count: int
    effect_order: IntPointer
    gap_index: IntPointer  # (states,)
    powers: FloatPointer  # (draws, gaps, effects): the diagonal of each transition
    factors: FloatPointer  # (draws, gaps, effects, effects): the innovations' covariances, factored in place
    given: FloatPointer  # (draws, states, given effects)
    noise: FloatPointer  # (draws, states, other effects)
    scratch: FloatPointer  # (2, effects)
    states: FloatPointer  # (draws, states, effects)


@inlined
def _factor_semidefinite(matrix: FloatPointer, size: int) -> None:
    """Overwrite the lower triangle with the Cholesky factor, whose column is 0 at each singular pivot."""
    for a in range(size):
        for b in range(a + 1):
            value = matrix[a * size + b]
            for j in range(b):
                value -= matrix[a * size + j] * matrix[b * size + j]
            pivot = matrix[b * size + b]
            if b < a:
                matrix[a * size + b] = value / pivot if pivot > 0 else 0.0
            else:
                matrix[a * size + a] = 0.0 if value <= _PIVOT_TOLERANCE * pivot else math.sqrt(value)


@CompiledFunction
def run_state_recursion(recursion: StateRecursion) -> float:
    size, given_count, order = recursion.effect_count, recursion.given_count, recursion.effect_order
    given, noise, states = recursion.given, recursion.noise, recursion.states
    x, z = recursion.scratch, recursion.scratch + size
    for draw in range(recursion.draw_count):
        for gap in range(draw * recursion.gap_count, (draw + 1) * recursion.gap_count):
            _factor_semidefinite(recursion.factors + gap * size * size, size)
        for a in range(size):
            x[a] = 0.0
        for state in range(recursion.state_count):
            gap = draw * recursion.gap_count + recursion.gap_index[state]
            for a in range(size):
                row = recursion.factors + (gap * size + a) * size
                mean = recursion.powers[gap * size + a] * x[a]
                for b in range(a):
                    mean += row[b] * z[b]
                if a < given_count:
                    x[a], z[a] = given[a], (given[a] - mean) / row[a] if row[a] > 0 else 0.0
                else:
                    x[a], z[a] = mean + row[a] * noise[a - given_count], noise[a - given_count]
                states[order[a]] = x[a]
            given, noise, states = given + given_count, noise + (size - given_count), states + size
    return 0.0


def draw_diagonal_states(
    group: Group,
    values: ParameterValues,
    given_indices: IntArray,
    given_effects: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    """Return (draws, states, effects), equal to `given_effects` at the effects in `given_indices`."""
    draw_count, state_count, given_count = given_effects.shape
    effect_count, (gaps, gap_index) = len(group.effects), np.unique(group.gap, return_inverse=True)
    order = np.append(given_indices, np.setdiff1d(np.arange(effect_count), given_indices))
    covariance, transition = (
        matrices[:, order[:, None], order][:, None]
        for matrices in (values.compute_covariance(group.name), values.transition[group.name])
    )
    states = np.empty((draw_count, state_count, effect_count))
    run_state_recursion(
        StateRecursion(
            draw_count=draw_count,
            state_count=state_count,
            gap_count=len(gaps),
            effect_count=effect_count,
            given_count=given_count,
            effect_order=order,
            gap_index=gap_index,
            powers=get_diagonal(group.process.compute_transition(transition, gaps)),
            factors=group.process.compute_innovation_covariance(covariance, transition, gaps),
            given=given_effects,
            noise=rng.standard_normal((draw_count, state_count, effect_count - given_count)),
            scratch=np.zeros(2 * effect_count),
            states=states,
        )
    )
    return states
