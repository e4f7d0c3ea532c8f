"""Parsers of formulas, conditions and priors. This package neither reads data nor evaluates user code."""

from longwise.formula.constants import Constant, ParsedCall, parse_call
from longwise.formula.expressions import parse_condition
from longwise.formula.syntax import SyntaxNode
from longwise.formula.terms import Formula, FormulaTerm, GroupTerm, RightSide, parse_formula, parse_right_side

__all__ = [
    "Constant",
    "Formula",
    "FormulaTerm",
    "GroupTerm",
    "ParsedCall",
    "RightSide",
    "SyntaxNode",
    "parse_call",
    "parse_condition",
    "parse_formula",
    "parse_right_side",
]
