import numpy as np
import pandas as pd
import pytest
from known_posteriors import is_close_to_sample_mean, make_known_fit, make_visit_data
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import norm

from longwise import LimitError, ModelError, derived
from longwise.api.fitting import load_and_prepare_model

DATA = make_visit_data()
COUNT_MODEL_VALUES = {
    "coefficient n Intercept": 0.5,
    "coefficient n week": -0.1,
    "coefficient n arm[drug]": 0.3,
    "coefficient n week:arm[drug]": 0.05,
    "coefficient n age": 0.02,
    "sd id n Intercept": 1.2,
    "sd id n week": 0.1,
    "correlation id n Intercept n week": -0.5,
}


def make_count_fit(**keys):
    return make_known_fit(
        "n ~ week * arm + age + (1 + week | id)", DATA, COUNT_MODEL_VALUES, family="poisson", **keys
    )


def integrate_over_normal(function, mean, sd):
    return quad(lambda z: function(mean + sd * z) * norm.pdf(z), -12, 18, points=[0, -mean / sd], limit=300)[
        0
    ]


def test_typical_and_population_means_match_expected_under_random_slopes():
    fit, profile = make_count_fit(), {"week": 6, "arm": "drug", "age": 30}
    eta = 0.5 - 0.6 + 0.3 + 0.3 + 0.6
    typical, population = (fit.quantity(at=profile, mean=mean).iloc[0] for mean in ("typical", "population"))
    assert (typical["subject"], population["subject"]) == ("typical", "population")
    assert typical["estimate"] == pytest.approx(np.exp(eta))
    effects = np.random.default_rng(1).multivariate_normal([0, 0], [[1.44, -0.06], [-0.06, 0.01]], 500_000)
    assert is_close_to_sample_mean(population["estimate"], np.exp(eta + effects @ [1, 6]))


def test_default_covariate_values_are_used_and_reported():
    row = make_count_fit().quantity(mean="typical").iloc[0]
    assert row["at"] == f"week = 0, arm = control, age = {DATA['age'].mean():.4g}"
    assert row["estimate"] == pytest.approx(np.exp(0.5 + 0.02 * DATA["age"].mean()))
    assert make_count_fit(profile={"age": 50}).quantity(mean="typical")["estimate"][0] == pytest.approx(
        np.exp(1.5)
    )


def test_subject_average_weights_subjects_equally_and_reports_exclusions():
    data = DATA.drop(index=[1, 2, 3, 6]).assign(
        age=lambda frame: frame["age"].where(frame["id"] != "person005")
    )
    fit = make_known_fit("n ~ week * arm + age + (1 + week | id)", data, COUNT_MODEL_VALUES, family="poisson")
    table, ages = fit.quantity(over="subjects", vary="arm"), data.groupby("id")["age"].first().dropna()
    assert table["estimate"].to_numpy() == pytest.approx(
        np.exp(0.5 + 0.72 + 0.02 * ages).mean() * np.exp([0, 0.3])
    )
    assert "39 subjects, without 1 who lack a covariate" in table["at"][0]


def test_ratio_of_ratios_statistics_match_draws():
    fit = make_count_fit(draws=500, jitter=0.03)
    table = fit.quantity(compare=["arm", "week"])
    parameter_index = [parameter.term for parameter in fit.parameters].index("week:arm[drug]")
    draws = np.exp(fit.samples.values[..., parameter_index].ravel()[:, None] * [2, 4, 6])
    assert list(table["week"]) == [2, 4, 6]
    assert set(table["contrast"]) == {"ratio of ratios"}
    assert table[["lower", "estimate", "upper"]].T.to_numpy() == pytest.approx(
        np.quantile(draws, [0.025, 0.5, 0.975], 0)
    )
    assert table["p_above"].to_numpy() == pytest.approx((draws > 1).mean(axis=0))
    # The median of n independent normal draws has the sd sqrt(pi / 2n). Its estimate uses about 60 draws.
    assert table["mcse"][0] == pytest.approx(draws[:, 0].std() * np.sqrt(np.pi / 2000), rel=0.5)


