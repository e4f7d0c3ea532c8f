"""The Gaussian log likelihood of series with a residual covariance V, and its gradient.

Each SIMD lane has one V, and `replicate_count` residual vectors r whose outer products sum to those of the
lane's `count` series. With Q = inv(V) and a = Q r,

    log likelihood = -(count log det V + sum r'a) / 2,    its gradient in V = (sum a a' - count Q) / 2.
"""

from longwise.compiled.cache import CompiledFunction, inlined
from longwise.compiled.elementary import log
from longwise.compiled.matrices import (
    GATHER_INDICES_SIZE,
    as_matrix,
    dot,
    gather_indexed,
    scatter_add_indexed,
)
from longwise.compiled.memory import IntPointer, Pointer, Struct, VectorPointer
from longwise.compiled.simd import SimdVector, reduce_sum, splat, sqrt, widen
from longwise.inference.density.kernel.structs import KernelWorker


class PatternBlock(Struct):
    """`LANE_COUNT` patterns of observed visits, padded to `size` visits."""

    size: int
    replicate_count: int
    entry_indices: IntPointer  # gather indices of the lower triangle of V, by rows
    term_starts: IntPointer  # (size + 1,): the terms of each visit's linear predictor
    term_coefficients: IntPointer  # each term's index among the kernel's parameters
    # The count. Then, for each replicate, `size` values of y minus the offset, and a covariate for each term.
    data: VectorPointer
    # Crossed effects, such as those of sites, each of which shifts all of a series' visits equally.
    effect_count: int
    effect_indices: IntPointer  # gather indices among the kernel's parameters, by replicate and effect
    effect_loadings: VectorPointer  # by replicate and effect
    visit_mask: VectorPointer  # (size,): 0 for padding, and otherwise 1


class PatternLikelihood(Struct):
    blocks: Pointer[PatternBlock]
    block_count: int
    entry_offset: int  # of the covariance entries, among the kernel's parameters


def compute_scratch_size(size: int) -> int:
    return 3 * size * size + 2 * size


@inlined
def _invert_covariance(block: PatternBlock, worker: KernelWorker, entry_offset: int) -> SimdVector:
    """Write Q to the first matrix of the scratch memory, and return -log det V / 2."""
    size, entries, entry_indices = block.size, worker.parameters + entry_offset, block.entry_indices
    factor, inverse = as_matrix(worker.scratch, size), as_matrix(worker.scratch + size * size, size)
    log_root_determinant = widen(splat(0.0))
    for i in range(size):
        for j in range(i + 1):
            factor[i, j] = gather_indexed(
                entries, entry_indices + (i * (i + 1) // 2 + j) * GATHER_INDICES_SIZE
            )
    for j in range(size):
        inverse[j, j] = 1.0 / sqrt(factor[j, j] - dot(factor[j], factor[j], 0, j))
        log_root_determinant += widen(log(inverse[j, j]))
        for i in range(j + 1, size):
            factor[i, j] = (factor[i, j] - dot(factor[i], factor[j], 0, j)) * inverse[j, j]
    # `inverse` holds the transposed inverse of the Cholesky factor.
    for i in range(size):
        for j in range(i):
            inverse[j, i] = -dot(factor[i], inverse[j], j, i) * inverse[i, i]
    for i in range(size):
        for j in range(i + 1):
            factor[i, j] = factor[j, i] = dot(inverse[i], inverse[j], i, size)
    return log_root_determinant


@CompiledFunction
def add_pattern_likelihood(likelihood: PatternLikelihood, worker: KernelWorker, tile: int) -> float:
    """Return the log likelihood and accumulate its gradient, as one pass over the first tile."""
    log_likelihood, parameters = widen(splat(0.0)), worker.parameters
    for block_index in range(likelihood.block_count if tile == 0 else 0):
        block = likelihood.blocks[block_index]
        size, count, starts, coefficients = (
            block.size,
            block.data[0],
            block.term_starts,
            block.term_coefficients,
        )
        log_likelihood += widen(count) * _invert_covariance(block, worker, likelihood.entry_offset)
        precision = as_matrix(worker.scratch, size)
        covariance_bar = as_matrix(worker.scratch + 2 * size * size, size)
        residuals = worker.scratch + 3 * size * size
        weighted = residuals + size
        for i in range(size):
            for j in range(i + 1):
                covariance_bar[i, j] = -count * precision[i, j]
        for replicate in range(block.replicate_count):
            y = block.data + (1 + replicate * (size + starts[size]))
            covariates = y + size
            effects = range(replicate * block.effect_count, (replicate + 1) * block.effect_count)
            residuals[0] = 0.0
            for effect in effects:
                effect_values = gather_indexed(
                    parameters, block.effect_indices + effect * GATHER_INDICES_SIZE
                )
                residuals[0] += block.effect_loadings[effect] * effect_values
            shift = residuals[0]
            for i in range(size):
                residual = y[i] - block.visit_mask[i] * shift
                for term in range(starts[i], starts[i + 1]):
                    residual -= covariates[term] * parameters[coefficients[term]]
                residuals[i] = residual
            for i in range(size):
                weighted[i] = value = dot(precision[i], residuals, 0, size)
                for term in range(starts[i], starts[i + 1]):
                    worker.lanewise_parameters_bar[coefficients[term]] += widen(covariates[term] * value)
                for j in range(i + 1):
                    covariance_bar[i, j] += value * weighted[j]
            for effect in effects:
                scatter_add_indexed(
                    worker.parameters_bar,
                    block.effect_indices + effect * GATHER_INDICES_SIZE,
                    block.effect_loadings[effect] * dot(block.visit_mask, weighted, 0, size),
                )
            log_likelihood -= 0.5 * widen(dot(residuals, weighted, 0, size))
        entries_bar = worker.parameters_bar + likelihood.entry_offset
        for i in range(size):
            covariance_bar[i, i] = 0.5 * covariance_bar[i, i]
            for j in range(i + 1):
                indices = block.entry_indices + (i * (i + 1) // 2 + j) * GATHER_INDICES_SIZE
                scatter_add_indexed(entries_bar, indices, covariance_bar[i, j])
    return reduce_sum(log_likelihood)
