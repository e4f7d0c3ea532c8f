"""Nominal outcomes, links, bounds and other tools' family names, from the model's keys to its results."""

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_design
from known_posteriors import make_known_fit, make_visit_data
from scipy import stats
from scipy.special import logit, softmax
from small_fits import run_small_fit

import longwise
from longwise.errors import LongwiseError

DATA = make_visit_data()


def test_nominal_fit_recovers_the_log_odds_and_is_stored(tmp_path):
    counts = {"walk": 100, "bus": 200, "car": 400}
    data = pd.DataFrame({"mode": np.repeat(list(counts), list(counts.values()))})
    run_small_fit("mode ~ 1", data, family="nominal", levels=list(counts)).save(
        tmp_path / "fit", report=False
    )
    summary = longwise.load(tmp_path / "fit").summary
    assert summary["group"].tolist() == ["category[bus]", "category[car]"]
    assert (np.abs(summary["mean"] - np.log([2, 4])) < 0.01 + 4 * summary["mcse"]).all()
    np.testing.assert_allclose(summary["sd"], np.sqrt(1 / 100 + 1 / np.array([200, 400])), rtol=0.15)


@pytest.mark.parametrize(("kind", "tolerance"), [("mean", 1e-12), ("draw", 0.045)])
def test_nominal_prediction_has_each_categorys_probability(kind, tolerance):
    values = {"coefficient category[b] site z": 1, "coefficient category[c] site Intercept": -1}
    fit = make_known_fit("site ~ z", DATA, values, family="nominal", draws=1000)
    table = fit.predict(pd.DataFrame({"z": [0.5]}), kind=kind, draws=2000)
    assert table["outcome"].tolist() == [f"site == '{level}'" for level in "abc"]
    np.testing.assert_allclose(table["mean"], softmax([0, 0.5, -1]), atol=tolerance)


def test_nominal_prior_keys_select_all_categories_or_one():
    priors = {
        "coefficients.z": "normal(mean=1, sd=0.001)",
        "coefficients.category[c].z": "normal(mean=2, sd=0.001)",
    }
    summary = run_small_fit("site ~ z", DATA, family="nominal", priors=priors).summary
    assert summary.query("term == 'z'")["mean"].tolist() == pytest.approx([1, 2], abs=0.001)


@pytest.mark.parametrize("mean", ["typical", "population"])
def test_probit_odds_ratio_is_that_of_the_probabilities(mean):
    fit = make_known_fit(
        "b ~ arm + (1 | id)", DATA, {"coefficient b arm[drug]": 0.7}, family="bernoulli", link="probit"
    )
    expected = np.exp(logit(stats.norm.cdf(0.7 / (1 if mean == "typical" else np.sqrt(2)))))
    assert fit.quantity(compare="arm", contrast="odds ratio", mean=mean)["estimate"][0] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize(
    "keys", [{"family": "ordinal", "link": "probit"}, {"family": "beta", "bounds": [0, 20]}]
)
def test_contrast_without_odds_defaults_to_a_difference(keys):
    assert (
        make_known_fit("n ~ arm + (1 | id)", DATA, {}, **keys).quantity(compare="arm")["contrast"][0]
        == "difference"
    )


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"family": "negbinomial"}, 'family = "negative_binomial"'),
        ({"family": "nbinom2"}, 'family = "negative_binomial"'),
        ({"family": "nbinom1"}, "a different model"),
        ({"family": "truncated_nbinom2"}, "hurdle_negative_binomial"),
        ({"family": "Gamma(link = 'log')"}, 'family = "gamma"'),
        ({"family": "betabinomial"}, 'family = "beta_binomial"'),
        ({"family": "bernoulli", "link": "log"}, "link must be one of"),
        ({"family": "beta"}, "cannot equal a bound"),
        ({"family": "ordered_beta", "bounds": [0, 0.5]}, "within bounds"),
        ({"family": "ordered_beta", "bounds": [1, 0]}, "two increasing"),
        ({"family": "hurdle_gamma", "censor_above": 3}, "cannot be censored"),
    ],
)
def test_invalid_family_key_gets_advice(keys, expected_message):
    with pytest.raises(LongwiseError, match=expected_message):
        make_design("b ~ arm", DATA, **keys)
