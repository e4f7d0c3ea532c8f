"""The parameter values that replace the true ones in the trials that estimate the type I error."""

import math
from collections.abc import Mapping

import numpy as np

from longwise.design.priors.keys import format_list
from longwise.errors import ModelError
from longwise.model.parameters import list_parameters
from longwise.model.structure import Parameter
from longwise.posterior.result import PreparedModel
from longwise.simulation.values import ValueMatcher, format_parameter_label
from longwise.studies.contrast import PowerContrast

_RELATIVE_TOLERANCE = 0.01  # of the distance from the true contrast to its null value


def resolve_null_values(
    stated_values: Mapping[str, float] | None,
    contrast: PowerContrast,
    sign: int,
    prepared_model: PreparedModel,
    true_values: Mapping[Parameter, float],
) -> dict[Parameter, float]:
    """Return the overrides of `true_values` under which `contrast` is at its value of no effect.

    `stated_values` may also put it on the side opposite to `sign`, the direction of success; 0 is two-sided.
    """
    design, parameters = prepared_model.design, list_parameters(prepared_model.design)
    if stated_values is not None:
        try:
            matched_values = ValueMatcher(stated_values).match_stated_values(design)
        except ModelError as error:
            raise ModelError(f"null_{error}") from None  # the message starts with "values:"
        overrides = {
            parameter: float(value)
            for parameter, value in zip(parameters, matched_values, strict=True)
            if not math.isnan(value)
        }
    elif isinstance(contrast.source, int):
        overrides = {parameters[contrast.source]: contrast.no_effect}
    else:
        overrides = dict.fromkeys(_list_treatment_coefficients(contrast, prepared_model), 0.0)
    vectors = [
        [values[parameter] for parameter in parameters]
        for values in (true_values, {**true_values, **overrides})
    ]
    true_effect, null_effect = contrast(prepared_model, np.array(vectors)) - contrast.no_effect
    excess = sign * null_effect if sign and stated_values is not None else abs(null_effect)
    if not excess <= _RELATIVE_TOLERANCE * abs(true_effect) + 1e-9:
        if stated_values is None:
            raise ModelError(
                f"The type I error needs values at which {contrast.name} is {contrast.no_effect:g}. Give those "
                "that differ from the true values under [null_values]."
            )
        raise ModelError(
            f"null_values: {contrast.name} is {null_effect + contrast.no_effect:.4g} at these values, and the "
            f"null hypothesis requires {contrast.no_effect:g}{('', ' or less', ' or more')[sign]}."
        )
    return overrides


def _list_treatment_coefficients(contrast: PowerContrast, prepared_model: PreparedModel) -> list[Parameter]:
    """Return the coefficients of the terms that contain a compared column other than the time.

    Without an intercept those can be the arms' means, so none is returned.
    """
    assert not isinstance(contrast.source, int)
    compared_columns = set(contrast.source.compare) - {prepared_model.design.roles.time}
    coefficients = [
        parameter for parameter in list_parameters(prepared_model.design) if parameter.kind == "coefficient"
    ]
    predictors_with_intercept = {
        (parameter.group, parameter.outcome) for parameter in coefficients if parameter.term == "Intercept"
    }
    return [
        parameter
        for parameter in coefficients
        if (parameter.group, parameter.outcome) in predictors_with_intercept
        and compared_columns & {factor.partition("[")[0] for factor in parameter.term.split(":")}
    ]


def describe_null_values(overrides: Mapping[Parameter, float]) -> str:
    assignments = [
        f"{format_parameter_label(parameter)} = {value:g}" for parameter, value in overrides.items()
    ]
    condition = format_list(assignments, 12) or "the true values"
    return f"The type I error is the proportion of successes in as many further trials with {condition}."
