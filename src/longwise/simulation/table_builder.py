"""Builds the tables of a simulation, as each stage's outcomes are drawn."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import FloatArray, expand_segments
from longwise.design import Design
from longwise.errors import DataError, ModelError, format_suggestion
from longwise.families.bounded import BOUND_DEFAULTS, CENSORING_FLAG_KEYS, CENSORING_LIMIT_DEFAULTS
from longwise.families.categorical import CategoricalFamily
from longwise.model.predictors import index_entries
from longwise.model.structure import MAIN, Response
from longwise.simulation.covariate_rules import parse_unit_rule
from longwise.simulation.encoding import build_simulation_model, invert_transform
from longwise.simulation.event_columns import list_simulated_event_columns
from longwise.simulation.events import read_durations
from longwise.simulation.stages import get_written_columns
from longwise.simulation.unit_generator import UnitGenerator
from longwise.spec import Model
from longwise.spec.equations import Equation, parse_equations
from longwise.spec.survival import FollowUpSpec


class TableBuilder:
    """The main table and the unit tables of one simulation.

    Outcomes of different stages share latent effects, so each stage needs the design of the full model. A column
    or unit table that has not been drawn yet therefore contains placeholder values.
    """

    def __init__(
        self,
        model: Model,
        rows: Any,
        units: Mapping[str, Any],
        listed: int | None,
        max_units: int,
        follow_up: FollowUpSpec | None = None,
    ) -> None:
        self.original_model = model
        self._pending_equations = {equation.name: equation for equation in parse_equations(model)}
        simulated_columns = [*self._list_pending_columns(MAIN), *list_simulated_event_columns(model)]
        headers = [model.columns.get(column, column) for column in simulated_columns]
        rows = _convert_to_pandas(rows, "rows")
        replaced_columns = [column for column in (*simulated_columns, *headers) if column in rows]
        self._rows = rows.drop(columns=replaced_columns) if replaced_columns else rows.copy(deep=False)
        if not len(self._rows):
            raise DataError("rows is empty. Give it a row for each visit to simulate.")
        unit_frames = get_unit_frames(model, units)
        input_columns = {name: list(frame) for name, frame in {MAIN: self._rows, **unit_frames}.items()}
        self.model = build_simulation_model(model, input_columns)
        self.durations = read_durations(follow_up or FollowUpSpec(), rows)
        # Until they are drawn, the events' times are distinct placeholders. Their maximum ends a spline baseline.
        max_time = np.finfo(float).tiny if self.durations is None else self.durations.max()
        for time in (event.time for event in model.event if event.time in simulated_columns):
            self._rows[time] = np.linspace(max_time, max_time / 2, len(rows))
        self._sums: dict[str, Any] = {}
        self._units: dict[str, pd.DataFrame] = {}
        self._unit_generators: dict[str, UnitGenerator] = {}
        self._all_unit_outcomes: dict[str, dict[str, Any]] = {}
        if listed is not None:
            limits.validate_integer("listed", listed, 0, limits.MAX_SIMULATED_UNITS)
        for name in units.keys() - model.units.keys():
            raise ModelError(f"units: the model has no [units.{name}].{format_suggestion(name, model.units)}")
        for name in model.units:
            self._add_units(name, unit_frames.get(name, units.get(name)), listed, max_units)

    def _add_units(self, name: str, frame_or_rule: Any, listed: int | None, max_units: int) -> None:
        count_columns = self.model.units[name].count_columns
        if not isinstance(frame_or_rule, pd.DataFrame):
            if not count_columns:
                raise ModelError(f"units.{name} has no `counts`, so give its units as a frame.")
            rule = (
                parse_unit_rule(name, frame_or_rule) if isinstance(frame_or_rule, Mapping) else frame_or_rule
            )
            self._unit_generators[name] = UnitGenerator(self.model, name, rule, listed, max_units)
        elif set(count_columns) & set(self._list_pending_columns(MAIN)):
            raise ModelError(f"units.{name}: their number is simulated, so give a rule in place of a frame.")
        else:
            self._units[name] = frame_or_rule.drop(columns=self._list_pending_columns(name), errors="ignore")

    def _list_pending_columns(self, table: str) -> list[str]:
        """Return the columns of `table` that have not been drawn yet."""
        columns = []
        for equation in self._pending_equations.values():
            columns += get_written_columns(equation) if (equation.spec.per or MAIN) == table else []
            columns += equation.total_columns if table == MAIN else ()
        return columns

    def _fill_placeholders(self, table: str, frame: pd.DataFrame) -> pd.DataFrame:
        return frame.assign(**dict.fromkeys(self._list_pending_columns(table), 1 + np.arange(len(frame)) % 3))

    def build_tables(self, rng: np.random.Generator) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
        """Return the main table and the tables of listed units, with placeholders in the pending columns."""
        data, units = self._fill_placeholders(MAIN, self._rows), {}
        for name, unit_spec in self.model.units.items():
            pending_counts = set(unit_spec.count_columns) & set(self._list_pending_columns(MAIN))
            if name not in self._units and not pending_counts:
                self._units[name] = self._unit_generators[name].generate_table(
                    self._rows, rng, enforce_enrolment=True
                )
            if pending_counts:
                rows = self._rows.assign(**{column: data[column] for column in pending_counts})
                units[name] = self._fill_placeholders(
                    name, self._unit_generators[name].generate_table(rows, rng, enforce_enrolment=False)
                )
            else:
                units[name] = self._fill_placeholders(name, self._units[name])
        return data, units

    def write_outcomes(self, design: Design, response_draws: Mapping[int, FloatArray]) -> None:
        """Store `response_draws`, keyed by response index. A record with a missing covariate gets a missing outcome."""
        outcomes: dict[str, FloatArray] = {}
        for response_index, values in response_draws.items():
            response = design.responses[response_index]
            self._check_censoring(response)
            missing_values = np.full(design.records[response.table].size.sum(), np.nan)
            outcomes.setdefault(response.outcome, missing_values)[
                index_entries(design, response).unit_index
            ] = values
        for name, values in outcomes.items():
            equation = self._pending_equations.pop(name)
            table = equation.spec.per or MAIN
            frame = self._rows if table == MAIN else self._units[table]
            frame[name] = _encode_column(equation, values[: len(frame)])
            for column in get_written_columns(equation)[1:]:
                if (untransformed := invert_transform(equation.left_side, values[: len(frame)])) is not None:
                    frame[column] = untransformed
                elif BOUND_DEFAULTS.keys() & equation.family_data.keys():
                    raise ModelError(
                        f"{equation.location}: its bounds are on the scale of '{column}', and some of the values "
                        f"drawn for {name} cannot be back-transformed to '{column}'. Model a plain column instead."
                    )
            for key in equation.family_data.keys() & CENSORING_FLAG_KEYS:
                frame[equation.family_data[key]] = 0
            if isinstance(upper_column := equation.family_data.get("censored_to"), str):
                frame[upper_column] = np.nan
            if table != MAIN:
                self._all_unit_outcomes.setdefault(table, {})[name] = _encode_column(equation, values)
                if equation.family.is_additive:
                    self._write_sums(design, equation, values)

    def _check_censoring(self, response: Response) -> None:
        equation = self._pending_equations[response.outcome]
        for key in (
            key
            for key in CENSORING_LIMIT_DEFAULTS
            if key in equation.family_data and key not in response.data
        ):
            raise DataError(
                f"{equation.location}: {key}: the rows have no column '{equation.family_data[key]}'."
            )
        for key in (key for key in CENSORING_FLAG_KEYS if key in response.data and response.data[key].any()):
            raise ModelError(
                f"{equation.location}: {key} says which values were censored, but not at what limit new ones "
                "would be. To simulate censoring, give the limits in censor_below or censor_above; to simulate "
                f"without it, leave '{equation.family_data[key]}' out of the rows."
            )

    def _write_sums(self, design: Design, equation: Equation, values: FloatArray) -> None:
        """Sum the units' `values` within each row, overall and by unit type, and fill the outcome's total columns."""
        outcome_spec, records = equation.spec, design.records[equation.spec.per or MAIN]
        record_index = expand_segments(records.size)[0]
        sums = np.zeros((len(self._rows), max(len(records.types), 1)))
        np.add.at(sums, (records.row[record_index], records.type[record_index]), values)
        for type_index, column in enumerate(self.model.units[outcome_spec.per or MAIN].count_columns):
            sums[design.records[MAIN].frame[column].isna().to_numpy(), type_index] = np.nan
        self._sums[equation.name] = _encode_column(equation, sums.sum(axis=1))
        for type_index, unit_type in enumerate(records.types):
            self._sums[f"{equation.name}[{unit_type}]"] = _encode_column(equation, sums[:, type_index])
        if isinstance(outcome_spec.total, str):
            self._rows[outcome_spec.total] = self._sums[equation.name]
        for unit_type, column in outcome_spec.total.items() if isinstance(outcome_spec.total, dict) else ():
            self._rows[column] = self._sums[f"{equation.name}[{unit_type}]"]

    def build_sums(self) -> pd.DataFrame:
        """Return, for each row, each additive outcome summed over the row's units."""
        return pd.DataFrame(self._sums, index=self._rows.index)

    def build_all_units(self, design: Design) -> dict[str, pd.DataFrame]:
        """Return each table's listed units followed by its unlisted units, which have no id, with every outcome."""
        tables = {}
        for name, outcomes in self._all_unit_outcomes.items():
            records, unit_spec, listed_units = design.records[name], self.model.units[name], self._units[name]
            record_index = expand_segments(records.size)[0][len(listed_units) :]
            key_columns = [self.model.columns.get(column, column) for column in unit_spec.within]
            unlisted_units = (
                self._rows[key_columns].iloc[records.row[record_index]].set_axis(unit_spec.within, axis=1)
            )
            for column in filter(None, [unit_spec.type, *unit_spec.unlisted]):
                unlisted_units[column] = records.frame[column].to_numpy()[record_index]
            frames = [listed_units.assign(listed=True), unlisted_units.assign(listed=False)]
            tables[name] = pd.concat(frames[: 1 + bool(len(record_index))], ignore_index=True).assign(
                **outcomes
            )
        return tables


