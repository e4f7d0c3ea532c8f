from itertools import product

import numpy as np
import pytest
from scipy.stats import binom

from longwise.studies.ecdf_bands import EcdfBands


def test_p_values_match_exhaustive_enumeration():
    replicate_count, bin_count = 6, 4
    all_ranks = np.array(list(product(range(bin_count), repeat=replicate_count)))
    points = np.arange(1, bin_count)
    counts_below = (all_ranks[:, :, None] < points).sum(axis=1)
    min_tail_probability = np.minimum(
        binom.cdf(counts_below, replicate_count, points / bin_count),
        binom.sf(counts_below - 1, replicate_count, points / bin_count),
    ).min(axis=1)
    bands = EcdfBands(replicate_count, bin_count)
    for index in np.unique(counts_below, axis=0, return_index=True)[1]:
        assert bands.compute_p_value(all_ranks[index]) == pytest.approx(
            (min_tail_probability <= min_tail_probability[index] * (1 + 1e-9)).mean(), abs=1e-12
        )


def test_uniform_ranks_exit_band_at_nominal_rate():
    bands, level, simulation_count = EcdfBands(200, 100), 0.05, 20_000
    min_counts, max_counts = bands.compute_limits(level)
    ranks = np.random.default_rng(0).integers(100, size=(simulation_count, 200))
    counts = np.array([bands.count_ranks_below(sample) for sample in ranks])
    exits_band = ((counts < min_counts) | (counts > max_counts)).any(axis=1)
    assert exits_band.mean() == pytest.approx(level, abs=4 * np.sqrt(level * (1 - level) / simulation_count))
    assert [bands.compute_p_value(sample) <= level for sample in ranks[:200]] == list(exits_band[:200])


@pytest.mark.parametrize("shape", [(1.4, 1), (0.6, 0.6), (2, 2)], ids=["biased", "too narrow", "too wide"])
def test_nonuniform_ranks_are_detected(shape):
    ranks = (100 * np.random.default_rng(0).beta(*shape, 1000)).astype(int)
    assert EcdfBands(1000, 100).compute_p_value(ranks) < 0.001
