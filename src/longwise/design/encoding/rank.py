"""Finds linearly dependent columns. One that an unobserved level explains is dropped; any other is an error."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from math import prod

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray, compute_r_factor
from longwise.design.encoding.coding import DesignColumn, build_matrix, format_term
from longwise.design.encoding.scope import format_count
from longwise.design.encoding.variables import FactorVariable, Variables
from longwise.errors import DataError
from longwise.formula import FormulaTerm, SyntaxNode

# A column is dependent if its residual norm is below the sum of these fractions of its centred norm and of
# its uncentred norm. The second covers rounding error.
_CENTERED_TOLERANCE, _ROUNDING_TOLERANCE = 1e-7, 1e-12


@dataclass(frozen=True, eq=False)
class ColumnBlock:
    """One predictor's columns on its informative records. Columns with equal keys share a coefficient."""

    name: str
    variables: Variables
    records: IntArray
    columns: Sequence[DesignColumn]
    keys: Sequence[object]


@dataclass(frozen=True, eq=False)
class ObservedLevels:
    """The combinations of factor levels at which a term is estimable."""

    factors: tuple[SyntaxNode, ...]
    combinations: pd.MultiIndex

    def find_matching_records(self, variables: Variables) -> BoolArray:
        return _build_level_index(self.factors, variables).isin(self.combinations)


def find_inestimable_columns(blocks: Sequence[ColumnBlock]) -> dict[object, ObservedLevels]:
    """Return, by key, the columns that are dependent only because a level or combination of levels is unobserved."""
    uses_by_key: dict[object, list[tuple[ColumnBlock, DesignColumn]]] = {}
    for block in blocks:
        for key, column in zip(block.keys, block.columns, strict=True):
            uses_by_key.setdefault(key, []).append((block, column))
    keys = _sort_keys_by_priority(uses_by_key)
    stacked, tolerance = _stack_triangular_factors(blocks, {key: index for index, key in enumerate(keys)})
    inestimable: dict[object, ObservedLevels] = {}
    levels_by_term: dict[tuple[FormulaTerm, tuple[ColumnBlock, ...]], tuple[ObservedLevels, int]] = {}
    for index, independent_indices in _find_dependent_columns(stacked, tolerance):
        key = keys[index]
        block, column = uses_by_key[key][0]
        term_key = column.term, tuple(source_block for source_block, _ in uses_by_key[key])
        observed_levels, explained_count = levels_by_term.get(term_key) or _find_observed_levels(*term_key)
        levels_by_term[term_key] = observed_levels, explained_count - 1
        if not explained_count:
            collinear_columns = _find_collinear_columns(stacked, index, independent_indices)
            raise _make_collinearity_error(
                block, column, [uses_by_key[keys[partner_index]][0][1] for partner_index in collinear_columns]
            )
        inestimable[key] = observed_levels
    return inestimable


def _sort_keys_by_priority(uses_by_key: dict[object, list[tuple[ColumnBlock, DesignColumn]]]) -> list[object]:
    """Sort by degree, and within a term by descending level, so that the next level replaces an unobserved
    reference.
    """
    keys = sorted(uses_by_key, key=lambda key: len(uses_by_key[key][0][1].term))
    runs = groupby(keys, key=lambda key: (uses_by_key[key][0][0], uses_by_key[key][0][1].term))
    return [key for _, run in runs for key in reversed(list(run))]


def _stack_triangular_factors(
    blocks: Sequence[ColumnBlock], index_by_key: dict[object, int]
) -> tuple[FloatArray, FloatArray]:
    """Return a small matrix with the same cross-products as the stacked `blocks`, and each column's tolerance."""
    matrices = [build_matrix(block.columns, block.variables, block.records) for block in blocks]
    block_indices = [[index_by_key[key] for key in block.keys] for block in blocks]
    max_magnitude, sum_of_squares = (
        np.full(len(index_by_key), np.finfo(float).tiny),
        np.zeros(len(index_by_key)),
    )
    for matrix, indices in zip(matrices, block_indices, strict=True):
        max_magnitude[indices] = np.maximum(max_magnitude[indices], np.abs(matrix).max(axis=0, initial=0))
    factors = [np.zeros((0, len(index_by_key)))]
    for matrix, indices in zip(matrices, block_indices, strict=True):
        if matrix.size:
            matrix /= max_magnitude[indices]
            sum_of_squares[indices] += len(matrix) * matrix.var(axis=0)
            factors.append(np.zeros((min(matrix.shape), len(index_by_key))))
            factors[-1][:, indices] = compute_r_factor(matrix.__getitem__, matrix.shape)
    stacked = np.concatenate(factors)
    return stacked, _CENTERED_TOLERANCE * np.sqrt(sum_of_squares) + _ROUNDING_TOLERANCE * np.linalg.norm(
        stacked, axis=0
    )


