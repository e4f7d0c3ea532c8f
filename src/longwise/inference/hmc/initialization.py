"""Finds the typical set, by optimising the dense coordinates while the latent ones are fixed."""

import numpy as np

from longwise.arrays import FloatArray
from longwise.errors import ModelError
from longwise.inference.hmc.kernel import HMCKernel

# A displacement, the decrease of the gradient over it, and their inner product.
type _CurvaturePair = tuple[FloatArray, FloatArray, float]

_MAX_INITIALIZATIONS, _INITIAL_SD = 50, 0.3
_LBFGS_HISTORY_SIZE, _MAX_HALVINGS, _MAX_LBFGS_STEP = 12, 30, 1.0
_MAX_LOG_DENSITY_DROP, _MAX_LATENT_GRADIENT, _INITIAL_LATENT_STEP = 1000.0, 10.0, 0.25
_SEGMENT_POINT_COUNT, _MAX_VALLEY_DEPTH = 7, 0.1


def initialize_position(kernel: HMCKernel) -> None:
    for _ in range(_MAX_INITIALIZATIONS):
        kernel.sample_standard_normal(kernel.position)
        kernel.position[: kernel.dense_size] *= _INITIAL_SD
        if np.isfinite(kernel.evaluate_density()) and np.isfinite(kernel.gradient).all():
            return
    raise ModelError(
        f"The log density or its gradient is not finite at any of {_MAX_INITIALIZATIONS} initial values. "
        "Check the model's priors and offsets."
    )


def find_laplace_mode(kernel: HMCKernel) -> FloatArray:
    """Return a local maximum of the dense coordinates with the latent ones at 0, starting from the position.

    If there are latent coordinates, the position is restored, since other values of them may overflow at that mode.
    """
    initial_position = kernel.position.copy()
    kernel.position[kernel.dense_size :] = 0
    maximize_lbfgs(kernel, 200)
    mode = kernel.position[: kernel.dense_size].copy()
    if initial_position[kernel.dense_size :].any():
        kernel.position[:] = initial_position
        kernel.evaluate_density()
    return mode


def is_same_mode(kernel: HMCKernel, first: FloatArray, second: FloatArray) -> bool:
    """Return whether the log density has no local minimum on the segment between two `find_laplace_mode` results."""
    initial_position, log_densities = kernel.position.copy(), []
    kernel.position[:] = 0
    for fraction in np.linspace(0, 1, _SEGMENT_POINT_COUNT):
        kernel.position[: kernel.dense_size] = first + fraction * (second - first)
        log_densities.append(kernel.evaluate_density())
    kernel.position[:] = initial_position
    kernel.evaluate_density()
    # L-BFGS has a loose tolerance, so the two ends may differ by a little.
    is_level = abs(log_densities[0] - log_densities[-1]) < 1 + kernel.dense_size / 10
    return bool(
        is_level and np.min(log_densities) > min(log_densities[0], log_densities[-1]) - _MAX_VALLEY_DEPTH
    )


def resample_latents(kernel: HMCKernel) -> None:
    dense_position, log_density = kernel.position[: kernel.dense_size].copy(), kernel.evaluate_density()
    kernel.sample_standard_normal(kernel.position)
    kernel.position[: kernel.dense_size] = dense_position
    shrink_latents(kernel, log_density)


def disperse_position(kernel: HMCKernel, rng: np.random.Generator) -> None:
    """Add noise with the metric's covariance, so that chains which found the same mode start apart."""
    mode, mode_log_density = kernel.position[: kernel.dense_size].copy(), kernel.evaluate_density()
    displacement = kernel.cholesky_factor @ rng.standard_normal(kernel.dense_size)
    for shrinkage in 1, 0.5, 0.25, 0:
        kernel.position[: kernel.dense_size] = mode + shrinkage * displacement
        if kernel.evaluate_density() > mode_log_density - 3 * kernel.dense_size - 5:
            return


def shrink_latents(kernel: HMCKernel, previous_log_density: float) -> None:
    """Halve the latent coordinates until the log density recovers from a site update.

    The update changes their whitening, so the same values can have gradients too large for any step size. Halving
    stops once the log density exceeds `previous_log_density - _MAX_LOG_DENSITY_DROP - len(kernel.position)`.
    """
    min_log_density = previous_log_density - _MAX_LOG_DENSITY_DROP - len(kernel.position)
    for _ in range(_MAX_HALVINGS):
        if kernel.evaluate_density() > min_log_density:
            break
        kernel.position[kernel.dense_size :] /= 2
    _reduce_large_gradients(kernel)


def _reduce_large_gradients(kernel: HMCKernel) -> None:
    """Take ascent steps in the latent coordinates whose absolute gradient exceeds `_MAX_LATENT_GRADIENT`.

    One such subject barely changes the log density of thousands, but would limit the step size for all.
    """
    position, gradient = kernel.position[kernel.dense_size :], kernel.gradient[kernel.dense_size :]
    log_density, step_size = kernel.evaluate_density(), _INITIAL_LATENT_STEP
    for _ in range(_MAX_HALVINGS):
        displacement = step_size * np.sign(gradient) * (np.abs(gradient) > _MAX_LATENT_GRADIENT)
        if not displacement.any():
            return
        position += displacement
        if not kernel.evaluate_density() > log_density:
            position -= displacement
            step_size /= 2
        log_density = kernel.evaluate_density()


def maximize_lbfgs(kernel: HMCKernel, max_iterations: int) -> None:
    """Run L-BFGS with a backtracking line search, to a loose tolerance. `scipy.optimize` is slow to import."""
    position, gradient = kernel.position[: kernel.dense_size], kernel.gradient[: kernel.dense_size]
    log_density, history = kernel.evaluate_density(), list[_CurvaturePair]()
    for _ in range(max_iterations if kernel.dense_size else 0):
        previous_position, previous_gradient = position.copy(), gradient.copy()
        direction = _compute_lbfgs_direction(previous_gradient, history[-_LBFGS_HISTORY_SIZE:])
        direction *= min(1, _MAX_LBFGS_STEP / max(np.abs(direction).max(), 1e-300))
        for halving_count in range(_MAX_HALVINGS):
            position[:] = previous_position + direction / 2**halving_count
            improvement = kernel.evaluate_density() - log_density
            if 0 <= improvement < np.inf and np.isfinite(gradient).all():
                break
        else:
            position[:] = previous_position
            kernel.evaluate_density()
            return
        log_density += improvement
        displacement, gradient_change = position - previous_position, previous_gradient - gradient
        if (curvature := float(displacement.dot(gradient_change))) > 0:
            history.append((displacement, gradient_change, curvature))
        if improvement < 1e-3 * kernel.dense_size and not halving_count and len(history) > 3:
            return


def _compute_lbfgs_direction(gradient: FloatArray, history: list[_CurvaturePair]) -> FloatArray:
    """Apply the two-loop recursion to `gradient`."""
    direction, weights = gradient.copy(), []
    for displacement, gradient_change, curvature in reversed(history):
        weights.append(float(displacement.dot(direction)) / curvature)
        direction -= weights[-1] * gradient_change
    if history:
        _, gradient_change, curvature = history[-1]
        direction *= curvature / gradient_change.dot(gradient_change)
    for (displacement, gradient_change, curvature), weight in zip(history, reversed(weights), strict=True):
        direction += (weight - float(gradient_change.dot(direction)) / curvature) * displacement
    return direction
