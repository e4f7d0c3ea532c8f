"""The values that a reference grid uses for a column unless the request sets them: its levels and its default."""

import math
from typing import Any

import numpy as np
import pandas as pd

from longwise.design.encoding.scope import is_text
from longwise.posterior.estimands.covariates.info import MAX_DISCRETE_LEVELS, CovariateInfo
from longwise.posterior.estimands.covariates.visits import VisitSchedule

_MAX_GRID_POINTS = 25
_TRIM_FRACTION = 0.05


def compute_levels(covariates: CovariateInfo, visits: VisitSchedule, column: str) -> list[Any]:
    """Return a factor's levels, a discrete column's values, or round numbers over a continuous column's range."""
    subject_counts = visits.count_subjects_by_fitted_value(column)
    shared_values = subject_counts.index[subject_counts > 1]
    if covariates.is_factor(column) or covariates.is_indicator(column):
        return list(shared_values if covariates.is_private else subject_counts.index)
    if not covariates.is_continuous(column):
        return thin_values(list(shared_values), _MAX_GRID_POINTS)
    return _list_round_values(*_compute_range(covariates, visits, column))


def _compute_range(covariates: CovariateInfo, visits: VisitSchedule, column: str) -> tuple[Any, Any]:
    """Return the range of `column`.

    For the time, `_TRIM_FRACTION` of the subjects are trimmed at each end, so that the arms are not
    compared at times that few subjects reached.
    """
    values = visits.get_fitted_values(column)
    if column == covariates.time:
        values = values.where(visits.is_within_observed_times(values))
        subject_ranges = values.groupby(covariates.subject_index).agg(["min", "max"]).dropna()
        trim_count = math.ceil(_TRIM_FRACTION * len(subject_ranges))
        lower = subject_ranges["min"].nsmallest(trim_count).max()
        upper = subject_ranges["max"].nlargest(trim_count).min()
        if lower < upper:
            return lower, upper
    return values.min(), values.max()


def compute_default(covariates: CovariateInfo, visits: VisitSchedule, column: str) -> Any:
    """Return the value of `column` in a profile that does not set it."""
    values = covariates.get_values(column)
    source_table = covariates.get_source_table(column)
    covariate = covariates.design.covariates.get(column)
    if column in covariates.model.profile:
        return covariates.parse_value(
            column, covariates.model.profile[column], f"{covariates.model.origin}: profile"
        )
    if (
        column == covariates.time
        and visits.baseline is not None
        and visits.is_within_observed_times([visits.baseline])[0]
    ):
        return visits.baseline
    if (
        column == covariates.time
        and covariates.is_factor(column)
        and column not in covariates.model.reference
    ):
        times = covariates.count_subjects_by_value(column).index
        return times[visits.is_within_observed_times(times)][0]
    if covariate is not None and covariate.kind == "factor":
        return covariate.reference
    if is_text(values):
        return covariates.count_subjects_by_value(column).index[0]
    if covariates.is_indicator(column):
        return 0.0
    if (
        column == covariates.time
        and values.dtype.kind == "f"
        and values.min() < 0
        and values.nunique() > MAX_DISCRETE_LEVELS
    ):
        return (
            0.0
            if visits.is_within_observed_times([0.0])[0]
            else compute_levels(covariates, visits, column)[0]
        )
    if column in (covariates.time, covariates.arm):
        return compute_levels(covariates, visits, column)[0]
    # The mode is used because a truncation bound may be infinite, and an enrolment rule tests for
    # particular values.
    if covariate is None:
        return values.mode().iloc[0]
    if source_table:
        return np.average(
            values.dropna(), weights=covariates.design.records[source_table].size[values.notna()]
        )
    return covariates.compute_subject_mean(visits.get_fitted_values(column))


def thin_values(values: list[Any], max_count: int) -> list[Any]:
    """Return at most `max_count` evenly spaced entries of `values`, including the first and the last."""
    return [*values[: -1 : max(math.ceil((len(values) - 1) / (max_count - 1)), 1)], *values[-1:]]


def _list_round_values(lower: Any, upper: Any) -> list[Any]:
    """Return 10 to 25 evenly spaced round values in the range. `lower` and `upper` may be one subject's values."""
    if lower == upper:
        return [lower]
    if isinstance(lower, pd.Timestamp):
        unit = "D" if upper - lower > pd.Timedelta(days=MAX_DISCRETE_LEVELS) else "s"
        return list(pd.date_range(lower, upper, periods=MAX_DISCRETE_LEVELS + 2)[1:-1].round(unit).unique())
    power = math.floor(math.log10((upper - lower) / 10))
    step = (
        max(mantissa for mantissa in (1, 2, 5) if mantissa * 10.0**power <= (upper - lower) / 10 * (1 + 1e-9))
        * 10.0**power
    )
    return [
        round(multiple * step, -power)
        for multiple in range(math.ceil(lower / step), math.floor(upper / step + 1e-9) + 1)
    ]
