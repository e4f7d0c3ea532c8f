"""Draws outcomes given their linear predictors, with correlated residuals and enrolment rules."""

from collections.abc import Collection, Sequence

import numpy as np

from longwise.arrays import FloatArray
from longwise.design import Design
from longwise.errors import LimitError
from longwise.model.constraints import draw_first_entries
from longwise.model.covariance.joint import draw_residuals
from longwise.model.covariance.queries import get_residual_sds
from longwise.model.parameters import ParameterValues
from longwise.model.predictors import EntryIndices, index_entries
from longwise.model.structure import Response
from longwise.simulation.effects import draw_correlated_normals

PredictorValues = Sequence[Sequence[FloatArray]]


def draw_outcomes(
    design: Design,
    values: ParameterValues,
    predictors: PredictorValues,
    rng: np.random.Generator,
    response_indices: Collection[int] | None = None,
    *,
    censor: bool = True,
) -> dict[int, FloatArray]:
    """Return draws of shape (..., entries) by response index. A transformed outcome is on its transformed scale.

    `response_indices` selects responses, and must include all or none of those that share an enrolment rule or
    correlated residuals. With `censor`, a value beyond a detection limit is replaced by that limit.
    """
    selected_indices = range(len(design.responses)) if response_indices is None else sorted(response_indices)
    entries = {index: index_entries(design, design.responses[index]) for index in selected_indices}
    eta = {index: list(predictors[index]) for index in selected_indices}
    first_events = _apply_enrolment(design, entries, eta, rng)
    draws = _draw_correlated_responses(design, values, entries, eta, rng)
    for index in selected_indices:
        if index not in draws:
            draws[index] = _draw_response(
                design.responses[index], values.family[index], entries[index], eta[index], rng
            )
        draws[index] = draws[index] + first_events.get(index, 0)
        if censor:
            family_data = get_family_arguments(design.responses[index], values.family[index], entries[index])[
                1
            ]
            draws[index] = design.responses[index].family.apply_censoring(draws[index], family_data)
    return {index: draws[index] for index in selected_indices}


def get_family_arguments(
    response: Response, parameters: FloatArray, entries: EntryIndices
) -> tuple[list[FloatArray], dict[str, FloatArray]]:
    """Return the family's parameters and data columns, shaped to broadcast against (..., entries)."""
    columns = {key: column[entries.observation_index] for key, column in response.data.items()}
    return [parameters[..., i, None] for i in range(parameters.shape[-1])], columns


def _draw_response(
    response: Response,
    parameters: FloatArray,
    entries: EntryIndices,
    eta: list[FloatArray],
    rng: np.random.Generator,
) -> FloatArray:
    overflow_error = LimitError(
        f"At these parameter values '{response.name}' is too large to simulate. Check that the coefficients "
        "and sds are on the scale of the linear predictor, or draw them from tighter priors."
    )
    try:
        with np.errstate(over="ignore"):
            draws = response.family.draw_samples(
                rng, eta, *get_family_arguments(response, parameters, entries)
            )
    except ValueError as error:  # NumPy rejects a rate beyond the range of int64
        raise overflow_error from error
    if not np.isfinite(draws).all():
        raise overflow_error
    return draws


def _draw_correlated_responses(
    design: Design,
    values: ParameterValues,
    entries: dict[int, EntryIndices],
    eta: dict[int, list[FloatArray]],
    rng: np.random.Generator,
) -> dict[int, FloatArray]:
    """Draw the Gaussian responses with correlated or structured residuals, among those that are keys of `entries`."""
    draws: dict[int, FloatArray] = {}
    for index in entries:
        if residual := design.responses[index].residual:
            mean, parameters = eta[index][0], values.family[index]
            draws[index] = mean + draw_residuals(
                residual, np.broadcast_to(parameters, (*mean.shape[:-1], parameters.shape[-1])), rng
            )
    for member_indices, correlation in zip(
        design.correlated_residuals, values.residual_correlation, strict=True
    ):
        if member_indices[0] in entries:
            shape = eta[member_indices[0]][0].shape[:-1] + correlation.shape[-2:]
            unit_count = int(design.records[design.responses[member_indices[0]].table].size.sum())
            residuals = draw_correlated_normals(np.broadcast_to(correlation, shape), unit_count, rng)
            for i, index in enumerate(member_indices):
                draws[index] = (
                    eta[index][0]
                    + get_residual_sds(design, values, [index]) * residuals[..., entries[index].unit_index, i]
                )
    return draws


def _apply_enrolment(
    design: Design,
    entries: dict[int, EntryIndices],
    eta: dict[int, list[FloatArray]],
    rng: np.random.Generator,
) -> dict[int, FloatArray]:
    """Apply zero-truncation given the effects: return each constraint's first event, and reduce `eta` in place.

    The selected counts are treated as Poisson processes on [0, 1]. Conditional on at least one event, the time
    and the entry of the first event are drawn; over the remaining time the processes are unconstrained. The sum
    is then zero-truncated Poisson, and its split across entries is multinomial.
    """
    constraint_indices = {
        index: design.responses[index].constraint_index[entries[index].observation_index] for index in entries
    }
    selected_entries = {
        index: np.flatnonzero(indices >= 0)
        for index, indices in constraint_indices.items()
        if (indices >= 0).any()
    }
    if not selected_entries:
        return {}
    constraint_index = np.concatenate(
        [constraint_indices[index][entry_indices] for index, entry_indices in selected_entries.items()]
    )
    log_rate = np.concatenate(
        [eta[index][0][..., entry_indices] for index, entry_indices in selected_entries.items()], axis=-1
    )
    is_first, log_time_left = draw_first_entries(constraint_index, log_rate, rng)
    events, start = {}, 0
    for index, entry_indices in selected_entries.items():
        segment = slice(start, start := start + len(entry_indices))
        events[index], eta[index][0] = np.zeros_like(eta[index][0]), eta[index][0].copy()
        events[index][..., entry_indices] = is_first[..., segment]
        eta[index][0][..., entry_indices] += log_time_left[..., segment]
    return events
