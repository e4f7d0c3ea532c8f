"""Evaluates a term's variables on a table, as factor codes or as numeric columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding.bases import fit_basis
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.levels import find_level, sort_levels
from longwise.design.encoding.scope import format_level, is_text
from longwise.design.encoding.smooth_bases import fit_smooth_basis
from longwise.errors import ModelError, format_suggestion
from longwise.formula import SyntaxNode
from longwise.formula.expressions import BASIS_FUNCTIONS, bind_arguments, iterate_columns, parse_basis_options
from longwise.formula.smooths import SMOOTH_FUNCTION, parse_smooth_options
from longwise.spec import Model
from longwise.spec.equations import Equation

type LevelOrders = Mapping[str, Sequence[object]]  # by factor label


@dataclass(frozen=True)
class FactorLevels:
    label: str
    names: tuple[str, ...]  # in coding order
    values: tuple[object, ...]  # the same levels as data-frame values
    reference: int

    @property
    def order(self) -> list[int]:
        """The index of the reference level, then the other indices."""
        return sorted(range(len(self.names)), key=lambda level: level != self.reference)


@dataclass(frozen=True, eq=False)
class FactorVariable:
    levels: FactorLevels
    codes: IntArray  # -1 where missing

    @property
    def is_known(self) -> BoolArray:
        return self.codes >= 0

    def format_label(self, level: int) -> str:
        return f"{self.levels.label}[{self.levels.names[level]}]"

    def get_column(self, level: int, records: IntArray) -> BoolArray:
        return self.codes[records] == level


@dataclass(frozen=True, eq=False)
class NumericVariable:
    labels: tuple[str, ...]
    values: FloatArray  # (records, len(labels))

    @property
    def is_known(self) -> BoolArray:
        return ~np.isnan(self.values[:, 0])

    def format_label(self, index: int) -> str:
        return self.labels[index]

    def get_column(self, index: int, records: IntArray) -> FloatArray:
        return self.values[records, index]


class Variables(dict[SyntaxNode, FactorVariable | NumericVariable]):
    """A cache that evaluates each variable at its first use."""

    def __init__(
        self, evaluator: ExpressionEvaluator, model: Model, level_orders: LevelOrders | None = None
    ) -> None:
        self.evaluator = evaluator
        self.model = model
        self.level_orders = level_orders or {}

    def __missing__(self, node: SyntaxNode) -> FactorVariable | NumericVariable:
        self[node] = variable = (
            self._build_factor(node) if self._is_factor(node) else self._build_numeric(node)
        )
        return variable

    def find_complete_records(self, equation: Equation) -> BoolArray:
        """Return a mask of the records on which no variable of `equation` is missing."""
        is_complete = np.ones(len(self.evaluator.scope), bool)
        for node in equation.iterate_variables():
            is_complete &= self[node].is_known
        return is_complete

    def _is_factor(self, node: SyntaxNode) -> bool:
        if node.kind != "name":
            return node.is_call_to("factor")
        levels = self.evaluator.get_or_fit_state(node, partial(_fit_levels_if_text, node, self))
        return levels is not None

    def _build_factor(self, node: SyntaxNode) -> FactorVariable:
        evaluator = self.evaluator
        levels = evaluator.get_or_fit_state(node, partial(_fit_levels, node, self))
        codes, values = _factorize_values(_read_factor_values(node, evaluator))
        index_by_name = {name: index for index, name in enumerate(levels.names)}
        names = [format_level(value) for value in values]
        indices = np.array([*(index_by_name.get(name, -1) for name in names), -1])[codes]
        if (is_unknown := (indices < 0) & (codes >= 0)).any():
            record = int(is_unknown.argmax())
            name = names[codes[record]]
            hint = format_suggestion(name, levels.names) or f" Its levels are {', '.join(levels.names[:12])}"
            reason = f"the fit has no level '{name}' of {levels.label}.{hint}"
            raise evaluator.scope.make_cell_error(record, next(iterate_columns(node)), reason)
        return FactorVariable(levels, indices)

    def _build_numeric(self, node: SyntaxNode) -> NumericVariable:
        evaluator = self.evaluator
        if not node.is_call_to(*BASIS_FUNCTIONS):
            return NumericVariable((node.label,), evaluator.evaluate(node)[:, None])
        evaluate_basis = evaluator.get_or_fit_state(node, partial(_fit_basis, node))
        x = evaluator.evaluate(bind_arguments(node)[0])
        with np.errstate(all="ignore"):
            values = evaluate_basis(x)
        evaluator.check_finite(node, values.sum(axis=1), np.isnan(x))
        values[np.isnan(x)] = np.nan
        return NumericVariable(
            tuple(f"{node.label}[{index + 1}]" for index in range(values.shape[1])), values
        )


def get_factor_source(node: SyntaxNode) -> SyntaxNode:
    return bind_arguments(node)[0] if node.is_call_to("factor") else node


def _read_factor_values(node: SyntaxNode, evaluator: ExpressionEvaluator) -> pd.Series:
    source = get_factor_source(node)
    return (
        evaluator.scope.read_covariate(source.value)
        if source.kind == "name"
        else pd.Series(evaluator.evaluate(source))
    )


def _factorize_values(values: pd.Series) -> tuple[IntArray, list[object]]:
    """Return each record's code, which is -1 if it is missing, and the value of each code."""
    if isinstance(array := values.array, pd.Categorical):
        return array.codes, array.categories.tolist()
    codes, distinct_values = pd.factorize(values)
    return codes, list(distinct_values)


def _fit_levels_if_text(
    node: SyntaxNode, variables: Variables, evaluator: ExpressionEvaluator
) -> FactorLevels | None:
    return (
        _fit_levels(node, variables, evaluator)
        if is_text(evaluator.scope.read_covariate(node.value))
        else None
    )


def _fit_levels(node: SyntaxNode, variables: Variables, evaluator: ExpressionEvaluator) -> FactorLevels:
    label, model = get_factor_source(node).label, variables.model
    value_by_name = {
        format_level(value): value
        for value in _read_factor_values(node, evaluator).dropna().drop_duplicates().sort_values()
    }
    names = sort_levels(list(value_by_name), variables.level_orders.get(label, ()))
    cells = evaluator.scope.get_cells(label) if get_factor_source(node).kind == "name" else None
    reference = 0
    if label in model.reference and names:
        reference = _find_reference(model, label, names)
    elif cells and cells.levels is not None and label not in model.levels:
        # The first declared level is the reference, even if the order of visits puts another before it.
        declared_names = cells.unsorted_levels or value_by_name
        reference = next((names.index(name) for name in declared_names if name in value_by_name), 0)
    return FactorLevels(label, names, tuple(value_by_name[name] for name in names), reference)


def _find_reference(model: Model, label: str, names: tuple[str, ...]) -> int:
    if (name := find_level(model.reference[label], names)) is not None:
        return names.index(name)
    requested = format_level(model.reference[label])
    hint = format_suggestion(requested, names) or f" Its levels are {', '.join(names[:12])}."
    raise ModelError(f"{model.origin}: reference.{label}: the data have no level '{requested}'.{hint}")


def _fit_basis(node: SyntaxNode, evaluator: ExpressionEvaluator) -> Callable[[FloatArray], FloatArray]:
    x = evaluator.get_sorted_values(bind_arguments(node)[0])
    try:
        if node.value == SMOOTH_FUNCTION:
            return fit_smooth_basis(parse_smooth_options(node), x)
        return fit_basis(node.value, parse_basis_options(node), x)
    except ValueError as error:
        raise node.make_error(f"{node.label}: {error}.") from None
