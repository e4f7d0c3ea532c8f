"""Draws event times by numerical inversion of the cumulative hazard."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.errors import LimitError
from longwise.model.events import compute_cumulative_hazard

# Each round splits a bracket into intervals of equal width in t^(1/_POWER), which are short near a singularity at 0.
_ROUND_COUNT, _INTERVAL_COUNT, _NODE_COUNT, _POWER = 3, 12, 4, 4
_BATCH_SIZE = 2_000
_MAX_MEAN_COUNT = 1_000  # of one subject's recurrences


@dataclass(frozen=True, eq=False)
class EventTimeSampler:
    """The hazard of the event `name`, for the covariates in `frame` and the effects of each of its rows."""

    design: Design
    name: str
    frame: pd.DataFrame
    coefficients: FloatArray
    effects: dict[str, FloatArray]  # by group: (rows, effects)

    def _integrate(
        self, rows: IntArray, start: FloatArray, stop: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the edges that split each (start, stop], and the cumulative hazard from `start` to each edge."""
        edges = (
            np.linspace(start ** (1 / _POWER), stop ** (1 / _POWER), _INTERVAL_COUNT + 1, axis=1) ** _POWER
        )
        hazards = np.zeros_like(edges)
        for batch in (slice(first, first + _BATCH_SIZE) for first in range(0, len(rows), _BATCH_SIZE)):
            quadrature = self.design.encode_cumulative_hazard(
                self.name, self.frame.iloc[rows[batch]], edges[batch, :-1], edges[batch, 1:], _NODE_COUNT
            )
            effects = {name: values[rows[batch]] for name, values in self.effects.items()}
            hazards[batch, 1:] = compute_cumulative_hazard(quadrature, self.coefficients, effects).cumsum(
                axis=1
            )
        return edges, hazards

    def _invert(
        self, rows: IntArray, edges: FloatArray, hazards: FloatArray, fractions: FloatArray
    ) -> FloatArray:
        """Return the times by which `fractions` of the hazards accrue. `edges` and `hazards` are from `_integrate`."""
        indices, bounds = np.arange(len(rows)), (np.nextafter(edges[:, 0], np.inf), edges[:, -1])
        for round_index in range(_ROUND_COUNT):
            targets = fractions * hazards[:, -1]
            upper = (hazards < targets[:, None]).sum(axis=1).clip(1, _INTERVAL_COUNT)
            increments = hazards[indices, upper] - hazards[indices, upper - 1]
            fractions = (targets - hazards[indices, upper - 1]) / np.where(increments > 0, increments, 1)
            start, stop = edges[indices, upper - 1], edges[indices, upper]
            if round_index + 1 < _ROUND_COUNT:
                edges, hazards = self._integrate(rows, start, stop)
        return np.clip(start + fractions * (stop - start), *bounds)

    def draw_first_times(self, start: FloatArray, stop: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Return each row's first event time in (start, stop], or inf if it has none."""
        edges, hazards = self._integrate(np.arange(len(start)), start, stop)
        targets, times = rng.exponential(size=len(start)), np.full(len(start), np.inf)
        rows = np.flatnonzero(targets < hazards[:, -1])
        times[rows] = self._invert(rows, edges[rows], hazards[rows], targets[rows] / hazards[rows, -1])
        return times

    def draw_recurrences(
        self, start: FloatArray, stop: FloatArray, rng: np.random.Generator
    ) -> tuple[IntArray, FloatArray]:
        """Return the row and the time of each event of a Poisson process on (start, stop]."""
        edges, hazards = self._integrate(np.arange(len(start)), start, stop)
        means = hazards[:, -1]
        if means.max(initial=0) > _MAX_MEAN_COUNT or means.sum() > limits.MAX_TABLE_ROWS:
            raise LimitError(
                f"At these parameter values '{self.name}' recurs too often to simulate: {means.max():.3g} times for "
                "one subject. Check that the coefficients are on the scale of the log hazard."
            )
        rows = np.repeat(np.arange(len(start)), rng.poisson(means))
        return rows, self._invert(rows, edges[rows], hazards[rows], rng.random(len(rows)))
