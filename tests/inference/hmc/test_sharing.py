"""Chains share an adaptation only within one mode, and the metric of a Gaussian posterior is exact."""

import math

import numpy as np
from uncached import UncachedFunction

from longwise.compiled.memory import FloatPointer, Struct
from longwise.inference.diagnostics import compute_diagnostics
from longwise.inference.hmc.chain import HamiltonianChain
from longwise.inference.hmc.fisher import estimate_fisher_covariance

MODE_SD = 0.02


class ModeLocation(Struct):
    distance: float


@UncachedFunction
def _compute_log_density(location: ModeLocation, x: FloatPointer, gradient: FloatPointer) -> float:
    """x0 has modes at -distance and distance, and x1 is standard normal."""
    residual = (math.fabs(x[0]) - location.distance) / MODE_SD
    gradient[0], gradient[1] = -residual / MODE_SD * (1.0 if x[0] > 0 else -1.0), -x[1]
    return -(residual * residual + x[1] * x[1]) / 2


class BimodalTarget:
    float64_function = _compute_log_density
    coordinate_kinds, active_mask = ("a", "b"), np.array([True, True])
    gradient_cost, residual_count, is_adaptive = 100, 0, False

    def __init__(self, distance):
        self.context = ModeLocation(distance=distance)

    def reparameterize(self, positions, gradients):
        """The coordinates are fixed."""

    def draw_involutions(self, rng, is_exhaustive):
        return []

    def get_state(self):
        return {}

    def restore_state(self, state):
        """There is no adapted state."""


def run_chains(distance, chain_count=12):
    """Return the draws, (chains, draws, 2), and whether each chain copied the first one's adaptation."""
    chains = [HamiltonianChain(BimodalTarget(distance), np.random.default_rng(i)) for i in range(chain_count)]
    for chain in chains:
        if chain is not chains[0]:
            chain.follow_leader(chains[0])
        while np.less(*chain.warm_up_progress):
            chain.run_warm_up_step()
    draws = [chain.run_transitions(128)[0][:, :2] for chain in chains]
    return np.array(draws), np.array([chain._warm_up.is_follower for chain in chains])


def test_chains_in_another_mode_adapt_alone_and_raise_r_hat():
    draws, is_follower = run_chains(distance=2.0)
    is_in_first_mode = np.sign(draws[:, 0, 0]) == np.sign(draws[0, 0, 0])
    assert not is_in_first_mode.all()
    assert np.array_equal(is_follower[1:], is_in_first_mode[1:])
    assert compute_diagnostics(draws).r_hat[0] > 1.2


def test_followers_start_from_independent_draws():
    draws, is_follower = run_chains(distance=0.0, chain_count=101)
    assert is_follower[1:].all()
    first_draws = draws[1:, 0] / [MODE_SD, 1]
    assert np.abs(first_draws.mean(axis=0)).max() < 4 / np.sqrt(100)
    assert np.abs(first_draws.var(axis=0) - 1).max() < 4 * np.sqrt(2 / 100)


def test_fisher_covariance_of_a_gaussian_is_exact():
    rng = np.random.default_rng(1)
    factor = rng.normal(size=(6, 6))
    covariance, positions = factor @ factor.T, 3 + rng.normal(size=(4, 6))
    hessian = np.linalg.inv(covariance)
    assert np.allclose(estimate_fisher_covariance(hessian, positions, -positions @ hessian), covariance)
    # With many draws, an inaccurate Hessian has little weight.
    positions = rng.normal(size=(100_000, 6)) @ factor.T
    estimate = estimate_fisher_covariance(3 * hessian, positions, -positions @ hessian)
    assert np.allclose(estimate, covariance, rtol=1e-3)
