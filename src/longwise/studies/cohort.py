"""Generates a planned trial's rows, by resampling a pilot's subjects or from a declared design."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import expand_segments
from longwise.design.encoding.scope import Scope
from longwise.design.events.roles import resolve_joint_roles
from longwise.design.outcomes import list_covariate_columns
from longwise.design.roles.names import is_time_name
from longwise.design.roles.roles import Roles
from longwise.errors import DataError, ModelError
from longwise.formula.expressions import iterate_columns
from longwise.formula.syntax import parse_lag_name
from longwise.model.structure import MAIN, join_labels
from longwise.simulation.covariate_rules import CategoricalDistribution
from longwise.simulation.stages import get_written_columns
from longwise.spec import Model
from longwise.spec.equations import Equation, infer_subject_columns, parse_enrolment_rules, parse_equations
from longwise.spec.events import parse_events
from longwise.spec.survival import FollowUpSpec
from longwise.studies.plan import CohortSpec, check_size
from longwise.tables import Table

_SYNTHETIC_ID_COLUMN = "simulated subject"  # the id column of a model with no group for its subjects


class CohortGenerator:
    def __init__(
        self, spec: CohortSpec, model: Model, pilot: Table | None, follow_up: FollowUpSpec | None = None
    ) -> None:
        equations = (*parse_equations(model), *parse_events(model))
        groups = [group for equation in equations for group in equation.iterate_id_terms()]
        roles = _resolve_plan_roles(spec, model, equations, pilot)
        self._spec, self.time_column, self.subject_column = (
            spec,
            roles.time,
            next(reversed(roles.subject), None),
        )
        self.arm_columns, self.cluster_columns = list(spec.arms), list(spec.clusters)
        self._is_time_ordered, self._visit_order = roles.is_time_ordered, roles.visit_order
        self._arms, self._baseline_distributions, self._visit_distributions = (
            {
                column: CategoricalDistribution.from_weights(weights, f"rows.{key}.{column}")
                for column, weights in getattr(spec, key).items()
            }
            for key in ("arms", "shares", "visit_shares")
        )
        self.pilot = None if pilot is None else _read_pilot_columns(pilot, model, roles, follow_up)
        id_columns = {column for group in groups for column in group.columns} - {*spec.clusters}
        if self.subject_column in (None, *spec.clusters) and not spec.subject and len(id_columns) <= 1:
            self.subject_column = min(id_columns, default=_SYNTHETIC_ID_COLUMN)
        if self.pilot is not None and self.subject_column == _SYNTHETIC_ID_COLUMN:
            self.pilot[_SYNTHETIC_ID_COLUMN] = self.pilot.index
        self._other_id_columns = id_columns - {
            self.subject_column,
            self.time_column,
            *(column for equation in equations for column in list_covariate_columns(equation)),
        }
        self._validate_spec()

    def _validate_spec(self) -> None:
        spec = self._spec
        generated_columns = [
            self.subject_column,
            spec.visit,
            self.time_column if spec.times else None,
            *spec.clusters,
            *spec.arms,
        ]
        generated_columns += [*spec.shares, *spec.normal, *spec.visit_shares, *spec.visit_counts]
        if duplicates := [
            column for column in filter(None, generated_columns) if generated_columns.count(column) > 1
        ]:
            raise ModelError(f"rows: the column '{duplicates[0]}' is defined by two keys. Remove one.")
        if (np.diff(spec.times) <= 0).any() or len(spec.times) > limits.MAX_STUDY_VISITS:
            raise ModelError(f"rows.times must increase, and be at most {limits.MAX_STUDY_VISITS:,}.")
        if spec.times and not self.time_column:
            raise ModelError('rows: name the column that holds the times, as in time = "month".')
        if len(spec.clusters) > 1:
            raise ModelError("rows.clusters: give one column, with the number of subjects in each cluster.")
        if self.pilot is not None and spec.times:
            is_time_varying = (
                self.pilot.groupby(self.require_subject_column(), observed=True).nunique().max() > 1
            )
            for column in (
                column for column in is_time_varying.index[is_time_varying] if column not in generated_columns
            ):
                raise ModelError(
                    f"rows: '{column}' changes between the pilot's visits, so it has no values at the planned "
                    "times. Give it under visit_shares, or leave out times to keep the pilot's own visits."
                )

    @property
    def fingerprint(self) -> list[Any]:
        return [self._spec.model_dump(exclude={"pilot"}), self.pilot]

    @property
    def pilot_subject_count(self) -> int:
        return 0 if self.pilot is None else self.pilot[self.require_subject_column()].nunique()

    def draw_rows(
        self, subject_count: int | None, visit_count: int | None, rng: np.random.Generator
    ) -> pd.DataFrame:
        """Draw one trial's rows. With `subject_count=None` the pilot is not resampled; `visit_count=None` is all."""
        spec = self._spec
        if self.pilot is None:
            if subject_count is None:
                raise ModelError("Give the number of subjects, as in subjects = 20, or a table as rows.")
            subject_index = np.arange(subject_count)
            columns: dict[Any, Any] = {self.require_subject_column(): subject_index + 1}
        else:
            rows = self.pilot if subject_count is None else self._resample_pilot(subject_count, rng)
            subject_index = (
                pd.factorize(rows[self.subject_column])[0]
                if self.subject_column in rows
                else np.arange(len(rows))
            )
            rows = rows.groupby(subject_index).first() if spec.times else rows
            columns = {column: values.array for column, values in rows.items()}
        subject_count = int(subject_index.max()) + 1
        baseline_covariates = dict(self._draw_baseline_covariates(subject_count, rng))
        times: dict[str, np.ndarray] = {}
        if self.pilot is None or spec.times:
            schedule = self._get_schedule(subject_count, visit_count)
            subject_index, visit_index = np.divmod(np.arange(subject_count * len(schedule)), len(schedule))
            columns = {column: values[subject_index] for column, values in columns.items()}
            times = {self.time_column: schedule[visit_index]} if self.time_column else {}
        else:
            visit_index = self._index_pilot_visits(rows, subject_index, visit_count)
        row_count = len(subject_index)
        dropout_visit = (
            rng.geometric(spec.dropout, subject_index.max() + 1)[subject_index] if spec.dropout else np.inf
        )
        is_attended = (visit_index < np.minimum(dropout_visit, visit_count or np.inf)) & (
            (visit_index == 0) | (rng.random(row_count) >= spec.missed)
        )
        columns |= {column: values[subject_index] for column, values in baseline_covariates.items()} | times
        columns |= {
            column: distribution.draw_values(rng, row_count)
            for column, distribution in self._visit_distributions.items()
        }
        columns |= {column: rng.poisson(mean, row_count) for column, mean in spec.visit_counts.items()}
        columns |= {spec.visit: visit_index} if spec.visit else {}
        return pd.DataFrame({column: values[is_attended] for column, values in columns.items()}, copy=False)

    def require_subject_column(self) -> str:
        if not self.subject_column:
            raise ModelError('rows: name the column that identifies a subject, as in subject = "id".')
        return self.subject_column

    def require_ordered_time(self) -> str:
        if not self.time_column:
            raise ModelError(
                'rows: to count the visits, name the column of their times, as in time = "month".'
            )
        if not self._is_time_ordered and self.pilot is not None and not self._spec.times:
            raise ModelError(
                f"rows: to count the visits, their order must be known. List the values of '{self.time_column}' "
                "under [levels] in the model, from the earliest to the latest."
            )
        return self.time_column

    def read_ordered_times(self, rows: pd.DataFrame) -> pd.Series:
        """Return the time column of `rows`, with a type that sorts in the order of visits."""
        times = rows[self.require_ordered_time()]
        has_visit_labels = self._visit_order and not self._spec.times
        return times.astype("category").cat.set_categories(self._visit_order) if has_visit_labels else times

    def _resample_pilot(self, subject_count: int, rng: np.random.Generator) -> pd.DataFrame:
        assert self.pilot is not None
        subject_column = self.require_subject_column()
        pilot_subject_index = pd.factorize(self.pilot[subject_column])[0]
        row_counts, sampled_subjects = (
            np.bincount(pilot_subject_index),
            rng.integers(pilot_subject_index.max() + 1, size=subject_count),
        )
        check_size(int(row_counts[sampled_subjects].sum()), limits.MAX_TABLE_ROWS, "rows")
        subject_index, index_in_subject = expand_segments(row_counts[sampled_subjects])
        row_indices = np.argsort(pilot_subject_index, kind="stable")[
            (np.cumsum(row_counts) - row_counts)[sampled_subjects[subject_index]] + index_in_subject
        ]
        resampled = self.pilot.iloc[row_indices].assign(**{subject_column: subject_index + 1})
        # Each resampled subject gets distinct levels of any group nested within subjects, such as eyes.
        for column in sorted(self._other_id_columns & {*self.pilot}):
            if self.pilot.groupby(column)[subject_column].nunique().max() == 1:
                resampled[column] = (
                    resampled[column].astype(str) + " of " + resampled[subject_column].astype(str)
                )
        return resampled

    def _draw_baseline_covariates(
        self, subject_count: int, rng: np.random.Generator
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield (column, values) pairs. Arms are allocated in exact proportions, factorially, and by cluster if any."""
        cluster_index = np.arange(subject_count) // max(self._spec.clusters.values(), default=1)
        yield from ((column, cluster_index + 1) for column in self._spec.clusters)
        quantile = (rng.permutation(cluster_index[-1] + 1) + 0.5) / (cluster_index[-1] + 1)
        for column, arms in self._arms.items():
            cumulative_probabilities = np.cumsum(arms.probabilities)
            arm_index = np.searchsorted(cumulative_probabilities / cumulative_probabilities[-1], quantile)
            yield column, arms.values[arm_index][cluster_index]
            quantile = (cumulative_probabilities[arm_index] - quantile) / arms.probabilities[arm_index]
        yield from (
            (column, distribution.draw_values(rng, subject_count))
            for column, distribution in self._baseline_distributions.items()
        )
        yield from (
            (column, rng.normal(distribution.mean, distribution.sd, subject_count))
            for column, distribution in self._spec.normal.items()
        )

    def _get_schedule(self, subject_count: int, visit_count: int | None) -> np.ndarray:
        """Return the times of the scheduled visits."""
        if (visit_count or 1) > 1 and not (self.time_column or self._spec.visit):
            raise ModelError('rows: name the column that holds the times, as in time = "month".')
        if self.time_column and not self._spec.times and not visit_count:
            raise ModelError("Give the number of visits, as in visits = 4, or their times under rows.")
        times = np.array(self._spec.times or range(visit_count or 1))
        _check_visit_count(visit_count, len(times), "rows.times has")
        check_size(subject_count * len(times), limits.MAX_TABLE_ROWS, "rows")
        return times

    @cached_property
    def _pilot_schedule(self) -> tuple[pd.Index, int]:
        """The pilot's distinct times in order, and the greatest number of them that one subject has."""
        assert self.pilot is not None
        times = pd.Index(self.read_ordered_times(self.pilot).drop_duplicates().sort_values())
        return times, self.pilot.groupby(self.require_subject_column())[self.time_column].nunique().max()

    def _index_pilot_visits(
        self, rows: pd.DataFrame, subject_index: np.ndarray, visit_count: int | None
    ) -> np.ndarray:
        """Return each row's 0-based visit index. If subjects have a common schedule, missed visits are counted too."""
        if not (visit_count or self._spec.dropout or self._spec.missed or self._spec.visit):
            return np.zeros(len(rows), int)
        times, max_visit_count = self._pilot_schedule
        has_common_schedule = len(times) <= 2 * max_visit_count
        _check_visit_count(
            visit_count, len(times) if has_common_schedule else max_visit_count, "the pilot has"
        )
        time_index = times.get_indexer(pd.Index(rows[self.time_column]))
        return (
            time_index
            if has_common_schedule
            else pd.Series(time_index).groupby(subject_index).rank("dense").to_numpy(int) - 1
        )


def _check_visit_count(visit_count: int | None, available_count: int, source: str) -> None:
    if visit_count and visit_count > available_count:
        raise ModelError(
            f"{visit_count} visits are planned, but {source} only {available_count}. List them all in rows.times."
        )


def _resolve_plan_roles(
    spec: CohortSpec, model: Model, equations: Sequence[Equation], pilot: Table | None
) -> Roles:
    """Resolve the roles; `spec` takes precedence over `model`. Without a pilot, only the subject and the time."""
    overrides = {
        "subject": (spec.subject,) if spec.subject else model.subject,
        "time": spec.time or model.time,
    }
    model = model.model_copy(update=overrides)
    if pilot is None:
        process_times = (
            group.time for equation in equations for group in equation.iterate_id_terms() if group.time
        )
        time, id_columns = model.time or next(process_times, None), infer_subject_columns(model, equations)
        subject = model.subject or tuple(
            name for name in id_columns if name != time and not is_time_name(name)
        )
        return Roles(subject or id_columns, time)
    roles = resolve_joint_roles(parse_equations(model), parse_events(model), {MAIN: Scope(pilot, model)})
    if not model.time and roles.time and (roles.time == spec.visit or pilot.is_missing(roles.time).any()):
        return Roles(roles.subject)  # a time that was only inferred must not make the plan invalid
    return roles


def _read_pilot_columns(
    table: Table, model: Model, roles: Roles, follow_up: FollowUpSpec | None
) -> pd.DataFrame:
    """Return the parsed columns of `table` that `model` and `follow_up` use, and that are not simulated."""
    equations = (*parse_equations(model), *parse_events(model))
    groups, rules = (
        [group for equation in equations for group in equation.iterate_id_terms()],
        parse_enrolment_rules(model, equations),
    )
    value_columns = [column for equation in equations for column in list_covariate_columns(equation)]
    value_columns += [lag[0] for lag in map(parse_lag_name, value_columns) if lag]
    value_columns += [column for rule in rules if rule.where for column in iterate_columns(rule.where)]
    value_columns += [
        *(group.time for group in groups),
        *(column for unit_spec in model.units.values() for column in unit_spec.count_columns),
    ]
    value_columns += [*model.list_requested_columns(), *(event.entry or "" for event in model.event)]
    value_columns += [follow_up.duration] if follow_up and isinstance(follow_up.duration, str) else []
    id_columns = [*model.subject, *(column for rule in rules for column in rule.subject)]
    id_columns += [
        *(column for group in groups for column in group.columns),
        *(column for unit_spec in model.units.values() for column in unit_spec.within),
    ]
    simulated_columns = {
        column
        for equation in parse_equations(model)
        for column in (*get_written_columns(equation), *equation.total_columns)
    }
    pilot_columns: dict[str, Any] = {
        column: table.read_ids(column) for column in id_columns if table.has_column(column)
    }
    pilot_columns |= {
        column: table.read_covariate(column)
        for column in value_columns
        if column and column not in simulated_columns and table.has_column(column)
    }
    pilot_columns |= {
        column: table.read_ids(column) for column in roles.subject if column not in pilot_columns
    }
    if len(roles.subject) > 1:
        subject_ids = pd.DataFrame({column: table.read_ids(column) for column in roles.subject})
        if len(subject_ids.drop_duplicates()) > subject_ids[roles.subject[-1]].nunique():
            pilot_columns[roles.subject[-1]] = join_labels(subject_ids)  # the ids restart in each site
    if time := roles.time:
        pilot_columns[time] = table.read_covariate(time)
        # A declared first level that is not the earliest visit stays first, since it is the reference.
        if roles.visit_order and (
            table.get_column(time).levels is None
            or pilot_columns[time].cat.categories[0] == roles.visit_order[0]
        ):
            pilot_columns[time] = pilot_columns[time].cat.reorder_categories(roles.visit_order, ordered=True)
        if pilot_columns[time].isna().any():
            raise DataError(
                f"{table.format_location(int(pilot_columns[time].isna().argmax()))}: the time '{time}' is missing."
            )
    return pd.DataFrame(pilot_columns, index=pd.RangeIndex(len(table)))
