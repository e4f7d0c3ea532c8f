"""The passes over a batch of observations, which are the leaves of the tree and contribute the likelihood.

The upward pass converts a record's Gaussian sites to information about its parent's state. If the record has
record-level effects, the sites first pass through a node whose u is the predictors minus their base values.
"""

from longwise.compiled.cache import CompiledFunction, inlined
from longwise.compiled.matrices import (
    GATHER_INDICES_SIZE,
    as_matrix,
    dot,
    gather,
    gather_indexed,
    get_column,
    scatter,
    scatter_add_indexed,
)
from longwise.compiled.memory import DoubleVectorPointer, IntPointer, VectorPointer, call_indirect
from longwise.compiled.simd import reduce_sum, splat, widen
from longwise.inference.density.kernel import node as node_passes
from longwise.inference.density.kernel import pools
from longwise.inference.density.kernel.levels import (
    get_frame,
    get_gather_indices,
    read_latents,
    write_latent_gradient,
)
from longwise.inference.density.kernel.structs import KernelWorker, ObservationBatch

# Column 0 of a batch is 1 / sqrt(member count) for a pool, 1 for any other record, and 0 in an inactive lane.
_INVERSE_SQRT_SIZE_COLUMN = 0


@inlined
def _get_block_sites(batch: ObservationBatch, worker: KernelWorker, block: int) -> DoubleVectorPointer:
    return worker.sites + (batch.site_offset + block * batch.site_size)


@inlined
def _compute_base(
    batch: ObservationBatch,
    worker: KernelWorker,
    frame: VectorPointer,
    columns: VectorPointer,
    gather_indices: IntPointer,
) -> None:
    """Set each slot's base: its fixed effects, offset and crossed effects."""
    base, parameters, fixed_terms = frame + batch.base_offset, worker.parameters, batch.fixed_terms
    for slot in range(batch.type_count * batch.predictor_count):
        value = splat(0.0)
        for i in range(batch.fixed_starts[slot], batch.fixed_starts[slot + 1]):
            value += columns[fixed_terms[2 * i]] * parameters[fixed_terms[2 * i + 1]]
        base[slot] = value
    for i in range(batch.crossed_terms.count):
        term = batch.crossed_terms.items[i]
        base[term.target] += columns[term.column] * gather_indexed(
            parameters + term.source, gather_indices + term.extra * GATHER_INDICES_SIZE
        )


@inlined
def _reverse_fixed_terms(batch: ObservationBatch, worker: KernelWorker, tile: int) -> None:
    """Accumulate the adjoints of the coefficients over all blocks of `tile`."""
    blocks, fixed_terms, first_block = batch.blocks, batch.fixed_terms, batch.blocks.tile_starts[tile]
    columns = as_matrix(blocks.columns + first_block * blocks.column_count, blocks.column_count)
    base_bar = as_matrix(
        get_frame(blocks, worker, tile, first_block) + batch.base_bar_offset, blocks.frame_size
    )
    block_count = blocks.tile_starts[tile + 1] - first_block
    for slot in range(batch.type_count * batch.predictor_count if block_count else 0):
        for i in range(batch.fixed_starts[slot], batch.fixed_starts[slot + 1]):
            worker.lanewise_parameters_bar[fixed_terms[2 * i + 1]] += widen(
                dot(get_column(columns, fixed_terms[2 * i]), get_column(base_bar, slot), 0, block_count)
            )


@inlined
def _reverse_crossed_terms(
    batch: ObservationBatch,
    worker: KernelWorker,
    frame: VectorPointer,
    columns: VectorPointer,
    gather_indices: IntPointer,
) -> None:
    base_bar = frame + batch.base_bar_offset
    for i in range(batch.crossed_terms.count):
        term = batch.crossed_terms.items[i]
        effect_bar = columns[term.column] * base_bar[term.target]
        scatter_add_indexed(
            worker.parameters_bar + term.source, gather_indices + term.extra * GATHER_INDICES_SIZE, effect_bar
        )


