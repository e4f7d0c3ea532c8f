"""Prior and posterior predictive checks, as tidy tables that hold no ids and no single subject's values."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from longwise import limits
from longwise.arrays import FloatArray
from longwise.design import Design
from longwise.evaluation.check_statistics import MIN_SUBJECTS, list_statistics
from longwise.evaluation.event_checks import EventReplicator
from longwise.evaluation.misfit import find_misfits
from longwise.evaluation.replicates import Replicator
from longwise.evaluation.row_index import index_rows
from longwise.evaluation.sensitivity import compute_prior_sensitivity
from longwise.families.base import WEIGHTS_KEY
from longwise.families.nominal import NominalFamily
from longwise.inference.samples import Samples
from longwise.posterior.draws import make_rng, sample_prior_draws, select_posterior_draws
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.survival.catalog import EventCatalog
from longwise.posterior.result import Posterior, PreparedModel

# The default number of replicates is _VALUE_BUDGET over the data size, clipped to these bounds.
_VALUE_BUDGET, _MIN_REPLICATES, _MAX_REPLICATES = 4_500_000, 80, 400
_LABEL_COLUMNS = {
    "overall": ["outcome", "statistic"],
    "rootogram": ["outcome", "start", "end"],
    "histogram": ["outcome", "start", "end"],
    "over_time": ["outcome", "time", "arm", "subjects", "statistic"],
    "across_visits": ["outcome", "lag", "pairs"],
    "across_outcomes": ["outcome", "outcome2"],
    "events": ["outcome", "arm", "time", "statistic"],
}
_RESULT_COLUMNS = ["observed", "lower", "median", "upper", "p"]
# The labels, then the observed and the replicated statistics as (draws, labels).
_Comparison = tuple[pd.DataFrame, FloatArray, FloatArray]


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveChecks:
    """Each table has `observed`, the replicates' 95% interval, and `p`, the proportion of replicates above `observed`."""

    overall: pd.DataFrame
    rootogram: pd.DataFrame
    histogram: pd.DataFrame
    over_time: pd.DataFrame
    across_visits: pd.DataFrame
    across_outcomes: pd.DataFrame
    events: pd.DataFrame
    sensitivity: pd.DataFrame | None  # Prior sensitivity, or None in a prior predictive check.
    replicates: int
    time: str | None  # `time` and `arm` name the columns that stratify `over_time`.
    arm: str | None
    notices: tuple[str, ...]
    misfits: tuple[str, ...] = ()  # One message for each outcome with gross misfit.

    def __repr__(self) -> str:
        table_names = [
            field.name for field in fields(self) if isinstance(getattr(self, field.name), pd.DataFrame)
        ]
        texts = [
            table.to_string(index=False, float_format="{:.3g}".format)
            for table in (self.overall, self.events)
            if len(table)
        ]
        return "\n".join([*texts, *self.misfits, *self.notices, f"Tables: {', '.join(table_names)}."])


def check_model(
    posterior: Posterior,
    *,
    prior: bool = False,
    time: str | None = None,
    arm: str | None = None,
    replicates: int | None = None,
    seed: int = 0,
) -> PredictiveChecks:
    """Run the posterior predictive checks with prior sensitivity and misfit, or the prior checks if `prior`."""
    if prior:
        return run_predictive_checks(posterior.prepared_model, None, time, arm, replicates, seed)
    first_imputation = posterior.select_imputation(0)
    checks = run_predictive_checks(
        first_imputation.prepared_model, first_imputation.samples, time, arm, replicates, seed
    )
    return replace(checks, sensitivity=compute_prior_sensitivity(posterior), misfits=find_misfits(posterior))


