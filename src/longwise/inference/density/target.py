"""The sampler's interface to a model's posterior: a dimension, and a compiled log density with its gradient."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.compiled import replay
from longwise.compiled.cache import CompiledFunction
from longwise.compiled.memory import allocate_aligned_zeros
from longwise.compiled.tape import copy_tape_state
from longwise.inference.density.buffers import (
    allocate_chunk_results,
    allocate_marginal_worker,
    allocate_tree_worker,
)
from longwise.inference.density.crossed import PredictorKey
from longwise.inference.density.hazard_sites import HazardSites
from longwise.inference.density.kernel import evaluate
from longwise.inference.density.kernel.structs import (
    DensityState,
    WorkspaceReadPlan,
)
from longwise.inference.density.model_density import ModelDensity
from longwise.inference.density.sites import BatchSites, RunningMoments
from longwise.inference.hmc.blocks import LatentBlocks
from longwise.inference.hmc.kernel import Involution

ReadRequests = Sequence[tuple[IntArray, IntArray]]
_MIN_PARALLEL_COST = 150_000
_ALL_TILES = {"first_tile": 0, "tile_stop": sys.maxsize}


class WorkspaceReader:
    """Receives selected floats of the workspace. Each of `outputs` has the shape of its request's addresses."""

    def __init__(self, density: ModelDensity, requests: ReadRequests) -> None:
        self.read_plan: WorkspaceReadPlan = density.layout.allocator.build_read_plan(requests)
        ends = np.cumsum([0, *(addresses.size for _, addresses in requests)])
        self.read_plan.set_fields(output=np.zeros(ends[-1]))
        self.outputs = [
            self.read_plan.get_array("output")[start:stop].reshape(addresses.shape)
            for start, stop, (_, addresses) in zip(ends, ends[1:], requests, strict=False)
        ]


