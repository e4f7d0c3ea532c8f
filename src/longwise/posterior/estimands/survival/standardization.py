"""Standardised curves: averages over the subjects' covariates and over the distribution of their effects.

For each subject and value of the effects, the hazards are integrated over the intervals of a grid. The average
over the effects uses fixed quasi-Monte Carlo points, so it adds no noise between posterior draws.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.model.events import compute_log_hazard
from longwise.model.parameters import ParameterValues
from longwise.model.structure import HazardQuadrature, HazardRows
from longwise.posterior.estimands.survival.factored_hazard import FactoredHazard
from longwise.simulation.effects import compute_matrix_sqrt

# The minimum number of (subject, effects) points. A mean count needs more, since its integrand is unbounded.
_POINT_COUNT, _RECURRENT_POINT_COUNT = 512, 4096
_MAX_PROFILE_COUNT = 1024
_INTERVAL_COUNT, _NODE_COUNT = 16, 2
_BATCH_VALUES = 60_000


@dataclass(frozen=True, eq=False)
class Scenario:
    """The covariate values that every subject is given in the hazards' own terms, and in the markers."""

    values: Mapping[str, Any]
    marker_values: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class StandardizedCurves:
    """Each array is (draws, `grid`), and is keyed by the event's name."""

    grid: FloatArray
    survival: dict[str, FloatArray]  # free of the event, unless it is recurrent, and of its competitors
    incidence: dict[str, FloatArray]  # the mean cumulative count, if the event is recurrent

    def evaluate(self, name: str, measure: str, times: FloatArray) -> FloatArray:
        curves = (self.survival if measure in ("survival", "restricted_mean") else self.incidence)[name]
        if measure == "restricted_mean":
            from scipy.interpolate import PchipInterpolator

            return PchipInterpolator(self.grid, curves, axis=1).antiderivative()(times)
        return curves[:, np.searchsorted(self.grid, times)]


def build_time_grid(start: float, times: FloatArray) -> FloatArray:
    """Return a grid that contains `start` and `times`. It is refined near 0, where a hazard can be unbounded."""
    grid = np.unique(np.append(start, times))
    split_counts = np.ceil(np.diff(grid) / (grid[-1] - start) * _INTERVAL_COUNT - 1e-9).clip(1).astype(int)
    interior = [
        np.linspace(lower, upper, count + 1)[1:-1]
        for lower, upper, count in zip(grid, grid[1:], split_counts, strict=False)
    ]
    grid = np.unique(np.concatenate([grid, *interior]))
    return np.union1d(grid, grid[1] * np.array([1e-6, 1e-4, 0.004, 0.05, 0.3])) if start == 0 else grid


def _replace_markers(hazard: HazardRows, source: HazardRows) -> HazardRows:
    """Return `hazard` with the markers' trajectories of `source`."""
    associations = zip(hazard.associations, source.associations, strict=True)
    return replace(
        hazard,
        associations=tuple(
            replace(association, predictor=replacement.predictor) for association, replacement in associations
        ),
    )


