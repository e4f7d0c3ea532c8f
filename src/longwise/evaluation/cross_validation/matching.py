"""Identifies the subjects of a comparison, and checks that every fit scores the same rows and values."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.design.encoding.scope import Scope, format_count
from longwise.errors import DataError, ModelError
from longwise.evaluation.cross_validation.outcomes import ScoredOutcome
from longwise.families.base import get_weights
from longwise.model.structure import MAIN
from longwise.posterior.result import Posterior

_RELATIVE_TOLERANCE = 1e-10  # the rounding of a group's mean depends on the order of its rows


def match_subjects(
    fits: Mapping[str, Posterior], id_columns: tuple[str, ...]
) -> tuple[pd.DataFrame, dict[str, IntArray]]:
    """Return each subject's ids, and for each fit the subject index of each row.

    `id_columns` defaults to the fits' subject. If they have none, each row is a subject.
    """
    candidates = {fit.design.roles.subject for fit in fits.values()} - {()}
    if not id_columns and len(candidates) > 1:
        names = " and ".join(sorted(":".join(candidate) for candidate in candidates))
        raise ModelError(
            f"The models' subjects differ ({names}). Name the column to leave out by, as subject."
        )
    id_columns = id_columns or next(iter(candidates), ())
    if not id_columns and any("subject" in fit.design.roles.evidence for fit in fits.values()):
        raise ModelError("The models' groups are crossed. Name the column to leave out by, as subject.")
    scopes = {name: Scope(fit.prepared_model.tables[MAIN], fit.model) for name, fit in fits.items()}
    with_ids = [name for name, scope in scopes.items() if all(map(scope.has_column, id_columns))]
    if not with_ids:
        raise ModelError(
            f'No fit has kept the column {":".join(id_columns)}. Put subject = "{id_columns[0]}" in a model.'
        )
    reference = with_ids[0]
    labels, reference_index = _index_subjects(scopes[reference], id_columns)
    subject_indices = {}
    for name, scope in scopes.items():
        # A stored fit contains only the columns that it used. A fit without the ids must have the same row order.
        subject_indices[name] = reference_index
        if id_columns and name in with_ids:
            other_labels, subject_indices[name] = _index_subjects(scope, id_columns)
            if not other_labels.equals(labels):
                raise _make_mismatch_error(fits, name, reference, "subjects")
        elif len(scope) != len(reference_index):
            raise _make_mismatch_error(fits, name, reference, "numbers of rows")
    return labels, subject_indices


def find_scored_subjects(design: Design, outcomes: list[ScoredOutcome], subject_index: IntArray) -> IntArray:
    """Return the indices of the subjects that contribute to the likelihood. `subject_index` has each row's subject."""
    indices = [subject_index[event.rows] for event in design.events]
    for outcome in outcomes:
        response = outcome.response
        is_scored = ~np.isnan(response.y) | (response.remainder >= 0) | (response.constraint_index >= 0)
        indices.append(outcome.subject_index[is_scored])
    return np.unique(np.concatenate(indices))


def _index_subjects(scope: Scope, id_columns: tuple[str, ...]) -> tuple[pd.DataFrame, IntArray]:
    if not id_columns:
        return pd.DataFrame({"row": np.arange(len(scope)) + 1}), np.arange(len(scope))
    subject_index, first_rows = scope.factorize_ids(id_columns)
    return pd.DataFrame(
        {name: scope.read_ids(name).to_numpy()[first_rows] for name in id_columns}
    ), subject_index


def require_same_data(fits: Mapping[str, Posterior], outcomes: Mapping[str, list[ScoredOutcome]]) -> None:
    """Raise unless all fits score the same values, for the same subjects at the same times, in any order."""
    designs = [fit.design for fit in fits.values()]
    time_columns = sorted(
        name
        for name in {design.roles.time for design in designs if design.roles.time}
        if all(name in records.frame for design in designs for records in design.records.values())
    )
    reference, *others = fits
    expected = _tabulate_values(fits[reference].design, outcomes[reference], time_columns)
    for name in others:
        actual = _tabulate_values(fits[name].design, outcomes[name], time_columns)
        if difference := _find_difference(expected, actual):
            for fit_name in name, reference:
                _require_invertible(fit_name, outcomes[fit_name])
            raise _make_mismatch_error(fits, name, reference, difference)


def require_same_events(fits: Mapping[str, Posterior], subject_indices: Mapping[str, IntArray]) -> None:
    """Raise unless all fits have the same at-risk intervals and events. The events' names and order may differ."""
    reference, *others = fits
    expected = _tabulate_events(fits[reference].design, subject_indices[reference])
    for name in others:
        actual = _tabulate_events(fits[name].design, subject_indices[name])
        if len(actual) != len(expected) or not all(
            first.shape == second.shape and np.allclose(first, second, rtol=_RELATIVE_TOLERANCE, atol=0)
            for first, second in zip(actual, expected, strict=True)
        ):
            raise DataError(
                f"{name} and {reference} are not fits of the same data, so their scores cannot be compared: their "
                f"events or times at risk differ ({_describe_events(fits[name].design)}, against "
                f"{_describe_events(fits[reference].design)}). Give each the same events, for the same subjects. "
                "To test an association, keep the event in both and remove only that term."
            )


