"""Coefficients and their columns: coding, functions, missing values, rank, and new rows."""

import re

import formulaic
import numpy as np
import pandas as pd
import pytest
from design_helpers import list_coefficient_terms, make_design, make_formula_model, make_panel_data
from scipy.interpolate import CubicSpline

from longwise import limits
from longwise.errors import DataError, LimitError, ModelError
from longwise.families import FAMILIES
from longwise.families.base import FamilyPredictor
from longwise.families.ordinal import OrdinalFamily
from longwise.families.poisson import PoissonFamily

DATA = make_panel_data()


def build_columns(right_side, data=DATA, **keys):
    design = make_design(f"y ~ {right_side}", data, **keys)
    return pd.DataFrame(design.responses[0].predictors[0].matrix, columns=list_coefficient_terms(design))


def build_reference_columns(right_side):
    expected = formulaic.model_matrix(right_side, DATA)
    return pd.DataFrame(
        np.asarray(expected, float), columns=[name.replace("[T.", "[") for name in expected.columns]
    )


@pytest.mark.parametrize(
    "right_side",
    [
        "a * b * c",
        "0 + a + b",
        "a * x",
        "a:x",
        "a:x + b:x",
        "a / x",
        "a / b",
        "0 + a:b",
        "(a + b + x)^2",
        "a + a:b:x",
    ],
)
def test_coding_matches_formulaic(right_side):
    pd.testing.assert_frame_equal(
        build_columns(right_side), build_reference_columns(right_side), check_like=True
    )


@pytest.mark.parametrize("right_side", ["a:b", "a:b:c", "a:b + b:c"])
def test_interaction_without_main_effects_has_full_rank_and_same_span(right_side):
    actual, expected = build_columns(right_side), build_reference_columns(right_side)
    assert actual.shape == expected.shape
    assert np.linalg.matrix_rank(np.hstack([actual, expected])) == actual.shape[1]


@pytest.mark.parametrize(
    "right_side", ["poly(x, 3)", "bs(x, df=6)", "bs(x, df=4, degree=2)", "scale(x)", "center(x)"]
)
def test_functions_match_formulaic(right_side):
    np.testing.assert_allclose(build_columns(right_side), build_reference_columns(right_side), atol=1e-12)


def test_natural_spline_matches_scipy_and_extrapolates_linearly():
    design = make_design("y ~ ns(x, df=4)", DATA)
    knots = np.quantile(DATA.x, np.linspace(0, 1, 5))
    curve = CubicSpline(knots, [1, -2, 0, 3, 1], bc_type="natural")
    matrix = design.responses[0].predictors[0].matrix
    weights = np.linalg.lstsq(matrix, curve(DATA.x))[0]
    np.testing.assert_allclose(matrix @ weights, curve(DATA.x), atol=1e-10)
    extrapolated = design.encode("y", pd.DataFrame({"x": [knots[-1] + 2]}))[0].matrix @ weights
    assert extrapolated == pytest.approx(curve(knots[-1]) + 2 * curve(knots[-1], 1))


def test_expressions_match_pandas():
    actual = build_columns(
        "0 + I(-x^2 / 2) + I(x > 0 & a != 'p') + log10(w):abs(x) + center(x, by=id) + I(t in [1, 3])"
    )
    expected = {
        "I(-x^2 / 2)": -(DATA.x**2) / 2,
        "I(x > 0 & a != 'p')": (DATA.x > 0) & (DATA.a != "p"),
        "center(x, by=id)": DATA.x - DATA.groupby("id").x.transform("mean"),
        "I(t in [1, 3])": DATA.t % 2,
        "log10(w):abs(x)": np.log10(DATA.w) * DATA.x.abs(),
    }
    pd.testing.assert_frame_equal(actual, pd.DataFrame(expected).astype(float))


def test_conditions_use_three_valued_logic():
    frame = pd.DataFrame({"p": [np.nan, np.nan, 1], "q": [0, 1, 1], "ok": ["yes", None, "no"]})
    evaluate_condition = make_design("y ~ x", DATA).encoder.evaluate_condition
    np.testing.assert_array_equal(evaluate_condition("p == 1 and q == 1", frame), [0, np.nan, 1])
    np.testing.assert_array_equal(evaluate_condition("p == 1 or q == 1", frame), [np.nan, 1, 1])
    np.testing.assert_array_equal(evaluate_condition("not ok", frame), [0, np.nan, 1])


