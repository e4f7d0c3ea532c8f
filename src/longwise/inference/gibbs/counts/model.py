"""Builds the structs of a model of Poisson outcomes, for the steps of Appendix C."""

from typing import Any

import numpy as np
from scipy import sparse

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.inference.gibbs.blocks import initialize_coefficients
from longwise.inference.gibbs.counts.directions import (
    build_coefficient_translations,
    build_effect_translations,
    build_pools,
    build_sparse_rows,
)
from longwise.inference.gibbs.counts.structs import GibbsCounts, GibbsLatentCounts, GibbsRegression
from longwise.inference.gibbs.counts.sweep import sweep_counts
from longwise.inference.gibbs.model import GibbsModel, GibbsState
from longwise.inference.gibbs.observations import ObservationMatrices
from longwise.model.constraints import find_unresolved_constraints, get_remainder_totals
from longwise.priors.structure import Priors


class CountModel(GibbsModel):
    run_sweeps = sweep_counts

    def __init__(self, design: Design, priors: Priors) -> None:
        super().__init__(design, priors)
        observations, coefficient_sets = self.observations, _partition_coefficients(self.observations)
        totals = get_remainder_totals(design, observations.remainder).astype(np.int64)
        self._constant_fields: dict[str, Any] = {
            "design": build_sparse_rows(observations.matrix),
            "offset": observations.offset,
            "constraint_count": design.constraint_count,
            "constraint_index": observations.constraint_index,
            "latent_counts": _build_latent_counts(design, observations, totals),
        }
        struct_lists: dict[str, list[Any]] = {
            "regression": [
                _build_regression(observations, coefficient_indices)
                for coefficient_indices in coefficient_sets
            ],
            "coefficient_translation": build_coefficient_translations(
                observations.matrix, coefficient_sets, self.blocks
            ),
            "effect_translation": build_effect_translations(self.blocks),
            "pool": build_pools(observations, totals, self.blocks),
        }
        for name, structs in struct_lists.items():
            self._constant_fields |= {f"{name}s": structs, f"{name}_count": len(structs)}

    def initialize_state(self, rng: np.random.Generator) -> GibbsState:
        observations, constraint_count = self.observations, self.design.constraint_count
        coefficients = initialize_coefficients(self.space, rng)
        blocks = [block.initialize_state(rng) for block in self.blocks]
        model_struct = GibbsCounts(
            coefficients=coefficients,
            block_count=len(blocks),
            blocks=blocks,
            y=np.nan_to_num(observations.y),
            exposure=~np.isnan(observations.y) | (observations.remainder >= 0),
            rates=np.zeros(len(observations)),
            constraint_rates=np.zeros(constraint_count),
            proposed_rates=np.zeros(len(observations)),
            pending_rate_changes=np.zeros(constraint_count),
            constraint_gradient=np.zeros(coefficients.size),
            sampled_counts=np.zeros(len(observations), np.int64),
            **self._constant_fields,
        )
        return GibbsState(model_struct, coefficients, blocks, [])

    def get_family_values(self, state: GibbsState) -> tuple[FloatArray, ...]:
        return (np.empty(0),) * len(self.design.responses)


def _partition_coefficients(observations: ObservationMatrices) -> list[IntArray]:
    """Partition the coefficients by the set of responses that depend on them."""
    entries = observations.matrix.tocoo()
    is_dependent = np.zeros((entries.shape[1], observations.response_index.max(initial=0) + 1), bool)
    is_dependent[entries.col, observations.response_index[entries.row]] = True
    patterns, pattern_index = np.unique(is_dependent, axis=0, return_inverse=True)
    return [np.flatnonzero(pattern_index == i) for i in range(len(patterns))]


def _build_regression(observations: ObservationMatrices, coefficient_indices: IntArray) -> GibbsRegression:
    matrix: sparse.csr_array = observations.matrix[:, coefficient_indices]
    indices = np.flatnonzero(np.diff(matrix.indptr))
    indices = indices[np.argsort(observations.constraint_index[indices], kind="stable")]
    return GibbsRegression(
        size=len(coefficient_indices),
        coefficient_indices=coefficient_indices,
        observations=indices,
        rows=build_sparse_rows(matrix[indices]),
    )


def _build_latent_counts(
    design: Design, observations: ObservationMatrices, totals: IntArray
) -> GibbsLatentCounts:
    constraint_count, constraint_index = design.constraint_count, observations.constraint_index
    unresolved_index = np.where(find_unresolved_constraints(design)[constraint_index], constraint_index, -1)
    indices = np.flatnonzero(
        (totals > 0) | (np.isnan(observations.y) & (observations.remainder < 0) & (unresolved_index >= 0))
    )
    source_keys, source = np.unique(
        np.where(totals[indices] > 0, observations.remainder[indices], -1 - indices), return_inverse=True
    )
    is_selected = unresolved_index[indices] >= 0
    source_constraint = np.full(len(source_keys), constraint_count)
    source_constraint[source[is_selected]] = unresolved_index[indices][is_selected]
    order = np.argsort(source_constraint, kind="stable")
    indices = indices[np.lexsort((~is_selected, source, source_constraint[source]))]
    starts = np.append(0, np.cumsum(np.bincount(source, minlength=len(source_keys))[order]))
    sizes = np.unique(source_constraint[source_constraint < constraint_count], return_counts=True)[1]
    return GibbsLatentCounts(
        count=len(source_keys),
        starts=starts,
        selected_ends=starts[:-1] + np.bincount(source[is_selected], minlength=len(source_keys))[order],
        observations=indices,
        totals=totals[indices[starts[:-1]]],
        unresolved_count=len(sizes),
        unresolved_starts=np.append(0, np.cumsum(sizes)),
    )
