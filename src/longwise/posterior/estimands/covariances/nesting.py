"""Nesting of groups: which random effects the rows of one subject, or of one level of another group, share."""

import numpy as np
import pandas as pd

from longwise.arrays import IntArray
from longwise.design import Design
from longwise.model.structure import MAIN


def find_shared_groups(design: Design, cluster_index: IntArray) -> list[str]:
    """Return the groups whose effects two rows of one cluster share: the clustering group and enclosing groups.

    `cluster_index` has one entry per main row. Latent processes, unit groups, nested groups and crossed
    groups vary within a cluster. An enclosing group counts as shared if most pairs of a cluster's rows have
    the same level, so a site stays shared although a few subjects move between sites.
    """
    shared_groups = []
    for name, levels in get_row_groups(design).items():
        counts = pd.DataFrame({"cluster": cluster_index, "level": levels}).value_counts().to_numpy()
        is_constant = len(counts) == len(np.unique(cluster_index))
        is_usually_constant = 2 * _count_pairs(counts) > _count_pairs(np.unique_counts(cluster_index).counts)
        if is_constant or (is_usually_constant and not is_nested(levels, cluster_index)):
            shared_groups.append(name)
    return shared_groups


def get_row_groups(design: Design) -> dict[str, IntArray]:
    """Return each main row's level for every group of the main table that is not a process."""
    return {
        name: group.level[MAIN]
        for name, group in design.groups.items()
        if MAIN in group.level and not group.is_process
    }


def is_nested(inner: IntArray, outer: IntArray) -> bool:
    """Return whether each level of `inner` occurs with only one level of `outer`."""
    return bool(pd.Series(outer).groupby(inner).nunique().max() <= 1)


def has_repeated_observations(design: Design, response_index: int, cluster_index: IntArray) -> bool:
    """Return whether some cluster has more than one observed value of the response."""
    response = design.responses[response_index]
    rows = design.records[response.table].row[response.records[~np.isnan(response.y)]]
    return len(np.unique(cluster_index[rows])) < len(rows)


def _count_pairs(counts: IntArray) -> int:
    return int((counts * (counts - 1) // 2).sum())
