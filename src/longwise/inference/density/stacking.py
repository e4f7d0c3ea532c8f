"""Stacks several latent processes on one series into one level of the tree, with block-diagonal matrices."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from longwise.compiled.tape import Tape
from longwise.design import Design
from longwise.errors import ModelError
from longwise.inference.density.covariance import GroupCovariance
from longwise.model.structure import MAIN, Group, Loading, Predictor


@dataclass(frozen=True, eq=False, kw_only=True)
class StackedProcess(Group):
    """Its effects are those of `members` in order. It has no parameters of its own."""

    members: tuple[Group, ...]

    @property
    def has_cross_lags(self) -> bool:
        """The kernel treats the block-diagonal transition as a full matrix."""
        return True


def iterate_members(group: Group) -> Iterator[tuple[Group, slice]]:
    """Yield each member of `group` and the slice of its effects. Any other group is its own only member."""
    start = 0
    for member in group.members if isinstance(group, StackedProcess) else (group,):
        yield member, slice(start, start + len(member.effects))
        start += len(member.effects)


def stack_processes(design: Design) -> Design:
    """If `design` has several processes, add their `StackedProcess`, and move their loadings to it."""
    members = tuple(group for group in design.groups.values() if group.is_process)
    if len(members) < 2:
        return design
    # A continuous process's gaps determine a discrete one's.
    finest = min(members, key=lambda member: member.has_discrete_time)
    name = " and ".join(member.name for member in members)
    if not all(np.array_equal(member.level[MAIN], finest.level[MAIN]) for member in members):
        raise ModelError(
            f"{name} must have the same states, but two values of {finest.time} fall on one step."
        )
    effects = tuple(effect for member in members for effect in member.effects)
    overrides: dict[str, Any] = {"name": name, "effects": effects, "blocks": ()}
    stacked = StackedProcess(**vars(finest) | overrides, members=members)
    responses = tuple(
        replace(response, predictors=tuple(_stack_loadings(part, stacked) for part in response.predictors))
        for response in design.responses
    )
    return replace(design, groups=design.groups | {name: stacked}, responses=responses)


def _stack_loadings(predictor: Predictor, stacked: StackedProcess) -> Predictor:
    loadings, matrices, indices = dict(predictor.loadings), [], []
    for member, effects in iterate_members(stacked):
        if loading := loadings.pop(member.name, None):
            matrices.append(loading.matrix)
            indices.append(effects.start + loading.effects)
    if matrices:
        loadings[stacked.name] = Loading(np.hstack(matrices), np.concatenate(indices))
    return replace(predictor, loadings=loadings)


def remove_stacked_process(design: Design) -> Design:
    groups = {name: group for name, group in design.groups.items() if not isinstance(group, StackedProcess)}
    return replace(design, groups=groups)


def trace_full_table(tape: Tape, group: Group, covariances: Mapping[str, GroupCovariance]) -> list[Any]:
    """Return the table that `kernel.cross_lags` reads: S and then A by rows, each a vector over the distinct gaps."""
    first_states = np.unique(group.gap, return_index=True)[1]  # the last has the infinite gap
    factor, transition = np.zeros((2, len(group.effects), len(group.effects))).astype(object)
    initial_factor, zeros = factor.copy(), np.zeros(len(first_states) - 1)
    for member, effects in iterate_members(group):
        covariance, gaps = covariances[member.name], member.gap[first_states[:-1]]
        initial_factor[effects, effects] = covariance.factor
        if len(gaps) and member.has_cross_lags:
            factor[effects, effects], transition[effects, effects] = covariance.compute_full_transition_table(
                tape, gaps
            )
        elif len(gaps):
            factor[effects, effects], diagonal = covariance.compute_transition_table(tape.ensure_traced(gaps))
            transition[effects, effects] = np.diag(diagonal)
    entries = zip(
        [*factor.flat, *transition.flat], [*initial_factor.flat, *[0.0] * transition.size], strict=True
    )
    return [part for by_gap, initial in entries for part in [by_gap + zeros] * bool(len(zeros)) + [initial]]
