from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from longwise.design.build import build_design, load_tables
from longwise.design.priors.draws import draw_values, find_fixed_parameters, summarize_covariance_priors
from longwise.design.priors.resolution import resolve_priors
from longwise.errors import DataError, ModelError
from longwise.families import FamilyParameter
from longwise.families.poisson import PoissonFamily
from longwise.model.parameters import list_parameters
from longwise.model.processes import (
    PROCESSES,
)
from longwise.priors.distributions import Beta, Fixed, Gamma, HalfNormal, InverseGamma, Normal
from longwise.priors.structure import ScalarPrior
from longwise.spec import load_model_spec

_rng = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "id": np.repeat(np.arange(40), 5),
        "t": np.tile([0, 2, 4, 6, 8], 40),
        "arm": np.repeat(["a", "b"], 100),
        "x": _rng.normal(size=200),
        "y": _rng.normal(50, 10, 200),
        "z": _rng.normal(0, 0.01, 200),
        "n": _rng.poisson(4, 200),
    }
).assign(year=lambda data: 2000 + data["t"], reads=lambda data: 1e9 + 1e7 * data["x"])
SLOPES = "y ~ t + (1 + t | id)"
DRAW_COUNT = 5000


def build_design_and_priors(formulas, priors=None, data=DATA, family="gaussian", **keys):
    outcomes = [{"formula": formula, "family": family} for formula in formulas.split(";")]
    model = load_model_spec({"outcome": outcomes, "priors": priors or {}, **keys})
    design = build_design(model, load_tables(model, data))
    return design, resolve_priors(design, model.flatten_priors())


def draw_prior_values(formulas, priors=None, **keys):
    return draw_values(
        *build_design_and_priors(formulas, priors, **keys), np.random.default_rng(1), (DRAW_COUNT,)
    )


def assert_distribution(sample, distribution):
    assert stats.kstest(sample, distribution.cdf).pvalue > 1e-4


def compute_prior_predictor_moments(formula, **keys):
    """Return the mean and covariance of the predictor under standard normal standardised coefficients."""
    design, priors = build_design_and_priors(formula, **keys)
    matrix = design.responses[0].predictors[0].matrix
    columns = matrix @ priors.basis
    return matrix @ priors.shift, columns @ columns.T


