"""The outcome key `residual`: its visits, labels, priors and messages, and the term `clda`."""

import numpy as np
import pytest
from design_helpers import list_coefficient_terms, make_design, make_formula_model, make_panel_data

from longwise.design.priors.draws import draw_values
from longwise.design.priors.resolution import resolve_priors
from longwise.errors import DataError, LimitError, ModelError
from longwise.model.covariance.queries import compute_residual_covariance
from longwise.model.parameters import list_parameters

DATA = make_panel_data()


def make_residual_design(residual, data=DATA, formula="y ~ x", outcome_keys=None, **keys):
    outcome = {"formula": formula, "residual": residual, **(outcome_keys or {})}
    return make_design({"outcome": [outcome], **keys}, data)


def list_residual_labels(design):
    return [(row.kind, row.term, row.term2) for row in list_parameters(design) if row.group == "residual"]


@pytest.mark.parametrize(
    ("residual", "expected"),
    [
        ("cs(t | id)", [("sd", "", ""), ("correlation", "", "")]),
        ("car1(t | id)", [("sd", "", ""), ("autocorrelation", "", "")]),
        ("toep(t | id)", [("sd", "", ""), ("autocorrelation", "lag[1]", "")]),
        ("adh(t | id)", [("sd", "t[0]", ""), ("sd", "t[1]", ""), ("correlation", "t[0]", "t[1]")]),
        (
            "ar1(t | id, by=arm)",
            [(kind, f"arm[{arm}]", "") for arm in ("control", "drug") for kind in ("sd", "autocorrelation")],
        ),
    ],
)
def test_parameters_have_documented_labels(residual, expected):
    assert list_residual_labels(make_residual_design(residual, DATA.query("t < 2"))) == expected


def test_structure_is_evidence_for_subject_and_time():
    roles = make_residual_design("us(t | id)", formula="y ~ x + (1 | site)").roles
    assert (roles.subject, roles.time) == (("id",), "t")


def test_numeric_visits_take_steps_and_factor_visits_are_adjacent():
    data = DATA.assign(t=np.array([4, 8, 12, 24])[DATA["t"]])
    numeric, factor = (make_residual_design(f"ar1({visit} | id)", data) for visit in ("t", "factor(t)"))
    assert numeric.responses[0].residual.positions.tolist() == [0, 1, 2, 5]
    assert "ar1: one step is 4 of t." in numeric.warnings
    assert factor.responses[0].residual.positions.tolist() == [0, 1, 2, 3]


def test_text_visits_need_an_order_only_if_the_structure_depends_on_it():
    order = ["start", "middle", "late", "exit"]
    data = DATA.assign(t=np.array(order)[DATA["t"]])
    make_residual_design("us(t | id)", data)
    with pytest.raises(ModelError, match=r"Add levels\.t"):
        make_residual_design("ad(t | id)", data)
    assert make_residual_design("ad(t | id)", data, levels={"t": order}).responses[
        0
    ].residual.visits == tuple(order)


def test_visit_without_values_has_no_parameters():
    design = make_residual_design("us(t | id)", DATA.assign(y=DATA["y"].where(DATA["t"] > 0)))
    assert design.responses[0].residual.visits == ("1", "2", "3")


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("us(t | id)", "us(t | id)"),
        ("toeph(t | arm / id)", "toeph(t | id, by=arm)"),
        ("sp_exp(t | id)", "car1(t | id)"),
        ("unstr(time=t, gr=id)", "us(t | id)"),
        ("cosy(t, id)", "cs(t | id)"),
    ],
)
def test_other_packages_spellings_are_translated(term, expected):
    with pytest.raises(ModelError) as error:
        make_design(make_formula_model(f"y ~ x + {term}"), DATA)
    assert f'residual = "{expected}"' in str(error.value)
    if term != expected:
        with pytest.raises(ModelError) as error:
            make_residual_design(term)
        assert f'residual = "{expected}"' in str(error.value)


