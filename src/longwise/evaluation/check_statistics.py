"""The test statistics of the predictive checks. Each is computed from at least `MIN_SUBJECTS` subjects."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray
from longwise.evaluation.replicates import ObservedOutcome
from longwise.evaluation.row_index import RowIndex
from longwise.posterior.segments import make_segment_mean

MIN_SUBJECTS = 5
_CONSTANT_TOLERANCE = 1e-10
_MAX_UNIT_WIDTH_COUNT, _BIN_GROWTH_FACTOR, _MAX_BIN_COUNT = 20, 1.25, 24


@dataclass(frozen=True, eq=False)
class CheckStatistic:
    table_name: str
    labels: pd.DataFrame
    # Maps one (draws, values) array for each outcome to an array of shape (draws, labels).
    compute: Callable[[Sequence[FloatArray]], FloatArray]


def list_statistics(observed: Sequence[ObservedOutcome], rows: RowIndex) -> Iterator[CheckStatistic]:
    usable_indices = [
        i
        for i, outcome in enumerate(observed)
        if len(pd.unique(rows.subject[outcome.row_index])) >= MIN_SUBJECTS
    ]
    for i in usable_indices:
        # A lag requires an order of the visits.
        for define_statistic in (
            _define_overall_statistics,
            _define_bin_frequencies,
            _define_time_statistics,
            *[_define_lag_correlations] * rows.is_time_ordered,
        ):
            table_name, labels, compute = define_statistic(observed[i], rows)
            labels.insert(0, "outcome", observed[i].name)
            if len(labels):
                yield CheckStatistic(table_name, labels, partial(_compute_for_outcome, compute, i))
    for stage in sorted({observed[i].stage for i in usable_indices}):
        outcome_indices = [i for i in usable_indices if observed[i].stage <= stage]
        if len(outcome_indices) > 1:
            yield _build_outcome_correlations(observed, outcome_indices, stage, rows)


_StatisticDefinition = tuple[str, pd.DataFrame, Callable[[FloatArray], FloatArray]]


def _compute_for_outcome(
    compute: Callable[[FloatArray], FloatArray], outcome_index: int, data: Sequence[FloatArray]
) -> FloatArray:
    return compute(data[outcome_index])


def _define_overall_statistics(outcome: ObservedOutcome, rows: RowIndex) -> _StatisticDefinition:
    subjects, subject_index = np.unique(rows.subject[outcome.row_index], return_inverse=True)
    average_by_subject = make_segment_mean(subject_index, len(subjects))
    functions: dict[str, Callable[[FloatArray], FloatArray]] = {
        "mean": lambda y: y.mean(axis=1),
        "sd": lambda y: y.std(axis=1, ddof=1),
    }
    if len(subjects) < len(subject_index):
        functions["sd of subjects' means"] = lambda y: average_by_subject(y).std(axis=1, ddof=1)
    if outcome.is_count:
        functions["share of zeros"] = lambda y: (y == 0).mean(axis=1)
    labels = pd.DataFrame({"statistic": list(functions)})
    return "overall", labels, lambda y: np.stack([function(y) for function in functions.values()], axis=1)


def _define_bin_frequencies(outcome: ObservedOutcome, rows: RowIndex) -> _StatisticDefinition:
    edges = _merge_sparse_bins(
        _compute_count_bin_edges(outcome.y) if outcome.is_count else _compute_round_bin_edges(outcome.y),
        outcome,
        rows,
    )
    labels = pd.DataFrame({"start": [0 if outcome.is_count else -np.inf, *edges], "end": [*edges, np.inf]})

    def count_frequencies(y: FloatArray) -> FloatArray:
        cumulative_counts = np.array([np.sort(values).searchsorted(edges) for values in y], float)
        return np.diff(cumulative_counts, prepend=0, append=y.shape[1])

    return "rootogram" if outcome.is_count else "histogram", labels, count_frequencies


def _compute_count_bin_edges(y: FloatArray) -> FloatArray:
    if np.quantile(y, 0.05) > _MAX_UNIT_WIDTH_COUNT:
        return np.unique(np.ceil(_compute_round_bin_edges(y)))
    steps = np.arange(np.log(np.maximum(y.max(), 1) / _MAX_UNIT_WIDTH_COUNT) / np.log(_BIN_GROWTH_FACTOR))
    return np.append(
        np.arange(1, _MAX_UNIT_WIDTH_COUNT), np.round(_MAX_UNIT_WIDTH_COUNT * _BIN_GROWTH_FACTOR**steps)
    )


def _compute_round_bin_edges(y: FloatArray) -> FloatArray:
    """Return bin edges at multiples of a round number, so that no edge discloses a subject's value."""
    lower, upper = np.quantile(y, [0.005, 0.995])
    target_width = (upper - lower) / min(_MAX_BIN_COUNT, max(len(y) / (2 * MIN_SUBJECTS), 2)) or 1.0
    widths = 10 ** np.floor(np.log10(target_width)) * np.array([1, 2, 5, 10])
    width = widths[np.abs(np.log(widths / target_width)).argmin()]
    return np.arange(np.ceil(lower / width), upper / width + 1) * width


