"""The Kalman smoother of a latent process, some of whose effects are known exactly at every state."""

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.model.processes.base import list_states_by_rank
from longwise.model.structure import Group


def compute_smoothed_means(
    group: Group,
    stationary: FloatArray,
    transition: FloatArray,
    known_indices: IntArray,
    known_values: FloatArray,
) -> FloatArray:
    """Return E(states | the effects at `known_indices`), as (draws, states, effects).

    `known_values` is (draws, states, known effects). With the predicted mean a and covariance P of each state,
    the result is a + P r, where r follows the backward recursion of Durbin and Koopman (2012, section 4.4).
    """
    gaps, gap_index = np.unique(group.gap, return_inverse=True)
    powers = group.process.compute_transition(transition[:, None], gaps)
    innovations = group.process.compute_innovation_covariance(stationary[:, None], transition[:, None], gaps)
    mean = np.zeros((*known_values.shape[:2], len(group.effects)))
    covariance, steps = np.zeros((*mean.shape, mean.shape[-1])), []
    for states in list_states_by_rank(group.gap):
        power = powers[:, gap_index[states]]  # 0 at the start of a series
        predicted = np.matvec(power, mean[:, states - 1])
        predicted_covariance = (
            power @ covariance[:, states - 1] @ power.mT + innovations[:, gap_index[states]]
        )
        known_rows = predicted_covariance[..., known_indices, :]
        precision = np.linalg.inv(known_rows[..., known_indices])
        weighted_error = np.matvec(precision, known_values[:, states] - predicted[..., known_indices])
        gain = precision @ known_rows
        mean[:, states] = predicted + np.vecmat(weighted_error, known_rows)
        covariance[:, states] = predicted_covariance - known_rows.mT @ gain
        steps.append((states, predicted, predicted_covariance, weighted_error, gain))
    carried = np.zeros_like(mean)  # A' r of each state's successor
    for states, predicted, predicted_covariance, weighted_error, gain in reversed(steps):
        r = carried[:, states]
        r[..., known_indices] += weighted_error - np.matvec(gain, r)
        mean[:, states] = predicted + np.matvec(predicted_covariance, r)
        carried[:, states - 1] = np.vecmat(r, powers[:, gap_index[states]])
    return mean
