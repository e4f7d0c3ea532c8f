"""Assigns latent effects to subjects, and converts parameter values to the density's standardised scale."""

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.inference.density.tree import GroupTree, compute_series_indices
from longwise.model.structure import MAIN, Group
from longwise.priors.structure import Priors


def find_level_subjects(design: Design, group: Group, subject_index: IntArray) -> IntArray | None:
    """Return the subject of each level of `group`, or None if several subjects share a level.

    `subject_index` holds the subject of each row of the main table.
    """
    table, level = next(iter(group.level.items()))
    records = design.records[table]
    if group.kind == "units":
        return np.repeat(subject_index[records.row], records.size)
    series_indices = compute_series_indices(group)
    series_subject = np.zeros(len(series_indices), np.int64)
    series_subject[series_indices[level]] = subject_index[records.row]
    return (
        series_subject[series_indices]
        if np.array_equal(series_subject[series_indices[level]], subject_index[records.row])
        else None
    )


def find_shared_groups(design: Design, subject_index: IntArray) -> list[str]:
    """Return the names of the groups that have a level shared by several subjects."""
    return [
        name
        for name, group in design.groups.items()
        if find_level_subjects(design, group, subject_index) is None
    ]


def cluster_subjects(design: Design, subject_index: IntArray) -> IntArray:
    """For each row, a cluster index from 0. Subjects that one enrolment condition sums over share a cluster."""
    subject_count, edges = int(subject_index.max()) + 1, [np.empty((2, 0), np.int64)]
    for response in design.responses:
        is_selected = response.constraint_index >= 0
        subjects = subject_index[design.records[response.table].row[response.records[is_selected]]]
        edges.append(np.array([subjects, subject_count + response.constraint_index[is_selected]]))
    components = find_components(np.hstack(edges), subject_count + design.constraint_count)
    return np.unique(components[subject_index], return_inverse=True)[1]


def find_components(edges: IntArray, node_count: int) -> IntArray:
    """The connected component of each node of the undirected graph with the (2, count) array `edges`."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    graph = csr_array((np.ones(edges.shape[1]), tuple(edges)), (node_count, node_count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def find_independent_clusters(design: Design, tree: GroupTree) -> IntArray | None:
    """For each row of the main table, the index of its root of `tree`, as merged by `cluster_subjects`.

    Without a root, each row is a separate cluster. Return None if only the records of another table have roots.
    """
    if not tree.levels:
        return cluster_subjects(design, np.arange(len(design.records[MAIN])))
    root = tree.levels[0]
    return (
        cluster_subjects(design, compute_series_indices(root)[root.level[MAIN]])
        if MAIN in root.level
        else None
    )


def standardize_coefficients(priors: Priors, coefficients: FloatArray) -> FloatArray:
    """Convert `coefficients` from the scale of the data to the standardised scale. A fixed coefficient maps to 0."""
    is_free, standardized = priors.basis.any(axis=1), np.zeros_like(coefficients)
    centred = (coefficients - priors.shift)[..., is_free]
    standardized[..., is_free] = np.linalg.solve(priors.basis[np.ix_(is_free, is_free)], centred.T).T
    return standardized
