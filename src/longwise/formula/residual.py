"""Parses the outcome key `residual`, and translates other packages' spellings of it."""

from collections.abc import Iterator
from dataclasses import dataclass

from longwise.formula.constants import split_arguments
from longwise.formula.expressions import bind_arguments, parse_id_columns
from longwise.formula.foreign import format_residual_spelling
from longwise.formula.syntax import SyntaxNode, parse_expression


@dataclass(frozen=True)
class ResidualTerm:
    """`kind(visit | columns, by=stratum)`."""

    kind: str
    columns: tuple[str, ...]
    time: str
    visit_node: SyntaxNode  # the column `time`, or `factor()` of it
    by_node: SyntaxNode | None
    node: SyntaxNode

    def iterate_variables(self) -> Iterator[SyntaxNode]:
        return filter(None, (self.visit_node, self.by_node))


def parse_residual(text: str, location: str) -> ResidualTerm:
    """Parse `text`. The caller checks that a structure with that name exists."""
    call = parse_expression(text, location)
    usage = 'write the structure, the visits and the ids, as in residual = "us(visit | id)" or "us(visit | id, by=arm)".'
    if call.kind != "call":
        raise call.make_error(usage)
    spelling = format_residual_spelling(call)
    if spelling and (not spelling.startswith(f"{call.value}(") or "/" in call.label):
        raise call.make_error(f'here that is written residual = "{spelling}".')
    positional, keywords = split_arguments(call)
    if len(positional) != 1 or positional[0].operators != ("|",) or keywords.keys() - {"by"}:
        raise call.make_error(usage)
    visit_node, series_node = positional[0].children
    time_node, by_node = _strip_factor(visit_node), keywords.get("by")
    return ResidualTerm(
        call.value,
        parse_id_columns(series_node),
        time_node.value,
        visit_node,
        by_node and _strip_factor(by_node),
        call,
    )


def _strip_factor(node: SyntaxNode) -> SyntaxNode:
    source = bind_arguments(node)[0] if node.is_call_to("factor") else node
    if source.kind != "name":
        raise node.make_error(f"'{node.label}' must be one column, or factor() of one column.")
    return source
