"""Updates a block's covariance and autocorrelations given its effects: steps 5 to 7, and Cowles's precisions."""

import math

from longwise.compiled.cache import inlined, kernel
from longwise.compiled.memory import FloatPointer
from longwise.compiled.random import RandomState, sample_normal, sample_uniform
from longwise.inference.gibbs.algebra import (
    copy_vector,
    dot,
    factorize_cholesky,
    fill_vector,
    invert_matrix,
    solve_lower,
    sum_log_diagonal,
)
from longwise.inference.gibbs.random import is_metropolis_accepted, sample_chi_square
from longwise.inference.gibbs.structs import (
    AUTOCORRELATIONS,
    COVARIANCES,
    FIXED,
    SEPARATE,
    WISHART,
    GibbsBlock,
    GibbsRun,
    GibbsScalarPrior,
    adapt_step_size,
    record_acceptance,
)

_PROPOSAL_COUNT = 4  # given the moments, the cost of a proposal is negligible
_MAX_SCALE_STEP_SIZE = 3.0


@kernel
def compute_scalar_log_prior(prior: GibbsScalarPrior, parameter: float) -> float:
    """Return the log density of `parameter`, including the Jacobian of the power transform, up to a constant."""
    x = (parameter * prior.unit) ** prior.power
    if not prior.lower < x < prior.upper:
        return -math.inf
    square = (((math.log(x) if prior.is_log_scale else x) - prior.center) / prior.width) ** 2
    log_density = (
        prior.linear_weight * x
        + prior.square_weight * square
        + prior.log1p_square_weight * math.log1p(square)
    )
    if prior.log_weight or prior.inverse_weight or prior.power != 1:
        log_density += (prior.log_weight + 1 - 1 / prior.power) * math.log(x) + prior.inverse_weight / x
    if prior.log_complement_weight:
        log_density += prior.log_complement_weight * math.log1p(-x)
    return log_density


@kernel
def _compute_inverse_wishart_log_density(
    block: GibbsBlock, covariance: FloatPointer, df: float, scale: FloatPointer
) -> float:
    size = block.size
    copy_vector(covariance, block.scratch, size * size)
    log_determinant = invert_matrix(block.scratch, block.second_scratch, size)
    return -((df + size + 1) * log_determinant + dot(scale, block.second_scratch, size * size)) / 2


@kernel
def compute_covariance_log_prior(block: GibbsBlock, covariance: FloatPointer) -> float:
    """Return the log prior density of the elements of `covariance`, given the autocorrelations."""
    size = block.size
    if block.prior_kind == FIXED:
        return 0.0
    if block.prior_kind == WISHART:
        return _compute_inverse_wishart_log_density(block, covariance, block.df, block.scale)
    copy_vector(covariance, block.scratch, size * size)
    factorize_cholesky(block.scratch, size)
    log_density = 2 * (block.eta - 1) * sum_log_diagonal(block.scratch, size)
    for a in range(size):
        sd = math.sqrt(covariance[a * size + a])
        stationary_sd_ratio = 1 / math.sqrt(1 - block.autocorrelation[a] ** 2)
        log_density += compute_scalar_log_prior(block.sd_priors[a], sd * stationary_sd_ratio) + math.log(
            stationary_sd_ratio
        )
        log_density -= (2 * (block.eta - 1) + size) * math.log(sd)
    return log_density


@inlined
def _compute_innovation_ratio(block: GibbsBlock, gap_class: int, a: int, b: int) -> float:
    """Return element (a, b) of the innovation covariance over the class's gap, divided by that over one step."""
    transition, autocorrelation = block.transition + gap_class * block.size, block.autocorrelation
    return (1 - transition[a] * transition[b]) / (1 - autocorrelation[a] * autocorrelation[b])


@inlined
def _compute_innovation_moment(block: GibbsBlock, gap_class: int, a: int, b: int) -> float:
    size = block.size
    transition = block.transition + gap_class * size
    current_moments = block.moments + 3 * gap_class * size * size
    index = a * size + b
    cross_moments, previous_moments = current_moments + size * size, current_moments + 2 * size * size
    return (
        current_moments[index]
        - transition[b] * cross_moments[index]
        - transition[a] * cross_moments[b * size + a]
        + transition[a] * transition[b] * previous_moments[index]
    )


