"""Compiled variates equal NumPy's for the same seed."""

import numpy as np
import pytest

from longwise.compiled import random
from longwise.compiled.cache import CompiledFunction
from longwise.compiled.memory import FloatPointer, IntPointer
from longwise.compiled.random import RandomState


@CompiledFunction
def sample_each_distribution(
    state: RandomState, values: FloatPointer, trials: int, probabilities: FloatPointer, counts: IntPointer
) -> float:
    values[0], values[1] = random.sample_uniform(state), random.sample_normal(state)
    values[2], values[3] = random.sample_exponential(state), random.sample_gamma(state, 2.5)
    values[4] = random.sample_gamma(state, 0.5)
    random.sample_multinomial(state, trials, probabilities, 4, counts)
    return 0.0


@pytest.mark.parametrize("trials", [0, 1, 20, 300, 100_000])
def test_variates_equal_numpy(trials):
    rng, reference = np.random.default_rng(1), np.random.default_rng(1)
    state, probabilities = random.make_random_state(rng), np.array([0.2, 0, 0.7, 0.1])
    values, counts = np.zeros(5), np.full(4, -1)
    for _ in range(2000):
        sample_each_distribution(state, values, trials, probabilities, counts)
        expected = [reference.random(), reference.standard_normal(), reference.standard_exponential()]
        expected += [reference.standard_gamma(2.5), reference.standard_gamma(0.5)]
        assert values == pytest.approx(expected, rel=1e-12)
        assert counts.tolist() == reference.multinomial(trials, probabilities).tolist()
