"""The base class of families whose outcome is one of a list of categories."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from longwise import limits
from longwise.arrays import FloatArray, IntArray
from longwise.families.base import Family, drop_missing


@dataclass(frozen=True)
class CategoricalFamily(Family):
    """Outcomes are coded as the `scores` of their categories. `levels` is empty until set from a key or the data."""

    levels: tuple[str | float, ...] = ()
    stated_scores: tuple[float, ...] = ()  # from the key `scores`, or the codes of a file's value labels

    def apply_settings(self, settings: Mapping[str, Any]) -> Self:
        if "levels" not in settings:
            if "scores" in settings:
                raise ValueError("scores requires the key 'levels'")
            return self
        levels = settings["levels"]
        if not isinstance(levels, list | tuple) or not (
            all(isinstance(level, str) for level in levels)
            or all(type(level) in (int, float) and abs(level) < 2**53 for level in levels)
        ):
            raise ValueError('levels must list strings or numbers, lowest first, as in ["mild", "severe"]')
        if not 2 <= len(levels) <= limits.MAX_CATEGORIES or len(set(levels)) < len(levels):
            raise ValueError(f"levels must list from 2 to {limits.MAX_CATEGORIES} categories, each once")
        scores = settings.get("scores", ())
        if "scores" in settings and not (
            isinstance(scores, list | tuple)
            and len(scores) == len(levels)
            and all(type(score) in (int, float) and abs(score) < 2**53 for score in scores)
            and all(previous < current for previous, current in pairwise(scores))
        ):
            raise ValueError(f"scores must list {len(levels)} increasing numbers, one for each of levels")
        return replace(self, levels=tuple(levels), stated_scores=tuple(map(float, scores)))

    @property
    def labels(self) -> list[str]:
        return [level if isinstance(level, str) else f"{level:.15g}" for level in self.levels]

    @property
    def scores(self) -> FloatArray:
        """`stated_scores`; else the levels themselves if they are increasing numbers; else 1, 2, 3 and so on."""
        if self.stated_scores:
            return np.array(self.stated_scores)
        numeric_levels = np.array([level for level in self.levels if not isinstance(level, str)], float)
        return (
            numeric_levels
            if len(numeric_levels) and (np.diff(numeric_levels) > 0).all()
            else 1.0 + np.arange(len(self.levels))
        )

    def get_category_indices(self, y: FloatArray) -> IntArray:
        """Return the index in `levels` of each score in `y`."""
        return np.searchsorted(self.scores, y)

    def count_categories(self, y: FloatArray) -> FloatArray:
        """Return the number of values of `y` in each category, plus 0.5."""
        return np.bincount(self.get_category_indices(drop_missing(y)), minlength=len(self.levels)) + 0.5
