"""Validate a model specification without its data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from longwise import limits
from longwise.errors import LimitError, ModelError, format_suggestion
from longwise.families import FAMILIES
from longwise.formula import GroupTerm
from longwise.model.processes import PROCESSES
from longwise.spec.equations import EnrolmentRule, Equation, parse_enrolment_rules, parse_equations
from longwise.spec.events import check_events, parse_events
from longwise.spec.imputed import check_imputed_covariates
from longwise.spec.schema import ModelSchema, Units

_RESERVED_GROUPS = ("residual", *PROCESSES)


def check_model(model: ModelSchema) -> None:
    if not model.outcome and not model.event:
        raise ModelError(f"{model.origin}: there is no outcome. Add an [[outcome]] with a formula.")
    if len(model.outcome) + len(model.event) > limits.MAX_OUTCOMES:
        raise LimitError(f"{model.origin}: there are more outcomes than the limit of {limits.MAX_OUTCOMES}.")
    for name, units in model.units.items():
        _check_units(name, units, f"{model.origin}: units.{name}")
    for name, levels in model.levels.items():
        _check_levels(levels, f"{model.origin}: levels.{name}")
    equations = parse_equations(model)
    for index, equation in enumerate(equations):
        if any(
            other.left_side == equation.left_side or other.name == equation.name
            for other in equations[:index]
        ):
            raise ModelError(
                f"{equation.location}: '{equation.name}' is already an outcome. Give it one formula."
            )
        _check_unit_keys(equation, model)
        _check_total(equation, model)
    events = parse_events(model)
    check_events(model, equations, events)
    _check_groups(model, (*equations, *events))
    check_imputed_covariates(model, equations)
    for rule in parse_enrolment_rules(model, equations):
        _check_enrolment_rule(rule, equations)
    _check_priors(model.priors, f"{model.origin}: priors", 0)


def _check_levels(levels: Sequence[bool | float | str], location: str) -> None:
    if not levels:
        raise ModelError(f"{location} is empty. List the factor's levels in order.")
    names = Counter(f"{level:.15g}" if isinstance(level, float) else str(level) for level in levels)
    for name in (name for name, count in names.items() if count > 1):
        raise ModelError(f"{location} lists '{name}' more than once. List each level once.")


def _check_units(name: str, units: Units, location: str) -> None:
    if not name or not units.within or name in units.within or len(set(units.within)) < len(units.within):
        raise ModelError(
            f"{location}: within must name, once each, the columns that identify a row of the main table."
        )
    if isinstance(units.counts, dict) and (units.type is None or not units.counts):
        raise ModelError(f"{location}: counts by type needs a column for each type, and the key 'type'.")
    if isinstance(units.counts, str) and units.type is not None:
        raise ModelError(
            f'{location}: with a type, counts names a column for each, as in counts = {{ a = "n_a" }}.'
        )
    if len(set(units.count_columns)) < len(units.count_columns):
        raise ModelError(f"{location}: counts names one column for two types. Each type needs its own.")
    if key_columns := {name, units.type, *units.within} & set(units.unlisted):
        raise ModelError(
            f"{location}: unlisted cannot set '{min(map(str, key_columns))}', which identifies the unit."
        )


def _check_unit_keys(equation: Equation, model: ModelSchema) -> None:
    per, by = equation.spec.per, equation.spec.by
    if per is None:
        if by is not None or equation.spec.total is not None:
            key = "total" if by is None else "by"
            raise ModelError(
                f"{equation.location}: '{key}' is for an outcome on units. Name them with 'per'."
            )
    elif per not in model.units:
        raise ModelError(
            f"{equation.location}: per: there is no [units.{per}].{format_suggestion(per, model.units)}"
        )
    elif by is not None and by != model.units[per].type:
        expected_type = f"'{model.units[per].type}'" if model.units[per].type else "not given"
        raise ModelError(
            f"{equation.location}: by = '{by}' must be the type of [units.{per}], which is {expected_type}."
        )


def _check_total(equation: Equation, model: ModelSchema) -> None:
    total = equation.spec.total
    if total is None:
        return
    _check_summable_count(equation, f"{equation.location}: total")
    counts = model.units[equation.spec.per or ""].counts
    if isinstance(total, dict) and (not isinstance(counts, dict) or set(total) != set(counts)):
        types = ", ".join(counts) if isinstance(counts, dict) else "there are none"
        raise ModelError(
            f"{equation.location}: total must be one column, or one for each type in counts ({types})."
        )
    if len(set(equation.total_columns)) < len(equation.total_columns):
        raise ModelError(
            f"{equation.location}: total names one column for two types. For their sum, name it alone."
        )


def _check_summable_count(equation: Equation, location: str) -> None:
    if not FAMILIES[equation.family.name].is_additive:
        additive_families = " or ".join(name for name, family in FAMILIES.items() if family.is_additive)
        raise ModelError(
            f"{location}: a sum of '{equation.name}' has no exact likelihood under the family "
            f"{equation.family.name}. Use the family {additive_families}."
        )
    if equation.left_side.kind != "name":
        raise ModelError(f"{location}: '{equation.name}' must be a plain column of counts to be summed.")
    if equation.family_data:
        raise ModelError(
            f"{location}: a sum of '{equation.name}' has no exact likelihood with '{min(equation.family_data)}'."
        )


def _check_groups(model: ModelSchema, equations: Sequence[Equation]) -> None:
    terms = [(equation, group) for equation in equations for group in equation.iterate_groups()]
    processes = [group for _, group in terms if group.kind != "group"]
    first_by_kind: dict[str, GroupTerm] = {}
    for process in processes:
        first, same_kind = processes[0], first_by_kind.setdefault(process.kind, process)
        if (process.time, set(process.columns)) != (first.time, set(first.columns)):
            raise process.node.make_error(
                f"a model's latent processes must have the same times and ids, and this one has {first.node.label}."
            )
        if (process.name, process.by) != (same_kind.name, same_kind.by):
            raise process.node.make_error(
                f"a model has one {process.kind} at most, so write it alike for every outcome: in the formula or "
                "as the residual, and with the same by."
            )
    if any(process.is_residual for process in processes):
        for residual in filter(None, (equation.residual for equation in equations)):
            raise residual.node.make_error(
                "this cannot be combined with a residual structure across outcomes."
            )
    for equation, group in terms:
        if group.kind == "group" and group.name in _RESERVED_GROUPS:
            raise group.node.make_error(
                f"results use the name '{group.name}' for something else. Rename the column."
            )
        for name in set(group.columns) & set(model.units):
            if group.kind != "group":
                raise group.node.make_error(
                    f"a {name} exists at one visit only, so it cannot have a latent process."
                )
            if name != equation.spec.per:
                raise group.node.make_error(
                    f'only an outcome with per = "{name}" can have effects of {name}.'
                )
    names = [group.name for _, group in terms]
    for name in model.independent:
        if name not in names:
            raise ModelError(
                f"{model.origin}: independent: no formula has a group '{name}'.{format_suggestion(name, names)}"
            )


def _check_enrolment_rule(rule: EnrolmentRule, equations: Sequence[Equation]) -> None:
    if not rule.outcomes:
        raise ModelError(f"{rule.location}: at_least_one must name an outcome.")
    names = [equation.name for equation in equations]
    for name in rule.outcomes:
        if name not in names and not any(name.startswith(f"{other}[") for other in names):
            raise ModelError(
                f"{rule.location}: at_least_one: there is no outcome '{name}'.{format_suggestion(name, names)}"
            )
    for equation in equations:
        if rule.includes_outcome(equation.name):
            _check_summable_count(equation, rule.location)


def _check_priors(value: Any, location: str, depth: int) -> None:
    if isinstance(value, Mapping) and depth < limits.MAX_FORMULA_NESTING:
        for key, nested_value in value.items():
            _check_priors(nested_value, f"{location}.{key}", depth + 1)
    elif not isinstance(value, str):
        raise ModelError(f'{location}: a prior is text in quotes, such as "normal(mean=0, sd=10)".')
