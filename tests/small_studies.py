"""Small simulated data sets that fit quickly, and assertions within Monte Carlo error."""

import warnings

import numpy as np
import pandas as pd

import longwise
from longwise.posterior.summary import LABEL_COLUMNS

# A correct sampler exceeds this many standard errors about once in 150,000 comparisons.
MAX_STANDARD_ERRORS = 4.5

COUNTS_MODEL = """\
data = "visits.csv"

[[outcome]]
formula = "count ~ t + arm + (1 | id)"
family = "poisson"
"""


def simulate_growth_data(subject_count=30, visit_count=4, seed=0):
    rng, row_count = np.random.default_rng(seed), subject_count * visit_count
    subject_index, times = (
        np.repeat(np.arange(subject_count), visit_count),
        np.tile(np.arange(visit_count), subject_count),
    )
    subject_effects, covariate = rng.normal(size=subject_count)[subject_index], rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "id": [f"s{index:03}" for index in subject_index],
            "arm": np.where(subject_index % 2, "drug", "control"),
            "t": times,
            "x": covariate.round(3),
            "y": (10 + 2 * subject_effects + 0.5 * times + covariate + rng.normal(size=row_count)).round(3),
            "count": rng.poisson(np.exp(1 + 0.7 * subject_effects + 0.1 * times)),
        }
    )


def write_study(directory, model=COUNTS_MODEL, data=None):
    (simulate_growth_data() if data is None else data).to_csv(directory / "visits.csv", index=False)
    (directory / "model.toml").write_text(model, encoding="utf-8")
    return directory / "model.toml"


def run_short_fit(model, data=None, **keys):
    """Fit with a fixed number of draws, which may be too few to converge."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", longwise.ConvergenceWarning)
        defaults = {"seed": 1, "chains": 2, "draws": 50, "threads": 1, "progress": False, "report": False}
        return longwise.fit(model, data, **(defaults | keys))


def assert_means(draws, expected):
    """Compare the means of `draws`, of shape (chains, draws, quantities), with `expected`.

    The MCSE must also be below a tenth of the sd, so that the comparison has power.
    """
    from longwise.inference.diagnostics import compute_diagnostics

    mcse = compute_diagnostics(draws).mcse
    assert (mcse < 0.1 * draws.std(axis=(0, 1))).all()
    assert (np.abs(draws.mean(axis=(0, 1)) - expected) / mcse).max() < MAX_STANDARD_ERRORS


def assert_same_posterior(first, second, factor=1.0):
    """Compare two summaries with the same rows. `factor` converts the units of `second` to those of `first`."""
    assert first[LABEL_COLUMNS].equals(second[LABEL_COLUMNS])
    mcse = np.hypot(first["mcse"], factor * second["mcse"])
    assert (mcse < 0.15 * first["sd"]).all()
    assert (np.abs(first["mean"] - factor * second["mean"]) / mcse).max() < MAX_STANDARD_ERRORS