def run_predictive_checks(
    prepared_model: PreparedModel,
    samples: Samples | None,
    time: str | None,
    arm: str | None,
    replicates: int | None,
    seed: int,
) -> PredictiveChecks:
    """Compare the data with replicates. If `samples` is None, the parameters are drawn from their priors."""
    design, rng = prepared_model.design, make_rng(seed)
    rows = index_rows(prepared_model, time, arm)
    replicator = Replicator(design, rows.subject)
    default_count = min(
        max(_VALUE_BUDGET // max(replicator.size, len(rows.subject) * bool(design.events)), _MIN_REPLICATES),
        _MAX_REPLICATES,
    )
    replicate_count = (
        default_count if replicates is None else limits.validate_integer("replicates", replicates, 2, 100_000)
    )
    with np.errstate(all="ignore"), threadpool_limits(1):
        if samples is None:
            draws = sample_prior_draws(design, prepared_model.priors, replicate_count, rng)
        else:
            draws = select_posterior_draws(
                design, samples, replicate_count, with_effects=replicator.needs_effects
            )
        statistics, batches = list(list_statistics(replicator.observed, rows)), []
        for batch in replicator.split_draws(draws):
            replicated = replicator.draw_replicates(batch, rng)
            # Imputation requires fitted effects, so a prior check uses the recorded values.
            data = (
                replicator.impute_observed(batch, rng)
                if samples
                else [outcome.y[None] for outcome in replicator.observed]
            )
            batches.append(
                [
                    np.broadcast_arrays(statistic.compute(data), statistic.compute(replicated))
                    for statistic in statistics
                ]
            )
        incomparable_outcomes = (
            [] if samples else [design.responses[index].name for index in replicator.flagged_responses]
        )
        comparisons = {name: list[_Comparison]() for name in _LABEL_COLUMNS}
        for statistic, pairs in zip(statistics, zip(*batches, strict=True), strict=True):
            observed, replicated_values = map(np.vstack, zip(*pairs, strict=True))
            comparisons[statistic.table_name].append((statistic.labels, observed, replicated_values))
        if design.events:
            catalog = EventCatalog(EstimandContext(prepared_model))
            comparisons["events"] = [
                EventReplicator(catalog, name, rows).compare(draws, rng) for name in catalog.events
            ]
        tables = {
            name: _tabulate_comparisons(comparisons[name], incomparable_outcomes)
            if comparisons[name]
            else pd.DataFrame(columns=labels + _RESULT_COLUMNS)
            for name, labels in _LABEL_COLUMNS.items()
        }
    notices = (*_list_notices(replicator, replicate_count, samples is None), *_list_family_notices(design))
    return PredictiveChecks(
        **tables,
        sensitivity=None,
        replicates=replicate_count,
        time=rows.time_column,
        arm=rows.arm_column,
        notices=notices,
    )


def _tabulate_comparisons(comparisons: list[_Comparison], incomparable_outcomes: list[str]) -> pd.DataFrame:
    """The lines of `incomparable_outcomes` have no p."""
    labels = pd.concat([labels for labels, _, _ in comparisons], ignore_index=True)
    results = np.hstack(
        [_summarize_statistic(observed, replicated) for _, observed, replicated in comparisons]
    )
    results[-1, labels.filter(like="outcome").isin(incomparable_outcomes).any(axis=1).to_numpy()] = np.nan
    return pd.concat([labels, pd.DataFrame(results.T, columns=_RESULT_COLUMNS)], axis=1)


def _summarize_statistic(observed: FloatArray, replicated: FloatArray) -> FloatArray:
    """Return one row for each of `_RESULT_COLUMNS`. `observed` varies between draws only where values are imputed.

    A replicate in which a statistic is undefined, such as the correlation of a constant, is excluded.
    """
    defined_counts, is_tied = (
        (~np.isnan(replicated)).sum(axis=0),
        np.isclose(replicated, observed, rtol=1e-9, atol=0),
    )
    ranks = np.round(np.outer([0.025, 0.5, 0.975], np.maximum(defined_counts - 1, 0))).astype(np.int64)
    interval = np.take_along_axis(np.sort(replicated, axis=0), ranks, axis=0)
    median = np.median(observed, axis=0)
    p = np.where(
        np.isnan(median), np.nan, np.where(is_tied, 0.5, replicated > observed).sum(axis=0) / defined_counts
    )
    return np.array([median, *interval, p], float)


def _list_notices(replicator: Replicator, replicate_count: int, is_prior: bool) -> Iterator[str]:
    yield (
        f"{replicate_count} replicates from the {'priors' if is_prior else 'posterior'}, with new subjects in the same "
        f"design. Statistics of fewer than {MIN_SUBJECTS} subjects are not shown."
    )
    if replicator.shared_groups and not is_prior:
        yield f"The effects of {', '.join(replicator.shared_groups)}, which subjects share, are the fitted ones."
    if replicator.selected_groups and replicator.observed and not is_prior:
        yield (
            f"The outcomes' replicates keep the fitted effects of {', '.join(replicator.selected_groups)}, since "
            "those affect who is still measured. The events' replicates have new ones."
        )
    if flagged_names := ", ".join(replicator.observed[index].name for index in replicator.flagged_responses):
        yield (
            f"The flagged censored values of {flagged_names} are shown as recorded, beside uncensored replicates, so "
            "no p is given."
            if is_prior
            else f"The flagged censored values of {flagged_names} are imputed at each draw, and compared with "
            "uncensored replicates. An observed statistic is the median over those imputations."
        )
    if dependent_names := [outcome.name for outcome in replicator.observed if outcome.stage]:
        yield f"Replicates of {', '.join(dependent_names)} are conditional on the observed outcomes that they depend on."


def _list_family_notices(design: Design) -> Iterator[str]:
    for response in design.responses:
        if WEIGHTS_KEY in response.data:
            yield f"The statistics of {response.name} are weighted. A replicate has one value for each row."
        if isinstance(family := response.family, NominalFamily):
            codes = ", ".join(
                f"{score:g} for {label}" for score, label in zip(family.scores, family.labels, strict=True)
            )
            yield f"The statistics of {response.name} use the codes {codes}."
