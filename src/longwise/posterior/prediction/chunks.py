"""Splits a design into chunks of bounded size."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.model.predictors import select_predictor_rows
from longwise.model.structure import MAIN, Group, Records, Response
from longwise.posterior.prediction.new_data import LevelMatch

_BRANCHING_FACTOR = 16


class DesignChunk(NamedTuple):
    design: Design
    record_indices: dict[str, IntArray]  # By table: the indices of the chunk's records in the full design.
    matches: dict[str, LevelMatch]
    level_indices: dict[str, IntArray]  # By group: the indices of the chunk's levels in the full design.


def make_chunk(design: Design, matches: dict[str, LevelMatch]) -> DesignChunk:
    """Return all of `design` as one chunk."""
    records = {table: np.arange(len(table_records)) for table, table_records in design.records.items()}
    levels = {name: np.arange(len(group.labels)) for name, group in design.groups.items()}
    return DesignChunk(design, records, matches, levels)


def estimate_row_costs(design: Design) -> FloatArray:
    """Return the approximate number of floats that each row needs for one draw."""
    costs = np.ones(len(design.records[MAIN]))
    costs += sum(
        len(group.effects) * (1 + group.is_process * len(group.effects) / 4)
        for group in design.groups.values()
    )
    for response in design.responses:
        records = design.records[response.table]
        costs += np.bincount(records.row[response.records], records.size[response.records], len(costs))
    return costs


def split_chunk(chunk: DesignChunk, chunk_index: IntArray) -> Iterator[DesignChunk]:
    """Yield a chunk for each value of `chunk_index`, which has one element per row.

    Each selection is linear in the size of `chunk`, so many chunks are split recursively.
    """
    distinct_indices, rank = np.unique(chunk_index, return_inverse=True)
    if len(distinct_indices) == 1:
        yield chunk
        return
    branch_index = rank * _BRANCHING_FACTOR // len(distinct_indices)
    for branch in np.unique(branch_index):
        yield from split_chunk(
            select_rows(chunk, branch_index == branch), chunk_index[branch_index == branch]
        )


def select_rows(chunk: DesignChunk, row_mask: np.ndarray) -> DesignChunk:
    """Return the part of `chunk` in `row_mask`. A latent process's `gap` is not subset."""
    design, new_row_index = chunk.design, np.cumsum(row_mask) - 1
    record_masks = {table: row_mask[table_records.row] for table, table_records in design.records.items()}
    levels = {name: _select_levels(design, group, record_masks) for name, group in design.groups.items()}
    groups = {
        name: replace(
            group,
            labels=group.labels.iloc[levels[name]],
            level={
                table: np.searchsorted(levels[name], level_index[record_masks[table]])
                for table, level_index in group.level.items()
            },
        )
        for name, group in design.groups.items()
    }
    records = {
        table: Records(
            table_records.frame[mask],
            new_row_index[table_records.row[mask]],
            table_records.type[mask],
            table_records.size[mask],
            table_records.unlisted[mask],
            table_records.types,
        )
        for (table, table_records), mask in zip(design.records.items(), record_masks.values(), strict=True)
    }
    responses = tuple(
        _select_records(response, record_masks[response.table]) for response in design.responses
    )
    return DesignChunk(
        replace(design, records=records, responses=responses, groups=groups),
        {table: indices[record_masks[table]] for table, indices in chunk.record_indices.items()},
        {name: match.select(levels[name]) for name, match in chunk.matches.items()},
        {name: indices[levels[name]] for name, indices in chunk.level_indices.items()},
    )


def _select_levels(design: Design, group: Group, record_masks: dict[str, np.ndarray]) -> IntArray:
    table, level_index = next(iter(group.level.items()))
    if group.kind == "units":
        return np.flatnonzero(np.repeat(record_masks[table], design.records[table].size))
    return np.unique(level_index[record_masks[table]])


def _select_records(response: Response, record_mask: np.ndarray) -> Response:
    selected = _select_observations(response, record_mask[response.records])
    residual = selected.residual and selected.residual.select_rows(record_mask)
    return replace(selected, records=(np.cumsum(record_mask) - 1)[selected.records], residual=residual)


def _select_observations(response: Response, mask: BoolArray) -> Response:
    return replace(
        response,
        records=response.records[mask],
        residual=response.residual and response.residual.select_observations(mask),
        data={key: column[mask] for key, column in response.data.items()},
        predictors=tuple(select_predictor_rows(predictor, mask) for predictor in response.predictors),
        **{
            name: getattr(response, name)[mask]
            for name in ("y", "remainder", "constraint_index", "log_jacobian")
        },
    )
