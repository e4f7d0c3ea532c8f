"""Missing Gaussian outcomes given the observed ones whose residuals are correlated with theirs."""

from collections.abc import Mapping

import numpy as np

from longwise.arrays import FloatArray
from longwise.design import Design
from longwise.model.covariance.joint import complete_residuals
from longwise.model.covariance.queries import get_residual_sds
from longwise.model.parameters import ParameterValues
from longwise.model.predictors import index_entries


def condition_on_residuals(
    design: Design, values: ParameterValues, outcomes: Mapping[int, FloatArray]
) -> dict[int, FloatArray]:
    """Conditions `outcomes` on the observed values of `design` in the same row, unit or series, by Matheron's rule.

    `outcomes` maps response indices to (..., entries), with all or none of each set of correlated residuals. Joint
    draws become conditional draws, and means become conditional means. Observed entries become the observed values.
    """
    result = dict(outcomes)
    for member, joint in outcomes.items():
        if residual := design.responses[member].residual:
            deviations = design.responses[member].y - joint
            result[member] = joint + complete_residuals(residual, values.family[member], deviations)
    for members, correlation in zip(design.correlated_residuals, values.residual_correlation, strict=True):
        if members[0] not in outcomes:
            continue
        responses = [design.responses[member] for member in members]
        indices = [index_entries(design, response) for response in responses]
        sds = [get_residual_sds(design, values, [member]) for member in members]
        unit_count = int(design.records[responses[0].table].size.sum())
        is_observed = np.zeros((unit_count, len(members)), bool)
        errors = np.zeros((*outcomes[members[0]].shape[:-1], *is_observed.shape))
        for column, (member, response, index) in enumerate(zip(members, responses, indices, strict=True)):
            y = response.y[index.observation_index]
            is_observed[index.unit_index, column] = ~np.isnan(y)
            errors[..., index.unit_index, column] = (y - outcomes[member]) / sds[column]
        patterns, pattern_index = np.unique(is_observed, axis=0, return_inverse=True)
        for pattern_number, pattern in enumerate(patterns):
            has_pattern, observed_rows = pattern_index.ravel() == pattern_number, correlation[..., pattern, :]
            slopes = np.linalg.solve(observed_rows[..., pattern], observed_rows)
            errors[..., has_pattern, :] = errors[..., has_pattern, :][..., pattern] @ slopes
        for column, (member, index) in enumerate(zip(members, indices, strict=True)):
            result[member] = outcomes[member] + sds[column] * errors[..., index.unit_index, column]
    return result
