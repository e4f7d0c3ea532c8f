"""Missing Gaussian outcomes given the observed ones, at known parameters, against the dense conditional normal."""

import numpy as np
import pandas as pd
import pytest

from longwise.api.fitting import load_and_prepare_model
from longwise.inference.samples import Samples
from longwise.inference.settings import Settings
from longwise.model.parameters import list_parameters
from longwise.posterior.prediction.predict import Prediction
from longwise.posterior.result import Posterior

DRAW_COUNT = 1000
PARAMETER_VALUES = {"coefficient": 1.0, "sd": 0.8, "correlation": 0.7, "autocorrelation": 0.6}
OUTCOME_COVARIANCE = 0.64 * np.array([[1, 0.7], [0.7, 1]])
FITTED = pd.DataFrame({"id": np.repeat(list("abcd"), 3), "t": [0, 1, 4] * 4, "rater": list("uv") * 6})
FITTED[["y", "w"]] = np.random.default_rng(0).normal(1, 1.5, (12, 2))
FITTED.loc[4, "w"] = np.nan


def make_posterior(terms, data=FITTED, eyes=None, **keys):
    """A posterior with one value of each parameter, whose stored effects are all 0."""
    outcomes = [{"formula": f"{name} ~ {terms}", "per": None if eyes is None else "eye"} for name in "yw"]
    model = {"subject": "id", "outcome": outcomes, "correlated_residuals": True, **keys}
    prepared_model = load_and_prepare_model(model, data, None if eyes is None else {"eye": eyes})
    flat_values = [PARAMETER_VALUES[parameter.kind] for parameter in list_parameters(prepared_model.design)]
    effects = {
        name: np.zeros((1, 1, len(group.labels), 2)) for name, group in prepared_model.design.groups.items()
    }
    return Posterior(
        prepared_model,
        Samples(Settings(chains=1), np.array([[flat_values]]), None, {}, effects, np.arange(1), 0),
        {},
    )


def predict_raw(posterior, rows, **options):
    """Return (rows * outcomes, draws), in the order of `rows[["y", "w"]].to_numpy().ravel()`."""
    table = Prediction(posterior, rows, summary=False, draws=DRAW_COUNT, **options).build_table()
    return table["value"].to_numpy().reshape(2, -1, DRAW_COUNT).transpose(1, 0, 2).reshape(-1, DRAW_COUNT)


def assert_conditional_normal(actual, rows, row_covariance):
    """`actual` holds draws of the last values of `rows`. The missing ones must have the conditional moments."""
    y, covariance = rows[["y", "w"]].to_numpy(float).ravel(), np.kron(row_covariance, OUTCOME_COVARIANCE)
    is_observed = ~np.isnan(y)
    targets = np.flatnonzero(~is_observed & (np.arange(len(y)) >= len(y) - len(actual)))
    coefficients = np.linalg.solve(
        covariance[np.ix_(is_observed, is_observed)], covariance[is_observed][:, targets]
    )
    expected_mean = 1 + (y[is_observed] - 1) @ coefficients
    expected_covariance = (
        covariance[np.ix_(targets, targets)] - covariance[targets][:, is_observed] @ coefficients
    )
    draws = np.linalg.solve(
        np.linalg.cholesky(expected_covariance), actual[targets - len(y)] - expected_mean[:, None]
    )
    assert np.abs(draws.mean(axis=1)).max() < 4.5 / np.sqrt(DRAW_COUNT)
    assert np.abs(np.cov(draws) - np.eye(len(targets))).max() < 4.5 * np.sqrt(2 / DRAW_COUNT)


def compare_rows(rows, column):
    return rows[column].to_numpy()[:, None] == rows[column].to_numpy()


@pytest.mark.parametrize("rows", [None, FITTED])
def test_fitted_row_is_conditioned_on_its_observed_outcome(rows):
    posterior = make_posterior("1")
    assert_conditional_normal(predict_raw(posterior, rows, kind="draw"), FITTED, np.eye(12))
    expected_means = np.ones(24)
    expected_means[9] += 0.7 * (FITTED["y"][4] - 1)
    assert predict_raw(posterior, rows)[:, 0] == pytest.approx(expected_means)


