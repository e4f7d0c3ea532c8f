"""Load a `Model` from a model file, a formula or a mapping."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longwise import limits
from longwise.errors import LimitError, ModelError
from longwise.spec.model import Model


def read_model(path: str | os.PathLike[str]) -> Model:
    path = Path(path)
    hint = "" if path.suffix == ".toml" else " If it is meant as a formula, it needs a '~'."
    keys = read_toml(path, "model file", hint)
    return Model.model_validate(keys, context={"origin": path.name, "base_directory": path.absolute().parent})


def read_toml(path: Path, noun: str, hint: str = "") -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(limits.MAX_MODEL_FILE_BYTES + 1)
        if len(content) > limits.MAX_MODEL_FILE_BYTES:
            raise LimitError(
                f"{path.name} is past a {noun}'s limit of {limits.MAX_MODEL_FILE_BYTES:,} bytes."
            )
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise ModelError(f"The {noun} {path} cannot be read: {error.strerror}.{hint}") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path.name} is not UTF-8 text. Save the {noun} as UTF-8.") from None
    except RecursionError:
        raise LimitError(f"{path.name}: its lists or tables are nested too deeply.") from None
    except ValueError as error:
        raise ModelError(f"{path.name} is not valid TOML: {error}.") from None


def load_model_spec(model: Model | str | os.PathLike[str] | Mapping[str, Any], **keys: Any) -> Model:
    """Return the `Model` for a formula, a model file's path, a mapping of that file's keys, or a `Model`.

    `keys` are the file's top-level keys, and override those of `model`. With a formula, any other key, such
    as `family`, belongs to its outcome.
    """
    if isinstance(model, str) and _is_formula(model):
        top_level_keys = {key: value for key, value in keys.items() if is_top_level_key(key, value)}
        outcome_keys = {key: value for key, value in keys.items() if key not in top_level_keys}
        return Model.model_validate({"outcome": [{"formula": model, **outcome_keys}], **top_level_keys})
    if isinstance(model, Mapping):
        return Model.model_validate({**model, **keys})
    if isinstance(model, str | os.PathLike):
        model = read_model(model)
    if not isinstance(model, Model):
        raise ModelError(
            f"A model is a formula, a model file's path, a mapping or a Model, not {type(model).__name__}."
        )
    if not keys:
        return model
    context = {"origin": model.origin, "base_directory": model.base_directory}
    return Model.model_validate({**model.model_dump(), **keys}, context=context)


def is_top_level_key(key: str, value: Any) -> bool:
    """A mapping of `levels` is the `[levels]` table, and a list is an ordinal outcome's key."""
    return key in Model.model_fields and (key != "levels" or isinstance(value, Mapping))


def _is_formula(text: str) -> bool:
    return "~" in text and not text.lower().endswith(".toml")  # Windows shortens names as in PROGRA~1
