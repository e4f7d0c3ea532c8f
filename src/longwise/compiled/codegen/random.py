"""Lowers random variates to Numba's ports of NumPy's distributions."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.np.random import distributions
from numba.np.random.generator_core import next_double

from longwise.compiled import random
from longwise.compiled.codegen.registration import implement

_BIT_GENERATOR = types.NumPyRandomBitGeneratorType("bit_generator")


def _implement_sampler(declaration: Callable[..., Any], sampler: Callable[..., Any]) -> None:
    """`sampler` takes a bit generator where `declaration` takes a `RandomState`."""

    @implement(declaration)
    def define_call(state_type: Any, *parameter_types: Any) -> Any:
        typing_context = cpu_target.typing_context
        sampler_type = typing_context.resolve_value_type(sampler)
        sampler_signature = sampler_type.get_call_type(typing_context, (_BIT_GENERATOR, *parameter_types), {})

        def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def emit_field_load(name: str) -> Any:
                return context.get_getattr(state_type, name)(context, builder, state_type, values[0], name)

            generator = cgutils.create_struct_proxy(_BIT_GENERATOR)(context, builder)
            generator.state = emit_field_load("state")
            for name in "next_uint64", "next_uint32", "next_double":
                setattr(generator, f"fnptr_{name}", emit_field_load(name))
            emit_call = context.get_function(sampler_type, sampler_signature)
            return emit_call(builder, [generator._getvalue(), *values[1:]])

        return sampler_signature.return_type(state_type, *sampler_signature.args[1:]), emit_code


_implement_sampler(random.sample_uniform, next_double)
_implement_sampler(random.sample_normal, distributions.random_standard_normal)
_implement_sampler(random.sample_exponential, distributions.random_standard_exponential)
_implement_sampler(random.sample_gamma, distributions.random_standard_gamma)
_implement_sampler(random.sample_binomial, distributions.random_binomial)
