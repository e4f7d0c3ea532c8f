"""The values, slopes and Jacobians of formula functions, and the advice for other packages' terms."""

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_design
from known_posteriors import make_known_fit, make_visit_data
from scipy.special import expit, logit

from longwise import DataError, ModelError
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.scope import Scope
from longwise.evaluation.cross_validation.transforms import NotInvertibleError, OutcomeTransform
from longwise.formula import parse_formula
from longwise.spec import load_model_spec
from longwise.tables import read_table

DATA = make_visit_data().assign(x=lambda data: np.linspace(-9.3, 30.1, len(data)))
FUNCTIONS = [
    ("sin(2 * pi * x / 24)", lambda x: np.sin(np.pi * x / 12), lambda x: np.pi / 12 * np.cos(np.pi * x / 12)),
    ("cos(pi * x)", lambda x: np.cos(np.pi * x), lambda x: -np.pi * np.sin(np.pi * x)),
    ("I(2 * x %% 7)", lambda x: 2 * (x - 7 * np.floor(x / 7)), lambda x: 2 + 0 * x),
    ("I(-x %% 7)", lambda x: -x - 7 * np.floor(-x / 7), lambda x: -1 + 0 * x),
    ("pmin(x, 10)", lambda x: np.minimum(x, 10), lambda x: 1.0 * (x < 10)),
    (
        "pmax(0, x - 10, -x)",
        lambda x: np.max([0 * x, x - 10, -x], axis=0),
        lambda x: 1.0 * (x >= 10) - (x < 0),
    ),
    (
        "ifelse(x > 0, log(x), x^2)",
        lambda x: np.where(x > 0, np.log(np.abs(x)), x**2),
        lambda x: np.where(x > 0, 1 / x, 2 * x),
    ),
    ("qlogis((x + 10) / 50)", lambda x: logit((x + 10) / 50), lambda x: 1 / (x + 10) + 1 / (40 - x)),
    ("plogis(x)", expit, lambda x: expit(x) * expit(-x)),
]


def encode_term(term, data=DATA):
    return make_design(f"y ~ {term}", data).responses[0].predictors[0].matrix[:, -1]


@pytest.mark.parametrize(("term", "function", "derivative"), FUNCTIONS)
def test_function_has_its_value_and_its_analytic_slope(term, function, derivative):
    assert encode_term(term) == pytest.approx(function(DATA["x"].to_numpy()))
    fit, points = (
        make_known_fit(f"y ~ {term}", DATA, {f"coefficient y {term}": 2.0}),
        np.array([-3.3, 4.4, 10, 17.2]),
    )
    slopes = fit.quantity(slope="x", vary={"x": points.tolist()})["estimate"].to_numpy()
    assert slopes == pytest.approx(2 * derivative(points), abs=1e-10)


def test_column_named_pi_is_a_column_outside_sin_and_cos_or_in_backticks():
    data = DATA.assign(pi=DATA["z"])
    assert encode_term("I(2 * pi)", data) == pytest.approx(2 * data["z"])
    assert encode_term("sin(`pi`)", data) == pytest.approx(np.sin(data["z"]))


def test_ifelse_requires_only_the_selected_branch():
    data = DATA.assign(dose=DATA["x"].where(DATA["arm"] == "drug"))
    assert encode_term("ifelse(arm == 'drug', dose, 0)", data) == pytest.approx(data["dose"].fillna(0))
    with pytest.raises(DataError, match=r"log\(x\) is not a finite number"):
        encode_term("ifelse(x > -5, log(x), 0)")


def test_subject_mean_is_the_complement_of_centring_and_is_reused_for_new_rows():
    design = make_design("y ~ center(z, by=id) + mean(z, by=id)", DATA)
    expected = DATA.groupby("id")["z"].transform("mean")
    matrix = design.responses[0].predictors[0].matrix
    assert matrix[:, 1:] == pytest.approx(np.column_stack([DATA["z"] - expected, expected]))
    new_rows = pd.DataFrame({"id": ["person000", "new", "new"], "z": [9.0, 1.0, 2.0]})
    assert design.encode("y", new_rows)[0].matrix[:, 2] == pytest.approx([expected[0], 1.5, 1.5])


def test_slope_holds_the_subject_mean_fixed():
    values = {"coefficient y center(z, by=id)": 2.0, "coefficient y mean(z, by=id)": 5.0}
    fit = make_known_fit("y ~ center(z, by=id) + mean(z, by=id) + (1 | id)", DATA, values)
    assert fit.quantity(slope="z", at={"z": 1})["estimate"].item() == pytest.approx(2)
    with pytest.raises(ModelError, match="only as each subject's mean"):
        make_known_fit("y ~ mean(z, by=id) + (1 | id)", DATA, {}).quantity(each="z")


def compute_log_jacobian(left_side, values):
    scope = Scope(read_table(pd.DataFrame({"y": values})), load_model_spec("y ~ 1"))
    node = parse_formula(f"{left_side} ~ 1").outcome
    return OutcomeTransform(
        node, "y", ExpressionEvaluator(scope), np.arange(len(values))
    ).compute_log_jacobian()


@pytest.mark.parametrize(
    ("left_side", "derivative"),
    [
        ("qlogis(y)", lambda y: 1 / (y * (1 - y))),
        ("sin(y)", np.cos),
        ("cos(pi * y)", lambda y: np.pi * np.sin(np.pi * y)),
        ("I((3 * y + 5) %% 4)", lambda y: 3 + 0 * y),
        ("pmax(y, y^2 + 0.2)", lambda y: np.where(y > y**2 + 0.2, 1, 2 * y)),
        ("ifelse(y < 0.5, y, 3 * y - 1)", lambda y: np.where(y < 0.5, 1, 3)),
    ],
)
def test_jacobian_of_a_transformed_outcome_is_analytic(left_side, derivative):
    y = np.linspace(0.05, 0.95, 12)
    assert compute_log_jacobian(left_side, y) == pytest.approx(np.log(derivative(y)))


@pytest.mark.parametrize("left_side", ["sin(3 * y)", "I(y %% 0.5)", "pmin(y, 0.5)", "ifelse(y < 0.5, 0, y)"])
def test_transform_that_merges_values_is_not_invertible(left_side):
    with pytest.raises(NotInvertibleError):
        compute_log_jacobian(left_side, np.linspace(0.05, 0.95, 12))


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        ("y ~ me(x, sdx)", "known_sd"),
        ("y ~ mo(x)", r"factor\(x\)"),
        ("y ~ (1 | gr(id, by=arm))", r"\(1 \+ time \| id\)"),
        ("y ~ ar(time=t, gr=id, p=1)", r"ar1\(t \| id\)"),
        ("y ~ ou(t + 0 | id)", r"car1\(time \| id\)"),
        ("y ~ (1 | p | id)", "correlated across outcomes"),
        ("y | trials(n) ~ x", 'trials = "column"'),
        ("y | cens(c) + weights(w) ~ x", 'censored = "column".*weights = "column"'),
        ("cbind(y, n - y) ~ x", 'trials = "column"'),
        ("y ~ ifelse(x > 0, 1)", r"ifelse\(condition, yes, no\)"),
        ("y ~ pmin(x)", "two or more"),
        ("y ~ mean(x)", r"mean\(x, by=id\)"),
        ("y ~ lag(log(x))", r"log\(lag\(x\)\)"),
        ("y ~ lag(x, 0)", r"lag\(x, 2\)"),
    ],
)
def test_unsupported_term_gets_its_equivalent(formula, advice):
    with pytest.raises(ModelError, match=advice):
        parse_formula(formula)
