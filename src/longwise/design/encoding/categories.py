"""Reads an ordinal outcome: its levels, and its values as scores."""

from dataclasses import replace

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import FloatArray
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.scope import format_level, is_text
from longwise.errors import DataError, ModelError, format_suggestion
from longwise.families.categorical import CategoricalFamily
from longwise.formula.expressions import iterate_columns
from longwise.spec.equations import Equation
from longwise.tables.column import Column, make_string_array
from longwise.tables.numerals import parse_numerals


def read_categories(
    equation: Equation, family: CategoricalFamily, evaluator: ExpressionEvaluator, *, read_outcomes: bool
) -> tuple[CategoricalFamily, FloatArray]:
    """Return `family` with its levels set, and each record's score (NaN if missing)."""
    scope = evaluator.scope
    if not read_outcomes:
        if not family.levels:
            raise ModelError(
                f"{equation.location}: with no values of '{equation.name}' to read them from, its categories must "
                "be stated, as in levels = [1, 2, 3]."
            )
        return family, np.full(len(scope), np.nan)
    values = _read_values(equation, family, evaluator)
    if not family.levels:
        family = replace(family, levels=_find_observed_levels(equation, evaluator, values))
        if is_text(values):
            scope.table.ordinal_outcomes.add(equation.left_side.value)
            family = _apply_declared_levels(
                equation, family, scope.table.get_column(equation.left_side.value)
            )
        if is_text(values) and not isinstance(family.levels[0], str):
            values = values.astype(object).astype(float)
    codes, distinct_values = pd.factorize(values)
    names = [format_level(level if isinstance(level, str) else float(level)) for level in family.levels]
    scores = dict(zip(names, family.scores, strict=True))
    for code, name in enumerate(map(format_level, distinct_values)):
        if name not in scores:
            reason = f"this is not among the outcome's levels ({', '.join(names)}).{format_suggestion(name, names)}"
            raise scope.make_cell_error(
                int((codes == code).argmax()), next(iterate_columns(equation.left_side)), reason
            )
    return family, np.array([*(scores[format_level(value)] for value in distinct_values), np.nan])[codes]


def _apply_declared_levels(
    equation: Equation, family: CategoricalFamily, column: Column
) -> CategoricalFamily:
    """Return `family`, which has the observed levels, with the levels and scores that `column` declares.

    An ordered categorical keeps its unobserved levels. Value labels keep their codes as scores, but an
    unobserved label is omitted, since it often denotes a missing value, such as "refused".
    """
    if column.ordinal_levels is None:
        return family
    labels = tuple(map(str, family.levels))
    if column.is_ordered and set(labels) <= set(column.ordinal_levels):
        labels = column.ordinal_levels
    if len(labels) > limits.MAX_CATEGORIES:
        raise DataError(
            f"{equation.location}: '{equation.name}' declares {len(labels):,} categories, and an ordinal outcome "
            f"can have {limits.MAX_CATEGORIES}. Remove the unused ones, or state `levels`."
        )
    codes = dict(zip(column.format_entries().to_pylist(), column.value.tolist(), strict=True))
    scores = np.array([codes.get(label, np.nan) for label in labels])
    numbers = parse_numerals(make_string_array(labels), ".")
    is_numeric = list(map(format_level, numbers.tolist())) == list(labels)
    if is_numeric and (column.is_ordered or np.array_equal(numbers, scores)):
        return replace(family, levels=tuple((numbers if column.is_ordered else np.sort(numbers)).tolist()))
    if column.is_ordered and np.isfinite(numbers).all():
        scores = numbers  # such as "0.50" or "01"
    elif len(np.unique(column.value[column.has_value])) > len(labels):
        return family  # `recode` merged several codes into one level
    has_scores = bool((np.diff(scores) > 0).all())
    return replace(family, levels=labels, stated_scores=tuple(scores.tolist()) if has_scores else ())


def _read_values(equation: Equation, family: CategoricalFamily, evaluator: ExpressionEvaluator) -> pd.Series:
    left_side, scope = equation.left_side, evaluator.scope
    if left_side.kind != "name":
        return pd.Series(
            np.where(np.arange(len(scope)) < scope.listed_count, evaluator.evaluate(left_side), np.nan)
        )
    if not scope.table.has_column(left_side.value):
        raise scope.table.make_missing_column_error(left_side.value)
    has_numeric_levels = family.levels and not isinstance(family.levels[0], str)
    return scope.read_column("numbers" if has_numeric_levels else "covariate", left_side.value)


def _find_observed_levels(
    equation: Equation, evaluator: ExpressionEvaluator, values: pd.Series
) -> tuple[str | float, ...]:
    """Return the distinct `values`, in numeric order or in the order that their file declares."""
    location, name = equation.location, equation.name
    levels = values.dropna().drop_duplicates().sort_values().tolist()
    if not 2 <= len(levels) <= limits.MAX_CATEGORIES:
        raise DataError(
            f"{location}: the family {equation.family.name} needs from 2 to {limits.MAX_CATEGORIES} distinct values, "
            f"and '{name}' has {len(levels):,}. Check the column, or choose another family."
        )
    if values.dtype.kind != "f" and equation.family.support == "ordered":
        source_column = evaluator.scope.table.get_column(equation.left_side.value)
        if not is_text(values) or not (
            source_column.is_ordered or np.array_equal(source_column.has_value, source_column.is_present)
        ):
            example = ", ".join(f'"{format_level(level)}"' for level in levels)
            raise ModelError(
                f"{location}: '{name}' holds text, whose order is not known. Add levels = [{example}], rearranged "
                "from the lowest to the highest."
            )
    return tuple(levels)
