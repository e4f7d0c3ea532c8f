"""Extracts the latent effects, on the scale of the data, from an evaluation of the density."""

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.inference.density.layout.observations import ObservationBatchLayout
from longwise.inference.density.layout.packing import rank_within_groups
from longwise.inference.density.layout.program import KernelLayout
from longwise.inference.density.parameters import ParameterOffsets
from longwise.inference.density.stacking import iterate_members
from longwise.model.structure import Group


class EffectReader:
    def __init__(self, design: Design, layout: KernelLayout, offsets: ParameterOffsets) -> None:
        self._design, self._layout, self._offsets = design, layout, offsets
        self._batches = [batch for batch in layout.batches if batch.plan.unit_group]
        # The tiles and addresses that `read_effects` needs: each level's effects, then each batch's innovations
        # e.
        self.requests: list[tuple[IntArray, IntArray]] = []
        for level in layout.levels:
            node = level.struct.node
            self.requests.append(
                (
                    level.allocation.item_tile,
                    level.allocation.compute_addresses(
                        node.x_offset + np.arange(node.inherited_size, node.size)
                    ),
                )
            )
        for batch in self._batches:
            effect_indices = np.arange(len(batch.plan.unit_group.effects) if batch.plan.unit_group else 0)
            self.requests.append(
                (
                    batch.allocation.item_tile,
                    batch.allocation.compute_addresses(batch.struct.node.e_offset + effect_indices),
                )
            )

    def read_effects(
        self, outputs: list[FloatArray], parameters: FloatArray, z: FloatArray, rng: np.random.Generator
    ) -> dict[str, FloatArray]:
        """Return each group's effects, (levels, effects). Units without data are drawn from their prior."""
        standardized_effects = {
            level.group.name: values for level, values in zip(self._layout.levels, outputs, strict=False)
        }
        for level in self._layout.levels:
            for member, effects in iterate_members(level.group):
                standardized_effects[member.name] = standardized_effects[level.group.name][:, effects]
        for name, parameter_offset in self._offsets.crossed.items():
            shape = len(self._design.groups[name].effects), len(self._design.groups[name].labels)
            standardized_effects[name] = (
                parameters[parameter_offset : parameter_offset + shape[0] * shape[1]].reshape(shape).T
            )
        for name, parameter_offset in self._offsets.factor.items():
            group = self._design.groups[name]
            effect_count = len(group.effects)
            whitened_effects = rng.standard_normal((len(group.labels), effect_count))
            for batch, e in zip(self._batches, outputs[len(self._layout.levels) :], strict=True):
                if batch.plan.unit_group is group:
                    _fill_unit_effects(whitened_effects, group, batch, e, z)
            standardized_effects[name] = (
                whitened_effects
                @ parameters[parameter_offset : parameter_offset + effect_count * effect_count]
                .reshape(effect_count, effect_count)
                .T
            )
        return {
            name: standardized_effects[name] @ self._offsets.standardized_design.bases[name].T
            for name in self._design.groups
        }


def _fill_unit_effects(
    whitened_effects: FloatArray, group: Group, batch: ObservationBatchLayout, e: FloatArray, z: FloatArray
) -> None:
    """Write the batch's units to `whitened_effects`. A pool's member is the pool's mean plus its contrast."""
    plan, first_level = batch.plan, group.level[batch.plan.table]
    if not batch.members:
        whitened_effects[first_level[plan.first_record]] = e
        return
    member_latents = [
        z[members.allocation.compute_latent_indices()[:, : e.shape[1]]] for members in batch.members
    ]
    pool_size, z_sum = plan.sizes.sum(axis=1, keepdims=True), np.zeros_like(e)
    for members, latents in zip(batch.members, member_latents, strict=True):
        np.add.at(z_sum, members.pool_indices, latents)
    for members, latents in zip(batch.members, member_latents, strict=True):
        levels = first_level[plan.records[members.pool_indices, members.type_index]] + rank_within_groups(
            members.pool_indices
        )
        whitened_effects[levels] = (
            latents + (e / np.sqrt(pool_size) - z_sum / pool_size)[members.pool_indices]
        )