@inlined
def _compute_factors(
    batch: ObservationBatch, worker: KernelWorker, frame: VectorPointer, columns: VectorPointer
) -> None:
    """Set each unit type's S: the loadings of the record-level effects times their covariance factor."""
    type_s = frame + batch.type_s_offset
    for i in range(batch.type_count * batch.predictor_count * batch.node.innovation_size):
        type_s[i] = 0.0
    for i in range(batch.factor_terms.count):
        term = batch.factor_terms.items[i]
        type_s[term.target] += columns[term.column] * worker.parameters[term.source]


@inlined
def _send_message(
    batch: ObservationBatch,
    worker: KernelWorker,
    frame: VectorPointer,
    columns: VectorPointer,
    gather_indices: IntPointer,
    proportions: DoubleVectorPointer,
) -> None:
    """Add the node's message, mapped through the loadings, to the parent's information [J | g]."""
    predictor_count = batch.predictor_count
    parent_size = batch.parent_node.size
    loadings = batch.loading_terms.items
    message = as_matrix(frame + batch.node.message_offset, predictor_count + 1)
    weights = frame + batch.weight_offset
    for i in range(batch.loading_terms.count):
        term = loadings[i]
        weights[i] = (
            columns[term.column] * proportions[term.target] if batch.type_count > 1 else columns[term.column]
        )
        g = worker.workspace + (term.source * (parent_size + 1) + parent_size)
        scatter(g, gather_indices, weights[i] * message[term.extra, predictor_count])
    for i in range(batch.pair_terms.count):
        pair = batch.pair_terms.items[i]
        a, b = loadings[pair.column].extra, loadings[pair.source].extra
        element = message[a, b] if a >= b else message[b, a]
        scatter(
            worker.workspace + pair.target,
            gather_indices,
            weights[pair.column] * weights[pair.source] * element,
        )


@inlined
def _reverse_message(
    batch: ObservationBatch, worker: KernelWorker, frame: VectorPointer, gather_indices: IntPointer
) -> None:
    """Write the message's adjoint at the start of `worker.scratch`."""
    predictor_count = batch.predictor_count
    parent_size = batch.parent_node.size
    loadings = batch.loading_terms.items
    message_bar, weights = as_matrix(worker.scratch, predictor_count + 1), frame + batch.weight_offset
    for i in range(predictor_count * (predictor_count + 1)):
        worker.scratch[i] = 0.0
    for i in range(batch.loading_terms.count):
        term = loadings[i]
        g_bar = worker.workspace + (term.source * (parent_size + 1) + parent_size)
        message_bar[term.extra, predictor_count] += weights[i] * gather(g_bar, gather_indices)
    for i in range(batch.pair_terms.count if batch.node.innovation_size or batch.has_scaled_sites else 0):
        pair = batch.pair_terms.items[i]
        a, b = loadings[pair.column].extra, loadings[pair.source].extra
        element = (
            weights[pair.column]
            * weights[pair.source]
            * gather(worker.workspace + pair.target, gather_indices)
        )
        message_bar[a, b] += element
        if pair.extra:
            message_bar[b, a] += element


@CompiledFunction
def run_batch_upward(batch: ObservationBatch, worker: KernelWorker, tile: int) -> float:
    """Form each record's information from its sites, and send it to the record's parent."""
    blocks, node, predictor_count = batch.blocks, batch.node, batch.predictor_count
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        columns, sites = blocks.columns + block * blocks.column_count, _get_block_sites(batch, worker, block)
        _compute_base(batch, worker, frame, columns, gather_indices)
        _compute_factors(batch, worker, frame, columns)
        if batch.has_members:
            pools.add_contrasts(batch, frame, columns[_INVERSE_SQRT_SIZE_COLUMN])
        if batch.type_count > 1:
            pools.merge_unit_types(batch, frame, sites + 2 * predictor_count)
        information, site_base = as_matrix(frame, predictor_count + 1), frame + batch.site_base_offset
        for k in range(predictor_count):
            scale = worker.parameters[batch.site_scale_indices[k]]
            information[k, k] = scale * sites[k]
            information[k, predictor_count] = scale * (sites[predictor_count + k] - sites[k] * site_base[k])
            for j in range(k if node.innovation_size else 0):
                information[k, j] = 0.0
        if node.innovation_size:
            node_passes.run_upward(node, frame, node.size)
        _send_message(batch, worker, frame, columns, gather_indices, sites + 2 * predictor_count)
    return 0.0


