"""Whether an observation's likelihood tends to 0 as a linear predictor goes to minus or plus infinity.

If it does so on one side only, it is monotone in that predictor: a count of 0 is most likely at a log rate of
minus infinity. Ordinal outcomes are not covered, since their likelihood also depends on the cutpoints.
"""

from typing import NamedTuple

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.families.base import DataColumns, Family
from longwise.families.bounded import get_censoring_masks
from longwise.families.categorical import CategoricalFamily
from longwise.families.nominal import NominalFamily


class PredictorBounds(NamedTuple):
    """For each observation, whether it bounds the predictor from below and from above."""

    below: BoolArray
    above: BoolArray


def get_predictor_bounds(family: Family, y: FloatArray, data: DataColumns) -> list[PredictorBounds]:
    """Return the bounds for each of `family.predictors`. An observation whose `y` is NaN bounds nothing."""
    is_observed = ~np.isnan(y)
    if isinstance(family, NominalFamily):
        return [PredictorBounds(y == score, is_observed & (y != score)) for score in family.scores[1:]]
    bounds = (_get_continuous_bounds if family.support == "continuous" else _get_count_bounds)(
        family, y, data
    )
    return bounds + [PredictorBounds(is_observed, is_observed)] * (len(family.predictors) - len(bounds))


def _get_continuous_bounds(family: Family, y: FloatArray, data: DataColumns) -> list[PredictorBounds]:
    if family.has_zero_part:
        return [PredictorBounds(y > 0, y > 0), PredictorBounds(y == 0, y > 0)]
    if family.point_masses:
        lower, upper = family.point_masses
        return [PredictorBounds(y > lower, y < upper)]
    is_left_censored, is_right_censored, _ = get_censoring_masks(y, data)
    return [PredictorBounds(~np.isnan(y) & ~is_left_censored, ~np.isnan(y) & ~is_right_censored)]


def _get_count_bounds(family: Family, y: FloatArray, data: DataColumns) -> list[PredictorBounds]:
    is_left_censored, is_right_censored, is_interval = get_censoring_masks(y, data)
    minimum = np.maximum(data.get("truncate_below", 0.0), 0)
    maximum = np.minimum(
        data.get("truncate_above", np.inf), data.get("trials", 1.0 if family.support == "binary" else np.inf)
    )
    # The true count lies from `min_count` to `max_count`, which differ only under censoring.
    min_count = np.where(is_left_censored, minimum, family.apply_censoring(y, data))
    max_count = np.where(is_right_censored, maximum, family.apply_censoring(y, data))
    max_count = np.where(is_interval, data.get("censored_to", np.inf), max_count)
    mean_bounds = PredictorBounds(min_count > minimum, max_count < maximum)
    if family.is_hurdle:
        mean_bounds = PredictorBounds(min_count > np.maximum(minimum, 1), mean_bounds.above & (max_count > 0))
    return [mean_bounds, PredictorBounds(min_count <= 0, min_count > 0)][: 1 + family.has_zero_part]


def describe_observations(
    family: Family, predictor_index: int, y: FloatArray, data: DataColumns
) -> np.ndarray:
    """Return, for each observation, the description of a level that has only observations of that kind."""
    if isinstance(family, NominalFamily):
        label = family.labels[predictor_index + 1]
        is_category = y == family.scores[predictor_index + 1]
        return np.where(
            is_category, f"only the category {label}", f"no values in the category {label}"
        ).astype(object)
    if isinstance(family, CategoricalFamily):
        texts = np.array([f"only the category {label}" for label in family.labels], object)
        return texts[family.get_category_indices(np.where(np.isnan(y), family.scores[0], y))]
    if family.point_masses and not family.has_zero_part:
        is_lower = y == family.point_masses[0]
        return np.where(is_lower, "only the lower bound", "only the upper bound").astype(object)
    positive_text = (
        "no zeros"
        if predictor_index
        else "only events"
        if family.has_probability_link
        else "only the extreme count"
    )
    patterns = np.array(["no events", positive_text, "only censored values"], object)
    is_censored = family.is_censored(y, data) & (predictor_index == 0)
    return patterns[np.where(is_censored, 2, np.nan_to_num(y) != 0)]
