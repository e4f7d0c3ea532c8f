"""Resolves `probability(y > 0)`, `zero_probability(y)` and a transformed outcome's column, in the key `of`."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from longwise.design.encoding.levels import find_level
from longwise.families.categorical import CategoricalFamily
from longwise.families.functionals import (
    INVERSE_TRANSFORMS,
    BackTransformedMean,
    CategoryProbability,
    Functional,
    IntervalProbability,
    ZeroPartProbability,
)
from longwise.families.thresholds import COMPARATORS, ThresholdProbability
from longwise.formula.constants import evaluate_number
from longwise.formula.expressions import iterate_columns
from longwise.formula.syntax import SyntaxNode
from longwise.model.structure import Response
from longwise.posterior.estimands.covariates.info import get_mean_data_sources
from longwise.spec.equations import Equation

COMPARATOR_SYMBOLS = tuple(COMPARATORS)
_TRANSFORMS = {"log": np.log, "log2": np.log2, "log10": np.log10, "sqrt": np.sqrt, "qlogis": logit}
ROW_DATA_KEYS = ("trials", "known_sd")  # the distribution depends on these, although the mean may not


class ColumnTransform(NamedTuple):
    """The outcome is `function((column - shift) / multiplier)`."""

    function: str
    multiplier: float
    shift: float


def get_outcome_column(equation: Equation) -> str:
    return next(iterate_columns(equation.left_side))


def parse_column_transform(equation: Equation) -> ColumnTransform | None:
    """Return the transform of a left side such as `log(y)`, `log(y + 1)` or `qlogis(y / 100)`, or else None."""
    left_side = equation.left_side
    if not left_side.is_call_to(*INVERSE_TRANSFORMS, "log1p"):
        return None
    function, (argument,) = left_side.value.removesuffix("1p"), left_side.children
    multiplier, shift = 1.0, -float(left_side.value == "log1p")  # of the argument, until the loop inverts it
    while argument.is_infix("+", "-", "*", "/") and all(
        child.kind == "number" for child in argument.children[1:]
    ):
        for symbol, child in zip(argument.operators[::-1], argument.children[:0:-1], strict=True):
            constant = evaluate_number(child)
            if symbol in "+-":
                shift += constant if symbol == "-" else -constant
            else:
                factor = constant if symbol == "/" else 1 / constant
                multiplier, shift = multiplier * factor, shift * factor
        argument = argument.children[0]
    return ColumnTransform(function, multiplier, shift) if argument.kind == "name" else None


def find_back_transform_obstacle(equation: Equation, response: Response) -> str | None:
    """Return the reason why the mean of the outcome's column cannot be computed, if there is one."""
    if parse_column_transform(equation) is None:
        return (
            f"only log, log1p, log2, log10, sqrt and qlogis of one column are inverted, not {equation.name}"
        )
    if equation.spec.residual:
        return "that is not available with the key `residual`"
    if (
        not response.family.has_gaussian_residual
        or get_mean_data_sources(equation)
        or "known_sd" in response.data
    ):
        return "that requires a gaussian outcome with no truncation and no known_sd"
    if equation.left_side.value.startswith("log") and any(
        predictor.loadings for predictor in response.predictors[1:]
    ):
        return "with group effects on the dispersion of a logarithm, it is infinite"
    return None


def build_back_transform(node: SyntaxNode, equation: Equation, response: Response) -> Functional:
    if reason := find_back_transform_obstacle(equation, response):
        raise node.make_error(f"there is no mean of '{node.label}' on its own scale: {reason}.")
    transform = parse_column_transform(equation)
    assert transform
    return BackTransformedMean(get_outcome_column(equation), *transform)


def build_zero_probability(call: SyntaxNode, response: Response) -> Functional:
    if not response.family.has_zero_part:
        raise call.make_error(
            f"the family {response.family.name} has no zero part. Write probability({response.name} == 0)."
        )
    return ZeroPartProbability(f"probability of the zero part of {response.name}")


