"""Gross misfit is named with a remedy, and the model that generated the data is not flagged."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from small_studies import run_short_fit, write_study

import longwise
from longwise.evaluation.misfit import find_misfits

SUBJECT_COUNT, VISIT_COUNT = 150, 4
ROW_COUNT = SUBJECT_COUNT * VISIT_COUNT
SUBJECT_INDEX = np.arange(SUBJECT_COUNT).repeat(VISIT_COUNT)
VISITS = pd.DataFrame({"id": SUBJECT_INDEX, "t": np.tile(np.arange(VISIT_COUNT), SUBJECT_COUNT), "n": 20})
FORMULA = "y ~ t + (1 | id)"
SAMPLERS = {
    "normal": lambda rng, eta: rng.normal(eta),
    "t": lambda rng, eta: eta + rng.standard_t(2, ROW_COUNT),
    "log-normal": lambda rng, eta: rng.lognormal(eta, 1.2),
    "gamma": lambda rng, eta: rng.gamma(0.5, np.exp(eta)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "overdispersed": lambda rng, eta: rng.poisson(np.exp(eta) * rng.gamma(0.7, 1 / 0.7, ROW_COUNT)),
    "zero-inflated": lambda rng, eta: rng.poisson(3 * np.exp(eta)) * (rng.random(ROW_COUNT) < 0.75),
    "beta-binomial": lambda rng, eta: rng.binomial(20, rng.beta(2, 2, ROW_COUNT)),
    "slider": lambda rng, eta: rng.normal(30 * eta - 30, 35).clip(0, 100).round(),
    "semicontinuous": lambda rng, eta: rng.gamma(1, np.exp(eta)) * (rng.random(ROW_COUNT) < 0.6),
    "binary": lambda rng, eta: 1 * (rng.normal(eta) > 1.5),
    "heteroscedastic": lambda rng, eta: rng.normal(eta, 1 + 4 * (VISITS["t"] == 3)),
    "curved": lambda rng, eta: rng.normal(eta + 3 * (VISITS["t"] == 1)),
}


def simulate_data(distribution):
    rng = np.random.default_rng(0)
    eta = 1.5 + 0.1 * VISITS["t"].to_numpy() + rng.normal(0, 0.5, SUBJECT_COUNT)[SUBJECT_INDEX]
    return VISITS.assign(y=SAMPLERS[distribution](rng, eta))


@pytest.mark.parametrize(
    ("distribution", "family", "expected"),
    [
        ("overdispersed", "poisson", '"negative_binomial"'),
        ("zero-inflated", "negative_binomial", '"zero_inflated_negative_binomial"'),
        ("beta-binomial", "binomial", '"beta_binomial"'),
        ("slider", "gaussian", '"ordered_beta" with bounds = [0, 100]'),
        ("slider", "poisson", '"ordered_beta"'),
        ("semicontinuous", "gaussian", '"hurdle_gamma"'),
        ("t", "gaussian", '"student_t"'),
        ("log-normal", "gaussian", '"log_normal"'),
        ("gamma", "log_normal", '"gamma"'),
        ("binary", "gaussian", '"bernoulli"'),
        ("heteroscedastic", "gaussian", "Try dispersion"),
        ("binary", "poisson", '"bernoulli"'),
        ("curved", "gaussian", "more flexible mean"),
    ],
)
def test_wrong_model_is_named_with_remedy(distribution, family, expected):
    keys = {"trials": "n"} if family == "binomial" else {}
    (message,) = find_misfits(run_short_fit(FORMULA, simulate_data(distribution), family=family, **keys))
    assert expected in message


@pytest.mark.parametrize(
    ("distribution", "family"),
    [
        ("normal", "gaussian"),
        ("t", "student_t"),
        ("log-normal", "log_normal"),
        ("poisson", "poisson"),
        ("overdispersed", "negative_binomial"),
        ("semicontinuous", "hurdle_gamma"),
    ],
)
def test_generating_model_is_not_flagged(distribution, family):
    assert find_misfits(run_short_fit(FORMULA, simulate_data(distribution), family=family)) == ()


def test_ignored_clustering_is_flagged():
    data = simulate_data("normal")
    data["y"] += np.random.default_rng(1).normal(0, 2, SUBJECT_COUNT)[SUBJECT_INDEX]
    (message,) = find_misfits(run_short_fit("y ~ t", data, subject="id"))
    assert "random intercept" in message


def test_dropout_at_random_is_not_flagged():
    rng = np.random.default_rng(0)
    data = VISITS.assign(y=rng.poisson(np.exp(rng.normal(-0.5, 1.5, SUBJECT_COUNT)[SUBJECT_INDEX])))
    had_earlier_event = data.groupby("id")["y"].cumsum() > data["y"]
    assert find_misfits(run_short_fit(FORMULA, data[~had_earlier_event], family="poisson")) == ()


def test_small_discrepancy_in_large_sample_is_not_flagged():
    """A variance of 1.2 times the mean is 14 standard errors from Poisson at this size."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"y": rng.poisson(rng.gamma(25, 5 / 25, 10_000))})
    checks = run_short_fit("y ~ 1", data, family="poisson").checks(replicates=50)
    assert checks.overall.set_index("statistic").loc["sd", "p"] == 0
    assert checks.misfits == ()