def _tabulate_events(design: Design, subject_index: IntArray) -> list[FloatArray]:
    """Return a (fields, intervals) array for each event. Neither order depends on that of the rows or the events."""
    tables = []
    for event in design.events:
        table = np.array(
            [subject_index[event.rows], event.stop, event.start, event.count, event.is_interval_censored]
        )
        tables.append(table[:, np.lexsort(table[::-1])])
    return sorted(tables, key=lambda table: table[[3, 0, 1]].tolist())


def _describe_events(design: Design) -> str:
    descriptions = (
        f"{format_count(int(event.count.sum()), 'event')} of {event.name} in a time at risk of "
        f"{(event.stop - event.start).sum():,.6g}"
        for event in design.events
    )
    return ", ".join(descriptions) or "no event"


def _require_invertible(fit_name: str, outcomes: list[ScoredOutcome]) -> None:
    for outcome in outcomes:
        if outcome.noninvertible_reason:
            raise ModelError(
                f"{fit_name}: {outcome.response.outcome} is not a smooth one-to-one transformation of "
                f"{outcome.column}, because {outcome.noninvertible_reason}. No Jacobian puts its score on the scale of "
                "the other fits. Compare it only with fits that have the same left side."
            )


def _tabulate_values(design: Design, outcomes: list[ScoredOutcome], time_columns: list[str]) -> pd.DataFrame:
    """Return a sorted row for each scored value and each total's remainder."""
    if not outcomes:
        return pd.DataFrame(columns=["column", "value", "weight", "trials", "log_jacobian"], dtype=float)
    frames = []
    for outcome in outcomes:
        response = outcome.response
        records = design.records[response.table].frame.iloc[response.records]
        keys = {"column": outcome.column.casefold(), "subject": outcome.subject_index}
        keys |= {f"time {name}": _format_times(records[name]) for name in time_columns}
        # Where a transformation is not undone, equal values can come from columns in different units.
        is_transformed = outcome.values is response.y and response.outcome != outcome.column
        observations = pd.DataFrame(keys).assign(
            value=outcome.values,
            weight=get_weights(response.y, response.data),
            trials=response.data.get("trials", np.nan),
            log_jacobian=np.where(
                is_transformed & (response.log_jacobian != 0), response.log_jacobian, np.nan
            ),
        )
        frames.append(observations.dropna(subset="value"))
        remainders, first_indices = np.unique(response.remainder, return_index=True)
        totals = observations.iloc[first_indices[remainders >= 0]].set_axis(remainders[remainders >= 0])
        frames.append(totals.assign(column="", value=design.remainders[totals.index]))
    totals = pd.concat(frames[1::2])
    table = pd.concat([*frames[::2], totals[~totals.index.duplicated()]])
    return table.sort_values(list(table.columns), ignore_index=True)


def _format_times(times: pd.Series) -> np.ndarray:
    """Return text that is equal for 1, 1.0 and "1"."""
    return times.astype(str).str.removesuffix(".0").fillna("").to_numpy()


def _find_difference(expected: pd.DataFrame, actual: pd.DataFrame) -> str:
    """Return a name for what differs between two tables of `_tabulate_values`, or an empty string."""
    if expected.empty and actual.empty:
        return ""
    keys = expected.columns.drop(["value", "weight", "trials", "log_jacobian"])
    if len(expected) != len(actual) or (expected[keys] != actual[keys]).any(axis=None):
        return "outcomes, subjects or times"
    tolerance = _RELATIVE_TOLERANCE * expected.groupby("column")["value"].transform("std").fillna(0)
    if not np.allclose(expected["value"], actual["value"], rtol=_RELATIVE_TOLERANCE, atol=tolerance):
        return "values"
    if not np.allclose(expected["weight"], actual["weight"]):
        return "weights"
    if ((expected["trials"] - actual["trials"]).abs() > 0).any():
        return "numbers of trials"
    return "units" if ((expected["log_jacobian"] - actual["log_jacobian"]).abs() > 1e-4).any() else ""


def _make_mismatch_error(
    fits: Mapping[str, Posterior], name: str, reference: str, difference: str
) -> DataError:
    contents = (
        ", ".join(
            f"{np.count_nonzero(~np.isnan(response.y)):,} values of {response.name}"
            for response in fits[key].design.responses
        )
        or "no outcome"
        for key in (name, reference)
    )
    return DataError(
        f"{name} and {reference} are not fits of the same data, so their scores cannot be compared: their "
        f"{difference} differ ({', against '.join(contents)}). Fit each to the same rows; a row with a missing "
        "covariate counts only in models without it."
    )