def _find_dependent_columns(matrix: FloatArray, tolerance: FloatArray) -> list[tuple[int, list[int]]]:
    """Return the index of each dependent column of `matrix`, with the indices of the independent columns before it."""
    if (
        len(matrix) >= matrix.shape[1]
        and (np.abs(np.diagonal(np.linalg.qr(matrix, mode="r"))) > tolerance).all()
    ):
        return []
    basis, dependent = np.empty(matrix.shape[::-1]), []
    independent: list[int] = []
    for index, column in enumerate(matrix.T):
        current_basis = basis[: len(independent)]
        for _ in range(2):  # Gram-Schmidt, repeated for accuracy
            column = column - (current_basis @ column) @ current_basis
        if (norm := np.linalg.norm(column)) > tolerance[index]:
            basis[len(independent)] = column / norm
            independent.append(index)
        else:
            dependent.append((index, independent.copy()))
    return dependent


def _find_observed_levels(term: FormulaTerm, blocks: Sequence[ColumnBlock]) -> tuple[ObservedLevels, int]:
    """Return the observed levels of `term`, and how many dependent columns its unobserved levels can explain."""
    variables = {node: blocks[0].variables[node] for node in term}
    factors = tuple(node for node, variable in variables.items() if isinstance(variable, FactorVariable))
    if not factors:
        return ObservedLevels((), pd.MultiIndex.from_arrays([[]])), 0
    first, *others = (_build_level_index(factors, block.variables)[block.records] for block in blocks)
    observed = first.append(others).unique()
    combination_count = prod(
        len(variable.levels.names) for variable in variables.values() if isinstance(variable, FactorVariable)
    )
    numeric_column_count = prod(
        len(variable.labels) for variable in variables.values() if not isinstance(variable, FactorVariable)
    )
    return ObservedLevels(factors, observed), max(combination_count - len(observed), 0) * numeric_column_count


def _build_level_index(factors: tuple[SyntaxNode, ...], variables: Variables) -> pd.MultiIndex:
    term_variables = (variables[node] for node in factors)
    return pd.MultiIndex.from_arrays(
        [variable.codes for variable in term_variables if isinstance(variable, FactorVariable)]
    )


def _find_collinear_columns(matrix: FloatArray, index: int, independent_indices: list[int]) -> list[int]:
    norms = np.linalg.norm(matrix, axis=0)
    weights = np.abs(
        np.linalg.lstsq(matrix[:, independent_indices] / norms[independent_indices], matrix[:, index])[0]
    )
    return [
        candidate
        for candidate, weight in zip(independent_indices, weights, strict=True)
        if weight > 1e-6 * norms[index]
    ]


def _make_collinearity_error(
    block: ColumnBlock, column: DesignColumn, collinear_columns: Sequence[DesignColumn]
) -> DataError:
    others = list(dict.fromkeys(f"'{format_term(other.term)}'" for other in collinear_columns if other.term))
    problem = f"is collinear with {', '.join(others)}" if others else "is constant"
    column_note = f" (at {column.label})" if column.label != format_term(column.term) else ""
    location = column.term[0].token.location if column.term else block.variables.model.origin
    return DataError(
        f"{location}: the term '{format_term(column.term)}'{column_note} {problem} in the "
        f"{format_count(len(block.records), 'row')} of {block.variables.evaluator.scope.table.name} that inform "
        f"{block.name}, so its effect cannot be estimated. Remove it{' or one of those' if others else ''}."
    )
