"""The alternating transitions preserve a known target whose latent blocks are skewed and coupled to the rest."""

import math

import numpy as np
import pytest
from density_checks import build_target, draw_position
from design_helpers import make_design
from scipy.special import digamma, polygamma
from small_studies import assert_means, simulate_growth_data
from uncached import UncachedFunction

from longwise.compiled.memory import FloatPointer, Struct
from longwise.design.priors.resolution import resolve_priors
from longwise.inference.hmc import chain
from longwise.inference.hmc.alternating import AlternatingKernel
from longwise.inference.hmc.blocks import LatentBlocks
from longwise.inference.hmc.kernel import HMCKernel

SHAPE, SLOPE, BLOCK_COUNT = 2.0, 0.35, 4


class SupportBound(Struct):
    upper: float


@UncachedFunction
def _compute_log_density(bound: SupportBound, x: FloatPointer, gradient: FloatPointer) -> float:
    """x0 is standard normal, and exp(xi - SLOPE x0) is gamma for each block i."""
    log_density, gradient[0] = -x[0] * x[0] / 2, -x[0]
    for i in range(1, BLOCK_COUNT + 1):
        residual = x[i] - SLOPE * x[0]
        log_density += SHAPE * residual - math.exp(residual)
        gradient[i] = SHAPE - math.exp(residual)
        gradient[0] -= SLOPE * gradient[i]
    return log_density


@UncachedFunction
def _compute_biased_surrogate(bound: SupportBound, x: FloatPointer, gradient: FloatPointer) -> float:
    """Set a vector field that is not the gradient of any function."""
    gradient[0] = 0.2 - 1.2 * x[0]
    for i in range(1, BLOCK_COUNT + 1):
        gradient[i] = 0.8 * (SHAPE - math.exp(x[i] - SLOPE * x[0])) + 0.2
        gradient[0] -= SLOPE * gradient[i]
    return 5.0


class HierarchicalTarget:
    float32_function, float64_function = _compute_biased_surrogate, _compute_log_density
    coordinate_kinds, active_mask = ("a",), np.ones(BLOCK_COUNT + 1, bool)
    gradient_cost, residual_count, is_adaptive = 10**7, 0, False

    def __init__(self, upper_bound=np.inf):
        self.context = SupportBound(upper=upper_bound)

    def find_latent_blocks(self):
        def compute_log_densities(x):
            residuals = x[1:] - SLOPE * x[0]
            terms = np.where(x[1:] < self.context.upper, SHAPE * residuals - np.exp(residuals), -np.inf)
            return np.append(terms, -(x[0] ** 2) / 2)

        return LatentBlocks(np.roll(np.arange(BLOCK_COUNT + 1), 1), BLOCK_COUNT, compute_log_densities)

    def reparameterize(self, positions, gradients):
        """The coordinates are fixed."""

    def draw_involutions(self, rng, is_exhaustive):
        return []


def make_kernels(target):
    rng = np.random.default_rng(1)
    kernel = HMCKernel(target, rng)
    kernel.scales[2] = 0.6
    kernel.evaluate_density()
    return kernel, AlternatingKernel(kernel, target.find_latent_blocks(), rng)


def assert_target_moments(x):
    mean, residuals = digamma(SHAPE), x[:, 1 : BLOCK_COUNT + 1] - SLOPE * x[:, :1]
    draws = np.hstack([x[:, :1], x[:, :1] ** 2, residuals, (residuals - mean) ** 2, residuals * x[:, :1]])
    assert_means(draws[None], np.r_[0, 1, np.repeat([mean, polygamma(1, SHAPE), 0], BLOCK_COUNT)])


@pytest.mark.parametrize("use_surrogate", [False, True])
def test_transition_preserves_target(use_surrogate):
    """The steps are large, so that both acceptance steps must correct large energy errors."""
    (kernel, alternating_kernel), draws = make_kernels(HierarchicalTarget()), []
    alternating_kernel.angles[:], alternating_kernel.latent_step_size[:] = 2.2, 0.9
    for _ in range(12_000):
        alternating_kernel.run_transition(0.9, use_surrogate=use_surrogate)
        draws.append(kernel.position.copy())
    assert_target_moments(np.array(draws))


def test_block_that_leaves_its_support_is_rejected_alone_as_divergence():
    kernel, alternating_kernel = make_kernels(HierarchicalTarget(upper_bound=1.0))
    divergence_count = moved_count = 0
    for _ in range(200):
        previous = kernel.position.copy()
        if alternating_kernel.run_transition(0.5, use_surrogate=False).diverging:
            divergence_count += 1
            moved_count += (kernel.position != previous)[1 : BLOCK_COUNT + 1].any()
        assert (kernel.position[1:] < 1).all()
    assert 0 < divergence_count < 200
    assert moved_count > divergence_count / 2


def test_restricted_evaluation_skips_other_tiles_and_is_exact_for_its_blocks(monkeypatch):
    monkeypatch.setattr("longwise.inference.density.layout.tiling._TILE_FLOATS", 1)
    design = make_design("count ~ t + (1 | id)", simulate_growth_data(64), family="poisson")
    target = build_target(design, resolve_priors(design, {}))
    blocks, rng = target.find_latent_blocks(), np.random.default_rng(1)
    for block in 0, 40:
        position, (expected, actual) = draw_position(target, rng), np.zeros((2, len(target.active_mask)))
        with blocks.restrict_evaluation(np.arange(blocks.block_count) == block):
            target.evaluate_log_density(position, actual)
            term = blocks.compute_log_densities(position)[block]
        target.evaluate_log_density(position, expected)
        assert term == blocks.compute_log_densities(position)[block]
        assert np.array_equal(actual[blocks.block_index == block], expected[blocks.block_index == block])
        assert np.count_nonzero(actual) < np.count_nonzero(expected) / 2


def test_trajectories_overshoot_by_the_variance_of_the_conditional_means():
    _, alternating_kernel = make_kernels(HierarchicalTarget())
    alternating_kernel.fit_metric(np.array([[4.0]]), np.array([[-0.25], [0.25]]))
    assert np.abs(alternating_kernel.basis) == pytest.approx(0.5)
    assert np.cos(alternating_kernel.angles) == pytest.approx(-0.25)


def test_adapted_chain_samples_target(monkeypatch):
    monkeypatch.setattr(chain, "_MIN_LARGE_DIMENSION", 0)
    monkeypatch.setattr(chain, "_MIN_BLOCK_COUNT", 0)
    hamiltonian_chain = chain.HamiltonianChain(HierarchicalTarget(), np.random.default_rng(3))
    while np.less(*hamiltonian_chain.warm_up_progress):
        hamiltonian_chain.run_warm_up_step()
    assert hamiltonian_chain._tuning.is_alternating
    assert_target_moments(hamiltonian_chain.run_transitions(6000)[0])
