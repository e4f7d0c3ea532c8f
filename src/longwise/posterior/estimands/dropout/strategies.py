"""The imputation model's mean under each strategy, on the link scale.

With mu the subject's assigned mean, mu_ref their mean in the reference arm, and L the last visit before the event:

    strategy                     before the event    from the event on
    missing_at_random            mu                  mu
    jump_to_reference            mu                  mu_ref
    copy_reference               mu_ref              mu_ref
    copy_increments              mu                  mu_ref + mu(L) - mu_ref(L)
    last_mean_carried_forward    mu                  mu(L)

Each is linear in the coefficients, so a strategy is a new design matrix. Without an L, the increment is 0, and the mean
that is carried forward is that of the first visit.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.design import Design
from longwise.model.structure import Predictor
from longwise.posterior.estimands.dropout.events import SubjectEvents
from longwise.posterior.estimands.dropout.grid import VisitGrid

# These take the reference arm's distribution after the event, conditional on the own arm's before it.
SWITCHING_STRATEGIES = ("jump_to_reference", "copy_increments")
REFERENCE_BASED_STRATEGIES = (*SWITCHING_STRATEGIES, "copy_reference")


class StrategyTransform:
    """Applies the strategies in `events` to arrays with one row for each cell of `grid`."""

    def __init__(self, grid: VisitGrid, events: SubjectEvents) -> None:
        self._grid = grid
        measured_visits = np.flatnonzero(~np.isnan(grid.y).all(axis=0))
        previous_index = np.searchsorted(measured_visits, events.visit_index)[grid.subject_index] - 1
        self._last_cells = grid.subject_index * grid.shape[1] + measured_visits[previous_index.clip(0)]
        strategy = events.strategy[grid.subject_index]
        is_affected = events.find_affected_cells(grid.shape[1]).ravel()
        self._is_copied = strategy == "copy_reference"
        self._uses_reference = self._is_copied | is_affected & np.isin(strategy, SWITCHING_STRATEGIES)
        self._has_increment = is_affected & (strategy == "copy_increments") & (previous_index >= 0)
        self._is_carried = is_affected & (strategy == "last_mean_carried_forward")

    def _combine_rows(self, assigned: FloatArray, reference: FloatArray) -> FloatArray:
        result = assigned.copy()
        result[self._uses_reference] = reference[self._uses_reference]
        result[self._has_increment] += (assigned - reference)[self._last_cells[self._has_increment]]
        result[self._is_carried] = assigned[self._last_cells[self._is_carried]]
        return result

    def _find_defined_cells(self, assigned: Predictor, reference: Predictor) -> BoolArray:
        return np.isfinite(assigned.offset + self._combine_rows(assigned.offset, reference.offset))

    def build_design(self, shared_groups: Collection[str], is_required: BoolArray) -> Design:
        """Return the grid's design under the strategies. The outcome's mean must be defined in `is_required`.

        The effects of `shared_groups`, such as sites, are part of the mean. A subject's assigned effects are not, and
        neither is an offset, so a rate is carried forward rather than a count.
        """
        grid, responses = self._grid, []
        for response, pairs in zip(grid.design.responses, grid.predictors, strict=True):
            is_defined = np.logical_and.reduce([self._find_defined_cells(*pair) for pair in pairs])
            if response is grid.response:
                grid.require_predictors(is_required, is_defined)
            predictors = tuple(
                self._build_predictor(*pair, shared_groups, response.records) for pair in pairs
            )
            y = np.where(is_defined[response.records], response.y, np.nan)
            responses.append(replace(response, predictors=predictors, y=y))
        return replace(grid.design, responses=tuple(responses))

    def _build_predictor(
        self, assigned: Predictor, reference: Predictor, shared_groups: Collection[str], cells: np.ndarray
    ) -> Predictor:
        loadings = {}
        for name, loading in assigned.loadings.items():
            reference_matrix = reference.loadings[name].matrix
            matrix = (
                self._combine_rows(loading.matrix, reference_matrix)
                if name in shared_groups
                else np.where(self._is_copied[:, None], reference_matrix, loading.matrix)
            )
            loadings[name] = replace(loading, matrix=np.nan_to_num(matrix[cells]))
        matrix = np.nan_to_num(self._combine_rows(assigned.matrix, reference.matrix)[cells])
        return replace(assigned, matrix=matrix, offset=assigned.offset[cells], loadings=loadings)
