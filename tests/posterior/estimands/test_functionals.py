"""Probabilities, means given an event and back-transformed means, against calculations by hand."""

import numpy as np
import pytest
from known_posteriors import make_known_fit, make_visit_data
from scipy import stats
from scipy.integrate import quad
from scipy.special import expit, softmax

from longwise import ModelError

DATA = make_visit_data().assign(
    grade=lambda data: np.array(["low", "mid", "high"])[data["m"].clip(upper=2)],
    amount=lambda data: np.exp(data["y"]),
    percent=lambda data: 100 * expit(data["y"]),
)
LEVELS = ["low", "mid", "high"]


def average_over_normal(function, mean, sd):
    return quad(lambda x: function(x) * stats.norm.pdf(x, mean, sd), mean - 10 * sd, mean + 10 * sd)[0]


def get_estimates(fit, of, **keys):
    return fit.quantity(of, **keys)["estimate"].to_numpy()


def make_zero_part_fit(family, outcome="m"):
    values = {
        f"coefficient {outcome} Intercept": 0.4,
        f"coefficient {outcome} arm[drug]": -0.3,
        f"coefficient zero {outcome} Intercept": -0.5,
        f"coefficient zero {outcome} arm[drug]": 0.9,
        f"sd id {outcome} Intercept": 0.7,
    }
    data = DATA.assign(amount=DATA["amount"] * DATA["b"])
    return make_known_fit(f"{outcome} ~ arm + (1 | id)", data, values, family=family, zero="arm", jitter=1e-9)


def test_hurdle_gives_any_event_the_mean_given_one_and_the_zero_odds_ratio():
    fit = make_zero_part_fit("hurdle_poisson")
    assert get_estimates(fit, "probability(m > 0)", vary="arm") == pytest.approx(expit([0.5, -0.4]))
    expected = average_over_normal(lambda eta: np.exp(eta) / -np.expm1(-np.exp(eta)), 0.4, 0.7)
    assert get_estimates(fit, "positive_mean(m)") == pytest.approx([expected], rel=1e-4)
    odds_ratios = get_estimates(fit, ["zero_probability(m)", "probability(m >= 1)"], compare="arm")
    assert odds_ratios == pytest.approx(np.exp([0.9, -0.9]))


def test_semicontinuous_mean_given_an_event_is_the_positive_parts_mean():
    fit = make_zero_part_fit("hurdle_gamma", "amount")
    assert get_estimates(fit, "positive_mean(amount)") == pytest.approx([np.exp(0.4 + 0.7**2 / 2)])
    assert get_estimates(fit, "positive_mean(amount)", compare="arm") == pytest.approx([np.exp(-0.3)])


def test_zero_inflated_event_probability_counts_both_kinds_of_zero():
    fit = make_zero_part_fit("zero_inflated_poisson")
    expected = expit(0.5) * average_over_normal(lambda eta: -np.expm1(-np.exp(eta)), 0.4, 0.7)
    mean = expit(0.5) * np.exp(0.4 + 0.7**2 / 2)
    of = ["probability(m > 0)", "probability(m == 0)", "zero_probability(m)", "positive_mean(m)"]
    assert get_estimates(fit, of) == pytest.approx(
        [expected, 1 - expected, expit(-0.5), mean / expected], rel=1e-4
    )
    tables = {result.title: result.table for result in fit.results()}
    assert tables["Probability of any event"]["estimate"].iloc[0] == pytest.approx(expected, rel=1e-4)
    assert tables["Mean given an event"]["estimate"].iloc[0] == pytest.approx(mean / expected, rel=1e-4)


@pytest.mark.parametrize(
    ("condition", "values"),
    [
        ("> 2", range(3, 99)),
        (">= 2", range(2, 99)),
        ("< 2.5", range(3)),
        ("== 1", [1]),
        ("!= 0", range(1, 99)),
    ],
)
def test_count_probability_is_the_sum_of_its_masses(condition, values):
    fit = make_known_fit(
        "m ~ 1", DATA, {"coefficient m Intercept": np.log(3), "shape m": 2.0}, family="negative_binomial"
    )
    expected = stats.nbinom.pmf(values, 2, 2 / 5).sum()
    assert get_estimates(fit, f"probability(m {condition})") == pytest.approx([expected])


