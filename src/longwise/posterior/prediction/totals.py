"""Totals over a row's units: sums predictions into them, and allocates them to the unobserved counts."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.model.constraints import build_latent_counts
from longwise.model.predictors import index_entries
from longwise.model.structure import MAIN
from longwise.posterior.segments import make_segment_sum_matrix

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True, eq=False)
class TotalColumn:
    """A column of the main table that sums an outcome over a row's units."""

    name: str
    response_indices: list[int]
    design: Design

    @cached_property
    def _sum_matrices(self) -> list[csr_array]:
        design = self.design
        responses = (design.responses[response_index] for response_index in self.response_indices)
        rows = (
            design.records[response.table].row[index_entries(design, response).record_index]
            for response in responses
        )
        return [make_segment_sum_matrix(row_index, len(design.records[MAIN])) for row_index in rows]

    def sum_by_row(self, entry_values: list[FloatArray]) -> FloatArray:
        """Sum one (..., entries) array for each response into an array of shape (..., rows)."""
        return np.sum(
            [(matrix @ values.T).T for matrix, values in zip(self._sum_matrices, entry_values, strict=True)],
            axis=0,
        )

    @cached_property
    def unit_counts(self) -> IntArray:
        """The number of units with a linear predictor in each row, or -1 if any unit of the row has none."""
        first_response = self.design.responses[self.response_indices[0]]
        records, total = (
            self.design.records[first_response.table],
            self.design.encoder.equations[first_response.name].spec.total,
        )
        is_covered = np.ones(len(records), bool)
        if isinstance(total, dict):
            is_covered = np.isin(
                records.type,
                [records.types.index(unit_type) for unit_type in total if total[unit_type] == self.name],
            )
        modelled_counts = self.sum_by_row([np.ones(matrix.shape[1]) for matrix in self._sum_matrices]).astype(
            np.int64
        )
        return np.where(
            modelled_counts == np.bincount(records.row, records.size * is_covered, len(modelled_counts)),
            modelled_counts,
            -1,
        )


def list_total_columns(design: Design) -> list[TotalColumn]:
    indices_by_column: dict[str, list[int]] = {}
    for response_index, response in enumerate(design.responses):
        total = design.encoder.equations[response.name].spec.total
        for unit_type, column in total.items() if isinstance(total, dict) else [("", total)] if total else ():
            if response.name in (response.outcome, f"{response.outcome}[{unit_type}]") or not unit_type:
                indices_by_column.setdefault(column, []).append(response_index)
    return [TotalColumn(column, indices, design) for column, indices in indices_by_column.items()]


def predict_latent_counts(
    design: Design,
    log_rates: Mapping[int, FloatArray],
    outcomes: Mapping[int, FloatArray],
    rng: np.random.Generator | None,
) -> dict[int, FloatArray]:
    """Return `outcomes` with each count in a remainder or a constraint drawn given those, or its mean if `rng` is None.

    `log_rates` and `outcomes` hold (draws, entries) by response index, with all or none of the responses that
    share a remainder or a constraint. The constraints of `design` must include only missing counts.
    """
    remainders, constraints, columns = [], [], {}
    for index in outcomes:
        response = design.responses[index]
        observation_index = index_entries(design, response).observation_index
        is_latent = (response.remainder >= 0) | (response.constraint_index >= 0)
        columns[index] = np.flatnonzero(is_latent[observation_index])
        remainders.append(response.remainder[observation_index[columns[index]]])
        constraints.append(response.constraint_index[observation_index[columns[index]]])
    result = dict(outcomes)
    if not sum(map(len, remainders)):
        return result
    rates = np.exp(np.hstack([log_rates[index][:, entries] for index, entries in columns.items()]))
    latent_counts = build_latent_counts(
        design, np.concatenate(remainders), np.concatenate(constraints), len(rates)
    )
    counts = (
        latent_counts.compute_means(rates.ravel())
        if rng is None
        else latent_counts.sample_counts(rates.ravel(), rng)
    )
    boundaries = np.cumsum(list(map(len, remainders)))[:-1]
    for (index, entries), response_counts in zip(
        columns.items(), np.hsplit(counts.reshape(rates.shape), boundaries), strict=True
    ):
        result[index] = outcomes[index].astype(float)
        result[index][:, entries] = response_counts
    return result