@kernel
def update_precisions(block: GibbsBlock, covariance: FloatPointer) -> float:
    """Set `transition` and `precision`, and return the log density of the effects that `moments` summarises."""
    size, log_density = block.size, 0.0
    for gap_class in range(block.class_count):
        precision = block.precision + gap_class * size * size
        for a in range(size):
            block.transition[gap_class * size + a] = (
                block.autocorrelation[a] ** int(block.gaps[gap_class]) if gap_class else 0.0
            )
            for b in range(a + 1):
                block.scratch[a * size + b] = covariance[a * size + b] * _compute_innovation_ratio(
                    block, gap_class, a, b
                )
        log_density -= block.class_sizes[gap_class] * invert_matrix(block.scratch, precision, size) / 2
        for a in range(size):
            for b in range(size):
                log_density -= (
                    precision[a * size + b] * _compute_innovation_moment(block, gap_class, a, b) / 2
                )
    return log_density


@kernel
def _compute_log_target(block: GibbsBlock, covariance: FloatPointer) -> float:
    return update_precisions(block, covariance) + compute_covariance_log_prior(block, covariance)


@kernel
def update_moments(block: GibbsBlock) -> None:
    size, matrix_size = block.size, block.size * block.size
    fill_vector(block.moments, 0.0, 3 * block.class_count * matrix_size)
    for level in range(block.level_count):
        gap_class, x = block.gap_class[level], block.values + level * size
        previous = x + (-size)
        for a in range(size):
            row, current_value = block.moments + (3 * gap_class * matrix_size + a * size), x[a]
            if gap_class:
                previous_value = previous[a]
                for b in range(size):
                    row[b] += current_value * x[b]
                    row[matrix_size + b] += current_value * previous[b]
                    row[2 * matrix_size + b] += previous_value * previous[b]
            else:
                for b in range(size):
                    row[b] += current_value * x[b]


@kernel
def _set_up_proposal(block: GibbsBlock, use_all_gaps: bool) -> float:
    """Set the inverse Wishart's `proposal_scale` and return its df: from gaps of 1, or from all gaps, rescaled."""
    size, df, scale = block.size, block.df, block.proposal_scale
    copy_vector(block.scale, scale, size * size)
    for gap_class in range(block.class_count):
        if use_all_gaps or block.gaps[gap_class] == 1:
            df += block.class_sizes[gap_class]
            for a in range(size):
                for b in range(size):
                    innovation_ratio = math.sqrt(
                        _compute_innovation_ratio(block, gap_class, a, a)
                        * _compute_innovation_ratio(block, gap_class, b, b)
                    )
                    scale[a * size + b] += (
                        _compute_innovation_moment(block, gap_class, a, b) / innovation_ratio
                    )
    if block.prior_kind == SEPARATE and df <= size:  # too few levels for a proper distribution
        df += size
        for a in range(size):
            scale[a * size + a] += 1.0
    return df


@kernel
def _propose_inverse_wishart(rng: RandomState, block: GibbsBlock, df: float) -> None:
    """Set `proposal` to L (B B')^-1 L', where L L' is `proposal_scale` and B is the Bartlett factor."""
    size, scale_factor, bartlett_factor = block.size, block.scratch, block.second_scratch
    copy_vector(block.proposal_scale, scale_factor, size * size)
    factorize_cholesky(scale_factor, size)
    for a in range(size):
        bartlett_factor[a * size + a] = math.sqrt(sample_chi_square(rng, df - a))
        for b in range(a):
            bartlett_factor[a * size + b], scale_factor[b * size + a] = sample_normal(rng), 0.0
    for a in range(size):
        solve_lower(bartlett_factor, scale_factor + a * size, size)
        for b in range(a + 1):
            product = dot(scale_factor + a * size, scale_factor + b * size, size)
            block.proposal[a * size + b] = block.proposal[b * size + a] = product


@kernel
def _compute_log_weight(block: GibbsBlock, covariance: FloatPointer, df: float) -> float:
    return _compute_log_target(block, covariance) - _compute_inverse_wishart_log_density(
        block, covariance, df, block.proposal_scale
    )


@kernel
def _try_inverse_wishart(run: GibbsRun, block: GibbsBlock, use_all_gaps: bool) -> int:
    df, acceptance_count = _set_up_proposal(block, use_all_gaps), 0
    current_log_weight = _compute_log_weight(block, block.covariance, df)
    for _ in range(_PROPOSAL_COUNT):
        _propose_inverse_wishart(run.rng, block, df)
        proposed_log_weight = _compute_log_weight(block, block.proposal, df)
        if is_metropolis_accepted(run.rng, proposed_log_weight - current_log_weight):
            copy_vector(block.proposal, block.covariance, block.size * block.size)
            current_log_weight, acceptance_count = proposed_log_weight, acceptance_count + 1
    return acceptance_count


@kernel
def _propose_scale(block: GibbsBlock, a: int, log_factor: float) -> float:
    """Set `proposal` to the covariance with sd `a` multiplied by exp(log_factor), and return the log Jacobian."""
    size, factor = block.size, math.exp(log_factor)
    copy_vector(block.covariance, block.proposal, size * size)
    for b in range(size):
        block.proposal[a * size + b] *= factor
        block.proposal[b * size + a] *= factor
    return (size + 1) * log_factor


