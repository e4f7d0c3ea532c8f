"""Draws the global parameters from their priors, and finds those that the priors fix."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray
from longwise.design.design import Design
from longwise.errors import ModelError
from longwise.model.covariance.queries import get_sd_index
from longwise.model.covariance.structured import StructuredResidual
from longwise.model.parameters import ParameterValues, flatten_values, list_parameters
from longwise.model.processes.diagonal import DiagonalProcess
from longwise.model.structure import Group, Parameter, Response
from longwise.priors.distributions import LKJ, Distribution, Fixed, MultivariateNormal, Normal
from longwise.priors.matrices import join_covariance, split_covariance
from longwise.priors.quantiles import PRIOR_DRAW_COUNT, build_quantile_table
from longwise.priors.structure import (
    BlockPrior,
    CovariancePrior,
    Priors,
    ScalarPrior,
    StructuredResidualPrior,
)

Shape = tuple[int, ...]
MAX_ORDERING_ATTEMPTS = 10_000
_MAX_STABILITY_ATTEMPTS = 5000


def draw_values(
    design: Design, priors: Priors, rng: np.random.Generator, shape: Shape = ()
) -> ParameterValues:
    """Draw every global parameter from its prior, with `shape` as the leading axes."""
    return _sample_values(design, priors, _PriorSampler(rng, shape))


def find_fixed_parameters(design: Design, priors: Priors) -> BoolArray:
    """Return a mask over `list_parameters(design)` of the parameters that are constant under the priors."""
    return ~np.isnan(compute_fixed_values(design, priors))


def compute_fixed_values(design: Design, priors: Priors) -> FloatArray:
    """Return, for each of `list_parameters(design)`, the value at which the priors fix it, or NaN."""
    return np.array(
        flatten_values(design, _sample_values(design, priors, _PriorSampler(None, ()))), dtype=float
    )


def summarize_covariance_priors(
    design: Design, priors: Priors, draws: int = PRIOR_DRAW_COUNT, seed: int = 0
) -> pd.DataFrame:
    """Return prior quantiles of the sds, correlations and autocorrelations, with summary labels; NaN if improper."""
    sampler = _PriorSampler(np.random.default_rng(seed), (draws,), require_proper=False)
    values = _sample_values(design, priors, sampler, _PriorSampler(None, (draws,)))
    labels = pd.DataFrame(list_parameters(design), columns=list(Parameter._fields))
    indices = np.flatnonzero(labels["kind"].isin(["sd", "correlation", "autocorrelation", "transition"]))
    flat = flatten_values(design, values)
    samples = np.array([flat[index] for index in indices]).reshape(len(indices), draws).T
    return build_quantile_table(labels.iloc[indices].reset_index(drop=True), samples)


class _PriorSampler:
    """With `rng=None` every random variate is NaN, so only the values that the priors fix are finite."""

    def __init__(self, rng: np.random.Generator | None, shape: Shape, require_proper: bool = True) -> None:
        self.rng, self.shape, self.require_proper = rng, shape, require_proper

    def draw_scalar(self, distribution: Distribution | Fixed, *event_shape: int) -> FloatArray:
        shape = (*self.shape, *event_shape)
        if isinstance(distribution, Fixed):
            return np.full(shape, distribution.value, dtype=float)
        if self.rng is None or not (distribution.is_proper or self.require_proper):
            return np.full(shape, np.nan)
        if not distribution.is_proper:
            raise ModelError(f"Nothing can be drawn from {distribution}. Give proper priors under [priors].")
        return distribution.draw_samples(self.rng, shape)

    def draw_vector(self, priors: Sequence[ScalarPrior]) -> FloatArray:
        samples = np.empty((*self.shape, len(priors)))
        for index, prior in enumerate(priors):
            with np.errstate(divide="ignore"):  # a vague precision can round to 0
                samples[..., index] = self.draw_scalar(prior.distribution) ** (1 / prior.power)
        return samples

    def draw_coefficients(self, priors: Priors) -> FloatArray:
        samples = np.zeros((*self.shape, len(priors.shift)))
        is_standardized = np.zeros(len(priors.shift), dtype=bool)
        for prior in priors.coefficients:
            is_standardized[prior.indices] = prior.is_standardized
            if not isinstance(prior.distribution, MultivariateNormal):
                samples[..., prior.indices] = self.draw_scalar(prior.distribution, len(prior.indices))
            else:
                samples[..., prior.indices] = (
                    prior.distribution.draw_samples(self.rng, self.shape) if self.rng else np.nan
                )
        if self.rng is None or not is_standardized.any():
            return samples
        # Coefficients with stated priors were drawn in the user's units. Solve for their standardised values.
        is_stated = ~is_standardized & priors.basis.any(axis=1)
        standardized_contribution = (
            priors.shift + samples[..., is_standardized] @ priors.basis[:, is_standardized].T
        )
        inverse = np.linalg.inv(priors.basis[np.ix_(is_stated, is_stated)])
        coefficients = (
            standardized_contribution
            + (samples - standardized_contribution)[..., is_stated] @ inverse.T @ priors.basis[:, is_stated].T
        )
        return np.where(is_standardized, coefficients, samples)

    def draw_matrix(self, block: BlockPrior) -> FloatArray:
        size, joint_prior = len(block.effects), block.matrix or block.correlation or Fixed(np.eye(1))
        if isinstance(joint_prior, Fixed):
            return np.tile(joint_prior.value, (*self.shape, 1, 1))
        if self.rng is None:
            return np.full((*self.shape, size, size), np.nan)
        if isinstance(joint_prior, LKJ):
            return joint_prior.draw_samples(self.rng, size, self.shape)
        return joint_prior.draw_samples(self.rng, self.shape)

    def draw_block(
        self, block: BlockPrior, innovation_ratio: FloatArray | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Draw the sds and correlations of `block`.

        For a latent process, `innovation_ratio` is its process noise covariance over its stationary
        covariance.
        """
        sd, correlation = split_covariance(self.draw_matrix(block))
        if innovation_ratio is not None:
            ratio_scale, ratio_correlation = split_covariance(innovation_ratio)
            sd, correlation = sd / ratio_scale, np.where(correlation == 0, 0, correlation / ratio_correlation)
        if block.sds:
            sd = self.draw_vector(block.sds)
        if block.is_standardized:
            return split_covariance(block.basis @ join_covariance(sd, correlation) @ block.basis.T)
        return sd, correlation

    def draw_group(self, group: Group, prior: CovariancePrior) -> tuple[FloatArray, FloatArray, FloatArray]:
        size = len(group.effects)
        sd, correlation = np.empty((*self.shape, size)), np.zeros((*self.shape, size, size))
        transition = self.draw_transition(group, prior)
        process = group.process if group.is_process else None
        for block in prior.blocks:
            indices = np.array(block.effects)
            innovation_ratio = (
                process.compute_noise_ratio(transition[..., indices[:, None], indices])
                if isinstance(process, DiagonalProcess)
                else None
            )
            sd[..., indices], correlation[..., indices[:, None], indices] = self.draw_block(
                block, innovation_ratio
            )
        for effects in group.blocks if group.has_cross_lags else ():  # So far they describe the innovation.
            index = (..., *np.ix_(effects, effects))
            innovation = join_covariance(sd[..., effects], correlation[index])
            stationary = group.process.compute_stationary_covariance(innovation, transition[index])
            sd[..., effects], correlation[index] = split_covariance(stationary)
        return sd, correlation, transition

    def draw_transition(self, group: Group, prior: CovariancePrior) -> FloatArray:
        """Draw the elements from their priors, conditional on each block of the matrix being stable."""
        transition = self._draw_elements(group, prior)
        if not group.has_cross_lags or np.isnan(transition).any():
            return transition
        for block in group.blocks:
            index = (..., *np.ix_(block, block))
            is_unstable = np.array(~group.process.is_stable(transition[index]))
            matrices = transition[index]
            for _ in range(_MAX_STABILITY_ATTEMPTS):
                if not is_unstable.any():
                    break
                sampler = _PriorSampler(self.rng, (int(is_unstable.sum()),))
                matrices[is_unstable] = proposals = sampler._draw_elements(group, prior)[index]
                is_unstable[is_unstable.copy()] = ~group.process.is_stable(proposals)
            else:
                raise ModelError(
                    f"[priors] {group.name}.{group.process.parameter_kind}: this prior hardly ever gives a stable "
                    "matrix, whose eigenvalues are all below 1 in modulus. Give it a smaller sd."
                )
            transition[index] = matrices
        return transition

    def _draw_elements(self, group: Group, prior: CovariancePrior) -> FloatArray:
        transition = np.zeros((*self.shape, len(group.effects), len(group.effects)))
        for element, distribution in zip(group.list_transition_elements(), prior.transition, strict=True):
            transition[..., *element] = self.draw_scalar(distribution)
        return transition

    def draw_structured_residual(
        self, residual: StructuredResidual, prior: StructuredResidualPrior
    ) -> FloatArray:
        arrays = []
        for _ in residual.strata:
            if prior.matrix:
                sd, correlation = self.draw_block(prior.matrix)
                arrays += [sd, correlation[..., *np.triu_indices(residual.sd_count, 1)]]
            else:
                correlations = [self.draw_scalar(distribution, 1) for distribution in prior.correlations]
                arrays += [
                    self.draw_vector(prior.sds),
                    *residual.structure.convert_from_prior_scale(correlations),
                ]
        return np.concatenate(arrays, axis=-1)

    def draw_family_parameters(self, response: Response, priors: Sequence[ScalarPrior | None]) -> FloatArray:
        """Draw the family parameters. Ordered ones have the product of their priors, conditional on their order."""
        complete_priors = [prior or ScalarPrior(Fixed(np.nan)) for prior in priors]
        samples = self.draw_vector(complete_priors)
        increasing_indices = np.array(
            [
                index
                for index, parameter in enumerate(response.parameters)
                if parameter.support == "increasing" and index
            ],
            int,
        )
        ordered_indices = np.union1d(increasing_indices - 1, increasing_indices)
        if len({complete_priors[index] for index in ordered_indices}) == 1:
            samples[..., ordered_indices] = np.sort(samples[..., ordered_indices])
        for _ in range(MAX_ORDERING_ATTEMPTS):
            is_unordered = (samples[..., increasing_indices] <= samples[..., increasing_indices - 1]).any(
                axis=-1, keepdims=True
            )
            if not is_unordered.any():
                return samples
            samples = np.where(is_unordered, self.draw_vector(complete_priors), samples)
        raise ModelError(f"The priors of '{response.name}' hardly ever put its ordered parameters in order.")


