"""Convert a pydantic validation error into one message that names the model file's keys."""

import reprlib
from collections.abc import Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from longwise.errors import ModelError, format_suggestion

_TYPE_DESCRIPTIONS = {
    "string": "text in quotes",
    "dict": "a table of keys",
    "model": "a table of keys",
    "tuple": "a list",
    "list": "a list",
    "bool": "true or false",
    "float": "a number",
    "finite": "a finite number",
    "int": "a whole number",
    "path": "a file's name in quotes",
}


def convert_validation_error(error: ValidationError, root_type: type[BaseModel], origin: str) -> ModelError:
    # A misspelt key causes both an "extra_forbidden" and a "missing" error. The first is more informative.
    details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    first_detail = details[0]
    path, table_type = _resolve_key_path(first_detail["loc"], root_type)
    if first_detail["type"] == "extra_forbidden":
        key = str(path[-1])
        return ModelError(
            f"{_format_location(origin, path[:-1])}: {format_unknown_key(key, list(table_type.model_fields))}"
        )
    if first_detail["type"] == "missing":
        key = str(path[-1])
        similar_key = (
            format_suggestion(key, map(str, first_detail["input"])).removeprefix(" Did you mean ").rstrip("?")
        )
        advice = f" Is {similar_key} meant for it?" if similar_key else " Add it."
        return ModelError(f"{_format_location(origin, path[:-1])}: the key '{key}' is missing.{advice}")
    alternatives = (detail for detail in details if _resolve_key_path(detail["loc"], root_type)[0] == path)
    expected_types = dict.fromkeys(
        _TYPE_DESCRIPTIONS.get(detail["type"].split("_")[0]) for detail in alternatives
    )
    reason = (
        first_detail["msg"].removeprefix("Value error, ").replace("Input should", "it must", 1).rstrip(".")
    )
    if any(expected_types):
        reason = f"it must be {' or '.join(filter(None, expected_types))}"
    value = f" is {reprlib.repr(first_detail['input'])}" if path else ""
    return ModelError(f"{_format_location(origin, path)}{value}: {reason}.")


def format_unknown_key(key: str, valid_keys: Sequence[str]) -> str:
    return f"unknown key '{key}'.{format_suggestion(key, valid_keys) or ' The keys here are ' + ', '.join(valid_keys) + '.'}"


def _format_location(origin: str, path: Sequence[str | int]) -> str:
    keys = "".join(f" {part + 1}:" if isinstance(part, int) else f".{part}" for part in path)
    return f"{origin}: {keys[1:].replace(':.', ': ')}".rstrip(": ")


def _resolve_key_path(
    location: Sequence[str | int], root_type: type[BaseModel]
) -> tuple[list[str | int], type[BaseModel]]:
    """Return the keys in `location`, without pydantic's union labels, and the class that has the last key."""
    path: list[str | int] = []
    table_type, annotation = root_type, root_type
    for part in location:
        if _is_table(annotation):
            table_type = annotation
            annotation = getattr(table_type.model_fields.get(str(part)), "annotation", None)  # type: ignore[assignment]
        elif getattr(annotation, "__origin__", None) in (dict, tuple):
            annotation = get_args(annotation)[isinstance(part, str)]
        elif tables := [member for member in get_args(annotation) if _is_table(member)]:
            table_type = tables[0]
            annotation = getattr(table_type.model_fields.get(str(part)), "annotation", None)  # type: ignore[assignment]
        else:
            break
        path.append(part)
    return path, table_type


def _is_table(annotation: Any) -> bool:
    return not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, BaseModel)
