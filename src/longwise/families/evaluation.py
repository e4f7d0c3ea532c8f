"""Evaluates a family's compiled kernel on NumPy arrays, so that each formula has one implementation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.cache import CompiledFunction
from longwise.compiled.memory import FloatPointer, call_indirect
from longwise.compiled.simd import LANE_COUNT
from longwise.families.buffers import LikelihoodBuffers


class KernelResult(NamedTuple):
    log_density: FloatArray
    predictor_gradients: list[FloatArray]  # one array for each predictor, shaped like `log_density`
    parameter_gradient: FloatArray  # (parameter,): the gradient of the sum of `log_density`


@CompiledFunction
def _evaluate_parameter_sets(
    kernel_address: int, buffers: LikelihoodBuffers, parameters: FloatPointer, set_count: int, set_size: int
) -> float:
    for set_index in range(set_count):
        buffers.parameters = parameters + set_index * set_size
        call_indirect(kernel_address, buffers)
        set_stride = buffers.block_count * buffers.stride
        buffers.eta, buffers.log_density, buffers.gradient = (
            buffers.eta + set_stride,
            buffers.log_density + set_stride,
            buffers.gradient + set_stride,
        )
        buffers.data = buffers.data + buffers.block_count * buffers.data_stride
    return 0.0


def evaluate_kernel(
    kernel: CompiledFunction,
    columns: Sequence[FloatArray],
    eta: Sequence[FloatArray],
    parameters: Sequence[FloatArray],
) -> KernelResult:
    """Evaluate `kernel` on the broadcast of `columns`, `eta` and `parameters`.

    Each kernel call takes one set of parameter values, so this is fastest if `parameters` vary along the
    leading axes only.
    """
    shape = np.broadcast_shapes(*map(np.shape, (*columns, *eta, *parameters)))
    if not math.prod(shape):
        return KernelResult(np.zeros(shape), [np.zeros(shape) for _ in eta], np.zeros(len(parameters)))
    parameter_shape = np.broadcast_shapes((1,) * len(shape), *map(np.shape, parameters))
    leading_axis_count = max((axis + 1 for axis, size in enumerate(parameter_shape) if size > 1), default=0)
    set_count, row_count = math.prod(shape[:leading_axis_count]), math.prod(shape[leading_axis_count:])
    block_count = -(-row_count // LANE_COUNT)

    def pack_blocks(arrays: Sequence[FloatArray]) -> FloatArray:
        padded = np.zeros((len(arrays), set_count, block_count * LANE_COUNT))
        for destination, array in zip(padded, arrays, strict=True):
            destination[:, :row_count] = np.broadcast_to(array, shape).reshape(set_count, row_count)
        return np.ascontiguousarray(padded.reshape(len(arrays), -1, LANE_COUNT).swapaxes(0, 1))

    def unpack_blocks(blocks: FloatArray) -> FloatArray:
        return blocks.reshape(set_count, -1)[:, :row_count].reshape(shape)

    ones = np.ones(())
    set_shape = shape[:leading_axis_count] + parameter_shape[leading_axis_count:]
    parameter_sets = np.stack(
        [np.broadcast_to(parameter, set_shape).ravel() for parameter in (*parameters, ones)], axis=1
    )
    predictors, data = pack_blocks(eta), pack_blocks([ones, *columns])
    log_density, gradient, parameter_gradient = (
        np.zeros_like(predictors),
        np.zeros_like(predictors),
        np.zeros((len(parameter_sets[0]), LANE_COUNT)),
    )
    buffers = LikelihoodBuffers(
        block_count=block_count,
        stride=len(eta),
        data_stride=1 + len(columns),
        parameter_gradient=parameter_gradient,
    )
    buffers.set_fields(eta=predictors, log_density=log_density, gradient=gradient, data=data)
    _evaluate_parameter_sets(kernel.address, buffers, parameter_sets, set_count, len(parameter_sets[0]))
    predictor_gradients = [unpack_blocks(gradient[:, index]) for index in range(len(eta))]
    return KernelResult(
        unpack_blocks(log_density[:, 0]), predictor_gradients, parameter_gradient[:-1].sum(axis=1)
    )
