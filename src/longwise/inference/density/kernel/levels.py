"""The passes over one level of the tree: groups of subjects, subjects, or the states of a latent process.

A node's state is its ancestors' effects followed by its own. Therefore u is the parent's state, padded with
zeros. On a step of a latent process, u is the previous state, with the process's elements multiplied by the
transition.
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
from longwise.inference.density.kernel.structs import BlockSet, GaussianNode, KernelWorker, TreeLevel


@inlined
def get_frame(blocks: BlockSet, worker: KernelWorker, tile: int, block: int) -> VectorPointer:
    return worker.workspace + (
        blocks.frame_offsets[tile] + (block - blocks.tile_starts[tile]) * blocks.frame_size
    )


@inlined
def get_gather_indices(blocks: BlockSet, block: int) -> IntPointer:
    return blocks.gather_indices + block * blocks.index_vector_count * GATHER_INDICES_SIZE


@inlined
def read_latents(
    blocks: BlockSet, node: GaussianNode, worker: KernelWorker, frame: VectorPointer, block: int
) -> None:
    for j in range(node.innovation_size):
        frame[node.z_offset + j] = worker.z[blocks.latent_offset + block * node.innovation_size + j]


@inlined
def write_latent_gradient(
    blocks: BlockSet, node: GaussianNode, worker: KernelWorker, frame: VectorPointer, block: int
) -> None:
    for j in range(node.innovation_size):
        worker.z_bar[blocks.latent_offset + block * node.innovation_size + j] = frame[node.z_bar_offset + j]


@inlined
def _get_parent_node(level: TreeLevel, block: int) -> GaussianNode:
    return level.node if level.is_process_step[block] else level.parent_node


@CompiledFunction
def clear_level(level: TreeLevel, worker: KernelWorker, tile: int) -> float:
    """Zero each node's information [J | g] and x_bar, into which its children accumulate."""
    blocks, node = level.blocks, level.node
    d = node.size
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame = get_frame(blocks, worker, tile, block)
        information = as_matrix(frame, d + 1)
        for a in range(d):
            information[a, d] = frame[node.x_bar_offset + a] = 0.0
            for b in range(a + 1):
                information[a, b] = 0.0
    return 0.0


@CompiledFunction
def run_level_upward(level: TreeLevel, worker: KernelWorker, tile: int) -> float:
    """Load S and the transition for each node's time gap, and add the node's message to its parent's [J | g]."""
    blocks, node, workspace = level.blocks, level.node, worker.workspace
    d, q, inherited_size, gap_count = node.size, node.innovation_size, node.inherited_size, level.gap_count
    table = worker.parameters + level.table_offset
    for block in range(blocks.tile_starts[tile + 1] - 1, blocks.tile_starts[tile] - 1, -1):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        s, transition = as_matrix(frame + node.s_offset, q), frame + level.transition_offset
        for a in range(inherited_size):
            transition[a] = 1.0
        for i in range(q):
            transition[inherited_size + i] = gather_indexed(
                table + (q * q + i) * gap_count, gather_indices + GATHER_INDICES_SIZE
            )
            for j in range(i, q):
                s[inherited_size + i, j] = gather_indexed(
                    table + (i * q + j) * gap_count, gather_indices + GATHER_INDICES_SIZE
                )
        message = as_matrix(frame + node.message_offset, d + 1)
        parent_size = _get_parent_node(level, block).size
        node_passes.run_upward(node, frame, parent_size)
        for a in range(parent_size):
            row = workspace + a * (parent_size + 1)
            scatter(row + parent_size, gather_indices, transition[a] * message[a, d])
            for b in range(a + 1):
                scatter(row + b, gather_indices, transition[a] * transition[b] * message[a, b])
    return 0.0