@kernel
def _update_sds(run: GibbsRun, block: GibbsBlock) -> None:
    """Take a random-walk step in each log sd, for priors so narrow that inverse Wishart proposals are rejected."""
    current_log_density = _compute_log_target(block, block.covariance)
    for a in range(block.size):
        step_size = 3 * sample_uniform(run.rng) ** 2 / math.sqrt(block.level_count + 1)
        log_jacobian = _propose_scale(block, a, step_size * sample_normal(run.rng))
        proposed_log_density = _compute_log_target(block, block.proposal)
        if is_metropolis_accepted(run.rng, proposed_log_density - current_log_density + log_jacobian):
            copy_vector(block.proposal, block.covariance, block.size * block.size)
            current_log_density = proposed_log_density


@kernel
def _compute_log_truncation_mass(prior: GibbsScalarPrior, center: float, step_size: float) -> float:
    width = step_size * math.sqrt(2)
    return math.log(math.erf((prior.upper - center) / width) - math.erf((prior.lower - center) / width))


@kernel
def _update_autocorrelations(run: GibbsRun, block: GibbsBlock) -> None:
    """Run step 7. The truncated normal proposal is asymmetric, so its normalising constants enter the ratio."""
    current_log_density = _compute_log_target(block, block.covariance)
    for a in range(block.size):
        prior, step_size = block.autocorrelation_priors[a], block.autocorrelation_step_sizes[a]
        if prior.lower == prior.upper:
            continue
        current_value, proposed_value = block.autocorrelation[a], math.inf
        while not prior.lower < proposed_value < prior.upper:
            proposed_value = current_value + step_size * sample_normal(run.rng)
        block.autocorrelation[a] = proposed_value
        proposed_log_density = _compute_log_target(block, block.covariance)
        log_ratio = (
            proposed_log_density
            - current_log_density
            + compute_scalar_log_prior(prior, proposed_value)
            - compute_scalar_log_prior(prior, current_value)
        )
        log_ratio += _compute_log_truncation_mass(
            prior, current_value, step_size
        ) - _compute_log_truncation_mass(prior, proposed_value, step_size)
        acceptance = 1.0 if is_metropolis_accepted(run.rng, log_ratio) else 0.0
        if acceptance:
            current_log_density = proposed_log_density
        else:
            block.autocorrelation[a] = current_value
        record_acceptance(run, AUTOCORRELATIONS, acceptance, 1.0)
        block.autocorrelation_step_sizes[a] = min(
            adapt_step_size(run, step_size, acceptance), prior.upper - prior.lower
        )


@kernel
def update_parameters(run: GibbsRun, block: GibbsBlock) -> None:
    """Update the covariance and autocorrelations given `moments`."""
    if block.prior_kind == WISHART and not block.is_process:  # conjugate
        _propose_inverse_wishart(run.rng, block, _set_up_proposal(block, True))
        copy_vector(block.proposal, block.covariance, block.size * block.size)
    elif block.prior_kind != FIXED:
        record_acceptance(
            run, COVARIANCES, _try_inverse_wishart(run, block, not block.is_process), _PROPOSAL_COUNT
        )
        if block.is_process and run.extra_steps:
            _try_inverse_wishart(run, block, True)
        if block.prior_kind == SEPARATE:
            _update_sds(run, block)
    if block.is_process:
        for _ in range(_PROPOSAL_COUNT):
            _update_autocorrelations(run, block)
    update_precisions(block, block.covariance)


@kernel
def try_rescaling(
    run: GibbsRun, block: GibbsBlock, a: int, log_factor: float, delta_log_likelihood: float
) -> bool:
    """Accept or reject the extra step that multiplies effect `a` at every level, and its sd, by exp(log_factor).

    The change in the effects' prior density cancels their Jacobian, so the ratio includes neither.
    """
    log_ratio = delta_log_likelihood + _propose_scale(block, a, log_factor)
    is_accepted = is_metropolis_accepted(
        run.rng,
        log_ratio
        + compute_covariance_log_prior(block, block.proposal)
        - compute_covariance_log_prior(block, block.covariance),
    )
    block.scale_step_sizes[a] = min(
        adapt_step_size(run, block.scale_step_sizes[a], 1.0 if is_accepted else 0.0), _MAX_SCALE_STEP_SIZE
    )
    if is_accepted:
        copy_vector(block.proposal, block.covariance, block.size * block.size)
        update_precisions(block, block.covariance)
        factor = math.exp(log_factor)
        for level in range(block.level_count):
            block.values[level * block.size + a] *= factor
    return is_accepted
