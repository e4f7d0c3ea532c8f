"""The reference grid: the synthetic rows on which responses are evaluated.

It has one row per covariate profile or, in an average over subjects, one per profile and distinct covariate
pattern.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import FloatArray, IntArray
from longwise.design.encoding.encoder import Encoder
from longwise.design.encoding.expressions import Standardization
from longwise.design.encoding.scope import Scope, is_text
from longwise.errors import DataError, LimitError, ModelError
from longwise.families import Family
from longwise.model.predictors import select_predictor_rows
from longwise.model.structure import Predictor
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariates.info import get_mean_data_sources
from longwise.posterior.estimands.dual import Dual
from longwise.posterior.estimands.means.calibrated_sample import MIN_SAMPLE_SIZE, select_calibrated_sample
from longwise.posterior.estimands.means.derivatives import differentiate_predictors
from longwise.posterior.estimands.means.imputed import encode_grid, get_index_column
from longwise.posterior.estimands.means.least_squares import compute_least_squares_weights
from longwise.posterior.estimands.means.profiles import (
    CovariateProfile,
    complete_profile,
    compute_subject_weights,
    list_id_columns,
)
from longwise.spec.quantities import FactorWeights

_AVERAGE_ID = "the average subject"
_MAX_NARROW_PROFILES = 100
_MAX_DIARY_PATTERNS = 2 * MIN_SAMPLE_SIZE


class ResponseKey(NamedTuple):
    """A response and a unit type. If `time` is not None, it overrides the time of each profile."""

    response_index: int
    unit_type: str = ""
    time: Any = None


@dataclass(frozen=True, eq=False)
class EncodedResponse:
    """One response's predictors and family data on the rows of a reference grid."""

    response_index: int
    family: Family
    predictors: tuple[Predictor, ...]
    data: dict[str, FloatArray]
    tangents: tuple[Predictor, ...] = ()  # For a slope, the derivative of each predictor.

    def select_rows(self, rows: IntArray | slice) -> EncodedResponse:
        return replace(
            self,
            predictors=tuple(select_predictor_rows(predictor, rows) for predictor in self.predictors),
            tangents=tuple(select_predictor_rows(tangent, rows) for tangent in self.tangents),
            data={key: column[rows] for key, column in self.data.items()},
        )

    def get_log_exposure(self) -> Any:
        """Return the offset under a log link, as a `Dual` if there are tangents, and otherwise zeros."""
        offset = self.predictors[0].offset
        if self.family.link != "log":
            return np.zeros_like(offset)
        return Dual(offset, self.tangents[0].offset) if self.tangents else offset


