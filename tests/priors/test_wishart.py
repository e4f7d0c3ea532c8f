import numpy as np
import pytest
from scipy import stats

from longwise.errors import ModelError
from longwise.priors.distributions import LKJ, InverseWishart, MultivariateNormal
from longwise.priors.quantiles import summarize_wishart_prior
from longwise.priors.wishart import Wishart

R = np.array([[2.0, 0.3, -0.1], [0.3, 0.5, 0.0], [-0.1, 0.0, 1.0]])
DRAW_COUNT = 40_000


def assert_mean_within_monte_carlo_error(draws, expected):
    standard_error = draws.std(axis=0) / np.sqrt(len(draws))
    assert (abs(draws.mean(axis=0) - expected) < 4.5 * standard_error).all()


def test_parameterisations_round_trip():
    prior = Wishart(R, 7)
    for parameterisation, df in {"winbugs": 7, "scale": 7, "shifted": 5}.items():
        matrix, converted_df = prior.parameters(parameterisation)
        assert converted_df == df
        np.testing.assert_allclose(
            matrix if parameterisation == "winbugs" else np.linalg.inv(matrix), R, atol=1e-12
        )
        round_tripped = Wishart.from_parameters(matrix, converted_df, parameterisation)
        assert round_tripped.df == 7
        np.testing.assert_allclose(round_tripped.R, R, atol=1e-12)


def test_moments_match_scipy_and_draws():
    prior, reference = Wishart(R, 9), stats.wishart(9, np.linalg.inv(R))
    np.testing.assert_allclose(prior.mean(), reference.mean())
    np.testing.assert_allclose(prior.variance(), reference.var())
    np.testing.assert_allclose(prior.mean_of_inverse(), stats.invwishart(9, R).mean())
    covariances = prior.to_inverse_wishart().draw_samples(np.random.default_rng(1), (DRAW_COUNT,))
    assert_mean_within_monte_carlo_error(covariances, prior.mean_of_inverse())
    centred = np.linalg.inv(covariances) - prior.mean()
    assert_mean_within_monte_carlo_error(centred, 0)
    assert_mean_within_monte_carlo_error(
        np.einsum("nij,nkl->nijkl", centred, centred), prior.element_covariance()
    )


def test_from_guess_sets_the_mean_covariance():
    prior = Wishart.from_guess(R, sample_size=10)
    np.testing.assert_allclose(prior.mean_of_inverse(), R)
    np.testing.assert_allclose(prior.mean(), 10 / 6 * np.linalg.inv(R))
    with pytest.raises(ModelError, match="above 4"):
        Wishart.from_guess(R, sample_size=4)


def test_univariate_wishart_equals_gamma():
    x = np.array([0.1, 1.0, 7.0])
    gamma = Wishart.from_parameters(3.0, 5, "winbugs").as_gamma()
    np.testing.assert_allclose(gamma.log_density(x), stats.wishart(5, 1 / 3).logpdf(x))


def test_marginal_matches_the_submatrix_distribution():
    rng, joint_prior = np.random.default_rng(2), InverseWishart(4, R)
    marginal_draws = joint_prior.get_marginal([1]).draw_samples(rng, (5000,))
    assert (
        stats.ks_2samp(joint_prior.draw_samples(rng, (5000,))[:, 1, 1], marginal_draws[:, 0, 0]).pvalue > 1e-4
    )


@pytest.mark.parametrize(("eta", "dimension"), [(1, 2), (0.6, 3), (3, 5)])
def test_lkj_correlations_are_beta(eta, dimension):
    draws = LKJ(eta).draw_samples(np.random.default_rng(3), dimension, (5000,))
    reference = stats.beta(eta - 1 + dimension / 2, eta - 1 + dimension / 2, loc=-1, scale=2)
    for correlation in (draws[:, 0, 1], draws[:, -1, -2]):
        assert stats.kstest(correlation, reference.cdf).pvalue > 1e-4


def test_multivariate_normal_draws_have_the_expected_covariance():
    mean = np.array([1.0, -2.0, 0.0])
    centred = MultivariateNormal(mean, R).draw_samples(np.random.default_rng(4), (DRAW_COUNT,)) - mean
    assert_mean_within_monte_carlo_error(centred[:, :, None] * centred[:, None, :], np.linalg.inv(R))


def test_prior_quantiles_match_the_analytic_marginals():
    table = summarize_wishart_prior(
        Wishart(np.diag([200, 0.2]), 3), ["Intercept", "day"], draw_count=DRAW_COUNT
    )
    assert table["kind"].tolist() == ["sd", "sd", "correlation"]
    probabilities = np.array([0.025, 0.25, 0.5, 0.75, 0.975])
    quantiles = table.iloc[:, 3:].to_numpy()
    # With df = p + 1 the correlation is uniform.
    actual_probabilities = [stats.invgamma(1, scale=0.1).cdf(quantiles[1] ** 2), (quantiles[2] + 1) / 2]
    assert (
        abs(actual_probabilities - probabilities)
        < 4 * np.sqrt(probabilities * (1 - probabilities) / DRAW_COUNT)
    ).all()
