"""Finds the directions in which the parameters can move without changing the likelihood, for the extra steps."""

from itertools import permutations

import numpy as np
from scipy import sparse

from longwise.arrays import BoolArray, IntArray
from longwise.inference.gibbs.blocks import GroupBlock
from longwise.inference.gibbs.counts.structs import (
    GibbsCoefficientTranslation,
    GibbsEffectTranslation,
    GibbsPools,
    GibbsSparseRows,
)
from longwise.inference.gibbs.observations import ObservationMatrices

_RELATIVE_TOLERANCE = 1e-10


def build_sparse_rows(matrix: sparse.csr_array) -> GibbsSparseRows:
    matrix = matrix.sorted_indices()
    return GibbsSparseRows(
        count=matrix.shape[0], starts=matrix.indptr, columns=matrix.indices, values=matrix.data
    )


def _compute_column_maxima(matrix: sparse.sparray) -> np.ndarray:
    """Return the largest absolute value in each column."""
    entries, maxima = matrix.tocoo(), np.zeros(matrix.shape[1])
    np.maximum.at(maxima, entries.col, np.abs(entries.data))
    return maxima


def _solve_equivalent_effects(
    block: GroupBlock, columns: sparse.sparray
) -> tuple[sparse.csc_array, BoolArray]:
    """Return the least-squares effects (slots, columns) that reproduce each column, and which solutions are exact."""
    loadings, level_count, size = block.loadings, block.level_count, block.size
    products, gram_matrices = (loadings.T @ loadings).tocoo(), np.zeros((level_count, size, size))
    gram_matrices[products.row % level_count, products.row // level_count, products.col // level_count] = (
        products.data
    )
    inverses = np.linalg.pinv(gram_matrices, rcond=_RELATIVE_TOLERANCE, hermitian=True)
    level, a, b = np.nonzero(inverses)
    inverse = sparse.csr_array(
        (inverses[level, a, b], (a * level_count + level, b * level_count + level)), products.shape
    )
    effects, column_maxima = (inverse @ (loadings.T @ columns)).tocoo(), _compute_column_maxima(columns)
    effects.data[
        np.abs(effects.data) < _RELATIVE_TOLERANCE**1.5 * _compute_column_maxima(effects)[effects.col]
    ] = 0
    effects.eliminate_zeros()
    is_exact = (
        _compute_column_maxima(loadings @ effects - columns) <= _RELATIVE_TOLERANCE * column_maxima
    ) & (column_maxima > 0)
    return effects.tocsc(), is_exact


def _build_interpolation_matrix(block: GroupBlock) -> sparse.csr_array:
    """Return (slots, slots), which gives an unobserved state the mean of the nearest observed states of its series.

    Any translation of an unobserved state is valid, but a zero one would restrict its neighbours' translations.
    """
    has_observations = np.diff(block.loadings.indptr) > 0
    slots, series = np.arange(len(has_observations)), np.cumsum(np.tile(block.gap_class == 0, block.size))
    previous_slot = np.maximum.accumulate(np.where(has_observations, slots, 0))
    next_slot = np.minimum.accumulate(np.where(has_observations, slots, slots[-1])[::-1])[::-1]
    row, column = np.tile(slots, 2), np.append(previous_slot, next_slot)
    is_in_series = has_observations[column] & (series[row] == series[column])
    row, column = row[is_in_series], column[is_in_series]
    return sparse.csr_array((1 / np.bincount(row)[row], (row, column)), shape=(len(slots), len(slots)))


def build_coefficient_translations(
    matrix: sparse.csr_array, coefficient_sets: list[IntArray], blocks: list[GroupBlock]
) -> list[GibbsCoefficientTranslation]:
    """Unit effects are paired only with coefficients that no higher group cancels; the rest move through that
    group.
    """
    structs, is_translated = [], np.zeros(matrix.shape[1], bool)
    for i, block in sorted(enumerate(blocks), key=lambda pair: pair[1].kind == "units"):
        effects, is_exact = _solve_equivalent_effects(block, matrix)
        effects = _build_interpolation_matrix(block) @ effects
        for coefficient_indices in coefficient_sets:
            exact_indices = coefficient_indices[is_exact[coefficient_indices]]
            if len(exact_indices) and not (block.kind == "units" and is_translated[exact_indices].all()):
                structs.append(
                    _build_coefficient_translation(i, block, exact_indices, effects[:, exact_indices].tocsr())
                )
        is_translated |= is_exact
    return structs


