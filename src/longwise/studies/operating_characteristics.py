"""Summarises a power study's trials: power, type I error, expected size, and the estimator's properties."""

import numpy as np
import pandas as pd

from longwise.studies.decisions import DecisionRule
from longwise.studies.plan import ALL_KEYWORD
from longwise.studies.study import compute_means_with_mcse, count_statuses, format_with_mcse
from longwise.studies.trial import TrialSize

TARGET_POWER = 0.8
DECISION_COLUMNS = ["look", "recruited", "probability", "success"]
# By column of the summary: its printed header, and its factor.
_PRINTED_COLUMNS = {
    "power": ("power %", 100),
    "type_1_error": ("type I error %", 100),
    "expected_subjects": ("expected size", 1),
    "expected_subjects_null": ("size if null", 1),
    "dropout": ("dropout %", 100),
    "events": ("events", 1),
    "bias": ("bias", 1),
    "coverage": ("coverage %", 100),
    "width": ("width", 1),
}


def compute_operating_characteristics(
    replicates: pd.DataFrame, no_effect: float, rule: DecisionRule | None
) -> dict[str, float]:
    """Return one design's row of the summary. `replicates` includes those of the null hypothesis, if any."""
    if rule:
        is_success = replicates["success"] == 1
        has_wrong_sign = is_success & (rule.sign * (replicates["truth"] - rule.threshold) < 0)
    else:
        is_above, is_below = replicates["lower"] > no_effect, replicates["upper"] < no_effect
        is_success = is_above | is_below
        has_wrong_sign = (is_above & (replicates["truth"] < no_effect)) | (
            is_below & (replicates["truth"] > no_effect)
        )
    is_null = replicates.get("hypothesis", pd.Series("", replicates.index)) == "null"
    has_estimate = replicates["status"] != "failed"
    fits, null_fits = replicates[has_estimate & ~is_null], replicates[has_estimate & is_null]
    row = {"truth": fits["truth"].mean(), **_estimate_proportion("power", is_success[~is_null])}
    if is_null.any():
        row |= {"truth_null": null_fits["truth"].mean()}
        row |= _estimate_proportion("type_1_error", is_success[is_null])
    if rule and len(rule.looks) > 1:
        for suffix, trials in ("", fits), ("_null", null_fits):
            is_early = trials["look"] < len(rule.looks)
            row |= compute_means_with_mcse(**{f"expected_subjects{suffix}": trials["recruited"]})
            row |= _estimate_proportion(f"early_efficacy{suffix}", is_early & (trials["success"] == 1))
            row |= _estimate_proportion(f"early_futility{suffix}", is_early & (trials["success"] == 0))
    row |= compute_means_with_mcse(**{name: fits[name] for name in ("dropout", "events") if name in fits})
    return row | {
        **_estimate_proportion("wrong_sign", has_wrong_sign[~is_null]),
        **compute_means_with_mcse(bias=fits["median"] - fits["truth"]),
        **_estimate_proportion("coverage", fits["truth"].between(fits["lower"], fits["upper"])),
        **compute_means_with_mcse(width=fits["upper"] - fits["lower"]),
        **count_statuses(replicates),
    }


def _estimate_proportion(name: str, events: pd.Series) -> dict[str, float]:
    """Return the proportion and its Agresti-Coull standard error, which unlike Wald's is not 0 at 100%."""
    adjusted_count = len(events) + 4
    adjusted_proportion = (events.sum() + 2) / adjusted_count
    mcse = (
        np.sqrt(adjusted_proportion * (1 - adjusted_proportion) / adjusted_count) if len(events) else np.nan
    )
    return {name: events.mean(), f"{name}_mcse": mcse}


def format_summary(summary: pd.DataFrame) -> pd.DataFrame:
    size_columns = [name for name in TrialSize._fields if (summary[name] != ALL_KEYWORD).any()]
    return summary[size_columns].assign(
        truth=summary["truth"].map("{:.4g}".format),
        **{
            header: format_with_mcse(summary, column, factor)
            for column, (header, factor) in _PRINTED_COLUMNS.items()
            if column in summary
        },
        **summary[["fits", "unconverged", "failed"]],
    )


def split_printed_columns(formatted_summary: pd.DataFrame) -> tuple[list[str], ...]:
    """Put the estimator's properties in a second table, if the first has more than the truth and the power."""
    columns = list(formatted_summary)
    size_columns, split_index = columns[: columns.index("truth")], columns.index("bias")
    if split_index <= len(size_columns) + 2:
        return (columns,)
    return columns[:split_index], size_columns + columns[split_index:]


def format_method_notes(rule: DecisionRule | None) -> list[str]:
    estimates = "Bias is the posterior median's, and width the interval's. Monte Carlo standard errors are in brackets."
    if rule is None:
        definition = "Power is the proportion of trials whose 95% interval excludes no effect."
        return [f"{definition} A failed fit counts as finding none.", estimates]
    return [
        "Power is the proportion of trials that succeed. A failed fit counts as no success.",
        *rule.describe_looks(),
        *["Estimates are from the look at which each trial stopped."] * (len(rule.looks) > 1),
        estimates,
    ]


def format_sample_sizes(summary: pd.DataFrame) -> list[str]:
    lines = []
    for design, design_rows in summary.groupby(["visits", "listed"], sort=False):
        size_labels = [
            f"{value} {name}"
            for name, value in zip(TrialSize._fields[1:], design, strict=True)
            if value != ALL_KEYWORD
        ]
        sufficient_sizes = design_rows.loc[design_rows["power"] >= TARGET_POWER, "subjects"]
        conclusion = (
            f"first reached at {sufficient_sizes.min():,} subjects"
            if len(sufficient_sizes)
            else "not reached on this grid"
        )
        qualifier = f" with {' and '.join(size_labels)}" if size_labels else ""
        lines.append(f"Power of {TARGET_POWER:.0%}{qualifier} is {conclusion}.")
    return lines
