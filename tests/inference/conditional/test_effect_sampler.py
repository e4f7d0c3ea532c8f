"""Effects given Poisson counts, against quadrature."""

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import softmax

from longwise.api.fitting import load_and_prepare_model
from longwise.inference.conditional.sampler import EffectSampler
from longwise.model.parameters import unflatten_values


def sample_effects(formula, data, parameters, group):
    """Return (draws, levels) of `group`, at each row of `parameters`. Each row of `data` is a subject."""
    prepared_model = load_and_prepare_model(formula, data, family="poisson")
    sampler = EffectSampler(prepared_model.design, prepared_model.priors, np.arange(len(data)), {})
    samples = sampler.sample(
        unflatten_values(prepared_model.design, parameters), {}, np.random.default_rng(0)
    )
    return np.array([effects[group][:, 0] for effects in samples])


def assert_moments(draws, grid, weights):
    mean = weights @ grid
    for values, expected in (draws, mean), ((draws - mean) ** 2, weights @ (grid - mean) ** 2):
        assert abs(values.mean() - expected) < 4.5 * values.std() / np.sqrt(values.size)


def test_effects_are_conditional_on_each_parameter_draw():
    """Consecutive draws differ far more than a posterior's would."""
    settings, counts = np.array([(0, 1.5), (-3, 0.5), (3, 2), (-3, 2), (2, 0.3)]), [0, 3, 200]
    data = pd.DataFrame({"id": [f"s{index:03}" for index in range(150)], "y": np.tile(counts, 50)})
    draws = sample_effects("y ~ (1 | id)", data, np.tile(settings, (20, 1)), "id")
    grid = np.linspace(-15, 12, 10_000)
    for setting, (intercept, sd) in enumerate(settings):
        for column, count in enumerate(counts):
            log_weights = stats.poisson.logpmf(count, np.exp(intercept + grid)) + stats.norm.logpdf(
                grid, 0, sd
            )
            assert_moments(draws[setting :: len(settings), column :: len(counts)], grid, softmax(log_weights))


def test_large_site_effect_is_conditional_on_intercept():
    rng, sd = np.random.default_rng(1), 1.5
    counts = rng.poisson(np.exp(rng.normal(-0.5, sd, 400)))
    data = pd.DataFrame({"id": np.arange(402), "site": ["a"] * 400 + ["b"] * 2, "y": [*counts, 1, 2]})
    intercepts = np.array([0.0, 1.0])
    parameters = np.tile(np.column_stack([intercepts, np.full((2, 2), sd)]), (200, 1))
    draws = sample_effects("y ~ (1 | site) + (1 | id)", data, parameters, "site")[:, 0]
    site_mean, eta = np.linspace(-2, 1, 1000), np.linspace(-12, 9, 1500)
    values, frequencies = np.unique(counts, return_counts=True)
    likelihoods = stats.poisson.pmf(values[:, None], np.exp(eta)) @ stats.norm.pdf(
        eta[:, None], site_mean, sd
    )
    for index, intercept in enumerate(intercepts):
        log_weights = frequencies @ np.log(likelihoods) + stats.norm.logpdf(site_mean, intercept, sd)
        assert_moments(draws[index::2], site_mean - intercept, softmax(log_weights))


def test_large_total_over_listed_units_matches_quadrature():
    """The likelihood is not log-concave here, and unguarded site updates overflow."""
    outcome = {"formula": "acts ~ (1 | partner)", "family": "poisson", "per": "partner", "total": "sum"}
    model = {"units": {"partner": {"within": "id", "counts": "n"}}, "outcome": outcome}
    rows = pd.DataFrame({"id": list("abc"), "n": 2, "sum": [254, 3, 5]})
    partners = pd.DataFrame({"id": list("aabbcc"), "partner": [1, 2] * 3, "acts": [None, None, 1, 2, 5, 0]})
    prepared_model = load_and_prepare_model(model, rows, {"partner": partners})
    sampler = EffectSampler(prepared_model.design, prepared_model.priors, np.arange(3), {})
    values = unflatten_values(prepared_model.design, np.tile([3.0, 1.0], (64, 1)))
    rates = np.exp(
        [3 + effects["partner"][:2, 0] for effects in sampler.sample(values, {}, np.random.default_rng(0))]
    )
    grid = np.stack(np.meshgrid(*[np.linspace(-5, 4, 900)] * 2)).reshape(2, -1)
    totals = np.exp(3 + grid).sum(axis=0)
    weights = softmax(stats.poisson.logpmf(254, totals) + stats.norm.logpdf(grid).sum(axis=0))
    assert_moments(rates.sum(axis=1), totals, weights)
