import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import betaln, expit, gammaln, softmax
from small_fits import run_small_fit, simulate_growth

import longwise
from longwise.api.fitting import load_and_prepare_model
from longwise.compiled.memory import allocate_aligned_zeros
from longwise.errors import ModelError
from longwise.evaluation.sensitivity import compute_log_priors
from longwise.inference.chains import make_chains
from longwise.inference.density.model_density import ModelDensity
from longwise.inference.density.target import DensityTarget
from longwise.inference.diagnostics import compute_diagnostics
from longwise.inference.settings import Settings
from longwise.model.parameters import unflatten_values
from longwise.priors.parser import parse_prior

ROBUST_PRIOR = "robustify(mixnorm(inf=c(1, 12, 0.2)), weight=0.2, mean=12, sigma=3)"


def assert_matches_cdf(draws, cdf, points):
    """Compare the proportion of (chains, draws) below each of `points` with `cdf`, within four standard errors."""
    indicators = (draws[..., None] < points).astype(float)
    expected = np.array([cdf(point) for point in points])
    # Batch means allow for slow switching between modes.
    batch_means = indicators.reshape(-1, 50, len(points)).mean(axis=1)
    standard_error = np.maximum(batch_means.std(axis=0) / np.sqrt(len(batch_means)), 1 / draws.size)
    assert (np.abs(indicators.mean(axis=(0, 1)) - expected) < 4 * standard_error).all()
    assert compute_diagnostics(draws[..., None]).ess_bulk.item() > draws.size / 10


@pytest.mark.parametrize(
    ("text", "transform", "derivative", "components"),
    [
        (
            "mixnorm(inf=c(0.8, -3, 0.1), rob=[0.2, 1, 4])",
            np.positive,
            np.ones_like,
            [stats.norm(-3, 0.1), stats.norm(1, 4)],
        ),
        (
            "robustify(mixnorm(inf=c(1, 2, 16), sigma=4, param='mn'), weight=0.2, mean=0)",
            np.positive,
            np.ones_like,
            [stats.norm(2, 1), stats.norm(0, 4)],
        ),
        (
            "robustify(mixbeta(inf=c(1, 15, 50)), weight=0.2, mean=1/2)",
            expit,
            stats.logistic.pdf,
            [stats.beta(15, 50), stats.beta(1, 1)],
        ),
        (
            "mixbeta(a=c(0.8, 0.5, 0.1), b=c(0.2, 0.2, 0.2), param='ms')",
            expit,
            stats.logistic.pdf,
            [stats.beta(12, 12), stats.beta(0.6, 2.4)],
        ),
        (
            "robustify(priormix=mixgamma(inf=c(1, 20, 10)), weight=0.2, mean=3, n=2)",
            np.exp,
            np.exp,
            [stats.gamma(20, scale=0.1), stats.gamma(6, scale=0.5)],
        ),
    ],
)
def test_density_quantiles_and_draws_match_scipy(text, transform, derivative, components):
    prior, probabilities = parse_prior("", text), np.linspace(0.01, 0.99, 15)
    x = prior.quantile(probabilities)
    first, second = components
    assert 0.8 * first.cdf(transform(x)) + 0.2 * second.cdf(transform(x)) == pytest.approx(probabilities)
    density = (0.8 * first.pdf(transform(x)) + 0.2 * second.pdf(transform(x))) * derivative(x)
    assert prior.log_density(x) == pytest.approx(np.log(density))
    assert stats.kstest(prior.draw_samples(np.random.default_rng(1), 5000), prior.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("sample_mean", "components"),
    [
        (0.1, [(0.6, 0, 0.1), (0.2, 0.3, 0.3), (0.2, 0, 2)]),
        (1.15, [(0.8, 0, 0.002), (0.2, 0, 1000)]),  # two modes, of which one is 100 times narrower
        (0.001, [(0.5, -3, 0.1), (0.5, 3, 0.1)]),  # two modes that are 50 sds apart
        (30, [(0.99, 0, 0.1), (0.01, 0, 20)]),  # the informative component is rejected
    ],
)
def test_normal_mixture_posterior_is_conjugate(sample_mean, components):
    noise = np.random.default_rng(1).normal(size=(2, 16))
    y = noise - noise.mean(axis=1, keepdims=True) + [[sample_mean], [1]]
    data = pd.DataFrame({"y": y.ravel(), "arm": np.repeat(["control", "drug"], 16)})
    text = f"mixnorm({', '.join(f'k{index}=c{component}' for index, component in enumerate(components))})"
    priors = {"coefficients.Intercept": text, "coefficients.arm": "flat()", "residual.sd": "fixed(value=1)"}
    fit = run_small_fit("y ~ arm", data, priors=priors, draws=1500)
    weights, means, sds = np.transpose(components)
    weights = softmax(np.log(weights) + stats.norm.logpdf(sample_mean, means, np.hypot(sds, 0.25)))
    variances = 1 / (sds**-2 + 16)
    means = variances * (means / sds**2 + 16 * sample_mean)
    control, effect = np.moveaxis(fit.samples.values[..., :2], -1, 0)
    points = np.quantile(control, [0.05, 0.25, 0.45, 0.75, 0.95])
    assert_matches_cdf(control, lambda x: weights @ stats.norm.cdf(x, means, np.sqrt(variances)), points)
    assert_matches_cdf(
        effect, lambda x: weights @ stats.norm.cdf(x, 1 - means, np.sqrt(variances + 1 / 16)), 1 - points
    )
    assert not fit.samples.divergence_count


