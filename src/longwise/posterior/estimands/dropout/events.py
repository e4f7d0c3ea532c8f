"""Each subject's intercurrent event: the first visit that it affects, and the strategy that applies from there."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, IntArray
from longwise.design.encoding.scope import Scope, format_level
from longwise.errors import ModelError, format_suggestion
from longwise.posterior.estimands.dropout.schedule import TrialSchedule
from longwise.posterior.prediction.new_data import find_id_indices
from longwise.spec.estimands import STRATEGIES
from longwise.spec.source import FileSource
from longwise.tables import Table, read_table

STRATEGY_COLUMN = "strategy"
_RBMI_NAMES = dict(zip(("mar", "jr", "cr", "cir", "lmcf"), STRATEGIES, strict=True))


@dataclass(frozen=True, eq=False)
class SubjectEvents:
    """Both arrays have one element per subject."""

    visit_index: IntArray  # The first affected visit. It is the number of visits if none is affected.
    strategy: np.ndarray  # One of `STRATEGIES`, or "" for a subject without an event.

    def find_affected_cells(self, visit_count: int) -> BoolArray:
        """Return a (subjects, visits) mask of the visits at or after the event."""
        return np.arange(visit_count) >= self.visit_index[:, None]

    def select(self, subjects: IntArray) -> SubjectEvents:
        return SubjectEvents(self.visit_index[subjects], self.strategy[subjects])

    def add_dropouts(self, is_observed: BoolArray, strategy: str) -> SubjectEvents:
        """Give each subject without an event one after their last visit in the (subjects, visits) mask `is_observed`."""
        visit_count = is_observed.shape[1]
        dropout_index = (is_observed * np.arange(1, visit_count + 1)).max(axis=1)
        has_event = self.strategy != ""
        visit_index = np.where(has_event, self.visit_index, dropout_index)
        strategies = np.where(has_event, self.strategy, strategy)
        return SubjectEvents(visit_index, np.where(visit_index < visit_count, strategies, STRATEGIES[0]))


def read_event_rows(schedule: TrialSchedule, source: Any, base_directory: Path) -> tuple[dict[str, str], ...]:
    """Validate the events in a file, a frame or a sequence of rows, and return them as rows of text."""
    table = _open_table(schedule, source, base_directory)
    if table is None:
        return ()
    _parse_table(schedule, table)
    columns = {name: table.read_ids(name) for name in (*schedule.subject_columns, STRATEGY_COLUMN)}
    columns[schedule.time_column] = np.array(list(map(format_level, _read_visits(schedule, table))))
    return tuple({name: str(cells[row]) for name, cells in columns.items()} for row in range(len(table)))


def read_events(schedule: TrialSchedule, source: Any) -> SubjectEvents:
    """Return the events of the schedule's subjects. `source` is as for `read_event_rows`."""
    visit_index = np.full(schedule.subject_count, len(schedule.visits))
    strategy = np.full(schedule.subject_count, "", object)
    if (table := _open_table(schedule, source, Path())) is not None:
        subjects, visit_index_by_row, strategy_by_row = _parse_table(schedule, table)
        visit_index[subjects], strategy[subjects] = visit_index_by_row, strategy_by_row
    return SubjectEvents(visit_index, strategy)


def _open_table(schedule: TrialSchedule, source: Any, base_directory: Path) -> Table | None:
    """Return None if `source` has no rows."""
    model = schedule.context.model
    options = FileSource(types=model.types, date_order=model.date_order)
    if isinstance(source, str | os.PathLike):
        table = read_table(base_directory / source, options, Path(source).name)
    elif isinstance(source, tuple):
        if not source:
            return None
        rows = [{name: format_level(cell) for name, cell in row.items()} for row in source]
        table = read_table(pd.DataFrame(rows), options, "the table of events")
    else:
        table = read_table(source, options, "the table of events")
    return table if len(table) else None


def _parse_table(schedule: TrialSchedule, table: Table) -> tuple[IntArray, IntArray, list[str]]:
    """Return the subject index, the visit index and the strategy of each row."""
    context, columns = schedule.context, schedule.subject_columns
    fitted_ids, ids = (
        pd.DataFrame({name: Scope(source, context.model).read_ids(name) for name in columns})
        for source in (context.table, table)
    )
    fitted_ids = fitted_ids.drop_duplicates()
    matches = find_id_indices(fitted_ids, ids)
    for is_invalid, reason in (
        (matches < 0, "the fitted data have no such subject. Correct the id, or remove the row."),
        (
            ids.duplicated().to_numpy(),
            "this subject has an earlier row. Keep the event that decides the strategy.",
        ),
    ):
        if is_invalid.any():
            raise table.make_cell_error(int(is_invalid.argmax()), columns[-1], reason)
    visit_index = np.searchsorted(schedule.visit_ranks, context.rank_times(_read_visits(schedule, table)))
    return context.subject_index[fitted_ids.index[matches]], visit_index, _read_strategies(table)


def _read_visits(schedule: TrialSchedule, table: Table) -> list[Any]:
    column, visits = schedule.time_column, []
    for row, value in enumerate(table.read_covariate(column)):
        if pd.isna(value):
            raise table.make_cell_error(row, column, "give the first visit that the event affects.")
        try:
            visits.append(schedule.context.parse_value(column, value, "events"))
        except ModelError as error:
            raise table.make_cell_error(row, column, str(error).removeprefix("events: ")) from None
    return visits


def _read_strategies(table: Table) -> list[str]:
    strategies: list[str] = []
    for row, text in enumerate(table.read_ids(STRATEGY_COLUMN)):
        name = "_".join(text.casefold().split())
        if (strategy := _RBMI_NAMES.get(name, name)) not in STRATEGIES:
            hint = format_suggestion(name, STRATEGIES) or f" The strategies are {', '.join(STRATEGIES)}."
            raise table.make_cell_error(row, STRATEGY_COLUMN, f"there is no such strategy.{hint}")
        strategies.append(strategy)
    return strategies