def test_terminal_and_report_name_misfit_without_changing_exit_status(tmp_path, run_cli):
    data = simulate_data("overdispersed")
    model = write_study(
        tmp_path, 'data = "visits.csv"\n[[outcome]]\nformula = "y ~ 1"\nfamily = "poisson"', data
    )
    result = run_cli("fit", model, "--out", tmp_path / "fit", "--seed", 1, "--threads", 1)
    header = (tmp_path / "fit" / "report.html").read_text("utf-8").partition("</header>")[0]
    assert result.status == 0
    for text in " ".join(result.out.split()), header:
        assert f"{(data['y'] == 0).mean():.0%} zeros observed against" in text
        assert "negative_binomial" in text


def censor_outcome(data, kind):
    """Censor `y` independently of its values, with a different limit in each row."""
    rng, y = np.random.default_rng(1), data["y"].to_numpy(float)
    limit = rng.uniform(*np.quantile(y, [0.1, 0.9]), ROW_COUNT)
    if kind == "interval":
        is_censored, start = rng.random(ROW_COUNT) < 0.5, np.floor(y / 2) * 2
        codes = np.where(is_censored, "interval", "none")
        return data.assign(y=np.where(is_censored, start, y), code=codes, end=start + 2)
    is_censored = y < limit if kind == "left" else y > limit
    return data.assign(y=np.where(is_censored, limit, y), code=np.where(is_censored, kind, "none"))


@pytest.mark.parametrize("kind", ["left", "right", "interval"])
def test_flagged_censoring_passes_generating_model(kind):
    data = simulate_data("normal")
    keys = {"censored": "code"} | ({"censored_to": "end"} if kind == "interval" else {})
    fit = run_short_fit(FORMULA, censor_outcome(data, kind), draws=100, **keys)
    checks = fit.checks(replicates=100)
    assert checks.overall["p"].between(0.01, 0.99).all()
    assert checks.misfits == ()
    # The imputed data's mean estimates the mean before censoring.
    assert checks.overall["observed"].iloc[0] == pytest.approx(data["y"].mean(), abs=4 * stats.sem(data["y"]))
    assert fit.checks(prior=True, replicates=20).overall["p"].isna().all()


@pytest.mark.parametrize(
    ("distribution", "kind", "expected"),
    [("log-normal", "right", "log_normal"), ("t", "interval", "student_t"), ("t", "left", "student_t")],
)
def test_flagged_censoring_still_detects_wrong_family(distribution, kind, expected):
    keys = {"censored": "code"} | ({"censored_to": "end"} if kind == "interval" else {})
    data = censor_outcome(simulate_data(distribution), kind)
    (message,) = find_misfits(run_short_fit(FORMULA, data, **keys))
    assert expected in message


def test_flags_at_one_limit_give_checks_of_that_limit():
    data = simulate_data("normal")
    recorded = data.assign(y=data["y"].clip(lower=1.5), is_below=data["y"] <= 1.5)
    flag_checks = run_short_fit(FORMULA, recorded, left_censored="is_below").checks(replicates=50)
    limit_checks = run_short_fit(FORMULA, data, censor_below=1.5).checks(replicates=50)
    for checks in flag_checks, limit_checks:
        assert checks.overall["observed"].iloc[0] == pytest.approx(recorded["y"].mean())
        assert checks.overall["p"].between(0.01, 0.99).all()


def test_checks_by_time_follow_visit_order():
    names = ["screening", "dosing", "recovery", "discharge"]
    data = simulate_data("normal").assign(visit=np.array(names)[VISITS["t"]])
    model = {"outcome": {"formula": "y ~ visit + (1 | id)"}, "time": "visit"}
    ordered = longwise.prior_checks(model | {"levels": {"visit": names}}, data, replicates=10)
    wide = data.pivot(index="id", columns="t", values="y")
    assert ordered.over_time["time"].unique().tolist() == names
    assert ordered.across_visits["observed"].iloc[-1] == pytest.approx(wide[0].corr(wide[3]))
    assert longwise.prior_checks(model, data, replicates=10).across_visits.empty
