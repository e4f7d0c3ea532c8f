"""Predicts outcomes whose residuals are the states of a process.

A state that data determine must not enter the replicate of an observed value, which it would equal. A state that
no data inform must not enter a mean.
"""

from dataclasses import replace

import numpy as np

from longwise.arrays import FloatArray
from longwise.inference.density.tree import compute_series_indices
from longwise.model.parameters import ParameterValues
from longwise.model.processes.steps import accumulate_gaps
from longwise.model.structure import Group
from longwise.posterior.prediction.chunks import DesignChunk
from longwise.posterior.prediction.new_data import LevelMatch
from longwise.simulation.effects import draw_group_effects


def remove_uninformed_states(states: FloatArray, match: LevelMatch) -> None:
    """Set to 0 the `states`, (draws, levels, effects), of the series that are not in the fit."""
    if match.states:
        states[:, (match.states.previous_state < 0) & (match.states.next_state < 0)] = 0


def draw_replicate_states(
    group: Group, chunk: DesignChunk, values: ParameterValues, rng: np.random.Generator
) -> FloatArray:
    """Draw the states of `chunk` given no data. `group` is the process in the design that the chunk is part of."""
    states, levels = chunk.matches[group.name].states, chunk.level_indices[group.name]
    series = compute_series_indices(group)[levels]
    time = states.time if states else accumulate_gaps(group.gap)[levels]
    gap = np.where(np.diff(series, prepend=-1) != 0, np.inf, np.diff(time, prepend=0))
    return draw_group_effects(replace(group, gap=gap), values, rng)
