"""Simulates one trial from a model and a plan, and prepares its analysis."""

import hashlib
import json
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from longwise import limits
from longwise.design import Design, build_design, load_tables
from longwise.design.build import copy_ordinal_levels
from longwise.design.outcomes import list_covariate_columns
from longwise.design.priors.resolution import resolve_priors
from longwise.design.roles.roles import Roles
from longwise.design.row_selection import RowSelector
from longwise.errors import ModelError
from longwise.families.base import WEIGHTS_KEY
from longwise.formula.expressions import iterate_columns
from longwise.model.structure import MAIN
from longwise.posterior.result import Posterior, PreparedModel
from longwise.priors.rules import DEFAULT_PRIOR_RULES, PriorRules
from longwise.simulation.dataset import SimulatedTables, SimulationRun
from longwise.simulation.encoding import build_simulation_model
from longwise.simulation.events import parse_follow_up
from longwise.simulation.table_builder import TableBuilder, get_unit_frames
from longwise.spec import Model, load_model_spec
from longwise.spec.equations import infer_subject_columns, parse_equations
from longwise.spec.imputed import find_covariate_equations
from longwise.studies.cohort import CohortGenerator
from longwise.studies.plan import CohortSpec, StudyPlan
from longwise.tables import Table, read_tables
from longwise.tasks.anonymize import anonymize_ids, find_id_columns

_MIN_POPULATION_SIZE = 2_000


class TrialSize(NamedTuple):
    """A field that is None takes the plan's maximum."""

    subjects: int | None
    visits: int | None
    listed: int | None


class TrialSimulator:
    def __init__(
        self,
        model: Model,
        plan: StudyPlan,
        fitted_table: Table | None = None,
        prior_rules: PriorRules = DEFAULT_PRIOR_RULES,
    ) -> None:
        """`fitted_table` is an earlier fit's main table. The instance is sent to workers, so its ids are anonymized."""
        if any(WEIGHTS_KEY in outcome.family_keys for outcome in model.outcome):
            raise ModelError(
                f"{model.origin}: a study simulates one value for each row, so it cannot have weights."
            )
        # A requested quantity can select subjects by id, and only the one that is the contrast is needed.
        contrast = getattr(plan, "contrast", None)
        quantities = tuple(quantity for quantity in model.quantity if contrast and quantity.title == contrast)
        model = model.model_copy(
            update={"quantity": quantities}
            | dict.fromkeys(("covariance", "estimand", "hazard_ratio", "survival"), ())
        )
        self._follow_up = parse_follow_up(plan.follow_up, model) if plan.follow_up else None
        unit_columns = {name: list(frame) for name, frame in get_unit_frames(model, plan.units).items()}
        self.model, self._units, self._missing_probability = (
            build_simulation_model(model, unit_columns),
            plan.units,
            plan.missing,
        )
        self._analysis_overrides = plan.analysis.model_dump(exclude_none=True)
        self._analysis_model = load_model_spec(self.model, **self._analysis_overrides)
        self.prior_rules = prior_rules
        cohort_spec = plan.rows.model_copy(update={"pilot": None})
        self.cohort = cohort = CohortGenerator(
            cohort_spec, model, _load_pilot(model, plan, fitted_table), self._follow_up
        )
        if cohort.pilot is not None:
            # Frames of units are joined to the rows by their key columns, so those columns are not recoded.
            id_columns = find_id_columns(model).difference([cohort.time_column], *unit_columns.values())
            # Resampling renumbers the subjects anyway.
            if cohort.subject_column and getattr(plan, "subjects", None):
                id_columns.add(cohort.subject_column)
            cohort.pilot = anonymize_ids(cohort.pilot, id_columns)

    @property
    def fingerprint(self) -> dict[str, str]:
        return {
            "the model": compute_digest(
                self.model.model_dump(exclude_defaults=True), self._analysis_overrides, self.prior_rules
            ),
            "the rows": compute_digest(self.cohort.fingerprint, self._missing_probability),
            "the units": compute_digest(self._units),
        } | ({"the follow-up": repr(self._follow_up)} if self._follow_up else {})

    @property
    def population_size(self) -> int:
        """A subject count large enough that a sample includes even the pilot's rare levels."""
        return min(max(_MIN_POPULATION_SIZE, 10 * self.cohort.pilot_subject_count), limits.MAX_STUDY_SUBJECTS)

    def build_covariate_design(self, size: TrialSize, rng: np.random.Generator) -> Design:
        """Build a design with no outcomes and with placeholder units, which determines the list of parameters."""
        rows = self.cohort.draw_rows(size.subjects, size.visits, rng)
        builder = TableBuilder(
            self.model, rows, self._units, size.listed, limits.MAX_SIMULATED_UNITS, self._follow_up
        )
        return build_design(
            self.model, load_tables(self.model, *builder.build_tables(rng)), read_outcomes=False
        )

    def simulate_data(
        self, size: TrialSize, values: Any, rng: np.random.Generator, **options: Any
    ) -> SimulatedTables:
        rows = self.cohort.draw_rows(size.subjects, size.visits, rng)
        return SimulationRun(
            self.model,
            rows,
            values,
            rng,
            units=self._units,
            listed=size.listed,
            follow_up=self._follow_up,
            **options,
        ).tables

    def prepare_analysis(
        self, simulation: SimulatedTables, rng: np.random.Generator, reference_design: Design | None = None
    ) -> PreparedModel:
        """Apply missingness to `simulation` and prepare the analysis model, with the encodings of `reference_design`."""
        return self.prepare_model(self.mask_outcomes(simulation, rng), reference_design)

    def mask_outcomes(self, simulation: SimulatedTables, rng: np.random.Generator) -> SimulatedTables:
        """Return `simulation` with each outcome missing with the plan's probability `missing`."""
        if not self._missing_probability:
            return simulation
        frames = {MAIN: simulation.data.copy()} | {
            name: frame.copy() for name, frame in simulation.units.items()
        }
        for table, column in self._list_maskable_columns():
            frames[table][column] = frames[table][column].mask(
                rng.random(len(frames[table])) < self._missing_probability
            )
        return SimulatedTables(frames.pop(MAIN), frames)

    def prepare_model(self, simulation: SimulatedTables, reference_design: Design | None) -> PreparedModel:
        tables = load_tables(self._analysis_model, simulation.data, simulation.units)
        design = build_design(self._analysis_model, tables, reference_design=reference_design)
        return PreparedModel(
            self._analysis_model,
            tables,
            design,
            resolve_priors(design, self._analysis_model.flatten_priors(), self.prior_rules),
        )

    def _list_maskable_columns(self) -> list[tuple[str, str]]:
        """Return (table, column) for each outcome and total on which no other simulated column depends."""
        equations = parse_equations(self.model)
        required_columns = {column for equation in equations for column in list_covariate_columns(equation)}
        required_columns -= {next(iterate_columns(call)) for call in find_covariate_equations(equations)}
        required_columns |= {column for units in self.model.units.values() for column in units.count_columns}
        simulated_columns = [(equation.spec.per or MAIN, equation.name) for equation in equations]
        simulated_columns += [(MAIN, column) for equation in equations for column in equation.total_columns]
        return [(table, column) for table, column in simulated_columns if column not in required_columns]


