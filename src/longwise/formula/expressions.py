"""The supported functions, and validation of expressions over columns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from longwise import limits
from longwise.errors import format_suggestion
from longwise.formula.advice import reject_foreign_call
from longwise.formula.constants import evaluate_number, split_arguments
from longwise.formula.foreign import format_residual_spelling
from longwise.formula.smooths import (
    DEFAULT_BASIS_SIZE,
    SMOOTH_ARGUMENTS,
    SMOOTH_FUNCTION,
    parse_smooth_options,
)
from longwise.formula.syntax import COMPARISONS, SyntaxNode, parse_expression
from longwise.model.processes import PROCESSES

# For each function, the names of its parameters after the first, in order.
ELEMENTWISE_FUNCTIONS = dict.fromkeys(
    ("I", "log", "log1p", "log2", "log10", "exp", "sqrt", "abs", "sin", "cos", "qlogis", "plogis"), ()
)
STANDARDIZING_FUNCTIONS = {"center": ("by",), "scale": ("by",), "mean": ("by",)}
# Every argument of these is an expression over columns.
SELECTION_FUNCTIONS = {"ifelse": ("yes", "no"), "pmin": ("y",), "pmax": ("y",)}
BASIS_FUNCTIONS = {
    "poly": ("degree", "raw"),
    "ns": ("df", "knots"),
    "bs": ("df", "knots", "degree"),
    SMOOTH_FUNCTION: SMOOTH_ARGUMENTS,
}
FUNCTION_ARGUMENTS: dict[str, tuple[str, ...]] = {
    **ELEMENTWISE_FUNCTIONS,
    **STANDARDIZING_FUNCTIONS,
    **SELECTION_FUNCTIONS,
    **BASIS_FUNCTIONS,
    "factor": (),
    "mi": (),
}
_PROCESS_ARGUMENTS = {name: ("by",) for name, process in PROCESSES.items() if not process.is_diagonal}
SPECIAL_TERM_FUNCTIONS = ("offset", "shared", *PROCESSES)


@dataclass(frozen=True)
class BasisOptions:
    """The options of `poly`, `ns` or `bs`. For `s`, `column_count` is an upper bound."""

    column_count: int
    degree: int
    knots: tuple[float, ...] | None = None
    is_raw: bool = False


def parse_condition(text: str, location: str = "where") -> SyntaxNode:
    tree = parse_expression(text, location)
    check_expression(tree)
    return tree


def bind_arguments(call: SyntaxNode) -> tuple[SyntaxNode, dict[str, SyntaxNode]]:
    """Return the first argument of `call`, and its other arguments by parameter name."""
    positional, keywords = split_arguments(call)
    parameter_names = FUNCTION_ARGUMENTS.get(call.value) or _PROCESS_ARGUMENTS.get(call.value, ())
    if not 1 <= len(positional) <= 1 + len(parameter_names):
        usage = ", ".join(["x", *(f"{name}=" for name in parameter_names)])
        raise call.make_error(f"{call.value} is written {call.value}({usage}).")
    for key, value in keywords.items():
        if key not in parameter_names[len(positional) - 1 :]:
            raise value.make_error(
                f"{call.value} takes no further argument '{key}'.{format_suggestion(key, parameter_names)}"
            )
    return positional[0], dict(zip(parameter_names, positional[1:], strict=False)) | keywords


def check_variable(node: SyntaxNode) -> None:
    """Validate one variable of a term: an expression, or `factor` or a basis function applied to one."""
    if node.is_call_to(*BASIS_FUNCTIONS):
        parse_basis_options(node)
    check_expression(bind_arguments(node)[0] if node.is_call_to("factor", *BASIS_FUNCTIONS) else node)
    if not any(iterate_columns(node)):
        raise node.make_error(f"'{node.label}' uses no column.")


def check_expression(node: SyntaxNode) -> None:
    """Raise `ModelError` unless `node` evaluates to one value for each row."""
    children = node.children
    if node.kind == "call":
        _check_call(node)
        children = list_operands(node)
    elif node.kind == "list":
        raise node.make_error("a list is valid only after 'in'.")
    elif node.is_infix("~", ":"):
        raise node.make_error(f"'{node.operators[0]}' has no meaning inside an expression.")
    elif node.is_infix(*COMPARISONS) and {"in", "not in"} & set(node.operators):
        if len(children) > 2 or children[1].kind != "list" or not children[1].children:
            raise node.make_error("'in' needs a list after it, such as visit in [0, 1].")
        children = (children[0], *children[1].children)
    for child in children:
        check_expression(child)


def _check_call(call: SyntaxNode) -> None:
    if call.value in ("factor", *BASIS_FUNCTIONS, *SPECIAL_TERM_FUNCTIONS):
        raise call.make_error(f"{call.value}() is valid only as a term on a formula's right side.")
    if call.value not in FUNCTION_ARGUMENTS:
        if spelling := format_residual_spelling(call):
            raise call.make_error(
                f'a residual covariance is a key of the outcome. Remove this term, and add residual = "{spelling}".'
            )
        reject_foreign_call(call)
        valid_names = [*FUNCTION_ARGUMENTS, "lag", *SPECIAL_TERM_FUNCTIONS]
        hint = format_suggestion(call.value, valid_names)
        raise call.make_error(
            f"there is no function '{call.value}'.{hint} The functions are {', '.join(valid_names)}."
        )
    options = {} if call.value in SELECTION_FUNCTIONS else bind_arguments(call)[1]
    if call.value == "mean" and "by" not in options:
        raise call.make_error("mean needs the ids to average within, as in mean(x, by=id).")
    if "by" in options:
        parse_id_columns(options["by"])


def list_operands(call: SyntaxNode) -> tuple[SyntaxNode, ...]:
    """Return the arguments of `call` that are expressions over columns, without its options."""
    if call.is_call_to("pmin", "pmax"):
        positional, keywords = split_arguments(call)
        if keywords or len(positional) < 2:
            raise call.make_error(f"{call.value} takes two or more values, as in {call.value}(x, 0).")
        return tuple(positional)
    first_argument, options = bind_arguments(call)
    if call.value != "ifelse":
        return (first_argument,)
    if len(options) != 2:
        raise call.make_error("ifelse is written ifelse(condition, yes, no).")
    return first_argument, options["yes"], options["no"]


def parse_id_columns(node: SyntaxNode) -> tuple[str, ...]:
    """Return the column names of a grouping expression, `a` or `a:b`."""
    if node.is_infix(":"):
        return tuple(dict.fromkeys(name for child in node.children for name in parse_id_columns(child)))
    if node.is_call_to("factor"):
        return parse_id_columns(bind_arguments(node)[0])
    if node.kind == "call":
        reject_foreign_call(node)
    if node.kind != "name":
        raise node.make_error(f"'{node.label}' must be a column of ids, or several joined by ':'.")
    return (node.value,)


def iterate_columns(node: SyntaxNode) -> Iterator[str]:
    """Yield the names of the columns that `node` reads, in order, excluding those in `by=` arguments."""
    if node.kind == "name":
        yield node.value
    for child in list_operands(node) if node.kind == "call" else node.children:
        yield from iterate_columns(child)


def iterate_by_columns(node: SyntaxNode) -> Iterator[str]:
    for call in (descendant for descendant in node.walk() if descendant.is_call_to(*STANDARDIZING_FUNCTIONS)):
        if by_node := bind_arguments(call)[1].get("by"):
            yield from parse_id_columns(by_node)


def parse_basis_options(call: SyntaxNode) -> BasisOptions:
    if call.value == SMOOTH_FUNCTION:
        basis_size = parse_smooth_options(call).basis_size
        bind_arguments(call)
        return BasisOptions(basis_size or DEFAULT_BASIS_SIZE, 3)
    options = bind_arguments(call)[1]
    if call.value == "poly":
        if "degree" not in options:
            raise call.make_error("poly needs a degree, as in poly(x, 2).")
        degree = _parse_integer_option(options["degree"], 1)
        return BasisOptions(degree, degree, is_raw="raw" in options and bool(evaluate_number(options["raw"])))
    degree = _parse_integer_option(options["degree"], 1) if "degree" in options else 3
    min_column_count = degree if call.value == "bs" else 1
    if ("df" in options) == ("knots" in options):
        raise call.make_error(f"{call.value} needs either df= or knots=, as in {call.value}(x, df=4).")
    if "df" in options:
        return BasisOptions(_parse_integer_option(options["df"], min_column_count), degree)
    knots_node = options["knots"]
    knots = sorted(map(evaluate_number, knots_node.children if knots_node.kind == "list" else [knots_node]))
    if len(knots) + min_column_count > limits.MAX_BASIS_COLUMNS or not all(map(math.isfinite, knots)):
        raise knots_node.make_error(
            f"the knots must be finite, and make at most {limits.MAX_BASIS_COLUMNS} columns."
        )
    return BasisOptions(len(knots) + min_column_count, degree, tuple(knots))


def _parse_integer_option(node: SyntaxNode, minimum: int) -> int:
    value = evaluate_number(node)
    if not minimum <= value <= limits.MAX_BASIS_COLUMNS or value % 1:
        raise node.make_error(f"this must be a whole number from {minimum} to {limits.MAX_BASIS_COLUMNS}.")
    return int(value)
