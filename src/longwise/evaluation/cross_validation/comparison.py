"""Compares models by their expected log predictive density (elpd) for held-out subjects."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from longwise import limits
from longwise.arrays import FloatArray, IntArray
from longwise.design.encoding.scope import format_count
from longwise.errors import LimitError, LongwiseError
from longwise.evaluation.cross_validation.matching import (
    find_scored_subjects,
    match_subjects,
    require_same_data,
    require_same_events,
)
from longwise.evaluation.cross_validation.outcomes import generate_scale_notices, resolve_outcomes
from longwise.evaluation.cross_validation.scores import (
    SubjectScorer,
    SubjectScores,
    compute_bridge_elpd,
    compute_held_out_elpd,
    compute_psis_scores,
    make_fraction_reporter,
)
from longwise.inference.density.subjects import find_shared_groups
from longwise.inference.run import Progress
from longwise.posterior.result import Posterior
from longwise.tasks.anonymize import anonymize_design, anonymize_priors
from longwise.tasks.runner import ERROR_KEY, make_task_rng, run_tasks
from longwise.tasks.workers import WorkerOptions

_MIN_DRAWS, _MCSE_WARNING_THRESHOLD = 100, 0.25
# Above this, a few draws dominate a refit's average, and the error can be far larger than its estimate.
_MAX_RELIABLE_MCSE = 0.7
_SUBJECT_COLUMNS = ("model", "elpd", "mcse", "pareto_k", "refitted")


@dataclass(frozen=True, eq=False, repr=False)
class ModelComparison:
    table: pd.DataFrame  # a row for each model, the best first
    subjects: pd.DataFrame  # a row for each model and subject, with the subject's ids
    # True if every fit and refit converged, and no score uses weights that failed the Pareto k diagnostic.
    reliable: bool
    notices: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join([self.table.to_string(index=False, float_format="{:.2f}".format), *self.notices])


def compare_fits(
    fits: Mapping[str, Posterior],
    subject: tuple[str, ...],
    *,
    folds: int,
    draws: int,
    seed: int,
    workers: WorkerOptions,
    progress: Callable[[Progress], None] | None,
) -> ModelComparison:
    """Score each of `fits` by PSIS, and refit in at most `folds` folds for the subjects whose weights fail."""
    folds = limits.validate_integer("folds", folds, 0, limits.MAX_TABLE_ROWS)
    seed = limits.validate_integer("seed", seed, 0, limits.MAX_SEED)
    for name, fit in fits.items():
        fit.prepared_model.require_complete_data(f"{name}: a comparison")
    labels, subjects = match_subjects(fits, subject)
    outcomes = resolve_outcomes({name: fit.design for name, fit in fits.items()}, subjects)
    require_same_data(fits, outcomes)
    require_same_events(fits, subjects)
    max_draws = limits.MAX_SCORED_VALUES // len(labels)
    if max_draws < _MIN_DRAWS:
        raise LimitError(f"A comparison is limited to {limits.MAX_SCORED_VALUES // _MIN_DRAWS:,} subjects.")
    draws = min(limits.validate_integer("draws", draws, _MIN_DRAWS, limits.MAX_DRAWS), max_draws)
    scores, refitted, notices, reliability_warnings = {}, {}, [*generate_scale_notices(outcomes)], list[str]()
    for name, fit in fits.items():
        # Refits reuse this design and these priors, which preserves the fit's levels and default priors.
        design = replace(fit.design, responses=tuple(outcome.response for outcome in outcomes[name]))
        scorer = SubjectScorer(
            anonymize_design(design), anonymize_priors(fit.prepared_model.priors), subjects[name], draws, seed
        )
        with threadpool_limits(1):
            estimates = scorer.estimate_subject_likelihoods(
                fit.samples, report_fraction=make_fraction_reporter(progress, f"Scoring {name}")
            )
        psis_scores = compute_psis_scores(estimates)
        refitted[name] = ~psis_scores.is_reliable & bool(folds)
        scores[name], unconverged_count = _refit_unreliable_subjects(
            scorer, estimates, psis_scores, folds, workers, progress
        )
        reliability_warnings += _iterate_reliability_warnings(
            name, fit, scores[name], unconverged_count, bool(folds)
        )
        if outer_groups := find_shared_groups(fit.design, subjects[name]):
            notices.append(
                f"{name}: a subject that is left out keeps its level of {', '.join(outer_groups)}."
            )
        if noisy_count := np.count_nonzero(
            SubjectScores.compute_mcse(scores[name].batch_errors) > _MCSE_WARNING_THRESHOLD
        ):
            notices.append(
                f"{name}: {format_count(noisy_count, 'subject')} with a Monte Carlo error above "
                f"{_MCSE_WARNING_THRESHOLD}, or far above."
            )
    # A subject without data has an elpd of 0, which would inflate the standard errors.
    scored_subjects = np.unique(
        np.concatenate(
            [find_scored_subjects(fit.design, outcomes[name], subjects[name]) for name, fit in fits.items()]
        )
    )
    subject_tables = [
        labels.rename(columns=lambda column: f"{column} (data)" if column in _SUBJECT_COLUMNS else column)
        .assign(
            **dict(
                zip(
                    _SUBJECT_COLUMNS,
                    (
                        name,
                        model_scores.elpd,
                        model_scores.compute_mcse(model_scores.batch_errors),
                        model_scores.pareto_k,
                        refitted[name],
                    ),
                    strict=True,
                )
            )
        )
        .iloc[scored_subjects]
        for name, model_scores in scores.items()
    ]
    return ModelComparison(
        _tabulate_scores(scores, refitted, scored_subjects),
        pd.concat(subject_tables, ignore_index=True),
        not reliability_warnings,
        (*notices, *reliability_warnings),
    )


def _iterate_reliability_warnings(
    name: str, fit: Posterior, scores: SubjectScores, unconverged_count: int, has_refits: bool
) -> Iterator[str]:
    if not fit.converged:
        yield f"{name} has NOT converged, so its score cannot be trusted."
    if unconverged_count:
        yield f"{name}: {format_count(unconverged_count, 'refit')} did NOT converge."
    if unreliable_count := np.count_nonzero(~scores.is_reliable):
        yield (
            f"{name}: the scores of {format_count(unreliable_count, 'subject')} are NOT reliable. "
            + (
                "They are extreme outliers under this model: check their data, or use a family with heavier tails."
                if has_refits
                else "Allow refits, with folds."
            )
        )


def _refit_unreliable_subjects(
    scorer: SubjectScorer,
    full_estimates: FloatArray,
    scores: SubjectScores,
    folds: int,
    workers: WorkerOptions,
    progress: Callable[[Progress], None] | None,
) -> tuple[SubjectScores, int]:
    """Return the updated scores and the number of unconverged refits.

    Only subjects whose importance weights failed are held out, so each refit uses nearly all the data.
    """
    unreliable_subjects = make_task_rng(scorer.seed).permutation(np.flatnonzero(~scores.is_reliable))
    if not folds or not len(unreliable_subjects):
        return scores, 0
    fold_subjects = np.array_split(unreliable_subjects, min(max(folds, 2), len(unreliable_subjects)))
    score_folds = partial(_score_by_refits, scorer, full_estimates, workers=workers, progress=progress)
    scores, unconverged_count = score_folds(scores, fold_subjects)
    # A plain average over a shared refit's draws underestimates an outlier's score. Its large Monte Carlo error
    # identifies it, and it is refitted alone.
    errors = scores.compute_mcse(scores.batch_errors)
    shared_subjects = [index for fold in fold_subjects if len(fold) > 1 for index in fold]
    if outliers := [index for index in shared_subjects if errors[index] > _MCSE_WARNING_THRESHOLD]:
        scores, outlier_unconverged_count = score_folds(scores, [np.array([index]) for index in outliers])
        unconverged_count += outlier_unconverged_count
    return scores, unconverged_count


def _score_by_refits(
    scorer: SubjectScorer,
    full_estimates: FloatArray,
    scores: SubjectScores,
    fold_subjects: list[IntArray],
    workers: WorkerOptions,
    progress: Callable[[Progress], None] | None,
) -> tuple[SubjectScores, int]:
    """Refit once without each of `fold_subjects`. Return the updated scores and the number of unconverged refits."""
    records = run_tasks(
        partial(_refit_fold, scorer, fold_subjects),
        len(fold_subjects),
        workers,
        progress=progress,
        noun="refits",
    )
    elpd, batch_errors = scores.elpd.copy(), scores.batch_errors.copy()
    for subject_indices, record in zip(fold_subjects, records, strict=True):
        if ERROR_KEY in record:
            raise LongwiseError(f"A refit failed: {record[ERROR_KEY]} With folds = 0 there are no refits.")
        held_out_estimates, is_single_subject = np.array(record["estimates"]), len(subject_indices) == 1
        elpd[subject_indices], batch_errors[:, subject_indices] = (
            compute_bridge_elpd(held_out_estimates, full_estimates[..., subject_indices])
            if is_single_subject
            else compute_held_out_elpd(held_out_estimates)
        )
    unconverged_count = sum(not record["converged"] for record in records)
    is_reliable = np.isfinite(elpd) & (scores.compute_mcse(batch_errors) <= _MAX_RELIABLE_MCSE)
    return replace(scores, elpd=elpd, batch_errors=batch_errors, is_reliable=is_reliable), unconverged_count


def _refit_fold(scorer: SubjectScorer, fold_subjects: list[IntArray], fold_index: int) -> dict[str, Any]:
    return scorer.refit_without_subjects(fold_subjects[fold_index])


def _tabulate_scores(
    scores: Mapping[str, SubjectScores], refitted: Mapping[str, np.ndarray], scored_subjects: IntArray
) -> pd.DataFrame:
    """Return a row for each model. Standard errors are across subjects, and paired for the differences."""
    elpd = pd.DataFrame({name: model_scores.elpd[scored_subjects] for name, model_scores in scores.items()})
    total_elpd, sqrt_subject_count = elpd.sum(skipna=False), np.sqrt(len(elpd))
    differences = elpd.sub(elpd[total_elpd.fillna(-np.inf).idxmax()], axis=0)
    columns = {
        "elpd": total_elpd,
        "se": elpd.std() * sqrt_subject_count,
        "difference": differences.sum(skipna=False),
        "difference_se": differences.std() * sqrt_subject_count,
        "mcse": [
            model_scores.compute_mcse(model_scores.batch_errors.sum(axis=1))
            for model_scores in scores.values()
        ],
        "subjects": len(elpd),
        "refitted": [is_refitted[scored_subjects].sum() for is_refitted in refitted.values()],
    }
    return pd.DataFrame(columns).sort_values("elpd", ascending=False).reset_index(names="model")
