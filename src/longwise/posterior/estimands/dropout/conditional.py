"""Imputes an outcome of any family: draws each subject's effects given their values, then the outcome given those."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.design import Design
from longwise.errors import ModelError
from longwise.inference.conditional.residuals import condition_on_residuals
from longwise.inference.conditional.sampler import EffectSampler
from longwise.model.parameters import ParameterValues
from longwise.model.predictors import compute_linear_predictors
from longwise.posterior.draws import DrawSubset
from longwise.posterior.estimands.dropout.events import SubjectEvents
from longwise.posterior.estimands.dropout.gaussian import ImputationBatch
from longwise.posterior.estimands.dropout.grid import VisitGrid
from longwise.posterior.estimands.dropout.strategies import REFERENCE_BASED_STRATEGIES, SWITCHING_STRATEGIES
from longwise.posterior.prediction.chunks import make_chunk, select_rows
from longwise.posterior.prediction.enrolment import list_joint_responses
from longwise.priors.structure import Priors
from longwise.simulation import draw_outcomes
from longwise.simulation.effects import Effects

_MARGINAL_CONDITION = (
    "for a gaussian outcome with no latent process, dispersion formula or correlated outcome"
)


class ConditionalImputer:
    """Draws the cells in the (subjects, visits) mask `is_imputed`. `design` has the strategies' means."""

    def __init__(
        self,
        grid: VisitGrid,
        design: Design,
        events: SubjectEvents,
        is_imputed: BoolArray,
        shared_groups: Collection[str],
        priors: Priors,
    ) -> None:
        self._grid, self._design, self._priors = grid, design, priors
        self._subject_groups = [name for name in design.groups if name not in shared_groups]
        is_selected = is_imputed
        if grid.response.residual:  # The observed residuals of the same subjects inform the imputed ones.
            is_selected = is_imputed | ~np.isnan(grid.y) & is_imputed.any(axis=1, keepdims=True)
        self._chunk = select_rows(make_chunk(design, {}), is_selected.ravel())
        self._is_output = is_imputed[is_selected]
        if np.isin(events.strategy, REFERENCE_BASED_STRATEGIES).any():
            self._check_residuals_are_common_to_arms()
        if np.isin(events.strategy, SWITCHING_STRATEGIES).any():
            self._check_effects_are_common_to_arms()

    def _check_residuals_are_common_to_arms(self) -> None:
        for response in self._design.responses:
            if response.residual and response.residual.by in self._grid.treatment_columns:
                raise ModelError(
                    f"{self._grid.schedule.location}: the residual covariance of {response.name} differs by arm, "
                    f"which reference-based strategies support only {_MARGINAL_CONDITION}. Remove its `by`."
                )

    def _check_effects_are_common_to_arms(self) -> None:
        grid = self._grid
        for assigned, reference in grid.predictors[grid.response_index]:
            for name in assigned.loadings.keys() & self._subject_groups:
                if np.nan_to_num(assigned.loadings[name].matrix - reference.loadings[name].matrix).any():
                    raise ModelError(
                        f"{grid.schedule.location}: the effects of '{name}' differ by arm, which "
                        f"{' and '.join(SWITCHING_STRATEGIES)} support only {_MARGINAL_CONDITION}. "
                        "Give the arms the same effects."
                    )

    def iterate_batches(
        self, draws: DrawSubset, shared_effects: Effects, batch_size: int, rng: np.random.Generator
    ) -> Iterator[ImputationBatch]:
        level_indices = self._chunk.level_indices
        samples: Iterator[Effects] = iter(())
        if self._subject_groups:
            is_fixed = {name: np.ones(effects.shape[1], bool) for name, effects in shared_effects.items()}
            sampler = EffectSampler(self._design, self._priors, self._grid.subject_index, is_fixed)
            samples = sampler.sample(draws.values, shared_effects, rng)
        for start in range(0, len(draws), batch_size):
            batch, batch_samples = slice(start, start + batch_size), list(islice(samples, batch_size))
            effects = {name: array[batch][:, level_indices[name]] for name, array in shared_effects.items()}
            for name in self._subject_groups:
                effects[name] = np.array([sample[name][level_indices[name]] for sample in batch_samples])
            values = draws[batch].values
            predictors = compute_linear_predictors(self._chunk.design, values, effects)
            yield partial(self._draw_cells, values, predictors, int(rng.integers(2**63)))

    def _draw_cells(
        self, values: ParameterValues, predictors: list[tuple[FloatArray, ...]], seed: int, shift: FloatArray
    ) -> FloatArray:
        """Every `shift` uses the same `seed`, so that a row of a tipping-point table is independent of the others."""
        design, index = self._chunk.design, self._grid.response_index
        shifted, mean_predictor = list(predictors), predictors[index][0].copy()
        mean_predictor[:, self._is_output] += shift
        shifted[index] = (mean_predictor, *predictors[index][1:])
        joint_indices, rng = list_joint_responses(design, [index]), np.random.default_rng(seed)
        outcomes = draw_outcomes(design, values, shifted, rng, joint_indices, censor=False)
        return condition_on_residuals(design, values, outcomes)[index][:, self._is_output]
