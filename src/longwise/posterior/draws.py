"""A subset of posterior or prior draws, with the stored latent effects that belong to them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from longwise import limits
from longwise.arrays import FloatArray, IntArray
from longwise.compiled.variates import SimdGenerator
from longwise.design import Design
from longwise.design.priors.draws import draw_values
from longwise.errors import ModelError
from longwise.inference.samples import Samples
from longwise.model.imputed import list_placeholders
from longwise.model.parameters import ParameterValues, flatten_values, unflatten_values
from longwise.priors.structure import Priors

_MAX_MAGNITUDE = 1e50  # A vague prior can yield an sd that overflows.


@dataclass(frozen=True, eq=False)
class DrawSubset:
    design: Design
    flat_values: FloatArray  # (draws, parameters)
    stored_effects: dict[str, np.ndarray]  # By group, with shape (all stored draws, levels, effects).
    draw_indices: IntArray  # The index of each draw in the first axis of `stored_effects`.
    imputed: FloatArray | None = None  # As in `ParameterValues`, as is the next field.
    imputation_index: IntArray | None = None

    def __len__(self) -> int:
        return len(self.flat_values)

    def __getitem__(self, selection: slice) -> DrawSubset:
        return DrawSubset(
            self.design,
            self.flat_values[selection],
            self.stored_effects,
            self.draw_indices[selection],
            None if self.imputed is None else self.imputed[selection],
            None if self.imputation_index is None else self.imputation_index[selection],
        )

    @cached_property
    def values(self) -> ParameterValues:
        return replace(
            unflatten_values(self.design, self.flat_values),
            imputed=self.imputed,
            imputation_index=self.imputation_index,
        )

    def get_effects(self, group: str, levels: IntArray | None = None) -> FloatArray:
        """Return the effects of `group` at `levels`, or at all levels, with shape (draws, levels, effects)."""
        index = (self.draw_indices,) if levels is None else (self.draw_indices[:, None], levels)
        return self.stored_effects[group][index].astype(float)


def select_posterior_draws(
    design: Design, samples: Samples, draw_count: int, *, with_effects: bool, allow_repeats: bool = True
) -> DrawSubset:
    """Select `draw_count` evenly spaced draws from the concatenated chains.

    If the fit has fewer, draws are repeated when `allow_repeats` is true, and otherwise all are returned.
    """
    if with_effects and not samples.effects:
        raise ModelError("This needs the latent effects, and the fit kept none. Fit the model again.")
    values = samples.values[:, samples.effect_draw_indices] if with_effects else samples.values
    flat_values = values.reshape(-1, values.shape[2])
    draw_count = draw_count if allow_repeats else min(draw_count, len(flat_values))
    draw_indices = np.arange(draw_count) * len(flat_values) // draw_count
    stored_effects = {
        name: effects.reshape(-1, *effects.shape[2:])
        for name, effects in samples.effects.items()
        if with_effects
    }
    chain_indices, positions = np.divmod(draw_indices, values.shape[1])
    selected = samples.build_values(
        design, chain_indices, samples.effect_draw_indices[positions] if with_effects else positions
    )
    return DrawSubset(
        design,
        flat_values[draw_indices],
        stored_effects,
        draw_indices,
        selected.imputed,
        selected.imputation_index,
    )


def sample_prior_draws(
    design: Design, priors: Priors, draw_count: int, rng: np.random.Generator
) -> DrawSubset:
    flat_values = np.array(flatten_values(design, draw_values(design, priors, rng, (draw_count,)))).T
    return DrawSubset(
        design,
        np.clip(flat_values, -_MAX_MAGNITUDE, _MAX_MAGNITUDE),
        {},
        np.arange(draw_count),
        np.tile(list_placeholders(design.imputed_covariates), (draw_count, 1)),
    )


def make_rng(seed: int) -> np.random.Generator:
    return SimdGenerator(np.random.PCG64(limits.validate_integer("seed", seed, 0, limits.MAX_SEED)))
