"""Maps whitened coordinates to the effects of crossed groups, which the kernel treats as additional coefficients.

Each effect is one vector over all levels of its group. Every element is a one-dimensional Gaussian node, whose
site is the sum of its observations' sites, conditional on the coefficients and on the preceding vectors.
"""

from __future__ import annotations  # so that `help` does not evaluate the TYPE_CHECKING imports

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.compiled.replay import TapeState
from longwise.compiled.tape import TracedVector
from longwise.design import Design
from longwise.inference.density.coordinates import CoordinateAllocator
from longwise.inference.density.standardization import StandardizedDesign
from longwise.model.structure import Group

if TYPE_CHECKING:
    from scipy.sparse import csr_array

PredictorKey = tuple[int, int]  # a response index and a predictor index


@dataclass(frozen=True, eq=False)
class _CrossedEffectVector:
    """One effect b at every level. Its site's gradient is scale * (h - w b - coupling @ predecessors)."""

    latents: TracedVector
    value: TracedVector
    w: TracedVector
    h: TracedVector
    columns: dict[PredictorKey, csr_array]  # the loadings in each predictor: (observations, levels)
    weight_slice: slice  # the coupling's entries among the tape's linear weights
    rows: IntArray
    predecessor_indices: IntArray  # each entry's index among the coefficients and the preceding vectors


