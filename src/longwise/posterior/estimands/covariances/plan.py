"""Covariances and correlations of the outcomes on the link scale: between subjects, within them and in total."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import combinations_with_replacement, product
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import FloatArray
from longwise.design.priors.scaling import find_informative_observations
from longwise.errors import LimitError, ModelError
from longwise.families.dispersion import DISPERSION_PREDICTOR
from longwise.families.observation_variance import compute_observation_variance
from longwise.formula.expressions import iterate_columns
from longwise.model.covariance.queries import compute_residual_covariance
from longwise.model.parameters import ParameterValues
from longwise.model.structure import MAIN
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariances.nesting import find_shared_groups
from longwise.posterior.estimands.covariances.structured import (
    compute_structured_covariance,
    has_inseparable_residual,
    list_structure_columns,
)
from longwise.posterior.estimands.covariates.labels import format_value
from longwise.posterior.estimands.means.outcomes import get_facet_labels, make_response_key
from longwise.posterior.estimands.means.predictor_distribution import PredictorDistribution, UnitSharing
from longwise.posterior.estimands.means.profiles import format_fixed_values
from longwise.posterior.estimands.means.reference_grid import ReferenceGrid, ResponseKey
from longwise.spec.quantities import CovarianceSpec

CovarianceComponent = Literal["between", "within", "total"]


class CovarianceVariable(NamedTuple):
    """One row or column of the covariance matrix: a response at one time."""

    response_key: ResponseKey
    label: str
    time_offset: float  # Time relative to the profile's time, or to the first of `times`.
    time: object = None  # None for the profile's time.


class CovarianceEntry(NamedTuple):
    section: str
    first: CovarianceVariable
    second: CovarianceVariable
    draws: FloatArray


class CovariancePlan:
    """A validated `[[covariance]]` request.

    With `component=None` it covers all random effects and Gaussian residuals, and no other observation noise.
    """

    def __init__(
        self,
        context: EstimandContext,
        request: CovarianceSpec,
        location: str,
        component: CovarianceComponent | None = None,
    ) -> None:
        self.context, self.request, self.location, self.component = context, request, location, component
        self.groups = self._select_groups()
        self.profile = {
            context.require_column(name, f"{location}: at"): context.parse_value(
                name, value, f"{location}: at"
            )
            for name, value in request.at.items()
        }
        self.reference_grid = ReferenceGrid(context, [self.profile], location)
        layouts = [response_layouts[0] for response_layouts in context.design.encoder.layouts.values()]
        nodes = (
            node
            for layout in layouts
            for loading, _ in layout.loadings.values()
            for column in loading
            for node in column.term
        )
        # The data columns in the random-effect terms and in the dispersion formulas.
        self.effect_columns = {name for node in nodes for name in iterate_columns(node)}
        self.effect_columns |= {
            name
            for equation in context.design.encoder.equations.values()
            for predictor, right_side in zip(equation.family.predictors, equation.right_sides, strict=True)
            if predictor == DISPERSION_PREDICTOR and component != "between"
            for node in right_side.iterate_variables()
            for name in iterate_columns(node)
        }
        self.effect_columns |= list_structure_columns(context) if component != "between" else set()
        self.row_variables, self.column_variables = self._list_variables()
        if len(self.row_variables) * len(self.column_variables) > limits.MAX_DERIVED_ROWS * 2:
            raise LimitError(
                f"{location}: the table exceeds the limit of {limits.MAX_DERIVED_ROWS:,} rows. List fewer values in `times`."
            )

    def _select_groups(self) -> list[str]:
        """Return the groups whose effects belong to `self.component`."""
        design = self.context.design
        if self.component in (None, "total"):
            return list(design.groups)
        if not design.subject:
            raise ModelError(
                f'{self.location}: component = "{self.component}" requires subjects. Add subject = "COLUMN".'
            )
        for response in design.responses:
            if has_inseparable_residual(self.context, response):
                raise ModelError(
                    f"{self.location}: the residual structure of {response.name} includes the variation between "
                    f'subjects, so there is no component "{self.component}".'
                )
        shared_groups = find_shared_groups(design, self.context.subject_index)
        return [name for name in design.groups if (name in shared_groups) == (self.component == "between")]

    @property
    def has_time_slopes(self) -> bool:
        return any(map(self._depends_on_time, self.effect_columns))

    def _list_variables(self) -> tuple[list[CovarianceVariable], list[CovarianceVariable]]:
        """Return the row variables and the column variables. They differ only if the request has a `lag`."""
        context, request, time = self.context, self.request, self.context.time
        response_keys = [
            make_response_key(context, response_index)
            for response_index, response in context.design.analysis_responses.items()
            if response.family.support != "nominal"
        ]
        if not response_keys:
            raise ModelError(f"{self.location}: a nominal outcome has no single scale for a covariance.")
        response_keys.sort(
            key=lambda response_key: (
                "",
                *context.design.records[context.design.responses[response_key.response_index].table].types,
            ).index(response_key.unit_type)
        )
        labelled_keys = [
            (response_key, ": ".join(filter(None, get_facet_labels(context, response_key))))
            for response_key in response_keys
        ]
        current_variables = [
            CovarianceVariable(response_key, label, 0.0) for response_key, label in labelled_keys
        ]
        if not request.lag and not request.times:
            return current_variables, current_variables
        key_location = f"{self.location}: {'lag' if request.lag else 'times'}"
        if request.lag and request.times:
            raise ModelError(f"{key_location}: lag and times cannot be combined.")
        if time is None or (request.lag and context.get_values(time).dtype == "category"):
            raise ModelError(
                f'{key_location}: this requires a numeric or date column as the time. Add time = "COLUMN".'
            )
        if request.lag:
            later_time = context.shift_value(time, self.reference_grid.profiles[0][time], request.lag)
            return current_variables, [
                self._make_variable(response_key, label, later_time, request.lag, key_location)
                for response_key, label in labelled_keys
            ]
        times = list(dict.fromkeys(context.parse_value(time, value, key_location) for value in request.times))
        offsets = (
            np.arange(len(times)) if isinstance(times[0], str) else context.convert_to_numbers(time, times)
        )
        variables = [
            self._make_variable(
                response_key,
                f"{label}, " * (len(labelled_keys) > 1)
                + f"{context.get_label(time)} {format_value(time_value)}",
                time_value,
                offset,
                key_location,
            )
            for response_key, label in labelled_keys
            for time_value, offset in zip(times, offsets - offsets[0], strict=True)
        ]
        return variables, variables

    def _make_variable(
        self, response_key: ResponseKey, label: str, time: object, offset: float, key_location: str
    ) -> CovarianceVariable:
        context = self.context
        date_unit = context.design.model.time_unit if isinstance(time, pd.Timestamp) else None
        for group in context.design.groups.values():
            if (
                group.is_process
                and not group.process.convert_to_steps(np.array(offset), group.step, date_unit)[1]
            ):
                raise ModelError(
                    f"{key_location}: {group.kind} requires a time difference in whole steps of {format_value(group.step)}."
                )
        # Only the random-effect terms are needed. Without time slopes the time is not set, so it may lie
        # outside the levels of factor(time).
        return CovarianceVariable(
            response_key._replace(time=time) if self.has_time_slopes else response_key,
            label,
            float(offset),
            time,
        )

    def compute_entries(self, values: ParameterValues) -> Iterator[CovarianceEntry]:
        distribution = PredictorDistribution.from_values(self.context, values)
        pairs = list(
            product(self.row_variables, self.column_variables)
            if self.request.lag
            else combinations_with_replacement(self.row_variables, 2)
        )
        has_units = self.component != "between" and any(
            response.table for response in self.context.design.responses
        )
        variances = {
            variable: self._compute_covariance(distribution, values, variable, variable, "same unit")
            for variable in (*self.row_variables, *self.column_variables)
        }
        sharings: tuple[UnitSharing, ...] = ("different units", "same unit")
        for sharing, (first, second) in product(sharings, pairs):
            if sharing == "different units" or (has_units and self._can_share_unit(first, second)):
                draws = self._compute_covariance(distribution, values, first, second, sharing)
                if self.request.correlation:
                    with np.errstate(all="ignore"):  # A variance may be 0, or infinite under student_t.
                        draws = np.where(
                            np.isinf(draws), 1, draws / np.sqrt(variances[first] * variances[second])
                        ).round(12)
                yield CovarianceEntry(sharing if has_units else "", first, second, draws)

    def compute_variance_proportions(
        self, values: ParameterValues, groups: Collection[str]
    ) -> Iterator[tuple[CovarianceVariable, FloatArray]]:
        """Yield each variable with the draws of the proportion of its variance that `groups` contribute."""
        distribution = PredictorDistribution.from_values(self.context, values)
        for variable in self.row_variables:
            variance = self._compute_covariance(distribution, values, variable, variable, "same unit")
            yield (
                variable,
                self._compute_effect_covariance(distribution, groups, variable, variable, "same unit")
                / variance,
            )

    def _compute_effect_covariance(
        self,
        distribution: PredictorDistribution,
        groups: Collection[str],
        first: CovarianceVariable,
        second: CovarianceVariable,
        sharing: UnitSharing,
    ) -> FloatArray:
        first_predictor, second_predictor = (
            self.reference_grid.encode_response(variable.response_key).predictors[0]
            for variable in (first, second)
        )
        selected_distribution = replace(
            distribution, covariances={name: distribution.covariances[name] for name in groups}
        )
        return selected_distribution.compute_covariance(
            first_predictor, second_predictor, sharing, second.time_offset - first.time_offset
        )[:, 0]

    def _compute_covariance(
        self,
        distribution: PredictorDistribution,
        values: ParameterValues,
        first: CovarianceVariable,
        second: CovarianceVariable,
        sharing: UnitSharing,
    ) -> FloatArray:
        covariance = self._compute_effect_covariance(distribution, self.groups, first, second, sharing)
        response = self.context.design.responses[first.response_key.response_index]
        index = first.response_key.response_index
        if response.residual and self.component != "between" and index == second.response_key.response_index:
            profile, times = self.reference_grid.profiles[0], (first.time, second.time)
            return covariance + compute_structured_covariance(
                self.context, response.residual, values.family[index], profile, times, self.location
            )
        is_same_record = first.time_offset == second.time_offset and (
            sharing == "same unit" or not response.table
        )
        if self.component == "between" or not is_same_record:
            return covariance
        has_dispersion_residual = response.family.has_gaussian_residual and len(response.predictors) > 1
        if (
            self.component or has_dispersion_residual
        ) and first.response_key.response_index == second.response_key.response_index:
            return covariance + self._compute_observation_variance(distribution, values, first)
        return covariance + self._compute_residual_covariance(
            values, first.response_key.response_index, second.response_key.response_index
        )

    def _compute_observation_variance(
        self, distribution: PredictorDistribution, values: ParameterValues, variable: CovarianceVariable
    ) -> FloatArray | float:
        """Return the observation-level variance on the link scale.

        For counts it depends on the mean, which is evaluated at the observations' average linear predictor,
        offset included, and integrated over all random effects. A dispersion formula is evaluated at the
        profile.
        """
        response = self.context.design.responses[variable.response_key.response_index]
        predictor, is_observed = response.predictors[0], find_informative_observations(response)
        coefficients = values.coefficients[:, predictor.coefficients]
        eta = coefficients @ predictor.matrix[is_observed].mean(axis=0) + predictor.offset[is_observed].mean()
        moments = [
            (
                distribution.compute_mean(encoded)[:, 0],
                distribution.compute_covariance(encoded, encoded, "same unit", 0.0)[:, 0],
            )
            for encoded in self.reference_grid.encode_response(variable.response_key).predictors
        ]
        data = {key: column[is_observed] for key, column in response.data.items()}
        parameters = list(values.family[variable.response_key.response_index].T)
        return compute_observation_variance(response.family, parameters, data, eta, moments)

    def _can_share_unit(self, first: CovarianceVariable, second: CovarianceVariable) -> bool:
        first_table, second_table = (
            self.context.design.responses[variable.response_key.response_index].table
            for variable in (first, second)
        )
        is_same_type = first.response_key.unit_type == second.response_key.unit_type or not (
            first.response_key.unit_type and second.response_key.unit_type
        )
        return (
            first_table == second_table != MAIN and is_same_type and first.time_offset == second.time_offset
        )

    def _compute_residual_covariance(
        self, values: ParameterValues, first_index: int, second_index: int
    ) -> FloatArray | float:
        """Return the covariance of two responses' Gaussian residuals, which are on the link scale; otherwise 0."""
        design = self.context.design
        if not all(has_gaussian_residual(self.context, index) for index in (first_index, second_index)):
            return 0.0
        return compute_residual_covariance(design, values, [first_index, second_index], 0)[:, 0, 1]

    def list_autocorrelations(self, values: ParameterValues) -> Iterator[CovarianceEntry]:
        groups = self.context.design.groups
        process_names = [name for name, group in groups.items() if group.is_process]
        for variable in () if self.request.lag or self.request.times else self.row_variables:
            for name, loading in (
                self.reference_grid.encode_response(variable.response_key).predictors[0].loadings.items()
            ):
                if (
                    [name] == process_names
                    and not groups[name].has_cross_lags
                    and self.component in (None, "within")
                ):
                    yield CovarianceEntry(
                        "autocorrelation",
                        variable,
                        variable,
                        values.transition[name][:, loading.effects[0], loading.effects[0]],
                    )

    def format_fixed_values(self) -> str:
        """Return the values of the covariates that have random slopes."""
        names = [
            name
            for name in self.context.input_columns
            if name in self.effect_columns and not (self.request.times and self._depends_on_time(name))
        ]
        return format_fixed_values(self.context, [self.profile], names, is_subject_average=False)

    def _depends_on_time(self, name: str) -> bool:
        return name == self.context.time or name in self.context.find_dependent_columns(
            self.context.time or ""
        )


def has_gaussian_residual(context: EstimandContext, response_index: int) -> bool:
    response = context.design.responses[response_index]
    return bool(response.residual) or response.family.get_residual_sd_index(response.data) is not None
