"""Writes a Gaussian model as a state-space model, with one independent series for each root of the tree.

The state holds the effects of one node of every level. A series visits the root's leaves in order, and each visit is
an *epoch*. Between two epochs a level's effects stay, follow their process, or are replaced by those of a new node.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design import Design
from longwise.families.base import get_weights
from longwise.inference.density.residuals.split import ResidualGroup
from longwise.inference.density.stacking import iterate_members
from longwise.inference.density.standardization import StandardizedDesign
from longwise.inference.density.tree import GroupTree, compute_series_indices
from longwise.model.processes.steps import accumulate_gaps
from longwise.model.structure import MAIN, Group, Response


class StateComponent(NamedTuple):
    """Consecutive state elements: the effects of `group`, or else the correlated part of a record's residuals."""

    group: Group | None
    residual_set_index: int
    loadings: FloatArray  # (observations, effects)
    node_index: IntArray  # (observations,)

    @property
    def size(self) -> int:
        return self.loadings.shape[1]


@dataclass(frozen=True, eq=False)
class ObservationSeries:
    """The observations, sorted by series and then by `slot`. Each is scaled so that its weight is 1."""

    starts: IntArray  # (series + 1,)
    slot: IntArray  # increases with the epoch. Series with the same design have the same slots.
    epoch: IntArray
    response_index: IntArray
    table_row: IntArray  # in `initial_rows` for the first epoch, and otherwise in `transition_rows`
    loadings: FloatArray  # (observations, state size)
    columns: FloatArray  # y minus the offset, then the response's covariates, padded with zeros
    coefficient_indices: list[IntArray]  # by response: the standardised coefficient of each covariate
    excess_weights: FloatArray  # by response: the sum of the weights, minus the number of observations
    components: list[StateComponent]  # in the order of the state
    static_count: int  # the leading components, which no series changes
    # (rows, components, 2): the gap since the previous epoch, which is 0 for the same node and infinite for an
    # independent one, and the index of a residual structure's matrix.
    initial_rows: FloatArray
    transition_rows: FloatArray


def has_noise(response: Response) -> bool:
    """Return whether the response has a residual that is not part of the state."""
    return not (response.residual or response.has_residual_process)


def build_observation_series(
    design: Design, tree: GroupTree, standardized_design: StandardizedDesign, is_selected: BoolArray
) -> ObservationSeries | None:
    """`is_selected` is by record. Return None if no selected record has an observation."""
    weights = [
        np.where(is_selected[response.records], get_weights(response.y, response.data), 0)
        * ~np.isnan(response.y)
        for response in design.responses
    ]
    rows = [np.flatnonzero(weight > 0) for weight in weights]
    response_index = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    if not len(response_index):
        return None
    columns, scales, coefficient_indices = _collect_columns(design, standardized_design, rows)
    components = _collect_components(design, tree, standardized_design, rows, response_index)
    # An observation without loadings is a series of its own.
    series_index = -1 - np.arange(len(columns))
    if components:
        root = components[0]
        is_loaded = np.any([component.loadings.any(axis=1) for component in components], axis=0)
        root_index = compute_series_indices(root.group)[root.node_index] if root.group else root.node_index
        series_index = np.where(is_loaded, root_index, series_index)
    keys = np.array([series_index, *(component.node_index for component in components)])
    epoch_keys, epoch_index = _find_unique_columns(keys)
    is_first_epoch = np.append(True, np.diff(epoch_keys[0]) != 0)
    rows_by_epoch = np.zeros((len(is_first_epoch), len(components), 2))
    for index, component in enumerate(components):
        rows_by_epoch[:, index] = _compute_table_columns(
            component.group, epoch_keys[1 + index], is_first_epoch
        )
    is_dynamic = rows_by_epoch[~is_first_epoch, :, 0].any(axis=0)
    state_order = np.argsort(is_dynamic, kind="stable")
    components, rows_by_epoch = [components[index] for index in state_order], rows_by_epoch[:, state_order]
    tables, table_row = [], np.zeros(len(rows_by_epoch), np.int64)
    for mask in is_first_epoch, ~is_first_epoch:
        flat_rows = rows_by_epoch[mask].reshape(mask.sum(), 2 * len(components))
        table, table_row[mask] = _find_unique_columns(flat_rows.T)
        tables.append(table.T.reshape(table.shape[1], len(components), 2))

    loadings = scales[:, None] * np.hstack(
        [np.empty((len(scales), 0)), *(part.loadings for part in components)]
    )
    epoch = _rank_in_runs(is_first_epoch)[epoch_index]
    # Observations of the last state elements come first, so that the filter can drop those elements early.
    last_element = ((loadings != 0) * np.arange(1, loadings.shape[1] + 1)).max(axis=1, initial=0)
    step_keys = np.array([epoch, -last_element, response_index])
    order = np.lexsort((loadings.sum(axis=1), *step_keys[::-1], series_index))
    is_series_start = np.append(True, np.diff(series_index[order]) != 0)
    repeat = _rank_in_runs(is_series_start | np.append(True, np.diff(step_keys[:, order]).any(axis=0)))
    return ObservationSeries(
        starts=np.append(np.flatnonzero(is_series_start), len(order)),
        slot=_find_unique_columns(np.vstack([step_keys[:, order], repeat]))[1],
        epoch=epoch[order],
        response_index=response_index[order],
        table_row=table_row[epoch_index][order],
        loadings=loadings[order],
        columns=columns[order],
        coefficient_indices=coefficient_indices,
        excess_weights=np.array([weight.sum() - np.count_nonzero(weight) for weight in weights]),
        components=components,
        static_count=int((~is_dynamic).sum()),
        initial_rows=tables[0],
        transition_rows=tables[1],
    )


