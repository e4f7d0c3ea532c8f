"""Imputes a Gaussian outcome from each subject's marginal distribution over the visits.

The covariance is Z G Z' + R, where G is that of the subject's effects and R that of the residuals. The effects that
subjects share, such as a site's, keep their posterior draws and are part of the mean.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.errors import ModelError
from longwise.model.covariance.queries import compute_residual_covariance
from longwise.model.parameters import ParameterValues
from longwise.model.predictors import compute_linear_predictors
from longwise.model.structure import MAIN
from longwise.posterior.draws import DrawSubset
from longwise.posterior.estimands.dropout.events import SubjectEvents
from longwise.posterior.estimands.dropout.grid import VisitGrid
from longwise.posterior.estimands.dropout.strategies import SWITCHING_STRATEGIES
from longwise.simulation.effects import Effects

# Maps a shift of each imputed cell, on the link scale, to one batch of imputations with the shape (draws, cells).
type ImputationBatch = Callable[[FloatArray], FloatArray]
_OWN_ARM, _REFERENCE_ARM = 0, 1  # Indices in a `PredictorPair`.


def has_marginal_distribution(grid: VisitGrid, shared_groups: Collection[str]) -> bool:
    """Whether the outcome is Gaussian and, given `shared_groups`, independent of the other outcomes."""
    design, response = grid.design, grid.response
    if not response.family.has_gaussian_residual or response.data or len(response.predictors) > 1:
        return False
    for name, loading in response.predictors[0].loadings.items():
        group, effects = design.groups[name], set(loading.effects.tolist())
        is_linked = any(effects & set(block) and set(block) - effects for block in group.blocks)
        if name not in shared_groups and (group.is_process or is_linked):
            return False
    return not any(grid.response_index in members for members in design.correlated_residuals)


def switch_covariance(assigned: FloatArray, reference: FloatArray, event_index: int) -> FloatArray:
    """Return the covariance that is `assigned` before `event_index`, and follows `reference` given those visits after it.

    With B = R21 R11^-1 the regression in `reference`: S11 = A11, S21 = B A11 and S22 = R22 + B (A11 - R11) B'.
    """
    before = slice(event_index)
    regression = np.linalg.solve(reference[..., before, before], reference[..., before, :])
    return reference + regression.mT @ (assigned - reference)[..., before, before] @ regression


class GaussianImputer:
    """Draws the cells in the (subjects, visits) mask `is_imputed`. `design` has the strategies' means."""

    def __init__(
        self,
        grid: VisitGrid,
        design: Design,
        events: SubjectEvents,
        is_imputed: BoolArray,
        shared_groups: Collection[str],
    ) -> None:
        self._grid, self._design, self._events, self._is_imputed = grid, design, events, is_imputed
        ((assigned, reference),) = grid.predictors[grid.response_index]
        # By subject-level group: the loadings in each arm, with the shape (arms, subjects, visits, effects).
        self._loadings = {
            name: np.nan_to_num([loading.matrix, reference.loadings[name].matrix]).reshape(2, *grid.shape, -1)
            for name, loading in assigned.loadings.items()
            if name not in shared_groups
        }
        self._levels = {name: design.groups[name].level[MAIN].reshape(grid.shape) for name in self._loadings}
        self._residual_visits, self._strata = self._index_residuals()
        self._patterns = self._group_subjects()

    def _index_residuals(self) -> tuple[IntArray, IntArray]:
        """Return each visit's index in the residual structure or -1, and the (arms, subjects) stratum indices."""
        grid, residual = self._grid, self._grid.response.residual
        strata = np.zeros((2, grid.shape[0]), np.int64)
        if residual is None:
            return np.arange(grid.shape[1]), strata
        visits, schedule = np.full(grid.shape[1], -1), grid.schedule
        subject_index = grid.subject_index[grid.response.records]
        pairs = np.unique([subject_index, residual.series_index], axis=1)
        if residual.time != schedule.time_column or any(len(set(row)) < len(row) for row in pairs):
            raise ModelError(
                f"{schedule.location}: the residual structure must be over {schedule.time_column} within "
                f"{':'.join(schedule.subject_columns)}, the model's time and subject."
            )
        visits[grid.visit_index[grid.response.records]] = residual.visit_index
        strata[:, subject_index] = residual.stratum_index
        if residual.by in grid.treatment_columns:
            strata[_REFERENCE_ARM] = residual.stratum_index[grid.arm_index[subject_index] == 0][0]
        return visits, strata

    def _group_subjects(self) -> list[IntArray]:
        """Return the sets of subjects to impute that have the same covariance and the same missing visits."""
        events, subject_count = self._events, self._grid.shape[0]
        keys = np.column_stack(
            [
                pd.factorize(events.strategy)[0],
                events.visit_index,
                np.isnan(self._grid.y),
                self._strata.T,
                *(np.moveaxis(matrix, 1, 0).reshape(subject_count, -1) for matrix in self._loadings.values()),
                *(levels - levels[:, :1] for levels in self._levels.values()),
            ]
        )
        subjects = np.flatnonzero(self._is_imputed.any(axis=1))
        pattern_index = np.unique(keys[subjects], axis=0, return_inverse=True)[1].ravel()
        return [subjects[pattern_index == index] for index in np.unique(pattern_index)]

    def _compute_arm_covariance(self, values: ParameterValues, subject: int, arm: int) -> FloatArray:
        """Return the (draws, visits, visits) covariance of `subject` in their own arm or in the reference arm."""
        grid = self._grid
        # A visit that the structure lacks has no value and is not imputed, so it is left independent.
        covariance = np.tile(np.eye(grid.shape[1]), (len(values.coefficients), 1, 1))
        visits = np.flatnonzero(self._residual_visits >= 0)
        covariance[:, visits[:, None], visits] = compute_residual_covariance(
            self._design,
            values,
            grid.response_index,
            self._residual_visits[visits],
            self._strata[arm, subject],
        )
        for name, loadings in self._loadings.items():
            effects = grid.response.predictors[0].loadings[name].effects
            matrix, levels = loadings[arm, subject], self._levels[name][subject]
            effect_covariance = values.compute_covariance(name)[:, effects[:, None], effects]
            covariance = covariance + matrix @ effect_covariance @ matrix.T * (levels[:, None] == levels)
        return covariance

    def _compute_covariance(self, values: ParameterValues, subject: int) -> FloatArray:
        strategy = self._events.strategy[subject]
        compute_in_arm = partial(self._compute_arm_covariance, values, subject)
        if strategy in SWITCHING_STRATEGIES:
            event_index = int(self._events.visit_index[subject])
            return switch_covariance(compute_in_arm(_OWN_ARM), compute_in_arm(_REFERENCE_ARM), event_index)
        return compute_in_arm(_REFERENCE_ARM if strategy == "copy_reference" else _OWN_ARM)

    def iterate_batches(
        self, draws: DrawSubset, shared_effects: Effects, batch_size: int, rng: np.random.Generator
    ) -> Iterator[ImputationBatch]:
        for start in range(0, len(draws), batch_size):
            batch = slice(start, start + batch_size)
            effects = {name: array[batch] for name, array in shared_effects.items()}
            yield partial(np.add, self._draw_cells(draws[batch].values, effects, rng))

    def _draw_cells(self, values: ParameterValues, effects: Effects, rng: np.random.Generator) -> FloatArray:
        grid, draw_count = self._grid, len(values.coefficients)
        means: FloatArray = np.zeros((draw_count, grid.y.size))
        predictors = compute_linear_predictors(self._design, values, effects)[grid.response_index]
        means[:, grid.response.records] = predictors[0]
        means = means.reshape(draw_count, *grid.shape)
        imputed = np.empty((draw_count, self._is_imputed.sum()))
        output_index = (np.cumsum(self._is_imputed) - 1).reshape(grid.shape)
        noise = rng.standard_normal(imputed.shape)
        for subjects in self._patterns:
            observed = np.flatnonzero(~np.isnan(grid.y[subjects[0]]))
            missing = np.flatnonzero(self._is_imputed[subjects[0]])
            covariance, rows = self._compute_covariance(values, subjects[0]), subjects[:, None]
            cross_covariance = covariance[:, observed[:, None], missing]
            regression = np.linalg.solve(covariance[:, observed[:, None], observed], cross_covariance)
            factor = np.linalg.cholesky(
                covariance[:, missing[:, None], missing] - cross_covariance.mT @ regression
            )
            outputs = output_index[rows, missing]
            imputed[:, outputs] = (
                means[:, rows, missing]
                + (grid.y[rows, observed] - means[:, rows, observed]) @ regression
                + noise[:, outputs] @ factor.mT
            )
        return imputed
