"""Finds a diary's momentary covariates: those that fluctuate within subjects, so that no row is their baseline."""

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from longwise.design.encoding.scope import is_date, is_text
from longwise.posterior.estimands.covariates.visits import VisitSchedule

# Over ten times, a linear drift has a persistence of 0.94, a single step about 0.8 and a random walk about 0.73.
_MAX_PERSISTENCE = 0.7
_ARM_SIGNIFICANCE_LEVEL = 0.001


def is_momentary_column(visits: VisitSchedule, column: str) -> bool:
    """Return whether `column`, which varies within subjects, neither drifts nor responds to the arm."""
    values = visits.covariates.get_values(column)
    if is_date(values):
        return False
    is_known = (values.notna() & np.isfinite(visits.time_since_baseline)).to_numpy()
    numbers = (pd.get_dummies(values, dtype=float) if is_text(values) else values.to_frame())[is_known]
    numbers.index = pd.MultiIndex.from_arrays(
        [visits.covariates.subject_index[is_known], visits.time_since_baseline[is_known]],
        names=["subject", "time"],
    )
    return _compute_persistence(numbers) < _MAX_PERSISTENCE and not _is_changed_by_arm(visits, numbers)


def _compute_persistence(numbers: pd.DataFrame) -> float:
    """Return von Neumann's estimate of the autocorrelation within subjects, pooled over the columns."""
    time_means = numbers.groupby(["subject", "time"]).mean()
    successive_variance = (time_means.groupby("subject").diff() ** 2).mean().sum() / 2
    variance_of_means, variance = (
        frame.groupby("subject").var().mean().sum() for frame in (time_means, numbers)
    )
    return float((variance_of_means - successive_variance) / variance) if variance > 0 else 1.0


def _is_changed_by_arm(visits: VisitSchedule, numbers: pd.DataFrame) -> bool:
    """Return whether the arms differ in the subjects' mean change from baseline, by a one-way analysis of variance."""
    covariates = visits.covariates
    if covariates.arm is None or visits.baseline is None:
        return False
    is_later = numbers.index.get_level_values("time") > 0
    later_means, baseline_means = (numbers[rows].groupby("subject").mean() for rows in (is_later, ~is_later))
    changes = (later_means - baseline_means).dropna()
    arms = covariates.get_values(covariates.arm).groupby(covariates.subject_index).first()
    arm_means = changes.groupby(arms.reindex(changes.index), observed=True).transform("mean")
    arm_count = arms.reindex(changes.index).nunique()
    between_df, within_df = arm_count - 1, len(changes) - arm_count
    if min(between_df, within_df) < 1:
        return False
    between, within = ((arm_means - changes.mean()) ** 2).sum(), ((changes - arm_means) ** 2).sum()
    p_values = fdtrc(between_df, within_df, (between / between_df) / (within / within_df))
    return bool((p_values < _ARM_SIGNIFICANCE_LEVEL).any())
