"""Lagged covariates: builds the column `lag(x)` by time, and rejects the lag of a modelled outcome."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray, IntArray
from longwise.design.encoding.scope import Scope, is_date, is_text
from longwise.design.outcomes import OutcomeData
from longwise.design.roles.roles import Roles
from longwise.errors import DataError, ModelError
from longwise.formula.expressions import iterate_columns
from longwise.formula.syntax import parse_lag_name
from longwise.model.processes.steps import compute_common_step, round_to_steps
from longwise.spec import Model
from longwise.spec.equations import Equation, infer_subject_columns
from longwise.tables import Table
from longwise.tables.clean import normalize_name
from longwise.tables.column import Column
from longwise.tables.table import wrap_column

# A covariate is an outcome's lag if their within-subject correlation exceeds this, on at least so many rows.
_MIN_LAG_CORRELATION, _MIN_LAG_ROWS = 0.9999, 10


def _format_var1_advice(roles: Roles) -> str:
    process = f"var1({roles.time or 'time'} | {':'.join(roles.subject) or 'id'})"
    return (
        "An outcome's lag as a covariate gives biased estimates, and loses the row after each gap. Remove it, and "
        f'set residual = "{process}" in each gaussian [[outcome]], or add {process} to the formulas.'
    )


def list_lag_columns(equations: Sequence[Equation], table: Table) -> list[str]:
    """Return the columns such as `lag(x)` that the formulas use and `table` lacks."""
    nodes = (node for equation in equations for node in equation.iterate_variables())
    names = dict.fromkeys(name for node in nodes for name in iterate_columns(node))
    return [name for name in names if parse_lag_name(name) and not table.has_column(name)]


def check_lag_sources(model: Model, equations: Sequence[Equation], names: Sequence[str]) -> None:
    """Reject a column in `names` that lags a modelled outcome."""
    roles = Roles(infer_subject_columns(model, equations), model.time)
    for equation in equations:
        outcome_columns = {*list(iterate_columns(equation.left_side))[:1], *equation.total_columns}
        for name in names:
            if normalize_name(_split_name(name)[0]) in map(normalize_name, outcome_columns):
                raise ModelError(
                    f"{equation.location}: {name} lags this modelled outcome. {_format_var1_advice(roles)}"
                )


def _split_name(name: str) -> tuple[str, int]:
    return parse_lag_name(name) or (name, 0)


def add_unlagged_columns(table: Table, names: Sequence[str]) -> Table:
    """Return `table` with each of `names` as a copy of its source, for resolving the roles that the lags need."""
    return _add_columns(table, {name: table.get_column(_split_name(name)[0]) for name in names}, [])


def add_lag_columns(
    scope: Scope, names: Sequence[str], roles: Roles, fitted_scope: Scope | None = None
) -> Table:
    """Return the table of `scope` with the columns `names`. For new data, `fitted_scope` determines the step."""
    if not (roles.subject and roles.time and roles.is_time_ordered):
        raise ModelError(
            f'{scope.model.origin}: {names[0]} needs the subject and an ordered time. Add subject = "COLUMN" and '
            'time = "COLUMN" at the top of the model, and list text visits in order under [levels].'
        )
    subject_index = scope.factorize_ids(roles.subject)[0]
    step = _find_step(fitted_scope or scope, roles, names[0])
    steps = _count_steps(scope, roles, step)
    known_rows = np.flatnonzero(~np.isnan(steps))
    keys = pd.MultiIndex.from_arrays([subject_index[known_rows], steps[known_rows].round(5)])
    if keys.has_duplicates:
        reason = (
            f"{names[0]} needs one row for each subject and time, and an earlier row has this time too. If "
            f'{roles.time} restarts each day, set time = "COLUMN" to a column that numbers all occasions'
        )
        raise scope.make_cell_error(int(known_rows[keys.duplicated().argmax()]), roles.time, reason)
    columns, notes = {}, []
    for name in names:
        source, step_count = _split_name(name)
        matches = keys.get_indexer(pd.MultiIndex.from_arrays([subject_index, (steps - step_count).round(5)]))
        columns[name] = scope.table.get_column(source).take_or_missing(np.append(known_rows, -1)[matches])
        is_visit = is_text(scope.read_covariate(roles.time))
        unit = f" {scope.model.time_unit}" if is_date(scope.read_covariate(roles.time)) else ""
        distance = f"{step_count} visit(s)" if is_visit else f"{step * step_count:.6g}{unit}"
        notes.append(f"{name}: the subject's {source} at {distance} earlier in {roles.time}.")
    return _add_columns(scope.table, columns, notes)


def _add_columns(table: Table, columns: dict[str, Column], notes: Sequence[str]) -> Table:
    added = (wrap_column(replace(column, name=name)) for name, column in columns.items())
    result = Table(table.origin, (*table.lazy_columns, *added), (*table.notes, *notes))
    result.ordinal_outcomes = table.ordinal_outcomes
    return result


def _read_times(scope: Scope, roles: Roles) -> FloatArray:
    assert roles.time
    values = scope.read_covariate(roles.time)
    if is_text(values):
        ranks = {visit: rank for rank, visit in enumerate(roles.visit_order or ())}
        return values.astype(object).map(ranks).to_numpy(float)
    return scope.convert_to_time_units(values, roles.time) if is_date(values) else values.to_numpy(float)


def _get_date_unit(scope: Scope, roles: Roles) -> str | None:
    return scope.model.time_unit if is_date(scope.read_covariate(roles.time or "")) else None


def _compute_gaps(scope: Scope, roles: Roles) -> pd.Series:
    """Return the time since the subject's previous row, or 0 for the first, by row with a time and in time order."""
    times = pd.Series(_read_times(scope, roles)).dropna().sort_values(kind="stable")
    return times.groupby(scope.factorize_ids(roles.subject)[0][times.index]).diff().fillna(0)


