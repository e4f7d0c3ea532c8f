"""Discrepancy statistics for detecting gross misfit, each with the smallest difference that counts as gross.

A statistic maps (draws, values) to (draws,). Most are functions of the residuals given the fitted latent
effects. Dropout that is missing at random does not bias those, as it does the marginal statistics.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.evaluation.check_statistics import MIN_SUBJECTS
from longwise.evaluation.row_index import RowIndex
from longwise.families.base import WEIGHTS_KEY, ArraySequence, DataColumns, Family
from longwise.families.bounded import CENSORING_LIMIT_DEFAULTS
from longwise.model.structure import Response
from longwise.posterior.segments import make_segment_mean

type StatisticName = Literal[
    "zeros",
    "negatives",
    "censored",
    "sd",
    "dispersion",
    "skewness",
    "tails",
    "upper tail",
    "lower tail",
    "cell means",
    "cell spreads",
    "autocorrelation",
]

MIN_VALUE_COUNT = 20
_MIN_SHRINKAGE = 0.0125
# Added to a count's variance, so that one event at a rate near 0 does not dominate the Pearson statistic.
_VARIANCE_FLOOR = 0.1


@dataclass(frozen=True, eq=False)
class Discrepancy:
    """A difference of `min_difference` in `transform(compute(...))` is gross."""

    name: StatisticName
    compute: Callable[[FloatArray], FloatArray]
    min_difference: float
    transform: Callable[[FloatArray], FloatArray] = np.asarray
    uses_residuals: bool = True


def _has_link_residuals(family: Family) -> bool:
    return family.support == "continuous" and family.link in ("identity", "log") and not family.point_masses


def compute_residuals(
    response: Response, y: FloatArray, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
) -> FloatArray:
    """Return Pearson residuals for a count, and link-scale residuals for an unbounded continuous outcome."""
    family = response.family
    if _has_link_residuals(family):
        link_values = np.log(np.maximum(y, np.finfo(float).tiny)) if family.link == "log" else y
        return (link_values - eta[0]) / data.get("known_sd", 1.0)
    mean = family.mean(eta, parameters, data)
    if family.support != "count":
        return y - mean
    variance = mean * (1 - mean / np.maximum(data.get("trials", np.inf), 1))
    return (y - mean) / np.sqrt(variance + _VARIANCE_FLOOR)


def list_marginal_discrepancies(
    response: Response, y: FloatArray, data: DataColumns
) -> Iterator[Discrepancy]:
    """Yield the statistics for replicates with new subjects. `y` and the family's columns `data` are observed."""
    support = response.family.support
    if support == "count":
        yield _make_proportion("zeros", _is_zero, len(y), 0.25)
    if support in ("count", "continuous") and response.family.has_finite_variance:
        yield Discrepancy("sd", lambda values: values.std(axis=1), np.log(2), np.log, uses_residuals=False)
    if support == "continuous" and y.min() >= 0 and data.keys() <= {"known_sd", WEIGHTS_KEY}:
        yield _make_proportion("zeros", _is_zero, len(y), 0.7)  # About 20% observed against 0% replicated.
        yield _make_proportion(
            "negatives", lambda values: values < 0, len(y), 0.45
        )  # 0% observed against about 10% replicated.
    if limits := {key: data[key] for key in CENSORING_LIMIT_DEFAULTS if key in data}:
        yield _make_proportion("censored", partial(response.family.is_censored, data=limits), len(y), 0.25)


