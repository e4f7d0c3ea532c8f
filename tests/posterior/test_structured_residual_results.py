"""Simulation, prediction and derived tables of a fit with a residual structure."""

import numpy as np
import pandas as pd
import pytest
from trial_data import load_beat_the_blues

import longwise
from longwise.evaluation.sensitivity import compute_log_priors
from longwise.model.parameters import unflatten_values

pytestmark = pytest.mark.filterwarnings("ignore::longwise.ConvergenceWarning")
OPTIONS = {"seed": 1, "threads": 1, "progress": False, "chains": 2, "draws": 200}
SD, AUTOCORRELATION = 2.0, 0.5


def fit_fixed_ar1(effect_sd=None):
    """Fit a model in which every parameter but a negligible slope is fixed, so that predictions are exact."""
    data = pd.DataFrame(
        {"id": np.repeat(np.arange(6), 3), "t": np.tile([0, 1, 2], 6), "x": np.arange(18) % 2}
    )
    data["y"] = np.random.default_rng(0).normal(10, 2, 18)
    data.loc[1, "y"] = np.nan
    priors = {
        "coefficients.Intercept": "fixed(value=10)",
        "coefficients.x": "normal(mean=0, sd=1e-9)",
        "residual.sd": f"fixed(value={SD})",
        "residual.autocorrelation": f"fixed(value={AUTOCORRELATION})",
    }
    priors |= {"id.sd": f"fixed(value={effect_sd})"} if effect_sd else {}
    formula = "y ~ x" + " + (1 | id)" * bool(effect_sd)
    return longwise.fit(formula, data, residual="ar1(t | id)", priors=priors, **OPTIONS), data


def compute_conditional_moments(times, values, time, effect_sd=0):
    all_times = np.append(times, time)
    covariance = effect_sd**2 + SD**2 * AUTOCORRELATION ** np.abs(np.subtract.outer(all_times, all_times))
    slopes = np.linalg.solve(covariance[:-1, :-1], covariance[:-1, -1])
    return 10 + slopes @ (np.array(values) - 10), np.sqrt(covariance[-1, -1] - slopes @ covariance[:-1, -1])


def test_missed_visit_is_predicted_given_the_subjects_other_visits():
    fit, data = fit_fixed_ar1()
    means = fit.predict(draws=10)["mean"]
    assert means[1] == pytest.approx(compute_conditional_moments([0, 2], data["y"][[0, 2]], 1)[0])
    np.testing.assert_allclose(means.drop(1), 10)


@pytest.mark.parametrize("effect_sd", [0, 1.5])
def test_new_rows_are_predicted_given_fitted_and_new_values(effect_sd):
    fit, data = fit_fixed_ar1(effect_sd)
    rows = pd.DataFrame(
        {"id": [1, 2, 2, 99, 99], "t": [3, 4, 5, 0, 2], "x": 0, "y": [None, 16, None, 4, None]}
    )
    predictions = fit.predict(rows, kind="draw", draws=400)
    expected = {
        0: compute_conditional_moments([0, 1, 2], data["y"][3:6], 3, effect_sd),
        2: compute_conditional_moments([0, 1, 2, 4], [*data["y"][6:9], 16], 5, effect_sd),
        4: compute_conditional_moments([0], [4], 2, effect_sd),
    }
    for row, (mean, sd) in expected.items():
        assert predictions["mean"][row] == pytest.approx(mean, abs=4 * sd / np.sqrt(400))
        assert predictions["sd"][row] == pytest.approx(sd, rel=4 / np.sqrt(800))


def test_repeated_value_in_new_rows_is_rejected():
    with pytest.raises(longwise.DataError, match="Row 2 of the new data"):
        fit_fixed_ar1()[0].predict(pd.DataFrame({"id": 9, "t": [1, 1, 2], "x": 0, "y": [1.0, 2.0, None]}))