@CompiledFunction
def run_batch_downward(batch: ObservationBatch, worker: KernelWorker, tile: int) -> float:
    """Compute the linear predictors eta. Return the log prior and log Jacobian of the record-level effects."""
    blocks = batch.blocks
    node = batch.node
    predictor_count = batch.predictor_count
    q = batch.node.innovation_size
    slot_count = batch.type_count * predictor_count
    parent_x = worker.workspace + batch.parent_node.x_offset
    log_density = splat(0.0)
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        columns, eta = blocks.columns + block * blocks.column_count, frame + batch.eta_offset
        for slot in range(slot_count):
            eta[slot] = frame[batch.base_offset + slot]
        for i in range(batch.loading_terms.count):
            term = batch.loading_terms.items[i]
            eta[term.target] += columns[term.column] * gather(parent_x + term.source, gather_indices)
        if q:
            for k in range(predictor_count):
                merged_eta = (
                    pools.compute_log_summed_rate(batch, frame, k) if batch.type_count > 1 else eta[k]
                )
                frame[node.u_offset + k] = merged_eta - frame[batch.site_base_offset + k]
            if not batch.has_members:
                read_latents(blocks, node, worker, frame, block)
            node_passes.run_downward(node, frame)
            # The members' prior already includes their mean, which the node replaces, so that term is
            # cancelled.
            if batch.has_members:
                frame[node.log_density_offset] += 0.5 * dot(
                    frame + node.z_offset, frame + node.z_offset, 0, q
                )
            log_density += frame[node.log_density_offset]
            for slot in range(slot_count):
                eta[slot] += dot(frame + (batch.type_s_offset + slot * q), frame + node.e_offset, 0, q)
    return reduce_sum(log_density)


@CompiledFunction
def compute_batch_likelihood(batch: ObservationBatch, worker: KernelWorker, tile: int) -> float:
    """Return the tile's log likelihood, and store its derivative with respect to each eta.

    The families' kernels work on float64 copies, so that each is compiled for one precision only.
    """
    blocks, buffers, log_likelihood = batch.blocks, worker.likelihood_buffers, splat(0.0)
    first_block = blocks.tile_starts[tile]
    frames = as_matrix(get_frame(blocks, worker, tile, first_block), blocks.frame_size)
    buffers.block_count = blocks.tile_starts[tile + 1] - first_block
    for i in range(batch.likelihood_count):
        likelihood = batch.likelihoods[i]
        slot, predictor_count = likelihood.first_slot, likelihood.predictor_count
        buffers.stride, buffers.data_stride = predictor_count, likelihood.column_count
        buffers.data = likelihood.data + first_block * likelihood.column_count
        buffers.parameters = worker.parameters + likelihood.parameter_offset
        buffers.parameter_gradient = worker.lanewise_parameters_bar + likelihood.parameter_offset
        for k in range(predictor_count):
            for block in range(buffers.block_count):
                buffers.eta[block * predictor_count + k] = frames[block, batch.eta_offset + slot + k]
        call_indirect(likelihood.kernel, buffers)
        for k in range(predictor_count):
            for block in range(buffers.block_count):
                frames[block, batch.eta_bar_offset + slot + k] = buffers.gradient[block * predictor_count + k]
        for block in range(buffers.block_count):
            frames[block, batch.log_likelihood_offset + slot] = buffers.log_density[block * predictor_count]
            log_likelihood += buffers.log_density[block * predictor_count]
    return reduce_sum(log_likelihood)


