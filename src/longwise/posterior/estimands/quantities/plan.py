"""Evaluation of a `[[quantity]]`: marginal means of profiles, an expression of them, and contrasts of profiles."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from longwise import limits
from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.errors import LimitError, ModelError
from longwise.formula.expressions import iterate_columns
from longwise.model.parameters import ParameterValues
from longwise.model.structure import Response
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariates.info import get_mean_data_sources
from longwise.posterior.estimands.dual import get_tangent, get_value
from longwise.posterior.estimands.means.functional_syntax import list_category_probabilities
from longwise.posterior.estimands.means.least_squares import (
    check_least_squares_model,
    describe_least_squares_grid,
)
from longwise.posterior.estimands.means.marginal_means import MarginalMeans, MeanOptions
from longwise.posterior.estimands.means.outcomes import (
    OutcomeExpression,
    describe_log_argument,
    get_facet_labels,
    get_log_base,
    is_probability,
    parse_outcome_expression,
)
from longwise.posterior.estimands.means.predictor_distribution import PredictorDistribution
from longwise.posterior.estimands.means.profiles import CovariateProfile, format_fixed_values
from longwise.posterior.estimands.quantities.additive import find_additive_contrasts, is_contrast_constant
from longwise.posterior.estimands.quantities.contrasts import (
    ContrastGrid,
    build_contrast_grid,
    get_range_ends,
)
from longwise.spec.quantities import QuantitySpec

NO_EFFECT = {"ratio": 1.0, "odds ratio": 1.0, "difference": 0.0}
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class DerivedQuantity:
    """One entry of `of`."""

    name: str
    facets: tuple[str, str]  # The labels of the outcome and of the unit type.
    expression: OutcomeExpression
    responses: list[Response]
    contrast_kind: str  # Empty if the request has no contrast.
    no_effect: float
    scale: str
    # For a ratio of a log-transformed outcome, the base of the back-transformation.
    log_base: float | None = None

    @property
    def label(self) -> str:
        return ": ".join(filter(None, self.facets))


class QuantityPlan:
    """A `[[quantity]]` request, validated against the model and its data."""

    def __init__(
        self, context: EstimandContext, request: QuantitySpec, location: str, *, is_default: bool = False
    ) -> None:
        self.context, self.request, self.location, self.is_default = context, request, location, is_default
        self.is_contrast = bool(request.compare or request.each)
        self.is_subject_average = request.over == "subjects"
        self.mean_kind = request.mean or (
            "typical"
            if self.is_contrast and not (self.is_subject_average or request.weights)
            else "population"
        )
        self.grid: ContrastGrid = build_contrast_grid(context, request, location)
        self.is_point_slope = request.slope in (*request.at, *self.grid.varied, *request.each)
        self._validate_request()
        texts = _expand_categories(
            context,
            request.of
            or {response.name: response.name for response in context.design.analysis_responses.values()},
        )
        self.quantities = [self._parse_quantity(name, text) for name, text in texts.items()]
        if (row_count := len(self.quantities) * len(self.grid.contrasts)) > limits.MAX_DERIVED_ROWS:
            raise LimitError(
                f"{location}: {row_count:,} rows exceed the limit of {limits.MAX_DERIVED_ROWS:,}. "
                "List fewer values in `vary`."
            )

    @cached_property
    def exposure_columns(self) -> set[str]:
        responses = [response for quantity in self.quantities for response in quantity.responses]
        if any(
            estimand.is_total for quantity in self.quantities for estimand in quantity.expression.estimands
        ):
            responses = list(self.context.design.responses)
        return {name for response in responses for name in self.context.get_exposure_columns(response)}

    @cached_property
    def is_rate(self) -> bool:
        """Whether means are per unit of exposure. By default they are if a contrast would change the offset."""
        context, request = self.context, self.request
        if any(quantity.expression.has_functional for quantity in self.quantities):
            if request.rate and self.exposure_columns and not self.is_default:
                raise ModelError(
                    f"{self.location}: rate: a probability is not per unit of exposure. Set the exposure in `at`."
                )
            return False
        if request.rate is not None:
            return request.rate and bool(self.exposure_columns)
        compared = {*request.compare, *request.each} - context.offset_columns
        compared |= {name for determinant in compared for name in context.find_dependent_columns(determinant)}
        return bool(compared & self.exposure_columns)

    def select_contrasts(self, quantity: DerivedQuantity) -> BoolArray:
        """Return a mask of the contrasts to tabulate. Default tables omit times outside the observed range."""
        time, contrasts = self.context.time, self.grid.contrasts
        if not (self.is_default and time in self.grid.varied and contrasts):
            return np.ones(len(contrasts), bool)
        times = [profile[time] for contrast in contrasts for _, profile in contrast.signed_profiles]
        is_observed = self.context.visits.is_within_observed_times(times, quantity.responses[0])
        return is_observed.reshape(len(contrasts), -1).all(axis=1)

    def _validate_request(self) -> None:
        context, request, location = self.context, self.request, self.location
        if request.contrast and not self.is_contrast:
            raise ModelError(
                f"{location}: contrast requires columns to contrast. Name them in compare or each."
            )
        if request.weights:
            if self.is_subject_average:
                raise ModelError(
                    f'{location}: weights and over = "subjects" are two different averages. Remove one of them.'
                )
            check_least_squares_model(context, location)
        if request.enrolled and not context.rules:
            raise ModelError(f"{location}: enrolled: the model has no [[enrolled]] rule.")
        if request.enrolled and request.scale == "link":
            raise ModelError(f"{location}: enrolled changes means, and has no meaning on the link scale.")
        if column := request.slope:
            values = context.get_values(context.require_column(column, f"{location}: slope"))
            if (
                values.dtype == "category"
                or len(context.list_levels(column)) < 2
                or (self.is_point_slope and context.is_factor(column))
            ):
                raise ModelError(
                    f"{location}: slope: '{column}' is a factor or a constant, so it has no slope here."
                )
            equations = context.design.encoder.equations.values()
            if self.is_point_slope and any(
                column in get_mean_data_sources(equation).values() for equation in equations
            ):
                raise ModelError(
                    f"{location}: slope: '{column}' is a parameter of a truncated family. Use compare instead."
                )

    def _parse_quantity(self, name: str, text: str) -> DerivedQuantity:
        context, request, location = self.context, self.request, f"{self.location}: of"
        expression = parse_outcome_expression(context, text, location)
        estimands = expression.estimands
        responses = [context.design.responses[estimand.response_key.response_index] for estimand in estimands]
        if request.scale == "link" and any(estimand.is_total for estimand in estimands):
            raise ModelError(f"{location}: a total has no link scale.")
        if expression.has_functional and (request.scale == "link" or request.enrolled):
            raise ModelError(
                f"{location}: '{text}' is not available with scale = \"link\" or enrolled = true."
            )
        is_outcome = expression.is_plain and not (estimands[0].is_total or expression.has_functional)
        contrast_kind = (
            (request.contrast or self._select_default_contrast(expression, responses))
            if self.is_contrast
            else ""
        )
        lacks_odds = (
            not self._has_odds(responses[0])
            if is_outcome
            else expression.is_plain and expression.has_functional and not expression.is_probability
        )
        if contrast_kind == "odds ratio" and lacks_odds:
            raise ModelError(
                f"{self.location}: contrast: '{name}' is not a probability here, so it has no odds ratio."
            )
        is_difference = (
            expression.tree is not None
            and expression.tree.is_infix("+", "-")
            and "-" in expression.tree.operators
        )
        no_effect = NO_EFFECT.get(contrast_kind, 0.0 if request.slope or is_difference else np.nan)
        if request.no_effect is not None:
            no_effect = request.no_effect
        facet_labels = (
            get_facet_labels(context, estimands[0].response_key)
            if is_outcome and name == text
            else (context.get_label(name), "")
        )
        scale = self._describe_scale(responses[0], contrast_kind) if is_outcome else text
        if expression.functional:
            scale = expression.functional.label
        log_base = None
        if contrast_kind == "ratio" and is_outcome and not request.slope:
            if request.scale == "link" and responses[0].family.link != "identity":
                raise ModelError(
                    f"{self.location}: contrast: a ratio of {responses[0].family.link}-scale values of '{name}' "
                    'has no meaning. Use scale = "outcome", or contrast = "difference".'
                )
            if log_base := get_log_base(context, responses[0], self.location):
                scale = f"geometric mean of {describe_log_argument(context, responses[0])}"
                facet_labels = (context.model.labels.get(name, scale), facet_labels[1])
        return DerivedQuantity(
            name, facet_labels, expression, responses, contrast_kind, no_effect, scale, log_base
        )

    def _has_odds(self, response: Response) -> bool:
        family = response.family
        has_predictor_odds = family.link == "logit" and family.has_probability_link and self._is_conditional
        return self.request.scale != "link" and (is_probability(self.context, response) or has_predictor_odds)

    @property
    def _is_conditional(self) -> bool:
        return self.mean_kind == "typical" and not (
            self.is_subject_average or self.request.slope or self.request.weights
        )

    def _select_default_contrast(self, expression: OutcomeExpression, responses: list[Response]) -> str:
        if self.request.slope or self.request.scale == "link":
            return "difference"
        if expression.functional:
            return (
                "odds ratio"
                if expression.is_probability
                else "ratio"
                if expression.functional.get_link() == "log"
                else "difference"
            )
        if all(response.family.link == "log" for response in responses) and expression.is_positive:
            return "ratio"
        is_outcome = expression.is_plain and not expression.estimands[0].is_total
        return "odds ratio" if is_outcome and self._has_odds(responses[0]) else "difference"

    def _describe_scale(self, response: Response, contrast_kind: str) -> str:
        family, name = response.family, response.name
        if self.request.scale == "link":
            return (
                f"linear predictor of {name}"
                if family.link == "identity"
                else f"{family.link} scale of {name}"
            )
        if contrast_kind == "odds ratio":
            return f"odds of {'higher ' * (family.support == 'ordered')}{name}"
        if family.support == "ordered":
            return f"score of {name}"
        return f"probability of {name}" if is_probability(self.context, response) else name

    @cached_property
    def _profile_layout(self) -> tuple[list[CovariateProfile], IntArray, FloatArray]:
        """The distinct profiles, their indices as (contrasts, profiles per contrast), and their signs."""
        context, contrasts = self.context, self.grid.contrasts
        shared_columns = self.exposure_columns & context.offset_columns if self.is_rate else set()
        exposures = {name: context.get_default(name) for name in shared_columns}
        keys = [
            [frozenset((exposures | profile).items()) for _, profile in contrast.signed_profiles]
            for contrast in contrasts
        ]
        # With a canonical order, tables of the same profiles share their cached means.
        distinct_keys = sorted(
            {key for contrast_keys in keys for key in contrast_keys}, key=lambda key: repr(sorted(key))
        )
        index_by_key = {key: i for i, key in enumerate(distinct_keys)}
        return (
            [dict(key) for key in distinct_keys],
            np.array([[index_by_key[key] for key in contrast_keys] for contrast_keys in keys]),
            np.array([sign for sign, _ in contrasts[0].signed_profiles], float),
        )

    @cached_property
    def means(self) -> MarginalMeans:
        """For an average slope, the profiles at the lower end of the range precede those at the upper end."""
        request, profiles = self.request, self._profile_layout[0]
        if request.slope and not self.is_point_slope:
            ends = get_range_ends(self.context, request.slope)[:2]
            profiles = [profile | {request.slope: end} for end in ends for profile in profiles]
        slope = request.slope if self.is_point_slope else None
        options = MeanOptions(
            self.is_subject_average,
            request.enrolled,
            self.is_rate,
            slope,
            request.weights,
            is_default_each=self.is_default and bool(request.each),
        )
        return MarginalMeans(self.context, profiles, self.location, options)

    def exclude_subjects(self, subject_indices: tuple[int, ...]) -> MarginalMeans:
        """Return `means` with `subject_indices` excluded from an average over the subjects."""
        options = replace(
            self.means.options,
            excluded_subjects=subject_indices if self.is_subject_average or self.request.weights else (),
        )
        return MarginalMeans(self.context, self.means.profiles, self.location, options)

    def format_fixed_values(self, quantities: list[DerivedQuantity]) -> str:
        """Format the values of the covariates that `quantities` use and that the request does not vary."""
        context, request = self.context, self.request
        used_columns = {context.arm}
        for response in (response for quantity in quantities for response in quantity.responses):
            equation = context.design.encoder.equations[response.name]
            used_columns |= {name for node in equation.iterate_variables() for name in iterate_columns(node)}
            used_columns |= {
                source for source in get_mean_data_sources(equation).values() if isinstance(source, str)
            }
            if (
                any(
                    estimand.is_total for quantity in quantities for estimand in quantity.expression.estimands
                )
                or request.enrolled
            ):
                used_columns |= set(context.design.covariates)
        # The time is stated only if the result depends on it or the request sets it.
        dependent_columns = context.find_dependent_columns(context.time or "")
        if context.rules or context.time in request.at or not used_columns.isdisjoint(dependent_columns):
            used_columns.add(context.time)
        profiles = self.means.profiles
        if self.is_rate and not any(
            len(response.predictors) > 1 for quantity in quantities for response in quantity.responses
        ):
            used_columns -= self.exposure_columns & context.offset_columns
        if request.each and not request.slope:
            stepped_columns, fixed_values = set(request.each), self._fixed_values
            profiles = [
                {name: profile[name] for name in profile if name not in stepped_columns} | fixed_values
                for profile in profiles
            ]
        excluded_columns = {
            *self.grid.varied,
            *(
                context.model.units[response.table].type
                for quantity in quantities
                for response in quantity.responses
                if response.name != response.outcome
            ),
        }
        used_columns -= excluded_columns
        columns = [name for name in context.input_columns if name in used_columns]
        if request.weights:
            return describe_least_squares_grid(context, profiles, columns, request.weights)
        return format_fixed_values(
            context,
            profiles,
            columns,
            is_subject_average=self.is_subject_average,
        )

    @property
    def _fixed_values(self) -> CovariateProfile:
        return {
            name: self.context.parse_value(name, value, self.location)
            for name, value in self.request.at.items()
        }

    def compute_draws(self, values: ParameterValues) -> list[FloatArray]:
        """Return an array of the shape (draws, contrasts) for each quantity."""
        distribution = self.get_distribution(values)
        return [
            self.compute_contrasts(quantity, self.evaluate_profiles(quantity, distribution))
            for quantity in self.quantities
        ]

    def get_distribution(self, values: ParameterValues) -> PredictorDistribution:
        """Return the predictors' distribution. Plans with the same context share it, and its cached means."""
        cache, key = self.context.distribution_cache, (id(values), self.mean_kind)
        if key not in cache:  # The entry references `values`, so that its id is not reused.
            cache[key] = (
                values,
                PredictorDistribution.from_values(
                    self.context, values, is_typical=self.mean_kind == "typical"
                ),
            )
        return cache[key][1]

    def evaluate_profiles(
        self,
        quantity: DerivedQuantity,
        distribution: PredictorDistribution,
        means: MarginalMeans | None = None,
    ) -> FloatArray:
        """Return the values to contrast, as (draws, contrasts, profiles per contrast).

        For an additive covariate they may be one subject's values, which have the same contrast as the average.
        """
        means = means or self.means
        if not self._has_constant_contrasts(quantity, distribution, means):
            return self._compute_profile_values(quantity, distribution, means)[:, self.profile_indices]
        values = np.empty((len(distribution), *self.profile_indices.shape))
        for is_selected, is_single_pattern in (self._is_additive, True), (~self._is_additive, False):
            if is_selected.any():
                subset, indices = means.select_profiles(
                    self.profile_indices[is_selected], is_single_pattern=is_single_pattern
                )
                values[:, is_selected] = self._compute_profile_values(quantity, distribution, subset)[
                    :, indices
                ]
        return values

    @cached_property
    def _is_additive(self) -> BoolArray:
        return find_additive_contrasts(self.context, self.request, self.grid.contrasts)

    def _has_constant_contrasts(
        self, quantity: DerivedQuantity, distribution: PredictorDistribution, means: MarginalMeans
    ) -> bool:
        """Return whether the additive contrasts of `quantity` are the same for every subject."""
        estimand, *other_estimands = quantity.expression.estimands
        is_outcome = quantity.expression.is_plain and not (other_estimands or estimand.is_total)
        if not (self._is_additive.any() and is_outcome):
            return False
        subset, _ = means.select_profiles(self.profile_indices[self._is_additive], is_single_pattern=True)
        return is_contrast_constant(
            distribution,
            subset.encode_estimand(estimand)[0],
            "difference" if quantity.log_base else quantity.contrast_kind,
            is_link_scale=self.request.scale == "link",
        )

    def _compute_profile_values(
        self, quantity: DerivedQuantity, distribution: PredictorDistribution, means: MarginalMeans
    ) -> Any:
        """Return the values of `quantity` as (draws, profiles)."""
        request = self.request
        # Under a logit link a typical subject's odds are exp(linear predictor), also for ordinal outcomes.
        uses_predictor_odds = (
            quantity.contrast_kind == "odds ratio"
            and quantity.expression.is_plain
            and not quantity.expression.has_functional
            and quantity.responses[0].family.link == "logit"
            and self._is_conditional
        )
        compute_estimand = partial(
            means.compute_means,
            distribution,
            is_link_scale=uses_predictor_odds or request.scale == "link",
        )
        with np.errstate(all="ignore"):
            values: Any = quantity.expression.evaluate(compute_estimand)
            if self.is_point_slope:
                is_defined = np.isfinite(get_value(values)) & np.isfinite(get_tangent(values))
                values = np.where(is_defined, get_tangent(values), np.nan)
            elif request.slope:
                lower_values, upper_values = np.split(values, 2, axis=1)
                values = (upper_values - lower_values) / get_range_ends(self.context, request.slope)[2]
            if quantity.contrast_kind == "odds ratio":
                values = np.exp(values) if uses_predictor_odds else values / (1 - values)
            if quantity.log_base:
                values = quantity.log_base**values
        return values

    @property
    def profile_indices(self) -> IntArray:
        """For each contrast, the indices of its profiles in `means.profiles`."""
        return self._profile_layout[1]

    @np.errstate(all="ignore")
    def compute_contrasts(self, quantity: DerivedQuantity, profile_values: FloatArray) -> FloatArray:
        return _apply_contrast(profile_values, self._profile_layout[2], quantity.contrast_kind)


