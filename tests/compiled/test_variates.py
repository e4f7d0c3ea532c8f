import numpy as np
import pytest
from scipy import stats

from longwise.compiled.simd import LANE_COUNT
from longwise.compiled.variates import SimdGenerator, transform_to_counts, transform_to_normals

LARGEST_UNIFORM = 1 - 2.0**-53


@pytest.fixture
def rng():
    """A generator that has drawn enough variates to use its compiled transforms."""
    generator = SimdGenerator(np.random.PCG64(0))
    generator.standard_normal(1_000_000)
    return generator


def test_normals_equal_box_muller_transform():
    uniforms = np.random.default_rng(0).random((500, 2, LANE_COUNT))
    uniforms[0, :, :2] = 0, LARGEST_UNIFORM
    expected = np.sqrt(-2 * np.log1p(-uniforms[:, 0])) * np.exp(2j * np.pi * (uniforms[:, 1] - 0.5))
    transform_to_normals(uniforms, len(uniforms))
    np.testing.assert_allclose(uniforms[:, 0] + 1j * uniforms[:, 1], expected, rtol=1e-14)


def test_counts_equal_poisson_quantiles():
    uniforms, rates = np.random.default_rng(0).random((2, 1000 * LANE_COUNT))
    rates = 32 * rates**3
    uniforms[:4], rates[:4] = [1 - 1e-9, 1e-12] * 2, [31.9, 31.9, 1e-4, 1e-4]
    expected = stats.poisson.ppf(uniforms, rates)
    transform_to_counts(uniforms, rates, 1000)
    assert np.array_equal(uniforms, expected)


def test_search_terminates_at_largest_uniform():
    uniforms, rates = np.full(LANE_COUNT, LARGEST_UNIFORM), np.linspace(0, 31.9, LANE_COUNT)
    transform_to_counts(uniforms, rates, 1)
    assert uniforms[0] == 0
    assert (stats.poisson.pmf(uniforms, rates) > 1e-18).all()
    assert (stats.poisson.sf(uniforms, rates) < 1e-13).all()


def test_every_element_is_standard_normal(rng):
    samples = np.empty((300, 3, 701))
    for sample in samples:
        rng.standard_normal(out=sample)
    assert stats.kstest(samples.ravel(), "norm").pvalue > 1e-4
    assert abs(samples.mean(axis=0)).max() < 5.5 / np.sqrt(len(samples))
    assert stats.kstest(rng.standard_normal((50, 99)).ravel(), "norm").pvalue > 1e-4


def test_counts_are_poisson_at_every_rate(rng):
    rates = np.array([0, 1e-3, 0.7, 9, 31.99, 32, 500, 1e9, 3])
    counts = rng.poisson(np.tile(rates[:, None], 20_001).T)
    assert counts.dtype == np.int64
    quantiles = stats.poisson.cdf(counts, rates) - rng.random(counts.shape) * stats.poisson.pmf(counts, rates)
    assert stats.kstest(quantiles, "uniform").pvalue.min() > 1e-4
    assert rng.poisson(np.full(3001, 31.0)).min() > 0


@pytest.mark.parametrize("rate", [-1.0, np.nan, np.inf, 1e19])
def test_invalid_rate_is_rejected(rng, rate):
    with pytest.raises(ValueError, match="lam"):
        rng.poisson(np.append(rate, np.ones(3000)))


def test_small_workload_has_numpy_stream():
    generator, expected = SimdGenerator(np.random.PCG64(0)), np.random.default_rng(0)
    assert generator.standard_normal() == expected.standard_normal()
    assert np.array_equal(generator.standard_normal((9, 999)), expected.standard_normal((9, 999)))
    assert np.array_equal(generator.poisson(np.ones(9999)), expected.poisson(np.ones(9999)))
