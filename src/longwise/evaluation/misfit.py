"""Detects gross misfit: a predictive discrepancy that is large both in absolute terms and relative to its sd."""

from collections import defaultdict
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from longwise.arrays import BoolArray, FloatArray
from longwise.design import Design
from longwise.evaluation.censoring import impute_censored
from longwise.evaluation.check_statistics import MIN_SUBJECTS
from longwise.evaluation.misfit_messages import FailedCheck, format_misfit
from longwise.evaluation.misfit_statistics import (
    MIN_VALUE_COUNT,
    Discrepancy,
    compute_residuals,
    list_conditional_discrepancies,
    list_marginal_discrepancies,
)
from longwise.evaluation.replicates import ObservedOutcome, Replicator, compute_fitted_predictors
from longwise.evaluation.row_index import RowIndex, index_rows
from longwise.evaluation.weights import select_checked_indices
from longwise.model.covariance.joint import whiten_residuals
from longwise.model.predictors import index_entries
from longwise.posterior.draws import DrawSubset, make_rng, select_posterior_draws
from longwise.posterior.result import Posterior
from longwise.simulation import draw_outcomes
from longwise.simulation.outcomes import get_family_arguments

_VALUE_BUDGET, _MIN_REPLICATES, _MAX_REPLICATES = 400_000, 30, 200
# The observed statistic must lie this many sds from the replicates, and beyond all but _MAX_P of them.
_MIN_Z_SCORE, _MAX_P = 4.0, 0.005

# The terminal and the report both show the messages.
_cache: WeakKeyDictionary[Posterior, tuple[str, ...]] = WeakKeyDictionary()


def find_misfits(posterior: Posterior) -> tuple[str, ...]:
    """Return a message for each outcome that fails a check grossly, with a family or term to try."""
    if not posterior.design.responses:
        return ()
    if posterior not in _cache:
        with np.errstate(all="ignore"), threadpool_limits(1):
            failures = _find_failed_checks(posterior.select_imputation(0))
        responses = posterior.design.responses
        _cache[posterior] = tuple(
            format_misfit(
                response,
                failures[response_index],
                requires_poisson=bool(
                    (response.remainder >= 0).any() or (response.constraint_index >= 0).any()
                ),
            )
            for response_index, response in enumerate(responses)
            if failures[response_index]
        )
    return _cache[posterior]


