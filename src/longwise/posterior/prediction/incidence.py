"""Cumulative incidences after a landmark, given the parameters and a subject's effects.

With S the probability that neither an event nor its competitors has occurred since the landmark, the event's
cumulative incidence is the integral of S h. On a fine grid, each step's decrease in S is exact, and is divided
among the events in proportion to their cumulative hazards over that step.
"""

from collections.abc import Mapping
from itertools import permutations

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.design import Design
from longwise.model.events import RowEffects, compute_cumulative_hazard

RISK, EXPECTED_COUNT = "risk", "expected_count"
NODE_COUNT = 3  # for each step of the grid
_STEP_COUNT, _GRADED_STEP_COUNT, _GRADING_RATIO = 20, 12, 3.0


def make_curve_horizons(horizons: FloatArray) -> FloatArray:
    """Return `horizons` merged with an even grid up to the largest."""
    grid = np.arange(1, _STEP_COUNT + 1) * horizons.max() / _STEP_COUNT
    return np.union1d(grid[~np.isclose(grid[:, None], horizons, atol=0).any(axis=1)], horizons)


def make_integration_grid(design: Design, horizons: FloatArray, min_landmark: float) -> FloatArray:
    """Return the times since the landmark, from 0, at which the steps end. They include `horizons`."""
    grid = np.append(0, horizons)
    if len(design.events) > 1:
        grid = np.union1d(grid, (grid[1:] + grid[:-1]) / 2)
    step = np.diff(grid).max()
    if min_landmark < step:  # A Weibull hazard can be singular at time 0.
        grid = np.union1d(grid, step / _GRADING_RATIO ** np.arange(1, _GRADED_STEP_COUNT + 1))
    return grid


def list_risk_outputs(
    design: Design, competitors: Mapping[str, list[str]]
) -> dict[tuple[str, str], list[str]]:
    """Return, for each (label, quantity) that is predicted, the events that it counts."""
    outputs = {}
    for event in design.events:
        outputs[event.name, RISK] = [event.name]
        if event.is_recurrent:
            outputs[event.name, EXPECTED_COUNT] = [event.name]
    # Risks add up only for events that all preclude each other.
    names = [name for name in competitors if any(name in competitors[other] for other in competitors[name])]
    if names and all(name in competitors[other] for name, other in permutations(names, 2)):
        outputs[" or ".join(names), RISK] = names
    return outputs


def compute_step_hazards(
    design: Design, frame: pd.DataFrame, times: FloatArray, coefficients: FloatArray, effects: RowEffects
) -> dict[str, FloatArray]:
    """Return each event's cumulative hazard between consecutive `times`, (rows, steps + 1): (draws, rows, steps)."""
    return {
        event.name: compute_cumulative_hazard(
            design.encode_cumulative_hazard(event.name, frame, times[:, :-1], times[:, 1:], NODE_COUNT),
            coefficients,
            effects,
        )
        for event in design.events
    }


def integrate_incidence(
    step_hazards: Mapping[str, FloatArray],
    competitors: Mapping[str, list[str]],
    names: list[str],
    quantity: str,
) -> FloatArray:
    """Return the `quantity` of the events in `names` at the end of each step. A count continues after an event."""
    hazard = np.sum([step_hazards[name] for name in names], axis=0)
    competing = {other for name in names for other in competitors[name]} - set(names)
    exit_hazard = sum((step_hazards[name] for name in sorted(competing)), hazard * (quantity == RISK))
    cumulative_hazard = np.cumsum(exit_hazard, axis=-1)
    survival_before = np.exp(
        -np.concatenate([np.zeros_like(hazard[..., :1]), cumulative_hazard[..., :-1]], axis=-1)
    )
    exit_hazard = np.maximum(exit_hazard, np.finfo(float).tiny)
    return np.cumsum(survival_before * (-np.expm1(-exit_hazard) / exit_hazard) * hazard, axis=-1)
