"""Resamples latent effects conditional on the values in new rows and on their subjects' fitted rows."""

from dataclasses import dataclass, replace
from itertools import batched
from typing import NamedTuple

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.inference.conditional.sampler import EffectSampler
from longwise.inference.density.subjects import cluster_subjects, find_level_subjects
from longwise.model.constraints import compute_informative_mask
from longwise.model.structure import MAIN
from longwise.posterior.draws import DrawSubset
from longwise.posterior.prediction.chunks import DesignChunk, make_chunk, select_rows
from longwise.posterior.prediction.enrolment import select_informative_constraints
from longwise.posterior.prediction.follow_up import FollowUp, get_intervals
from longwise.posterior.prediction.merging import merge_chunks, number_levels
from longwise.posterior.prediction.new_data import LevelMatch
from longwise.posterior.prediction.observed_values import separate_new_values
from longwise.posterior.prediction.reduction import EffectReduction
from longwise.posterior.result import PreparedModel
from longwise.simulation.effects import Effects

_BATCH_VALUES = 100_000  # The maximum product of draws and levels in a batch.


class EffectUpdate(NamedTuple):
    levels: IntArray  # Increasing level indices of one group in the new rows.
    effects: FloatArray  # (draws, levels, effects)


EffectUpdates = dict[str, EffectUpdate]  # By group name.


def apply_updates(effects: Effects, chunk: DesignChunk, updates: EffectUpdates) -> Effects:
    """Return a copy of the `effects` of `chunk`, with the levels in `updates` replaced."""
    result = dict(effects)
    for name, update in updates.items():
        index = pd.Index(update.levels).get_indexer(pd.Index(chunk.level_indices[name]))
        if (index >= 0).all():
            result[name] = update.effects.take(index, axis=1)
        else:
            result[name] = effects[name].copy()
            result[name][:, index >= 0] = update.effects[:, index[index >= 0]]
    return result


@dataclass(frozen=True, eq=False)
class FitCorrespondence:
    """The correspondence of new rows to fitted ones. Subjects have one numbering, with fitted subjects first."""

    fitted_subject: IntArray  # One element for each fitted row.
    subject: IntArray  # One element for each new row.
    is_known: BoolArray  # One element for each new row.
    levels: dict[str, LevelMatch]  # By group name.
    records: dict[str, IntArray]  # By table: the fitted record that each new record duplicates, or -1.
    follow_up: FollowUp | None = None  # The events to condition on. If None, those of the fit.
    has_landmark: bool = False  # The stored effects of subjects are then invalid.


class EffectUpdater:
    """Conditions on the values of `design`, and of `fitted`, for predictions in the rows of `is_target`.

    Subject-specific effects are resampled conditional on all the subject's rows, as are new levels that
    subjects share. The global parameters and the fitted shared levels keep their posterior draws.
    """

    def __init__(
        self,
        prepared_model: PreparedModel,
        fitted: Design,
        design: Design,
        correspondence: FitCorrespondence,
        is_target: BoolArray,
    ) -> None:
        self.priors, self.fitted_responses, self.correspondence = (
            prepared_model.priors,
            prepared_model.design.responses,
            correspondence,
        )
        self.numberings = {
            name: number_levels(prepared_model.design.groups[name], match)
            for name, match in correspondence.levels.items()
        }
        self.fitted, design, adds_value = separate_new_values(fitted, design, correspondence.records)
        self.intervals = {event.name: get_intervals(event) for event in fitted.events}
        if follow_up := correspondence.follow_up:
            self.intervals = follow_up.intervals
            adds_value |= follow_up.adds_information
        adds_value |= correspondence.is_known & correspondence.has_landmark
        self.design = select_informative_constraints(design, correspondence.is_known)
        self.shared_groups = [name for name in correspondence.levels if self._is_shared(name)]
        self.has_new_shared_levels = any(
            (correspondence.levels[name].fitted_level < 0).any() for name in self.shared_groups
        )
        # The rows of the subjects whose values enter the likelihood.
        self.is_updated = np.isin(correspondence.subject, correspondence.subject[adds_value]) & bool(
            correspondence.levels
        )
        if not (self.has_new_shared_levels and is_target.any()):
            self.is_updated &= np.isin(correspondence.subject, correspondence.subject[is_target])

    def _is_shared(self, name: str) -> bool:
        """Whether some level belongs to more than one subject, over the fitted and the new rows."""
        correspondence, match = self.correspondence, self.correspondence.levels[name]
        fitted_level_subjects = find_level_subjects(
            self.fitted, self.fitted.groups[name], correspondence.fitted_subject
        )
        group = self.design.groups[name]
        level_subjects = (
            find_level_subjects(self.design, group, correspondence.subject)
            if len(group.labels)
            else match.fitted_level
        )
        if fitted_level_subjects is None or level_subjects is None:
            return True
        fitted_level = (
            np.maximum(match.states.previous_state, match.states.next_state)
            if match.states
            else match.fitted_level
        )
        return bool(((fitted_level >= 0) & (fitted_level_subjects[fitted_level] != level_subjects)).any())


