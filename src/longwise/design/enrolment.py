"""Converts enrolment rules to constraints: for one subject, a set of counts whose sum is positive."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding.scope import Scope, format_count
from longwise.design.outcomes import OutcomeData
from longwise.design.units import UnitScope
from longwise.errors import DataError, ModelError, format_suggestion
from longwise.formula.expressions import iterate_columns
from longwise.model.constraints import mark_known_positive
from longwise.spec.equations import EnrolmentRule

_MAX_LISTED_SUBJECTS = 20


@dataclass(frozen=True, eq=False)
class _Selection:
    """The records of one outcome that one rule sums."""

    outcome: OutcomeData
    subject_index: IntArray
    is_modelled: BoolArray  # selected by `where`, and included in the model
    is_unmodelled: BoolArray  # selected but not included, or `where` is undetermined


def assign_constraints(
    rules: Sequence[EnrolmentRule],
    outcomes: Sequence[OutcomeData],
    main: Scope,
    warnings: list[str],
    *,
    read_outcomes: bool,
) -> IntArray:
    """Set each outcome's `constraint_index`, and return the index in `rules` of each constraint."""
    rule_indices: list[int] = []
    is_selected = {outcome: np.zeros(len(outcome.y), bool) for outcome in outcomes}
    for rule_index, rule in enumerate(rules):
        subject_index, first_rows = main.factorize_ids(rule.subject)
        selections = _select_records(rule, outcomes, subject_index)
        for selection in selections:
            if (is_selected[selection.outcome] & selection.is_modelled).any():
                raise ModelError(
                    f"{rule.location}: an earlier rule selects some of the same counts of "
                    f"{selection.outcome.equation.name}, and two such rules have no exact likelihood. Make "
                    "their `where` exclusive, or keep the stricter."
                )
            is_selected[selection.outcome] |= selection.is_modelled
        is_constrained = _mark_subjects(
            selections, [selection.is_modelled for selection in selections], len(first_rows)
        )
        if read_outcomes:
            _check_rule_satisfiable(rule, selections, main, first_rows)
            is_constrained &= _find_constrained_subjects(rule, selections, len(first_rows), warnings)
        constraint_index = np.where(is_constrained, len(rule_indices) + np.cumsum(is_constrained) - 1, -1)
        for selection in selections:
            selection.outcome.constraint_index[selection.is_modelled] = constraint_index[
                selection.subject_index[selection.is_modelled]
            ]
        rule_indices += [rule_index] * np.count_nonzero(is_constrained)
    if rule_indices:
        _check_constraints_independent(outcomes, len(rule_indices), main)
    return np.array(rule_indices, np.int64)


def _select_records(
    rule: EnrolmentRule, outcomes: Sequence[OutcomeData], subject_index: IntArray
) -> list[_Selection]:
    selections = []
    names: list[str] = []
    for outcome in outcomes:
        name, scope = outcome.equation.name, outcome.scope
        masks_by_name = {name: np.ones(len(scope), bool)} | {
            f"{name}[{unit_type}]": scope.type == type_index
            for type_index, unit_type in enumerate(scope.types)
        }
        names += masks_by_name
        if selected_masks := [
            mask for candidate, mask in masks_by_name.items() if candidate in rule.outcomes
        ]:
            condition = np.where(np.logical_or.reduce(selected_masks), _evaluate_where(rule, outcome), 0)
            is_modelled = (condition == 1) & outcome.is_included
            selections.append(
                _Selection(outcome, subject_index[scope.row], is_modelled, (condition != 0) & ~is_modelled)
            )
    for name in rule.outcomes:
        if name not in names:
            raise ModelError(
                f"{rule.location}: at_least_one: there is no outcome '{name}'.{format_suggestion(name, names)}"
            )
    return selections


def _evaluate_where(rule: EnrolmentRule, outcome: OutcomeData) -> FloatArray:
    if rule.where is None:
        return np.ones(len(outcome.y))
    condition, scope = outcome.variables.evaluator.evaluate_condition(rule.where), outcome.scope
    if (
        isinstance(scope, UnitScope)
        and np.isnan(condition[scope.listed_count :][scope.size[scope.listed_count :] > 0]).any()
    ):
        scope.require_unlisted(iterate_columns(rule.where), "an [[enrolled]] rule")
    return condition


