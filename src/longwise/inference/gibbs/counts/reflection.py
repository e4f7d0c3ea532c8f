"""A step that negates ar1 autocorrelations, to move between the modes that even time gaps leave on each side of 0."""

import math

from longwise.compiled.cache import kernel
from longwise.compiled.memory import FloatPointer
from longwise.compiled.random import sample_uniform
from longwise.inference.gibbs.algebra import copy_vector
from longwise.inference.gibbs.counts.rates import accept_rates, compute_enrolment_log_ratio, propose_rate
from longwise.inference.gibbs.counts.structs import GibbsCounts
from longwise.inference.gibbs.covariances import (
    compute_covariance_log_prior,
    compute_scalar_log_prior,
    update_moments,
    update_precisions,
)
from longwise.inference.gibbs.structs import FIXED, GibbsBlock, GibbsRun


@kernel
def _compute_log_density(block: GibbsBlock, covariance: FloatPointer) -> float:
    """Return the log prior density of the block's states, `covariance` and autocorrelations."""
    update_moments(block)
    log_density = update_precisions(block, covariance) + compute_covariance_log_prior(block, covariance)
    for a in range(block.size):
        if block.is_reflected[a]:
            log_density += compute_scalar_log_prior(block.autocorrelation_priors[a], block.autocorrelation[a])
    return log_density


@kernel
def _negate_selected(block: GibbsBlock, negates_states: bool) -> None:
    for a in range(block.size):
        if block.is_reflected[a]:
            block.autocorrelation[a] *= -1
            for level in range(block.level_count if negates_states else 0):
                if block.is_minority[a * block.level_count + level]:
                    block.values[level * block.size + a] *= -1


@kernel
def _propose_covariance(block: GibbsBlock) -> float:
    """Set `block.proposal` to the innovation covariance that keeps the stationary one; return the log Jacobian."""
    size, log_jacobian = block.size, 0.0
    copy_vector(block.covariance, block.proposal, size * size)
    for a in range(size if block.prior_kind != FIXED else 0):
        for b in range(size):
            if block.is_reflected[a] != block.is_reflected[b]:
                product = block.autocorrelation[a] * block.autocorrelation[b]
                block.proposal[a * size + b] *= (1 + product) / (1 - product)
                log_jacobian += math.log((1 + product) / (1 - product)) / 2
    return log_jacobian


@kernel
def _try_reflection(run: GibbsRun, model: GibbsCounts, block: GibbsBlock) -> None:
    """Half of the proposals also negate the states of minority parity, which suits weakly identified states."""
    negates_states = sample_uniform(run.rng) < 0.5
    log_ratio = _propose_covariance(block) - _compute_log_density(block, block.covariance)
    observation_count = block.starts[block.size * block.level_count]
    for a in range(block.size):
        for level in range(block.level_count):
            slot = a * block.level_count + level
            is_negated = negates_states and block.is_reflected[a] and block.is_minority[slot]
            for i in range(block.starts[slot], block.starts[slot + 1]):
                change = -2 * block.loadings[i] * block.values[level * block.size + a] if is_negated else 0.0
                log_ratio += propose_rate(model, block.observations[i], change, math.exp(change))
    log_ratio += compute_enrolment_log_ratio(model, block.observations, observation_count)
    _negate_selected(block, negates_states)
    log_ratio += _compute_log_density(block, block.proposal)
    # Barker's rule prevents modes of equal mass from alternating in phase with the thinning.
    if sample_uniform(run.rng) * (1 + math.exp(-log_ratio)) < 1:
        copy_vector(block.proposal, block.covariance, block.size * block.size)
        accept_rates(model, block.observations, observation_count)
    else:
        _negate_selected(block, negates_states)
        update_precisions(block, block.covariance)


@kernel
def reflect_autocorrelations(run: GibbsRun, model: GibbsCounts, block: GibbsBlock) -> None:
    """Try one effect, all effects or a random subset. After the warm-up, only effects with an ambiguous sign."""
    subset_kind = int(3 * sample_uniform(run.rng))
    single_effect = int(block.size * sample_uniform(run.rng))
    selected_count = 0
    for a in range(block.size):
        prior = block.autocorrelation_priors[a]
        is_eligible = prior.lower < 0 < prior.upper and (
            block.is_sign_ambiguous[a] or run.adaptation_rate > 0
        )
        is_in_subset = (
            a == single_effect or subset_kind == 1 or (subset_kind == 2 and sample_uniform(run.rng) < 0.5)
        )
        block.is_reflected[a] = 1 if is_eligible and is_in_subset else 0
        selected_count += block.is_reflected[a]
    if selected_count:
        _try_reflection(run, model, block)
