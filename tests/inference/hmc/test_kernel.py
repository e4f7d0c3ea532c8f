"""The HMC transitions preserve a known target that is far from Gaussian."""

import math

import numpy as np
import pytest
from scipy.special import digamma, polygamma
from small_studies import assert_means
from uncached import UncachedFunction

from longwise.compiled.memory import FloatPointer, Struct
from longwise.inference.hmc.chain import HamiltonianChain
from longwise.inference.hmc.kernel import HMCKernel

SHAPE = 2.0


class SupportBound(Struct):
    upper: float


@UncachedFunction
def _compute_log_density(bound: SupportBound, x: FloatPointer, gradient: FloatPointer) -> float:
    """exp(x0) and exp(x4) are gamma; x1 - x0 and x2 - x0^2 / 4 are standard normal; x3 is padding."""
    linear_residual, quadratic_residual = x[1] - x[0], x[2] - x[0] * x[0] / 4
    gradient[0] = SHAPE - math.exp(x[0]) + linear_residual + quadratic_residual * x[0] / 2
    gradient[1], gradient[2], gradient[4] = -linear_residual, -quadratic_residual, SHAPE - math.exp(x[4])
    log_density = (
        SHAPE * (x[0] + x[4])
        - math.exp(x[0])
        - math.exp(x[4])
        - (linear_residual * linear_residual + quadratic_residual * quadratic_residual) / 2
    )
    return log_density if x[1] < bound.upper else math.nan


@UncachedFunction
def _compute_biased_surrogate(bound: SupportBound, x: FloatPointer, gradient: FloatPointer) -> float:
    """Set a vector field that is not the gradient of any function."""
    gradient[0], gradient[1], gradient[2], gradient[4] = 0.7 - x[0], x[0] - x[1], 0.3 * x[1] - x[2], 1 - x[4]
    return 5.0


class SkewedTarget:
    float32_function = _compute_biased_surrogate
    float64_function = _compute_log_density
    coordinate_kinds = ("a", "b")
    gradient_cost = 10**7
    residual_count = 0
    is_adaptive = False
    active_mask = np.array([True, True, True, False, True])

    def __init__(self, upper_bound=np.inf):
        self.context = SupportBound(upper=upper_bound)

    def reparameterize(self, sample_positions, gradients):
        """The coordinates are fixed."""

    def find_latent_blocks(self):
        return None

    def draw_involutions(self, rng, is_exhaustive):
        return []


def assert_target_moments(x):
    mean, variance = digamma(SHAPE), polygamma(1, SHAPE)
    assert not x[..., 3].any()
    gammas, normals = x[..., [0, 4]], np.stack([x[..., 1] - x[..., 0], x[..., 2] - x[..., 0] ** 2 / 4], -1)
    draws = np.concatenate([gammas, (gammas - mean) ** 2, np.exp(gammas), normals, normals**2], -1)
    assert_means(draws, np.repeat([mean, variance, SHAPE, 0, 1], 2))


def make_kernel(target=None):
    kernel = HMCKernel(target or SkewedTarget(), np.random.default_rng(1))
    kernel.scales[4] = 0.7
    kernel.cholesky_factor[:] = [[0.8, 0], [0.6, 1.1]]
    kernel.evaluate_density()
    return kernel


def sample_positions(kernel, run_transition, draw_count):
    return np.array([(run_transition(), kernel.position[:5].copy())[1] for _ in range(draw_count)])[None]


@pytest.mark.parametrize("algorithm", ["static", "surrogate", "subdivided surrogate", "nuts"])
def test_transition_preserves_target(algorithm):
    """The step size is large, so that the acceptance step must correct large energy errors."""
    kernel, rng = make_kernel(), np.random.default_rng(2)

    def run_transition():
        step_size = 0.55 * rng.uniform(0.6, 1.2)
        step_count = 0 if algorithm == "nuts" else int(rng.integers(1, 7))
        return kernel.run_transition(
            step_count,
            step_size,
            use_surrogate="surrogate" in algorithm,
            allow_subdivision="subdivided" in algorithm,
        )

    assert_target_moments(sample_positions(kernel, run_transition, 40_000))


@pytest.mark.parametrize("step_count", [0, 2, 3])
def test_subdivided_steps_preserve_target(step_count):
    """At this step size, undivided leapfrog steps are unstable over much of the target."""
    kernel, infos = make_kernel(), []

    def run_transition():
        infos.append(kernel.run_transition(step_count, 1.1 if step_count else 1.5, allow_subdivision=True))

    assert_target_moments(sample_positions(kernel, run_transition, 60_000))
    assert not any(info.diverging for info in infos)


def test_energy_error_is_quadratic_in_step_size():
    def compute_energy_error(step_count):
        kernel = make_kernel()
        momentum = np.random.default_rng(1).standard_normal(len(kernel.position))[[0, 1, 2, 4]]
        initial_energy = momentum @ momentum / 2 - kernel.evaluate_density()
        return kernel.run_transition(step_count, 1 / step_count).energy - initial_energy

    assert compute_energy_error(64) / compute_energy_error(128) == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize("algorithm", ["static", "nuts"])
def test_nan_log_density_is_rejected_as_divergence(algorithm):
    kernel, infos = make_kernel(SkewedTarget(upper_bound=1.0)), []

    def run_transition():
        infos.append(kernel.run_transition(5 if algorithm == "static" else 0, 0.3))

    assert (sample_positions(kernel, run_transition, 500)[..., 1] < 1).all()
    assert 0 < sum(info.diverging for info in infos) < len(infos)


@pytest.mark.parametrize("surrogate", ["biased", "nan"])
def test_inaccurate_surrogate_gradient_is_not_used(surrogate, monkeypatch):
    monkeypatch.setattr("longwise.inference.hmc.chain._MIN_LARGE_DIMENSION", 0)
    target = SkewedTarget()
    if surrogate == "nan":  # with the correct gradient
        target.float32_function = lambda *arguments: _compute_log_density(*arguments) * math.nan
    chain = HamiltonianChain(target, np.random.default_rng(3))
    while chain.warm_up_progress[0] < chain.warm_up_progress[1]:
        chain.run_warm_up_step()
        assert not chain._tuning.use_surrogate


def test_adapted_chain_samples_target():
    chain = HamiltonianChain(SkewedTarget(), np.random.default_rng(3))
    while chain.warm_up_progress[0] < chain.warm_up_progress[1]:
        chain.run_warm_up_step()
    assert_target_moments(sample_positions(chain.kernel, lambda: chain.run_transitions(1), 10_000))
