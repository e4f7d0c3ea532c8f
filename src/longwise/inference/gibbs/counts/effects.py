"""Updates the effects: the random walks of steps 3 and 4, and the extra steps that change effects and rates."""

import math

from longwise.compiled.cache import inlined, kernel
from longwise.compiled.random import sample_normal, sample_uniform
from longwise.inference.gibbs.algebra import dot
from longwise.inference.gibbs.counts.rates import accept_rates, compute_enrolment_log_ratio, propose_rate
from longwise.inference.gibbs.counts.structs import GibbsCounts, GibbsPools
from longwise.inference.gibbs.covariances import try_rescaling
from longwise.inference.gibbs.random import is_metropolis_accepted
from longwise.inference.gibbs.structs import EFFECTS, GibbsBlock, GibbsRun, adapt_step_size, record_acceptance

# Over-relaxation: the extra steps overshoot the conditional mean, with less noise. That preserves a normal
# distribution, and strongly correlated effects mix faster.
OVERRELAXATION = 1.65
OVERRELAXATION_NOISE_SD = math.sqrt(OVERRELAXATION * (2 - OVERRELAXATION))


@inlined
def _compute_innovation_gradient(block: GibbsBlock, level: int, a: int) -> float:
    size, gap_class = block.size, block.gap_class[level]
    x, row = block.values + level * size, block.precision + (gap_class * size + a) * size
    if gap_class == 0:
        return dot(row, x, size)
    transition, total = block.transition + gap_class * size, 0.0
    for b in range(size):
        total += row[b] * (x[b] - transition[b] * x[b - size])
    return total


@inlined
def compute_prior_derivatives(block: GibbsBlock, level: int, a: int) -> tuple[float, float]:
    """Return the first and second derivatives of the block's negative log prior density in effect `a` of `level`."""
    size, next_class = block.size, block.gap_class[level + 1]
    prior_gradient = _compute_innovation_gradient(block, level, a)
    curvature = block.precision[(block.gap_class[level] * size + a) * size + a]
    if next_class:
        transition = block.transition[next_class * size + a]
        prior_gradient -= transition * _compute_innovation_gradient(block, level + 1, a)
        curvature += transition * transition * block.precision[(next_class * size + a) * size + a]
    return prior_gradient, curvature


@inlined
def _propose_slot(
    model: GibbsCounts, block: GibbsBlock, start: int, stop: int, change: float
) -> tuple[float, float, float]:
    """Return the change in the log likelihood, and its new gradient and information without the enrolment factors."""
    log_ratio = gradient = information = 0.0
    loading, factor, is_constrained = 0.0, 1.0, False
    for i in range(start, stop):
        observation = block.observations[i]
        if block.loadings[i] != loading:
            loading = block.loadings[i]
            factor = math.exp(loading * change)
        log_ratio += propose_rate(model, observation, loading * change, factor)
        expected_count = model.exposure[observation] * model.proposed_rates[observation]
        gradient += loading * (model.y[observation] - expected_count)
        information += loading * loading * expected_count
        is_constrained |= model.constraint_index[observation] >= 0
    if is_constrained:
        log_ratio += compute_enrolment_log_ratio(model, block.observations + start, stop - start)
    return log_ratio, gradient, information


@kernel
def update_effects_random_walk(run: GibbsRun, model: GibbsCounts, block: GibbsBlock) -> None:
    """Update one effect at a time. The step size is an adapted multiple of an sd estimate independent of its value."""
    for a in range(block.size):
        starts, acceptance_count = block.starts + a * block.level_count, 0
        for level in range(block.level_count):
            start, stop = starts[level], starts[level + 1]
            prior_gradient, curvature = compute_prior_derivatives(block, level, a)
            information = curvature
            for i in range(start, stop):
                information += block.loadings[i] ** 2 * model.y[block.observations[i]]
            change = block.effect_step_sizes[a] * sample_normal(run.rng) / math.sqrt(information)
            log_ratio = _propose_slot(model, block, start, stop, change)[0]
            if is_metropolis_accepted(
                run.rng, log_ratio - change * (prior_gradient + curvature * change / 2)
            ):
                block.values[level * block.size + a] += change
                accept_rates(model, block.observations + start, stop - start)
                acceptance_count += 1
        record_acceptance(run, EFFECTS, acceptance_count, block.level_count)
        block.effect_step_sizes[a] = adapt_step_size(
            run, block.effect_step_sizes[a], acceptance_count / block.level_count
        )


