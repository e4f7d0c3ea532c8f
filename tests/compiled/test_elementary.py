"""Compares the SIMD elementary functions with NumPy's."""

import numpy as np
import pytest
from uncached import UncachedFunction

from longwise.compiled.elementary import exp, expm1, log, log1p, maximum
from longwise.compiled.memory import VectorPointer
from longwise.compiled.simd import LANE_COUNT, reduce_sum, sqrt

FUNCTION_NAMES = ["exp", "expm1", "log", "log1p", "sqrt", "maximum"]
RNG = np.random.default_rng(0)
SMALL_VALUES = np.geomspace(1e-300, 1, 4000)
EXPONENTS = np.concatenate(
    [RNG.uniform(-700, 700, 8000), RNG.uniform(-2, 2, 8000), SMALL_VALUES, -SMALL_VALUES]
)
POSITIVE_VALUES = np.concatenate(
    [np.geomspace(1e-304, 1e304, 8000), RNG.uniform(0.5, 2, 8000), 1 + SMALL_VALUES]
)


@UncachedFunction
def evaluate_all_functions(x: VectorPointer, results: VectorPointer, block_count: int) -> float:
    input_sum = 0.0
    for i in range(block_count):
        block_results = results + 6 * i
        block_results[0], block_results[1], block_results[2] = exp(x[i]), expm1(x[i]), log(x[i])
        block_results[3], block_results[4], block_results[5] = log1p(x[i]), sqrt(x[i]), maximum(x[i], -x[i])
        input_sum += reduce_sum(x[i])
    return input_sum


def apply_function(name, x):
    blocks = np.resize(np.array(x, float), (-(-len(x) // LANE_COUNT), LANE_COUNT))
    results = np.empty((len(blocks), len(FUNCTION_NAMES), LANE_COUNT))
    evaluate_all_functions(blocks, results, len(blocks))
    return results[:, FUNCTION_NAMES.index(name)].ravel()[: len(x)]


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("exp", EXPONENTS),
        ("expm1", EXPONENTS),
        ("log", POSITIVE_VALUES),
        ("log1p", np.concatenate([POSITIVE_VALUES, -SMALL_VALUES[:-1], RNG.uniform(-1, 1, 8000)])),
        ("sqrt", POSITIVE_VALUES),
    ],
)
def test_error_is_at_most_four_ulps(name, x):
    np.testing.assert_array_max_ulp(apply_function(name, x), getattr(np, name)(x), 4)


def test_exp_saturates_at_finite_values():
    np.testing.assert_allclose(
        apply_function("exp", [-np.inf, -701, 701, np.inf]), [0, 0, np.exp(700), np.exp(700)]
    )
    assert apply_function("expm1", [-np.inf, -701]).tolist() == [-1, -1]


def test_argument_outside_the_domain_returns_nan():
    assert np.isnan(apply_function("log", [-1, 0, np.inf, np.nan])).all()
    assert np.isnan(
        [
            *apply_function("exp", [np.nan]),
            *apply_function("expm1", [np.nan]),
            *apply_function("log1p", [-2, np.nan]),
        ]
    ).all()


def test_maximum_and_reduce_sum_equal_numpy():
    x = np.arange(LANE_COUNT) - 5.0
    assert np.array_equal(apply_function("maximum", x), np.abs(x))
    assert evaluate_all_functions(x, np.empty((len(FUNCTION_NAMES), LANE_COUNT)), 1) == x.sum()
