"""The design matrices of the standardised coefficients and effects, which are the kernel's parameters."""

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.inference.density.stacking import iterate_members
from longwise.priors.structure import Priors


class StandardizedDesign:
    def __init__(self, design: Design, priors: Priors) -> None:
        self._design, self._priors = design, priors
        self.bases: dict[str, FloatArray] = {}
        for name, group in design.groups.items():
            self.bases[name] = np.eye(len(group.effects))
            # The group of a residual structure has no prior of its own, and is not standardised.
            for member, effects in iterate_members(group):
                for block in priors.groups[member.name].blocks if member.name in priors.groups else ():
                    self.bases[name][effects, effects][np.ix_(block.effects, block.effects)] = block.basis

    def compute_fixed_columns(
        self, response_index: int, predictor_index: int
    ) -> tuple[FloatArray, IntArray, FloatArray]:
        """Return a predictor's design matrix, the standardised coefficient of each column, and the offset."""
        predictor = self._design.responses[response_index].predictors[predictor_index]
        basis_rows = self._priors.basis[predictor.coefficients]
        coefficient_indices = np.flatnonzero(basis_rows.any(axis=0))
        offset = predictor.offset + predictor.matrix @ self._priors.shift[predictor.coefficients]
        return predictor.matrix @ basis_rows[:, coefficient_indices], coefficient_indices, offset

    def compute_loadings(self, response_index: int, predictor_index: int, group_name: str) -> FloatArray:
        """Return a predictor's (observations, effects) loadings on a group, with no columns if it lacks the group."""
        predictor = self._design.responses[response_index].predictors[predictor_index]
        if group_name not in predictor.loadings:
            return np.empty((len(predictor.offset), 0))
        loading = predictor.loadings[group_name]
        return loading.matrix @ self.bases[group_name][loading.effects]
