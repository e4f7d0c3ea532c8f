"""The scalar estimand of a power study: a parameter, or a derived quantity."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from longwise.arrays import FloatArray
from longwise.design.priors.draws import find_fixed_parameters
from longwise.errors import ModelError
from longwise.model.parameters import list_parameters, unflatten_values
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariates.labels import format_value
from longwise.posterior.estimands.quantities.plan import QuantityPlan
from longwise.posterior.estimands.requests import make_placeholder_values
from longwise.posterior.result import PreparedModel
from longwise.simulation.values import find_parameter_index, format_parameter_label
from longwise.spec.quantities import QuantitySpec, parse_result_spec
from longwise.studies.event_contrast import EventContrast, parse_event_contrast

_ERROR_LOCATION = "contrast"


@dataclass(frozen=True)
class PowerContrast:
    name: str
    no_effect: float
    source: int | QuantitySpec | EventContrast  # a parameter index, or a derived result with one row

    def __call__(self, prepared_model: PreparedModel, values: FloatArray) -> FloatArray:
        """Evaluate the contrast for `values` of shape (..., parameters), either true values or posterior draws."""
        if isinstance(self.source, int):
            return values[..., self.source]
        parameter_values = unflatten_values(prepared_model.design, values.reshape(-1, values.shape[-1]))
        if isinstance(self.source, EventContrast):
            return self.source.compute_draws(prepared_model, parameter_values)[1].reshape(values.shape[:-1])
        return (
            _build_single_row_plan(self.source, prepared_model)
            .compute_draws(parameter_values)[0]
            .reshape(values.shape[:-1])
        )


def resolve_contrast(spec: Any, no_effect: float | None, prepared_model: PreparedModel) -> PowerContrast:
    """Resolve `spec`: a parameter's label, the keys of a `[[quantity]]`, or the title of one in the model.

    A mapping with `hazard_ratio` or `measure` is a contrast of events.
    """
    if isinstance(spec, Mapping) and spec.keys() & {"hazard_ratio", "measure"}:
        source = parse_event_contrast(spec, prepared_model)
        (name, null_value), _ = source.compute_draws(
            prepared_model, make_placeholder_values(prepared_model.design)
        )
        return PowerContrast(
            source.request.title or name, null_value if no_effect is None else no_effect, source
        )
    if isinstance(spec, Mapping):
        return _build_derived_contrast(parse_result_spec(QuantitySpec, spec), no_effect, prepared_model)
    if not isinstance(spec, str):
        raise ModelError(
            f"{_ERROR_LOCATION} must be a parameter's label, or the keys of a quantity; not {spec!r}."
        )
    for titled_quantity in (
        quantity for quantity in prepared_model.model.quantity if spec and quantity.title == spec
    ):
        return _build_derived_contrast(titled_quantity, no_effect, prepared_model)
    parameter_index = find_parameter_index(prepared_model.design, spec, _ERROR_LOCATION)
    parameter = list_parameters(prepared_model.design)[parameter_index]
    if find_fixed_parameters(prepared_model.design, prepared_model.priors)[parameter_index]:
        raise ModelError(
            f"{_ERROR_LOCATION}: '{format_parameter_label(parameter)}' is fixed by its prior, so no trial can detect it."
        )
    if no_effect is None and parameter.kind not in (
        "coefficient",
        "correlation",
        "autocorrelation",
        "transition",
    ):
        raise _make_no_effect_error(format_parameter_label(parameter))
    return PowerContrast(format_parameter_label(parameter), no_effect or 0.0, parameter_index)


def _build_derived_contrast(
    quantity: QuantitySpec, no_effect: float | None, prepared_model: PreparedModel
) -> PowerContrast:
    plan = _build_single_row_plan(quantity, prepared_model)
    (estimand,), (contrast,) = plan.quantities, plan.grid.contrasts
    name_parts = [
        estimand.contrast_kind,
        "slope" if quantity.slope else "",
        f"{plan.mean_kind} {estimand.label}",
    ]
    qualifiers = [f"{name} {format_value(value)}" for name, value in contrast.values.items()] + [
        contrast.covariate
    ] * bool(contrast.covariate)
    name = (
        quantity.title
        or f"the {' of '.join(filter(None, name_parts))}{' for ' * bool(qualifiers)}{', '.join(qualifiers)}"
    )
    if no_effect is None and math.isnan(estimand.no_effect):
        raise _make_no_effect_error(name)
    return PowerContrast(name, estimand.no_effect if no_effect is None else no_effect, quantity)


def _build_single_row_plan(quantity: QuantitySpec, prepared_model: PreparedModel) -> QuantityPlan:
    plan = QuantityPlan(EstimandContext(prepared_model), quantity, _ERROR_LOCATION)
    if (row_count := len(plan.quantities) * len(plan.grid.contrasts)) != 1:
        raise ModelError(
            f"{_ERROR_LOCATION}: this quantity has {row_count} rows, and power needs one. Name one outcome in `of`, and one "
            "value of each column in `vary`."
        )
    return plan


def _make_no_effect_error(name: str) -> ModelError:
    return ModelError(f"{_ERROR_LOCATION}: {name} has no natural value for no effect. Give one as no_effect.")