def test_levels_sort_as_numbers_and_references_apply():
    design = make_design("y ~ factor(t) + a", DATA.assign(t=DATA.t * 5), reference={"t": 5, "a": "r"})
    assert list_coefficient_terms(design) == ["Intercept", "t[0]", "t[10]", "t[15]", "a[p]", "a[q]"]
    assert (design.covariates["t"].levels, design.covariates["t"].reference) == ((0, 5, 10, 15), 5)
    assert design.coefficient_columns[:2] == ((), ("t",))


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ({"arm": "drugs"}, "Did you mean 'drug'"),
        ({"arms": "drug"}, "Did you mean 'arm'"),
        ({"t": 1}, "factor(t)"),
    ],
)
def test_invalid_reference_is_rejected(reference, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        make_design("y ~ arm + t", DATA, reference=reference)


def test_shared_term_has_one_coefficient():
    design = make_design(make_formula_model("y ~ x + shared(arm)", "z ~ shared(arm)"), DATA)
    assert [(coefficient.outcome, coefficient.term) for coefficient in design.coefficients][2:] == [
        ("z", "Intercept"),
        ("", "arm[drug]"),
    ]
    assert [list(response.predictors[0].coefficients) for response in design.responses] == [[0, 1, 3], [2, 3]]


def test_transformed_outcome_has_jacobian_and_offsets_are_summed():
    (response,) = make_design("log(w) ~ offset(x) + offset(2 * z)", DATA).responses
    assert response.name == "log(w)"
    np.testing.assert_allclose(response.log_jacobian, -np.log(DATA.w), atol=1e-8)
    np.testing.assert_allclose(response.predictors[0].offset, DATA.x + 2 * DATA.z)


def test_missing_covariate_excludes_rows_only_from_outcomes_that_use_it():
    data = DATA.copy()
    data.loc[:4, "y"] = data.loc[3:9, "x"] = data["w"] = np.nan
    design = make_design(make_formula_model("y ~ t", "z ~ x"), data)
    y, z = design.responses
    assert (len(y.y), np.isnan(y.y).sum()) == (120, 5)
    assert list(z.records) == [0, 1, 2, *range(10, 120)]
    assert design.warnings == (
        "y: 5 of 120 values missing.",
        "z: 7 values left out, in 7 rows with a missing covariate: x in 7.",
    )
    assert sorted(design.used_columns[""]) == ["t", "x", "y", "z"]


@pytest.mark.parametrize(("unobserved_level", "dropped_level"), [(2, 2), (0, 1)])
def test_unobserved_level_is_dropped_from_one_outcome(unobserved_level, dropped_level):
    data = DATA.assign(z=DATA.z.mask(DATA.t == unobserved_level))
    design = make_design(make_formula_model("y ~ factor(t) * arm", "z ~ factor(t) * arm"), data)
    y, z = (
        {coefficient.term for coefficient in design.coefficients if coefficient.outcome == name}
        for name in "yz"
    )
    assert y - z == {f"t[{dropped_level}]", f"t[{dropped_level}]:arm[drug]"}
    assert any(f"z has no values at t[{unobserved_level}]" in warning for warning in design.warnings)
    assert any("reference is t[1]" in warning for warning in design.warnings) == (unobserved_level == 0)
    assert len(design.responses[1].y) == 90
    np.testing.assert_array_equal(np.isnan(design.encode("z", data)[0].offset), data.t == unobserved_level)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("y ~ x + w + I(2 * x + 3)", "'I(2 * x + 3)' is collinear with 'x' in"),
        ("y ~ one", "'one' is constant"),
        ("y ~ same", "'same' is constant"),
        ("y ~ arm + id", "is collinear with 'arm'"),
        ("y ~ x + (one | id)", "'one' is constant"),
        (make_formula_model("y ~ x + shared(x)", "z ~ x + shared(x)"), "collinear"),
        ("y ~ (1 | same)", "only one level"),
        ("gone ~ x", "'gone' has no values"),
        ("I(1e308 / (t + 1)) ~ 1", "exceeds 1e+100 in size here"),
        ("y ~ offset(1e308 + t)", "exceeds 1e+100 in size here"),
        ("y ~ log(t)", "column 't', value '0': log(t) is not a finite number"),
        ("y ~ log(a)", "holds text"),
    ],
)
def test_invalid_terms_raise_data_error(model, message):
    with pytest.raises(DataError, match=re.escape(message)):
        make_design(model, DATA.assign(one=0.1, same="k", gone=np.nan))


