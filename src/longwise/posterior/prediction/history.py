"""Conditions the structured residuals of new rows on the fitted values of the same series."""

from dataclasses import replace

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray
from longwise.design import Design
from longwise.errors import DataError
from longwise.model.covariance.joint import complete_residuals, draw_residuals
from longwise.model.covariance.structured import StructuredResidual
from longwise.model.predictors import compute_fixed_predictor, select_predictor_rows
from longwise.model.structure import MAIN, Response
from longwise.posterior.draws import DrawSubset
from longwise.posterior.prediction.chunks import DesignChunk
from longwise.simulation.effects import Effects


def find_fitted_visits(fitted_response: Response, response: Response) -> BoolArray:
    """Return a mask of the observations of `response` at whose series and visit `fitted_response` has a value."""
    return _build_keys(response).isin(_build_keys(fitted_response)[~np.isnan(fitted_response.y)])


def check_distinct_visits(design: Design) -> None:
    """Reject new rows with two values of a structured response at one visit of a series."""
    for response in design.responses:
        if residual := response.residual:
            observed = np.flatnonzero(~np.isnan(response.y))
            if (is_repeated := _build_keys(response)[observed].duplicated()).any():
                raise DataError(
                    f"Row {response.records[observed[is_repeated][0]] + 1} of the new data repeats a value of "
                    f"{response.name} for one {':'.join(residual.columns)} and {residual.time}. Keep one."
                )


def _get_residual(response: Response) -> StructuredResidual:
    assert response.residual is not None
    return response.residual


def _build_keys(response: Response) -> pd.MultiIndex:
    residual = _get_residual(response)
    return pd.MultiIndex.from_arrays([residual.series_index, residual.times[residual.visit_index]])


def predict_given_history(
    fitted: Design,
    chunk: DesignChunk,
    response_index: int,
    eta: FloatArray,
    effects: Effects,
    draws: DrawSubset,
    rng: np.random.Generator | None,
) -> FloatArray:
    """Return (draws, observations) values, given the chunk's values and its series' other fitted values.

    `eta` is the chunk's linear predictor at `effects`. With `rng=None` the result is the conditional mean.
    """
    fitted_response, response = fitted.responses[response_index], chunk.design.responses[response_index]
    fitted_residual, residual = _get_residual(fitted_response), _get_residual(response)
    is_history = np.isin(fitted_residual.series_index, residual.series_index) & ~np.isnan(fitted_response.y)
    is_history &= ~find_fitted_visits(response, fitted_response)
    history = fitted_residual.select_observations(is_history)
    # The new rows decide a series' stratum.
    stratum_by_series = np.zeros(len(residual.series_labels), np.int64)
    stratum_by_series[residual.series_index] = residual.stratum_index
    merged = replace(history, stratum_index=stratum_by_series[history.series_index]).append_rows(residual)

    history_eta = _compute_history_predictor(fitted, fitted_response, is_history, chunk, effects, draws)
    errors = np.hstack([fitted_response.y[is_history] - history_eta, response.y - eta])
    parameters = draws.values.family[response_index]
    noise = draw_residuals(merged, parameters, rng) if rng else 0.0
    return eta + (noise + complete_residuals(merged, parameters, errors - noise))[:, is_history.sum() :]


def _compute_history_predictor(
    fitted: Design,
    response: Response,
    mask: BoolArray,
    chunk: DesignChunk,
    effects: Effects,
    draws: DrawSubset,
) -> FloatArray:
    """Return the linear predictor of the fitted observations in `mask`. The chunk's `effects` take precedence."""
    predictor = select_predictor_rows(response.predictors[0], mask)
    eta = compute_fixed_predictor(predictor, draws.values.coefficients, draws.imputed)
    for name, loading in predictor.loadings.items() if mask.any() else ():
        levels = fitted.groups[name].level[MAIN][response.records[mask]]
        level_effects, fitted_levels = draws.get_effects(name, levels), chunk.matches[name].fitted_level
        chunk_level = np.full(len(fitted.groups[name].labels), -1)
        chunk_level[fitted_levels[fitted_levels >= 0]] = np.flatnonzero(fitted_levels >= 0)
        is_in_chunk = chunk_level[levels] >= 0
        level_effects[:, is_in_chunk] = effects[name][:, chunk_level[levels][is_in_chunk]]
        eta = eta + np.vecdot(level_effects[..., loading.effects], loading.matrix)
    return eta
