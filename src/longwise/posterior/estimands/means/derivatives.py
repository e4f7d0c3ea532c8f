"""Exact derivatives of a formula's design matrices and offsets with respect to one data column."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.design.encoding.bases import SplineBasis
from longwise.design.encoding.coding import DesignColumn
from longwise.design.encoding.encoder import Encoder, PredictorLayout
from longwise.design.encoding.expressions import _FUNCTIONS, _OPERATORS
from longwise.design.encoding.smooth_bases import PenalizedSplineBasis
from longwise.design.encoding.variables import FactorVariable, Variables
from longwise.formula import SyntaxNode
from longwise.formula.expressions import (
    BASIS_FUNCTIONS,
    SELECTION_FUNCTIONS,
    STANDARDIZING_FUNCTIONS,
    bind_arguments,
    iterate_columns,
    list_operands,
)
from longwise.model.structure import MAIN, Loading, Predictor
from longwise.posterior.estimands.dual import Dual, get_tangent, get_value
from longwise.posterior.estimands.means.imputed import add_imputed_terms

_COMPLEX_STEP = 1e-100


def differentiate_predictors(
    encoder: Encoder, response: str, frame: pd.DataFrame, column_tangents: Mapping[str, FloatArray]
) -> tuple[Predictor, ...]:
    """Return the derivative of each of `encoder.encode(response, frame)`.

    `column_tangents` has the derivative of each data column that changes. Conditions and factors are
    piecewise constant, so their derivative is 0, also at a step.
    """
    evaluator = encoder._build_evaluator(frame, encoder.equations[response].spec.per or MAIN)
    differentiator = _PredictorDifferentiator(Variables(evaluator, encoder.model), column_tangents)
    with np.errstate(all="ignore"):
        predictors = tuple(map(differentiator.differentiate_layout, encoder.layouts[response]))
        return add_imputed_terms(
            predictors,
            encoder.layouts[response],
            frame,
            differentiator.variables,
            differentiator._differentiate_matrix,
        )


class _PredictorDifferentiator:
    def __init__(self, variables: Variables, column_tangents: Mapping[str, FloatArray]) -> None:
        self.variables, self.evaluator = variables, variables.evaluator
        self.column_tangents = column_tangents
        self.row_indices = np.arange(len(self.evaluator.scope))

    def differentiate_layout(self, layout: PredictorLayout) -> Predictor:
        offset = sum(map(self._evaluate_expression, layout.offsets), np.zeros(len(self.row_indices)))
        loadings = {
            name: Loading(self._differentiate_matrix(group_columns), effects)
            for name, (group_columns, effects) in layout.loadings.items()
        }
        matrix = self._differentiate_matrix(layout.columns)
        return Predictor(matrix, layout.coefficients, get_tangent(offset), loadings)

    def _differentiate_matrix(self, matrix_columns: Sequence[DesignColumn]) -> FloatArray:
        matrix = np.zeros((len(self.row_indices), len(matrix_columns)))
        for index, column in enumerate(matrix_columns):
            product: Any = np.ones(len(matrix))
            for node, component_index in column.components:
                product = product * self._evaluate_variable(node, component_index)
            matrix[:, index] = get_tangent(product)
        return matrix

    def _is_constant(self, node: SyntaxNode) -> bool:
        return self.column_tangents.keys().isdisjoint(iterate_columns(node))

    def _evaluate_variable(self, node: SyntaxNode, component_index: int) -> Any:
        variable = self.variables[node]
        value = variable.get_column(component_index, self.row_indices).astype(float)
        if isinstance(variable, FactorVariable) or self._is_constant(node):
            return value
        if not node.is_call_to(*BASIS_FUNCTIONS):
            return self._evaluate_expression(node)
        argument = bind_arguments(node)[0]
        basis_derivatives = _differentiate_basis(
            self.evaluator.transform_state[node], self.evaluator.evaluate(argument)
        )
        return Dual(
            value, basis_derivatives[:, component_index] * get_tangent(self._evaluate_expression(argument))
        )

    def _evaluate_expression(self, node: SyntaxNode) -> Any:
        """Return a `Dual`, or a plain array where the derivative is 0."""
        if self._is_constant(node):
            return self.evaluator.evaluate(node)
        if node.kind == "name":
            return Dual(self.evaluator.evaluate(node), self.column_tangents[node.value])
        if node.is_call_to("mean"):  # A subject's mean is held fixed, as it is inside center(x, by=id).
            return self.evaluator.evaluate(node)
        if node.is_call_to(*SELECTION_FUNCTIONS):
            return self._evaluate_selection(node)
        if node.is_call_to(*STANDARDIZING_FUNCTIONS):
            tangent = get_tangent(self._evaluate_expression(bind_arguments(node)[0]))
            return Dual(self.evaluator.evaluate(node), tangent / self._get_divisor(node))
        if node.kind == "call":
            return _FUNCTIONS[node.value](self._evaluate_expression(bind_arguments(node)[0]))
        if node.kind == "prefix" and node.value != "not":
            return _OPERATORS[node.value](0, self._evaluate_expression(node.children[0]))
        if not node.is_infix("+", "-", "*", "/", "^", "%%"):
            return self.evaluator.evaluate(node)
        result = self._evaluate_expression(node.children[0])
        for symbol, child in zip(node.operators, node.children[1:], strict=True):
            result = _OPERATORS[symbol](result, self._evaluate_expression(child))
        return result

    def _evaluate_selection(self, node: SyntaxNode) -> Dual:
        """Differentiate `ifelse`, `pmin` or `pmax`. At a tie this is the right-hand derivative."""
        value, operands = self.evaluator.evaluate(node), list_operands(node)
        if node.value == "ifelse":
            branch_differentiator = copy(self)  # A branch may be undefined where it is not selected.
            branch_differentiator.evaluator = replace(self.evaluator, is_lenient=True)
            yes, no = (
                get_tangent(branch_differentiator._evaluate_expression(branch)) for branch in operands[1:]
            )
            return Dual(value, np.where(self.evaluator.evaluate_condition(operands[0]) == 1, yes, no))
        tangents = [
            np.where(get_value(operand) == value, get_tangent(operand), np.nan)
            for operand in map(self._evaluate_expression, operands)
        ]
        return Dual(value, (np.fmin if node.value == "pmin" else np.fmax).reduce(tangents))

    def _get_divisor(self, node: SyntaxNode) -> Any:
        """Return the fitted sd of `scale`, for each row under `by`, and 1 for `center`."""
        if node.value == "center":
            return 1.0
        sd, by_node = self.evaluator.transform_state[node].sd, bind_arguments(node)[1].get("by")
        return sd if by_node is None else sd.reindex(self.evaluator.read_id_index(by_node)).to_numpy()


def _differentiate_basis(basis: Any, x: FloatArray) -> FloatArray:
    if isinstance(basis, PenalizedSplineBasis):
        return basis.differentiate(x)
    if isinstance(basis, SplineBasis):
        from scipy.interpolate import make_lsq_spline

        # The basis functions lie in the span of the B-splines on their knots, so this fit is exact.
        breaks = np.unique(basis.knots)
        points = np.unique(np.linspace(breaks[:-1], breaks[1:], basis.degree + 2))
        spline = make_lsq_spline(points, basis(points), basis.knots, basis.degree)
        return spline(np.clip(x, breaks[0], breaks[-1]) if basis.is_natural else x, nu=1)
    # For an analytic basis, the imaginary part is the forward-mode derivative, with no truncation error.
    return basis(x + _COMPLEX_STEP * 1j).imag / _COMPLEX_STEP
