"""Parses users' parameter values: a table shaped like the summary, or a mapping from labels to numbers."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.design import Design
from longwise.design.priors.draws import compute_fixed_values
from longwise.design.priors.keys import format_list
from longwise.design.priors.resolution import resolve_priors
from longwise.errors import ModelError, format_suggestion
from longwise.model.parameters import ParameterValues, flatten_values, list_parameters, unflatten_values
from longwise.model.processes.base import standardize_transition
from longwise.model.structure import Parameter

VALUE_COLUMNS = ("value", "mean")
_MAX_LISTED_LABELS = 30


def format_parameter_label(parameter: Iterable[str]) -> str:
    """Join the summary's first six columns into one label, such as `sd subject weight Intercept`."""
    return " ".join(field for field in parameter if field)


def tabulate_values(design: Design, values: ParameterValues) -> pd.DataFrame:
    """Return a table with the summary's first six columns and `value`."""
    return pd.DataFrame(list_parameters(design), columns=list(Parameter._fields)).assign(
        value=flatten_values(design, values)
    )


class ValueMatcher:
    """The user's values, matched by label to the design of each stage of a simulation."""

    def __init__(self, values: Any) -> None:
        self._values = values if isinstance(values, ParameterValues) else _parse_labelled_values(values)
        self._used_labels: set[str] = set()

    def resolve_values(self, design: Design, response_indices: Sequence[int]) -> ParameterValues:
        """Return validated values. Only coefficients of other responses, and of the events after them, may be NaN."""
        if isinstance(self._values, ParameterValues):
            self._values = _label_values(design, self._values)
        flat_values = self._match_labels(design, self._values)
        prior_texts = design.model.flatten_priors()
        if np.isnan(flat_values).any() and any("fixed" in text for text in prior_texts.values()):
            flat_values = np.where(
                np.isnan(flat_values),
                compute_fixed_values(design, resolve_priors(design, prior_texts)),
                flat_values,
            )
        is_required = np.arange(len(flat_values)) >= len(design.coefficients)
        for predictor in (
            predictor for index in response_indices for predictor in design.responses[index].predictors
        ):
            is_required[predictor.coefficients] = True
        if len(response_indices) == len(design.responses):
            is_required[:] = True
        if np.isnan(flat_values[is_required]).any():
            parameter_states = zip(list_parameters(design), np.isnan(flat_values), strict=True)
            missing_labels = format_list(
                (
                    f"'{format_parameter_label(parameter)}'"
                    for parameter, is_missing in parameter_states
                    if is_missing
                ),
                _MAX_LISTED_LABELS,
            )
            raise ModelError(
                f"values: give a value for {missing_labels}. {self._describe_unused_labels(design)}".strip()
            )
        return validate_values(design, unflatten_values(design, flat_values))

    def match_stated_values(self, design: Design) -> FloatArray:
        """Return the value of each of `list_parameters(design)`, or NaN where the user stated none."""
        labelled_values = (
            _label_values(design, self._values) if isinstance(self._values, ParameterValues) else self._values
        )
        self._values, flat_values = labelled_values, self._match_labels(design, labelled_values)
        self.raise_if_unused(design)
        return flat_values

    def raise_if_unused(self, design: Design) -> None:
        if message := self._describe_unused_labels(design):
            raise ModelError(f"values: {message}")

    def _match_labels(self, design: Design, labelled_values: Mapping[str, float]) -> FloatArray:
        parameters = list_parameters(design)
        indices = _index_label_aliases(parameters, has_single_outcome=len(design.responses) <= 1)
        flat_values = np.full(len(parameters), np.nan)
        for name in (name for name in labelled_values if name in indices):
            if not np.isnan(flat_values[indices[name]]):
                raise ModelError(
                    f"values: '{format_parameter_label(parameters[indices[name]])}' is given twice, once as '{name}'."
                )
            flat_values[indices[name]] = labelled_values[name]
            self._used_labels.add(name)
        return flat_values

    def _describe_unused_labels(self, design: Design) -> str:
        """Return an error message for the labels that matched no parameter, or an empty string."""
        assert not isinstance(self._values, ParameterValues)
        unused_labels = [name for name in self._values if name not in self._used_labels]
        if not unused_labels:
            return ""
        names = format_list((f"'{name}'" for name in unused_labels), _MAX_LISTED_LABELS)
        labels = map(format_parameter_label, list_parameters(design))
        return f"The model has no parameter {names}.{format_suggestion(unused_labels[0], labels)}"


def find_parameter_index(design: Design, name: str, location: str) -> int:
    """Return the index in `list_parameters(design)` of the label `name`. Errors are prefixed with `location`."""
    indices = _index_label_aliases(list_parameters(design), has_single_outcome=len(design.responses) <= 1)
    if name not in indices:
        known_labels = format_list(
            (f"'{format_parameter_label(parameter)}'" for parameter in list_parameters(design)),
            _MAX_LISTED_LABELS,
        )
        hint = format_suggestion(name, indices) or f" It has {known_labels}."
        raise ModelError(f"{location}: the model has no parameter '{name}'.{hint}")
    return indices[name]


def _parse_labelled_values(values: Any) -> dict[str, float]:
    pairs = values.items() if isinstance(values, Mapping) else _read_table_values(values)
    labelled_values: dict[str, float] = {}
    for key, number in pairs:
        name = format_parameter_label(key) if isinstance(key, tuple) else str(key)
        if not isinstance(number, Real) or not math.isfinite(number):
            raise ModelError(f"values: '{name}' must be a finite number, not {number!r}.")
        if name in labelled_values:
            raise ModelError(f"values: '{name}' is given twice.")
        labelled_values[name] = float(number)
    return labelled_values


