"""Sufficient statistics of a Gaussian model, represented as a smaller set of rows with the same likelihood.

An orthogonal transformation preserves independent residuals of equal variance. Within each node of the
innermost level, a QR decomposition reduces the rows that depend on the effects to one row per effect. The
remaining rows depend only on the coefficients, and a second QR decomposition over all nodes reduces them to one
row per coefficient.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray, IntArray, compute_r_factor
from longwise.design import Design
from longwise.families import FAMILIES
from longwise.families.base import get_weights
from longwise.inference.density.tree import GroupTree
from longwise.model.structure import MAIN, Loading, Predictor, Records, Response

_RANK_TOLERANCE = 1e-10  # the relative residual norm below which a column counts as linearly dependent
_MIN_SINGULAR_VALUE = 1e-13  # relative to the largest
_MAX_SVD_SIZE = 150  # a larger matrix of series keeps its triangular factor, whose zeros the kernels skip


class SufficientStatistics(NamedTuple):
    design: Design
    tree: GroupTree
    removed_row_counts: tuple[
        float, ...
    ]  # per response; each unit of weight would have added -log(sd) to the log density


def compress_rows(design: Design, tree: GroupTree) -> SufficientStatistics | None:
    """Return the sufficient statistics of a model whose families are all conjugate.

    Return None if the structure does not allow compression, or if it would remove under 20% of the rows.
    """
    if not design.responses or tree.crossed or design.correlated_residuals or len(design.records) > 1:
        return None
    if any(response.residual or response.has_residual_process for response in design.responses):
        return None
    records = design.records[MAIN]
    node_indices = tree.levels[-1].level[MAIN] if tree.levels else np.zeros(len(records), np.int64)
    first_rows, node_indices = np.unique(node_indices, return_index=True, return_inverse=True)[1:]
    predictors = [response.predictors[0] for response in design.responses]
    rows_per_node = max(
        sum(len(loading.effects) for loading in predictor.loadings.values()) for predictor in predictors
    )
    rows_per_node = max(rows_per_node, bool(design.events))  # A hazard finds its node through a row.
    shared_row_count = max(len(predictor.coefficients) for predictor in predictors) + 1
    # The rows that depend on no effect are assigned to the first node.
    source_rows = np.append(np.repeat(first_rows, rows_per_node), np.full(shared_row_count, first_rows[0]))
    if len(source_rows) > 0.8 * len(records):
        return None
    responses = tuple(
        _compress_response(response, node_indices, len(first_rows), rows_per_node)
        for response in design.responses
    )
    groups = {
        name: replace(group, level={MAIN: group.level[MAIN][source_rows]})
        for name, group in design.groups.items()
    }
    row = np.arange(len(source_rows))
    compressed_records = Records(pd.DataFrame(index=row), row, row * 0, row * 0 + 1, row < 0)
    events = tuple(replace(event, rows=node_indices[event.rows] * rows_per_node) for event in design.events)
    return SufficientStatistics(
        replace(
            design, records={MAIN: compressed_records}, responses=responses, groups=groups, events=events
        ),
        GroupTree(tuple(groups[group.name] for group in tree.levels), ()),
        tuple(
            float(get_weights(original.y, original.data)[~np.isnan(original.y)].sum()) - len(compressed.y)
            for original, compressed in zip(design.responses, responses, strict=True)
        ),
    )


def _compress_response(
    response: Response, node_indices: IntArray, node_count: int, rows_per_node: int
) -> Response:
    is_observed, predictor = ~np.isnan(response.y), response.predictors[0]
    weight, centre = response.family.initialize_sites(
        response.y[is_observed], {name: column[is_observed] for name, column in response.data.items()}
    )[0]
    weight = weight * get_weights(response.y, response.data)[is_observed]
    loadings = [loading.matrix for loading in predictor.loadings.values()]
    ends = np.cumsum([0, *(matrix.shape[1] for matrix in loadings)])
    columns = np.empty((ends[-1] + predictor.matrix.shape[1] + 1, len(weight)))
    for matrix, start in zip((*loadings, predictor.matrix), ends, strict=True):
        columns[start : start + matrix.shape[1]] = matrix[is_observed].T
    columns[-1] = centre - predictor.offset[is_observed]
    columns *= np.sqrt(weight)
    node_rows = _orthogonalize_by_node(
        columns, node_indices[response.records[is_observed]], node_count, ends[-1]
    )
    residuals = columns[ends[-1] :].T
    r_factor = compute_r_factor(residuals.__getitem__, residuals.shape)
    rows = np.vstack([node_rows.reshape(-1, len(columns)), np.pad(r_factor, ((0, 0), (ends[-1], 0)))])
    records = np.append(
        np.add.outer(np.arange(node_count) * rows_per_node, np.arange(ends[-1])),
        node_count * rows_per_node + np.arange(len(r_factor)),
    )
    new_loadings = {
        name: Loading(rows[:, start:stop], loading.effects)
        for (name, loading), start, stop in zip(predictor.loadings.items(), ends, ends[1:], strict=False)
    }
    zeros, no_indices = np.zeros(len(rows)), np.full(len(rows), -1)
    return replace(
        response,
        family=FAMILIES["gaussian"],
        records=records,
        y=rows[:, -1],
        data={},
        predictors=(Predictor(rows[:, ends[-1] : -1], predictor.coefficients, zeros, new_loadings),),
        remainder=no_indices,
        constraint_index=no_indices,
        log_jacobian=zeros,
    )


def _orthogonalize_by_node(
    residuals: FloatArray, node_indices: IntArray, node_count: int, basis_size: int
) -> FloatArray:
    """Apply modified Gram-Schmidt to the first `basis_size` columns, within every node at once.

    `residuals`, (columns, rows), holds the columns and is overwritten with their residuals. Return the
    coordinates of all columns, (node_count, basis_size, columns).
    """
    squared_norms = [np.bincount(node_indices, column**2, node_count) for column in residuals[:basis_size]]
    coordinates = np.zeros((node_count, basis_size, len(residuals)))
    for j, squared_norm in enumerate(squared_norms):
        residual_squared_norm = np.bincount(node_indices, residuals[j] ** 2, node_count)
        direction = (
            residuals[j]
            / np.sqrt(
                np.where(
                    residual_squared_norm > _RANK_TOLERANCE**2 * squared_norm, residual_squared_norm, np.inf
                )
            )[node_indices]
        )
        for k in range(j, len(residuals)):
            coordinates[:, j, k] = np.bincount(node_indices, direction * residuals[k], node_count)
            residuals[k] -= direction * coordinates[node_indices, j, k]
    return coordinates


def compress_series(data: FloatArray) -> FloatArray:
    """Return few pseudo-series that have the cross-products of `data`, (series, observations, columns)."""
    if len(data) <= 2:
        return data
    matrix = data.reshape(len(data), -1)
    norms = np.linalg.norm(matrix, axis=0)
    is_nonzero = norms > 0
    if not is_nonzero.any():
        return data[:1]
    factor = np.linalg.qr(matrix[:, is_nonzero] / norms[is_nonzero], mode="r")
    if len(factor) <= _MAX_SVD_SIZE:
        _, singular_values, right_vectors = np.linalg.svd(factor, full_matrices=False)
        rank = np.count_nonzero(singular_values > _MIN_SINGULAR_VALUE * singular_values[0])
        factor = singular_values[:rank, None] * right_vectors[:rank]
    compressed = np.zeros((len(factor), matrix.shape[1]))
    compressed[:, is_nonzero] = factor * norms[is_nonzero]
    return compressed.reshape(len(factor), *data.shape[1:])