def _sample_values(
    design: Design, priors: Priors, sampler: _PriorSampler, coefficient_sampler: _PriorSampler | None = None
) -> ParameterValues:
    coefficients = (coefficient_sampler or sampler).draw_coefficients(priors)
    smooth_sd = tuple(sampler.draw_vector([prior.sd]) for prior in priors.smooths)
    for prior, sd in zip(priors.smooths, smooth_sd, strict=True):
        coefficients[..., prior.coefficients] = sd * sampler.draw_scalar(
            Normal(0, 1), len(prior.coefficients)
        )
    groups = {name: sampler.draw_group(group, priors.groups[name]) for name, group in design.groups.items()}
    family = tuple(
        map(sampler.draw_family_parameters, design.responses, priors.family_parameters, strict=False)
    )
    for index, response in enumerate(design.responses):
        if response.residual:
            family[index][:] = sampler.draw_structured_residual(
                response.residual, priors.structured_residuals[index]
            )
    residuals = [sampler.draw_block(block) for block in priors.residuals]
    for members, (sd, _) in zip(design.correlated_residuals, residuals, strict=True):
        for index, member in enumerate(members):
            family[member][..., get_sd_index(design.responses[member])] = sd[..., index]
    return ParameterValues(
        coefficients,
        sd={name: samples[0] for name, samples in groups.items()},
        correlation={name: samples[1] for name, samples in groups.items()},
        transition={name: samples[2] for name, samples in groups.items() if design.groups[name].is_process},
        family=family,
        smooth_sd=smooth_sd,
        residual_correlation=tuple(correlation for _, correlation in residuals),
    )
