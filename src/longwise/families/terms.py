"""The loop that turns a family's log density into a kernel, and the types that it uses.

A family defines two functions of an outcome y and `LikelihoodArguments`. Its log density returns a
`LikelihoodTerm`. Its log tail returns a side, 1 for P(Y <= y) or -1 for P(Y > y), and the `LikelihoodTerm` of
that tail. It selects the side that it can compute accurately.
"""

from collections.abc import Callable
from typing import NamedTuple

from longwise.compiled.cache import inlined
from longwise.compiled.elementary import exp
from longwise.compiled.memory import DoubleVectorPointer
from longwise.compiled.simd import SimdVector, select_less, splat
from longwise.families.buffers import LikelihoodBuffers


class LikelihoodArguments(NamedTuple):
    """The arguments of an observation's distribution. A family ignores the fields that it does not define."""

    eta: SimdVector
    zero_eta: SimdVector  # the linear predictor of a zero part
    first_parameter: SimdVector
    second_parameter: SimdVector
    auxiliary_data: SimdVector  # the second column of `Family.build_kernel_data`


class LikelihoodTerm(NamedTuple):
    """A log probability or log density, and its partial derivative with respect to each argument."""

    value: SimdVector
    eta: SimdVector
    zero_eta: SimdVector
    first_parameter: SimdVector
    second_parameter: SimdVector


LogDensityFunction = Callable[[SimdVector, LikelihoodArguments], LikelihoodTerm]
LogTailFunction = Callable[[SimdVector, LikelihoodArguments], tuple[SimdVector, LikelihoodTerm]]


@inlined
def make_term(
    value: SimdVector,
    partial_eta: SimdVector,
    partial_first: SimdVector | float,
    partial_second: SimdVector | float,
) -> LikelihoodTerm:
    """Return a term that does not depend on `zero_eta`."""
    return LikelihoodTerm(value, partial_eta, splat(0.0), splat(partial_first), splat(partial_second))


@inlined
def select_term(
    x: SimdVector, threshold: SimdVector | float, if_true: LikelihoodTerm, if_false: LikelihoodTerm
) -> LikelihoodTerm:
    return LikelihoodTerm(
        select_less(x, threshold, if_true.value, if_false.value),
        select_less(x, threshold, if_true.eta, if_false.eta),
        select_less(x, threshold, if_true.zero_eta, if_false.zero_eta),
        select_less(x, threshold, if_true.first_parameter, if_false.first_parameter),
        select_less(x, threshold, if_true.second_parameter, if_false.second_parameter),
    )


@inlined
def make_constant_term(value: float) -> LikelihoodTerm:
    return make_term(splat(value), splat(0.0), 0.0, 0.0)


@inlined
def scale_term(term: LikelihoodTerm, factor: SimdVector) -> LikelihoodTerm:
    return LikelihoodTerm(
        factor * term.value,
        factor * term.eta,
        factor * term.zero_eta,
        factor * term.first_parameter,
        factor * term.second_parameter,
    )


@inlined
def apply_weight(term: LikelihoodTerm, weight: SimdVector) -> LikelihoodTerm:
    """Return `weight * term`, which is 0 where `weight` is 0 even if `term` is not finite."""
    return select_term(-weight, 0.0, scale_term(term, weight), make_constant_term(0.0))


class KernelSignature(NamedTuple):
    """The numbers of a log density's arguments. With `has_dispersion`, the first parameter is the exponential of
    one more predictor, and is absent from the parameter buffer.
    """

    predictor_count: int
    parameter_count: int
    has_dispersion: bool


@inlined
def load_parameters(buffers: LikelihoodBuffers, signature: KernelSignature) -> tuple[SimdVector, SimdVector]:
    second_index = 0 if signature.has_dispersion else min(signature.parameter_count, 1)
    return splat(buffers.parameters[0]), splat(buffers.parameters[second_index])


@inlined
def load_arguments(
    eta: DoubleVectorPointer,
    parameters: tuple[SimdVector, SimdVector],
    auxiliary_data: SimdVector,
    signature: KernelSignature,
) -> LikelihoodArguments:
    """`eta` points to one block's predictors."""
    first_parameter = exp(eta[signature.predictor_count]) if signature.has_dispersion else parameters[0]
    return LikelihoodArguments(
        eta[0], eta[signature.predictor_count - 1], first_parameter, parameters[1], auxiliary_data
    )


@inlined
def store_predictor_gradients(
    gradient: DoubleVectorPointer,
    term: LikelihoodTerm,
    arguments: LikelihoodArguments,
    signature: KernelSignature,
) -> None:
    gradient[0] = term.eta
    if signature.predictor_count > 1:
        gradient[1] = term.zero_eta
    if signature.has_dispersion:
        gradient[signature.predictor_count] = term.first_parameter * arguments.first_parameter


@inlined
def accumulate_parameter_gradient(
    buffers: LikelihoodBuffers,
    signature: KernelSignature,
    partial_first: SimdVector,
    partial_second: SimdVector,
) -> None:
    if signature.parameter_count > 0 and not signature.has_dispersion:
        buffers.parameter_gradient[0] += partial_first
    if signature.parameter_count > 1:
        buffers.parameter_gradient[0 if signature.has_dispersion else 1] += partial_second


@inlined
def evaluate_blocks(
    buffers: LikelihoodBuffers,
    log_density_function: LogDensityFunction,
    signature: KernelSignature,
    column_count: int,
) -> float:
    """Evaluate `log_density_function` on every block of `buffers`. `column_count` counts the kernel data columns."""
    parameters = load_parameters(buffers, signature)
    partial_first, partial_second = splat(0.0), splat(0.0)
    block_count, stride, data_stride = buffers.block_count, buffers.stride, buffers.data_stride
    eta, log_density, gradient, data = buffers.eta, buffers.log_density, buffers.gradient, buffers.data
    for block_index in range(block_count):
        offset, row = block_index * stride, data + block_index * data_stride
        arguments = load_arguments(eta + offset, parameters, row[column_count], signature)
        term = apply_weight(log_density_function(row[1], arguments), row[0])
        log_density[offset] = term.value
        store_predictor_gradients(gradient + offset, term, arguments, signature)
        partial_first, partial_second = (
            partial_first + term.first_parameter,
            partial_second + term.second_parameter,
        )
    accumulate_parameter_gradient(buffers, signature, partial_first, partial_second)
    return 0.0
