"""Steps 1 and 2: coefficients, proposed from a second-order Taylor expansion of their log density."""

import math

from longwise.compiled.cache import kernel
from longwise.compiled.memory import FloatPointer, IntPointer
from longwise.compiled.random import sample_normal, sample_uniform
from longwise.inference.gibbs.algebra import (
    dot,
    factorize_cholesky,
    fill_vector,
    solve_lower,
    solve_upper,
    sum_log_diagonal,
)
from longwise.inference.gibbs.counts.rates import (
    accept_rates,
    compute_enrolment_log_ratio,
    multiply_row,
    propose_rate,
)
from longwise.inference.gibbs.counts.structs import GibbsCounts, GibbsRegression
from longwise.inference.gibbs.random import is_metropolis_accepted
from longwise.inference.gibbs.structs import COEFFICIENTS, GibbsCoefficients, GibbsRun, record_acceptance


@kernel
def expand_prior(coefficients: GibbsCoefficients, coefficient_indices: IntPointer, size: int) -> None:
    """Set `vector` and `matrix` to the log prior's gradient and negative Hessian in `coefficient_indices`."""
    for k in range(size):
        row = coefficients.precision + coefficient_indices[k] * coefficients.size
        coefficients.vector[k] = coefficients.linear[coefficient_indices[k]] - dot(
            row, coefficients.values, coefficients.size
        )
        for j in range(size):
            coefficients.matrix[k * size + j] = row[coefficient_indices[j]]


@kernel
def _expand_observations(
    model: GibbsCounts,
    regression: GibbsRegression,
    rates: FloatPointer,
    first_row: int,
    stop_row: int,
    enrolment_derivative: float,
) -> None:
    """`enrolment_derivative` is that of log(1 - exp(-S)) at the constraint's total rate S, or 0 without a
    constraint.
    """
    rows, gradient, information = regression.rows, model.coefficients.vector, model.coefficients.matrix
    columns, values = rows.columns, rows.values
    for row in range(first_row, stop_row):
        observation, start = regression.observations[row], rows.starts[row]
        # A missing count is given full weight in the information, which keeps that positive definite.
        weight = rates[observation] * (1 + enrolment_derivative)
        score = model.y[observation] - rates[observation] * (
            model.exposure[observation] + enrolment_derivative
        )
        for i in range(start, rows.starts[row + 1]):
            gradient[columns[i]] += score * values[i]
            model.constraint_gradient[columns[i]] += rates[observation] * values[i]
            information_row, scaled = information + columns[i] * regression.size, weight * values[i]
            for j in range(start, i + 1):
                information_row[columns[j]] += scaled * values[j]


@kernel
def _expand_likelihood(model: GibbsCounts, regression: GibbsRegression, rates: FloatPointer) -> float:
    """Add the likelihood to the prior's expansion. Store the Cholesky factor L and L^-1 gradient; return log det L."""
    size = regression.size
    observations = regression.observations
    information = model.coefficients.matrix
    constraint_gradient = model.constraint_gradient
    first_row = 0
    while first_row < regression.rows.count:
        constraint_index, stop_row, change = model.constraint_index[observations[first_row]], first_row, 0.0
        while (
            stop_row < regression.rows.count
            and model.constraint_index[observations[stop_row]] == constraint_index
        ):
            change += rates[observations[stop_row]] - model.rates[observations[stop_row]]
            stop_row += 1
        enrolment_derivative = (
            1 / math.expm1(model.constraint_rates[constraint_index] + change)
            if constraint_index >= 0
            else 0.0
        )
        fill_vector(constraint_gradient, 0.0, size)
        _expand_observations(model, regression, rates, first_row, stop_row, enrolment_derivative)
        for k in range(size):
            scaled = enrolment_derivative * (1 + enrolment_derivative) * constraint_gradient[k]
            for j in range(k + 1 if scaled else 0):
                information[k * size + j] -= scaled * constraint_gradient[j]
        first_row = stop_row
    factorize_cholesky(information, size)
    solve_lower(information, model.coefficients.vector, size)
    return sum_log_diagonal(information, size)


@kernel
def _apply_change(coefficients: GibbsCoefficients, regression: GibbsRegression, sign: float) -> None:
    for k in range(regression.size):
        coefficients.values[regression.coefficient_indices[k]] += sign * coefficients.change[k]


@kernel
def update_coefficients(run: GibbsRun, model: GibbsCounts, regression: GibbsRegression) -> None:
    """Propose N(d * Newton step, d (2 - d) / information), which preserves a normal target at any `damping` d.

    The paper uses d = 1. That is never accepted where the expansion is poor, so half of the proposals have d < 1.
    """
    coefficients, size, observation_count = model.coefficients, regression.size, regression.rows.count
    change, vector, matrix = coefficients.change, coefficients.vector, coefficients.matrix
    damping = min(2 * sample_uniform(run.rng), 1.0) ** 3
    noise_sd = math.sqrt(damping * (2 - damping))
    expand_prior(coefficients, regression.coefficient_indices, size)
    log_forward_density = _expand_likelihood(model, regression, model.rates)
    for k in range(size):
        noise = sample_normal(run.rng)
        change[k] = damping * vector[k] + noise_sd * noise
        log_forward_density -= noise * noise / 2
    solve_upper(matrix, change, size)
    _apply_change(coefficients, regression, 1.0)
    expand_prior(coefficients, regression.coefficient_indices, size)
    log_ratio = 0.0
    for k in range(size):
        log_ratio += change[k] * (vector[k] + dot(matrix + k * size, change, size) / 2)
    for row in range(observation_count):
        shift = multiply_row(regression.rows, row, change)
        log_ratio += propose_rate(model, regression.observations[row], shift, math.exp(shift))
    log_ratio += compute_enrolment_log_ratio(model, regression.observations, observation_count)
    log_reverse_density = _expand_likelihood(model, regression, model.proposed_rates)
    for k in range(size):
        whitened = damping * vector[k]
        for j in range(k, size):
            whitened += matrix[j * size + k] * change[j]
        log_reverse_density -= (whitened / noise_sd) ** 2 / 2
    is_accepted = is_metropolis_accepted(
        run.rng, log_ratio if run.is_greedy else log_ratio + log_reverse_density - log_forward_density
    )
    if is_accepted:
        accept_rates(model, regression.observations, observation_count)
    else:
        _apply_change(coefficients, regression, -1.0)
    record_acceptance(run, COEFFICIENTS, 1.0 if is_accepted else 0.0, 1.0)
