"""The baseline hazard, as terms of an event's right side.

A Weibull adds `shape * log(t) - log(t)`, so its shape is a coefficient. A spline adds a penalised smooth of
sqrt(t), which is more flexible soon after time 0, where hazards change fastest.
"""

from dataclasses import dataclass, replace

import numpy as np

from longwise.arrays import FloatArray
from longwise.design.encoding.coding import DesignColumn
from longwise.design.encoding.smooth_bases import CyclicBasis, PenalizedSplineBasis, fit_smooth_basis
from longwise.formula import SyntaxNode
from longwise.formula.expressions import iterate_columns
from longwise.formula.smooths import SmoothOptions
from longwise.formula.syntax import parse_expression
from longwise.model.structure import Parameter
from longwise.spec.events import EventEquation

TIME_COLUMN = "(time)"  # the column in which a scope supplies the times at which a hazard is evaluated
BASELINE_GROUP, SHAPE_KIND = "baseline", "shape"
LOG_TIME = parse_expression(f"log(`{TIME_COLUMN}`)", BASELINE_GROUP)
SPLINE = replace(parse_expression(f"s(`{TIME_COLUMN}`)", BASELINE_GROUP), label="s(time)")
_WEIBULL_OFFSET = parse_expression(f"-log(`{TIME_COLUMN}`)", BASELINE_GROUP)
_KNOT_COUNT, _QUANTILE_COUNT = 8, 101
_TREND_RATIO = 2.0  # the prior root mean square of the spline's linear part, over that of its curved part


@dataclass(frozen=True, eq=False)
class BaselineBasis:
    """A linear trend and a natural cubic spline in sqrt(t), centred, whose weights have one prior sd."""

    centre: float
    scale: float
    curves: PenalizedSplineBasis | CyclicBasis

    def __call__(self, times: FloatArray) -> FloatArray:
        x = np.sqrt(times)
        trend = _TREND_RATIO * (x - self.centre) / self.scale
        return np.column_stack([trend, self.curves(x)]) / np.hypot(1, _TREND_RATIO)


def fit_baseline_basis(event_times: FloatArray, max_time: float) -> BaselineBasis:
    """Put the knots at 0, at `max_time`, and at quantiles of the distinct `event_times`."""
    distinct_times = np.unique([0, *event_times, max_time])
    x = np.sqrt(np.quantile(distinct_times, np.linspace(0, 1, _QUANTILE_COUNT)))
    curves = fit_smooth_basis(SmoothOptions(_KNOT_COUNT, None, None), x)
    return BaselineBasis(float(x.mean()), float(x.std()), curves)


def add_baseline_terms(equation: EventEquation, clock: str | None) -> EventEquation:
    """Return `equation` with the terms of its baseline hazard after the intercept.

    The baseline absorbs any function of `clock` alone. Such terms are added for the coding only, so that
    `arm:time` is a contrast between arms.
    """
    (right_side,), is_weibull = equation.right_sides, equation.event.baseline == "weibull"
    variable, offsets = (LOG_TIME, (_WEIBULL_OFFSET,)) if is_weibull else (SPLINE, ())
    for node in (node for term in right_side.terms for node in term if len(term) == 1):
        if set(iterate_columns(node)) == {clock} and not is_weibull:
            raise node.make_error(
                f"the spline baseline already is a function of {clock}. Keep this only in an interaction, as in "
                f"arm + arm:{node.label}."
            )
    clock_terms = (
        tuple(node for node in term if set(iterate_columns(node)) == {clock}) for term in right_side.terms
    )
    absorbed_terms = [term for term in clock_terms if term and term not in right_side.terms]
    terms = (
        *(term for term in right_side.terms if not term),
        *filter(None, [equation.strata]),
        (variable, *equation.strata),
        *absorbed_terms,
        *filter(None, right_side.terms),
    )
    return replace(
        equation,
        right_sides=(replace(right_side, terms=terms, offsets=(*right_side.offsets, *offsets)),),
        baseline_variables=frozenset([variable, *offsets]),
        absorbed_terms=frozenset(map(frozenset, absorbed_terms)),
    )


def label_event_coefficient(
    equation: EventEquation, column: DesignColumn, key: Parameter
) -> Parameter | None:
    """Return the parameter of `column`, whose label in an outcome would be `key`, or None if it is absorbed."""
    if frozenset(column.term) in equation.absorbed_terms:
        return None
    if LOG_TIME in column.term:
        return key._replace(kind=SHAPE_KIND, term=key.term.removeprefix(LOG_TIME.label).removeprefix(":"))
    return (
        key._replace(group=BASELINE_GROUP) if column.term and is_baseline_term(equation, column.term) else key
    )


def is_baseline_term(equation: EventEquation, term: tuple[SyntaxNode, ...]) -> bool:
    return set(term) <= {*equation.baseline_variables, *equation.strata}
