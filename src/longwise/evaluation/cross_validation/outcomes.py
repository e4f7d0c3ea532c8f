"""Puts the outcomes of all the compared fits on one scale: that of the untransformed data columns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.scope import Scope, format_count
from longwise.design.outcomes import list_covariate_columns
from longwise.evaluation.cross_validation.transforms import NotInvertibleError, OutcomeTransform
from longwise.formula import SyntaxNode
from longwise.formula.expressions import iterate_columns
from longwise.model.structure import Response
from longwise.tables import read_table

_CENSORING_SUBSTRING = "censor"  # in the name of each key that censors an outcome
_MIN_SUBJECTS_FOR_PATTERN = 5


@dataclass(frozen=True, eq=False)
class ScoredOutcome:
    """The values whose density is one response's score. Arrays have an entry for each of its observations."""

    response: Response  # with the log Jacobian from `values` to `response.y`
    column: str
    values: FloatArray  # NaN where the response has no value
    subject_index: IntArray
    # Why the transformation is not invertible. If it is not empty, `values` are the transformed values.
    noninvertible_reason: str = ""


def resolve_outcomes(
    designs: Mapping[str, Design], subject_indices: Mapping[str, IntArray], *, always_transform: bool = False
) -> dict[str, list[ScoredOutcome]]:
    """Return each design's outcomes. `subject_indices` has the subject of each row of its main table.

    A left side that all designs share is left as it is, unless `always_transform`.
    """
    equations = [list(design.encoder.equations.values()) for design in designs.values()]
    shared_sides = set.intersection(*({equation.left_side for equation in group} for group in equations))
    if always_transform:
        shared_sides.clear()
    shared_columns = set.intersection(
        *(
            {name.casefold() for equation in group for name in iterate_columns(equation.left_side)}
            for group in equations
        )
    )
    covariates = {
        name for group in equations for equation in group for name in list_covariate_columns(equation)
    }
    outcomes = {}
    for name, design in designs.items():
        subject_index = subject_indices[name]
        selected = _select_columns(design, subject_index, shared_columns, covariates)
        outcomes[name] = [
            _resolve_outcome(design, response, subject_index, selected, shared_sides)
            for response in design.responses
        ]
    return outcomes


def _select_columns(
    design: Design, subject_index: IntArray, shared_columns: set[str], covariates: set[str]
) -> dict[SyntaxNode, str]:
    """Return the column that each left side models, given its other columns; empty if they are circular.

    Of several columns, it is one that every fit has on a left side, is no other outcome's, varies within
    subjects and is not a covariate, in that order of priority; last, the first one written. Without a cycle
    the joint Jacobian is triangular, so its determinant is the product of the outcomes' derivatives.
    """
    tables = {
        design.encoder.equations[response.name].left_side: response.table for response in design.responses
    }
    selected: dict[SyntaxNode, str] = {}
    for left in sorted(tables, key=lambda node: len(set(iterate_columns(node)))):
        records = design.records[tables[left]]
        priorities = {
            name: (
                name.casefold() in shared_columns,
                name not in selected.values(),
                records.frame[name].groupby(subject_index[records.row]).nunique().max() > 1,
                name not in covariates,
            )
            for name in iterate_columns(left)
        }
        selected[left] = max(priorities, key=priorities.__getitem__)
    dependencies = {
        left: {other for other, name in selected.items() if other != left and name in iterate_columns(left)}
        for left in selected
    }
    try:
        TopologicalSorter(dependencies).prepare()
    except CycleError:
        return {}
    return selected


def _resolve_outcome(
    design: Design,
    response: Response,
    subject_index: IntArray,
    selected: Mapping[SyntaxNode, str],
    shared_sides: set[SyntaxNode],
) -> ScoredOutcome:
    left, records = design.encoder.equations[response.name].left_side, design.records[response.table]
    column = selected.get(left, next(iterate_columns(left)))
    unchanged = ScoredOutcome(response, column, response.y, subject_index[records.row[response.records]])
    is_observed = ~np.isnan(response.y)
    if left.kind == "name" or left in shared_sides or not is_observed.any():
        return unchanged
    scope = Scope(read_table(records.frame), design.model)
    evaluator = ExpressionEvaluator(scope, dict(design.encoder.transform_states[response.table]))
    log_jacobian, indices = np.zeros(len(response.y)), response.records[is_observed]
    try:
        if not selected:
            raise NotInvertibleError("it and another outcome each depend on the other's column")
        log_jacobian[is_observed] = OutcomeTransform(left, column, evaluator, indices).compute_log_jacobian()
        _require_independent_columns(left, column, evaluator, indices, unchanged.subject_index[is_observed])
        # A probability, of a count or of a censored value, needs no Jacobian.
        log_jacobian[
            response.family.is_censored(response.y, response.data)
            | np.isin(response.y, response.family.point_masses)
        ] = 0
        if response.family.support != "continuous":
            log_jacobian[:] = 0
        if singular_count := np.count_nonzero(~np.isfinite(log_jacobian)):
            raise NotInvertibleError(
                f"its derivative is 0 or infinite at {format_count(singular_count, 'value')}"
            )
    except NotInvertibleError as error:
        response = replace(response, log_jacobian=np.zeros(len(response.y)))
        return replace(unchanged, response=response, noninvertible_reason=str(error))
    values = np.where(is_observed, evaluator.read_column(column)[response.records], np.nan)
    return replace(unchanged, response=replace(response, log_jacobian=log_jacobian), values=values)


def _require_independent_columns(
    left: SyntaxNode, column: str, evaluator: ExpressionEvaluator, indices: IntArray, subject_index: IntArray
) -> None:
    """Raise if another column of `left` is each subject's mean of `column`, or its value in a scored row.

    Such a column cannot be held fixed while the outcome varies: it is `center(by=)` computed beforehand.
    """
    values = pd.Series(evaluator.read_column(column)[indices])
    for name in sorted(set(iterate_columns(left)) - {column}):
        other = evaluator.scope.read_covariate(name).iloc[indices].reset_index(drop=True)
        if other.dtype.kind not in "if" or len(set(subject_index)) < _MIN_SUBJECTS_FOR_PATTERN:
            continue
        is_copied = (other == values).groupby(subject_index).any().all()
        if is_copied or np.allclose(other, values.groupby(subject_index).transform("mean")):
            source = "one of its scored values" if is_copied else "its mean"
            raise NotInvertibleError(f"{name} is computed from {column}: for each subject it is {source}")


def generate_scale_notices(outcomes: Mapping[str, list[ScoredOutcome]]) -> Iterator[str]:
    """Yield a notice where the scores are of the same values, but not all densities or all probabilities."""
    by_column: dict[str, list[Response]] = {}
    for outcome in (outcome for group in outcomes.values() for outcome in group):
        by_column.setdefault(outcome.column, []).append(outcome.response)
    for column, responses in by_column.items():
        if len({response.family.support == "continuous" for response in responses}) > 1:
            yield f"Some models give {column} a density and others a probability, which compare only roughly."
        if (
            len(
                {
                    response.family.point_masses
                    for response in responses
                    if response.family.support == "continuous"
                }
            )
            > 1
        ):
            yield (
                f"Only some models give the bounds of {column} a probability. The others score a density there, so the "
                "comparison depends on the outcome's units."
            )
        if len({any(_CENSORING_SUBSTRING in key for key in response.data) for response in responses}) > 1:
            yield f"Only some models censor {column}. They score a probability where the others score a density."
