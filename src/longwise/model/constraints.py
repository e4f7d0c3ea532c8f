"""Totals and enrolment constraints: which constraints the data satisfy, and draws of counts conditional on them.

A *remainder* is the known sum of some latent counts. A *constraint* requires a set of counts to have a positive
sum. An observation with neither has the index -1.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.families.poisson import draw_time_after_first_event
from longwise.model.structure import ModelStructure, Response

_MIN_RATE = np.finfo(float).tiny


def compute_informative_mask(response: Response) -> BoolArray:
    """Return whether each observation has a value, or enters a total or a zero-truncation constraint."""
    return ~np.isnan(response.y) | (response.remainder >= 0) | (response.constraint_index >= 0)


def get_remainder_totals(structure: ModelStructure, remainder: IntArray) -> FloatArray:
    """Return the value of each remainder in the index array `remainder`, and 0 for the index -1."""
    return np.append(structure.remainders, 0.0)[remainder]


def mark_known_positive(
    y: FloatArray, constraint_index: IntArray, remainder: IntArray, remainder_total: FloatArray
) -> BoolArray:
    """Mark the observations that prove their constraint's sum positive. All arguments are per observation.

    Those have a positive value, or a positive remainder whose counts all belong to that constraint.
    """
    has_remainder = (remainder >= 0) & (remainder_total > 0)
    pairs = np.unique([remainder[has_remainder], constraint_index[has_remainder]], axis=1)
    remainders, constraint_counts = np.unique(pairs[0], return_counts=True)
    return (constraint_index >= 0) & ((y > 0) | np.isin(remainder, remainders[constraint_counts == 1]))


def mark_constraints(structure: ModelStructure, masks: list[BoolArray]) -> BoolArray:
    """Mark the constraints with an observation in `masks`, one per response. A last False serves the index -1."""
    is_marked = np.zeros(structure.constraint_count + 1, bool)
    for response, mask in zip(structure.responses, masks, strict=True):
        is_marked[response.constraint_index[mask]] = True
    is_marked[-1] = False
    return is_marked


def find_unresolved_constraints(structure: ModelStructure) -> BoolArray:
    """Mark the constraints whose sum is not known to be positive. A last False serves the index -1."""
    y, constraint_index, remainder = (
        np.concatenate([getattr(response, key) for response in structure.responses])
        for key in ("y", "constraint_index", "remainder")
    )
    is_positive = mark_known_positive(
        y, constraint_index, remainder, get_remainder_totals(structure, remainder)
    )
    is_unresolved = np.append(np.ones(structure.constraint_count, bool), False)
    is_unresolved[constraint_index[is_positive]] = False
    return is_unresolved


def draw_first_events(constraint_index: IntArray, hazard: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Draw each constraint's first event, given that one occurs, on the cumulative `hazard` of its members.

    Return its time relative to the start of each member. It is negative where the member is unconstrained: the
    event precedes the member, or the member has no constraint.
    """
    hazard_by_constraint = pd.Series(hazard).groupby(constraint_index)
    start = hazard_by_constraint.cumsum().groupby(constraint_index).shift(fill_value=0).to_numpy()
    total_hazard = np.bincount(constraint_index + 1, hazard)
    event_time = total_hazard * (1 - draw_time_after_first_event(rng, total_hazard))
    return np.where(constraint_index >= 0, event_time[constraint_index + 1] - start, -1.0)


