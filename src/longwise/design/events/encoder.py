"""Encodes an event's hazard at any times, for the covariates of any rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding.coding import build_matrix
from longwise.design.encoding.encoder import PredictorLayout
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.scope import Scope
from longwise.design.encoding.variables import Variables
from longwise.design.events.baseline import LOG_TIME, TIME_COLUMN, is_baseline_term
from longwise.design.events.quadrature import build_quadrature_rule, find_breakpoints
from longwise.design.events.scope import OverlayScope
from longwise.design.outcomes import check_matrix_size
from longwise.formula import SyntaxNode
from longwise.formula.smooths import find_smooth
from longwise.model.structure import (
    RESIDUAL_PROCESS,
    Association,
    Event,
    HazardQuadrature,
    HazardRows,
    Loading,
    Predictor,
)
from longwise.spec.events import EventEquation

type TransformState = dict[SyntaxNode, Any]
type TrajectoryEncoder = Callable[[FloatArray], Predictor]
_RELATIVE_STEP = 1e-5  # of the finite differences, which are exact for quadratics


@dataclass(frozen=True, eq=False)
class EventEncoder:
    equation: EventEquation  # with the baseline's terms
    layout: PredictorLayout
    transform_state: TransformState
    marker_layouts: dict[str, PredictorLayout]  # by outcome; see `extract_trajectory_layout`
    marker_transform_state: TransformState
    clock: str | None
    max_time: float  # the end of the fitted follow-up
    visits: FloatArray  # for dropout: the scheduled times

    @cached_property
    def breakpoints(self) -> tuple[float, ...]:
        layouts = (self.layout, *self.marker_layouts.values())
        variables = [
            *self.layout.offsets,
            *(node for layout in layouts for node in _iterate_variables(layout)),
        ]
        return find_breakpoints(variables, self.clock)

    def encode_hazard(
        self,
        scope: Scope,
        rows: IntArray,
        times: FloatArray,
        node_count: int | None = None,
        marker_scope: Scope | None = None,
    ) -> HazardRows:
        """Encode `rows` of `scope` at `times`, (rows, times). A missing covariate gives an offset of NaN.

        `node_count` can raise the accuracy of `area()` above that of the event's own rule. `marker_scope`
        replaces `scope` in the outcomes' trajectories.
        """
        variables = self._build_variables(scope, rows, times, self.transform_state)
        predictor = self.layout.build_predictor(variables, np.arange(times.size))
        predictor.offset[~_find_valid_records(self.layout, variables)] = np.nan
        is_linear, associations = np.ones(len(self.layout.columns), bool), []
        trajectories: dict[SyntaxNode, Predictor] = {}
        for index, column in enumerate(self.layout.columns):
            for node in self.equation.associations.keys() & column.term:
                kind, outcome = self.equation.associations[node]
                if node not in trajectories:
                    encode = partial(
                        self._encode_trajectory, self.marker_layouts[outcome], marker_scope or scope, rows
                    )
                    trajectories[node] = self._apply_functional(kind, encode, times, node_count)
                multiplier, is_linear[index] = predictor.matrix[:, index].copy(), False
                associations.append(
                    Association(
                        int(predictor.coefficients[index]), kind, outcome, multiplier, trajectories[node]
                    )
                )
        linear = replace(
            predictor, matrix=predictor.matrix[:, is_linear], coefficients=predictor.coefficients[is_linear]
        )
        return HazardRows(times, linear, tuple(associations), self._find_shape_indices(variables, times))

    def encode_cumulative_hazard(
        self,
        scope: Scope,
        rows: IntArray,
        start: FloatArray,
        stop: FloatArray,
        node_count: int | None = None,
        marker_scope: Scope | None = None,
    ) -> HazardQuadrature:
        """`start` and `stop` are (rows, intervals)."""
        node_count = node_count or self.equation.event.nodes
        times, weights = build_quadrature_rule(start, stop, node_count, self.breakpoints)
        times = times.reshape(len(rows), times.shape[1] * times.shape[2])
        return HazardQuadrature(self.encode_hazard(scope, rows, times, node_count, marker_scope), weights)

    def build_event(
        self,
        scope: Scope,
        subject_rows: IntArray,
        rows: IntArray,
        intervals: tuple[FloatArray, FloatArray],
        count: FloatArray,
        is_interval_censored: BoolArray,
        node_count: int | None = None,
    ) -> Event:
        """`intervals` holds the start and the stop time of each of `rows`."""
        (start, stop), spec = intervals, self.equation.event
        trajectories = (self.marker_layouts[name] for _, name in self.equation.associations.values())
        column_count = sum(
            len(layout.columns) + sum(len(columns) for columns, _ in layout.loadings.values())
            for layout in (self.layout, *trajectories)
        )
        time_count = len(rows) * (node_count or spec.nodes) * (len(self.breakpoints) + 1)
        check_matrix_size(
            time_count * column_count, f"{self.equation.location}, with a row for each quadrature node"
        )
        is_ratio = [
            not is_baseline_term(self.equation, column.term) and not find_smooth(column.term)
            for column in self.layout.columns
        ]
        return Event(
            name=spec.name,
            rows=rows,
            start=start,
            stop=stop,
            count=count,
            is_interval_censored=is_interval_censored,
            quadrature=self.encode_cumulative_hazard(scope, rows, start[:, None], stop[:, None], node_count),
            hazard_at_stop=self.encode_hazard(scope, rows, stop[:, None], node_count),
            subject_rows=subject_rows,
            hazard_ratio_coefficients=self.layout.coefficients[np.array(is_ratio, bool)],
            is_recurrent=spec.recurrent,
            is_terminal=spec.is_terminal,
        )

    def _build_variables(
        self, scope: Scope, rows: IntArray, times: FloatArray, transform_state: TransformState
    ) -> Variables:
        overrides: dict[str, FloatArray] = {
            node.value: np.ones(times.size) for node in self.equation.associations
        }
        overrides |= dict.fromkeys(filter(None, (TIME_COLUMN, self.clock)), times.ravel())
        overlay = OverlayScope(scope, np.repeat(rows, times.shape[1]), overrides)
        return Variables(ExpressionEvaluator(overlay, dict(transform_state)), scope.model)

    def _find_shape_indices(self, variables: Variables, times: FloatArray) -> IntArray | None:
        indices = [index for index, column in enumerate(self.layout.columns) if LOG_TIME in column.term]
        if not indices:
            return None
        strata = [
            replace(column, components=tuple(part for part in column.components if part[0] != LOG_TIME))
            for column in map(self.layout.columns.__getitem__, indices)
        ]
        membership = build_matrix(strata, variables, np.arange(len(times)) * times.shape[1])
        return self.layout.coefficients[indices][membership.argmax(axis=1)]

    def _encode_trajectory(
        self, layout: PredictorLayout, scope: Scope, rows: IntArray, times: FloatArray
    ) -> Predictor:
        variables = self._build_variables(scope, rows, times, self.marker_transform_state)
        predictor = layout.build_predictor(variables, np.arange(times.size))
        predictor.offset[~_find_valid_records(layout, variables)] = np.nan
        return predictor

    def _apply_functional(
        self, kind: str, encode: TrajectoryEncoder, times: FloatArray, node_count: int | None
    ) -> Predictor:
        if kind == "value":
            return encode(times)
        if kind == "slope":
            return _differentiate_trajectory(encode, times)
        node_count = max(node_count or 0, self.equation.event.nodes)
        nodes, weights = build_quadrature_rule(np.zeros_like(times), times, node_count, self.breakpoints)
        return _combine_predictors((weights[..., k], encode(nodes[..., k])) for k in range(nodes.shape[-1]))


def extract_trajectory_layout(layout: PredictorLayout) -> PredictorLayout:
    """Return the part of an outcome's first predictor that defines it between visits: no offset or residual."""
    loadings = {name: loading for name, loading in layout.loadings.items() if name != RESIDUAL_PROCESS}
    return replace(layout, offsets=(), loadings=loadings, centre=None)


