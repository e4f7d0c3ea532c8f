"""The accuracy of predicted risks, by inverse-probability-of-censoring weights (Blanche et al., 2015).

A *case* has the scored event by the horizon. A *control* is any other subject, so a competing event makes a
control and not a censored observation. Censoring must be independent of the events and of the risks.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray

_BOOTSTRAP_COUNT, _NORMAL_QUANTILE = 400, 1.959963984540054


class RiskMetrics(NamedTuple):
    auc: float
    brier: float
    scaled_brier: float  # 1 - brier / (the Brier score of predicting `observed` for every subject)
    predicted: float  # The mean risk.
    observed: float  # The Aalen-Johansen estimate of the cumulative incidence.


@dataclass(frozen=True, eq=False)
class RiskSample:
    """The subjects at risk at a landmark. Each array has one element for each subject."""

    risk: FloatArray  # The predicted probability of the scored event by `end_time`.
    time: FloatArray  # The time of the first event or of censoring.
    has_any_event: BoolArray
    has_scored_event: BoolArray
    end_time: float

    def select_subjects(self, index: BoolArray | IntArray) -> RiskSample:
        return RiskSample(
            self.risk[index],
            self.time[index],
            self.has_any_event[index],
            self.has_scored_event[index],
            self.end_time,
        )

    @cached_property
    def is_case(self) -> BoolArray:
        return self.has_scored_event & (self.time <= self.end_time)

    @cached_property
    def is_censored(self) -> BoolArray:
        """Whether the status at `end_time` is unknown."""
        return ~self.has_any_event & (self.time < self.end_time)

    @cached_property
    def _time_rank(self) -> IntArray:
        return np.unique(np.minimum(self.time, self.end_time), return_inverse=True)[1]

    @cached_property
    def _risk_rank(self) -> IntArray:
        return np.unique(self.risk, return_inverse=True)[1]

    def compute_weights(self, frequency: FloatArray) -> FloatArray:
        """Return `frequency` / G(min(time, end_time)-), and 0 where `is_censored`.

        G is the Kaplan-Meier estimate of the censoring distribution. At tied times events precede censoring.
        """
        exit_counts = np.bincount(self._time_rank, frequency)
        censored_counts = np.bincount(self._time_rank, frequency * self.is_censored)
        later_counts = exit_counts.sum() - exit_counts.cumsum()
        survival = np.cumprod(later_counts / np.maximum(later_counts + censored_counts, 1))
        survival_before = np.append(1, survival)[self._time_rank]
        return frequency * ~self.is_censored / np.where(survival_before > 0, survival_before, np.inf)

    def compute_metrics(self, frequency: FloatArray | None = None) -> RiskMetrics:
        """`frequency` counts the copies of each subject. A metric that the sample does not identify is NaN."""
        frequency = np.ones(len(self.risk)) if frequency is None else frequency
        weights, predicted = self.compute_weights(frequency), float(np.average(self.risk, weights=frequency))
        if not np.isclose(weights.sum(), frequency.sum()):  # Follow-up ends by censoring before `end_time`.
            return RiskMetrics(np.nan, np.nan, np.nan, predicted, np.nan)
        weights /= weights.sum()
        cases, controls = (
            np.bincount(self._risk_rank, weights * mask) for mask in (self.is_case, ~self.is_case)
        )
        observed, brier = cases.sum(), float(weights @ (self.is_case - self.risk) ** 2)
        if not (null_brier := observed * controls.sum()):
            return RiskMetrics(np.nan, brier, np.nan, predicted, observed)
        auc = float(cases @ (controls.cumsum() - controls / 2) / null_brier)
        return RiskMetrics(auc, brier, 1 - brier / null_brier, predicted, observed)

    def compute_observed_interval(self) -> tuple[float, float]:
        """Return Wilson's 95% interval of `observed`, at the weights' effective sample size.

        Unlike a bootstrap interval, it has a positive width if there is no case.
        """
        weights, observed = self.compute_weights(np.ones(len(self.risk))), self.compute_metrics().observed
        if np.isnan(observed):
            return np.nan, np.nan
        ratio = _NORMAL_QUANTILE**2 * float(weights @ weights / weights.sum() ** 2)
        half_width = np.sqrt(max(ratio * observed * (1 - observed), 0) + ratio**2 / 4)
        lower, upper = np.clip(
            (observed + ratio / 2 + np.array([-half_width, half_width])) / (1 + ratio), 0, 1
        )
        return lower, upper

    def bootstrap_metrics(self, rng: np.random.Generator) -> FloatArray:
        """Return (replicates, metrics) over resampled subjects. Each replicate estimates the weights again."""
        count = len(self.risk)
        frequencies = (
            np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(_BOOTSTRAP_COUNT)
        )
        return np.array([self.compute_metrics(frequency.astype(float)) for frequency in frequencies])

    def split_by_risk(self, group_count: int) -> list[RiskSample]:
        """Return at most `group_count` groups between quantiles of the risk. Equal risks share a group."""
        boundaries = np.quantile(self.risk, np.arange(1, group_count) / group_count)
        group_index = np.searchsorted(boundaries, self.risk)
        return [self.select_subjects(group_index == index) for index in np.unique(group_index)]
