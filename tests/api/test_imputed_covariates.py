"""Fits with `mi()`: the posterior against exact answers, and the tables, predictions and storage built on it."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from small_fits import make_visits, run_small_fit

import longwise
from longwise.api.fitting import load_and_prepare_model
from longwise.errors import DataError, ModelError


def simulate_trial(subject_count=60):
    rng, rows = np.random.default_rng(4), make_visits(subject_count, 3)
    base, intercept = np.repeat(rng.normal(size=(2, subject_count)), 3, axis=1)
    y = 1 + base * (1 + 0.2 * rows["t"]) + 0.5 * (rows["arm"] == "drug") * rows["t"] + 0.5 * intercept
    is_missing = np.repeat(rng.random(subject_count) < expit(y[::3] - 2), 3)
    return rows.assign(
        y=y + rng.normal(0, 0.5, len(rows)),
        base=np.where(is_missing, np.nan, 10 + base),
        dose=np.where(rng.random(len(rows)) < 0.2, np.nan, rng.normal(size=len(rows))),
        event=rng.binomial(1, expit(y - 1)),
    )


def complete_base(fit):
    """Return (draws, subjects) values of `base`, from the stored draws of the missing ones."""
    observed = simulate_trial()["base"].to_numpy()[::3]
    imputed = np.concatenate(fit.samples.imputed)
    completed = np.tile(observed, (len(imputed), 1))
    completed[:, np.isnan(observed)] = imputed
    return completed


def get_coefficient_draws(fit, outcome):
    draws = np.concatenate(fit.samples.values)
    return {
        key.term: draws[:, i, None] for i, key in enumerate(fit.design.coefficients) if key.outcome == outcome
    }


@pytest.fixture(scope="module")
def trial_fit():
    return run_small_fit("y ~ mi(base) * t + arm * t + (1 | id)", simulate_trial())


def test_bivariate_normal_matches_exact_posterior():
    """With y complete, the likelihood factors into p(y) p(x | y), whose posteriors are conjugate (Anderson, 1957).

    Flat priors on the coefficients, and the density (1 / var_x) (1 / var_y_given_x), correspond to
    |Sigma|^-1 / var_x on the covariance. Reweighting by var_y / var_x converts the conjugate prior to it.
    """
    rng, count = np.random.default_rng(5), 50
    x = rng.normal(size=count)
    y = 1 + 0.8 * x + rng.normal(0, 0.6, count)
    is_observed = y < np.quantile(y, 0.6)
    vague = "normal(mean=0, sd=1000)"
    fit = run_small_fit(
        {"outcome": [{"formula": "y ~ mi(x)"}, {"formula": "x ~ 1"}]},
        pd.DataFrame({"y": y, "x": np.where(is_observed, x, np.nan)}),
        priors={"coefficients": vague, "residual.precision": "gamma(shape=1e-6, rate=1e-6)"},
        draws=3000,
    )

    def draw_regression(matrix, outcome, size=400_000):
        estimate, (squares,) = np.linalg.lstsq(matrix, outcome)[:2]
        variance = squares / rng.chisquare(len(outcome) - len(estimate), size)
        noise = rng.multivariate_normal(0 * estimate, np.linalg.inv(matrix.T @ matrix), size)
        return *(estimate + np.sqrt(variance)[:, None] * noise).T, variance

    mean_y, variance_y = draw_regression(np.ones((count, 1)), y)
    intercept, slope, residual = draw_regression(
        np.vander(y[is_observed], 2, increasing=True), x[is_observed]
    )
    mean_x, variance_x = intercept + slope * mean_y, residual + slope**2 * variance_y
    beta = slope * variance_y / variance_x
    variance_y_given_x = variance_y - beta**2 * variance_x
    exact = [mean_y - beta * mean_x, beta, mean_x, np.sqrt(variance_y_given_x), np.sqrt(variance_x)]
    weights = variance_y / variance_x
    for draws, row in zip(exact, fit.summary.itertuples(), strict=True):
        mean = np.average(draws, weights=weights)
        assert abs(row.mean - mean) < 4 * row.mcse
        sd = np.sqrt(np.average((draws - mean) ** 2, weights=weights))
        assert row.sd == pytest.approx(sd, rel=4 / np.sqrt(row.ess_tail))
    assert abs(fit.summary["mean"][2] - x[is_observed].mean()) > 0.3  # Complete cases would be biased.


def test_default_models_are_stated_and_keep_every_subject():
    data = simulate_trial()
    prepared_model = load_and_prepare_model("y ~ mi(dose) + mi(base) + arm * t + (1 | id)", data)
    assert [(outcome.formula, outcome.subject_level) for outcome in prepared_model.model.outcome[1:]] == [
        ("base ~ arm", True),
        ("dose ~ mi(base) + arm + t + arm:t + (1 | id)", False),
    ]
    assert [len(response.y) for response in prepared_model.design.responses] == [180, 60, 180]
    assert prepared_model.design.groups["id"].blocks == ((0,), (1,))
    expected = f"mi(base): missing in {data['base'].isna().sum() // 3} of 60 subjects"
    assert any(note.startswith(expected) and "base ~ arm" in note for note in prepared_model.warnings)


def test_subject_value_may_be_recorded_in_one_row():
    data = simulate_trial()
    first, second = (
        load_and_prepare_model("y ~ mi(base) + t + (1 | id)", frame).design
        for frame in (data, data.assign(base=data["base"].where(data["t"] == 2)))
    )
    np.testing.assert_array_equal(*(design.responses[0].predictors[0].matrix for design in (first, second)))
    np.testing.assert_array_equal(*(design.responses[1].y for design in (first, second)))


def test_means_and_slopes_use_each_draws_imputed_values(trial_fit):
    beta, base = get_coefficient_draws(trial_fit, "y"), complete_base(trial_fit).mean(axis=1, keepdims=True)
    slope = beta["t"] + beta["mi(base):t"] * base
    expected_mean = np.median(beta["Intercept"] + beta["mi(base)"] * base + 2 * slope)
    at = {"t": 2, "arm": "control"}
    assert trial_fit.quantity(at=at, over="subjects")["estimate"].item() == pytest.approx(expected_mean)
    assert trial_fit.quantity(at=at, weights="equal")["estimate"].item() == pytest.approx(expected_mean)
    slopes = trial_fit.quantity(at=at, over="subjects", slope="t")
    assert slopes["estimate"].item() == pytest.approx(np.median(slope))
    stated = trial_fit.quantity(at=at | {"base": 0}, over="subjects")
    assert stated["estimate"].item() == pytest.approx(np.median(beta["Intercept"] + 2 * beta["t"]))


def test_probability_is_averaged_over_imputed_values():
    fit = run_small_fit("event ~ mi(base)", simulate_trial(), family="bernoulli", subject="id", draws=100)
    beta = get_coefficient_draws(fit, "event")
    expected = np.median(expit(beta["Intercept"] + beta["mi(base)"] * complete_base(fit)).mean(axis=1))
    assert fit.quantity(over="subjects")["estimate"].item() == pytest.approx(expected, rel=1e-4)


def test_predictions_use_imputed_values(trial_fit):
    predictions, base = trial_fit.predict(), complete_base(trial_fit)
    is_missing = np.isnan(simulate_trial()["base"].to_numpy()[::3])
    means = predictions.query("outcome == 'base'")["mean"].to_numpy()
    np.testing.assert_allclose(means[is_missing], base.mean(axis=0)[is_missing])
    beta, intercepts = get_coefficient_draws(trial_fit, "y"), np.concatenate(trial_fit.samples.effects["id"])
    expected = beta["Intercept"] + beta["mi(base)"] * base + intercepts[..., 0]
    expected += beta["arm[drug]"] * (np.arange(60) % 2)
    np.testing.assert_allclose(predictions.query("outcome == 'y' and t == 0")["mean"], expected.mean(axis=0))
    new_rows = pd.DataFrame({"id": "new", "t": [0, 1], "arm": "drug", "base": 10.0, "y": [3.0, np.nan]})
    assert trial_fit.predict(new_rows, draws=50).query("outcome == 'y'")["mean"].notna().all()


def test_mmrm_forecast_conditions_on_imputed_history():
    data = simulate_trial()
    fit = run_small_fit("y ~ mi(base)", data.query("t < 2"), residual="ar1(t | id)", draws=50)
    subject_index = int(data["base"].isna().argmax()) // 3
    beta, base = get_coefficient_draws(fit, "y"), complete_base(fit)[:, [subject_index]]
    (rho,) = np.concatenate(fit.samples.values).T[fit.summary["kind"] == "autocorrelation"]
    last_residual = data["y"][3 * subject_index + 1] - beta["Intercept"] - beta["mi(base)"] * base
    expected = beta["Intercept"] + 10 * beta["mi(base)"] + rho[:, None] * last_residual
    new_row = data.iloc[[3 * subject_index + 2]].assign(base=10.0, y=np.nan)
    assert fit.predict(new_row).query("outcome == 'y'")["mean"].item() == pytest.approx(expected.mean())


def test_stored_fit_and_report_keep_imputed_values(trial_fit, tmp_path):
    trial_fit.save(tmp_path, report=False)
    loaded = longwise.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.quantity(over="subjects"), trial_fit.quantity(over="subjects"))
    report = loaded.report()
    assert report.tables
    assert not report.failures
    assert "imputed jointly by the model base ~ arm" in report.methods
    profiles = next(result for result in loaded.results() if "Profile" in result.title)
    assert "60 subjects" in profiles.caption
    assert set(profiles.table["quantity"]) == {"y"}


def test_simulated_covariate_has_one_value_for_each_subject(trial_fit):
    data = longwise.simulate(trial_fit.model, make_visits(20, 3), trial_fit.summary, seed=1).data
    assert (data.groupby("id")["base"].nunique() == 1).all()
    assert data["y"].notna().all()


@pytest.mark.parametrize(
    ("formulas", "message"),
    [
        (["y ~ I(mi(base)^2)"], "valid only as a fixed term"),
        (["y ~ (mi(dose) | id)"], "valid only as a fixed term"),
        (["y ~ mi(base) + base:t"], "can occur only as mi"),
        (["y ~ mi(base)", "base ~ y"], "each other's covariates"),
        (["y ~ mi(base)", "base ~ mi(base)"], "its own covariate"),
        (["y ~ mi(base) + (1 | id)", "base ~ t"], "varies within subjects"),
        (["y ~ mi(base) + (1 | id)", "base ~ (1 | id)"], "one value for each subject"),
        (["y ~ mi(event)"], "continuous covariate"),
        (["y ~ mi(arm)"], "holds text"),
    ],
)
def test_invalid_model_is_rejected(formulas, message):
    with pytest.raises((ModelError, DataError), match=message):
        load_and_prepare_model({"outcome": [{"formula": text} for text in formulas]}, simulate_trial())


def test_unsupported_features_are_rejected(trial_fit):
    with pytest.raises(ModelError, match="gibbs does not support mi"):
        run_small_fit("y ~ mi(base) + (1 | id)", simulate_trial(), method="gibbs")
    with pytest.raises(ModelError, match=r"shrinkage\(\) does not support"):
        trial_fit.shrinkage()
    with pytest.raises(ModelError, match="comparison does not support"):
        longwise.compare({"first": trial_fit, "second": trial_fit})
