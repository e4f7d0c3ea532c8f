"""Each subject's log predictive density given the other subjects, with its latent effects integrated out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import logsumexp

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.evaluation.psis import compute_pareto_k_threshold, compute_psis_weights
from longwise.inference.conditional.likelihood import SubjectLikelihood
from longwise.inference.diagnostics import compute_diagnostics
from longwise.inference.run import Progress, sample_posterior
from longwise.inference.samples import Samples, check_convergence
from longwise.inference.settings import Settings
from longwise.model.events import select_event_intervals
from longwise.model.parameters import unflatten_values
from longwise.model.structure import Response
from longwise.posterior.draws import DrawSubset, select_posterior_draws
from longwise.priors.structure import Priors
from longwise.tasks.runner import make_task_rng

# With a single antithetic pair, a draw in the Student t proposal's tails gives a likelihood estimate near 0 and
# so a very large weight. A few percent of subjects would then fail the Pareto k diagnostic and need a refit.
_MIN_PAIRS, _MAX_PAIRS, _PILOT_PAIRS, _TARGET_VARIANCE = 2, 8, 32, 0.02
_BATCH_COUNT, _BRIDGE_ITERATIONS = 20, 30


def estimate_log_likelihoods(
    likelihood: SubjectLikelihood,
    subject_indices: IntArray,
    draws: DrawSubset,
    rng: np.random.Generator,
    report_fraction: Callable[[float], None],
) -> FloatArray:
    """Return two independent estimates of each subject's log likelihood at each draw: (2, draws, subjects)."""

    def set_draw(draw_index: int) -> None:
        effects = {
            name: draws[draw_index : draw_index + 1].get_effects(name)[0] for name in likelihood.shared_groups
        }
        likelihood.set_globals(unflatten_values(draws.design, draws.flat_values[draw_index]), effects)

    with np.errstate(all="ignore"):
        squared_distance = np.nansum(
            ((draws.flat_values - draws.flat_values.mean(axis=0)) / draws.flat_values.std(axis=0)) ** 2,
            axis=1,
        )
        set_draw(int(squared_distance.argmin()))
        likelihood.fit_sites(rng)
        pilot_log_weights = likelihood.draw_log_weights(rng, _PILOT_PAIRS)[:, subject_indices]
        variance = (
            np.nanmean(np.exp(pilot_log_weights - logsumexp(pilot_log_weights, axis=0)).var(axis=0))
            * _PILOT_PAIRS**2
        )
        pair_count = int(np.clip(np.ceil(np.nan_to_num(variance) / _TARGET_VARIANCE), _MIN_PAIRS, _MAX_PAIRS))
        log_sums = np.empty((2, len(draws), len(subject_indices)))
        for draw_index in range(len(draws)):
            set_draw(draw_index)
            log_weights = likelihood.draw_log_weights(rng, 2 * pair_count)[:, subject_indices]
            log_sums[:, draw_index] = np.logaddexp.reduce(log_weights.reshape(pair_count, 2, -1))
            report_fraction((draw_index + 1) / len(draws))
    return log_sums - np.log(pair_count)


@dataclass(frozen=True, eq=False)
class SubjectScores:
    """Cross-validation scores. The last axis of each array is the subject."""

    elpd: FloatArray
    batch_errors: FloatArray  # (batches, subjects): each batch's contribution to the Monte Carlo error
    pareto_k: FloatArray
    is_reliable: BoolArray

    @staticmethod
    def compute_mcse(batch_errors: FloatArray) -> Any:
        return batch_errors.std(axis=0, ddof=1) / np.sqrt(len(batch_errors))


def _compute_batch_means(terms: FloatArray) -> FloatArray:
    """Return means over consecutive batches of draws, whose variance accounts for autocorrelation."""
    batch_starts = np.arange(_BATCH_COUNT) * len(terms) // _BATCH_COUNT
    return (
        np.add.reduceat(terms, batch_starts)
        / np.maximum(np.diff(batch_starts, append=len(terms)), 1)[:, None]
    )


def compute_psis_scores(estimates: FloatArray) -> SubjectScores:
    """Estimate the elpd by Pareto-smoothed importance sampling, with weights of 1 / (the subject's likelihood).

    One of the two `estimates` gives the weights, and the other the likelihood that is averaged. Using one
    estimate for both would bias each score downwards by approximately that estimate's variance.
    """
    elpd_estimates, batch_errors, draw_count = [], [], estimates.shape[1]
    with np.errstate(all="ignore"):
        for weight_estimates, likelihood_estimates in estimates, estimates[::-1]:
            log_weights = compute_psis_weights(-weight_estimates)[0]
            elpd_estimates.append(logsumexp(log_weights + likelihood_estimates, axis=0))
            batch_errors.append(
                _compute_batch_means(
                    draw_count
                    * (np.exp(log_weights + likelihood_estimates - elpd_estimates[-1]) - np.exp(log_weights))
                )
            )
        elpd, pareto_k = (
            np.logaddexp(*elpd_estimates) - np.log(2),
            compute_psis_weights(-np.logaddexp(*estimates))[1],
        )
    return SubjectScores(
        elpd,
        np.mean(batch_errors, axis=0),
        pareto_k,
        np.isfinite(elpd) & (pareto_k <= compute_pareto_k_threshold(draw_count)),
    )


