"""A derived result: its tidy table, its wide table for publication, its caption and its plot specification."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.posterior.summary import summarize_draws
from longwise.spec.quantities import DEFAULT_INTERVAL_LEVEL


def format_interval_level(level: float) -> str:
    return f"{100 * level:.10g}%"


def describe_intervals(level: float) -> str:
    return f"posterior medians with {format_interval_level(level)} intervals"


INTERVAL_DESCRIPTION = describe_intervals(DEFAULT_INTERVAL_LEVEL)
MAX_FINDINGS = 6  # A result with more has no sentences, and its table leads.
THRESHOLD_COLUMNS = ("threshold", "p_above_threshold", "p_below_threshold")
STATISTIC_COLUMNS = (
    *("estimate", "lower", "upper", "no_effect", "p_above", "p_below", "marked"),
    *("mean", "sd", "mcse", "ess_bulk", "ess_tail", "r_hat"),
)


@dataclass(frozen=True)
class PlotSpec:
    """The columns of the tidy table to plot. The value is `estimate`, with the interval from `lower` to `upper`."""

    kind: Literal["profile", "forest", "network", "heat map", "estimand", "tipping point", "survival"]
    x: str | None = None  # The horizontal axis of a profile plot, or the columns of a heat map.
    y: str | None = None  # The rows of a forest plot or a heat map.
    colour: str | None = None
    panel: str | None = None
    value_label: str = ""  # The label of the value axis.
    is_log_scale: bool = False  # True for ratios.
    reference: float | None = None  # The null value.
    level: float = DEFAULT_INTERVAL_LEVEL  # The probability of the intervals.


class Priority(IntEnum):
    """The report opens with the results that have the highest priority."""

    DATA_DESCRIPTION = -1  # Shown with the data, not with the results.
    SUPPORTING = 0
    PROFILE = 1
    COVARIATE_EFFECT = 2
    GROUP_COMPARISON = 3
    CROSS_LAG = 4
    ARM_COMPARISON = 5
    EVENT = 6
    REQUESTED = 7
    ESTIMAND = 8


@dataclass(frozen=True, eq=False)
class DerivedResult:
    name: str  # Valid as a file name.
    title: str
    caption: str
    table: pd.DataFrame  # One row per estimate.
    # Formatted text. The last index level is the row label, and earlier levels are headings or "".
    wide: pd.DataFrame
    plot: PlotSpec | None = None
    draws: FloatArray | None = None  # (chains, draws, rows of `table`), for a single quantity or covariance.
    priority: Priority = Priority.SUPPORTING
    findings: tuple[str, ...] = ()  # Sentences that state the main estimates.
    # The data's means beside a profile, with the columns `label`, `series`, `plot.x`, `mean` and `subjects`.
    observed_means: pd.DataFrame | None = None
    draw_stride: int = 1  # `draws` holds every `draw_stride`-th draw of each chain.

    def __repr__(self) -> str:
        wide = self.wide
        # When printed, a row without a heading would appear under the previous row's heading.
        if wide.index.nlevels > 1:
            keys = [sorted(key, key=lambda part: not part) for key in wide.index]
            wide = wide.set_axis(pd.MultiIndex.from_tuples(keys))
        return f"{self.title}\n{wide.to_string()}\n{self.caption}"


def compute_statistics(
    draws: FloatArray,
    no_effect: FloatArray | float = np.nan,
    *,
    has_moments: bool = True,
    level: float = DEFAULT_INTERVAL_LEVEL,
    threshold: float | None = None,
    imputation_count: int = 1,
) -> pd.DataFrame:
    """Summarise `draws`, of the shape (chains, draws, quantities), in `STATISTIC_COLUMNS`.

    `estimate` is the median, and `mcse` is its Monte Carlo standard error. `level` is the interval's
    probability, and a `threshold` adds `THRESHOLD_COLUMNS`.
    """
    pooled_draws = draws.reshape(-1, draws.shape[2])
    table = (
        summarize_draws(draws, level, imputation_count=imputation_count)
        .rename(columns={"median": "estimate"})
        .assign(no_effect=no_effect)
    )
    null_value = table["no_effect"].to_numpy()
    has_null_value = ~np.isnan(null_value) & table["estimate"].notna()
    table["p_above"] = np.where(has_null_value, (pooled_draws > null_value).mean(axis=0), np.nan)
    table["p_below"] = np.where(has_null_value, (pooled_draws < null_value).mean(axis=0), np.nan)
    table["marked"] = (table["lower"] > null_value) | (table["upper"] < null_value)
    ess = np.minimum(table["ess_bulk"], table["ess_tail"])
    if imputation_count > 1:  # The pooled ESS is limited by the variance between the imputations.
        ess = np.fmin(ess * imputation_count, (table["sd"] / table["mcse"]) ** 2).where(ess.notna())
    table["mcse"] = _estimate_median_mcse(pooled_draws, ess.to_numpy())
    if not has_moments:
        table[["mean", "sd"]] = np.nan
    if threshold is None:
        return table[list(STATISTIC_COLUMNS)]
    table["threshold"] = threshold
    for name, compare in (("p_above_threshold", np.greater), ("p_below_threshold", np.less)):
        table[name] = np.where(
            table["estimate"].notna(), compare(pooled_draws, threshold).mean(axis=0), np.nan
        )
    return table[[*STATISTIC_COLUMNS, *THRESHOLD_COLUMNS]]


def format_threshold_probabilities(table: pd.DataFrame) -> dict[str, list[str]]:
    """Return the formatted probabilities on each side of the threshold by column header, if `table` has one."""
    if "p_above_threshold" not in table:
        return {}
    threshold = table["threshold"].iloc[0]
    return {
        f"P({symbol} {threshold:.10g})": list(map(format_probability, table[name]))
        for symbol, name in (("<", "p_below_threshold"), (">", "p_above_threshold"))
    }


def format_probability(probability: float) -> str:
    if math.isnan(probability):
        return ""
    return "<0.001" if probability < 0.001 else ">0.999" if probability > 0.999 else f"{probability:.3f}"


def _estimate_median_mcse(pooled_draws: FloatArray, ess: FloatArray) -> FloatArray:
    """Return the median's Monte Carlo standard error.

    The proportion of draws below the true median has the sd 1 / (2 sqrt(ess)). The result is a quarter of the
    distance between the empirical quantiles two such sds either side of 0.5.
    """
    sorted_draws, last_index = np.sort(pooled_draws, axis=0), len(pooled_draws) - 1
    half_width = np.nan_to_num(0.5 / np.sqrt(ess)).clip(0, 0.25) * 2
    lower_index, upper_index = (
        np.rint((0.5 + sign * half_width) * last_index).astype(int)[None] for sign in (-1, 1)
    )
    with np.errstate(invalid="ignore"):
        width = (
            np.take_along_axis(sorted_draws, upper_index, 0)[0]
            - np.take_along_axis(sorted_draws, lower_index, 0)[0]
        )
    return np.where(np.isnan(ess), np.nan, width / 4)


def format_estimates(table: pd.DataFrame, *, show_marks: bool = True) -> list[str]:
    """Format each row as `1.04 (0.81, 1.33)`, with `*` if `show_marks` and the interval excludes the null value."""
    rows = table[["estimate", "lower", "upper", "marked"]].itertuples(index=False)
    return [_format_estimate(*numbers) + "*" * (show_marks and is_marked) for *numbers, is_marked in rows]


def describe_estimates(table: pd.DataFrame, level: float = DEFAULT_INTERVAL_LEVEL) -> list[str]:
    """Format each row for a sentence, as `1.04 (95% interval 0.81 to 1.33)`."""
    return [
        text.replace("(", f"({format_interval_level(level)} interval ").replace(", ", " to ")
        for text in format_estimates(table.assign(marked=False))
    ]


def _format_estimate(estimate: float, lower: float, upper: float) -> str:
    if math.isnan(estimate):
        return "not estimable"
    if lower == upper:
        return f"{estimate:.3g}"
    decimals = _count_decimals(lower, upper)
    estimate_text, lower_text, upper_text = (
        _format_number(value, decimals, lower * upper > 0) for value in (estimate, lower, upper)
    )
    return f"{estimate_text} ({lower_text}, {upper_text})"


def _count_decimals(lower: float, upper: float) -> int:
    """Return the decimals that show one significant digit of half the width, and two of the larger limit.

    The result is at least 2, except that it is 1 for a width of 20 or more.
    """
    width = upper - lower
    if not width > 0:
        return 2
    if width >= 20:
        return 1
    magnitude = max(abs(lower), abs(upper))
    return max(2, -math.floor(math.log10(width / 2)), 1 - math.floor(math.log10(magnitude)))


def format_mean(mean: float, lower: float, upper: float) -> str:
    """Format `mean` with the decimals of the interval from `lower` to `upper`."""
    return (
        "not estimable"
        if math.isnan(mean)
        else _format_number(mean, _count_decimals(lower, upper), excludes_zero=True)
    )


def _format_number(value: float, decimals: int, excludes_zero: bool) -> str:
    if value and (abs(value) >= 1e7 or (decimals > 7 and abs(value) < 1e-3)):
        return f"{value:.2e}"
    if excludes_zero and decimals > 1 and not round(value, decimals):
        return f"{value:.1g}"
    return f"{value:.2g}" if 0 < abs(value) < 0.05 and decimals == 1 else f"{value:z.{decimals}f}"


def pivot_texts(rows: Sequence[Sequence[str]], columns: Sequence[str], texts: Sequence[str]) -> pd.DataFrame:
    """Pivot `texts` into a table whose rows and columns are in order of first appearance.

    `rows` has one sequence of labels per index level. Each, like `columns`, has one entry per text.
    """
    levels = [labels for labels in rows if any(labels)] or [[""] * len(texts)]
    cells: dict[tuple[str, ...], dict[str, str]] = {}
    for key, column, text in zip(zip(*levels, strict=True), columns, texts, strict=True):
        while column in cells.get(key, ()):  # Disambiguate duplicate row labels.
            key = (*key[:-1], f"{key[-1]}'")
        cells.setdefault(key, {})[column] = text
    first_indices = {
        key[:depth]: i for i, key in reversed(list(enumerate(cells))) for depth in range(len(key) + 1)
    }
    keys = sorted(cells, key=lambda key: [first_indices[key[: depth + 1]] for depth in range(len(key))])
    index = pd.MultiIndex.from_tuples([_move_label_last(key) for key in keys], names=[None] * len(levels))
    return pd.DataFrame([cells[key] for key in keys], index, list(dict.fromkeys(columns))).fillna("")


def _move_label_last(key: tuple[str, ...]) -> tuple[str, ...]:
    """If the row label is empty, move the innermost heading of `key` to the last level."""
    nonempty_indices = [i for i, part in enumerate(key) if part]
    if key[-1] or not nonempty_indices:
        return key
    return (
        *key[: nonempty_indices[-1]],
        *[""] * (len(key) - nonempty_indices[-1] - 1),
        key[nonempty_indices[-1]],
    )