class DensityTarget:
    """One chain's mutable state of a density: its Gaussian sites, tape state and buffers."""

    def __init__(self, density: ModelDensity) -> None:
        self.density, self._transform = density, density.transform
        self.active_mask = density.active_mask
        self.coordinate_kinds = self._transform.kinds[: self._transform.dense_count]
        self.float64_function = evaluate.evaluate_float64
        self.gradient_cost = density.gradient_cost
        self.residual_count = int(sum(pattern.observation_count for pattern in density.patterns.values()))
        self._tape = copy_tape_state(density.initial_tape)
        self._gradient = allocate_aligned_zeros(len(self.active_mask))
        self.context = DensityState(
            float64_program=density.sampling_program,
            tape=self._tape,
            is_collapsed=density.is_collapsed,
            **_ALL_TILES,
            counters=np.zeros(evaluate.COUNTERS_SIZE),
        )
        self._has_tree_buffers = False
        self._adaptive_sites: FloatArray = np.empty(0)  # A marginal likelihood's sites never change.
        if density.marginal:
            self.context.set_fields(
                worker=allocate_marginal_worker(density.marginal),
                chunk_results=allocate_chunk_results(density.sampling_program),
            )
        else:
            self._ensure_tree_buffers()
            self._adaptive_sites = self._site_memory
        self._moments, self._crossed_moments = RunningMoments(), RunningMoments()
        self._deflation: FloatArray = np.ones(
            self._transform.crossed.vector_count if self._transform.crossed else 0
        )
        if density.patterns:  # Their sites need the residual covariance, which the tape computes.
            self.compute_reported_values(np.zeros(len(self.active_mask)))
        self._fit_crossed_sites(None, None)

    def _ensure_tree_buffers(self) -> None:
        """Allocate the sites and the buffers that the tree's passes need, unless they exist."""
        if self._has_tree_buffers:
            return
        density, layout = self.density, self.density.layout
        self._site_memory = allocate_aligned_zeros(len(density.initial_sites))
        self._site_memory[:] = density.initial_sites
        self._sites = [BatchSites(batch, self._site_memory) for batch in layout.batches]
        self._hazard_sites = [HazardSites(hazard, self._site_memory) for hazard in layout.hazards]
        self._latents = allocate_aligned_zeros(len(density.active_latent_mask))
        self.context.set_fields(
            worker=allocate_tree_worker(layout, density.marginal, self._site_memory),
            z=self._latents,
            z_bar=allocate_aligned_zeros(len(self._latents)),
            chunk_results=allocate_chunk_results(layout.program, density.sampling_program),
        )
        self._has_tree_buffers = True

    @cached_property
    def float32_function(self) -> CompiledFunction:
        self.context.set_fields(float32_program=self.density.sampling_program.single_precision)
        return evaluate.evaluate_float32

    def make_worker(self) -> Callable[[], object] | None:
        """Return a function that runs chunks of this chain's gradients on another thread.

        Return None if `gradient_cost` is at most `_MIN_PARALLEL_COST`.
        """
        density = self.density
        if (
            self.gradient_cost <= _MIN_PARALLEL_COST
            or density.sampling_program.chunk_count <= 1
            or not (density.layout.batches or density.layout.hazards)
        ):
            return None
        self._ensure_tree_buffers()  # The worker also runs chunks of the passes that read effects.
        worker = allocate_tree_worker(density.layout, density.marginal, self._site_memory)
        return partial(evaluate.run_worker_loop, self.context, worker)

    def evaluate_log_density(self, position: FloatArray, gradient: FloatArray) -> float:
        return self.float64_function(self.context, position, gradient)

    def read_workspace(self, reader: WorkspaceReader, position: FloatArray) -> float:
        """Run the forward passes at `position`, fill `reader.outputs`, and return the log density."""
        self._ensure_tree_buffers()
        self.context.set_fields(
            is_reading=True, float64_program=self.density.layout.program, read_plan=reader.read_plan
        )
        log_density = self.evaluate_log_density(position, self._gradient)
        self.context.set_fields(is_reading=False, float64_program=self.density.sampling_program)
        return log_density

    def find_latent_blocks(self) -> LatentBlocks | None:
        terms = self.density.cluster_terms
        if terms is None:
            return None
        reader = WorkspaceReader(self.density, terms.requests)
        block_index = np.full(len(self.active_mask), terms.subject_count)
        block_index[terms.z_indices] = terms.z_subject

        def compute_log_densities(position: FloatArray) -> FloatArray:
            self.read_workspace(reader, position)
            log_prior = self._tape.get_array("values")[self._transform.log_prior.start]
            return np.append(terms.sum_by_subject(reader.read_plan.get_array("output")), log_prior)

        @contextmanager
        def restrict_evaluation(is_selected: BoolArray) -> Iterator[None]:
            tiles = terms.list_summand_tiles()[is_selected[terms.summand_subject]]
            self.context.set_fields(first_tile=tiles.min(), tile_stop=tiles.max() + 1)
            try:
                yield
            finally:
                self.context.set_fields(**_ALL_TILES)

        return LatentBlocks(block_index, terms.subject_count, compute_log_densities, restrict_evaluation)

    @property
    def kernel_parameters(self) -> FloatArray:
        """A view of the kernel's parameters at the last evaluation."""
        start = self._transform.parameters.start
        return self._tape.get_array("values")[start : start + self._transform.parameters.size]

    def compute_reported_values(self, position: FloatArray) -> FloatArray:
        """Return the values of `list_parameters(design)` at `position`."""
        values = self._tape.get_array("values")
        input_count = self._transform.input_count
        reported = self._transform.reported
        values[:input_count] = position[:input_count]
        replay.run_forward(self._tape, len(self._transform.tape.steps))
        return values[reported.start : reported.start + reported.size].copy()

    def compute_effects(self, position: FloatArray, rng: np.random.Generator) -> dict[str, FloatArray]:
        """Return each group's effects: (levels, effects). `rng` draws those that `position` does not determine."""
        density = self.density
        self._ensure_tree_buffers()
        if density.is_collapsed:
            self._latents[:] = rng.standard_normal(len(self._latents)) * density.active_latent_mask
        self.read_workspace(self._effect_reader, position)
        z = self._latents if density.is_collapsed else position[density.layout.program.latent_start :]
        effects = density.effect_reader.read_effects(
            self._effect_reader.outputs, self.kernel_parameters, z, rng
        )
        self._latents[:] = 0
        return {name: effects[name] for name in density.group_names}

    @cached_property
    def _effect_reader(self) -> WorkspaceReader:
        return WorkspaceReader(self.density, self.density.effect_reader.requests)

    @cached_property
    def _site_reader(self) -> WorkspaceReader:
        requests = []
        for batch in self.density.layout.batches:
            for first_offset in batch.struct.eta_offset, batch.struct.eta_bar_offset:
                offsets = first_offset + np.arange(len(batch.plan.sources))
                requests.append((batch.allocation.item_tile, batch.allocation.compute_addresses(offsets)))
        for hazard in self.density.layout.hazards:
            for offset in hazard.struct.eta_offset, hazard.struct.eta_bar_offset:
                requests.append((hazard.allocation.item_tile, hazard.allocation.compute_addresses(offset)))
        return WorkspaceReader(self.density, requests)

    @property
    def is_adaptive(self) -> bool:
        """Whether `accumulate_draw` and `update_sites` have any effect."""
        return bool(self._transform.crossed or self._transform.imputed) or (
            not self.density.is_collapsed and bool(self.density.active_latent_mask.any())
        )

    def accumulate_draw(self, position: FloatArray) -> None:
        """Add a warm-up draw to the moments that the next `update_sites` uses."""
        self.read_workspace(self._site_reader, position)
        outputs, parameters = self._site_reader.outputs, self.kernel_parameters
        merged = [
            sites.merge_unit_types(outputs[2 * i], outputs[2 * i + 1], parameters)
            for i, sites in enumerate(self._sites)
        ]
        merged += zip(
            outputs[2 * len(merged) :: 2], outputs[2 * len(merged) + 1 :: 2], strict=True
        )  # hazards
        if merged:
            self._moments.add_sample(*(np.concatenate(arrays) for arrays in zip(*merged, strict=True)))
        if self._transform.crossed:
            monitored_values = self._tape.get_array("values")[self._transform.crossed.get_monitored_indices()]
            self._crossed_moments.add_sample(monitored_values, monitored_values)
        if self._transform.imputed:
            self.evaluate_log_density(position, self._gradient)
            self._transform.imputed.accumulate_draw(self._tape.get_array("values"), position, self._gradient)

    def update_sites(self, is_stationary: bool) -> None:
        """Refit the Gaussian sites to the accumulated draws, which changes the map from z to the effects.

        `is_stationary` states that those draws were from the posterior.
        """
        counts = [sites.merged_count for sites in self._sites] + [
            len(sites.indices) for sites in self._hazard_sites
        ]
        moments_by_batch = zip(
            *(
                np.split(moment, np.cumsum(counts)[:-1])
                for moment in (self._moments.compute_moments() if counts else ())
            ),
            strict=True,
        )
        etas = [sites.update_sites(self.density.design, *next(moments_by_batch)) for sites in self._sites]
        for hazard_sites, (eta, gradient, _, _) in zip(self._hazard_sites, moments_by_batch, strict=True):
            hazard_sites.update_sites(eta, gradient)
        if self._transform.crossed:
            means, _, variances, _ = self._crossed_moments.compute_moments()
            if is_stationary:
                self._deflation = self._transform.crossed.update_deflation(self._deflation, variances)
            self._fit_crossed_sites(etas, means)
        if self._transform.imputed:
            self._transform.imputed.adapt_transform(self._tape.get_array("values"))
        self._moments, self._crossed_moments = RunningMoments(), RunningMoments()

    def _fit_crossed_sites(self, etas: list[FloatArray] | None, means: FloatArray | None) -> None:
        """Fit the crossed effects' sites. If `etas` and `means` are None, all standardised values are taken as 0."""
        crossed = self._transform.crossed
        if not crossed:
            return
        weights: dict[PredictorKey, FloatArray] = {
            key: np.zeros_like(offset) for key, offset in crossed.offsets.items()
        }
        gradients = {key: np.zeros_like(offset) for key, offset in crossed.offsets.items()}
        for i, sites in enumerate(self._sites):
            (w, h, proportions), plan = sites.read_sites(), sites.batch.plan
            for slot_index, source in enumerate(plan.sources):
                key = (source.response_index, source.predictor_index)
                type_index, k = divmod(slot_index, plan.predictor_count)
                if key in weights:
                    is_present = source.observation_indices >= 0
                    observation_indices = source.observation_indices[is_present]
                    proportion = proportions[is_present, type_index, k]
                    eta = etas[i][is_present, k] if etas else crossed.offsets[key][observation_indices]
                    weights[key][observation_indices] = proportion * w[is_present, k]
                    gradients[key][observation_indices] = proportion * (
                        h[is_present, k] - w[is_present, k] * eta
                    )
        means = np.zeros(len(crossed.get_monitored_indices())) if means is None else means
        for index, layout in self.density.patterns.items():
            if (key := (index, 0)) in weights:
                parameters = self._tape.get_array("values")[
                    self._transform.pattern_parameters[index].tape_indices
                ]
                weights[key] = layout.compute_site_weights(parameters)
                gradients[key] = weights[key] * np.nan_to_num(
                    layout.response.y - crossed.compute_predictor(key, means)
                )
        crossed.fit_sites(self._tape, weights, gradients, means, self._deflation)

    def reparameterize(self, positions: FloatArray, gradients: FloatArray) -> None:
        """Adapt the scale parameters' coordinates to the warm-up draws, and convert those draws in place."""
        for transform in self._transform.scale_transforms:
            transform.adapt_parameters(
                self._tape.get_array("values"), positions[:, transform.index], gradients[:, transform.index]
            )

    def draw_involutions(self, rng: np.random.Generator, is_exhaustive: bool) -> Sequence[Involution]:
        return [
            reflection
            for plan in self.density.reflection_plans
            for reflection in plan.draw_reflections(self._tape.get_array("values"), rng, is_exhaustive)
        ]

    def get_state(self) -> dict[str, np.ndarray]:
        """Return all adapted state as plain arrays, for a checkpoint."""
        return {
            "sites": self._adaptive_sites,
            "tape_values": self._tape.get_array("values"),
            "tape_weights": self._tape.get_array("weights"),
            "deflation": self._deflation,
            "moments": self._moments.sums,
            "crossed_moments": self._crossed_moments.sums,
            "observed": np.array([self._moments.count, self._crossed_moments.count]),
        }

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._adaptive_sites[:], self._deflation = state["sites"], state["deflation"]
        self._tape.get_array("values")[:] = state["tape_values"]
        self._tape.get_array("weights")[:] = state["tape_weights"]
        self._moments.sums, self._crossed_moments.sums = state["moments"], state["crossed_moments"]
        self._moments.count, self._crossed_moments.count = map(int, state["observed"])
