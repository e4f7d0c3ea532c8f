"""Censored outcomes in predictive checks.

A flag gives no censoring limit for the other rows, so it cannot be applied to a replicate. Flags that are
equivalent to one limit are converted to it. Other censored values are imputed at each posterior draw, and the
completed data are compared with uncensored replicates (Gelman et al., 2005, Biometrics 61, 74-85).
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.families.base import DataColumns
from longwise.families.bounded import CENSORING_CODES, CENSORING_FLAG_KEYS
from longwise.model.structure import Response


def has_censoring_flags(response: Response) -> bool:
    return not response.data.keys().isdisjoint(CENSORING_FLAG_KEYS)


def _get_censoring_masks(y: FloatArray, data: DataColumns) -> tuple[BoolArray, BoolArray, BoolArray]:
    """Return the masks of the left-, right- and interval-censored observations."""
    code, is_observed = data.get("censored", 0.0), ~np.isnan(y)
    is_left, is_right = (
        is_observed
        & (is_beyond_limit | (code == CENSORING_CODES[side]) | (data.get(f"{side}_censored", 0.0) == 1))
        for side, is_beyond_limit in (
            ("left", y <= data.get("censor_below", -np.inf)),
            ("right", y >= data.get("censor_above", np.inf)),
        )
    )
    return is_left, is_right, is_observed & (code == CENSORING_CODES["interval"])


def convert_flags_to_limits(response: Response) -> Response:
    """Return `response` with constant limits instead of flags, if they censor the same rows at the same values."""
    if not has_censoring_flags(response):
        return response
    y = response.y
    is_left, is_right, is_interval = _get_censoring_masks(y, response.data)
    limits = {
        "censor_below": np.full_like(y, y[is_left].min() if is_left.any() else -np.inf),
        "censor_above": np.full_like(y, y[is_right].max() if is_right.any() else np.inf),
    }
    is_equivalent = (
        not is_interval.any()
        and response.data.keys().isdisjoint(limits)
        and np.array_equal(is_left, y <= limits["censor_below"])
        and np.array_equal(is_right, y >= limits["censor_above"])
    )
    data = {key: column for key, column in response.data.items() if key not in CENSORING_FLAG_KEYS}
    return replace(response, data=data | limits) if is_equivalent else response


def impute_censored(
    response: Response,
    y: FloatArray,
    eta: Sequence[FloatArray],
    parameters: Sequence[FloatArray],
    data: DataColumns,
    rng: np.random.Generator,
) -> FloatArray:
    """Expand `y` from (entries,) to (draws, entries), drawing each censored value within its censoring interval."""
    completed = np.tile(y, (len(eta[0]), 1))
    is_left, is_right, is_interval = _get_censoring_masks(y, data)
    indices = np.flatnonzero(is_left | is_right | is_interval)
    if len(indices):
        bound = response.family.apply_censoring(y, data)
        lower = np.where(is_right | is_interval, bound, -np.inf)
        upper = np.where(is_left, bound, np.where(is_interval, data.get("censored_to", np.inf), np.inf))
        truncated_data = dict(data) | {
            "truncate_below": np.maximum(lower, data.get("truncate_below", -np.inf)),
            "truncate_above": np.minimum(upper, data.get("truncate_above", np.inf)),
        }
        completed[:, indices] = response.family.draw_samples(
            rng,
            [predictor[:, indices] for predictor in eta],
            parameters,
            {key: column[indices] for key, column in truncated_data.items()},
        )
    return completed
