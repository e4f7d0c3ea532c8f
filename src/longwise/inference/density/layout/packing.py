"""Assigns SIMD lanes to nodes and records, and allocates each block's frame and whitened latents."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.compiled.memory import allocate_aligned_zeros
from longwise.compiled.simd import LANE_COUNT
from longwise.inference.density.kernel.structs import (
    BlockSet,
    GaussianNode,
    ProductTerm,
    ProductTermList,
    WorkspaceReadPlan,
)

# A block whose lanes align with its parent block's needs no gather. That pays off if this many lanes are
# active.
_MIN_ALIGNED_LANES = LANE_COUNT * 3 // 4


class FrameAllocator:
    """Allocates consecutive offsets in a frame."""

    def __init__(self) -> None:
        self.size = 0

    def allocate(self, count: int) -> int:
        self.size += count
        return self.size - count

    def allocate_node(
        self, size: int, innovation_size: int, inherited_size: int, bandwidth: int
    ) -> GaussianNode:
        """Allocate a node's arrays. The frame must be empty, since [J | g] is at offset 0.

        Without innovations the message equals the information, so both are at offset 0.
        """
        self.allocate(size * (size + 1))
        array_sizes = dict.fromkeys(("x_offset", "x_bar_offset", "u_offset", "u_bar_offset"), size)
        array_sizes |= {
            "s_offset": size * innovation_size,
            "cholesky_offset": innovation_size * innovation_size,
            "gain_offset": innovation_size * (size + 1),
        }
        array_sizes |= dict.fromkeys(
            ("shift_offset", "z_offset", "z_bar_offset", "e_offset"), innovation_size
        ) | {"log_density_offset": 1}
        offsets = {name: self.allocate(count) for name, count in array_sizes.items()}
        message_offset = self.allocate(size * (size + 1)) if innovation_size else 0
        return GaussianNode(
            size=size,
            innovation_size=innovation_size,
            inherited_size=inherited_size,
            bandwidth=bandwidth,
            message_offset=message_offset,
            **offsets,
        )


@dataclass(frozen=True, eq=False)
class BlockAllocation:
    """The storage of a set of items (nodes or records). An item's *slot* is block * LANE_COUNT + lane."""

    item_slot: IntArray  # (items,)
    block_tile: IntArray  # (blocks,), non-decreasing
    frame_offsets: IntArray  # (blocks,): offsets in the tile's workspace
    frame_size: int
    latent_offset: int
    latent_size: int
    tile_count: int

    @property
    def item_tile(self) -> IntArray:
        return self.block_tile[self.item_slot // LANE_COUNT]

    def compute_addresses(self, offsets: Any = 0) -> IntArray:
        """Return each item's workspace address at `offsets` in its frame: (items, *offsets.shape)."""
        return np.add.outer(
            self.frame_offsets[self.item_slot // LANE_COUNT] * LANE_COUNT + self.item_slot % LANE_COUNT,
            np.multiply(offsets, LANE_COUNT),
        )

    def compute_latent_indices(self) -> IntArray:
        """Return the indices of each item's whitened latents in z: (items, latent_size)."""
        first_indices = (
            self.latent_offset + self.item_slot // LANE_COUNT * self.latent_size
        ) * LANE_COUNT + self.item_slot % LANE_COUNT
        return np.add.outer(first_indices, np.arange(self.latent_size) * LANE_COUNT)

    def scatter_to_lanes(self, values: Any, fill: float = 0) -> np.ndarray:
        """Rearrange `values` from (items,) to (blocks, LANE_COUNT), with `fill` in the inactive lanes."""
        lanes = np.full(len(self.block_tile) * LANE_COUNT, fill, np.asarray(values).dtype)
        lanes[self.item_slot] = values
        return lanes.reshape(-1, LANE_COUNT)

    def build_gather_indices(self, indices: IntArray, is_contiguous: bool = True) -> IntArray:
        """Return each block's gather indices, (blocks, 1 + LANE_COUNT), from one index per item.

        They are for `gather` and `scatter` if `is_contiguous`, and otherwise for `gather_indexed` and
        `scatter_add_indexed`. Column 0 is the base index if the lanes are consecutive and aligned (or,
        respectively, all equal), and otherwise -1. Inactive lanes repeat the index of an active lane.
        """
        lanes, offsets = self.scatter_to_lanes(indices, -1), np.arange(LANE_COUNT) * is_contiguous
        is_active: BoolArray = lanes >= 0
        base_index = np.where(is_active, lanes - offsets, -LANE_COUNT).max(axis=1, keepdims=True)
        is_regular = (~is_active | (lanes - offsets == base_index)).all(axis=1, keepdims=True)
        is_regular &= (base_index % LANE_COUNT == 0) | (not is_contiguous)
        return np.hstack(
            [
                np.where(is_regular, base_index, -1),
                np.where(is_active, lanes, lanes.max(axis=1, keepdims=True)),
            ]
        )

    def stack_columns(self, columns: Sequence[FloatArray]) -> FloatArray:
        """Stack (blocks, LANE_COUNT) columns into an aligned (blocks, columns, LANE_COUNT) array."""
        data = allocate_aligned_zeros(len(self.block_tile), len(columns), LANE_COUNT)
        for column_index, values in enumerate(columns):
            data[:, column_index] = values
        return data

    def build_block_set(
        self, gather_indices: Sequence[IntArray] = (), columns: Sequence[FloatArray] = ()
    ) -> BlockSet:
        tile_starts = np.searchsorted(self.block_tile, np.arange(self.tile_count + 1))
        return BlockSet(
            tile_starts=tile_starts,
            frame_offsets=np.append(self.frame_offsets, 0)[tile_starts[:-1]],
            frame_size=self.frame_size,
            gather_indices=np.stack(gather_indices, axis=1) if gather_indices else [],
            index_vector_count=len(gather_indices),
            latent_offset=self.latent_offset,
            columns=self.stack_columns(columns),
            column_count=len(columns),
        )


class WorkspaceAllocator:
    """Allocates each tile's workspace, and the whitened latents of all tiles. Sizes count SIMD vectors."""

    def __init__(self, tile_count: int) -> None:
        self.tile_sizes = np.zeros(tile_count, np.int64)
        self.latent_size = 0
        self.allocations: list[BlockAllocation] = []

    def allocate_blocks(
        self, item_slot: IntArray, item_tile: IntArray, frame_size: int, latent_size: int = 0
    ) -> BlockAllocation:
        block_tile = np.zeros(item_slot.max(initial=-1) // LANE_COUNT + 1, np.int64)
        block_tile[item_slot // LANE_COUNT] = item_tile
        frame_offsets = self.tile_sizes[block_tile] + rank_within_groups(block_tile) * frame_size
        allocation = BlockAllocation(
            item_slot,
            block_tile,
            frame_offsets,
            frame_size,
            self.latent_size,
            latent_size,
            len(self.tile_sizes),
        )
        self.tile_sizes += np.bincount(block_tile, minlength=len(self.tile_sizes)) * frame_size
        self.latent_size += len(block_tile) * latent_size
        self.allocations.append(allocation)
        return allocation

    def compute_active_latent_mask(self) -> BoolArray:
        is_active = np.zeros(self.latent_size * LANE_COUNT, bool)
        for allocation in self.allocations:
            is_active[allocation.compute_latent_indices()] = True
        return is_active

    def build_read_plan(self, requests: Sequence[tuple[IntArray, IntArray]]) -> WorkspaceReadPlan:
        """Plan the reads of `requests`, which are pairs of items' tiles, (items,), and addresses, (items, ...).

        The plan's `output` receives the flattened values in the order of `requests`.
        """
        empty = np.empty(0, np.int64)
        tiles = np.concatenate(
            [empty, *(np.repeat(tile, addresses.size // max(len(tile), 1)) for tile, addresses in requests)]
        )
        source_addresses = np.concatenate([empty, *(addresses.ravel() for _, addresses in requests)])
        order = np.argsort(tiles, kind="stable")
        tile_starts = np.searchsorted(tiles[order], np.arange(len(self.tile_sizes) + 1))
        return WorkspaceReadPlan(
            tile_starts=tile_starts, source_addresses=source_addresses[order], output_indices=order
        )


def rank_within_groups(keys: IntArray) -> IntArray:
    """Return, for each element, the number of earlier elements with the same key."""
    order = np.argsort(keys, kind="stable")
    rank = np.empty(len(keys), np.int64)
    rank[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return rank


def assign_slots(lane: IntArray, *keys: IntArray) -> IntArray:
    """Return the items' slots. Items with equal `keys` share a block; the first key, the tile, orders the blocks."""
    order = np.lexsort(keys[::-1])
    starts_new_block = np.any([np.diff(key[order], prepend=key[order[:1]]) != 0 for key in keys], axis=0)
    block = np.empty(len(lane), np.int64)
    block[order] = np.cumsum(starts_new_block)
    return block * LANE_COUNT + lane


def pack_slots(tile: IntArray, *keys: np.ndarray) -> IntArray:
    """Return slots that fill each tile's blocks consecutively, in the order of `keys`."""
    order = np.lexsort((*keys[::-1], tile))
    rank_in_tile = np.empty(len(tile), np.int64)
    rank_in_tile[order] = rank_within_groups(tile[order])
    return assign_slots(rank_in_tile % LANE_COUNT, tile, rank_in_tile // LANE_COUNT)


def pack_slots_by_parent(tile: IntArray, parent_slot: IntArray) -> IntArray:
    """Return slots in the parents' lanes where `_MIN_ALIGNED_LANES` of a block fill, and packed slots elsewhere."""
    rank = rank_within_groups(parent_slot)
    slots = assign_slots(parent_slot % LANE_COUNT, tile, parent_slot // LANE_COUNT, rank)
    is_unaligned = np.bincount(slots // LANE_COUNT)[slots // LANE_COUNT] < _MIN_ALIGNED_LANES
    slots[is_unaligned] = pack_slots(tile[is_unaligned], rank[is_unaligned], parent_slot[is_unaligned])
    return assign_slots(slots % LANE_COUNT, tile, is_unaligned.astype(np.int64), slots // LANE_COUNT)


def build_term_list(rows: Sequence[tuple[int, int, int, int]]) -> ProductTermList:
    items = [
        ProductTerm(target=target, column=column, source=source, extra=extra)
        for target, column, source, extra in rows
    ]
    return ProductTermList(count=len(items), items=items)