def build_probability(
    condition: SyntaxNode, equation: Equation, response: Response, *, is_column_scale: bool
) -> Functional:
    """Resolve the comparison `condition`. If `is_column_scale`, its threshold is before the transform."""
    (symbol,), threshold_node = condition.operators, condition.children[1]
    label, family = f"probability of {condition.label}", response.family.unwrapped
    if is_column_scale and (transform := parse_column_transform(equation)):
        with np.errstate(all="ignore"):
            argument = (evaluate_number(threshold_node) - transform.shift) / transform.multiplier
            threshold = float(_TRANSFORMS[transform.function](argument))
        if not math.isfinite(threshold):
            raise threshold_node.make_error(f"{equation.name} is not finite at this threshold.")
        return build_threshold_probability(condition, label, equation, response, symbol, threshold)
    if is_column_scale:
        raise condition.make_error(f"state the threshold on the scale of {equation.name}.")
    if isinstance(family, CategoricalFamily):
        if family.support == "nominal" and symbol not in ("==", "!="):
            raise condition.make_error("a nominal outcome's categories have no order. Use == or !=.")
        text = threshold_node.value if threshold_node.kind == "text" else evaluate_number(threshold_node)
        if (level := find_level(text, family.labels)) is None:
            raise threshold_node.make_error(
                f"the categories of {response.name} are {', '.join(family.labels)}."
            )
        is_member = COMPARATORS[symbol](np.arange(len(family.labels)), family.labels.index(level))
    elif family.support == "binary":
        is_member = COMPARATORS[symbol](np.arange(2), evaluate_number(threshold_node))
    else:
        threshold = evaluate_number(threshold_node)
        return build_threshold_probability(condition, label, equation, response, symbol, threshold)
    if is_member.all() or not is_member.any():
        raise condition.make_error(
            f"this holds for {'every' if is_member.all() else 'no'} value of {response.name}."
        )
    return CategoryProbability(label, tuple(np.flatnonzero(is_member).tolist()))


def build_threshold_probability(
    node: SyntaxNode, label: str, equation: Equation, response: Response, symbol: str, threshold: float
) -> Functional:
    """Return P(Y `symbol` `threshold`) for a count or a continuous outcome. Errors point at `node`."""
    family, mean_sources = response.family, get_mean_data_sources(equation)
    is_count = family.support == "count"
    is_about_zero = (threshold == 0 and symbol in ("==", "!=", "<=", ">")) or (
        is_count and threshold == 1 and symbol in ("<", ">=")
    )
    if family.is_hurdle and is_about_zero and not mean_sources:
        return ZeroPartProbability(label, is_complement=symbol in ("!=", ">", ">="))
    for key in (key for key in ROW_DATA_KEYS if key not in mean_sources):
        if isinstance(column := equation.family_data.get(key), str):
            raise node.make_error(f"this probability depends on '{column}', which differs between rows.")
    if equation.spec.residual:
        raise node.make_error("this probability is not available with the key `residual`.")
    has_mass = not threshold % 1 if is_count else threshold in family.point_masses
    if symbol in ("==", "!=") and not has_mass:
        raise node.make_error(f"{response.name} equals this with probability 0. Use < or >.")
    if not family.unwrapped.bounded_kernel:
        return ThresholdProbability(label, symbol, threshold)
    if symbol in ("==", "!="):
        return IntervalProbability(label, threshold - 1, threshold, is_complement=symbol == "!=")
    if is_count:
        threshold = np.floor(threshold) if symbol in (">", "<=") else np.ceil(threshold) - 1
    return IntervalProbability(label, *((threshold, math.inf) if ">" in symbol else (-math.inf, threshold)))


def quote_name(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def list_category_probabilities(response: Response) -> list[str]:
    """Return the expression for the probability of each category; none unless the family is categorical."""
    family = response.family.unwrapped
    if not isinstance(family, CategoricalFamily):
        return []
    literals = (
        (f'"{level}"' if "'" in level else f"'{level}'") if isinstance(level, str) else label
        for level, label in zip(family.levels, family.labels, strict=True)
    )
    return [f"probability({quote_name(response.name)} == {literal})" for literal in literals]
