"""Builds the memory layout of an event's at-risk intervals, for `kernel.hazards`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.inference.density.kernel.hazards import HazardBatch, HazardTerm, HazardTermList
from longwise.inference.density.layout.levels import NO_PARENT, LevelLayout
from longwise.inference.density.layout.observations import BlockColumns
from longwise.inference.density.layout.packing import (
    BlockAllocation,
    FrameAllocator,
    WorkspaceAllocator,
    pack_slots,
    pack_slots_by_parent,
)
from longwise.inference.density.parameters import CONSTANT_ONE_INDEX, ParameterOffsets
from longwise.model.structure import MAIN, Event, HazardRows, Predictor

# Above the rounding error of the finite differences in `slope()`, and far below the quadrature's error.
_PROPORTIONALITY_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class HazardLayout:
    event: Event
    allocation: BlockAllocation
    struct: HazardBatch

    @property
    def site_size(self) -> int:
        return 2 * len(self.allocation.block_tile)

    @property
    def scratch_size(self) -> int:
        return max(self.struct.node_count, 2 * self.struct.parent_node.size)

    @property
    def gradient_cost(self) -> int:
        """The floats that the quadrature reads, on the scale of a workspace's size."""
        return len(self.event.rows) * self.struct.node_count * (self.struct.function_count + 8) // 4


class _TimeFunctions:
    """The distinct functions of time in a log hazard, each (intervals, times). The first is constant."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.functions: list[FloatArray] = [np.ones(shape)]

    def factorize_column(self, column: FloatArray) -> tuple[int, FloatArray]:
        """Return k and each interval's multiplier, such that `column` is the multiplier times function k.

        A function is extended to the intervals on which it is 0 so far, so strata share their splines.
        """
        tolerance = _PROPORTIONALITY_TOLERANCE * np.abs(column).max(axis=1)
        for index, function in enumerate(self.functions):
            squared_norms = np.einsum("nt,nt->n", function, function)
            is_unused = squared_norms == 0
            multiplier = np.einsum("nt,nt->n", function, column) / np.where(is_unused, 1, squared_norms)
            if (is_unused | (np.abs(column - multiplier[:, None] * function).max(axis=1) <= tolerance)).all():
                function[is_unused] = column[is_unused]
                return index, np.where(is_unused, tolerance > 0, multiplier)
        self.functions.append(column.copy())
        return len(self.functions) - 1, 1.0 * (tolerance > 0)


@dataclass(frozen=True, eq=False)
class _Product:
    """`column * parameters[coefficient]` times a parameter, or times one effect of `group` on the user's scale."""

    column: FloatArray  # (intervals, times)
    coefficient: int
    source: int
    group: str = ""


def _iterate_products(hazard: HazardRows, offsets: ParameterOffsets) -> Iterator[_Product]:
    shape, start = hazard.times.shape, offsets.hazard_coefficients
    parts: list[tuple[Predictor, FloatArray, int]] = [(hazard.linear, np.ones(1), CONSTANT_ONE_INDEX)]
    parts += [(term.predictor, term.multiplier, start + term.coefficient) for term in hazard.associations]
    for predictor, multiplier, coefficient in parts:
        yield _Product((multiplier * predictor.offset).reshape(shape), coefficient, CONSTANT_ONE_INDEX)
        for index, column in zip(predictor.coefficients, predictor.matrix.T, strict=True):
            yield _Product((multiplier * column).reshape(shape), coefficient, start + index)
        for name, loading in predictor.loadings.items():
            for effect, column in zip(loading.effects, loading.matrix.T, strict=True):
                yield _Product((multiplier * column).reshape(shape), coefficient, effect, name)
    if hazard.shape_index is None:
        return
    for index in np.unique(hazard.shape_index):
        is_in_stratum = 1.0 * np.broadcast_to(np.equal(hazard.shape_index, index)[:, None], shape)
        yield _Product(is_in_stratum, CONSTANT_ONE_INDEX, offsets.log_shapes[index])


