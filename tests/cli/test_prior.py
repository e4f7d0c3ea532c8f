import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from small_studies import MAX_STANDARD_ERRORS, simulate_growth_data, write_study

import longwise
from longwise.priors.quantiles import PRIOR_DRAW_COUNT, QUANTILES

WISHART = "dwish(R=[[300, 3], [3, 0.3]], df=6)"


def assert_quantiles(row, cdf):
    probabilities = np.array(list(QUANTILES.values()))
    actual = cdf(row[list(QUANTILES)].to_numpy(float))
    assert (
        np.abs(actual - probabilities)
        < MAX_STANDARD_ERRORS * np.sqrt(probabilities * (1 - probabilities) / PRIOR_DRAW_COUNT)
    ).all()


def test_wishart_summary_prints_moments(run_cli):
    result = run_cli("prior", WISHART, "--effects", "level, [bold]")
    assert result.status == 0
    assert "mean of the covariance: [[100, 1], [1, 0.1]]" in result.out
    assert "df - p + 1 = 5" in result.out
    assert re.search(r"correlation +level +\[bold\]", result.out)


def test_printed_parameterizations_parse_to_same_prior():
    original = longwise.prior(WISHART)
    prior_texts = re.findall(r"\w*wish\w*\(.*\)", repr(original))
    assert len(prior_texts) == 3
    for text in prior_texts:
        assert_allclose(longwise.prior(text).table["median"], original.table["median"], rtol=1e-4)


def test_wishart_variances_are_inverse_gamma():
    table = longwise.prior("inverse_wishart(df=5, scale=2)", effects=3).table
    assert table["kind"].tolist() == ["sd"] * 3 + ["correlation"] * 3
    assert_quantiles(table.iloc[2], lambda sd: stats.invgamma(1.5, scale=1).cdf(sd**2))


def test_one_dimensional_wishart_prints_gamma_without_mean(run_cli):
    output = run_cli("prior", "dwish(R=4, df=2)", "--effects", 1).out
    assert "gamma(shape=1, rate=2)" in output
    assert "none, unless df is above 2" in output


def test_scalar_and_lkj_quantiles_match_scipy():
    row = longwise.prior("gamma(shape=2, rate=3)", on="precision").table.iloc[0]
    assert_quantiles(row, lambda sd: stats.gamma(2, scale=1 / 3).sf(sd**-2))
    assert_quantiles(longwise.prior("normal(sd=2)", on="sd").table.iloc[0], stats.halfnorm(scale=2).cdf)
    assert_quantiles(longwise.prior("lkj(eta=2)", effects=4).table.iloc[5], stats.beta(3, 3, -1, 2).cdf)
    assert ">1e+99" in repr(longwise.prior("gamma(shape=0.001, rate=0.001)", on="precision"))


def test_model_file_summary_includes_groups_and_residual(run_cli, tmp_path):
    model = f"""data = "visits.csv"
        outcome = [{{ formula = "y ~ t + (1 + t | id)" }}]
        priors = {{ coefficients = "flat()", id.precision = "{WISHART}", residual.sd = "flat()" }}"""
    path = write_study(tmp_path, model)
    output = run_cli("prior", path).out
    assert "mean of the covariance: [[100, 1], [1, 0.1]]" in output
    assert re.search(r"sd +residual +y +improper", output)
    assert_quantiles(
        longwise.prior(path).table.iloc[1], lambda sd: stats.invgamma(2.5, scale=0.15).cdf(sd**2)
    )


def test_formula_is_summarized_as_model():
    table = longwise.prior(
        "sqrt(y) ~ t + ar1(t | id)", simulate_growth_data(), priors={"residual.sd": "exponential(rate=2)"}
    ).table
    assert table["kind"].tolist() == ["sd", "autocorrelation", "sd"]
    assert_quantiles(table.iloc[2], stats.expon(scale=0.5).cdf)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dwish(R=1, df=3)"], "Give its size"),
        (["dwish(R=1, df=2)", "--effects", 3], "'df' must be above 2"),
        (["dwish(R=[[1, 2], [2, 1]], df=3)"], "positive definite"),
        (["dwish(R=[1, 2], df=3)"], "positive definite"),
        (["dwish(1, 3)"], "The prior: name each argument"),
        (["dwish(R=1, df=3"], "The prior"),
        ([WISHART, "--effects", "a,b,c"], "3 names"),
        ([WISHART, "--effects", 0], "above 0"),
        ([WISHART, "--on", "sd"], "Leave it out"),
        (["lkj(eta=1)"], "number of effects"),
        (["lkj(eta=1)", "--effects", 10**12], "past the limit"),
        (["gamma(shape=1, rate=1)"], "an sd, a variance or a precision"),
        (["flat()", "--on", "sd"], "no proper distribution"),
        (["uniform(lower=-2, upper=-1)", "--on", "sd"], "no proper distribution"),
        (["fixed(value=1)"], "not a prior on a covariance"),
        (["absent (1).toml"], "cannot be read"),
        (["model.toml", "--effects", 2], "for a prior's text"),
    ],
)
def test_invalid_arguments_give_status_2(run_cli, arguments, message):
    result = run_cli("prior", *arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err
