import numpy as np
import pytest
from arviz_stats.base import array_stats

from longwise.inference.diagnostics import compute_diagnostics
from longwise.inference.samples import check_convergence, discount_weakly_identified_sds


def simulate_draws(chain_count, draw_count):
    """Return quantities that are independent, autocorrelated, antithetic, heavy-tailed, tied, unmixed in location,
    unmixed in scale, and nonstationary.
    """
    rng = np.random.default_rng([chain_count, draw_count])
    draws = rng.standard_normal((chain_count, draw_count, 8))
    for t in range(1, draw_count):
        draws[:, t, 1:3] += np.array([0.95, -0.6]) * draws[:, t - 1, 1:3]
        draws[:, t, 4] = np.where(rng.random(chain_count) < 0.4, draws[:, t - 1, 4], draws[:, t, 4])
    draws[..., 3] = rng.standard_cauchy((chain_count, draw_count))
    draws[0, :, 5] += 1
    draws[0, :, 6] *= 3
    draws[..., 7] += np.linspace(0, 2, draw_count)
    return draws


@pytest.mark.parametrize(("chain_count", "draw_count"), [(4, 500), (4, 251), (2, 40), (3, 9)])
def test_diagnostics_equal_arviz(chain_count, draw_count):
    draws, axes = simulate_draws(chain_count, draw_count), {"chain_axis": 0, "draw_axis": 1}
    diagnostics = compute_diagnostics(draws)
    np.testing.assert_allclose(diagnostics.r_hat, array_stats.rhat(draws, **axes), rtol=1e-9)
    np.testing.assert_allclose(diagnostics.ess_bulk, array_stats.ess(draws, method="bulk", **axes), rtol=1e-9)
    expected_tail_ess = array_stats.ess(draws, method="tail", prob=(0.05, 0.95), **axes)
    np.testing.assert_allclose(diagnostics.ess_tail, expected_tail_ess, rtol=1e-9)
    np.testing.assert_allclose(diagnostics.mcse, array_stats.mcse(draws, method="mean", **axes), rtol=1e-9)


def test_split_r_hat_is_defined_for_one_chain():
    r_hat = compute_diagnostics(simulate_draws(1, 1000)).r_hat
    assert r_hat[0] < 1.01 < 1.1 < r_hat[7]


def test_diagnostics_are_independent_of_batching():
    draws = np.random.default_rng(0).standard_normal((2, 30, 600))
    np.testing.assert_allclose(
        np.array(compute_diagnostics(draws))[:, -3:], compute_diagnostics(draws[..., -3:])
    )


def test_constant_or_short_chains_give_nan():
    assert np.isnan(compute_diagnostics(np.ones((4, 100, 1)))).all()
    assert np.isnan(compute_diagnostics(simulate_draws(4, 3))).all()


def test_nan_draw_fails_convergence_check():
    draws = np.random.default_rng(0).standard_normal((4, 1000, 2))
    draws[0, 5, 1] = np.nan
    assert check_convergence(compute_diagnostics(draws)).tolist() == [True, False]


def test_sd_that_reaches_zero_needs_twice_the_effective_draws():
    near_zero, away_from_zero = np.abs(np.random.default_rng(0).normal([0, 5], size=(4, 500, 2))).transpose(
        2, 0, 1
    )
    draws = np.stack([near_zero, away_from_zero, near_zero], axis=-1)
    diagnostics = compute_diagnostics(draws)
    discounted = discount_weakly_identified_sds(diagnostics, draws, np.array([True, True, False]))
    assert (discounted.ess_bulk / diagnostics.ess_bulk).tolist() == [0.5, 1, 1]
    assert (discounted.ess_tail / diagnostics.ess_tail).tolist() == [0.5, 1, 1]
