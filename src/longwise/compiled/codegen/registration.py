"""Registers functions and operators with Numba's typing and lowering.

Numba's `overload` would compile a function to machine code for every use, which triples the compilation time.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from numba import types
from numba.core.typing.templates import AbstractTemplate, fold_arguments, infer_global
from numba.extending import lower_builtin

# Maps argument types to a signature and to emit_code(context, builder, signature, values). `*args` is one tuple.
type Definition = Callable[..., tuple[Any, Callable[..., Any]]]
_get_parameters = cache(inspect.signature)


def declare_operator(function: Callable[..., Any], infer_return_type: Callable[..., Any]) -> None:
    """Register the typing of an operator. `infer_return_type(*argument_types)` is None for unsupported types."""

    def infer_signature(_: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
        return_type = infer_return_type(*arguments)
        return return_type and return_type(*(types.unliteral(argument) for argument in arguments))

    infer_global(function)(type("Template", (AbstractTemplate,), {"generic": infer_signature}))


def implement(function: Callable[..., Any]) -> Callable[[Definition], None]:
    """Return a decorator that registers a `Definition` for compiled code's calls of `function`."""

    def register_definition(definition: Definition) -> None:
        define_once, emitters = cache(definition), {}

        def infer_signature(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            parameters = _get_parameters(function)
            folded_types = fold_arguments(
                parameters,
                tuple(map(types.unliteral, arguments)),
                keywords,
                normal_handler=lambda index, parameter, value_type: value_type,
                default_handler=lambda index, parameter, default: types.Omitted(default),
                stararg_handler=lambda index, parameter, value_types: types.StarArgTuple(value_types),
            )
            signature, emit_code = define_once(*folded_types)
            emitters[signature.args] = emit_code
            return signature.replace(pysig=parameters)

        def emit_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emitters[signature.args](context, builder, signature, values)

        template = type("Template", (AbstractTemplate,), {"key": function, "generic": infer_signature})
        infer_global(function, types.Function(template))
        lower_builtin(function, types.VarArg(types.Any))(emit_call)

    return register_definition