@kernel
def update_effects_newton(run: GibbsRun, model: GibbsCounts, block: GibbsBlock) -> None:
    """Run the extra step that proposes each effect from its second-order Taylor expansion, as step 1 does."""
    for a in range(block.size):
        starts = block.starts + a * block.level_count
        for level in range(block.level_count):
            start, stop = starts[level], starts[level + 1]
            prior_gradient, curvature = compute_prior_derivatives(block, level, a)
            gradient, information = -prior_gradient, curvature
            for i in range(start, stop):
                observation, loading = block.observations[i], block.loadings[i]
                expected_count = model.exposure[observation] * model.rates[observation]
                gradient += loading * (model.y[observation] - expected_count)
                information += loading * loading * expected_count
            noise = sample_normal(run.rng)
            change = (
                OVERRELAXATION * gradient + OVERRELAXATION_NOISE_SD * noise * math.sqrt(information)
            ) / information
            if start < stop:  # otherwise the expansion is exact
                log_ratio, proposed_gradient, proposed_information = _propose_slot(
                    model, block, start, stop, change
                )
                proposed_information += curvature
                reverse_noise = (
                    OVERRELAXATION * (proposed_gradient - prior_gradient - curvature * change)
                    + proposed_information * change
                ) / OVERRELAXATION_NOISE_SD
                log_ratio += (noise * noise - reverse_noise * reverse_noise / proposed_information) / 2
                log_ratio -= change * (prior_gradient + curvature * change / 2)
                if not is_metropolis_accepted(
                    run.rng, log_ratio + math.log(proposed_information / information) / 2
                ):
                    continue
                accept_rates(model, block.observations + start, stop - start)
            block.values[level * block.size + a] += change


@kernel
def rescale_effects(run: GibbsRun, model: GibbsCounts, block: GibbsBlock) -> None:
    """Run the extra step that rescales effects with their sd, which otherwise mixes slowly near 0."""
    for a in range(block.size):
        starts = block.starts + a * block.level_count
        log_factor = block.scale_step_sizes[a] * sample_normal(run.rng)
        observations = block.observations + starts[0]
        observation_count = starts[block.level_count] - starts[0]
        relative_change, log_ratio = math.expm1(log_factor), 0.0
        for level in range(block.level_count):
            for i in range(starts[level], starts[level + 1]):
                change = relative_change * block.loadings[i] * block.values[level * block.size + a]
                log_ratio += propose_rate(model, block.observations[i], change, math.exp(change))
        if try_rescaling(
            run,
            block,
            a,
            log_factor,
            log_ratio + compute_enrolment_log_ratio(model, observations, observation_count),
        ):
            accept_rates(model, observations, observation_count)


@kernel
def _redistribute_pair(
    run: GibbsRun, model: GibbsCounts, block: GibbsBlock, slot: int, other_slot: int
) -> None:
    """Take a random-walk step in the log ratio of two rates, at a fixed sum. The Jacobian is 1."""
    a, level = divmod(slot, block.level_count)
    b, other_level = divmod(other_slot, block.level_count)
    observation = block.observations[block.starts[slot]]
    other_observation = block.observations[block.starts[other_slot]]
    loading, other_loading = block.loadings[block.starts[slot]], block.loadings[block.starts[other_slot]]
    prior_gradient, curvature = compute_prior_derivatives(block, level, a)
    other_prior_gradient, other_curvature = compute_prior_derivatives(block, other_level, b)
    step = 2 * sample_normal(run.rng) * loading / math.sqrt(curvature)
    rate, other_rate = model.rates[observation] * math.exp(step), model.rates[other_observation]
    factor = (model.rates[observation] + other_rate) / (rate + other_rate)
    change, other_change = (step + math.log(factor)) / loading, math.log(factor) / other_loading
    log_prior_decrease = change * (prior_gradient + curvature * change / 2) + other_change * (
        other_prior_gradient + other_curvature * other_change / 2
    )
    if is_metropolis_accepted(run.rng, -log_prior_decrease):
        model.rates[observation], model.rates[other_observation] = rate * factor, other_rate * factor
        block.values[level * block.size + a] += change
        block.values[other_level * block.size + b] += other_change


@kernel
def redistribute_rates(run: GibbsRun, model: GibbsCounts, pools: GibbsPools) -> None:
    """Run the extra step that integrates out the imputed counts, since large ones constrain their units' effects.

    The counts must be imputed again before any other step.
    """
    for pool in range(pools.count):
        slots, pool_size = pools.slots + pools.starts[pool], pools.starts[pool + 1] - pools.starts[pool]
        for i in range(pool_size):
            j = (i + 1 + int(sample_uniform(run.rng) * (pool_size - 1))) % pool_size
            _redistribute_pair(run, model, model.blocks[pools.block], slots[i], slots[j])
