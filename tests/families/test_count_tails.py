"""A count's tails agree with SciPy on both sides of the switch from the finite sum to the continued fraction."""

from itertools import product

import numpy as np
import pytest
from scipy import special, stats

from longwise.families import FAMILIES


@pytest.mark.parametrize("shape", [None, 0.01, 3.0, 1e4])
def test_tails_and_gradients_equal_sums_of_scipy_probabilities(shape):
    """Each call has one observation, so that no other lane decides which method is used."""
    family = FAMILIES["negative_binomial" if shape else "poisson"]
    counts = np.arange(400_000 if shape == 0.01 else 6000)
    for bound, mean, is_upper in product([0, 1, 3, 4, 19, 128, 129], [0.02, 2.0, 9.0, 100.0], [False, True]):
        if shape:
            log_probabilities = stats.nbinom.logpmf(counts, shape, shape / (shape + mean))
            eta_scores = shape * (counts - mean) / (shape + mean)
            shape_scores = special.digamma(counts + shape) - special.digamma(shape)
            shape_scores += (mean - counts) / (shape + mean) - np.log1p(mean / shape)
        else:
            log_probabilities, eta_scores = stats.poisson.logpmf(counts, mean), counts - mean
        is_included = (counts > bound) == is_upper
        expected = special.logsumexp(log_probabilities[is_included])
        weights = np.exp(log_probabilities[is_included] - expected)
        interval = np.array([[bound], [np.inf]] if is_upper else [[-np.inf], [bound]])
        parameters = [np.array([shape])] if shape else []
        actual = family.compute_log_interval_probability(tuple(interval), [np.log([mean])], parameters, {})
        assert actual.log_density == pytest.approx(expected, rel=1e-9, abs=1e-9)
        assert actual.predictor_gradients[0] == pytest.approx(
            weights @ eta_scores[is_included], rel=1e-8, abs=1e-8
        )
        if shape:
            expected_gradient = weights @ shape_scores[is_included]
            assert actual.parameter_gradient[0] == pytest.approx(expected_gradient, rel=1e-8, abs=1e-9)
