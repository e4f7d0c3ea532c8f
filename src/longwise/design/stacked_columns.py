"""Recognises the column that numbers stacked multiple imputations."""

import numpy as np

from longwise.arrays import FloatArray
from longwise.errors import DataError, ModelError
from longwise.spec import Model
from longwise.tables import Table

_STANDARD_COLUMNS = (".imp", "_Imputation_", "Imputation_", "_mi_m")  # of mice, SAS, SPSS and Stata
# These can mean something else, so they need the key `imputation`. R's read.csv writes the prefix X.
_AMBIGUOUS_COLUMNS = ("imp", "_imp", "X.imp", "impnum", "imputation", "X_Imputation_", "_mj")


def find_imputation_column(model: Model, table: Table) -> str | None:
    """Return the column that the key `imputation` names, or else a column with a standard name for one."""
    if model.imputation is not None:
        if model.imputation and not table.has_column(model.imputation):
            raise ModelError(
                f"{model.origin}: imputation: {table.make_missing_column_error(model.imputation)}"
            )
        return model.imputation or None
    if column := next(filter(table.has_column, _STANDARD_COLUMNS), None):
        return column
    for column in filter(table.has_column, _AMBIGUOUS_COLUMNS):
        if _numbers_equal_blocks(table, column):
            raise DataError(
                f"{table.name}: '{column}' numbers blocks of equally many rows. If they are multiple "
                f'imputations, add imputation = "{column}" to the model. If not, add imputation = false.'
            )
    return None


def _numbers_equal_blocks(table: Table, column: str) -> bool:
    try:
        numbers, row_counts = np.unique(read_imputation_numbers(table, column), return_counts=True)
    except DataError:
        return False
    return bool(numbers[-1] > 1 and len(numbers) > 1 and row_counts[0] > 1 and not np.ptp(row_counts))


def read_imputation_numbers(table: Table, column: str) -> FloatArray:
    numbers = table.read_numbers(column)
    if (is_invalid := ~((numbers >= 0) & (numbers % 1 == 0))).any():
        raise table.make_cell_error(
            int(is_invalid.argmax()),
            column,
            "an imputation's number must be 1, 2, 3 and so on, or 0 for the incomplete data",
        )
    return numbers


def check_single_imputation(model: Model, table: Table) -> None:
    """Reject stacked imputations where one data set is expected, since each row would count several times."""
    if model.imputation and not table.has_column(model.imputation):
        return
    column = find_imputation_column(model, table)
    if column and np.ptp(read_imputation_numbers(table, column)):
        raise DataError(
            f"{table.name} holds several imputations, numbered by '{column}', which only a fit can pool. "
            "Pass the rows of one imputation."
        )


def select_first_imputation(table: Table) -> Table:
    """Return the first completed data set if a column with a standard name numbers several, or else `table`."""
    if not (column := next(filter(table.has_column, _STANDARD_COLUMNS), None)):
        return table
    numbers = read_imputation_numbers(table, column)
    return table.take(np.flatnonzero(numbers == numbers[numbers > 0].min())) if numbers.any() else table
