"""Encodes new rows with the centring, splines and factor levels of the fitted data."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding.coding import DesignColumn, build_matrix
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.family_data import read_family_data
from longwise.design.encoding.rank import ObservedLevels
from longwise.design.encoding.scope import Scope
from longwise.design.encoding.variables import Variables
from longwise.errors import ModelError, format_suggestion
from longwise.formula import SyntaxNode, parse_condition
from longwise.model.structure import MAIN, Loading, Predictor
from longwise.spec import Model
from longwise.spec.equations import Equation
from longwise.spec.source import FileSource
from longwise.tables import Table, read_table


@dataclass(frozen=True)
class Covariate:
    """A column that the right side of a formula uses."""

    kind: Literal["number", "factor", "date"]  # a factor is text, or is the argument of `factor()`
    table: str  # the name of the table that has the column
    levels: tuple[Any, ...] = ()  # in coding order, as data-frame values: text, floats or timestamps
    labels: tuple[str, ...] = ()  # the levels as formatted in the summary
    reference: Any = None


@dataclass(frozen=True, eq=False)
class PredictorLayout:
    """The mapping from variables to the columns of one linear predictor."""

    columns: tuple[DesignColumn, ...]
    coefficients: IntArray
    offsets: tuple[SyntaxNode, ...]
    # By group name: the loading's columns, and their indices in `Group.effects`.
    loadings: dict[str, tuple[tuple[DesignColumn, ...], IntArray]]
    observed_levels: tuple[ObservedLevels, ...]  # one for each term that has a dropped column
    centre: FloatArray | None = None  # see `Predictor`

    def find_estimable_records(self, variables: Variables) -> BoolArray:
        all_records = np.ones(len(variables.evaluator.scope), bool)
        return np.logical_and.reduce(
            [all_records, *(levels.find_matching_records(variables) for levels in self.observed_levels)]
        )

    def build_predictor(self, variables: Variables, records: IntArray) -> Predictor:
        offset = np.zeros(len(records))
        for node in self.offsets:
            offset += variables.evaluator.evaluate_bounded(node)[records]
        loadings = {
            name: Loading(build_matrix(columns, variables, records), effects)
            for name, (columns, effects) in self.loadings.items()
        }
        fixed_matrix = build_matrix(self.columns, variables, records)
        if self.centre is not None:
            fixed_matrix, offset = fixed_matrix - self.centre[:-1], offset - self.centre[-1]
        return Predictor(fixed_matrix, self.coefficients, offset, loadings, self.centre)


@dataclass(frozen=True, eq=False)
class Encoder:
    """Encodes a data frame or a `Table`. For a unit outcome, a row is one unit with its visit's columns."""

    model: Model
    equations: dict[str, Equation]  # by response
    layouts: dict[str, tuple[PredictorLayout, ...]]  # by response, in the order of `family.predictor_names`
    transform_states: dict[str, dict[SyntaxNode, Any]]  # by table

    def encode(self, response: str, frame: pd.DataFrame | Table | Scope) -> tuple[Predictor, ...]:
        """Return the predictors of `response`, with one row for each row of `frame`.

        Ids and times are required only if they are covariates too. The offset is NaN where a covariate is
        missing, or at a level at which `response` had no values.
        """
        equation = self._get_equation(response)
        variables = Variables(self._build_evaluator(frame, equation.spec.per or MAIN), self.model)
        records = np.arange(len(variables.evaluator.scope))
        predictors = tuple(layout.build_predictor(variables, records) for layout in self.layouts[response])
        is_incomplete = ~variables.find_complete_records(equation)
        for layout, predictor in zip(self.layouts[response], predictors, strict=True):
            predictor.offset[is_incomplete | ~layout.find_estimable_records(variables)] = np.nan
        return predictors

    def read_family_data(self, response: str, frame: pd.DataFrame | Table) -> dict[str, FloatArray]:
        equation = self._get_equation(response)
        return read_family_data(
            equation, self._build_evaluator(frame, equation.spec.per or MAIN), read_outcomes=False
        )

    def evaluate_condition(
        self, condition: str, frame: pd.DataFrame | Table | Scope, table: str = MAIN
    ) -> FloatArray:
        """Return 1 where `condition` is true, 0 where it is false, and NaN where it depends on a missing value."""
        return self._build_evaluator(frame, table).evaluate_condition(parse_condition(condition))

    def read_numbers(self, column: str, frame: pd.DataFrame | Table) -> FloatArray:
        """Return a numeric column, or a date column in the model's `time_unit`, such as a latent process's time."""
        return self._build_evaluator(frame, MAIN).read_column(column)

    def _get_equation(self, response: str) -> Equation:
        if response not in self.equations:
            raise ModelError(
                f"The model has no outcome '{response}'.{format_suggestion(response, self.equations)}"
            )
        return self.equations[response]

    def build_scope(self, frame: pd.DataFrame | Table) -> Scope:
        if not isinstance(frame, Table):
            types = {
                name: column_type
                for source in (self.model, *self.model.units.values())
                for name, column_type in source.types.items()
            }
            frame = read_table(
                frame, FileSource(types=types, date_order=self.model.date_order), "the new data"
            )
        return Scope(frame, self.model)

    def _build_evaluator(self, frame: pd.DataFrame | Table | Scope, table: str) -> ExpressionEvaluator:
        scope = frame if isinstance(frame, Scope) else self.build_scope(frame)
        return ExpressionEvaluator(scope, dict(self.transform_states[table]))
