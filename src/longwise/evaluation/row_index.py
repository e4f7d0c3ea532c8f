"""The subject, time point and arm of each row, by which predictive checks are grouped."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from longwise.arrays import IntArray
from longwise.design.encoding.levels import sort_levels
from longwise.design.encoding.scope import Scope, format_level, is_text
from longwise.design.roles.visit_labels import sort_visit_labels
from longwise.model.structure import MAIN
from longwise.posterior.prediction.new_data import index_subjects
from longwise.posterior.result import PreparedModel

_MAX_TIME_BINS = 12


@dataclass(frozen=True, eq=False)
class RowIndex:
    """The `subject`, `time` and `arm` index of each row of the main table. A missing time or arm is -1."""

    subject: IntArray
    time: IntArray
    arm: IntArray
    times: pd.Index
    arms: pd.Index
    time_column: str | None
    arm_column: str | None
    is_time_ordered: bool

    def count_subjects(self, stratum_index: IntArray, row_index: IntArray, stratum_count: int) -> IntArray:
        """Count the distinct subjects in each stratum. `stratum_index` and `row_index` have one element per value."""
        subject_count = int(self.subject.max()) + 1
        return np.bincount(
            pd.unique(stratum_index * subject_count + self.subject[row_index]) // subject_count,
            minlength=stratum_count,
        )


def index_rows(prepared_model: PreparedModel, time: str | None = None, arm: str | None = None) -> RowIndex:
    """`time` and `arm` name columns, and default to the roles. Without an arm, the first group is used."""
    roles = prepared_model.design.roles
    time, arm = time or roles.time, arm or roles.arm or next(iter(roles.groups), None)
    scope = Scope(prepared_model.tables[MAIN], prepared_model.model)
    single_level = np.zeros(len(scope), np.int64), pd.Index([""])
    arm_index, arms = pd.factorize(scope.read_covariate(arm), sort=True) if arm else single_level
    (time_index, times), is_time_ordered = single_level, False
    if time:
        values = scope.read_covariate(time)
        order = roles.visit_order if time == roles.time else None
        if is_text(values):
            labels = list(map(format_level, values.cat.categories))
            if time != roles.time:
                declared_levels = prepared_model.model.levels.get(time)
                order = (
                    sort_levels(tuple(labels), declared_levels)
                    if declared_levels
                    else sort_visit_labels(tuple(labels))
                )
            if order:
                values = values.cat.rename_categories(labels).cat.set_categories(list(order))
        (time_index, times), is_time_ordered = _bin_times(values), bool(order) or not is_text(values)
    subject_index = index_subjects(scope, prepared_model.design.subject)
    return RowIndex(
        subject_index,
        time_index,
        arm_index,
        times,
        pd.Index(map(format_level, arms)),
        time,
        arm,
        is_time_ordered,
    )


def _bin_times(column: pd.Series) -> tuple[IntArray, pd.Index]:
    """Return each row's time index and the times. Beyond `_MAX_TIME_BINS` times, use quantile bins and their means."""
    codes, times = pd.factorize(column, sort=True)
    if len(times) <= _MAX_TIME_BINS or column.dtype == "category":
        return codes, pd.Index(list(times))
    codes = pd.factorize(np.floor((column.rank() - 0.5) / column.count() * _MAX_TIME_BINS), sort=True)[0]
    while True:
        bins = column[codes >= 0].groupby(codes[codes >= 0])
        sizes, means = bins.size().to_numpy(), pd.Index(bins.mean())
        smallest_bin = int(sizes.argmin())
        if sizes[smallest_bin] >= sizes.sum() / _MAX_TIME_BINS / 2:
            return codes, means
        # Ties at one time, such as baseline, can leave a small bin, which is merged with its nearest bin.
        adjacent_bins = [index for index in (smallest_bin - 1, smallest_bin + 1) if 0 <= index < len(sizes)]
        nearest_bin = min((abs(means[index] - means[smallest_bin]), index) for index in adjacent_bins)[1]
        codes = codes - (codes >= max(smallest_bin, nearest_bin))
