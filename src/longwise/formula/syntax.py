"""The precedence-climbing parser of formulas, conditions and priors. Operator precedence follows R."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from longwise import limits
from longwise.errors import LimitError, ModelError
from longwise.formula.tokens import Token, tokenize

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=", "in", "not in")
# In order of increasing precedence. The empty levels are those of the prefix operators.
_PRECEDENCE_LEVELS = (
    ("~",),
    ("|", "||", "or"),
    ("and",),
    (),
    COMPARISONS,
    ("+", "-"),
    ("*", "/"),
    ("%%",),
    (":",),
    (),
    ("^",),
)
_INFIX_PRECEDENCE = {
    symbol: precedence for precedence, symbols in enumerate(_PRECEDENCE_LEVELS) for symbol in symbols
}
_PREFIX_PRECEDENCE = {"not": 3, "+": 9, "-": 9}
_LAG_NAME = re.compile(r"lag\((.+?)(?:, ([1-9][0-9]{0,5}))?\)")

NodeKind = Literal["name", "number", "text", "boolean", "call", "keyword", "list", "prefix", "infix"]


@dataclass(frozen=True)
class SyntaxNode:
    """A node of a syntax tree. Equality ignores whitespace, parentheses and source location.

    An "infix" node has all the operands of consecutive operators of equal precedence, such as `a + b - c`, so
    that a long sum does not make a deep tree.
    """

    kind: NodeKind
    value: str  # the name, number, text, function, keyword or prefix operator
    children: tuple[SyntaxNode, ...]
    operators: tuple[str, ...]  # in an "infix" node, one between each pair of adjacent children
    label: str = field(compare=False)  # the source text, without backticks
    token: Token = field(compare=False, repr=False)
    height: int = field(compare=False, repr=False)
    is_parenthesized: bool = field(default=False, compare=False, repr=False)

    def make_error(self, reason: str) -> ModelError:
        return self.token.make_error(reason)

    def is_call_to(self, *functions: str) -> bool:
        return self.kind == "call" and self.value in functions

    def is_infix(self, *operators: str) -> bool:
        return self.kind == "infix" and self.operators[0] in operators

    def walk(self) -> Iterator[SyntaxNode]:
        yield self
        for child in self.children:
            yield from child.walk()


def parse_expression(source: str, location: str, named_terms: Mapping[str, str] | None = None) -> SyntaxNode:
    """Return the syntax tree of `source`. Error messages start with `location`."""
    parser = _ExpressionParser(tokenize(source, location, named_terms or {}))
    tree = parser.parse_infix(0)
    if parser.next_token.kind != "end":
        raise parser.make_unexpected_token_error()
    return tree


def parse_lag_name(name: str) -> tuple[str, int] | None:
    """Return the source column and the number of steps of a column named `lag(x)` or `lag(x, 2)`."""
    name_match = _LAG_NAME.fullmatch(name)
    return (name_match[1], int(name_match[2] or 1)) if name_match else None


def _rewrite_call(call: SyntaxNode) -> SyntaxNode:
    """Turn `lag(x)` into the name of a derived column, and `pi` inside `sin` and `cos` into a number."""
    if call.is_call_to("sin", "cos"):
        return _substitute_pi(call)
    if not call.is_call_to("lag"):
        return call
    arguments = [
        child.children[0] if child.kind == "keyword" and child.value in ("n", "k") else child
        for child in call.children
    ]
    if [argument.kind for argument in arguments] in (["name"], ["name", "number"]):
        source, *steps = (argument.value for argument in arguments)
        name = f"lag({source})" if steps in ([], ["1"]) else f"lag({source}, {steps[0]})"
        if parse_lag_name(name) == (source, float(*steps or ["1"])) and not parse_lag_name(source):
            return replace(call, kind="name", value=name, children=(), label=name)
    raise call.make_error(
        "lag is written lag(x) or lag(x, 2), with a column and a number of steps. Apply a function outside it, as "
        "in log(lag(x))."
    )


def _substitute_pi(node: SyntaxNode) -> SyntaxNode:
    if node.kind == "name" and node.value == "pi" and not node.token.is_quoted:
        return replace(node, kind="number", value=repr(math.pi))
    return replace(node, children=tuple(map(_substitute_pi, node.children)))


class _ExpressionParser:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.token_index = 0
        self.depth = 0

    @property
    def next_token(self) -> Token:
        return self.tokens[self.token_index]

    def peek_symbol(self, lookahead: int = 0) -> str:
        token = self.tokens[min(self.token_index + lookahead, len(self.tokens) - 1)]
        return token.value if token.kind == "symbol" else ""

    def peek_operator(self) -> str:
        return "not in" if (self.peek_symbol(), self.peek_symbol(1)) == ("not", "in") else self.peek_symbol()

    def parse_infix(self, min_precedence: int) -> SyntaxNode:
        self.depth += 1
        self.check_nesting(self.depth)
        start_index = self.token_index
        tree = self.parse_operand()
        while (precedence := _INFIX_PRECEDENCE.get(self.peek_operator(), -1)) >= min_precedence:
            token, children, operators = self.next_token, [tree], []
            while _INFIX_PRECEDENCE.get(operator := self.peek_operator()) == precedence:
                self.token_index += len(operator.split())
                operators.append(operator)
                children.append(self.parse_infix(precedence if operator == "^" else precedence + 1))
            tree = self.make_node("infix", "", start_index, children, token, tuple(operators))
        self.depth -= 1
        return tree

    def parse_operand(self) -> SyntaxNode:
        start_index, token, symbol = self.token_index, self.next_token, self.peek_symbol()
        if token.kind == "end" or symbol not in ("", "(", "[", *_PREFIX_PRECEDENCE):
            location_text = "at the end" if token.kind == "end" else f"before '{token.source_text}'"
            raise token.make_error(f"a name or a number is missing {location_text}.")
        self.token_index += 1
        if symbol in _PREFIX_PRECEDENCE:
            return self.make_node(
                "prefix", symbol, start_index, [self.parse_infix(_PREFIX_PRECEDENCE[symbol])], token
            )
        if symbol:
            items = self.parse_items(token, allow_keywords=False)
            if symbol == "(" and len(items) == 1:
                return replace(items[0], is_parenthesized=True)
            return self.make_node("list", "", start_index, items, token)
        if token.kind == "name" and self.peek_symbol() == "(":
            self.token_index += 1
            items = self.parse_items(self.tokens[start_index + 1], allow_keywords=token.value != "c")
            if token.value == "c":  # R's syntax for a list
                return self.make_node("list", "", start_index, items, token)
            return _rewrite_call(self.make_node("call", token.value, start_index, items, token))
        return self.make_node(token.kind, token.value, start_index, [], token)  # type: ignore[arg-type]

    def parse_items(self, opening_token: Token, *, allow_keywords: bool) -> list[SyntaxNode]:
        closing_symbol, items = ")" if opening_token.value == "(" else "]", []
        while self.peek_symbol() != closing_symbol:
            if self.next_token.kind == "end":
                raise opening_token.make_error(
                    f"this '{opening_token.value}' is never closed. Add a '{closing_symbol}'."
                )
            items.append(self.parse_argument() if allow_keywords else self.parse_infix(0))
            if self.peek_symbol() == ",":
                self.token_index += 1
            elif self.peek_symbol() != closing_symbol and self.next_token.kind != "end":
                raise self.make_unexpected_token_error()
        self.token_index += 1
        return items

    def parse_argument(self) -> SyntaxNode:
        start_index, token = self.token_index, self.next_token
        if token.kind != "name" or self.peek_symbol(1) != "=":
            return self.parse_infix(0)
        self.token_index += 2
        return self.make_node("keyword", token.value, start_index, [self.parse_infix(0)], token)

    def make_node(
        self,
        kind: NodeKind,
        value: str,
        start_index: int,
        children: list[SyntaxNode],
        token: Token,
        operators: tuple[str, ...] = (),
    ) -> SyntaxNode:
        height = 1 + max((child.height for child in children), default=0)
        self.check_nesting(height)
        label = "".join(
            " " * (index > 0 and source_token.follows_space)
            + (source_token.value if source_token.value in ("(", ")") else source_token.source_text)
            for index, source_token in enumerate(self.tokens[start_index : self.token_index])
        )
        return SyntaxNode(kind, value, tuple(children), operators, label, token, height)

    def check_nesting(self, depth: int) -> None:
        if depth > limits.MAX_FORMULA_NESTING:
            raise LimitError(
                f"{self.next_token.location}: it is nested past the limit of {limits.MAX_FORMULA_NESTING} levels."
            )

    def make_unexpected_token_error(self) -> ModelError:
        if self.peek_symbol() == "=":
            return self.next_token.make_error("'=' has no meaning here. To compare, write '=='.")
        if self.peek_symbol() in (")", "]"):
            return self.next_token.make_error(f"this '{self.peek_symbol()}' has no matching opening bracket.")
        return self.next_token.make_error(
            f"'{self.next_token.source_text}' was not expected here. Is an operator missing before it? "
            "A name with spaces or symbols must be in backticks."
        )
