"""The Ornstein-Uhlenbeck process. Its process noise is the diffusion matrix, -L_ab (log A_aa + log A_bb)."""

import numpy as np

from longwise.arrays import FloatArray
from longwise.model.processes.base import TransitionPrior
from longwise.model.processes.diagonal import DiagonalProcess, multiply_autocorrelations

_MIN_GAP = 1e-3  # 0.5 over this gap is 1e-301 per unit of time


class CAR1Process(DiagonalProcess):
    name = "car1"
    description = "continuous-time first-order autoregressive process"
    is_discrete = False
    bounds = (0.0, 1.0)
    stability_requirement = "must lie between 0 and 1"
    has_data_dependent_prior = True

    def get_default_prior(
        self, row: int, column: int, scales: FloatArray, median_gap: float
    ) -> TransitionPrior:
        """Return the prior under which the autocorrelation over `median_gap` is uniform."""
        gap = float(f"{median_gap:.3g}")
        if gap < _MIN_GAP:
            raise ValueError(
                "an autocorrelation per unit of time would round to 0. Give the times in a smaller unit, such as "
                "days in place of years"
            )
        return TransitionPrior(f"beta(a={gap!r}, b=1)", f"; uniform over the median gap, {gap:g}")

    def compute_noise_ratio(self, transition: FloatArray) -> FloatArray:
        return -np.log(multiply_autocorrelations(transition))