def _label_values(design: Design, values: ParameterValues) -> dict[str, float]:
    def get_shapes(candidate: ParameterValues) -> object:
        return (
            candidate.coefficients.shape,
            {name: sd.shape for name, sd in candidate.sd.items()},
            [*map(np.shape, candidate.family)],
        )

    parameters = list_parameters(design)
    if get_shapes(values) != get_shapes(unflatten_values(design, np.zeros(len(parameters)))):
        raise ModelError("values: these are not one draw of this model. Pass their design as `like`.")
    return _parse_labelled_values(dict(zip(parameters, flatten_values(design, values), strict=True)))


def validate_values(design: Design, values: ParameterValues) -> ParameterValues:
    for description, requirement in _iterate_violations(design, values):
        raise ModelError(f"values: {description} {requirement}.")
    return values


def _iterate_violations(design: Design, values: ParameterValues) -> Iterator[tuple[str, str]]:
    """Yield a (description of the parameters, requirement) pair for each constraint that `values` violate."""
    for index, coefficient in enumerate(design.coefficients):
        if coefficient.kind == "shape" and (values.coefficients[..., index] <= 0).any():
            yield f"'{format_parameter_label(coefficient)}'", "must be above 0"
    for smooth, sd in zip(design.smooths, values.smooth_sd, strict=True):
        if (sd < 0).any():
            yield f"'{format_parameter_label(smooth.sd)}'", "cannot be negative"
    for name, group in design.groups.items():
        if (values.sd[name] < 0).any():
            yield f"the sds of '{name}'", "cannot be negative"
        if not _is_positive_semidefinite(values.correlation[name]):
            yield f"the correlations of '{name}'", "do not form a correlation matrix"
        if group.is_process:
            process, transition = group.process, values.transition[name]
            if not process.is_stable(transition).all():
                yield f"the {process.parameter_kind}s of '{name}'", process.stability_requirement
            if not process.is_diagonal:
                transition = standardize_transition(transition, values.sd[name])
            if not _is_positive_semidefinite(
                process.compute_process_noise(values.correlation[name], transition)
            ):
                yield (
                    f"the correlations of '{name}'",
                    f"are too strong for these {process.parameter_kind}s: the process noise covariance is "
                    "not positive semidefinite",
                )
    for response, family_values in zip(design.responses, values.family, strict=True):
        for i, parameter in enumerate(response.parameters):
            description = f"'{format_parameter_label((parameter.kind, parameter.group, response.name, parameter.term))}'"
            if parameter.support == "positive" and (family_values[..., i] <= 0).any():
                yield description, "must be above 0"
            if (
                parameter.support == "increasing"
                and i
                and (family_values[..., i] <= family_values[..., i - 1]).any()
            ):
                yield description, "must be above the one before it"
        residual = response.residual
        if residual and not all(
            residual.is_positive_definite(family_values, index) for index in range(len(residual.strata))
        ):
            yield f"the residual correlations of '{response.name}'", "do not form a correlation matrix"
    if not all(map(_is_positive_semidefinite, values.residual_correlation)):
        yield "the correlations of 'residual'", "do not form a correlation matrix"


def _is_positive_semidefinite(matrix: FloatArray) -> bool:
    eigenvalues = np.linalg.eigvalsh(matrix)
    return bool((eigenvalues[..., 0] >= -1e-10 * eigenvalues[..., -1]).all())


def _read_table_values(table: Any) -> Iterable[tuple[tuple[str, ...], Any]]:
    columns = list(getattr(table, "columns", ()))
    column = next((name for name in VALUE_COLUMNS if name in columns), None)
    if column is None or "kind" not in columns:
        raise ModelError(
            "values: give a mapping from labels to numbers, or a table with the summary's columns "
            f"{', '.join(Parameter._fields)} and either {' or '.join(VALUE_COLUMNS)}."
        )
    fields = [
        ["" if pd.isna(cell) else str(cell) for cell in table[name]]
        for name in Parameter._fields
        if name in columns
    ]
    return zip(zip(*fields, strict=True), table[column], strict=True)


def _index_label_aliases(parameters: list[Parameter], has_single_outcome: bool) -> dict[str, int]:
    """Map each label and unambiguous alias to its index in `parameters`.

    An alias may omit `coefficient`, omit the outcome if there is only one, or swap the two sides of a
    correlation.
    """
    alias_indices: dict[str, set[int]] = {}
    for index, parameter in enumerate(parameters):
        aliases = [parameter]
        if parameter.kind == "correlation":
            aliases.append(
                Parameter(
                    parameter.kind,
                    parameter.group,
                    parameter.outcome2,
                    parameter.term2,
                    parameter.outcome,
                    parameter.term,
                )
            )
        if parameter.kind == "coefficient":
            aliases.append(parameter._replace(kind=""))
        if has_single_outcome:
            aliases += [alias._replace(outcome="", outcome2="") for alias in aliases]
        for alias in aliases:
            alias_indices.setdefault(format_parameter_label(alias), set()).add(index)
    unique_aliases = {name: min(indices) for name, indices in alias_indices.items() if len(indices) == 1}
    return unique_aliases | {
        format_parameter_label(parameter): index for index, parameter in enumerate(parameters)
    }
