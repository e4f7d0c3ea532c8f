"""Derived estimates that depend on a direction which, under separation, only the prior bounds."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.model.parameters import ParameterValues
from longwise.posterior.summary import get_interval_probabilities
from longwise.priors.structure import Separation
from longwise.spec.quantities import DEFAULT_INTERVAL_LEVEL

PRIOR_DEPENDENCE_CAPTION = (
    " Under separation (see the notes), an estimate that rests on the prior is not marked."
)
# Distances on the link scale. At the first, a separated probability is within exp(-20) of its limit.
_NEAR_DISTANCE, _FAR_DISTANCE = 20.0, 40.0
_LIMIT_TOLERANCE = 1e-4


def find_prior_dependent_estimates(
    separation: Separation | None,
    values: ParameterValues,
    evaluate: Callable[[ParameterValues], Sequence[FloatArray]],
    draws: Sequence[FloatArray],
    null_values: Sequence[float],
    level: float = DEFAULT_INTERVAL_LEVEL,
) -> list[BoolArray]:
    """Return a mask of the prior-dependent estimates for each (draws, estimates) array of `draws =
    evaluate(values)`.

    An estimate is prior-dependent in two cases. Either it tends to 0 or to infinity along the unbounded
    direction, as does the odds ratio of an arm with no events. Or it has a finite limit, as does a risk
    difference, but its interval no longer excludes its entry of `null_values` once the separated rows take
    the least extreme predictor among the posterior draws.
    """
    if separation is None:
        return [np.zeros(array.shape[1], bool) for array in draws]
    margins = np.hstack([values.coefficients, *values.family]) @ separation.margin
    first_draw = values.select_draws([0, 0])
    with np.errstate(all="ignore"):
        limits = evaluate(_translate_draws(first_draw, separation, np.array([_NEAR_DISTANCE, _FAR_DISTANCE])))
        least_extreme = evaluate(_translate_draws(values, separation, margins.min() - margins))
        return [
            (_is_divergent(*limit) & (np.ptp(original, axis=0) > 0))
            | (_excludes_null(original, null_value, level) & ~_excludes_null(translated, null_value, level))
            for original, limit, translated, null_value in zip(
                draws, limits, least_extreme, null_values, strict=True
            )
        ]


def _is_divergent(near: FloatArray, far: FloatArray) -> BoolArray:
    """Return where `near` and `far` differ by `_LIMIT_TOLERANCE`, relatively, or `far` is 0, infinite or NaN."""
    return ~(np.abs(near - far) < _LIMIT_TOLERANCE * np.abs(far))


def _excludes_null(draws: FloatArray, null_value: float, level: float) -> BoolArray:
    lower, _, upper = np.quantile(draws, get_interval_probabilities(level), axis=0)
    return (lower > null_value) | (upper < null_value)


def _translate_draws(
    values: ParameterValues, separation: Separation, distances: FloatArray
) -> ParameterValues:
    """Move each draw by its entry of `distances` along the unbounded direction."""
    arrays = [values.coefficients, *values.family]
    translated = np.hstack(arrays) + distances[:, None] * separation.direction
    coefficients, *family = np.split(translated, np.cumsum([array.shape[1] for array in arrays])[:-1], axis=1)
    return replace(values, coefficients=coefficients, family=tuple(family))
