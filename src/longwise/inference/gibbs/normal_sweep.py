"""Cowles's Gibbs sampler, in two blocks: coefficients and effects together, then the covariances."""

import math

from longwise.compiled.cache import CompiledFunction, kernel
from longwise.compiled.memory import FloatPointer, IntPointer, Pointer, Struct
from longwise.compiled.random import sample_normal
from longwise.inference.gibbs.algebra import (
    copy_vector,
    dot,
    draw_normal,
    factorize_cholesky,
    fill_vector,
    solve_lower,
    solve_upper,
)
from longwise.inference.gibbs.covariances import (
    try_rescaling,
    update_moments,
    update_parameters,
    update_precisions,
)
from longwise.inference.gibbs.structs import FIXED, GibbsBlock, GibbsCoefficients, GibbsRun


class GibbsNormal(Struct):
    """y = X alpha + Z b + residual. W is X with y as its last column. Rows are divided by any known sd."""

    coefficients: GibbsCoefficients
    block_count: int
    blocks: Pointer[GibbsBlock]  # of the one group
    level_count: int
    size: int  # the effects of a level, over all blocks
    response_count: int
    residual_blocks: Pointer[GibbsBlock]  # (responses): each variance is a block without values
    observation_count: int
    response_index: IntPointer  # (observations)
    w: FloatPointer  # (observations, columns of W)
    ww: FloatPointer  # (responses, columns, columns)
    zz: FloatPointer  # (levels, responses, size, size)
    wz: FloatPointer  # (levels, responses, columns, size)
    residuals: FloatPointer  # (observations)
    cholesky_factors: FloatPointer  # (levels, size, size): L, with L L' the precision of a level's effects
    whitened: FloatPointer  # (levels, columns, size): W'Z L'^-1, in units of the residual precision


@kernel
def _sum_precision_weighted(
    model: GibbsNormal, response_terms: FloatPointer, size: int, total: FloatPointer
) -> None:
    fill_vector(total, 0.0, size)
    for response_index in range(model.response_count):
        precision = model.residual_blocks[response_index].precision[0]
        terms = response_terms + response_index * size
        for i in range(size):
            total[i] += precision * terms[i]


@kernel
def _eliminate_effects(model: GibbsNormal, level: int) -> None:
    """Integrate one level's effects out of the coefficients' precision and linear term."""
    size, coefficient_count, level_offset = model.size, model.coefficients.size, level * model.response_count
    whitened_size, coefficients = (coefficient_count + 1) * size, model.coefficients
    cholesky_factor = model.cholesky_factors + level * size * size
    whitened = model.whitened + level * whitened_size
    _sum_precision_weighted(model, model.zz + level_offset * size * size, size * size, cholesky_factor)
    _sum_precision_weighted(model, model.wz + level_offset * whitened_size, whitened_size, whitened)
    block_offset = 0
    for i in range(model.block_count):
        block = model.blocks[i]
        for a in range(block.size):
            for b in range(a + 1):
                cholesky_factor[(block_offset + a) * size + block_offset + b] += block.precision[
                    a * block.size + b
                ]
        block_offset += block.size
    factorize_cholesky(cholesky_factor, size)
    for k in range(coefficient_count + 1):
        solve_lower(cholesky_factor, whitened + k * size, size)
    for k in range(coefficient_count):
        coefficients.vector[k] -= dot(whitened + k * size, whitened + coefficient_count * size, size)
        for j in range(k + 1):
            coefficients.matrix[k * coefficient_count + j] -= dot(
                whitened + k * size, whitened + j * size, size
            )


@kernel
def _draw_coefficients(run: GibbsRun, model: GibbsNormal) -> None:
    coefficients, coefficient_count = model.coefficients, model.coefficients.size
    copy_vector(coefficients.precision, coefficients.matrix, coefficient_count * coefficient_count)
    copy_vector(coefficients.linear, coefficients.vector, coefficient_count)
    for response_index in range(model.response_count):
        precision = model.residual_blocks[response_index].precision[0]
        for k in range(coefficient_count):
            row = model.ww + (response_index * (coefficient_count + 1) + k) * (coefficient_count + 1)
            coefficients.vector[k] += precision * row[coefficient_count]
            for j in range(k + 1):
                coefficients.matrix[k * coefficient_count + j] += precision * row[j]
    for level in range(model.level_count):
        _eliminate_effects(model, level)
    draw_normal(run.rng, coefficients.matrix, coefficients.vector, coefficient_count)
    copy_vector(coefficients.vector, coefficients.values, coefficient_count)


