"""The entry points of the R package. Each returns its value, warnings and error as data, for R to signal."""

import inspect
import traceback
import warnings
from annotationlib import Format
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any

from longwise.errors import ConvergenceWarning, LongwiseError, ModelError, format_suggestion
from longwise.rbridge.arguments import decode_value, resolve_family
from longwise.rbridge.results import Encoded, Handle, encode_value
from longwise.spec.loading import is_top_level_key


def call_function(name: str, positional: Encoded, keywords: Encoded) -> Encoded:
    """Call the function `name`, such as "longwise:fit"."""

    def call() -> Encoded:
        function, keys = resolve_name(name), decode_value(keywords)
        if isinstance(keys.get("model"), Mapping):
            keys = _complete_model(function, keys)
        return encode_value(_call_checked(function, decode_value(positional), keys))

    return _capture_conditions(call)


def call_method(handle: Handle, name: str, positional: Encoded, keywords: Encoded) -> Encoded:
    return _capture_conditions(
        lambda: encode_value(
            _call_checked(_get_member(handle, name), decode_value(positional), decode_value(keywords))
        )
    )


def get_attribute(handle: Handle, name: str) -> Encoded:
    def call() -> Encoded:
        member = _get_member(handle, name)
        return {"type": "method"} if callable(member) else encode_value(member)

    return _capture_conditions(call)


def archive_fit(handle: Handle) -> Encoded:
    from longwise.rbridge.archive import pack_fit

    return _capture_conditions(lambda: encode_value(pack_fit(handle.target)))


def restore_fit(archive: bytearray) -> Encoded:
    from longwise.rbridge.archive import unpack_fit

    return _capture_conditions(lambda: {"type": "plain", "value": Handle(unpack_fit(archive))})


def _get_member(handle: Handle, name: str) -> Any:
    names = [member_name for member_name in dir(handle.target) if not member_name.startswith("_")]
    if name not in names:
        noun = type(handle.target).__name__
        raise ModelError(f"A {noun} has no member '{name}'.{format_suggestion(name, names)}")
    return getattr(handle.target, name)


def _call_checked(function: Callable[..., Any], positional: list[Any], keys: dict[str, Any]) -> Any:
    """Call `function`, or raise `ModelError` if the arguments do not match its signature."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    try:
        signature.bind(*positional, **keys)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise ModelError(f"{function.__name__}: {error}. Its arguments are {names}.") from None
    try:
        return function(*positional, **keys)
    except TypeError as error:  # a function with **options passes them to another
        for key in (key for key in keys if f"unexpected keyword argument '{key}'" in str(error)):
            raise ModelError(f"{function.__name__}: there is no argument '{key}'.") from None
        raise


def _complete_model(function: Callable[..., Any], keys: dict[str, Any]) -> dict[str, Any]:
    """Resolve the families in `keys["model"]`, and move the outcomes' keys from `keys` into each outcome.

    A function that takes `data` accepts any key of the model file. The others have keys of their own.
    """
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    shared_keys = {
        key: value
        for key, value in keys.items()
        if "data" in parameters and key not in parameters and not is_top_level_key(key, value)
    }
    model = dict(keys["model"])
    outcomes = model.get("outcome", [])
    outcomes = [outcomes] if isinstance(outcomes, Mapping) else outcomes
    if outcomes:
        model["outcome"] = [resolve_family(shared_keys | outcome) for outcome in outcomes]
        keys = {key: value for key, value in keys.items() if key not in shared_keys}
    return keys | {"model": model}


def _capture_conditions(call: Callable[[], Encoded]) -> Encoded:
    """Run `call`. A `KeyboardInterrupt` propagates, and reticulate makes it an R interrupt."""
    reply: Encoded = {}
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", ConvergenceWarning)
        try:
            reply["result"] = call()
        except LongwiseError as error:
            reply["error"] = {"class": type(error).__name__, "message": str(error)}
        except Exception as error:
            reply["error"] = {
                "class": "PythonError",
                "message": f"{type(error).__name__}: {error}",
                "traceback": traceback.format_exc(),
            }
    return reply | {
        "warnings": [
            {"class": record.category.__name__, "message": str(record.message)} for record in records
        ]
    }
