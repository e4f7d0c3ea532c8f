import json
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_design
from scipy import stats
from small_fits import run_small_fit

from longwise.design.priors.draws import draw_values
from longwise.design.priors.resolution import resolve_priors
from longwise.design.priors.scaling import estimate_location_and_scale
from longwise.errors import ModelError
from longwise.priors.distributions import HalfT, Normal
from longwise.priors.rules import DEFAULT_PRIOR_RULES, PriorRules

_rng = np.random.default_rng(0)
_subjects = np.arange(120).repeat(4)
DATA = pd.DataFrame(
    {"id": _subjects, "t": np.tile(range(4), 120), "arm": _subjects % 2, "site": _subjects // 2 % 10}
)
DATA = DATA.assign(n=_rng.poisson(3, 480), event=_rng.integers(0, 2, 480), grade=_rng.integers(0, 4, 480))


def get_sd_prior(priors, group):
    return priors.groups[group].blocks[0].sds[0].distribution


@pytest.mark.parametrize("estimates", [[0.20, 0.21, 0.19], [0.2, 0.2, 0.2]])
def test_scale_is_at_least_known_sd(estimates):
    data = pd.DataFrame({"study": list("abc"), "y": estimates, "se": [0.1, 0.5, 0.5]})
    design = make_design("y ~ (1 | study)", data, known_sd="se")
    assert estimate_location_and_scale(design.responses[0], DEFAULT_PRIOR_RULES) == pytest.approx(
        (0.2, np.sqrt(0.17))
    )


@pytest.mark.parametrize("terms", ["arm", "factor(t) * arm * factor(site)"])
def test_prior_variance_of_log_rate_is_independent_of_coefficient_count(terms):
    design = make_design(f"n ~ {terms}", DATA, family="poisson")
    coefficients = draw_values(
        design, resolve_priors(design, {}), np.random.default_rng(1), (2000,)
    ).coefficients
    variances = (coefficients @ design.responses[0].predictors[0].matrix.T).var(axis=1)
    assert variances.mean() == pytest.approx(4, abs=4 * stats.sem(variances) + 0.02)  # sds have three figures


def test_effects_of_log_rate_share_total_scale():
    design = make_design("n ~ (1 + t | id) + (1 | site) + ar1(t | id)", DATA, family="poisson")
    priors = resolve_priors(design, {})
    assert {get_sd_prior(priors, group) for group in design.groups} == {HalfT(3, 0.5)}


def test_log_scale_follows_dispersion_and_ignores_exposure():
    """Half the rates are 0, so E[rate^2] / E[rate]^2 = 2; with a tenth positive it is 10."""
    exposure = np.tile([1e6, 3e6], 10)
    for positive_count, ratio in ((10, 2), (2, 10)):
        data = pd.DataFrame({"n": exposure * (np.arange(20) < positive_count), "exposure": exposure})
        design = make_design("n ~ offset(log(exposure))", data, family="poisson")
        _, scale = estimate_location_and_scale(design.responses[0], DEFAULT_PRIOR_RULES)
        assert scale == pytest.approx(max(1, np.sqrt(np.log(ratio))))


def test_large_rate_ratio_is_not_shrunk():
    counts = np.random.default_rng(2).poisson(0.5 * 10.0 ** DATA["arm"])
    fit = run_small_fit("n ~ arm + factor(t) + factor(site)", DATA.assign(n=counts), family="poisson")
    arm = fit.summary.query("term == 'arm'").iloc[0]
    # In a balanced design the maximum likelihood estimate is the ratio of the arms' totals.
    expected = np.log(counts[DATA["arm"] == 1].sum() / counts[DATA["arm"] == 0].sum())
    assert arm["mean"] == pytest.approx(expected, abs=0.25 * arm["sd"] + 4 * arm["mcse"])


@pytest.mark.parametrize(
    ("formula", "family", "other_count"),
    [
        ("event ~ arm + ar1(t | id)", "bernoulli", 2),
        ("event ~ factor(t) * arm + (1 | id) + ar1(t | id)", "bernoulli", 9),
        ("grade ~ arm + car1(t | id)", "ordinal", 4),
    ],
)
def test_binary_process_prior_cancels_volume_of_other_parameters(formula, family, other_count):
    design = make_design(formula, DATA, family=family)
    prior = get_sd_prior(resolve_priors(design, {}), "car1" if family == "ordinal" else "ar1")
    sds = np.array([0.1, 1.0, 3.0, 10.0])
    log_volume = other_count / 2 * np.log(sds**2 + np.pi**2 / 3)
    expected = stats.t(4, scale=np.pi / np.sqrt(12)).logpdf(sds)
    assert np.ptp(prior.log_density(sds) + log_volume - expected) < 0.03  # the scale has three figures


def test_logit_intercepts_keep_wide_sd_prior():
    design = make_design("event ~ arm + (1 | id)", DATA, family="bernoulli")
    assert get_sd_prior(resolve_priors(design, {}), "id") == HalfT(3, 2.5)


def test_standardised_keys_replace_defaults_of_one_outcome():
    model = {
        "outcome": [{"formula": f"{y} ~ arm + t + (1 | id)", "family": "poisson"} for y in ("n", "grade")]
    }
    texts = {"standardised.coefficients.n": "normal(sd=2.5)", "standardised.sd.n": "half_t(df=3, scale=2.5)"}
    priors = resolve_priors(make_design(model, DATA), texts)
    by_prior = {prior.distribution: prior.indices.tolist() for prior in priors.coefficients[1:]}
    assert by_prior == {Normal(0, 2.5): [1, 2], Normal(0, 1.41): [4, 5]}
    assert [sd.distribution for sd in priors.groups["id"].blocks[0].sds] == [HalfT(3, 2.5), HalfT(3, 1)]
    assert sum(not note.default for note in priors.notes) == 2


def test_standardised_key_rejects_other_distributions():
    with pytest.raises(ModelError, match=r"standardised.sd.*half_t"):
        resolve_priors(make_design("n ~ (1 | id)", DATA), {"standardised.sd": "fixed(value=1)"})


def test_rules_round_trip_through_json_and_are_stored_in_priors():
    rules = replace(DEFAULT_PRIOR_RULES, log_total_effect_scale=None)
    design = make_design("n ~ (1 | id)", DATA, family="poisson")
    priors = resolve_priors(design, {}, PriorRules(**json.loads(json.dumps(asdict(rules)))))
    assert priors.rules == rules
    assert get_sd_prior(priors, "id") == HalfT(3, 2.5)
