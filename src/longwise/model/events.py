"""The log hazard, cumulative hazard and likelihood of a proportional hazards model.

    log h(t) = linear(t) + log(shape) + sum over associations of coefficient * multiplier * predictor(t)

In every function `coefficients` is (..., all the model's coefficients), and `effects` holds, by group name, the
effects of each row: (..., rows, the group's effects). A group that is absent from `effects` contributes 0.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.model.predictors import select_predictor_rows
from longwise.model.structure import MAIN, Event, HazardQuadrature, HazardRows, ModelStructure

type RowEffects = Mapping[str, FloatArray]
_MAX_LOG_HAZARD = 600.0  # keeps the product with a weight of 0 finite


def compute_log_hazard(hazard: HazardRows, coefficients: FloatArray, effects: RowEffects) -> FloatArray:
    """Return the log hazard as (..., rows, times).

    The associations' coefficients and multipliers scale the factors of two matrix products, one for the coefficients
    and one for the effects. Those factors are much smaller than the result.
    """
    shape, ones = hazard.times.shape, np.ones((*coefficients.shape[:-1], 1))
    terms = [(hazard.linear, np.ones(1), ones)] + [
        (part.predictor, part.multiplier, coefficients[..., part.coefficient, None])
        for part in hazard.associations
    ]
    columns, weights, loadings, latents = [], [], [], []
    for predictor, multiplier, scale in terms:
        columns += [multiplier[:, None] * predictor.matrix, (multiplier * predictor.offset)[:, None]]
        weights += [scale * coefficients[..., predictor.coefficients], scale]
        for name, loading in predictor.loadings.items():
            if name in effects:
                loadings.append(multiplier[:, None] * loading.matrix)
                latents.append(scale[..., None] * effects[name][..., loading.effects])
    log_hazard = (np.concatenate(weights, axis=-1) @ np.hstack(columns).T).reshape(*ones.shape[:-1], *shape)
    if hazard.shape_index is not None:
        log_hazard += np.log(coefficients[..., hazard.shape_index, None])
    if not latents:
        return log_hazard
    loading_matrix = np.hstack(loadings)
    return log_hazard + np.einsum(
        "nte,...ne->...nt",
        loading_matrix.reshape(*shape, loading_matrix.shape[1]),
        np.concatenate(latents, axis=-1),
        optimize=True,
    )


def compute_cumulative_hazard(
    quadrature: HazardQuadrature, coefficients: FloatArray, effects: RowEffects
) -> FloatArray:
    """Return the integral of the hazard over each interval: (..., rows, intervals)."""
    rates = compute_log_hazard(quadrature.hazard, coefficients, effects)
    np.exp(np.minimum(rates, _MAX_LOG_HAZARD, out=rates), out=rates)
    return np.einsum(
        "...rin,rin->...ri", rates.reshape(*rates.shape[:-2], *quadrature.weights.shape), quadrature.weights
    )


def compute_event_log_likelihood(event: Event, coefficients: FloatArray, effects: RowEffects) -> FloatArray:
    """Return the log likelihood of each interval, (..., intervals). `effects` has one row for each interval."""
    cumulative_hazard = compute_cumulative_hazard(event.quadrature, coefficients, effects)[..., 0]
    log_hazard = compute_log_hazard(event.hazard_at_stop, coefficients, effects)[..., 0]
    with np.errstate(divide="ignore"):
        log_probability = np.log(-np.expm1(-cumulative_hazard))
    return np.where(event.is_interval_censored, log_probability, event.count * log_hazard - cumulative_hazard)


def select_event_intervals(event: Event, mask: BoolArray) -> Event:
    """Return `event` with only the intervals in `mask`."""
    quadrature = event.quadrature
    return replace(
        event,
        quadrature=HazardQuadrature(_select_hazard_rows(quadrature.hazard, mask), quadrature.weights[mask]),
        hazard_at_stop=_select_hazard_rows(event.hazard_at_stop, mask),
        **{
            name: getattr(event, name)[mask]
            for name in ("rows", "start", "stop", "count", "is_interval_censored")
        },
    )


def _select_hazard_rows(hazard: HazardRows, mask: BoolArray) -> HazardRows:
    time_mask = np.repeat(mask, hazard.times.shape[1])
    associations = tuple(
        replace(
            association,
            multiplier=association.multiplier[time_mask],
            predictor=select_predictor_rows(association.predictor, time_mask),
        )
        for association in hazard.associations
    )
    shape_index = None if hazard.shape_index is None else hazard.shape_index[mask]
    return HazardRows(
        hazard.times[mask], select_predictor_rows(hazard.linear, time_mask), associations, shape_index
    )


def select_row_effects(
    structure: ModelStructure, rows: IntArray, effects: Mapping[str, FloatArray]
) -> dict[str, FloatArray]:
    """Convert `effects` from (..., levels, effects) to those of the main table's `rows`."""
    return {
        name: values[..., structure.groups[name].level[MAIN][rows], :]
        for name, values in effects.items()
        if MAIN in structure.groups[name].level
    }
