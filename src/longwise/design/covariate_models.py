"""Completes a model whose formulas have `mi()`: each such covariate gets a level, and a default outcome."""

from collections.abc import Mapping, Sequence

from longwise.design.encoding.scope import Scope
from longwise.design.roles.column_usage import ColumnUsage
from longwise.design.roles.resolution import resolve_roles
from longwise.formula import SyntaxNode
from longwise.formula.expressions import iterate_columns
from longwise.model.structure import MAIN
from longwise.spec import Model
from longwise.spec.equations import Equation, parse_equations
from longwise.spec.imputed import find_covariate_equations, list_imputed_variables
from longwise.spec.schema import Outcome
from longwise.tables import Table


def add_covariate_models(model: Model, tables: Mapping[str, Table]) -> Model:
    """Return `model` with an outcome for each covariate in `mi()`, whose `subject_level` is not None.

    A default outcome regresses the covariate on the other terms of the formulas that use it. One that varies
    within subjects also gets a random intercept for the subject.
    """
    equations = parse_equations(model)
    if not (calls := list_imputed_variables(equations)):
        return model
    scopes = {MAIN: Scope(tables[MAIN], model)}
    usage, subject = ColumnUsage(equations, scopes), resolve_roles(equations, scopes).subject
    subject_index = usage.get_level_index(subject)
    for call in (call for call in calls if any(map(usage.is_factor, iterate_columns(call)))):
        raise call.make_error(
            "mi() imputes a continuous covariate, and this column holds text. Supply multiple imputations "
            "instead, or declare its codes for a missing value in `missing`."
        )

    def is_constant(node: SyntaxNode) -> bool:
        is_lagged = any(descendant.is_call_to("lag") for descendant in node.walk())
        varies = any(usage.varies_within(column, subject_index) for column in iterate_columns(node))
        return bool(subject) and not varies and not is_lagged

    stated = find_covariate_equations(equations)
    levels = {
        equation.spec.formula: is_constant(call)
        for call, equation in stated.items()
        if equation.spec.subject_level is None
    }
    outcomes = [
        outcome.model_copy(update={"subject_level": levels[outcome.formula]})
        if outcome.formula in levels
        else outcome
        for outcome in model.outcome
    ]
    # A default model omits whatever could depend on its covariate, so that the models form no cycle.
    excluded_columns = {next(iterate_columns(node)) for node in (*calls, *(e.left_side for e in equations))}
    excluded_columns -= {
        next(iterate_columns(call))
        for call, equation in stated.items()
        if not excluded_columns.intersection(_list_columns(list(equation.iterate_variables())))
    }
    for call in sorted(
        (call for call in calls if call not in stated), key=lambda call: not is_constant(call)
    ):
        terms = [
            ":".join(map(_format_variable, term))
            for term in _list_other_terms(call, equations)
            if excluded_columns.isdisjoint(_list_columns(term))
            and (not is_constant(call) or all(map(is_constant, term)))
        ]
        if subject and not is_constant(call):
            terms.append(f"(1 | {':'.join(map(_quote_name, subject))})")
        formula = f"{_format_variable(call.children[0])} ~ {' + '.join(terms) or 1}"
        outcomes.append(Outcome(formula=formula, subject_level=is_constant(call)))
        excluded_columns -= set(iterate_columns(call))
    return model.model_copy(update={"outcome": tuple(outcomes)})


def _list_columns(nodes: Sequence[SyntaxNode]) -> list[str]:
    return [column for node in nodes for column in iterate_columns(node)]


def _list_other_terms(call: SyntaxNode, equations: Sequence[Equation]) -> list[tuple[SyntaxNode, ...]]:
    """Return the distinct fixed terms, with `call` removed from each, of the equations that use `call`."""
    terms = (
        tuple(node for node in term if node != call)
        for equation in equations
        if call in equation.iterate_variables()
        for right_side in equation.right_sides
        for term in (*right_side.terms, *right_side.shared)
    )
    return list({frozenset(term): term for term in terms if term}.values())


def _quote_name(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def _format_variable(node: SyntaxNode) -> str:
    """Return the source text of `node`, with the backticks that its label omits."""
    text = node.label
    for name in {descendant.value for descendant in node.walk() if descendant.kind == "name"}:
        text = text.replace(name, _quote_name(name))
    return text
