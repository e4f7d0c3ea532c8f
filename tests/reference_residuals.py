"""Dense covariance matrices of the residual structures, from their textbook definitions."""

import numpy as np
from scipy.linalg import toeplitz


def split_strata(response, parameters):
    """Return each stratum's sds and correlation parameters."""
    kinds = np.array([parameter.kind for parameter in response.parameters])
    stratum_count = len(response.residual.strata)
    sds, correlations = parameters[kinds == "sd"], parameters[kinds != "sd"]
    return list(zip(np.split(sds, stratum_count), np.split(correlations, stratum_count), strict=True))


def build_visit_covariance(residual, sds, correlations):
    """Return the covariance matrix over all visits."""
    size, name = len(residual.visits), residual.structure.name.removesuffix("h")
    distance = np.abs(np.subtract.outer(residual.times, residual.times)) / residual.step
    matrix = np.eye(size)
    for pair_index, (j, k) in enumerate(zip(*np.triu_indices(size, 1), strict=True)):
        match name:
            case "us":
                matrix[j, k] = correlations[pair_index]
            case "cs":
                matrix[j, k] = correlations[0]
            case "ar1" | "car1":
                matrix[j, k] = correlations[0] ** distance[j, k]
            case "toep":
                matrix[j, k] = correlations[int(distance[j, k]) - 1]
            case "ad":
                matrix[j, k] = np.prod(correlations[j:k])
        matrix[k, j] = matrix[j, k]
    return matrix * np.outer(sds, sds)


def build_observed_covariance(response, parameters):
    """Return the covariance matrix of all the observed residuals of `response`."""
    residual, is_observed = response.residual, ~np.isnan(response.y)
    matrices = np.array(
        [build_visit_covariance(residual, *pair) for pair in split_strata(response, parameters)]
    )
    series, visit, stratum = (
        index[is_observed] for index in (residual.series_index, residual.visit_index, residual.stratum_index)
    )
    return matrices[stratum[:, None], visit[:, None], visit] * np.equal.outer(series, series)


def compute_partial_autocorrelations(autocorrelations):
    """Solve the Yule-Walker equations of each order."""
    return [
        np.linalg.solve(toeplitz([1, *autocorrelations[: order - 1]]), autocorrelations[:order])[-1]
        for order in range(1, len(autocorrelations) + 1)
    ]


def iterate_scalar_quantities(response, prior, parameters):
    """Yield each scalar prior of a structure other than `us`, with the quantity on which it is a density."""
    for sds, correlations in split_strata(response, parameters):
        for sd_prior, sd in zip(prior.sds, sds, strict=True):
            yield sd_prior.distribution, sd**sd_prior.power
        if response.residual.structure.name.startswith("toep"):
            correlations = compute_partial_autocorrelations(correlations)
        yield from zip(prior.correlations, correlations, strict=True)
