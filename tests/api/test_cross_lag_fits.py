"""Fits with var1, from the model file to the report."""

import re

import numpy as np
import pandas as pd
import pytest
from cross_lag_data import INNOVATION, STATIONARY, TRANSITION, make_residual_model, simulate_diary
from scipy import stats
from small_fits import run_small_fit

import longwise
from longwise.api.fitting import load_and_prepare_model
from longwise.design.priors.draws import draw_values
from longwise.errors import DataError, ModelError
from longwise.posterior.prediction.smoothing import compute_smoothed_means

DATA = simulate_diary(np.random.default_rng(0), 30, 10, missing_rate=0.15)
DRAW_COUNT = 4000
FIXED_PRIORS = {
    "coefficients.w": "fixed(value=0)",
    "residual.innovation": f"fixed(value={INNOVATION.tolist()})",
} | {
    f"residual.transition.{'yw'[row]}.{'yw'[column]}": f"fixed(value={value})"
    for (row, column), value in np.ndenumerate(TRANSITION)
}


@pytest.fixture(scope="module")
def known_fit():
    """Every parameter is fixed but the mean of y, whose prior holds it within 1e-6 of 0."""
    priors = FIXED_PRIORS | {"coefficients.y": "normal(mean=0, sd=1e-6)"}
    return run_small_fit(make_residual_model("1", priors=priors), DATA)


def compute_cross_covariance(t, s):
    return (
        np.linalg.matrix_power(TRANSITION, t - s) @ STATIONARY if t >= s else compute_cross_covariance(s, t).T
    )


def assert_conditional_moments(predictions, times, values):
    """Compare the predictions of the NaN `values`, (times, outcomes), with their dense Gaussian conditional."""
    covariance = np.block([[compute_cross_covariance(t, s) for s in times] for t in times])
    is_missing = np.isnan(values).ravel()
    cross = covariance[np.ix_(~is_missing, is_missing)]
    slopes = np.linalg.solve(covariance[np.ix_(~is_missing, ~is_missing)], cross)
    sd = np.sqrt(np.diag(covariance[np.ix_(is_missing, is_missing)] - cross.T @ slopes))
    predicted = predictions.sort_values(["row", "outcome"], ascending=[True, False])[
        is_missing[-len(predictions) :]
    ]
    errors = predicted["mean"].to_numpy() - values.ravel()[~is_missing] @ slopes
    assert (np.abs(errors) < 4.5 * sd / np.sqrt(DRAW_COUNT)).all()
    np.testing.assert_allclose(predicted["sd"], sd, rtol=4.5 / np.sqrt(2 * DRAW_COUNT))


def test_forecast_is_conditional_on_last_fitted_values(known_fit):
    last = DATA.query("t == 9").dropna().iloc[0]
    predictions = known_fit.predict(
        pd.DataFrame({"id": last["id"], "t": [10, 12]}), kind="draw", draws=DRAW_COUNT
    )
    values = np.array([[last["y"], last["w"]], [np.nan] * 2, [np.nan] * 2])
    assert_conditional_moments(predictions, [9, 10, 12], values)


def test_new_subject_is_conditional_on_partly_observed_rows(known_fit):
    times, values = [0, 1, 3, 4], np.array([[2.0, np.nan], [np.nan, np.nan], [np.nan, -3.0], [1.0, np.nan]])
    rows = pd.DataFrame(values, columns=["y", "w"]).assign(id=999, t=times)
    assert_conditional_moments(known_fit.predict(rows, kind="draw", draws=DRAW_COUNT), times, values)


@pytest.mark.parametrize("subjects", ["known", "new", "typical"])
def test_observed_value_has_residual_in_draws_and_not_in_mean(known_fit, subjects):
    observed = DATA.index[DATA["y"].notna()] + 1
    means, draws = (
        known_fit.predict(kind=kind, subjects=subjects).query(
            f"outcome == 'y' and row in {observed.tolist()}"
        )
        for kind in ("mean", "draw")
    )
    assert len(means) == len(observed)
    assert means[["mean", "sd"]].abs().max(axis=None) < 1e-5
    np.testing.assert_allclose(draws["sd"], np.sqrt(STATIONARY[0, 0]), rtol=5 / np.sqrt(2000))


def test_smoother_equals_dense_conditional_mean():
    rows = pd.DataFrame({"id": [0, 0, 0, 0, 1, 1], "t": [0, 1, 4, 5, 2, 4]}).assign(
        y=range(6), w=[1, 5, 2, 0, 4, 4]
    )
    group = load_and_prepare_model(make_residual_model("1"), rows).design.groups["residual"]
    known_values = np.random.default_rng(0).normal(size=6)
    means = compute_smoothed_means(
        group, STATIONARY[None], TRANSITION[None], np.array([1]), known_values[None, :, None]
    )
    covariance = np.block(
        [
            [compute_cross_covariance(t, s) * (i == j) for j, s in rows[["id", "t"]].to_numpy()]
            for i, t in rows[["id", "t"]].to_numpy()
        ]
    )
    np.testing.assert_allclose(
        means.ravel(), covariance[:, 1::2] @ np.linalg.solve(covariance[1::2, 1::2], known_values)
    )


