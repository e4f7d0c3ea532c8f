"""Random variates in compiled code: Numba's ports of NumPy's distributions, driven by a NumPy `Generator`."""

import ctypes
from typing import Any

import numpy as np

from longwise.compiled.declarations import intrinsic, kernel
from longwise.compiled.memory import FloatPointer, IntPointer, Struct


class RandomState(Struct):
    """Addresses from the public `BitGenerator.ctypes` interface."""

    state: int
    next_uint64: int
    next_uint32: int
    next_double: int


def make_random_state(rng: np.random.Generator) -> RandomState:
    """Return a struct that advances `rng`. The caller must keep `rng` alive."""
    interface = rng.bit_generator.ctypes
    functions = {
        name: ctypes.cast(getattr(interface, name), ctypes.c_void_p).value
        for name in ("next_uint64", "next_uint32", "next_double")
    }
    return RandomState(state=interface.state_address, **functions)


@intrinsic
def sample_uniform(random: RandomState) -> Any:
    """Return a uniform variate in [0, 1)."""


@intrinsic
def sample_normal(random: RandomState) -> Any:
    """Return a standard normal variate."""


@intrinsic
def sample_exponential(random: RandomState) -> Any:
    """Return an exponential variate with rate 1."""


@intrinsic
def sample_gamma(random: RandomState, shape: float) -> Any:
    """Return a gamma variate with rate 1."""


@intrinsic
def sample_binomial(random: RandomState, trials: int, probability: float) -> Any:
    """Return a binomial variate."""


@kernel
def sample_multinomial(
    random: RandomState, trials: int, probabilities: FloatPointer, size: int, counts: IntPointer
) -> None:
    """Write `size` counts, as a sequence of conditional binomials."""
    remaining_probability = 1.0
    for index in range(size - 1):
        counts[index] = 0
        if trials > 0:
            probability = probabilities[index] / remaining_probability
            # Rounding can take the ratio above 1, and a NaN would never leave the sampler's rejection loop.
            probability = probability if probability < 1 else 1.0
            counts[index] = sample_binomial(random, trials, probability)
            trials -= counts[index]
            remaining_probability -= probabilities[index]
    counts[size - 1] = trials
