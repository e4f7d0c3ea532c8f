"""Converts priors to the form that the compiled steps require. An unsupported prior raises an error that names it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.design import Design
from longwise.errors import ModelError
from longwise.inference.gibbs.structs import FIXED, SEPARATE, WISHART, GibbsScalarPrior
from longwise.priors import distributions
from longwise.priors.distributions import LKJ, Distribution, Fixed, InverseWishart
from longwise.priors.structure import BlockPrior, Priors, ScalarPrior

# Sparse covariates stay sparse in the data's units, so those are used up to this condition number.
_MAX_CONDITION_NUMBER = 1e4


def make_unsupported_error(feature: str, alternative: str) -> ModelError:
    return ModelError(
        f"The method gibbs does not support {feature}. {alternative} The default method, hmc, supports this model."
    )


@dataclass(frozen=True, eq=False)
class CoefficientSpace:
    """The reported coefficients are `shift + basis @ values`, where `values` has a normal prior."""

    shift: FloatArray
    basis: FloatArray
    precision: FloatArray
    linear: FloatArray
    # Initial values are `center + scale @ noise`, for noise of unit scale.
    center: FloatArray
    scale: FloatArray


def build_coefficient_space(design: Design, priors: Priors) -> CoefficientSpace:
    is_free = np.asarray(priors.basis.any(axis=1))
    free_basis = priors.basis[np.ix_(is_free, is_free)]
    identity, basis = np.eye(len(free_basis)), priors.basis[:, is_free]
    to_standard = np.linalg.inv(free_basis)
    if (
        is_free.any()
        and np.linalg.cond(to_standard / np.linalg.norm(to_standard, axis=0)) < _MAX_CONDITION_NUMBER
    ):
        shift, basis = np.where(is_free, 0, priors.shift), np.eye(len(is_free))[:, is_free]
        center, scale = priors.shift[is_free], free_basis
    else:
        shift = priors.shift
        center, scale, to_standard = np.zeros(len(free_basis)), identity, identity
    precision, linear = np.zeros_like(free_basis), np.zeros(len(free_basis))
    mean: FloatArray
    prior_precision: FloatArray
    for prior in priors.coefficients:
        indices, distribution = prior.indices, prior.distribution
        if isinstance(distribution, distributions.Normal):
            mean = np.full(len(indices), distribution.mean)
            prior_precision = np.eye(len(indices)) / distribution.sd**2
        elif isinstance(distribution, distributions.MultivariateNormal):
            mean, prior_precision = distribution.mean, distribution.precision
        elif isinstance(distribution, Fixed) or distribution == distributions.Flat():
            continue
        else:
            raise make_unsupported_error(
                f"the prior {distribution} on the coefficient '{design.coefficients[indices[0]].term}'",
                "Give coefficients normal, multivariate_normal, flat or fixed priors, or the default ones.",
            )
        rows = to_standard[np.cumsum(is_free)[indices] - 1] if prior.is_standardized else basis[indices]
        precision += rows.T @ prior_precision @ rows
        linear += (
            rows.T
            @ prior_precision
            @ (mean + rows @ center if prior.is_standardized else mean - shift[indices])
        )
    return CoefficientSpace(shift, basis, precision, linear, center, scale)


def _get_term_weights(distribution: Distribution) -> dict[str, float] | None:
    """Return the weights of the terms in `compute_scalar_log_prior`, or None for an unsupported distribution."""
    match distribution:
        case (
            distributions.Truncated()
            | distributions.HalfNormal()
            | distributions.HalfT()
            | distributions.HalfCauchy()
        ):
            return _get_term_weights(distribution.base_distribution)
        case distributions.Flat() | distributions.Uniform():
            return {}
        case distributions.Normal(mean, sd):
            return {"square_weight": -0.5, "center": mean, "width": sd}
        case distributions.LogNormal(mean, sd):
            return {
                "square_weight": -0.5,
                "center": mean,
                "width": sd,
                "log_weight": -1,
                "is_log_scale": True,
            }
        case distributions.StudentT(df, location, scale):
            return {"log1p_square_weight": -(df + 1) / 2, "center": location, "width": scale * math.sqrt(df)}
        case distributions.Cauchy(location, scale):
            return _get_term_weights(distributions.StudentT(1, location, scale))
        case distributions.Exponential(rate):
            return {"linear_weight": -rate}
        case distributions.Gamma(shape, rate):
            return {"log_weight": shape - 1, "linear_weight": -rate}
        case distributions.InverseGamma(shape, scale):
            return {"log_weight": -shape - 1, "inverse_weight": -scale}
        case distributions.Beta(a, b):
            return {"log_weight": a - 1, "log_complement_weight": b - 1}
    return None


def build_scalar_prior(name: str, prior: ScalarPrior, unit: float = 1.0) -> GibbsScalarPrior:
    distribution = prior.distribution
    if isinstance(distribution, Fixed):
        return GibbsScalarPrior(lower=distribution.value, upper=distribution.value)
    if (weights := _get_term_weights(distribution)) is None:
        raise make_unsupported_error(
            f"the prior {distribution} in '{name}'", "Give a normal, gamma or uniform one."
        )
    lower, upper = distribution.support
    return GibbsScalarPrior(
        power=prior.power, unit=unit, lower=lower, upper=upper, **{"width": 1.0} | weights
    )


def _convert_to_matrix_prior(prior: ScalarPrior) -> InverseWishart | Fixed | None:
    """Return the equivalent prior on a 1 x 1 covariance, if any. A gamma precision is a 1 x 1 Wishart."""
    match prior.distribution, prior.power:
        case (distributions.Gamma(shape, scale), -2) | (distributions.InverseGamma(shape, scale), 2):
            return InverseWishart(2 * shape, np.array([[2 * scale]]))
        case Fixed(value), _:
            return Fixed(np.array([[value**2]]))
    return None


def build_covariance_fields(name: str, prior: BlockPrior, is_process: bool) -> dict[str, Any]:
    """Return the fields of a `GibbsBlock` that describe its covariance's prior, and the covariance if it is fixed."""
    size, to_standard, matrix = len(prior.effects), np.linalg.inv(prior.basis), prior.matrix
    if size == 1 and prior.sds and not (is_process or prior.is_standardized):
        matrix = _convert_to_matrix_prior(prior.sds[0])
    if isinstance(matrix, Fixed):
        return {"prior_kind": FIXED, "covariance": to_standard @ matrix.value @ to_standard.T}
    if matrix:
        return {"prior_kind": WISHART, "df": matrix.df, "scale": to_standard @ matrix.scale @ to_standard.T}
    correlation = prior.correlation or LKJ(1)
    if isinstance(correlation, Fixed) or any(isinstance(sd.distribution, Fixed) for sd in prior.sds):
        raise make_unsupported_error(
            f"a fixed sd or correlation in '{name}'",
            f"Fix the whole of '{name}.{'innovation' if is_process else 'covariance'}', or give it "
            "inverse_wishart, or give the sds distributions and the correlations lkj.",
        )
    units = np.ones(size) if prior.is_standardized else np.diag(prior.basis)
    return {
        "prior_kind": SEPARATE,
        "scale": np.zeros((size, size)),
        "eta": correlation.eta,
        "sd_priors": [build_scalar_prior(name, sd, unit) for sd, unit in zip(prior.sds, units, strict=True)],
    }
