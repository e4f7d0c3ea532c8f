"""Simulated trials whose dropouts jump to the reference arm."""

import numpy as np
import pandas as pd
from scipy.special import expit

VISITS = np.arange(1, 5)


def simulate_trial(family, subject_count, seed, effect=-1.0):
    """Return one row for each subject and visit. `complete` is `y` before the values after dropout were removed.

    Dropout depends on the previous value, and from then on the linear predictor is that of the placebo arm.
    """
    rng, shape = np.random.default_rng(seed), (subject_count, len(VISITS))
    is_treated, x = np.arange(subject_count)[:, None] % 2, rng.normal(size=(subject_count, 1))
    placebo_eta = 0.5 + 0.1 * VISITS + 0.4 * x + rng.normal(0, 0.7, (subject_count, 1))
    y, is_present = np.empty(shape), np.ones(shape, bool)
    for index, visit in enumerate(VISITS):
        if index:
            dropout_probability = np.where(y[:, index - 1] > 0.5, 0.25, 0.12)
            is_present[:, index] = is_present[:, index - 1] & (
                rng.random(subject_count) > dropout_probability
            )
        eta = placebo_eta[:, index] + effect * (0.4 + 0.15 * visit) * is_treated[:, 0] * is_present[:, index]
        if family == "gaussian":
            y[:, index] = rng.normal(eta, 0.6)
        else:
            y[:, index] = rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(1, expit(eta))
    return pd.DataFrame(
        {
            "id": np.repeat([f"p{index:04}" for index in range(subject_count)], len(VISITS)),
            "visit": np.tile(VISITS, subject_count),
            "arm": np.repeat(np.where(is_treated, "drug", "placebo"), len(VISITS)),
            "x": np.repeat(x, len(VISITS)),
            "y": np.where(is_present, y, np.nan).ravel(),
            "complete": y.ravel(),
        }
    )
