"""The first-order vector autoregressive process, x_t = A x_(t-1) + N(0, Sigma), with a full matrix A.

A_ab is the coefficient of effect a now on effect b one step earlier. The process noise is Sigma, and the
stationary covariance solves the discrete Lyapunov equation L = A L A' + Sigma.
"""

import math
from collections.abc import Sequence

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.model.processes.base import LatentProcess, TransitionPrior

_MAX_PRIOR_SD = 0.5


class VAR1Process(LatentProcess):
    name = "var1"
    description = "first-order vector autoregressive process"
    parameter_kind = "transition"
    is_discrete = True
    is_diagonal = False
    bounds = (-math.inf, math.inf)
    stability_requirement = "must form a stable matrix, whose eigenvalues are all below 1 in modulus"
    has_data_dependent_prior = True

    def list_free_elements(self, blocks: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
        return [(row, column) for block in blocks for row in block for column in block]

    def get_default_prior(
        self, row: int, column: int, scales: FloatArray, median_gap: float
    ) -> TransitionPrior:
        """A cross-lag's sd is in outcome scales, and falls with the dimension so that stable matrices stay probable."""
        sd = _MAX_PRIOR_SD
        if row != column:
            sd = min(sd, len(scales) ** -0.5) * scales[row] / scales[column]
        return TransitionPrior(f"normal(mean=0, sd={sd:.3g})")

    def is_stable(self, transition: FloatArray) -> BoolArray:
        return np.abs(np.linalg.eigvals(transition)).max(axis=-1) < 1

    def compute_transition(self, transition: FloatArray, gap: FloatArray | float) -> FloatArray:
        """The power is computed by repeated squaring."""
        gap = np.asarray(gap, float)[..., None, None]
        exponent = np.rint(np.where(np.isinf(gap), 0, gap)).astype(np.int64)
        power = np.isfinite(gap) * np.eye(transition.shape[-1]) + np.zeros_like(transition)
        for bit in range(int(exponent.max(initial=0)).bit_length()):
            power = np.where(exponent >> bit & 1, power @ transition, power)
            transition = transition @ transition
        return power

    def compute_process_noise(self, stationary: FloatArray, transition: FloatArray) -> FloatArray:
        return stationary - transition @ stationary @ transition.mT

    def compute_stationary_covariance(self, process_noise: FloatArray, transition: FloatArray) -> FloatArray:
        """Solve (I - A kron A) vec(L) = vec(Sigma)."""
        length = transition.shape[-1] ** 2
        kronecker = np.einsum("...ac,...bd->...abcd", transition, transition)
        system = np.eye(length) - kronecker.reshape(*transition.shape[:-2], length, length)
        if np.isnan(system).any():  # LAPACK may report such a system as singular.
            return np.full(np.broadcast_shapes(process_noise.shape, transition.shape), np.nan)
        solution = np.linalg.solve(
            system,
            process_noise.reshape(*process_noise.shape[:-2], length, 1),
        )
        stationary = solution.reshape(*solution.shape[:-2], *transition.shape[-2:])
        return (stationary + stationary.mT) / 2
