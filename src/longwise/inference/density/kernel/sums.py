"""The terms of the likelihood that depend on sums of Poisson rates.

The latent counts under a total are passed to their family as zeros, so the remaining term for a remainder r is
r log(sum). A zero-truncation (enrolment) constraint divides the likelihood by 1 - exp(-sum).
"""

import math

from longwise.compiled.cache import CompiledFunction, inlined
from longwise.compiled.elementary import exp, expm1, log
from longwise.compiled.matrices import GATHER_INDICES_SIZE, gather, scatter
from longwise.compiled.memory import VectorPointer, as_float_pointer, get_tiny
from longwise.compiled.simd import LANE_COUNT, reduce_sum, splat
from longwise.inference.density.kernel.levels import get_frame, get_gather_indices
from longwise.inference.density.kernel.structs import KernelWorker, RateSums, UnresolvedConstraint

SUM_OFFSET, SUM_BAR_OFFSET, LOG_DENSITY_OFFSET, FRAME_SIZE = range(4)
_ADJOINT_DISTANCE = LANE_COUNT * SUM_BAR_OFFSET


@inlined
def _add_unresolved_constraint(constraint: UnresolvedConstraint, workspace: VectorPointer) -> float:
    """Return log(1 - exp(-m) prod (1 - p)^r), and accumulate the adjoints of its sums.

    This is the log probability that at least one selected latent count is positive. m is the summed rate of the
    selected missing counts, and p is the selected proportion of the rate of each remainder r.
    """
    memory = as_float_pointer(workspace)
    log_zero_probability = -memory[constraint.missing_sum_address]
    for i in range(constraint.remainder_count):
        selected_sum = memory[constraint.selected_sum_addresses[i]]
        unselected_sum = memory[constraint.unselected_sum_addresses[i]]
        log_zero_probability -= constraint.remainders[i] * math.log1p(selected_sum / unselected_sum)
    derivative = 1 / math.expm1(-log_zero_probability)
    memory[constraint.missing_sum_address + _ADJOINT_DISTANCE] += derivative
    for i in range(constraint.remainder_count):
        selected_sum = memory[constraint.selected_sum_addresses[i]]
        unselected_sum = memory[constraint.unselected_sum_addresses[i]]
        selected_sum_bar = derivative * constraint.remainders[i] / (selected_sum + unselected_sum)
        memory[constraint.selected_sum_addresses[i] + _ADJOINT_DISTANCE] += selected_sum_bar
        memory[constraint.unselected_sum_addresses[i] + _ADJOINT_DISTANCE] -= (
            selected_sum_bar * selected_sum / unselected_sum
        )
    memory[constraint.log_density_address] = math.log(-math.expm1(log_zero_probability))
    return memory[constraint.log_density_address]


@CompiledFunction
def add_rate_sum_terms(sums: RateSums, worker: KernelWorker, tile: int) -> float:
    """Return the sum of the tile's terms, and add their derivatives to the adjoints of the summands' eta."""
    summands, totals, workspace, log_density_lanes = sums.summands, sums.totals, worker.workspace, splat(0.0)
    for block in range(totals.tile_starts[tile], totals.tile_starts[tile + 1]):
        get_frame(totals, worker, tile, block)[SUM_OFFSET] = get_tiny(workspace)
    for block in range(summands.tile_starts[tile], summands.tile_starts[tile + 1]):
        rate, gather_indices = get_frame(summands, worker, tile, block), get_gather_indices(summands, block)
        rate[0] = summands.columns[block] * exp(gather(workspace, gather_indices))
        scatter(workspace + SUM_OFFSET, gather_indices + 2 * GATHER_INDICES_SIZE, rate[0])
    for block in range(totals.tile_starts[tile], totals.tile_starts[tile + 1]):
        frame = get_frame(totals, worker, tile, block)
        remainder = totals.columns[2 * block]
        is_truncated = totals.columns[2 * block + 1]
        rate_sum = frame[SUM_OFFSET]
        positive_probability = -expm1(-rate_sum)
        frame[LOG_DENSITY_OFFSET] = remainder * log(rate_sum) - is_truncated * log(positive_probability)
        frame[SUM_BAR_OFFSET] = (
            remainder / rate_sum - is_truncated * (1.0 - positive_probability) / positive_probability
        )
        log_density_lanes += frame[LOG_DENSITY_OFFSET]
    log_density = reduce_sum(log_density_lanes)
    for i in range(sums.unresolved_starts[tile], sums.unresolved_starts[tile + 1]):
        log_density += _add_unresolved_constraint(sums.unresolved_constraints[i], workspace)
    for block in range(summands.tile_starts[tile], summands.tile_starts[tile + 1]):
        rate, gather_indices = get_frame(summands, worker, tile, block), get_gather_indices(summands, block)
        scatter(
            workspace,
            gather_indices + GATHER_INDICES_SIZE,
            rate[0] * gather(workspace + SUM_BAR_OFFSET, gather_indices + 2 * GATHER_INDICES_SIZE),
        )
    return log_density
