"""Outcomes on a grid of times, for which the data have no rows."""

from dataclasses import replace

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.design.outcomes import list_covariate_columns
from longwise.model.structure import MAIN, Records, Response

_OBSERVATION_KEYS = "censor", "weights"  # in the keys of family data on which no prediction depends


def explain_missing_trajectory(design: Design, response: Response, subject_index: IntArray) -> str:
    """Return why `response` is not a function of time and of the subject alone, or an empty string if it is."""
    time, frame = design.roles.time, design.records[MAIN].frame
    if response.table != MAIN or response.residual:
        return "it has units" if response.table != MAIN else "it has a residual structure"
    if time in design.covariates and design.covariates[time].kind != "number":
        return f"{time} is a factor"
    equation = design.encoder.equations[response.name]
    columns = {
        name: frame[name] for name in list_covariate_columns(equation) if name != time and name in frame
    }
    for name in (name for predictor in response.predictors for name in predictor.loadings):
        if design.groups[name].is_process:
            return "it has a latent process"
        columns[name] = pd.Series(design.groups[name].level[MAIN])
    varying = [name for name, values in columns.items() if _varies_within(values, subject_index)]
    varying += [
        key
        for key, values in response.data.items()
        if not any(part in key for part in _OBSERVATION_KEYS)
        and _varies_within(pd.Series(values), subject_index[response.records])
    ]
    return f"{varying[0]} varies within subjects" if varying else ""


def _varies_within(values: pd.Series, subject_index: IntArray) -> bool:
    return bool(values.groupby(subject_index).nunique().max() > 1)


def build_trajectory_design(
    design: Design,
    response_index: int,
    rows: IntArray,
    frame: pd.DataFrame,
    subject_index: IntArray,
    times: FloatArray,
) -> Design:
    """Return a design whose rows are each of `rows` at each of its `times`, (rows, times), with `frame`'s covariates.

    Only the response at `response_index` is valid in it. `subject_index` has one element for each row of `design`.
    """
    response, repeated_rows = design.responses[response_index], np.repeat(rows, times.shape[1])
    frame = frame.iloc[np.repeat(np.arange(len(rows)), times.shape[1])].reset_index(drop=True)
    frame[design.roles.time] = times.ravel()
    indices, no_index = np.arange(len(frame)), np.full(len(frame), -1)
    data = (
        pd.DataFrame(response.data).groupby(subject_index[response.records]).first()
        if response.data
        else None
    )
    grid_response = replace(
        response,
        records=indices,
        y=np.full(len(frame), np.nan),
        data={}
        if data is None
        else {
            str(key): column.to_numpy() for key, column in data.reindex(subject_index[repeated_rows]).items()
        },
        predictors=design.encode(response.name, frame),
        remainder=no_index,
        constraint_index=no_index,
        log_jacobian=np.zeros(len(frame)),
    )
    return replace(
        design,
        records={MAIN: Records(frame, indices, 0 * indices, np.ones_like(indices), indices < 0)},
        responses=(*design.responses[:response_index], grid_response),
        groups={
            name: replace(group, level={MAIN: group.level[MAIN][repeated_rows]})
            for name, group in design.groups.items()
            if MAIN in group.level
        },
        correlated_residuals=(),
        constraint_count=0,
    )
