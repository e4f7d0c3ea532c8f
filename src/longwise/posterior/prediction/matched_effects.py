"""The effects of levels that have been matched to those of a fit."""

from dataclasses import replace

import numpy as np

from longwise.arrays import FloatArray
from longwise.posterior.draws import DrawSubset
from longwise.posterior.prediction.chunks import DesignChunk
from longwise.posterior.prediction.conditioning import sample_bridge
from longwise.simulation.effects import Effects, draw_group_effects


def draw_matched_effects(chunk: DesignChunk, draws: DrawSubset, rng: np.random.Generator) -> Effects:
    """Return the stored effects of fitted levels, and draws for new levels conditional on those only."""
    design, values, effects = chunk.design, draws.values, Effects()
    for name, match in chunk.matches.items():
        group, is_new = design.groups[name], match.fitted_level < 0
        new_effects: FloatArray = np.empty((len(draws), 0, len(group.effects)))
        if is_new.any():
            new_effects = (
                sample_bridge(group, match.states.select(is_new), draws, rng)
                if match.states
                else draw_group_effects(replace(group, labels=group.labels[is_new]), values, rng)
            )
        effects[name] = new_effects
        if not is_new.all():
            effects[name] = np.empty((len(draws), len(is_new), len(group.effects)))
            effects[name][:, ~is_new] = draws.get_effects(name, match.fitted_level[~is_new])
            effects[name][:, is_new] = new_effects
    return effects
