"""Locates each subject's terms of the log density in the kernel's workspace, and its coordinates in a position."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.errors import ModelError
from longwise.inference.density.layout.packing import BlockAllocation
from longwise.inference.density.layout.program import KernelLayout
from longwise.inference.density.subjects import find_level_subjects


class SubjectTerms(NamedTuple):
    """A subject's term is the log of its likelihood, times its effects' prior, times the Jacobian from z."""

    requests: list[tuple[IntArray, IntArray]]  # the tiles and addresses of the summands
    summand_subject: IntArray
    subject_count: int
    z_indices: IntArray  # the active latent coordinates
    z_subject: IntArray

    def list_summand_tiles(self) -> IntArray:
        return np.concatenate(
            [np.repeat(tile, addresses.size // max(len(tile), 1)) for tile, addresses in self.requests]
        )

    def sum_by_subject(self, summands: FloatArray) -> FloatArray:
        """Return each subject's term from the values at `requests`. It is -inf where a rate overflows."""
        terms = np.bincount(self.summand_subject, summands, self.subject_count)
        return np.where(np.isfinite(terms), terms, -np.inf)


def locate_subject_terms(
    design: Design, layout: KernelLayout, subject_index: IntArray, is_collapsed: bool
) -> SubjectTerms:
    """`subject_index` numbers the subjects of the main table's rows from 0. If `is_collapsed`, there is no z."""
    empty = np.empty(0, np.int64)
    requests, summand_subjects, z_indices, z_subjects = [], [], [empty], [empty]
    for allocation, subjects, offsets in _iterate_terms(design, layout, subject_index):
        requests.append((allocation.item_tile, allocation.compute_addresses(np.array(offsets, np.int64))))
        summand_subjects.append(np.repeat(subjects, len(offsets)))
        if not is_collapsed:
            z_indices.append(layout.program.latent_start + allocation.compute_latent_indices().ravel())
            z_subjects.append(np.repeat(subjects, allocation.latent_size))
    if sums := layout.sums:
        requests.append((sums.tile, sums.log_density_addresses))
        summand_subjects.append(subject_index[sums.row])
    return SubjectTerms(
        requests,
        np.concatenate(summand_subjects),
        int(subject_index.max()) + 1,
        np.concatenate(z_indices),
        np.concatenate(z_subjects),
    )


def _iterate_terms(
    design: Design, layout: KernelLayout, subject_index: IntArray
) -> Iterator[tuple[BlockAllocation, IntArray, list[int]]]:
    """Yield each allocation in the workspace, the subject of each of its items, and the offsets of their terms."""
    for level in layout.levels:
        subjects = find_level_subjects(design, level.group, subject_index)
        if subjects is None:
            raise ModelError(
                f"A series of {level.group.name} spans several subjects, so they are not independent."
            )
        yield level.allocation, subjects, [level.struct.node.log_density_offset]
    for batch in layout.batches:
        plan, struct = batch.plan, batch.struct
        subjects = subject_index[design.records[plan.table].row[plan.first_record]]
        offsets = [
            struct.log_likelihood_offset + i
            for i, source in enumerate(plan.sources)
            if not source.predictor_index
        ]
        offsets += [struct.node.log_density_offset] * bool(struct.node.innovation_size)
        yield batch.allocation, subjects, offsets
        for members in batch.members:
            yield members.allocation, subjects[members.pool_indices], [plan.predictor_count]
    for hazard in layout.hazards:
        yield hazard.allocation, subject_index[hazard.event.rows], [hazard.struct.log_likelihood_offset]
