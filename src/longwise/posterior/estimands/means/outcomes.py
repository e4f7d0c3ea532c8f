"""Estimands by outcome name, and the arithmetic expressions in `of` that combine them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from longwise.arrays import FloatArray
from longwise.errors import ModelError, format_suggestion
from longwise.families.functionals import Functional
from longwise.formula.syntax import SyntaxNode, parse_expression
from longwise.model.structure import Response
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariates.info import get_mean_data_sources
from longwise.posterior.estimands.means.functional_syntax import (
    COMPARATOR_SYMBOLS,
    build_back_transform,
    build_probability,
    build_threshold_probability,
    build_zero_probability,
    get_outcome_column,
)
from longwise.posterior.estimands.means.reference_grid import ResponseKey

_FUNCTIONS: dict[str, Any] = {"log": np.log, "exp": np.exp, "sqrt": np.sqrt, "abs": np.abs}
_OPERATORS: dict[str, Any] = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power}
_FUNCTIONALS = ("probability", "positive_mean", "zero_probability")
_LOG_BASES = {"log": np.e, "log1p": np.e, "log2": 2.0, "log10": 10.0}
_TYPED_NAME = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"|(?<![\w.])([\w.]+\[[^\[\]`]*\])")


class Estimand(NamedTuple):
    """An outcome's mean, the expected total over a visit's units, or a `functional` such as a probability."""

    response_key: ResponseKey
    is_total: bool = False
    functional: Functional | None = None


def find_response_keys(context: EstimandContext, name: str) -> list[ResponseKey]:
    """Return the keys that `name` matches: one for `acts[pos]`, and one per unit type for `acts`."""
    response_keys = []
    for response_index, response in enumerate(context.design.responses):
        for unit_type in context.design.records[response.table].types or ("",):
            typed_name = f"{response.outcome}[{unit_type}]" if unit_type else response.outcome
            if name in (typed_name, response.outcome) and response.name in (typed_name, response.outcome):
                response_keys.append(ResponseKey(response_index, unit_type))
    return response_keys


def make_response_key(context: EstimandContext, response_index: int) -> ResponseKey:
    response = context.design.responses[response_index]
    return ResponseKey(response_index, response.name.removeprefix(response.outcome)[1:-1])


def find_count_response(context: EstimandContext, response_key: ResponseKey, location: str) -> ResponseKey:
    """Return the key of the outcome that counts the units on which `response_key` is measured."""
    response = context.design.responses[response_key.response_index]
    counts = context.model.units[response.table].counts
    column = counts.get(response_key.unit_type) if isinstance(counts, dict) else counts
    for response_index, candidate in enumerate(context.design.responses):
        if candidate.name == column:
            return ResponseKey(response_index, time=response_key.time)
    advice = (
        f"Make '{column}' an outcome" if column else f"Give `counts` in [units.{response.table}], as outcomes"
    )
    raise ModelError(
        f"{location}: this requires a model for the number of units that {response.name} is measured on. {advice}."
    )


def get_facet_labels(context: EstimandContext, response_key: ResponseKey) -> tuple[str, str]:
    """Return the labels of the outcome and of the unit type. The counts of all unit types share one outcome label."""
    response = context.design.responses[response_key.response_index]
    if response.table:
        column = context.model.units[response.table].type or ""
        return context.get_label(response.outcome), context.format_level_label(
            column, response_key.unit_type
        ) if response_key.unit_type else ""
    for name, units in context.model.units.items():
        for unit_type, column in units.counts.items() if isinstance(units.counts, dict) else ():
            if column == response.name and column not in context.model.labels:
                return context.model.labels.get(name, f"{name} count"), context.format_level_label(
                    units.type or "", unit_type
                )
    return context.get_label(response.name), ""


def _get_transform(context: EstimandContext, response: Response) -> SyntaxNode:
    node = context.design.encoder.equations[response.name].left_side
    while node.is_call_to("I"):
        node = node.children[0]
    return node


def get_log_base(context: EstimandContext, response: Response, location: str) -> float | None:
    """Return the base of a log-transformed outcome, or None.

    Raise `ModelError` for other transforms whose scale has no true zero.
    """
    transform = _get_transform(context, response)
    if is_log_transformed(context, response):
        return _LOG_BASES[transform.value]
    if any(node.is_call_to(*_LOG_BASES, "center", "scale") for node in transform.walk()):
        raise ModelError(
            f"{location}: contrast: a ratio of means of {response.name} depends on the origin of that scale. "
            'Use contrast = "difference".'
        )
    return None


def is_probability(context: EstimandContext, response: Response) -> bool:
    family, equation = response.family, context.design.encoder.equations[response.name]
    return (
        family.has_probability_link
        and family.support in ("binary", "count")
        and not get_mean_data_sources(equation)
    )


def is_log_transformed(context: EstimandContext, response: Response) -> bool:
    return response.family.link == "identity" and _get_transform(context, response).is_call_to(*_LOG_BASES)


def describe_log_argument(context: EstimandContext, response: Response) -> str:
    transform = _get_transform(context, response)
    return context.get_label(transform.children[0].label) + " + 1" * transform.is_call_to("log1p")


@dataclass(frozen=True, eq=False)
class OutcomeExpression:
    tree: SyntaxNode | None  # None if the entire text is an outcome's name.
    # The estimands to sum for each node that names an outcome. For `positive_mean`, a numerator and a denominator.
    estimands_by_node: dict[SyntaxNode | None, tuple[Estimand, ...]]

    @property
    def estimands(self) -> list[Estimand]:
        return [estimand for node_estimands in self.estimands_by_node.values() for estimand in node_estimands]

    @property
    def is_plain(self) -> bool:
        return self.tree in self.estimands_by_node

    @property
    def has_functional(self) -> bool:
        return any(estimand.functional for estimand in self.estimands)

    @property
    def functional(self) -> Functional | None:
        """The functional that is the entire expression, if there is one."""
        return self.estimands[0].functional if self.is_plain else None

    @property
    def is_probability(self) -> bool:
        return bool(self.functional and self.functional.is_probability)

    @property
    def is_positive(self) -> bool:
        """Whether the expression is positive for all positive outcomes."""
        nodes = () if self.tree is None or self.is_plain else self.tree.walk()
        return not any("-" in (node.value, *node.operators) or node.is_call_to("log") for node in nodes)

    def evaluate(self, compute_estimand: Callable[[Estimand], FloatArray]) -> FloatArray:
        def evaluate_node(node: SyntaxNode | None) -> Any:
            if node is not None and node.is_call_to("positive_mean"):
                mean, positive_probability = map(compute_estimand, self.estimands_by_node[node])
                return mean / positive_probability
            if node is None or node in self.estimands_by_node:
                return sum(map(compute_estimand, self.estimands_by_node[node]))
            if node.kind == "number":
                return float(node.value)
            result = evaluate_node(node.children[0])
            if node.kind != "infix":
                return (
                    _FUNCTIONS[node.value](result)
                    if node.kind == "call"
                    else _OPERATORS[node.value](0, result)
                )
            for symbol, child in zip(node.operators, node.children[1:], strict=True):
                result = _OPERATORS[symbol](result, evaluate_node(child))
            return result

        return evaluate_node(self.tree)


def parse_outcome_expression(context: EstimandContext, text: str, location: str) -> OutcomeExpression:
    if estimand := _find_estimand(context, text.strip()):
        return OutcomeExpression(None, {None: (estimand,)})
    tree = parse_expression(
        _TYPED_NAME.sub(lambda match: f"`{match[1]}`" if match[1] else match[0], text), location
    )
    estimands_by_node: dict[SyntaxNode | None, tuple[Estimand, ...]] = dict(
        _resolve_estimands(context, tree, location)
    )
    if not estimands_by_node:
        raise tree.make_error("the expression contains no outcome.")
    return OutcomeExpression(tree, estimands_by_node)


def _find_estimand(context: EstimandContext, name: str) -> Estimand | None:
    for response_index, response in enumerate(context.design.responses):
        if response.name == name:
            return Estimand(make_response_key(context, response_index))
    response_keys = find_response_keys(context, name)
    return Estimand(response_keys[0]) if len(response_keys) == 1 else None


def _get_node_name(node: SyntaxNode) -> str:
    return node.value if node.kind == "name" else node.label


def _find_transformed_outcome(context: EstimandContext, node: SyntaxNode) -> Estimand | None:
    """Return the mean of the outcome that is a transform of the column `node`, such as `log(y)` for `y`."""
    equations = context.design.encoder.equations
    names = [
        name
        for name, equation in equations.items()
        if equation.left_side.kind != "name" and get_outcome_column(equation) == _get_node_name(node)
    ]
    if len(names) > 1:
        raise node.make_error(f"'{node.label}' is the column of several outcomes: {', '.join(names)}.")
    return _find_estimand(context, names[0]) if names else None


def _resolve_functional(context: EstimandContext, call: SyntaxNode) -> tuple[Estimand, ...]:
    operand = condition = call.children[0]
    if call.value == "probability":
        if not condition.is_infix(*COMPARATOR_SYMBOLS) or len(condition.children) != 2:
            raise call.make_error(
                "write one comparison of an outcome with a constant, as in probability(y > 0)."
            )
        operand = condition.children[0]
    mean = _find_estimand(context, _get_node_name(operand))
    is_column_scale = mean is None and call.value == "probability"
    if not (mean := _find_transformed_outcome(context, operand) if is_column_scale else mean):
        names = ", ".join(response.name for response in context.design.responses)
        raise operand.make_error(f"there is no outcome '{operand.label}'. The outcomes are {names}.")
    response = context.design.responses[mean.response_key.response_index]
    equation = context.design.encoder.equations[response.name]
    if call.value == "zero_probability":
        return (mean._replace(functional=build_zero_probability(call, response)),)
    if call.value == "probability":
        functional = build_probability(condition, equation, response, is_column_scale=is_column_scale)
        return (mean._replace(functional=functional),)
    if not (
        response.family.has_zero_part
        or (response.family.support == "count" and response.family.link == "log")
    ):
        raise call.make_error("positive_mean takes an unbounded count, or an outcome with a zero part.")
    return mean, mean._replace(functional=build_threshold_probability(call, "", equation, response, ">", 0))


def _resolve_estimands(
    context: EstimandContext, node: SyntaxNode, location: str
) -> Iterator[tuple[SyntaxNode, tuple[Estimand, ...]]]:
    """Validate `node`, and yield each descendant that names an outcome, with the estimands that it sums."""
    responses = context.design.responses
    if estimand := _find_estimand(context, _get_node_name(node)):
        yield node, (estimand,)
    elif node.is_call_to("total") and len(node.children) == 1:
        response_keys = find_response_keys(context, _get_node_name(node.children[0]))
        if not response_keys or not responses[response_keys[0].response_index].table:
            hint = format_suggestion(
                _get_node_name(node.children[0]), (response.name for response in responses if response.table)
            )
            raise node.make_error(f"total() takes an outcome that is measured on units.{hint}")
        if "trials" in responses[response_keys[0].response_index].data:
            raise node.make_error(
                "total() cannot take a binomial outcome, since the trials of unlisted units are unknown."
            )
        for response_key in response_keys:
            find_count_response(context, response_key, location)
        yield node, tuple(Estimand(response_key, is_total=True) for response_key in response_keys)
    elif node.is_call_to(*_FUNCTIONALS) and len(node.children) == 1:
        yield node, _resolve_functional(context, node)
    elif node.kind == "name" and (estimand := _find_transformed_outcome(context, node)):
        response = responses[estimand.response_key.response_index]
        functional = build_back_transform(node, context.design.encoder.equations[response.name], response)
        yield node, (estimand._replace(functional=functional),)
    elif node.kind == "name":
        names = [response.name for response in responses]
        if response_keys := find_response_keys(context, node.value):
            raise node.make_error(
                f"name one type, as in {names[response_keys[0].response_index]}, or write total({node.value})."
            )
        hint = format_suggestion(node.value, names) or f" The outcomes are {', '.join(names)}."
        raise node.make_error(f"there is no outcome '{node.value}'.{hint}")
    elif (
        node.is_infix(*_OPERATORS)
        or (node.kind == "prefix" and node.value in _OPERATORS)
        or (node.is_call_to(*_FUNCTIONS) and len(node.children) == 1)
    ):
        for child in node.children:
            yield from _resolve_estimands(context, child, location)
    elif node.kind != "number":
        raise node.make_error(
            f"'{node.label}' is not allowed in this expression. Use outcomes, numbers, + - * / ^, and the functions "
            f"total, {', '.join([*_FUNCTIONALS, *_FUNCTIONS])} of one argument."
        )