class CrossedEffects:
    def __init__(
        self,
        design: Design,
        groups: Sequence[Group],
        standardized_design: StandardizedDesign,
        coefficients: TracedVector,
    ) -> None:
        from scipy.sparse import csr_array

        self._design, self._standardized_design = design, standardized_design
        self._vectors: list[_CrossedEffectVector] = []
        # the tape indices of the coefficients, and then of each vector
        self._tape_indices = coefficients.tape_indices
        self._columns: dict[PredictorKey, csr_array] = {}  # Their columns in each predictor's design matrix.
        self.offsets: dict[PredictorKey, FloatArray] = {}
        for response_index, response in enumerate(design.responses):
            for predictor_index, predictor in enumerate(response.predictors):
                if any(group.name in predictor.loadings for group in groups):
                    matrix, coefficient_indices, self.offsets[response_index, predictor_index] = (
                        standardized_design.compute_fixed_columns(response_index, predictor_index)
                    )
                    self._columns[response_index, predictor_index] = csr_array(
                        matrix
                    ) @ _build_indicator_matrix(
                        coefficient_indices, coefficients.size, np.ones(len(coefficient_indices))
                    )

    @property
    def vector_count(self) -> int:
        return len(self._vectors)

    def trace_effects(
        self, coordinates: CoordinateAllocator, group: Group, factor: np.ndarray, site_scales: Sequence[Any]
    ) -> list[TracedVector]:
        """Return the group's standardised effects b = factor @ e.

        `factor` is upper triangular, so the effects are traced from last to first.
        """
        effect_count = len(group.effects)
        e: list[Any] = [0.0] * effect_count
        values: list[Any] = [None] * effect_count
        for a in reversed(range(effect_count)):
            columns = self._build_effect_columns(group, a)
            response_index, predictor_index = next(iter(columns), (0, 1))
            scale, sd = 1.0 if predictor_index else site_scales[response_index], factor[a, a]
            mean = sum(factor[a, j] * e[j] for j in range(a + 1, effect_count))
            tape, level_count = coordinates.tape, len(group.labels)
            latents = coordinates.allocate(group.name, level_count)
            w = tape.allocate_vector(level_count)
            h = tape.allocate_vector(level_count)
            rows, predecessor_indices = self._find_coupling_pattern(columns)
            weight_slice = slice(tape.entry_count, tape.entry_count + len(rows))
            coupling_term = tape.record_linear_map(
                level_count, rows, self._tape_indices[predecessor_indices], np.zeros(len(rows))
            )
            shrinkage = 1 / np.sqrt(1 + sd * sd * scale * w)
            e[a] = shrinkage * (shrinkage * (sd * scale) * (h - coupling_term - w * mean) + latents)
            coordinates.add_log_prior(np.log(shrinkage) - 0.5 * e[a] * e[a])
            values[a] = mean + sd * e[a]
            self._append_vector(
                _CrossedEffectVector(
                    latents, values[a], w, h, columns, weight_slice, rows, predecessor_indices
                )
            )
        return values

    def _build_effect_columns(self, group: Group, effect_index: int) -> dict[PredictorKey, csr_array]:
        columns = {}
        for response_index, predictor_index in self._columns:
            response = self._design.responses[response_index]
            loading = self._standardized_design.compute_loadings(response_index, predictor_index, group.name)
            if loading.size and loading[:, effect_index].any():
                levels = group.level[response.table][response.records]
                columns[response_index, predictor_index] = _build_indicator_matrix(
                    levels, len(group.labels), loading[:, effect_index]
                )
        return columns

    def _find_coupling_pattern(self, columns: Mapping[PredictorKey, csr_array]) -> tuple[IntArray, IntArray]:
        """Return the (level, predecessor) pairs that share at least one observation."""
        overlaps = [
            abs(effect_columns).T @ abs(self._columns[key]) for key, effect_columns in columns.items()
        ]
        return sum(overlaps[1:], overlaps[0]).nonzero() if overlaps else (np.empty(0, int), np.empty(0, int))

    def _append_vector(self, vector: _CrossedEffectVector) -> None:
        from scipy.sparse import csr_array, hstack

        self._vectors.append(vector)
        self._tape_indices = np.append(self._tape_indices, vector.value.tape_indices)
        for key, previous_columns in self._columns.items():
            new_columns = vector.columns.get(key, csr_array((previous_columns.shape[0], vector.value.size)))
            self._columns[key] = hstack([previous_columns, new_columns], format="csr")

    def compute_predictor(self, key: PredictorKey, means: FloatArray) -> FloatArray:
        """Return the coefficients' and the crossed effects' part of a predictor, at the monitored values `means`."""
        return self.offsets[key] + self._columns[key] @ means[: len(self._tape_indices)]

    def get_monitored_indices(self) -> IntArray:
        """Return the tape indices whose means `fit_sites` needs, and whose variances `update_deflation` needs."""
        return np.concatenate(
            [self._tape_indices, *(vector.latents.tape_indices for vector in self._vectors)]
        )

    def update_deflation(self, deflation: FloatArray, variances: FloatArray) -> FloatArray:
        """Return each vector's factor on its site precisions, divided by the mean variance of its whitened latents.

        Later vectors absorb part of the observations' information, which makes that variance exceed 1.
        """
        ends = np.cumsum([vector.latents.size for vector in self._vectors])
        variances_by_vector = np.split(variances[len(self._tape_indices) :], ends[:-1])
        return np.minimum(
            deflation
            / np.clip([latent_variances.mean() for latent_variances in variances_by_vector], 0.5, 10),
            1,
        )

    def fit_sites(
        self,
        tape_state: TapeState,
        weights: Mapping[PredictorKey, FloatArray],
        gradients: Mapping[PredictorKey, FloatArray],
        means: FloatArray,
        deflation: FloatArray,
    ) -> None:
        """Write each vector's w, h and coupling to `tape_state`.

        `weights` holds each observation's site precision, and `gradients` its site's gradient when the
        monitored values equal `means`.
        """
        first_index = len(self._tape_indices) - sum(vector.value.size for vector in self._vectors)
        for vector, deflation_factor in zip(self._vectors, deflation, strict=True):
            level_count = vector.value.size
            w, h, coupling = np.zeros(level_count), np.zeros(level_count), np.zeros(len(vector.rows))
            for key, effect_columns in vector.columns.items():
                weighted = effect_columns.T * (deflation_factor * weights[key])
                w += (weighted @ effect_columns).diagonal()
                h += effect_columns.T @ gradients[key]
                if len(coupling):
                    coupling += (weighted @ self._columns[key]).tocsr()[
                        vector.rows, vector.predecessor_indices
                    ]
            h += w * means[first_index : first_index + level_count] + np.bincount(
                vector.rows, coupling * means[vector.predecessor_indices], level_count
            )
            tape_state.get_array("values")[vector.w.tape_indices] = w
            tape_state.get_array("values")[vector.h.tape_indices] = h
            tape_state.get_array("weights")[vector.weight_slice] = coupling
            first_index += level_count


def _build_indicator_matrix(column_indices: IntArray, column_count: int, values: FloatArray) -> csr_array:
    """Return the sparse matrix whose row i has the single entry `values[i]` in column `column_indices[i]`."""
    from scipy.sparse import csr_array

    return csr_array(
        (values, column_indices, np.arange(len(column_indices) + 1)),
        shape=(len(column_indices), column_count),
    )
