"""The passes of `levels` for a latent process whose transition A is a full matrix.

On a step, u = T x for the previous state x, where T = blockdiag(I, A): the p inherited elements are copied. A
frame holds A by rows at `transition_offset`, and the level's table holds S and then A, each by rows. At the
start of a series the parent has only the p inherited elements, so A is not used.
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
from longwise.compiled.memory import IntPointer, VectorPointer
from longwise.compiled.simd import reduce_sum, splat
from longwise.inference.density.kernel import node as node_passes
from longwise.inference.density.kernel.levels import (
    get_frame,
    get_gather_indices,
    read_latents,
    write_latent_gradient,
)
from longwise.inference.density.kernel.structs import GaussianNode, KernelWorker, TreeLevel


@inlined
def _get_parent_node(level: TreeLevel, block: int) -> GaussianNode:
    return level.node if level.is_process_step[block] else level.parent_node


@CompiledFunction
def run_level_upward(level: TreeLevel, worker: KernelWorker, tile: int) -> float:
    """Load S and A for each node's time gap, and add [T'JT | T'g] of the node's message to its parent's [J | g]."""
    blocks, node, workspace = level.blocks, level.node, worker.workspace
    d, q, p, gap_count = node.size, node.innovation_size, node.inherited_size, level.gap_count
    table, product = worker.parameters + level.table_offset, worker.scratch
    for block in range(blocks.tile_starts[tile + 1] - 1, blocks.tile_starts[tile] - 1, -1):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        s, transition = as_matrix(frame + node.s_offset, q), as_matrix(frame + level.transition_offset, q)
        gap_indices = gather_indices + GATHER_INDICES_SIZE
        for i in range(q):
            for j in range(q):
                transition[i, j] = gather_indexed(table + ((q + i) * q + j) * gap_count, gap_indices)
            for j in range(i, q):
                s[p + i, j] = gather_indexed(table + (i * q + j) * gap_count, gap_indices)
        parent_size = _get_parent_node(level, block).size
        node_passes.run_upward(node, frame, parent_size)
        message = as_matrix(frame + node.message_offset, d + 1)
        process_rows = as_matrix(message[p], d + 1)
        for a in range(p):
            row = workspace + a * (parent_size + 1)
            scatter(row + parent_size, gather_indices, message[a, d])
            for b in range(a + 1):
                scatter(row + b, gather_indices, message[a, b])
        for a in range(p, parent_size):
            for b in range(p, a):
                message[b, a] = message[a, b]
        for i in range(parent_size - p):
            row = workspace + (p + i) * (d + 1)
            for b in range(d + 1):
                product[b] = dot(get_column(transition, i), get_column(process_rows, b), 0, q)
            scatter(row + d, gather_indices, product[d])
            for b in range(p):
                scatter(row + b, gather_indices, product[b])
            for j in range(i + 1):
                scatter(row + (p + j), gather_indices, dot(product + p, get_column(transition, j), 0, q))
    return 0.0


@CompiledFunction
def run_level_downward(level: TreeLevel, worker: KernelWorker, tile: int) -> float:
    """Compute each node's state x = u + S e. Return the log prior of e plus the log Jacobian of z -> e."""
    blocks, node, log_density = level.blocks, level.node, splat(0.0)
    d, q, p = node.size, node.innovation_size, node.inherited_size
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        u, x, previous = frame + node.u_offset, frame + node.x_offset, worker.scratch
        parent, s = _get_parent_node(level, block), as_matrix(frame + node.s_offset, q)
        transition = as_matrix(frame + level.transition_offset, q)
        for a in range(parent.size):
            previous[a] = gather(worker.workspace + (parent.x_offset + a), gather_indices)
        for a in range(p):
            u[a] = previous[a]
        for i in range(q):
            u[p + i] = dot(transition[i], previous + p, 0, parent.size - p)
        read_latents(blocks, node, worker, frame, block)
        log_density += node_passes.run_downward(node, frame)
        for a in range(d):
            x[a] = u[a] + dot(
                s[a], frame + node.e_offset, node_passes.get_first_column(node_passes.get_shape(node), a), q
            )
    return reduce_sum(log_density)