def _find_failed_checks(posterior: Posterior) -> list[list[FailedCheck]]:
    """Return the failed checks of each response. A marginal failure takes precedence over a conditional one."""
    design, rows, rng = posterior.design, index_rows(posterior.prepared_model), make_rng(0)
    replicator = Replicator(design, rows.subject)
    replicate_count = min(max(_VALUE_BUDGET // replicator.size, _MIN_REPLICATES), _MAX_REPLICATES)
    draws = select_posterior_draws(
        design, posterior.samples, replicate_count, with_effects=bool(design.groups)
    )
    outcomes = {
        response_index: outcome
        for response_index, outcome in enumerate(replicator.observed[: len(design.responses)])
        if len(outcome.y) >= MIN_VALUE_COUNT
        and len(np.unique(rows.subject[outcome.row_index])) >= MIN_SUBJECTS
    }
    masks = {
        response_index: _select_values_unaffected_by_dropout(outcome, rows)
        for response_index, outcome in outcomes.items()
    }
    marginal = {
        response_index: list(
            list_marginal_discrepancies(
                design.responses[response_index],
                outcomes[response_index].y[mask],
                {key: column[mask] for key, column in outcomes[response_index].data.items()},
            )
        )
        for response_index, mask in masks.items()
        if mask.sum() >= MIN_VALUE_COUNT
    }
    conditional = {
        response_index: list(
            list_conditional_discrepancies(design.responses[response_index], outcome.row_index, rows)
        )
        for response_index, outcome in outcomes.items()
    }
    batches: dict[tuple[int, bool, Discrepancy], list[FloatArray]] = defaultdict(list)
    for batch in replicator.split_draws(draws):
        completed, replicated = replicator.impute_observed(batch, rng), replicator.draw_replicates(batch, rng)
        for response_index, discrepancies in marginal.items():
            for discrepancy in discrepancies:
                pair = (
                    discrepancy.compute(y[response_index][:, masks[response_index]])
                    for y in (completed, replicated)
                )
                batches[response_index, not masks[response_index].all(), discrepancy].append(
                    np.stack(np.broadcast_arrays(*pair))
                )
        for response_index, discrepancy, values in _compare_given_effects(design, conditional, batch, rng):
            batches[response_index, False, discrepancy].append(values)
    failures: list[dict[str, FailedCheck]] = [{} for _ in design.responses]
    for (response_index, is_first_visit_only, discrepancy), batch_values in batches.items():
        values = np.hstack(batch_values)
        if _is_gross(discrepancy, values):
            observed, replicated_median = np.median(values, axis=1).tolist()
            failure = FailedCheck(discrepancy.name, observed, replicated_median, is_first_visit_only)
            failures[response_index].setdefault(discrepancy.name, failure)
    return [list(by_name.values()) for by_name in failures]


def _select_values_unaffected_by_dropout(outcome: ObservedOutcome, rows: RowIndex) -> BoolArray:
    """Select all values if all subjects have equally many rows, and otherwise each subject's first time point.

    Dropout that depends on earlier values biases the later ones relative to replicates with new subjects.
    """
    subject_index = rows.subject[outcome.row_index]
    if (
        not rows.is_time_ordered
        or pd.Series(outcome.row_index).groupby(subject_index).nunique().nunique() == 1
    ):
        return np.ones(len(subject_index), bool)
    time_index = pd.Series(rows.time[outcome.row_index])
    return (time_index == time_index.groupby(subject_index).transform("min")).to_numpy()


def _compare_given_effects(
    design: Design, discrepancies: dict[int, list[Discrepancy]], draws: DrawSubset, rng: np.random.Generator
) -> Iterator[tuple[int, Discrepancy, FloatArray]]:
    """Yield each discrepancy as (2, draws): for the data, and for replicates conditional on the fitted effects.

    Neither data set is censored, since the observed censored values are imputed.
    """
    values, predictors = draws.values, compute_fitted_predictors(design, draws)
    replicates = draw_outcomes(design, values, predictors, rng, censor=False)
    for response_index, response_discrepancies in discrepancies.items():
        response, eta = design.responses[response_index], predictors[response_index]
        entries = index_entries(design, response)
        y, (parameters, data) = (
            response.y[entries.observation_index],
            get_family_arguments(response, values.family[response_index], entries),
        )
        pair = np.stack(
            [impute_censored(response, y, eta, parameters, data, rng), replicates[response_index]]
        )
        residuals = compute_residuals(response, pair, eta, parameters, data)
        indices = select_checked_indices(y, data)
        pair, residuals = pair[..., indices], residuals[..., indices]
        if response.residual:
            observed_residual = response.residual.select_observations(~np.isnan(y))
            residuals = whiten_residuals(observed_residual, values.family[response_index], residuals)
        for discrepancy in response_discrepancies:
            data_sets = residuals if discrepancy.uses_residuals else pair
            yield (
                response_index,
                discrepancy,
                np.stack([discrepancy.compute(data_set) for data_set in data_sets]),
            )


def _is_gross(discrepancy: Discrepancy, values: FloatArray) -> bool:
    """`values` is (2, draws): the statistic of the data and of the replicate at each draw."""
    observed, replicated = discrepancy.transform(values)
    differences = observed - replicated
    median_difference = np.median(differences)
    return bool(
        abs(median_difference) >= discrepancy.min_difference
        and abs(median_difference) >= _MIN_Z_SCORE * differences.std()
        and np.mean(np.sign(differences) != np.sign(median_difference)) <= _MAX_P
    )
