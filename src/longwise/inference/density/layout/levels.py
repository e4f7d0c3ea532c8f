"""Builds the memory layout of the tree's nodes."""

from dataclasses import dataclass

import numpy as np

from longwise.arrays import IntArray
from longwise.compiled.simd import LANE_COUNT
from longwise.inference.density.kernel.structs import GaussianNode, TreeLevel
from longwise.inference.density.layout.packing import (
    BlockAllocation,
    FrameAllocator,
    WorkspaceAllocator,
    assign_slots,
    pack_slots,
    pack_slots_by_parent,
    rank_within_groups,
)
from longwise.inference.density.layout.tiling import ClusterTiling, compute_gap_signature
from longwise.inference.density.parameters import ParameterOffsets, find_distinct_gaps
from longwise.inference.density.tree import GroupTree, compute_series_indices, find_parent_indices
from longwise.model.structure import Group

NO_PARENT = GaussianNode()


@dataclass(frozen=True, eq=False)
class LevelLayout:
    group: Group
    allocation: BlockAllocation
    struct: TreeLevel


def build_level_layouts(
    tree: GroupTree, tiling: ClusterTiling, allocator: WorkspaceAllocator, offsets: ParameterOffsets
) -> list[LevelLayout]:
    """Return the layout of each level of `tree`, outermost first."""
    layouts: list[LevelLayout] = []
    for group, clusters in zip(tree.levels, tiling.node_clusters, strict=True):
        parent_node = layouts[-1].struct.node if layouts else NO_PARENT
        parent_indices = (
            find_parent_indices(group, layouts[-1].group) if layouts else np.zeros(len(clusters), np.int64)
        )
        tile, cluster_rank = tiling.cluster_tile[clusters], tiling.cluster_rank[clusters]
        if group.is_process:
            slots = _assign_process_slots(group, tile, cluster_rank)
        else:
            slots = (
                pack_slots_by_parent(tile, layouts[-1].allocation.item_slot[parent_indices])
                if layouts
                else pack_slots(tile, cluster_rank)
            )

        effect_count, frame = len(group.effects), FrameAllocator()
        node = frame.allocate_node(
            parent_node.size + effect_count, effect_count, inherited_size=parent_node.size, bandwidth=0
        )
        transition_offset = frame.allocate(effect_count**2 if group.has_cross_lags else node.size)
        allocation = allocator.allocate_blocks(slots, tile, frame.size, effect_count)
        parent_addresses = (
            layouts[-1].allocation.compute_addresses()[parent_indices]
            if layouts
            else np.zeros(len(slots), np.int64)
        )
        is_process_step = np.isfinite(group.gap) if group.is_process else np.zeros(len(slots), bool)
        parent_addresses[is_process_step] = np.roll(allocation.compute_addresses(), 1)[is_process_step]
        gaps, gap_indices = find_distinct_gaps(group)
        struct = TreeLevel(
            blocks=allocation.build_block_set(
                [
                    allocation.build_gather_indices(parent_addresses),
                    allocation.build_gather_indices(gap_indices, is_contiguous=False),
                ]
            ),
            node=node,
            parent_node=parent_node,
            is_process_step=allocation.scatter_to_lanes(is_process_step).any(axis=1),
            transition_offset=transition_offset,
            table_offset=offsets.table[group.name],
            gap_count=len(gaps),
        )
        layouts.append(LevelLayout(group, allocation, struct))
    return layouts


def _assign_process_slots(process: Group, tile: IntArray, cluster_rank: IntArray) -> IntArray:
    """Assign each series one lane for all its steps, in blocks of series with similar lengths and gaps."""
    series_indices, is_series_start = compute_series_indices(process), np.isinf(process.gap)
    signature = np.bincount(series_indices, compute_gap_signature(process.gap))
    first_slots = pack_slots(
        tile[is_series_start], -np.bincount(series_indices), signature, cluster_rank[is_series_start]
    )[series_indices]
    return assign_slots(
        first_slots % LANE_COUNT, tile, first_slots // LANE_COUNT, rank_within_groups(series_indices)
    )