def compute_held_out_elpd(estimates: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the elpd and its batch errors, from the `estimates` of a fit that excludes these subjects."""
    log_likelihood = np.logaddexp(*estimates) - np.log(2)
    elpd = logsumexp(log_likelihood, axis=0) - np.log(len(log_likelihood))
    return elpd, _compute_batch_means(np.exp(log_likelihood - elpd) - 1)


def compute_bridge_elpd(
    held_out_estimates: FloatArray, full_estimates: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the elpd and its batch errors for a single held-out subject, by bridge sampling (Meng and Wong).

    `held_out_estimates` come from the refit, and `full_estimates` from the fit to all the data. An outlier's
    likelihood is large only in the tails of the refit's posterior, whereas bridge sampling requires only that the
    two posteriors overlap. The bridge function uses one estimate, and the likelihood the other.
    """
    elpd = compute_held_out_elpd(held_out_estimates)[0]
    for _ in range(_BRIDGE_ITERATIONS):
        log_numerator = np.logaddexp(*(held_out_estimates[::-1] - np.logaddexp(held_out_estimates, elpd)))
        log_denominator = np.logaddexp(*-np.logaddexp(full_estimates, elpd))
        log_means = [
            logsumexp(terms, axis=0) - np.log(len(terms)) for terms in (log_numerator, log_denominator)
        ]
        # The update is damped by 1/2, because the full step oscillates when the overlap is poor.
        elpd = (elpd + log_means[0] - log_means[1]) / 2
    return elpd, _compute_batch_means(np.exp(log_numerator - log_means[0])) - _compute_batch_means(
        np.exp(log_denominator - log_means[1])
    )


def mask_outcomes(design: Design, row_mask: BoolArray) -> Design:
    """Remove the outcomes and the events of the rows in `row_mask`. Parameters, levels and centring are unchanged."""

    def iterate_masked_responses() -> Iterator[Response]:
        for response in design.responses:
            is_masked = row_mask[design.records[response.table].row[response.records]]
            y, remainder, constraint_index = (
                np.where(is_masked, np.nan, response.y),
                response.remainder.copy(),
                response.constraint_index.copy(),
            )
            remainder[is_masked] = constraint_index[is_masked] = -1
            masked = replace(response, y=y, remainder=remainder, constraint_index=constraint_index)
            vars(masked)["parameters"] = response.parameters
            yield masked

    events = tuple(select_event_intervals(event, ~row_mask[event.rows]) for event in design.events)
    return replace(design, responses=tuple(iterate_masked_responses()), events=events)


@dataclass(frozen=True, eq=False)
class SubjectScorer:
    """Estimates subjects' likelihoods under one model. It is picklable, so that workers can run refits."""

    design: Design
    priors: Priors
    subject_index: IntArray
    draw_count: int
    seed: int

    def estimate_subject_likelihoods(
        self,
        samples: Samples,
        subject_indices: IntArray | None = None,
        report_fraction: Callable[[float], None] = lambda _: None,
    ) -> FloatArray:
        """Return log likelihood estimates of shape (2, draws, subjects), for `subject_indices` or for all subjects."""
        design, rng_key = self.design, 0
        if subject_indices is None:
            subject_indices = np.arange(self.subject_index.max() + 1)
        else:
            design, rng_key = (
                mask_outcomes(design, ~np.isin(self.subject_index, subject_indices)),
                1 + int(subject_indices[0]),
            )
        likelihood = SubjectLikelihood(design, self.priors, self.subject_index)
        draws = select_posterior_draws(
            design, samples, self.draw_count, with_effects=bool(likelihood.shared_groups), allow_repeats=False
        )
        return estimate_log_likelihoods(
            likelihood, subject_indices, draws, make_task_rng(self.seed, rng_key), report_fraction
        )

    def sample_without_subjects(self, subject_indices: IntArray) -> Samples:
        settings = Settings(
            seed=int(make_task_rng(self.seed, int(subject_indices[0]), 0).integers(2**63)), threads=1
        )
        return sample_posterior(
            mask_outcomes(self.design, np.isin(self.subject_index, subject_indices)), self.priors, settings
        )

    def refit_without_subjects(self, subject_indices: IntArray) -> dict[str, Any]:
        samples = self.sample_without_subjects(subject_indices)
        has_converged = (
            check_convergence(compute_diagnostics(samples.values[..., samples.is_free])).all()
            and not samples.divergence_count
        )
        return {
            "estimates": self.estimate_subject_likelihoods(samples, subject_indices),
            "converged": bool(has_converged),
        }


def make_fraction_reporter(progress: Callable[[Progress], None] | None, text: str) -> Callable[[float], None]:
    return lambda fraction: progress(Progress(text, fraction, None)) if progress else None
