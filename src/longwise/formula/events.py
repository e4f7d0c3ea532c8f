"""The terms that are valid only in an event's formula: `value(y)`, `slope(y)`, `area(y)` and `strata(x)`."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from longwise.formula.syntax import SyntaxNode

ASSOCIATION_KINDS = ("value", "slope", "area")
STRATA_FUNCTION = "strata"


class AssociationCall(NamedTuple):
    kind: str  # one of `ASSOCIATION_KINDS`
    outcome: SyntaxNode


@dataclass
class EventTermRewriter:
    """Rewrites each association as a column named like the call, and each stratum as a factor, and records both."""

    associations: dict[SyntaxNode, AssociationCall] = field(default_factory=dict)
    strata: dict[SyntaxNode, None] = field(default_factory=dict)

    def rewrite_tree(self, node: SyntaxNode) -> SyntaxNode:
        if node.is_call_to(*ASSOCIATION_KINDS):
            return self._rewrite_association(node)
        if node.is_call_to(STRATA_FUNCTION):
            return self._rewrite_strata(node)
        return replace(node, children=tuple(map(self.rewrite_tree, node.children)))

    def _rewrite_association(self, call: SyntaxNode) -> SyntaxNode:
        if len(call.children) != 1 or call.children[0].kind not in ("name", "call"):
            raise call.make_error(
                f"{call.value} takes one outcome, written as the left side of its formula: {call.value}(y)."
            )
        name = f"{call.value}({call.children[0].label})"
        column = replace(call, kind="name", value=name, children=(), label=name)
        self.associations[column] = AssociationCall(call.value, call.children[0])
        return column

    def _rewrite_strata(self, call: SyntaxNode) -> SyntaxNode:
        if not call.children or any(child.kind != "name" for child in call.children):
            raise call.make_error("strata takes one or more columns, as in strata(site).")
        factors = tuple(
            replace(call, value="factor", children=(child,), label=f"{STRATA_FUNCTION}({child.label})")
            for child in call.children
        )
        self.strata |= dict.fromkeys(factors)
        if len(factors) == 1:
            return factors[0]
        return replace(call, kind="infix", value="", children=factors, operators=(":",) * (len(factors) - 1))
