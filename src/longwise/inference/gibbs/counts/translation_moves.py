"""The extra steps that leave every linear predictor unchanged. The likelihood cancels, so each is a normal draw."""

import math

from longwise.compiled.cache import inlined, kernel
from longwise.compiled.random import sample_normal
from longwise.inference.gibbs.algebra import draw_normal
from longwise.inference.gibbs.counts.coefficients import expand_prior
from longwise.inference.gibbs.counts.effects import (
    OVERRELAXATION,
    OVERRELAXATION_NOISE_SD,
    compute_prior_derivatives,
)
from longwise.inference.gibbs.counts.rates import multiply_row
from longwise.inference.gibbs.counts.structs import (
    GibbsCoefficientTranslation,
    GibbsCounts,
    GibbsEffectTranslation,
)
from longwise.inference.gibbs.structs import GibbsBlock, GibbsRun


@kernel
def _add_information(model: GibbsCounts, translation: GibbsCoefficientTranslation, gap_class: int) -> None:
    """Add the information about the coefficients from the innovations of one gap class."""
    block, component_count = model.blocks[translation.block], translation.component_count
    transition = block.transition + gap_class * block.size
    current_moments = translation.moments + 3 * gap_class * component_count * component_count
    cross_moments = current_moments + component_count * component_count
    previous_moments = current_moments + 2 * component_count * component_count
    for k in range(component_count):
        a = translation.component_effect[k]
        information_row = model.coefficients.matrix + translation.component_coefficient[k] * translation.size
        precision = block.precision + (gap_class * block.size + a) * block.size
        for j in range(component_count):
            b, index = translation.component_effect[j], k * component_count + j
            moment = (
                current_moments[index]
                - transition[b] * cross_moments[index]
                - transition[a]
                * (cross_moments[j * component_count + k] - transition[b] * previous_moments[index])
            )
            information_row[translation.component_coefficient[j]] += precision[b] * moment


@kernel
def translate_coefficients(
    run: GibbsRun, model: GibbsCounts, translation: GibbsCoefficientTranslation
) -> None:
    """Draw the coefficients, and translate the effects to cancel their change."""
    coefficients, block, rows = model.coefficients, model.blocks[translation.block], translation.rows
    vector = coefficients.vector
    expand_prior(coefficients, translation.coefficient_indices, translation.size)
    for gap_class in range(block.class_count):
        _add_information(model, translation, gap_class)
    for row in range(rows.count):
        a, level = divmod(translation.slots[row], block.level_count)
        prior_gradient = compute_prior_derivatives(block, level, a)[0]
        for i in range(rows.starts[row], rows.starts[row + 1]):
            vector[rows.columns[i]] += prior_gradient * rows.values[i]
    draw_normal(run.rng, coefficients.matrix, vector, translation.size)
    for k in range(translation.size):
        coefficients.values[translation.coefficient_indices[k]] += vector[k]
    for row in range(rows.count):
        a, level = divmod(translation.slots[row], block.level_count)
        block.values[level * block.size + a] -= multiply_row(rows, row, vector)


@inlined
def _compute_joint_precision(block: GibbsBlock, level: int, a: int, other_level: int, b: int) -> float:
    """Return the effects' joint precision between (level, a) and (other_level, b), at the same or the next level."""
    size, next_class = block.size, block.gap_class[level + 1]
    transition = block.transition + next_class * size
    next_precision = block.precision[(next_class * size + a) * size + b]
    if other_level > level:
        return -transition[a] * next_precision
    return (
        block.precision[(block.gap_class[level] * size + a) * size + b]
        + transition[a] * transition[b] * next_precision
    )


@kernel
def translate_effects(run: GibbsRun, model: GibbsCounts, translation: GibbsEffectTranslation) -> None:
    """Draw each outer effect, and translate the inner effects to cancel its change."""
    outer, inner, rows = model.blocks[translation.outer], model.blocks[translation.inner], translation.rows
    levels, effects, displacements = rows.columns, translation.inner_effects, rows.values
    for row in range(rows.count):
        a, start, stop = translation.outer_effects[row], rows.starts[row], rows.starts[row + 1]
        level = translation.slots[row] - a * outer.level_count
        prior_gradient, curvature = compute_prior_derivatives(outer, level, a)
        for i in range(start, stop):
            inner_gradient, inner_curvature = compute_prior_derivatives(inner, levels[i], effects[i])
            prior_gradient -= displacements[i] * inner_gradient
            curvature += displacements[i] * displacements[i] * inner_curvature
            j = i + 1
            while j < stop and levels[j] <= levels[i] + inner.is_process:
                curvature += (
                    2
                    * displacements[i]
                    * displacements[j]
                    * _compute_joint_precision(inner, levels[i], effects[i], levels[j], effects[j])
                )
                j += 1
        change = (
            OVERRELAXATION_NOISE_SD * sample_normal(run.rng) * math.sqrt(curvature)
            - OVERRELAXATION * prior_gradient
        ) / curvature
        outer.values[level * outer.size + a] += change
        for i in range(start, stop):
            inner.values[levels[i] * inner.size + effects[i]] -= displacements[i] * change
