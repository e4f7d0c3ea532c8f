"""Draws replicates of the observed data from the model, with new subjects in the same design."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.evaluation.censoring import convert_flags_to_limits, has_censoring_flags, impute_censored
from longwise.evaluation.weights import select_checked_indices
from longwise.inference.density.subjects import find_shared_groups
from longwise.model.predictors import compute_linear_predictors, index_entries
from longwise.model.structure import MAIN, Response
from longwise.posterior.draws import DrawSubset
from longwise.posterior.prediction.conditioning import (
    draw_conditional_effects,
    draw_prior_effects,
    find_loaded_effects,
)
from longwise.posterior.prediction.totals import TotalColumn, list_total_columns
from longwise.simulation import draw_outcomes
from longwise.simulation.outcomes import get_family_arguments
from longwise.simulation.stages import order_stages

_BATCH_VALUES = 1_000_000
_MAX_LINEAR_PREDICTOR = 25.0  # On a log or logit scale. Vague priors exceed the samplers' range.


@dataclass(frozen=True, eq=False)
class ObservedOutcome:
    """The values of one response, or of one total, that the fit used."""

    name: str
    y: FloatArray
    row_index: IntArray  # The row of the main table for each value.
    stage: int
    is_count: bool  # Also true for other integer-valued outcomes.
    data: dict[str, FloatArray]  # The family's data columns, with one element for each value.


class Replicator:
    """Draws replicates in stages. An outcome that depends on another is in a later stage, as acts per partner
    depend on the number of partners.

    Later stages keep the observed design, and hence the observed earlier outcomes. Their effects are drawn
    conditional on the stored effects of the earlier outcomes, since unconditional draws would lose the
    correlation between the stages.
    """

    def __init__(self, design: Design, subject_index: IntArray) -> None:
        design = replace(design, responses=tuple(map(convert_flags_to_limits, design.responses)))
        self._design, self.shared_groups = design, find_shared_groups(design, subject_index)
        # Who is still measured depends on the effects in a terminal event's hazard, so new ones would not be comparable.
        selected_groups = {name for event in design.events if event.is_terminal for name in event.group_names}
        self.selected_groups = [
            name for name in design.groups if name in selected_groups and name not in self.shared_groups
        ]
        self._fitted_groups = [*self.shared_groups, *self.selected_groups]
        # The indices of the responses whose censoring cannot be applied to replicates.
        self.flagged_responses = [
            response_index
            for response_index, response in enumerate(design.responses)
            if has_censoring_flags(response)
        ]
        self.stages = [
            [
                response_index
                for response_index, response in enumerate(design.responses)
                if response.outcome in names
            ]
            for names in order_stages(design.model)
        ]
        self.observed: list[ObservedOutcome] = []
        self._checked_indices: list[IntArray] = []
        self.size = 0
        for response_index, response in enumerate(design.responses):
            entries = index_entries(design, response)
            y = response.family.apply_censoring(response.y, response.data)[entries.observation_index]
            row_index = design.records[response.table].row[entries.record_index]
            data = {key: column[entries.observation_index] for key, column in response.data.items()}
            indices = select_checked_indices(y, data)
            self._add_observed(response.name, y, row_index, indices, response_index, data)
            self.size += max(len(y), len(indices))
        self._totals = list_total_columns(design)
        for total in self._totals:
            y = design.records[MAIN].frame[total.name].to_numpy(float)
            self._add_observed(
                total.name,
                y,
                np.arange(len(y)),
                np.flatnonzero(self._find_used_total_rows(total, y)),
                total.response_indices[0],
                {},
            )

    def _add_observed(
        self,
        name: str,
        y: FloatArray,
        row_index: IntArray,
        indices: IntArray,
        response_index: int,
        data: dict[str, FloatArray],
    ) -> None:
        stage = next(
            index for index, response_indices in enumerate(self.stages) if response_index in response_indices
        )
        is_count = self._design.responses[response_index].family.support != "continuous"
        data = {key: column[indices] for key, column in data.items()}
        self.observed.append(ObservedOutcome(name, y[indices], row_index[indices], stage, is_count, data))
        self._checked_indices.append(indices)

    def _find_used_total_rows(self, total: TotalColumn, y: FloatArray) -> BoolArray:
        """Return a mask of the rows that have units, and whose total `y` is their observed counts plus a remainder."""
        observed_counts, remainder = [], np.zeros(len(y))
        for response in (self._design.responses[response_index] for response_index in total.response_indices):
            is_in_remainder = response.remainder >= 0
            rows = self._design.records[response.table].row[response.records[is_in_remainder]]
            remainder[rows] = self._design.remainders[response.remainder[is_in_remainder]]
            observed_counts.append(
                np.where(is_in_remainder, 0, response.y)[
                    index_entries(self._design, response).observation_index
                ]
            )
        return (total.unit_counts > 0) & (total.sum_by_row(observed_counts) + remainder == y)

    @property
    def needs_effects(self) -> bool:
        return bool(
            self._design.groups and (self._fitted_groups or self.flagged_responses or len(self.stages) > 1)
        )

    def split_draws(self, draws: DrawSubset) -> Iterator[DrawSubset]:
        """Yield batches of `draws` whose replicates hold about `_BATCH_VALUES` values."""
        effect_count = sum(len(group.labels) * len(group.effects) for group in self._design.groups.values())
        batch_size = max(_BATCH_VALUES // (self.size + effect_count + 1), 1)
        return (draws[start : start + batch_size] for start in range(0, len(draws), batch_size))

    def draw_replicates(self, draws: DrawSubset, rng: np.random.Generator) -> list[FloatArray]:
        """Return a (draws, values) array of replicates for each element of `observed`."""
        replicates = self._draw_responses(draws, rng)
        totals = [
            total.sum_by_row([replicates[response_index] for response_index in total.response_indices])
            for total in self._totals
        ]
        outcomes = [replicates[response_index] for response_index in range(len(replicates))] + totals
        return [values[:, indices] for values, indices in zip(outcomes, self._checked_indices, strict=True)]

    def impute_observed(self, draws: DrawSubset, rng: np.random.Generator) -> list[FloatArray]:
        """Return the data of each of `observed`: (1, values), or (draws, values) with flagged censored values imputed."""
        completed = [outcome.y[None] for outcome in self.observed]
        predictors = compute_fitted_predictors(self._design, draws) if self.flagged_responses else []
        for response_index in self.flagged_responses:
            response = self._design.responses[response_index]
            entries = index_entries(self._design, response)
            parameters, data = get_family_arguments(response, draws.values.family[response_index], entries)
            imputed = impute_censored(
                response,
                response.y[entries.observation_index],
                predictors[response_index],
                parameters,
                data,
                rng,
            )
            completed[response_index] = response.family.apply_censoring(imputed, data)[
                :, self._checked_indices[response_index]
            ]
        return completed

    def _draw_responses(self, draws: DrawSubset, rng: np.random.Generator) -> dict[int, FloatArray]:
        design, values, replicates = self._design, draws.values, dict[int, FloatArray]()
        effects = {name: draws.get_effects(name) for name in self._fitted_groups if draws.stored_effects}
        new_groups = [name for name in design.groups if name not in effects]
        for response_indices in self.stages:
            for name in new_groups:
                group = design.groups[name]
                given_indices = find_loaded_effects(name, (design.responses[index] for index in replicates))
                if len(given_indices) and draws.stored_effects:
                    given_effects = draws.get_effects(name).take(given_indices, axis=-1)
                    effects[name] = draw_conditional_effects(group, values, given_indices, given_effects, rng)
                elif name not in effects:
                    effects[name] = draw_prior_effects(group, values, rng)
            stage_design = replace(
                design,
                responses=tuple(design.responses[response_index] for response_index in response_indices),
            )
            predictors: list[tuple[FloatArray, ...]] = [()] * len(design.responses)
            for response_index, etas in zip(
                response_indices, compute_linear_predictors(stage_design, values, effects), strict=True
            ):
                predictors[response_index] = _cap_predictors(design.responses[response_index], etas)
            replicates |= draw_outcomes(design, values, predictors, rng, response_indices=response_indices)
        return replicates


def _cap_predictors(response: Response, etas: Iterable[FloatArray]) -> tuple[FloatArray, ...]:
    family = response.family
    upper_bounds = [np.inf if family.link == "identity" else _MAX_LINEAR_PREDICTOR] * len(family.predictors)
    if (unbounded_index := family.find_unbounded_predictor(response.data)) is not None:
        upper_bounds[unbounded_index] = np.log(_MAX_LINEAR_PREDICTOR)  # the log sd of a log
    return tuple(map(np.minimum, etas, upper_bounds, strict=True))


def compute_fitted_predictors(design: Design, draws: DrawSubset) -> list[tuple[FloatArray, ...]]:
    """Return the (draws, entries) linear predictors of each response, given the stored effects of `draws`."""
    predictors = compute_linear_predictors(
        design, draws.values, {name: draws.get_effects(name) for name in design.groups}
    )
    return list(map(_cap_predictors, design.responses, predictors, strict=True))