def list_conditional_discrepancies(
    response: Response, row_index: IntArray, rows: RowIndex
) -> Iterator[Discrepancy]:
    """Yield the statistics for replicates with the fitted effects. `row_index` is each value's row of the main table."""
    family = response.family
    if family.support == "nominal":  # It has no residuals.
        return
    if family.support == "count":
        yield _make_proportion("zeros", _is_zero, len(row_index), 0.25)
    if family.support == "count" or family.has_gaussian_residual:
        yield Discrepancy("dispersion", lambda residuals: np.mean(residuals**2, axis=1), np.log(1.5), np.log)
    if _has_link_residuals(family):
        yield Discrepancy("skewness", _compute_quantile_skewness, 0.25)
        yield Discrepancy("tails", _compute_tail_ratio, np.log(1.4), np.log)
        if response.family.is_censored(response.y, response.data).any():
            # The imputed tail follows the model, which dilutes a statistic of both tails.
            yield Discrepancy("upper tail", _compute_upper_tail_ratio, np.log(1.4), np.log)
            yield Discrepancy(
                "lower tail", lambda values: _compute_upper_tail_ratio(-values), np.log(1.4), np.log
            )
    time_index, arm_index, subject_index = rows.time[row_index], rows.arm[row_index], rows.subject[row_index]
    stratum_index = np.unique(np.column_stack([time_index, arm_index]), axis=0, return_inverse=True)[1]
    if stratum_index.any():
        yield Discrepancy("cell means", partial(_compute_explained_variance, stratum_index), 0.15)
        if family.support == "continuous":
            yield Discrepancy(
                "cell spreads", lambda values: _compute_explained_variance(stratum_index, abs(values)), 0.15
            )
    order = np.lexsort((time_index, subject_index))
    is_same_subject = subject_index[order[1:]] == subject_index[order[:-1]]
    first, second = order[:-1][is_same_subject], order[1:][is_same_subject]
    if len(first) >= MIN_VALUE_COUNT and len(np.unique(subject_index[first])) >= MIN_SUBJECTS:
        yield Discrepancy("autocorrelation", partial(_compute_pair_correlation, first, second), 0.3)


def _is_zero(y: FloatArray) -> BoolArray:
    return np.equal(y, 0)


def _make_proportion(
    name: StatisticName, predicate: Callable[[FloatArray], BoolArray], value_count: int, min_cohen_h: float
) -> Discrepancy:
    """Proportions are compared by Cohen's h, after shrinking them away from 0 and 1.

    Without that, a few zeros where the replicates have none would be a large and precise difference.
    """
    margin = max(_MIN_SHRINKAGE, 2 / value_count)
    return Discrepancy(
        name,
        lambda y: predicate(y).mean(axis=1),
        min_cohen_h,
        lambda proportion: 2 * np.arcsin(np.sqrt((proportion + margin) / (1 + 2 * margin))),
        uses_residuals=False,
    )


def _compute_quantile_skewness(residuals: FloatArray) -> FloatArray:
    """0 for a symmetric distribution and 0.56 for an exponential. No single outlier changes it."""
    lower, median, upper = np.quantile(residuals, [0.05, 0.5, 0.95], axis=1)
    return (upper + lower - 2 * median) / (upper - lower)


def _compute_tail_ratio(residuals: FloatArray) -> FloatArray:
    """The central 98% range over the interquartile range: 3.4 for a normal and 5.9 for a t with 3 df."""
    lower, first_quartile, third_quartile, upper = np.quantile(residuals, [0.01, 0.25, 0.75, 0.99], axis=1)
    return (upper - lower) / (third_quartile - first_quartile)


def _compute_upper_tail_ratio(residuals: FloatArray) -> FloatArray:
    """The 99th percentile's distance from the median over the third quartile's: 3.4 for a normal."""
    median, quartile, upper = np.quantile(residuals, [0.5, 0.75, 0.99], axis=1)
    return (upper - median) / (quartile - median)


def _compute_explained_variance(stratum_index: IntArray, residuals: FloatArray) -> FloatArray:
    """Return the proportion of the variance of `residuals` that is between the time-by-arm strata."""
    stratum_means = make_segment_mean(stratum_index, int(stratum_index.max()) + 1)(residuals)
    return stratum_means[:, stratum_index].var(axis=1) / residuals.var(axis=1)


def _compute_pair_correlation(first: IntArray, second: IntArray, residuals: FloatArray) -> FloatArray:
    """The correlation between the residuals at the indices `first` and those at `second`."""
    x, y = (
        values - values.mean(axis=1, keepdims=True) for values in (residuals[:, first], residuals[:, second])
    )
    return np.vecdot(x, y) / np.sqrt(np.vecdot(x, x) * np.vecdot(y, y))
