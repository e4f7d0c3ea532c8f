import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp
from small_fits import make_visits, run_small_fit, simulate_ar1_counts, simulate_growth
from typer.testing import CliRunner

import longwise
from longwise.cli import app
from longwise.evaluation.cross_validation import comparison
from longwise.evaluation.cross_validation.scores import (
    SubjectScorer,
    SubjectScores,
    compute_bridge_elpd,
    compute_held_out_elpd,
    compute_psis_scores,
)

pytestmark = pytest.mark.filterwarnings("ignore::longwise.ConvergenceWarning")
RUN_OPTIONS = {"workers": 1, "progress": False}
PRIORS = {
    "coefficients": "normal(mean=0, sd=20)",
    "id": {"sd": "half_normal(sd=3)"},
    "residual": {"sd": "half_normal(sd=3)"},
}


def test_data_generating_model_ranks_first():
    data = simulate_ar1_counts(100, 6, seed=2)
    terms = {"none": "", "intercepts": "+ (1 | id)", "ar1": "+ ar1(t | id)"}
    fits = {
        name: run_small_fit(f"y ~ arm {term}", data, family="poisson", draws=150)
        for name, term in terms.items()
    }
    table = longwise.compare(fits, folds=0, **RUN_OPTIONS).table
    assert table["model"].tolist() == ["ar1", "intercepts", "none"]
    assert (table["difference"] < -2 * table["difference_se"])[1:].all()
    assert (table["subjects"] == 100).all()


def test_subjects_without_values_do_not_inflate_standard_errors():
    data = simulate_ar1_counts(30, 6, seed=2)
    data["y"] = data["y"].mask(data["id"].isin(data["id"].unique()[:10]))
    formulas = {"none": "y ~ 1 + (1 | id)", "time": "y ~ t + (1 | id)"}
    fits = {name: run_small_fit(formula, data, draws=100) for name, formula in formulas.items()}
    result = longwise.compare(fits, folds=0, **RUN_OPTIONS)
    assert (result.table["subjects"] == 20).all()
    elpd = result.subjects.pivot(index="id", columns="model", values="elpd")[result.table["model"]].to_numpy()
    assert elpd.shape == (20, 2)
    assert (elpd < -1).all()
    np.testing.assert_allclose(result.table["se"], np.sqrt(20 * elpd.var(axis=0, ddof=1)))


def compute_log_marginal_likelihood(y):
    """Omits a constant. The coefficients are integrated analytically, and the two log sds on a grid."""
    subject_sd, residual_sd = np.exp(
        np.meshgrid(np.linspace(-6, 3, 120), np.linspace(-1.5, 1.5, 120))
    ).reshape(2, -1)
    covariance = subject_sd[:, None, None] ** 2 + residual_sd[:, None, None] ** 2 * np.eye(4)
    precision, x = np.linalg.inv(covariance), np.c_[np.ones(4), np.arange(4)]
    information, linear_term = len(y) * x.T @ precision @ x + np.eye(2) / 400, x.T @ precision @ y.sum(axis=0)
    quadratic_form = (precision * (y.T @ y)).sum(axis=(1, 2))
    quadratic_form -= (linear_term * np.linalg.solve(information, linear_term[..., None])[..., 0]).sum(axis=1)
    log_determinants = (
        len(y) * np.linalg.slogdet(2 * np.pi * covariance)[1] + np.linalg.slogdet(information)[1]
    )
    log_prior = sum(stats.norm.logpdf(sd, 0, 3) + np.log(sd) for sd in (subject_sd, residual_sd))
    return logsumexp(log_prior - (quadratic_form + log_determinants) / 2)


def test_gaussian_scores_match_exact_leave_one_out():
    data = simulate_growth(14, 4, seed=1)
    data.loc[data["id"] == "s000", "y"] += [9, 13, 8, 12]  # an outlier, for which importance sampling fails
    scores = longwise.compare(run_small_fit("y ~ t + (1 | id)", data, priors=PRIORS), **RUN_OPTIONS).subjects
    assert scores["refitted"][0]
    assert not scores["refitted"].all()
    y = data["y"].to_numpy().reshape(14, 4)
    exact = np.array(
        [
            compute_log_marginal_likelihood(y) - compute_log_marginal_likelihood(np.delete(y, i, axis=0))
            for i in range(14)
        ]
    )
    assert (abs(scores["elpd"] - exact) < 4 * scores["mcse"]).all()
    assert scores["mcse"].median() < 0.05


def test_outlier_in_a_shared_fold_is_refitted_alone(monkeypatch):
    def mark_four_unreliable(estimates):
        return replace(compute_psis_scores(estimates), is_reliable=np.arange(14) >= 4)

    monkeypatch.setattr(comparison, "compute_psis_scores", mark_four_unreliable)
    data = simulate_growth(14, 4, seed=1)
    data.loc[data["id"] == "s000", "y"] += [9, 13, 8, 12]
    fit = run_small_fit("y ~ t + (1 | id)", data, priors=PRIORS)
    outlier = longwise.compare(fit, folds=2, **RUN_OPTIONS).subjects.iloc[0]
    y = data["y"].to_numpy().reshape(14, 4)
    exact = compute_log_marginal_likelihood(y) - compute_log_marginal_likelihood(y[1:])
    assert abs(outlier["elpd"] - exact) < 4 * outlier["mcse"]


