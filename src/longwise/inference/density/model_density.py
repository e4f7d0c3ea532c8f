"""The read-only layouts and programs of a model's log density."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.compiled import replay
from longwise.compiled.simd import LANE_COUNT
from longwise.design import Design
from longwise.design.time_parity import compute_time_parity
from longwise.inference.density.effects import EffectReader
from longwise.inference.density.imputed import substitute_placeholders
from longwise.inference.density.layout.program import KernelLayout, build_kernel_layout
from longwise.inference.density.marginal.likelihood import build_marginal_likelihood
from longwise.inference.density.parameters import ParameterTransform
from longwise.inference.density.reflection import ReflectionPlan
from longwise.inference.density.residuals.patterns import extract_pattern_layouts
from longwise.inference.density.residuals.split import add_residual_groups
from longwise.inference.density.sites import BatchSites, is_conjugate
from longwise.inference.density.stacking import iterate_members, stack_processes
from longwise.inference.density.subjects import find_independent_clusters
from longwise.inference.density.sufficient import compress_rows
from longwise.inference.density.terms import SubjectTerms, locate_subject_terms
from longwise.inference.density.tree import build_group_tree
from longwise.model.structure import Group
from longwise.priors.structure import Priors


class ModelDensity:
    """The read-only part of a density, which the chains of one fit share.

    The coordinates are the global parameters, the whitened crossed effects, and the tree's whitened latents z.
    If every family is conjugate and there is no event, z is standard normal for all values of the globals, and is omitted
    (`is_collapsed`).
    """

    def __init__(
        self,
        design: Design,
        priors: Priors,
        excluded_groups: Collection[str] = (),
        *,
        allow_compression: bool = False,
    ) -> None:
        """If `allow_compression`, sufficient statistics may replace the rows, including those of `self.design`."""
        design = substitute_placeholders(design)
        is_gaussian = all(map(is_conjugate, design.responses))
        self.is_collapsed = is_gaussian and not any(len(event.rows) for event in design.events)
        self.group_names = list(design.groups)
        design, self.patterns = (
            extract_pattern_layouts(design) if allow_compression and not design.events else (design, {})
        )
        unstacked_design = add_residual_groups(design)
        design = stack_processes(unstacked_design)
        pattern_groups = [
            name for index in self.patterns for name in design.responses[index].predictors[0].loadings
        ]
        tree = build_group_tree(design, [*excluded_groups, *pattern_groups])
        is_compressible = allow_compression and is_gaussian and not design.imputed_value_count
        statistics = compress_rows(design, tree) if is_compressible else None
        self.design, self.tree = (
            (statistics.design, statistics.tree) if statistics else (unstacked_design, tree)
        )
        self.transform = ParameterTransform(design, priors, tree, statistics, self.patterns)
        design = statistics.design if statistics else design
        # With a marginal likelihood, the tree's passes run only when effects are read.
        self.marginal = (
            build_marginal_likelihood(design, self.tree, self.transform)
            if is_compressible and self.is_collapsed and not self.patterns
            else None
        )
        self._layout_design = design
        self.sampling_program = self.marginal.program if self.marginal else self.layout.program
        # Coordinates that only pad SIMD vectors are inactive, and stay at 0.
        self.active_mask: BoolArray = np.ones(self.transform.input_count, bool)
        if not self.is_collapsed:
            padding = np.zeros(self.layout.program.latent_start - len(self.active_mask), bool)
            self.active_mask = np.concatenate([self.active_mask, padding, self.active_latent_mask])
        self.reflection_plans = [
            self._plan_reflections(unstacked_design, group)
            for group in unstacked_design.groups.values()
            if group.has_discrete_time and not group.has_cross_lags
        ]

    @cached_property
    def layout(self) -> KernelLayout:
        """The layout of the tree's passes. With a marginal likelihood, only reading effects needs it."""
        return build_kernel_layout(
            self._layout_design, self.tree, self.transform, self.patterns, has_gradient=not self.marginal
        )

    @cached_property
    def initial_tape(self) -> replay.TapeState:
        return self.transform.tape.make_state()

    @cached_property
    def active_latent_mask(self) -> BoolArray:
        return self.layout.allocator.compute_active_latent_mask()

    @cached_property
    def initial_sites(self) -> FloatArray:
        """The site memory with each batch's sites initialised from the data."""
        memory = np.zeros(self.layout.site_size * LANE_COUNT)
        for batch in self.layout.batches:
            BatchSites(batch, memory).initialize_sites(self.design)
        return memory

    @cached_property
    def gradient_cost(self) -> int:
        if self.marginal:
            return self.marginal.gradient_cost
        cost = self.layout.allocator.tile_sizes.sum() * LANE_COUNT + self.transform.tape.size
        cost += sum(pattern.gradient_cost for pattern in self.patterns.values())
        return int(cost + sum(hazard.gradient_cost for hazard in self.layout.hazards))

    def _plan_reflections(self, design: Design, group: Group) -> ReflectionPlan:
        parity = compute_time_parity(design, group)
        latent_indices = [np.empty(0, np.int64)] * len(group.effects)
        for level in () if self.is_collapsed else self.layout.levels:
            for effects in (effects for member, effects in iterate_members(level.group) if member is group):
                indices = (
                    self.layout.program.latent_start + level.allocation.compute_latent_indices().T[effects]
                )
                latent_indices = [row[mask] for row, mask in zip(indices, parity.is_minority, strict=True)]
        return ReflectionPlan(
            self.transform.process_coordinates[group.name], latent_indices, parity.is_sign_ambiguous
        )

    @cached_property
    def cluster_terms(self) -> SubjectTerms | None:
        """The terms of the independent clusters, or None unless z holds all the coordinates that are not dense."""
        if self.is_collapsed or self.patterns or self.transform.input_count > self.transform.dense_count:
            return None
        clusters = find_independent_clusters(self.design, self.tree)
        return None if clusters is None else locate_subject_terms(self.design, self.layout, clusters, False)

    @cached_property
    def effect_reader(self) -> EffectReader:
        return EffectReader(self.design, self.layout, self.transform.offsets)
