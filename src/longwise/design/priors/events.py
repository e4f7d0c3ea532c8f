"""Represents each event as a response, from which its coefficients and frailties are standardised.

The standardised intercept is the log hazard at the mean covariates, trajectories and log time, less the log of the
crude rate. That and the other standardised coefficients do not depend on the unit of time.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.design.design import Design
from longwise.families.base import DataColumns
from longwise.families.poisson import PoissonFamily
from longwise.model.predictors import select_predictor_rows
from longwise.model.structure import MAIN, Event, Predictor, Response


class HazardFamily(PoissonFamily):
    """`y` holds counts of events, and `data["exposure"]` the times at risk. It is never sampled."""

    has_log_mean = False

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        return float(np.log(max(float(y.sum()), 0.5) / data["exposure"].sum())), 1.0


def list_covariate_responses(design: Design) -> list[Response]:
    """Represent each event by its counts and its time-constant covariates, which `find_separation` examines."""
    responses = []
    for event in (event for event in design.events if len(event.rows)):
        linear = event.hazard_at_stop.linear
        is_constant = [
            design.covariates.keys() - {design.roles.time} >= set(design.coefficient_columns[index])
            for index in linear.coefficients
        ]
        predictor = replace(
            linear, matrix=linear.matrix[:, is_constant], coefficients=linear.coefficients[is_constant]
        )
        responses.append(
            _make_response(event.name, event.rows, event.count, event.stop - event.start, predictor)
        )
    return responses


def _make_response(
    name: str, rows: IntArray, count: FloatArray, exposure: FloatArray, predictor: Predictor
) -> Response:
    no_index = np.full(len(rows), -1)
    return Response(
        name=name,
        outcome=name,
        table=MAIN,
        family=HazardFamily(),
        records=rows,
        y=count,
        data={"exposure": exposure},
        predictors=(predictor,),
        remainder=no_index,
        constraint_index=no_index,
        log_jacobian=np.zeros(len(rows)),
    )


def build_event_response(
    design: Design, event: Event, describe_response: Callable[[Response], tuple[float, float]]
) -> Response:
    """`describe_response` returns the location and the scale of an outcome's predictor.

    Each trajectory is replaced by its location plus or minus its scale. The rows are repeated with orthogonal
    patterns of signs, so that trajectories are uncorrelated with each other and with the covariates.
    """
    hazard, rows, count, exposure = event.hazard_at_stop, event.rows, event.count, event.stop - event.start
    if not len(rows):  # A simulation has no events yet, so half of the subjects are assumed to have one.
        rows = np.tile(event.subject_rows, 2)
        exposure = design.event_encoders[event.name].max_time * np.repeat([0.25, 1], len(event.subject_rows))
        hazard = design.encode_hazard(event.name, design.records[MAIN].frame.iloc[rows], exposure[:, None])
        count = np.full(len(rows), 0.5)
    trajectories = list(dict.fromkeys((term.kind, term.outcome) for term in hazard.associations))
    indices = np.arange(2 ** len(trajectories).bit_length())
    signs = (-1.0) ** np.bitwise_count(indices[:, None] & indices)  # a Hadamard matrix
    repeated = np.tile(np.arange(len(rows)), len(signs))
    times, linear = hazard.times[repeated, 0], select_predictor_rows(hazard.linear, repeated)
    responses, columns = {response.name: response for response in design.responses}, [linear.matrix]
    for term in hazard.associations:
        location, scale = describe_response(responses[term.outcome])
        deviation = scale * np.repeat(signs[1 + trajectories.index((term.kind, term.outcome))], len(rows))
        values = {
            "value": location + deviation,
            "slope": deviation / times.mean(),
            "area": (location + deviation) * times,
        }
        columns.append((term.multiplier[repeated] * values[term.kind])[:, None])
    coefficients = np.append(linear.coefficients, [term.coefficient for term in hazard.associations])
    predictor = replace(linear, matrix=np.hstack(columns), coefficients=coefficients.astype(np.int64))
    return _make_response(
        event.name, rows[repeated], count[repeated] / len(signs), exposure[repeated] / len(signs), predictor
    )
