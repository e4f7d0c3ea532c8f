"""Selects the family of a draft model from the outcome's name and values."""

import re
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.design.roles.names import split_words
from longwise.families.alternatives import infer_scale_maximum, select_bounded_family

_COUNT_WORDS = {"count", "counts", "n", "num", "number"}
_COUNTED_NOUNS = re.compile(
    r"(?:event|episode|seizure|partner|visit|drink|cigarette|attack|admission|fall|error|act|case|death|lesion)(s?)"
)
_RATING_WORDS = re.compile(
    r"(?:likert|item|rating|slider|vas|nrs|percent|pct|mood|pain|agreement|affect|happy|happiness|sad|sadness"
    r"|stress|stressed|anxious|angry|anger|lonely|tired|craving|urge|satisfaction|severity|intensity)s?"
)
_MAX_RATING, _MAX_SLIDER = 10, 100
# An overdispersed count with this 90th percentile would exceed `_MAX_SLIDER`.
_MIN_SLIDER_PERCENTILE = 35
_MAX_POISSON_DISPERSION = 1.5


def select_family_keys(name: str, values: pd.Series, subjects: pd.Series) -> dict[str, Any]:
    """Return the key `family`, with `bounds` if it needs them, for the outcome column `name`.

    Small integers are a count only if `name` says so: an ordinal model fits a count, but a Poisson model does not
    fit a rating. Integers far from 0, such as weights in grams, are taken as continuous.
    """
    y, words = values.dropna().to_numpy(float), split_words(name)
    if np.isin(y, (0, 1)).all():
        return {"family": "bernoulli"}
    is_integer, is_rating_name = not (y % 1).any(), any(map(_RATING_WORDS.fullmatch, words))
    if not (is_integer and _is_count_name(words, is_rating_name=is_rating_name)):
        if is_integer and np.abs(y).max() <= _MAX_RATING:
            return {"family": "ordinal"}
        if maximum := _infer_slider_maximum(y, is_rating_name=is_rating_name):
            return {"family": select_bounded_family(y, maximum), "bounds": [0, maximum]}
        if is_rating_name:
            return {"family": "gaussian"}
    if not is_integer or y.min() not in (0, 1):
        return {"family": "gaussian"}
    return {"family": "negative_binomial" if _is_overdispersed(values, subjects) else "poisson"}


def _is_count_name(words: list[str], *, is_rating_name: bool) -> bool:
    """`drinks_today` and `pain_episodes` are counts, and `partner_support` and `drinks_craving` are not."""
    nouns = [_COUNTED_NOUNS.fullmatch(word) for word in words]
    has_plural_noun = any(noun and noun[1] for noun in nouns)
    return any(nouns[-1:]) or not _COUNT_WORDS.isdisjoint(words) or (has_plural_noun and not is_rating_name)


def _infer_slider_maximum(y: FloatArray, *, is_rating_name: bool) -> int | None:
    """Without evidence from the name, a measurement that merely ends near 10 or 100 is not a slider."""
    if y.min() < 0 or y.max() > _MAX_SLIDER:
        return None
    if is_rating_name:
        return next(maximum for maximum in (1, 10, 100) if y.max() <= maximum)
    if y.min() <= 1 and not (y % 1).any() and np.quantile(y, 0.9) >= _MIN_SLIDER_PERCENTILE:
        return _MAX_SLIDER
    maximum = infer_scale_maximum(y)
    return maximum if maximum == 1 or y.max() == maximum or y.min() == 0 else None


def _is_overdispersed(counts: pd.Series, subjects: pd.Series) -> bool:
    """Compare the Pearson statistic around each subject's mean with its degrees of freedom."""
    moments = (
        counts.groupby(subjects, observed=True).agg(["mean", "var", "count"]).query("mean > 0 and count > 1")
    )
    degrees_of_freedom = moments["count"] - 1
    pearson_statistic = (degrees_of_freedom * moments["var"] / moments["mean"]).sum()
    return bool(pearson_statistic > _MAX_POISSON_DISPERSION * degrees_of_freedom.sum())