def test_each_contrasts_covariates_with_references_in_wide_table():
    values = {"coefficient n site[a]": np.log(2), "coefficient n age": 0.1}
    fit = make_known_fit(
        "n ~ site + age + (1 | id)",
        DATA,
        values,
        family="poisson",
        reference={"site": "b"},
        draws=200,
        jitter=0.02,
    )
    result = derived.quantity(fit, each=["site", "age"])
    assert list(result.table["marked"]) == [True, False, True]
    first_row = result.table.iloc[0]
    assert (
        result.wide.loc[("site", "a"), "n"]
        == f"{first_row['estimate']:.2f} ({first_row['lower']:.2f}, {first_row['upper']:.2f})*"
    )
    assert result.table["estimate"].to_numpy() == pytest.approx([2, 1, np.exp(0.1)], rel=0.006)


@pytest.mark.parametrize("sd", [0.3, 2.5, 6.0])
def test_logit_population_means_and_odds_ratios_match_quadrature(sd):
    values = {"coefficient b Intercept": -3.0, "coefficient b arm[drug]": 1.0, "sd id b Intercept": sd}
    fit = make_known_fit("b ~ arm + (1 | id)", DATA, values, family="bernoulli")
    control, drug = (integrate_over_normal(expit, mean, sd) for mean in (-3, -2))
    assert fit.quantity(vary="arm")["estimate"].to_numpy() == pytest.approx([control, drug], rel=1e-4)
    assert fit.quantity(compare="arm")["estimate"][0] == pytest.approx(np.e)
    marginal = fit.quantity(compare="arm", mean="population")["estimate"][0]
    assert marginal == pytest.approx(drug / (1 - drug) / (control / (1 - control)), rel=2e-4)


def test_slopes_and_their_difference_use_transformed_scale():
    values = {"coefficient sqrt(n) week": -0.2, "coefficient sqrt(n) week:arm[drug]": 0.05}
    fit = make_known_fit("sqrt(n) ~ week * arm + (1 + week | id)", DATA, values)
    slopes = fit.quantity(slope="week", vary="arm")
    assert slopes["estimate"].to_numpy() == pytest.approx([-0.2, -0.15])
    assert slopes["scale"][0] == "sqrt(n) per unit of week"
    assert fit.quantity("sqrt(n)", slope="week", compare="arm")["estimate"][0] == pytest.approx(0.05)
    assert fit.quantity(compare=["arm", "week"])["estimate"].to_numpy() == pytest.approx([0.1, 0.2, 0.3])
    assert fit.quantity("2 * sqrt(n) + 1", at={"week": 5})["estimate"][0] == pytest.approx(-1)


def test_time_dependent_column_is_evaluated_at_each_time():
    data = DATA.assign(late=np.maximum(DATA["week"] - 2, 0))
    fit = make_known_fit(
        "y ~ week + late + (1 | id)", data, {"coefficient y week": 1.0, "coefficient y late": -3.0}
    )
    assert fit.quantity(vary={"week": [1, 5, 8]})["estimate"].to_numpy() == pytest.approx([1, -4, -10])
    assert fit.quantity(slope="week", vary={"week": [1, 5]})["estimate"].to_numpy() == pytest.approx([1, -2])


def test_splines_offsets_dates_and_centring_reuse_fitted_encoding():
    data = DATA.assign(date=pd.Timestamp("2020-01-01") + pd.to_timedelta(DATA["week"], "D"))
    formula = "n ~ ns(age, df=2) + center(week, by=id) + offset(log(age)) + (1 | id)"
    values = {"coefficient n ns(age, df=2)[1]": 0.7, "coefficient n center(week, by=id)": 0.2}
    fit = make_known_fit(formula, data, values, family="poisson")
    (predictor,) = fit.design.responses[0].predictors
    fitted = np.exp(predictor.matrix @ fit.samples.values[0, 0, predictor.coefficients] + predictor.offset)
    profile = {"age": data["age"][7], "week": data["week"][7]}
    assert fit.quantity(at=profile, mean="typical")["estimate"][0] == pytest.approx(fitted[7])
    date_fit = make_known_fit(
        "y ~ center(date) + (1 | id)", data, {"coefficient y center(date)": 2.0}, time_unit="days"
    )
    assert date_fit.quantity(vary={"date": ["2020-01-05"]})["estimate"][0] == pytest.approx(2)
    assert date_fit.quantity(slope="date")["estimate"][0] == pytest.approx(2)


