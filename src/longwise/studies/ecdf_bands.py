"""Exact simultaneous confidence bands for the ECDF of uniform ranks (Sailynoja, Buerkner and Vehtari 2022).

At each evaluation point, the count of ranks below it is binomial. A band contains the counts whose tail
probability exceeds a threshold that is common to all points.
"""

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray

_BISECTION_STEPS = 40


class EcdfBands:
    """Bands for `replicate_count` ranks, each an integer from 0 to `bin_count - 1`."""

    def __init__(self, replicate_count: int, bin_count: int) -> None:
        from scipy.stats import binom, poisson

        self.points, counts = np.arange(1, bin_count) / bin_count, np.arange(replicate_count + 1)
        count_distribution = binom(replicate_count, self.points[:, None])
        self._tail_probabilities = np.minimum(
            count_distribution.cdf(counts), count_distribution.sf(counts - 1)
        )
        self._bin_count_pmf = np.trim_zeros(poisson.pmf(counts, replicate_count / bin_count), "b")
        self._total_count_probability = poisson.pmf(replicate_count, replicate_count)

    def count_ranks_below(self, ranks: IntArray) -> IntArray:
        """Return the number of `ranks` below each evaluation point."""
        return np.cumsum(np.bincount(ranks, minlength=len(self.points) + 1))[:-1]

    def compute_p_value(self, ranks: IntArray) -> float:
        """Return the probability that uniform ranks deviate at least as much as `ranks`, at any point."""
        return self._compute_exit_probability(
            self._tail_probabilities
            > self._tail_probabilities[np.arange(len(self.points)), self.count_ranks_below(ranks)].min()
        )

    def compute_limits(self, level: float) -> IntArray:
        """Return the minimum and maximum counts, of shape (2, points). Ranks exit exactly if their p-value <= `level`."""
        lower_threshold, upper_threshold = level / (2 * len(self.points)), 0.5
        for _ in range(_BISECTION_STEPS):
            threshold = np.sqrt(lower_threshold * upper_threshold)
            is_within_level = self._compute_exit_probability(self._tail_probabilities > threshold) <= level
            lower_threshold, upper_threshold = (
                (threshold, upper_threshold) if is_within_level else (lower_threshold, threshold)
            )
        is_inside = self._tail_probabilities > lower_threshold
        min_counts = is_inside.argmax(axis=1)
        return np.array([min_counts, min_counts + is_inside.sum(axis=1) - 1])

    def _compute_exit_probability(self, is_inside: BoolArray) -> float:
        """Return the probability that the ECDF exits the band `is_inside`, of shape (points, counts).

        The bin counts are independent Poisson variables conditioned on their total, so each step is a
        convolution.
        """
        probabilities: FloatArray = np.ones(1)
        first_count = 0  # the count of `probabilities[0]`
        for is_allowed in (*is_inside, np.arange(is_inside.shape[1]) == is_inside.shape[1] - 1):
            convolved = np.convolve(probabilities, self._bin_count_pmf)
            allowed_indices = np.flatnonzero(is_allowed[first_count : first_count + len(convolved)])
            if not len(allowed_indices):
                return 1.0
            probabilities, first_count = convolved[allowed_indices], first_count + allowed_indices[0]
        return max(1 - probabilities[0] / self._total_count_probability, 0.0)
