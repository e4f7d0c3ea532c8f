"""Restricts what a prediction is given to the values up to a landmark time."""

from dataclasses import replace
from numbers import Real

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.design.encoding.scope import Scope
from longwise.errors import ModelError
from longwise.posterior.prediction.observed_values import find_informative_values, get_observation_rows

LAST_MEASUREMENT = "last"  # The landmark of each subject is the time of its last value.
type Landmark = float | str | None


def validate_landmark(landmark: Landmark, fitted: Design, fitted_scope: Scope) -> None:
    if landmark is None:
        return
    is_number = isinstance(landmark, Real) and not isinstance(landmark, bool) and np.isfinite(float(landmark))
    if not is_number and not (isinstance(landmark, str) and landmark == LAST_MEASUREMENT):
        raise ModelError(f"landmark must be a finite number or '{LAST_MEASUREMENT}', not {landmark!r}.")
    if is_number and fitted.events and float(landmark) < 0:
        raise ModelError(f"landmark must be at least 0, where the events' time starts, not {landmark!r}.")
    if fitted.responses and not has_shared_clock(fitted, fitted_scope):
        raise ModelError('landmark needs a time column of numbers. Name it in the model, as time = "COLUMN".')


def has_shared_clock(fitted: Design, scope: Scope) -> bool:
    """Whether the outcomes have a numeric time, which the model declares to be the clock of any events too."""
    time, equations = fitted.roles.time, [encoder.equation for encoder in fitted.event_encoders.values()]
    is_declared = fitted.model.time or any(
        equation.associations or equation.event.dropout for equation in equations
    )
    return bool(
        fitted.responses
        and time
        and (is_declared or not equations)
        and scope.read_covariate(time).dtype.kind == "f"
    )


def find_measured_rows(design: Design, row_count: int) -> BoolArray:
    """Return a mask of the rows that have a value or a total of an outcome that is not a covariate's model."""
    is_measured = np.zeros(row_count, bool)
    for response in design.analysis_responses.values():
        is_measured[get_observation_rows(design, response)[find_informative_values(response)]] = True
    return is_measured


def compute_subject_maxima(values: FloatArray, subject_index: IntArray, subject_count: int) -> FloatArray:
    """Return each subject's largest value, ignoring NaN. It is -inf for a subject without one."""
    maxima = np.full(subject_count, -np.inf)
    np.fmax.at(maxima, subject_index, values)
    return maxima


def remove_row_values(design: Design, row_mask: BoolArray) -> Design:
    """Set the outcomes and totals of the rows in `row_mask` to missing. Parameters and constraints are unchanged."""
    responses = []
    for response in design.responses:
        is_masked = row_mask[get_observation_rows(design, response)]
        responses.append(
            replace(
                response,
                y=np.where(is_masked, np.nan, response.y),
                remainder=np.where(is_masked, -1, response.remainder),
            )
        )
    return replace(design, responses=tuple(responses))
