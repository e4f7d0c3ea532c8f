"""The structs of both Gibbs samplers. Each name starts with Gibbs, because Numba identifies a struct by its name."""

import math

from longwise.compiled.cache import inlined, kernel
from longwise.compiled.memory import FloatPointer, IntPointer, Pointer, Struct
from longwise.compiled.random import RandomState

# The kinds of Metropolis step whose acceptance is reported.
METROPOLIS_STEP_KINDS = ("coefficients", "effects", "covariances", "autocorrelations")
COEFFICIENTS, EFFECTS, COVARIANCES, AUTOCORRELATIONS = range(len(METROPOLIS_STEP_KINDS))
WISHART, SEPARATE, FIXED = range(3)  # the kinds of prior on a covariance
_TARGET_ACCEPTANCE = 0.44  # optimal for a one-dimensional random walk


class GibbsRun(Struct):
    rng: RandomState
    extra_steps: bool
    adaptation_rate: float  # of the random walks' step sizes; 0 after the warm-up
    is_greedy: bool  # early in the warm-up, coefficient proposals are accepted by their density ratio alone
    proposal_counts: FloatPointer  # indexed like `METROPOLIS_STEP_KINDS`
    acceptance_counts: FloatPointer


class GibbsScalarPrior(Struct):
    """The weights of the terms in `compute_scalar_log_prior`. Equal bounds fix the parameter."""

    power: float  # the density is on x = (parameter * unit) ** power
    unit: float
    lower: float
    upper: float
    log_weight: float
    log_complement_weight: float
    linear_weight: float
    inverse_weight: float
    square_weight: float
    log1p_square_weight: float
    center: float
    width: float
    is_log_scale: bool


class GibbsBlock(Struct):
    """Standardised effects with one covariance: a vector for each level, independent or in ar1 series.

    Levels are classified by their time gap from the previous level. Class 0 has an infinite gap: it holds the first
    level of each series, or all levels if the block is not a latent process.
    """

    size: int
    level_count: int
    is_process: bool
    class_count: int
    gaps: FloatPointer  # (class_count)
    class_sizes: FloatPointer  # (class_count)
    gap_class: IntPointer  # (level_count + 1), ending in 0
    # The loadings, in compressed sparse column form. A column is a *slot*: one effect of one level, with the index
    # effect * level_count + level.
    starts: IntPointer  # (slots + 1): each slot's range in `observations` and `loadings`
    observations: IntPointer
    loadings: FloatPointer
    prior_kind: int
    df: float  # of an inverse Wishart prior; otherwise this and `scale` are 0
    scale: FloatPointer
    eta: float  # of an LKJ prior
    sd_priors: Pointer[GibbsScalarPrior]
    autocorrelation_priors: Pointer[GibbsScalarPrior]
    is_minority: IntPointer  # (slots), for ar1 only, like the next; see `TimeParity`
    is_sign_ambiguous: IntPointer  # (size)
    is_reflected: IntPointer  # (size): workspace, for the effects that a reflection selects
    # The chain's state.
    values: FloatPointer  # (level_count, size)
    covariance: FloatPointer  # for a latent process, of the innovation over one time step
    autocorrelation: FloatPointer
    effect_step_sizes: FloatPointer  # (size), like the next two
    autocorrelation_step_sizes: FloatPointer
    scale_step_sizes: FloatPointer
    # Derived from the state.
    precision: FloatPointer  # (class_count, size, size), of the innovation
    transition: FloatPointer  # (class_count, size): autocorrelation ** gap
    moments: FloatPointer  # (class_count, 3, size, size): sums of x x', x previous', previous previous'
    # Workspace, each (size, size).
    proposal: FloatPointer
    proposal_scale: FloatPointer
    scratch: FloatPointer
    second_scratch: FloatPointer


class GibbsCoefficients(Struct):
    """The coefficients and their normal prior, whose log density is linear'values - values'precision values / 2."""

    size: int
    values: FloatPointer
    precision: FloatPointer
    linear: FloatPointer
    # Workspace: (size, size), (size) and (size).
    matrix: FloatPointer
    vector: FloatPointer
    change: FloatPointer


@inlined
def record_acceptance(run: GibbsRun, kind: int, acceptance_count: float, proposal_count: float) -> None:
    run.acceptance_counts[kind] += acceptance_count
    run.proposal_counts[kind] += proposal_count


@kernel
def adapt_step_size(run: GibbsRun, step_size: float, acceptance_rate: float) -> float:
    return step_size * math.exp(run.adaptation_rate * (acceptance_rate - _TARGET_ACCEPTANCE))