@CompiledFunction
def reverse_level_downward(level: TreeLevel, worker: KernelWorker, tile: int) -> float:
    blocks, node = level.blocks, level.node
    q, p = node.innovation_size, node.inherited_size
    for block in range(blocks.tile_starts[tile + 1] - 1, blocks.tile_starts[tile] - 1, -1):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        x_bar, u_bar, z_bar = frame + node.x_bar_offset, frame + node.u_bar_offset, frame + node.z_bar_offset
        parent, s = _get_parent_node(level, block), as_matrix(frame + node.s_offset, q)
        transition, parent_bar = (
            as_matrix(frame + level.transition_offset, q),
            worker.workspace + parent.x_bar_offset,
        )
        for j in range(q):
            z_bar[j] = dot(
                get_column(s, j), x_bar, p, node_passes.get_row_end(node_passes.get_shape(node), j)
            )
        node_passes.reverse_downward(node, frame)
        write_latent_gradient(blocks, node, worker, frame, block)
        for a in range(parent.size):
            u_bar[a] += x_bar[a]
        for a in range(p):
            scatter(parent_bar + a, gather_indices, u_bar[a])
        for j in range(parent.size - p):
            scatter(parent_bar + (p + j), gather_indices, dot(get_column(transition, j), u_bar + p, 0, q))
    return 0.0


@inlined
def _reverse_transition(
    level: TreeLevel, worker: KernelWorker, frame: VectorPointer, gather_indices: IntPointer
) -> None:
    """Replace the parent's [J_bar | g_bar] in `worker.scratch` by [T J_bar T' | T g_bar], and accumulate A_bar.

    A_bar is the process's block of 2 J T J_bar + g g_bar' + u_bar x', for the message [J | g] and the parent's x.
    """
    node = level.node
    d, q, p = node.size, node.innovation_size, node.inherited_size
    message, message_bar = as_matrix(frame + node.message_offset, d + 1), as_matrix(worker.scratch, d + 1)
    transition, process_rows = as_matrix(frame + level.transition_offset, q), as_matrix(message_bar[p], d + 1)
    g_bar = worker.scratch + d * (d + 1)
    buffer = g_bar + q
    for j in range(q):
        g_bar[j] = process_rows[j, d]
    for b in range(d + 1):
        for i in range(q):
            buffer[i] = dot(transition[i], get_column(process_rows, b), 0, q)
        for i in range(q):
            process_rows[i, b] = buffer[i]
    for j in range(q):
        previous = gather(worker.workspace + (node.x_offset + p + j), gather_indices)
        for i in range(q):
            scatter_add_indexed(
                worker.parameters_bar + (level.table_offset + ((q + i) * q + j) * level.gap_count),
                gather_indices + GATHER_INDICES_SIZE,
                2.0 * dot(message[p + i], get_column(message_bar, p + j), 0, d)
                + message[p + i, d] * g_bar[j]
                + frame[node.u_bar_offset + p + i] * previous,
            )
    for a in range(d):
        for i in range(q):
            buffer[i] = dot(message_bar[a] + p, transition[i], 0, q)
        for i in range(q):
            message_bar[a, p + i] = buffer[i]


@CompiledFunction
def reverse_level_upward(level: TreeLevel, worker: KernelWorker, tile: int) -> float:
    blocks, node = level.blocks, level.node
    d, q, p = node.size, node.innovation_size, node.inherited_size
    message_bar, s_bar = as_matrix(worker.scratch, d + 1), as_matrix(worker.scratch + d * (d + 1), q)
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        x_bar, e = frame + node.x_bar_offset, frame + node.e_offset
        parent_size = _get_parent_node(level, block).size
        for a in range(d):
            row = worker.workspace + a * (parent_size + 1)
            message_bar[a, d] = gather(row + parent_size, gather_indices) if a < parent_size else splat(0.0)
            for b in range(a + 1):
                message_bar[a, b] = message_bar[b, a] = (
                    gather(row + b, gather_indices) if a < parent_size else splat(0.0)
                )
        if level.is_process_step[block]:
            _reverse_transition(level, worker, frame, gather_indices)
        node_passes.reverse_upward(node, frame, worker.scratch, parent_size)
        for i in range(q):
            for j in range(i, q):
                scatter_add_indexed(
                    worker.parameters_bar + (level.table_offset + (i * q + j) * level.gap_count),
                    gather_indices + GATHER_INDICES_SIZE,
                    s_bar[p + i, j] + x_bar[p + i] * e[j],
                )
    return 0.0
