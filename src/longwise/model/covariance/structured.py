"""A covariance structure applied to one response: its visits, its strata, and the series of its observations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.families import FamilyParameter
from longwise.families.base import ArraySequence, DataColumns
from longwise.families.gaussian import GaussianFamily
from longwise.model.covariance.base import CorrelationParameter, CovarianceStructure

# Concatenates vectors along their last axis, and selects the elements at the indices.
type GatherFunction = Callable[[Sequence[Any], IntArray], Any]


class StructuredGaussianFamily(GaussianFamily):
    """The family of a response with a `StructuredResidual`, which defines its parameters and its joint draws."""

    def get_residual_sd_index(self, data: DataColumns) -> None:
        return None

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        raise TypeError("Structured residuals are not independent, so use simulation.draw_outcomes.")


@dataclass(frozen=True)
class ResidualParameter(FamilyParameter):
    second_term: str = ""  # for a correlation


@dataclass(frozen=True, eq=False)
class StructuredResidual:
    """The residuals of one *series*, usually a subject, are jointly Gaussian. Different series are independent.

    The methods' `parameters` is the response's entry of `ParameterValues.family`, (..., parameters). For each
    stratum in turn it has the sds, and then the structure's correlation parameters.
    """

    structure: CovarianceStructure
    columns: tuple[str, ...]  # the id columns of a series
    time: str  # the column of visits
    by: str  # the column of strata, or ""
    visits: tuple[str, ...]  # formatted as factor levels are, in order
    times: FloatArray  # (visits,), increasing: the values of a numeric column, or the codes of a factor
    step: float  # the length of a step, in the time column's units
    strata: tuple[str, ...]  # the levels of `by`, or ("",)
    series_index: IntArray  # (observations,)
    visit_index: IntArray  # (observations,)
    stratum_index: IntArray  # (observations,), constant within a series
    row_series_index: IntArray  # (rows of the main table,), also for the rows that are no observation
    series_labels: tuple[str, ...]  # by series index: the joined ids, which match new rows to fitted series

    @cached_property
    def positions(self) -> FloatArray:
        """Each visit's time since the first, in steps. A step is 1 unless the structure's spacing is "steps"."""
        return (self.times - self.times[:1]) / self.step

    @cached_property
    def median_gap(self) -> float:
        """The median time between consecutive observations of a series."""
        order = np.lexsort((self.visit_index, self.series_index))
        gaps = np.diff(self.times[self.visit_index[order]])[np.diff(self.series_index[order]) == 0]
        return float(np.median(gaps[gaps > 0])) if gaps.any() else 1.0

    @property
    def sd_count(self) -> int:
        """The number of sds in each stratum."""
        return len(self.visits) if self.structure.has_visit_sds else 1

    @cached_property
    def correlations(self) -> list[CorrelationParameter]:
        return self.structure.list_correlations(self.positions)

    def format_sd_terms(self) -> list[str]:
        return [self._format_visit(index) for index in range(self.sd_count)] if self.sd_count > 1 else [""]

    def format_correlation_terms(self, correlation: CorrelationParameter) -> tuple[str, str]:
        if correlation.visit_pair:
            return self._format_visit(correlation.visit_pair[0]), self._format_visit(
                correlation.visit_pair[1]
            )
        return f"lag[{correlation.lag}]" if correlation.lag else "", ""

    def _format_visit(self, index: int) -> str:
        return f"{self.time}[{self.visits[index]}]"

    def list_parameters(self) -> tuple[ResidualParameter, ...]:
        parameters = []
        for stratum in self.strata:

            def add_stratum(term: str, stratum: str = stratum) -> str:
                return ":".join(filter(None, (term, self.by and f"{self.by}[{stratum}]")))

            parameters += [
                ResidualParameter("sd", "residual", add_stratum(term), "") for term in self.format_sd_terms()
            ]
            for correlation in self.correlations:
                term, second_term = map(add_stratum, self.format_correlation_terms(correlation))
                parameters.append(
                    ResidualParameter(
                        correlation.kind,
                        "residual",
                        term,
                        "",
                        support="real",
                        second_term=second_term if correlation.kind == "correlation" else "",
                    )
                )
        return tuple(parameters)

    def select_observations(self, indices: IntArray | BoolArray | slice) -> Self:
        return replace(
            self,
            series_index=self.series_index[indices],
            visit_index=self.visit_index[indices],
            stratum_index=self.stratum_index[indices],
        )

    def select_rows(self, row_mask: BoolArray) -> Self:
        """Subset `row_series_index`. `select_observations` subsets the other arrays."""
        return replace(self, row_series_index=self.row_series_index[row_mask])

    def drop_rows(self) -> Self:
        """Return only what defines the parameters, with no series and no ids."""
        empty = self.select_observations(slice(0))
        return replace(empty, row_series_index=empty.series_index, series_labels=())

    def append_rows(self, other: Self) -> Self:
        """Append the rows of `other`, which must have been built with this structure's design as its reference."""
        visit_index = np.searchsorted(other.times, self.times)[self.visit_index]
        return replace(
            other,
            series_index=np.append(self.series_index, other.series_index),
            visit_index=np.append(visit_index, other.visit_index),
            stratum_index=np.append(self.stratum_index, other.stratum_index),
            row_series_index=np.append(self.row_series_index, other.row_series_index),
        )

    def split_parameters(self, parameters: np.ndarray, stratum_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return one stratum's sds, (..., sd_count), and its correlation parameters."""
        size = self.sd_count + len(self.correlations)
        selected = parameters[..., stratum_index * size : (stratum_index + 1) * size]
        return selected[..., : self.sd_count], selected[..., self.sd_count :]

    def compute_entries(
        self,
        sds: Sequence[Any],
        correlations: Sequence[Any],
        first: IntArray,
        second: IntArray,
        gather: GatherFunction,
    ) -> Any:
        """Return the covariances at the pairs of visit indices (`first`, `second`), which are vectors.

        `sds` and `correlations` are one stratum's, in either form that `CovarianceStructure` accepts.
        """
        is_distinct, table_indices = first != second, np.zeros_like(first)
        table: list[Any] = []
        if is_distinct.any():
            lower, upper = np.minimum(first, second)[is_distinct], np.maximum(first, second)[is_distinct]
            table, indices = self.structure.tabulate_correlations(correlations, self.positions, lower, upper)
            table_indices[is_distinct] = indices + 1
        is_heterogeneous = len(sds) > 1
        sd_products = gather(sds, first * is_heterogeneous) * gather(sds, second * is_heterogeneous)
        return sd_products * gather([1.0, *table], table_indices)

    def compute_covariance(
        self, parameters: FloatArray, visit_indices: IntArray | None = None, stratum_index: int = 0
    ) -> FloatArray:
        """Return the covariance of one series' residuals at `visit_indices`, by default at all visits.

        The series need not have rows at those visits, nor be in that stratum. If `visit_indices` has the shape
        (*batch, n), the result has the shape (..., *batch, n, n).
        """
        visit_indices = np.arange(len(self.visits)) if visit_indices is None else np.asarray(visit_indices)
        first, second = np.broadcast_arrays(visit_indices[..., :, None], visit_indices[..., None, :])
        leading_shape = parameters.shape[:-1]

        def gather(vectors: Sequence[Any], indices: IntArray) -> FloatArray:
            arrays = [
                np.broadcast_to(vector, (*leading_shape, np.atleast_1d(vector).shape[-1]))
                for vector in vectors
            ]
            return np.concatenate(arrays, axis=-1)[..., indices]

        sds, correlations = (
            list(np.moveaxis(array[..., None], -2, 0))
            for array in self.split_parameters(parameters, stratum_index)
        )
        entries = self.compute_entries(sds, correlations, first.ravel(), second.ravel(), gather)
        return entries.reshape(*leading_shape, *first.shape)

    def is_positive_definite(self, parameters: FloatArray, stratum_index: int) -> bool:
        """Return whether one stratum's correlation parameters are valid, at every leading index."""
        correlations = self.split_parameters(parameters, stratum_index)[1]
        if self.structure.has_matrix_prior:
            return bool(
                (np.linalg.eigvalsh(self.compute_covariance(parameters, None, stratum_index)) > 0).all()
            )
        values = self.structure.convert_to_prior_scale(list(np.moveaxis(correlations, -1, 0)))
        return all(
            np.all((correlation.lower < value) & (value < 1))
            for correlation, value in zip(self.correlations, values, strict=True)
        )

    def compute_sds(self, parameters: FloatArray) -> FloatArray:
        """Return each observation's marginal sd: (..., observations)."""
        size = self.sd_count + len(self.correlations)
        return parameters[..., self.stratum_index * size + self.visit_index * (self.sd_count > 1)]

    def iterate_patterns(self, flags: BoolArray | None = None) -> Iterator[tuple[int, IntArray, IntArray]]:
        """Group the series by their stratum and visits, and by the `flags` of their observations.

        Yield each pattern's stratum index, its visit indices (n,), and its observation indices (series, n).
        """
        codes = self.visit_index if flags is None else 2 * self.visit_index + flags
        order = np.lexsort((codes, self.series_index))
        starts = np.flatnonzero(np.diff(self.series_index[order], prepend=-1))
        lengths = np.diff(starts, append=len(order))
        for length in np.unique(lengths):
            observations = order[starts[lengths == length, None] + np.arange(length)]
            keys = np.column_stack([self.stratum_index[observations[:, 0]], codes[observations]])
            pattern_indices = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
            boundaries = np.cumsum(np.bincount(pattern_indices))[:-1]
            for members in np.split(observations[np.argsort(pattern_indices, kind="stable")], boundaries):
                yield int(self.stratum_index[members[0, 0]]), self.visit_index[members[0]], members
