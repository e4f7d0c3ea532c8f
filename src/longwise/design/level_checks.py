"""Validates `[reference]` and `[levels]` against the formulas and the data."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from longwise.design.encoding.levels import find_level
from longwise.design.encoding.scope import Scope, format_level, is_text
from longwise.design.encoding.variables import FactorVariable
from longwise.design.outcomes import OutcomeData
from longwise.errors import DataError, ModelError, format_suggestion
from longwise.families.categorical import CategoricalFamily
from longwise.spec import Model


def check_references(
    model: Model, outcomes: Sequence[OutcomeData], scopes: Mapping[str, Scope]
) -> Iterator[str]:
    """Validate the keys of `[reference]`, and yield a warning for each that has no effect."""
    factors = [factor.levels.label for factor in _list_factors(outcomes)]
    for name in (name for name in model.reference if name not in factors):
        _find_scope(name, f"{model.origin}: reference.{name}", outcomes, scopes).used_columns[name] = None
        yield f"reference.{name} has no effect, since no formula has that factor."


def check_levels(model: Model, outcomes: Sequence[OutcomeData], scopes: Mapping[str, Scope]) -> None:
    """Require each key of `[levels]` to list every level in the data. It may also list unobserved levels."""
    ordinal_outcomes = [
        outcome.equation.name
        for outcome in outcomes
        if isinstance(outcome.equation.family, CategoricalFamily)
    ]
    for name, order in model.levels.items():
        location = f"{model.origin}: levels.{name}"
        factors = [factor for factor in _list_factors(outcomes) if factor.levels.label == name]
        for factor in factors:
            _check_listed(factor.levels.names, order, location)
        if not factors and name not in ordinal_outcomes:
            scope = _find_scope(name, location, outcomes, scopes)
            scope.used_columns[name] = None
            _check_listed(_list_levels(scope.table.read_covariate(name)), order, location)


def _list_factors(outcomes: Sequence[OutcomeData]) -> list[FactorVariable]:
    variables = (
        outcome.variables[node] for outcome in outcomes for node in outcome.equation.iterate_variables()
    )
    return [variable for variable in variables if isinstance(variable, FactorVariable)]


def _list_levels(values: pd.Series) -> list[str]:
    return list(map(format_level, values.cat.categories if is_text(values) else values.dropna().unique()))


def _find_scope(
    name: str, location: str, outcomes: Sequence[OutcomeData], scopes: Mapping[str, Scope]
) -> Scope:
    """Return the scope that has the column `name`, which is not a factor in any formula."""
    if any(node.label == name for outcome in outcomes for node in outcome.equation.iterate_variables()):
        raise ModelError(f"{location}: '{name}' enters as a number. To give it levels, write factor({name}).")
    factors = [factor.levels.label for factor in _list_factors(outcomes)]
    scope = next((scope for scope in scopes.values() if scope.table.has_column(name)), None)
    if scope is None or name.casefold() in map(str.casefold, factors):
        raise ModelError(f"{location}: no formula has a factor '{name}'.{format_suggestion(name, factors)}")
    return scope


def _check_listed(names: Sequence[str], order: Sequence[object], location: str) -> None:
    listed = {find_level(value, names) for value in order}
    if unlisted := [name for name in names if name not in listed]:
        absent = [format_level(value) for value in order if find_level(value, names) is None]
        others = f" and {len(unlisted) - 1:,} more" if len(unlisted) > 1 else ""
        raise DataError(
            f"{location} does not list the level '{unlisted[0]}'{others}, which the data have. List every level, "
            f"spelt as in the data.{format_suggestion(unlisted[0], absent)}"
        )
