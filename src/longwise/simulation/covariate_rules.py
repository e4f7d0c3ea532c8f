"""Rules that draw the covariates of simulated units."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from longwise.errors import ModelError, format_suggestion

# The input frame has a row for each listed unit, with its visit's columns, its type, and its 1-based number
# within the visit. The result is the covariates: a frame, or a mapping from names to columns.
type UnitRule = Callable[[pd.DataFrame, np.random.Generator], Any]

_RULE_KEYS = ("shares", "first")


@dataclass(frozen=True)
class CategoricalDistribution:
    """A distribution over `values`, with the given `probabilities`."""

    values: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def from_weights(cls, spec: Any, location: str) -> CategoricalDistribution:
        """Parse `spec`: a mapping from values to weights, or the success probability of a Bernoulli variable."""
        weights: Any = {0: 1 - float(spec), 1: spec} if isinstance(spec, Real) else spec
        is_valid = isinstance(weights, Mapping) and all(
            isinstance(weight, Real) and 0 <= float(weight) < np.inf for weight in weights.values()
        )
        if not is_valid or not sum(weights.values()):
            raise ModelError(
                f"{location} must be a probability between 0 and 1, or each value's weight, as in {{ a = 3, b = 1 }}."
            )
        values = pd.Series(list(weights))
        with suppress(ValueError, TypeError):  # TOML keys are strings, even numeric ones
            values = pd.to_numeric(values)
        weight_array = np.array(list(weights.values()), dtype=float)
        return cls(values.to_numpy(), weight_array / weight_array.sum())

    def draw_values(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.choice(self.values, count, p=self.probabilities)


def parse_unit_rule(name: str, spec: Mapping[str, Any]) -> UnitRule:
    """Parse `{"shares": {COLUMN: WEIGHTS}, "first": {COLUMN: WEIGHTS}}`. `first` applies to unit 1 of each row."""
    for key, columns in spec.items():
        if key not in _RULE_KEYS or not isinstance(columns, Mapping):
            raise ModelError(
                f"units.{name}.{key}: a rule has 'shares' and may have 'first', each a table by column."
                f"{format_suggestion(key, _RULE_KEYS) if key not in _RULE_KEYS else ''}"
            )
    distributions, first_distributions = (
        {
            column: CategoricalDistribution.from_weights(weights, f"units.{name}.{key}.{column}")
            for column, weights in spec.get(key, {}).items()
        }
        for key in _RULE_KEYS
    )
    if missing_columns := first_distributions.keys() - distributions.keys():
        raise ModelError(
            f"units.{name}.shares: give the shares of '{min(missing_columns)}' for units after the first."
        )

    def draw_covariates(units: pd.DataFrame, rng: np.random.Generator) -> dict[str, np.ndarray]:
        covariates = {
            column: distribution.draw_values(rng, len(units))
            for column, distribution in distributions.items()
        }
        for column, distribution in first_distributions.items():
            covariates[column] = np.where(
                units[name] == 1, distribution.draw_values(rng, len(units)), covariates[column]
            )
        return covariates

    return draw_covariates
