"""Change of variables for a formula's left side: whether it is one-to-one in a column, and its Jacobian."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.formula import SyntaxNode
from longwise.formula.expressions import (
    SELECTION_FUNCTIONS,
    STANDARDIZING_FUNCTIONS,
    bind_arguments,
    iterate_by_columns,
    iterate_columns,
    list_operands,
)

_GRID_SIZE = 101
_DERIVATIVES: dict[str, Callable[[FloatArray], FloatArray]] = {
    "I": np.ones_like,
    "log": lambda x: 1 / x,
    "log1p": lambda x: 1 / (1 + x),
    "log2": lambda x: 1 / (x * np.log(2)),
    "log10": lambda x: 1 / (x * np.log(10)),
    "exp": np.exp,
    "sqrt": lambda x: 0.5 / np.sqrt(x),
    "abs": lambda x: np.where(x < 0, -1.0, 1.0),
    "sin": np.cos,
    "cos": lambda x: -np.sin(x),
    "qlogis": lambda p: 1 / (p * (1 - p)),
    "plogis": lambda x: 0.25 / np.cosh(x / 2) ** 2,
}
_TURNING_POINTS = {"sin": np.pi / 2, "cos": 0.0}  # each repeats at intervals of pi


class NotInvertibleError(Exception):
    """The message is the reason, as a clause such as "it is a comparison"."""


class OutcomeTransform:
    """`left` as a function of `column` on the records `indices`, with every other column held fixed."""

    def __init__(
        self, left: SyntaxNode, column: str, evaluator: ExpressionEvaluator, indices: IntArray
    ) -> None:
        self._left, self._column, self._indices = left, column, indices
        self._evaluator = replace(evaluator, is_lenient=True)
        # If `column` occurs once, the expression is one-to-one exactly if each operation applied to it is.
        self._occurs_once = list(iterate_columns(left)).count(column) == 1

    @np.errstate(all="ignore")
    def compute_log_jacobian(self) -> FloatArray:
        """Return log |d left / d column| for each record; it may be infinite. Raise if not one-to-one."""
        derivative = self._differentiate(self._left)[1]
        if not self._occurs_once:
            self._require_monotonic()
        if (derivative == 0).any() and any(
            node.is_call_to(*SELECTION_FUNCTIONS) for node in self._left.walk()
        ):
            raise NotInvertibleError(f"it gives the same result for a range of {self._column}")
        return np.log(np.abs(derivative))

    def _differentiate(self, node: SyntaxNode) -> tuple[FloatArray, FloatArray]:
        """Return the value and the derivative, by forward-mode differentiation."""
        value = self._evaluator.evaluate(node)[self._indices]
        if self._column not in (*iterate_columns(node), *iterate_by_columns(node)):
            return value, np.zeros_like(value)
        if node.kind == "name":
            return value, np.ones_like(value)
        if node.is_call_to(*STANDARDIZING_FUNCTIONS):
            inner, options = bind_arguments(node)
            if node.value == "mean":
                raise NotInvertibleError(f"{node.label} has one value for each {options['by'].label}")
            if "by" in options:
                raise NotInvertibleError(f"{node.label} removes the mean of each {options['by'].label}")
            divisor = self._evaluator.transform_state[node].sd if node.value == "scale" else 1
            return value, self._differentiate(inner)[1] / divisor
        if node.is_call_to(*SELECTION_FUNCTIONS):
            return value, self._differentiate_selection(node, value)
        if node.is_call_to(*_DERIVATIVES):
            argument, derivative = self._differentiate(node.children[0])
            if node.value == "abs":
                self._require_one_sign(node, argument)
            if node.value in _TURNING_POINTS:
                self._require_one_branch(node, (argument - _TURNING_POINTS[node.value]) // np.pi)
            return value, derivative * _DERIVATIVES[node.value](argument)
        if node.kind == "prefix" and node.value in ("+", "-"):
            return value, self._differentiate(node.children[0])[1] * (-1 if node.value == "-" else 1)
        if node.is_infix("+", "-", "*", "/", "^", "%%"):
            return value, self._differentiate_infix(node)
        raise NotInvertibleError(f"{node.label} is a condition, which has only two values")

    def _differentiate_infix(self, node: SyntaxNode) -> FloatArray:
        u, du = self._differentiate(node.children[0])
        for operator, child in zip(node.operators, node.children[1:], strict=True):
            v, dv = self._differentiate(child)
            match operator:
                case "+":
                    u, du = u + v, du + dv
                case "-":
                    u, du = u - v, du - dv
                case "*":
                    u, du = u * v, du * v + u * dv
                case "/":
                    u, du = u / v, du / v - u * dv / v**2
                case "%%":
                    self._require_one_branch(node, u // v)
                    u, du = u % v, du - u // v * dv
                case _:
                    self._require_one_sign(node, u[(du != 0) & (v % 2 == 0)])
                    base_derivative = np.where(du == 0, 0, v * u ** (v - 1) * du)
                    u, du = u**v, base_derivative + np.where(dv == 0, 0, u**v * np.log(u) * dv)
        return du

    def _differentiate_selection(self, node: SyntaxNode, value: FloatArray) -> FloatArray:
        operands = list_operands(node)
        if node.value == "ifelse":
            is_first = self._evaluator.evaluate_condition(operands[0])[self._indices] == 1
            derivative = np.where(is_first, *(self._differentiate(branch)[1] for branch in operands[1:]))
        else:
            values, derivatives = zip(*map(self._differentiate, operands), strict=True)
            derivative = np.select([candidate == value for candidate in values], list(derivatives))
        return derivative

    def _require_one_branch(self, node: SyntaxNode, branch_index: FloatArray) -> None:
        """Raise if the periodic function `node` is evaluated on more than one of its monotonic intervals."""
        if self._occurs_once and np.ptp(branch_index):
            raise NotInvertibleError(f"{node.label} repeats its values over the range of {self._column}")

    def _require_one_sign(self, node: SyntaxNode, argument: FloatArray) -> None:
        """Raise if `argument` has both signs, because the even function `node` is then not one-to-one."""
        if self._occurs_once and (argument < 0).any() and (argument > 0).any():
            raise NotInvertibleError(f"{node.label} discards the sign of values on both sides of 0")

    def _require_monotonic(self) -> None:
        """Evaluate every record on a grid over the column's observed range, skipping undefined points."""
        observed = self._evaluator.read_column(self._column)[self._indices]
        fractions = np.linspace(0, 1, _GRID_SIZE)
        quantiles = np.quantile(observed, fractions, method="nearest")
        previous = np.full(len(observed), np.nan)
        increases, decreases = np.zeros((2, len(observed)), bool)
        for point in np.union1d(quantiles, observed.min() + np.ptp(observed) * fractions):
            changed = {self._column: np.full(len(self._evaluator.scope), point)}
            current = replace(self._evaluator, column_overrides=changed).evaluate(self._left)[self._indices]
            is_distinct = ~np.isclose(current, previous, rtol=1e-10, atol=0)
            increases |= is_distinct & (current > previous)
            decreases |= is_distinct & (current < previous)
            previous = np.where(np.isnan(current), previous, current)
        if (increases & decreases).any():
            raise NotInvertibleError(f"it both increases and decreases over the range of {self._column}")