def test_derived_tables_equal_closed_forms(known_fit):
    sd = np.sqrt(np.diag(STATIONARY))
    standardized = TRANSITION * sd / sd[:, None]
    np.testing.assert_allclose(known_fit.cross_lags()["estimate"], np.append(TRANSITION, standardized))
    responses = known_fit.impulse_responses(steps=3).query("steps == 3")
    np.testing.assert_allclose(responses["estimate"], np.linalg.matrix_power(standardized, 3).ravel())
    contemporaneous = known_fit.networks().query("network == 'contemporaneous'")
    assert contemporaneous["estimate"].item() == pytest.approx(0.3 / np.sqrt(2))
    lagged = known_fit.covariance(lag=2)
    np.testing.assert_allclose(lagged["estimate"], compute_cross_covariance(0, 2).ravel())


def test_stored_fit_by_arm_reports_differences_and_networks(tmp_path):
    fit = run_small_fit(make_residual_model("arm + (1 | id)", "var1(t | id, by=arm)"), DATA, draws=200)
    fit.save(tmp_path / "fit", report=False)
    stored = longwise.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(stored.summary, fit.summary)
    means = (
        stored.cross_lags().query("scale == 'raw' and outcome == 'y' and source == 'w'")["mean"].to_numpy()
    )
    assert means[2] == pytest.approx(means[1] - means[0])
    report = stored.report()
    (name,) = (name for name in report.figure_names if name.endswith("networks"))
    assert len(report.figure(name).axes) == 5
    assert not report.failures


def test_power_study_converts_transition_to_its_time_step(known_fit):
    """The true cross-lag over two steps is that of the squared transition matrix."""
    result = longwise.power(
        known_fit,
        subjects=100,
        rows={"time": "t", "times": [0, 2, 4, 6]},
        analysis={"priors": {}},
        contrast="transition residual y w",
        replicates=2,
        chains=1,
        workers=1,
        seed=1,
        progress=False,
    )
    np.testing.assert_allclose(result.replicates["truth"], (TRANSITION @ TRANSITION)[0, 1])


def test_prior_draws_are_stable_and_satisfy_lyapunov_equation():
    priors = {
        "residual.transition": "normal(mean=0, sd=1)",
        "residual.innovation": FIXED_PRIORS["residual.innovation"],
    }
    prepared_model = load_and_prepare_model(make_residual_model(priors=priors), DATA)
    values = draw_values(prepared_model.design, prepared_model.priors, np.random.default_rng(0), (200,))
    transition, stationary = values.transition["residual"], values.compute_covariance("residual")
    assert np.abs(np.linalg.eigvals(transition)).max() < 1
    np.testing.assert_allclose(
        stationary - transition @ stationary @ transition.mT - INNOVATION, 0, atol=1e-8
    )


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (make_residual_model(), DATA.assign(t=DATA["t"] // 2), "second value of y"),
        (make_residual_model(), DATA.assign(t=DATA["t"] / 2), "var1 needs whole-number times"),
        (
            make_residual_model(residual="var1(t | id, by=g)"),
            DATA.assign(g=DATA["t"] // 5),
            "constant within each id",
        ),
        (
            make_residual_model(correlated_residuals=True),
            DATA,
            "cannot be combined with correlated_residuals",
        ),
        (make_residual_model("var1(t | id)"), DATA, "one var1 at most"),
        (
            {"outcome": {"formula": "y ~ 1", "family": "student_t", "residual": "var1(t | id)"}},
            DATA,
            "student_t",
        ),
    ],
)
def test_invalid_model_or_data_raises(model, data, message):
    with pytest.raises((DataError, ModelError), match=re.escape(message)):
        load_and_prepare_model(model, data)


@pytest.mark.slow
def test_intervals_cover_true_transition_in_short_diaries():
    """With 14 days, centring on each person's sample mean would bias the autoregression by about -0.14."""
    replicate_count, rng, covered_counts = 100, np.random.default_rng(1), np.zeros(4, int)
    for seed in range(replicate_count):
        fit = run_small_fit(make_residual_model(), simulate_diary(rng, 200, 14, 0.1), seed=seed, chains=1)
        rows = fit.summary.query("kind == 'transition'")
        covered_counts += (rows["lower"].to_numpy() < TRANSITION.ravel()) & (
            TRANSITION.ravel() < rows["upper"].to_numpy()
        )
    print(covered_counts)
    assert covered_counts.min() >= stats.binom.ppf(0.001, replicate_count, 0.95)
    assert covered_counts.sum() <= stats.binom.ppf(0.999, 4 * replicate_count, 0.95)
