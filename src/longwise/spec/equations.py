"""Parse a model's outcome formulas and enrolment rules."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from longwise.errors import ModelError, format_suggestion
from longwise.families import FAMILIES, Family
from longwise.families.base import WEIGHTS_KEY
from longwise.families.bounded import BOUND_KEYS, CENSORING_FLAG_KEYS, BoundedFamily
from longwise.families.dispersion import DISPERSION_PREDICTOR, DispersionFamily
from longwise.families.names import get_family_advice
from longwise.formula import (
    GroupTerm,
    RightSide,
    SyntaxNode,
    parse_condition,
    parse_formula,
    parse_right_side,
)
from longwise.formula.residual import ResidualTerm, parse_residual
from longwise.spec.messages import format_unknown_key
from longwise.spec.processes import add_residual_process, is_residual_process
from longwise.spec.schema import ModelSchema, Outcome


@dataclass(frozen=True)
class Equation:
    """The parsed formula, family and keys of one `[[outcome]]`."""

    location: str  # for messages, such as "model.toml: outcome 2"
    spec: Outcome
    family: Family
    left_side: SyntaxNode
    right_sides: tuple[RightSide, ...]  # one for each of `family.predictor_names`
    family_data: dict[str, str | float]  # by the family's key: a column, or one number for every row
    residual: ResidualTerm | None = None

    @property
    def name(self) -> str:
        return self.left_side.label

    @property
    def total_columns(self) -> tuple[str, ...]:
        total = self.spec.total
        return (total,) if isinstance(total, str) else tuple((total or {}).values())

    def iterate_variables(self) -> Iterator[SyntaxNode]:
        for right_side in self.right_sides:
            yield from right_side.iterate_variables()
        if self.residual:
            yield from self.residual.iterate_variables()

    def iterate_groups(self) -> Iterator[GroupTerm]:
        return (group for right_side in self.right_sides for group in right_side.groups)

    def iterate_id_terms(self) -> Iterator[GroupTerm | ResidualTerm]:
        """Yield the terms that read id columns: the groups, and any residual structure."""
        yield from self.iterate_groups()
        yield from filter(None, [self.residual])


@dataclass(frozen=True)
class EnrolmentRule:
    """One parsed `[[enrolled]]` table."""

    location: str
    outcomes: tuple[str, ...]  # each an outcome, or one type of it as `name[type]`
    where: SyntaxNode | None
    subject: tuple[str, ...]

    def includes_outcome(self, outcome: str) -> bool:
        return any(name == outcome or name.startswith(f"{outcome}[") for name in self.outcomes)


def parse_equations(model: ModelSchema) -> tuple[Equation, ...]:
    return tuple(
        _parse_equation(outcome, f"{model.origin}: outcome {number}", model)
        for number, outcome in enumerate(model.outcome, 1)
    )


def _parse_equation(outcome: Outcome, location: str, model: ModelSchema) -> Equation:
    family = FAMILIES.get(outcome.family)
    if family is None:
        advice = get_family_advice(outcome.family, tuple(FAMILIES))
        suggestion = (
            f" {advice}" * bool(advice)
            or format_suggestion(outcome.family, FAMILIES)
            or f" The families are {', '.join(FAMILIES)}."
        )
        raise ModelError(f"{location}: there is no family '{outcome.family}'.{suggestion}")
    _check_family_keys(outcome, family, location)
    formula = parse_formula(outcome.formula, f"{location}: formula", model.terms)
    family_keys = outcome.family_keys
    if "levels" in family.setting_keys and formula.outcome.label in model.levels:
        levels = list(model.levels[formula.outcome.label])
        if family_keys.setdefault("levels", levels) not in (levels, tuple(levels)):
            raise ModelError(
                f"{location}: levels differs from levels.{formula.outcome.label}. Keep one of them."
            )
    try:
        family = family.apply_settings(family_keys)
    except ValueError as error:
        raise ModelError(f"{location}: {error}.") from None
    if DISPERSION_PREDICTOR.name in family_keys:
        if "known_sd" in family_keys:
            raise ModelError(f"{location}: dispersion and known_sd both define the sd. Keep one of them.")
        family = DispersionFamily(family)
    if family_keys.keys() & BOUND_KEYS:
        _check_bound_keys(family_keys, family, location)
        family = BoundedFamily(family)
    right_sides = tuple(
        formula.right_side
        if predictor.uses_main_formula
        else parse_right_side(
            family_keys.get(predictor.name, "1"), f"{location}: {predictor.name}", model.terms
        )
        for predictor in family.predictors
    )
    family_data = {key: family_keys[key] for key in (*family.data_keys, WEIGHTS_KEY) if key in family_keys}
    residual = None if outcome.residual is None else parse_residual(outcome.residual, f"{location}: residual")
    if residual and is_residual_process(residual):
        right_sides, residual = (add_residual_process(formula.right_side, residual, outcome, model),), None
    return Equation(location, outcome, family, formula.outcome, right_sides, family_data, residual)


def _list_formula_keys(family: Family) -> tuple[str, ...]:
    keys = (predictor.name for predictor in family.predictors if not predictor.uses_main_formula)
    return *keys, *[DISPERSION_PREDICTOR.name] * bool(family.dispersion_kernels)


def _list_family_keys(family: Family) -> tuple[str, ...]:
    return *family.data_keys, *family.setting_keys, *_list_formula_keys(family), WEIGHTS_KEY


def _check_bound_keys(family_keys: dict[str, Any], family: Family, location: str) -> None:
    if family.bounded_kernel is None:
        key = min(family_keys.keys() & BOUND_KEYS)
        raise ModelError(f"{location}: {key}: the family {family.name} cannot be censored or truncated.")
    if "truncate_below" in family_keys and family.has_zero_part:
        raise ModelError(
            f"{location}: truncate_below leaves no zeros for the family {family.name} to explain. Use a family "
            "with no zero part."
        )
    for key in (key for key in CENSORING_FLAG_KEYS if not isinstance(family_keys.get(key, ""), str)):
        raise ModelError(f"{location}: {key} must be a column's name in quotes.")
    if "censored_to" in family_keys and "censored" not in family_keys:
        raise ModelError(f"{location}: censored_to needs the key 'censored', which marks the intervals.")


def _check_family_keys(outcome: Outcome, family: Family, location: str) -> None:
    for key, value in outcome.family_keys.items():
        if key not in (*_list_family_keys(family), *BOUND_KEYS):
            if family_names := [
                name for name, other_family in FAMILIES.items() if key in _list_family_keys(other_family)
            ]:
                raise ModelError(
                    f"{location}: the key '{key}' belongs to the family {' or '.join(family_names)}, "
                    f"and this outcome's family is {family.name}."
                )
            valid_keys = [*type(outcome).model_fields, *_list_family_keys(family), *BOUND_KEYS]
            raise ModelError(f"{location}: {format_unknown_key(key, valid_keys)}")
        if key in _list_formula_keys(family) and not isinstance(value, str):
            raise ModelError(f"{location}: {key} must be the right side of a formula, in quotes.")
        if key not in family.setting_keys and not isinstance(value, str) and not _is_number(value):
            raise ModelError(f"{location}: {key} must be a column's name in quotes, or one number.")
    for key in family.required_keys:
        if key not in outcome.family_keys:
            raise ModelError(
                f"{location}: the family {family.name} needs the key '{key}', which names a column."
            )


def _is_number(value: object) -> bool:
    if isinstance(value, float):
        return not math.isnan(value)
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**63


def parse_enrolment_rules(model: ModelSchema, equations: Sequence[Equation]) -> tuple[EnrolmentRule, ...]:
    rules = []
    for number, rule in enumerate(model.enrolled, 1):
        location = f"{model.origin}: enrolled {number}"
        condition = None if rule.where is None else parse_condition(rule.where, f"{location}: where")
        subject = rule.subject or infer_subject_columns(model, equations)
        if not subject:
            raise ModelError(
                f'{location}: it is not clear who the subjects are. Name their column: subject = "id".'
            )
        rules.append(EnrolmentRule(location, rule.at_least_one, condition, subject))
    return tuple(rules)


def infer_subject_columns(model: ModelSchema, equations: Sequence[Equation]) -> tuple[str, ...]:
    """Return the subject's id columns if the model alone determines them, or else an empty tuple."""
    groups = [group for equation in equations for group in equation.iterate_groups()]
    candidates = [
        model.subject,
        *(units.within[:1] for units in model.units.values()),
        *(group.columns for group in groups if group.kind != "group"),
        *(equation.residual.columns for equation in equations if equation.residual),
        groups[0].columns if len({frozenset(group.columns) for group in groups}) == 1 else (),
    ]
    return next(filter(None, candidates), ())
