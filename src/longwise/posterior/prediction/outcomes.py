"""Predicts the values of one chunk, each conditional on the observed values that apply to it.

A missing outcome is conditional on every observed value. An observed outcome is predicted as a replicate: it
is conditional on the observed unit counts if it belongs to a unit, and otherwise on the fitted data only.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.design import Design
from longwise.families.nominal import NominalFamily
from longwise.inference.conditional.residuals import condition_on_residuals
from longwise.model.parameters import ParameterValues
from longwise.model.predictors import compute_linear_predictors, index_entries
from longwise.model.structure import MAIN, RESIDUAL_PROCESS
from longwise.posterior.draws import DrawSubset
from longwise.posterior.prediction.chunks import DesignChunk
from longwise.posterior.prediction.enrolment import (
    compute_enrolled_means,
    list_dependent_responses,
    list_joint_responses,
    remove_constraints,
    select_unmet_constraints,
)
from longwise.posterior.prediction.history import find_fitted_visits, predict_given_history
from longwise.posterior.prediction.inputs import PredictionInputs
from longwise.posterior.prediction.matched_effects import draw_matched_effects
from longwise.posterior.prediction.observed_values import (
    find_informative_values,
    get_observation_rows,
    list_count_responses,
    retain_values,
)
from longwise.posterior.prediction.residual_process import draw_replicate_states, remove_uninformed_states
from longwise.posterior.prediction.totals import predict_latent_counts
from longwise.posterior.prediction.updating import (
    EffectUpdater,
    EffectUpdates,
    apply_updates,
)
from longwise.simulation import draw_outcomes
from longwise.simulation.effects import Effects
from longwise.simulation.outcomes import get_family_arguments

_GIVEN_COUNTS, _GIVEN_ALL, _GIVEN_HISTORY = "given_counts", "given_all", "given_history"


class OutcomePredictor:
    """Predicts chunks of `inputs.design`, whose `y` holds the observed values.

    For the fitted rows of new subjects, a missing outcome is treated like an observed one. With a landmark, every
    prediction is conditional on all the values up to it.
    """

    def __init__(self, inputs: PredictionInputs, kind: str, rng: np.random.Generator) -> None:
        design, correspondence = inputs.design, inputs.correspondence
        # Structured residuals are also conditional on the values of the same series in this design.
        self._history = inputs.fitted if inputs.is_new_data and inputs.subjects == "known" else None
        self._design, self._tables, self._kind = design, inputs.table_names, kind
        self._is_new_data, self._rng = inputs.is_new_data, rng
        self._has_landmark = inputs.landmarks is not None
        self._count_responses = list_count_responses(design)
        self._has_values = any(find_informative_values(response).any() for response in design.responses)
        if correspondence and correspondence.follow_up:
            self._has_values |= bool(correspondence.follow_up.adds_information.any())
        is_replicate = inputs.subjects == "new" and not inputs.is_new_data
        self._has_conditional_observations = self._has_values and not is_replicate

    def make_updaters(self, inputs: PredictionInputs) -> dict[str, EffectUpdater]:
        """Return the effect updaters, keyed as the `updates` argument of `predict_entries` is."""
        if (correspondence := inputs.correspondence) is None:
            return {}
        make_updater = partial(EffectUpdater, inputs.prepared_model, inputs.fitted)
        if self._has_landmark:
            updater = make_updater(self._design, correspondence, np.ones(len(inputs.scope), bool))
            return {_GIVEN_HISTORY: updater} if updater.is_updated.any() else {}
        design, updaters = self._design, {}
        has_replicate, has_conditional = np.zeros((2, len(design.records[MAIN])), bool)
        for response, is_conditional in zip(
            design.responses, self._find_conditional_observations(design)[1], strict=True
        ):
            rows = get_observation_rows(design, response)
            has_conditional[rows[is_conditional]] = True
            if response.table != MAIN and response.table in self._tables:
                has_replicate[rows[~is_conditional]] = True
        for key, conditioning_design, follow_up, is_target in (
            (_GIVEN_COUNTS, retain_values(design, self._count_responses), None, has_replicate),
            (_GIVEN_ALL, design, correspondence.follow_up, has_conditional),
        ):
            if self._has_values and is_target.any():
                updaters[key] = make_updater(
                    conditioning_design, replace(correspondence, follow_up=follow_up), is_target
                )
        return {key: updater for key, updater in updaters.items() if updater.is_updated.any()}

    def _find_conditional_observations(self, design: Design) -> tuple[list[BoolArray], list[BoolArray]]:
        """Return, by response, masks of the observations that are conditional on all data: in totals, and in any output.

        A row's total is conditional only in new data in which the row has neither a total nor a unit's value.
        """
        has_value = {table: np.zeros(len(design.records[MAIN]), bool) for table in design.records}
        for response in design.responses:
            has_value[response.table][
                get_observation_rows(design, response)[find_informative_values(response)]
            ] = True
        correlated = {index for response_indices in design.correlated_residuals for index in response_indices}
        correlated |= {index for index, response in enumerate(design.responses) if response.residual}
        in_totals, in_outputs = [], []
        for index, response in enumerate(design.responses):
            is_missing = np.isnan(response.y) & (
                self._has_conditional_observations and response.table in self._tables
            )
            if (
                self._history and response.residual
            ):  # A visit with a fitted value is predicted as a replicate.
                is_missing = np.isnan(response.y) & ~find_fitted_visits(
                    self._history.responses[index], response
                )
            if not self._is_new_data:  # The stored effects are already conditional on the data.
                is_missing &= (
                    (index in correlated) | (response.constraint_index >= 0) | (response.remainder >= 0)
                )
            is_listed = ~design.records[response.table].unlisted[response.records]
            row_has_value = has_value[response.table][get_observation_rows(design, response)]
            in_totals.append(is_missing & ~row_has_value & self._is_new_data)
            in_outputs.append(is_missing & is_listed | in_totals[-1])
        return in_totals, in_outputs

    def draw_effects(
        self, chunk: DesignChunk, draws: DrawSubset, updates: Mapping[str, EffectUpdates]
    ) -> Effects:
        """Return the effects on which every prediction of `chunk` is based, before any update by its own values."""
        effects = draw_matched_effects(chunk, draws, self._rng)
        if RESIDUAL_PROCESS in effects and self._kind == "mean":
            remove_uninformed_states(effects[RESIDUAL_PROCESS], chunk.matches[RESIDUAL_PROCESS])
        return apply_updates(effects, chunk, updates.get(_GIVEN_HISTORY, {}))

    def predict_entries(
        self, chunk: DesignChunk, draws: DrawSubset, updates: Mapping[str, EffectUpdates]
    ) -> tuple[list[FloatArray], list[FloatArray]]:
        """Return two lists of (draws, entries) arrays by response: the reported values, and the summands of totals."""
        design, values, effects = chunk.design, draws.values, self.draw_effects(chunk, draws, updates)
        in_totals, in_outputs = self._find_conditional_observations(design)
        replicated = [index for index, mask in enumerate(in_totals) if not (len(mask) and mask.all())]
        unit_responses = [
            index for index in replicated if _GIVEN_COUNTS in updates and design.responses[index].table
        ]
        replicates = self._compute_entries(design, values, effects, set(replicated) - set(unit_responses))
        if unit_responses:
            count_design = select_unmet_constraints(retain_values(design, self._count_responses))
            updated_effects = apply_updates(effects, chunk, updates[_GIVEN_COUNTS])
            replicates |= self._compute_entries(count_design, values, updated_effects, unit_responses)

        conditional = {}
        if requested := [index for index, mask in enumerate(in_outputs) if mask.any()]:
            updated_effects = apply_updates(effects, chunk, updates.get(_GIVEN_ALL, {}))
            conditional = self._compute_conditional_entries(
                select_unmet_constraints(design), values, updated_effects, requested
            )
            for index in requested:
                if self._history and design.responses[index].residual:
                    (eta,) = _compute_predictors(design, values, updated_effects, [index])[index]
                    rng = self._rng if self._kind == "draw" else None
                    conditional[index] = predict_given_history(
                        self._history, chunk, index, eta, updated_effects, draws, rng
                    )

        def combine_entries(index: int, is_conditional: BoolArray) -> FloatArray:
            if index not in conditional or index not in replicates:
                return (conditional | replicates)[index]
            observation_index = index_entries(design, design.responses[index]).observation_index
            return np.where(is_conditional[observation_index], conditional[index], replicates[index])

        reported, summands = (
            [combine_entries(*pair) for pair in enumerate(masks)] for masks in (in_outputs, in_totals)
        )
        if RESIDUAL_PROCESS in effects:
            self._replicate_observed_entries(reported, chunk, values, effects)
        return reported, summands

    def _replicate_observed_entries(
        self, reported: list[FloatArray], chunk: DesignChunk, values: ParameterValues, effects: Effects
    ) -> None:
        """In `reported`, predict the observed values that have a residual process without their own residuals."""
        design, states = chunk.design, np.zeros_like(effects[RESIDUAL_PROCESS])
        if self._kind == "draw":
            states = draw_replicate_states(self._design.groups[RESIDUAL_PROCESS], chunk, values, self._rng)
        indices = [index for index, response in enumerate(design.responses) if response.has_residual_process]
        replicates = self._compute_entries(design, values, effects | {RESIDUAL_PROCESS: states}, indices)
        for index in indices:
            reported[index] = np.where(
                np.isnan(design.responses[index].y), reported[index], replicates[index]
            )

    def _compute_conditional_entries(
        self, design: Design, values: ParameterValues, effects: Effects, requested: list[int]
    ) -> dict[int, FloatArray]:
        """As `_compute_entries`, conditional on each row's observed totals, constraints and correlated outcomes."""
        indices = list_dependent_responses(design, requested)
        joint = self._compute_entries(remove_constraints(design), values, effects, indices)
        joint = condition_on_residuals(design, values, joint)
        covered = [
            index
            for index in indices
            if (
                (design.responses[index].remainder >= 0) | (design.responses[index].constraint_index >= 0)
            ).any()
        ]
        log_rates = {
            index: eta[0] for index, eta in _compute_predictors(design, values, effects, covered).items()
        }
        joint |= predict_latent_counts(
            design,
            log_rates,
            {index: joint[index] for index in covered},
            self._rng if self._kind == "draw" else None,
        )
        return {index: joint[index] for index in requested}

    def _compute_entries(
        self, design: Design, values: ParameterValues, effects: Effects, requested: Collection[int]
    ) -> dict[int, FloatArray]:
        return compute_entries(
            design, values, effects, requested, self._rng if self._kind == "draw" else None
        )


