"""`clda(visit, arm)`: a mean for each visit and arm, with the arms equal at baseline (Liang and Zeger, 2000)."""

from collections.abc import Sequence

from longwise.formula.syntax import SyntaxNode

CLDA_FUNCTION = "clda"


class ConstrainedInteraction(tuple[SyntaxNode, ...]):
    """The term visit:arm, without its columns at the visits up to baseline."""

    __slots__ = ()


def expand_clda(call: SyntaxNode) -> tuple[tuple[SyntaxNode, ...], ...]:
    """Return the terms of `call`: the visit, and its constrained interaction with the arm."""
    is_variable = [child.kind == "name" or child.is_call_to("factor") for child in call.children]
    if is_variable != [True, True] or call.children[0] == call.children[1]:
        raise call.make_error("write clda(visit, arm), or clda(factor(week), arm) for numeric visits.")
    return call.children[:1], ConstrainedInteraction(call.children)


def check_clda_terms(tree: SyntaxNode, terms: Sequence[tuple[SyntaxNode, ...]]) -> None:
    """Reject a formula in which another term could separate the arms of a `clda` at baseline."""
    for call in (node for node in tree.walk() if node.is_call_to(CLDA_FUNCTION)):
        arm_columns = {node for node in call.children[1].walk() if node.kind == "name"}
        arm_terms = [term for term in terms if any(arm_columns & set(node.walk()) for node in term)]
        if [type(term) for term in arm_terms] != [ConstrainedInteraction]:
            raise call.make_error(
                f"{call.label} keeps the arms equal at baseline, so it must be added as it is, and "
                f"{call.children[1].label} can be in no other term."
            )
