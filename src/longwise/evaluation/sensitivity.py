"""Power-scaling prior sensitivity (Kallioinen et al.): the change in each posterior when the prior is raised to `POWER`.

Each prior's density is taken on the quantity that it names, without the sampler's Jacobians. Otherwise the
result would depend on the internal parameterisation, and a flat prior would have a non-zero sensitivity.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.design import Design
from longwise.evaluation.psis import compute_psis_weights
from longwise.inference.density.subjects import standardize_coefficients
from longwise.model.covariance.queries import get_residual_sds
from longwise.model.parameters import ParameterValues
from longwise.model.structure import Response
from longwise.posterior.draws import select_posterior_draws
from longwise.posterior.result import Posterior
from longwise.posterior.summary import build_label_frame
from longwise.priors.distributions import LKJ, Distribution, InverseWishart, MultivariateNormal
from longwise.priors.matrices import join_covariance, split_covariance
from longwise.priors.structure import BlockPrior, Priors, ScalarPrior, StructuredResidualPrior

POWER = 1.01
SENSITIVITY_THRESHOLD = 0.05
_MAX_DRAWS, _VALUE_BUDGET, _MIN_DRAWS = 10_000, 400_000, 1000
_NOISE_MULTIPLIER = 3


def compute_log_priors(design: Design, priors: Priors, values: ParameterValues) -> dict[str, FloatArray]:
    """Return the log prior of each draw up to a constant, by the first component of its key in [priors]."""
    log_priors: dict[str, FloatArray] = {}
    for key, term in _iterate_log_prior_terms(design, priors, values):
        log_priors[key] = log_priors.get(key, 0.0) + term
    return log_priors


def _iterate_log_prior_terms(
    design: Design, priors: Priors, values: ParameterValues
) -> Iterator[tuple[str, FloatArray]]:
    standardised_values = standardize_coefficients(priors, values.coefficients)
    for prior in priors.coefficients:
        parameter_draws = (standardised_values if prior.is_standardized else values.coefficients)[
            :, prior.indices
        ]
        if isinstance(prior.distribution, MultivariateNormal):
            parameter_draws = parameter_draws - prior.distribution.mean
            yield (
                "coefficients",
                -0.5 * (parameter_draws @ prior.distribution.precision * parameter_draws).sum(axis=1),
            )
        elif isinstance(prior.distribution, Distribution):
            yield "coefficients", prior.distribution.log_density(parameter_draws).sum(axis=1)
    # As for a group's effects, the weights' distribution given their sd is part of the model and is not scaled.
    for smooth, sd in zip(priors.smooths, values.smooth_sd, strict=True):
        yield from (("smooth_sd", term) for term in _iterate_scalar_terms(smooth.sd, sd[:, 0]))
    for name, group in design.groups.items():
        group_prior, covariance = priors.groups[name], values.compute_covariance(name)
        process_noise = (
            group.process.compute_process_noise(covariance, values.transition[name])
            if group.is_process
            else covariance
        )
        if group.has_cross_lags:  # Its sd priors describe the innovation too.
            covariance = process_noise
        for block in group_prior.blocks:
            row_indices, column_indices = np.ix_(block.effects, block.effects)
            terms = _iterate_block_terms(
                block,
                covariance[:, row_indices, column_indices],
                process_noise[:, row_indices, column_indices],
            )
            yield from ((name, term) for term in terms)
        for element, distribution in zip(
            group.list_transition_elements(), group_prior.transition, strict=True
        ):
            yield from (
                (name, term)
                for term in _iterate_scalar_terms(
                    ScalarPrior(distribution), values.transition[name][:, *element]
                )
            )
    for response, family_priors, family_draws in zip(
        design.responses, priors.family_parameters, values.family, strict=True
    ):
        for parameter, scalar_prior, parameter_draws in zip(
            response.parameters, family_priors, family_draws.T, strict=True
        ):
            yield from (
                (parameter.prior_key, term) for term in _iterate_scalar_terms(scalar_prior, parameter_draws)
            )
    for index, structured_prior in priors.structured_residuals.items():
        terms = _iterate_structure_terms(design.responses[index], structured_prior, values.family[index])
        yield from (("residual", term) for term in terms)
    residual_sets = zip(
        priors.residuals, design.correlated_residuals, values.residual_correlation, strict=True
    )
    for block, response_indices, correlation in residual_sets:
        covariance = join_covariance(get_residual_sds(design, values, response_indices), correlation)
        yield from (("residual", term) for term in _iterate_block_terms(block, covariance, covariance))


def _iterate_structure_terms(
    response: Response, prior: StructuredResidualPrior, parameters: FloatArray
) -> Iterator[FloatArray]:
    residual = response.residual
    assert residual is not None
    for stratum_index in range(len(residual.strata)):
        if prior.matrix:
            covariance = residual.compute_covariance(parameters, None, stratum_index)
            yield from _iterate_block_terms(prior.matrix, covariance, covariance)
            continue
        sds, correlations = residual.split_parameters(parameters, stratum_index)
        scalar_draws = *sds.T, *residual.structure.convert_to_prior_scale(list(correlations.T))
        for scalar_prior, draws in zip(
            (*prior.sds, *map(ScalarPrior, prior.correlations)), scalar_draws, strict=True
        ):
            yield from _iterate_scalar_terms(scalar_prior, draws)


def _iterate_scalar_terms(prior: ScalarPrior | None, parameter_draws: FloatArray) -> Iterator[FloatArray]:
    if prior and isinstance(prior.distribution, Distribution):
        yield prior.distribution.log_density(parameter_draws ** float(prior.power))


def _iterate_block_terms(
    prior: BlockPrior, covariance: FloatArray, process_noise: FloatArray
) -> Iterator[FloatArray]:
    """For a latent process, matrix and correlation priors apply to `process_noise`, and sd
    priors to the stationary sds.
    """
    if isinstance(prior.matrix, InverseWishart):
        exponent = prior.matrix.df + len(prior.effects) + 1
        trace = (np.linalg.inv(process_noise) * prior.matrix.scale).sum(axis=(1, 2))
        yield -0.5 * (exponent * np.linalg.slogdet(process_noise)[1] + trace)
    if prior.is_standardized:
        inverse_basis = np.linalg.inv(prior.basis)
        covariance = inverse_basis @ covariance @ inverse_basis.T
        process_noise = inverse_basis @ process_noise @ inverse_basis.T
    for sd_prior, sd in zip(prior.sds, split_covariance(covariance)[0].T, strict=False):
        yield from _iterate_scalar_terms(sd_prior, sd)
    if isinstance(prior.correlation, LKJ):
        yield (prior.correlation.eta - 1) * np.linalg.slogdet(split_covariance(process_noise)[1])[1]


def compute_prior_sensitivity(posterior: Posterior) -> pd.DataFrame:
    """Return one row for each row of the summary. docs/checking.md defines the columns."""
    design, samples = posterior.design, posterior.samples
    draw_count = min(max(_VALUE_BUDGET // len(samples.is_free), _MIN_DRAWS), _MAX_DRAWS)
    draws = select_posterior_draws(design, samples, draw_count, with_effects=False, allow_repeats=False)
    parameter_draws = draws.flat_values[:, samples.is_free]
    log_priors = compute_log_priors(design, posterior.prepared_model.priors, draws.values)
    centred_log_priors = np.stack(list(log_priors.values()), axis=1)
    centred_log_priors = np.nan_to_num(centred_log_priors - np.median(centred_log_priors, axis=0))
    log_weights, pareto_k = compute_psis_weights(
        np.outer(centred_log_priors.sum(axis=1), [1 / POWER - 1, POWER - 1])
    )
    weights, distance = np.exp(log_weights).T, _JensenShannonDistance(parameter_draws)
    sensitivity = np.mean([distance(draw_weights) for draw_weights in weights], axis=0) / np.log2(POWER)
    # Cyclically shifted weights are independent of the draws, so they estimate the Monte Carlo error.
    noise = np.mean([distance(np.roll(weights[1], len(parameter_draws) * i // 5)) for i in (1, 2, 3)], axis=0)
    noise /= np.log2(POWER)
    shifts = (
        ((parameter_draws - parameter_draws.mean(axis=0)) / parameter_draws.std(axis=0)).T
        @ centred_log_priors
        / len(parameter_draws)
        * np.log(2)
    )
    return build_label_frame(posterior.parameters).assign(
        sensitivity=sensitivity,
        noise=noise,
        sensitive=sensitivity
        > np.maximum(SENSITIVITY_THRESHOLD, _NOISE_MULTIPLIER * np.sqrt(noise * np.median(noise))),
        shift=shifts.sum(axis=1),
        prior=np.array(list(log_priors), object)[np.abs(shifts).argmax(axis=1)],
        pareto_k=pareto_k.max(),
    )


class _JensenShannonDistance:
    """The cumulative Jensen-Shannon distance between the unweighted and weighted draws of each column."""

    def __init__(self, draws: FloatArray) -> None:
        self._order = np.argsort(draws.T, axis=1)
        self._widths = np.diff(np.take_along_axis(draws.T, self._order, axis=1), axis=1)
        self._unweighted_cdf = np.arange(1, len(draws)) / len(draws)

    def __call__(self, weights: FloatArray) -> FloatArray:
        weighted_cdf = np.cumsum(weights[self._order], axis=1)[:, :-1]
        # The distance differs between the CDF and the survival function, so the larger is used.
        return np.maximum(
            self._compute_directed_distance(self._unweighted_cdf, weighted_cdf),
            self._compute_directed_distance(1 - self._unweighted_cdf, 1 - weighted_cdf),
        )

    def _compute_directed_distance(self, p: FloatArray, q: FloatArray) -> FloatArray:
        cdf_sum = p + q
        divergence = p * np.log2(2 * p / cdf_sum) + q * np.log2(2 * q / cdf_sum)
        return np.sqrt(
            np.maximum((divergence * self._widths).sum(axis=1), 0) / (cdf_sum * self._widths).sum(axis=1)
        )
