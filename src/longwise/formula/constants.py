"""Constant expressions: numbers, lists of them, and calls such as `normal(mean=0, sd=10)`."""

import math
import operator
from dataclasses import dataclass

from longwise.formula.syntax import SyntaxNode, parse_expression

type Constant = "float | str | list[Constant]"

_ARITHMETIC_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": math.pow,
}


@dataclass(frozen=True)
class ParsedCall:
    name: str
    arguments: tuple[Constant, ...]
    keywords: dict[str, Constant]


def parse_call(text: str, location: str = "prior") -> ParsedCall:
    """Parse `name(1, key=[[2, 0], [0, 1/3]])`. A bare name is a call with no arguments.

    Error messages start with `location`. Every number, including `inf`, is a float. Any other name is a string.
    """
    tree = parse_expression(text, location)
    if tree.kind not in ("call", "name"):
        raise tree.make_error("write one name and its arguments, such as normal(mean=0, sd=10).")
    positional, keywords = split_arguments(tree)
    return ParsedCall(
        tree.value,
        tuple(map(evaluate_constant, positional)),
        {key: evaluate_constant(value_node) for key, value_node in keywords.items()},
    )


def split_arguments(call: SyntaxNode) -> tuple[list[SyntaxNode], dict[str, SyntaxNode]]:
    keywords: dict[str, SyntaxNode] = {}
    for argument in (child for child in call.children if child.kind == "keyword"):
        if argument.value in keywords:
            raise argument.make_error(f"the argument '{argument.value}' is given twice.")
        keywords[argument.value] = argument.children[0]
    return [child for child in call.children if child.kind != "keyword"], keywords


def evaluate_constant(node: SyntaxNode) -> Constant:
    if node.kind == "list":
        return [evaluate_constant(child) for child in node.children]
    if node.kind == "text" or (node.kind == "name" and node.value.lower() != "inf"):
        return node.value
    return evaluate_number(node)


def evaluate_number(node: SyntaxNode) -> float:
    if node.kind in ("number", "boolean") or (node.kind == "name" and node.value.lower() == "inf"):
        return float(node.value)
    if node.kind == "prefix" and node.value != "not":
        return _ARITHMETIC_OPERATORS[node.value](0.0, evaluate_number(node.children[0]))
    if not node.is_infix(*_ARITHMETIC_OPERATORS):
        raise node.make_error(f"'{node.label}' is not a number.")
    result, *operands = map(evaluate_number, node.children)
    try:
        for symbol, operand in zip(node.operators, operands, strict=True):
            result = _ARITHMETIC_OPERATORS[symbol](result, operand)
    except ArithmeticError, ValueError:
        result = math.nan
    if math.isnan(result):
        raise node.make_error(f"'{node.label}' has no value as a number.")
    return result
