"""Partitions the subjects into tiles. Subjects of similar shape are adjacent, so that few lanes are inactive."""

from dataclasses import dataclass

import numpy as np

from longwise.arrays import IntArray
from longwise.compiled.simd import LANE_COUNT
from longwise.design import Design
from longwise.inference.density.layout.batch_plans import ObservationBatchPlan
from longwise.inference.density.tree import GroupTree, compute_series_indices, find_parent_indices
from longwise.model.structure import MAIN

# The target workspace size of a tile, in floats. It fits in a core's L2 cache together with the tile's data.
_TILE_FLOATS = 32_000
_MAX_CHUNK_COUNT = 24
_INTERVAL_FLOATS = 30  # a typical frame of an at-risk interval


@dataclass(frozen=True)
class ClusterTiling:
    """The tile of each *cluster*: a root of the tree, its descendants, and all roots that share a rate sum with it."""

    cluster_tile: IntArray  # (clusters,)
    cluster_rank: IntArray  # (clusters,): each cluster's index in the sort order
    node_clusters: list[IntArray]  # per level of the tree: the cluster of each node
    record_clusters: dict[str, IntArray]
    event_clusters: list[IntArray]  # per event: the cluster of each at-risk interval
    chunk_starts: IntArray

    @property
    def tile_count(self) -> int:
        return int(self.chunk_starts[-1])


def plan_tiles(design: Design, tree: GroupTree, plans: list[ObservationBatchPlan]) -> ClusterTiling:
    node_clusters, record_clusters = _find_clusters(design, tree)
    cluster_count = 1 + max(
        int(clusters.max(initial=0)) for clusters in (*node_clusters, *record_clusters.values())
    )
    (float_counts, state_counts, gap_signatures), state_size = np.zeros((3, cluster_count)), 0
    for group, clusters in zip(tree.levels, node_clusters, strict=True):
        state_size += len(group.effects)
        float_counts += np.bincount(clusters, minlength=cluster_count) * (
            4 * state_size * state_size + 9 * state_size
        )
        if group.is_process:
            state_counts += np.bincount(clusters, minlength=cluster_count)
            gap_signatures += np.bincount(clusters, compute_gap_signature(group.gap), cluster_count)
    for plan in plans:
        record_floats = 12.0 * len(plan.sources) + 3 * plan.predictor_count * plan.sizes.sum(axis=1)
        float_counts += np.bincount(
            record_clusters[plan.table][plan.first_record], record_floats, cluster_count
        )
    event_clusters = [
        node_clusters[0][tree.levels[0].level[MAIN][event.rows]]
        if tree.get_event_depth(event)
        else record_clusters[MAIN][event.rows]
        for event in design.events
    ]
    for clusters in event_clusters:
        float_counts += _INTERVAL_FLOATS * np.bincount(clusters, minlength=cluster_count)
    sort_order = np.lexsort((-float_counts, gap_signatures, -state_counts))
    cluster_rank = np.argsort(sort_order)
    # Complete blocks of clusters are assigned to a tile until it holds `_TILE_FLOATS` floats.
    block_floats = np.bincount(cluster_rank // LANE_COUNT, float_counts)
    block_tile = np.unique((np.cumsum(block_floats) - block_floats) // _TILE_FLOATS, return_inverse=True)[1]
    chunk_starts = plan_chunks(np.bincount(block_tile, block_floats), _MAX_CHUNK_COUNT)
    return ClusterTiling(
        block_tile[cluster_rank // LANE_COUNT],
        cluster_rank,
        node_clusters,
        record_clusters,
        event_clusters,
        chunk_starts,
    )


def plan_chunks(tile_costs: np.ndarray, max_chunk_count: int) -> IntArray:
    """Return the first tile of each chunk, and then the tile count, for chunks of similar cost."""
    chunk_count, cumulative_costs = min(max_chunk_count, _MAX_CHUNK_COUNT), np.cumsum(tile_costs)
    boundaries = np.searchsorted(
        cumulative_costs, cumulative_costs[-1] * np.arange(1, chunk_count) / chunk_count
    )
    return np.unique([0, *boundaries, len(tile_costs)])


def compute_gap_signature(gap: np.ndarray) -> np.ndarray:
    """Return a number for each state of a latent process, whose sum over a series hashes its pattern of gaps."""
    is_series_start = np.isinf(gap)
    step_index = np.arange(len(gap)) - np.flatnonzero(is_series_start)[np.cumsum(is_series_start) - 1]
    return np.where(is_series_start, 0.0, gap) * np.sqrt(step_index + 1.0)


def _find_clusters(design: Design, tree: GroupTree) -> tuple[list[IntArray], dict[str, IntArray]]:
    """Return the cluster of each node, by level of `tree`, and of each record, by table."""
    node_clusters: list[IntArray] = []
    for depth, group in enumerate(tree.levels):
        if depth:
            node_clusters.append(node_clusters[-1][find_parent_indices(group, tree.levels[depth - 1])])
        else:
            node_clusters.append(compute_series_indices(group))
    root_count = int(node_clusters[0].max()) + 1 if node_clusters else 0
    record_clusters = {}
    for table, records in design.records.items():
        has_parent = tree.get_depth(design, table) > 0
        record_clusters[table] = (
            node_clusters[0][tree.levels[0].level[table]] if has_parent else root_count + records.row
        )
    merged_labels = _merge_clusters_by_sums(design, record_clusters, root_count + len(design.records[MAIN]))
    return [merged_labels[clusters] for clusters in node_clusters], {
        table: merged_labels[clusters] for table, clusters in record_clusters.items()
    }


def _merge_clusters_by_sums(
    design: Design, record_clusters: dict[str, IntArray], cluster_count: int
) -> IntArray:
    """Label each cluster with the smallest index in its connected component, where shared sums are the edges."""
    clusters, sums = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for response in design.responses:
        for indices, index_offset in (
            (response.remainder, 0),
            (response.constraint_index, len(design.remainders)),
        ):
            clusters.append(record_clusters[response.table][response.records[indices >= 0]])
            sums.append(index_offset + indices[indices >= 0])
    summand_cluster, summand_sum = np.concatenate(clusters), np.concatenate(sums)
    labels = np.arange(cluster_count)
    while True:
        min_labels = np.full(len(design.remainders) + design.constraint_count, cluster_count)
        np.minimum.at(min_labels, summand_sum, labels[summand_cluster])
        if np.array_equal(min_labels[summand_sum], labels[summand_cluster]):
            return labels
        np.minimum.at(labels, labels[summand_cluster], min_labels[summand_sum])
        while not np.array_equal(labels[labels], labels):
            labels = labels[labels]
