"""Simulates a complete data set, one stage of outcomes at a time."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.design.build import build_design, copy_ordinal_levels, load_tables
from longwise.errors import DataError, ModelError
from longwise.model.predictors import compute_linear_predictors
from longwise.model.structure import MAIN
from longwise.simulation.effects import Effects, draw_group_effects
from longwise.simulation.events import EventSimulator, parse_follow_up
from longwise.simulation.outcomes import draw_outcomes
from longwise.simulation.stages import order_stages
from longwise.simulation.table_builder import TableBuilder
from longwise.simulation.values import ValueMatcher, format_parameter_label, tabulate_values
from longwise.spec import Model, load_model_spec
from longwise.spec.equations import parse_enrolment_rules, parse_equations
from longwise.spec.survival import FollowUpSpec
from longwise.tables import Table


@dataclass(frozen=True, eq=False)
class Simulation:
    """A simulated data set, which `fit(model, data, units=units)` fits. The other fields are the ground truth."""

    model: Model
    data: pd.DataFrame
    units: dict[str, pd.DataFrame]  # the listed units
    truth: pd.DataFrame  # the summary's first six columns, and `value`
    effects: dict[str, pd.DataFrame]  # by group: each level's ids and latent effects
    all_units: dict[str, pd.DataFrame]  # listed and unlisted units, with the column `listed`
    sums: pd.DataFrame  # for each row of `data`, each count summed over its units, such as `acts[pos]`


@dataclass(frozen=True, eq=False)
class SimulatedTables:
    """The tables of a `Simulation` that an analysis reads."""

    data: pd.DataFrame
    units: dict[str, pd.DataFrame]


class HasDesign(Protocol):
    @property
    def design(self) -> Design: ...


def simulate(
    model: Model | str | os.PathLike[str] | Mapping[str, Any],
    rows: Any,
    values: Any,
    *,
    units: Mapping[str, Any] | None = None,
    listed: int | None = None,
    seed: int | np.random.Generator | np.random.SeedSequence | None = None,
    like: HasDesign | Design | None = None,
    most_units: int = limits.MAX_SIMULATED_UNITS,
    follow_up: Any = None,
) -> Simulation:
    """Draw every outcome and event of a model at fixed parameter values.

    Parameters
    ----------
    model
        A formula, the path of a model file, or a mapping with that file's keys.
    rows
        A pandas, Polars or Arrow frame of ids, times and covariates.
    values
        A mapping from parameter labels to numbers, or a table with the summary's label columns and `value` or
        `mean`.
    units
        For each unit table, a rule that draws the units' covariates, or a frame of the units.
    listed
        The maximum number of units listed in each row. None lists all of them.
    seed
        An integer or a NumPy generator. None gives different data on each call.
    like
        An earlier fit, whose centring and coding of terms are reused.
    most_units
        The maximum number of units in a table. More raise a `LimitError`.
    follow_up
        When events are censored: a time, a column of `rows`, or a mapping with `duration`, `accrual` and
        `loss_rate`. The default is the time of the latest visit.
    """
    try:
        rng = np.random.default_rng(seed)
    except TypeError, ValueError:
        raise ModelError(f"seed must be a non-negative integer, not {seed!r}.") from None
    reference_design = getattr(like, "design", like)
    if not isinstance(reference_design, Design | None):
        raise ModelError(f"like must be an earlier fit, not {type(like).__name__}.")
    return SimulationRun(
        model,
        rows,
        values,
        rng,
        units=units,
        listed=listed,
        reference_design=reference_design,
        max_units=most_units,
        follow_up=follow_up,
    ).build_simulation()


class SimulationRun:
    """Draws `tables`, with the arguments of `simulate`. The ground truth is tabulated only by `build_simulation`."""

    def __init__(
        self,
        model: Model | str | os.PathLike[str] | Mapping[str, Any],
        rows: Any,
        values: Any,
        rng: np.random.Generator,
        *,
        units: Mapping[str, Any] | None = None,
        listed: int | None = None,
        reference_design: Design | None = None,
        max_units: int = limits.MAX_SIMULATED_UNITS,
        follow_up: Any = None,
    ) -> None:
        self._value_matcher, self._rng, self._reference_design = ValueMatcher(values), rng, reference_design
        model = copy_ordinal_levels(load_model_spec(model), reference_design)
        follow_up = parse_follow_up(follow_up, model)
        self._builder = TableBuilder(model, rows, units or {}, listed, max_units, follow_up)
        self._effects: dict[str, tuple[list[str], FloatArray]] = {}  # by group: labels, and (levels, effects)
        self._source_rows: IntArray | None = None  # with events, the index in `rows` of each row, or -1
        for outcome_names in order_stages(model):
            self._draw_stage(outcome_names)
        self.tables = SimulatedTables(*self._builder.build_tables(rng))
        if model.event:
            self._draw_events(follow_up)
        else:
            self._value_matcher.raise_if_unused(self._design)

    def _update_design(self, data: pd.DataFrame, units: dict[str, pd.DataFrame]) -> Table:
        """Build the design of `data` and `units`, and return the main table."""
        model = self._builder.model
        tables = load_tables(model, data, units)
        self._design = build_design(
            model, tables, read_outcomes=False, reference_design=self._reference_design
        )
        return tables[MAIN]

    def _draw_stage(self, outcome_names: list[str]) -> None:
        self._update_design(*self._builder.build_tables(self._rng))
        design = self._design
        response_indices = [
            index for index, response in enumerate(design.responses) if response.outcome in outcome_names
        ]
        _check_enrolment(self._builder.model, design, outcome_names)
        self._values = self._value_matcher.resolve_values(design, response_indices)
        group_names = {
            name
            for index in response_indices
            for predictor in design.responses[index].predictors
            for name in predictor.loadings
        }
        predictors = compute_linear_predictors(design, self._values, self._draw_effects(group_names))
        self._builder.write_outcomes(
            design,
            draw_outcomes(design, self._values, predictors, self._rng, response_indices=response_indices),
        )

    def _draw_events(self, follow_up: FollowUpSpec) -> None:
        main_table = self._update_design(self.tables.data, self.tables.units)
        design = self._design
        self._values = self._value_matcher.resolve_values(design, range(len(design.responses)))
        self._value_matcher.raise_if_unused(design)
        effects = self._draw_effects({name for event in design.events for name in event.group_names})
        data, self._source_rows = EventSimulator(design, main_table).simulate(
            self.tables.data,
            self._values.coefficients,
            effects,
            follow_up,
            self._builder.durations,
            self._rng,
        )
        self.tables = SimulatedTables(data, self._select_attended_units(self.tables.units, data))

    def _select_attended_units(
        self, units: dict[str, pd.DataFrame], data: pd.DataFrame
    ) -> dict[str, pd.DataFrame]:
        """Return `units` without those of the visits that an event has removed from `data`."""
        if self._source_rows is None:
            return units
        return {
            name: _select_units(self._builder.model, name, frame, data[self._source_rows >= 0])
            for name, frame in units.items()
        }

    def _draw_effects(self, group_names: set[str]) -> Effects:
        """Return the effects of `group_names`. Each group is drawn once, and reused by later stages."""
        effects: Effects = {}
        for name, group in self._design.groups.items():
            if name in group_names:
                labels = [format_parameter_label(effect) for effect in group.effects]
                if name not in self._effects:
                    self._effects[name] = labels, draw_group_effects(group, self._values, self._rng)
                drawn_labels, draws = self._effects[name]
                if undrawn_labels := set(labels) - set(drawn_labels):
                    raise ModelError(
                        f"The effect '{min(undrawn_labels)}' of {name} belongs to a level that is itself simulated, "
                        "after the group's other effects. Use a number in place of that factor."
                    )
                effects[name] = draws.take([drawn_labels.index(label) for label in labels], axis=1)
        return effects

    def build_simulation(self) -> Simulation:
        design, data, sums = self._design, self.tables.data, self._builder.build_sums()
        effect_tables = {
            name: pd.concat([design.groups[name].labels, pd.DataFrame(draws, columns=labels)], axis=1)
            for name, (labels, draws) in self._effects.items()
        }
        return Simulation(
            self._builder.model,
            data,
            self.tables.units,
            tabulate_values(design, self._values),
            effect_tables,
            self._select_attended_units(self._builder.build_all_units(design), data),
            sums if self._source_rows is None else sums.reindex(self._source_rows).reset_index(drop=True),
        )


def _select_units(model: Model, name: str, units: pd.DataFrame, visits: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the unit table `name` that belong to one of `visits`."""
    columns = list(model.units[name].within)
    keys = pd.MultiIndex.from_frame(visits[[model.columns.get(column, column) for column in columns]])
    return units[pd.MultiIndex.from_frame(units[columns]).isin(keys)].reset_index(drop=True)


def _check_enrolment(model: Model, design: Design, outcome_names: list[str]) -> None:
    """Raise if a rule on `outcome_names` selects no count for some subject, who then cannot satisfy it."""
    main_frame = design.records[MAIN].frame
    for rule_index, rule in enumerate(parse_enrolment_rules(model, parse_equations(model))):
        subject_count = len(main_frame.drop_duplicates(list(rule.subject)))
        unsatisfiable_count = subject_count - np.count_nonzero(design.constraint_rules == rule_index)
        if unsatisfiable_count and any(map(rule.includes_outcome, outcome_names)):
            raise DataError(
                f"{rule.location}: for {unsatisfiable_count:,} of the {subject_count:,} subjects this rule "
                f"selects no count of {' or '.join(rule.outcomes)}, so they cannot meet it. Give each subject a "
                "row that its `where` selects; for a rule on units, add a rule on their counts that ensures "
                "such a unit."
            )