def test_conflict_with_unknown_sd_matches_quadrature():
    noise = np.random.default_rng(1).normal(size=12)
    y = (noise - noise.mean()) / noise.std() + 1.3
    priors = {"coefficients": "mixnorm(inf=c(0.9, 0, 0.05), rob=c(0.1, 0, 10))"}
    priors["residual.variance"] = "inverse_gamma(shape=1, scale=1)"
    fit = run_small_fit("y ~ 1", pd.DataFrame({"y": y}), priors=priors, draws=2000)
    grid = np.linspace(-3, 6, 9001)
    density = 0.9 * stats.norm.pdf(grid, 0, 0.05) + 0.1 * stats.norm.pdf(grid, 0, 10)
    density *= (1 + ((y[:, None] - grid) ** 2).sum(axis=0) / 2) ** -7
    cdf = np.cumsum(density) / density.sum()
    assert 0.2 < cdf[grid < 0.4][-1] < 0.8
    assert_matches_cdf(fit.samples.values[..., 0], lambda x: np.interp(x, grid, cdf), [0, 0.4, 1.3])


@pytest.mark.parametrize("event_count", [0, 6, 16])
def test_beta_mixture_posterior_is_conjugate(event_count):
    data = pd.DataFrame({"y": np.r_[np.arange(30) < event_count, np.arange(30) < 15].astype(int)})
    data["arm"] = np.repeat(["control", "drug"], 30)
    text = "mixbeta(inf=c(0.8, 40, 160), rob=c(0.2, 1, 1))"
    fit = run_small_fit("y ~ 0 + arm", data, family="bernoulli", priors={"coefficients": text}, draws=1500)
    a, b = np.array([40, 1]), np.array([160, 1])
    for draws, count in zip(np.moveaxis(expit(fit.samples.values), -1, 0), [event_count, 15], strict=True):
        weights = softmax(np.log([0.8, 0.2]) + betaln(a + count, b + 30 - count) - betaln(a, b))
        components = stats.beta(a + count, b + 30 - count)
        points = np.quantile(draws, [0.1, 0.5, 0.9])
        assert_matches_cdf(draws, lambda x, w=weights, d=components: w @ d.cdf(x), points)


def test_gamma_mixture_posterior_is_conjugate():
    y = np.array([3, 5, 4, 2, 6, 4, 3, 5])
    priors = {"coefficients": "mixgamma(inf=c(0.8, 100, 50), rob=c(0.2, 2, 1))"}
    fit = run_small_fit("y ~ 1", pd.DataFrame({"y": y}), family="poisson", priors=priors, draws=1500)
    a, b = np.array([100, 2]), np.array([50, 1])
    log_marginal = gammaln(a + y.sum()) - gammaln(a) + a * np.log(b) - (a + y.sum()) * np.log(b + len(y))
    weights = softmax(np.log([0.8, 0.2]) + log_marginal)
    assert_matches_cdf(
        np.exp(fit.samples.values[..., 0]),
        lambda x: weights @ stats.gamma.cdf(x, a + y.sum(), scale=1 / (b + len(y))),
        [2.3, 3, 4],
    )