@CompiledFunction
def run_level_downward(level: TreeLevel, worker: KernelWorker, tile: int) -> float:
    """Compute each node's state x = u + S e. Return the log prior of e plus the log Jacobian of z -> e."""
    blocks, node, log_density = level.blocks, level.node, splat(0.0)
    d, q = node.size, node.innovation_size
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        u, x, transition = frame + node.u_offset, frame + node.x_offset, frame + level.transition_offset
        parent, s = _get_parent_node(level, block), as_matrix(frame + node.s_offset, q)
        for a in range(d):
            u[a] = (
                transition[a] * gather(worker.workspace + (parent.x_offset + a), gather_indices)
                if a < parent.size
                else splat(0.0)
            )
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
    q = node.innovation_size
    for block in range(blocks.tile_starts[tile + 1] - 1, blocks.tile_starts[tile] - 1, -1):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        x_bar = frame + node.x_bar_offset
        u_bar = frame + node.u_bar_offset
        transition = frame + level.transition_offset
        parent, s = _get_parent_node(level, block), as_matrix(frame + node.s_offset, q)
        z_bar = frame + node.z_bar_offset
        for j in range(q):
            z_bar[j] = dot(
                get_column(s, j),
                x_bar,
                node.inherited_size,
                node_passes.get_row_end(node_passes.get_shape(node), j),
            )
        node_passes.reverse_downward(node, frame)
        write_latent_gradient(blocks, node, worker, frame, block)
        for a in range(parent.size):
            u_bar[a] += x_bar[a]
            scatter(worker.workspace + (parent.x_bar_offset + a), gather_indices, transition[a] * u_bar[a])
    return 0.0


@inlined
def _reverse_message(
    level: TreeLevel,
    worker: KernelWorker,
    frame: VectorPointer,
    gather_indices: IntPointer,
    parent: GaussianNode,
) -> None:
    """Write the message's adjoint at the start of `worker.scratch`, and accumulate the transitions' adjoints."""
    node, workspace = level.node, worker.workspace
    d, q, parent_size = node.size, node.innovation_size, parent.size
    message, message_bar = as_matrix(frame + node.message_offset, d + 1), as_matrix(worker.scratch, d + 1)
    transition, transition_bar = frame + level.transition_offset, worker.scratch + d * (d + 1)
    for a in range(parent_size):
        row = workspace + a * (parent_size + 1)
        g_bar = gather(row + parent_size, gather_indices)
        message_bar[a, d] = transition[a] * g_bar
        diagonal_bar = (
            g_bar * message[a, d]
            + gather(workspace + (parent.x_offset + a), gather_indices) * frame[node.u_bar_offset + a]
        )
        transition_bar[a] = 0.0
        for b in range(a + 1):
            j_bar = gather(row + b, gather_indices)
            message_bar[a, b] = message_bar[b, a] = transition[a] * transition[b] * j_bar
            symmetric_bar = (2.0 if b < a else 1.0) * j_bar * message[a, b]
            diagonal_bar += symmetric_bar * transition[b]
            transition_bar[b] += symmetric_bar * transition[a]
        transition_bar[a] += diagonal_bar
    for a in range(parent_size, d):
        message_bar[a, d] = 0.0
        for b in range(a + 1):
            message_bar[a, b] = message_bar[b, a] = 0.0
    for i in range(parent_size - node.inherited_size):
        table_bar = worker.parameters_bar + (level.table_offset + (q * q + i) * level.gap_count)
        scatter_add_indexed(
            table_bar, gather_indices + GATHER_INDICES_SIZE, transition_bar[node.inherited_size + i]
        )


@CompiledFunction
def reverse_level_upward(level: TreeLevel, worker: KernelWorker, tile: int) -> float:
    blocks, node = level.blocks, level.node
    d, q, inherited_size = node.size, node.innovation_size, node.inherited_size
    table_bar, s_bar = worker.parameters_bar + level.table_offset, as_matrix(worker.scratch + d * (d + 1), q)
    for block in range(blocks.tile_starts[tile], blocks.tile_starts[tile + 1]):
        frame, gather_indices = get_frame(blocks, worker, tile, block), get_gather_indices(blocks, block)
        x_bar, e = frame + node.x_bar_offset, frame + node.e_offset
        parent = _get_parent_node(level, block)
        _reverse_message(level, worker, frame, gather_indices, parent)
        node_passes.reverse_upward(node, frame, worker.scratch, parent.size)
        for i in range(q):
            for j in range(i, q):
                factor_bar = s_bar[inherited_size + i, j] + x_bar[inherited_size + i] * e[j]
                scatter_add_indexed(
                    table_bar + (i * q + j) * level.gap_count,
                    gather_indices + GATHER_INDICES_SIZE,
                    factor_bar,
                )
    return 0.0