class ReferenceGrid:
    """Each profile has `len(weights)` consecutive rows, and `weights` sums to 1.

    With `unit_response_key`, an average over subjects also averages over the covariates of that response's
    units. With `factor_weights`, the rows are those of least-squares means. With `is_single_pattern`, an average
    over subjects has the main table's covariates of one row.
    """

    def __init__(
        self,
        context: EstimandContext,
        profiles: Sequence[CovariateProfile],
        location: str,
        *,
        is_subject_average: bool = False,
        unit_response_key: ResponseKey | None = None,
        factor_weights: FactorWeights | None = None,
        excluded_subjects: Sequence[int] = (),
        is_single_pattern: bool = False,
        is_default_each: bool = False,
    ) -> None:
        self.context, self.location = context, location
        # The cost of `each` is quadratic in the covariates, and its default table has a fallback.
        is_wide = is_default_each and is_subject_average and len(profiles) > _MAX_NARROW_PROFILES
        self._max_entries = limits.MAX_MATRIX_ENTRIES * (0.25 if is_wide else 5)
        self.profiles = [
            profile
            if factor_weights
            else complete_profile(context, profile, is_subject_average=is_subject_average)
            for profile in profiles
        ]
        self.weights: FloatArray
        covariate_patterns, self.weights = pd.DataFrame(index=[0]), np.ones(1)
        if is_subject_average:
            covariate_patterns, self.weights = compute_subject_weights(
                context, self.profiles, excluded_subjects, location, is_single_pattern=is_single_pattern
            )
        elif factor_weights:
            covariate_patterns, self.weights = compute_least_squares_weights(
                context, self.profiles, factor_weights, excluded_subjects, location
            )
        self.averaged_unit_columns: list[str] = []  # The unit-level covariates that are averaged over.
        if is_subject_average and unit_response_key is not None:
            covariate_patterns = self._cross_units(covariate_patterns, unit_response_key)
        self._covariate_patterns = covariate_patterns
        self._encoder = (
            context.design.encoder if is_subject_average else _add_average_subject(context.design.encoder)
        )
        if is_subject_average and len(self.weights) > _MAX_DIARY_PATTERNS and self._can_sample_patterns():
            self._sample_patterns()
        self._check_size(len(self.weights))
        self._frames: dict[Any, pd.DataFrame] = {}
        self._scopes: dict[tuple[Any, ...], tuple[pd.DataFrame, Scope]] = {}
        self._derivatives: dict[tuple[ResponseKey, str], EncodedResponse] = {}
        # Tables with the same profiles share their encoded responses.
        key = (
            is_subject_average,
            is_single_pattern,
            factor_weights,
            unit_response_key,
            tuple(excluded_subjects),
            tuple(frozenset(profile.items()) for profile in self.profiles),
        )
        self._encoded_responses: dict[ResponseKey, EncodedResponse] = context.get_encoding_cache(key)

    def _can_sample_patterns(self) -> bool:
        """Return whether the patterns are a diary's rows, and enter the means only through fixed matrices."""
        context = self.context
        return not (
            context.momentary_columns.isdisjoint(self._covariate_patterns.columns)
            or context.design.imputed_covariates
            or context.model.units
            or context.rules
        )

    def _sample_patterns(self) -> None:
        """Replace the patterns by a sample that is calibrated to their predictors at the first and last profile."""
        columns: list[FloatArray] = []
        for profile in self.profiles[0], self.profiles[-1]:
            frame = self._build_frame([profile])
            scope = self._encoder.build_scope(frame)
            for response_index in range(len(self.context.design.responses)):
                encoded = self._encode_frame(response_index, frame, scope)
                columns += encoded.data.values()
                for predictor in encoded.predictors:
                    loadings = (loading.matrix for loading in predictor.loadings.values())
                    columns += [predictor.matrix, predictor.offset, *loadings]
        rows, self.weights = select_calibrated_sample(np.column_stack(columns), self.weights)
        self._covariate_patterns = self._covariate_patterns.iloc[rows].reset_index(drop=True)

    def _check_size(self, rows_per_profile: int) -> None:
        if (
            rows_per_profile * len(self.profiles) * max(len(self.context.design.coefficients), 1)
            > self._max_entries
        ):
            raise LimitError(f"{self.location}: the average has too many rows. Set more columns in `at`.")

    def _cross_units(self, covariate_patterns: pd.DataFrame, response_key: ResponseKey) -> pd.DataFrame:
        context = self.context
        table = context.design.responses[response_key.response_index].table
        records, type_column = context.design.records[table], context.model.units[table].type
        unset_columns = (
            name for name in context.input_columns if not all(name in profile for profile in self.profiles)
        )
        self.averaged_unit_columns = [
            name
            for name in unset_columns
            if context.get_source_table(name) == table
            and not (response_key.unit_type and name == type_column)
        ]
        if not self.averaged_unit_columns:
            return covariate_patterns
        is_selected = (
            records.type == records.types.index(response_key.unit_type)
            if response_key.unit_type
            else slice(None)
        )
        unit_counts = (
            pd.Series(records.size)[is_selected]
            .groupby([context.get_values(name) for name in self.averaged_unit_columns], observed=True)
            .sum()
        )
        self._check_size(len(covariate_patterns) * len(unit_counts))
        self.weights = np.outer(self.weights, unit_counts / unit_counts.sum()).ravel()
        return covariate_patterns.merge(unit_counts.index.to_frame(index=False), how="cross")

    def get_row_indices(self, profile_index: int) -> IntArray:
        return np.arange(len(self.weights)) + profile_index * len(self.weights)

    def get_frame(self, response_key: ResponseKey) -> pd.DataFrame:
        context = self.context
        if response_key.time not in self._frames:
            time_override = {} if response_key.time is None else {context.time or "": response_key.time}
            self._frames[response_key.time] = self._build_frame(
                [{**profile, **time_override} for profile in self.profiles]
            )
        table = context.design.responses[response_key.response_index].table
        type_columns = (
            {
                context.model.units[table].type or "": pd.Categorical([response_key.unit_type]).repeat(
                    len(self)
                )
            }
            if response_key.unit_type
            else {}
        )
        return (
            pd.DataFrame({**self._frames[response_key.time], **type_columns})
            if type_columns
            else self._frames[response_key.time]
        )

    def __len__(self) -> int:
        return len(self.profiles) * len(self.weights)

    def _build_frame(self, profiles: Sequence[CovariateProfile]) -> pd.DataFrame:
        context, rows_per_profile = self.context, len(self.weights)
        row_count = len(profiles) * rows_per_profile
        columns: dict[str, Any] = {name: [_AVERAGE_ID] * row_count for name in list_id_columns(context)}
        columns |= {
            name: np.tile(column.to_numpy(), len(profiles))
            for name, column in self._covariate_patterns.items()
        }
        # Determinants precede the columns that depend on them.
        for name in sorted(context.input_columns, key=lambda name: name in context.dependencies):
            values = (
                pd.Series([profile.get(name) for profile in profiles])
                .repeat(rows_per_profile)
                .reset_index(drop=True)
            )
            if values.hasnans:
                if name in context.dependencies:
                    fill_values = _evaluate_dependency(context, name, columns)[0]
                else:
                    fill_values = pd.Series(
                        columns[name]
                        if name in self._covariate_patterns
                        else [context.get_default(name)] * row_count
                    )
                values = fill_values if values.isna().all() else values.where(values.notna(), fill_values)
            if (index_column := get_index_column(name)) in columns:  # A stated value is not imputed.
                is_stated = np.repeat([name in profile for profile in profiles], rows_per_profile)
                columns[index_column] = np.where(is_stated, -1, columns[index_column])
            columns[name] = pd.Categorical(values) if is_text(context.get_values(name)) else values
        return pd.DataFrame(columns or {"row": np.zeros(row_count)})

    def encode_response(self, response_key: ResponseKey, slope_column: str | None = None) -> EncodedResponse:
        """Return the response's predictors, with their derivatives in `slope_column` if it is not None."""
        if slope_column:
            if (response_key, slope_column) not in self._derivatives:
                self._derivatives[response_key, slope_column] = self._differentiate(
                    response_key, slope_column
                )
            return self._derivatives[response_key, slope_column]
        if response_key not in self._encoded_responses:
            self._encoded_responses[response_key] = self._encode_frame(
                response_key.response_index, *self._get_frame_and_scope(response_key)
            )
        return self._encoded_responses[response_key]

    def _get_frame_and_scope(self, response_key: ResponseKey) -> tuple[pd.DataFrame, Scope]:
        """Responses with the same frame share a scope, so that each column is parsed once."""
        table = self.context.design.responses[response_key.response_index].table
        key = response_key.time, table, response_key.unit_type
        if key not in self._scopes:
            frame = self.get_frame(response_key)
            self._scopes[key] = frame, self._encoder.build_scope(frame)
        return self._scopes[key]

    def _encode_frame(self, response_index: int, frame: pd.DataFrame, scope: Scope) -> EncodedResponse:
        response = self.context.design.responses[response_index]
        try:
            predictors = encode_grid(self._encoder, response.name, frame, scope)
        except DataError as error:
            raise ModelError(f"{self.location}: the formula cannot take these values: {error}") from None
        sources = get_mean_data_sources(self._encoder.equations[response.name])
        data = {key: _read_family_column(frame, source) for key, source in sources.items()}
        return EncodedResponse(response_index, response.family, predictors, data)

    def _differentiate(self, response_key: ResponseKey, slope_column: str) -> EncodedResponse:
        context = self.context
        encoded = self.encode_response(response_key)
        frame = self.get_frame(response_key)
        column_tangents = {slope_column: np.ones(len(self))}
        for name in context.find_dependent_columns(slope_column):
            is_stated = np.repeat([name in profile for profile in self.profiles], len(self.weights))
            column_tangents[name] = np.where(
                is_stated, 0, _evaluate_dependency(context, name, frame, slope_column)[1]
            )
        response = context.design.responses[response_key.response_index].name
        return replace(
            encoded, tangents=differentiate_predictors(self._encoder, response, frame, column_tangents)
        )

    def evaluate_condition(self, condition: str, response_key: ResponseKey) -> FloatArray:
        table = self.context.design.responses[response_key.response_index].table
        _, scope = self._get_frame_and_scope(response_key)
        return np.nan_to_num(self._encoder.evaluate_condition(condition, scope, table))


