"""The variance that an observation adds to its first linear predictor, on the link scale.

These are the distribution-specific variances of Nakagawa, Johnson and Schielzeth (2017).
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, polygamma

from longwise.arrays import FloatArray
from longwise.families.base import ArraySequence, DataColumns, Family
from longwise.families.beta import BetaFamily
from longwise.families.dispersion import DISPERSION_PREDICTOR
from longwise.families.links import PROBABILITY_LINKS
from longwise.families.student_t import StudentTFamily

_QUADRATURE_NODE_COUNT = 40


def compute_observation_variance(
    family: Family,
    parameters: ArraySequence,
    data: DataColumns,
    eta: FloatArray,
    predictor_moments: Sequence[tuple[FloatArray, FloatArray]],
) -> FloatArray | float:
    """Return the variance for each draw. Under a dispersion formula it is the expectation over that formula's effects.

    `parameters` has the draws of each family parameter, and `data` the observed rows' columns. `eta` is the rows'
    average first predictor. `predictor_moments` has each predictor's mean and variance over the random effects.
    """
    log_mean = eta + predictor_moments[0][1] / 2
    if DISPERSION_PREDICTOR not in family.predictors:
        return _compute_conditional_variance(family.unwrapped, parameters, data, eta, log_mean)
    mean, variance = predictor_moments[family.predictors.index(DISPERSION_PREDICTOR)]
    nodes, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_NODE_COUNT)
    dispersion = np.exp(mean + np.sqrt(variance) * nodes[:, None])
    variances = _compute_conditional_variance(
        family.unwrapped, np.broadcast_arrays(dispersion, *parameters), data, eta, log_mean
    )
    return weights @ np.broadcast_to(variances, dispersion.shape) / weights.sum()


def _compute_conditional_variance(
    family: Family, parameters: ArraySequence, data: DataColumns, eta: FloatArray, log_mean: FloatArray
) -> FloatArray | float:
    if family.has_probability_link:
        return PROBABILITY_LINKS[family.link].variance
    if isinstance(family, BetaFamily):  # the variance of logit(y)
        return polygamma(1, parameters[0] * expit(eta)) + polygamma(1, parameters[0] * expit(-eta))
    if family.support == "count":
        return np.log1p(np.exp(-log_mean) + (1 / parameters[0] if len(parameters) else 0))
    if family.has_log_mean:  # the variance of the log of a gamma variable
        return polygamma(1, parameters[0])
    if isinstance(family, StudentTFamily):
        scale, df = parameters
        return np.divide(scale**2 * df, df - 2, out=np.full_like(df, np.inf), where=df > 2)
    if "known_sd" in data:  # the typical sampling variance of Higgins and Thompson (2002)
        weights = data["known_sd"] ** -2.0
        if len(weights) == 1:
            return float(1 / weights[0])
        return float((len(weights) - 1) * weights.sum() / (weights.sum() ** 2 - weights @ weights))
    return parameters[0] ** 2


def describe_observation_variance(family: Family, data: DataColumns) -> str:
    """Name the scale and the variance of `compute_observation_variance`; empty for an identity link."""
    if family.has_probability_link:
        link, unit = PROBABILITY_LINKS[family.link], " of one trial" * ("trials" in data)
        return f"the latent {link.distribution_name} scale{unit}, with residual variance {link.variance_text}"
    if isinstance(family.unwrapped, BetaFamily):
        return (
            "the logit scale, with the variance of the logit of a value between the bounds as the residual's"
        )
    if family.support == "count":
        dispersion = " + 1/shape" * ("negative_binomial" in family.name)
        component = " of the count part" * family.has_zero_part
        return f"the log scale{component}, with residual variance log(1 + 1/mean{dispersion})"
    if "known_sd" in data:
        return "its own scale, with the typical known variance as the residual's"
    return ("the log scale" + " of the positive values" * family.has_zero_part) * (family.link == "log")