def test_outlier_beyond_bridge_sampling_makes_the_comparison_unreliable():
    data = simulate_growth(14, 4, seed=1)
    data.loc[data["id"] == "s000", "y"] += [19, 26, 16, 24]
    result = longwise.compare(run_small_fit("y ~ t + (1 | id)", data, priors=PRIORS), **RUN_OPTIONS)
    assert not result.reliable
    assert any("1 subject are NOT reliable" in notice for notice in result.notices)


def test_noise_in_the_likelihoods_does_not_bias_the_scores():
    rng = np.random.default_rng(1)
    exact = rng.normal(0, 0.2, (1000, 200))
    noisy = compute_psis_scores(exact + rng.normal(-0.08, 0.4, (2, 1000, 200)))
    differences = noisy.elpd + logsumexp(-exact, axis=0) - np.log(1000)
    assert abs(differences.mean()) < 4 * differences.std() / np.sqrt(200)


def test_stored_fits_of_transformed_and_untransformed_outcomes_have_equal_elpd(tmp_path):
    data = simulate_growth(30, 4, seed=1).assign(site=np.repeat(list("abcde"), 24))
    models = {"plain": "y ~ t + (1 | id)", "scaled": "I(y / 100) ~ t + (1 | id)", "pooled": "y ~ t"}
    models["sites"] = "y ~ t + (1 | site) + (1 | id)"
    for name, model in models.items():
        rows = data.sample(frac=1, random_state=1) if name == "scaled" else data
        keys = {"subject": "site"} if name == "sites" else {}
        run_small_fit(model, rows, draws=200, **keys).save(tmp_path / name, report=False)
    directories = [str(tmp_path / name) for name in models]
    with pytest.raises(longwise.ModelError, match="subjects differ"):
        longwise.compare(*directories, **RUN_OPTIONS)
    table = (
        longwise.compare(*directories, subject="id", folds=0, **RUN_OPTIONS)
        .table.set_index("model")
        .loc[directories]
    )
    plain, scaled, pooled, sites = table["elpd"]
    assert abs(plain - scaled) < 4 * np.hypot(*table["mcse"][:2])
    assert pooled < min(plain, sites) - 10
    result = CliRunner().invoke(app, ["compare", *directories[::2], "--workers", "1", "--folds", "0"])
    assert result.stdout.index("plain") < result.stdout.index("pooled")


def test_fits_of_different_data_raise():
    data = simulate_growth(10, 3, seed=1)
    first = run_small_fit("y ~ (1 | id)", data, draws=10)
    for other in data[:-1], data.assign(y=data["y"].mask(data.index == 4, 1.0)):
        with pytest.raises(longwise.DataError, match="not fits of the same data"):
            longwise.compare(first, run_small_fit("y ~ (1 | id)", other, draws=10), **RUN_OPTIONS)


def test_refits_agree_with_importance_sampling_for_units_totals_and_sites():
    rows = make_visits(40, 2).assign(n=np.tile([1, 2, 3, 4], 20), site=np.repeat(list("abcd"), 20))
    formula = "acts ~ (1 | site) + (1 | id) + (1 | partner)"
    model = {
        "units": {"partner": {"within": ["id", "t"], "counts": "n"}},
        "outcome": {"formula": formula, "family": "poisson", "per": "partner", "total": "sum"},
        "enrolled": {"at_least_one": "acts", "where": "t == 0"},
        "priors": {"site": {"sd": "fixed(value=0.5)"}},
    }
    values = {"Intercept": 0.5, **{f"sd {group} Intercept": 0.5 for group in ("site", "id", "partner")}}
    simulation = longwise.simulate(model, rows, values, listed=1, seed=1)
    fit = run_small_fit(simulation.model, simulation.data, units=simulation.units, draws=300)
    scorer = SubjectScorer(fit.design, fit.prepared_model.priors, np.arange(80) // 2, draw_count=300, seed=0)
    estimates = scorer.estimate_subject_likelihoods(fit.samples)
    psis_scores, subject_indices = compute_psis_scores(estimates), np.array([7])
    refit = pickle.loads(pickle.dumps(scorer)).refit_without_subjects(subject_indices)
    held_out_estimates, full_estimates = refit["estimates"], estimates[..., subject_indices]
    for elpd, errors in (
        compute_held_out_elpd(held_out_estimates),
        compute_bridge_elpd(held_out_estimates, full_estimates),
    ):
        error = np.hypot(
            SubjectScores.compute_mcse(psis_scores.batch_errors[:, subject_indices]),
            SubjectScores.compute_mcse(errors),
        )
        assert abs(psis_scores.elpd[subject_indices] - elpd) < 4 * error


def test_likelihood_noise_does_not_inflate_pareto_k():
    rng, rows = np.random.default_rng(1), make_visits(600, 5)
    rows["y"] = rng.poisson(np.exp(1.5 + np.repeat(rng.normal(0, 0.7, 600), 5)))
    fit = run_small_fit("y ~ t + (1 | id)", rows, family="poisson", draws=250)
    assert longwise.compare(fit, folds=0, **RUN_OPTIONS).subjects["pareto_k"].max() < 0.6
