"""The Gaussian sites of an event's cumulative hazards, in each interval's mean log hazard eta.

A cumulative hazard is proportional to exp(eta), so its term's curvature follows from its gradient.
"""

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.simd import LANE_COUNT
from longwise.inference.density.layout.hazards import HazardLayout

_INITIAL_PSEUDO_COUNT = 0.3  # as for a Poisson count


class HazardSites:
    """One event's sites in one chain's memory."""

    def __init__(self, layout: HazardLayout, memory: FloatArray) -> None:
        self._event, self._memory = layout.event, memory
        self.indices = locate_hazard_sites(layout)
        count, is_censored = self._event.count, self._event.is_interval_censored
        cumulative_hazard = count + _INITIAL_PSEUDO_COUNT
        self.update_sites(
            np.log(cumulative_hazard / (self._event.stop - self._event.start)),
            np.where(is_censored, cumulative_hazard / np.expm1(cumulative_hazard), -cumulative_hazard),
        )

    def update_sites(self, eta: FloatArray, gradient: FloatArray) -> None:
        """Expand each term about the mean `eta`, where its mean gradient is `gradient`."""
        w = np.maximum(np.where(self._event.is_interval_censored, gradient * (1 - gradient), -gradient), 0)
        sites = np.column_stack([w, gradient + w * eta])
        is_finite = np.isfinite(sites).all(axis=1)
        self._memory[self.indices[is_finite]] = sites[is_finite]


def locate_hazard_sites(layout: HazardLayout) -> np.ndarray:
    """Return the indices of each interval's w and h in the sites' memory: (intervals, 2)."""
    block, lane = np.divmod(layout.allocation.item_slot, LANE_COUNT)
    return (layout.struct.site_offset + 2 * block[:, None] + np.arange(2)) * LANE_COUNT + lane[:, None]
