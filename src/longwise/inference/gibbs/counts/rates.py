"""The observations' Poisson rates: computing them, and evaluating and accepting a proposed change."""

import math

from longwise.compiled.cache import inlined, kernel
from longwise.compiled.memory import FloatPointer, IntPointer
from longwise.inference.gibbs.algebra import fill_vector
from longwise.inference.gibbs.counts.structs import GibbsCounts, GibbsSparseRows


@inlined
def multiply_row(rows: GibbsSparseRows, row: int, vector: FloatPointer) -> float:
    total = 0.0
    for i in range(rows.starts[row], rows.starts[row + 1]):
        total += rows.values[i] * vector[rows.columns[i]]
    return total


@kernel
def compute_rates(model: GibbsCounts) -> None:
    """Recompute the rates from the state, which removes the rounding error of multiplicative updates."""
    rates = model.rates
    for observation in range(model.design.count):
        rates[observation] = model.offset[observation] + multiply_row(
            model.design, observation, model.coefficients.values
        )
    for b in range(model.block_count):
        block = model.blocks[b]
        for a in range(block.size):
            for level in range(block.level_count):
                slot, value = a * block.level_count + level, block.values[level * block.size + a]
                for i in range(block.starts[slot], block.starts[slot + 1]):
                    rates[block.observations[i]] += block.loadings[i] * value
    fill_vector(model.constraint_rates, 0.0, model.constraint_count)
    for observation in range(model.design.count):
        rates[observation] = math.exp(rates[observation])
        if model.constraint_index[observation] >= 0:
            model.constraint_rates[model.constraint_index[observation]] += rates[observation]


@inlined
def propose_rate(model: GibbsCounts, observation: int, change: float, factor: float) -> float:
    """Set the proposed rate, and return the change in the log likelihood. `factor` is exp(change)."""
    rate = model.rates[observation]
    model.proposed_rates[observation] = rate * factor
    return model.y[observation] * change - model.exposure[observation] * rate * (factor - 1)


@kernel
def compute_enrolment_log_ratio(
    model: GibbsCounts, observations: IntPointer, observation_count: int
) -> float:
    """Return the change in the log enrolment factors if `observations` take their proposed rates."""
    rate_changes, log_ratio = model.pending_rate_changes, 0.0
    for i in range(observation_count):
        constraint_index = model.constraint_index[observations[i]]
        if constraint_index >= 0:
            rate_changes[constraint_index] += (
                model.proposed_rates[observations[i]] - model.rates[observations[i]]
            )
    for i in range(observation_count):
        constraint_index = model.constraint_index[observations[i]]
        if constraint_index >= 0 and rate_changes[constraint_index] != 0:
            current_rate = model.constraint_rates[constraint_index]
            proposed_rate, rate_changes[constraint_index] = current_rate + rate_changes[constraint_index], 0.0
            log_ratio += (
                math.log(math.expm1(-current_rate) / math.expm1(-proposed_rate))
                if proposed_rate > 0
                else -math.inf
            )
    return log_ratio


@inlined
def accept_rates(model: GibbsCounts, observations: IntPointer, observation_count: int) -> None:
    for i in range(observation_count):
        observation = observations[i]
        constraint_index = model.constraint_index[observation]
        if constraint_index >= 0:
            model.constraint_rates[constraint_index] += (
                model.proposed_rates[observation] - model.rates[observation]
            )
        model.rates[observation] = model.proposed_rates[observation]
