"""The families to suggest when a family fails a predictive check, and the bounds that data suggest."""

from typing import Literal

import numpy as np

from longwise.arrays import FloatArray
from longwise.families import FAMILIES, Family

type MisfitKind = Literal[
    "overdispersion", "excess zeros", "zero deficit", "right skew", "left skew", "heavy tails"
]

_ALTERNATIVES: dict[str, dict[MisfitKind, str]] = {
    "poisson": {
        "overdispersion": "negative_binomial",
        "excess zeros": "zero_inflated_poisson",
        "zero deficit": "hurdle_poisson",
    },
    "negative_binomial": {
        "excess zeros": "zero_inflated_negative_binomial",
        "zero deficit": "hurdle_negative_binomial",
    },
    "zero_inflated_poisson": {
        "overdispersion": "zero_inflated_negative_binomial",
        "zero deficit": "hurdle_poisson",
    },
    "zero_inflated_negative_binomial": {"zero deficit": "hurdle_negative_binomial"},
    "hurdle_poisson": {"overdispersion": "hurdle_negative_binomial"},
    "binomial": {"overdispersion": "beta_binomial"},
    "gaussian": {"heavy tails": "student_t"},
    "gamma": {"right skew": "log_normal", "left skew": "gaussian"},
    "log_normal": {"left skew": "gamma"},
}
_SCALE_MAXIMA = (1, 10, 100)  # of proportions and of the usual sliders, which start at 0
_MIN_CEILING_PROPORTION = 0.02


def get_alternative_family(family: Family, misfit: MisfitKind) -> Family | None:
    return FAMILIES.get(_ALTERNATIVES.get(family.name, {}).get(misfit, ""))


def infer_scale_maximum(y: FloatArray) -> int | None:
    """Return 1, 10 or 100 if the observed values `y` span the scale from 0 to it, or have a ceiling there."""
    for maximum in _SCALE_MAXIMA:
        if y.min() >= 0 and y.max() <= maximum:
            is_spanned = y.min() <= 0.1 * maximum and y.max() >= 0.9 * maximum
            has_ceiling = np.count_nonzero(y == maximum) >= max(_MIN_CEILING_PROPORTION * len(y), 3)
            return maximum if is_spanned or has_ceiling else None
    return None


def select_bounded_family(y: FloatArray, maximum: float) -> str:
    """Return the name of the family for values `y` from 0 to `maximum`. Rounded values can equal a bound."""
    return "beta" if (y % 1).any() and not np.isin(y, (0, maximum)).any() else "ordered_beta"