def test_covariance_tables_add_the_structure_to_the_effects():
    fit = fit_fixed_ar1(1.5)[0]
    table = fit.covariance(times=[0, 3])
    np.testing.assert_allclose(table["estimate"], 1.5**2 + SD**2 * AUTOCORRELATION ** table["lag"])
    (icc,) = (result for result in fit.results() if "ICC" in result.title)
    assert icc.table["estimate"].item() == pytest.approx(1.5**2 / (1.5**2 + SD**2))
    with pytest.raises(longwise.ModelError, match="includes the variation between subjects"):
        fit_fixed_ar1()[0].covariance(component="within")


@pytest.fixture(scope="module")
def mmrm_fit():
    formula, priors = "bdi ~ factor(month) * treatment", {"residual.correlation": "lkj(eta=2)"}
    return longwise.fit(
        formula, load_beat_the_blues(), residual="us(month | id, by=treatment)", priors=priors, **OPTIONS
    )


def test_correlations_over_time_equal_the_summary(mmrm_fit):
    results = [result for result in mmrm_fit.results() if result.title.startswith("Correlations over time")]
    table = pd.concat(result.table for result in results).query("row != column")
    expected = mmrm_fit.summary.query("kind == 'correlation'")
    np.testing.assert_allclose(table["lower"], expected["lower"], atol=1e-9)


def test_log_prior_of_sensitivity_includes_each_stratums_matrix(mmrm_fit):
    design = mmrm_fit.design
    values = unflatten_values(design, mmrm_fit.samples.values[0, :2])
    log_prior = compute_log_priors(design, mmrm_fit.prepared_model.priors, values)["residual"]
    sd_prior, expected = mmrm_fit.prepared_model.priors.structured_residuals[0].matrix.sds[0].distribution, 0
    for stratum in np.split(values.family[0], 2, axis=1):
        correlation = np.tile(np.eye(4), (2, 1, 1))
        correlation[:, *np.triu_indices(4, 1)] = correlation.mT[:, *np.triu_indices(4, 1)] = stratum[:, 4:]
        expected += sd_prior.log_density(stratum[:, :4]).sum(axis=1) + np.linalg.slogdet(correlation)[1]
    np.testing.assert_allclose(log_prior, expected)


def test_stored_fit_keeps_its_summary(mmrm_fit, tmp_path):
    mmrm_fit.save(tmp_path / "fit", report=False)
    pd.testing.assert_frame_equal(longwise.load(tmp_path / "fit").summary, mmrm_fit.summary)


def test_simulated_residuals_have_the_stated_covariance():
    subject_count, model = 5000, {"outcome": [{"formula": "y ~ 1", "residual": "adh(t | id)"}]}
    rows = pd.DataFrame(
        {"id": np.repeat(np.arange(subject_count), 3), "t": np.tile([0, 1, 2], subject_count)}
    )
    values = {"Intercept": 0, **{f"sd residual t[{t}]": t + 1 for t in range(3)}}
    values |= {"correlation residual y t[0] y t[1]": 0.8, "correlation residual y t[1] y t[2]": -0.5}
    y = longwise.simulate(model, rows, values, seed=1).data["y"].to_numpy().reshape(-1, 3) / [1, 2, 3]
    expected = [[1, 0.8, -0.4], [0.8, 1, -0.5], [-0.4, -0.5, 1]]
    np.testing.assert_allclose(np.cov(y.T), expected, atol=4 * np.sqrt(2 / subject_count))
    with pytest.raises(longwise.ModelError, match="correlation matrix"):
        longwise.simulate(model, rows, values | {"correlation residual y t[0] y t[1]": 1.2})


def test_clda_has_no_difference_at_baseline():
    data = load_beat_the_blues()
    data = pd.concat([data.drop_duplicates("id").assign(month=0, bdi=lambda rows: rows["baseline"]), data])
    fit = longwise.fit("bdi ~ clda(factor(month), treatment)", data, residual="us(month | id)", **OPTIONS)
    table = fit.quantity(compare="treatment", vary="month")
    assert table["lower"].iloc[0] == table["upper"].iloc[0] == 0
    assert (table["lower"] < table["upper"]).iloc[1:].all()