@pytest.mark.parametrize("process", ["ar1", "car1"])
@pytest.mark.parametrize("subject", ["b", "new"])
def test_past_between_and_future_rows_are_conditioned_on_all_values(process, subject):
    rows = pd.DataFrame(
        {"id": subject, "t": [-1, 2, 5, 7], "y": [4, None, -2, None], "w": [None, None, None, 3]}
    )
    actual = predict_raw(make_posterior(f"(1 | id) + {process}(t | id)"), rows, kind="draw")
    merged = pd.concat([FITTED[FITTED["id"] == subject], rows])
    lags = np.abs(np.subtract.outer(*[merged["t"].to_numpy()] * 2))
    assert_conditional_normal(actual, merged, 1 + 0.6**lags + np.eye(len(merged)))


@pytest.mark.parametrize("keys", [{"time": "t"}, {}])
def test_repeated_row_counts_once(keys):
    """With a time, rows are matched by it, and otherwise by their values."""
    rows = pd.concat([FITTED[3:6], pd.DataFrame({"id": ["b"], "t": 6, "y": 5})])
    data, new_rows = (frame if keys else frame.drop(columns="t") for frame in (FITTED, rows))
    actual = predict_raw(make_posterior("(1 | id)", data, **keys), new_rows, kind="draw")
    assert_conditional_normal(actual, rows, 1 + np.eye(4))


def test_value_missing_in_fit_is_merged_into_fitted_row():
    rows = pd.DataFrame({"id": "b", "t": [1, 6], "y": [FITTED["y"][4], None], "w": [6, None]})
    actual = predict_raw(make_posterior("(1 | id)", time="t"), rows, kind="draw")
    assert_conditional_normal(actual, pd.concat([FITTED.iloc[[3, 5]], rows]), 1 + np.eye(4))


def test_new_crossed_levels_are_conditioned_and_fitted_ones_stay_fixed():
    rows = pd.DataFrame({"id": list("ppqqr"), "rater": list("xzxuz"), "y": [5, 3, -1, 2, None], "w": None})
    actual = predict_raw(make_posterior("(1 | id) + (1 | rater)"), rows, kind="draw")
    new_raters = compare_rows(rows, "rater") & (rows["rater"] != "u").to_numpy()
    assert_conditional_normal(actual, rows, np.eye(5) + compare_rows(rows, "id") + new_raters)


def test_shared_process_is_conditioned_on_fitted_neighbors():
    rows = pd.DataFrame(
        {"id": list("pqrs"), "rater": "u", "t": [2, 3, 5, 6], "y": [5, None, -2, 0], "w": None}
    )
    actual = predict_raw(make_posterior("(1 | id) + ar1(t | rater)"), rows, kind="draw")
    times = np.array([0, 1, 4, 2, 3, 5, 6])
    states = 0.6 ** np.abs(times[:, None] - times)
    conditional_covariance = states[3:, 3:] - states[3:, :3] @ np.linalg.solve(states[:3, :3], states[:3, 3:])
    assert_conditional_normal(actual, rows, 2 * np.eye(4) + conditional_covariance)


def test_unit_is_conditioned_on_its_observed_outcome():
    units = FITTED.assign(eye=["left", "right", "other"] * 4).drop(columns=["t", "rater"])
    subjects = FITTED[["id"]].drop_duplicates()
    posterior = make_posterior("(1 | id)", subjects, units, units={"eye": {"within": "id"}})
    new_units = pd.DataFrame({"id": "p", "eye": ["left", "right"], "y": [5, None], "w": None})
    actual = predict_raw(posterior, new_units[["id"]].head(1), units={"eye": new_units}, kind="draw")
    assert_conditional_normal(actual, new_units, 1 + np.eye(2))


@pytest.mark.parametrize("rows", [None, FITTED], ids=["fitted", "repeated"])
def test_process_is_conditioned_only_on_values_up_to_landmark(rows):
    actual = predict_raw(make_posterior("ar1(t | id)"), rows, kind="draw", landmark=1)
    history = FITTED.assign(**FITTED[["y", "w"]].where(FITTED["t"] <= 1))
    lags = np.abs(np.subtract.outer(*[FITTED["t"].to_numpy()] * 2))
    assert_conditional_normal(actual, history, compare_rows(FITTED, "id") * 0.6**lags + np.eye(12))