@pytest.mark.parametrize(
    ("formula", "equivalent_formula"),
    [
        ("y ~ x", "y ~ reads"),
        ("y ~ t * arm", "y ~ year * arm"),
        ("y ~ t + I(t^2)", "y ~ year + I(year^2)"),
        ("y ~ arm + x", "y ~ 0 + reads + arm"),
    ],
)
def test_standardization_is_invariant_to_reparameterization(formula, equivalent_formula):
    for actual, expected in zip(
        compute_prior_predictor_moments(formula),
        compute_prior_predictor_moments(equivalent_formula),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_single_covariate_is_centred_and_scaled():
    priors, reads, y = build_design_and_priors("y ~ reads")[1], DATA["reads"], DATA["y"]
    expected = y.std(ddof=0) * np.array([[1, -reads.mean() / reads.std(ddof=0)], [0, 1 / reads.std(ddof=0)]])
    np.testing.assert_allclose(priors.basis, expected)
    np.testing.assert_allclose(np.linalg.solve(priors.basis, priors.shift - [y.mean(), 0]), 0, atol=1e-9)


@pytest.mark.parametrize("formula", ["y ~ year * arm + reads", "y ~ 0 + t", "y ~ x + offset(1000 * x)"])
def test_least_squares_estimates_have_small_standardized_norm(formula):
    design, priors = build_design_and_priors(formula)
    predictor = design.responses[0].predictors[0]
    residuals = DATA["y"] - predictor.offset - predictor.matrix @ priors.shift
    assert np.linalg.norm(np.linalg.lstsq(predictor.matrix @ priors.basis, residuals)[0]) < 1.5


def test_rate_is_centred_per_unit_of_exposure():
    priors = build_design_and_priors("n ~ offset(log(reads))", family="poisson")[1]
    mean = DATA["n"].mean()
    log_rate_variance = np.log((DATA["n"] * (DATA["n"] - 1)).mean() / mean**2)
    assert priors.shift[0] == pytest.approx(np.log(mean / 1e9) - log_rate_variance / 2, abs=0.01)


def test_shared_coefficient_has_one_scale_and_is_centred_in_each_outcome():
    design, priors = build_design_and_priors("y ~ shared(year); z ~ shared(year)")
    for response in design.responses:
        predictor = response.predictors[0]
        column = predictor.matrix @ priors.basis[predictor.coefficients, -1]
        assert abs(column.mean()) < 1e-9 < column.std() < 1.5 * response.y.std()


def test_group_slopes_are_centred_only_within_their_block():
    scale, t = DATA["y"].std(ddof=0), DATA["t"]
    (block,) = build_design_and_priors(SLOPES)[1].groups["id"].blocks
    assert block.is_standardized
    np.testing.assert_allclose(block.basis / scale, [[1, -4 / t.std(ddof=0)], [0, 1 / t.std(ddof=0)]])
    slope = build_design_and_priors("y ~ t + (1 + t || id)")[1].groups["id"].blocks[1]
    np.testing.assert_allclose(slope.basis, scale / np.sqrt((t**2).mean()))
    (block,) = build_design_and_priors(SLOPES, {"id.correlation": "lkj(eta=2)"})[1].groups["id"].blocks
    assert (block.is_standardized, block.basis[0, 1]) == (False, 0)


def test_most_specific_key_takes_precedence():
    keys = ["coefficients", "coefficients.y", "coefficients.arm", "coefficients.z.arm[b]"]
    priors = build_design_and_priors(
        "y ~ arm + x; z ~ arm + x", {key: f"normal(sd={index + 1})" for index, key in enumerate(keys)}
    )[1]
    sd_by_index = {
        int(index): prior.distribution.sd for prior in priors.coefficients for index in prior.indices
    }
    assert [sd_by_index[index] for index in range(6)] == [2, 3, 2, 1, 4, 1]


def test_fixed_and_bounded_coefficients_have_diagonal_basis_rows():
    prior_texts = {"coefficients.x": "fixed(value=2)", "coefficients.Intercept": "half_normal(sd=100)"}
    design, priors = build_design_and_priors("y ~ x + year", prior_texts)
    assert priors.shift[1] == 2
    assert (priors.basis != 0).tolist() == [[True, False, False], [False] * 3, [False, False, True]]
    assert find_fixed_parameters(design, priors).tolist() == [False, True, False, False]


def test_coefficient_draws_follow_stated_and_default_priors():
    samples = draw_prior_values("y ~ year + x", {"coefficients.year": "normal(mean=1, sd=0.1)"}).coefficients
    assert_distribution(samples[:, 1], stats.norm(1, 0.1))
    predictor_at_means = samples @ [1, DATA["year"].mean(), DATA["x"].mean()]
    assert_distribution(predictor_at_means, stats.norm(DATA["y"].mean(), 5 * DATA["y"].std(ddof=0)))


def test_multivariate_normal_broadcasts_scalar_arguments():
    priors = build_design_and_priors("y ~ t", {"coefficients": "multivariate_normal(mean=1, covariance=4)"})[
        1
    ]
    prior = priors.coefficients[0].distribution
    assert (prior.mean.tolist(), prior.precision.tolist()) == ([1, 1], [[0.25, 0], [0, 0.25]])


@pytest.mark.parametrize(
    "prior_texts",
    [
        {"id.precision": "dwish(R=[[2, 0], [0, 0.5]], df=5)"},
        {"id.precision": "wishart(df=5, scale=[[0.5, 0], [0, 2]])"},
        {"id": {"covariance": "inverse_wishart(df=5, scale=[[2, 0], [0, 0.5]])"}},
        {"id.covariance": "inverse_wishart(df=5, mean=[[1, 0], [0, 0.25]])"},
    ],
)
@pytest.mark.parametrize("formula", [SLOPES, "y ~ t + (1 + t || id)"])
def test_wishart_parameterizations_give_same_variance_distribution(formula, prior_texts):
    assert_distribution(
        draw_prior_values(formula, prior_texts).sd["id"][:, 1] ** 2, stats.invgamma(2, scale=0.25)
    )


def test_scalar_prior_key_selects_parameterization():
    prior_texts = {"id.precision": "gamma(shape=2, rate=3)", "id.sd.t": "half_normal(sd=1)"}
    priors = build_design_and_priors(SLOPES, prior_texts | {"residual.precision": "dwish(R=3, df=4)"})[1]
    assert priors.groups["id"].blocks[0].sds == (ScalarPrior(Gamma(2, 3), -2), ScalarPrior(HalfNormal(1)))
    assert priors.family_parameters == ((ScalarPrior(InverseGamma(2, 1.5), 2),),)
    assert_distribution(
        draw_prior_values(SLOPES, prior_texts).sd["id"][:, 0] ** -2, stats.gamma(2, scale=1 / 3)
    )


def test_prior_is_truncated_to_support_with_note():
    priors = build_design_and_priors(SLOPES, {"residual.sd": "normal(mean=1, sd=2)"})[1]
    prior = priors.family_parameters[0][0].distribution
    assert (prior.base_distribution, prior.lower) == (Normal(1, 2), 0)
    assert "normal(mean=1, sd=2), truncated to (0, inf)" in [note.distribution for note in priors.notes]


def test_residual_covariance_follows_inverse_wishart():
    prior_texts = {"residual.covariance": "inverse_wishart(df=3, scale=[[1, 0], [0, 4]])"}
    values = draw_prior_values("y ~ 1; z ~ 1", prior_texts, correlated_residuals=True)
    assert_distribution(values.family[1][:, 0] ** 2, stats.invgamma(1, scale=2))
    assert_distribution(values.residual_correlation[0][:, 0, 1], stats.uniform(-1, 2))


@pytest.mark.parametrize("process_kind", ["ar1", "car1"])
def test_process_matrix_priors_apply_to_process_noise_covariance(process_kind):
    formulas = f"y ~ {process_kind}(t | id); z ~ {process_kind}(t | id)"

    def compute_noise_covariance(values):
        return PROCESSES[process_kind].compute_process_noise(
            values.compute_covariance(process_kind), values.transition[process_kind]
        )

    fixed = draw_prior_values(formulas, {f"{process_kind}.innovation": "fixed(value=[[1, 0.5], [0.5, 2]])"})
    np.testing.assert_allclose(
        compute_noise_covariance(fixed), np.tile([[1, 0.5], [0.5, 2]], (DRAW_COUNT, 1, 1))
    )
    values = draw_prior_values(formulas, {f"{process_kind}.sd": "half_normal(sd=2)"})
    matrix = compute_noise_covariance(values)
    assert_distribution(matrix[:, 0, 1] / np.sqrt(matrix[:, 0, 0] * matrix[:, 1, 1]), stats.uniform(-1, 2))
    assert_distribution(values.sd[process_kind][:, 0], stats.halfnorm(scale=2))


def test_car1_default_is_uniform_over_median_gap():
    assert build_design_and_priors("y ~ car1(t | id)")[1].groups["car1"].transition == (Beta(2, 1),)
    assert_distribution(
        draw_prior_values("y ~ car1(t | id)").transition["car1"][:, 0, 0] ** 2, stats.uniform()
    )


@pytest.mark.parametrize(
    ("prior_texts", "kinds"),
    [
        ({"ar1.innovation": "fixed(value=[[1, 0.5], [0.5, 1]])"}, []),
        ({"ar1.innovation": "fixed(value=1)"}, ["correlation"]),
        ({"ar1.correlation": "fixed(value=0.5)", "ar1.variance.z": "fixed(value=4)"}, ["sd"]),
        ({"ar1.innovation": "fixed(value=1)", "ar1.autocorrelation.y": "fixed(value=0.5)"}, None),
    ],
)
def test_only_constant_parameters_are_marked_fixed(prior_texts, kinds):
    design, priors = build_design_and_priors("y ~ ar1(t | id); z ~ ar1(t | id)", prior_texts)
    fixed = [
        parameter.kind
        for parameter, is_fixed in zip(
            list_parameters(design), find_fixed_parameters(design, priors), strict=True
        )
        if is_fixed
    ]
    assert fixed == (["sd", "correlation", "autocorrelation"] if kinds is None else kinds)


class FamilyWithParameters(PoissonFamily):
    def list_parameters(self, y, data):
        cut = FamilyParameter("cut", term="1", prior_key="cut", default_prior="normal(sd=2)", support="real")
        upper_cut = replace(cut, term="2", support="increasing")
        return FamilyParameter("shape", default_prior="gamma(shape=2, rate=0.1)"), cut, upper_cut


def test_family_parameters_follow_their_priors():
    design = build_design_and_priors("n ~ 1; id ~ 1", family="poisson")[0]
    design = replace(
        design,
        responses=tuple(replace(response, family=FamilyWithParameters()) for response in design.responses),
    )
    priors = resolve_priors(design, {"shape.n": "fixed(value=3)", "cut.id.2": "normal(mean=1, sd=2)"})
    first, second = draw_values(design, priors, np.random.default_rng(1), (DRAW_COUNT,)).family
    assert (first[:, 0] == 3).all()
    assert_distribution(second[:, 0], stats.gamma(2, scale=10))
    assert_distribution(first[:, 2] - first[:, 1], stats.halfnorm(scale=8**0.5))
    assert_distribution(second[:, 2] - second[:, 1], stats.truncnorm(-(8**-0.5), np.inf, 1, 8**0.5))
    for key, text in {"shape": "flat()", "cut": "fixed(value=0)"}.items():
        with pytest.raises(ModelError, match=key):
            resolve_priors(design, {key: text})


def test_bare_term_key_does_not_select_zero_predictor():
    design = build_design_and_priors("y ~ x; z ~ x")[0]
    zero_coefficients = (
        parameter._replace(group="zero", outcome="y") for parameter in design.coefficients[2:]
    )
    design = replace(design, coefficients=(*design.coefficients[:2], *zero_coefficients))
    keys = ["coefficients.y", "coefficients.x", "coefficients.zero.Intercept"]
    priors = resolve_priors(design, {key: f"normal(sd={index + 1})" for index, key in enumerate(keys)})
    sd_by_index = {
        int(index): prior.distribution.sd for prior in priors.coefficients for index in prior.indices
    }
    assert [sd_by_index[index] for index in range(4)] == [1, 2, 3, 1]


def test_fixed_precision_is_converted_to_sd():
    prior = build_design_and_priors("y ~ 1", {"residual.precision": "fixed(value=4)"})[1].family_parameters[
        0
    ][0]
    assert (type(prior.distribution), prior.distribution.value, prior.power) == (Fixed, 0.5, 1)


INVALID_PRIORS = [
    ("clinic.sd", "half_normal(sd=1)", "no such parameter"),
    ("id.sdd", "half_normal(sd=1)", "Did you mean 'id.sd'"),
    ("shape", "gamma(shape=1, rate=1)", "no such parameter"),
    ("coefficients.y", "normal(sd=1)", "both an outcome and a term"),
    ("coefficients", "lkj(eta=1)", "not a distribution of one number"),
    ("coefficients", "multivariate_normal(mean=[1, 2], precision=1)", "'mean' must be one number"),
    ("id.sd", "flat()", "improper"),
    ("residual.precision", "flat()", "improper"),
    ("id.sd", "uniform(lower=-2, upper=-1)", "above 0"),
    ("id.sd", "fixed(value=0)", "'value' must lie above 0"),
    ("id.sd", "inverse_wishart(df=4, scale=1)", "under 'id.covariance'"),
    ("id.covariance", "dwish(R=1, df=4)", "describe a precision"),
    ("id.precision", "dwish(R=[[1, 0], [0, 1]], df=4)", "'R' is 2 x 2, but must be 3 x 3"),
    ("id.precision", "dwish(R=-1, df=4)", "'R' must be a symmetric, positive definite"),
    ("id.precision", "dwish(R=1, df=2)", "'df' must be above 2"),
    ("id.covariance", "inverse_wishart(df=4, mean=1)", "'df' must be above 4"),
    ("id.covariance.y", "inverse_wishart(df=4, scale=1)", "correlated with z Intercept"),
    ("id.correlation", "fixed(value=-0.9)", "positive definite"),
    ("id.correlation", "uniform(lower=-1, upper=1)", "lkj"),
    ("residual.correlation", "lkj(eta=1)", "no correlations"),
    ("residual.covariance", "inverse_wishart(df=4, scale=[[1, 0.5], [0.5, 1]])", "keeps independent"),
    ("ar1.covariance", "inverse_wishart(df=4, scale=1)", "under 'ar1.innovation'"),
    ("ar1.innovation", "half_normal(sd=1)", "under 'ar1.sd'"),
    ("ar1.autocorrelation", "fixed(value=1)", "between -1 and 1"),
]


@pytest.mark.parametrize(("key", "text", "message"), INVALID_PRIORS)
def test_prior_error_names_full_key(key, text, message):
    with pytest.raises(ModelError) as exception_info:
        build_design_and_priors(f"{SLOPES}; z ~ y + (1 | id) + ar1(t | id)", {key: text})
    assert f"{key}: " in str(exception_info.value)
    assert message in str(exception_info.value)


@pytest.mark.parametrize(
    "conflicting_prior",
    [{"id.precision": "gamma(shape=1, rate=1)"}, {"id.sd.t": "flat()"}, {"id.correlation": "lkj(eta=1)"}],
)
def test_conflicts_name_both_keys(conflicting_prior):
    with pytest.raises(ModelError, match="same parameter") as exception_info:
        build_design_and_priors(
            SLOPES, {"id.covariance": "inverse_wishart(df=4, scale=1)", **conflicting_prior}
        )
    assert all(key in str(exception_info.value) for key in ["id.covariance", *conflicting_prior])


def test_drawing_from_improper_prior_raises_error():
    design, priors = build_design_and_priors(SLOPES, {"coefficients": "flat()", "id.sd": "fixed(value=2)"})
    with pytest.raises(ModelError, match="flat"):
        draw_values(design, priors, np.random.default_rng(1))
    table = summarize_covariance_priors(design, priors, draws=100)
    assert table["kind"].tolist() == ["sd", "sd", "correlation", "sd"]
    assert table["upper"].tolist()[:2] == [2, 2]


def test_note_count_is_independent_of_coefficient_count():
    assert len(build_design_and_priors("y ~ factor(t) * arm + x")[1].notes) == len(
        build_design_and_priors("y ~ x")[1].notes
    )


def test_unidentified_variance_split_gives_warning():
    two_visits = DATA[DATA["t"] < 4]
    assert "the prior decides" in build_design_and_priors(SLOPES, data=two_visits)[1].warnings[0]
    assert not build_design_and_priors(SLOPES, {"residual.sd": "fixed(value=1)"}, data=two_visits)[1].warnings
    assert not build_design_and_priors(SLOPES, data=DATA[DATA["t"] < 6])[1].warnings


@pytest.mark.parametrize("family", ["gaussian", "student_t", "gamma"])
@pytest.mark.parametrize(
    ("values", "message"), [(3.0, "is constant, with the value 3"), (DATA["id"] + 1, "every level of 'id'")]
)
def test_outcome_without_residual_variation_is_rejected(family, values, message):
    with pytest.raises(DataError, match=message):
        build_design_and_priors(SLOPES, data=DATA.assign(y=values), family=family)


def test_fixed_residual_sd_or_duplicated_row_is_accepted():
    fixed = build_design_and_priors(SLOPES, {"residual.sd": "fixed(value=1)"}, DATA.assign(y=3.0))[1]
    assert fixed.family_parameters[0][0].distribution.value == 1
    duplicated_design = build_design_and_priors(
        "y ~ ar1(t | id)", data=pd.concat([DATA, DATA[:1]], ignore_index=True)
    )[0]
    assert len(duplicated_design.responses[0].y) == len(DATA) + 1


def test_car1_rejects_time_unit_that_underflows_autocorrelation():
    with pytest.raises(DataError, match=r"median gap in 't' is 0.0002.*smaller unit"):
        build_design_and_priors("y ~ car1(t | id)", data=DATA.assign(t=DATA["t"] / 1e4))
