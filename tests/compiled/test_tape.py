"""Compares the tape interpreter's values with NumPy's, and its gradients with finite differences."""

import numpy as np
import pytest
from density_checks import compute_jacobian

from longwise.compiled import replay
from longwise.compiled.tape import Tape, softplus, sum_elements

MATRIX = np.array([[1.0, 0, -2], [0.5, 3, 0], [0, 0, 0]])
WEIGHTS = np.array([0.7, -1.3, 2.1])
# Functions of a vector x and a scalar s.
ARITHMETIC_CASES = {
    "sums": lambda x, s: (x + s) - (2 - x) - -s,
    "products": lambda x, s: x * x * s / (1 + x) + 3 / x,
    "powers": lambda x, s: x**2.5 + (-s) ** np.array([1.0, 2, 3]) + x**-0.5,
    "functions": lambda x, s: np.exp(x) * np.log(x) + np.log1p(s * x) - np.sqrt(x) * np.tanh(x - s),
    "zeros and ones": lambda x, s: 0 * s + (x * 1 + 0) / 1 + (0 - x) ** 1 * s + 1 / x + 0 / x + (1 - x),
    "constants": lambda x, s: WEIGHTS * s + x / WEIGHTS,
}
TAPE_OPERATION_CASES = {
    "softplus": (
        lambda x, s: softplus((x - 1) * np.array([900, 1, 900])),
        lambda x, s: np.logaddexp(0, (x - 1) * np.array([900, 1, 900])),
    ),
    "linear": (
        lambda x, s: (
            x.tape.record_matrix_product(MATRIX, x * s) * sum_elements(x) + x.take(np.array([2, 2, 0]))
        ),
        lambda x, s: MATRIX @ (x * s) * x.sum() + x[[2, 2, 0]],
    ),
    "concatenation": (
        lambda x, s: x.tape.concatenate_vectors([s * s, 4.0, x.get_slice(1)]),
        lambda x, s: np.array([s[0] ** 2, 4, x[1]]),
    ),
}
CASES = {name: (function, function) for name, function in ARITHMETIC_CASES.items()} | TAPE_OPERATION_CASES


@pytest.mark.parametrize("name", CASES)
def test_values_equal_numpy_and_gradients_equal_finite_differences(name):
    traced_function, numpy_function = CASES[name]
    tape, inputs = Tape(), np.array([0.4, 1.1, 2.3, 0.8])
    x, s = tape.allocate_vector(3), tape.allocate_vector(1)
    np.sqrt(s - s)  # unused, and its derivative is infinite
    result = tape.concatenate_vectors([traced_function(x, s)])
    state = tape.make_state()
    state.get_array("values")[:4], state.get_array("adjoints")[result.tape_indices] = inputs, WEIGHTS
    replay.run_forward(state, len(tape.steps))
    replay.run_backward(state, len(tape.steps))
    np.testing.assert_allclose(
        state.get_array("values")[result.tape_indices], numpy_function(inputs[:3], inputs[3:]), rtol=1e-14
    )
    expected_gradient = WEIGHTS @ compute_jacobian(
        lambda point: numpy_function(point[:3], point[3:]), inputs, range(4)
    )
    np.testing.assert_allclose(state.get_array("adjoints")[:4], expected_gradient, rtol=1e-7, atol=1e-8)
