"""Totals over units. A total minus its observed counts is a remainder: the sum of the latent counts."""

from collections.abc import Sequence

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding.scope import format_count
from longwise.design.outcomes import OutcomeData
from longwise.design.units import UnitScope, check_integer_counts
from longwise.errors import DataError


def assign_remainders(outcomes: Sequence[OutcomeData], warnings: list[str]) -> FloatArray:
    """Set each outcome's `remainder` and `remainder_count`, and return the remainders."""
    remainders: FloatArray = np.empty(0)
    contradictions: list[str] = []
    for outcome in outcomes:
        scope, total = outcome.scope, outcome.equation.spec.total
        if total is None or not isinstance(scope, UnitScope):
            continue
        masks_by_column = {
            column: scope.type == scope.types.index(unit_type)
            for unit_type, column in _list_type_columns(total)
        }
        for column in outcome.equation.total_columns:
            is_covered = masks_by_column.get(column, np.ones(len(scope), bool))
            row_remainders = _compute_remainders(outcome, scope, column, is_covered, warnings, contradictions)
            remainders = np.append(
                remainders,
                _assign_remainder_indices(
                    outcome, column, is_covered, row_remainders, len(remainders), warnings
                ),
            )
    if contradictions:
        raise DataError(
            f"{format_count(len(contradictions), 'total')} cannot be the sum over that visit's units. Correct "
            "the data, or "
            'add contradictory_totals = "missing" at the top of the model to treat such totals as missing.\n'
            + "\n".join(contradictions)
        )
    return remainders


def _list_type_columns(total: str | dict[str, str]) -> list[tuple[str, str]]:
    return [] if isinstance(total, str) else list(total.items())


def _compute_remainders(
    outcome: OutcomeData,
    scope: UnitScope,
    column: str,
    is_covered: BoolArray,
    warnings: list[str],
    contradictions: list[str],
) -> FloatArray:
    """Return, for each row of the main table, its total minus its observed counts; NaN if the total is unusable."""
    main, is_observed = scope.main, ~np.isnan(outcome.y)
    total = main.read_numbers(column)
    check_integer_counts(main, column, total)
    listed_sum = np.bincount(
        scope.row[is_covered & is_observed], outcome.y[is_covered & is_observed], len(main)
    )
    has_latent = _mark_rows(scope.row[is_covered & ~is_observed], len(main))
    row_remainders = np.where(scope.is_count_missing, np.nan, total - listed_sum)
    is_contradictory = (row_remainders < 0) | ((row_remainders > 0) & ~has_latent)
    if missing_count := np.count_nonzero(np.isnan(total) & has_latent & ~scope.is_count_missing):
        warnings.append(
            f"{column}: missing in {format_count(missing_count, 'row')}, whose latent counts are unconstrained."
        )
    if main.model.contradictory_totals == "refuse":
        contradictions += (
            f"  {main.table.format_location(row)} ({main.format_row_id(row, scope.keys.within)}): "
            f"{column} is {total[row]:.0f}, but the listed {outcome.equation.name} add up to {listed_sum[row]:.0f}"
            + " and no unit is unlisted"
            * bool(row_remainders[row] > 0)
            for row in np.flatnonzero(is_contradictory).tolist()
        )
    elif is_contradictory.any():
        warnings.append(
            f"{column}: treated as missing in {format_count(is_contradictory.sum(), 'row')}, where the listed units "
            "contradict it."
        )
    return np.where(is_contradictory, np.nan, row_remainders)


def _assign_remainder_indices(
    outcome: OutcomeData,
    column: str,
    is_covered: BoolArray,
    row_remainders: FloatArray,
    first_index: int,
    warnings: list[str],
) -> FloatArray:
    """Index the usable remainders from `first_index`, set them on `outcome`, and return their values."""
    row, is_latent = outcome.scope.row, is_covered & np.isnan(outcome.y)
    outcome.remainder_count[is_latent] = row_remainders[row[is_latent]]
    has_remainder = _mark_rows(row[is_latent], len(row_remainders)) & ~np.isnan(row_remainders)
    has_excluded_unit = has_remainder & _mark_rows(row[is_latent & ~outcome.is_included], len(row_remainders))
    if has_excluded_unit.any():
        warnings.append(
            f"{column}: not used in {format_count(has_excluded_unit.sum(), 'row')}, where a unit whose count is unobserved "
            "has a missing covariate."
        )
    is_usable = has_remainder & ~has_excluded_unit
    is_member = is_latent & is_usable[row]
    outcome.remainder[is_member] = first_index + (np.cumsum(is_usable) - 1)[row[is_member]]
    return row_remainders[is_usable]


def _mark_rows(rows: IntArray, row_count: int) -> BoolArray:
    return np.bincount(rows, minlength=row_count) > 0
