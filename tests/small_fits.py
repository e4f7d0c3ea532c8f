"""Small simulated data sets and short fits, shared by several test packages."""

import warnings

import numpy as np
import pandas as pd

import longwise
from longwise.api.fitting import load_and_prepare_model


def run_small_fit(model, data, **keys):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", longwise.ConvergenceWarning)
        return longwise.fit(
            model, data, **{"seed": 1, "chains": 2, "draws": 500, "threads": 1, "progress": False, **keys}
        )


def make_visits(subject_count, visit_count):
    rows = pd.DataFrame({"id": np.repeat([f"s{i:03}" for i in range(subject_count)], visit_count)})
    return rows.assign(
        t=np.tile(np.arange(visit_count), subject_count),
        arm=np.where(rows.index // visit_count % 2, "drug", "control"),
    )


def simulate_ar1_counts(subject_count, visit_count, seed):
    """Simulate Poisson counts whose log rate includes an AR(1) process with sd 0.8 and autocorrelation 0.7."""
    rng = np.random.default_rng(seed)
    lags = np.abs(np.subtract.outer(np.arange(visit_count), np.arange(visit_count)))
    states = rng.multivariate_normal(np.zeros(visit_count), 0.64 * 0.7**lags, subject_count)
    rows = make_visits(subject_count, visit_count)
    return rows.assign(y=rng.poisson(np.exp(1 + 0.3 * (rows["arm"] == "drug") + states.ravel())))


def simulate_growth(subject_count, visit_count, seed, slope_sd=0.0):
    rng, rows = np.random.default_rng(seed), make_visits(subject_count, visit_count)
    intercept, slope = np.repeat(rng.normal(size=(2, subject_count)), visit_count, axis=1)
    return rows.assign(
        y=12 + intercept + (0.5 + slope_sd * slope) * rows["t"] + rng.normal(0, 0.7, len(rows))
    )


def prepare_partners_model():
    """A listed partner satisfies A's enrolment rule. B's rule selects only some of the counts in a remainder."""
    rows = pd.DataFrame({"id": ["A", "B"], "n": [3, 3], "total": [7, 2]})
    listed = pd.DataFrame(
        {"id": ["A", "B", "B"], "partner": [1, 1, 2], "main": [0, 1, 1], "acts": [2, 0, None]}
    )
    model = {
        "units": {"partner": {"within": "id", "counts": "n", "unlisted": {"main": 0}}},
        "outcome": {
            "formula": "acts ~ main + (1 | id) + (1 | partner)",
            "family": "poisson",
            "per": "partner",
            "total": "total",
        },
        "enrolled": {"at_least_one": "acts", "where": "main == 0"},
    }
    return load_and_prepare_model(model, rows, {"partner": listed})
