import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longwise.errors import LongwiseError, ModelError
from longwise.priors.distributions import Distribution
from longwise.priors.parser import parse_prior

EXPECTED_MESSAGES = {
    "normal(0, 10)": "sd=, variance= or precision=",
    "normal(mean=0)": "needs sd=, variance= or precision=",
    "normal(sd=1, variance=1)": "not both",
    "normal(sd=-1)": "'sd' must be above 0",
    "normal(sd=inf)": "'sd' must be finite",
    "normal(sd=[1, 2])": "'sd' must be a number",
    "normal(sd=wide)": "'sd' must be a number",
    "normal(varience=1)": "Did you mean 'variance'",
    "halfnormal(sd=1)": "Did you mean 'half_normal'",
    "gamma(shape=0, rate=0)": "'shape' must be above 0",
    "uniform(lower=1, upper=1)": "'lower' must be below",
    "dwish(R=[[1, 0], [1]], df=2)": "'R' must be a number, or a matrix",
    "multivariate_normal(covariance=[[1, 2], [2, 1]])": "'covariance' must be a symmetric, positive",
    "normal(sd=1": "",
    10: "as text",
}


@pytest.mark.parametrize("text", EXPECTED_MESSAGES)
def test_error_message_names_the_key_and_the_argument(text):
    with pytest.raises(ModelError, match=r"subject\.sd") as error_info:
        parse_prior("subject.sd", text)
    assert EXPECTED_MESSAGES[text] in str(error_info.value)


def test_multivariate_normal_converts_covariance_to_precision():
    prior = parse_prior("key", "multivariate_normal(mean=[1, 2], covariance=[[4, 0], [0, 0.5]])")
    np.testing.assert_allclose(prior.precision, np.diag([0.25, 2]))


DISTRIBUTION_NAMES = """normal student_t cauchy half_normal half_t half_cauchy exponential gamma inverse_gamma log_normal
    beta uniform flat fixed lkj multivariate_normal inverse_wishart wishart dwish"""
KEYWORDS = "mean sd variance precision df scale rate shape lower upper a b value eta covariance R sdlog"
argument_values = st.recursive(
    st.one_of(st.floats().map(repr), st.sampled_from(["1", "0", "2", "x", "'a'", "1/0", "TRUE"])),
    lambda element_strategy: st.lists(element_strategy, max_size=3).map(
        lambda items: f"[{', '.join(items)}]"
    ),
    max_leaves=6,
)
arbitrary_calls = st.builds(
    lambda name, arguments: f"{name}({', '.join(f'{key}={value}' for key, value in arguments)})",
    st.sampled_from(DISTRIBUTION_NAMES.split()),
    st.lists(st.tuples(st.sampled_from(KEYWORDS.split()), argument_values), max_size=3),
)
calls_with_valid_keywords = st.builds(
    str.format,
    st.sampled_from(
        [
            "normal(mean={}, precision={})",
            "gamma(shape={}, scale={})",
            "half_t(df={}, scale={})",
            "uniform(lower={}, upper={})",
            "beta(a={}, b={})",
            "multivariate_normal(mean={}, covariance={})",
            "dwish(R={}, df={})",
            "fixed(value={})",
        ]
    ),
    argument_values,
    argument_values,
)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.one_of(arbitrary_calls, calls_with_valid_keywords, st.text(max_size=30)))
def test_arbitrary_text_returns_a_prior_or_raises_longwise_error(text):
    try:
        prior = parse_prior("key", text)
    except LongwiseError as error:
        message = str(error)
    else:
        message = "key"
        if isinstance(prior, Distribution):
            assert np.isfinite(prior.log_density(np.array([0.5]))).all()
    assert "key" in message
