"""Lays out a structured response whose effects, if any, are those of groups such as sites, by patterns of observed visits.

Series with the same observed visits and stratum share one Cholesky factor. Their likelihood depends on the data
only through cross-products, so a large pattern is replaced by as many pseudo-series as its data's rank.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, product
from typing import NamedTuple

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.compiled.memory import allocate_aligned_zeros
from longwise.compiled.simd import LANE_COUNT
from longwise.design import Design
from longwise.inference.density.residuals.kernel import PatternBlock, PatternLikelihood
from longwise.inference.density.residuals.tracing import has_common_visits, index_covariance_entries
from longwise.inference.density.sufficient import compress_series
from longwise.model.structure import Response

_MAX_REPLICATES = 8  # in one lane; a larger pattern takes several lanes


class _Lane(NamedTuple):
    stratum_index: int
    visit_indices: IntArray  # (visits,)
    series_count: int
    data: FloatArray  # (replicates, visits, 1 + coefficients): y minus the offset, then the covariates
    observations: IntArray  # (replicates, visits); meaningless if the pattern is compressed


class EffectTerm(NamedTuple):
    """One crossed effect in a response's predictor. Both arrays are by observation, and constant in a series."""

    loading: FloatArray
    parameter_index: IntArray  # among the kernel's parameters


