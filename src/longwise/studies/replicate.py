"""Fits one replicate of a study, and extracts its estimates and diagnostics."""

from dataclasses import replace
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.inference.chains import make_chains
from longwise.inference.run import sample_posterior
from longwise.inference.settings import Settings
from longwise.posterior.result import Posterior, PreparedModel
from longwise.posterior.summary import compute_estimates

ESTIMATE_COLUMNS = ["mean", "sd", "lower", "median", "upper"]


def compile_sampler(prepared_model: PreparedModel) -> None:
    """Run one warm-up step and one draw, which stores the machine code for this model in the cache."""
    with np.errstate(all="ignore"):
        (chain,) = make_chains(
            prepared_model.design, prepared_model.priors, Settings(), [np.random.default_rng(0)]
        )
        chain.run_warm_up_step()
        chain.draw_samples(1)


def fit_replicate(prepared_model: PreparedModel, settings: Settings, rng: np.random.Generator) -> Posterior:
    """Fit with the usual convergence criteria, on one thread and without storing the latent effects."""
    replicate_settings = replace(settings, seed=int(rng.integers(2**63)), threads=1)
    return Posterior(
        prepared_model,
        sample_posterior(
            prepared_model.design, prepared_model.priors, replicate_settings, store_effects=False
        ),
        {},
    )


def get_diagnostics(posterior: Posterior) -> dict[str, Any]:
    samples = posterior.samples
    return {
        "converged": posterior.converged,
        "draws": samples.values[..., 0].size,
        "divergences": samples.divergence_count,
        "r_hat": float(samples.diagnostics.r_hat.max()),
    }


def summarize_estimand(draws: FloatArray) -> dict[str, float]:
    """Return the `ESTIMATE_COLUMNS` of one estimand's `draws`, of shape (chains, draws)."""
    return {name: column.item() for name, column in compute_estimates(draws[..., None]).items()}
