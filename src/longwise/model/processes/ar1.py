"""The first-order autoregressive process in discrete time. Its process noise is one step's innovation covariance."""

from longwise.arrays import FloatArray
from longwise.model.processes.base import TransitionPrior
from longwise.model.processes.diagonal import DiagonalProcess, multiply_autocorrelations


class AR1Process(DiagonalProcess):
    name = "ar1"
    description = "first-order autoregressive process"
    is_discrete = True
    bounds = (-1.0, 1.0)
    stability_requirement = "must lie between -1 and 1"
    has_data_dependent_prior = False

    def get_default_prior(
        self, row: int, column: int, scales: FloatArray, median_gap: float
    ) -> TransitionPrior:
        return TransitionPrior("uniform(lower=-1, upper=1)")

    def compute_noise_ratio(self, transition: FloatArray) -> FloatArray:
        return 1 - multiply_autocorrelations(transition)