def _mark_subjects(
    selections: Sequence[_Selection], record_masks: Iterable[BoolArray], subject_count: int
) -> BoolArray:
    """Return a mask of the subjects that have a record in `record_masks`, which is parallel to `selections`."""
    has_record = np.zeros(subject_count, bool)
    for selection, mask in zip(selections, record_masks, strict=True):
        has_record[selection.subject_index[mask]] = True
    return has_record


def _may_be_positive(outcome: OutcomeData) -> BoolArray:
    return (outcome.y != 0) & (outcome.remainder_count != 0)


def _check_rule_satisfiable(
    rule: EnrolmentRule, selections: Sequence[_Selection], main: Scope, first_rows: IntArray
) -> None:
    candidate_masks = (
        (selection.is_modelled | selection.is_unmodelled) & _may_be_positive(selection.outcome)
        for selection in selections
    )
    violating_rows = first_rows[~_mark_subjects(selections, candidate_masks, len(first_rows))]
    if len(violating_rows):
        names = "; ".join(
            main.format_row_id(row, rule.subject) for row in violating_rows[:_MAX_LISTED_SUBJECTS].tolist()
        )
        where_text = f" where {rule.where.label}" if rule.where else ""
        raise DataError(
            f"{rule.location}: in {main.table.name}, {format_count(len(violating_rows), 'subject')} "
            f"cannot have met this rule, having no positive count of {' or '.join(rule.outcomes)}{where_text}: "
            f"{names}{' and more' * (len(violating_rows) > _MAX_LISTED_SUBJECTS)}. Correct the data or the "
            "[[enrolled]] rule, or remove such subjects. If a visit took place and its counts are lost, keep "
            "its row with those cells empty."
        )


def _find_constrained_subjects(
    rule: EnrolmentRule, selections: Sequence[_Selection], subject_count: int, warnings: list[str]
) -> BoolArray:
    """Return a mask of the subjects whose modelled counts the rule constrains.

    That is so if all unmodelled counts are 0, or if only modelled counts are known to be positive.
    """
    may_have_unmodelled_positive = _mark_subjects(
        selections,
        (selection.is_unmodelled & _may_be_positive(selection.outcome) for selection in selections),
        subject_count,
    )
    has_unmodelled_positive = _mark_subjects(
        selections,
        (selection.is_unmodelled & (selection.outcome.y > 0) for selection in selections),
        subject_count,
    )
    has_modelled_positive = _mark_subjects(
        selections,
        (_is_known_positive(selection.outcome, selection.is_modelled) for selection in selections),
        subject_count,
    )
    is_constrained = ~may_have_unmodelled_positive | (has_modelled_positive & ~has_unmodelled_positive)
    if not is_constrained.all():
        warnings.append(
            f"The enrolment rule on {' and '.join(rule.outcomes)} is not applied to "
            f"{format_count((~is_constrained).sum(), 'subject')}, who may have met it by a count that "
            "missing values put outside the model."
        )
    return is_constrained


def _is_known_positive(outcome: OutcomeData, is_selected: BoolArray) -> BoolArray:
    """Mark the selected counts that are positive, or whose positive remainder covers only selected counts."""
    return mark_known_positive(
        outcome.y, np.where(is_selected, 0, -1), outcome.remainder, outcome.remainder_count
    )


def _check_constraints_independent(
    outcomes: Sequence[OutcomeData], constraint_count: int, main: Scope
) -> None:
    """Reject two constraints that depend on the same remainder, since they are not independent events."""
    is_satisfied = np.zeros(constraint_count + 1, bool)
    is_satisfied[-1] = True
    for outcome in outcomes:
        is_positive = mark_known_positive(
            outcome.y, outcome.constraint_index, outcome.remainder, outcome.remainder_count
        )
        is_satisfied[outcome.constraint_index[is_positive]] = True
    for outcome in outcomes:
        unresolved_records = np.flatnonzero(
            ~is_satisfied[outcome.constraint_index] & (outcome.remainder >= 0) & (outcome.remainder_count > 0)
        )
        pairs, first_indices = np.unique(
            [outcome.remainder[unresolved_records], outcome.constraint_index[unresolved_records]],
            axis=1,
            return_index=True,
        )
        if (is_shared := np.diff(pairs[0]) == 0).any():
            row = int(outcome.scope.row[unresolved_records[first_indices[is_shared.argmax()]]])
            raise DataError(
                f"{main.table.format_location(row)} ({main.format_row_id(row)}): two [[enrolled]] rules both "
                f"depend on unobserved counts of {outcome.equation.name} that share one total, which has no "
                "exact likelihood. Give a total for each type, or join the rules."
            )
