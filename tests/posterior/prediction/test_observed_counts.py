"""Unit outcomes conditional on observed unit counts, at known parameters, against grid quadrature."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from small_fits import run_small_fit

import longwise
from longwise.api.fitting import load_and_prepare_model
from longwise.inference.samples import Samples
from longwise.inference.settings import Settings
from longwise.model.parameters import list_parameters
from longwise.posterior.prediction import predict
from longwise.posterior.result import Posterior

COPY_COUNT, SD, CORRELATION = 100, np.array([1.5, 1.0]), -0.9
COVARIANCE = np.outer(SD, SD) * [[1, CORRELATION], [CORRELATION, 1]]
FITTED = pd.DataFrame(
    {"id": np.repeat(list("abcd"), 3), "t": [0, 1, 4] * 4, "site": np.repeat(["x", "y"], 6)}
)
FITTED = FITTED.assign(n=np.arange(12) % 5 + 1, m=np.arange(12) % 2, k=list("efg") * 4)


def make_model(effects, count_keys=None, other_outcomes=(), **keys):
    outcomes = [
        {"formula": f"n ~ {effects}", "family": "poisson", **(count_keys or {})},
        {"formula": f"acts ~ {effects}", "family": "poisson", "per": "partner", "total": "sum"},
        *other_outcomes,
    ]
    units = {"partner": {"within": ["id", "t"], "counts": "n"}}
    return {"subject": "id", "units": units, "outcome": outcomes, **keys}


def list_first_partners(rows):
    return rows.loc[rows["n"] != 0, ["id", "t"]].assign(partner=1)


def make_point_mass_posterior(model, autocorrelation=(0.8, 0.5), stored_effects=None):
    """A posterior with one value of each parameter. Coefficients are 0, and a shape is 2."""
    prepared_model = load_and_prepare_model(
        model, FITTED.assign(sum=FITTED["n"]), {"partner": list_first_partners(FITTED).assign(acts=1)}
    )
    values_by_kind = {
        "sd": SD,
        "autocorrelation": autocorrelation,
        "correlation": [CORRELATION] * 2,
        "shape": [2, 2],
    }
    flat_values = [
        values_by_kind.get(parameter.kind, [0, 0])[int(parameter.outcome == "acts")]
        for parameter in list_parameters(prepared_model.design)
    ]
    effects = {
        name: np.zeros((1, 1, len(group.labels), len(group.effects)))
        + (0 if stored_effects is None else stored_effects)
        for name, group in prepared_model.design.groups.items()
    }
    return Posterior(
        prepared_model,
        Samples(Settings(chains=1), np.array([[flat_values]], float), None, {}, effects, np.arange(1), 0),
        {},
    )


def predict_copies(posterior, rows, draws=100, copy_count=COPY_COUNT, is_listed=slice(None), **options):
    """Raw predictions for `copy_count` copies of `rows`, which share no level of any group."""
    copies = []
    for copy in range(copy_count):
        suffix = f"_{copy}" if copy else ""
        copies.append(
            rows.assign(**{key: rows[key].astype(str) + suffix for key in {"id", "site", "k"} & set(rows)})
        )
    rows = pd.concat(copies, ignore_index=True)
    options = {
        "units": {"partner": list_first_partners(rows.loc[is_listed])},
        "summary": False,
        "draws": draws,
    } | options
    table = predict.Prediction(posterior, rows, **options).build_table()
    table.attrs["copy_count"] = copy_count
    return table


def extract_draws(table, outcome):
    """Return the (rows, draws) values of `outcome`, pooling the draws of all copies of a row."""
    values = table.loc[table["outcome"] == outcome, "value"].to_numpy()
    return np.hstack(values.reshape(table.attrs.get("copy_count", 1), -1, table["draw"].max()))


def assert_mean(values, expected):
    assert (
        abs(values.mean(axis=-1) - expected) < 4.5 * values.std(axis=-1) / np.sqrt(values.shape[-1])
    ).all()


def assert_moments(rates, mean, variance):
    assert_mean(np.log(rates), mean)
    assert_mean((np.log(rates) - np.asarray(mean)[..., None]) ** 2, variance)


def integrate_moments(mean, covariance, likelihood):
    """Return the posterior mean and variance of a Gaussian vector's last element, given a likelihood of the others."""
    dimension = len(mean) - 1
    axis = np.linspace(-10, 8, {1: 4000, 2: 700}[dimension])
    grid = np.stack(np.meshgrid(*[axis] * dimension), axis=-1).reshape(-1, dimension)
    weights = stats.multivariate_normal(mean[:-1], covariance[:-1, :-1]).pdf(grid) * likelihood(*grid.T)
    coefficients = np.linalg.solve(covariance[:-1, :-1], covariance[:-1, -1])
    conditional_means = mean[-1] + (grid - mean[:-1]) @ coefficients
    marginal_mean = np.average(conditional_means, weights=weights)
    variance_of_means = np.average((conditional_means - marginal_mean) ** 2, weights=weights)
    return marginal_mean, variance_of_means + covariance[-1, -1] - covariance[-1, :-1] @ coefficients


