"""A dense reference implementation of a `Design`'s log density. It shares no code with the compiled density.

All values are on the scale of the data. Each unlisted unit has an explicit effect, and each series of a latent
process is one multivariate normal vector.
"""

import numpy as np
import pandas as pd
import reference_families
import reference_residuals
from scipy import stats
from scipy.linalg import block_diag

from longwise.priors.distributions import Fixed, MultivariateNormal, Normal


def _get_gaussian_sd(parameters, data):
    return data["known_sd"] if "known_sd" in data else parameters[0]


SCALAR_PRIORS = {
    "normal": lambda prior: stats.norm(prior.mean, prior.sd),
    "student_t": lambda prior: stats.t(prior.df, prior.location, prior.scale),
    "cauchy": lambda prior: stats.cauchy(prior.location, prior.scale),
    "half_normal": lambda prior: stats.halfnorm(0, prior.sd),
    "half_t": lambda prior: stats.t(prior.df, 0, prior.scale),
    "half_cauchy": lambda prior: stats.halfcauchy(0, prior.scale),
    "exponential": lambda prior: stats.expon(0, 1 / prior.rate),
    "gamma": lambda prior: stats.gamma(prior.shape, 0, 1 / prior.rate),
    "inverse_gamma": lambda prior: stats.invgamma(prior.shape, 0, prior.scale),
    "log_normal": lambda prior: stats.lognorm(prior.sdlog, 0, np.exp(prior.meanlog)),
    "beta": lambda prior: stats.beta(prior.a, prior.b),
    "uniform": lambda prior: stats.uniform(prior.start, prior.end - prior.start),
}


# The likelihood


def compute_predictors(design, response, values, effects):
    """Return, for each row or individual unit of `response`, its observation index and its linear predictors."""
    unit_counts = design.records[response.table].size[response.records]
    observation_indices = np.repeat(np.arange(len(unit_counts)), unit_counts)
    unit_ranks = np.array([rank for unit_count in unit_counts for rank in range(unit_count)], int)
    etas = []
    for predictor in response.predictors:
        eta = (predictor.matrix @ values.coefficients[predictor.coefficients] + predictor.offset)[
            observation_indices
        ]
        for name, loading in predictor.loadings.items():
            group = design.groups[name]
            level = group.level[response.table][response.records[observation_indices]] + unit_ranks * (
                group.kind == "units"
            )
            eta = eta + (loading.matrix[observation_indices] * effects[name][level][:, loading.effects]).sum(
                axis=1
            )
        etas.append(eta)
    return observation_indices, etas


def compute_log_likelihood(design, values, effects):
    """Return the log likelihood, including all normalising constants."""
    residuals, counts = {}, []
    log_likelihood = sum(
        _compute_event_log_likelihood(design, event, values, effects) for event in design.events
    )
    for response_index, response in enumerate(design.responses):
        indices, etas = compute_predictors(design, response, values, effects)
        y = response.y[indices]
        is_observed = ~np.isnan(y)
        if response.residual:
            covariance = reference_residuals.build_observed_covariance(
                response, values.family[response_index]
            )
            log_likelihood += stats.multivariate_normal.logpdf((y - etas[0])[is_observed], cov=covariance)
        elif any(response_index in members for members in design.correlated_residuals):
            residuals[response_index] = dict(
                zip(response.records[indices[is_observed]], (y - etas[0])[is_observed], strict=True)
            )
        else:
            data = {key: column[indices[is_observed]] for key, column in response.data.items()}
            log_densities = reference_families.compute_family_log_likelihood(
                response.family,
                y[is_observed],
                [eta[is_observed] for eta in etas],
                values.family[response_index],
                data,
            )
            log_likelihood += log_densities.sum()
        if response.family.name == "poisson":
            sum_indices = {
                "remainder": response.remainder[indices],
                "constraint": response.constraint_index[indices],
            }
            counts.append(pd.DataFrame({"y": y, "rate": np.exp(etas[0]), **sum_indices}))
    for members, covariance in _iterate_residual_covariances(design, values):
        for record in {record for response_index in members for record in residuals[response_index]}:
            observed_members = [
                k for k, response_index in enumerate(members) if record in residuals[response_index]
            ]
            record_residuals = [residuals[members[k]][record] for k in observed_members]
            log_likelihood += stats.multivariate_normal.logpdf(
                record_residuals, cov=covariance[np.ix_(observed_members, observed_members)]
            )
    return log_likelihood + (
        _compute_rate_sum_terms(design, pd.concat(counts).to_records()) if counts else 0.0
    )


