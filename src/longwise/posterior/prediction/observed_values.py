"""Reads the outcome values in new rows, and determines which of them the fit already contains."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.scope import Scope
from longwise.design.encoding.variables import Variables
from longwise.design.outcomes import build_outcome_data
from longwise.design.totals import assign_remainders
from longwise.design.units import UnitScope
from longwise.formula.expressions import iterate_columns
from longwise.model.structure import MAIN, Response
from longwise.posterior.prediction.new_data import find_id_indices
from longwise.simulation.stages import get_written_columns
from longwise.tables import Table


def list_count_responses(design: Design) -> list[str]:
    """Return the names of the main table's responses that model a number of units."""
    count_columns = {column for units in design.model.units.values() for column in units.count_columns}
    names = (response.name for response in design.responses if response.table == MAIN)
    return [
        name for name in names if count_columns & set(get_written_columns(design.encoder.equations[name]))
    ]


def get_observation_rows(design: Design, response: Response) -> IntArray:
    """Return the row of the main table for each observation of `response`."""
    return design.records[response.table].row[response.records]


def find_informative_values(response: Response) -> BoolArray:
    """Return a mask of the observations that have a value or are covered by an observed total."""
    return ~np.isnan(response.y) | (response.remainder >= 0)


def read_observed_values(
    design: Design, tables: Mapping[str, Table], predicted_tables: Collection[str], *, read_all: bool = False
) -> Design:
    """Return `design` with the outcomes and totals in `tables` on which predictions for `predicted_tables` depend.

    Unless `read_all`, if no outcome is missing only the unit counts are read, and only if units are predicted.
    """
    equations = design.encoder.equations
    responses = [
        response for response in design.responses if response.table in predicted_tables and len(response.y)
    ]
    if not read_all and all(_is_complete(design, response, tables[response.table]) for response in responses):
        count_responses = list_count_responses(design) if len(predicted_tables) > 1 else []
        responses = [response for response in responses if response.name in count_responses]

    main_evaluator = ExpressionEvaluator(
        Scope(tables[MAIN], design.model), dict(design.encoder.transform_states[MAIN])
    )
    evaluators = {MAIN: main_evaluator}
    for table in {response.table for response in responses} - {MAIN}:
        scope = UnitScope(table, tables[table], main_evaluator.scope, read_outcomes=False)
        evaluators[table] = ExpressionEvaluator(
            scope, dict(design.encoder.transform_states[table]), main_evaluator
        )
    outcome_data = {}
    for response in {response.outcome: response for response in responses}.values():
        equation, variables = equations[response.name], Variables(evaluators[response.table], design.model)
        has_columns = all(map(tables[response.table].has_column, iterate_columns(equation.left_side)))
        outcome_data[response.outcome] = build_outcome_data(equation, variables, read_outcomes=has_columns)
    for outcome in outcome_data.values():  # A total is unusable if any of its records has no observation.
        record_indices = (
            response.records for response in responses if response.outcome == outcome.equation.name
        )
        outcome.is_included = np.isin(np.arange(len(outcome.y)), np.concatenate(list(record_indices)))
    remainders = assign_remainders(
        [
            outcome
            for outcome in outcome_data.values()
            if all(map(tables[MAIN].has_column, outcome.equation.total_columns))
        ],
        [],
    )

    def add_values(response: Response) -> Response:
        if (outcome := outcome_data.get(response.outcome)) is None:
            return response
        return replace(response, y=outcome.y[response.records], remainder=outcome.remainder[response.records])

    return replace(design, responses=tuple(map(add_values, design.responses)), remainders=remainders)


def _is_complete(design: Design, response: Response, table: Table) -> bool:
    """Whether `table` has a value of `response` for every record."""
    return not design.records[response.table].unlisted.any() and all(
        table.has_column(column) and not table.is_missing(column).any()
        for column in iterate_columns(design.encoder.equations[response.name].left_side)
    )


def retain_values(design: Design, names: Collection[str]) -> Design:
    """Return `design` without its totals, and with values only for the responses in `names`."""
    responses = tuple(
        replace(
            response,
            y=response.y if response.name in names else np.full(len(response.y), np.nan),
            remainder=np.full(len(response.y), -1),
        )
        for response in design.responses
    )
    return replace(design, responses=responses, remainders=np.empty(0))


def match_records(
    fitted: Design, design: Design, fitted_scope: Scope, scope: Scope, is_known: BoolArray
) -> dict[str, IntArray]:
    """Return, by table, the record of `fitted` that each record of `design` duplicates, or -1.

    Only the rows in `is_known` and their units can match. The scopes are those of the two main tables.
    """
    matches = {table: np.full(len(records), -1) for table, records in design.records.items()}
    if is_known.any() and design.responses:
        matches[MAIN] = _match_rows(fitted, design, fitted_scope, scope)
        for table, units in fitted.model.units.items():
            ids = (source.records[table].frame[[*units.within, table]] for source in (fitted, design))
            matches[table] = find_id_indices(*ids)
    return {table: np.where(is_known[design.records[table].row], matches[table], -1) for table in matches}


