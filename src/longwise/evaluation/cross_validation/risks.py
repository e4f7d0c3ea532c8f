"""The accuracy of dynamic risks, by leave-one-subject-out cross-validation or on new subjects.

A subject's risk is conditional on its own history up to the landmark, and is averaged over the posterior without
that subject. Those draws are the fit's, with PSIS weights of 1 / (the likelihood of all the subject's data).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from longwise import limits
from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding.scope import format_count
from longwise.errors import DataError
from longwise.evaluation.cross_validation.risk_metrics import RiskMetrics, RiskSample
from longwise.evaluation.cross_validation.scores import (
    SubjectScorer,
    estimate_log_likelihoods,
    make_fraction_reporter,
)
from longwise.evaluation.psis import compute_pareto_k_threshold, compute_psis_weights
from longwise.inference.conditional.likelihood import SubjectLikelihood
from longwise.inference.run import Progress
from longwise.posterior.prediction.incidence import RISK
from longwise.posterior.prediction.landmarks import compute_subject_maxima
from longwise.posterior.prediction.risks import RiskPredictor, validate_times
from longwise.posterior.result import Posterior
from longwise.tasks.runner import make_task_rng

_MIN_DRAWS, _MAX_GROUPS = 100, 100
type ProgressCallback = Callable[[Progress], None] | None


class ValidationTables(NamedTuple):
    table: pd.DataFrame
    calibration: pd.DataFrame
    subjects: pd.DataFrame
    reliable: bool
    notices: tuple[str, ...]


class _FirstEvents(NamedTuple):
    """Each subject's follow-up for one output, from the landmark to the first event that counts or competes."""

    is_at_risk: BoolArray
    time: FloatArray
    has_any_event: BoolArray
    has_scored_event: BoolArray


@dataclass(frozen=True, eq=False)
class _Fold:
    """Subjects whose risks come from one posterior. Its draws have `weights`, (draws, all subjects), or equal ones."""

    posterior: Posterior
    is_selected: BoolArray
    weights: FloatArray | None = None


def find_first_events(predictor: RiskPredictor, names: list[str], landmark: float) -> _FirstEvents:
    """Return the recorded follow-up after `landmark` of the events in `names`, indexed as `inputs.subject_index`."""
    inputs, recorded = predictor.inputs, predictor.follow_up.recorded_intervals
    subject_index, offset = inputs.subject_index, len(inputs.fitted_scope)
    subject_count = int(subject_index.max()) + 1

    def compute_maxima(name: str, values: FloatArray) -> FloatArray:
        return compute_subject_maxima(values, subject_index[recorded[name].rows - offset], subject_count)

    def find_first_time(keys: Sequence[str]) -> FloatArray:
        times = [
            -compute_maxima(
                key, np.where((part.event_count > 0) & (part.stop > landmark), -part.stop, np.nan)
            )
            for key in keys
            for part in [recorded[key]]
        ]
        return np.min([np.full(subject_count, np.inf), *times], axis=0)

    entry = np.max([-compute_maxima(name, -recorded[name].start) for name in names], axis=0)
    end = np.min([compute_maxima(name, recorded[name].stop) for name in names], axis=0)
    scored_time = find_first_time(names)
    competing_time = find_first_time([key for name in names for key in predictor.follow_up.competitors[name]])
    time = np.min([end, scored_time, competing_time], axis=0)
    is_at_risk = (entry <= landmark) & (time > landmark)
    for name in names:
        is_at_risk[subject_index[~predictor.follow_up.is_at_risk[name]]] = False
    return _FirstEvents(
        is_at_risk, time, np.minimum(scored_time, competing_time) == time, scored_time == time
    )


