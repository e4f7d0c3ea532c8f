"""Reads censoring and truncation bounds, and transforms them to the scale of the modelled outcome."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from longwise.arrays import FloatArray
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.scope import Scope, format_count, is_text
from longwise.errors import DataError, ModelError
from longwise.families.bounded import (
    BOUND_DEFAULTS,
    CENSORING_CODES,
    CENSORING_FLAG_KEYS,
    CENSORING_LIMIT_DEFAULTS,
)
from longwise.formula.expressions import iterate_columns
from longwise.spec.equations import Equation


def read_number_or_column(source: str | float, scope: Scope) -> FloatArray:
    return scope.read_numbers(source) if isinstance(source, str) else np.full(len(scope), float(source))


def clip_to_detection_limits(equation: Equation, scope: Scope, values: FloatArray) -> FloatArray:
    """Return `values` with each value beyond a detection limit, such as 0 for undetected, set to that limit."""
    is_nonnegative = equation.left_side.kind != "name" or equation.family.link != "identity"
    for key in (key for key in CENSORING_LIMIT_DEFAULTS if key in equation.family_data):
        limit = read_number_or_column(equation.family_data[key], scope)
        is_beyond_limit = values < limit if key == "censor_below" else values > limit
        # A negative missing-value code is not clipped, so that the family or the formula rejects it.
        is_missing_code = is_nonnegative & (values < 0) & (limit > 0)
        with np.errstate(over="ignore"):  # Stata and SAS often store single precision
            is_at_limit = np.isclose(values, limit, rtol=1e-13, atol=0) | (values == limit.astype(np.float32))
        values = np.where(is_beyond_limit & ~is_missing_code | is_at_limit, limit, values)
    return values


def transform_bound(equation: Equation, key: str, evaluator: ExpressionEvaluator) -> FloatArray:
    """Return the bound that `key` states, transformed by the formula's left side."""
    raw_bound, left_side = (
        read_number_or_column(equation.family_data[key], evaluator.scope),
        equation.left_side,
    )
    is_finite = np.isfinite(raw_bound)
    if left_side.kind == "name":
        return np.where(np.isnan(raw_bound), BOUND_DEFAULTS[key], raw_bound)
    raw_bound, column = np.where(is_finite, raw_bound, np.nan), next(iterate_columns(left_side))
    transformed, transformed_above = (
        replace(evaluator, is_lenient=True, column_overrides={column: raw_bound + step}).evaluate(left_side)
        for step in (0, 1e-5 * np.where(raw_bound == 0, 1, np.abs(raw_bound)))
    )
    is_known = is_finite.copy()
    for other_column in set(iterate_columns(left_side)) - {column}:
        is_known &= evaluator.scope.read_covariate(other_column).notna().to_numpy()
    if (is_invalid := is_known & ~(transformed_above > transformed)).any():
        raise ModelError(
            f"{equation.location}: {key} is on the scale of the column '{column}', so {left_side.label} must be finite "
            f"and increasing there, and at {raw_bound[is_invalid.argmax()]:.15g} it is not."
        )
    return np.where(is_finite, transformed, BOUND_DEFAULTS[key])


def read_censoring_flag(equation: Equation, key: str, scope: Scope) -> FloatArray:
    """Return the code of the flag `key` for each record, or NaN if its cell is empty."""
    column = str(equation.family_data[key])
    if key != "censored":
        values, valid_codes = scope.read_column("outcome", column).to_numpy(float), [0.0, 1.0]
        requirement = f"{key} needs yes or no, TRUE or FALSE, or 1 or 0"
    else:
        values, valid_codes = (
            _read_censoring_codes(scope, column, equation.location),
            list(CENSORING_CODES.values()),
        )
        requirement = (
            f"censored needs {', '.join(f'{label} ({code:g})' for label, code in CENSORING_CODES.items())}"
        )
        requirement += ". For a column of yes and no, use the key left_censored or right_censored"
    if (is_invalid := ~np.isnan(values) & ~np.isin(values, valid_codes)).any():
        raise scope.make_cell_error(int(is_invalid.argmax()), column, requirement)
    return values


def _read_censoring_codes(scope: Scope, column: str, location: str) -> FloatArray:
    values = scope.read_covariate(column)
    if is_text(values):
        codes = [CENSORING_CODES.get(label.casefold(), np.inf) for label in values.cat.categories]
        return np.array([*codes, np.nan])[values.cat.codes]
    if 1 in (distinct_values := set(values.dropna())) and distinct_values <= {0, 1}:
        raise ModelError(
            f"{location}: censored: '{column}' holds only 0 and 1, which does not say on which side. Use the key "
            "left_censored if 1 means that the true value is at most the one given, or right_censored if at least."
        )
    return scope.read_numbers(column)


def check_bounds(
    equation: Equation, evaluator: ExpressionEvaluator, y: FloatArray, data: dict[str, FloatArray]
) -> None:
    """Validate the censoring flags and the bounds in `data` against the outcome values `y`."""
    scope, is_observed = evaluator.scope, ~np.isnan(y)
    for key in (key for key in CENSORING_FLAG_KEYS if key in data):
        if (is_flag_missing := is_observed & np.isnan(read_censoring_flag(equation, key, scope))).any():
            reason = f"the outcome has a value here, so {key} must say whether that is censored"
            raise scope.make_cell_error(int(is_flag_missing.argmax()), str(equation.family_data[key]), reason)
    if equation.left_side.kind == "name":
        return
    column = next(iterate_columns(equation.left_side))
    for key in (key for key in BOUND_DEFAULTS if key in data):
        raw_bound, raw_values = (
            read_number_or_column(equation.family_data[key], scope),
            evaluator.read_column(column),
        )
        if (np.sign(y - data[key]) * np.sign(raw_values - raw_bound) < 0).any():
            raise ModelError(
                f"{equation.location}: with {key}, {equation.name} must increase with '{column}'."
            )
        direction = np.sign(BOUND_DEFAULTS[key])
        is_reached, is_reached_on_model_scale = (
            (direction * (values - raw_bound) >= 0)[is_observed] for values in (raw_values, y)
        )
        if (
            key in CENSORING_LIMIT_DEFAULTS
            and (is_reached.all() or not is_reached.any())
            and 0 < is_reached_on_model_scale.sum() < is_observed.sum()
        ):
            raise DataError(
                f"{equation.location}: {key} censors {'every' if is_reached.all() else 'no'} value, and looks as if "
                f"it were on the scale of {equation.name}. Give it on the scale of the column '{column}'."
            )


def list_censoring_warnings(equation: Equation, y: FloatArray, data: dict[str, FloatArray]) -> Iterator[str]:
    if {*CENSORING_LIMIT_DEFAULTS, *CENSORING_FLAG_KEYS} & data.keys():
        censored_count, observed_count = (
            equation.family.is_censored(y, data).sum(),
            np.count_nonzero(~np.isnan(y)),
        )
        yield f"{equation.name}: {censored_count:,} of {format_count(observed_count, 'value')} censored."