class PatternLayout:
    """The patterns of one response. `keys` selects the covariance entries that the kernel reads."""

    def __init__(self, response: Response) -> None:
        assert response.residual is not None
        self.response, self.residual = response, response.residual
        self._lanes = sorted(_iterate_lanes(response), key=lambda lane: lane.data.shape[:2], reverse=True)
        self.observation_count = np.count_nonzero(~np.isnan(response.y))
        self.size = max(len(lane.visit_indices) for lane in self._lanes)
        # On a common grid the lanes' covariates have the same zeros, which the kernel skips.
        self._is_on_grid = has_common_visits(response.residual, self.size)
        if self._is_on_grid:
            self.size = len(response.residual.visits)
        visits = np.full((-(-len(self._lanes) // LANE_COUNT) * LANE_COUNT, self.size), -1)
        strata = np.zeros(len(visits), np.int64)
        for index, lane in enumerate(self._lanes):
            strata[index], visits[index, self._get_slots(lane)] = lane.stratum_index, lane.visit_indices
        self.keys, self._entry_indices = index_covariance_entries(response.residual, strata, visits)
        block_count = len(visits) // LANE_COUNT
        replicate_count = sum(len(lane.data) for lane in self._lanes[::LANE_COUNT])
        self.gradient_cost = LANE_COUNT * self.size**2 * (block_count * self.size + 3 * replicate_count)

    def _get_slots(self, lane: _Lane) -> IntArray:
        return lane.visit_indices if self._is_on_grid else np.arange(len(lane.visit_indices))

    def build_struct(
        self, coefficient_offset: int, entry_offset: int, effect_terms: Sequence[EffectTerm]
    ) -> PatternLikelihood:
        """The offsets locate the coefficients, on the scale of the data, and the entries among the parameters."""
        coefficient_indices, blocks = coefficient_offset + self.response.predictors[0].coefficients, []
        for index, lanes in enumerate(batched(self._lanes, LANE_COUNT, strict=False)):
            block = self._build_block(
                lanes, self._entry_indices[index * LANE_COUNT :][:LANE_COUNT], coefficient_indices
            )
            self._set_effects(block, lanes, effect_terms)
            blocks.append(block)
        return PatternLikelihood(blocks=blocks, block_count=len(blocks), entry_offset=entry_offset)

    def _build_block(
        self, lanes: tuple[_Lane, ...], entry_indices: IntArray, coefficient_indices: IntArray
    ) -> PatternBlock:
        size, replicate_count = 1 + max(int(self._get_slots(lane)[-1]) for lane in lanes), len(lanes[0].data)
        dense = np.zeros((replicate_count, size, 1 + len(coefficient_indices), LANE_COUNT))
        counts, visit_mask = np.zeros(LANE_COUNT), allocate_aligned_zeros(size, LANE_COUNT)
        for index, lane in enumerate(lanes):
            dense[..., index][: len(lane.data), self._get_slots(lane)] = lane.data
            counts[index], visit_mask[self._get_slots(lane), index] = lane.series_count, 1
        term_slots, term_columns = np.nonzero(dense[:, :, 1:].any(axis=(0, 3)))
        vectors = np.concatenate([dense[:, :, 0], dense[:, term_slots, 1 + term_columns]], axis=1)
        return PatternBlock(
            size=size,
            replicate_count=replicate_count,
            entry_indices=build_gather_indices(entry_indices[:, *np.tril_indices(size)].T),
            term_starts=np.searchsorted(term_slots, np.arange(size + 1)),
            term_coefficients=coefficient_indices[term_columns],
            data=_copy_aligned(np.vstack([counts, vectors.reshape(-1, LANE_COUNT)])),
            visit_mask=visit_mask,
        )

    @staticmethod
    def _set_effects(
        block: PatternBlock, lanes: tuple[_Lane, ...], effect_terms: Sequence[EffectTerm]
    ) -> None:
        loadings = allocate_aligned_zeros(block.replicate_count, len(effect_terms), LANE_COUNT)
        indices = np.zeros(loadings.shape, np.int64)
        for (effect, term), (lane_index, lane) in product(enumerate(effect_terms), enumerate(lanes)):
            first_observations = lane.observations[:, 0]
            loadings[: len(lane.data), effect, lane_index] = term.loading[first_observations]
            indices[: len(lane.data), effect, lane_index] = term.parameter_index[first_observations]
        block.set_fields(
            effect_count=len(effect_terms),
            effect_indices=build_gather_indices(indices.reshape(-1, LANE_COUNT)),
            effect_loadings=loadings,
        )

    def compute_site_weights(self, parameters: FloatArray) -> FloatArray:
        """Return the row sums of inv(R) by observation, and 0 where y is missing.

        As the precisions of independent sites, they give the exact information about a shift of a whole series.
        """
        weights = np.zeros(len(self.response.y))
        for lane in self._lanes:
            covariance = self.residual.compute_covariance(parameters, lane.visit_indices, lane.stratum_index)
            weights[lane.observations] = np.linalg.solve(covariance, np.ones(len(covariance)))
        return weights


def build_gather_indices(lanes: IntArray) -> IntArray:
    """Prefix each row of `lanes`, (rows, LANE_COUNT), with the index that all its lanes share, or with -1."""
    return np.column_stack([np.where((lanes == lanes[:, :1]).all(axis=1), lanes[:, 0], -1), lanes])


def _copy_aligned(vectors: FloatArray) -> FloatArray:
    aligned = allocate_aligned_zeros(*vectors.shape)
    aligned[:] = vectors
    return aligned


def extract_pattern_layouts(design: Design) -> tuple[Design, dict[int, PatternLayout]]:
    """Return `design` without the values of the responses that can be evaluated by patterns, and their layouts.

    The groups of those responses must be kept out of the tree. No other response loads on them.
    """
    indices = {
        index for index in design.analysis_responses if _supports_patterns(design, design.responses[index])
    }
    for _ in range(len(indices)):
        other_groups = {
            name
            for index, response in enumerate(design.responses)
            for predictor in response.predictors
            for name in predictor.loadings
            if index not in indices
        }
        indices = {
            index
            for index in indices
            if other_groups.isdisjoint(design.responses[index].predictors[0].loadings)
        }
    layouts = {index: PatternLayout(design.responses[index]) for index in sorted(indices)}
    responses = tuple(
        replace(response, y=np.full_like(response.y, np.nan)) if index in layouts else response
        for index, response in enumerate(design.responses)
    )
    return replace(design, responses=responses), layouts


def _supports_patterns(design: Design, response: Response) -> bool:
    """Return whether every effect shifts whole series, and belongs to a group with several series to a level."""
    residual, predictor = response.residual, response.predictors[0]
    if residual is None or predictor.imputed_terms or np.isnan(response.y).all():
        return False
    _, first_indices, series_index = np.unique(residual.series_index, return_index=True, return_inverse=True)
    for name, loading in predictor.loadings.items():
        group = design.groups[name]
        columns = np.column_stack([group.level[response.table][response.records], loading.matrix])
        if group.is_process or 2 * len(group.labels) > len(first_indices):
            return False
        if not np.array_equal(columns, columns[first_indices][series_index]):
            return False
    return True


def _iterate_lanes(response: Response) -> Iterator[_Lane]:
    assert response.residual is not None
    observed, predictor = np.flatnonzero(~np.isnan(response.y)), response.predictors[0]
    columns = np.column_stack([response.y - predictor.offset, predictor.matrix])
    for stratum_index, visit_indices, members in response.residual.select_observations(
        observed
    ).iterate_patterns():
        observations = observed[members]
        data = columns[observations]
        if len(observations) > _MAX_REPLICATES and not predictor.loadings:
            data = compress_series(data)
        for start in range(0, len(data), _MAX_REPLICATES):
            replicates = slice(start, start + _MAX_REPLICATES)
            series_count = 0 if start else len(observations)
            yield _Lane(
                stratum_index, visit_indices, series_count, data[replicates], observations[replicates]
            )
