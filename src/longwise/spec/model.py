"""The immutable, validated specification of a model."""

from typing import Any, Self

from pydantic import (
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    model_validator,
)

from longwise.spec.checks import check_model
from longwise.spec.messages import convert_validation_error
from longwise.spec.schema import DEFAULT_ORIGIN, ModelSchema


class Model(ModelSchema):
    """A complete model. Construction raises `ModelError` for any error that is detectable without data."""

    @model_validator(mode="wrap")
    @classmethod
    def _validate_model(cls, keys: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Self:
        context = info.context or {}
        try:
            model = handler(keys)
        except ValidationError as error:
            raise convert_validation_error(error, cls, context.get("origin", DEFAULT_ORIGIN)) from None
        vars(model).update({key: context[key] for key in ("origin", "base_directory") if key in context})
        check_model(model)
        return model
