"""Tests of the checked build. `test_checked_build.py` runs them in a process that has LONGWISE_CHECKED=1."""

import numpy as np
import pytest

from longwise.compiled.cache import CompiledFunction
from longwise.compiled.memory import (
    FloatPointer,
    IntPointer,
    Struct,
    as_vector_pointer,
    atomic_read,
    call_indirect,
)
from longwise.compiled.simd import LANE_COUNT, reduce_sum


class Buffer(Struct):
    values: FloatPointer


@CompiledFunction
def read_element(values: FloatPointer, index: int) -> float:
    return values[index]


@CompiledFunction
def write_element(buffer: Buffer, index: int) -> float:
    (buffer.values + index)[0] = 1.0
    return 0.0


@CompiledFunction
def sum_vector(values: FloatPointer) -> float:
    return reduce_sum(as_vector_pointer(values)[0])


@CompiledFunction
def read_counter(counters: IntPointer, index: int) -> float:
    return atomic_read(counters + index)


@CompiledFunction
def call_with_floats(address: int, values: FloatPointer) -> float:
    return call_indirect(address, values, 1)


def test_valid_accesses_and_calls_succeed():
    values = np.arange(float(LANE_COUNT))
    assert read_element(values, LANE_COUNT - 1) == LANE_COUNT - 1
    assert sum_vector(values) == values.sum()
    assert call_with_floats(read_element.address, values) == 1
    assert read_counter(np.array([4, 5]), 1) == 5


@pytest.mark.parametrize("index", [-1, 4, 10**9])
def test_out_of_bounds_access_raises_and_writes_nothing(index):
    memory = np.zeros(8)
    with pytest.raises(IndexError, match=f"read_element.* offset {8 * index} "):
        read_element(memory[2:6], index)
    with pytest.raises(IndexError, match="write_element"):
        write_element(Buffer(values=memory[2:6]), index)
    with pytest.raises(IndexError):
        read_counter(np.zeros(4, np.int64), index)
    assert not memory.any()


def test_partial_vector_and_null_pointer_raise():
    with pytest.raises(IndexError, match=f"{8 * LANE_COUNT} bytes"):
        sum_vector(np.zeros(LANE_COUNT - 1))
    with pytest.raises(IndexError):
        write_element(Buffer(), 0)


@pytest.mark.parametrize("function", [sum_vector, read_counter, write_element])
def test_compiled_call_with_the_wrong_signature_raises(function):
    with pytest.raises(TypeError, match="but was called with"):
        call_with_floats(function.address, np.zeros(LANE_COUNT))


@pytest.mark.parametrize(
    "arguments", [(np.zeros(4, np.float32), 0), (np.zeros(4)[::2], 0), (Buffer(), 0), (np.zeros(4), 0, 0)]
)
def test_python_call_with_the_wrong_signature_raises(arguments):
    with pytest.raises(TypeError, match="read_element"):
        read_element(*arguments)