def _iterate_variables(layout: PredictorLayout) -> Iterator[SyntaxNode]:
    columns = (*layout.columns, *(column for columns, _ in layout.loadings.values() for column in columns))
    return iter(dict.fromkeys(node for column in columns for node in column.term))


def _find_valid_records(layout: PredictorLayout, variables: Variables) -> BoolArray:
    is_known = (variables[node].is_known for node in _iterate_variables(layout))
    return np.logical_and.reduce([layout.find_estimable_records(variables), *is_known])


def _differentiate_trajectory(encode: TrajectoryEncoder, times: FloatArray) -> Predictor:
    """Return the left derivative, by second-order differences. A constant column gives exactly 0."""
    step, ones, current = _RELATIVE_STEP * times, np.ones_like(times), encode(times)
    first, second = (
        _combine_predictors([(ones, current), (-ones, encode(times - count * step))]) for count in (1, 2)
    )
    return _combine_predictors([(2 / step, first), (-0.5 / step, second)])


def _combine_predictors(terms: Iterable[tuple[FloatArray, Predictor]]) -> Predictor:
    """Return the sum of predictors with one layout, each with a weight for every row."""
    total: Predictor | None = None
    for weights, predictor in terms:
        column = weights.reshape(-1, 1)
        loadings = {
            name: Loading(
                column * loading.matrix + (total.loadings[name].matrix if total else 0), loading.effects
            )
            for name, loading in predictor.loadings.items()
        }
        total = Predictor(
            column * predictor.matrix + (total.matrix if total else 0),
            predictor.coefficients,
            weights.ravel() * predictor.offset + (total.offset if total else 0),
            loadings,
        )
    assert total
    return total