class Standardizer:
    """Averages over the rows of `frame`, one for each subject. The hazards depend only on its `columns`.

    `absorbing_events` gives, by event, the events whose occurrence ends the time at risk of it.
    """

    def __init__(
        self,
        design: Design,
        frame: pd.DataFrame,
        columns: Sequence[str],
        values: ParameterValues,
        absorbing_events: Mapping[str, Sequence[str]],
        grid: FloatArray,
    ) -> None:
        self._design, self._values, self._absorbing_events, self._grid = (
            design,
            values,
            absorbing_events,
            grid,
        )
        self._names = list(
            dict.fromkeys(name for key, others in absorbing_events.items() for name in (key, *others))
        )
        frame = frame.reset_index(drop=True)
        keys = [frame[name] for name in columns] or [pd.Series(0, frame.index)]
        profile_index = frame.groupby(keys, observed=True, dropna=False).ngroup().to_numpy()
        _, first_rows, counts = np.unique(profile_index, return_index=True, return_counts=True)
        self._frame, self._weights = frame.iloc[first_rows], counts / len(frame)

    def _encode_hazard(self, name: str, frame: pd.DataFrame, scenario: Scenario) -> HazardQuadrature:
        quadrature, marker_quadrature = (
            self._design.encode_cumulative_hazard(
                name, frame.assign(**settings), self._grid[:-1], self._grid[1:], _NODE_COUNT
            )
            for settings in (scenario.values, scenario.marker_values)
        )
        return replace(quadrature, hazard=_replace_markers(quadrature.hazard, marker_quadrature.hazard))

    @cached_property
    def _roots(self) -> dict[str, FloatArray]:
        """By group that a hazard uses, the matrix (draws, normals, effects) that maps all the normals to its effects."""
        used_names = {
            name for event in self._design.events if event.name in self._names for name in event.group_names
        }
        sizes = {
            name: len(group.effects) for name, group in self._design.groups.items() if name in used_names
        }
        roots, first = dict[str, FloatArray](), 0
        for name, size in sizes.items():
            roots[name] = np.zeros((len(self._values.coefficients), sum(sizes.values()), size))
            roots[name][:, first : (first := first + size)] = compute_matrix_sqrt(
                self._values.compute_covariance(name)
            )
        return roots

    def _compute_sensitivities(self) -> tuple[FloatArray, FloatArray]:
        """Return each row's mean log hazard, and the log hazards' derivatives as (normals, events * times).

        Both are at the posterior mean, and the derivatives are averaged over the rows.
        """
        coefficients, times = (
            self._values.coefficients.mean(axis=0),
            np.linspace(self._grid[0], self._grid[-1], 5)[1:],
        )
        hazards = [self._design.encode_hazard(name, self._frame, times) for name in self._names]
        unit_effects = {
            name: np.repeat(root.mean(axis=0)[:, None], len(self._frame), axis=1)
            for name, root in self._roots.items()
        }
        fixed = [compute_log_hazard(hazard, coefficients, {}) for hazard in hazards]
        derivatives = [
            np.nan_to_num(compute_log_hazard(hazard, coefficients, unit_effects) - log_hazard).mean(axis=-2)
            for hazard, log_hazard in zip(hazards, fixed, strict=True)
        ]
        return np.hstack(fixed).mean(axis=1), np.hstack(
            [part for part in derivatives if part.ndim == 2] or [np.empty((0, 0))]
        )

    @cached_property
    def _points(self) -> tuple[IntArray, FloatArray, FloatArray]:
        """The selected rows, their weights, and standard normals of shape (rows, points per row, normals).

        The rows are sorted by risk and take consecutive Sobol points, whose leading coordinates are rotated onto
        the directions in which the effects change the hazards most.
        """
        risks, derivatives = self._compute_sensitivities()
        rows = np.argsort(risks, kind="stable")
        weights = self._weights[rows]
        if len(rows) > _MAX_PROFILE_COUNT:  # Systematic sampling in the order of risk.
            quantiles = (np.arange(_MAX_PROFILE_COUNT) + 0.5) / _MAX_PROFILE_COUNT
            rows = rows[np.searchsorted(np.cumsum(weights), quantiles)]
            weights = np.full(len(rows), 1 / len(rows))
        if not len(derivatives):
            return rows, weights, np.empty((len(rows), 1, 0))
        from scipy.stats import qmc

        is_recurrent = any(event.is_recurrent and event.name in self._names for event in self._design.events)
        point_count = _RECURRENT_POINT_COUNT if is_recurrent else _POINT_COUNT
        # Each row gets a power of 2 of antithetic pairs, in proportion to the effective number of rows.
        pair_count = 2 ** max(int(np.ceil(np.log2(point_count * (weights**2).sum() / 2))), 0)
        sobol = qmc.Sobol(len(derivatives), rng=0).random_base2(int(np.ceil(np.log2(pair_count * len(rows)))))
        normals = ndtri(sobol[: pair_count * len(rows)]).reshape(len(rows), pair_count, -1)
        second_moment = np.einsum("nmi,nmj,n->ij", normals, normals, weights) / pair_count
        normals = normals @ np.linalg.inv(np.linalg.cholesky(second_moment)).T
        return rows, weights, np.concatenate([normals, -normals], axis=1) @ np.linalg.svd(derivatives)[0].T

    def compute_curves(self, scenario: Scenario) -> StandardizedCurves:
        """All scenarios use the same points, so their errors tend to cancel in contrasts."""
        (rows, weights, normals), coefficients = self._points, self._values.coefficients
        hazards = {
            name: FactoredHazard(
                self._encode_hazard(name, self._frame.iloc[rows], scenario), coefficients, self._roots
            )
            for name in self._names
        }
        shape, points_per_row = (len(self._grid) - 1, len(coefficients)), normals.shape[1]
        # By event: the probabilities, in each interval, of the event and of any absorbing event.
        totals = {name: np.zeros((2, *shape)) for name in self._absorbing_events}
        cumulate = np.tri(shape[0], k=-1, dtype=np.float32)
        point_count, batch_size = len(rows) * points_per_row, max(_BATCH_VALUES // (shape[0] * shape[1]), 1)
        for first in range(0, point_count, batch_size):
            row_index, point_index = np.divmod(
                np.arange(first, min(first + batch_size, point_count)), points_per_row
            )
            increments = {
                name: hazard.compute_increments(row_index, normals[row_index, point_index])
                for name, hazard in hazards.items()
            }
            point_weights, exposures = (weights[row_index] / points_per_row).astype(np.float32), {}
            for name, absorbing_names in self._absorbing_events.items():
                if (key := tuple(absorbing_names)) not in exposures:
                    total = sum((increments[other] for other in key), np.full_like(increments[name], 1e-12))
                    absorption = np.exp(np.maximum(-cumulate @ total, -25)) * -np.expm1(-total)
                    exposures[key] = absorption / total, np.tensordot(point_weights, absorption, 1)
                # This is exact if the hazards are proportional to each other within each interval.
                totals[name][0] += np.tensordot(point_weights, increments[name] * exposures[key][0], 1)
                totals[name][1] += exposures[key][1]
        sums = {
            name: np.pad(total.cumsum(axis=1), ((0, 0), (1, 0), (0, 0))).mT for name, total in totals.items()
        }
        return StandardizedCurves(
            self._grid,
            {name: np.maximum(1 - absorbed, 0) for name, (_, absorbed) in sums.items()},
            {name: incidence for name, (incidence, _) in sums.items()},
        )

    def compute_mean_log_hazard(self, name: str, scenario: Scenario, times: FloatArray) -> FloatArray:
        """Return the subjects' mean log hazard as (draws, times). It is linear in the effects, whose mean is 0."""
        times = np.maximum(times, 1e-6 * self._grid[-1])
        hazard = _replace_markers(
            *(
                self._design.encode_hazard(name, self._frame.assign(**settings), times)
                for settings in (scenario.values, scenario.marker_values)
            )
        )
        coefficients = self._values.coefficients
        batch_count = 1 + len(coefficients) * len(self._frame) * len(times) // _BATCH_VALUES
        batches = np.array_split(coefficients, min(batch_count, len(coefficients)))
        return np.concatenate([self._weights @ compute_log_hazard(hazard, batch, {}) for batch in batches])
