"""Dense linear algebra on row-major square matrices. A matrix that is not positive definite gives NaN."""

import math

from longwise.compiled.cache import inlined, kernel
from longwise.compiled.memory import FloatPointer
from longwise.compiled.random import RandomState, sample_normal


@kernel
def fill_vector(target: FloatPointer, value: float, size: int) -> None:
    for i in range(size):
        target[i] = value


@kernel
def copy_vector(source: FloatPointer, target: FloatPointer, size: int) -> None:
    for i in range(size):
        target[i] = source[i]


@inlined
def dot(left: FloatPointer, right: FloatPointer, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += left[i] * right[i]
    return total


@kernel
def factorize_cholesky(matrix: FloatPointer, size: int) -> None:
    """Overwrite the lower triangle with its Cholesky factor L. The upper triangle is never read."""
    for i in range(size):
        row = matrix + i * size
        for j in range(i):
            row[j] = (row[j] - dot(row, matrix + j * size, j)) / matrix[j * size + j]
        row[i] = math.sqrt(row[i] - dot(row, row, i))


@kernel
def sum_log_diagonal(cholesky_factor: FloatPointer, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += math.log(cholesky_factor[i * size + i])
    return total


@kernel
def solve_lower(cholesky_factor: FloatPointer, vector: FloatPointer, size: int) -> None:
    """vector <- L^-1 vector"""
    for i in range(size):
        vector[i] = (vector[i] - dot(cholesky_factor + i * size, vector, i)) / cholesky_factor[i * size + i]


@kernel
def solve_upper(cholesky_factor: FloatPointer, vector: FloatPointer, size: int) -> None:
    """vector <- L'^-1 vector"""
    for i in range(size - 1, -1, -1):
        row = cholesky_factor + i * size
        vector[i] = solution = vector[i] / row[i]
        for j in range(i):
            vector[j] -= row[j] * solution


@kernel
def invert_matrix(matrix: FloatPointer, inverse: FloatPointer, size: int) -> float:
    """Set `inverse` and return the log determinant. `matrix` is overwritten with its Cholesky factor."""
    factorize_cholesky(matrix, size)
    fill_vector(inverse, 0.0, size * size)
    for i in range(size):
        inverse[i * size + i] = 1.0
        solve_lower(matrix, inverse + i * size, size)
        solve_upper(matrix, inverse + i * size, size)
    return 2 * sum_log_diagonal(matrix, size)


@kernel
def draw_normal(rng: RandomState, precision: FloatPointer, vector: FloatPointer, size: int) -> None:
    """vector <- N(precision^-1 vector, precision^-1). `precision` is overwritten with its Cholesky factor."""
    factorize_cholesky(precision, size)
    solve_lower(precision, vector, size)
    for i in range(size):
        vector[i] += sample_normal(rng)
    solve_upper(precision, vector, size)
