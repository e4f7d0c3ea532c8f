"""The passes over the at-risk intervals of one event, which are leaves of the tree as observations are.

Within an interval the log hazard is sum_k phi_k(t) u_k, where phi_0 = 1 and the other phi_k are its distinct
functions of time. Each weight u_k is a sum of terms column * coefficient * source, whose source is a parameter or
an element of the parent's state x. So the cost of a quadrature node does not grow with the covariates or markers.

The event's log hazard is linear in x, and enters the parent's information exactly. The cumulative hazard has a
Gaussian site in eta, the interval's mean log hazard. Its loading a on x follows the current coefficients.
"""

from longwise.compiled.cache import CompiledFunction, inlined
from longwise.compiled.elementary import exp, expm1, log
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
from longwise.compiled.memory import IntPointer, Pointer, Struct, VectorPointer
from longwise.compiled.simd import SimdVector, reduce_sum, select_less, splat, widen
from longwise.inference.density.kernel.levels import get_frame, get_gather_indices
from longwise.inference.density.kernel.structs import BlockSet, GaussianNode, KernelWorker

INTERVAL_CENSORED_COLUMN = 0


class HazardTerm(Struct):
    """u[target] += columns[column] * parameters[coefficient] * the value at `source`."""

    target: int
    column: int
    coefficient: int
    source: int
    index_vector: int  # for a crossed effect: which of the block's gather indices select its level


class HazardTermList(Struct):
    count: int
    items: Pointer[HazardTerm]


class HazardBatch(Struct):
    blocks: BlockSet
    parent_node: GaussianNode
    function_count: int  # K
    node_count: int
    has_interval_censoring: bool
    fixed_terms: HazardTermList  # the source is a parameter
    crossed_terms: HazardTermList  # the source is the first level of an effect among the parameters
    loading_terms: HazardTermList  # the source is an element of x
    mean_column: int  # (K,): the mean of each phi over the interval
    event_column: int  # (K,): phi at the event, or 0 without one
    node_column: int  # (nodes, K): phi at each node, with the node's weight in place of phi_0
    site_offset: int  # the first block's w and h
    u_offset: int
    u_bar_offset: int
    loading_offset: int  # a
    base_offset: int  # eta at x = 0
    eta_offset: int
    eta_bar_offset: (
        int  # the derivative of the cumulative hazard's term with respect to a shift of the log hazard
    )
    log_likelihood_offset: int


@inlined
def _gather_crossed_effect(term: HazardTerm, worker: KernelWorker, gather_indices: IntPointer) -> SimdVector:
    return gather_indexed(
        worker.parameters + term.source, gather_indices + term.index_vector * GATHER_INDICES_SIZE
    )


@CompiledFunction
def run_hazard_upward(batch: HazardBatch, worker: KernelWorker, tile: int) -> float:
    """Compute u at x = 0, and add each interval's information to its parent's [J | g]."""
    blocks, d, parameters, g = batch.blocks, batch.parent_node.size, worker.parameters, worker.scratch
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        columns, sites = (
            blocks.columns + block * blocks.column_count,
            worker.sites + (batch.site_offset + 2 * block),
        )
        u, a, mean = frame + batch.u_offset, frame + batch.loading_offset, columns + batch.mean_column
        for k in range(batch.function_count):
            u[k] = 0.0
        for i in range(batch.fixed_terms.count):
            term = batch.fixed_terms.items[i]
            u[term.target] += columns[term.column] * (parameters[term.coefficient] * parameters[term.source])
        for i in range(batch.crossed_terms.count):
            term = batch.crossed_terms.items[i]
            effect = _gather_crossed_effect(term, worker, gather_indices)
            u[term.target] += columns[term.column] * parameters[term.coefficient] * effect
        frame[batch.base_offset] = dot(mean, u, 0, batch.function_count)
        for s in range(d):
            a[s] = g[s] = 0.0
        for i in range(batch.loading_terms.count):
            term = batch.loading_terms.items[i]
            loading = columns[term.column] * parameters[term.coefficient]
            a[term.source] += loading * mean[term.target]
            g[term.source] += loading * columns[batch.event_column + term.target]
        for s in range(d):
            row, weighted = worker.workspace + s * (d + 1), sites[0] * a[s]
            scatter(row + d, gather_indices, g[s] + sites[1] * a[s] - weighted * frame[batch.base_offset])
            for t in range(s + 1):
                scatter(row + t, gather_indices, weighted * a[t])
    return 0.0


@inlined
def _integrate_hazard(
    batch: HazardBatch, columns: VectorPointer, u: VectorPointer, u_bar: VectorPointer, rates: VectorPointer
) -> None:
    """Write the cumulative hazard's gradient with respect to u to `u_bar`. Element 0 is the integral itself."""
    function_count, node_count = batch.function_count, batch.node_count
    nodes, total = as_matrix(columns + batch.node_column, function_count), splat(0.0)
    for q in range(node_count):
        rates[q] = u[0] + dot(nodes[q], u, 1, function_count)
    for q in range(node_count):
        rates[q] = widen(nodes[q, 0]) * exp(rates[q])
        total += rates[q]
    u_bar[0] = total
    for k in range(1, function_count):
        u_bar[k] = dot(get_column(nodes, k), rates, 0, node_count)


