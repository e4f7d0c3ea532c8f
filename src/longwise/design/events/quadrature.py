"""Gauss-Legendre rules for integrals of a hazard, or of a trajectory, over time."""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from longwise.arrays import FloatArray
from longwise.formula import SyntaxNode
from longwise.formula.expressions import iterate_columns
from longwise.formula.syntax import COMPARISONS
from longwise.spec.schema import DEFAULT_NODE_COUNT

_MAX_BREAKPOINTS = 8
_get_legendre_rule = cache(np.polynomial.legendre.leggauss)


def build_quadrature_rule(
    start: FloatArray, stop: FloatArray, node_count: int, breakpoints: Sequence[float]
) -> tuple[FloatArray, FloatArray]:
    """Return the times and weights for each interval, on a new last axis, with `node_count` between breakpoints.

    The rule is in u, where t = u^power. A power of 2 makes the spline baseline piecewise polynomial, and removes
    the singularity at 0 of a Weibull whose shape is 1/2 or more. Each doubling of `node_count` adds 1 to the
    power, for smaller shapes.
    """
    power = 2 + max(int(np.log2(node_count / DEFAULT_NODE_COUNT)), 0)
    nodes, weights = _get_legendre_rule(node_count)
    edges = np.clip([0, *breakpoints, np.inf], start[..., None], stop[..., None]) ** (1 / power)
    half_widths = np.diff(edges)[..., None] / 2
    u = edges[..., :-1, None] + half_widths * (nodes + 1)
    shape = (*start.shape, (len(breakpoints) + 1) * node_count)
    # An empty interval at 0 has weights of 0, and needs times at which log(t) is finite.
    return np.where(u > 0, u**power, 1.0).reshape(shape), (
        power * u ** (power - 1) * half_widths * weights
    ).reshape(shape)


def find_breakpoints(variables: Iterable[SyntaxNode], clock: str | None) -> tuple[float, ...]:
    """Return the times at which a step or a hinge, such as `pmax(time - 2, 0)`, may not be smooth.

    They are the positive constants in those expressions. A wrong one costs only time, and a missed one makes
    `inference.quadrature` raise the number of nodes.
    """
    constants = {
        float(descendant.value)
        for variable in variables
        for node in variable.walk()
        if (node.is_call_to("pmin", "pmax", "abs") or node.is_infix(*COMPARISONS))
        and (clock or "") in iterate_columns(node)
        for descendant in node.walk()
        if descendant.kind == "number"
    }
    return tuple(sorted(constant for constant in constants if constant > 0)[:_MAX_BREAKPOINTS])
