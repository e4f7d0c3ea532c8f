"""Compare complete fits with exact posteriors, true parameter values, and equivalent fits."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference_density
from random_models import (
    make_acts_outcome,
    make_gaussian_outcome,
    make_model_spec,
    make_poisson_outcome,
    simulate_ragged_panel,
)
from scipy import stats
from scipy.linalg import block_diag
from small_studies import (
    MAX_STANDARD_ERRORS,
    assert_means,
    assert_same_posterior,
    run_short_fit,
    simulate_growth_data,
)

import longwise
from longwise.model.parameters import flatten_values, list_parameters, unflatten_values

LONG_RUN = {"chains": 2, "draws": 1500}


@pytest.mark.parametrize("is_crossed", [False, True])
def test_gaussian_model_with_known_variances_matches_exact_posterior(is_crossed):
    priors = {
        "coefficients": "normal(mean=1, sd=2)",
        "id.covariance": "fixed(value=[[1, 0.2], [0.2, 0.3]])",
        "ar1.sd": "fixed(value=0.8)",
        "ar1.autocorrelation": "fixed(value=-0.5)",
        "residual.sd": "fixed(value=0.6)",
    } | ({"rater.sd": "fixed(value=0.5)"} if is_crossed else {})
    formula = "y ~ x + t + (1 + t | id) + ar1(t | id)" + " + (1 | rater)" * is_crossed
    fit = run_short_fit(
        formula, simulate_ragged_panel(np.random.default_rng(1), 5), priors=priors, **LONG_RUN
    )
    assert list(fit.summary["kind"]) == ["coefficient"] * 3

    y, fixed_design, effect_design, effect_covariance, residual_covariance = (
        reference_density.build_linear_model(
            fit.design, unflatten_values(fit.design, fit.samples.values[0, 0])
        )
    )
    joint_design, prior_mean = (
        np.hstack([fixed_design, effect_design]),
        np.append(np.ones(3), np.zeros(len(effect_covariance))),
    )
    prior_precision = np.linalg.inv(block_diag(4 * np.eye(3), effect_covariance))
    covariance = np.linalg.inv(
        prior_precision + joint_design.T @ np.linalg.solve(residual_covariance, joint_design)
    )
    mean = covariance @ (
        prior_precision @ prior_mean + joint_design.T @ np.linalg.solve(residual_covariance, y)
    )

    coefficient_draws = fit.get_parameter_values(fit.samples.effect_draw_indices).coefficients
    effect_draws = [
        fit.samples.effects[name].reshape(*coefficient_draws.shape[:2], -1) for name in fit.design.groups
    ]
    # Joint whitening detects effects that are paired with the coefficients of another draw.
    whitened_draws = (np.concatenate([coefficient_draws, *effect_draws], -1) - mean) @ np.linalg.inv(
        np.linalg.cholesky(covariance)
    ).T
    assert_means(whitened_draws, 0)
    assert_means(whitened_draws**2, 1)
    summary, sd = fit.summary, np.sqrt(np.diag(covariance)[:3])
    assert (np.abs(summary["mean"] - mean[:3]) < MAX_STANDARD_ERRORS * summary["mcse"]).all()
    for column, probability in ("lower", 0.025), ("median", 0.5), ("upper", 0.975):
        standard_error = np.sqrt(
            probability * (1 - probability) / summary[["ess_bulk", "ess_tail"]].min(axis=1)
        )
        assert (
            np.abs(stats.norm.cdf(summary[column], mean[:3], sd) - probability)
            < MAX_STANDARD_ERRORS * standard_error
        ).all()


def test_poisson_posterior_matches_quadrature():
    data = pd.DataFrame({"id": np.repeat(list("abcde"), 2), "n": [0, 0, 1, 0, 4, 7, 2, 1, 30, 22]})
    priors = {"coefficients": "normal(mean=0, sd=2)", "id.sd": "half_normal(sd=1.5)"}
    fit = run_short_fit("n ~ 1 + (1 | id)", data, family="poisson", priors=priors, chains=2, draws=4000)
    intercept, sd, eta = np.ix_(np.linspace(-6, 7, 131), np.linspace(0.05, 7, 140), np.linspace(-16, 6, 441))
    weight, eta_density = (
        stats.norm.pdf(intercept, 0, 2) * stats.norm.pdf(sd, 0, 1.5),
        stats.norm.pdf(eta, intercept, sd),
    )
    for counts in data["n"].to_numpy().reshape(5, 2):
        likelihood = stats.poisson.pmf(counts[:, None], np.exp(eta.ravel())).prod(axis=0)
        weight = weight * (eta_density @ likelihood)[..., None]
    expected_moments = [
        (weight * grid_values).sum() / weight.sum() for grid_values in (intercept, sd, intercept**2, sd**2)
    ]
    assert_means(np.concatenate([fit.samples.values, fit.samples.values**2], -1), expected_moments)


def test_fit_recovers_simulated_parameters():
    rows = pd.DataFrame([(i, t, i % 2) for i in range(150) for t in range(4)], columns=["id", "t", "arm"])
    model_keys = make_model_spec(
        make_poisson_outcome("n ~ arm + ar1(t | id)"),
        make_acts_outcome("t + ar1(t | id) + (1 | partner)", total="total"),
        make_gaussian_outcome("y ~ arm + (1 | id)"),
        units={"partner": {"within": ["id", "t"], "counts": "n"}},
        enrolled=[{"at_least_one": [name], "where": "t == 0"} for name in ("n", "acts")],
    )
    truth = {
        **{
            "n Intercept": 0.6,
            "n arm": -0.3,
            "acts Intercept": 0.2,
            "acts t": 0.15,
            "y Intercept": 50,
            "y arm": 4,
        },
        **{"sd ar1 n Intercept": 0.7, "sd ar1 acts Intercept": 0.9, "sd partner acts Intercept": 0.6},
        **{"autocorrelation ar1 n Intercept": 0.7, "autocorrelation ar1 acts Intercept": 0.5},
        **{"correlation ar1 n Intercept acts Intercept": -0.4, "sd id y Intercept": 6, "sd residual y": 3},
    }
    study = longwise.simulate(model_keys, rows, truth, listed=2, seed=1)
    fit = run_short_fit(study.model, study.data, units=study.units, draws=300)
    rows = fit.summary.merge(study.truth)
    assert len(rows) == len(truth)
    assert (rows["sd"] < 0.6 * rows["value"].abs()).all()
    assert (np.abs(rows["mean"] - rows["value"]) < 4 * rows["sd"]).all()


FORMULA = "count ~ x + arm + (1 + x | id)"


@pytest.fixture(scope="module")
def reference_summary():
    return run_short_fit(FORMULA, simulate_growth_data(), family="poisson", **LONG_RUN).summary


def test_posterior_is_invariant_to_row_order(reference_summary):
    shuffled = (
        simulate_growth_data().sample(frac=1, random_state=1).assign(id=lambda frame: frame["id"].str[::-1])
    )
    assert_same_posterior(
        reference_summary, run_short_fit(FORMULA, shuffled, family="poisson", seed=2, **LONG_RUN).summary
    )


def test_posterior_is_equivariant_to_covariate_scale(reference_summary):
    rescaled = run_short_fit(
        FORMULA,
        simulate_growth_data().assign(x=simulate_growth_data()["x"] * 1e6),
        family="poisson",
        seed=2,
        **LONG_RUN,
    )
    is_per_unit_x = (reference_summary["term"] == "x") & (reference_summary["kind"] != "correlation")
    assert_same_posterior(reference_summary, rescaled.summary, np.where(is_per_unit_x, 1e6, 1))


def test_slopes_are_invariant_to_covariate_shift(reference_summary):
    """Only the intercept, its sd and its correlation change their meaning."""
    shifted = run_short_fit(
        FORMULA,
        simulate_growth_data().assign(x=simulate_growth_data()["x"] + 2000),
        family="poisson",
        seed=2,
        **LONG_RUN,
    )
    is_invariant = reference_summary["term"] != "Intercept"
    assert_same_posterior(reference_summary[is_invariant], shifted.summary[is_invariant])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("y ~ t * arm + (1 + t || id)", "y ~ t + arm + t:arm + (1 | id) + (0 + t | id)"),
        ("y ~ x + (1 | arm/id)", "y ~ 1 + `x` + (1 | arm) + (1 | arm:id)"),
    ],
)
def test_equivalent_formulas_give_the_same_draws(first, second):
    pd.testing.assert_frame_equal(
        run_short_fit(first, simulate_growth_data()).summary,
        run_short_fit(second, simulate_growth_data()).summary,
    )


@pytest.mark.parametrize("bounds", ["lower=-1e4, upper=1e4", "lower=-1e5, upper=10", "lower=-1, upper=1e9"])
def test_wide_uniform_prior_matches_flat_prior(bounds):
    flat, wide = (
        run_short_fit(
            "count ~ x + (1 | id)",
            simulate_growth_data(),
            family="poisson",
            priors={"coefficients": prior_text},
            draws=500,
        )
        for prior_text in ("flat()", f"uniform({bounds})")
    )
    assert_same_posterior(flat.summary, wide.summary)


def test_equivalent_priors_give_same_posterior():
    parameterizations = [
        {"id.precision": "gamma(shape=3, rate=20)", "residual.variance": "inverse_gamma(shape=40, scale=5)"},
        {"id.precision": "dwish(R=40, df=6)", "residual.precision": "gamma(shape=40, scale=0.2)"},
    ]
    fits = [
        run_short_fit("y ~ t + (1 | id)", simulate_growth_data(8), priors=priors, seed=i, **LONG_RUN)
        for i, priors in enumerate(parameterizations)
    ]
    assert_same_posterior(fits[0].summary, fits[1].summary)


def test_pandas_polars_and_a_file_give_the_same_draws(tmp_path):
    data = simulate_growth_data().assign(x=lambda frame: frame["x"].mask(frame.index == 5))
    data.to_csv(tmp_path / "data.csv", index=False)
    first, *others = (
        run_short_fit("y ~ x + arm + (1 | id)", source).summary
        for source in (data, pl.from_pandas(data), tmp_path / "data.csv")
    )
    for other in others:
        pd.testing.assert_frame_equal(first, other, check_exact=True)


def test_parameter_values_match_flat_draws():
    fit = run_short_fit("y ~ t + (1 + t | id)", simulate_growth_data())
    assert fit.parameters == list_parameters(fit.design)
    assert np.array_equal(
        np.stack(flatten_values(fit.design, fit.get_parameter_values()), -1), fit.samples.values
    )
    np.testing.assert_allclose(fit.summary["mean"], fit.samples.values.mean(axis=(0, 1)))
