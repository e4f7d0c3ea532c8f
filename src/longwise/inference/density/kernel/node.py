"""The four passes over one Gaussian node, x = u + S e, where e is standard normal a priori.

The information about x from the node's descendants is exp(g'x - x'Jx / 2). Given it and u, e is Gaussian, and
the node computes e from the whitened latents z. R is the inverse of `cholesky` = chol(I + S'JS), and is applied
by substitution. d is the length of x, and q the length of e.
"""

from collections.abc import Callable
from typing import Any

from longwise.compiled.cache import inlined
from longwise.compiled.elementary import log
from longwise.compiled.matrices import as_matrix, dot, get_column
from longwise.compiled.memory import VectorPointer
from longwise.compiled.simd import SimdVector, splat, sqrt, widen
from longwise.inference.density.kernel.structs import GaussianNode

NodeShape = tuple[int, int, int, int]
_MAX_PRODUCT_LENGTH = 16  # a longer product of determinant factors could underflow, even in float64


@inlined
def get_shape(node: GaussianNode) -> NodeShape:
    return node.size, node.innovation_size, node.inherited_size, node.bandwidth


def _specialize_small_shapes(node_pass: Callable[..., Any]) -> Callable[..., Any]:
    """Supply the `shape` argument of `node_pass`, as a constant for nodes with one or two effects.

    Those nodes are the most common, and a constant shape lets the compiler unroll loops whose overhead would
    dominate.
    """
    node_pass = inlined(node_pass)

    @inlined
    def dispatch_by_shape(node: GaussianNode, *arguments: Any) -> Any:
        if node.size == node.innovation_size == 1:
            return node_pass(node, (1, 1, 0, 0), *arguments)
        if node.size == node.innovation_size == node.bandwidth == 2:
            return node_pass(node, (2, 2, 0, 2), *arguments)
        return node_pass(node, get_shape(node), *arguments)

    return dispatch_by_shape


@inlined
def get_row_end(shape: NodeShape, j: int) -> int:
    """Return the exclusive end of the rows in which column j of S can be nonzero."""
    size, _, inherited_size, bandwidth = shape
    end = inherited_size + bandwidth + j + 1
    return end if end < size else size


@inlined
def get_first_column(shape: NodeShape, a: int) -> int:
    """Return the first column of S that can be nonzero in row a, or q for an inherited row."""
    _, innovation_size, inherited_size, bandwidth = shape
    first_column = a - inherited_size - bandwidth
    return innovation_size if a < inherited_size else first_column if first_column > 0 else 0


@_specialize_small_shapes
def run_upward(node: GaussianNode, shape: NodeShape, frame: VectorPointer, parent_size: int) -> None:
    """Compute the gain [M | v] = R S'[J | g] and the message [J | g] - M'[M | v].

    Children fill only the lower triangle of J. Only the first `parent_size` elements of u can be nonzero, so
    the remaining columns of M and rows of the message are not computed.
    """
    d, q, inherited_size, _ = shape
    information, message = as_matrix(frame, d + 1), as_matrix(frame + node.message_offset, d + 1)
    s, cholesky = as_matrix(frame + node.s_offset, q), as_matrix(frame + node.cholesky_offset, q)
    gain = as_matrix(frame + node.gain_offset, d + 1)
    for a in range(d):
        for b in range(a):
            information[b, a] = information[a, b]
    determinant, frame[node.log_density_offset] = splat(1.0), 0.0
    for j in range(q):
        row_end = get_row_end(shape, j)
        for b in range(d + 1):
            gain[j, b] = dot(get_column(s, j), get_column(information, b), inherited_size, row_end)
        for i in range(j):
            product = dot(gain[j], get_column(s, i), inherited_size, get_row_end(shape, i))
            cholesky[j, i] = (product - dot(cholesky[j], cholesky[i], 0, i)) * cholesky[i, i]
        reciprocal = 1.0 / sqrt(
            1.0
            + dot(gain[j], get_column(s, j), inherited_size, row_end)
            - dot(cholesky[j], cholesky[j], 0, j)
        )
        cholesky[j, j] = reciprocal
        determinant *= widen(reciprocal)
        if j == q - 1 or j % _MAX_PRODUCT_LENGTH == _MAX_PRODUCT_LENGTH - 1:
            frame[node.log_density_offset] += log(determinant)
            determinant = splat(1.0)
        for i in range(parent_size + 1):
            b = i if i < parent_size else d
            gain[j, b] = (gain[j, b] - dot(cholesky[j], get_column(gain, b), 0, j)) * reciprocal
    for a in range(parent_size):
        for b in range(a + 1):
            message[a, b] = information[a, b] - dot(get_column(gain, a), get_column(gain, b), 0, q)
        message[a, d] = information[a, d] - dot(get_column(gain, a), get_column(gain, d), 0, q)