def build_trial_simulator(
    model: Model, plan: StudyPlan, model_fit: Posterior | None, values_fit: Posterior | None = None
) -> TrialSimulator:
    """`model_fit` is the fit that `model` was taken from, and `values_fit` is the plan's `fit`.

    `values_fit`, or else `model_fit`, supplies the pilot, the roles and the ordinal levels. A fit's model is
    analysed with that fit's rules for default priors, and any other model with the current rules.
    """
    earlier_fit = values_fit or model_fit
    if earlier_fit is None:
        return TrialSimulator(model, plan)
    rules_fit = model_fit or earlier_fit
    has_same_formulas = _list_formulas(model) == _list_formulas(rules_fit.model)
    return TrialSimulator(
        copy_ordinal_levels(model, earlier_fit.design),
        plan.model_copy(update={"rows": _add_fitted_roles(plan.rows, model, earlier_fit.design.roles)}),
        earlier_fit.prepared_model.tables[MAIN],
        rules_fit.prepared_model.priors.rules if has_same_formulas else DEFAULT_PRIOR_RULES,
    )


def _list_formulas(model: Model) -> list[str]:
    return [outcome.formula for outcome in model.outcome] + [event.formula for event in model.event]


def _add_fitted_roles(rows: CohortSpec, model: Model, roles: Roles) -> CohortSpec:
    """Return `rows` with an earlier fit's subject and time, if it has no pilot to resolve them from."""
    has_pilot = rows.pilot is not False and (rows.pilot is not None or not rows.times)
    if has_pilot:
        return rows
    update = {}
    if roles.subject and not (
        rows.subject or rows.clusters or infer_subject_columns(model, parse_equations(model))
    ):
        update["subject"] = roles.subject[-1]
    if roles.time and not (rows.time or model.time) and roles.time != rows.visit:
        update["time"] = roles.time
    return rows.model_copy(update=update)


def _load_pilot(model: Model, plan: StudyPlan, fitted_table: Table | None) -> Table | None:
    """Return the table `rows.pilot`. The default is `fitted_table` or the model's data, unless `rows.times` is set."""
    cohort_spec = plan.rows
    uses_pilot = (
        cohort_spec.pilot
        if isinstance(cohort_spec.pilot, bool)
        else cohort_spec.pilot is not None or not cohort_spec.times
    )
    pilot_source = None if isinstance(cohort_spec.pilot, bool) else cohort_spec.pilot
    if not uses_pilot or (cohort_spec.pilot is None and fitted_table is None and model.data is None):
        return None
    if pilot_source is None and fitted_table is not None:
        return fitted_table
    return read_tables(model, {}, model.base_directory, {MAIN: pilot_source}, RowSelector(model))[MAIN]


def compute_digest(*parts: Any) -> str:
    def to_json_value(value: Any) -> Any:
        if isinstance(value, pd.DataFrame):
            return [list(map(str, value.columns)), pd.util.hash_pandas_object(value, index=False).tolist()]
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        return getattr(value, "__qualname__", None) or str(value)

    return hashlib.sha256(json.dumps(parts, default=to_json_value).encode()).hexdigest()
