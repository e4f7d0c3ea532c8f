"""Gaussian sites: approximations h eta - w eta^2 / 2 to the log likelihood. They affect only the speed of mixing.

They are initialised from the data. After each warm-up window, each site is refitted by regressing its log
likelihood's gradient on eta over that window. This needs no second derivative, and includes totals and
zero-truncation constraints.
"""

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.simd import LANE_COUNT
from longwise.design import Design
from longwise.families.base import get_weights
from longwise.inference.density.layout.batch_plans import ObservationBatchPlan
from longwise.inference.density.layout.observations import (
    ObservationBatchLayout,
    compute_likelihood_outcomes,
    gather_observations,
)
from longwise.model.structure import Response

# Ridge penalty towards the previous site precision w. The update is ill-conditioned when Var(eta) over the
# adaptation window is near 0, so SITE_DAMPING / (1 + w) is added to that variance.
SITE_DAMPING = 0.02


class RunningMoments:
    """Running elementwise moments of two arrays x and y. x is centred on its first sample, for accuracy."""

    def __init__(self) -> None:
        self.count = 0
        self.sums = np.empty((5, 0))

    def add_sample(self, x: FloatArray, y: FloatArray) -> None:
        if not self.count:
            self.sums = np.zeros((5, len(x)))
            self.sums[0] = x
        origin, x_sum, y_sum, squares, products = self.sums
        deviation = x - origin
        x_sum += deviation
        y_sum += y
        squares += deviation * deviation
        products += deviation * y
        self.count += 1

    def compute_moments(self) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """Return the mean of x, the mean of y, the variance of x, and the covariance of x and y."""
        x, y, squares, products = self.sums[1:] / self.count
        return self.sums[0] + x, y, squares - x * x, products - x * y


class BatchSites:
    """One batch's sites in one chain's memory. Arrays are (items, predictors) or (items, unit types, predictors)."""

    def __init__(self, batch: ObservationBatchLayout, memory: FloatArray) -> None:
        struct, plan, item_slot = batch.struct, batch.plan, batch.allocation.item_slot
        self.batch, self._memory = batch, memory
        first_indices = (
            struct.site_offset + item_slot // LANE_COUNT * struct.site_size
        ) * LANE_COUNT + item_slot % LANE_COUNT
        self._indices = np.add.outer(first_indices, np.arange(struct.site_size) * LANE_COUNT)
        self._shape = len(item_slot), plan.type_count, plan.predictor_count
        self.slot_count = int(np.prod(self._shape))

    def read_sites(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return w, h, and each unit type's proportion of the summed rate."""
        predictor_count, values = self._shape[2], self._memory[self._indices]
        proportions = (
            values[:, 2 * predictor_count : -predictor_count].reshape(self._shape)
            if self._shape[1] > 1
            else np.ones(self._shape)
        )
        return values[:, :predictor_count], values[:, predictor_count : 2 * predictor_count], proportions

    def _write_sites(self, w: FloatArray, h: FloatArray, log_rates: FloatArray) -> None:
        columns = [w, h]
        if self._shape[1] > 1:
            proportions = np.exp(log_rates - _compute_log_summed_rate(log_rates)[:, None])
            # The linearised log-sum-exp is exact at these proportions if its constant term is their entropy.
            entropy = -(proportions * np.log(np.where(proportions > 0, proportions, 1))).sum(axis=1)
            columns += [proportions.reshape(len(w), -1), entropy]
        self._memory[self._indices] = np.hstack(columns)

    def initialize_sites(self, design: Design) -> None:
        plan = self.batch.plan
        latent_counts = _split_remainders_evenly(design, plan).reshape(self._shape)
        w, h = np.zeros((2, self._shape[0], self._shape[2]))
        observation_indices = np.stack(
            [source.observation_indices for source in plan.sources], axis=1
        ).reshape(self._shape)
        for slot_index, source in enumerate(plan.sources):
            k = slot_index % plan.predictor_count
            response = design.responses[source.response_index]
            y = gather_observations(
                compute_likelihood_outcomes(response), source.observation_indices, np.nan
            ) + latent_counts[:, :, k].sum(axis=1)
            is_observed = ~np.isnan(y)
            data = {
                key: values[source.observation_indices[is_observed]] for key, values in response.data.items()
            }
            weight, centre = response.family.initialize_sites(y[is_observed], data)[source.predictor_index]
            weight = weight * get_weights(y[is_observed], data)
            w[is_observed, k], h[is_observed, k] = weight, weight * centre
        self._write_sites(
            w, h, np.where(observation_indices >= 0, np.log(np.maximum(plan.sizes, 1))[:, :, None], -1e4)
        )

    def merge_unit_types(
        self, eta: FloatArray, gradient: FloatArray, parameters: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the flattened regressors and responses of the site update.

        The regressors are the log-sum-exp of `eta` over the unit types, and the responses are the summed
        `gradient` divided by the sites' scales. With several unit types, each type's `eta` and `gradient`
        follow.
        """
        eta = eta.reshape(self._shape)
        scales = parameters[self.batch.struct.get_array("site_scale_indices")[: self._shape[2]]]
        merged_gradient = (gradient.reshape(self._shape).sum(axis=1) / scales).ravel()
        if self._shape[1] == 1:
            return eta.ravel(), merged_gradient
        return np.append(_compute_log_summed_rate(eta), eta), np.append(merged_gradient, gradient)

    @property
    def merged_count(self) -> int:
        return self._shape[0] * self._shape[2] + (self.slot_count if self._shape[1] > 1 else 0)

    def update_sites(self, design: Design, *moments: FloatArray) -> FloatArray:
        """Refit the sites to the `moments` of the outputs of `merge_unit_types`, and return the mean merged eta."""
        previous_w, previous_h, _ = self.read_sites()
        eta, gradient, variance, covariance = (
            moment[: previous_w.size].reshape(previous_w.shape) for moment in moments
        )
        damping = SITE_DAMPING / (1 + previous_w)
        w = np.maximum((damping * previous_w - covariance) / (damping + variance), 0)
        h = gradient + w * eta
        conjugate_slots = [
            is_conjugate(design.responses[source.response_index]) for source in self.batch.plan.sources
        ]
        is_unchanged = np.array(conjugate_slots[: self._shape[2]]) | ~np.isfinite(h)
        log_rates = moments[0][-self.slot_count :].reshape(self._shape)
        self._write_sites(
            np.where(is_unchanged, previous_w, w), np.where(is_unchanged, previous_h, h), log_rates
        )
        return eta


def is_conjugate(response: Response) -> bool:
    return response.family.is_conjugate


def _compute_log_summed_rate(eta: FloatArray) -> FloatArray:
    return np.logaddexp.reduce(eta, axis=1)


def _split_remainders_evenly(design: Design, plan: ObservationBatchPlan) -> FloatArray:
    """Return each latent count, (items, slots), under an even split of its remainder among the units."""
    unit_counts = np.zeros(len(design.remainders) + 1)
    for response in design.responses:
        np.add.at(unit_counts, response.remainder, design.records[response.table].size[response.records])
    count_per_unit = np.append(design.remainders, 0.0) / np.maximum(unit_counts, 1)
    columns = [
        gather_observations(
            count_per_unit[design.responses[source.response_index].remainder], source.observation_indices
        )
        * plan.sizes[:, slot_index // plan.predictor_count]
        for slot_index, source in enumerate(plan.sources)
    ]
    return np.stack(columns, axis=1)