def compute_poisson_pmf(count, eta):
    return stats.poisson.pmf(count, np.exp(eta))


def compute_positive_probability(*eta):
    return -np.expm1(-sum(map(np.exp, eta)))


@pytest.mark.parametrize(
    ("count_keys", "keys", "pmf"),
    [
        ({}, {}, compute_poisson_pmf),
        ({"family": "negative_binomial"}, {}, lambda n, eta: stats.nbinom.pmf(n, 2, expit(np.log(2) - eta))),
        (
            {},
            {"enrolled": {"at_least_one": "n"}},
            lambda n, eta: compute_poisson_pmf(n, eta) / compute_positive_probability(eta),
        ),
        (
            {"censor_above": 200},
            {},
            lambda n, eta: compute_poisson_pmf(n, eta) if n < 200 else stats.poisson.sf(199, np.exp(eta)),
        ),
    ],
)
def test_new_subject_is_conditioned_on_unit_count(count_keys, keys, pmf):
    rows = pd.DataFrame({"id": list("pqrs"), "t": 0, "n": [1, 6, 200, None]})
    table = predict_copies(make_point_mass_posterior(make_model("(1 | id)", count_keys, **keys)), rows)
    expected_moments = [
        integrate_moments(np.zeros(2), COVARIANCE, lambda eta, n=n: pmf(n, eta)) for n in (1, 6, 200)
    ]
    assert_moments(extract_draws(table, "acts"), *np.transpose([*expected_moments, (0, 1)]))
    assert extract_draws(table, "sum")[:3] == pytest.approx(
        extract_draws(table, "acts")[:3] * [[1], [6], [200]]
    )


def test_conditioning_supports_count_with_two_predictors():
    posterior = make_point_mass_posterior(
        make_model("(1 | id)", {"family": "zero_inflated_poisson", "zero": "(1 | k)"})
    )
    rows = pd.DataFrame({"id": "p", "t": [7, 8], "k": ["u", "v"], "n": [0, None]})
    covariance = np.diag([SD[0] ** 2, 0, 0])
    covariance[1:, 1:] = COVARIANCE
    expected_moments = integrate_moments(
        np.zeros(3), covariance, lambda zero, eta: expit(zero) + expit(-zero) * compute_poisson_pmf(0, eta)
    )
    assert_moments(extract_draws(predict_copies(posterior, rows), "acts")[0], *expected_moments)