@CompiledFunction
def reverse_batch_downward(batch: ObservationBatch, worker: KernelWorker, tile: int) -> float:
    blocks = batch.blocks
    node = batch.node
    predictor_count = batch.predictor_count
    q = batch.node.innovation_size
    slot_count = batch.type_count * predictor_count
    parent_x_bar = worker.workspace + batch.parent_node.x_bar_offset
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        columns = blocks.columns + block * blocks.column_count
        eta_bar, base_bar = frame + batch.eta_bar_offset, frame + batch.base_bar_offset
        for slot in range(slot_count):
            base_bar[slot] = eta_bar[slot]
        if q:
            z_bar = frame + node.z_bar_offset
            for j in range(q):
                z_bar[j] = dot(
                    get_column(as_matrix(frame + batch.type_s_offset, q), j), eta_bar, 0, slot_count
                )
            node_passes.reverse_downward(node, frame)
            if not batch.has_members:
                write_latent_gradient(blocks, node, worker, frame, block)
            for type_index in range(batch.type_count):
                for k in range(predictor_count):
                    slot, u_bar = type_index * predictor_count + k, frame[node.u_bar_offset + k]
                    base_bar[slot] += (
                        u_bar * frame[batch.proportion_offset + slot] if batch.type_count > 1 else u_bar
                    )
        for i in range(batch.loading_terms.count):
            term = batch.loading_terms.items[i]
            scatter(parent_x_bar + term.source, gather_indices, columns[term.column] * base_bar[term.target])
    return 0.0


@inlined
def _reverse_sites(
    batch: ObservationBatch, worker: KernelWorker, frame: VectorPointer, sites: DoubleVectorPointer
) -> None:
    """Propagate the adjoints of J and g to the sites' scales and the slots' bases."""
    predictor_count, node = batch.predictor_count, batch.node
    information_bar = as_matrix(frame if node.innovation_size else worker.scratch, predictor_count + 1)
    for k in range(predictor_count):
        g_bar, scale_index = information_bar[k, predictor_count], batch.site_scale_indices[k]
        if batch.has_scaled_sites:
            g = sites[predictor_count + k] - sites[k] * frame[batch.site_base_offset + k]
            worker.lanewise_parameters_bar[scale_index] += sites[k] * information_bar[k, k] + g * g_bar
        site_base_bar = -worker.parameters[scale_index] * sites[k] * g_bar
        if node.innovation_size:
            site_base_bar -= frame[node.u_bar_offset + k]
        for type_index in range(batch.type_count):
            slot = type_index * predictor_count + k
            frame[batch.base_bar_offset + slot] += (
                site_base_bar * sites[2 * predictor_count + slot] if batch.type_count > 1 else site_base_bar
            )


@inlined
def _reverse_factors(
    batch: ObservationBatch,
    worker: KernelWorker,
    frame: VectorPointer,
    columns: VectorPointer,
    proportions: DoubleVectorPointer,
) -> None:
    """Propagate the adjoint of S to the covariance factors of the record-level effects."""
    predictor_count, q = batch.predictor_count, batch.node.innovation_size
    s_bar = as_matrix(worker.scratch + predictor_count * (predictor_count + 1), q)
    type_s_bar, eta_bar, e = s_bar[predictor_count], frame + batch.eta_bar_offset, frame + batch.node.e_offset
    for type_index in range(batch.type_count):
        for k in range(predictor_count):
            slot = type_index * predictor_count + k
            for j in range(q):
                merged_s_bar = s_bar[k, j] * proportions[slot] if batch.type_count > 1 else s_bar[k, j]
                type_s_bar[slot * q + j] = merged_s_bar + eta_bar[slot] * e[j]
    if batch.has_members:
        pools.reverse_contrasts(batch, frame, columns[_INVERSE_SQRT_SIZE_COLUMN], type_s_bar)
    for i in range(batch.factor_terms.count):
        term = batch.factor_terms.items[i]
        worker.lanewise_parameters_bar[term.source] += columns[term.column] * type_s_bar[term.target]


@CompiledFunction
def reverse_batch_upward(batch: ObservationBatch, worker: KernelWorker, tile: int) -> float:
    blocks, node = batch.blocks, batch.node
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        columns, sites = blocks.columns + block * blocks.column_count, _get_block_sites(batch, worker, block)
        _reverse_message(batch, worker, frame, gather_indices)
        if node.innovation_size:
            node_passes.reverse_upward(node, frame, worker.scratch, node.size)
        _reverse_sites(batch, worker, frame, sites)
        if node.innovation_size:
            _reverse_factors(batch, worker, frame, columns, sites + 2 * batch.predictor_count)
        _reverse_crossed_terms(batch, worker, frame, columns, gather_indices)
    _reverse_fixed_terms(batch, worker, tile)
    return 0.0