def _build_coefficient_translation(
    block_index: int, block: GroupBlock, coefficient_indices: IntArray, displacements: sparse.csr_array
) -> GibbsCoefficientTranslation:
    entries, size = displacements.tocoo(), len(coefficient_indices)
    components, component_index = np.unique(
        entries.row // block.level_count * size + entries.col, return_inverse=True
    )
    level_displacements = sparse.csr_array(
        (entries.data, (entries.row % block.level_count, component_index)),
        (block.level_count, len(components)),
    )
    moments = np.zeros((block.class_count, 3, len(components), len(components)))
    for gap_class in range(block.class_count):
        levels = np.flatnonzero(block.gap_class == gap_class)
        current, previous = level_displacements[levels], level_displacements[np.maximum(levels - 1, 0)]
        moments[gap_class] = [
            (left.T @ right).toarray()
            for left, right in ((current, current), (current, previous), (previous, previous))
        ]
    slots = np.unique(entries.row)
    return GibbsCoefficientTranslation(
        block=block_index,
        size=size,
        coefficient_indices=coefficient_indices,
        component_count=len(components),
        component_coefficient=components % size,
        component_effect=components // size,
        slots=slots,
        rows=build_sparse_rows(displacements[slots]),
        moments=moments,
    )


def build_effect_translations(blocks: list[GroupBlock]) -> list[GibbsEffectTranslation]:
    structs = []
    for (i, outer), (j, inner) in permutations(enumerate(blocks), 2):
        if (
            outer.name == inner.name
            or outer.kind == "units"
            or (inner.kind != "units" and outer.level_count > inner.level_count)
        ):
            continue
        effects, is_exact = _solve_equivalent_effects(inner, outer.loadings)
        if len(slots := np.flatnonzero(is_exact)):
            entries = (_build_interpolation_matrix(inner) @ effects[:, slots]).tocoo()
            effect, level = np.divmod(entries.row, inner.level_count)
            order = np.lexsort((level, entries.col))
            starts = np.append(0, np.cumsum(np.bincount(entries.col, minlength=len(slots))))
            rows = GibbsSparseRows(
                count=len(slots), starts=starts, columns=level[order], values=entries.data[order]
            )
            structs.append(
                GibbsEffectTranslation(
                    outer=i,
                    inner=j,
                    slots=slots,
                    rows=rows,
                    outer_effects=slots // outer.level_count,
                    inner_effects=effect[order],
                )
            )
    return structs


def build_pools(
    observations: ObservationMatrices, totals: IntArray, blocks: list[GroupBlock]
) -> list[GibbsPools]:
    """Pool the unit effects of observations with one remainder and one constraint, if the total exceeds their
    count.
    """
    structs = []
    for i, block in enumerate(blocks):
        starts = block.loadings.indptr
        slots = np.flatnonzero((np.diff(starts) == 1) & (block.kind == "units"))
        indices, first_entry = np.unique(block.loadings.indices[starts[slots]], return_index=True)
        keys = [observations.remainder[indices], observations.constraint_index[indices]]
        _, pool, sizes = np.unique(keys, axis=1, return_inverse=True, return_counts=True)
        is_pooled = (sizes[pool] > 1) & (totals[indices] > sizes[pool])
        if is_pooled.any():
            sizes = np.unique(pool[is_pooled], return_counts=True)[1]
            members = slots[first_entry][is_pooled][np.argsort(pool[is_pooled], kind="stable")]
            structs.append(
                GibbsPools(block=i, count=len(sizes), starts=np.append(0, np.cumsum(sizes)), slots=members)
            )
    return structs
