"""Each family's population mean is compared with simulation from the family and with dense quadrature."""

import numpy as np
import pytest
from known_posteriors import is_close_to_sample_mean, make_known_fit, make_visit_data
from scipy.special import expit

from longwise.api.fitting import load_and_prepare_model
from longwise.families import FAMILIES
from longwise.simulation.values import format_parameter_label

DATA = make_visit_data().assign(k=lambda data: data["n"] + 2, shift=-0.5)
OUTCOMES = {"bernoulli": "b", "hurdle_poisson": "m", "hurdle_negative_binomial": "m"}
CASES = [
    *(
        (family_name, {})
        for family_name in FAMILIES
        if family_name not in ("nominal", "beta", "ordered_beta")
    ),
    *(
        (family_name, {"link": link})
        for family_name in ("bernoulli", "ordinal")
        for link in ("probit", "cloglog")
    ),
    *((family_name, {"bounds": [0, 50]}) for family_name in ("beta", "ordered_beta")),
    ("poisson", {"truncate_below": 1}),
    ("negative_binomial", {"truncate_above": 30}),
    ("gaussian", {"truncate_below": 0.5}),
    ("gaussian", {"censor_above": 5}),
]


def make_fit(family_name, bounds, sd):
    family, outcome = FAMILIES[family_name], OUTCOMES.get(family_name, "n")
    keys = {"family": family_name, **bounds, **dict.fromkeys(family.required_keys, "k")}
    values = {f"sd id {outcome} Intercept": sd}
    if len(family.predictor_names) > 1:
        keys["zero"] = "1 + (1 | id)"
        values |= {
            f"sd id {outcome} zero:Intercept": 1.5,
            f"correlation id {outcome} Intercept {outcome} zero:Intercept": -0.6,
        }
    (response,) = load_and_prepare_model(
        f"{outcome} ~ offset(shift) + (1 | id)", DATA, **keys
    ).design.responses
    parameter_values = [
        4.0 if parameter.support == "positive" else parameter.initial_value
        for parameter in response.parameters
    ]
    values |= {
        format_parameter_label((parameter.kind, parameter.group, outcome, parameter.term)): value
        for parameter, value in zip(response.parameters, parameter_values, strict=True)
    }
    return (
        make_known_fit(f"{outcome} ~ offset(shift) + (1 | id)", DATA, values, **keys),
        response,
        [np.array(value) for value in parameter_values],
    )


def compute_predictors(response, sd, standard_normals):
    return [-0.5 + sd * standard_normals[0], 1.5 * (-0.6 * standard_normals[0] + 0.8 * standard_normals[1])][
        : len(response.predictors)
    ]


def make_family_data(bounds):
    return {key: np.array(float(value)) for key, value in bounds.items() if key.startswith("truncate")}


@pytest.mark.parametrize(("family_name", "bounds"), CASES)
def test_population_means_match_simulation(family_name, bounds):
    (fit, response, parameters), rng = make_fit(family_name, bounds, 0.9), np.random.default_rng(1)
    if family_name == "log_normal":  # With a residual sd of 4, the sample mean converges too slowly.
        assert fit.quantity()["estimate"][0] == pytest.approx(np.exp(-0.5 + (0.81 + 16) / 2))
        return
    if (
        family_name == "hurdle_log_normal"
    ):  # The zero part's predictor is tilted by its covariance with the mean's.
        nonzero_probability = expit(-rng.normal(-0.6 * 0.9 * 1.5, 1.5, 100_000))
        assert is_close_to_sample_mean(
            fit.quantity()["estimate"][0] / np.exp(-0.5 + (0.81 + 16) / 2), nonzero_probability
        )
        return
    eta = compute_predictors(response, 0.9, rng.normal(size=(2, 100_000)))
    assert is_close_to_sample_mean(
        fit.quantity()["estimate"][0],
        response.family.draw_samples(rng, eta, parameters, make_family_data(bounds)),
    )


@pytest.mark.parametrize(("family_name", "bounds"), CASES)
def test_population_means_with_large_variances_match_dense_quadrature(family_name, bounds):
    fit, response, parameters = make_fit(family_name, bounds, 3.0)
    standard_normals = [
        coordinates.ravel() for coordinates in np.meshgrid(np.linspace(-9, 12, 701), np.linspace(-7, 7, 71))
    ]
    weights = np.exp(-(standard_normals[0] ** 2 + standard_normals[1] ** 2) / 2)
    means = response.family.mean(
        compute_predictors(response, 3.0, standard_normals), parameters, make_family_data(bounds)
    )
    assert fit.quantity()["estimate"][0] == pytest.approx(np.average(means, weights=weights), rel=1e-4)


def test_ordinal_contrast_is_conditional_odds_ratio():
    fit = make_known_fit("n ~ arm + (1 | id)", DATA, {"coefficient n arm[drug]": 0.7}, family="ordinal")
    row = fit.quantity(compare="arm").iloc[0]
    assert (row["contrast"], row["estimate"]) == ("odds ratio", pytest.approx(np.exp(0.7)))