@pytest.mark.parametrize(
    ("keys", "message_pattern"),
    [
        (
            {"quantity": {"vary": "wek"}},
            "quantity 1: vary: the model has no covariate 'wek'. Did you mean 'week'",
        ),
        ({"quantity": {"at": {"arm": "drugg"}}}, "at: arm has no level 'drugg'"),
        ({"quantity": {"at": {"age": "old"}}}, "age must be a number"),
        ({"quantity": {"at": {"age": -1}}}, "quantity 1: the formula cannot take these values"),
        ({"quantity": {"of": "n / k"}}, "there is no outcome 'k'"),
        ({"quantity": {"of": "open(n)"}}, "is not allowed in this expression"),
        ({"quantity": {"of": "total(n)"}}, "measured on units"),
        ({"quantity": {"compar": "arm"}}, "unknown key 'compar'"),
        ({"quantity": {"contrast": "ratio"}}, "contrast requires columns"),
        ({"quantity": {"compare": "arm", "contrast": "odds ratio"}}, "no odds ratio"),
        ({"quantity": {"enrolled": True}}, "enrolled: the model has no"),
        ({"quantity": {"slope": "arm"}}, "slope: 'arm' is a factor"),
        ({"covariance": {"lag": 3}}, "covariance 1: lag: ar1 requires a time difference in whole steps of 2"),
        ({"baseline": {"columns": ["sight"]}}, "baseline: columns: .*no column 'sight'"),
        ({"baseline": {"columns": ["id"]}}, "identifies the subjects"),
        ({"arm": "ram"}, "arm: .*no column 'ram'"),
        ({"profile": {"ag": 3}}, "profile: the model has no covariate 'ag'"),
        ({"labels": {"nn": "Count"}}, "labels: there is no outcome or column 'nn'"),
    ],
)
def test_invalid_request_raises_model_error_before_sampling(keys, message_pattern):
    with pytest.raises(ModelError, match=message_pattern):
        load_and_prepare_model("n ~ week * arm + log(age) + ar1(week | id)", DATA, family="poisson", **keys)


def test_oversized_grid_raises_limit_error():
    with pytest.raises(LimitError, match="List fewer values"):
        make_count_fit().quantity(vary={"age": list(range(200)), "week": list(range(200))})


@pytest.mark.parametrize("second_covariate", ["marker", "marker_level"])
def test_covariate_missing_at_baseline_leaves_the_others_at_baseline(second_covariate):
    rng, subject_number = np.random.default_rng(1), pd.factorize(DATA["id"])[0]
    data = DATA.assign(
        weight=70 + rng.normal(size=len(DATA)) - DATA["week"], marker=rng.normal(size=len(DATA))
    )
    data["marker_level"] = np.where(data["marker"] > 0, "high", "low")
    data.loc[(data["week"] == 0) & (subject_number < 15), second_covariate] = np.nan
    term = "marker" if second_covariate == "marker" else "marker_level[low]"
    values = {"coefficient n Intercept": 0, "coefficient n week": 0, "sd id n Intercept": 1}
    values |= {"coefficient n weight": 0.03, f"coefficient n {term}": 0.4}
    fit = make_known_fit(f"n ~ week + weight + {second_covariate} + (1 | id)", data, values, family="poisson")
    row, first_known = fit.quantity(over="subjects", mean="typical").iloc[0], data.groupby("id").first()
    column = first_known["marker"] if second_covariate == "marker" else first_known["marker_level"] == "low"
    assert row["estimate"] == pytest.approx(np.exp(0.03 * first_known["weight"] + 0.4 * column).mean())
    assert (
        f"({second_covariate} at baseline, or when first known for 15 of them; weight at baseline)"
        in row["at"]
    )
