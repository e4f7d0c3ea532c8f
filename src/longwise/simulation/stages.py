"""Topological ordering of outcomes: each is drawn after its covariates, and units after their counts."""

from collections.abc import Iterator, Sequence

from longwise.design.outcomes import list_covariate_columns
from longwise.errors import ModelError
from longwise.formula.expressions import iterate_columns
from longwise.spec import Model
from longwise.spec.equations import Equation, parse_enrolment_rules, parse_equations
from longwise.spec.imputed import list_covariate_outcomes


def order_stages(model: Model) -> list[list[str]]:
    """Return the outcome names of each stage. An enrolment rule or correlated residuals put outcomes in one stage."""
    equations = parse_equations(model)
    dependencies = {equation.name: _find_dependencies(model, equation, equations) for equation in equations}
    joint_outcomes = list(_iterate_joint_outcomes(model, equations))
    stages: list[list[str]] = []
    while dependencies:
        ready = {
            name for name, prerequisites in dependencies.items() if not prerequisites & dependencies.keys()
        }
        while incomplete_sets := [names for names in joint_outcomes if names & ready and not names <= ready]:
            ready -= incomplete_sets[0]
        if not ready:
            raise ModelError(
                f"{model.origin}: {', '.join(dependencies)} cannot be simulated in any order. Each needs another's "
                "values first, or shares an enrolment rule or correlated residuals with one that does."
            )
        stages.append([name for name in dependencies if name in ready])
        dependencies = {
            name: prerequisites for name, prerequisites in dependencies.items() if name not in ready
        }
    return stages


def get_written_columns(equation: Equation) -> list[str]:
    """Return the columns that are filled when this outcome is drawn, excluding its totals."""
    return list(dict.fromkeys([equation.name, *list(iterate_columns(equation.left_side))[:1]]))


def _find_dependencies(model: Model, equation: Equation, equations: Sequence[Equation]) -> set[str]:
    """Return the names of the outcomes that must be drawn before `equation`."""
    used_columns = {*list_covariate_columns(equation), *equation.family_data.values()}
    for rule in parse_enrolment_rules(model, equations):
        used_columns.update(
            iterate_columns(rule.where) if rule.where and rule.includes_outcome(equation.name) else ()
        )
    if equation.spec.per:
        used_columns.update(model.units[equation.spec.per].count_columns)
    return {
        other.name
        for other in equations
        if used_columns & {*get_written_columns(other), *other.total_columns}
    }


def _iterate_joint_outcomes(model: Model, equations: Sequence[Equation]) -> Iterator[set[str]]:
    """Yield each set of outcome names that must be drawn jointly."""
    for rule in parse_enrolment_rules(model, equations):
        yield {equation.name for equation in equations if rule.includes_outcome(equation.name)}
    for table in {equation.spec.per for equation in equations} if model.correlated_residuals else ():
        yield {
            equation.name
            for equation in equations
            if equation.spec.per == table
            and equation.name not in list_covariate_outcomes(equations)
            and equation.family.has_gaussian_residual
        }
