"""Splits a table of stacked multiple imputations into its completed data sets, and builds a design for each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray
from longwise.design.build import build_design
from longwise.design.design import Design
from longwise.design.encoding.expressions import Standardization
from longwise.design.stacked_columns import read_imputation_numbers
from longwise.errors import DataError, ModelError
from longwise.model.parameters import list_parameters
from longwise.model.structure import MAIN
from longwise.spec import Model
from longwise.spec.equations import parse_equations
from longwise.spec.imputed import list_imputed_variables
from longwise.tables import Table

_ROW_ID_COLUMNS = (".id", "_mi_id")  # of mice and Stata


def split_imputations(model: Model, tables: Mapping[str, Table], column: str) -> list[dict[str, Table]]:
    """Return the tables of each imputation. Number 0 is the incomplete data, which are omitted.

    A table of units that lacks `column` is common to all imputations.
    """
    numbers = {
        name: read_imputation_numbers(table, column)
        for name, table in tables.items()
        if name == MAIN or table.has_column(column)
    }
    distinct_numbers, row_counts = np.unique(numbers[MAIN], return_counts=True)
    if len(distinct_numbers) == 1:
        return [dict(tables)]
    if (is_different := row_counts != row_counts[0]).any():
        raise DataError(
            f"{tables[MAIN].name}: '{column}' numbers multiple imputations, which must have the same rows, but "
            f"number {distinct_numbers[0]:.0f} has {row_counts[0]:,} rows and number "
            f"{distinct_numbers[is_different][0]:.0f} has {row_counts[is_different][0]:,}."
        )
    if calls := list_imputed_variables(parse_equations(model)):
        raise calls[0].make_error(
            f"the data are already imputed, as '{column}' shows. Remove mi(), or fit the incomplete data."
        )
    return [
        {
            name: _select_imputation(table, numbers[name], number) if name in numbers else table
            for name, table in tables.items()
        }
        for number in distinct_numbers[distinct_numbers > 0]
    ]


def list_stack_columns(model: Model, table: Table) -> list[str]:
    """Return the columns of `table` that `split_imputations` reads."""
    return [column for column in (model.imputation, *_ROW_ID_COLUMNS) if column and table.has_column(column)]


def _select_imputation(table: Table, numbers: FloatArray, number: float) -> Table:
    rows = np.flatnonzero(numbers == number)
    if id_column := next(filter(table.has_column, _ROW_ID_COLUMNS), None):
        rows = rows[np.argsort(pd.factorize(table.read_ids(id_column))[0][rows], kind="stable")]
    return table.take(rows)


def build_matching_design(reference: Design, tables: Mapping[str, Table]) -> Design:
    """Return the design of another imputation, whose parameters have the same meaning as those of `reference`."""
    # The mean of each id under `center(x, by=id)` is data, not coding, so each imputation computes its own.
    transform_states = {
        table: {
            node: state
            for node, state in states.items()
            if not (isinstance(state, Standardization) and isinstance(state.mean, pd.Series))
        }
        for table, states in reference.encoder.transform_states.items()
    }
    encoder = replace(reference.encoder, transform_states=transform_states)
    design = build_design(reference.model, tables, reference_design=replace(reference, encoder=encoder))
    _check_same_structure(reference, design, tables[MAIN])
    return design


def _check_same_structure(reference: Design, design: Design, table: Table) -> None:
    if list_parameters(design) != list_parameters(reference):
        raise ModelError(f"{table.name}: the imputations give the model different parameters.")
    group_columns = (name for group in reference.groups.values() for name in group.labels)
    for column in dict.fromkeys([*reference.roles.subject, reference.roles.time, *group_columns]):
        if column and column in reference.records[MAIN].frame:
            is_different = _find_different_rows(
                [reference.records[MAIN].frame[column], design.records[MAIN].frame[column]]
            )
            if is_different.any():
                raise table.make_cell_error(
                    int(is_different.argmax()),
                    column,
                    "the same row of the first imputation has another value. Every imputation must have the "
                    "same ids and times, in the same order",
                )
    for response, first_response in zip(design.responses, reference.responses, strict=True):
        if not np.array_equal(response.records, first_response.records):
            raise DataError(
                f"{table.name}: the imputations differ in which rows of '{response.name}' lack a covariate."
            )
    for name, group in reference.groups.items():
        if not group.labels.astype(object).equals(design.groups[name].labels.astype(object)):
            raise DataError(f"{table.name}: the imputations have different levels of '{name}'.")


def find_imputed_rows(tables: Sequence[Table], column: str) -> BoolArray:
    """Return a mask of the rows in which `column` differs between the imputations in `tables`."""
    return _find_different_rows([table.read_covariate(column) for table in tables])


def _find_different_rows(columns: Sequence[pd.Series]) -> BoolArray:
    codes = pd.factorize(np.concatenate([column.to_numpy(object) for column in columns]))[0]
    return np.ptp(codes.reshape(len(columns), -1), axis=0) > 0
