"""How a column enters the formulas: through a trend, through periodic terms, or both."""

import math
from fractions import Fraction
from typing import NamedTuple

from longwise.design.design import Design
from longwise.formula.periods import iterate_periods

_MAX_PERIOD_DENOMINATOR = 1_000


class Periodicity(NamedTuple):
    has_trend: bool  # Whether some term is not periodic in the column.
    period: (
        float | None
    )  # The common period of the periodic terms: None if there are none, NaN if it is unknown.


def find_periodicity(design: Design, column: str) -> Periodicity:
    periods = {
        period
        for equation in design.encoder.equations.values()
        for node in equation.iterate_variables()
        for period in iterate_periods(node, column)
    }
    return Periodicity(math.inf in periods, _compute_common_period(list(periods - {math.inf})))


def _compute_common_period(periods: list[float]) -> float | None:
    if not periods:
        return None
    if any(map(math.isnan, periods)):
        return math.nan
    longest = max(periods)
    ratios = (Fraction(period / longest).limit_denominator(_MAX_PERIOD_DENOMINATOR) for period in periods)
    return float(f"{longest * math.lcm(*(ratio.numerator or 1 for ratio in ratios)):.12g}")
