import numpy as np
import pandas as pd
import pytest
from known_posteriors import make_known_fit, make_visit_data

from longwise import ModelError

DATA = make_visit_data(visit_count=6)


def get_slopes(fit, column, points, **keys):
    return fit.quantity(slope=column, vary={column: points}, **keys)["estimate"].to_numpy()


def differentiate_means(fit, column, point, step=1e-3, **keys):
    """Return a fourth-order central difference of the means, which is independent of the derivative code."""
    points = [point + multiple * step for multiple in (-2, -1, 1, 2)]
    return fit.quantity(vary={column: points}, **keys)["estimate"] @ np.array([1, -8, 8, -1]) / (12 * step)


@pytest.mark.parametrize(
    ("term", "derivative"),
    [
        ("log10(x)", lambda x: 1 / (x * np.log(10))),
        ("log2(x)", lambda x: 1 / (x * np.log(2))),
        ("log1p(x)", lambda x: 1 / (1 + x)),
        ("sqrt(x)", lambda x: 0.5 / np.sqrt(x)),
        ("exp(-x / 1000)", lambda x: -np.exp(-x / 1000) / 1000),
        ("I(1 / x^2)", lambda x: -2 / x**3),
        ("I(x^(1 / x))", lambda x: x ** (1 / x - 2) * (1 - np.log(x))),
        ("abs(50 - x)", lambda x: np.where(x >= 50, 1, -1)),
        ("I((x >= 50) * log(x))", lambda x: (x >= 50) / x),
    ],
)
def test_slope_is_the_analytic_derivative_over_six_orders_of_magnitude(term, derivative):
    data = DATA.assign(x=np.geomspace(1, 1e6, len(DATA)))
    fit = make_known_fit(f"y ~ {term}", data, {f"coefficient y {term}": 2.0})
    points = np.array([1.5, 50, 3000])
    assert get_slopes(fit, "x", points.tolist()) == pytest.approx(2 * derivative(points), rel=1e-12)


@pytest.mark.parametrize(
    "term",
    [
        "ns(age, df=3)",
        "bs(log(age), df=5)",
        "bs(age, knots=[35], degree=1)",
        "poly(age, 3)",
        "poly(age / 10, 2, raw=TRUE)",
        "scale(age) * arm * sqrt(age)",
        "center(age)",
        "offset(log(age))",
    ],
)
def test_slope_of_basis_matches_finite_difference_inside_and_outside_range(term):
    fit = make_known_fit(f"y ~ arm + {term} + (1 | id)", DATA, {}, draws=1, jitter=0.5)
    for point in (41.0, 70.0):
        expected = differentiate_means(fit, "age", point, at={"arm": "drug"})
        assert get_slopes(fit, "age", [point], at={"arm": "drug"}) == pytest.approx(expected, rel=1e-6)


def test_step_function_affects_average_slope_but_not_point_slope():
    values = {"coefficient y week": 0.2, "coefficient y I(week >= 6)": 5.0}
    fit = make_known_fit("y ~ week + I(week >= 6) + (1 | id)", DATA, values)
    assert get_slopes(fit, "week", [0, 6, 10]) == pytest.approx(0.2)
    assert fit.quantity(slope="week")["estimate"].item() == pytest.approx(0.2 + 5 / 10)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (DATA["week"] ** 2, [0, 8, 10]),
        (np.log1p(DATA["week"]), [1, 1 / 5, 1 / 6]),
        (np.maximum(DATA["week"] - 4, 0), [0, 1, 1]),
        (1.0 * (DATA["week"] >= 4), [0, 0, 0]),
        (30.0 * (DATA["week"] >= 6), [0, 0, 0]),
        (DATA["week"] * (DATA["arm"] == "drug"), [1, 1, 1]),
    ],
)
def test_slope_includes_derivative_of_dependent_column(column, expected):
    fit = make_known_fit("y ~ week + arm + x + (1 | id)", DATA.assign(x=column), {"coefficient y x": 1.0})
    assert get_slopes(fit, "week", [0, 4, 5], at={"arm": "drug"}) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("mean", ["typical", "population"])
@pytest.mark.parametrize(
    ("outcome", "keys"),
    [
        ("n", {"family": "poisson"}),
        ("b", {"family": "bernoulli"}),
        ("n", {"family": "log_normal"}),
        ("m", {"family": "zero_inflated_poisson", "zero": "week"}),
        ("m", {"family": "hurdle_negative_binomial", "zero": "week + (1 | id)"}),
        ("y", {"truncate_below": -4}),
    ],
)
def test_slope_of_a_nonlinear_mean_includes_the_change_in_variance(outcome, keys, mean):
    values = {f"coefficient {outcome} week": -0.3, f"sd id {outcome} week": 0.2}
    fit = make_known_fit(f"{outcome} ~ week + age + (1 + week | id)", DATA, values, **keys)
    request = {"mean": mean, "over": "subjects", "of": f"sqrt(({outcome} + 5)^3)"}
    expected = differentiate_means(fit, "week", 3.0, step=0.01, **request)
    assert get_slopes(fit, "week", [3], **request) == pytest.approx(expected, rel=1e-4)


def test_slope_in_a_date_is_per_time_unit():
    data = DATA.assign(date=pd.Timestamp("2020-01-01") + pd.to_timedelta(DATA["week"], "D"))
    fit = make_known_fit(
        "y ~ center(date) + (1 | id)", data, {"coefficient y center(date)": 2.0}, time_unit="weeks"
    )
    assert get_slopes(fit, "date", ["2020-01-05"]) == pytest.approx(2)


def test_infinite_slope_is_not_estimable():
    fit = make_known_fit("y ~ sqrt(week) + (1 | id)", DATA, {"coefficient y sqrt(week)": 1.0})
    assert get_slopes(fit, "week", [0, 4]) == pytest.approx([np.nan, 0.25], nan_ok=True)


def test_point_slope_under_enrolment_rule_raises_model_error():
    rule = {"at_least_one": ["n"], "where": "week == 0"}
    fit = make_known_fit("n ~ week + age + (1 | id)", DATA, {}, family="poisson", enrolled=[rule])
    with pytest.raises(ModelError, match="no derivative in 'age'"):
        get_slopes(fit, "age", [40], enrolled=True)
