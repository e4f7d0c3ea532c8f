import numpy as np
import pandas as pd
import pytest
from arviz_stats.base import array_stats
from scipy import stats
from small_fits import make_visits, run_small_fit, simulate_ar1_counts, simulate_growth

import longwise
from longwise.api.fitting import load_and_prepare_model
from longwise.evaluation.psis import compute_psis_weights
from longwise.evaluation.replicates import Replicator
from longwise.evaluation.sensitivity import POWER, compute_log_priors
from longwise.model.parameters import unflatten_values
from longwise.posterior.draws import DrawSubset

COUNTS = simulate_ar1_counts(200, 5, seed=1)


def test_generating_model_passes_and_misspecified_model_fails():
    data = COUNTS.assign(y=COUNTS["y"].mask(COUNTS.index % 7 == 0))
    true_checks = run_small_fit("y ~ arm + ar1(t | id)", data, family="poisson", draws=150).checks()
    misspecified_checks = run_small_fit("y ~ arm + t + (1 | id)", data, family="poisson", draws=150).checks(
        time="t"
    )
    assert (true_checks.time, true_checks.arm) == ("t", "arm")
    assert true_checks.overall["p"].between(0.005, 0.995).all()
    assert true_checks.across_visits["p"].between(0.005, 0.995).all()
    assert misspecified_checks.across_visits["p"].iloc[-1] > 0.99
    assert true_checks.rootogram["observed"].sum() == data["y"].count()
    assert true_checks.rootogram["observed"].min() >= 5
    means = true_checks.over_time[true_checks.over_time["statistic"] == "mean"]
    assert means["observed"].to_numpy() == pytest.approx(data.groupby(["t", "arm"])["y"].mean().to_numpy())


def test_prior_check_applies_enrolment_rule_without_fit():
    data = COUNTS.assign(y=COUNTS["y"] + (COUNTS["t"] == 0))
    checks = longwise.prior_checks(
        "y ~ 1 + ar1(t | id)",
        data,
        family="poisson",
        enrolled={"at_least_one": "y", "where": "t == 0"},
        priors={"coefficients": "normal(mean=-2, sd=0.1)", "ar1": {"sd": "half_normal(sd=0.1)"}},
    )
    zeros = checks.over_time[checks.over_time["statistic"] == "share of zeros"]
    assert (zeros["upper"][zeros["time"] == 0] == 0).all()
    assert zeros["median"][zeros["time"] > 0].to_numpy() == pytest.approx(np.exp(-np.exp(-2)), abs=0.02)


def test_check_tables_omit_ids_and_single_subject_values():
    data = simulate_growth(21, 3, seed=1).assign(y=lambda rows: rows["y"].mask(rows["id"] == "s020", 987.65))
    data.loc[data["id"] == "s020", ["arm", "t"]] = ["alone", 9]
    checks = longwise.prior_checks("y ~ t + arm + (1 | id)", data)
    text = "".join(table.to_csv() for table in vars(checks).values() if isinstance(table, pd.DataFrame))
    assert not any(private_text in text for private_text in ("s020", "987.6", "alone"))
    assert checks.histogram["observed"].sum() == len(data)


def test_unit_outcome_replicates_preserve_correlation_with_unit_count():
    rng = np.random.default_rng(1)
    subject_effects = rng.normal(size=200)
    rows = pd.DataFrame({"id": np.arange(200), "n": rng.poisson(np.exp(1 + 0.8 * subject_effects))})
    subject_index = np.repeat(rows["id"], rows["n"]).to_numpy()
    rate = np.exp(1 - 0.8 * subject_effects + rng.normal(0, 0.3, 200))[subject_index]
    partners = pd.DataFrame(
        {"id": subject_index, "partner": np.arange(len(subject_index)), "acts": rng.poisson(rate)}
    )
    outcomes = [{"formula": "n ~ (1 | id)"}, {"formula": "acts ~ (1 | id)", "per": "partner"}]
    model = {
        "units": {"partner": {"within": "id", "counts": "n"}},
        "outcome": [outcome | {"family": "poisson"} for outcome in outcomes],
    }
    checks = run_small_fit(model, rows, units={"partner": partners}, draws=150).checks()
    assert checks.overall["p"].between(0.005, 0.995).all()
    assert checks.across_outcomes["upper"].item() < -0.3


