"""The rows of a `[[quantity]]` table: the values that it varies, and the profiles that each row contrasts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from longwise import limits
from longwise.errors import LimitError, ModelError
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariates.cycles import find_periodicity
from longwise.posterior.estimands.covariates.labels import format_value
from longwise.posterior.estimands.means.profiles import CovariateProfile
from longwise.spec.quantities import QuantitySpec


@dataclass(frozen=True)
class Contrast:
    """One table row: the signed sum of its profiles' values or, for a ratio, the product of their signed powers."""

    values: dict[str, Any]  # The values of the varied columns.
    signed_profiles: list[tuple[int, CovariateProfile]]
    covariate: str = ""  # The entry of `each`, if any.
    level: str = ""


@dataclass(frozen=True)
class ContrastGrid:
    varied: dict[str, list[Any]]  # The values of each column, excluding its reference.
    references: dict[str, Any]
    contrasts: list[Contrast]
    # Columns with a level that only one subject has.
    withheld_columns: list[str] = field(default_factory=list)


def build_contrast_grid(context: EstimandContext, request: QuantitySpec, location: str) -> ContrastGrid:
    _check_columns(context, request, location)
    fixed_values = {
        name: context.parse_value(name, value, f"{location}: at") for name, value in request.at.items()
    }
    varied = {
        name: list(
            dict.fromkeys(
                context.parse_value(name, value, f"{location}: vary") for value in request.vary.get(name, ())
            )
        )
        or context.list_levels(name)
        for name in (*request.vary, *request.compare)
    }
    references = {
        name: _select_reference(context, name, varied[name], fixed_values, location)
        for name in request.compare
    }
    for name, reference in references.items():
        varied[name] = [value for value in varied[name] if value != reference]
    expanded_factors = [
        name for name in (*varied, *request.each) if not request.vary.get(name) and context.is_factor(name)
    ]
    withheld_columns = [
        name
        for name in expanded_factors
        if context.is_private and (context.count_subjects_by_value(name) == 1).any()
    ]
    for name, levels in varied.items():
        is_reference_withheld = name in references and context.is_identifying(name, references[name])
        varied[name] = [
            level for level in levels if not (is_reference_withheld or context.is_identifying(name, level))
        ]
        withheld_columns += [name] * (len(varied[name]) < len(levels) and name not in withheld_columns)
    steps = [
        step
        for name in request.each
        for step in _list_covariate_steps(context, name, fixed_values, request.over == "subjects")
    ]
    profile_count = math.prod(map(len, varied.values())) * max(len(steps), 1) * 2 ** len(references)
    if profile_count > limits.MAX_DERIVED_ROWS:
        raise LimitError(
            f"{location}: {profile_count:,} profiles exceed the limit of {limits.MAX_DERIVED_ROWS:,}. "
            "List fewer values in `vary`."
        )
    contrasts = []
    for values in (dict(zip(varied, combination, strict=True)) for combination in product(*varied.values())):
        signed_profiles: list[tuple[int, CovariateProfile]] = [(1, fixed_values | values)]
        for name, reference in references.items():
            signed_profiles += [(-sign, {**profile, name: reference}) for sign, profile in signed_profiles]
        if not request.each:
            contrasts.append(Contrast(values, signed_profiles))
        for name, level, base, value in steps:
            stepped_profiles = [
                (step_sign * sign, {**profile, name: column_value})
                for step_sign, column_value in ((1, value), (-1, base))
                for sign, profile in signed_profiles
            ]
            contrasts.append(Contrast(values, stepped_profiles, name, level))
    return ContrastGrid(varied, references, contrasts, withheld_columns)


def _check_columns(context: EstimandContext, request: QuantitySpec, location: str) -> None:
    for key in ("at", "vary", "compare", "each"):
        names = list(getattr(request, key))
        for name in names:
            context.require_column(name, f"{location}: {key}")
            if names.count(name) > 1:
                raise ModelError(f"{location}: {key} names '{name}' twice.")
    if duplicates := set(request.each) & {*request.vary, *request.compare}:
        raise ModelError(
            f"{location}: each: '{min(duplicates)}' is also in vary or compare. Remove it from one of them."
        )
    if duplicates := (set(request.at) & set(request.vary)) - set(request.compare):
        raise ModelError(
            f"{location}: vary: '{min(duplicates)}' is also fixed in at. Remove it from one of them."
        )


def _select_reference(
    context: EstimandContext, name: str, values: list[Any], fixed_values: CovariateProfile, location: str
) -> Any:
    """Return the value in `fixed_values`, or else the column's default if it is in `values`, or else `values[0]`."""
    default = context.get_default(name)
    if name in context.model.reference and name not in context.model.profile and context.is_factor(name):
        default = context.parse_value(name, context.model.reference[name], location)
    reference = fixed_values.get(name, default if default in values or not values else values[0])
    if values == [reference]:
        raise ModelError(
            f"{location}: compare: '{name}' requires a value other than its reference. List one in vary."
        )
    return reference


def _list_covariate_steps(
    context: EstimandContext, name: str, fixed_values: CovariateProfile, is_subject_average: bool
) -> Iterator[tuple[str, str, Any, Any]]:
    """Yield (column, label, base value, compared value) for one entry of `each`.

    A factor gives each other level against the reference, and a numeric column gives one increment.
    """
    base = fixed_values.get(name, context.get_default(name))
    if context.is_factor(name) or context.is_indicator(name):
        levels = context.list_levels(name)
        for level in (level for level in levels if level != base and base in levels):
            is_unlabelled = (
                not context.is_factor(name) and level == 1 and f"{name}[1]" not in context.model.labels
            )
            yield name, "" if is_unlabelled else context.format_level_label(name, level), base, level
        return
    # The base value is the one at which the other covariates' effects are evaluated.
    if is_subject_average and name not in fixed_values:
        if context.time and name in context.cyclic_columns and name not in context.model.profile:
            time_value = fixed_values.get(context.time, context.get_default(context.time))
            base = context.dependencies[name].evaluate({context.time: time_value})[0]
        else:
            base = context.compute_reference_mean(name)
    sd = float(context.convert_to_numbers(name, context.get_values(name).dropna()).std()) or 1.0
    step = 1.0 if 0.3 <= sd <= 30 else 10.0 ** math.floor(math.log10(sd))
    if name == context.time and count_whole_cycles(context, name):
        step = find_periodicity(context.design, name).period or step
    yield (
        name,
        f"+{format_value(step)} from {format_value(base)}",
        base,
        context.shift_value(name, base, step),
    )


def count_whole_cycles(context: EstimandContext, column: str) -> int:
    """Return how many common periods of the terms in `column` its range holds; 0 without a trend or a known period."""
    has_trend, period = find_periodicity(context.design, column)
    if not has_trend or period is None or math.isnan(period) or context.is_factor(column):
        return 0
    levels = context.list_levels(column)
    return math.floor(np.ptp(context.convert_to_numbers(column, [levels[0], levels[-1]])) / period + 1e-9)


def get_range_ends(context: EstimandContext, column: str) -> tuple[Any, Any, float]:
    """Return the ends of the range over which a slope in `column` is averaged, and its width.

    Beside periodic terms, the range is cut to whole cycles, so that they add nothing to the slope of a trend.
    """
    levels = context.list_levels(column)
    if width := count_whole_cycles(context, column) * (find_periodicity(context.design, column).period or 0):
        return levels[0], context.shift_value(column, levels[0], width), width
    return (
        levels[0],
        levels[-1],
        float(np.diff(context.convert_to_numbers(column, [levels[0], levels[-1]]))[0]),
    )