def get_unit_frames(model: Model, units: Mapping[str, Any]) -> dict[str, pd.DataFrame]:
    """Return the entries of `units` that are frames and not covariate rules, converted to pandas."""
    return {
        name: _convert_to_pandas(frame_or_rule, f"units.{name}")
        for name, frame_or_rule in units.items()
        if name in model.units
        and not (frame_or_rule is None or callable(frame_or_rule) or isinstance(frame_or_rule, Mapping))
    }


def _encode_column(equation: Equation, values: FloatArray) -> Any:
    """Return `values` as a table column: int64 for discrete outcomes, and levels for ordinal categories."""
    family = equation.family
    if isinstance(family, CategoricalFamily):
        codes = np.where(np.isnan(values), -1, family.get_category_indices(values))
        levels = pd.Categorical.from_codes(codes, pd.Index(family.levels), ordered=True)
        if isinstance(family.levels[0], str):
            return levels
        values = np.asarray(levels, float)
    is_integer = family.support != "continuous" and (values % 1 == 0).all() and (abs(values) < 2**53).all()
    return values.astype(np.int64) if is_integer else values


def _convert_to_pandas(table: Any, location: str) -> pd.DataFrame:
    if isinstance(table, pd.DataFrame):
        return table.reset_index(drop=not any(name and name not in table for name in table.index.names))
    import narwhals as nw

    wrapped = nw.from_native(table, pass_through=True)
    if not isinstance(wrapped, nw.DataFrame):
        raise DataError(f"{location} must be a pandas, Polars or Arrow table, not {type(table).__name__}.")
    return wrapped.to_pandas()
