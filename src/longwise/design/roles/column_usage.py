"""How a model uses the main table's columns: the evidence from which roles are resolved."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from longwise.arrays import IntArray
from longwise.design.encoding.scope import Scope, is_text
from longwise.design.encoding.variables import get_factor_source
from longwise.errors import DataError
from longwise.formula import GroupTerm, SyntaxNode
from longwise.formula.expressions import iterate_columns
from longwise.formula.residual import ResidualTerm
from longwise.model.structure import MAIN
from longwise.spec.equations import Equation
from longwise.tables import Table


class ColumnUsage:
    """Reads only the columns that the model names. `build_design` reports the unreadable ones."""

    def __init__(self, equations: Sequence[Equation], scopes: Mapping[str, Scope]) -> None:
        self.scope = scopes[MAIN]
        self.model = self.scope.model
        self.covariates: set[str] = set()
        self.factor_calls: set[str] = set()  # the columns inside `factor()`
        self.offsets: set[str] = set()
        self.terms: set[frozenset[str]] = set()  # the columns of each fixed term
        self.groups: list[GroupTerm] = []
        self._tables = [scope.table for scope in scopes.values()]
        self._values: dict[str, pd.Series | None] = {}
        for equation in equations:
            self._add_equation(equation, scopes.get(equation.spec.per or MAIN, self.scope))
        # A latent process or a residual structure, whose series and time are evidence for the roles.
        self.process: GroupTerm | ResidualTerm | None = next(
            (group for group in self.groups if group.kind != "group"), None
        ) or next((equation.residual for equation in equations if equation.residual), None)

    def _add_equation(self, equation: Equation, scope: Scope) -> None:
        def is_main_column(column: str) -> bool:
            return self.scope.has_column(column) and (scope is self.scope or scope.is_inherited(column))

        def get_columns(nodes: Iterable[SyntaxNode]) -> frozenset[str]:
            return frozenset(
                filter(is_main_column, (column for node in nodes for column in iterate_columns(node)))
            )

        self.covariates |= get_columns(equation.iterate_variables())
        sources = (
            get_factor_source(node) for node in equation.iterate_variables() if node.is_call_to("factor")
        )
        self.factor_calls |= get_columns(source for source in sources if source.kind == "name")
        for right_side in equation.right_sides:
            self.offsets |= get_columns(right_side.offsets)
            self.terms.update(map(get_columns, (*right_side.terms, *right_side.shared)))
        self.groups += (
            group for group in equation.iterate_groups() if all(map(is_main_column, group.columns))
        )

    def get_table(self, column: str) -> Table:
        """Return the first table that has `column`, or else the main table."""
        return next((table for table in self._tables if table.has_column(column)), self.scope.table)

    def read_values(self, column: str) -> pd.Series | None:
        """Return `column` as a covariate, or None if it is absent or unreadable."""
        if column not in self._values:
            try:
                self._values[column] = self.get_table(column).read_covariate(column)
            except DataError:
                self._values[column] = None
        return self._values[column]

    def is_factor(self, column: str) -> bool:
        values = self.read_values(column)
        return column in self.factor_calls or (values is not None and is_text(values))

    def get_level_index(self, id_columns: tuple[str, ...]) -> IntArray:
        """Return each row's level index for `id_columns`. If there are none, each row is a level."""
        return self.scope.factorize_ids(id_columns)[0] if id_columns else np.arange(len(self.scope))

    def varies_within(self, column: str, level_index: IntArray) -> bool:
        values = self.read_values(column) if self.scope.has_column(column) else None
        if values is None:
            return False
        numbers = values.to_numpy() if values.dtype.kind == "f" else values.factorize()[0]
        is_present = values.notna().to_numpy()
        numbers, level_index = numbers[is_present], level_index[is_present]
        level_numbers = np.zeros(level_index.max(initial=0) + 1, numbers.dtype)
        level_numbers[level_index] = numbers
        return not np.array_equal(level_numbers[level_index], numbers)

    def find_interacting(self, column: str | None) -> set[str]:
        """Return the other columns of the fixed terms that use `column`."""
        return {other for term in self.terms if column in term for other in term if other != column}


def get_slope_columns(group: GroupTerm) -> set[str]:
    return {column for term in group.terms for node in term for column in iterate_columns(node)}
