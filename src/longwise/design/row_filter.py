"""Evaluates a table's `where` condition."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.scope import Scope
from longwise.formula import SyntaxNode, parse_condition
from longwise.formula.expressions import iterate_columns
from longwise.spec import Model
from longwise.tables import Table


@dataclass(eq=False)
class _FilterEvaluator(ExpressionEvaluator):
    """Two-valued logic, as in pandas' `query`: a missing cell equals `''`, and differs from every other value."""

    def evaluate_condition(self, node: SyntaxNode) -> FloatArray:
        return np.nan_to_num(super().evaluate_condition(node))

    def evaluate_comparison(self, left: SyntaxNode, symbol: str, right: SyntaxNode) -> FloatArray:
        for column, other in ((left, right), (right, left)):
            if (
                symbol in ("==", "!=")
                and column.kind == "name"
                and other.kind == "text"
                and not other.value.strip()
            ):
                return (self.scope.table.is_missing(column.value) == (symbol == "==")).astype(float)
        return np.nan_to_num(super().evaluate_comparison(left, symbol, right), nan=float(symbol == "!="))


def parse_conjuncts(where: str | None, location: str) -> list[SyntaxNode]:
    """Return the conditions that `where` joins with `and`."""
    return [] if where is None else list(_iterate_conjuncts(parse_condition(where, location)))


def _iterate_conjuncts(node: SyntaxNode) -> Iterator[SyntaxNode]:
    if node.is_infix("and"):
        for child in node.children:
            yield from _iterate_conjuncts(child)
    else:
        yield node


def list_condition_columns(conditions: Sequence[SyntaxNode]) -> list[str]:
    return list(dict.fromkeys(name for condition in conditions for name in iterate_columns(condition)))


def find_matching_rows(
    table: Table, conditions: Sequence[SyntaxNode], model: Model, *, check_levels: bool = True
) -> BoolArray:
    """Return a mask of the rows that meet all `conditions`. With `check_levels`, an absent level is an error."""
    evaluator = _FilterEvaluator(Scope(table, model), is_fitting=check_levels)
    is_match = np.ones(len(table), bool)
    for condition in conditions:
        is_match &= evaluator.evaluate_condition(condition) == 1
    return is_match


def filter_new_rows(table: Table, where: str | None, model: Model, used_columns: Sequence[str]) -> Table:
    """Apply to new data the parts of `where` whose columns it has, other than those on `used_columns` alone.

    Rows of another parameter are then excluded, but a prediction at a time that the fit excluded is not.
    """
    conditions = [
        condition
        for condition in parse_conjuncts(where, f"{model.origin}: where")
        if all(map(table.has_column, names := list_condition_columns([condition])))
        and not set(names) <= set(used_columns)
    ]
    if not conditions:
        return table
    return table.take(np.flatnonzero(find_matching_rows(table, conditions, model, check_levels=False)))
