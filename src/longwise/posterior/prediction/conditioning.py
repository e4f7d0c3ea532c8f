"""Draws latent effects conditional on some of a group's effects, or on the adjacent states of a latent process.

Except in `draw_diagonal_states`, both use Matheron's rule, which is exact for Gaussians: draw unconditionally, and
add the regression on the residual between the conditioning values and the draw.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.model.parameters import ParameterValues
from longwise.model.processes.base import standardize_transition
from longwise.model.structure import Group, Response
from longwise.posterior.draws import DrawSubset
from longwise.posterior.prediction.diagonal_states import draw_diagonal_states
from longwise.posterior.prediction.smoothing import compute_smoothed_means
from longwise.simulation.effects import draw_group_effects


def draw_prior_effects(group: Group, values: ParameterValues, rng: np.random.Generator) -> FloatArray:
    """Draw (draws, levels, effects), given only `values`, which has one axis of draws."""
    if not group.is_process or group.has_cross_lags:
        return draw_group_effects(group, values, rng)
    no_effects = np.empty((len(values.coefficients), len(group.gap), 0))
    return draw_diagonal_states(group, values, np.empty(0, np.int64), no_effects, rng)


def draw_conditional_effects(
    group: Group,
    values: ParameterValues,
    given_indices: IntArray,
    given_effects: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    """Draw (draws, levels, effects), given that the effects at `given_indices` equal `given_effects`."""
    if group.is_process and not group.has_cross_lags:
        return draw_diagonal_states(group, values, given_indices, given_effects, rng)
    unconditional = draw_group_effects(group, values, rng)
    sd, correlation = values.sd[group.name][:, None], values.correlation[group.name]
    residual = (given_effects - unconditional[..., given_indices]) / sd[..., given_indices]
    if group.is_process:
        transition = standardize_transition(values.transition[group.name], values.sd[group.name])
        return unconditional + sd * compute_smoothed_means(
            group, correlation, transition, given_indices, residual
        )
    rows = correlation[..., given_indices, :]
    return unconditional + residual @ (sd * np.linalg.solve(rows[..., given_indices], rows))


@dataclass(frozen=True, eq=False)
class NewStates:
    """The states of a latent process in new rows, sorted by series and time. Times are in steps."""

    series: IntArray
    time: FloatArray
    previous_state: IntArray  # The last fitted state before each new state in its series, or -1.
    next_state: IntArray
    time_since_previous: FloatArray  # Infinite if `previous_state` is -1.
    time_until_next: FloatArray

    def select(self, selection: np.ndarray) -> NewStates:
        return NewStates(*(array[selection] for array in vars(self).values()))


class StateRuns(NamedTuple):
    """Each run of consecutive new states as a separate series, extended by the adjacent fitted states."""

    is_run_start: BoolArray  # This and the next two fields have one element for each new state.
    is_run_end: BoolArray
    state_index: IntArray  # The index in the extended series.
    gap: FloatArray


def find_state_runs(states: NewStates) -> StateRuns:
    is_run_end = np.ones(len(states.time), bool)
    is_run_end[:-1] = (np.diff(states.series) != 0) | (np.diff(states.previous_state) != 0)
    is_run_start = np.roll(is_run_end, 1)
    has_previous, has_next = (
        is_run_start & (states.previous_state >= 0),
        is_run_end & (states.next_state >= 0),
    )
    state_index = np.arange(len(is_run_end)) + np.cumsum(has_previous) + np.cumsum(has_next) - has_next
    gap = np.full(state_index[-1] + 2, np.inf)
    gap[state_index] = np.where(is_run_start, states.time_since_previous, np.diff(states.time, prepend=0))
    gap[state_index[is_run_end] + 1] = states.time_until_next[is_run_end]
    return StateRuns(is_run_start, is_run_end, state_index, gap)


def sample_bridge(group: Group, states: NewStates, draws: DrawSubset, rng: np.random.Generator) -> FloatArray:
    """Jointly draw `states` as (draws, states, effects), conditional on the adjacent fitted states (a Gaussian bridge)."""
    values, (is_run_start, is_run_end, state_index, gap) = draws.values, find_state_runs(states)
    run_index, previous_index, next_index = (
        np.cumsum(is_run_start) - 1,
        state_index[is_run_start] - 1,
        state_index[is_run_end] + 1,
    )
    unconditional = draw_prior_effects(replace(group, gap=gap), values, rng)
    if (states.previous_state < 0).all() and (states.next_state < 0).all():
        return unconditional.take(state_index, axis=1)

    # A missing adjacent state has an infinite gap, so the value read at index -1 has zero weight.
    process, transition = group.process, values.transition[group.name][:, None]
    previous_residual = (
        draws.get_effects(group.name, states.previous_state[is_run_start]) - unconditional[:, previous_index]
    )
    forward_draw = unconditional[:, state_index] + np.matvec(
        process.compute_transition(transition, states.time_since_previous), previous_residual[:, run_index]
    )
    if (states.next_state < 0).all():
        return forward_draw
    stationary_covariance, bridge_length = (
        values.compute_covariance(group.name)[:, None],
        (states.time_since_previous + states.time_until_next)[is_run_end],
    )
    next_residual = (
        draws.get_effects(group.name, states.next_state[is_run_end]) - unconditional[:, next_index]
    )
    next_residual -= np.matvec(process.compute_transition(transition, bridge_length), previous_residual)
    weighted_residual = np.linalg.solve(
        process.compute_innovation_covariance(stationary_covariance, transition, bridge_length),
        next_residual[..., None],
    )[..., 0]
    weighted_residual = np.vecmat(
        weighted_residual[:, run_index], process.compute_transition(transition, states.time_until_next)
    )
    return forward_draw + np.einsum(
        "dnab,dnb->dna",
        process.compute_innovation_covariance(stationary_covariance, transition, states.time_since_previous),
        weighted_residual,
    )


def find_loaded_effects(group: str, responses: Iterable[Response]) -> IntArray:
    """Return the indices of the effects of `group` that enter the predictors of `responses`."""
    predictors = (predictor for response in responses for predictor in response.predictors)
    loadings = (predictor.loadings[group] for predictor in predictors if group in predictor.loadings)
    return np.unique([effect for loading in loadings for effect in loading.effects]).astype(np.int64)