class RiskValidator:
    """The constructor validates the input. The parameters are those of `Fit.validate_risk`."""

    def __init__(
        self,
        posterior: Posterior,
        data: Any,
        *,
        landmark: float | Sequence[float],
        horizon: float | Sequence[float],
        groups: int = 5,
        folds: int = 10,
        draws: int = 1000,
        seed: int = 0,
    ) -> None:
        self._posterior, self._is_external = posterior, data is not None
        self._landmarks = validate_times("landmark", landmark, allow_zero=True).tolist()
        self._group_count = limits.validate_integer("groups", groups, 1, _MAX_GROUPS)
        self._fold_count = limits.validate_integer("folds", folds, 0, limits.MAX_TABLE_ROWS)
        self._seed = limits.validate_integer("seed", seed, 0, limits.MAX_SEED)
        draw_count = limits.validate_integer("draws", draws, _MIN_DRAWS, limits.MAX_DRAWS)
        self._make_predictor = partial(
            RiskPredictor, data=data, horizon=horizon, subjects="new", draws=draw_count, seed=seed
        )
        self._first = self._make_predictor(posterior, landmark=self._landmarks[0])
        self._subject_index = self._first.inputs.subject_index
        self._subject_rows = np.unique(self._subject_index, return_index=True)[1]
        self._pareto_k = np.full(len(self._subject_rows), np.nan)
        self._is_refitted = np.zeros(len(self._subject_rows), bool)
        self._notices = list[str]()
        self._failures = (
            [] if posterior.converged else ["The fit has NOT converged, so its risks cannot be trusted."]
        )

    def _list_folds(self, progress: ProgressCallback) -> list[_Fold]:
        posterior, draws, is_any = (
            self._posterior,
            self._first.prediction.draws,
            np.ones(len(self._pareto_k), bool),
        )
        if self._is_external:
            return [_Fold(posterior, is_any)]
        priors, subjects = posterior.prepared_model.priors, np.arange(len(is_any))
        estimates = estimate_log_likelihoods(
            SubjectLikelihood(posterior.design, priors, self._subject_index),
            subjects,
            draws,
            make_task_rng(self._seed, 0),
            make_fraction_reporter(progress, "Weighting the draws"),
        )
        log_weights, self._pareto_k = compute_psis_weights(-np.logaddexp(*estimates))
        is_unreliable = ~(self._pareto_k <= compute_pareto_k_threshold(len(np.unique(draws.draw_indices))))
        # Only a subject at risk at some landmark is scored.
        is_unreliable &= np.any(
            [
                find_first_events(self._first, names, landmark).is_at_risk
                for names in self._first.outputs.values()
                for landmark in self._landmarks
            ],
            axis=0,
        )
        if is_unreliable.any() and not self._fold_count:
            self._failures.append(
                f"The weights of {format_count(is_unreliable.sum(), 'subject')} are NOT reliable. Allow refits, with folds."
            )
        self._is_refitted = is_unreliable & bool(self._fold_count)
        folds = [_Fold(posterior, ~self._is_refitted, np.exp(log_weights))]
        held_out = make_task_rng(self._seed).permutation(subjects[self._is_refitted])
        scorer = SubjectScorer(posterior.design, priors, self._subject_index, len(draws), self._seed)
        fold_count = min(max(self._fold_count, 2), len(held_out))
        for number in range(fold_count):
            make_fraction_reporter(progress, "Refitting")(number / fold_count)
            samples = scorer.sample_without_subjects(held_out[number::fold_count])
            refit = Posterior(posterior.prepared_model, samples, posterior.versions)
            if not refit.converged:
                self._failures.append(f"Refit {number + 1} of {fold_count} did NOT converge.")
            folds.append(_Fold(refit, np.isin(subjects, held_out[number::fold_count])))
        return folds

    def _predict_risks(
        self, folds: list[_Fold], landmark: float, is_scored: BoolArray
    ) -> dict[tuple[str, str], FloatArray]:
        """Return (subjects, horizons) for each output. It is NaN outside `is_scored`."""
        first = self._first
        risks = {key: np.full((len(is_scored), len(first.horizons)), np.nan) for key in first.outputs}
        for fold in (fold for fold in folds if (fold.is_selected & is_scored).any()):
            predictor = self._make_predictor(fold.posterior, landmark=landmark)
            for batch in predictor.iterate_batches((fold.is_selected & is_scored)[self._subject_index]):
                subjects = self._subject_index[batch.rows]
                for key, values in predictor.compute_risks(batch, first.horizons).items():
                    risks[key][subjects] = (
                        values.mean(axis=0)
                        if fold.weights is None
                        else np.einsum("ds,dsh->sh", fold.weights[:, subjects], values)
                    )
        return risks

    def _iterate_samples(
        self, folds: list[_Fold], landmark: float
    ) -> Iterator[tuple[dict[str, Any], IntArray, RiskSample]]:
        """Yield the labels, the subjects at risk and their sample, for each event and horizon."""
        predictor = self._make_predictor(self._posterior, landmark=landmark)
        follow_up = {
            key: find_first_events(predictor, names, landmark)
            for key, names in predictor.outputs.items()
            if key[1] == RISK
        }
        is_scored = np.any([events.is_at_risk for events in follow_up.values()], axis=0)
        if not is_scored.any():
            raise DataError(
                f"No subject of {predictor.inputs.scope.table.name} is at risk at the landmark {landmark:g}. The "
                "data need the events' columns, and follow-up that is longer than the landmark."
            )
        self._notices += predictor.warnings
        risks = self._predict_risks(folds, landmark, is_scored)
        for key, (is_at_risk, time, has_any_event, has_scored_event) in follow_up.items():
            subjects = np.flatnonzero(is_at_risk & np.isfinite(risks[key]).all(axis=1))
            if excluded_count := is_at_risk.sum() - len(subjects):
                self._notices.append(
                    f"{key[0]}: {format_count(excluded_count, 'subject')} left out, for a missing covariate."
                )
            for column, horizon in enumerate(predictor.horizons.tolist() if len(subjects) else ()):
                sample = RiskSample(
                    risks[key][:, column], time, has_any_event, has_scored_event, landmark + horizon
                )
                sample = sample.select_subjects(subjects)
                yield {"event": key[0], "landmark": landmark, "horizon": horizon}, subjects, sample

    def build_tables(self, progress: ProgressCallback = None) -> ValidationTables:
        metrics, calibration, subject_tables, rng = [], [], [], make_task_rng(self._seed, 1)
        with threadpool_limits(1):
            folds = self._list_folds(progress)
            for number, landmark in enumerate(self._landmarks):
                make_fraction_reporter(progress, "Predicting")(number / len(self._landmarks))
                for labels, subjects, sample in self._iterate_samples(folds, landmark):
                    summary = _summarize_metrics(sample, rng)
                    metrics += [
                        labels | {"metric": name} | row | _count_subjects(sample)
                        for name, row in summary.items()
                    ]
                    calibration += [
                        labels | {"group": group_number} | _summarize_group(group)
                        for group_number, group in enumerate(sample.split_by_risk(self._group_count), 1)
                    ]
                    subject_tables.append(
                        self._first.build_labels(self._subject_rows[subjects]).assign(
                            **labels,
                            risk=sample.risk,
                            pareto_k=self._pareto_k[subjects],
                            refitted=self._is_refitted[subjects],
                        )
                    )
        table = pd.DataFrame(metrics)
        if table["estimate"].isna().any():
            self._notices.append(
                "A metric is empty where follow-up ends before the horizon, or where there is no case or no control."
            )
        return ValidationTables(
            table,
            pd.DataFrame(calibration),
            pd.concat(subject_tables, ignore_index=True),
            not self._failures,
            tuple(dict.fromkeys([*self._notices, *self._failures])),
        )


