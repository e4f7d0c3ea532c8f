"""A validated estimand, which imputes, analyses and pools."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray
from longwise.errors import ModelError, format_suggestion
from longwise.families.base import WEIGHTS_KEY
from longwise.families.bounded import CENSORING_FLAG_KEYS, CENSORING_LIMIT_DEFAULTS
from longwise.formula.expressions import iterate_columns
from longwise.inference.density.subjects import find_shared_groups
from longwise.model.structure import Response
from longwise.posterior.data_summary import list_linked_events
from longwise.posterior.draws import make_rng, select_posterior_draws
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.dropout.analysis import AnalysisResult, ArmComparison, pool_estimates
from longwise.posterior.estimands.dropout.conditional import ConditionalImputer
from longwise.posterior.estimands.dropout.events import SubjectEvents, read_events
from longwise.posterior.estimands.dropout.gaussian import (
    GaussianImputer,
    ImputationBatch,
    has_marginal_distribution,
)
from longwise.posterior.estimands.dropout.grid import VisitGrid
from longwise.posterior.estimands.dropout.refit import check_remaining_values
from longwise.posterior.estimands.dropout.schedule import TrialSchedule
from longwise.posterior.estimands.dropout.strategies import StrategyTransform
from longwise.posterior.prediction.chunks import make_chunk
from longwise.posterior.prediction.matched_effects import draw_matched_effects
from longwise.posterior.prediction.new_data import match_levels
from longwise.posterior.result import Posterior, PreparedModel
from longwise.spec.estimands import EstimandSpec

_BATCH_VALUES = 2_000_000  # The maximum product of draws and cells in a batch.
_CONTRASTS = {  # By the link of the analysis. The first is the default.
    "identity": ("difference",),
    "log": ("ratio", "difference"),
    "logit": ("difference", "ratio", "odds ratio"),
}


class EstimandPlan:
    """The constructor validates `request`, and needs no draws. `events` is a frame that replaces `request.events`."""

    def __init__(
        self, prepared_model: PreparedModel, request: EstimandSpec, location: str, events: Any = None
    ) -> None:
        self.request, self.location, self._priors = request, location, prepared_model.priors
        prepared_model.require_complete_data(f"{location}: an estimand after dropout")
        self.context = context = EstimandContext(prepared_model)
        response = _select_response(context, request.of, location)
        _check_model_is_supported(context, response, location)
        self.schedule = schedule = TrialSchedule(context, request.compare, location)
        if request.reference is None:
            schedule.check_default_reference()
        fill_values = {name: value for name, value in request.at.items() if name != schedule.time_column}
        self.grid = grid = VisitGrid(
            schedule, response.name, schedule.list_arms(request.reference), fill_values
        )
        self.is_measured_visit = ~np.isnan(grid.y).all(axis=0)
        self.visit_index = self._find_visit()
        stated_events = read_events(schedule, request.events if events is None else events)
        self.stated_events = stated_events.select(grid.subjects)
        self.is_excluded_row = self._find_excluded_rows(stated_events)
        check_remaining_values(response, self.is_excluded_row, location)
        self._shared_groups = find_shared_groups(grid.design, grid.subject_index)
        family = response.family
        # The analysis of an event is logistic under any link, and that of a bounded continuous outcome is linear.
        self.link = "logit" if family.has_probability_link else "log" if family.link == "log" else "identity"
        self.contrast = request.contrast or _CONTRASTS[self.link][0]
        if self.contrast not in _CONTRASTS[self.link]:
            raise ModelError(
                f"{location}: contrast must be {' or '.join(_CONTRASTS[self.link])} for the family {family.name}."
            )

    def _find_visit(self) -> int:
        """Return the index of the visit in `at`, or by default of the outcome's last visit."""
        column, context = self.schedule.time_column, self.context
        if column not in self.request.at:
            return int(np.flatnonzero(self.is_measured_visit)[-1])
        visit = context.parse_value(column, self.request.at[column], f"{self.location}: at")
        is_match = (self.schedule.visits == visit).to_numpy() & self.is_measured_visit
        if not is_match.any():
            visits = self.schedule.visits[self.is_measured_visit]
            raise ModelError(
                f"{self.location}: at: {self.grid.outcome} has no value at {column} = {self.request.at[column]}. "
                f"Its visits are {', '.join(context.format_level_label(column, visit) for visit in visits)}."
            )
        return int(is_match.argmax())

    def _find_excluded_rows(self, events: SubjectEvents) -> BoolArray:
        """Return a mask of the main rows after an event whose strategy is not `missing_at_random`."""
        rows = self.schedule.rows
        is_excluded = (
            events.find_affected_cells(rows.shape[1]) & (events.strategy != "missing_at_random")[:, None]
        )
        return np.isin(np.arange(len(self.context.subject_index)), rows[is_excluded])

    def assign_events(self, strategy: str) -> SubjectEvents:
        """Return the stated events, and one with `strategy` after the last value of each other subject."""
        is_observed = ~np.isnan(self.grid.y)
        is_observed[:, -1] |= is_observed[:, np.flatnonzero(self.is_measured_visit)[-1]]
        return self.stated_events.add_dropouts(is_observed, strategy)

    def find_missing_cells(self, is_selected_visit: BoolArray) -> BoolArray:
        return np.isnan(self.grid.y) & is_selected_visit

    @property
    def is_analysed_visit(self) -> BoolArray:
        return np.arange(self.grid.shape[1]) == self.visit_index

    def validate_analysis(self) -> None:
        """Raise the errors that `estimate_contrasts` would raise before it uses any draw."""
        self.build_comparison()
        for strategy in self.request.strategy:
            self._build_imputer(self.assign_events(strategy), self.find_missing_cells(self.is_analysed_visit))

    def _build_imputer(
        self, events: SubjectEvents, is_imputed: BoolArray
    ) -> GaussianImputer | ConditionalImputer:
        grid, shared_groups = self.grid, self._shared_groups
        grid.require_predictors(is_imputed)
        is_required = is_imputed | ~np.isnan(grid.y) & is_imputed.any(axis=1, keepdims=True)
        design = StrategyTransform(grid, events).build_design(shared_groups, is_required)
        if has_marginal_distribution(grid, shared_groups):
            return GaussianImputer(grid, design, events, is_imputed, shared_groups)
        return ConditionalImputer(grid, design, events, is_imputed, shared_groups, self._priors)

    def _iterate_batches(
        self, posterior: Posterior, events: SubjectEvents, is_imputed: BoolArray
    ) -> Iterator[ImputationBatch]:
        grid, rng = self.grid, make_rng(self.request.seed)
        draws = select_posterior_draws(
            posterior.design,
            posterior.samples,
            self.request.imputations,
            with_effects=bool(self._shared_groups),
        )
        matches = {
            name: match_levels(posterior.design, grid.design, grid.tables, name, use_fitted_levels=True)
            for name in self._shared_groups
        }
        shared_effects = draw_matched_effects(make_chunk(grid.design, matches), draws, rng)
        batch_size = max(_BATCH_VALUES // max(grid.y.size, grid.shape[1] ** 2), 1)
        return self._build_imputer(events, is_imputed).iterate_batches(draws, shared_effects, batch_size, rng)

    def iterate_imputations(
        self, posterior: Posterior, strategy: str, is_imputed: BoolArray
    ) -> Iterator[tuple[int, FloatArray]]:
        """Yield, for each batch of draws and each delta, the delta's index and the (draws, cells) imputed values."""
        grid, events, deltas = self.grid, self.assign_events(strategy), self.request.delta
        if not is_imputed.any():
            yield from ((index, np.empty((self.request.imputations, 0))) for index in range(len(deltas)))
            return
        is_affected = events.find_affected_cells(grid.shape[1])
        is_shifted = (is_affected & (grid.arm_index > 0)[:, None])[is_imputed]
        # A gap before the event is missing at random, so it must not copy the reference arm.
        is_copying = events.strategy == "copy_reference"
        is_gap = (~is_affected & is_copying[:, None])[is_imputed]
        gap_events = SubjectEvents(
            events.visit_index, np.where(is_copying, "jump_to_reference", events.strategy)
        )
        gap_batches = self._iterate_batches(posterior, gap_events, is_imputed) if is_gap.any() else None
        for draw_cells in self._iterate_batches(posterior, events, is_imputed):
            gap_values = next(gap_batches)(np.zeros(len(is_gap))) if gap_batches else 0.0
            for index, delta in enumerate(deltas):
                yield index, np.where(is_gap, gap_values, draw_cells(delta * is_shifted))

    def list_adjusted_columns(self) -> list[str]:
        """Return the subject-level covariates of the analysis."""
        columns = (name for names in self._list_adjusted_terms().values() for name in names)
        excluded = {self.schedule.time_column, *self.grid.treatment_columns}
        return [name for name in dict.fromkeys(columns) if name not in excluded]

    def _list_adjusted_terms(self) -> dict[int, tuple[str, ...]]:
        """Return the columns of each coefficient whose term varies within subjects only with the time."""
        grid = self.grid
        allowed = {*grid.subject_level_columns, self.schedule.time_column}
        columns = grid.design.coefficient_columns
        return {
            int(index): columns[index]
            for predictor in grid.response.predictors
            for index in predictor.coefficients
            if allowed.issuperset(columns[index]) and not set(columns[index]) & set(grid.treatment_columns)
        }

    def build_comparison(self) -> ArmComparison:
        grid, response = self.grid, self.grid.response
        is_analysed = grid.visit_index == self.visit_index
        grid.require_predictors(is_analysed)
        if not set(grid.treatment_columns) & set(grid.design.covariates):
            raise ModelError(f"{self.location}: compare: no formula uses '{self.schedule.arm_column}'.")
        if len(np.unique(grid.arm_index)) < len(grid.arms):
            raise ModelError(f"{self.location}: compare: an arm has no subject with complete covariates.")
        observations, adjusted = is_analysed[response.records], list(self._list_adjusted_terms())
        covariates = [
            predictor.matrix[observations][:, np.isin(predictor.coefficients, adjusted)]
            for predictor in response.predictors
        ]
        return ArmComparison(
            grid.arm_index,
            np.hstack(covariates),
            response.predictors[0].offset[observations] * (self.link == response.family.link),
            response.data.get("trials", np.ones(len(response.y)))[observations],
            self.link,
            self.contrast,
            self.location,
        )

    def estimate_contrasts(self, posterior: Posterior) -> pd.DataFrame:
        """Return one row for each strategy, delta and arm other than the reference, from the imputation model's draws."""
        grid, request, comparison = self.grid, self.request, self.build_comparison()
        is_imputed, observed = self.find_missing_cells(self.is_analysed_visit), grid.y[:, self.visit_index]
        counts = np.bincount(grid.arm_index)
        imputed_counts = np.bincount(grid.arm_index, np.isnan(observed)).astype(np.int64)
        tables = []
        for strategy in request.strategy:
            batches: list[list[AnalysisResult]] = [[] for _ in request.delta]
            for delta_index, imputed in self.iterate_imputations(posterior, strategy, is_imputed):
                y = np.tile(observed, (len(imputed), 1))
                y[:, np.isnan(observed)] = imputed
                batches[delta_index].append(comparison.analyse_outcomes(y))
            for delta, results in zip(request.delta, batches, strict=True):
                arm_means, estimates, variances = map(np.concatenate, zip(*results, strict=True))
                pooled, means = (
                    pool_estimates(estimates, variances, comparison.df, request.level),
                    arm_means.mean(0),
                )
                if self.contrast != "difference":
                    pooled |= {name: np.exp(pooled[name]) for name in ("estimate", "lower", "upper")}
                labels = {
                    "strategy": strategy,
                    "delta": delta,
                    "arm": grid.arms[1:],
                    "reference": grid.arms[0],
                }
                by_arm = {"mean": means, "n": counts, "imputed": imputed_counts}
                arm_columns = {name: values[1:] for name, values in by_arm.items()}
                arm_columns |= {f"reference_{name}": values[0] for name, values in by_arm.items()}
                tables.append(pd.DataFrame(labels | {"contrast": self.contrast} | pooled | arm_columns))
        table = pd.concat(tables, ignore_index=True)
        table.insert(0, "visit", self.schedule.visits.iloc[self.visit_index])
        table.insert(0, "outcome", grid.outcome)
        return table


def _select_response(context: EstimandContext, name: str | None, location: str) -> Response:
    responses = {response.name: response for response in context.design.responses}
    if not responses:
        raise ModelError(f"{location}: the model has no [[outcome]] to impute.")
    if linked_events := list_linked_events(context.design):
        raise ModelError(
            f"{location}: an estimand imputes from the outcomes alone, but this joint model also learns about them "
            f"from '{linked_events[0]}'. Use a quantity for its own estimate, or fit the outcomes without [[event]]."
        )
    if name is None and len(responses) > 1:
        raise ModelError(f"{location}: name the outcome with 'of'. The model has {', '.join(responses)}.")
    if name is not None and name not in responses:
        raise ModelError(f"{location}: of: there is no outcome '{name}'.{format_suggestion(name, responses)}")
    return responses[name or next(iter(responses))]


def _check_model_is_supported(context: EstimandContext, response: Response, location: str) -> None:
    design = context.design
    equations = design.encoder.equations
    outcome_columns = {next(iterate_columns(equation.left_side)) for equation in equations.values()}
    censoring_keys = {*CENSORING_FLAG_KEYS, *CENSORING_LIMIT_DEFAULTS}
    unsupported = {
        "a model with tables of units": design.model.units,
        "a model with weights": any(WEIGHTS_KEY in equation.family_data for equation in equations.values()),
        "a model with an enrolment rule": design.model.enrolled,
        "a model in which an outcome is a covariate": outcome_columns & design.covariates.keys(),
        f"the family {response.family.name}": response.family.support
        not in ("continuous", "count", "binary"),
        "a censored outcome": censoring_keys & equations[response.name].family_data.keys(),
    }
    for description, applies in unsupported.items():
        if applies:
            raise ModelError(f"{location}: estimands after dropout are not available for {description}.")