def _match_rows(fitted: Design, design: Design, fitted_scope: Scope, scope: Scope) -> IntArray:
    """Match rows by subject, time and `within` ids. If those are not unique, the observed values must be equal too."""
    within_columns = [column for units in fitted.model.units.values() for column in units.within]
    times = {fitted.roles.time, *(group.time for group in fitted.groups.values())}
    time_columns = sorted(
        time for time in times if time and scope.has_column(time) and fitted_scope.has_column(time)
    )
    fitted_keys, keys = (
        pd.DataFrame(
            {column: source.read_ids(column) for column in (*fitted.roles.subject, *within_columns)}
            | {column: source.read_covariate(column) for column in time_columns}
        )
        for source in (fitted_scope, scope)
    )
    if (within_columns or time_columns) and not fitted_keys.duplicated().any():
        return _match_occurrences(fitted_keys, keys)

    fitted_y, y = _tabulate_values(fitted), _tabulate_values(design)
    is_continuous = np.array([response.family.support == "continuous" for response in design.responses])
    covariates = [name for name, covariate in fitted.covariates.items() if covariate.table == MAIN]
    matches = np.full(len(y), -1)
    patterns, pattern_index = np.unique(~np.isnan(y), axis=0, return_inverse=True)
    for index, is_observed in enumerate(patterns):
        # Discrete values often coincide, so their rows must also have equal covariates.
        compared_covariates = [] if (is_observed & is_continuous).any() else covariates
        fitted_frame, frame = (
            pd.concat(
                [ids, pd.DataFrame(values[:, is_observed]), source.records[MAIN].frame[compared_covariates]],
                axis=1,
            )
            for ids, values, source in ((fitted_keys, fitted_y, fitted), (keys, y, design))
        )
        rows = pattern_index.ravel() == index
        matches[rows] = _match_occurrences(fitted_frame, frame[rows])
    return matches


def _tabulate_values(design: Design) -> FloatArray:
    """Return a (rows, responses) array with the values of the main table's responses, and NaN elsewhere."""
    values = np.full((len(design.records[MAIN]), len(design.responses)), np.nan)
    for index, response in enumerate(design.responses):
        if response.table == MAIN:
            values[response.records, index] = response.y
    return values


def _match_occurrences(fitted_keys: pd.DataFrame, keys: pd.DataFrame) -> IntArray:
    """For the n-th occurrence of each row of `keys`, the index of its n-th occurrence in `fitted_keys`, or -1."""
    all_keys = pd.DataFrame(np.vstack([fitted_keys.to_numpy(object), keys.to_numpy(object)]))
    codes = all_keys.groupby(list(all_keys), dropna=False, sort=False).ngroup()
    fitted_index, index = (
        pd.MultiIndex.from_arrays([key_codes, key_codes.groupby(key_codes).cumcount()])
        for key_codes in (codes.iloc[: len(fitted_keys)], codes.iloc[len(fitted_keys) :])
    )
    return fitted_index.get_indexer(index).astype(np.int64)


def _find_single_node_remainders(design: Design) -> BoolArray:
    """Return a mask of the remainders that cover one listed unit, or only unlisted ones. Index -1 (none) is False.

    A remainder over several nodes of the density concentrates their effects near a curved manifold, where
    sampling takes up to 100 times as long.
    """
    listed_counts, has_pool = np.zeros((2, len(design.remainders) + 1), np.int64)
    for response in design.responses:
        is_unlisted = design.records[response.table].unlisted[response.records]
        np.add.at(listed_counts, response.remainder[~is_unlisted], 1)
        has_pool[response.remainder[is_unlisted]] = 1
    return np.append((listed_counts + has_pool)[:-1] == 1, False)


def separate_new_values(
    fitted: Design, design: Design, record_matches: Mapping[str, IntArray]
) -> tuple[Design, Design, BoolArray]:
    """Return both designs with each value in one observation only, and a mask of the rows that add a value to the fit.

    A value in a duplicated record moves to the fitted observation if that is missing, and is otherwise
    ignored.
    """
    is_usable = _find_single_node_remainders(design)
    adds_value, pairs = np.zeros(len(design.records[MAIN]), bool), []
    for fitted_response, response in zip(fitted.responses, design.responses, strict=True):
        fitted_observation = pd.Index(fitted_response.records).get_indexer(
            pd.Index(record_matches[response.table][response.records])
        )
        is_unknown = np.append(np.isnan(fitted_response.y) & (fitted_response.remainder < 0), True)
        is_added = ~np.isnan(response.y) & is_unknown[fitted_observation]
        rows = get_observation_rows(design, response)
        remainder = np.where(
            (record_matches[MAIN][rows] < 0) & is_usable[response.remainder], response.remainder, -1
        )
        adds_value[rows[is_added | (remainder >= 0)]] = True
        fitted_y, is_moved = fitted_response.y.copy(), is_added & (fitted_observation >= 0)
        fitted_y[fitted_observation[is_moved]] = response.y[is_moved]
        y = np.where(fitted_observation >= 0, np.nan, response.y)
        pairs.append((replace(fitted_response, y=fitted_y), replace(response, y=y, remainder=remainder)))
    fitted_responses, responses = (tuple(pair[index] for pair in pairs) for index in (0, 1))
    return replace(fitted, responses=fitted_responses), replace(design, responses=responses), adds_value