def draw_first_entries(
    constraint_index: IntArray, log_rate: FloatArray, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Return, for each entry, whether it has its constraint's first event, and the log of the time remaining.

    The entries are concurrent Poisson processes on [0, 1]. `log_rate` has the shape (..., entries).
    """
    order = np.argsort(constraint_index, kind="stable")
    _, segment_starts, segment_index = np.unique(
        constraint_index[order], return_index=True, return_inverse=True
    )
    log_rate = log_rate[..., order]
    max_log_rate = np.maximum.reduceat(log_rate, segment_starts, axis=-1)
    # Gumbel-max sampling: the argmax selects each entry with probability proportional to its rate.
    perturbed_log_rate = log_rate - max_log_rate[..., segment_index] + rng.gumbel(size=log_rate.shape)
    is_first = (
        perturbed_log_rate
        == np.maximum.reduceat(perturbed_log_rate, segment_starts, axis=-1)[..., segment_index]
    )
    total_rate = np.add.reduceat(np.exp(np.clip(log_rate, -700, 100)), segment_starts, axis=-1)
    log_time_left = np.log(draw_time_after_first_event(rng, total_rate))
    inverse_order = np.argsort(order)
    return is_first[..., inverse_order], log_time_left[..., segment_index[inverse_order]]


@dataclass(frozen=True, eq=False)
class LatentCounts:
    """The unobserved counts of all additive responses, concatenated. Each belongs to one count group.

    A count group is either the counts that sum to one remainder, or a single count that no total covers.
    """

    group_index: IntArray  # (counts,)
    # (counts,): whether the count is in a constraint that no observed count satisfies.
    is_selected: BoolArray
    total: FloatArray  # (groups,): the remainder, or NaN for a single count.
    constraint_index: IntArray  # (groups,): the constraint that selects some of the group's counts, or -1.

    def _compute_rates(self, rate: FloatArray) -> tuple[FloatArray, ...]:
        """Return, by group: the selected rate, the unselected rate, the hazard per trial and the hazard.

        P(no selected event) = exp(-hazard), which is (1 - selected probability)^total for a remainder and
        exp(-selected rate) for a single count.
        """
        selected_rate, unselected_rate = (
            np.bincount(self.group_index, rate * mask, len(self.total))
            for mask in (self.is_selected, ~self.is_selected)
        )
        selected_probability = selected_rate / np.maximum(selected_rate + unselected_rate, _MIN_RATE)
        hazard_per_trial = -np.log1p(-np.minimum(selected_probability, 1 - 1e-16))
        hazard = np.where(np.isnan(self.total), selected_rate, self.total * hazard_per_trial)
        return selected_rate, unselected_rate, hazard_per_trial, hazard

    def compute_means(self, rate: FloatArray) -> FloatArray:
        """Return the means of the counts that `sample_counts` draws."""
        selected_rate, unselected_rate, _, hazard = self._compute_rates(rate)
        constraint_hazard = np.bincount(self.constraint_index + 1, hazard)[self.constraint_index + 1]
        is_single_count = np.isnan(self.total)
        scale = np.where(
            is_single_count, 1, self.total / np.maximum(selected_rate + unselected_rate, _MIN_RATE)
        )
        # A selected count is 0 if its constraint fails, so its mean is divided by the constraint's probability.
        selected_scale = scale / np.where(constraint_hazard > 0, -np.expm1(-constraint_hazard), 1)
        unselected_total = np.maximum(self.total - selected_scale * selected_rate, 0)
        unselected_scale = np.where(is_single_count | (unselected_rate == 0), 1, unselected_total) / np.where(
            is_single_count | (unselected_rate == 0), 1, unselected_rate
        )
        return rate * np.where(
            self.is_selected, selected_scale[self.group_index], unselected_scale[self.group_index]
        )

    def sample_counts(self, rate: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Sample Poisson counts with means `rate`, conditional on the groups' totals and on the constraints."""
        selected_rate, unselected_rate, hazard_per_trial, hazard = self._compute_rates(rate)
        is_single_count, trials = np.isnan(self.total), np.nan_to_num(self.total).astype(np.int64)
        selected_probability = selected_rate / np.maximum(selected_rate + unselected_rate, _MIN_RATE)
        event_time = draw_first_events(self.constraint_index, hazard, rng)
        has_first_event = (event_time >= 0) & (event_time < hazard)
        remaining_hazard = hazard - np.clip(event_time, 0, hazard)
        remaining_trials = np.where(
            has_first_event,
            np.ceil(remaining_hazard / np.maximum(hazard_per_trial, 1e-300)).clip(1, trials) - 1,
            trials * (event_time < 0),
        )
        selected_count = has_first_event + np.where(
            is_single_count,
            rng.poisson(remaining_hazard * is_single_count),
            rng.binomial(remaining_trials.astype(np.int64) * ~is_single_count, selected_probability),
        )
        unselected_count = np.where(
            is_single_count, rng.poisson(unselected_rate * is_single_count), trials - selected_count
        )
        return sample_multinomial(
            np.stack([unselected_count, selected_count], axis=1).ravel(),
            2 * self.group_index + self.is_selected,
            rate,
            rng,
        )


def build_latent_counts(
    structure: ModelStructure, remainder: IntArray, constraint_index: IntArray, copy_count: int = 1
) -> LatentCounts:
    """Return `copy_count` independent copies, concatenated, of the unobserved counts with these indices."""
    is_single_count = remainder < 0
    used_remainders = np.unique(remainder[~is_single_count])
    group_index = np.where(
        is_single_count,
        len(used_remainders) + np.cumsum(is_single_count) - 1,
        np.searchsorted(used_remainders, remainder),
    )
    total = np.append(structure.remainders[used_remainders], np.full(is_single_count.sum(), np.nan))
    is_selected = find_unresolved_constraints(structure)[constraint_index] & (total[group_index] != 0)
    group_constraints = np.full(len(total), -1)
    group_constraints[group_index[is_selected]] = constraint_index[is_selected]
    copies = np.arange(copy_count)[:, None]
    return LatentCounts(
        (group_index + len(total) * copies).ravel(),
        np.tile(is_selected, copy_count),
        np.tile(total, copy_count),
        np.where(group_constraints >= 0, group_constraints + structure.constraint_count * copies, -1).ravel(),
    )


def sample_multinomial(
    totals: IntArray, group_index: IntArray, rate: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Distribute `totals[g]` over the entries with `group_index == g`, with probabilities proportional to `rate`.

    All groups are bisected simultaneously, with one binomial draw per split.
    """
    order, sizes = np.argsort(group_index, kind="stable"), np.bincount(group_index, minlength=len(totals))
    rate = np.maximum(rate, _MIN_RATE)
    cumulative = np.append(0, np.cumsum((rate / np.bincount(group_index, rate)[group_index])[order]))
    end, counts = sizes.cumsum(), np.zeros(len(group_index))
    start, remaining = end - sizes, totals
    while len(remaining):
        is_singleton = end - start == 1
        counts[order[start[is_singleton]]] = remaining[is_singleton]
        start, end, remaining = (
            array[(end - start > 1) & (remaining > 0)] for array in (start, end, remaining)
        )
        middle = (start + end) // 2
        lower_probability = (cumulative[middle] - cumulative[start]) / (cumulative[end] - cumulative[start])
        lower_count = rng.binomial(remaining, lower_probability)
        start = np.append(start, middle)
        end = np.append(middle, end)
        remaining = np.append(lower_count, remaining - lower_count)
    return counts