def test_probability_uses_the_exposure_the_truncation_and_the_trials():
    fit = make_known_fit("m ~ offset(log(age))", DATA, {"coefficient m Intercept": -3}, family="poisson")
    assert get_estimates(fit, "probability(m > 0)", at={"age": 30}) == pytest.approx(
        [-np.expm1(-30 * np.exp(-3))]
    )
    fit = make_known_fit("n ~ 1", DATA, {"coefficient n Intercept": 1}, family="poisson", truncate_below=1)
    expected = stats.poisson.sf(2, np.e) / stats.poisson.sf(0, np.e)
    assert get_estimates(fit, ["probability(n > 2)", "probability(n == 0)"]) == pytest.approx([expected, 0])
    fit = make_known_fit("m ~ 1", DATA, {"coefficient m Intercept": -2}, family="binomial", trials=9)
    assert get_estimates(fit, "probability(m > 0)") == pytest.approx([1 - expit(2) ** 9])


def test_ordinal_category_probabilities_average_over_the_effects():
    values = {"cutpoint grade low|mid": -0.6, "cutpoint grade mid|high": 1.1, "sd id grade Intercept": 1.3}
    fit = make_known_fit(
        "grade ~ arm + (1 | id)",
        DATA,
        values | {"coefficient grade arm[drug]": 0.8},
        family="ordinal",
        levels=LEVELS,
    )
    cdf = [0, *(average_over_normal(expit, cutpoint - 0.8, 1.3) for cutpoint in (-0.6, 1.1)), 1]
    assert get_estimates(fit, "probability(grade)", at={"arm": "drug"}) == pytest.approx(
        np.diff(cdf), rel=1e-4
    )
    at_least = "probability(grade >= 'mid')"
    assert get_estimates(fit, at_least, at={"arm": "drug"}) == pytest.approx([1 - cdf[1]], rel=1e-4)
    assert get_estimates(fit, at_least, compare="arm") == pytest.approx([np.exp(0.8)])


def test_nominal_outcome_gives_each_category_by_default():
    values = {
        "coefficient category[mid] grade Intercept": 0.5,
        "coefficient category[high] grade arm[drug]": -1,
    }
    fit = make_known_fit("grade ~ arm", DATA, values, family="nominal", levels=LEVELS, jitter=1e-9)
    drug, control = softmax([0, 0.5, -1]), softmax([0, 0.5, 0])
    assert fit.quantity(at={"arm": "drug"})["estimate"].to_numpy() == pytest.approx(drug)
    comparison = next(result for result in fit.results() if result.title == "Arms compared")
    assert comparison.table["estimate"].to_numpy() == pytest.approx(drug - control)


@pytest.mark.parametrize(
    ("left_side", "column", "inverse"),
    [
        ("log(amount)", "amount", np.exp),
        ("log10(amount + 2)", "amount", lambda z: 10**z - 2),
        ("log1p(amount / 4)", "amount", lambda z: 4 * np.expm1(z)),
        ("sqrt(amount)", "amount", np.square),
        ("qlogis(percent / 100)", "percent", lambda z: 100 * expit(z)),
    ],
)
def test_back_transformed_mean_averages_over_the_residual_and_the_effects(left_side, column, inverse):
    values = {
        f"coefficient {left_side} Intercept": 1.2,
        f"coefficient {left_side} week": 0.1,
        f"sd id {left_side} Intercept": 0.4,
        f"sd residual {left_side}": 0.3,
    }
    fit = make_known_fit(f"{left_side} ~ week + (1 | id)", DATA, values)
    for kind, sd in ("population", 0.5), ("typical", 0.3):
        estimates = get_estimates(fit, column, at={"week": 2}, mean=kind)
        assert estimates == pytest.approx([average_over_normal(inverse, 1.4, sd)], rel=1e-4)
    above, below = (average_over_normal(inverse, 1.4 + step, 0.5) for step in (1e-3, -1e-3))
    slopes = get_estimates(fit, column, slope="week", at={"week": 2})
    assert slopes == pytest.approx([0.1 * (above - below) / 2e-3], rel=1e-4)
    exceedance = f"probability({column} > {inverse(1.9):.12f})"
    assert get_estimates(fit, exceedance, at={"week": 2}) == pytest.approx([stats.norm.sf(1)], rel=1e-4)
    slopes = get_estimates(fit, exceedance, slope="week", at={"week": 2})
    assert slopes == pytest.approx([0.1 * stats.norm.pdf(1) / 0.5], rel=1e-4)


