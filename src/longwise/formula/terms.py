"""Expands a syntax tree into model terms, by the Wilkinson-Rogers formula algebra as lme4 extends it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from longwise import limits
from longwise.errors import LimitError
from longwise.formula.advice import reject_addition_terms
from longwise.formula.clda import CLDA_FUNCTION, check_clda_terms, expand_clda
from longwise.formula.expressions import (
    SPECIAL_TERM_FUNCTIONS,
    bind_arguments,
    check_expression,
    check_variable,
    parse_id_columns,
)
from longwise.formula.smooths import SMOOTH_FUNCTION, expand_smooth, find_smooth
from longwise.formula.syntax import SyntaxNode, parse_expression

FormulaTerm = tuple[SyntaxNode, ...]  # a product of variables; the intercept is the empty product

_MAX_OPERATIONS_PER_TERM = 50


@dataclass(frozen=True)
class GroupTerm:
    """`(terms | columns)`, `(terms || columns)`, or a latent process such as `ar1(time | columns)`."""

    kind: str  # "group", or a key of `PROCESSES`
    columns: tuple[str, ...]
    terms: tuple[FormulaTerm, ...]
    node: SyntaxNode
    is_correlated: bool = True
    time: str = ""
    by: str = ""  # the factor at each of whose levels a process has its own parameters
    is_residual: bool = False  # whether the outcome key `residual` names the process

    @property
    def name(self) -> str:
        if self.is_residual:
            return "residual"
        return ":".join(self.columns) if self.kind == "group" else self.kind


def make_process_term(
    call: SyntaxNode, time: str, columns: tuple[str, ...], by: SyntaxNode | None
) -> GroupTerm:
    """Return the term of the process `call`. With `by`, each level of that column has independent effects."""
    if by is None:
        return GroupTerm(call.value, columns, ((),), call, time=time)
    by = bind_arguments(by)[0] if by.is_call_to("factor") else by
    if by.kind != "name":
        raise by.make_error(f"by must be one column, as in {call.value}(time | id, by=arm).")
    factor = replace(by, kind="call", value="factor", children=(by,), label=f"factor({by.label})")
    return GroupTerm(call.value, columns, ((factor,),), call, is_correlated=False, time=time, by=by.value)


@dataclass(frozen=True)
class RightSide:
    terms: tuple[FormulaTerm, ...] = ()  # sorted by degree, then in source order
    shared: tuple[FormulaTerm, ...] = ()
    offsets: tuple[SyntaxNode, ...] = ()
    groups: tuple[GroupTerm, ...] = ()

    def iterate_variables(self) -> Iterator[SyntaxNode]:
        for term in (*self.terms, *self.shared, *(term for group in self.groups for term in group.terms)):
            yield from term
        yield from self.offsets


@dataclass(frozen=True)
class Formula:
    outcome: SyntaxNode
    right_side: RightSide


def parse_formula(
    text: str, location: str = "formula", named_terms: Mapping[str, str] | None = None
) -> Formula:
    return _parse_formula(text, location, tuple((named_terms or {}).items()))


@lru_cache(maxsize=256)  # each stage of building a design parses the model's formulas
def _parse_formula(text: str, location: str, named_terms: tuple[tuple[str, str], ...]) -> Formula:
    tree = parse_expression(text, location, dict(named_terms))
    if not tree.is_infix("~") or len(tree.children) != 2:
        raise tree.make_error(
            "a formula needs one '~', with the outcome on its left, as in y ~ time + (1 | id)."
        )
    outcome, right_node = tree.children
    if (
        outcome.operators == ("|",)
        and outcome.children[1].is_call_to("mi")
        and not outcome.children[1].children
    ):
        outcome = outcome.children[0]  # brms's `x | mi()`; any outcome can have missing values here
    reject_addition_terms(outcome)
    if outcome.kind not in ("name", "call"):
        raise outcome.make_error(
            "the outcome must be one column or a function of columns. Put arithmetic inside I(), "
            "and give each outcome a formula of its own."
        )
    check_expression(outcome)
    check_variable(outcome)
    right_side = _expand_right_side(right_node)
    if outcome in right_side.iterate_variables():
        raise outcome.make_error(
            f"'{outcome.label}' is on both sides of the formula. Remove it from the right."
        )
    return Formula(outcome, right_side)


def parse_right_side(
    text: str,
    location: str = "formula",
    named_terms: Mapping[str, str] | None = None,
    rewrite_tree: Callable[[SyntaxNode], SyntaxNode] = lambda tree: tree,
) -> RightSide:
    """Parse a formula with no outcome, such as that of a `zero` predictor. It may start with '~'."""
    tree = parse_expression(text.lstrip().removeprefix("~"), location, named_terms)
    return _expand_right_side(rewrite_tree(tree))


@dataclass(frozen=True)
class _Expansion(RightSide):
    intercept: bool | None = None  # None if the formula does not specify it


def _expand_right_side(tree: SyntaxNode) -> RightSide:
    if tree.is_infix("|", "||") and not tree.is_parenthesized:
        raise tree.make_error("a group term needs parentheses, as in y ~ time + (1 | id).")
    expansion = _TermExpander(tree.token.location).expand_node(tree)
    check_clda_terms(tree, (*expansion.terms, *expansion.shared))
    if () in expansion.shared and expansion.intercept is None:
        expansion = replace(expansion, intercept=False)
    return RightSide(
        _sort_terms(expansion), tuple(sorted(expansion.shared, key=len)), expansion.offsets, expansion.groups
    )


def _sort_terms(expansion: _Expansion) -> tuple[FormulaTerm, ...]:
    return ((),) * (expansion.intercept is not False) + tuple(sorted(expansion.terms, key=len))


def _get_fixed_terms(expansion: _Expansion, node: SyntaxNode, action: str) -> tuple[FormulaTerm, ...]:
    if smooth := next(filter(None, map(find_smooth, expansion.terms)), None):
        raise smooth.make_error(
            f"a smooth cannot {action}. For a curve at each level of a factor, write s(x, by=factor)."
        )
    if expansion.shared or expansion.offsets or expansion.groups:
        raise node.make_error(f"a group term, latent process, offset() or shared() cannot {action}.")
    return expansion.terms


class _TermExpander:
    """Expands a formula. It counts the intermediate terms too, which bounds its running time."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.operation_count = 0

    def expand_node(self, node: SyntaxNode) -> _Expansion:
        if node.kind == "number" and float(node.value) in (0, 1):
            return _Expansion(intercept=bool(float(node.value)))
        if node.is_call_to(CLDA_FUNCTION):
            terms = expand_clda(node)
            for variable in node.children:
                check_variable(variable)
            return _Expansion(terms=terms)
        if node.is_call_to(*SPECIAL_TERM_FUNCTIONS):
            return self.expand_special_term(node)
        if node.is_call_to(SMOOTH_FUNCTION):
            check_variable(node)
            terms = expand_smooth(node)
            for by in terms[-1][1:]:
                check_variable(by)
                if by.is_call_to(SMOOTH_FUNCTION):
                    raise by.make_error("by must be a factor or a number, not a smooth.")
            return _Expansion(terms=terms)
        if node.kind in ("name", "call"):
            check_variable(node)
            return _Expansion(terms=((node,),))
        if node.kind == "prefix" and node.value != "not":
            return self.expand_sum([(node.value, node.children[0])])
        if node.is_infix("+", "-"):
            return self.expand_sum(zip(("+", *node.operators), node.children, strict=True))
        if node.is_infix("*", "/", ":"):
            return self.expand_product(node)
        if node.is_infix("^"):
            return self.expand_power(node)
        if node.is_infix("|", "||"):
            return self.expand_group_term(node)
        raise node.make_error(f"'{node.label}' is not a term. Put arithmetic and comparisons inside I().")

    def expand_sum(self, signed_operands: Iterable[tuple[str, SyntaxNode]]) -> _Expansion:
        terms: dict[frozenset[SyntaxNode], FormulaTerm] = {}
        accumulated = _Expansion()
        for sign, child in signed_operands:
            summand = self.expand_node(child)
            intercept = (
                accumulated.intercept if summand.intercept is None else summand.intercept == (sign == "+")
            )
            for term in _get_fixed_terms(summand, child, "be subtracted") if sign == "-" else ():
                terms.pop(frozenset(term), None)
            for term in summand.terms if sign == "+" else ():
                terms.setdefault(frozenset(term), term)
            shared, groups = accumulated.shared + summand.shared, accumulated.groups + summand.groups
            accumulated = _Expansion((), shared, accumulated.offsets + summand.offsets, groups, intercept)
            self.check_term_limit(len(summand.terms), len(terms) + len(shared) + len(groups))
        return replace(
            accumulated, terms=tuple(terms.values()), shared=self.deduplicate_terms(accumulated.shared)
        )

    def expand_product(self, node: SyntaxNode) -> _Expansion:
        terms, *operands = map(self.expand_interaction_operand, node.children)
        for operator, operand in zip(node.operators, operands, strict=True):
            if operator == "/":  # the right operand is nested in all variables of the left
                terms += self.cross_terms(
                    (tuple(dict.fromkeys(variable for term in terms for variable in term)),), operand
                )
            else:
                terms = (terms + operand) * (operator == "*") + self.cross_terms(terms, operand)
            terms = self.deduplicate_terms(terms)
        return _Expansion(terms=terms)

    def expand_power(self, node: SyntaxNode) -> _Expansion:
        base, exponent = node.children
        if exponent.kind != "number" or float(exponent.value) < 1 or not float(exponent.value).is_integer():
            raise exponent.make_error("a power of terms must be a whole number, as in (a + b + c)^2.")
        terms = base_terms = self.expand_interaction_operand(base)
        if len(base_terms) == 1:  # R would silently ignore the exponent
            raise node.make_error(f"in a formula '^' crosses terms. For a power, write I({node.label}).")
        for _ in range(min(int(float(exponent.value)), len(base_terms)) - 1):
            terms = self.deduplicate_terms(terms + self.cross_terms(terms, base_terms))
        return _Expansion(terms=terms)

    def expand_interaction_operand(self, node: SyntaxNode) -> tuple[FormulaTerm, ...]:
        expansion = self.expand_node(node)
        if (
            not _get_fixed_terms(expansion, node, "be part of an interaction")
            or expansion.intercept is not None
        ):
            raise node.make_error(
                "only columns and functions of them can be crossed. Put arithmetic inside I()."
            )
        return expansion.terms

    def cross_terms(
        self, left: tuple[FormulaTerm, ...], right: tuple[FormulaTerm, ...]
    ) -> tuple[FormulaTerm, ...]:
        self.check_term_limit(len(left) * len(right), 0)
        return tuple(
            tuple(dict.fromkeys(left_term + right_term)) for left_term in left for right_term in right
        )

    def deduplicate_terms(self, terms: tuple[FormulaTerm, ...]) -> tuple[FormulaTerm, ...]:
        unique_terms: dict[frozenset[SyntaxNode], FormulaTerm] = {}
        for term in terms:
            unique_terms.setdefault(frozenset(term), term)
        self.check_term_limit(len(terms), len(unique_terms))
        if any(len(term) > limits.MAX_INTERACTION_ORDER for term in unique_terms):
            raise LimitError(
                f"{self.location}: an interaction is past the limit of {limits.MAX_INTERACTION_ORDER} variables."
            )
        return tuple(unique_terms.values())

    def check_term_limit(self, operation_count: int, term_count: int) -> None:
        self.operation_count += operation_count
        if (
            term_count > limits.MAX_FORMULA_TERMS
            or self.operation_count > _MAX_OPERATIONS_PER_TERM * limits.MAX_FORMULA_TERMS
        ):
            raise LimitError(
                f"{self.location}: its expansion is past the limit of {limits.MAX_FORMULA_TERMS:,} terms."
            )

    def expand_special_term(self, call: SyntaxNode) -> _Expansion:
        argument, options = bind_arguments(call)
        if call.value == "offset":
            check_expression(argument)
            return _Expansion(offsets=(argument,))
        if call.value == "shared":
            expansion = self.expand_node(argument)
            return _Expansion(
                shared=((),) * bool(expansion.intercept) + _get_fixed_terms(expansion, argument, "be shared")
            )
        if argument.operators != ("|",) or argument.children[0].kind != "name":
            raise call.make_error(
                f"write {call.value}(time | id), with a column of times and a column of ids."
            )
        time, series = argument.children
        return _Expansion(
            groups=(make_process_term(call, time.value, parse_id_columns(series), options.get("by")),)
        )

    def expand_group_term(self, node: SyntaxNode) -> _Expansion:
        if len(node.children) != 2:
            raise node.make_error(
                "a group term has one '|', as in (1 + time | id). It needs no label between two, since the effects "
                "of one group are correlated across outcomes by default."
            )
        effects = self.expand_node(node.children[0])
        _get_fixed_terms(effects, node.children[0], "be used inside a group term")
        if not (terms := _sort_terms(effects)):
            raise node.make_error("this group term has no effects.")
        grouping_columns = [
            tuple(dict.fromkeys(sum(map(parse_id_columns, term), ())))
            for term in self.expand_interaction_operand(node.children[1])
        ]
        self.check_term_limit(len(grouping_columns) * len(terms), len(grouping_columns))
        is_correlated = node.operators == ("|",)
        return _Expansion(
            groups=tuple(
                GroupTerm("group", columns, terms, node, is_correlated) for columns in grouping_columns
            )
        )
