"""The Gibbs samplers share no density code with HMC, so each is a check on the other."""

from functools import cache

import numpy as np
import pytest
from gibbs_models import MODELS

from longwise.inference.diagnostics import compute_diagnostics
from longwise.inference.run import sample_posterior
from longwise.inference.settings import Settings

# Over about 1,500 comparisons, correct samplers exceed this z-score about once in 1,000 runs.
MAX_Z_SCORE = 5


@cache
def sample_model(name, draw_count, **options):
    """Return (chains, draws, quantities) for the free parameters, and for the first level's effects by group."""
    prepared_model = MODELS[name]()
    settings = Settings(seed=1, chains=2, draws=draw_count, threads=1, **options)
    samples = sample_posterior(prepared_model.design, prepared_model.priors, settings)
    assert samples.divergence_count == 0
    return samples.values[..., samples.is_free], {
        name: group_effects[:, :, 0] for name, group_effects in samples.effects.items()
    }


def assert_same_distribution(first, second):
    """Compare the probabilities below three quantiles, whose estimates have finite variance whatever the tails."""
    for quantile in np.quantile(np.concatenate([first, second], axis=1), [0.15, 0.5, 0.85], axis=(0, 1)):
        indicators = [(draws < quantile).astype(float) for draws in (first, second)]
        variance = sum(draws.var(axis=(0, 1)) / compute_diagnostics(draws).ess_bulk for draws in indicators)
        assert np.sqrt(variance.max()) < 0.06  # otherwise the test would have little power
        difference = indicators[0].mean(axis=(0, 1)) - indicators[1].mean(axis=(0, 1))
        assert np.abs(difference / np.sqrt(variance)).max() < MAX_Z_SCORE


def assert_samplers_agree(name, extra_steps, draw_count, gibbs_draw_multiplier=1):
    gibbs_draws, gibbs_effects = sample_model(
        name, gibbs_draw_multiplier * draw_count, method="gibbs", extra_steps=extra_steps
    )
    hmc_draws, hmc_effects = sample_model(name, draw_count)
    assert_same_distribution(gibbs_draws, hmc_draws)
    for group, group_effects in hmc_effects.items():
        assert_same_distribution(gibbs_effects[group].astype(float), group_effects.astype(float))


@pytest.mark.parametrize("extra_steps", [True, False])
@pytest.mark.parametrize("name", ["trial", "low rates", "wishart", "gammas"])
def test_gibbs_matches_hmc(name, extra_steps):
    assert_samplers_agree(name, extra_steps, 1500)


@pytest.mark.slow
@pytest.mark.parametrize("extra_steps", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_gibbs_matches_hmc_in_long_runs(name, extra_steps):
    # Without the extra steps, the variances of a subject's effect and of its latent process mix slowly.
    assert_samplers_agree(
        name,
        extra_steps,
        6000,
        gibbs_draw_multiplier=4 if (name, extra_steps) == ("groups and process", False) else 1,
    )
