"""The optional groups of a fit's DataTree, which ArviZ's comparisons, predictive plots and sensitivity checks read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits

from longwise import limits
from longwise.arrays import FloatArray, IntArray
from longwise.errors import LimitError, ModelError, format_suggestion
from longwise.evaluation.cross_validation.matching import find_scored_subjects, match_subjects
from longwise.evaluation.cross_validation.outcomes import resolve_outcomes
from longwise.evaluation.cross_validation.scores import estimate_log_likelihoods
from longwise.evaluation.replicates import ObservedOutcome, Replicator
from longwise.evaluation.sensitivity import compute_log_priors
from longwise.inference.conditional.likelihood import SubjectLikelihood
from longwise.model.structure import join_labels
from longwise.posterior import netcdf
from longwise.posterior.draws import DrawSubset, make_rng, sample_prior_draws
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.result import Posterior

OPTIONAL_GROUPS = (
    "observed_data",
    "posterior_predictive",
    "prior",
    "prior_predictive",
    "log_prior",
    "log_likelihood",
)
_DRAW_DIMENSIONS = ("chain", "draw")
_MAX_EXACT_INTEGER = 2**53


def build_datatree(
    posterior: Posterior, groups: Sequence[str], subject: tuple[str, ...], draws: int | None, seed: int
) -> xr.DataTree:
    """Return the stored tree with `groups`. The parameters are as for `Fit.to_datatree`."""
    names = set(OPTIONAL_GROUPS if "all" in groups else groups)
    for name in (name for name in groups if name not in (*OPTIONAL_GROUPS, "all")):
        hint = (
            format_suggestion(str(name), OPTIONAL_GROUPS)
            or f" Choose from: all, {', '.join(OPTIONAL_GROUPS)}."
        )
        raise ModelError(f"groups: there is no optional group {name!r}.{hint}")
    if names & {"posterior_predictive", "prior_predictive"}:
        names.add("observed_data")
    for name in sorted(names):
        posterior.prepared_model.require_complete_data(f"The group {name}")
    builder, tree = _GroupBuilder(posterior, names, subject, draws, seed), netcdf.to_datatree(posterior)
    with np.errstate(all="ignore"), threadpool_limits(1):
        for name in "posterior", "sample_stats":
            tree[name] = tree[name].to_dataset().isel(draw=builder.draw_indices)
        for name in (name for name in OPTIONAL_GROUPS if name in names):
            tree[name] = getattr(builder, f"build_{name}")()
    return tree


class _GroupBuilder:
    """Each group has its own random stream, so its values do not depend on the others' random numbers."""

    def __init__(
        self, posterior: Posterior, names: set[str], subject: tuple[str, ...], draws: int | None, seed: int
    ) -> None:
        self._posterior, self._subject_columns, samples = posterior, subject, posterior.samples
        *group_rngs, self._prior_rng = make_rng(seed).spawn(len(OPTIONAL_GROUPS) + 1)
        self._rngs = dict(zip(OPTIONAL_GROUPS, group_rngs, strict=True))
        needs_effects = ("posterior_predictive" in names and self._replicator.needs_effects) or (
            "log_likelihood" in names and bool(self._likelihood[1].shared_groups)
        )
        if needs_effects and not samples.effects:
            raise ModelError("This needs the latent effects, and the fit kept none. Fit the model again.")
        chain_count = len(samples.values)
        available = samples.effect_draw_indices if needs_effects else np.arange(samples.values.shape[1])
        draw_count = len(available)
        if draws is not None:
            draw_count = min(limits.validate_integer("draws", draws, 1, limits.MAX_DRAWS), draw_count)
        selection = np.arange(draw_count) * len(available) // draw_count
        self.draw_indices, self._shape = available[selection], (chain_count, draw_count)
        self._draws = DrawSubset(
            posterior.design,
            np.concatenate(samples.values[:, self.draw_indices]),
            {name: np.concatenate(effects) for name, effects in samples.effects.items() if needs_effects},
            (np.arange(chain_count)[:, None] * len(available) + selection).ravel(),
        )
        self._coordinates = {"chain": np.arange(chain_count), "draw": self.draw_indices}

    @cached_property
    def _replicator(self) -> Replicator:
        return Replicator(
            self._posterior.design, EstimandContext(self._posterior.prepared_model).subject_index
        )

    @cached_property
    def _likelihood(self) -> tuple[np.ndarray, SubjectLikelihood, IntArray]:
        """The labels of the subjects with data, the likelihood of the untransformed columns, and their indices in it.

        A subject without data has a constant likelihood, which ArviZ reports as a failed Pareto k diagnostic.
        """
        design = self._posterior.design
        labels, subject_indices = match_subjects({"fit": self._posterior}, self._subject_columns)
        outcomes = resolve_outcomes({"fit": design}, subject_indices, always_transform=True)["fit"]
        design = replace(design, responses=tuple(outcome.response for outcome in outcomes))
        likelihood = SubjectLikelihood(design, self._posterior.prepared_model.priors, subject_indices["fit"])
        indices = find_scored_subjects(design, outcomes, subject_indices["fit"])
        return join_labels(labels).to_numpy(object)[indices], likelihood, indices

    @cached_property
    def _prior_draws(self) -> DrawSubset:
        priors = self._posterior.prepared_model.priors
        return sample_prior_draws(self._posterior.design, priors, len(self._draws), self._prior_rng)

    def _check_size(self, group: str, values_per_draw: int, limit: int) -> None:
        if values_per_draw * len(self._draws) > limit:
            raise LimitError(
                f"{group} would have {values_per_draw * len(self._draws):,} values, past the limit of {limit:,}. "
                f"Set draws={max(limit // (values_per_draw * self._shape[0]), 1)}."
            )

    def build_observed_data(self) -> xr.Dataset:
        return self._build_outcome_dataset([outcome.y for outcome in self._replicator.observed], {})

    def build_posterior_predictive(self) -> xr.Dataset:
        return self._replicate_outcomes("posterior_predictive", self._draws, self._coordinates)

    def build_prior_predictive(self) -> xr.Dataset:
        coordinates = {"chain": np.arange(1), "draw": np.arange(len(self._prior_draws))}
        return self._replicate_outcomes("prior_predictive", self._prior_draws, coordinates)

    def _replicate_outcomes(
        self, group: str, draws: DrawSubset, coordinates: dict[str, np.ndarray]
    ) -> xr.Dataset:
        replicator = self._replicator
        self._check_size(group, replicator.size, limits.MAX_PREDICTED_VALUES)
        batches = [
            replicator.draw_replicates(batch, self._rngs[group]) for batch in replicator.split_draws(draws)
        ]
        shape = [len(indices) for indices in coordinates.values()]
        arrays = [
            np.concatenate(parts).reshape(*shape, parts[0].shape[1]) for parts in zip(*batches, strict=True)
        ]
        return self._build_outcome_dataset(arrays, coordinates)

    def _build_outcome_dataset(
        self, arrays: list[FloatArray], coordinates: dict[str, np.ndarray]
    ) -> xr.Dataset:
        """Give each outcome a dimension `NAME_observation`, with its 1-based rows in the main table as `NAME_row`."""
        dataset = xr.Dataset(coords=coordinates)
        for outcome, values in zip(self._replicator.observed, arrays, strict=True):
            name = _format_variable_name(outcome.name)
            dimension = f"{name}_observation"
            dataset[name] = xr.DataArray(
                _convert_counts(outcome, values),
                dims=(*coordinates, dimension),
                coords={
                    dimension: np.arange(len(outcome.y)),
                    f"{name}_row": (dimension, outcome.row_index + 1),
                },
            )
        return dataset

    def build_prior(self) -> xr.Dataset:
        posterior = self._posterior
        samples = replace(
            posterior.samples, values=self._prior_draws.flat_values[None], statistics={}, effects={}
        )
        return netcdf.to_datatree(Posterior(posterior.prepared_model, samples, posterior.versions))[
            "posterior"
        ].to_dataset()

    def build_log_prior(self) -> xr.Dataset:
        posterior = self._posterior
        log_priors = compute_log_priors(posterior.design, posterior.prepared_model.priors, self._draws.values)
        return xr.Dataset(
            {
                _format_variable_name(key): (_DRAW_DIMENSIONS, values.reshape(self._shape))
                for key, values in log_priors.items()
            },
            self._coordinates,
        )

    def build_log_likelihood(self) -> xr.Dataset:
        """Estimate each subject's log likelihood by importance sampling.

        Leave-one-out scores average 1 / likelihood, which an estimate with log variance v inflates by exp(v).
        Adding v removes that bias to first order.
        """
        labels, likelihood, subject_indices = self._likelihood
        self._check_size("log_likelihood", len(labels), limits.MAX_SCORED_VALUES)
        first, second = estimate_log_likelihoods(
            likelihood, subject_indices, self._draws, self._rngs["log_likelihood"], lambda _: None
        )
        variance = np.nan_to_num(np.mean((first - second) ** 2, axis=0) / 4, posinf=0)
        values = (np.logaddexp(first, second) - np.log(2) + variance).reshape(*self._shape, len(labels))
        return xr.Dataset(
            {"outcomes": ((*_DRAW_DIMENSIONS, "subject"), values)}, self._coordinates | {"subject": labels}
        )


def _format_variable_name(name: str) -> str:
    """A DataTree's names cannot contain "/", nor equal a dimension's."""
    return name.replace("/", "\N{DIVISION SLASH}") + "_" * (name in _DRAW_DIMENSIONS)


def _convert_counts(outcome: ObservedOutcome, values: FloatArray) -> np.ndarray:
    """ArviZ recognises a discrete outcome by its integer type."""
    is_integral = outcome.is_count and ((np.abs(values) < _MAX_EXACT_INTEGER) & (values % 1 == 0)).all()
    return values.astype(np.int64) if is_integral else values