def compute_entries(
    design: Design,
    values: ParameterValues,
    effects: Effects,
    requested: Collection[int],
    rng: np.random.Generator | None,
) -> dict[int, FloatArray]:
    """Return (draws, entries) draws for each response index in `requested`, or the means if `rng` is None.

    The mean of a nominal outcome is its categories' probabilities, on an additional leading axis.
    """
    joint_indices = list_joint_responses(design, requested)
    joint_design = _select_responses(design, joint_indices)
    eta = _compute_predictors(design, values, effects, joint_indices)
    if rng:
        predictors = [eta.get(index, ()) for index in range(len(design.responses))]
        result = draw_outcomes(design, values, predictors, rng, joint_indices, censor=False)
    else:
        with np.errstate(all="ignore"):
            means = [
                np.stack(response.family.compute_probabilities(eta[index]))
                if isinstance(response.family, NominalFamily)
                else response.family.mean(
                    eta[index],
                    *get_family_arguments(response, values.family[index], index_entries(design, response)),
                )
                for index, response in zip(joint_indices, joint_design.responses, strict=True)
            ]
            result = dict(zip(joint_indices, compute_enrolled_means(joint_design, means), strict=True))
    return {index: result[index] for index in requested}


def _select_responses(design: Design, indices: list[int]) -> Design:
    return replace(design, responses=tuple(design.responses[index] for index in indices))


def _compute_predictors(
    design: Design, values: ParameterValues, effects: Effects, indices: list[int]
) -> dict[int, tuple[FloatArray, ...]]:
    return dict(
        zip(
            indices,
            compute_linear_predictors(_select_responses(design, indices), values, effects),
            strict=True,
        )
    )
