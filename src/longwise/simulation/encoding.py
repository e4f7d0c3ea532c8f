"""Encodes simulated values in tables so that reading the tables returns the same values."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.design.outcomes import list_covariate_columns
from longwise.families.bounded import BOUND_DEFAULTS
from longwise.formula import SyntaxNode
from longwise.formula.constants import evaluate_number
from longwise.model.structure import MAIN
from longwise.simulation.event_columns import list_simulated_event_columns
from longwise.simulation.stages import get_written_columns
from longwise.spec import Model, load_model_spec
from longwise.spec.equations import Equation, parse_equations
from longwise.spec.events import parse_events
from longwise.spec.source import TableSource
from longwise.tables.clean import get_column_setting, normalize_name
from longwise.tables.read import inherit_source_keys

_LEFT_SIDE_PATTERN = re.compile(r"(`[^`]*`|[^~`])*")
_INVERSE_FUNCTIONS: dict[str, Callable[[FloatArray], FloatArray]] = {
    "I": np.positive,
    "log": np.exp,
    "log1p": np.expm1,
    "log2": np.exp2,
    "log10": lambda y: 10**y,
    "exp": np.log,
    "qlogis": lambda y: np.exp(-np.logaddexp(0, -y)),
    "sqrt": lambda y: np.where(y < 0, np.nan, y * y),
}
_INVERSE_OPERATORS = {"+": np.subtract, "-": np.add, "*": np.divide, "/": np.multiply}


def build_simulation_model(model: Model, input_columns: Mapping[str, Collection[str]]) -> Model:
    """Return `model`, adapted to read simulated tables. `input_columns` lists the user's columns, by table.

    Input columns retain their missing-value codes and recoding. Simulated columns have neither, so that a count
    of 99 is read as 99. A transformed outcome is read from a separate column, such as `sqrt(cd4)`, unless it has
    bounds, which are on the scale of the untransformed column.
    """
    default_options = {key: field.default for key, field in TableSource.model_fields.items()}
    equations = parse_equations(model)
    simulated_columns = {
        name for equation in equations for name in (*get_written_columns(equation), *equation.total_columns)
    }
    simulated_columns.update(list_simulated_event_columns(model))
    covariates = {
        name for equation in (*equations, *parse_events(model)) for name in list_covariate_columns(equation)
    } - simulated_columns
    simulated_columns = set(map(normalize_name, simulated_columns))

    def filter_input_columns(column_names: Collection[str]) -> list[str]:
        """Column options are case-insensitive, so an option for `Y` would also apply to the simulated `y`."""
        return [
            name
            for name in map(str, column_names)
            if name in covariates or normalize_name(name) not in simulated_columns
        ]

    headers = input_columns.get(MAIN, ())
    renamed = {name: header for name, header in model.columns.items() if header in headers}
    column_names = [
        *(name for name in filter_input_columns(headers) if name not in renamed.values()),
        *renamed,
    ]
    units = {
        name: unit_spec.model_dump()
        | default_options
        | (
            _get_parsing_options(
                inherit_source_keys(unit_spec, model), filter_input_columns(input_columns[name])
            )
            if name in input_columns
            else {}
        )
        for name, unit_spec in model.units.items()
    }
    outcomes = [
        equation.spec.model_dump() | {"formula": _rewrite_formula(equation)} for equation in equations
    ]
    overrides = (
        default_options
        | _get_parsing_options(model, column_names)
        | {"redcap": False, "columns": renamed, "units": units, "outcome": outcomes}
    )
    return load_model_spec(model, **overrides)


def _get_parsing_options(source: TableSource, names: Collection[str]) -> dict[str, Any]:
    """Return the options of `source` that control how cells are parsed, restricted to the columns `names`."""
    missing_codes = {
        name: (*source.missing, *(get_column_setting(source.missing_in, name) or ())) for name in names
    }
    return {
        "missing_in": {name: codes for name, codes in missing_codes.items() if codes},
        "recode": {name: recoding for name in names if (recoding := get_column_setting(source.recode, name))},
        "types": {name: kind for name in names if (kind := get_column_setting(source.types, name))},
        "earliest_year": {
            name: year for name in names if (year := get_column_setting(source.earliest_year, name))
        },
        "decimal": source.decimal,
        "date_order": source.date_order,
    }


def _rewrite_formula(equation: Equation) -> str:
    """Return the formula with a transformed left side quoted as a column name, unless the outcome has bounds."""
    text, left_side = equation.spec.formula, equation.left_side
    is_unchanged = left_side.kind == "name" or BOUND_DEFAULTS.keys() & equation.family_data.keys()
    return text if is_unchanged else _LEFT_SIDE_PATTERN.sub(lambda _: f"`{left_side.label}` ", text, count=1)


def invert_transform(left_side: SyntaxNode, y: FloatArray) -> FloatArray | None:
    """Return the column values for which `left_side` equals `y`.

    Return None if there are none, as for a negative square root, or if the transformation is neither in
    `_INVERSE_FUNCTIONS` nor arithmetic with constants.
    """
    is_observed = ~np.isnan(y)
    with np.errstate(all="ignore"):
        while left_side.kind != "name":
            if left_side.is_call_to(*_INVERSE_FUNCTIONS):
                y = _INVERSE_FUNCTIONS[left_side.value](y)
            elif left_side.is_infix(*_INVERSE_OPERATORS) and all(
                operand.kind == "number" for operand in left_side.children[1:]
            ):
                for operator, operand in reversed(
                    list(zip(left_side.operators, left_side.children[1:], strict=True))
                ):
                    y = _INVERSE_OPERATORS[operator](y, evaluate_number(operand))
            else:
                return None
            left_side = left_side.children[0]
    return y if np.isfinite(y[is_observed]).all() else None
