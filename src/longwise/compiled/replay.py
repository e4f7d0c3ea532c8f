"""The tape interpreter: a forward pass for the values, and a backward pass for reverse-mode derivatives."""

import math

from longwise.compiled.cache import CompiledFunction, inlined
from longwise.compiled.memory import FloatPointer, IntPointer, Struct

ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, EXP, LOG, LOG1P, SQRT, TANH, SOFTPLUS, LINEAR = range(12)
# A step is (operation, result offset, size, x offset, x stride, y offset, y stride). A stride of 0 broadcasts.
# For LINEAR, the x and y offsets delimit sparse entries: result[rows[i]] += weights[i] * values[columns[i]].
WORDS_PER_STEP = 7


class TapeState(Struct):
    steps: IntPointer
    rows: IntPointer
    columns: IntPointer
    weights: FloatPointer
    values: FloatPointer
    partial_x: FloatPointer  # each result's derivative with respect to its first operand
    partial_y: FloatPointer
    adjoints: FloatPointer


@inlined
def _apply_operation(operation: int, x: float, y: float) -> tuple[float, float, float]:
    """Return the result and its partial derivatives with respect to x and y. An exponent is treated as constant."""
    if operation == MULTIPLY:
        return x * y, y, x
    if operation == ADD:
        return x + y, 1.0, 1.0
    if operation == SUBTRACT:
        return x - y, 1.0, -1.0
    if operation == DIVIDE:
        return x / y, 1 / y, -x / (y * y)
    if operation == POWER:
        return math.pow(x, y), y * math.pow(x, y - 1), 0.0
    if operation == EXP:
        return math.exp(x), math.exp(x), 0.0
    if operation == LOG:
        return math.log(x), 1 / x, 0.0
    if operation == LOG1P:
        return math.log1p(x), 1 / (1 + x), 0.0
    if operation == SQRT:
        return math.sqrt(x), 0.5 / math.sqrt(x), 0.0
    if operation == TANH:
        return math.tanh(x), 1 - math.tanh(x) * math.tanh(x), 0.0
    exp_negative_abs = math.exp(-math.fabs(x))
    return (
        (x if x > 0 else 0.0) + math.log1p(exp_negative_abs),
        (1.0 if x > 0 else exp_negative_abs) / (1 + exp_negative_abs),
        0.0,
    )


@CompiledFunction
def run_forward(tape: TapeState, step_count: int) -> float:
    values, partial_x, partial_y = tape.values, tape.partial_x, tape.partial_y
    rows, columns, weights = tape.rows, tape.columns, tape.weights
    for step_index in range(step_count):
        step = tape.steps + step_index * WORDS_PER_STEP
        operation, result_offset, x_offset, y_offset = step[0], step[1], step[3], step[5]
        if operation == LINEAR:
            for i in range(step[2]):
                values[result_offset + i] = 0.0
            for i in range(x_offset, y_offset):
                values[result_offset + rows[i]] += weights[i] * values[columns[i]]
            continue
        for i in range(step[2]):
            result_index = result_offset + i
            values[result_index], partial_x[result_index], partial_y[result_index] = _apply_operation(
                operation, values[x_offset + i * step[4]], values[y_offset + i * step[6]]
            )
    return 0.0


@CompiledFunction
def run_backward(tape: TapeState, step_count: int) -> float:
    """Propagate the output adjoints, which the caller sets, to the tape's inputs."""
    adjoints, partial_x, partial_y = tape.adjoints, tape.partial_x, tape.partial_y
    rows, columns, weights = tape.rows, tape.columns, tape.weights
    for step_index in range(step_count - 1, -1, -1):
        step = tape.steps + step_index * WORDS_PER_STEP
        result_offset, x_offset, y_offset = step[1], step[3], step[5]
        if step[0] == LINEAR:
            for i in range(x_offset, y_offset):
                adjoints[columns[i]] += weights[i] * adjoints[result_offset + rows[i]]
            continue
        for i in range(step[2]):
            adjoint = adjoints[result_offset + i]
            if adjoint != 0:  # an unused result may have an infinite derivative
                adjoints[x_offset + i * step[4]] += adjoint * partial_x[result_offset + i]
                adjoints[y_offset + i * step[6]] += adjoint * partial_y[result_offset + i]
    return 0.0