def _compute_log_hazard(design, event, hazard, values, effects):
    rows = np.repeat(event.rows, hazard.times.shape[1])

    def evaluate_predictor(predictor):
        eta = predictor.matrix @ values.coefficients[predictor.coefficients] + predictor.offset
        for name, loading in predictor.loadings.items():
            row_effects = effects[name][design.groups[name].level[""][rows]]
            eta = eta + (loading.matrix * row_effects[:, loading.effects]).sum(axis=1)
        return eta

    log_hazard = evaluate_predictor(hazard.linear)
    for term in hazard.associations:
        log_hazard += (
            values.coefficients[term.coefficient] * term.multiplier * evaluate_predictor(term.predictor)
        )
    shapes = (
        np.ones(len(event.rows)) if hazard.shape_index is None else values.coefficients[hazard.shape_index]
    )
    return log_hazard.reshape(hazard.times.shape) + np.log(shapes)[:, None]


def _compute_event_log_likelihood(design, event, values, effects):
    rates = np.exp(_compute_log_hazard(design, event, event.quadrature.hazard, values, effects))
    cumulative_hazard = (rates * event.quadrature.weights[:, 0]).sum(axis=1)
    log_hazard = _compute_log_hazard(design, event, event.hazard_at_stop, values, effects)[:, 0]
    is_exact = ~event.is_interval_censored
    exact_terms = (event.count * log_hazard - cumulative_hazard)[is_exact]
    return exact_terms.sum() + stats.expon.logcdf(cumulative_hazard[~is_exact]).sum()


def _iterate_residual_covariances(design, values):
    for members, correlation in zip(design.correlated_residuals, values.residual_correlation, strict=True):
        sd = np.array([values.family[member][0] for member in members])
        yield members, correlation * np.outer(sd, sd)


def _compute_rate_sum_terms(design, counts):
    """Return the log likelihood terms of the remainders and the zero-truncation constraints."""
    y, rate, remainder, constraint_index = (counts[name] for name in ("y", "rate", "remainder", "constraint"))
    pooled_rates = [rate[remainder == i].sum() for i in range(len(design.remainders))]
    log_probability = stats.poisson.logpmf(design.remainders, pooled_rates).sum()
    for is_selected in (constraint_index == index for index in range(design.constraint_count)):
        log_probability -= stats.poisson.logsf(0, rate[is_selected].sum())
        if not (y[is_selected] > 0).any():
            zero_probability = stats.poisson.pmf(0, rate[is_selected & np.isnan(y) & (remainder < 0)].sum())
            for i in set(remainder[is_selected]) - {-1}:
                proportion = rate[is_selected & (remainder == i)].sum() / pooled_rates[i]
                zero_probability *= stats.binom.pmf(0, design.remainders[i], proportion)
            log_probability += np.log1p(-zero_probability)
    return log_probability


# The latent effects


def _split_series(group):
    """Return the level indices of each series of a latent process."""
    return np.split(np.arange(len(group.gap)), np.flatnonzero(np.isinf(group.gap))[1:])


def _compute_series_covariance(group, levels, values):
    times = np.cumsum([0, *group.gap[levels[1:]]])
    stationary, transition = values.compute_covariance(group.name), values.transition[group.name]

    def compute_cross_covariance(t, s):
        if t < s:
            return compute_cross_covariance(s, t).T
        if group.kind == "car1":
            return np.diag(np.diag(transition) ** (t - s)) @ stationary
        return np.linalg.matrix_power(transition, int(t - s)) @ stationary

    return np.block([[compute_cross_covariance(t, s) for s in times] for t in times])