def _count_subjects(sample: RiskSample) -> dict[str, int]:
    return {
        "at_risk": len(sample.risk),
        "cases": int(sample.is_case.sum()),
        "censored": int(sample.is_censored.sum()),
    }


def _summarize_metrics(sample: RiskSample, rng: np.random.Generator) -> dict[str, dict[str, float]]:
    """Return each metric with its bootstrap standard error and a 95% interval."""
    estimates = pd.Series(sample.compute_metrics(), RiskMetrics._fields)
    replicates = pd.DataFrame(sample.bootstrap_metrics(rng), columns=estimates.index).loc[
        :, estimates.notna()
    ]
    columns = {"estimate": estimates, "se": replicates.std()}
    columns |= {"lower": replicates.quantile(0.025), "upper": replicates.quantile(0.975)}
    table = pd.DataFrame(columns, estimates.index)
    table.loc["observed", ["lower", "upper"]] = sample.compute_observed_interval()
    return table.to_dict("index")


def _summarize_group(sample: RiskSample) -> dict[str, float]:
    metrics, (lower, upper) = sample.compute_metrics(), sample.compute_observed_interval()
    risks = {"predicted": metrics.predicted, "observed": metrics.observed, "lower": lower, "upper": upper}
    return risks | _count_subjects(sample)
