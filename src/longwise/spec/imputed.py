"""Finds the covariates in `mi()` and the outcomes that model them, and validates both without data."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from longwise.errors import ModelError
from longwise.formula import SyntaxNode
from longwise.formula.expressions import iterate_by_columns, iterate_columns
from longwise.spec.equations import Equation
from longwise.spec.schema import ModelSchema

# The location families, for which a missing value is equivalent to an offset of the predictor.
_COVARIATE_FAMILIES = ("gaussian", "student_t")


def list_imputed_variables(equations: Sequence[Equation]) -> list[SyntaxNode]:
    """Return the distinct `mi()` calls, sorted by label."""
    calls = {node for equation in equations for node in equation.iterate_variables() if node.is_call_to("mi")}
    return sorted(calls, key=lambda call: call.label)


def find_covariate_equations(equations: Sequence[Equation]) -> dict[SyntaxNode, Equation]:
    """Return the equation of each `mi()` call's argument, if it has one, after those that it depends on."""
    by_left_side = {equation.left_side: equation for equation in equations}
    by_call = {
        call: by_left_side[call.children[0]]
        for call in list_imputed_variables(equations)
        if call.children[0] in by_left_side
    }
    dependencies = {call: list_imputed_variables([equation]) for call, equation in by_call.items()}
    return {call: by_call[call] for call in TopologicalSorter(dependencies).static_order() if call in by_call}


def list_covariate_outcomes(equations: Sequence[Equation]) -> list[str]:
    """Return the names of the outcomes that model a covariate in `mi()`."""
    return [equation.name for equation in find_covariate_equations(equations).values()]


def check_imputed_covariates(model: ModelSchema, equations: Sequence[Equation]) -> None:
    for equation in equations:
        _check_call_positions(equation)
    calls = list_imputed_variables(equations)
    for call in calls:
        _check_call(call, model, equations)
    if calls:
        _check_acyclic(model, equations)
    covariate_outcomes = list_covariate_outcomes(equations)
    for equation in equations:
        if equation.name in covariate_outcomes:
            _check_covariate_equation(equation)
        elif equation.spec.subject_level is not None:
            raise ModelError(
                f"{equation.location}: subject_level is for the model of a covariate, and no formula has "
                f"mi({equation.name})."
            )


def _check_call_positions(equation: Equation) -> None:
    """Require that the predictor is linear in each `mi()` call, with a coefficient that is not random."""
    invalid_roots = [
        equation.left_side,
        *(equation.residual.iterate_variables() if equation.residual else ()),
    ]
    for right_side in equation.right_sides:
        invalid_roots += right_side.offsets
        invalid_roots += (node for group in right_side.groups for term in group.terms for node in term)
    invalid_roots += (child for node in equation.iterate_variables() for child in node.children)
    for node in (node for root in invalid_roots for node in root.walk() if node.is_call_to("mi")):
        raise node.make_error(
            "mi() is valid only as a fixed term or in an interaction, as in mi(x) * visit, and not inside a "
            "function, an offset or a group term. To transform the covariate, write mi(log(x))."
        )


def _check_call(call: SyntaxNode, model: ModelSchema, equations: Sequence[Equation]) -> None:
    argument, columns = call.children[0], set(iterate_columns(call))
    is_lagged = any(node.is_call_to("lag") for node in argument.walk())
    if (
        argument.kind not in ("name", "call")
        or len(columns) > 1
        or any(iterate_by_columns(call))
        or is_lagged
    ):
        raise call.make_error("mi() takes one column or a function of its value, as in mi(x) or mi(log(x)).")
    if model.units or model.enrolled:
        raise call.make_error("mi() is not supported in a model with [units] or [[enrolled]].")
    if columns & {model.time, model.arm, *model.subject}:
        raise call.make_error(f"mi() cannot impute '{min(columns)}', which is the time, arm or subject.")
    for equation in equations:
        if equation.left_side == argument and call in equation.iterate_variables():
            raise equation.left_side.make_error(f"'{argument.label}' cannot be its own covariate.")
        if "weights" in equation.family_data and call in equation.iterate_variables():
            raise call.make_error("mi() is not supported in an outcome with weights.")
        for node in (equation.left_side, *equation.iterate_variables()):
            expected = argument if node is equation.left_side else call
            if node != expected and columns.intersection(iterate_columns(node)):
                raise node.make_error(
                    f"the model has {call.label}, so '{min(columns)}' can occur only as {call.label} on a "
                    f"right side, and as {argument.label} on a left side."
                )


def _check_acyclic(model: ModelSchema, equations: Sequence[Equation]) -> None:
    """Reject outcomes that are each other's covariates, whose densities do not multiply to a joint density."""
    dependencies = {
        equation.name: [
            other.name
            for other in equations
            for node in equation.iterate_variables()
            if not any(descendant.is_call_to("lag") for descendant in node.walk())
            and other is not equation
            and next(iterate_columns(other.left_side)) in iterate_columns(node)
        ]
        for equation in equations
    }
    try:
        TopologicalSorter(dependencies).prepare()
    except CycleError as error:
        raise ModelError(
            f"{model.origin}: {' and '.join(sorted(set(error.args[1])))} are each other's covariates, which "
            "is not a joint model. Remove one of those terms: an outcome already informs the missing values "
            "of its covariates."
        ) from None


def _check_covariate_equation(equation: Equation) -> None:
    prefix = f"{equation.location}: '{equation.name}' is imputed by mi(), so"
    if equation.spec.family not in _COVARIATE_FAMILIES:
        raise ModelError(
            f"{prefix} its family must be {' or '.join(_COVARIATE_FAMILIES)}, not {equation.spec.family}. For a "
            "positive covariate write mi(log(x)). For a discrete one, supply multiple imputations."
        )
    if any(term.kind == "var1" for term in equation.iterate_id_terms()):
        raise ModelError(
            f"{prefix} it cannot have var1, whose cross-lags would link it to the other outcomes."
        )
    if equation.family_data:
        raise ModelError(f"{prefix} it cannot have the key '{min(equation.family_data)}'.")