def test_mixture_is_printed_stored_and_power_scaled(tmp_path):
    priors = {"coefficients.Intercept": ROBUST_PRIOR, "coefficients.t": "flat()"}
    fit = run_small_fit("y ~ t + (1 | id)", simulate_growth(20, 3, 1), priors=priors)
    fit.save(tmp_path / "fit", report=False)
    loaded = longwise.load(tmp_path / "fit")
    assert "0.8 normal(mean=12, sd=0.2) + 0.2 normal(mean=12, sd=3)" in " ".join(repr(loaded).split())
    values = unflatten_values(loaded.design, loaded.samples.values[0])
    intercept = values.coefficients[:, 0]
    expected = np.log(0.8 * stats.norm.pdf(intercept, 12, 0.2) + 0.2 * stats.norm.pdf(intercept, 12, 3))
    log_priors = compute_log_priors(loaded.design, loaded.prepared_model.priors, values)
    assert log_priors["coefficients"] == pytest.approx(expected)


def test_taped_density_and_gradient_match_reference():
    data, rng = simulate_growth(10, 3, 1), np.random.default_rng(1)
    mixture_model, flat_model = (
        load_and_prepare_model("y ~ t + (1 | id)", data, None, priors={"coefficients.Intercept": text})
        for text in (ROBUST_PRIOR, "flat()")
    )
    mixture_target, flat_target = (
        DensityTarget(ModelDensity(model.design, model.priors)) for model in (mixture_model, flat_model)
    )
    position, gradient = rng.normal(0, 0.3, 4), allocate_aligned_zeros(64)
    intercept = flat_target.compute_reported_values(position)[0]
    expected = np.log(0.8 * stats.norm.pdf(intercept, 12, 0.2) + 0.2 * stats.norm.pdf(intercept, 12, 3))
    flat_log_density = flat_target.evaluate_log_density(position, gradient)
    assert mixture_target.evaluate_log_density(position, gradient) - flat_log_density == pytest.approx(
        expected
    )
    (chain,) = make_chains(mixture_model.design, mixture_model.priors, Settings(), [rng])
    while not chain.target.mixtures.is_fitted:
        chain.run_warm_up_step()
    for target in mixture_target, chain.target:
        differences = [
            target.evaluate_log_density(position + step, gradient)
            - target.evaluate_log_density(position - step, gradient)
            for step in 1e-6 * np.eye(4)
        ]
        target.evaluate_log_density(position, gradient)
        assert gradient[:4] == pytest.approx(np.array(differences) / 2e-6, rel=1e-5, abs=1e-5)


def test_restored_chain_continues_identically():
    priors = {"coefficients.Intercept": ROBUST_PRIOR}
    prepared = load_and_prepare_model("y ~ t + (1 | id)", simulate_growth(10, 3, 1), None, priors=priors)
    rngs = [np.random.default_rng(seed) for seed in (1, 2)]
    chain, restored_chain = make_chains(prepared.design, prepared.priors, Settings(), rngs)
    for _ in range(60):
        chain.run_warm_up_step()
    restored_chain.restore_state({name: array.copy() for name, array in chain.get_state().items()})
    for _ in range(50):
        assert np.array_equal(chain.draw_samples(1)[0], restored_chain.draw_samples(1)[0])


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("coefficients", "mixnorm(c(1, 0, 1))", "name each component"),
        ("coefficients", "mixnorm(w=[0.3, 0.3, 0.4], m=[0.3, 1, 2], s=[0.4, 1, 2])", "name each component"),
        ("coefficients", "mixnorm(a=c(0.5, 0, 1), b=c(0.4, 0, 2))", "sum to 1, not to 0.9"),
        ("coefficients", "mixnorm(a=c(1, 0))", r"'a' must be three numbers: c\(weight, mean, sd\)"),
        ("coefficients", "mixnorm(a=c(1, 0, -1))", "the sd of a must lie between"),
        ("coefficients", "robustify(mixnorm(a=c(1, 0, 1)), weight=0.2, mean=0)", "needs sigma="),
        ("coefficients", "robustify(normal(sd=1), weight=0.2, mean=0)", "robustify takes a mixnorm"),
        ("coefficients", "mixbeta(a=c(1, 2, 3))", "with the logit link"),
        ("id.sd", "mixnorm(a=c(1, 0, 1))", "only to coefficients"),
    ],
)
def test_invalid_mixture_is_refused(key, text, message):
    with pytest.raises(ModelError, match=rf"\[priors\] {key}: .*{message}"):
        load_and_prepare_model("y ~ t + (1 | id)", simulate_growth(10, 3, 1), None, priors={key: text})


def test_gibbs_refuses_mixture():
    with pytest.raises(ModelError, match=r"0\.8 normal"):
        run_small_fit(
            "y ~ t + (1 | id)",
            simulate_growth(10, 3, 1),
            priors={"coefficients": ROBUST_PRIOR},
            method="gibbs",
        )