def compute_effects_covariance(group, values):
    """Return the joint covariance of all effects of `group`, ordered by level and then by effect."""
    if group.is_process:
        return block_diag(
            *(_compute_series_covariance(group, levels, values) for levels in _split_series(group))
        )
    return np.kron(np.eye(len(group.labels)), values.compute_covariance(group.name))


def compute_effects_log_density(design, values, effects):
    log_density = 0.0
    for name, group in design.groups.items():
        if group.is_process:
            for levels in _split_series(group):
                covariance = _compute_series_covariance(group, levels, values)
                log_density += stats.multivariate_normal.logpdf(effects[name][levels].ravel(), cov=covariance)
        else:
            log_density += np.sum(
                stats.multivariate_normal.logpdf(effects[name], cov=values.compute_covariance(name))
            )
    return log_density


# A model whose outcomes are all Gaussian, as y = X alpha + offset + Z b + residual


def build_linear_model(design, values):
    """Return y minus the offset, X, Z, and the covariances of b and of the residuals. b is ordered by group."""
    sizes = [len(group.labels) * len(group.effects) for group in design.groups.values()]
    column_offsets = dict(zip(design.groups, np.cumsum([0, *sizes]), strict=False))
    rows = [
        (response_index, index)
        for response_index, response in enumerate(design.responses)
        for index in np.flatnonzero(~np.isnan(response.y))
    ]
    y, sd, record = np.zeros((3, len(rows)))
    x, z = np.zeros((len(rows), len(design.coefficients))), np.zeros((len(rows), sum(sizes)))
    for i, (response_index, observation_index) in enumerate(rows):
        response = design.responses[response_index]
        (predictor,), record[i] = response.predictors, response.records[observation_index]
        outcome = (
            np.log(response.y[observation_index])
            if response.family.name == "log_normal"
            else response.y[observation_index]
        )
        y[i] = outcome - predictor.offset[observation_index]
        sd[i] = _get_gaussian_sd(
            values.family[response_index],
            {key: column[observation_index] for key, column in response.data.items()},
        )
        x[i, predictor.coefficients] = predictor.matrix[observation_index]
        for name, loading in predictor.loadings.items():
            group = design.groups[name]
            level = group.level[response.table][response.records[observation_index]]
            z[i, column_offsets[name] + level * len(group.effects) + loading.effects] = loading.matrix[
                observation_index
            ]
    residual_correlation, row_responses = (
        np.eye(len(design.responses)),
        [response_index for response_index, _ in rows],
    )
    for members, correlation in zip(design.correlated_residuals, values.residual_correlation, strict=True):
        residual_correlation[np.ix_(members, members)] = correlation
    residual = (
        residual_correlation[np.ix_(row_responses, row_responses)]
        * np.equal.outer(record, record)
        * np.outer(sd, sd)
    )
    for response_index, response in enumerate(design.responses):
        if response.residual:
            indices = np.flatnonzero(np.equal(row_responses, response_index))
            residual[np.ix_(indices, indices)] = reference_residuals.build_observed_covariance(
                response, values.family[response_index]
            )
    group_covariances = [compute_effects_covariance(group, values) for group in design.groups.values()]
    return y, x, z, block_diag(np.empty((0, 0)), *group_covariances), residual


def compute_log_marginal_likelihood(design, values):
    y, x, z, effects, residual = build_linear_model(design, values)
    return stats.multivariate_normal.logpdf(y, x @ values.coefficients, z @ effects @ z.T + residual)


# The priors


