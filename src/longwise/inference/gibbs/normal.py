"""Cowles's hierarchical normal linear model, as sums of squares for each level of its one group."""

import numpy as np
from scipy import sparse

from longwise.arrays import FloatArray
from longwise.design import Design
from longwise.inference.gibbs.blocks import EffectBlock, initialize_coefficients
from longwise.inference.gibbs.model import GibbsModel, GibbsState
from longwise.inference.gibbs.normal_sweep import GibbsNormal, sweep_normal
from longwise.model.structure import Response
from longwise.priors.distributions import Fixed
from longwise.priors.structure import BlockPrior, Priors, ScalarPrior


def _build_residual_block(response: Response, priors: tuple[ScalarPrior | None, ...]) -> EffectBlock:
    """Build the residual variance's block. Known sds become row weights, with a residual sd fixed at 1."""
    sd = (priors[0] if priors else None) or ScalarPrior(Fixed(1.0))
    scale = response.family.estimate_location_and_scale(response.y, response.data)[1]
    gap = np.full(np.count_nonzero(~np.isnan(response.y)), np.inf)
    return EffectBlock("residual", BlockPrior((0,), np.array([[scale]]), sds=(sd,)), gap)


class NormalModel(GibbsModel):
    run_sweeps = sweep_normal

    def __init__(self, design: Design, priors: Priors) -> None:
        super().__init__(design, priors)
        self._residual_blocks = list(
            map(_build_residual_block, design.responses, priors.family_parameters, strict=False)
        )
        self._level_count = self.blocks[0].level_count if self.blocks else 0
        self._size = sum(block.size for block in self.blocks)
        observations = self.observations
        scales = np.array([residual_block.basis.item() for residual_block in self._residual_blocks])
        weight = 1 / (observations.get_data_column("known_sd", 1.0) * scales[observations.response_index])
        for block in self.blocks:
            block.loadings.data *= weight[block.loadings.indices]
        self._w = (
            np.column_stack([observations.matrix.toarray(), observations.y - observations.offset])
            * weight[:, None]
        )
        self._cross_products = self._compute_cross_products()

    def _compute_cross_products(self) -> dict[str, FloatArray]:
        level_count = self._level_count
        size = self._size
        response_count = len(self._residual_blocks)
        column_count = self._w.shape[1]
        ww = np.zeros((response_count, column_count, column_count))
        zz = np.zeros((level_count, response_count, size, size))
        wz = np.zeros((level_count, response_count, column_count, size))
        for response_index in range(response_count):
            is_selected = self.observations.response_index == response_index
            ww[response_index] = self._w[is_selected].T @ self._w[is_selected]
            if self.blocks:
                z = sparse.hstack([block.loadings for block in self.blocks], format="csr")[is_selected]
                wz[:, response_index] = (
                    (z.T @ self._w[is_selected]).reshape(size, level_count, column_count).transpose(1, 2, 0)
                )
                cross_products = (z.T @ z).tocoo()
                zz[
                    cross_products.row % level_count,
                    response_index,
                    cross_products.row // level_count,
                    cross_products.col // level_count,
                ] = cross_products.data
        return {"ww": ww, "zz": zz, "wz": wz}

    def initialize_state(self, rng: np.random.Generator) -> GibbsState:
        coefficients = initialize_coefficients(self.space, rng)
        blocks = [block.initialize_state(rng) for block in self.blocks]
        residual_blocks = [block.initialize_state(rng) for block in self._residual_blocks]
        model_struct = GibbsNormal(
            coefficients=coefficients,
            block_count=len(blocks),
            blocks=blocks,
            level_count=self._level_count,
            size=self._size,
            response_count=len(residual_blocks),
            residual_blocks=residual_blocks,
            observation_count=len(self.observations),
            response_index=self.observations.response_index,
            w=self._w,
            residuals=np.zeros(len(self.observations)),
            cholesky_factors=np.zeros((self._level_count, self._size, self._size)),
            whitened=np.zeros((self._level_count, self._w.shape[1], self._size)),
            **self._cross_products,
        )
        return GibbsState(model_struct, coefficients, blocks, residual_blocks)

    def get_family_values(self, state: GibbsState) -> tuple[FloatArray, ...]:
        return tuple(
            np.sqrt(residual_block.compute_covariance(struct)[0])
            for residual_block, struct in zip(self._residual_blocks, state.residual_blocks, strict=True)
        )