@kernel
def _draw_effects(run: GibbsRun, model: GibbsNormal, level: int) -> None:
    size, coefficient_count = model.size, model.coefficients.size
    whitened = model.whitened + level * (coefficient_count + 1) * size
    effects = whitened + coefficient_count * size
    for a in range(size):
        effects[a] += sample_normal(run.rng)
        for k in range(coefficient_count):
            effects[a] -= whitened[k * size + a] * model.coefficients.values[k]
    solve_upper(model.cholesky_factors + level * size * size, effects, size)
    for i in range(model.block_count):
        block = model.blocks[i]
        copy_vector(effects, block.values + level * block.size, block.size)
        effects = effects + block.size


@kernel
def _subtract_effect(model: GibbsNormal, block: GibbsBlock, a: int, multiplier: float) -> None:
    """Subtract `multiplier` times effect `a` from the residuals."""
    for level in range(block.level_count):
        slot, value = a * block.level_count + level, multiplier * block.values[level * block.size + a]
        for i in range(block.starts[slot], block.starts[slot + 1]):
            model.residuals[block.observations[i]] -= block.loadings[i] * value


@kernel
def _draw_residual_variances(run: GibbsRun, model: GibbsNormal) -> None:
    coefficient_count = model.coefficients.size
    for observation in range(model.observation_count):
        row = model.w + observation * (coefficient_count + 1)
        model.residuals[observation] = row[coefficient_count] - dot(
            row, model.coefficients.values, coefficient_count
        )
    for i in range(model.block_count):
        for a in range(model.blocks[i].size):
            _subtract_effect(model, model.blocks[i], a, 1.0)
    for response_index in range(model.response_count):
        model.residual_blocks[response_index].moments[0] = 0.0
    for observation in range(model.observation_count):
        model.residual_blocks[model.response_index[observation]].moments[0] += (
            model.residuals[observation] ** 2
        )
    for response_index in range(model.response_count):
        update_parameters(run, model.residual_blocks[response_index])


@kernel
def _rescale_effect(run: GibbsRun, model: GibbsNormal, block: GibbsBlock, a: int) -> None:
    gradient = curvature = 0.0
    for level in range(block.level_count):
        slot, value = a * block.level_count + level, block.values[level * block.size + a]
        for i in range(block.starts[slot], block.starts[slot + 1]):
            observation, term = block.observations[i], block.loadings[i] * value
            weighted = term * model.residual_blocks[model.response_index[observation]].precision[0]
            gradient += weighted * model.residuals[observation]
            curvature += weighted * term
    log_factor = block.scale_step_sizes[a] * sample_normal(run.rng)
    relative_change = math.expm1(log_factor)
    if try_rescaling(
        run, block, a, log_factor, relative_change * (gradient - relative_change * curvature / 2)
    ):
        _subtract_effect(model, block, a, relative_change / (1 + relative_change))


@CompiledFunction
def sweep_normal(run: GibbsRun, model: GibbsNormal, sweep_count: int) -> float:
    for i in range(model.block_count):
        update_precisions(model.blocks[i], model.blocks[i].covariance)
    for i in range(model.response_count):
        update_precisions(model.residual_blocks[i], model.residual_blocks[i].covariance)
    for _ in range(sweep_count):
        _draw_coefficients(run, model)
        for level in range(model.level_count):
            _draw_effects(run, model, level)
        _draw_residual_variances(run, model)
        for i in range(model.block_count):
            block = model.blocks[i]
            update_moments(block)
            update_parameters(run, block)
            if run.extra_steps and block.prior_kind != FIXED:
                for a in range(block.size):
                    _rescale_effect(run, model, block, a)
    return 0.0
