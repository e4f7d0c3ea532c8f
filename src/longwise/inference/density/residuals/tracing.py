"""Records a residual structure on the tape: its parameters with their priors, and entries of its covariance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from longwise.arrays import IntArray
from longwise.compiled.tape import Tape, TracedVector
from longwise.inference.density import covariance as covariances
from longwise.inference.density.coordinates import CoordinateAllocator
from longwise.model.covariance.structured import StructuredResidual
from longwise.priors.distributions import Distribution, Fixed
from longwise.priors.structure import StructuredResidualPrior

ZERO_ENTRY, ONE_ENTRY, FIRST_VARIANCE_ENTRY = 0, 1, 2
_START_CORRELATION, _START_SD = 0.3, 0.6


def trace_residual_parameters(
    coordinates: CoordinateAllocator, residual: StructuredResidual, prior: StructuredResidualPrior
) -> np.ndarray:
    """Allocate the coordinates of every stratum, add their log prior, and return the parameters."""
    parameters: list[Any] = []
    for _ in residual.strata:
        if prior.matrix:
            ones = np.ones(residual.sd_count)
            factor = prior.matrix.basis @ covariances.trace_block_factor(
                coordinates, "residual", prior.matrix, ones
            )
            parameters += _split_factor(factor)
            continue
        parameters += [
            coordinates.trace_positive("residual sd", sd, _START_SD * prior.scale) for sd in prior.sds
        ]
        parameters += residual.structure.convert_from_prior_scale(
            [_trace_correlation(coordinates, residual, distribution) for distribution in prior.correlations]
        )
    return covariances.make_object_array(parameters)


def _split_factor(factor: np.ndarray) -> list[Any]:
    """Return the sds, and then the correlations above the diagonal by rows, of `factor @ factor.T`."""
    sds = [np.sqrt(row @ row) for row in factor]
    rows = [row / sd for row, sd in zip(factor, sds, strict=True)]
    return [*sds, *(rows[j] @ rows[k] for j, k in zip(*np.triu_indices(len(rows), 1), strict=True))]


def _trace_correlation(
    coordinates: CoordinateAllocator, residual: StructuredResidual, prior: Distribution | Fixed
) -> Any:
    if residual.structure.spacing == "time":
        return np.exp(covariances.trace_log_autocorrelation(coordinates, prior, residual.median_gap))
    return coordinates.trace_scalar("residual correlation", prior, -1.0, _START_CORRELATION)


def trace_covariance_entries(
    tape: Tape, residual: StructuredResidual, parameters: np.ndarray, keys: IntArray
) -> TracedVector:
    """Return 0, 1, and then the covariances at the `keys` of `index_covariance_entries`."""

    def gather(vectors: Sequence[Any], indices: IntArray) -> TracedVector:
        return tape.concatenate_vectors(vectors).take(indices)

    strata, first, second = np.unravel_index(keys, (len(residual.strata), *[len(residual.visits)] * 2))
    entries: list[Any] = [0.0, 1.0]
    for stratum_index in np.unique(strata).tolist():
        sds, correlations = residual.split_parameters(parameters, stratum_index)
        is_selected = strata == stratum_index
        entries.append(
            residual.compute_entries(
                list(sds), list(correlations), first[is_selected], second[is_selected], gather
            )
        )
    return tape.concatenate_vectors(entries)


def index_covariance_entries(
    residual: StructuredResidual, strata: IntArray, visits: IntArray
) -> tuple[IntArray, IntArray]:
    """Return the keys of the distinct entries of some covariance matrices, and each matrix's entry indices.

    Matrix i is in stratum `strata[i]`, at the visit indices `visits[i]`. A visit index of -1 is padding, which
    gets a row and a column of the identity. The entry indices, (matrices, n, n), refer to the result of
    `trace_covariance_entries`.
    """
    visit_count = len(residual.visits)
    first = np.minimum(visits[:, :, None], visits[:, None, :])
    second = np.maximum(visits[:, :, None], visits[:, None, :])
    keys, key_indices = np.unique(
        ((strata[:, None, None] * visit_count + first) * visit_count + second)[first >= 0],
        return_inverse=True,
    )
    indices = np.tile(np.where(np.eye(visits.shape[1]), ONE_ENTRY, ZERO_ENTRY), (len(visits), 1, 1))
    indices[first >= 0] = FIRST_VARIANCE_ENTRY + key_indices
    return keys, indices


def has_common_visits(residual: StructuredResidual, max_length: int) -> bool:
    """Return whether all series can share the grid of all visits, with little padding beyond `max_length`."""
    is_on_grid = residual.structure.spacing != "steps" or not (residual.positions % 1).any()
    return is_on_grid and len(residual.visits) <= 1.5 * max_length
