"""Pools of unlisted units. The m members of a pool are equivalent to one node with covariance D / m.

The members' whitened latents are decomposed into their mean, which is the node's z, and contrasts, which stay
non-centred and add an offset to each unit type's predictors. The node's state is the log of the pool's summed
rate, which is exact in the downward pass and linearised in the upward pass.
"""

from longwise.compiled.cache import CompiledFunction, inlined
from longwise.compiled.elementary import exp, log, maximum
from longwise.compiled.matrices import as_matrix, dot, gather, scatter
from longwise.compiled.memory import DoubleVectorPointer, VectorPointer, get_tiny
from longwise.compiled.simd import SimdVector, reduce_sum, splat
from longwise.inference.density.kernel.levels import get_frame, get_gather_indices
from longwise.inference.density.kernel.structs import KernelWorker, ObservationBatch, PoolMembers


@CompiledFunction
def clear_pools(pool: ObservationBatch, worker: KernelWorker, tile: int) -> float:
    """Reset the members' sums. Rates start at a tiny value, so that a type without members has a finite log."""
    slot_count = pool.type_count * pool.predictor_count
    for block in range(pool.blocks.tile_starts[tile], pool.blocks.tile_starts[tile + 1]):
        member_sums = get_frame(pool.blocks, worker, tile, block) + pool.member_sums_offset
        for i in range(slot_count + pool.node.innovation_size):
            member_sums[i] = get_tiny(member_sums) if i < slot_count else 0.0
    return 0.0


@CompiledFunction
def sum_members(members: PoolMembers, worker: KernelWorker, tile: int) -> float:
    """Accumulate each pool's sums of z and exp(effect), and return the members' log prior.

    A member's frame holds exp(effect) for each predictor, followed by its log prior.
    """
    blocks, pool, factor_terms = members.blocks, members.pool, members.factor_terms
    predictor_count, q, log_prior = pool.predictor_count, pool.node.innovation_size, splat(0.0)
    rates = worker.workspace + (pool.member_sums_offset + members.type_index * predictor_count)
    z_sum = worker.workspace + (pool.member_sums_offset + pool.type_count * predictor_count)
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        columns = blocks.columns + block * blocks.column_count
        z = worker.z + (blocks.latent_offset + block * q)
        for k in range(predictor_count):
            frame[k] = 0.0
        for i in range(factor_terms.count):
            term = factor_terms.items[i]
            frame[term.target] += columns[term.column] * worker.parameters[term.source] * z[term.extra]
        for k in range(predictor_count):
            frame[k] = columns[0] * exp(frame[k])
            scatter(rates + k, gather_indices, frame[k])
        for j in range(q):
            scatter(z_sum + j, gather_indices, columns[0] * z[j])
        frame[predictor_count] = -0.5 * dot(z, z, 0, q)
        log_prior += frame[predictor_count]
    return reduce_sum(log_prior)


@CompiledFunction
def reverse_member_sums(members: PoolMembers, worker: KernelWorker, tile: int) -> float:
    blocks, pool, factor_terms = members.blocks, members.pool, members.factor_terms
    predictor_count, q = pool.predictor_count, pool.node.innovation_size
    rates_bar = worker.workspace + (pool.member_sums_offset + members.type_index * predictor_count)
    z_sum_bar = worker.workspace + (pool.member_sums_offset + pool.type_count * predictor_count)
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        columns = blocks.columns + block * blocks.column_count
        latent_offset = blocks.latent_offset + block * q
        z, z_bar = worker.z + latent_offset, worker.z_bar + latent_offset
        for k in range(predictor_count):
            frame[k] *= gather(rates_bar + k, gather_indices)
        for j in range(q):
            z_bar[j] = columns[0] * gather(z_sum_bar + j, gather_indices) - z[j]
        for i in range(factor_terms.count):
            term = factor_terms.items[i]
            effect_bar = frame[term.target] * columns[term.column]
            z_bar[term.extra] += effect_bar * worker.parameters[term.source]
            worker.lanewise_parameters_bar[term.source] += effect_bar * z[term.extra]
    return 0.0


@inlined
def add_contrasts(pool: ObservationBatch, frame: VectorPointer, inverse_sqrt_size: SimdVector) -> None:
    """Set the node's z, and add the log of the members' summed exp(contrast) to each slot's base."""
    slot_count, q = pool.type_count * pool.predictor_count, pool.node.innovation_size
    base = frame + pool.base_offset
    member_sums = frame + pool.member_sums_offset
    z = frame + pool.node.z_offset
    type_s = as_matrix(frame + pool.type_s_offset, q)
    for j in range(q):
        z[j] = member_sums[slot_count + j] * inverse_sqrt_size
    for slot in range(slot_count):
        base[slot] += log(member_sums[slot]) - dot(type_s[slot], z, 0, q)


@inlined
def reverse_contrasts(
    pool: ObservationBatch, frame: VectorPointer, inverse_sqrt_size: SimdVector, type_s_bar: VectorPointer
) -> None:
    """Overwrite the members' sums with their adjoints."""
    slot_count, q = pool.type_count * pool.predictor_count, pool.node.innovation_size
    base_bar = frame + pool.base_bar_offset
    member_sums = frame + pool.member_sums_offset
    z = frame + pool.node.z_offset
    type_s = as_matrix(frame + pool.type_s_offset, q)
    for j in range(q):
        z_bar = frame[pool.node.z_bar_offset + j] + z[j]
        for slot in range(slot_count):
            z_bar -= type_s[slot, j] * base_bar[slot]
            type_s_bar[slot * q + j] -= base_bar[slot] * z[j]
        member_sums[slot_count + j] = z_bar * inverse_sqrt_size
    for slot in range(slot_count):
        member_sums[slot] = base_bar[slot] / member_sums[slot]


@inlined
def merge_unit_types(pool: ObservationBatch, frame: VectorPointer, proportions: DoubleVectorPointer) -> None:
    """Set the node's base and S to their averages over the unit types, weighted by the sites' `proportions`."""
    predictor_count, q = pool.predictor_count, pool.node.innovation_size
    slot_count = pool.type_count * predictor_count
    base = frame + pool.base_offset
    site_base = frame + pool.site_base_offset
    type_s, s = as_matrix(frame + pool.type_s_offset, q), as_matrix(frame + pool.node.s_offset, q)
    for k in range(predictor_count):
        site_base[k] = proportions[slot_count + k]
        for j in range(q):
            s[k, j] = 0.0
        for type_index in range(pool.type_count):
            slot = type_index * predictor_count + k
            site_base[k] += proportions[slot] * base[slot]
            for j in range(q):
                s[k, j] += proportions[slot] * type_s[slot, j]


@inlined
def compute_log_summed_rate(pool: ObservationBatch, frame: VectorPointer, k: int) -> SimdVector:
    """Return the log-sum-exp of predictor k over the unit types, and store each type's proportion of the sum."""
    eta = frame + (pool.eta_offset + k)
    proportions = frame + (pool.proportion_offset + k)
    predictor_count = pool.predictor_count
    max_eta, rate_sum = eta[0], splat(0.0)
    for type_index in range(1, pool.type_count):
        max_eta = maximum(max_eta, eta[type_index * predictor_count])
    for type_index in range(pool.type_count):
        proportions[type_index * predictor_count] = exp(eta[type_index * predictor_count] - max_eta)
        rate_sum += proportions[type_index * predictor_count]
    reciprocal = 1.0 / rate_sum
    for type_index in range(pool.type_count):
        proportions[type_index * predictor_count] *= reciprocal
    return max_eta + log(rate_sum)
