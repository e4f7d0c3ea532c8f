"""Compares the compiled log density with the reference density, and its gradient with finite differences."""

import numpy as np
import reference_density

from longwise.inference.density.model_density import ModelDensity
from longwise.inference.density.target import DensityTarget
from longwise.model.parameters import unflatten_values

FINITE_DIFFERENCE_STEP = 1e-5


def build_target(design, priors, **options):
    target = DensityTarget(ModelDensity(design, priors, **options))
    target.structured_design = design if priors.structured_residuals or target.density.marginal else None
    return target


def _get_model_design(target):
    """The density rewrites a design with a residual structure or compressed rows, and the reference needs the original."""
    return getattr(target, "structured_design", None) or target.density.design


def draw_position(target, rng, scale=0.4):
    position = rng.standard_normal(len(target.active_mask)) * target.active_mask
    position[: len(target.coordinate_kinds)] *= scale
    return position


def evaluate_log_density(target, position):
    return target.evaluate_log_density(position, np.zeros(len(position)))


def adapt_sites(target, rng):
    for _ in range(6):
        target.accumulate_draw(draw_position(target, rng, scale=0.2))
    target.update_sites(is_stationary=True)


def compute_jacobian(function, point, columns, step_size=FINITE_DIFFERENCE_STEP):
    """Return the Jacobian of `function` at `point` in the coordinates `columns`, by central differences."""
    jacobian = np.zeros((len(function(point)), len(columns)))
    for j, column in enumerate(columns):
        step = np.zeros(len(point))
        step[column] = step_size
        jacobian[:, j] = (function(point + step) - function(point - step)) / (2 * step_size)
    return jacobian


def extrapolate_jacobian(function, point, columns):
    """Return the Jacobian by Richardson extrapolation, whose long steps suit a function with large rounding errors."""
    short, long = (compute_jacobian(function, point, columns, step_size) for step_size in (3e-3, 6e-3))
    return (4 * short - long) / 3


class _ReplayGenerator:
    """A mock generator that returns the elements of `noise` in order, or zeros, and counts its draws."""

    def __init__(self, noise=None):
        self.noise, self.draw_count = noise, 0

    def standard_normal(self, shape):
        count = int(np.prod(shape))
        self.draw_count += count
        return (
            np.zeros(shape) if self.noise is None else self.noise[: self.draw_count][-count:].reshape(shape)
        )


def _compute_coordinate_log_prior(target, priors, position):
    """Return the reference log prior plus the coordinates' log Jacobian, and the number of global coordinates."""
    design = _get_model_design(target)

    def compute_quantities(point):
        return reference_density.flatten_free_quantities(
            design, priors, unflatten_values(design, target.compute_reported_values(point))
        )

    global_count = len(compute_quantities(position))
    shifted_latents = position + (np.arange(len(position)) >= global_count)
    assert np.array_equal(compute_quantities(shifted_latents), compute_quantities(position))
    log_jacobian = np.linalg.slogdet(compute_jacobian(compute_quantities, position, range(global_count)))[1]
    values = unflatten_values(design, target.compute_reported_values(position))
    return reference_density.compute_log_prior(design, priors, values) + log_jacobian, global_count


def compute_joint_difference(target, priors, position, rng):
    """Return the compiled log density minus the reference, which must not depend on `position`.

    The normal variates that `compute_effects` draws count as additional coordinates. There may be more
    coordinates than effects, as with correlated residuals; those in the null space of the Jacobian must be
    standard normal.
    """
    design, size = _get_model_design(target), len(position)
    values = unflatten_values(design, target.compute_reported_values(position))
    reference, global_count = _compute_coordinate_log_prior(target, priors, position)
    target.compute_effects(position, counting_rng := _ReplayGenerator())
    noise = rng.standard_normal(counting_rng.draw_count)

    def compute_flat_effects(point):
        effects = target.compute_effects(point[:size], _ReplayGenerator(point[size:]))
        return np.concatenate([np.empty(0), *(group_effects.ravel() for group_effects in effects.values())])

    extended_position = np.append(position, noise)
    columns = np.flatnonzero(np.append(target.active_mask, np.ones(len(noise))))[global_count:]
    basis, r_factor = np.linalg.qr(compute_jacobian(compute_flat_effects, extended_position, columns).T)
    null_space_part = extended_position[columns] - basis @ (basis.T @ extended_position[columns])
    reference += np.log(np.abs(np.diag(r_factor))).sum() - null_space_part @ null_space_part / 2

    effects = target.compute_effects(position, _ReplayGenerator(noise))
    reference += reference_density.compute_effects_log_density(design, values, effects)
    reference += reference_density.compute_log_likelihood(design, values, effects)
    return evaluate_log_density(target, position) - noise @ noise / 2 - reference