def _count_steps(scope: Scope, roles: Roles, step: float) -> FloatArray:
    """Return each row's steps since the subject's first time. In new data, they may be fractional."""
    gaps = _compute_gaps(scope, roles)
    step_counts, is_whole = round_to_steps(gaps.to_numpy(), step, _get_date_unit(scope, roles))
    subject_index = scope.factorize_ids(roles.subject)[0]
    steps = (gaps / step).mask(is_whole, step_counts).groupby(subject_index[gaps.index]).cumsum()
    return steps.reindex(range(len(subject_index))).to_numpy()


def _find_step(scope: Scope, roles: Roles, name: str) -> float:
    """Return the step that ar1 would take or, for fractional times, the smallest gap within subjects."""
    if is_text(scope.read_covariate(roles.time or "")):
        return 1.0
    gaps = _compute_gaps(scope, roles).to_numpy()
    if not len(gaps := gaps[gaps > 0]):
        raise DataError(f"{scope.table.name}: {name} has no values, since no subject has two times.")
    for unit in 1.0, float(gaps.min()):
        step_counts, is_whole = round_to_steps(gaps, unit, _get_date_unit(scope, roles))
        if is_whole.all() and step_counts.all():
            return unit * compute_common_step(step_counts)
    raise DataError(
        f"{scope.table.name}: {name} needs times that are whole steps apart, and the gaps in '{roles.time}' are "
        'not. Set time = "COLUMN" to a column that numbers the occasions.'
    )


def check_outcome_lags(
    outcomes: Sequence[OutcomeData], main: Scope, roles: Roles, warnings: list[str]
) -> None:
    """Reject a covariate that is a modelled outcome's previous value, up to centring and scaling.

    A formula without group terms is a transition model, which gets a warning instead.
    """
    outcomes = [outcome for outcome in outcomes if outcome.scope is main]
    candidates = {
        name: values.to_numpy(float)
        for outcome in outcomes
        for node in outcome.equation.iterate_variables()
        for name in iterate_columns(node)
        if name != roles.time and (values := main.read_covariate(name)).dtype.kind == "f"
    }
    if not (roles.subject and candidates):
        return
    subject_index = main.factorize_ids(roles.subject)[0]
    order = np.lexsort((_rank_rows(main, roles), subject_index))
    is_continued = np.diff(subject_index[order]) == 0
    rows, previous_rows = order[1:][is_continued], order[:-1][is_continued]
    for outcome in outcomes:
        column = next(iterate_columns(outcome.equation.left_side))
        raw_values = [
            values.to_numpy(float) for values in main.get_cached_values(column) if values.dtype.kind == "f"
        ]
        for name, values in candidates.items():
            if any(
                _is_within_subject_copy(values[rows], y[previous_rows], subject_index[rows])
                and not _is_within_subject_copy(values[rows], y[rows], subject_index[rows])
                for y in [outcome.y, *raw_values[: outcome.equation.left_side.kind != "name"]]
            ):
                message = (
                    f"'{name}' is the previous value of the outcome '{column}'. {_format_var1_advice(roles)}"
                )
                if any(next(other.equation.iterate_groups(), None) for other in outcomes):
                    raise DataError(f"{main.table.name}: {message}")
                warnings.append(message)


def _rank_rows(scope: Scope, roles: Roles) -> FloatArray:
    """Return numbers that sort a subject's rows by time, or in the table's order if there is no ordered time."""
    if not (roles.time and roles.is_time_ordered):
        return np.zeros(len(scope))
    values = scope.table.read_covariate(roles.time)
    if is_text(values):
        return pd.Index(roles.visit_order or ()).get_indexer(values.astype(object)).astype(float)
    return values.rank().to_numpy(float)


def _is_within_subject_copy(first: FloatArray, second: FloatArray, subject_index: IntArray) -> bool:
    is_known = np.isfinite(first) & np.isfinite(second)
    subject_index = subject_index[is_known]
    sizes = np.bincount(subject_index)[subject_index]
    deviations = []
    for values in first[is_known], second[is_known]:
        values = values / max(np.abs(values).max(initial=0), np.finfo(float).tiny)
        deviation = values - np.bincount(subject_index, values)[subject_index] / sizes
        if np.count_nonzero(np.abs(deviation) > 1e-10) < _MIN_LAG_ROWS:
            return False
        deviations.append(deviation / np.linalg.norm(deviation))
    return bool(deviations[0] @ deviations[1] > _MIN_LAG_CORRELATION)
