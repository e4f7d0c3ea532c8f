"""Integration tests of the family keys of an outcome, in the design, the simulation and the fit."""

import numpy as np
import pandas as pd
import pytest
from design_helpers import (
    list_coefficient_terms,
    make_design,
    make_panel_data,
    make_survey_data,
    make_survey_model,
)
from numpy.testing import assert_allclose, assert_array_equal
from small_fits import run_small_fit

import longwise
from longwise.errors import LongwiseError
from longwise.families import FAMILIES
from longwise.model.parameters import flatten_values, list_parameters, unflatten_values
from longwise.model.structure import Parameter
from longwise.simulation import simulate
from longwise.simulation.values import format_parameter_label

SEVERITY_LEVELS = ["mild", "moderate", "severe"]


def make_model_spec(formula="y ~ 1", **keys):
    return {"outcome": [{"formula": formula, **keys}]}


@pytest.mark.parametrize(
    ("keys", "y", "expected_message"),
    [
        ({"family": "bernoulli"}, [0, 2], "0 or 1"),
        ({"family": "binomial", "trials": 3}, [0, 4], "more successes than trials"),
        ({"family": "binomial", "trials": 2.5}, [0, 1], "whole number"),
        ({"family": "hurdle_poisson"}, [0, 1.5], "whole number"),
        ({"family": "gamma"}, [0, 1], "above 0"),
        ({"family": "log_normal", "censor_below": 5}, [-99, 9], "above 0"),
        ({"family": "poisson", "truncate_below": 1}, [0, 1], "below truncate_below"),
        ({"family": "poisson", "truncate_below": 0}, [1, 2], "must be 1"),
        ({"family": "poisson", "censor_above": 19.5}, [1, 2], "whole number"),
        ({"family": "hurdle_poisson", "truncate_below": 1}, [1, 2], "no zeros"),
        ({"family": "bernoulli", "censor_above": 1}, [0, 1], "cannot be censored"),
        ({"censor_below": 3, "censor_above": 2}, [1, 4], "exceed censor_below"),
        ({"censored": "flag"}, [1, 2], "which side"),
        ({"right_censored": "incomplete_flag"}, [1, 2], "must say whether"),
        ({"censored": "kind"}, [1, 2], "censored_to"),
        ({"formula": "log10(y) ~ 1", "censor_below": 1.7}, [50, 900], "scale of the column 'y'"),
        ({"formula": "I(1 / y) ~ 1", "censor_below": 2}, [1, 9], "increasing"),
        ({"family": "ordinal"}, ["low", "high"], "order is not known"),
        ({"family": "ordinal"}, pd.Categorical(["b", "a"], ["b", "a"]), "order is not known"),
        ({"family": "ordinal", "levels": SEVERITY_LEVELS}, ["mild", "sever"], "severe"),
        ({"family": "ordinal", "levels": [1, 1]}, [1, 1], "each once"),
        ({"family": "ordinal", "formula": "y ~ fixed_value"}, [1, 2], "constant"),
    ],
)
def test_invalid_outcome_raises_a_descriptive_error(keys, y, expected_message):
    data = pd.DataFrame(
        {"y": y, "flag": [0, 1], "incomplete_flag": [1, None], "kind": ["none", "interval"], "fixed_value": 3}
    )
    with pytest.raises(LongwiseError, match=expected_message):
        make_design(make_model_spec(**keys), data)


@pytest.mark.parametrize("keys", [{"censor_above": 20}, {"family": "negative_binomial"}])
def test_total_requires_uncensored_poisson_counts(keys):
    model_spec, (visits, partners) = make_survey_model(), make_survey_data()
    model_spec["outcome"][-1] |= keys
    with pytest.raises(LongwiseError, match=r"total: .*(censor_above|negative_binomial)"):
        make_design(model_spec, visits, {"partner": partners})


def test_censoring_limit_uses_the_column_scale_and_may_be_missing():
    data = pd.DataFrame({"y": [0, 50, 51, 20, None], "limit": [50, 50, 50, None, 50]})
    design = make_design(make_model_spec("log10(y) ~ 1", censor_below="limit"), data)
    (response,) = design.responses
    assert_allclose(response.y, np.log10([50, 50, 51, 20, np.nan]))
    assert_array_equal(response.family.is_censored(response.y, response.data), [1, 1, 0, 0, 0])
    assert_array_equal(response.log_jacobian[:4] == 0, [1, 1, 0, 0])
    assert "log10(y): 2 of 4 values censored." in design.warnings


def test_simulation_censors_on_the_untransformed_scale():
    values = {"Intercept": 2, "sd residual": 1}
    simulation = simulate(make_model_spec("log10(y) ~ 1", censor_below=50), make_panel_data(), values, seed=1)
    (response,) = make_design(simulation.model, simulation.data).responses
    is_at_limit = np.isclose(simulation.data["y"], 50)
    assert simulation.data["y"].min() == pytest.approx(50)
    assert_array_equal(response.family.is_censored(response.y, response.data), is_at_limit)


