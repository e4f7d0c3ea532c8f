"""Concatenates fitted rows and new rows into one design with a common numbering of each group's levels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.inference.density.tree import compute_series_indices
from longwise.model.structure import MAIN, Group, Predictor, Records, Response
from longwise.posterior.prediction.chunks import DesignChunk
from longwise.posterior.prediction.new_data import LevelMatch


@dataclass(frozen=True, eq=False)
class LevelNumbering:
    """A numbering of a group's levels in which fitted levels keep their indices and new ones start at `fitted_count`."""

    fitted_count: int
    numbers: IntArray  # The number of each level in the new rows.
    # By number, for a latent process only: the state's series, and its time in steps.
    series: IntArray | None = None
    time: FloatArray | None = None

    def sort_numbers(self, numbers: IntArray) -> tuple[IntArray, FloatArray]:
        """Return the distinct `numbers` in the order of a group's levels, and that group's `gap`."""
        numbers = np.unique(numbers)
        if self.series is None or self.time is None:
            return numbers, np.empty(0)
        numbers = numbers[np.lexsort((self.time[numbers], self.series[numbers]))]
        is_first = np.diff(self.series[numbers], prepend=-1) != 0
        return numbers, np.where(is_first, np.inf, np.diff(self.time[numbers], prepend=0))


def number_levels(fitted_group: Group, match: LevelMatch) -> LevelNumbering:
    fitted_count = len(fitted_group.labels)
    numbers = np.where(
        match.fitted_level >= 0, match.fitted_level, fitted_count + np.arange(len(match.fitted_level))
    )
    if not fitted_group.is_process:
        return LevelNumbering(fitted_count, numbers)
    fitted_series = compute_series_indices(fitted_group)
    gaps = pd.Series(np.where(np.isinf(fitted_group.gap), 0, fitted_group.gap))
    fitted_time, states = gaps.groupby(fitted_series).cumsum().to_numpy(), match.states
    if states is None:
        return LevelNumbering(fitted_count, numbers, fitted_series, fitted_time)
    adjacent_state = np.maximum(states.previous_state, states.next_state)
    new_series = np.where(adjacent_state >= 0, fitted_series[adjacent_state], fitted_count + states.series)
    new_time = np.select(
        [states.previous_state >= 0, states.next_state >= 0],
        [
            fitted_time[states.previous_state] + states.time_since_previous,
            fitted_time[states.next_state] - states.time_until_next,
        ],
        states.time,
    )
    return LevelNumbering(
        fitted_count, numbers, np.append(fitted_series, new_series), np.append(fitted_time, new_time)
    )


def merge_chunks(
    fitted_chunk: DesignChunk,
    new_chunk: DesignChunk,
    numberings: Mapping[str, LevelNumbering],
    extra_numbers: Mapping[str, IntArray],
) -> tuple[Design, dict[str, IntArray]]:
    """Return the design of both chunks' rows, and by group the number of each of its levels.

    The levels in `extra_numbers` are included although no row uses them. A group without levels is omitted. A
    unit in both chunks appears twice, first as the fitted one.
    """
    fitted_design, new_design = fitted_chunk.design, new_chunk.design
    groups, level_numbers = {}, {}
    for name, numbering in numberings.items():
        group, new_group = fitted_design.groups[name], new_design.groups[name]
        fitted_numbers, new_numbers = (
            fitted_chunk.level_indices[name],
            numbering.numbers[new_chunk.level_indices[name]],
        )
        numbers, gap = np.append(fitted_numbers, new_numbers), group.gap
        if group.kind == "units":
            fitted_index, new_index = np.split(np.arange(len(numbers)), [len(fitted_numbers)])
        else:
            numbers, gap = numbering.sort_numbers(np.append(numbers, extra_numbers.get(name, numbers[:0])))
            fitted_index, new_index = (
                pd.Index(numbers).get_indexer(pd.Index(chunk_numbers))
                for chunk_numbers in (fitted_numbers, new_numbers)
            )
        level = {
            table: np.append(fitted_index[indices], new_index[new_group.level[table]])
            for table, indices in group.level.items()
            if table in new_group.level
        }
        if len(numbers):
            groups[name] = replace(group, labels=pd.DataFrame(index=numbers), level=level, gap=gap)
            level_numbers[name] = numbers

    responses = [
        _concatenate_responses(fitted_design, *pair, groups)
        for pair in zip(fitted_design.responses, new_design.responses, strict=True)
    ]
    row_count = len(fitted_design.records[MAIN])
    records = {
        table: _concatenate_records(table_records, new_design.records[table], row_count)
        for table, table_records in fitted_design.records.items()
    }
    design = replace(
        fitted_design,
        records=records,
        responses=tuple(responses),
        groups=groups,
        remainders=np.append(fitted_design.remainders, new_design.remainders),
        constraint_count=fitted_design.constraint_count + new_design.constraint_count,
    )
    return design, level_numbers


def _concatenate_records(first: Records, second: Records, row_offset: int) -> Records:
    return replace(
        first,
        frame=pd.DataFrame(index=range(len(first) + len(second))),
        row=np.append(first.row, row_offset + second.row),
        type=np.append(first.type, second.type),
        size=np.append(first.size, second.size),
        unlisted=np.append(first.unlisted, second.unlisted),
    )


def _concatenate_responses(
    first_design: Design, first: Response, second: Response, groups: Mapping[str, Group]
) -> Response:
    # New rows without outcome values may lack their censoring columns, which are then never read.
    placeholder = np.zeros(len(second.y))
    return replace(
        first,
        records=np.append(first.records, len(first_design.records[first.table]) + second.records),
        y=np.append(first.y, second.y),
        residual=first.residual and second.residual and first.residual.append_rows(second.residual),
        data={
            key: np.append(column, second.data.get(key, placeholder)) for key, column in first.data.items()
        },
        predictors=tuple(
            _concatenate_predictors(*pair, groups)
            for pair in zip(first.predictors, second.predictors, strict=True)
        ),
        remainder=np.append(first.remainder, _offset_indices(second.remainder, len(first_design.remainders))),
        constraint_index=np.append(
            first.constraint_index, _offset_indices(second.constraint_index, first_design.constraint_count)
        ),
        log_jacobian=np.append(first.log_jacobian, second.log_jacobian),
    )


def _offset_indices(indices: IntArray, offset: int) -> IntArray:
    return np.where(indices >= 0, offset + indices, -1)


def _concatenate_predictors(first: Predictor, second: Predictor, groups: Mapping[str, Group]) -> Predictor:
    loadings = {
        name: replace(loading, matrix=np.vstack([loading.matrix, second.loadings[name].matrix]))
        for name, loading in first.loadings.items()
        if name in groups
    }
    matrix, offset = np.vstack([first.matrix, second.matrix]), np.append(first.offset, second.offset)
    # Only fitted rows have imputed covariates.
    imputed_terms = tuple(term.append_observed_rows(len(second.offset)) for term in first.imputed_terms)
    return replace(first, matrix=matrix, offset=offset, loadings=loadings, imputed_terms=imputed_terms)
