"""A design as sparse matrices over the observations of all responses, with one for each unlisted unit."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.inference.gibbs.priors import CoefficientSpace
from longwise.model.constraints import compute_informative_mask
from longwise.model.predictors import EntryIndices, index_entries
from longwise.model.structure import Group, Response


def _scatter_columns(values: FloatArray, columns: IntArray, column_count: int) -> sparse.csr_array:
    row, column = np.nonzero(values)
    columns = np.broadcast_to(columns, values.shape)
    return sparse.csr_array(
        (values[row, column], (row, columns[row, column])), shape=(len(values), column_count)
    )


class _ExpandedResponse(NamedTuple):
    response: Response
    entries: EntryIndices

    @property
    def observations(self) -> IntArray:
        return self.entries.observation_index


class ObservationMatrices:
    """Omits each missing value that no total or constraint involves, which integrates it out."""

    def __init__(self, design: Design, space: CoefficientSpace) -> None:
        self._responses = responses = [
            _ExpandedResponse(response, index_entries(design, response, compute_informative_mask(response)))
            for response in design.responses
        ]
        self.response_index = np.repeat(
            np.arange(len(responses)), [len(expanded.observations) for expanded in responses]
        )
        self.y = np.concatenate([expanded.response.y[expanded.observations] for expanded in responses])
        self.remainder = np.concatenate(
            [expanded.response.remainder[expanded.observations] for expanded in responses]
        )
        self.constraint_index = np.concatenate(
            [expanded.response.constraint_index[expanded.observations] for expanded in responses]
        )
        matrices, offsets = [], []
        for expanded in responses:
            predictor = expanded.response.predictors[0]
            matrices.append(
                _scatter_columns(predictor.matrix, predictor.coefficients, len(space.shift))[
                    expanded.observations
                ]
            )
            offsets.append(predictor.offset[expanded.observations])
        matrix = sparse.vstack(matrices, format="csr")
        self.offset = np.concatenate(offsets) + matrix @ space.shift
        self.matrix = matrix @ sparse.csr_array(space.basis)

    def __len__(self) -> int:
        return len(self.y)

    def get_data_column(self, key: str, default: float) -> FloatArray:
        """Return the family's data column `key` for all observations, with `default` for responses that lack it."""
        return np.concatenate(
            [
                expanded.response.data.get(key, np.full(len(expanded.response.y), default))[
                    expanded.observations
                ]
                for expanded in self._responses
            ]
        )

    def build_loadings(self, group: Group, effects: tuple[int, ...], basis: FloatArray) -> sparse.csc_array:
        """Return (observations, slots) for a group's standardised `effects`. A slot is effect * level_count +
        level.
        """
        level_count, block_basis = len(group.labels), np.zeros((len(group.effects), len(effects)))
        block_basis[list(effects)] = basis
        matrices, column_count = [], level_count * len(effects)
        for expanded in self._responses:
            if loading := expanded.response.predictors[0].loadings.get(group.name):
                levels = expanded.entries.get_levels(group, expanded.response.table)
                slots = levels[:, None] + level_count * np.arange(len(effects))
                matrices.append(
                    _scatter_columns(
                        loading.matrix[expanded.observations] @ block_basis[loading.effects],
                        slots,
                        column_count,
                    )
                )
            else:
                matrices.append(sparse.csr_array((len(expanded.observations), column_count)))
        return sparse.vstack(matrices, format="csr").tocsc()