def _expand_categories(context: EstimandContext, texts: dict[str, str]) -> dict[str, str]:
    """Replace `probability(y)` of a categorical outcome, and a nominal outcome, by each category's probability."""
    expansions = {}
    for response in context.design.responses:
        if probabilities := list_category_probabilities(response):
            expansions[f"probability({response.name})"] = probabilities
            if response.family.support == "nominal":
                expansions[response.name] = probabilities
    expanded: dict[str, str] = {}
    for name, text in texts.items():
        probabilities = expansions.get(text.strip(), [])
        expanded |= dict(zip(probabilities, probabilities, strict=True)) if probabilities else {name: text}
    return expanded


def _apply_contrast(profile_values: FloatArray, signs: FloatArray, contrast_kind: str) -> FloatArray:
    if not contrast_kind:
        return profile_values[..., 0]
    if contrast_kind == "difference":
        result, magnitude = profile_values @ signs, np.abs(profile_values).max(axis=2)
    else:
        result = profile_values[..., signs > 0].prod(axis=2) / profile_values[..., signs < 0].prod(axis=2)
        magnitude = np.ones(1)
    # If the model implies no effect, return the exact null value, so that rounding error is not marked.
    is_null = (np.abs(result - NO_EFFECT[contrast_kind]) <= _ROUNDING_TOLERANCE * magnitude).all(axis=0)
    return np.where(is_null, NO_EFFECT[contrast_kind], result)