@pytest.mark.parametrize("observed_count", [0, 2])
def test_constraint_marginalizes_missing_count(observed_count):
    other_outcome = {"formula": "m ~ (1 | k)", "family": "poisson"}
    posterior = make_point_mass_posterior(
        make_model(
            "(1 | id)",
            other_outcomes=[other_outcome],
            enrolled={"at_least_one": ["n", "m"], "where": "t < 1"},
        )
    )
    rows = pd.DataFrame({"id": "p", "t": [-1, 8], "k": ["u", "v"], "n": [observed_count, None]})
    covariance = np.diag([SD[0] ** 2, 0, 0])
    covariance[1:, 1:] = COVARIANCE

    def likelihood(m, n):
        return (
            compute_poisson_pmf(observed_count, n)
            * (1 if observed_count else compute_positive_probability(m))
            / compute_positive_probability(m, n)
        )

    assert_moments(
        extract_draws(predict_copies(posterior, rows), "acts")[-1],
        *integrate_moments(np.zeros(3), covariance, likelihood),
    )


@pytest.mark.parametrize("has_rule", [False, True])
@pytest.mark.parametrize("count", [1, 60])
def test_known_subject_is_conditioned_on_fitted_rows_and_new_count(count, has_rule):
    """Subject b has 4, 5 and 1 partners, with 10 acts in total. Its repeated visit must not count twice."""
    keys = {"enrolled": {"at_least_one": "n", "where": "t == 0"}} if has_rule else {}
    rows = pd.DataFrame({"id": "b", "t": [1, 5], "n": [5, count]})
    table = predict_copies(
        make_point_mass_posterior(make_model("(1 | id)", **keys)), rows, draws=1500, copy_count=1
    )
    n_eta, acts_eta = np.stack(np.meshgrid(*[np.linspace(-5, 5, 500)] * 2)).reshape(2, -1)
    weights = stats.multivariate_normal(cov=COVARIANCE).pdf(np.c_[n_eta, acts_eta])
    weights *= compute_poisson_pmf(np.c_[[4, 5, 1, count]], n_eta).prod(axis=0) * compute_poisson_pmf(
        10, np.log(10) + acts_eta
    )
    weights /= compute_positive_probability(n_eta) if has_rule else 1
    mean = np.average(acts_eta, weights=weights)
    assert_moments(extract_draws(table, "acts"), mean, np.average((acts_eta - mean) ** 2, weights=weights))


def test_repeated_rows_keep_stored_effects():
    stored_effects = np.random.default_rng(1).normal(size=(12, 2))
    posterior = make_point_mass_posterior(make_model("ar1(t | id)"), stored_effects=stored_effects)
    table = predict_copies(posterior, pd.DataFrame({"id": "b", "t": [1], "n": 50}), copy_count=1)
    assert np.log(extract_draws(table, "acts")) == pytest.approx(stored_effects[4, 1])


def test_long_series_matches_forward_backward_smoother():
    """With equal autocorrelations, the states of acts are a multiple of the states of n plus an independent process."""
    rng, visit_count, grid = np.random.default_rng(1), 300, np.linspace(-9, 7, 800)
    counts = rng.poisson(np.exp(2 * np.sin(np.arange(visit_count) / 9) - 1))
    counts[100] = 200
    transition_density = stats.norm.pdf(grid, 0.8 * grid[:, None], SD[0] * 0.6)
    likelihoods = compute_poisson_pmf(counts[:, None], grid)
    forward, backward = [stats.norm.pdf(grid, 0, SD[0]) * likelihoods[0]], [np.ones(len(grid))]
    for t in range(1, visit_count):
        forward.append(forward[-1] / forward[-1].sum() @ transition_density * likelihoods[t])
        backward.append(transition_density @ (backward[-1] / backward[-1].sum() * likelihoods[-t]))
    weights = (np.array(forward) * backward[::-1])[counts > 0]
    weights, conditional_means = (
        weights / weights.sum(axis=1, keepdims=True),
        grid * CORRELATION * SD[1] / SD[0],
    )
    mean = weights @ conditional_means
    rows = pd.DataFrame({"id": "p", "t": np.arange(visit_count), "n": counts})
    table = predict_copies(
        make_point_mass_posterior(make_model("ar1(t | id)"), (0.8, 0.8)), rows, draws=500, copy_count=3
    )
    assert_moments(
        extract_draws(table, "acts"), mean, weights @ conditional_means**2 - mean**2 + 1 - CORRELATION**2
    )


