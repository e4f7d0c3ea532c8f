"""Evaluates each subject's term of the log density, and its gradient, as functions of the whitened latents alone.

At fixed parameters the upward passes give the same result for every z. Each tile therefore keeps its own workspace,
and an evaluation runs only the downward passes, at about a third of the cost of a full gradient.
"""

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.cache import CompiledFunction, inlined
from longwise.compiled.memory import (
    FloatPointer,
    IntPointer,
    Pointer,
    Struct,
    VectorPointer,
    allocate_aligned_zeros,
    as_float_pointer,
    as_vector_pointer,
    call_indirect,
)
from longwise.compiled.simd import LANE_COUNT
from longwise.inference.density.kernel.structs import KernelPass, KernelWorker
from longwise.inference.density.target import DensityTarget
from longwise.inference.density.terms import SubjectTerms

_MAX_WORKSPACE_FLOATS = 8_000_000  # Above this, the tiles share one workspace and repeat the upward passes.


class LatentProgram(Struct):
    """The setup passes end at index `forward_start` of `passes`, and the forward passes at `reverse_start`."""

    passes: Pointer[KernelPass]
    forward_start: int
    reverse_start: int
    pass_count: int
    worker: KernelWorker
    workspace: VectorPointer
    tile_count: int
    tile_offsets: IntPointer  # (tiles,): in `workspace`
    summand_starts: IntPointer  # (tiles + 1,)
    summand_addresses: IntPointer
    summand_subject: IntPointer
    log_densities: FloatPointer  # (subjects,)


@inlined
def _run_passes(program: LatentProgram, tile: int, start: int, stop: int) -> None:
    program.worker.workspace = program.workspace + program.tile_offsets[tile]
    for i in range(start, stop):
        call_indirect(program.passes[i].function, program.passes[i].struct, program.worker, tile)


@CompiledFunction
def evaluate_latent_gradient(program: LatentProgram, latents: FloatPointer, gradient: FloatPointer) -> float:
    program.worker.z, program.worker.z_bar = as_vector_pointer(latents), as_vector_pointer(gradient)
    for tile in range(program.tile_count):
        _run_passes(program, tile, program.forward_start, program.pass_count)
    return 0.0


@CompiledFunction
def accumulate_latent_terms(program: LatentProgram, latents: FloatPointer, needs_setup: bool) -> float:
    """Add each subject's summands to `log_densities`. Those that only the setup passes write are omitted."""
    program.worker.z = as_vector_pointer(latents)
    for tile in range(program.tile_count):
        _run_passes(program, tile, 0, program.forward_start if needs_setup else 0)
        workspace = as_float_pointer(program.worker.workspace)
        start, stop = program.summand_starts[tile], program.summand_starts[tile + 1]
        for i in range(start, stop):  # A node's downward pass adds to its summand.
            workspace[program.summand_addresses[i]] = 0.0
        _run_passes(program, tile, program.forward_start, program.reverse_start)
        for i in range(start, stop):
            program.log_densities[program.summand_subject[i]] += workspace[program.summand_addresses[i]]
    return 0.0


class LatentDensity:
    """Its argument `latents` is z in the kernel's layout, which has padding. It shares the state of `target`."""

    def __init__(self, target: DensityTarget, terms: SubjectTerms) -> None:
        layout = target.density.layout
        (setup, forward, reverse), tile_sizes = layout.latent_passes, layout.allocator.tile_sizes
        tile_offsets = np.cumsum(tile_sizes) - tile_sizes
        if not setup or tile_sizes.sum() * LANE_COUNT > _MAX_WORKSPACE_FLOATS:
            setup, forward, tile_offsets[:] = [], setup + forward, 0
        self.z_indices = terms.z_indices - layout.program.latent_start
        self.subject_count = terms.subject_count
        # The subject of each element of `latents`, or `subject_count` for padding.
        self.latent_subject = np.full(len(target.density.active_latent_mask), terms.subject_count)
        self.latent_subject[self.z_indices] = terms.z_subject
        self._log_densities = np.zeros(terms.subject_count)
        worker, read_plan = target.context.worker.copy(), layout.allocator.build_read_plan(terms.requests)
        worker.set_fields(
            parameters=target.kernel_parameters, parameters_bar=np.zeros(layout.program.parameter_count)
        )
        self.program = LatentProgram(
            passes=setup + forward + reverse,
            forward_start=len(setup),
            reverse_start=len(setup + forward),
            pass_count=len(setup + forward + reverse),
            worker=worker,
            workspace=allocate_aligned_zeros(int((tile_offsets + tile_sizes).max()) * LANE_COUNT),
            tile_count=len(tile_sizes),
            tile_offsets=tile_offsets,
            summand_starts=read_plan.get_array("tile_starts"),
            summand_addresses=read_plan.get_array("source_addresses"),
            summand_subject=terms.summand_subject[read_plan.get_array("output_indices")],
            log_densities=self._log_densities,
        )

    def compute_log_densities(self, latents: FloatArray, *, needs_setup: bool = False) -> FloatArray:
        """Return each subject's term, up to a function of the parameters. It is -inf where a rate overflows.

        After any change of the parameters or the sites, the first evaluation must be this one, with `needs_setup`.
        """
        self._log_densities[:] = 0
        accumulate_latent_terms(self.program, latents, needs_setup)
        return np.where(np.isfinite(self._log_densities), self._log_densities, -np.inf)

    def compute_gradient(self, latents: FloatArray) -> FloatArray:
        gradient = np.empty(len(latents))
        evaluate_latent_gradient(self.program, latents, gradient)
        return gradient