@_specialize_small_shapes
def run_downward(node: GaussianNode, shape: NodeShape, frame: VectorPointer) -> SimdVector:
    """Compute e = R'(v - M u + z). Return the log prior of e plus the log Jacobian of z -> e."""
    d, q, _, _ = shape
    cholesky, gain = as_matrix(frame + node.cholesky_offset, q), as_matrix(frame + node.gain_offset, d + 1)
    u = frame + node.u_offset
    shift = frame + node.shift_offset
    e = frame + node.e_offset
    log_density = frame[node.log_density_offset]
    z = frame + node.z_offset
    for j in range(q - 1, -1, -1):
        shift[j] = gain[j, d] - dot(gain[j], u, 0, d)
        e[j] = (shift[j] + z[j] - dot(get_column(cholesky, j), e, j + 1, q)) * cholesky[j, j]
        log_density -= 0.5 * e[j] * e[j]
    frame[node.log_density_offset] = log_density
    return log_density


@_specialize_small_shapes
def reverse_downward(node: GaussianNode, shape: NodeShape, frame: VectorPointer) -> None:
    """Set z_bar, and the part of u_bar that passes through e. On entry, z_bar holds the descendants' e_bar."""
    d, q, _, _ = shape
    cholesky, gain = as_matrix(frame + node.cholesky_offset, q), as_matrix(frame + node.gain_offset, d + 1)
    e, u_bar, z_bar = frame + node.e_offset, frame + node.u_bar_offset, frame + node.z_bar_offset
    for j in range(q):
        z_bar[j] = (z_bar[j] - e[j] - dot(cholesky[j], z_bar, 0, j)) * cholesky[j, j]
    for a in range(d):
        u_bar[a] = -dot(get_column(gain, a), z_bar, 0, q)


@_specialize_small_shapes
def reverse_upward(
    node: GaussianNode, shape: NodeShape, frame: VectorPointer, scratch: VectorPointer, parent_size: int
) -> None:
    """Overwrite the lower triangle of [J | g] with its adjoint.

    `scratch` needs `compute_scratch_size` SIMD vectors, and starts with the message's adjoint, (d, d + 1), with
    both triangles filled. The part of S's adjoint that passes through e, (d, q), is written directly after it.
    """
    d, q, inherited_size, _ = shape
    information, gain = as_matrix(frame, d + 1), as_matrix(frame + node.gain_offset, d + 1)
    s, cholesky = as_matrix(frame + node.s_offset, q), as_matrix(frame + node.cholesky_offset, q)
    u = frame + node.u_offset
    shift = frame + node.shift_offset
    z = frame + node.z_offset
    z_bar = frame + node.z_bar_offset
    message_bar, s_bar = as_matrix(scratch, d + 1), as_matrix(scratch + d * (d + 1), q)
    buffers, buffer_size = scratch + d * (d + 1 + q), q * (d + 1)
    residual, doubled_residual = as_matrix(buffers, d + 1), as_matrix(buffers + buffer_size, d + 1)
    k, precision_bar = as_matrix(buffers + 2 * buffer_size, d + 1), as_matrix(buffers + 3 * buffer_size, q)

    # residual = M message_bar; K = R S'; precision_bar is Q, where R'QR is the adjoint of I + S'JS.
    for j in range(q):
        for b in range(d + 1):
            residual[j, b] = dot(gain[j], get_column(message_bar, b), 0, parent_size)
        for a in range(inherited_size, get_row_end(shape, j)):
            k[j, a] = (
                s[a, j] - dot(cholesky[j], get_column(k, a), get_first_column(shape, a), j)
            ) * cholesky[j, j]
        for i in range(j + 1):
            rank_one = residual[j, d] * gain[i, d] + residual[i, d] * gain[j, d]
            rank_one = rank_one - z_bar[j] * shift[i] - z_bar[i] * (shift[j] + z[j])
            precision_bar[j, i] = precision_bar[i, j] = (
                dot(residual[j], gain[i], 0, parent_size) + 0.5 * rank_one
            )
        precision_bar[j, j] -= 0.5
    # With T = z_bar u' + 2 M J_bar + v g_bar': residual = [QK - T | c] and doubled_residual = [2QK - T | c].
    for j in range(q):
        for b in range(d):
            product = dot(precision_bar[j], get_column(k, b), get_first_column(shape, b), q)
            residual[j, b] = product - 2.0 * residual[j, b] - z_bar[j] * u[b] - gain[j, d] * message_bar[b, d]
            doubled_residual[j, b] = residual[j, b] + product
        residual[j, d] = doubled_residual[j, d] = z_bar[j] - residual[j, d]
    for a in range(inherited_size, d):
        for j in range(q - 1, get_first_column(shape, a) - 1, -1):
            product = dot(doubled_residual[j], information[a], 0, d + 1)
            s_bar[a, j] = (product - dot(get_column(cholesky, j), s_bar[a], j + 1, q)) * cholesky[j, j]
    for a in range(d):
        first_column = get_first_column(shape, a)
        for b in range(a + 1):
            symmetric_sum = dot(get_column(k, a), get_column(residual, b), first_column, q)
            symmetric_sum += dot(get_column(k, b), get_column(residual, a), get_first_column(shape, b), q)
            information[a, b] = message_bar[a, b] + 0.5 * symmetric_sum
        information[a, d] = message_bar[a, d] + dot(
            get_column(k, a), get_column(residual, d), first_column, q
        )


def compute_scratch_size(size: int, innovation_size: int) -> int:
    """Return the number of SIMD vectors that `reverse_upward` needs in `scratch`."""
    return size * (size + 1 + innovation_size) + innovation_size * (3 * (size + 1) + innovation_size)