def test_new_site_is_conditioned_on_all_subjects_across_batches(monkeypatch):
    posterior = make_point_mass_posterior(make_model("(1 | site) + (1 | id)"))
    rows = pd.DataFrame({"id": list("pqr"), "t": 0, "site": "z", "n": [30, 2, None]})
    rates = extract_draws(predict_copies(posterior, rows), "acts")
    joint = np.kron(np.eye(3) + 1, COVARIANCE)
    marginal_indices = [np.ix_([0, 2, last], [0, 2, last]) for last in (1, 3, 5)]
    expected_moments = [
        integrate_moments(
            np.zeros(3), joint[index], lambda p, q: compute_poisson_pmf(30, p) * compute_poisson_pmf(2, q)
        )
        for index in marginal_indices
    ]
    assert_moments(rates, *np.transpose(expected_moments))
    monkeypatch.setattr(predict, "_CHUNK_VALUES", 5_000)
    monkeypatch.setattr(predict, "_CHUNKS_PER_BATCH", 1)
    summary = predict_copies(posterior, rows, 1000, 1, summary=True).query("outcome == 'acts'")
    assert (abs(summary["mean"] - rates.mean(axis=1)) < 4.5 * rates.std(axis=1) * np.sqrt(1.1 / 1000)).all()


def test_single_draw_batches_are_exact_under_censoring(monkeypatch):
    monkeypatch.setattr(predict, "_RAW_CHUNK_ROWS", 1)
    rows = pd.DataFrame({"id": np.arange(400), "t": 0, "n": 20})
    posterior = make_point_mass_posterior(make_model("(1 | id)", {"censor_above": 20}))
    rates = extract_draws(predict_copies(posterior, rows, draws=25, copy_count=1), "acts").ravel()
    assert_moments(
        rates, *integrate_moments(np.zeros(2), COVARIANCE, lambda eta: stats.poisson.sf(19, np.exp(eta)))
    )


def test_satisfied_constraint_does_not_truncate_unit_outcomes():
    posterior = make_point_mass_posterior(make_model("(1 | id)", enrolled={"at_least_one": ["n", "acts"]}))
    acts = extract_draws(
        predict_copies(posterior, pd.DataFrame({"id": ["p"], "t": 0, "n": 1}), kind="draw"), "acts"
    )
    grid = np.stack(np.meshgrid(*[np.linspace(-9, 7, 500)] * 2)).reshape(2, -1)
    weights = (
        stats.multivariate_normal(cov=COVARIANCE).pdf(grid.T)
        * compute_poisson_pmf(1, grid[0])
        / compute_positive_probability(*grid)
    )
    assert_mean(acts == 0, np.average(compute_poisson_pmf(0, grid[1]), weights=weights))


def test_observed_count_is_not_conditioned_on_itself():
    posterior = make_point_mass_posterior(make_model("(1 | id)"))
    rows = pd.DataFrame({"id": ["p"], "t": 0, "n": 60})
    for units in None, {"partner": list_first_partners(rows)}:
        assert_moments(extract_draws(predict_copies(posterior, rows, units=units), "n"), 0, SD[0] ** 2)
    assert extract_draws(
        predict_copies(posterior, rows, draws=5, subjects="typical"), "acts"
    ) == pytest.approx(1)


def test_violated_constraint_is_ignored():
    posterior = make_point_mass_posterior(
        make_model("(1 | id)", enrolled={"at_least_one": "n", "where": "t == 0"})
    )
    rates = extract_draws(
        predict_copies(posterior, pd.DataFrame({"id": "p", "t": [0, 1], "n": [0, 2]})), "acts"
    )
    assert_moments(
        rates[0],
        *integrate_moments(
            np.zeros(2), COVARIANCE, lambda eta: compute_poisson_pmf(0, eta) * compute_poisson_pmf(2, eta)
        ),
    )