def build_hazard_layout(
    design: Design,
    event: Event,
    ancestors: Sequence[LevelLayout],
    tile: IntArray,
    allocator: WorkspaceAllocator,
    offsets: ParameterOffsets,
    site_offset: int,
) -> HazardLayout:
    """`ancestors` are the tree's levels down to the last that `event` depends on, and `tile` is by interval."""
    parent_node, parent_addresses = NO_PARENT, np.zeros(len(tile), np.int64)
    slots = pack_slots(tile, np.arange(len(tile)))
    if ancestors:
        parent, parent_indices = ancestors[-1], ancestors[-1].group.level[MAIN][event.rows]
        parent_node, parent_addresses = (
            parent.struct.node,
            parent.allocation.compute_addresses()[parent_indices],
        )
        slots = pack_slots_by_parent(tile, parent.allocation.item_slot[parent_indices])

    weights = event.quadrature.weights[:, 0]
    basis, factorized = _TimeFunctions((len(weights), weights.shape[1] + 1)), []
    hazards = event.quadrature.hazard, event.hazard_at_stop
    for product, at_stop in zip(*(_iterate_products(hazard, offsets) for hazard in hazards), strict=True):
        if (column := np.hstack([product.column, at_stop.column])).any():
            factorized.append((at_stop, *basis.factorize_column(column)))

    function_count, frame = len(basis.functions), FrameAllocator()
    sizes = {"u_offset": function_count, "u_bar_offset": function_count, "loading_offset": parent_node.size}
    sizes |= dict.fromkeys(("base_offset", "eta_offset", "eta_bar_offset", "log_likelihood_offset"), 1)
    struct = HazardBatch(
        parent_node=parent_node,
        function_count=function_count,
        node_count=weights.shape[1],
        has_interval_censoring=bool(event.is_interval_censored.any()),
        site_offset=site_offset,
        **{name: frame.allocate(size) for name, size in sizes.items()},
    )
    allocation = allocator.allocate_blocks(slots, tile, frame.size)
    columns = BlockColumns(allocation, 1.0 * event.is_interval_censored)
    gather_indices, index_vectors = [allocation.build_gather_indices(parent_addresses)], {}
    for name in (name for name in offsets.crossed if name in event.group_names):
        index_vectors[name], levels = len(gather_indices), design.groups[name].level[MAIN][event.rows]
        gather_indices.append(allocation.build_gather_indices(levels, is_contiguous=False))
    state_starts = {level.group.name: level.struct.node.inherited_size for level in ancestors}

    terms: dict[str, list[HazardTerm]] = {"fixed_terms": [], "crossed_terms": [], "loading_terms": []}
    for product, target, multiplier in factorized:
        name = product.group
        # The kernel's effects are standardised, so one of the user's effects is a combination of several.
        sources = offsets.standardized_design.bases[name][product.source] if name else np.ones(1)
        for effect in np.flatnonzero(sources):
            term = HazardTerm(
                target=target,
                column=columns.append_unique(multiplier * sources[effect]),
                coefficient=product.coefficient,
                source=product.source,
            )
            if name in index_vectors:
                source = offsets.crossed[name] + effect * len(design.groups[name].labels)
                term.set_fields(source=source, index_vector=index_vectors[name])
            elif name:
                term.set_fields(source=state_starts[name] + effect)
            terms[
                "crossed_terms" if name in index_vectors else "loading_terms" if name else "fixed_terms"
            ].append(term)
    struct.set_fields(
        **{name: HazardTermList(count=len(items), items=items) for name, items in terms.items()}
    )
    _append_function_columns(struct, columns, event, np.stack(basis.functions))
    struct.set_fields(blocks=allocation.build_block_set(gather_indices, columns.arrays))
    return HazardLayout(event, allocation, struct)


def _append_function_columns(
    struct: HazardBatch, columns: BlockColumns, event: Event, functions: FloatArray
) -> None:
    """`functions` is (K, intervals, nodes + 1), with the values at the stop time last."""
    weights, at_nodes = event.quadrature.weights[:, 0], functions[..., :-1]
    means = np.einsum("knq,nq->kn", at_nodes, weights) / weights.sum(axis=1)
    at_event = functions[..., -1] * (event.count * ~event.is_interval_censored)
    at_nodes[0] = weights
    by_node = (values for node_values in at_nodes.transpose(2, 0, 1) for values in node_values)
    for name, arrays in {"mean_column": means, "event_column": at_event, "node_column": by_node}.items():
        struct.set_fields(**{name: len(columns.arrays)})
        for values in arrays:
            columns.append_column(values)
