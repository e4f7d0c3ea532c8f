"""Detects when an ar1 likelihood is nearly symmetric in the sign of the autocorrelation A.

If x_t is an ar1 process with autocorrelation A, then (-1)^t x_t is one with -A. Observations that are an even
number of steps apart therefore do not identify the sign, and the posterior has a mode on each side of 0.
"""

from typing import NamedTuple

import numpy as np

from longwise.arrays import BoolArray
from longwise.model.structure import Group, ModelStructure


class TimeParity(NamedTuple):
    # (effects, levels): the states whose time has the parity with fewer observations in their series.
    is_minority: BoolArray
    # (effects,): whether at most half of the gaps between observations are one step. Longer gaps leave the
    # likelihood flat near A = 0, so that local moves cannot be relied on to cross it.
    is_sign_ambiguous: BoolArray


def compute_time_parity(structure: ModelStructure, group: Group) -> TimeParity:
    is_first = np.isinf(group.gap)
    series_index, time = np.cumsum(is_first) - 1, np.cumsum(np.where(is_first, 0, np.rint(group.gap)))
    is_odd = time % 2 == 1
    is_minority, is_sign_ambiguous = [], []
    for is_observed in _find_observed_states(structure, group):
        odd_excess = np.bincount(series_index, is_observed * np.where(is_odd, 1, -1))
        is_minority.append(is_odd != (odd_excess > 0)[series_index])
        gaps = np.diff(time[is_observed])[np.diff(series_index[is_observed]) == 0]
        is_sign_ambiguous.append(2 * np.count_nonzero(gaps == 1) <= len(gaps))
    return TimeParity(np.array(is_minority), np.array(is_sign_ambiguous))


def _find_observed_states(structure: ModelStructure, group: Group) -> BoolArray:
    """Return (effects, levels): whether the state enters an observed value or a known total."""
    is_observed = np.zeros((len(group.effects), len(group.labels)), bool)
    for response in structure.responses:
        records = response.records[~np.isnan(response.y) | (response.remainder >= 0)]
        for predictor in response.predictors:
            if loading := predictor.loadings.get(group.name):
                is_observed[np.ix_(loading.effects, group.level[response.table][records])] = True
    return is_observed
