"""Checks the data of processes with cross-lags, and prepares the outcomes whose residuals are such a process.

Those residuals are the process's states. The tree's passes need a likelihood with a positive variance, so each outcome
gets a known sd, the *nugget*, whose variance is 1e-8 of that of its changes between times. That is far below
Monte Carlo error, and large enough for double precision. The marginal likelihood of a Gaussian model ignores it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from longwise.design.encoding.scope import Scope
from longwise.model.structure import MAIN, Group, ModelStructure, Response

_RELATIVE_NUGGET = 1e-4


def prepare_process_responses(
    responses: Sequence[Response],
    groups: Mapping[str, Group],
    scope: Scope,
    reference_design: ModelStructure | None,
) -> tuple[Response, ...]:
    """Return `responses`, with a nugget on those that have a residual process. `scope` is the main table's."""
    prepared = list(responses)
    for index, response in enumerate(responses):
        for name in response.predictors[0].loadings:
            if groups[name].has_cross_lags and groups[name].by:
                _check_constant_stratum(response, groups[name], scope)
            if groups[name].is_residual_process:
                nugget = _compute_nugget(response, groups[name], scope)
                if (
                    reference_design
                ):  # New rows take the fit's nugget. A study's reference design has no data.
                    reference = reference_design.responses[index].data.get("known_sd", np.empty(0))
                    nugget = float(reference.max(initial=0)) or nugget
                prepared[index] = replace(response, data={"known_sd": np.full(len(response.y), nugget)})
    return tuple(prepared)


def _check_constant_stratum(response: Response, group: Group, scope: Scope) -> None:
    series = np.cumsum(np.isinf(group.gap))[group.level[response.table][response.records]]
    stratum = response.predictors[0].loadings[group.name].matrix.argmax(axis=1)
    _, first_indices, series_index = np.unique(series, return_index=True, return_inverse=True)
    if (is_changed := stratum != stratum[first_indices][series_index]).any():
        level = group.level[response.table][response.records[is_changed.argmax()]]
        reason = (
            f"by={group.by} in {group.kind} must be constant within each {':'.join(group.columns)}, and it changes "
            "here. Add it to the ids to start a new series at each change"
        )
        raise scope.make_cell_error(int((group.level[MAIN] == level).argmax()), group.by, reason)


def _compute_nugget(response: Response, group: Group, scope: Scope) -> float:
    """Return the nugget, which is 0 without outcome values. Two values at one time are an error."""
    is_observed = ~np.isnan(response.y)
    rows, y = response.records[is_observed], response.y[is_observed]
    order = np.argsort(group.level[MAIN][rows], kind="stable")
    states = group.level[MAIN][rows[order]]
    if (is_repeated := np.diff(states) == 0).any():
        series_name = ":".join(group.columns)
        reason = (
            f"this is the second value of {response.name} at one {group.time} of one {series_name}, but a residual "
            f"structure allows one. If {group.time} restarts within {series_name}, add the column that separates the "
            f"series, as in {group.kind}({group.time} | {series_name}:day)"
        )
        raise scope.make_cell_error(int(rows[order][1:][is_repeated].min()), group.time, reason)
    changes = np.diff(y[order])[np.diff(np.cumsum(np.isinf(group.gap))[states]) == 0]
    magnitudes = changes if changes.any() else y
    return _RELATIVE_NUGGET * float(np.sqrt(np.mean(magnitudes**2))) if len(y) else 0.0