def test_simulation_rejects_nonzero_censoring_flags():
    model_spec, values = make_model_spec(right_censored="lost"), {"Intercept": 2, "sd residual": 1}
    assert not simulate(model_spec, make_panel_data(), values, seed=1).data["lost"].any()
    with pytest.raises(LongwiseError, match="censor_above"):
        simulate(model_spec, make_panel_data().assign(lost=1), values, seed=1)


def test_cutpoints_are_reported_for_uncentred_covariates():
    data = make_panel_data().assign(year=lambda frame: 2020 + frame["t"])
    data["y"] = pd.Categorical.from_codes(np.arange(len(data)) % 3, SEVERITY_LEVELS, ordered=True)
    design = make_design(make_model_spec("y ~ 0 + arm + year", family="ordinal"), data)
    assert list_coefficient_terms(design) == ["arm[drug]", "year"]
    assert [parameter.term for parameter in list_parameters(design)[2:]] == [
        "mild|moderate",
        "moderate|severe",
    ]
    flat_values = np.array([0.5, 1.0, 2021.0, 2023.0])
    values, (predictor,) = unflatten_values(design, flat_values), design.encode("y", data.head(6))
    eta = 0.5 * (data["arm"] == "drug") + data["year"]
    assert_allclose(values.family[0][0] - predictor.matrix @ flat_values[:2], 2021 - eta.head(6), atol=1e-9)
    assert_allclose(flatten_values(design, values), flat_values)
    resimulated = simulate(design.model, data, values, like=design, seed=1)
    assert list(resimulated.data["y"].cat.categories) == SEVERITY_LEVELS


FAMILY_PARAMETER_VALUES = {
    "gaussian": {"sd residual": 0.8},
    "log_normal": {"sd residual": 0.8},
    "student_t": {"scale residual": 0.8, "df": 5},
    "hurdle_log_normal": {"sd residual": 0.8},
    **{name: {"shape": 12} for name in ("beta", "beta_binomial")},
    **{name: {"shape": 3} for name in ("gamma", "hurdle_gamma")},
    "ordered_beta": {"shape": 12, "cutpoint lower": -1, "cutpoint upper": 2.5},
    "ordinal": {"cutpoint mild|moderate": 1009.5, "cutpoint moderate|severe": 1011},
} | {name: {"shape": 3} for name in FAMILIES if "negative_binomial" in name}
RECOVERY_CASES = [
    *((name, {}) for name in FAMILIES if name != "nominal"),
    *(
        (name, {"censor_below": 1, "censor_above": 6})
        for name in ("gaussian", "log_normal", "hurdle_poisson")
    ),
    *((name, {"truncate_below": 1, "censor_above": 8}) for name in ("poisson", "negative_binomial", "gamma")),
    ("student_t", {"censor_below": 0.5, "truncate_above": 3}),
    ("binomial", {"truncate_below": 1, "censor_above": 9}),
    ("zero_inflated_negative_binomial", {"censor_above": 8}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bounds"), RECOVERY_CASES, ids=str)
def test_fit_recovers_the_simulated_parameters(name, bounds):
    rows = make_panel_data(100, 5)
    values = {"Intercept": 1, "x": 0.5, "sd id Intercept": 0.6, **FAMILY_PARAMETER_VALUES.get(name, {})}
    keys = {
        "binomial": {"trials": 10},
        "beta_binomial": {"trials": 10},
        "ordinal": {"levels": SEVERITY_LEVELS},
    }.get(name, {})
    if name == "ordinal":
        rows["x"] += 2020
        del values["Intercept"]
    if "zero" in FAMILIES[name].predictor_names:
        values["zero Intercept"] = -1
    simulation = simulate(
        make_model_spec("y ~ x + (1 | id)", family=name, **keys, **bounds), rows, values, seed=1
    )
    fit = longwise.fit(simulation.model, simulation.data, seed=1, chains=2, threads=1, progress=False)
    summary, fields = fit.summary, list(Parameter._fields)
    assert fit.converged
    assert [*map(format_parameter_label, summary[fields].to_numpy())] == [
        *map(format_parameter_label, simulation.truth[fields].to_numpy())
    ]
    assert (np.abs(summary["mean"] - simulation.truth["value"]) < 4 * summary["sd"]).all()


@pytest.mark.parametrize("shape", [0.05, np.inf])
def test_default_shape_prior_covers_overdispersed_and_poisson_counts(shape):
    rng, mean, sample_size = np.random.default_rng(1), 5, 500
    y = rng.poisson(mean if np.isinf(shape) else rng.gamma(shape, mean / shape, sample_size), sample_size)
    shape_summary = run_small_fit("y ~ 1", pd.DataFrame({"y": y}), family="negative_binomial").summary.iloc[
        -1
    ]
    if np.isinf(shape):
        assert mean / shape_summary["median"] < 2 * np.sqrt(
            2 / sample_size
        )  # the overdispersion is within sampling error
        assert shape_summary["mean"] < shape_summary["upper"]
    else:
        assert abs(shape_summary["mean"] - shape) < 4 * shape_summary["sd"]
