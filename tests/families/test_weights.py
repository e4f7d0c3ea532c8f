"""A row with the weight w counts as w copies of that row."""

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_design, make_survey_data, make_survey_model
from known_posteriors import make_known_fit, make_visit_data
from scipy.special import expit
from small_fits import run_small_fit

import longwise
from longwise.errors import LongwiseError

DATA = make_visit_data().assign(w=lambda data: data["m"])
FREQUENCIES = pd.DataFrame(
    {"x": [0.0] * 6 + [2.0] * 6, "y": [0, 0, 0, 1, 1, 1] * 2, "w": [27, 27, 26, 4, 3, 3, 0, 1, 2, 2, 2, 3]}
)


@pytest.mark.parametrize("keys", [{}, {"censor_below": -0.5}], ids=["sufficient statistics", "censored"])
def test_posterior_equals_that_of_repeated_rows(keys):
    priors = {
        "coefficients": "normal(sd=3)",
        "id.sd": "half_normal(sd=2)",
        "residual.sd": "half_normal(sd=2)",
    }
    actual = run_small_fit("y ~ z + (1 | id)", DATA, weights="w", priors=priors, **keys).summary
    repeated_rows = DATA.loc[DATA.index.repeat(DATA["w"])].reset_index(drop=True)
    expected = run_small_fit("y ~ z + (1 | id)", repeated_rows, priors=priors, **keys).summary
    assert (
        np.abs(actual["mean"] - expected["mean"]) < 4.5 * np.hypot(actual["mcse"], expected["mcse"])
    ).all()


def test_frequency_table_weights_averages_and_checks():
    fit = make_known_fit(
        "y ~ x",
        FREQUENCIES,
        {"coefficient y Intercept": -2, "coefficient y x": 1.5},
        family="bernoulli",
        weights="w",
    )
    assert fit.quantity(over="subjects")["estimate"][0] == pytest.approx(0.9 * expit(-2) + 0.1 * expit(1))
    assert fit.checks(replicates=4).overall.set_index("statistic").loc["mean", "observed"] == pytest.approx(
        0.17
    )
    assert fit.predict(pd.DataFrame({"x": [2.0]}))["mean"][0] == pytest.approx(expit(1))


def test_zero_weights_are_reported_as_left_out():
    design = make_design("y ~ x", FREQUENCIES, weights="w")
    assert [warning for warning in design.warnings if warning.startswith("y")] == [
        "y: 1 row left out, for a weight of 0."
    ]


@pytest.mark.parametrize("weight", [-1, np.nan])
def test_invalid_weight_is_located(weight):
    with pytest.raises(LongwiseError, match=r"column 'w'.*0 or more"):
        make_design("y ~ x", FREQUENCIES.assign(w=[1] * 11 + [weight]), weights="w")


def test_weights_are_refused_with_totals():
    model_spec, (visits, partners) = make_survey_model(), make_survey_data()
    model_spec["outcome"][-1]["weights"] = 2
    with pytest.raises(LongwiseError, match=r"total: .*weights"):
        make_design(model_spec, visits, {"partner": partners})


def test_weights_are_refused_in_studies():
    with pytest.raises(LongwiseError, match="cannot have weights"):
        longwise.calibrate({"outcome": [{"formula": "y ~ 1", "weights": 2}]}, replicates=20)
