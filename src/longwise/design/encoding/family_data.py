"""Reads the columns and constants that a family's data keys name, such as `trials` or `censor_below`."""

import numpy as np

from longwise.arrays import FloatArray
from longwise.design.encoding import bounds
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.families.base import WEIGHTS_KEY
from longwise.families.bounded import BOUND_DEFAULTS, BOUND_KEYS, CENSORING_FLAG_KEYS, TRUNCATION_DEFAULTS
from longwise.spec.equations import Equation


def read_family_data(
    equation: Equation, evaluator: ExpressionEvaluator, *, read_outcomes: bool
) -> dict[str, FloatArray]:
    """Return the arrays that the family's data keys name.

    With `read_outcomes=False` the censoring columns are optional, since censoring changes no true value.
    So is the column of weights, which concern only the likelihood.
    """
    scope, data = evaluator.scope, {}
    for key, source in equation.family_data.items():
        if (
            key == WEIGHTS_KEY
            and not read_outcomes
            and isinstance(source, str)
            and not scope.has_column(source)
        ):
            source = 1.0
        is_optional = not read_outcomes and key in BOUND_KEYS and key not in TRUNCATION_DEFAULTS
        if is_optional and isinstance(source, str) and not scope.has_column(source):
            continue
        if key in BOUND_DEFAULTS:
            data[key] = bounds.transform_bound(equation, key, evaluator)
        elif key in CENSORING_FLAG_KEYS:
            data[key] = np.nan_to_num(bounds.read_censoring_flag(equation, key, scope))
        else:
            data[key] = bounds.read_number_or_column(source, scope)
    return data
