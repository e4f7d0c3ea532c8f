"""Partitions the records that contribute to the likelihood into batches with one structure each."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from longwise.arrays import IntArray
from longwise.design import Design
from longwise.model.constraints import compute_informative_mask
from longwise.model.structure import Group, Records


@dataclass(frozen=True, eq=False)
class PredictorSource:
    """The response and the linear predictor that supply the data of one slot of a batch."""

    response_index: int
    predictor_index: int
    observation_indices: IntArray  # (items,): indices into the response's observations, or -1


@dataclass(frozen=True, eq=False)
class ObservationBatchPlan:
    table: str
    records: IntArray  # (items, unit types); -1 where a pool has no unit of a type
    sizes: IntArray  # (items, unit types): the number of units in each record
    sources: tuple[PredictorSource, ...]  # one per slot: by unit type, then by predictor
    unit_group: Group | None  # the group of the record-level effects
    residual_set_indices: tuple[int, ...]  # sets of correlated residuals, which are record-level effects too
    is_pooled: bool

    @property
    def type_count(self) -> int:
        return self.records.shape[1]

    @property
    def predictor_count(self) -> int:
        return len(self.sources) // self.type_count

    @cached_property
    def first_record(self) -> IntArray:
        return self.records.max(axis=1)


def plan_observation_batches(design: Design) -> list[ObservationBatchPlan]:
    return [plan for table in design.records for plan in _plan_table_batches(design, table)]


def _plan_table_batches(design: Design, table: str) -> Iterator[ObservationBatchPlan]:
    records = design.records[table]
    observation_maps: dict[int, IntArray] = {}
    for response_index, response in enumerate(design.responses):
        if response.table == table:
            informative_indices = np.flatnonzero(compute_informative_mask(response))
            # The extra last element maps record -1, an absent record, to observation -1.
            observation_maps[response_index] = np.full(len(records) + 1, -1)
            observation_maps[response_index][response.records[informative_indices]] = informative_indices
    is_informative = np.any(
        [
            np.zeros(len(records), bool),
            *(observation_map[:-1] >= 0 for observation_map in observation_maps.values()),
        ],
        axis=0,
    )
    is_multitype_pool = is_informative & records.unlisted & _has_multitype_total(design, table)
    for is_unlisted in (False, True):
        is_selected = is_informative & ~is_multitype_pool & (records.unlisted == is_unlisted)
        for unit_type in np.unique(records.type[is_selected]):
            yield _build_batch_plan(
                design,
                table,
                np.flatnonzero(is_selected & (records.type == unit_type))[:, None],
                observation_maps,
            )
    if is_multitype_pool.any():
        yield _build_batch_plan(
            design, table, _group_records_by_row(records, np.flatnonzero(is_multitype_pool)), observation_maps
        )


def _has_multitype_total(design: Design, table: str) -> bool:
    """Return whether a remainder covers unlisted units of several types, which must then form one pool."""
    records = design.records[table]
    unlisted_remainders = [
        response.remainder[records.unlisted[response.records]]
        for response in design.responses
        if response.table == table
    ]
    remainders = np.concatenate([np.empty(0, np.int64), *unlisted_remainders])
    return bool(np.bincount(remainders[remainders >= 0]).max(initial=0) > 1)


def _group_records_by_row(records: Records, record_indices: IntArray) -> IntArray:
    """Arrange `record_indices` as (rows of the main table, unit types), with -1 for an absent type."""
    rows, pool_indices = np.unique(records.row[record_indices], return_inverse=True)
    record_grid = np.full((len(rows), len(records.types)), -1)
    record_grid[pool_indices, records.type[record_indices]] = record_indices
    return record_grid


def _build_batch_plan(
    design: Design, table: str, record_grid: IntArray, observation_maps: dict[int, IntArray]
) -> ObservationBatchPlan:
    responses_by_outcome: dict[str, list[int]] = {}
    for response_index, observation_map in observation_maps.items():
        if (observation_map[record_grid] >= 0).any():
            responses_by_outcome.setdefault(design.responses[response_index].outcome, []).append(
                response_index
            )
    sources = []
    for type_records in record_grid.T:
        for response_indices in responses_by_outcome.values():
            response_index = max(
                response_indices, key=lambda candidate: observation_maps[candidate][type_records].max()
            )
            predictor_indices = range(len(design.responses[response_index].predictors))
            sources += [
                PredictorSource(
                    response_index, predictor_index, observation_maps[response_index][type_records]
                )
                for predictor_index in predictor_indices
            ]
    used_responses = {source.response_index for source in sources}
    records = design.records[table]
    return ObservationBatchPlan(
        table=table,
        records=record_grid,
        sizes=np.where(record_grid >= 0, records.size[record_grid], 0),
        sources=tuple(sources),
        unit_group=next(
            (group for group in design.groups.values() if group.kind == "units" and table in group.level),
            None,
        ),
        residual_set_indices=tuple(
            i for i, members in enumerate(design.correlated_residuals) if used_responses & set(members)
        ),
        is_pooled=bool(records.unlisted[record_grid.max()]),
    )
