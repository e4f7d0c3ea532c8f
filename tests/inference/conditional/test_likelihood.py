import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp
from small_fits import prepare_partners_model, simulate_growth

from longwise.api.fitting import load_and_prepare_model
from longwise.inference.conditional.likelihood import SubjectLikelihood
from longwise.model.parameters import list_parameters, unflatten_values

PARAMETER_VALUES = {"coefficient": 0.4, "sd": 0.7, "correlation": 0.3, "autocorrelation": 0.6, "shape": 2.0}


def estimate_log_likelihoods(prepared_model, subject_index, effects=None, pair_count=1000):
    """Return each subject's log likelihood at `PARAMETER_VALUES`, and its standard error."""
    design, rng = prepared_model.design, np.random.default_rng(0)
    likelihood = SubjectLikelihood(design, prepared_model.priors, np.asarray(subject_index))
    likelihood.set_globals(
        unflatten_values(
            design, np.array([PARAMETER_VALUES[parameter.kind] for parameter in list_parameters(design)])
        ),
        effects or {},
    )
    likelihood.fit_sites(rng)
    log_weights = likelihood.draw_log_weights(rng, pair_count)
    estimate = logsumexp(log_weights, axis=0) - np.log(pair_count)
    return estimate, np.exp(log_weights - estimate).std(axis=0) / np.sqrt(pair_count)


@pytest.mark.parametrize("process", ["ar1", "car1"])
def test_gaussian_likelihood_is_exact_given_crossed_effects(process):
    data = simulate_growth(6, 4, seed=1).assign(t=np.tile([0, 1, 3, 4], 6), rater=list("abc") * 8)
    prepared_model = load_and_prepare_model(
        f"log(y) ~ t + (1 + t | id) + {process}(t | id) + (1 | rater)", data
    )
    raters = np.array([[0.5], [-0.2], [0.1]])
    estimate, _ = estimate_log_likelihoods(prepared_model, data.index // 4, {"rater": raters}, pair_count=1)
    t = np.array([0, 1, 3, 4])
    z = np.c_[np.ones(4), t]
    covariance = 0.49 * (z @ [[1, 0.3], [0.3, 1]] @ z.T + 0.6 ** abs(t[:, None] - t) + np.eye(4))
    log_y = np.log(data["y"].to_numpy()).reshape(6, 4)
    residuals = log_y - 0.4 * (1 + t) - np.tile(raters[:, 0], 8).reshape(6, 4)
    assert estimate == pytest.approx(
        stats.multivariate_normal(cov=covariance).logpdf(residuals) - log_y.sum(axis=1)
    )


def test_correlated_residuals_are_exact():
    data = simulate_growth(5, 2, seed=2).assign(w=np.linspace(0, 2, 10))
    prepared_model = load_and_prepare_model(
        {"outcome": [{"formula": "y ~ 1"}, {"formula": "w ~ 1"}]}, data, correlated_residuals=True
    )
    expected = stats.multivariate_normal([0.4, 0.4], [[0.49, 0.147], [0.147, 0.49]]).logpdf(data[["y", "w"]])
    assert estimate_log_likelihoods(prepared_model, data.index // 2, pair_count=1)[0] == pytest.approx(
        expected.reshape(5, 2).sum(axis=1)
    )


@pytest.mark.parametrize(
    ("options", "log_density"),
    [
        ({"family": "poisson"}, stats.poisson.logpmf),
        ({"family": "negative_binomial"}, lambda y, mean: stats.nbinom.logpmf(y, 2, 2 / (2 + mean))),
    ],
)
def test_count_likelihood_matches_quadrature(options, log_density):
    data = simulate_growth(3, 3, seed=1).assign(y=[0, 0, 0, 1, 4, 2, 30, 12, 25])
    estimate, standard_error = estimate_log_likelihoods(
        load_and_prepare_model("y ~ 1 + (1 | id)", data, **options), data.index // 3
    )
    grid = np.linspace(-6, 6, 2001)
    terms = log_density(data["y"].to_numpy().reshape(3, 3, 1), np.exp(0.4 + grid)).sum(axis=1)
    expected = logsumexp(terms + stats.norm.logpdf(grid, 0, 0.7), axis=1) + np.log(grid[1] - grid[0])
    assert (abs(estimate - expected) < 4 * standard_error).all()
    assert (standard_error < 0.01).all()


def test_totals_and_enrolment_match_direct_monte_carlo():
    estimate, standard_error = estimate_log_likelihoods(prepare_partners_model(), [0, 1])
    effects = 0.7 * np.random.default_rng(1).normal(size=(4, 1_000_000))
    a, b = (np.exp(0.4 + 0.4 * np.c_[main] + effects[0] + effects[1:]) for main in ([0, 0, 0], [1, 1, 0]))
    pmf = stats.poisson.pmf
    first_likelihood = pmf(2, a[0]) * pmf(5, a[1] + a[2]) / (1 - pmf(0, a.sum(axis=0)))
    second_likelihood = (
        pmf(0, b[0]) * (pmf(1, b[1]) * pmf(1, b[2]) + pmf(0, b[1]) * pmf(2, b[2])) / (1 - pmf(0, b[2]))
    )
    probabilities = np.array([first_likelihood, second_likelihood])
    reference_error = probabilities.std(axis=1) / probabilities.mean(axis=1) / 1000
    assert (
        abs(estimate - np.log(probabilities.mean(axis=1))) < 4 * np.hypot(standard_error, reference_error)
    ).all()
    assert (standard_error < 0.03).all()


def test_groups_crossed_within_subject_are_integrated_out():
    data = simulate_growth(4, 4, seed=1).assign(a=list("ppqq") * 4, b=list("uv") * 8, y=np.sin(np.arange(16)))
    estimate, standard_error = estimate_log_likelihoods(
        load_and_prepare_model("y ~ 1 + (1 | id:a) + (1 | id:b)", data), data.index // 4
    )
    covariance = 0.49 * (
        np.kron(np.eye(2), np.ones((2, 2))) + np.kron(np.ones((2, 2)), np.eye(2)) + np.eye(4)
    )
    expected = stats.multivariate_normal(np.full(4, 0.4), covariance).logpdf(
        data["y"].to_numpy().reshape(4, 4)
    )
    assert (abs(estimate - expected) < 4 * standard_error).all()