def iterate_prior_quantities(design, priors, values):
    """Yield each prior with the quantity on which it is a density. No Jacobian is included."""
    is_free = priors.basis.any(axis=0)
    standardized = np.zeros(len(is_free))
    standardized[is_free] = np.linalg.solve(
        priors.basis[np.ix_(is_free, is_free)], (values.coefficients - priors.shift)[is_free]
    )
    for prior in priors.coefficients:
        yield (
            prior.distribution,
            (standardized if prior.is_standardized else values.coefficients)[prior.indices],
        )
    for smooth, prior, (sd,) in zip(design.smooths, priors.smooths, values.smooth_sd, strict=True):
        yield prior.sd.distribution, sd
        yield Normal(0, sd), values.coefficients[smooth.coefficients]
    for family_priors, parameters in zip(priors.family_parameters, values.family, strict=True):
        yield from (
            (prior.distribution, x**prior.power)
            for prior, x in zip(family_priors, parameters, strict=True)
            if prior
        )
    for index, prior in priors.structured_residuals.items():
        response, parameters = design.responses[index], values.family[index]
        if not prior.matrix:
            yield from reference_residuals.iterate_scalar_quantities(response, prior, parameters)
            continue
        for sds, correlations in reference_residuals.split_strata(response, parameters):
            covariance = reference_residuals.build_visit_covariance(response.residual, sds, correlations)
            yield from _iterate_block_quantities(prior.matrix, covariance, covariance)
    for block, (_, covariance) in zip(
        priors.residuals, _iterate_residual_covariances(design, values), strict=True
    ):
        yield from _iterate_block_quantities(block, covariance, covariance)
    for name, group in design.groups.items():
        covariance = noise_covariance = values.compute_covariance(name)
        if group.kind == "var1":
            transition = values.transition[name]
            elements = [
                transition[row, column] for block in group.blocks for row in block for column in block
            ]
            yield from zip(priors.groups[name].transition, elements, strict=True)
            covariance = noise_covariance = covariance - transition @ covariance @ transition.T
        elif group.is_process:
            autocorrelation = np.diag(values.transition[name])
            yield from zip(priors.groups[name].transition, autocorrelation, strict=True)
            products = np.outer(autocorrelation, autocorrelation)
            noise_covariance = covariance * (1 - products if group.kind == "ar1" else -np.log(products))
        for block in priors.groups[name].blocks:
            block_indices = np.ix_(block.effects, block.effects)
            yield from _iterate_block_quantities(
                block, covariance[block_indices], noise_covariance[block_indices]
            )


def _iterate_block_quantities(block, covariance, noise_covariance):
    if block.matrix:
        yield block.matrix, noise_covariance
        return
    if block.is_standardized:
        inverse_basis = np.linalg.inv(block.basis)
        covariance, noise_covariance = (
            inverse_basis @ covariance @ inverse_basis.T,
            inverse_basis @ noise_covariance @ inverse_basis.T,
        )
    for prior, variance in zip(block.sds, np.diag(covariance), strict=True):
        yield prior.distribution, variance ** (prior.power / 2)
    if block.correlation:
        yield (
            block.correlation,
            noise_covariance / np.sqrt(np.outer(np.diag(noise_covariance), np.diag(noise_covariance))),
        )


def flatten_free_quantities(design, priors, values):
    """Return the non-fixed quantities on which `compute_log_prior` is a density, as one vector."""
    quantities = [np.empty(0)]
    for prior, x in iterate_prior_quantities(design, priors, values):
        if not isinstance(prior, Fixed):
            includes_diagonal = not hasattr(prior, "eta")
            quantities.append(
                x[np.triu_indices(len(x), 1 - includes_diagonal)] if np.ndim(x) == 2 else np.ravel(x)
            )
    return np.concatenate(quantities)


def compute_log_prior(design, priors, values):
    """Return the log prior up to a constant: -inf outside the support, or if a fixed value differs."""
    return sum(
        _compute_quantity_log_prior(prior, x) for prior, x in iterate_prior_quantities(design, priors, values)
    )


def _compute_quantity_log_prior(prior, x):
    if isinstance(prior, Fixed):
        return 0.0 if np.allclose(x, prior.value, rtol=1e-9) else -np.inf
    if isinstance(prior, MultivariateNormal):
        return stats.multivariate_normal.logpdf(x, prior.mean, np.linalg.inv(prior.precision))
    if np.ndim(x) == 2:
        if hasattr(prior, "eta"):
            return (prior.eta - 1) * np.linalg.slogdet(x)[1]
        return stats.invwishart.logpdf(x, prior.df, prior.scale)
    if np.any(x < prior.lower) or np.any(x > prior.upper):
        return -np.inf
    base_prior = (
        prior if hasattr(prior, "name") else prior.base_distribution
    )  # a truncated prior has no `name` attribute
    return 0.0 if base_prior.name == "flat" else np.sum(SCALAR_PRIORS[base_prior.name](base_prior).logpdf(x))
