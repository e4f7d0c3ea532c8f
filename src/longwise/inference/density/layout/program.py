"""Assembles the layouts of the levels, batches and rate sums into the kernel's program."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from longwise.compiled import replay
from longwise.compiled.cache import CompiledFunction
from longwise.compiled.memory import Struct
from longwise.design import Design
from longwise.inference.density.kernel import (
    chunks,
    cross_lags,
    hazards,
    levels,
    node,
    observations,
    pools,
    sums,
)
from longwise.inference.density.kernel.structs import (
    KernelPass,
    KernelProgram,
    ObservationBatch,
    PoolMembers,
    TreeLevel,
)
from longwise.inference.density.layout.batch_plans import plan_observation_batches
from longwise.inference.density.layout.hazards import HazardLayout, build_hazard_layout
from longwise.inference.density.layout.levels import LevelLayout, build_level_layouts
from longwise.inference.density.layout.observations import ObservationBatchBuilder, ObservationBatchLayout
from longwise.inference.density.layout.packing import WorkspaceAllocator
from longwise.inference.density.layout.sums import RateSumLayout, build_rate_sum_layout
from longwise.inference.density.layout.tiling import plan_tiles
from longwise.inference.density.parameters import ParameterOffsets, ParameterTransform
from longwise.inference.density.residuals import kernel as residuals
from longwise.inference.density.residuals.patterns import EffectTerm, PatternLayout
from longwise.inference.density.tree import GroupTree

_FLOATS_PER_CACHE_LINE = 8


class LatentPasses(NamedTuple):
    """The passes for the log density and its gradient with respect to z alone, at fixed parameters and sites."""

    setup: list[KernelPass]  # Their results in the workspace serve every z.
    forward: list[KernelPass]
    reverse: list[KernelPass]


@dataclass(frozen=True, eq=False)
class KernelLayout:
    program: KernelProgram
    latent_passes: LatentPasses  # They omit the likelihood of residual patterns.
    allocator: WorkspaceAllocator
    levels: list[LevelLayout]
    batches: list[ObservationBatchLayout]
    hazards: list[HazardLayout]
    sums: RateSumLayout | None
    site_size: int  # in SIMD vectors, as is scratch_size
    scratch_size: int
    likelihood_buffer_size: int  # the maximum number of SIMD vectors in one call of a family's kernel


def build_program(transform: ParameterTransform, **fields: Any) -> KernelProgram:
    """Return a program on the tape of `transform`. `fields` gives its passes, chunks and tape outputs."""
    return KernelProgram(
        run_chunk=chunks.run_chunk,
        run_tape_forward=replay.run_forward,
        run_tape_backward=replay.run_backward,
        tape_size=transform.tape.size,
        input_count=transform.input_count,
        latent_start=-(-transform.input_count // _FLOATS_PER_CACHE_LINE) * _FLOATS_PER_CACHE_LINE,
        **fields,
    )


def build_kernel_layout(
    design: Design,
    tree: GroupTree,
    transform: ParameterTransform,
    patterns: Mapping[int, PatternLayout],
    *,
    has_gradient: bool,
) -> KernelLayout:
    """Without `has_gradient`, the program serves only to read effects, and no reverse pass is compiled."""
    plans = plan_observation_batches(design)
    tiling = plan_tiles(design, tree, plans)
    allocator, offsets = WorkspaceAllocator(tiling.tile_count), transform.offsets
    level_layouts = build_level_layouts(tree, tiling, allocator, offsets)
    builder = ObservationBatchBuilder(design, offsets, tiling, allocator)
    batches = [
        builder.build_layout(plan, level_layouts[: tree.get_depth(design, plan.table)]) for plan in plans
    ]
    hazard_layouts, site_size = [], builder.site_size
    for event, clusters in zip(design.events, tiling.event_clusters, strict=True):
        if len(clusters):
            ancestors, tile = level_layouts[: tree.get_event_depth(event)], tiling.cluster_tile[clusters]
            hazard_layouts.append(
                build_hazard_layout(design, event, ancestors, tile, allocator, offsets, site_size)
            )
            site_size += hazard_layouts[-1].site_size
    members = [member_layout.struct for batch in batches for member_layout in batch.members]
    sum_layout = (
        build_rate_sum_layout(design, batches, allocator)
        if len(design.remainders) or design.constraint_count
        else None
    )
    forward_passes, reverse_passes, latent_passes = _build_passes(
        level_layouts,
        [batch.struct for batch in batches],
        [layout.struct for layout in hazard_layouts],
        members,
        sum_layout,
        has_gradient,
    )
    forward_passes = forward_passes + [
        KernelPass(
            function=residuals.add_pattern_likelihood,
            struct=layout.build_struct(
                *offsets.patterns[index], list(_iterate_effect_terms(design, index, offsets))
            ),
        )
        for index, layout in patterns.items()
    ]
    program = build_program(
        transform,
        passes=forward_passes + reverse_passes,
        pass_count=len(forward_passes + reverse_passes),
        forward_pass_count=len(forward_passes),
        chunk_count=len(tiling.chunk_starts) - 1,
        chunk_starts=tiling.chunk_starts,
        step_count=transform.density_step_count,
        parameter_offset=transform.parameters.start,
        parameter_count=transform.parameters.size,
        lanewise_parameter_count=offsets.lanewise_count,
        log_prior_offset=transform.log_prior.start,
    )
    scratch_sizes = [
        node.compute_scratch_size(level.struct.node.size, level.struct.node.innovation_size)
        for level in level_layouts
    ]
    scratch_sizes += [residuals.compute_scratch_size(layout.size) for layout in patterns.values()]
    scratch_sizes += [layout.scratch_size for layout in hazard_layouts]
    for struct in (batch.struct for batch in batches):
        type_s_size = struct.type_count * struct.predictor_count * struct.node.innovation_size
        scratch_sizes.append(
            node.compute_scratch_size(struct.predictor_count, struct.node.innovation_size) + type_s_size
        )
    likelihood_buffer_size = max(
        (
            np.bincount(batch.allocation.block_tile).max(initial=0) * batch.struct.predictor_count
            for batch in batches
        ),
        default=0,
    )
    return KernelLayout(
        program,
        latent_passes,
        allocator,
        level_layouts,
        batches,
        hazard_layouts,
        sum_layout,
        site_size,
        max(scratch_sizes, default=0),
        int(likelihood_buffer_size),
    )


def _iterate_effect_terms(
    design: Design, response_index: int, offsets: ParameterOffsets
) -> Iterator[EffectTerm]:
    """Yield the crossed effects of a response that is evaluated by patterns."""
    response = design.responses[response_index]
    for name in response.predictors[0].loadings:
        group = design.groups[name]
        levels = group.level[response.table][response.records]
        for effect, loading in enumerate(
            offsets.standardized_design.compute_loadings(response_index, 0, name).T
        ):
            if loading.any():
                yield EffectTerm(loading, offsets.crossed[name] + effect * len(group.labels) + levels)


def _build_passes(
    tree_levels: list[LevelLayout],
    batches: list[ObservationBatch],
    hazard_batches: list[hazards.HazardBatch],
    members: list[PoolMembers],
    sum_layout: RateSumLayout | None,
    has_gradient: bool,
) -> tuple[list[KernelPass], list[KernelPass], LatentPasses]:
    """Return the forward passes (upward, then downward), the reverse passes, and the subsets for z alone.

    Only the functions that a model uses are compiled.
    """

    def list_passes(*stages: tuple[CompiledFunction, Sequence[Struct]]) -> list[KernelPass]:
        return [
            KernelPass(function=function, struct=struct) for function, structs in stages for struct in structs
        ]

    modules: list[tuple[Any, list[TreeLevel]]] = [
        (cross_lags if level.group.has_cross_lags else levels, [level.struct]) for level in tree_levels
    ]
    clearing = list_passes((levels.clear_level, [level.struct for level in tree_levels]))
    batch_upward = list_passes(
        (pools.clear_pools, [batch for batch in batches if batch.has_members]),
        (pools.sum_members, members),
        (observations.run_batch_upward, batches),
    )
    hazard_upward = list_passes((hazards.run_hazard_upward, hazard_batches))
    level_upward = list_passes(*((module.run_level_upward, structs) for module, structs in modules[::-1]))
    upward = clearing + batch_upward + hazard_upward + level_upward
    downward = list_passes(
        *((module.run_level_downward, structs) for module, structs in modules),
        (observations.run_batch_downward, batches),
        (observations.compute_batch_likelihood, batches),
        (hazards.compute_hazard_likelihood, hazard_batches),
        (sums.add_rate_sum_terms, [sum_layout.struct] if sum_layout else []),
    )
    forward = upward + downward
    if not has_gradient:
        return forward, [], LatentPasses([], forward, [])
    reverse_downward = list_passes(
        (observations.reverse_batch_downward, batches),
        (hazards.reverse_hazard_downward, hazard_batches),
        *((module.reverse_level_downward, structs) for module, structs in modules[::-1]),
    )
    reverse = reverse_downward + list_passes(
        *((module.reverse_level_upward, structs) for module, structs in modules),
        (observations.reverse_batch_upward, batches),
        (hazards.reverse_hazard_upward, hazard_batches),
        (pools.reverse_member_sums, members),
    )
    if members:  # The upward passes then depend on the members' z.
        return forward, reverse, LatentPasses([], forward, reverse)
    # The downward passes accumulate into x_bar and into a hazard's u, which these passes reset.
    return forward, reverse, LatentPasses(upward, clearing + hazard_upward + downward, reverse_downward)
