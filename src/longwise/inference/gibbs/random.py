"""Random variates for the Gibbs samplers."""

from longwise.compiled.cache import inlined
from longwise.compiled.random import RandomState, sample_exponential, sample_gamma


@inlined
def sample_chi_square(rng: RandomState, df: float) -> float:
    return 2 * sample_gamma(rng, df / 2)


@inlined
def is_metropolis_accepted(rng: RandomState, log_ratio: float) -> bool:
    """Apply the Metropolis-Hastings test. A NaN `log_ratio` is rejected."""
    return log_ratio + sample_exponential(rng) > 0
