"""Dropout by arm, and the patterns of attended visits, without small cells."""

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray
from longwise.errors import DataError, ModelError
from longwise.posterior.estimands.baseline import build_group_masks, pool_rare_levels
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariates.visits import MIN_ATTENDANCE, find_visits_after_events
from longwise.posterior.estimands.dropout.schedule import TrialSchedule
from longwise.posterior.estimands.results import DerivedResult, pivot_texts
from longwise.spec.quantities import BaselineSpec

_ATTENDED, _MISSED = "\N{BLACK CIRCLE}", "\N{WHITE CIRCLE}"
_MAX_PATTERN_VISITS = 20
_MAX_GAP_FRACTION = 0.01
_COMPLETED, _DROPPED_OUT, _POOLED = "Seen at the last visit", "Dropped out", "Rare patterns, pooled"
_ENDED = "Seen until an event ended follow-up"


def _compute_dropout_gap(is_attended: BoolArray) -> int:
    """Return how many consecutive final times a diary's subject must miss to count as a dropout.

    It is the least length at which under `_MAX_GAP_FRACTION` of the windows that precede a value are entirely missed.
    """
    has_later_value = np.logical_or.accumulate(is_attended[:, :0:-1], axis=1)[:, ::-1]
    is_missed = ~is_attended[:, :-1]  # by the last time of each window
    gap = 1
    while (is_missed & has_later_value).sum() > _MAX_GAP_FRACTION * has_later_value.sum():
        is_missed, has_later_value = is_missed[:, 1:] & is_missed[:, :-1], has_later_value[:, 1:]
        gap += 1
    return gap


def build_dropout_result(context: EstimandContext) -> DerivedResult | None:
    """Return None unless the data are a trial with scheduled visits, some of them missed."""
    if not context.design.responses:
        return None
    try:
        schedule = TrialSchedule(context, None, "dropout")
    except ModelError, DataError:
        return None
    is_attended = schedule.find_attended_visits()
    if is_attended.all() or len(schedule.visits) < 2 or is_attended.mean() < MIN_ATTENDANCE:
        return None
    min_cell_size = (context.model.baseline or BaselineSpec()).smallest_cell
    masks = build_group_masks(context, schedule.arm_column, schedule.arms, min_cell_size)
    total = f"Total (n={schedule.subject_count:,})"
    masks[total] = np.ones(schedule.subject_count, bool)
    patterns = pd.Series(["".join(row) for row in np.where(is_attended, _ATTENDED, _MISSED)])
    gap = _compute_dropout_gap(is_attended) if context.design.roles.is_diary else 1
    completed_label = _COMPLETED if gap == 1 else f"Seen in the last {gap} times"
    last_visits = np.where(is_attended, np.arange(is_attended.shape[1]), -gap).max(axis=1)
    is_completed = last_visits >= is_attended.shape[1] - gap
    status = pd.Series(np.where(is_completed, completed_label, _DROPPED_OUT))
    is_ended = find_visits_after_events(context, schedule.visits)
    final_visits = np.maximum((~is_ended).sum(axis=1) - 1, 0)  # each subject's last visit before an event
    status[is_ended[:, -1] & ~is_completed & (last_visits > final_visits - gap)] = _ENDED
    membership = pd.DataFrame(masks).astype(int)
    totals = membership.groupby(status).sum()
    caption = (
        "Subjects, n (%). A pattern has one symbol for each visit in order: "
        f"{_ATTENDED} if some outcome has a value there, and {_MISSED} if none has. "
        f"Patterns with fewer than {min_cell_size} subjects in a cell are pooled or omitted."
    )
    if gap > 1:
        caption += (
            f" Subjects return after shorter gaps, so a dropout has no value at any of the last {gap} times."
        )
    is_small = (totals > 0) & (totals < min_cell_size)
    if is_small[total].any():
        caption = (
            f"Withheld, since fewer than {min_cell_size} subjects dropped out"
            f"{', had an event' * (_ENDED in totals.index)} or were {completed_label.lower()}."
        )
        return DerivedResult("dropout", "Dropout", caption, pd.DataFrame(), pd.DataFrame())
    if is_small.any(axis=None) or len(masks) == 1:
        membership = membership[[total]]
        caption += " The arms are combined, since one has too small a cell."
    rows: dict[tuple[str, str], pd.Series] = {}
    for name in (name for name in (completed_label, _ENDED, _DROPPED_OUT) if name in totals.index):
        counts = membership[status == name].groupby(patterns).sum().sort_index(ascending=False)
        rows[name, "All"] = counts.sum()
        retained, pooled = pool_rare_levels(counts, min_cell_size)
        if len(retained) and len(schedule.visits) <= _MAX_PATTERN_VISITS:
            rows |= {(name, str(pattern)): row for pattern, row in retained.iterrows()}
            rows |= {(name, _POOLED): pooled} if pooled.any() else {}
    sizes = membership.sum()
    table = pd.DataFrame(
        [
            (*key, group, sizes[group], count)
            for key, counts in rows.items()
            for group, count in counts.items()
        ],
        columns=["status", "pattern", "group", "subjects", "n"],
    )
    table["percent"] = 100 * table["n"] / table["subjects"]
    texts = [
        f"{count:,} ({percent:.1f})" for count, percent in zip(table["n"], table["percent"], strict=True)
    ]
    wide = pivot_texts([table["status"].tolist(), table["pattern"].tolist()], table["group"].tolist(), texts)
    return DerivedResult("dropout", "Dropout", caption, table, wide)
