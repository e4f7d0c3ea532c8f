"""The model-file keys that request derived quantities, covariances and the baseline table."""

from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, StrictBool, ValidationError
from pydantic.alias_generators import to_snake

from longwise.spec.messages import convert_validation_error


def _wrap_scalar(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float | date) else value


def _format_date(value: Any) -> Any:
    return value.isoformat() if isinstance(value, date) else value


def _expand_names(value: Any, make_entry: Any) -> Any:
    """Expand a name or a list of names in `value` to a mapping from each name to `make_entry(name)`."""
    value = _wrap_scalar(value)
    if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        return {name: make_entry(name) for name in value}
    return value


Columns = Annotated[tuple[str, ...], BeforeValidator(_wrap_scalar)]
CovariateSetting = Annotated[StrictBool | FiniteFloat | str, BeforeValidator(_format_date)]
CovariateSettings = Annotated[tuple[CovariateSetting, ...], BeforeValidator(_wrap_scalar)]
IntervalLevel = Annotated[float, Field(gt=0, lt=1)]  # The probability of an equal-tailed interval.
FactorWeights = Literal["proportional", "equal"]
DEFAULT_INTERVAL_LEVEL = 0.95


class ResultSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    title: str = ""


class QuantitySpec(ResultSpec):
    """One `[[quantity]]`: means of outcomes, on a grid of covariates, and contrasts between them."""

    of: Annotated[dict[str, str], BeforeValidator(lambda value: _expand_names(value, str))] = {}
    at: dict[str, CovariateSetting] = {}
    vary: Annotated[
        dict[str, CovariateSettings], BeforeValidator(lambda value: _expand_names(value, lambda _: ()))
    ] = {}
    compare: Columns = ()
    each: Columns = ()
    slope: str | None = None
    contrast: Literal["ratio", "difference", "odds ratio"] | None = None
    no_effect: FiniteFloat | None = None
    mean: Literal["typical", "population"] | None = None
    over: Literal["profile", "subjects"] = "profile"
    scale: Literal["outcome", "link"] = "outcome"
    enrolled: StrictBool = False
    rate: StrictBool | None = None
    weights: FactorWeights | None = None
    level: IntervalLevel = DEFAULT_INTERVAL_LEVEL
    threshold: FiniteFloat | None = None


class CovarianceSpec(ResultSpec):
    """One `[[covariance]]`: the covariances of the outcomes' linear predictors."""

    at: dict[str, CovariateSetting] = {}
    lag: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    times: CovariateSettings = ()
    correlation: StrictBool = False
    component: Literal["between", "within", "total"] | None = None
    level: IntervalLevel = DEFAULT_INTERVAL_LEVEL
    threshold: FiniteFloat | None = None


class BaselineSpec(ResultSpec):
    """`[baseline]`: the subjects at baseline, or else at their first visit."""

    columns: Columns = ()
    by: str | None = None
    smallest_cell: Annotated[int, Field(ge=1, strict=True)] = 3


def parse_result_spec[Spec: ResultSpec](spec_type: type[Spec], keys: Mapping[str, Any]) -> Spec:
    """Validate a function's keyword arguments `keys` as a `spec_type`."""
    try:
        return spec_type.model_validate(keys)
    except ValidationError as error:
        location = to_snake(spec_type.__name__.removesuffix("Spec"))
        raise convert_validation_error(error, spec_type, location) from None