@pytest.mark.parametrize(
    ("residual", "outcome_keys", "message"),
    [
        ("us", {}, "write the structure"),
        ("unstructured(t | id)", {}, "there is no structure 'unstructured'"),
        ("us(log(t) | id)", {}, "must be one column"),
        ("us(t | id)", {"family": "student_t"}, "only a gaussian outcome"),
        ("us(t | id)", {"weights": "w"}, "the key 'weights'"),
        ("us(t | id)", {"dispersion": "x"}, "the key 'dispersion'"),
        ("us(t | id)", {"censor_above": 10}, "the key 'censor_above'"),
        ("car1(factor(t) | id)", {}, "needs numeric times"),
    ],
)
def test_invalid_structure_is_rejected(residual, outcome_keys, message):
    with pytest.raises(ModelError, match=message):
        make_residual_design(residual, outcome_keys=outcome_keys)


@pytest.mark.parametrize(
    ("residual", "data", "message"),
    [
        ("us(t | id)", DATA.assign(t=DATA["t"].mask(DATA.index == 6, 1)), "id s01 has two rows"),
        ("us(t | id, by=a)", DATA, "must be constant within each id"),
        ("ar1(w | id)", DATA, "For irregular times write car1"),
        ("cs(t | id)", DATA.iloc[::5], "no id has values of y at two visits"),
    ],
)
def test_data_that_contradict_the_structure_are_rejected(residual, data, message):
    with pytest.raises(DataError, match=message):
        make_residual_design(residual, data)


def test_irregular_times_exceed_the_limit_of_an_unstructured_covariance():
    with pytest.raises(LimitError, match="planned visits"):
        make_residual_design("us(w | id)")


def test_pair_of_visits_that_no_subject_has_is_named():
    data = DATA[DATA["t"] != np.where(DATA["site"] == "site0", 0, 3)]
    assert any("t[0] and t[3]," in text for text in make_residual_design("us(t | id)", data).warnings)
    assert any("lag[3]," in text for text in make_residual_design("toep(t | id)", data).warnings)
    assert not any("pair" in text for text in make_residual_design("adh(t | id)", data).warnings)


def test_covariance_of_rows_covers_structured_and_independent_responses():
    outcomes = [{"formula": "y ~ x", "residual": "ar1(t | id, by=arm)"}, {"formula": "z ~ x"}]
    design = make_design({"outcome": outcomes}, DATA)
    values = draw_values(design, resolve_priors(design, {}), np.random.default_rng(0))
    values.family[0][:], values.family[1][:] = [1, 0.1, 2, 0.5], 3
    covariance = compute_residual_covariance(design, values, [0, 0, 1, 1], [0, 2, 0, 2], stratum_index=1)
    np.testing.assert_allclose(covariance, [[4, 1, 0, 0], [1, 4, 0, 0], [0, 0, 9, 0], [0, 0, 0, 9]])


def test_each_structured_outcome_gets_the_stated_matrix_prior():
    outcomes = [{"formula": f"{name} ~ x", "residual": "us(t | id)"} for name in "yz"]
    design = make_design({"outcome": [*outcomes, {"formula": "w ~ x"}]}, DATA)
    priors = resolve_priors(design, {"residual.correlation": "lkj(eta=2)"})
    assert [prior.matrix.correlation.eta for prior in priors.structured_residuals.values()] == [2, 2]


def test_clda_omits_the_differences_up_to_baseline():
    design = make_residual_design("us(t | id)", DATA.assign(t=DATA["t"] - 1), "y ~ clda(factor(t), arm)")
    expected = ["Intercept", "t[0]", "t[1]", "t[2]", "t[1]:arm[drug]", "t[2]:arm[drug]"]
    assert list_coefficient_terms(design) == expected


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ arm + clda(factor(t), arm)", "in no other term"),
        ("y ~ x * clda(factor(t), arm)", "in no other term"),
        ("y ~ factor(t):arm + clda(factor(t), arm)", "in no other term"),
        ("y ~ clda(t, arm)", r"clda\(factor\(t\), arm\)"),
        ("y ~ clda(t)", r"write clda\(visit, arm\)"),
    ],
)
def test_invalid_clda_is_rejected(formula, message):
    with pytest.raises(ModelError, match=message):
        make_residual_design("us(t | id)", formula=formula)


def test_clda_needs_a_baseline():
    with pytest.raises(ModelError, match=r"add profile\.t"):
        make_residual_design("us(t | id)", DATA.query("t > 0"), "y ~ clda(factor(t), arm)")