@CompiledFunction
def compute_hazard_likelihood(batch: HazardBatch, worker: KernelWorker, tile: int) -> float:
    """Add the parent's state to u. Return the tile's log likelihood, and store its gradient with respect to u."""
    blocks, function_count, total = batch.blocks, batch.function_count, splat(0.0)
    parent_x = worker.workspace + batch.parent_node.x_offset
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        columns = blocks.columns + block * blocks.column_count
        u, u_bar, event = frame + batch.u_offset, frame + batch.u_bar_offset, columns + batch.event_column
        for i in range(batch.loading_terms.count):
            term = batch.loading_terms.items[i]
            x = gather(parent_x + term.source, gather_indices)
            u[term.target] += columns[term.column] * worker.parameters[term.coefficient] * x
        _integrate_hazard(batch, columns, u, u_bar, worker.scratch)
        cumulative_hazard = widen(u_bar[0])
        log_likelihood, derivative = widen(dot(event, u, 0, function_count)) - cumulative_hazard, splat(-1.0)
        if batch.has_interval_censoring:
            is_censored = widen(columns[INTERVAL_CENSORED_COLUMN])
            probability = -expm1(-cumulative_hazard)
            log_likelihood = select_less(0.5, is_censored, log(probability), log_likelihood)
            derivative = select_less(0.5, is_censored, (1.0 - probability) / probability, derivative)
        for k in range(function_count):
            u_bar[k] = event[k] + derivative * u_bar[k]
        frame[batch.eta_offset] = dot(columns + batch.mean_column, u, 0, function_count)
        frame[batch.eta_bar_offset] = derivative * cumulative_hazard
        frame[batch.log_likelihood_offset] = log_likelihood
        total += log_likelihood
    return reduce_sum(total)


@CompiledFunction
def reverse_hazard_downward(batch: HazardBatch, worker: KernelWorker, tile: int) -> float:
    blocks, parent = batch.blocks, batch.parent_node
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        columns = blocks.columns + block * blocks.column_count
        for i in range(batch.loading_terms.count):
            term = batch.loading_terms.items[i]
            product_bar = columns[term.column] * frame[batch.u_bar_offset + term.target]
            x_bar = worker.workspace + (parent.x_bar_offset + term.source)
            scatter(x_bar, gather_indices, product_bar * worker.parameters[term.coefficient])
            x = gather(worker.workspace + (parent.x_offset + term.source), gather_indices)
            worker.lanewise_parameters_bar[term.coefficient] += widen(product_bar * x)
    return 0.0


@inlined
def _reverse_information(
    batch: HazardBatch, worker: KernelWorker, frame: VectorPointer, columns: VectorPointer, block: int
) -> None:
    """Propagate the adjoint of the parent's [J | g] to the loadings' coefficients, and to u at x = 0."""
    d, gather_indices = batch.parent_node.size, get_gather_indices(batch.blocks, block)
    sites, a = worker.sites + (batch.site_offset + 2 * block), frame + batch.loading_offset
    g_bar, a_bar, mean = worker.scratch, worker.scratch + d, columns + batch.mean_column
    for s in range(d):  # a_bar holds J_bar a at first.
        row = worker.workspace + s * (d + 1)
        g_bar[s], a_bar[s] = gather(row + d, gather_indices), gather(row + s, gather_indices) * a[s]
        for t in range(s):
            j_bar = gather(row + t, gather_indices)
            a_bar[s] += j_bar * a[t]
            a_bar[t] += j_bar * a[s]
    for s in range(d):
        a_bar[s] = sites[1] * g_bar[s] + sites[0] * (2.0 * a_bar[s] - frame[batch.base_offset] * g_bar[s])
    base_bar = -sites[0] * dot(a, g_bar, 0, d)
    for k in range(batch.function_count):
        frame[batch.u_bar_offset + k] += base_bar * mean[k]
    for i in range(batch.loading_terms.count):
        term = batch.loading_terms.items[i]
        event = columns[batch.event_column + term.target]
        loading_bar = a_bar[term.source] * mean[term.target] + g_bar[term.source] * event
        worker.lanewise_parameters_bar[term.coefficient] += widen(columns[term.column] * loading_bar)


@CompiledFunction
def reverse_hazard_upward(batch: HazardBatch, worker: KernelWorker, tile: int) -> float:
    blocks, parameters, parameters_bar = batch.blocks, worker.parameters, worker.lanewise_parameters_bar
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        columns, u_bar = blocks.columns + block * blocks.column_count, frame + batch.u_bar_offset
        _reverse_information(batch, worker, frame, columns, block)
        for i in range(batch.fixed_terms.count):
            term = batch.fixed_terms.items[i]
            product_bar = widen(columns[term.column] * u_bar[term.target])
            parameters_bar[term.source] += product_bar * parameters[term.coefficient]
            if term.coefficient:  # Parameter 0 is the constant 1.
                parameters_bar[term.coefficient] += product_bar * parameters[term.source]
        for i in range(batch.crossed_terms.count):
            term = batch.crossed_terms.items[i]
            product_bar = widen(columns[term.column] * u_bar[term.target])
            parameters_bar[term.coefficient] += product_bar * _gather_crossed_effect(
                term, worker, gather_indices
            )
            scatter_add_indexed(
                worker.parameters_bar + term.source,
                gather_indices + term.index_vector * GATHER_INDICES_SIZE,
                product_bar * parameters[term.coefficient],
            )
    return 0.0