def _read_family_column(frame: pd.DataFrame, source: str | float) -> FloatArray:
    return frame[source].to_numpy(float) if isinstance(source, str) else np.full(len(frame), float(source))


def _evaluate_dependency(
    context: EstimandContext, name: str, columns: Any, slope_column: str | None = None
) -> tuple[pd.Series, FloatArray]:
    """Return the values of column `name` on the rows of `columns`, and its derivatives in `slope_column`."""
    dependency = context.dependencies[name]
    codes, combinations = pd.MultiIndex.from_arrays(
        [columns[determinant] for determinant in dependency.determinants]
    ).factorize()
    values, derivatives = zip(
        *(
            dependency.evaluate(dict(zip(dependency.determinants, key, strict=True)), slope_column)
            for key in combinations
        ),
        strict=True,
    )
    return pd.Series(values).take(codes).reset_index(drop=True), np.array(derivatives)[codes]


def _add_average_subject(encoder: Encoder) -> Encoder:
    """Return `encoder` with a synthetic id whose statistics under `center(x, by=id)` are the subjects' average."""

    def append_mean(series: pd.Series) -> pd.Series:
        depth = series.index.nlevels
        index = pd.Index([(_AVERAGE_ID,) * depth if depth > 1 else _AVERAGE_ID], name=series.index.name)
        return pd.concat([series, pd.Series([series.mean()], index)])

    transform_states = {
        table: {
            node: Standardization(append_mean(state.mean), append_mean(state.sd))
            if isinstance(state, Standardization) and isinstance(state.mean, pd.Series)
            else state
            for node, state in transform_state.items()
        }
        for table, transform_state in encoder.transform_states.items()
    }
    return replace(encoder, transform_states=transform_states)