def compute_marginal_difference(target, priors, position):
    """Return the compiled log density minus the reference's marginal one, for Gaussian outcomes."""
    design = _get_model_design(target)
    reference = reference_density.compute_log_marginal_likelihood(
        design, unflatten_values(design, target.compute_reported_values(position))
    )
    return (
        evaluate_log_density(target, position)
        - reference
        - _compute_coordinate_log_prior(target, priors, position)[0]
    )


def assert_constant(differences):
    """The tolerance allows for finite-difference Jacobians, which are accurate to about seven digits."""
    assert np.isfinite(differences).all()
    assert np.ptp(differences) < 1e-5, differences


def assert_gradient_equals_differences(
    target, position, rng, max_latent_count=150, differentiate=compute_jacobian
):
    """Check every global coordinate, a sample of the latent ones, and one random direction."""
    gradient = np.zeros(len(position))
    log_density = target.evaluate_log_density(position, gradient)
    assert np.isfinite(log_density)
    assert not gradient[~target.active_mask].any()
    dense_count, active_indices = len(target.coordinate_kinds), np.flatnonzero(target.active_mask)
    columns = np.append(
        active_indices[:dense_count], rng.permutation(active_indices[dense_count:])[:max_latent_count]
    )
    tolerance = {"rtol": 1e-6, "atol": 1e-6 + 1e-9 * abs(log_density)}
    differences = differentiate(
        lambda point: np.array([evaluate_log_density(target, point)]), position, columns
    )[0]
    np.testing.assert_allclose(gradient[columns], differences, **tolerance)
    direction = rng.standard_normal(len(position)) * target.active_mask / np.sqrt(len(active_indices))
    directional_derivative = differentiate(
        lambda step: np.array([evaluate_log_density(target, position + step * direction)]), np.zeros(1), [0]
    )
    np.testing.assert_allclose(gradient @ direction, directional_derivative[0, 0], **tolerance)


def assert_float32_gradient_is_close(target, position):
    """float32 has seven significant digits, of which these models' sums of large terms lose up to three."""
    float64_gradient, float32_gradient = np.zeros((2, len(position)))
    worker, log_densities = target.context.worker, []
    for function, gradient in (
        (target.float64_function, float64_gradient),
        (target.float32_function, float32_gradient),
    ):
        # All bits set is NaN in both precisions, which exposes any read of unwritten memory.
        for name in "workspace", "scratch":
            worker.get_array(name).view(np.int64)[:] = -1
        log_densities.append(function(target.context, position, gradient))
    assert np.isfinite(log_densities).all()
    assert not float32_gradient[~target.active_mask].any()
    assert np.linalg.norm(float32_gradient - float64_gradient) < 1e-4 * np.linalg.norm(float64_gradient)


def assert_blocks_partition_density(target, position, rng):
    """The blocks' terms sum to the log density, and each depends on the coordinates of no other block."""
    blocks = target.find_latent_blocks()
    if blocks is None:
        return
    is_latent = target.active_mask & (np.arange(len(position)) >= len(target.coordinate_kinds))
    assert np.array_equal(blocks.block_index < blocks.block_count, is_latent)
    terms = blocks.compute_log_densities(position)
    np.testing.assert_allclose(terms.sum(), evaluate_log_density(target, position), rtol=1e-12, atol=1e-9)
    is_moved = np.append(rng.random(blocks.block_count) < 0.5, False)
    moved_position = np.where(is_moved[blocks.block_index], draw_position(target, rng), position)
    # Some kernels iterate or branch for a whole SIMD vector, so other blocks affect the rounding.
    np.testing.assert_allclose(
        blocks.compute_log_densities(moved_position)[~is_moved], terms[~is_moved], rtol=1e-12
    )


def assert_equals_reference(design, priors, rng, **options):
    """Check the log density and gradient with initial and with adapted sites. The constant must be the same."""
    target, differences = build_target(design, priors, **options), []
    for is_adapted in False, True:
        if is_adapted and target.is_adaptive:
            adapt_sites(target, rng)
        position = draw_position(target, rng)
        assert_float32_gradient_is_close(target, position)
        assert_gradient_equals_differences(target, position, rng)
        assert_blocks_partition_density(target, position, rng)
        differences.append(compute_joint_difference(target, priors, position, rng))
    assert_constant(differences)
    if target.density.is_collapsed and not target.density.tree.crossed:
        assert_constant(
            [compute_marginal_difference(target, priors, draw_position(target, rng)) for _ in range(2)]
        )
    return target
