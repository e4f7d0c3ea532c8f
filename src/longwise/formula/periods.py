"""The periods of a formula's periodic expressions: `s(x, period=)`, `sin`, `cos` and `%%`."""

import math
from collections.abc import Iterator

from longwise.errors import ModelError
from longwise.formula.constants import evaluate_number
from longwise.formula.expressions import iterate_columns
from longwise.formula.smooths import SMOOTH_FUNCTION, parse_smooth_options
from longwise.formula.syntax import SyntaxNode


def iterate_periods(node: SyntaxNode, column: str) -> Iterator[float]:
    """Yield the period of each use of `column` in `node`.

    It is inf for a use that is not periodic, and NaN for a periodic function of a nonlinear expression.
    """
    if column not in iterate_columns(node):
        return
    if node.kind == "name":
        yield math.inf
    elif node.is_call_to("sin", "cos"):
        yield _divide_by_coefficient(2 * math.pi, node.children[0], column)
    elif node.is_infix("%%"):
        yield _divide_by_coefficient(_evaluate_or_nan(node.children[1]), node.children[0], column)
    elif node.is_call_to(SMOOTH_FUNCTION) and (period := parse_smooth_options(node).period):
        yield _divide_by_coefficient(period, node.children[0], column)
    else:
        for child in node.children:
            yield from iterate_periods(child, column)


def _divide_by_coefficient(period: float, argument: SyntaxNode, column: str) -> float:
    return abs(period / (_compute_coefficient(argument, column) or math.nan)) or math.nan


def _evaluate_or_nan(node: SyntaxNode) -> float:
    try:
        return evaluate_number(node)
    except ModelError:
        return math.nan


def _compute_coefficient(node: SyntaxNode, column: str) -> float:
    """Return the derivative of `node` in `column` if it is a constant, and otherwise NaN."""
    if column not in iterate_columns(node):
        return 0.0
    if node.kind == "name":
        return 1.0
    coefficients = [_compute_coefficient(child, column) for child in node.children]
    if node.is_call_to("I") or (node.kind == "prefix" and node.value != "not"):
        return -coefficients[0] if node.value == "-" else coefficients[0]
    if node.is_infix("+", "-"):
        signs = (-1 if symbol == "-" else 1 for symbol in ("+", *node.operators))
        return math.sumprod(signs, coefficients)
    if not node.is_infix("*", "/") or sum(map(bool, coefficients)) != 1:
        return math.nan
    product = 1.0
    for symbol, child, coefficient in zip(("*", *node.operators), node.children, coefficients, strict=True):
        if symbol == "*":
            product *= coefficient or _evaluate_or_nan(child)
        else:
            product /= _evaluate_or_nan(child) or math.nan
    return product