def test_back_transformed_mean_uses_each_arms_dispersion():
    values = {"coefficient dispersion log(amount) arm[drug]": np.log(2)}
    fit = make_known_fit("log(amount) ~ arm + (1 | id)", DATA, values, dispersion="arm")
    assert get_estimates(fit, "amount", vary="arm") == pytest.approx(np.exp([(1 + 1) / 2, (1 + 4) / 2]))


@pytest.mark.parametrize(
    ("formula", "family", "keys", "message"),
    [
        ("log(amount) ~ arm", "student_t", {"of": "amount"}, "requires a gaussian outcome"),
        ("scale(amount) ~ arm", "gaussian", {"of": "amount"}, "are inverted"),
        ("y ~ arm", "gaussian", {"of": "probability(y == 1)"}, "probability 0"),
        ("y ~ arm", "gaussian", {"of": "positive_mean(y)"}, "zero part"),
        ("m ~ arm", "poisson", {"of": "zero_probability(m)"}, "no zero part"),
        ("m ~ arm", "poisson", {"of": "probability(m > 0)", "scale": "link"}, "not available"),
        (
            "m ~ arm",
            "poisson",
            {"of": "positive_mean(m)", "compare": "arm", "contrast": "odds ratio"},
            "no odds",
        ),
        ("m ~ arm", "ordinal", {"of": "probability(m == 17)"}, "the categories of m are"),
    ],
)
def test_undefined_quantity_is_rejected(formula, family, keys, message):
    with pytest.raises(ModelError, match=message):
        make_known_fit(formula, DATA, {}, family=family).quantity(**keys)


@pytest.mark.parametrize("effect", ["1", "0 + week"])
def test_nominal_probabilities_average_over_correlated_effects(effect):
    term, labels = "Intercept" if effect == "1" else "week", ["a", "b", "c", "d"]
    names = [f"kind category[{label}]:{term}" for label in labels[1:]]
    sds, intercepts = np.array([0.8, 1.5, 2.0]), np.array([0.5, -1.0, 0.2])
    values = {f"sd id {name}": sd for name, sd in zip(names, sds, strict=True)}
    values |= {
        f"coefficient category[{label}] kind Intercept": x for label, x in zip("bcd", intercepts, strict=True)
    }
    values |= {f"correlation id {names[0]} {names[1]}": 0.6, "coefficient category[b] kind week": 0.3}
    data = DATA.assign(kind=np.array(labels)[DATA["m"].clip(upper=3)])
    fit = make_known_fit(f"kind ~ week + ({effect} | id)", data, values, family="nominal")
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    factor = sds[:, None] * np.linalg.cholesky([[1, 0.6, 0], [0.6, 1, 0], [0, 0, 1]])
    effects = np.stack(np.meshgrid(nodes, nodes, nodes), axis=-1) @ factor.T

    def compute_expected(week):
        eta = intercepts + [0.3 * week, 0, 0] + effects * (1 if effect == "1" else week)
        probabilities = softmax(np.insert(eta, 0, 0, axis=-1), axis=-1)
        return np.einsum("i,j,k,ijkc->c", weights, weights, weights, probabilities) / weights.sum() ** 3

    estimates = get_estimates(fit, "kind", vary={"week": [0.5, 1]}).reshape(4, 2).T
    assert estimates == pytest.approx(np.array([compute_expected(0.5), compute_expected(1)]), abs=1e-3)
    expected_slopes = (compute_expected(1.001) - compute_expected(0.999)) / 0.002
    assert get_estimates(fit, "kind", slope="week", at={"week": 1}) == pytest.approx(
        expected_slopes, abs=1e-3
    )


