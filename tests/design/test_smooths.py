"""Penalised smooths: their bases, their exact posterior, and their use after a fit."""

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_design
from known_posteriors import make_known_fit
from scipy import stats
from small_fits import run_small_fit

import longwise
from longwise import ModelError
from longwise.design.encoding.smooth_bases import fit_smooth_basis
from longwise.formula import parse_formula
from longwise.formula.smooths import SmoothOptions

RNG = np.random.default_rng(2)
DATA = pd.DataFrame({"id": np.repeat(np.arange(30), 6), "x": RNG.uniform(0, 12, 180)})
DATA["arm"] = np.where(DATA["id"] % 2, "drug", "control")
DATA["y"] = np.sin(DATA["x"] / 2) * (DATA["arm"] == "drug") + RNG.normal(0, 0.3, 180)


@pytest.mark.parametrize("period", [None, 12.0])
def test_roughness_is_proportional_to_the_sum_of_squared_weights(period):
    x = np.sort(DATA["x"].to_numpy())
    basis = fit_smooth_basis(SmoothOptions(8, None, period), x)
    grid, step = np.linspace(*((0, 12) if period else x[[0, -1]]), 20_001, retstep=True)
    second_derivatives = np.diff(basis(grid), 2, axis=0) / step**2
    penalty = second_derivatives.T @ second_derivatives
    assert penalty / penalty[0, 0] == pytest.approx(np.eye(len(penalty)), abs=2e-3)
    assert basis(x).mean(axis=0) == pytest.approx(0, abs=1e-12)
    assert (basis(x) ** 2).sum(axis=1).mean() == pytest.approx(1)
    if period:
        assert basis(x + period) == pytest.approx(basis(x))
    else:
        assert np.diff(basis(np.array([13.0, 20, 27])), 2, axis=0) == pytest.approx(0, abs=1e-10)


def test_design_does_not_depend_on_the_row_order():
    forward, backward = (
        make_design("y ~ s(x)", data).responses[0].predictors[0].matrix for data in (DATA, DATA[::-1])
    )
    assert forward == pytest.approx(backward[::-1])


def test_smooth_by_a_factor_has_a_level_a_slope_and_an_sd_for_each_level():
    design = make_design("y ~ s(x, by=arm, k=5)", DATA)
    terms = [parameter.term for parameter in design.coefficients if parameter.kind == "coefficient"]
    assert terms == ["Intercept", "arm[drug]", "x:arm[control]", "x:arm[drug]"]
    assert [(smooth.sd.term, len(smooth.coefficients)) for smooth in design.smooths] == [
        ("s(x, by=arm, k=5):arm[control]", 3),
        ("s(x, by=arm, k=5):arm[drug]", 3),
    ]


def test_posterior_matches_quadrature_over_the_smooth_sd():
    data = DATA[DATA["arm"] == "drug"]
    priors = {
        "coefficients": "normal(mean=0, sd=2)",
        "residual": {"sd": "fixed(value=0.3)"},
        "smooth_sd": "half_normal(sd=1)",
    }
    fit = run_small_fit("y ~ s(x, k=7)", data, priors=priors, draws=2000)
    matrix, y = fit.design.responses[0].predictors[0].matrix, data["y"].to_numpy()
    sds, log_posterior, means = np.linspace(0.01, 5, 300), [], []
    for sd in sds:
        prior_variance = np.array([4, 4, *[sd**2] * 5])
        covariance = matrix * prior_variance @ matrix.T + 0.09 * np.eye(len(y))
        log_posterior.append(stats.multivariate_normal.logpdf(y, cov=covariance) - sd**2 / 2)
        means.append([*(prior_variance * (matrix.T @ np.linalg.solve(covariance, y))), sd])
    expected = np.average(means, axis=0, weights=np.exp(log_posterior - np.max(log_posterior)))
    summary = fit.summary
    assert (np.abs(summary["mean"] - expected) < 4 * summary["sd"] / np.sqrt(summary["ess_bulk"])).all()


@pytest.mark.parametrize("term", ["s(x)", "s(log(x + 1), by=arm)", "s(x, period=12)"])
def test_slope_is_the_derivative_of_the_curve(term):
    fit = make_known_fit(f"y ~ {term}", DATA, {}, draws=1, jitter=1.0)
    for point in 4.4, 14.0:
        below, above = fit.quantity(vary={"x": [point - 1e-5, point + 1e-5]})["estimate"]
        slope = fit.quantity(slope="x", at={"x": point})["estimate"].item()
        assert slope == pytest.approx((above - below) / 2e-5, rel=1e-5)


def test_stored_fit_predicts_simulates_and_reports_each_curve(tmp_path):
    formula = "y ~ s(x, by=arm) + (1 | id)"
    run_small_fit(formula, DATA).save(tmp_path / "fit")
    fit = longwise.load(tmp_path / "fit")
    curves = next(result.table for result in fit.results() if result.title == "Smooth of x by arm")
    errors = curves["estimate"] - np.sin(curves["x"].astype(float) / 2) * (curves["arm"] == "drug")
    assert np.abs(errors).max() < 0.3  # one residual sd; the posterior sds are below 0.12
    new_rows = pd.DataFrame({"id": "new", "arm": "drug", "x": [3.0, 9.0]})
    assert fit.predict(new_rows, seed=1)["mean"].to_numpy() == pytest.approx(np.sin([1.5, 4.5]), abs=0.3)
    simulated = longwise.simulate(formula, DATA.drop(columns="y"), fit.summary, like=fit, seed=1).data
    assert np.std(simulated["y"] - DATA["y"]) == pytest.approx(0.3 * np.sqrt(2), rel=0.25)
    assert "smooth_sd" in set(fit.checks().sensitivity["prior"])


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("s(x) * arm", "by=factor"),
        ("(s(x) | id)", "inside a group term"),
        ("shared(s(x))", "cannot be shared"),
        ("s(x, z)", "one variable"),
        ("s(x, bs='cc')", "period=24"),
        ("s(id, bs='re')", r"\(1 \+ time \| id\)"),
        ("s(x, k=2)", "k must be an integer"),
        ("I(2 * s(x))", "only as a term"),
    ],
)
def test_invalid_smooth_is_rejected(term, message):
    with pytest.raises(ModelError, match=message):
        parse_formula(f"y ~ {term}")


def test_unsupported_fit_is_rejected():
    with pytest.raises(ModelError, match="needs 10 distinct values"):
        make_design("y ~ s(x, k=10)", DATA.assign(x=DATA["x"] // 3))
    with pytest.raises(ModelError, match=r"the smooth s\(x\)"):
        run_small_fit("y ~ s(x) + (1 | id)", DATA, method="gibbs")
