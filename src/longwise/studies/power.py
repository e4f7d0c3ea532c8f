"""Power and sample size: how often a trial succeeds, over a grid of designs."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import FloatArray
from longwise.errors import DataError, LimitError, ModelError
from longwise.inference.settings import Settings
from longwise.model.parameters import list_parameters
from longwise.model.structure import Parameter
from longwise.posterior.result import Posterior, PreparedModel
from longwise.storage.checkpoints import TaskRecord
from longwise.studies import plots
from longwise.studies.contrast import resolve_contrast
from longwise.studies.decisions import DecisionRule, build_decision_rule
from longwise.studies.follow_up import OutcomeDropout, draw_accrual_times, select_subjects
from longwise.studies.null_values import describe_null_values, resolve_null_values
from longwise.studies.operating_characteristics import (
    DECISION_COLUMNS,
    compute_operating_characteristics,
    format_method_notes,
    format_sample_sizes,
    format_summary,
    split_printed_columns,
)
from longwise.studies.plan import ALL_KEYWORD, PowerPlan, check_size
from longwise.studies.replicate import (
    ESTIMATE_COLUMNS,
    compile_sampler,
    fit_replicate,
    get_diagnostics,
    summarize_estimand,
)
from longwise.studies.study import StudyResult, tabulate_replicates
from longwise.studies.trial import TrialSimulator, TrialSize, compute_digest
from longwise.studies.true_values import TrueValues, compute_trial_step
from longwise.tasks.runner import make_task_rng

_MAX_SIMULATION_ATTEMPTS = 10


class _SimulatedTrial(NamedTuple):
    values: dict[Parameter, float]
    record: dict[str, float]  # statistics of the simulated data
    # From the fraction of subjects recruited, to the model of their data and their number.
    prepare_look: Callable[[float], tuple[PreparedModel, int | None]]


class PowerStudy:
    def __init__(
        self, trial: TrialSimulator, plan: PowerPlan, earlier_fit: Posterior | None, settings: Settings
    ) -> None:
        self._trial, self._settings, self._replicate_count = trial, settings, plan.replicates
        if not plan.subjects:
            raise ModelError("subjects is empty. Give the sizes to try, as in subjects = [50, 100].")
        if plan.listed and not trial.model.units:
            raise ModelError("listed counts a visit's units, but the model has no [units].")
        visit_counts: list[int | None] = [*sorted(set(plan.visits))] or [None]
        listed_counts = list(dict.fromkeys(plan.listed)) or [None]
        self._rule = build_decision_rule(plan)
        self._dropout_spec = plan.dropout
        self._dropout = OutcomeDropout(plan.dropout, trial.model, trial.cohort) if plan.dropout else None
        hypotheses = [False, True] if self._rule or plan.null_values is not None else [False]
        design_count = len(set(plan.subjects)) * len(visit_counts) * len(listed_counts)
        self.fit_count = design_count * len(hypotheses) * plan.replicates
        check_size(self.fit_count * (1 + len(plan.interim)), limits.MAX_STUDY_FITS, "fits")
        self._sizes = [
            TrialSize(subject_count, *other_counts)
            for *other_counts, subject_count in product(
                visit_counts, listed_counts, sorted(set(plan.subjects))
            )
        ]
        self._scenarios = [(size, is_null) for is_null in hypotheses for size in self._sizes]
        population_size = TrialSize(trial.population_size, visit_counts[-1], None)
        self._true_values = TrueValues(
            trial, population_size, plan.values, earlier_fit, assurance=plan.assurance
        )
        self._steps = {
            visit_count: compute_trial_step(trial, population_size._replace(visits=visit_count))
            for visit_count in visit_counts
        }
        self._null_values: dict[Parameter, float] | None = None
        prepared_model = self._prepare_first_valid_replicate(self._sizes[-1])
        no_effect = self._rule.threshold if self._rule and plan.no_effect is None else plan.no_effect
        self._contrast = resolve_contrast(plan.contrast, no_effect, prepared_model)
        if any(hypotheses):
            self._null_values = resolve_null_values(
                plan.null_values,
                self._contrast,
                self._rule.sign if self._rule else 0,
                prepared_model,
                dict(zip(self._true_values.parameters, self._true_values.draws[0], strict=True)),
            )

    @property
    def fingerprint(self) -> dict[str, Any]:
        first_records = self._prepare_first_valid_replicate(self._sizes[0]).design.records
        return self._trial.fingerprint | {
            "the kind of study": "power",
            "the sizes": [self._replicate_count, self._sizes],
            "the values": compute_digest(self._true_values.draws),
            "the contrast": repr(self._contrast),
            "the decision rule": repr([self._rule, self._null_values]),
            "the dropout": repr(self._dropout_spec),
            "the simulated data": compute_digest([records.frame for records in first_records.values()]),
        }

    def _make_replicate_rng(
        self, size: TrialSize, replicate_index: int, is_null: bool = False
    ) -> np.random.Generator:
        """Key the generator by `size`, so that a design's results do not depend on the rest of the grid."""
        size_key = (0 if count is None else count + 1 for count in size)
        return make_task_rng(self._settings.seed, *size_key, replicate_index, *[1] * is_null)

    def _simulate_trial(
        self, size: TrialSize, rng: np.random.Generator, is_null: bool = False
    ) -> _SimulatedTrial:
        values, record = self._true_values.draw_values(self._steps[size.visits], rng), {}
        if is_null and self._null_values:
            values |= self._null_values
        reference_design = self._true_values.reference_design
        simulation = self._trial.simulate_data(size, values, rng, reference_design=reference_design)
        if self._dropout:
            simulation, record["dropout"] = self._dropout.apply(simulation, rng)
        if not self._has_interim_looks:
            prepared_model = self._trial.prepare_analysis(simulation, rng, reference_design)
            return _SimulatedTrial(values, record, lambda _: (prepared_model, size.subjects))
        simulation = self._trial.mask_outcomes(simulation, rng)
        accrual_times = draw_accrual_times(simulation.data, self._trial.cohort, rng)
        subject_column = self._trial.cohort.require_subject_column()

        def prepare_look(fraction: float) -> tuple[PreparedModel, int]:
            recruited = select_subjects(simulation, accrual_times < fraction, subject_column)
            return (
                self._trial.prepare_model(recruited, reference_design),
                recruited.data[subject_column].nunique(),
            )

        return _SimulatedTrial(values, record, prepare_look)

    @property
    def _has_interim_looks(self) -> bool:
        return self._rule is not None and len(self._rule.looks) > 1

    def _prepare_first_valid_replicate(self, size: TrialSize, fraction: float = 1.0) -> PreparedModel:
        """Skip data sets that fail validation, and raise if `_MAX_SIMULATION_ATTEMPTS` in a row do."""

        def prepare_replicate(replicate_index: int) -> PreparedModel:
            rng = self._make_replicate_rng(size, replicate_index)
            return self._simulate_trial(size, rng).prepare_look(fraction)[0]

        for replicate_index in range(_MAX_SIMULATION_ATTEMPTS - 1):
            try:
                return prepare_replicate(replicate_index)
            except DataError, LimitError:
                continue
        return prepare_replicate(_MAX_SIMULATION_ATTEMPTS)

    def prepare_run(self) -> None:
        fractions = [look.fraction for look in self._rule.looks] if self._rule else [1.0]
        for size, fraction in product(self._sizes, fractions):
            prepared_model = self._prepare_first_valid_replicate(size, fraction)
            self._contrast(prepared_model, self._true_values.draws[:1])
            compile_sampler(prepared_model)

    def __call__(self, task_index: int) -> TaskRecord:
        """Run one trial. Task indices cycle through the scenarios, so the remaining time can be estimated early."""
        replicate_index, scenario_index = divmod(task_index, len(self._scenarios))
        size, is_null = self._scenarios[scenario_index]
        rng = self._make_replicate_rng(size, replicate_index, is_null)
        trial = self._simulate_trial(size, rng, is_null)
        if self._rule:
            posterior, draws, record = self._run_looks(self._rule, trial, rng)
        else:
            (posterior, draws), record = (
                self._fit_contrast(trial.prepare_look(1.0)[0], self._settings, rng),
                {},
            )
        true_values = [trial.values[parameter] for parameter in list_parameters(posterior.design)]
        record |= summarize_estimand(draws) | trial.record
        if events := posterior.design.events:
            record["events"] = float(sum(event.count.sum() for event in events))
        record["truth"] = self._contrast(posterior.prepared_model, np.array([true_values])).item()
        if not np.isfinite([record[name] for name in ("lower", "median", "upper", "truth")]).all():
            raise DataError("The contrast has no finite value.")
        return get_diagnostics(posterior) | record

    def _fit_contrast(
        self, prepared_model: PreparedModel, settings: Settings, rng: np.random.Generator
    ) -> tuple[Posterior, FloatArray]:
        posterior = fit_replicate(prepared_model, settings, rng)
        draws = self._contrast(prepared_model, posterior.samples.values)
        if np.isnan(draws).any():
            raise DataError("The contrast has no finite value.")
        return posterior, draws

    def _run_looks(
        self, rule: DecisionRule, trial: _SimulatedTrial, rng: np.random.Generator
    ) -> tuple[Posterior, FloatArray, TaskRecord]:
        """Return the posterior and the contrast's draws at the look where the trial stops, and its decision."""
        record: TaskRecord = {"converged": True}
        for look_number, look in enumerate(rule.looks, 1):
            prepared_model, subject_count = trial.prepare_look(look.fraction)
            posterior, draws = self._fit_contrast(prepared_model, self._settings, rng)
            if settings := look.refine_settings(self._settings, rule.compute_probability(draws), draws.size):
                posterior, draws = self._fit_contrast(prepared_model, settings, rng)
            probability = rule.compute_probability(draws)
            record |= {
                "converged": record["converged"] and posterior.converged,
                "look": look_number,
                "recruited": subject_count,
                "probability": probability,
                "success": int(look.is_success(probability)),
            }
            if look.is_success(probability) or look.is_futile(probability):
                break
        return posterior, draws, record

    def summarize_results(self, records: list[TaskRecord]) -> StudyResult:
        scenarios = pd.DataFrame(
            [[ALL_KEYWORD if count is None else count for count in size] for size, _ in self._scenarios],
            columns=TrialSize._fields,
        )
        if self._null_values is not None:
            scenarios["hypothesis"] = ["null" if is_null else "alternative" for _, is_null in self._scenarios]
        replicate_index, scenario_index = np.divmod(np.arange(self.fit_count), len(scenarios))
        key_columns = {name: scenarios[name].to_numpy()[scenario_index] for name in scenarios}
        columns = ["truth", *ESTIMATE_COLUMNS, *(DECISION_COLUMNS if self._rule else ())]
        replicates = tabulate_replicates(
            key_columns | {"replicate": replicate_index + 1},
            records,
            columns + ["dropout"] * bool(self._dropout) + ["events"] * bool(self._trial.model.event),
        )
        size_index = scenario_index % len(self._sizes)
        summary = scenarios.loc[: len(self._sizes) - 1, list(TrialSize._fields)].join(
            pd.DataFrame(
                compute_operating_characteristics(design_rows, self._contrast.no_effect, self._rule)
                for _, design_rows in replicates.groupby(size_index)
            )
        )
        title = (
            f"Power for {self._rule.format_event(self._contrast.name)} > {self._rule.looks[-1].efficacy:g}"
            if self._rule
            else f"Power to tell {self._contrast.name} from {self._contrast.no_effect:g}"
        )
        notes = [*self._true_values.notes, *format_method_notes(self._rule)]
        notes += [] if self._null_values is None else [describe_null_values(self._null_values)]
        formatted_summary = format_summary(summary)
        return StudyResult(
            title,
            summary,
            replicates,
            self._settings.seed,
            formatted_summary,
            (*notes, *format_sample_sizes(summary)),
            partial(plots.plot_power, summary, title),
            column_groups=split_printed_columns(formatted_summary),
        )