def test_count_outside_family_support_is_rejected():
    posterior = make_point_mass_posterior(make_model("(1 | id)", {"family": "binomial", "trials": 9}))
    with pytest.raises(longwise.DataError, match="binomial"):
        predict_copies(posterior, pd.DataFrame({"id": ["p"], "t": 0, "n": 10}))


@pytest.mark.filterwarnings("ignore::longwise.ConvergenceWarning")
def test_ranks_of_held_out_units_are_uniform_at_every_count():
    model = make_model("(1 | id)")
    truth = {"coefficient n Intercept": 0.7, "coefficient acts Intercept": 1}
    truth |= {
        "sd id n Intercept": 1,
        "sd id acts Intercept": 1,
        "correlation id n Intercept acts Intercept": -0.9,
    }
    simulation = longwise.simulate(
        model, pd.DataFrame({"id": np.arange(2400), "t": 0}), truth, listed=1, seed=1
    )
    rows, units = simulation.data, simulation.units["partner"]
    is_holdout, is_holdout_unit = rows.index >= 1800, units["id"].astype(int) >= 1800
    fit = run_small_fit(model, rows[~is_holdout], units={"partner": units[~is_holdout_unit]}, draws=200)
    new_data, holdout_units = rows[is_holdout].drop(columns="sum"), units[is_holdout_unit]
    table = fit.predict(
        new_data, units={"partner": holdout_units.drop(columns="acts")}, kind="draw", summary=False, draws=400
    )
    values, y = extract_draws(table, "acts"), holdout_units[["acts"]].to_numpy()
    jitter = np.random.default_rng(0).random(len(y))
    ranks = ((values < y).sum(axis=1) + jitter * ((values == y).sum(axis=1) + 1)) / 401
    strata = np.digitize(new_data.loc[new_data["n"] > 0, "n"], [2, 4, 8])
    for stratum in range(4):
        assert stats.kstest(ranks[strata == stratum], "uniform").pvalue > 0.001


def test_missing_count_is_conditioned_on_its_total():
    """The units of a row have one rate, so the remainder of 7 is binomial among 2 of them."""
    rows = pd.DataFrame({"id": ["p"], "t": 0, "n": 3, "sum": 12})
    partners = pd.DataFrame({"id": "p", "t": 0, "partner": [1, 2], "acts": [5, None]})
    posterior, options = (
        make_point_mass_posterior(make_model("(1 | id)")),
        {"units": {"partner": partners}, "copy_count": 1},
    )
    assert extract_draws(predict_copies(posterior, rows, **options), "acts")[1] == pytest.approx(3.5)
    acts = extract_draws(predict_copies(posterior, rows, 1000, kind="draw", **options), "acts")[1]
    assert_mean(acts, 3.5)
    assert_mean((acts - 3.5) ** 2, 7 / 4)


def test_missing_row_is_conditioned_on_total_of_another_row():
    rows = pd.DataFrame({"id": "p", "t": [0, 1], "n": [4, None], "sum": [60, None]})
    table = predict_copies(
        make_point_mass_posterior(make_model("(1 | id)")), rows, is_listed=lambda rows: rows["t"] == 1
    )
    n_eta, acts_eta = np.stack(np.meshgrid(*[np.linspace(-5, 5, 500)] * 2)).reshape(2, -1)
    weights = stats.multivariate_normal(cov=COVARIANCE).pdf(np.c_[n_eta, acts_eta])
    weights *= compute_poisson_pmf(4, n_eta) * compute_poisson_pmf(60, np.log(4) + acts_eta)
    for outcome, eta in ("n", n_eta), ("acts", acts_eta):
        mean = np.average(eta, weights=weights)
        assert_moments(
            extract_draws(table, outcome)[-1], mean, np.average((eta - mean) ** 2, weights=weights)
        )
