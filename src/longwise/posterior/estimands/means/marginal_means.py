"""Posterior draws of estimated marginal means and totals, for a list of covariate profiles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.errors import ModelError
from longwise.families import Family
from longwise.families.functionals import Functional, FunctionalFamily
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.dual import map_linear
from longwise.posterior.estimands.means.averaging import average_rows
from longwise.posterior.estimands.means.enrolment import EnrolmentAdjustment
from longwise.posterior.estimands.means.functional_syntax import ROW_DATA_KEYS
from longwise.posterior.estimands.means.outcomes import Estimand, find_count_response
from longwise.posterior.estimands.means.predictor_distribution import PredictorDistribution
from longwise.posterior.estimands.means.profiles import CovariateProfile
from longwise.posterior.estimands.means.reference_grid import EncodedResponse, ReferenceGrid, ResponseKey
from longwise.spec.quantities import FactorWeights


@dataclass(frozen=True)
class MeanOptions:
    is_subject_average: bool  # Average over the subjects' covariates.
    is_enrolled: bool
    is_rate: bool  # Divide a mean under a log link by its exposure.
    slope_column: str | None  # The column to differentiate with respect to.
    factor_weights: FactorWeights | None = None  # If set, the means are least-squares means.
    excluded_subjects: tuple[int, ...] = ()  # Indices of the subjects to exclude from the average.
    is_single_pattern: bool = (
        False  # Use only the first of the covariate patterns in an average over subjects.
    )
    is_default_each: bool = (
        False  # The profiles are the steps of a default table, which has a lower size limit.
    )


class MarginalMeans:
    """Encodes the profiles once, and evaluates their means for any set of draws."""

    def __init__(
        self,
        context: EstimandContext,
        profiles: Sequence[CovariateProfile],
        location: str,
        options: MeanOptions,
    ) -> None:
        self.context, self.profiles, self.location, self.options = context, profiles, location, options
        self._enrolments: dict[ResponseKey | None, EnrolmentAdjustment] = {}
        self._subsets: dict[tuple[bytes, bool], MarginalMeans] = {}

    def select_profiles(
        self, indices: IntArray, *, is_single_pattern: bool
    ) -> tuple[MarginalMeans, IntArray]:
        """Return the means of the distinct profiles at `indices`, and `indices` renumbered for those means."""
        distinct_indices, new_indices = np.unique(indices, return_inverse=True)
        if (key := (distinct_indices.tobytes(), is_single_pattern)) not in self._subsets:
            profiles = [self.profiles[index] for index in distinct_indices]
            options = replace(self.options, is_single_pattern=is_single_pattern)
            self._subsets[key] = MarginalMeans(self.context, profiles, self.location, options)
        return self._subsets[key], new_indices

    def compute_means(
        self, distribution: PredictorDistribution, estimand: Estimand, *, is_link_scale: bool
    ) -> Any:
        """Return the estimand as (draws, profiles), or as a `Dual` if `options.slope_column` is set.

        If `is_link_scale`, return the first linear predictor instead of the mean.
        """
        options = self.options
        key = options, estimand, is_link_scale, tuple(frozenset(profile.items()) for profile in self.profiles)
        if key not in distribution.mean_cache and distribution.imputation_index is not None:
            distribution.mean_cache[key] = self._pool_imputations(
                distribution, estimand, is_link_scale=is_link_scale
            )
        if key not in distribution.mean_cache:
            enrolment = self._get_enrolment(estimand.response_key)
            encoded_responses = self.encode_estimand(estimand)
            weights = enrolment.reference_grid.weights
            means = average_rows(
                distribution, encoded_responses, weights, is_link_scale=is_link_scale, is_rate=options.is_rate
            )
            if (
                options.is_enrolled
                and (
                    adjustment := enrolment.compute_adjustment(
                        distribution, estimand.response_key, is_total=estimand.is_total
                    )
                ).any()
            ):
                if options.slope_column:
                    raise ModelError(
                        f"{self.location}: slope: with enrolled = true there is no derivative in "
                        f"'{options.slope_column}' where a rule applies. Use compare with two values instead."
                    )
                means = means + adjustment / (
                    _average_exposure(encoded_responses, weights) if options.is_rate else 1
                )
            distribution.mean_cache[key] = means
        return distribution.mean_cache[key]

    @cached_property
    def _means_by_imputation(self) -> list[MarginalMeans]:
        return [
            MarginalMeans(context, self.profiles, self.location, self.options)
            for context in self.context.imputations
        ]

    def _pool_imputations(
        self, distribution: PredictorDistribution, estimand: Estimand, *, is_link_scale: bool
    ) -> Any:
        """Evaluate each draw on the covariates of the imputation that it was fitted to."""

        def scatter_draws(is_selected: BoolArray, values: FloatArray) -> FloatArray:
            scattered = np.zeros((len(is_selected), len(self.profiles)))
            scattered[is_selected] = values
            return scattered

        result: Any = 0.0
        for index, means in enumerate(self._means_by_imputation):
            if (is_selected := np.asarray(distribution.imputation_index == index)).any():
                selected = replace(
                    distribution.select_draws(np.flatnonzero(is_selected)),
                    context=means.context,
                    imputation_index=None,
                )
                values = means.compute_means(selected, estimand, is_link_scale=is_link_scale)
                result = map_linear(partial(scatter_draws, is_selected), values) + result
        return result

    def encode_estimand(self, estimand: Estimand) -> list[EncodedResponse]:
        """Return the responses whose means multiply to `estimand`, encoded on the reference grid."""
        response_keys = (
            [find_count_response(self.context, estimand.response_key, self.location), estimand.response_key]
            if estimand.is_total
            else [estimand.response_key]
        )
        reference_grid = self._get_enrolment(estimand.response_key).reference_grid
        encoded_responses = [
            reference_grid.encode_response(response_key, self.options.slope_column)
            for response_key in response_keys
        ]
        if estimand.functional:
            return [self._apply_functional(encoded_responses[0], estimand.functional)]
        return encoded_responses

    def _apply_functional(self, encoded: EncodedResponse, functional: Functional) -> EncodedResponse:
        design, family = self.context.design, FunctionalFamily(encoded.family, functional)
        sources = design.encoder.equations[design.responses[encoded.response_index].name].family_data
        constants = {
            key: np.full(len(encoded.predictors[0].offset), float(source))
            for key, source in sources.items()
            if key in ROW_DATA_KEYS and not isinstance(source, str)
        }
        return replace(
            encoded,
            family=cast("Family", family),
            predictors=tuple(encoded.predictors[index] for index in family.predictor_indices),
            tangents=encoded.tangents
            and tuple(encoded.tangents[index] for index in family.predictor_indices),
            data=constants | encoded.data,
        )

    def _get_enrolment(self, response_key: ResponseKey) -> EnrolmentAdjustment:
        context, options = self.context, self.options
        unit_response_key = (
            response_key
            if options.is_subject_average and context.design.responses[response_key.response_index].table
            else None
        )
        if unit_response_key not in self._enrolments:
            reference_grid = ReferenceGrid(
                context,
                self.profiles,
                self.location,
                is_subject_average=options.is_subject_average,
                unit_response_key=unit_response_key,
                factor_weights=options.factor_weights,
                excluded_subjects=options.excluded_subjects,
                is_single_pattern=options.is_single_pattern,
                is_default_each=options.is_default_each,
            )
            self._enrolments[unit_response_key] = EnrolmentAdjustment(reference_grid)
        return self._enrolments[unit_response_key]


def _average_exposure(encoded_responses: Sequence[EncodedResponse], weights: FloatArray) -> FloatArray:
    return (
        np.exp(sum(encoded.get_log_exposure() for encoded in encoded_responses)).reshape(-1, len(weights))
        @ weights
    )
