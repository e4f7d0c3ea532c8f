"""Groups the series that have one covariance into patterns, and packs those into the filter's SIMD lanes."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.compiled.memory import allocate_aligned_zeros
from longwise.compiled.simd import LANE_COUNT
from longwise.inference.density.marginal import kernel
from longwise.inference.density.marginal.series import ObservationSeries
from longwise.inference.density.residuals.patterns import build_gather_indices
from longwise.inference.density.sufficient import compress_series

_REPLICATE_LIMITS = 1, 2, 3, 4, 6, 8, 12, 16
# Equal designs give loadings that differ by rounding, so patterns ignore this many of their 52 fraction bits.
_IGNORED_BIT_COUNT = 8


class _Lane(NamedTuple):
    observations: IntArray  # (steps,): those of one series of the pattern
    series_count: int  # 0 if an earlier lane has counted the pattern's series
    data: FloatArray  # (replicates, steps, columns)


class FilterLayout:
    """`cost` counts the vector operations of a gradient."""

    def __init__(self, series: ObservationSeries) -> None:
        self.series, self.state_size = series, series.loadings.shape[1]
        self.static_size = sum(component.size for component in series.components[: series.static_count])
        patterns = list(_iterate_patterns(series))
        self._blocks, self.block_costs = self._pack_patterns(patterns)
        self.cost = float(self.block_costs.sum())
        self.scratch_size = 0  # in SIMD vectors; set by `build_blocks`

    def _pack_patterns(self, patterns: list[_Lane]) -> tuple[list[tuple[_Lane, ...]], FloatArray]:
        """Return the blocks and their costs, for the limit on a lane's replicates and the order that cost least."""
        series, size, dynamic_size = self.series, self.state_size, self.state_size - self.static_size
        step_counts, replicate_counts, transition_counts = np.array(
            [
                (len(lane.observations), len(lane.data), series.epoch[lane.observations[-1]])
                for lane in patterns
            ]
        ).T
        lane_costs = step_counts * (60 + size * (6 + size * (1.5 if dynamic_size else 0.5)))
        lane_costs += transition_counts * dynamic_size * size * (8 + 4 * dynamic_size)
        replicate_costs = step_counts * (12 + 3 * size + 2.5 * series.columns.shape[1])
        replicate_costs += transition_counts * dynamic_size * (8 + 3 * dynamic_size)
        candidates = []
        # Every limit from the greatest count on gives the same lanes.
        for limit in _REPLICATE_LIMITS[: bisect_left(_REPLICATE_LIMITS, replicate_counts.max()) + 1]:
            lane_counts = -(-replicate_counts // limit)
            pattern = np.repeat(np.arange(len(patterns)), lane_counts)
            first = (np.arange(len(pattern)) - (np.cumsum(lane_counts) - lane_counts)[pattern]) * limit
            counts, boundaries = (
                np.minimum(replicate_counts[pattern] - first, limit),
                range(0, len(first), LANE_COUNT),
            )
            for keys in (-counts, -step_counts[pattern]), (-step_counts[pattern], -counts):
                order = np.lexsort(keys)
                lane_cost, replicate_cost, count = (
                    np.maximum.reduceat(values[order], boundaries)
                    for values in (lane_costs[pattern], replicate_costs[pattern], counts)
                )
                candidates.append((lane_cost + count * replicate_cost, limit, pattern[order], first[order]))
        costs, limit, pattern, first = min(candidates, key=lambda candidate: candidate[0].sum())
        lanes = (
            _Lane(lane.observations, 0 if start else lane.series_count, lane.data[start : start + limit])
            for lane, start in zip(map(patterns.__getitem__, pattern), first, strict=True)
        )
        return list(batched(lanes, LANE_COUNT, strict=False)), costs

    def build_blocks(self, noise_offset: int) -> list[kernel.FilterBlock]:
        """The parameters start with the coefficients, and have each response's noise variance from `noise_offset`."""
        return [self._build_block(lanes, noise_offset) for lanes in self._blocks]

    def _build_block(self, lanes: Sequence[_Lane], noise_offset: int) -> kernel.FilterBlock:
        series, size = self.series, self.state_size
        observations = np.concatenate([lane.observations for lane in lanes])
        lane_index = np.repeat(np.arange(len(lanes)), [len(lane.observations) for lane in lanes])
        _, first_indices, step_index = np.unique(
            series.slot[observations], return_index=True, return_inverse=True
        )
        epoch, response_index = (
            values[observations[first_indices]] for values in (series.epoch, series.response_index)
        )
        step_count, replicate_count = len(epoch), max(len(lane.data) for lane in lanes)

        width = series.columns.shape[1]
        dense = np.zeros((step_count, 1 + size + replicate_count * width, LANE_COUNT))
        dense[step_index, 0, lane_index] = 1
        dense[step_index, 1 : 1 + size, lane_index] = series.loadings[observations]
        counts, table_rows = np.zeros(LANE_COUNT), np.zeros((epoch[-1] + 1, LANE_COUNT), np.int64)
        table_rows[series.epoch[observations], lane_index] = series.table_row[observations]
        for index, lane in enumerate(lanes):
            values = lane.data.transpose(1, 0, 2).reshape(len(lane.observations), -1)
            dense[step_index[lane_index == index], 1 + size : 1 + size + values.shape[1], index] = values
            counts[index] = lane.series_count
        table_rows[:, len(lanes) :] = table_rows[:, :1]

        is_nonzero = dense.any(axis=2)
        has_loading = is_nonzero[:, 1 : 1 + size]
        has_column = is_nonzero[:, 1 + size :].reshape(step_count, replicate_count, width).any(axis=1)
        has_column[:, 0] = True
        is_stored = np.hstack([is_nonzero[:, : 1 + size], np.tile(has_column, replicate_count)])
        data = allocate_aligned_zeros(1 + int(is_stored.sum()), LANE_COUNT)
        data[0], data[1:] = counts, dense[is_stored]
        coefficients = np.zeros((len(series.coefficient_indices), width - 1), np.int64)
        for row, indices in zip(coefficients, series.coefficient_indices, strict=True):
            row[: len(indices)] = indices

        has_transition, dynamic_size = np.diff(epoch, prepend=0) > 0, size - self.static_size
        used_size = np.where(
            has_transition, size, (has_loading * np.arange(1, size + 1)).max(axis=1, initial=0)
        )
        history_sizes = (
            size
            + 1
            + replicate_count
            + has_transition * dynamic_size * (dynamic_size + size + replicate_count)
        )
        steps = np.zeros((step_count + 1, kernel.WORDS_PER_STEP), np.int64)
        steps[:-1, kernel.ACTIVE_SIZE] = np.maximum.accumulate(used_size[::-1])[::-1]
        steps[:-1, kernel.TRANSITION] = has_transition * epoch
        steps[:-1, kernel.NOISE_INDEX] = noise_offset + response_index
        steps[1:, kernel.LOADING_START] = np.cumsum(has_loading.sum(axis=1))
        steps[1:, kernel.TERM_START] = np.cumsum(has_column[:, 1:].sum(axis=1))
        steps[:, kernel.DATA_START] = np.cumsum(np.append(1, is_stored.sum(axis=1)))
        steps[:, kernel.HISTORY_START] = np.cumsum(
            np.append(kernel.compute_work_size(size, replicate_count), history_sizes)
        )
        self.scratch_size = max(self.scratch_size, int(steps[-1, kernel.HISTORY_START]))
        return kernel.FilterBlock(
            step_count=step_count,
            replicate_count=replicate_count,
            steps=steps,
            loading_elements=np.nonzero(has_loading)[1],
            term_coefficients=coefficients[response_index][has_column[:, 1:]],
            table_rows=build_gather_indices(table_rows),
            data=data,
        )


def _iterate_patterns(series: ObservationSeries) -> Iterator[_Lane]:
    """Yield each pattern as one lane, with as few replicates as have its series' cross-products."""
    rounded_loadings = (series.loadings + 0.0).view(np.int64) + (
        1 << _IGNORED_BIT_COUNT - 1
    ) >> _IGNORED_BIT_COUNT
    keys = np.ascontiguousarray(np.column_stack([series.slot, series.table_row, rounded_loadings]))
    starts_by_key = defaultdict(list)
    for start, stop in pairwise(series.starts.tolist()):
        starts_by_key[keys[start:stop].tobytes()].append(start)
    for key, starts in starts_by_key.items():
        observations = np.add.outer(starts, np.arange(len(key) // keys[0].nbytes))
        yield _Lane(observations[0], len(starts), compress_series(series.columns[observations]))
