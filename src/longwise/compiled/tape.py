"""A tape that records vector arithmetic once in Python, for compiled code to evaluate and differentiate.

The transform from unconstrained coordinates to covariances and priors differs between models and is cheap to
evaluate. On a tape it needs neither hand-written derivatives nor compilation.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.compiled import replay

_OPERATIONS = {
    np.add: replay.ADD,
    np.subtract: replay.SUBTRACT,
    np.multiply: replay.MULTIPLY,
    np.divide: replay.DIVIDE,
    np.power: replay.POWER,
    np.exp: replay.EXP,
    np.log: replay.LOG,
    np.log1p: replay.LOG1P,
    np.sqrt: replay.SQRT,
    np.tanh: replay.TANH,
}


class TracedVector(NDArrayOperatorsMixin):
    """A vector on a tape. Vectors of size 1 and scalars broadcast to any size."""

    def __init__(self, tape: Tape, start: int, size: int) -> None:
        self.tape, self.start, self.size = tape, start, size

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **_: Any) -> Any:
        """Record `ufunc`. The `out` argument is ignored, so `x += y` rebinds x, as for a scalar."""
        if ufunc is np.negative:
            return -1.0 * self
        if any(isinstance(value, np.ndarray) and value.dtype == object for value in inputs):
            return ufunc(
                *(
                    np.array([operand], object).reshape(()) if operand is self else operand
                    for operand in inputs
                )
            )
        simplified = _simplify_operation(ufunc, *inputs) if len(inputs) == 2 else None
        return self.tape.record_operation(_OPERATIONS[ufunc], *inputs) if simplified is None else simplified

    def get_slice(self, start: int, size: int = 1) -> TracedVector:
        return TracedVector(self.tape, self.start + start, size)

    def take(self, indices: IntArray) -> TracedVector:
        return self.tape.record_gather(self.start + np.asarray(indices))

    @property
    def tape_indices(self) -> IntArray:
        return np.arange(self.start, self.start + self.size)


def _simplify_operation(ufunc: np.ufunc, x: Any, y: Any) -> Any:
    """Return the result if a constant 0 or 1 makes the operation trivial, as in small matrices; otherwise None."""
    left, right = (value if isinstance(value, int | float) else None for value in (x, y))
    if (ufunc is np.multiply and 0 in (left, right)) or (ufunc is np.divide and left == 0):
        return 0.0
    identity = 0 if ufunc in (np.add, np.subtract) else 1
    if right == identity:
        return x
    return y if left == identity and ufunc in (np.add, np.multiply) else None


def softplus(x: TracedVector) -> TracedVector:
    """Return log(1 + exp(x))."""
    return x.tape.record_operation(replay.SOFTPLUS, x)


def sum_elements(x: Any) -> Any:
    if not isinstance(x, TracedVector):
        return float(np.sum(x))
    return (
        x
        if x.size == 1
        else x.tape.record_linear_map(1, np.zeros(x.size, int), x.tape_indices, np.ones(x.size))
    )


def copy_tape_state(state: replay.TapeState) -> replay.TapeState:
    """Return a state for another thread, which shares only the steps and the sparse indices of `state`."""
    copy = state.copy()
    mutable_fields = "weights", "values", "partial_x", "partial_y", "adjoints"
    copy.set_fields(**{name: state.get_array(name).copy() for name in mutable_fields})
    return copy


class Tape:
    def __init__(self) -> None:
        self.size = 0
        self.entry_count = 0
        self.steps: list[tuple[int, ...]] = []
        self._constants: list[tuple[int, FloatArray]] = []
        self._entries: list[tuple[IntArray, IntArray, FloatArray]] = []

    def allocate_vector(self, size: int) -> TracedVector:
        """Allocate `size` zero-initialised values, which the caller may write before a forward pass."""
        self.size += size
        return TracedVector(self, self.size - size, size)

    def ensure_traced(self, value: Any) -> TracedVector:
        if isinstance(value, TracedVector):
            return value
        constant = np.atleast_1d(np.asarray(value, float))
        self._constants.append((self.size, constant))
        return self.allocate_vector(len(constant))

    def record_operation(self, operation: int, *operands: Any) -> TracedVector:
        traced_operands = [self.ensure_traced(operand) for operand in operands]
        x, y = traced_operands[0], traced_operands[-1]
        result = self.allocate_vector(y.size if x.size == 1 else x.size)
        self.steps.append((operation, result.start, result.size, x.start, x.size > 1, y.start, y.size > 1))
        return result

    def record_linear_map(
        self, size: int, rows: IntArray, tape_indices: IntArray, weights: FloatArray
    ) -> TracedVector:
        """Record the sparse product result[rows[i]] += weights[i] * values[tape_indices[i]], with `size` results."""
        result, first_entry = self.allocate_vector(size), self.entry_count
        self._entries.append((rows, tape_indices, weights))
        self.entry_count += len(rows)
        self.steps.append((replay.LINEAR, result.start, size, first_entry, 0, self.entry_count, 0))
        return result

    def record_matrix_product(self, matrix: FloatArray, vector: TracedVector) -> TracedVector:
        rows, columns = np.nonzero(matrix)
        return self.record_linear_map(len(matrix), rows, vector.start + columns, matrix[rows, columns])

    def concatenate_vectors(self, vectors: Sequence[Any]) -> TracedVector:
        tape_indices = np.concatenate(
            [np.empty(0, int), *(self.ensure_traced(vector).tape_indices for vector in vectors)]
        )
        return self.record_gather(tape_indices)

    def record_gather(self, tape_indices: IntArray) -> TracedVector:
        count = len(tape_indices)
        return self.record_linear_map(count, np.arange(count), tape_indices, np.ones(count))

    def find_dependencies(self, outputs: Sequence[TracedVector]) -> BoolArray:
        """Return whether each step contributes to `outputs`."""
        columns = np.concatenate([columns for _, columns, _ in self._entries])
        is_read, is_needed = np.zeros(self.size, bool), np.zeros(len(self.steps), bool)
        for output in outputs:
            is_read[output.tape_indices] = True
        for index, (operation, start, size, x, x_stride, y, y_stride) in reversed(
            list(enumerate(self.steps))
        ):
            if not (is_read[start] if size == 1 else is_read[start : start + size].any()):
                continue
            is_needed[index] = True
            if operation == replay.LINEAR:
                is_read[columns[x:y]] = True
            else:
                is_read[x : x + (size if x_stride else 1)] = is_read[y : y + (size if y_stride else 1)] = True
        return is_needed

    def count_operations(self, step_count: int) -> int:
        """Return the number of results and sparse entries in the first `step_count` steps."""
        return sum(
            step[2] + (step[5] - step[3]) * (step[0] == replay.LINEAR) for step in self.steps[:step_count]
        )

    def make_state(self) -> replay.TapeState:
        """Allocate the buffers in which one thread evaluates the tape."""
        values = np.zeros(self.size)
        for start, constant in self._constants:
            values[start : start + len(constant)] = constant
        rows, columns, weights = (np.concatenate(arrays) for arrays in zip(*self._entries, strict=True))
        partial_x, partial_y, adjoints = np.zeros((3, self.size))
        return replay.TapeState(
            steps=self.steps,
            rows=rows,
            columns=columns,
            weights=weights,
            values=values,
            partial_x=partial_x,
            partial_y=partial_y,
            adjoints=adjoints,
        )
