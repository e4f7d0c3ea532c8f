"""Imputed values under each strategy, against their conditional distributions computed one subject at a time."""

import numpy as np
import pandas as pd
import pytest
from dropout_trials import VISITS, simulate_trial
from scipy import stats
from small_fits import run_small_fit

from longwise.posterior.estimands.dropout import plan
from longwise.spec.estimands import STRATEGIES

IMPUTATION_COUNT = 600
# The visits that the first treated subjects attend: dropouts, one with no value, and two with a gap.
PATTERNS = {"p0001": [1, 2], "p0003": [], "p0005": [1, 3], "p0007": [1, 2, 4], "p0009": [1], "p0002": [1, 2]}


def make_data(family):
    rows = simulate_trial(family, 60, 3, effect=-2.0)
    is_observed = [
        visit in PATTERNS.get(subject, VISITS) for subject, visit in rows[["id", "visit"]].to_numpy()
    ]
    rows["y"] = rows["complete"].where(is_observed)
    return rows[rows["y"].notna() | (rows["visit"] == 1)]


def compute_means(fit, subject_rows, strategy, event_index):
    """Return the (draws, visits) mean of `y ~ visit * arm + x` in the subject's arm and under `strategy`."""
    terms = [coefficient.term for coefficient in fit.design.coefficients]
    draws = fit.get_parameter_values().coefficients.reshape(-1, len(terms))
    coefficients = dict(zip(terms, draws.T[..., None], strict=True))
    row = subject_rows.iloc[0]
    reference = coefficients["Intercept"] + coefficients["visit"] * VISITS + coefficients["x"] * row["x"]
    assigned = reference + (coefficients["arm[drug]"] + coefficients["visit:arm[drug]"] * VISITS) * (
        row["arm"] == "drug"
    )
    last = [max(event_index - 1, 0)]
    after = {
        "missing_at_random": assigned,
        "copy_increments": reference + (assigned - reference)[:, last] * (event_index > 0),
        "last_mean_carried_forward": assigned[:, last],
    }.get(strategy, reference)
    is_copied = strategy == "copy_reference" and event_index < len(VISITS)
    return assigned, np.where(
        np.arange(len(VISITS)) < event_index, reference if is_copied else assigned, after
    )


def iterate_missing_cells(fit, data, strategy):
    """Yield each missing cell's imputations, visit index and mean, and the subject's observed visits and values."""
    imputed = fit.imputed_data(IMPUTATION_COUNT, strategy=strategy).query("imputed")
    assert imputed.groupby(["id", "visit"], observed=True).ngroups == sum(
        len(VISITS) - len(visits) for visits in PATTERNS.values()
    )
    for (subject, visit), rows in imputed.groupby(["id", "visit"], observed=True):
        subject_rows, event_index = data[data["id"] == subject], max(PATTERNS[subject], default=0)
        own_mean, mean = compute_means(fit, subject_rows, strategy, event_index)
        observed = np.array(PATTERNS[subject], int) - 1
        is_gap = visit <= event_index
        yield (
            rows,
            int(visit) - 1,
            own_mean if is_gap else mean,
            observed,
            subject_rows["y"].dropna().to_numpy(),
        )


def assert_moments(values, means, variances):
    """Compare `values` with the mixture over the posterior draws of the conditional `means` and `variances`."""
    variance = variances.mean() + means.var()
    assert abs(values.mean() - means.mean()) < 4 * np.sqrt(variance / len(values))
    variance_se = variance * np.sqrt((stats.kurtosis(values) + 2) / len(values))
    assert abs(values.var() - variance) < 4.5 * variance_se


def assert_gaussian_moments(rows, index, mean, observed, y, covariance):
    slopes = np.linalg.solve(covariance[:, observed][:, :, observed], covariance[:, observed][:, :, [index]])[
        ..., 0
    ]
    assert_moments(
        rows["y"],
        mean[:, index] + (slopes * (y - mean[:, observed])).sum(axis=1),
        covariance[:, index, index] - (slopes * covariance[:, observed, index]).sum(axis=1),
    )


def fit_trial(formula, data, **keys):
    return run_small_fit(formula, data, reference={"arm": "placebo"}, **keys)


@pytest.fixture(scope="module")
def growth_fit():
    return fit_trial("y ~ visit * arm + x + (1 + visit | id)", make_data("gaussian"))


@pytest.mark.parametrize("is_marginal", [True, False])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_gaussian_imputations_with_group_effects(growth_fit, strategy, is_marginal, monkeypatch):
    if not is_marginal:
        monkeypatch.setattr(plan, "has_marginal_distribution", lambda *_: False)
    values, loadings = growth_fit.get_parameter_values(), np.column_stack([np.ones(4), VISITS])
    covariance = loadings @ values.compute_covariance("id").reshape(-1, 2, 2) @ loadings.T
    covariance += values.family[0].reshape(-1, 1, 1) ** 2 * np.eye(4)
    for cell in iterate_missing_cells(growth_fit, make_data("gaussian"), strategy):
        assert_gaussian_moments(*cell, covariance)