def _merge_sparse_bins(edges: FloatArray, outcome: ObservedOutcome, rows: RowIndex) -> FloatArray:
    """Remove `edges` until each bin holds the values of at least `MIN_SUBJECTS` subjects."""
    bin_index, subject_index = (
        np.searchsorted(edges, outcome.y, side="right"),
        rows.subject[outcome.row_index],
    )
    has_subject = np.zeros((len(edges) + 1, subject_index.max() + 1), bool)
    has_subject[bin_index, subject_index] = True
    retained_edges, first_bin = [], 0
    for edge_index, edge in enumerate(edges):
        bin_ranges = has_subject[first_bin : edge_index + 1], has_subject[edge_index + 1 :]
        if all(np.count_nonzero(bins.any(axis=0)) >= MIN_SUBJECTS for bins in bin_ranges):
            retained_edges.append(edge)
            first_bin = edge_index + 1
    return np.array(retained_edges, float)


def _define_time_statistics(outcome: ObservedOutcome, rows: RowIndex) -> _StatisticDefinition:
    time_index, arm_index, stratum_count = (
        rows.time[outcome.row_index],
        rows.arm[outcome.row_index],
        len(rows.times) * len(rows.arms),
    )
    stratum_index = np.where(
        (time_index < 0) | (arm_index < 0), stratum_count, time_index * len(rows.arms) + arm_index
    )
    subject_counts = rows.count_subjects(stratum_index, outcome.row_index, stratum_count + 1)[:stratum_count]
    reported_strata = np.flatnonzero(subject_counts >= MIN_SUBJECTS if stratum_count > 1 else [])
    average_by_stratum, sizes = (
        make_segment_mean(stratum_index, stratum_count + 1),
        np.bincount(stratum_index, minlength=stratum_count)[reported_strata],
    )
    names = ["mean", "sd"] + ["share of zeros"] * outcome.is_count
    strata = np.tile(reported_strata, len(names))
    labels = pd.DataFrame(
        {
            "time": rows.times[strata // len(rows.arms)],
            "arm": rows.arms[strata % len(rows.arms)],
            "subjects": subject_counts[strata],
            "statistic": np.repeat(names, len(reported_strata)),
        }
    )

    def compute_statistic(y: FloatArray) -> FloatArray:
        mean = average_by_stratum(y)
        sd = np.sqrt(
            average_by_stratum((y - mean[:, stratum_index]) ** 2)[:, reported_strata] * sizes / (sizes - 1)
        )
        return np.hstack(
            [
                mean[:, reported_strata],
                sd,
                *([average_by_stratum(1.0 * (y == 0))[:, reported_strata]] if outcome.is_count else []),
            ]
        )

    return "over_time", labels, compute_statistic


def _log_transform_counts(y: FloatArray, is_count: bool) -> FloatArray:
    """Return log(1 + y) if `is_count`, so that a few large counts do not dominate a correlation."""
    return np.log(np.maximum(y + 1, 1)) if is_count else y


def _compute_pairwise_correlations(x: FloatArray, is_present: BoolArray) -> FloatArray:
    """Correlate the columns of `x`, (draws, items, columns), over the pairwise complete items of `is_present`."""
    weights = is_present.astype(float)
    x = np.ascontiguousarray(x.mT)  # The products and sums are fastest along contiguous items.
    x = (x - x.sum(axis=2, keepdims=True) / np.maximum(is_present.sum(axis=0), 1)[:, None]) * weights.T.copy()
    pair_counts, sums = np.maximum(weights.T @ weights, 1), x @ weights
    uncentred_squares = (x * x) @ weights
    sums_of_squares = uncentred_squares - sums * sums / pair_counts
    # A column that is constant on a pair's items has no correlation, although rounding can leave it a variance.
    sums_of_squares[sums_of_squares <= _CONSTANT_TOLERANCE * uncentred_squares] = np.nan
    return (x @ x.mT - sums * sums.mT / pair_counts) / np.sqrt(sums_of_squares * sums_of_squares.mT)


def _define_lag_correlations(outcome: ObservedOutcome, rows: RowIndex) -> _StatisticDefinition:
    time_count, time_index = len(rows.times), rows.time[outcome.row_index]
    visit_count = (int(rows.subject.max()) + 1) * time_count
    visit_index = np.where(
        time_index < 0, visit_count, rows.subject[outcome.row_index] * time_count + time_index
    )
    average_by_visit, is_present = (
        make_segment_mean(visit_index, visit_count + 1),
        np.bincount(visit_index, minlength=visit_count)[:visit_count].reshape(-1, time_count) > 0,
    )
    pair_counts = is_present.T.astype(float) @ is_present
    first, second = np.nonzero(np.triu(pair_counts >= MIN_SUBJECTS, 1))
    lags, lag_index = np.unique(second - first, return_inverse=True)
    weights = pair_counts[first, second][:, None] * (lag_index[:, None] == np.arange(len(lags)))

    def compute_statistic(y: FloatArray) -> FloatArray:
        x = average_by_visit(_log_transform_counts(y, outcome.is_count))[:, :visit_count].reshape(
            len(y), -1, time_count
        )
        correlations = _compute_pairwise_correlations(x, is_present)[:, first, second]
        return (
            np.nan_to_num(correlations, posinf=0, neginf=0) @ weights / (np.isfinite(correlations) @ weights)
        )

    return (
        "across_visits",
        pd.DataFrame({"lag": lags, "pairs": weights.sum(axis=0).astype(int)}),
        compute_statistic,
    )


def _build_outcome_correlations(
    observed: Sequence[ObservedOutcome], outcome_indices: list[int], stage: int, rows: RowIndex
) -> CheckStatistic:
    """Correlate pairs of outcomes. Those before `stage` keep their observed values, on which its replicates depend."""
    row_count, outcomes = len(rows.subject), [observed[i] for i in outcome_indices]
    row_averagers = [make_segment_mean(outcome.row_index, row_count) for outcome in outcomes]
    is_present = np.stack(
        [np.bincount(outcome.row_index, minlength=row_count) > 0 for outcome in outcomes], axis=1
    )
    pairs = [
        (j, k)
        for j, k in zip(*np.triu_indices(len(outcomes), 1), strict=True)
        if stage in (outcomes[j].stage, outcomes[k].stage)
        and len(pd.unique(rows.subject[is_present[:, j] & is_present[:, k]])) >= MIN_SUBJECTS
    ]
    first, second = np.array(pairs, np.int64).reshape(-1, 2).T

    def compute_statistic(data: Sequence[FloatArray]) -> FloatArray:
        values = (
            data[i] if outcome.stage == stage else outcome.y[None]
            for i, outcome in zip(outcome_indices, outcomes, strict=True)
        )
        columns = [
            average_by_row(_log_transform_counts(y, outcome.is_count))
            for average_by_row, y, outcome in zip(row_averagers, values, outcomes, strict=True)
        ]
        return _compute_pairwise_correlations(np.stack(np.broadcast_arrays(*columns), axis=2), is_present)[
            :, first, second
        ]

    names = np.array([outcome.name for outcome in outcomes], object)
    return CheckStatistic(
        "across_outcomes",
        pd.DataFrame({"outcome": names[first], "outcome2": names[second]}),
        compute_statistic,
    )