def _collect_columns(
    design: Design, standardized_design: StandardizedDesign, rows: list[IntArray]
) -> tuple[FloatArray, FloatArray, list[IntArray]]:
    """Return the scaled columns, each observation's scale, and each response's coefficient indices."""
    matrices, scales, coefficient_indices = [], [], []
    for index, (response, selected) in enumerate(zip(design.responses, rows, strict=True)):
        y, data = response.y[selected], {name: column[selected] for name, column in response.data.items()}
        precision, centre = response.family.initialize_sites(y, data)[0]
        fixed, indices, offset = standardized_design.compute_fixed_columns(index, 0)
        scales.append(np.sqrt(precision * get_weights(y, data)) if has_noise(response) else np.ones(len(y)))
        matrices.append(scales[-1][:, None] * np.column_stack([centre - offset[selected], fixed[selected]]))
        coefficient_indices.append(indices)
    width = max(matrix.shape[1] for matrix in matrices)
    columns = np.vstack([np.pad(matrix, ((0, 0), (0, width - matrix.shape[1]))) for matrix in matrices])
    return columns, np.concatenate(scales), coefficient_indices


def _collect_components(
    design: Design,
    tree: GroupTree,
    standardized_design: StandardizedDesign,
    rows: list[IntArray],
    response_index: IntArray,
) -> list[StateComponent]:
    """Return the components, outermost first."""
    records = np.concatenate(
        [response.records[selected] for response, selected in zip(design.responses, rows, strict=True)]
    )
    components = []
    for group in tree.levels:
        loadings = np.zeros((len(records), len(group.effects)))
        for index, selected in enumerate(rows):
            if (matrix := standardized_design.compute_loadings(index, 0, group.name)).size:
                loadings[response_index == index] = matrix[selected]
        components += [
            StateComponent(member, -1, loadings[:, effects], group.level[MAIN][records])
            for member, effects in iterate_members(group)
        ]
    return components + [
        StateComponent(None, index, np.equal.outer(response_index, members).astype(float), records)
        for index, members in enumerate(design.correlated_residuals)
    ]


def _compute_table_columns(
    group: Group | None, node_index: IntArray, is_first_epoch: BoolArray
) -> FloatArray:
    """Return each epoch's gap and matrix index, for a component whose node in each epoch is `node_index`."""
    previous = np.roll(node_index, 1)
    gap = np.full(len(node_index), np.inf)
    if group and group.is_process:
        time, series_index = accumulate_gaps(group.gap), compute_series_indices(group)
        elapsed = np.where(
            node_index == previous + 1, group.gap[node_index], time[node_index] - time[previous]
        )
        gap = np.where(series_index[node_index] == series_index[previous], elapsed, np.inf)
    gap = np.where(is_first_epoch, np.inf, np.where(node_index == previous, 0, gap))
    matrix_index = group.table_index[node_index] if isinstance(group, ResidualGroup) else 0
    return np.column_stack([gap, matrix_index * np.isinf(gap)])


def _find_unique_columns(keys: np.ndarray) -> tuple[np.ndarray, IntArray]:
    """Return the distinct columns in lexicographic order, and each column's index among them.

    `np.unique` with an axis does the same, many times more slowly.
    """
    order = np.lexsort(keys[::-1]) if len(keys) else np.arange(keys.shape[1])
    sorted_keys, is_new = keys[:, order], np.ones(len(order), bool)
    is_new[1:] = (sorted_keys[:, 1:] != sorted_keys[:, :-1]).any(axis=0)
    index = np.empty(len(order), np.int64)
    index[order] = np.cumsum(is_new) - 1
    return sorted_keys[:, is_new], index


def _rank_in_runs(is_start: BoolArray) -> IntArray:
    return np.arange(len(is_start)) - np.flatnonzero(is_start)[np.cumsum(is_start) - 1]
