"""A run's draws, and the convergence criterion."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.inference.diagnostics import Diagnostics, compute_diagnostics
from longwise.inference.settings import Settings
from longwise.model.parameters import ParameterValues, unflatten_values
from longwise.model.structure import ModelStructure

MAX_R_HAT = 1.01
MIN_ESS = 400
_NEAR_ZERO_RATIO = 0.25  # of an sd's 2.5% quantile to its median


@dataclass(frozen=True, eq=False)
class Samples:
    settings: Settings
    values: FloatArray  # (chains, draws, parameters), including the fixed parameters
    is_free: BoolArray  # which parameters are not fixed
    statistics: dict[str, FloatArray]  # (chains, draws)
    # By group: (chains, len(effect_draw_indices), levels, effects), in single precision.
    effects: Mapping[str, np.ndarray]
    effect_draw_indices: IntArray  # the draws whose effects are stored
    retry_count: int  # how often draws were discarded after a divergence
    imputed: FloatArray | None = None  # (chains, draws, missing values under `mi()`)

    @property
    def imputation_count(self) -> int:
        """The number of stacked imputations, or 1. Each has `settings.chains` consecutive chains."""
        return max(len(self.values) // self.settings.chains, 1)

    @cached_property
    def diagnostics(self) -> Diagnostics:
        """The diagnostics of the free parameters."""
        return compute_diagnostics(self.values[..., self.is_free], self.imputation_count)

    def select_imputation(self, index: int) -> Samples:
        chains = slice(index * self.settings.chains, (index + 1) * self.settings.chains)
        return replace(
            self,
            values=self.values[chains],
            statistics={name: array[chains] for name, array in self.statistics.items()},
            effects={name: array[chains] for name, array in self.effects.items()},
        )

    def build_values(
        self, structure: ModelStructure, chain_indices: Any, draw_indices: Any
    ) -> ParameterValues:
        """Return the parameters and the imputed data of the draws at the two indices, which broadcast."""
        chain_indices, draw_indices = np.broadcast_arrays(chain_indices, draw_indices)
        return replace(
            unflatten_values(structure, self.values[chain_indices, draw_indices]),
            imputed=None if self.imputed is None else self.imputed[chain_indices, draw_indices],
            imputation_index=chain_indices // self.settings.chains if self.imputation_count > 1 else None,
        )

    @property
    def divergence_count(self) -> int:
        return int(self.statistics["diverging"].sum())


def check_convergence(diagnostics: Diagnostics) -> BoolArray:
    """Return whether each quantity meets `MIN_ESS` and `MAX_R_HAT`. NaN diagnostics meet neither."""
    has_min_ess = np.minimum(diagnostics.ess_bulk, diagnostics.ess_tail) >= MIN_ESS
    return has_min_ess & (diagnostics.r_hat <= MAX_R_HAT)


def discount_weakly_identified_sds(
    diagnostics: Diagnostics, draws: FloatArray, is_sd: BoolArray
) -> Diagnostics:
    """Halve the ESS of each sd whose posterior reaches towards 0, so that the stopping rule demands twice as much.

    Such a posterior has a thin curved ridge. A short run that has missed an end of it has a higher estimated ESS
    than one that has not, so stopping at the first pass would favour the former. `draws` is (chains, draws, quantities).
    """
    if not is_sd.any():
        return diagnostics
    lower, median = np.quantile(draws[..., is_sd], [0.025, 0.5], axis=(0, 1))
    factor = np.ones(len(is_sd))
    factor[is_sd] = np.where(lower < _NEAR_ZERO_RATIO * median, 0.5, 1)
    return diagnostics._replace(
        ess_bulk=factor * diagnostics.ess_bulk, ess_tail=factor * diagnostics.ess_tail
    )


def estimate_draw_multipliers(diagnostics: Diagnostics) -> FloatArray:
    """Estimate, by quantity, the factor by which the draw count must grow. R-hat - 1 falls as its inverse."""
    ess_multiplier = MIN_ESS / np.minimum(diagnostics.ess_bulk, diagnostics.ess_tail)
    r_hat_multiplier = (diagnostics.r_hat - 1) / (MAX_R_HAT - 1)
    return np.nan_to_num(np.maximum(ess_multiplier, r_hat_multiplier), nan=np.inf)
