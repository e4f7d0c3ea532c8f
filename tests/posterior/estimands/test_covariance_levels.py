"""Expected values are computed by hand from the stated parameters."""

import numpy as np
import pytest
from design_helpers import make_formula_model
from known_posteriors import make_known_fit, make_visit_data
from scipy.special import polygamma

from longwise.model.parameters import unflatten_values
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariances.defaults import build_default_covariance_results

DATA = make_visit_data().assign(
    clinic=lambda data: data["id"].factorize()[0] % 8,
    event=lambda data: 1 * (data["n"] > data["n"].median()),
    positive=lambda data: 1.0 + data["n"],
    se=2.0,
)
ICC = "Intraclass correlations (ICC)"


def build_results(model, values, data=DATA, times=(), **keys):
    fit = make_known_fit(model, data, values, draws=20, jitter=1e-9, **keys)
    flat_values = fit.samples.values
    draws = unflatten_values(fit.design, flat_values.reshape(-1, flat_values.shape[2]))
    results = build_default_covariance_results(
        EstimandContext(fit.prepared_model), draws, len(flat_values), times
    )
    return {result.title: result for result in results}


def get_correlation(result):
    return result.table.query("outcome == 'y' and outcome2 == 'z'")["estimate"].item()


def test_components_are_assigned_to_their_levels():
    right_side = "1 + (1 | clinic) + (1 | id) + (1 | id:week) + ar1(week | id)"
    components = {"clinic": (1, 0.5), "id": (2, 0.8), "id:week": (0.5, -0.2), "ar1": (1.5, -0.6)}
    values = {"sd residual y": 3, "sd residual z": 3, "correlation residual y z": -0.4}
    for name, (sd, correlation) in components.items():
        values |= {f"sd {name} {outcome} Intercept": sd for outcome in "yz"}
        values[f"correlation {name} y Intercept z Intercept"] = correlation
    results = build_results(
        make_formula_model(f"y ~ {right_side}", f"z ~ {right_side}"), values, correlated_residuals=True
    )
    between, within = 0.5 + 4 * 0.8, -0.25 * 0.2 - 2.25 * 0.6 - 9 * 0.4
    assert get_correlation(results["Correlations between subjects"]) == pytest.approx(between / 5)
    assert get_correlation(results["Correlations within subjects"]) == pytest.approx(within / 11.5)
    assert get_correlation(results["Total correlations"]) == pytest.approx((between + within) / 16.5)
    icc = results[ICC].table.query("outcome == 'y'").set_index("group")["estimate"]
    assert icc.to_dict() == pytest.approx({"id": 5 / 16.5, "clinic": 1 / 16.5})
    assert [title for title in results if "within" in title] == ["Correlations within subjects"]


def test_assumed_zero_is_not_tabulated_as_estimate():
    results = build_results(make_formula_model("y ~ (1 | id)", "z ~ (1 | id)"), {})
    assert "Correlations within subjects" not in results
    assert "uncorrelated within subjects" in results["Total correlations"].caption


def test_icc_under_random_slope_is_given_at_each_time():
    values = {"sd id y Intercept": 2, "sd id y week": 0.5, "correlation id y Intercept y week": -0.5}
    results = build_results(
        "y ~ week + (1 + week | id)", values | {"sd residual y": 1}, times=["0", "2", "6"]
    )
    assert results[ICC].table["estimate"].tolist() == pytest.approx([4 / 5, 3 / 4, 7 / 8])


def test_crossed_group_varies_within_subjects():
    values = {"sd id y Intercept": 2, "sd week y Intercept": 3, "sd residual y": 1}
    table = build_results("y ~ (1 | id) + (1 | week)", values, subject="id")[ICC].table
    assert table.set_index("group")["estimate"].to_dict() == pytest.approx({"id": 4 / 14, "week": 9 / 14})


def test_subjects_with_one_row_have_only_cluster_icc():
    values = {"sd clinic y Intercept": 1, "sd residual y": 2}
    model = make_formula_model("y ~ (1 | clinic)", "z ~ (1 | clinic)")
    results = build_results(model, values, DATA.drop_duplicates("id"), subject="id")
    assert not any("subjects" in title for title in results)
    icc = results[ICC].table.query("outcome == 'y'").set_index("group")["estimate"]
    assert icc.to_dict() == pytest.approx({"clinic": 1 / 5})


@pytest.mark.parametrize(
    ("outcome", "keys", "values", "variance", "scale"),
    [
        ("event", {"family": "bernoulli"}, {}, np.pi**2 / 3, "latent logistic scale"),
        ("n", {"family": "poisson"}, {}, np.log(1 + np.exp(-2.5)), "log scale"),
        ("n", {"family": "negative_binomial"}, {"shape n": 4}, np.log(1.25 + np.exp(-2.5)), "1/shape"),
        ("positive", {"family": "gamma"}, {"shape positive": 4}, polygamma(1, 4), "log scale"),
        ("positive", {"family": "log_normal"}, {"sd residual positive": 3}, 9, "log scale"),
        ("y", {"family": "student_t"}, {"scale residual y": 1, "df y": 4}, 2, ""),
        ("y", {"known_sd": "se"}, {}, 4, "known variance"),
    ],
)
def test_icc_includes_observation_variance(outcome, keys, values, variance, scale):
    values = values | {f"sd id {outcome} Intercept": 2, f"coefficient {outcome} Intercept": 0.5}
    result = build_results(f"{outcome} ~ (1 | id)", values, **keys)[ICC]
    assert result.table["estimate"].item() == pytest.approx(4 / (4 + variance))
    assert scale in result.caption
