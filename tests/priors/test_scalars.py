import numpy as np
import pytest
from scipy import stats

from longwise.priors.distributions import Flat, Uniform
from longwise.priors.parser import parse_prior
from longwise.priors.scalars import truncate_distribution

SCIPY_REFERENCES = {
    "normal(mean=1, sd=2)": stats.norm(1, 2),
    "normal(mean=-1, variance=9)": stats.norm(-1, 3),
    "normal(precision=0.04)": stats.norm(0, 5),
    "half_normal(sd=2)": stats.halfnorm(scale=2),
    "half_cauchy(scale=5)": stats.halfcauchy(scale=5),
    "student_t(df=3, location=1, scale=2.5)": stats.t(3, 1, 2.5),
    "cauchy(location=-2, scale=0.5)": stats.cauchy(-2, 0.5),
    "exponential(rate=4)": stats.expon(scale=0.25),
    "gamma(shape=2.5, rate=4)": stats.gamma(2.5, scale=0.25),
    "gamma(shape=0.5, scale=4)": stats.gamma(0.5, scale=4),
    "inverse_gamma(shape=2.01, scale=3)": stats.invgamma(2.01, scale=3),
    "log_normal(meanlog=1, sdlog=0.5)": stats.lognorm(0.5, scale=np.e),
    "uniform(lower=-1, upper=3)": stats.uniform(-1, 4),
    "beta(a=2, b=0.7)": stats.beta(2, 0.7),
    "beta(a=1, b=1)": stats.beta(1, 1),
}
PROBABILITIES = np.array([0.001, 0.1, 0.5, 0.8, 0.999])


def assert_matches_reference(prior, reference):
    x = reference.ppf(PROBABILITIES)
    assert (prior.lower, prior.upper) == reference.support()
    np.testing.assert_allclose(prior.log_density(x), reference.logpdf(x), atol=1e-10)
    np.testing.assert_allclose(prior.cdf(x), PROBABILITIES)
    np.testing.assert_allclose(prior.quantile(PROBABILITIES), x, atol=1e-10)
    assert stats.kstest(prior.draw_samples(np.random.default_rng(1), 5000), reference.cdf).pvalue > 1e-4


@pytest.mark.parametrize("text", SCIPY_REFERENCES)
def test_distribution_matches_scipy(text):
    assert_matches_reference(parse_prior("key", text), SCIPY_REFERENCES[text])


def test_half_t_is_a_folded_t():
    x = np.array([0.1, 2.0, 50.0])
    prior = parse_prior("key", "half_t(df=3, scale=2.5)")
    np.testing.assert_allclose(prior.log_density(x), np.log(2 * stats.t(3, 0, 2.5).pdf(x)))
    np.testing.assert_allclose(prior.quantile(2 * stats.t(3, 0, 2.5).cdf(x) - 1), x)


@pytest.mark.parametrize("text", [*SCIPY_REFERENCES, "half_t(df=3, scale=2.5)", "flat()"])
def test_string_form_round_trips_through_the_parser(text):
    prior = parse_prior("key", text)
    assert parse_prior("key", str(prior)) == prior


class TraceableStub:
    """A stub that supports only the operations that `log_density` may record on a tape."""

    def __array_ufunc__(self, function, method, *inputs):
        assert function in (np.log, np.log1p, np.exp, np.sqrt)
        return self

    def _return_self(self, other=None):
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _return_self
    __truediv__ = __rtruediv__ = __neg__ = _return_self


@pytest.mark.parametrize("text", [*SCIPY_REFERENCES, "half_t(df=3, scale=2.5)", "flat()"])
def test_density_can_be_traced(text):
    x = TraceableStub()
    assert truncate_distribution(parse_prior("key", text), 0, np.inf).log_density(x) is x


def test_truncation_matches_scipy_and_rejects_negligible_mass():
    normal = parse_prior("key", "normal(mean=0.5, sd=2)")
    assert_matches_reference(truncate_distribution(normal, -1, 1), stats.truncnorm(-0.75, 0.25, 0.5, 2))
    assert_matches_reference(truncate_distribution(normal, 0, np.inf), stats.truncnorm(-0.25, np.inf, 0.5, 2))
    assert truncate_distribution(normal, 100, np.inf) is None
    assert truncate_distribution(Uniform(-2, -1), 0, np.inf) is None
    assert truncate_distribution(Flat(), -1, 1) == Uniform(-1, 1)
    assert not truncate_distribution(Flat(), 0, np.inf).is_proper
