"""Infers the nesting of groups from the data. The largest nested sequence is the tree; other groups are crossed."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from longwise.arrays import IntArray
from longwise.design import Design
from longwise.errors import ModelError
from longwise.inference.density.residuals.split import ResidualGroup
from longwise.inference.density.stacking import StackedProcess
from longwise.model.structure import Event, Group


@dataclass(frozen=True)
class GroupTree:
    levels: tuple[Group, ...]  # outermost first
    crossed: tuple[Group, ...]  # in increasing order of level count

    def get_depth(self, design: Design, table: str) -> int:
        """Return the number of levels above the records of `table`."""
        loaded_groups = {
            name
            for response in design.responses
            if response.table == table
            for predictor in response.predictors
            for name in predictor.loadings
        }
        return max(
            (depth + 1 for depth, group in enumerate(self.levels) if group.name in loaded_groups), default=0
        )

    def get_event_depth(self, event: Event) -> int:
        """Return the number of levels down to the last on which the hazard of `event` depends."""
        names = event.group_names
        return max((depth + 1 for depth, group in enumerate(self.levels) if group.name in names), default=0)


def compute_series_indices(group: Group) -> IntArray:
    """Return each level's series index for a latent process, and the level's own index for any other group."""
    return np.cumsum(np.isinf(group.gap)) - 1 if group.is_process else np.arange(len(group.labels))


def find_parent_indices(inner: Group, outer: Group) -> IntArray | None:
    """Return, for each level of `inner`, the level of `outer` that contains its entire series.

    Return None if `inner` is not nested in `outer`.
    """
    if not inner.level.keys() <= outer.level.keys():
        return None
    series_indices = compute_series_indices(inner)
    inner_series = series_indices[np.concatenate(list(inner.level.values()))]
    outer_levels = np.concatenate([outer.level[table] for table in inner.level])
    series_parent = np.zeros(series_indices[-1] + 1, np.int64)
    series_parent[inner_series] = outer_levels
    return (
        series_parent[series_indices] if np.array_equal(series_parent[inner_series], outer_levels) else None
    )


def build_group_tree(design: Design, excluded_groups: Collection[str] = ()) -> GroupTree:
    """Choose the nested sequence of groups with the highest `_score_path`, without those in `excluded_groups`."""
    stacked = [
        member
        for group in design.groups.values()
        if isinstance(group, StackedProcess)
        for member in group.members
    ]
    groups = sorted(
        (group for group in design.groups.values() if group.kind != "units" and group not in stacked),
        key=lambda group: len(group.labels),
    )
    candidates = [group for group in groups if group.name not in excluded_groups]
    # A latent process cannot be crossed. On a tie in level count, it sorts after its subjects and before its
    # visits.
    candidates.sort(
        key=lambda group: (
            len(group.labels),
            group.is_process == (compute_series_indices(group)[-1] + 1 == len(group.labels)),
        )
    )
    paths: list[tuple[Group, ...]] = [()]
    for group in candidates:
        containing_paths = (
            path for path in paths if not path or find_parent_indices(group, path[-1]) is not None
        )
        paths.append((*max(containing_paths, key=_score_path), group))
    levels = max(paths, key=_score_path)
    crossed = tuple(group for group in groups if group not in levels)
    for group in crossed:
        if isinstance(group, ResidualGroup) or (
            group.is_process
            and any(isinstance(level, ResidualGroup) for level in levels)
            and group.name not in excluded_groups
        ):
            raise ModelError(
                "The series of residual structures and latent processes must be nested in one another, and "
                f"those of {group.name} ({':'.join(group.columns)}) are not."
            )
    return GroupTree(levels, crossed)


def _score_path(path: tuple[Group, ...]) -> tuple[int, int]:
    """Return a sort key that prefers latent processes and residual structures, and then more effects."""
    residual_count = sum(isinstance(group, ResidualGroup) for group in path)
    return any(group.is_process for group in path) + residual_count, sum(
        len(group.labels) * len(group.effects) for group in path
    )
