"""The residual covariance of any model: independent, correlated across outcomes, or structured over visits."""

from collections.abc import Sequence

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.model.parameters import ParameterValues
from longwise.model.structure import ModelStructure, Response


def get_sd_index(response: Response) -> int:
    """Return the index of the residual sd among the parameters of `response`, which must have exactly one."""
    index = response.family.get_residual_sd_index(response.data)
    if index is None:
        raise ValueError(f"The response '{response.name}' has no single Gaussian residual sd.")
    return index


def get_residual_sds(
    structure: ModelStructure, values: ParameterValues, response_indices: Sequence[int]
) -> FloatArray:
    """Return the residual sd of each response in `response_indices`: (..., responses)."""
    return np.stack(
        [values.family[index][..., get_sd_index(structure.responses[index])] for index in response_indices],
        axis=-1,
    )


def compute_residual_covariance(
    structure: ModelStructure,
    values: ParameterValues,
    response_indices: int | Sequence[int] | IntArray,
    visit_indices: int | Sequence[int] | IntArray,
    stratum_index: int = 0,
) -> FloatArray:
    """Return the covariance of n Gaussian residuals of one subject: (..., n, n).

    Args:
        structure: The model.
        values: Parameter values, with any leading axes.
        response_indices: Each residual's response. It broadcasts against `visit_indices`.
        visit_indices: For a response with a structure, indices into `response.residual.visits`. For other
            responses any integers, equal where two residuals are on the same record.
        stratum_index: An index into `response.residual.strata`. It need not be the subject's own stratum.
    """
    responses, visits = np.broadcast_arrays(np.atleast_1d(response_indices), np.atleast_1d(visit_indices))
    covariance = np.zeros((*values.coefficients.shape[:-1], len(responses), len(responses)))
    correlated_sets = dict(zip(structure.correlated_residuals, values.residual_correlation, strict=True))
    for index in np.unique(responses).tolist():
        members = next((members for members in correlated_sets if index in members), (index,))
        rows = np.flatnonzero(np.isin(responses, members))
        if residual := structure.responses[index].residual:
            block = residual.compute_covariance(
                values.family[index], visits[rows], stratum_index if residual.by else 0
            )
        else:
            columns = np.array([members.index(member) for member in responses[rows]])
            sds = get_residual_sds(structure, values, members)[..., columns]
            correlation = correlated_sets.get(members, np.eye(1))[..., columns[:, None], columns]
            block = sds[..., :, None] * correlation * sds[..., None, :] * (visits[rows, None] == visits[rows])
        covariance[..., rows[:, None], rows] = block
    return covariance
