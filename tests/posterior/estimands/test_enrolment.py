"""Means per unit and totals, with and without enrolment, against brute-force simulation."""

import numpy as np
import pytest
from design_helpers import make_survey_data, make_survey_model
from known_posteriors import is_close_to_sample_mean, make_known_fit, make_visit_data
from scipy.special import expit

SUBJECT_COUNT = 400_000
RESPONSE_NAMES = ["n_pos", "n_neg", "acts[pos]", "acts[neg]"]
INTERCEPTS, SDS, UNIT_SD = np.array([-0.8, 0.2, -1.5, -2.0]), np.array([1.0, 0.9, 0.8, 1.1]), 0.9
CORRELATION = np.array([[1, 0.2, -0.5, 0], [0.2, 1, 0, -0.4], [-0.5, 0, 1, 0.5], [0, -0.4, 0.5, 1]])
VALUES = {
    **{
        f"coefficient {name} Intercept": intercept
        for name, intercept in zip(RESPONSE_NAMES, INTERCEPTS, strict=True)
    },
    **{f"sd id {name} Intercept": sd for name, sd in zip(RESPONSE_NAMES, SDS, strict=True)},
    **{
        f"correlation id {RESPONSE_NAMES[i]} Intercept {RESPONSE_NAMES[j]} Intercept": CORRELATION[i, j]
        for j in range(4)
        for i in range(j)
    },
    "sd partner acts Intercept": UNIT_SD,
}
RULES = [
    {"at_least_one": ["n_pos", "n_neg"], "where": "visit == 0"},
    {"at_least_one": ["acts"], "where": "visit == 0"},
]


def sample_truncated_poisson(rates, rng):
    """Sample Poisson counts conditional on a positive sum in each row, by rejection."""
    counts, rejected_rows = np.zeros_like(rates), np.arange(len(rates))
    for _ in range(300):
        counts[rejected_rows] = rng.poisson(rates[rejected_rows])
        rejected_rows = rejected_rows[counts[rejected_rows].sum(axis=1) == 0]
    # The rows that are still rejected have rates so small that their conditional sum is 1.
    counts[
        rejected_rows,
        (np.log(rates[rejected_rows] + 1e-300) + rng.gumbel(size=rates[rejected_rows].shape)).argmax(axis=1),
    ] = 1
    return counts


def sample_predictors(rng):
    return INTERCEPTS + SDS * rng.multivariate_normal(np.zeros(4), CORRELATION, SUBJECT_COUNT)


def sample_unit_sums(unit_counts, eta, rng, mean=np.exp):
    sums = []
    for type_index in range(2):
        subject_index = np.repeat(np.arange(SUBJECT_COUNT), unit_counts[:, type_index].astype(int))
        sums.append(
            np.bincount(
                subject_index,
                mean(eta[subject_index, 2 + type_index] + UNIT_SD * rng.normal(size=len(subject_index))),
                SUBJECT_COUNT,
            )
        )
    return np.stack(sums, axis=1)


def make_fit(model):
    data, partners = make_survey_data()
    return make_known_fit(model, data, VALUES, {"partner": partners})


@pytest.mark.parametrize("enrolled", [False, True])
def test_counts_and_totals_match_simulation(enrolled):
    rng = np.random.default_rng(5)
    eta, sample_counts = (
        sample_predictors(rng),
        sample_truncated_poisson if enrolled else lambda rates, rng: rng.poisson(rates),
    )
    unit_counts = sample_counts(np.exp(eta[:, :2]), rng)
    acts = sample_counts(sample_unit_sums(unit_counts, eta, rng), rng)
    samples = {
        "n_pos": unit_counts[:, 0],
        "n_neg": unit_counts[:, 1],
        "total(acts[pos])": acts[:, 0],
        "total(acts[neg])": acts[:, 1],
        "total(acts)": acts.sum(axis=1),
    }
    table = make_fit(make_survey_model(enrolled=RULES)).quantity(
        list(samples), enrolled=enrolled, at={"visit": 0, "steady": 0}
    )
    for estimate, sample in zip(table["estimate"], samples.values(), strict=True):
        assert is_close_to_sample_mean(estimate, sample)


def test_enrolment_adjusts_mean_per_unit_only_at_selected_visit():
    rng = np.random.default_rng(6)
    eta = sample_predictors(rng)
    unit_counts = np.hstack(
        [sample_truncated_poisson(np.exp(eta[:, :1]), rng), rng.poisson(np.exp(eta[:, 1:2]))]
    )
    per_unit = (
        sample_truncated_poisson(sample_unit_sums(unit_counts, eta, rng), rng)[:, 0] / unit_counts[:, 0]
    )
    table = make_fit(make_survey_model(enrolled=RULES)).quantity(
        "acts[pos]", enrolled=True, vary={"visit": [0, 1]}
    )
    assert is_close_to_sample_mean(table["estimate"][0], per_unit)
    assert table["estimate"][1] == pytest.approx(np.exp(-1.5 + (0.64 + 0.81) / 2))


@pytest.mark.parametrize("enrolled", [False, True])
def test_total_of_binary_outcome_matches_simulation(enrolled):
    rng, (data, partners) = np.random.default_rng(7), make_survey_data()
    model = make_survey_model("1 + (1 | id) + (1 | partner)", total=None, enrolled=RULES[:1])
    model["outcome"][2]["family"] = "bernoulli"
    fit = make_known_fit(model, data, VALUES, {"partner": partners.assign(acts=partners["acts"] > 1)})
    eta = sample_predictors(rng)
    unit_counts = (
        sample_truncated_poisson(np.exp(eta[:, :2]), rng) if enrolled else rng.poisson(np.exp(eta[:, :2]))
    )
    estimate = fit.quantity("total(acts)", enrolled=enrolled, at={"visit": 0})["estimate"][0]
    assert is_close_to_sample_mean(estimate, sample_unit_sums(unit_counts, eta, rng, expit).sum(axis=1))


def test_subject_average_under_two_visit_rule_with_ar1_matches_simulation():
    rng, data = np.random.default_rng(8), make_visit_data()
    values = {
        "coefficient n Intercept": -3.0,
        "coefficient n age": 0.04,
        "sd ar1 n Intercept": 1.3,
        "autocorrelation ar1 n Intercept": 0.6,
    }
    rule = {"at_least_one": "n", "where": "week <= 2"}
    fit = make_known_fit("n ~ age + ar1(week | id)", data, values, family="poisson", enrolled=rule)
    eta = 0.04 * rng.choice(data["age"], (SUBJECT_COUNT, 1)) - 3
    eta = eta + 1.3 * rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], SUBJECT_COUNT)
    table = fit.quantity(enrolled=True, over="subjects", vary={"week": [2, 4]})
    assert is_close_to_sample_mean(table["estimate"][0], sample_truncated_poisson(np.exp(eta), rng)[:, 1])
    assert is_close_to_sample_mean(table["estimate"][1], np.exp(eta[:, 0]))
