"""Allocates the buffers in which one thread runs a density's passes."""

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.memory import allocate_aligned_zeros
from longwise.compiled.simd import LANE_COUNT
from longwise.families.buffers import LikelihoodBuffers
from longwise.inference.density.kernel.structs import KernelProgram, KernelWorker
from longwise.inference.density.layout.program import KernelLayout
from longwise.inference.density.marginal.likelihood import MarginalLikelihood


def _allocate_vectors(count: int) -> FloatArray:
    return allocate_aligned_zeros(count * LANE_COUNT)


def allocate_marginal_worker(marginal: MarginalLikelihood) -> KernelWorker:
    """Return a worker that can run `marginal.program` only."""
    return KernelWorker(
        workspace=_allocate_vectors(0),
        scratch=_allocate_vectors(marginal.scratch_size),
        lanewise_parameters_bar=_allocate_vectors(marginal.lanewise_parameter_count),
    )


def allocate_tree_worker(
    layout: KernelLayout, marginal: MarginalLikelihood | None, sites: FloatArray
) -> KernelWorker:
    """Return a worker that can run both `layout.program` and `marginal.program`."""
    lanewise_count = max(
        layout.program.lanewise_parameter_count, marginal.lanewise_parameter_count if marginal else 0
    )
    return KernelWorker(
        workspace=_allocate_vectors(int(layout.allocator.tile_sizes.max(initial=0))),
        scratch=_allocate_vectors(max(layout.scratch_size, marginal.scratch_size if marginal else 0)),
        lanewise_parameters_bar=_allocate_vectors(lanewise_count),
        likelihood_buffers=LikelihoodBuffers(
            **{
                name: _allocate_vectors(layout.likelihood_buffer_size)
                for name in ("eta", "log_density", "gradient")
            }
        ),
        sites=sites,
    )


def allocate_chunk_results(*programs: KernelProgram) -> FloatArray:
    """Return an array that can hold each chunk's gradient and log density, for any of `programs`."""
    return np.zeros(max(program.chunk_count * (program.parameter_count + 1) for program in programs))