@pytest.fixture(scope="module")
def count_fit():
    return fit_trial("y ~ visit * arm + x + (1 | id)", make_data("poisson"), family="poisson")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_count_imputations_match_quadrature(count_fit, strategy):
    nodes = np.linspace(-6, 6, 121)
    effects = count_fit.get_parameter_values().sd["id"].reshape(-1, 1) * nodes
    for rows, index, mean, observed, y in iterate_missing_cells(count_fit, make_data("poisson"), strategy):
        rates = np.exp(mean[:, None, :] + effects[..., None])
        weights = stats.norm.pdf(nodes) * stats.poisson.pmf(y, rates[..., observed]).prod(axis=-1)
        first, second = (np.average(rates[..., index] ** power, axis=1, weights=weights) for power in (1, 2))
        variance = (first + second).mean() - first.mean() ** 2
        assert abs(rows["y"].mean() - first.mean()) < 4 * np.sqrt(variance / len(rows))


def test_delta_shifts_only_values_after_dropout_outside_the_reference_arm(growth_fit):
    unshifted, shifted = (growth_fit.imputed_data(2, delta=delta) for delta in (0, 3))
    last_visits = (
        shifted["id"].astype(object).map(lambda subject: max(PATTERNS.get(subject, VISITS), default=0))
    )
    expected = 3.0 * ((shifted["visit"] > last_visits) & (shifted["arm"] == "drug"))
    np.testing.assert_allclose(shifted["y"] - unshifted["y"], expected, atol=1e-12)


def test_delta_multiplies_the_mean_of_a_count(count_fit):
    unshifted, shifted = (
        count_fit.imputed_data(IMPUTATION_COUNT, delta=delta).query("id == 'p0001' and visit == 4")["y"]
        for delta in (0, np.log(4))
    )
    differences = shifted - 4 * unshifted
    # An ignored delta would give a mean difference of 3 times the unshifted mean.
    assert abs(differences.mean()) < 4 * differences.sem() < 3 * unshifted.mean()


def test_estimand_pools_the_ancova_of_the_imputed_data(growth_fit):
    keys = {"strategy": "jump_to_reference", "delta": 1}
    estimates = []
    for _, rows in growth_fit.imputed_data(300, **keys).query("visit == 4").groupby("imputation"):
        matrix = np.column_stack([rows["arm"] == "drug", np.ones(len(rows)), rows["x"]])
        estimates.append(np.linalg.lstsq(matrix, rows["y"])[0][0])
    row = growth_fit.estimand(**keys).iloc[0]
    assert abs(row["estimate"] - np.mean(estimates)) < 4 * np.hypot(row["mcse"], pd.Series(estimates).sem())
    assert row["mcse"] < 0.03 * row["se"]
    assert row[["n", "imputed", "reference_n", "reference_imputed"]].tolist() == [30, 4, 30, 1]


def read_residual_covariance(fit, stratum_index):
    parameters = fit.get_parameter_values().family[0]
    return fit.design.responses[0].residual.compute_covariance(
        parameters.reshape(-1, parameters.shape[-1]), stratum_index=stratum_index
    )


@pytest.fixture(scope="module")
def stratified_fit():
    data = make_data("gaussian")
    data["y"] += (data["arm"] == "drug") * np.random.default_rng(0).normal(0, 2, len(data))
    return fit_trial("y ~ visit * arm + x", data, residual="us(visit | id, by=arm)"), data


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_gaussian_imputations_with_a_covariance_for_each_arm(stratified_fit, strategy):
    fit, data = stratified_fit
    strata = fit.design.responses[0].residual.strata
    covariances = {arm: read_residual_covariance(fit, index) for index, arm in enumerate(strata)}
    for rows, index, mean, observed, y in iterate_missing_cells(fit, data, strategy):
        assigned, event_index = covariances[rows["arm"].iloc[0]], observed.max(initial=-1) + 1
        covariance = assigned
        if index >= event_index and strategy == "copy_reference":
            covariance = covariances["placebo"]
        elif strategy in ("jump_to_reference", "copy_increments"):
            # Each row of a Cholesky factor's inverse is one visit's regression on the earlier visits.
            own_rows, reference_rows = (
                np.linalg.inv(np.linalg.cholesky(matrix)) for matrix in (assigned, covariances["placebo"])
            )
            whitening = np.concatenate([own_rows[:, :event_index], reference_rows[:, event_index:]], axis=1)
            covariance = np.linalg.inv(whitening.mT @ whitening)
        assert_gaussian_moments(rows, index, mean, observed, y, covariance)


@pytest.mark.parametrize("is_marginal", [True, False])
def test_gaussian_imputations_with_effects_and_structured_residuals(is_marginal, monkeypatch):
    if not is_marginal:
        monkeypatch.setattr(plan, "has_marginal_distribution", lambda *_: False)
    data = make_data("gaussian")
    data["y"] += np.random.default_rng(0).normal(size=(60, 4)).cumsum(axis=1).ravel()[data.index]
    fit = fit_trial("y ~ visit * arm + x + (1 | id)", data, residual="ar1(visit | id)")
    covariance = read_residual_covariance(fit, 0) + fit.get_parameter_values().sd["id"].reshape(-1, 1, 1) ** 2
    for cell in iterate_missing_cells(fit, data, "copy_reference"):
        assert_gaussian_moments(*cell, covariance)