@pytest.mark.parametrize(("shift", "scale"), [(1e9, 1e7), (1e9, 1e3), (0, 1e-200), (0, 1e99)])
def test_rank_does_not_depend_on_units(shift, scale):
    assert build_columns("x * arm", DATA.assign(x=shift + scale * DATA.x)).shape == (120, 4)


def test_covariate_with_small_relative_variance_has_full_rank():
    assert build_columns("x + arm", DATA.assign(x=1e9 + DATA.x)).shape == (120, 3)


def test_new_rows_reuse_fitted_transforms():
    design = make_design("y ~ scale(x) * a + poly(w, 2) + center(z, by=id) + (factor(t) | id)", DATA)
    fitted, (new,) = design.responses[0].predictors[0], design.encode("y", DATA.iloc[[7]])
    np.testing.assert_allclose(new.matrix, fitted.matrix[[7]])
    np.testing.assert_allclose(new.loadings["id"].matrix, fitted.loadings["id"].matrix[[7]])
    new_subject = design.encode("y", DATA.iloc[:2].assign(id="new", z=[1.0, 5.0]))[0]
    assert list(new_subject.matrix[:, list_coefficient_terms(design).index("center(z, by=id)")]) == [-2, 2]
    with pytest.raises(DataError, match="no level 'other' of a"):
        design.encode("y", DATA.assign(a="other"))


def test_reference_design_supplies_parameters_and_centring():
    reference = make_design("y ~ center(x) + a + (1 | id)", DATA)
    rows = np.flatnonzero(DATA.a == "q")
    design = make_design(
        reference.model, DATA.iloc[rows].drop(columns="y"), read_outcomes=False, reference_design=reference
    )
    assert design.coefficients == reference.coefficients
    np.testing.assert_array_equal(
        design.responses[0].predictors[0].matrix, reference.responses[0].predictors[0].matrix[rows]
    )


def test_custom_family_defines_data_keys_and_predictors(monkeypatch):
    class Mixture(PoissonFamily):
        name = "mixture"
        data_keys = required_keys = ("maximum",)
        other_predictors = (FamilyPredictor("extra", "logit"),)
        is_additive = False

        def find_violations(self, y, data):
            yield y > data["maximum"], "", "a count cannot exceed its maximum"

    monkeypatch.setitem(FAMILIES, "mixture", Mixture())
    design = make_design(
        "t ~ (1 | id)", DATA.assign(n=3), family="mixture", maximum="n", extra="~ arm + (1 | id)"
    )
    assert [(coefficient.group, coefficient.term) for coefficient in design.coefficients] == [
        ("", "Intercept"),
        ("extra", "Intercept"),
        ("extra", "arm[drug]"),
    ]
    assert [effect.term for effect in design.groups["id"].effects] == ["Intercept", "extra:Intercept"]
    assert design.encoder.read_family_data("t", pd.DataFrame({"n": [7]})) == {"maximum": [7]}
    with pytest.raises(DataError, match=r"column 't', value '3'.*here n is 2"):
        make_design("t ~ 1", DATA.assign(n=2), family="mixture", maximum="n")
    with pytest.raises(ModelError, match="needs the key 'maximum'"):
        make_design("t ~ 1", DATA, family="mixture")


@pytest.mark.parametrize("keys", [{}, {"levels": [0, 1, 2, 3]}])
def test_ordinal_subclass_is_preserved_when_levels_are_set(keys, monkeypatch):
    class Probit(OrdinalFamily):
        name = "probit"

    monkeypatch.setitem(FAMILIES, "probit", Probit())
    assert make_design("t ~ x", DATA, family="probit", **keys).responses[0].family.name == "probit"


@pytest.mark.parametrize(
    "limit", ["MAX_COEFFICIENTS", "MAX_MATRIX_ENTRIES", "MAX_GROUP_EFFECTS", "MAX_LATENT_EFFECTS"]
)
def test_exceeded_limit_raises_limit_error(monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(LimitError, match="limit of 3"):
        make_design(make_formula_model("y ~ a + (t | id)", "z ~ a + (t | id)"), DATA)