def _add_events(design: Design, updater: EffectUpdater, row_mask: BoolArray) -> Design:
    """Return the merged `design` with the events of its rows. `row_mask` marks those among all fitted and new rows."""
    frames = (source.records[MAIN].frame for source in (updater.fitted, updater.design))
    masks = np.split(row_mask, [len(updater.fitted.records[MAIN])])
    frame = pd.concat(
        [frame[mask] for frame, mask in zip(frames, masks, strict=True) if mask.any()], ignore_index=True
    )
    design = replace(design, records=design.records | {MAIN: replace(design.records[MAIN], frame=frame)})
    events, row_index = [], np.cumsum(row_mask) - 1
    for name, intervals in updater.intervals.items():
        rows, start, stop, count, is_interval_censored = intervals.select(row_mask[intervals.rows])
        events.append(design.build_event(name, row_index[rows], start, stop, count, is_interval_censored))
    return replace(design, events=tuple(events))


class UpdateSampler:
    """Samples the updates for the new rows in `is_selected`, which must include all rows of its subjects.

    If `is_shared_given`, the new shared levels are an argument of `draw_updates` and are not sampled.
    """

    def __init__(
        self, updater: EffectUpdater, is_selected: BoolArray, *, is_shared_given: bool = False
    ) -> None:
        self._updater, correspondence, row_mask = (
            updater,
            updater.correspondence,
            is_selected & updater.is_updated,
        )
        self._sampler = None
        if not row_mask.any():
            return
        clusters = cluster_subjects(updater.fitted, correspondence.fitted_subject)
        fitted_row_mask = np.isin(
            clusters, clusters[np.isin(correspondence.fitted_subject, correspondence.subject[row_mask])]
        )
        fitted_chunk = select_rows(make_chunk(updater.fitted, {}), fitted_row_mask)
        new_chunk = select_rows(make_chunk(updater.design, {}), row_mask)
        sampled_groups = [] if is_shared_given else updater.shared_groups
        extra_numbers = {name: self._list_new_levels(name) for name in sampled_groups}
        design, self._numbers = merge_chunks(fitted_chunk, new_chunk, updater.numberings, extra_numbers)
        self._is_fixed = {
            name: (numbers < updater.numberings[name].fitted_count) | is_shared_given
            for name, numbers in self._numbers.items()
            if name in updater.shared_groups
        }
        subjects = np.append(correspondence.fitted_subject[fitted_row_mask], correspondence.subject[row_mask])
        subject_index = np.unique(subjects, return_inverse=True)[1]
        # The reduction inspects only the outcomes, and leaves the stored effects of units without values.
        is_irreducible = bool(updater.intervals) or correspondence.has_landmark
        if updater.intervals:
            design = _add_events(design, updater, np.append(fitted_row_mask, row_mask))
        self._reduction = reduction = EffectReduction(
            design, updater.priors, design.groups if is_irreducible else self._is_fixed
        )
        for response, fitted_response in zip(
            reduction.design.responses, updater.fitted_responses, strict=True
        ):
            # Set the cached property, which would otherwise be derived from this subset of the values.
            vars(response)["parameters"] = fitted_response.parameters
        self._sampler = EffectSampler(reduction.design, reduction.priors, subject_index, self._is_fixed)
        self._outputs = {name: self._locate_outputs(design, name) for name in reduction.design.groups}

    def _list_new_levels(self, name: str) -> IntArray:
        """Return the numbers of a group's new levels, and of the adjacent fitted states in a latent process."""
        match = self._updater.correspondence.levels[name]
        is_new = match.fitted_level < 0
        adjacent_states = (
            [match.states.previous_state[is_new], match.states.next_state[is_new]] if match.states else []
        )
        numbers = np.concatenate([self._updater.numberings[name].numbers[is_new], *adjacent_states])
        return numbers[numbers >= 0]

    def _locate_outputs(self, design: Design, name: str) -> tuple[IntArray, IntArray]:
        """Return the updated levels of the new rows, and their indices in the merged `design`."""
        group, numbers = design.groups[name], self._numbers[name]
        is_output = ~self._is_fixed.get(name, np.zeros(len(numbers), bool))
        if group.kind == "units":  # A new unit without data keeps its draw from the prior.
            (table,) = group.level
            has_data = np.zeros(len(design.records[table]), bool)
            for response in design.responses:
                if response.table == table:
                    has_data[response.records[compute_informative_mask(response)]] = True
            is_fitted = numbers < self._updater.numberings[name].fitted_count
            is_output = (np.repeat(has_data, design.records[table].size) | is_fitted) & ~pd.Index(
                numbers
            ).duplicated()
        index = pd.Index(numbers[is_output]).get_indexer(pd.Index(self._updater.numberings[name].numbers))
        return np.flatnonzero(index >= 0), np.flatnonzero(is_output)[index[index >= 0]]

    def draw_updates(
        self,
        draws: DrawSubset,
        rng: np.random.Generator,
        shared_updates: EffectUpdates,
        *,
        shared_only: bool = False,
    ) -> EffectUpdates:
        """`shared_updates` holds the new shared levels, if fixed. With `shared_only`, only shared levels are returned."""
        if self._sampler is None:
            return shared_updates
        fixed_effects = {
            name: self._get_fixed_effects(name, draws, shared_updates) for name in self._is_fixed
        }
        updates = {
            name: EffectUpdate(
                levels, np.empty((len(draws), len(levels), len(draws.design.groups[name].effects)))
            )
            for name, (levels, _) in self._outputs.items()
            if len(levels) and (name in self._is_fixed or not shared_only)
        }
        samples = self._sampler.sample(self._reduction.reduce_values(draws.values), fixed_effects, rng)
        batch_size = max(_BATCH_VALUES // max(sum(len(self._numbers[name]) for name in updates), 1), 1)
        for batch_index, batch in enumerate(batched(samples, batch_size, strict=False)):
            indices = slice(batch_index * batch_size, (batch_index + 1) * batch_size)
            effects = {name: np.array([sample[name] for sample in batch]) for name in updates}
            effects = self._reduction.complete_effects(draws[indices].values, effects, rng)
            for name, update in updates.items():
                # The indices are valid, and the default mode would write through a buffer.
                effects[name].take(self._outputs[name][1], axis=1, out=update.effects[indices], mode="clip")
        return shared_updates | updates

    def _get_fixed_effects(self, name: str, draws: DrawSubset, shared_updates: EffectUpdates) -> FloatArray:
        numbers, fitted_count = self._numbers[name], self._updater.numberings[name].fitted_count
        effects = np.zeros((len(draws), len(numbers), len(draws.design.groups[name].effects)))
        if (is_fitted := numbers < fitted_count).any():
            effects[:, is_fitted] = draws.get_effects(name, numbers[is_fitted])
        if name in shared_updates:
            index = np.searchsorted(shared_updates[name].levels, numbers[~is_fitted] - fitted_count)
            effects[:, ~is_fitted] = shared_updates[name].effects[:, index]
        return effects
