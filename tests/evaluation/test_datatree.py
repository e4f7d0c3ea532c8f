import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from small_fits import make_visits, run_small_fit, simulate_growth

import longwise
from longwise.errors import ModelError

PRIORS = {"coefficients": "normal(mean=5, sd=10)"}


@pytest.fixture(scope="module")
def data():
    rows = simulate_growth(40, 3, 1)
    rows.loc[[4, 6, 7, 8], "y"] = np.nan
    return rows


@pytest.fixture(scope="module")
def fit(data):
    return run_small_fit("y ~ t + (1 | id)", data, priors=PRIORS)


@pytest.fixture(scope="module")
def tree(fit):
    return fit.to_datatree("all")


@pytest.fixture(scope="module")
def count_fit():
    rng, rows = np.random.default_rng(2), make_visits(48, 3)
    rows["site"] = rows.index // 18
    effects = np.repeat(rng.normal(0, 0.6, 48), 3) + rng.normal(0, 0.3, 8)[rows["site"]]
    rows["y"] = rng.poisson(np.exp(1 + effects))
    return run_small_fit("y ~ t + (1 | id) + (1 | site)", rows, family="poisson", draws=600)


def test_log_likelihood_matches_multivariate_normal(data, fit, tree):
    log_likelihood, errors = tree["log_likelihood"]["outcomes"], []
    draws = fit.draws(["Intercept", "t", "sd id Intercept", "sd residual"])
    for chain, draw in (0, 0), (0, 250), (1, 499):
        intercept, slope, subject_sd, residual_sd = draws.loc[chain, draw]
        for subject, rows in data.dropna().groupby("id"):
            covariance = subject_sd**2 + residual_sd**2 * np.eye(len(rows))
            expected = stats.multivariate_normal.logpdf(rows["y"], intercept + slope * rows["t"], covariance)
            errors.append(log_likelihood.sel(chain=chain, draw=draw, subject=subject).item() - expected)
    assert np.abs(errors).max() < 1e-6


@pytest.mark.filterwarnings("ignore:.*(Pareto|NOT reliable)")  # neither estimate refits
@pytest.mark.parametrize("name", ["fit", "count_fit"])
def test_loo_agrees_with_compare(name, request):
    fit = request.getfixturevalue(name)
    comparison = longwise.compare({"a": fit, "b": fit}, folds=0, progress=False).table.iloc[0]
    loo = az.loo(fit.to_datatree("log_likelihood", seed=1))
    assert loo.n_data_points == {"fit": 39, "count_fit": 48}[name]
    assert loo.elpd == pytest.approx(comparison["elpd"], abs=3 * np.sqrt(2) * comparison["mcse"])


def test_arviz_compares_transformed_outcomes_on_data_scale(data, fit, tree):
    other_fit = run_small_fit("I(y^3) ~ t + (1 | id)", data, draws=1000)
    table = az.compare({"plain": tree, "cube": other_fit.to_datatree("log_likelihood")}, round_to="none")
    expected = longwise.compare({"plain": fit, "cube": other_fit}, folds=0, progress=False).table
    for row in expected.itertuples():
        assert table.loc[row.model, "elpd"] == pytest.approx(row.elpd, abs=3 * np.sqrt(2) * row.mcse)


def test_predictive_groups_match_data_and_model(data, fit, tree):
    observed = tree["observed_data"]["y"]
    assert np.array_equal(observed, data["y"].dropna())
    assert np.array_equal(observed["y_row"], data.dropna().index + 1)
    draws = fit.draws(["Intercept", "sd id Intercept", "sd residual"]).to_numpy().T
    z = (tree["posterior_predictive"]["y"].to_numpy()[..., 0].ravel() - draws[0]) / np.hypot(*draws[1:])
    assert stats.kstest(z, "norm").pvalue > 1e-3
    assert stats.kstest(tree["prior"]["coefficient"].to_numpy().ravel(), stats.norm(5, 10).cdf).pvalue > 1e-3
    expected = stats.norm.logpdf(tree["posterior"]["coefficient"], 5, 10).sum(axis=2)
    assert tree["log_prior"]["coefficients"].to_numpy() == pytest.approx(expected)


def test_arviz_plots_run(tree, count_fit):
    count_tree = count_fit.to_datatree("posterior_predictive", draws=50)
    assert count_tree["posterior_predictive"]["y"].dtype == np.int64
    assert np.isin(count_tree["posterior"]["draw"], count_fit.samples.effect_draw_indices).all()
    collections = [
        az.plot_ppc_dist(tree, num_samples=5, backend="matplotlib"),
        az.plot_ppc_dist(tree, group="prior_predictive", num_samples=5, backend="matplotlib"),
        az.plot_prior_posterior(tree, var_names="coefficient", backend="matplotlib"),
        az.plot_ppc_rootogram(count_tree, backend="matplotlib"),
    ]
    assert all(collection.viz["figure"].item().axes[0].has_data() for collection in collections)
    plt.close("all")


def test_psense_summary_agrees_with_checks(fit, tree):
    summary = az.psense_summary(tree, round_to=6)
    assert summary["prior"].to_numpy() == pytest.approx(
        fit.checks(replicates=2).sensitivity["sensitivity"], rel=0.1, abs=1e-3
    )
    assert (summary["likelihood"] > summary["prior"]).all()


def test_tail_ess_agrees_with_arviz_at_90_percent(fit, tree):
    summary = az.summary(tree, ci_prob=0.9, round_to="none")
    assert summary["ess_tail"].to_numpy() == pytest.approx(fit.summary["ess_tail"], abs=1)


def test_optional_groups_are_added_only_on_request(fit, tmp_path):
    assert "log_prior" not in fit.to_datatree().children
    fit.to_datatree("all", draws=5).to_netcdf(tmp_path / "tree.nc", engine="h5netcdf")
    assert az.from_netcdf(tmp_path / "tree.nc")["log_likelihood"]["outcomes"].shape == (2, 5, 39)
    with pytest.raises(ModelError, match="Did you mean 'log_likelihood'"):
        fit.to_datatree("log_lik")


def test_stacked_imputations_are_refused(data):
    stacked = pd.concat([data.assign(imp=number) for number in (1, 2)], ignore_index=True)
    fit = run_small_fit("y ~ t + (1 | id)", stacked, imputation="imp", draws=20)
    with pytest.raises(ModelError, match="log_likelihood does not support a fit to stacked"):
        fit.to_datatree("log_likelihood")
    assert "log_likelihood" in fit.select_imputation(1).to_datatree("log_likelihood").children
