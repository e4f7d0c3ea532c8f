"""Indexing and evaluation of linear predictors.

An *entry* is one row or one unit, so an observation of unlisted units has several entries.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray, expand_segments
from longwise.errors import ModelError
from longwise.model.parameters import ParameterValues
from longwise.model.structure import Group, ModelStructure, Predictor, Response


class EntryIndices(NamedTuple):
    observation_index: IntArray  # index into the response's observations
    record_index: IntArray
    index_in_record: IntArray  # index among the units that the record represents
    unit_index: IntArray  # index among all the table's units (or rows), in record order

    def get_levels(self, group: Group, table: str) -> IntArray:
        """Return each entry's level index in `group`. `table` is the response's table."""
        first_level = group.level[table][self.record_index]
        return first_level + self.index_in_record if group.kind == "units" else first_level


def index_entries(
    structure: ModelStructure, response: Response, is_included: BoolArray | bool = True
) -> EntryIndices:
    """Return the entries of the observations in the mask `is_included`."""
    record_sizes = structure.records[response.table].size
    observation_index, index_in_record = expand_segments(record_sizes[response.records] * is_included)
    record_index = response.records[observation_index]
    return EntryIndices(
        observation_index,
        record_index,
        index_in_record,
        (np.cumsum(record_sizes) - record_sizes)[record_index] + index_in_record,
    )


def select_predictor_rows(predictor: Predictor, rows: IntArray | BoolArray | slice) -> Predictor:
    loadings = {
        name: replace(loading, matrix=loading.matrix[rows]) for name, loading in predictor.loadings.items()
    }
    return replace(
        predictor,
        imputed_terms=tuple(term.select_rows(rows) for term in predictor.imputed_terms),
        matrix=predictor.matrix[rows],
        offset=predictor.offset[rows],
        loadings=loadings,
    )


def compute_fixed_predictor(
    predictor: Predictor, coefficients: FloatArray, imputed: FloatArray | None = None
) -> FloatArray:
    """Return X beta + offset as (..., observations). `coefficients` is (..., all the model's coefficients).

    `imputed` is `ParameterValues.imputed`, which is required if X has missing values under `mi()`.
    """
    eta = coefficients[..., predictor.coefficients] @ predictor.matrix.T + predictor.offset
    return sum((term.evaluate(coefficients, imputed) for term in predictor.imputed_terms), eta)


def compute_linear_predictors(
    structure: ModelStructure, values: ParameterValues, effects: Mapping[str, FloatArray]
) -> list[tuple[FloatArray, ...]]:
    """Return an array of shape (..., entries) for each predictor of each response.

    `effects` holds (..., levels, effects) by group name. A group that is absent from it contributes 0.
    """
    if values.imputation_index is not None:  # `structure` holds the covariates of one imputation only.
        raise ModelError("This calculation does not support a fit to stacked multiple imputations.")
    predictors = []
    for response in structure.responses:
        entries = index_entries(structure, response)
        predictors.append(
            tuple(
                _evaluate_predictor(structure, response.table, predictor, entries, values, effects)
                for predictor in response.predictors
            )
        )
    return predictors


def _evaluate_predictor(
    structure: ModelStructure,
    table: str,
    predictor: Predictor,
    entries: EntryIndices,
    values: ParameterValues,
    effects: Mapping[str, FloatArray],
) -> FloatArray:
    # Unlike advanced indexing, `take` returns arrays in which each draw's entries are contiguous.
    eta = compute_fixed_predictor(predictor, values.coefficients, values.imputed).take(
        entries.observation_index, axis=-1
    )
    for name, loading in predictor.loadings.items():
        if name in effects:
            *draw_shape, level_count, effect_count = effects[name].shape
            level_index = entries.get_levels(structure.groups[name], table)
            entry_effects = (
                effects[name]
                .reshape(*draw_shape, level_count * effect_count)
                .take(level_index[:, None] * effect_count + loading.effects, axis=-1)
            )
            eta = eta + np.einsum("...ne,ne->...n", entry_effects, loading.matrix[entries.observation_index])
    return eta