@pytest.mark.parametrize("of", ["amount", "probability(amount > 2)"])
@pytest.mark.parametrize("residual", ["csh(week | id)", "var1(week | id)"])
def test_quantity_that_needs_one_residual_sd_is_rejected_with_a_residual_structure(residual, of):
    with pytest.raises(ModelError, match="with the key `residual`"):
        make_known_fit("log(amount) ~ week", DATA, {}, residual=residual).quantity(of)


@pytest.mark.parametrize("dispersion_keys", [{}, {"dispersion": "1"}])
def test_ordered_beta_probabilities_include_the_bounds(dispersion_keys):
    values = {
        "coefficient slider Intercept": 0.4,
        "sd id slider Intercept": 0.7,
        "cutpoint slider lower": -1.5,
        "cutpoint slider upper": 2,
    } | ({"coefficient dispersion slider Intercept": np.log(6)} if dispersion_keys else {"shape slider": 6})
    data = DATA.assign(slider=(60 * DATA["y"] + 50).clip(0, 100))
    fit = make_known_fit(
        "slider ~ 1 + (1 | id)", data, values, family="ordered_beta", bounds=[0, 100], **dispersion_keys
    )

    def compute_interior_tail(eta):
        return (expit(eta + 1.5) - expit(eta - 2)) * stats.beta.sf(0.3, 6 * expit(eta), 6 * expit(-eta))

    at_lower, at_upper, above = (
        average_over_normal(function, 0.4, 0.7)
        for function in (lambda eta: expit(-1.5 - eta), lambda eta: expit(eta - 2), compute_interior_tail)
    )
    expected = {
        "== 0": at_lower,
        "<= 0": at_lower,
        "> 0": 1 - at_lower,
        "!= 100": 1 - at_upper,
        ">= 100": at_upper,
        "> 30": above + at_upper,
        "< 30": 1 - above - at_upper,
    }
    actual = get_estimates(fit, [f"probability(slider {condition})" for condition in expected])
    assert actual == pytest.approx(list(expected.values()), rel=1e-4)
    with pytest.raises(ModelError, match="with probability 0"):
        fit.quantity("probability(slider == 30)")


@pytest.mark.parametrize(
    ("family", "compute_tail"),
    [
        ("hurdle_gamma", lambda eta: stats.gamma.sf(2, 1, scale=np.exp(eta))),
        ("hurdle_log_normal", lambda eta: stats.lognorm.sf(2, 1, scale=np.exp(eta))),
    ],
)
def test_semicontinuous_probability_of_a_threshold(family, compute_tail):
    expected = expit(0.5) * average_over_normal(compute_tail, 0.4, 0.7)
    actual = get_estimates(
        make_zero_part_fit(family, "amount"), ["probability(amount > 2)", "probability(amount <= 2)"]
    )
    assert actual == pytest.approx([expected, 1 - expected], rel=1e-4)


def test_beta_probability_and_its_slope():
    values = {"coefficient percent z": 0.5, "shape percent": 4}
    fit = make_known_fit("percent ~ z", DATA, values, family="beta", bounds=[0, 100], jitter=1e-9)

    def compute_tail(z):
        return stats.beta.sf(0.6, 4 * expit(0.5 * z), 4 * expit(-0.5 * z))

    assert get_estimates(fit, "probability(percent > 60)", at={"z": 1}) == pytest.approx([compute_tail(1)])
    slope = get_estimates(fit, "probability(percent > 60)", at={"z": 1}, slope="z")
    assert slope == pytest.approx([(compute_tail(1.0001) - compute_tail(0.9999)) / 0.0002], rel=1e-4)