def test_unit_checks_are_calibrated_when_latent_process_correlates_with_unit_count():
    """At the true values, disjoint sets of subjects are independent trials, each with a uniform `p`."""
    trial_count, subjects_per_trial, replicate_count = 100, 20, 39
    outcomes = [{"formula": "n ~ ar1(t | id)"}, {"formula": "acts ~ ar1(t | id)", "per": "partner"}]
    model = {
        "units": {"partner": {"within": ["id", "t"], "counts": "n"}},
        "outcome": [outcome | {"family": "poisson"} for outcome in outcomes],
    }
    values = {"correlation ar1 n Intercept acts Intercept": -0.8}
    for name, autocorrelation in ("n", 0.7), ("acts", 0.5):
        values_by_kind = {"coefficient": 0.5, "sd ar1": 1, "autocorrelation ar1": autocorrelation}
        values |= {f"{kind} {name} Intercept": value for kind, value in values_by_kind.items()}
    simulation = longwise.simulate(model, make_visits(trial_count * subjects_per_trial, 3), values, seed=1)
    design, subject_index = (
        load_and_prepare_model(model, simulation.data, simulation.units).design,
        pd.factorize(simulation.data["id"])[0],
    )
    replicator, flat_values = (
        Replicator(design, subject_index),
        np.tile(simulation.truth["value"], (replicate_count, 1)),
    )
    acts = replicator.observed[1]

    def compute_mean_p_value(stored_effects):
        draws = DrawSubset(design, flat_values, stored_effects, np.zeros(replicate_count, int))
        replicates = replicator.draw_replicates(draws, np.random.default_rng(2))[1]
        by_trial = pd.DataFrame(np.vstack([acts.y, *replicates]).T).groupby(
            subject_index[acts.row_index] // subjects_per_trial
        )
        statistics = np.array([by_trial.mean(), by_trial.std()])
        return (1 + np.sign(statistics[..., 1:] - statistics[..., :1]).mean(axis=(1, 2))) / 2

    tolerance = 4 / np.sqrt(12 * trial_count)
    assert compute_mean_p_value(
        {"ar1": simulation.effects["ar1"].iloc[:, -2:].to_numpy()[None]}
    ) == pytest.approx(0.5, abs=tolerance)
    assert (
        compute_mean_p_value({}) > 0.5 + tolerance
    ).all()  # The effects are not conditioned on the unit counts.


def test_small_time_bin_is_merged_with_nearest_bin():
    data = simulate_growth(100, 7, seed=1)
    data["t"] += (data["t"] > 0) * np.random.default_rng(1).uniform(-0.2, 0.2, len(data))
    table = longwise.prior_checks("y ~ t + (1 | id)", data).over_time.query("statistic == 'mean'")
    assert table["subjects"].min() >= len(data) / 24
    assert table[["time", "subjects"]].iloc[0].tolist() == [0, 100]


def test_psis_matches_arviz():
    ratios = np.random.default_rng(1).normal(size=(1000, 3)) * [0.3, 1, 3]
    weights, shapes = compute_psis_weights(ratios)
    expected_weights, expected_shapes = array_stats.psislw(-ratios.T)
    assert shapes == pytest.approx(expected_shapes, abs=0.03)
    assert np.exp(weights.T) == pytest.approx(np.exp(expected_weights), rel=0.05)


def test_power_scaling_flags_only_informative_prior():
    data = simulate_growth(60, 4, seed=1)
    informative_fit = run_small_fit(
        "y ~ t + (1 | id)", data, priors={"coefficients": {"t": "normal(mean=0.3, sd=0.04)"}}
    )
    table = informative_fit.checks().sensitivity.set_index("term")
    assert table.loc["t", ["sensitive", "prior"]].tolist() == [True, "coefficients"]
    assert table.loc["t", "shift"] < -0.5
    log_prior = sum(
        compute_log_priors(
            informative_fit.design, informative_fit.prepared_model.priors, get_pooled_values(informative_fit)
        ).values()
    )
    weights = [np.exp((power - 1) * log_prior)[None] for power in (1 / POWER, POWER)]
    slope = informative_fit.get_parameter_values().coefficients[..., 1].reshape(1, -1)
    assert table.loc["t", "sensitivity"] == pytest.approx(
        array_stats.power_scale_sense(slope, *weights, 1 / POWER, POWER), rel=0.03
    )
    assert not run_small_fit("y ~ t + (1 | id)", data).checks().sensitivity["sensitive"].any()


def get_pooled_values(fit):
    return unflatten_values(fit.design, fit.samples.values.reshape(-1, len(fit.samples.is_free)))


def test_log_priors_are_densities_of_named_quantities():
    priors = {
        "coefficients": "normal(mean=0, sd=10)",
        "id": {"covariance": "inverse_wishart(df=4, scale=1)"},
        "residual": {"precision": "gamma(shape=2, rate=3)"},
    }
    fit = run_small_fit("y ~ t + (1 + t | id)", simulate_growth(20, 4, seed=1), priors=priors, draws=10)
    values = get_pooled_values(fit)
    log_priors = compute_log_priors(fit.design, fit.prepared_model.priors, values)
    assert (
        np.ptp(log_priors["id"] - stats.invwishart(4, np.eye(2)).logpdf(values.compute_covariance("id").T))
        < 1e-9
    )
    assert (
        np.ptp(log_priors["residual"] - stats.gamma(2, scale=1 / 3).logpdf(values.family[0][:, 0] ** -2))
        < 1e-9
    )
    assert (
        np.ptp(log_priors["coefficients"] - stats.norm(0, 10).logpdf(values.coefficients).sum(axis=1)) < 1e-9
    )
