"""Builds the memory layout of a batch of observations: its columns, and the terms of its linear predictors."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.families.base import get_weights
from longwise.inference.density.kernel.structs import BatchLikelihood, ObservationBatch, PoolMembers
from longwise.inference.density.layout.batch_plans import ObservationBatchPlan, PredictorSource
from longwise.inference.density.layout.levels import NO_PARENT, LevelLayout
from longwise.inference.density.layout.packing import (
    BlockAllocation,
    FrameAllocator,
    WorkspaceAllocator,
    build_term_list,
    pack_slots,
    pack_slots_by_parent,
    rank_within_groups,
)
from longwise.inference.density.layout.tiling import ClusterTiling
from longwise.inference.density.parameters import CONSTANT_ONE_INDEX, ParameterOffsets
from longwise.model.structure import Response

_ABSENT_TYPE_OFFSET = -1e4  # the offset of a unit type that a pool lacks, which makes its rate exactly 0
_ROUNDING_TOLERANCE = 1e-13
TermFields = tuple[int, int, int, int]


@dataclass(frozen=True, eq=False)
class PoolMemberLayout:
    allocation: BlockAllocation
    struct: PoolMembers
    pool_indices: IntArray  # (members,)
    type_index: int


@dataclass(frozen=True, eq=False)
class ObservationBatchLayout:
    plan: ObservationBatchPlan
    allocation: BlockAllocation
    struct: ObservationBatch
    members: list[PoolMemberLayout]


class BlockColumns:
    """The data columns of one block set. Predictors with equal covariates share a column."""

    def __init__(self, allocation: BlockAllocation, first_column: FloatArray) -> None:
        self._allocation = allocation
        self._index_by_hash: dict[int, int] = {}
        self.arrays: list[FloatArray] = []
        self.append_unique(first_column)

    def append_column(self, values: np.ndarray, fill: float = 0.0) -> int:
        self.arrays.append(self._allocation.scatter_to_lanes(np.asarray(values, float), fill))
        return len(self.arrays) - 1

    def append_unique(self, values: FloatArray) -> int:
        """Return the index of a column equal to `values`, and append one if there is none.

        Standardisation introduces rounding errors, so equality is tested to `_ROUNDING_TOLERANCE`.
        """
        key = hash((values.astype(np.float32).round(4) + 0).tobytes())
        column_index = self._index_by_hash.get(key)
        max_difference = (
            np.inf
            if column_index is None
            else np.abs(self.arrays[column_index].ravel()[self._allocation.item_slot] - values).max()
        )
        if max_difference > _ROUNDING_TOLERANCE * np.abs(values).max():
            self._index_by_hash[key] = self.append_column(values)
        return self._index_by_hash[key]


def gather_observations(values: FloatArray, observation_indices: IntArray, fill: float = 0.0) -> FloatArray:
    """Return `values[observation_indices]`, with `fill` where the index is -1."""
    return np.where(observation_indices >= 0, values[observation_indices], fill)


def compute_likelihood_outcomes(response: Response) -> FloatArray:
    """Return the outcomes passed to the family. A latent count under a total is 0; `kernel.sums` adds its term."""
    return np.where(response.remainder >= 0, 0.0, response.y)


def _iterate_nonzero_columns(
    matrix: FloatArray, observation_indices: IntArray
) -> Iterator[tuple[int, FloatArray]]:
    for column_index, column in enumerate(matrix.T):
        values = gather_observations(column, observation_indices)
        if values.any():
            yield column_index, values


class ObservationBatchBuilder:
    def __init__(
        self, design: Design, offsets: ParameterOffsets, tiling: ClusterTiling, allocator: WorkspaceAllocator
    ) -> None:
        self._design, self._offsets, self._tiling, self._allocator = design, offsets, tiling, allocator
        self.site_size = 0  # of all batches built so far, in SIMD vectors

    def build_layout(
        self, plan: ObservationBatchPlan, ancestors: list[LevelLayout]
    ) -> ObservationBatchLayout:
        """Allocate the batch of `plan`. `ancestors` are the tree's levels above its records, outermost first."""
        clusters = self._tiling.record_clusters[plan.table][plan.first_record]
        tile, parent = self._tiling.cluster_tile[clusters], ancestors[-1] if ancestors else None
        parent_indices = parent.group.level[plan.table][plan.first_record] if parent else clusters
        item_slots = (
            pack_slots_by_parent(tile, parent.allocation.item_slot[parent_indices])
            if parent
            else pack_slots(tile, clusters)
        )
        parent_node = parent.struct.node if parent else NO_PARENT
        loadings = list(self._iterate_loadings(plan, ancestors))
        innovation_size = sum(self._list_record_effect_sizes(plan))
        has_members = plan.is_pooled and plan.unit_group is not None

        frame = FrameAllocator()
        struct = ObservationBatch(
            parent_node=parent_node,
            type_count=plan.type_count,
            predictor_count=plan.predictor_count,
            has_members=has_members,
        )
        _allocate_frame(struct, frame, innovation_size, len(loadings))
        allocation = self._allocator.allocate_blocks(
            item_slots, tile, frame.size, 0 if has_members else innovation_size
        )
        inverse_sqrt_size = plan.sizes.sum(axis=1) ** -0.5
        columns = BlockColumns(allocation, inverse_sqrt_size)
        gather_indices = [
            allocation.build_gather_indices(
                parent.allocation.compute_addresses()[parent_indices] if parent else np.zeros_like(item_slots)
            )
        ]
        loading_terms = [
            (slot_index, columns.append_unique(values), state_index, slot_index % plan.predictor_count)
            for slot_index, values, state_index in loadings
        ]
        factor_terms = [
            (
                slot_index * innovation_size + j,
                columns.append_unique(values * inverse_sqrt_size),
                parameter_index,
                j,
            )
            for slot_index, values, parameter_index, j in self._iterate_factor_terms(plan)
        ]
        self._set_fixed_terms(struct, plan, columns, has_size_offset=plan.is_pooled and not has_members)
        self._set_likelihoods(struct, plan, allocation)
        self._set_sites(struct, plan, len(allocation.block_tile))
        struct.set_fields(
            crossed_terms=build_term_list(
                [
                    *self._iterate_crossed_terms(plan, allocation, columns, gather_indices),
                    *self._iterate_imputed_terms(plan, allocation, columns, gather_indices),
                ]
            )
        )
        struct.set_fields(
            loading_terms=build_term_list(loading_terms), factor_terms=build_term_list(factor_terms)
        )
        struct.set_fields(
            pair_terms=build_term_list(
                list(_iterate_pair_terms(loading_terms, parent_node.size, innovation_size))
            )
        )
        struct.set_fields(blocks=allocation.build_block_set(gather_indices, columns.arrays))
        member_types = [
            type_index
            for type_index in range(plan.type_count)
            if has_members and plan.sizes[:, type_index].any()
        ]
        return ObservationBatchLayout(
            plan,
            allocation,
            struct,
            [self._build_member_layout(plan, allocation, struct, type_index) for type_index in member_types],
        )

    def _list_record_effect_sizes(self, plan: ObservationBatchPlan) -> list[int]:
        unit_sizes = [len(plan.unit_group.effects)] if plan.unit_group else []
        return unit_sizes + [len(self._design.correlated_residuals[i]) for i in plan.residual_set_indices]

    def _iterate_group_columns(
        self, source: PredictorSource, group_name: str
    ) -> Iterator[tuple[int, FloatArray]]:
        matrix = self._offsets.standardized_design.compute_loadings(
            source.response_index, source.predictor_index, group_name
        )
        return _iterate_nonzero_columns(matrix, source.observation_indices)

    def _iterate_loadings(
        self, plan: ObservationBatchPlan, ancestors: list[LevelLayout]
    ) -> Iterator[tuple[int, FloatArray, int]]:
        """Yield the slot, the column, and the index in the parent's state of each nonzero loading."""
        for (slot_index, source), level in product(enumerate(plan.sources), ancestors):
            for effect_index, values in self._iterate_group_columns(source, level.group.name):
                yield slot_index, values, level.struct.node.inherited_size + effect_index

    def _iterate_factor_terms(self, plan: ObservationBatchPlan) -> Iterator[tuple[int, FloatArray, int, int]]:
        """Yield the slot, column, parameter index and record-level effect of each term of S = loadings @ factor."""
        sizes = self._list_record_effect_sizes(plan)
        for slot_index, source in enumerate(plan.sources):
            effect_blocks: list[tuple[int, list[tuple[int, np.ndarray]]]] = []
            if plan.unit_group:
                effect_blocks.append(
                    (
                        self._offsets.factor[plan.unit_group.name],
                        list(self._iterate_group_columns(source, plan.unit_group.name)),
                    )
                )
            for i in plan.residual_set_indices:
                members = self._design.correlated_residuals[i]
                residual_loadings = (
                    [(members.index(source.response_index), 1.0 * (source.observation_indices >= 0))]
                    if source.response_index in members
                    else []
                )
                effect_blocks.append((self._offsets.residual_factor[i], residual_loadings))
            for (factor_offset, loadings), size, first_effect in zip(
                effect_blocks, sizes, np.cumsum([0, *sizes]), strict=False
            ):
                for effect_index, values in loadings:
                    for j in range(effect_index, size):
                        yield slot_index, values, factor_offset + effect_index * size + j, first_effect + j

    def _iterate_crossed_terms(
        self,
        plan: ObservationBatchPlan,
        allocation: BlockAllocation,
        columns: BlockColumns,
        gather_indices: list[IntArray],
    ) -> Iterator[TermFields]:
        """Yield the terms of the crossed effects, and append their level indices to `gather_indices`."""
        for name, parameter_offset in self._offsets.crossed.items():
            group = self._design.groups[name]
            for type_index in range(plan.type_count if plan.table in group.level else 0):
                gather_indices.append(
                    allocation.build_gather_indices(
                        group.level[plan.table][plan.records[:, type_index]], is_contiguous=False
                    )
                )
                for slot_index in range(
                    type_index * plan.predictor_count, (type_index + 1) * plan.predictor_count
                ):
                    for effect_index, values in self._iterate_group_columns(plan.sources[slot_index], name):
                        yield (
                            slot_index,
                            columns.append_unique(values),
                            parameter_offset + effect_index * len(group.labels),
                            len(gather_indices) - 1,
                        )

    def _iterate_imputed_terms(
        self,
        plan: ObservationBatchPlan,
        allocation: BlockAllocation,
        columns: BlockColumns,
        gather_indices: list[IntArray],
    ) -> Iterator[TermFields]:
        """As `_iterate_crossed_terms`, for each predictor's shift by the missing values under `mi()`."""
        for slot_index, source in enumerate(plan.sources):
            if shift := self._offsets.imputed.get((source.response_index, source.predictor_index)):
                parameter_offset, element_index = shift
                indices = np.append(element_index, -1)[source.observation_indices]
                gather_indices.append(
                    allocation.build_gather_indices(np.maximum(indices, 0), is_contiguous=False)
                )
                yield (
                    slot_index,
                    columns.append_unique(1.0 * (indices >= 0)),
                    parameter_offset,
                    len(gather_indices) - 1,
                )

    def _set_fixed_terms(
        self,
        struct: ObservationBatch,
        plan: ObservationBatchPlan,
        columns: BlockColumns,
        has_size_offset: bool,
    ) -> None:
        """Set the coefficients' and offsets' terms. If `has_size_offset`, log(unit count) is added to the offsets."""
        fixed_terms, starts = [], [0]
        for slot_index, source in enumerate(plan.sources):
            matrix, coefficients, offset = self._offsets.standardized_design.compute_fixed_columns(
                source.response_index, source.predictor_index
            )
            for column_index, values in _iterate_nonzero_columns(matrix, source.observation_indices):
                fixed_terms.append(
                    (columns.append_unique(values), self._offsets.coefficients + coefficients[column_index])
                )
            offset = gather_observations(
                offset, source.observation_indices, _ABSENT_TYPE_OFFSET if plan.type_count > 1 else 0.0
            )
            if has_size_offset:
                offset += np.log(np.maximum(plan.sizes[:, slot_index // plan.predictor_count], 1))
            if offset.any():
                fixed_terms.append((columns.append_unique(offset), CONSTANT_ONE_INDEX))
            starts.append(len(fixed_terms))
        struct.set_fields(fixed_terms=fixed_terms, fixed_starts=starts)

    def _set_likelihoods(
        self, struct: ObservationBatch, plan: ObservationBatchPlan, allocation: BlockAllocation
    ) -> None:
        likelihoods = []
        for slot_index, source in enumerate(plan.sources):
            if source.predictor_index:
                continue
            response = self._design.responses[source.response_index]
            y = compute_likelihood_outcomes(response)
            is_observed = ~np.isnan(y)
            observed_rank = gather_observations(
                np.where(is_observed, np.cumsum(is_observed) - 1, -1), source.observation_indices, -1
            ).astype(np.int64)
            weights = gather_observations(get_weights(y, response.data), source.observation_indices)
            columns = BlockColumns(allocation, np.where(observed_rank >= 0, weights, 0.0))
            for values in response.family.build_kernel_data(
                y[is_observed], {name: column[is_observed] for name, column in response.data.items()}
            ):
                values = values if len(values) else np.ones(1)
                columns.append_column(values[observed_rank], fill=values[-1])
            likelihood = BatchLikelihood(
                kernel=response.family.kernel, first_slot=slot_index, predictor_count=len(response.predictors)
            )
            likelihood.set_fields(
                data=allocation.stack_columns(columns.arrays), column_count=len(columns.arrays)
            )
            likelihood.set_fields(parameter_offset=self._offsets.family[source.response_index])
            likelihoods.append(likelihood)
        struct.set_fields(likelihoods=likelihoods, likelihood_count=len(likelihoods))

    def _set_sites(self, struct: ObservationBatch, plan: ObservationBatchPlan, block_count: int) -> None:
        scale_indices = [
            CONSTANT_ONE_INDEX if source.predictor_index else self._offsets.site_scale[source.response_index]
            for source in plan.sources
        ]
        block_site_size = 2 * plan.predictor_count + (len(plan.sources) + plan.predictor_count) * (
            plan.type_count > 1
        )
        struct.set_fields(
            site_offset=self.site_size,
            site_size=block_site_size,
            site_scale_indices=scale_indices,
            has_scaled_sites=set(scale_indices) != {CONSTANT_ONE_INDEX},
        )
        self.site_size += block_site_size * block_count

    def _build_member_layout(
        self,
        plan: ObservationBatchPlan,
        pool_allocation: BlockAllocation,
        pool: ObservationBatch,
        type_index: int,
    ) -> PoolMemberLayout:
        pool_indices = np.repeat(np.arange(len(plan.sizes)), plan.sizes[:, type_index])
        tile = pool_allocation.item_tile[pool_indices]
        allocation = self._allocator.allocate_blocks(
            pack_slots(tile, rank_within_groups(pool_indices), pool_indices),
            tile,
            plan.predictor_count + 1,
            pool.node.innovation_size,
        )
        columns = BlockColumns(allocation, np.ones(len(pool_indices)))
        factor_terms = [
            (
                slot_index % plan.predictor_count,
                columns.append_unique(values[pool_indices]),
                parameter_index,
                j,
            )
            for slot_index, values, parameter_index, j in self._iterate_factor_terms(plan)
            if slot_index // plan.predictor_count == type_index
        ]
        blocks = allocation.build_block_set(
            [allocation.build_gather_indices(pool_allocation.compute_addresses()[pool_indices])],
            columns.arrays,
        )
        return PoolMemberLayout(
            allocation,
            PoolMembers(
                blocks=blocks, pool=pool, type_index=type_index, factor_terms=build_term_list(factor_terms)
            ),
            pool_indices,
            type_index,
        )


def _allocate_frame(
    struct: ObservationBatch, frame: FrameAllocator, innovation_size: int, loading_count: int
) -> None:
    predictor_count = struct.predictor_count
    slot_count = struct.type_count * struct.predictor_count
    is_multitype = struct.type_count > 1
    node = frame.allocate_node(predictor_count, innovation_size, inherited_size=0, bandwidth=predictor_count)
    sizes = dict.fromkeys(
        ("base_offset", "eta_offset", "log_likelihood_offset", "eta_bar_offset", "base_bar_offset"),
        slot_count,
    )
    sizes |= {"weight_offset": loading_count, "proportion_offset": slot_count * is_multitype}
    sizes |= {"member_sums_offset": (slot_count + innovation_size) * struct.has_members}
    struct.set_fields(node=node, **{name: frame.allocate(size) for name, size in sizes.items()})
    # With one unit type nothing is merged, so the type's base and S share the node's memory.
    struct.set_fields(
        site_base_offset=frame.allocate(predictor_count) if is_multitype else struct.base_offset
    )
    struct.set_fields(
        type_s_offset=frame.allocate(slot_count * innovation_size) if is_multitype else node.s_offset
    )


def _iterate_pair_terms(
    loadings: list[TermFields], parent_size: int, innovation_size: int
) -> Iterator[TermFields]:
    """Yield the products of loadings that contribute to the lower triangle of the parent's J.

    Loadings of different predictors are coupled only through record-level effects.
    """
    for (i, (_, _, a, row_predictor)), (j, (_, _, b, column_predictor)) in product(
        enumerate(loadings), repeat=2
    ):
        if a >= b and (innovation_size or row_predictor == column_predictor):
            yield a * (parent_size + 1) + b, i, j, a > b
