"""Describes the data that a model uses: counts of observations and units, and the reference levels."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, IntArray
from longwise.design import Design
from longwise.design.encoding.encoder import PredictorLayout
from longwise.design.encoding.variables import FactorLevels
from longwise.families.base import get_weights
from longwise.formula.expressions import iterate_columns
from longwise.formula.syntax import SyntaxNode
from longwise.model.structure import MAIN


def format_unit_counts(design: Design) -> Iterator[str]:
    """Yield a line with the numbers of listed and unlisted units, for each table and unit type."""
    for name, records in design.records.items():
        for type_index, unit_type in enumerate(records.types or ("",)) if name != MAIN else ():
            sizes = records.size * (records.type == type_index)
            listed_count, unlisted_count = sizes[~records.unlisted].sum(), sizes[records.unlisted].sum()
            label = f"{name}[{unit_type}]" if unit_type else name
            yield f"{label}: {listed_count:,} listed units, {unlisted_count:,} unlisted"


def count_observations(design: Design) -> pd.DataFrame:
    """Return one row for each response. The columns `least` and `greatest` may be one participant's values.

    A record without a value counts as `missing` even if the design excludes it, so those `left out` have a value.
    """
    rows = []
    for response in design.responses:
        records = design.records[response.table]
        is_listed = ~records.unlisted
        if response.name != response.outcome:
            is_listed = is_listed & np.isin(records.type, records.type[response.records])
        if design.encoder.equations[response.name].spec.subject_level:
            is_listed = np.isin(np.arange(len(records)), response.records)
        outcome_columns = list(iterate_columns(design.encoder.equations[response.name].left_side))
        if design.events and response.table == MAIN:
            is_empty = records.frame[outcome_columns].isna().any(axis=1).to_numpy()
            is_listed = is_listed & ~(is_empty & _find_unscheduled_rows(design))
        y = pd.Series(response.y[is_listed[response.records]])
        is_excluded = is_listed & ~np.isin(np.arange(len(records)), response.records)
        excluded_value_count = records.frame.loc[is_excluded, outcome_columns].notna().all(axis=1).sum()
        weights = get_weights(response.y, response.data)[is_listed[response.records]]
        excluded_value_count += np.count_nonzero(weights == 0)
        counts = y.count(), is_listed.sum() - y.count() - excluded_value_count, excluded_value_count
        mean = np.average(y.dropna(), weights=weights[y.notna()]) if y.count() else np.nan
        statistics = (np.nan,) * 3 if response.family.support == "nominal" else (y.min(), mean, y.max())
        rows.append((response.name, response.family.name, *counts, *statistics))
    columns = ["outcome", "family", "values", "missing", "left out", "least", "mean", "greatest"]
    return pd.DataFrame(rows, columns=columns)


def list_linked_events(design: Design) -> list[str]:
    """Return the events that end measurement, and whose hazards share latent effects with an outcome."""
    outcome_groups = {
        name
        for response in design.responses
        for predictor in response.predictors
        for name in predictor.loadings
    }
    return [event.name for event in design.events if event.is_terminal and event.group_names & outcome_groups]


def _find_unscheduled_rows(design: Design) -> BoolArray:
    """Return a mask of the main rows that are no visits: those after a terminal event, or that only record an event."""
    frame, clock = design.records[MAIN].frame, design.roles.time
    is_unscheduled = ~find_file_rows(design)
    for spec, event in zip(design.model.event, design.events, strict=True):
        if spec.recurrent and spec.time in frame and frame[spec.time].hasnans:
            is_unscheduled |= frame[spec.time].notna().to_numpy()
        elif event.is_terminal and design.subject and clock in frame and frame[clock].dtype.kind == "f":
            has_occurred, end_times = (
                (event.count > 0) & ~event.is_interval_censored,
                np.full(len(frame), np.inf),
            )
            end_times[event.rows[has_occurred]] = event.stop[has_occurred]
            subjects = pd.Series(end_times, frame.index).groupby(
                [frame[name] for name in design.subject], observed=True
            )
            is_unscheduled |= (frame[clock] >= subjects.transform("min")).to_numpy()
    return is_unscheduled


def count_events(design: Design, subject_index: IntArray) -> pd.DataFrame:
    """Return one row for each event. `subject_index` has one entry per main row. Times have 4 significant digits."""
    rows = []
    for event in design.events:
        subjects, time_at_risk = subject_index[event.rows], float(f"{(event.stop - event.start).sum():.4g}")
        subject_count = len(np.unique(subjects))
        event_free_count = subject_count - len(np.unique(subjects[event.count > 0]))
        rows.append((event.name, subject_count, int(event.count.sum()), event_free_count, time_at_risk))
    return pd.DataFrame(rows, columns=["event", "subjects", "events", "event-free", "time at risk"])


def find_file_rows(design: Design) -> BoolArray:
    """Return a mask of the main table's rows, without those that were added for a joined table's events."""
    records = design.records[MAIN]
    return ~np.isin(np.arange(len(records)), records.added_rows)


def find_used_rows(design: Design) -> BoolArray:
    """Return a mask of the main table's rows that contribute a value or a total to the likelihood."""
    is_used = np.zeros(len(design.records[MAIN]), bool)
    for response in design.analysis_responses.values():
        is_informative = ~np.isnan(response.y) | (response.remainder >= 0)
        is_used[design.records[response.table].row[response.records[is_informative]]] = True
    return is_used


def find_reference_levels(design: Design) -> dict[str, dict[str, list[str]]]:
    """Return, by factor and then by reference level, the names of the responses that are coded against that level.

    Responses can differ, since the next level replaces a reference at which a response has no values. A factor
    that has a column for every level, as in `0 + arm`, is omitted.
    """
    references: dict[str, dict[str, list[str]]] = {}
    codings = {
        response.name: (
            design.encoder.layouts[response.name],
            design.encoder.transform_states[response.table],
        )
        for response in design.responses
    } | {
        name: ((encoder.layout,), encoder.transform_state) for name, encoder in design.event_encoders.items()
    }
    for name, (layouts, transform_state) in codings.items():
        pairs = (pair for layout in layouts for pair in _iterate_reference_levels(layout, transform_state))
        for factor, level in dict.fromkeys(pairs):
            references.setdefault(factor, {}).setdefault(level, []).append(name)
    return references


def _iterate_reference_levels(
    layout: PredictorLayout, transform_state: dict[SyntaxNode, object]
) -> Iterator[tuple[str, str]]:
    """Yield (factor, level) for each term of `layout` that has no column for the factor's first observed level."""
    for columns in layout.columns, *(columns for columns, _ in layout.loadings.values()):
        coded_levels: dict[tuple[tuple[SyntaxNode, ...], SyntaxNode], set[int]] = {}
        for column in columns:
            for node, level_index in column.components:
                coded_levels.setdefault((column.term, node), set()).add(level_index)
        for (_, node), level_indices in coded_levels.items():
            if isinstance(levels := transform_state.get(node), FactorLevels):
                observed_indices = set(levels.order).intersection(
                    *(
                        observed.combinations.unique(observed.factors.index(node))
                        for observed in layout.observed_levels
                        if node in observed.factors
                    )
                )
                first_index = next(index for index in levels.order if index in observed_indices)
                if first_index not in level_indices:
                    yield levels.label, levels.names[first_index]
