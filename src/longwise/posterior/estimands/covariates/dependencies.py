"""Covariates that the time, the arm or both determine in the data, such as weeks on treatment."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.design.encoding.scope import is_date, is_text
from longwise.posterior.estimands.covariates.info import CovariateInfo
from longwise.posterior.estimands.dual import Dual, get_tangent, get_value

_MIN_MONOTONE_POINTS = 13
_FIT_TOLERANCE = 1e-4  # A fraction of the column's range. It allows for rounding in a data file.
# Each entry is (basis functions other than the intercept, minimum number of points to rule out a coincidence).
_CLOSED_FORMS: tuple[tuple[Callable[[Any], list[Any]], int], ...] = (
    (lambda x: [x], 3),
    (lambda x: [x**2], 3),
    (lambda x: [x**3], 4),
    (lambda x: [np.log(x)], 3),
    (lambda x: [np.log1p(x)], 3),
    (lambda x: [np.sqrt(x)], 3),
    (lambda x: [x, x**2], 4),
    (lambda x: [x, x**2, x**3], 6),
)


@dataclass(frozen=True, eq=False)
class ColumnDependency:
    covariates: CovariateInfo
    column: str
    determinants: tuple[str, ...]  # The one or two columns that determine `column`, with the time first.
    lookup: pd.DataFrame  # The distinct combinations of `determinants` and `column`.

    def _list_runs(self) -> list[pd.Series]:
        """Return the column's values along the first determinant, without consecutive duplicates.

        There is one series for each level of a second determinant. Text is numbered in order of appearance.
        """
        lookup = self.lookup.iloc[np.argsort(self.covariates.rank_times(self.lookup[self.determinants[0]]))]
        keys = list(self.determinants[1:]) or np.zeros(len(lookup))
        curves = (rows[self.column] for _, rows in lookup.groupby(keys, observed=True))
        numbers = (pd.Series(pd.factorize(curve, sort=not is_text(curve))[0]) for curve in curves)
        return [values[values.ne(values.shift())] for values in numbers]

    def is_monotone(self) -> bool:
        """Return whether the column is monotone in the time, which must be the first determinant."""
        return all(runs.is_monotonic_increasing or runs.is_monotonic_decreasing for runs in self._list_runs())

    def is_cyclic(self) -> bool:
        """Return whether the time alone determines the column, and its values recur twice or more on average."""
        return self.determinants == (self.covariates.time,) and all(
            len(runs) >= 2 * runs.nunique() for runs in self._list_runs()
        )

    def evaluate(self, values: Mapping[str, Any], slope_column: str | None = None) -> tuple[Any, float]:
        """Return the column's value at the determinants' `values`, and its derivative in `slope_column`.

        The value is NaN where the data do not determine it.
        """
        covariates, axis, lookup = self.covariates, slope_column or self.determinants[0], self.lookup
        for determinant in self.determinants:
            lookup = lookup if determinant == axis else lookup[lookup[determinant] == values[determinant]]
        lookup = lookup.sort_values(axis)
        column_values = lookup[self.column]
        matches = column_values[lookup[axis] == values[axis]]
        if len(matches) and slope_column is None:
            return matches.iloc[0], 0.0
        if lookup.empty or is_text(covariates.get_values(axis)) or pd.isna(values[axis]):
            return np.nan, np.nan
        x = covariates.convert_to_numbers(axis, lookup[axis])
        point = covariates.convert_to_numbers(axis, [values[axis]])[0]
        previous_index = max(int(np.searchsorted(x, point, "right")) - 1, 0)
        if (
            covariates.is_factor(self.column)
            or covariates.is_indicator(self.column)
            or _is_step_function(column_values)
        ):
            return column_values.iloc[previous_index], 0.0
        y = covariates.convert_to_numbers(self.column, column_values)
        result = _interpolate(x, y, point)
        value = float(get_value(result))
        if is_date(column_values):
            value = covariates.shift_value(self.column, column_values.iloc[0], value - y[0])
        return value, float(get_tangent(result))


def _is_step_function(values: pd.Series) -> bool:
    """Return whether `values` is constant, or holds each value over at least two consecutive points."""
    run_lengths = values.ne(values.shift()).cumsum().value_counts()
    return len(run_lengths) == 1 or bool(run_lengths.min() > 1)


def _interpolate(x: FloatArray, y: FloatArray, point: float) -> Dual:
    """Evaluate the closed form that reproduces `y`, or else the line segment that starts at or before `point`."""
    argument = Dual(point, 1.0)
    with np.errstate(all="ignore"):
        for expand, min_point_count in _CLOSED_FORMS:
            matrix = np.column_stack([np.ones(len(x)), *expand(x)])
            if len(x) < min_point_count or not np.isfinite(matrix).all():
                continue
            norms = np.linalg.norm(matrix, axis=0)
            coefficients = np.linalg.lstsq(matrix / norms, y)[0] / norms
            if np.abs(matrix @ coefficients - y).max() <= _FIT_TOLERANCE * np.ptp(y):
                return sum(map(np.multiply, coefficients[1:], expand(argument), strict=True), coefficients[0])
    start = int(np.clip(np.searchsorted(x, point, "right") - 1, 0, len(x) - 2))
    return y[start] + (argument - x[start]) * ((y[start + 1] - y[start]) / (x[start + 1] - x[start]))


def find_dependencies(covariates: CovariateInfo) -> dict[str, ColumnDependency]:
    """Return the dependency of each determined column. A column that only an offset uses has none."""
    dependencies: dict[str, ColumnDependency] = {}
    reserved = {
        covariates.time,
        covariates.arm,
        *covariates.offset_columns,
        *(covariates.design.subject or ()),
    }
    for determinants in _iterate_determinants(covariates, dependencies):
        reserved.update(determinants)
        for column in covariates.design.covariates:
            if (
                column not in reserved
                and column not in dependencies
                and not covariates.get_source_table(column)
            ):
                frame = pd.DataFrame(
                    {name: covariates.get_values(name) for name in (*determinants, column)}
                ).dropna()
                if _is_determined(frame, covariates.subject_index[frame.index]):
                    dependencies[column] = ColumnDependency(
                        covariates, column, determinants, frame.drop_duplicates()
                    )
    return dependencies


def _iterate_determinants(
    covariates: CovariateInfo, dependencies: Mapping[str, ColumnDependency]
) -> Iterator[tuple[str, ...]]:
    """Yield candidate sets of determinants.

    The caller extends `dependencies` during the iteration, so a group that the arm determines is not yielded.
    """
    if covariates.time:
        yield (covariates.time,)
    for factor in filter(None, (covariates.arm, *sorted(covariates.design.roles.groups))):
        if factor not in dependencies:
            yield (factor,)
            if covariates.time:
                yield covariates.time, factor


def _is_determined(frame: pd.DataFrame, subject_index: np.ndarray) -> bool:
    """Return whether the other columns of `frame` determine its last, beyond coincidence."""
    *determinants, column = frame.columns
    lookup = frame.drop_duplicates()
    if lookup.duplicated(determinants).any() or lookup[column].nunique() < 2:
        return False
    keys = [frame[determinant] for determinant in determinants]
    subject_counts = pd.Series(subject_index, frame.index).groupby(keys, observed=True).nunique()
    if (
        subject_counts.mean() >= 2
        and subject_counts[subject_counts > 1].index.get_level_values(0).nunique() > 1
    ):
        return True
    # Where subjects share no times, any column is a function of the time, but few are monotone in it.
    ranks = lookup.assign(**{column: pd.factorize(lookup[column], sort=True)[0]}).sort_values(determinants[0])
    curves = [
        rows[column] for _, rows in ranks.groupby(determinants[1:] or np.zeros(len(ranks)), observed=True)
    ]
    return len(lookup) >= _MIN_MONOTONE_POINTS * len(curves) and all(
        curve.is_monotonic_increasing or curve.is_monotonic_decreasing for curve in curves
    )
