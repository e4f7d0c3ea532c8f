import numpy as np
import pandas as pd
import pytest
from design_helpers import make_survey_data, make_survey_model
from known_posteriors import make_known_fit
from scipy.stats import chisquare, kstest, poisson

from longwise import ModelError, simulate
from longwise.model.constraints import LatentCounts, sample_multinomial
from longwise.simulation.values import format_parameter_label

RULES = [
    {"at_least_one": ["n_pos", "n_neg"], "where": "visit == 0"},
    {"at_least_one": ["acts"], "where": "visit == 0"},
]


@pytest.fixture(scope="module")
def imputed_survey():
    """A posterior with the random effects fixed at their true values, which isolates the imputation step."""
    model = make_survey_model("1 + (1 | id) + (1 | partner)", enrolled=RULES)
    del model["units"]["partner"]["unlisted"]
    rows = pd.DataFrame(
        {"id": np.repeat([f"s{number:03}" for number in range(400)], 2), "visit": [0, 1] * 400}
    )
    names = ["n_pos", "n_neg", "acts[pos]", "acts[neg]"]
    values = {
        f"coefficient {name} Intercept": intercept
        for name, intercept in zip(names, [1, 1, -1.5, -2], strict=True)
    }
    values |= {f"sd id {name} Intercept": 0.5 for name in names} | {"sd partner acts Intercept": 1.0}
    values |= {
        f"correlation id {names[i]} Intercept {names[j]} Intercept": 0.2 for j in range(4) for i in range(j)
    }
    simulation = simulate(model, rows, values, listed=2, seed=4)
    data = simulation.data.assign(total=simulation.data["total"].where(simulation.data.index % 3 > 0))
    design = make_known_fit(model, data, values, simulation.units).design
    effects = {
        name: simulation.effects[name][
            [format_parameter_label(effect) for effect in group.effects]
        ].to_numpy()
        for name, group in design.groups.items()
    }
    fit = make_known_fit(model, data, values, simulation.units, effects=effects, draws=20)
    return simulation, data, fit, fit.imputations(39)


def test_imputations_sum_to_totals_and_preserve_observed_values(imputed_survey):
    simulation, data, fit, imputed = imputed_survey
    sums = (
        imputed.assign(visit=imputed["visit"].astype(int))
        .groupby(["id", "visit", "imputation"], observed=True)["acts"]
        .sum()
    )
    sums = sums.reset_index().merge(data, on=["id", "visit"])
    assert (sums["acts"] == sums["total"])[sums["total"].notna()].all()
    assert (sums["acts"] > 0)[sums["visit"] == 0].all()
    assert list(imputed["acts"][imputed["listed"] & (imputed["imputation"] == 3)]) == list(
        simulation.units["partner"]["acts"]
    )
    assert fit.imputations(2).equals(fit.imputations(2))


@pytest.mark.parametrize("unit_type", ["pos", "neg"])
def test_latent_sums_by_unit_type_have_uniform_ranks(imputed_survey, unit_type):
    simulation, data, _, imputed = imputed_survey
    typed_rows = imputed[imputed["status"] == unit_type].astype({"id": str, "visit": int})
    sums = typed_rows.pivot_table("acts", ["id", "visit"], "imputation", "sum")
    truth = simulation.sums.set_index(pd.MultiIndex.from_frame(data[["id", "visit"]]))[
        f"acts[{unit_type}]"
    ].loc[sums.index]
    below_count, tie_count = sums.lt(truth, axis=0).sum(axis=1), sums.eq(truth, axis=0).sum(axis=1)
    ranks = (below_count + np.random.default_rng(0).random(len(sums)) * (tie_count + 1)) / 40
    is_latent = tie_count < 39
    assert is_latent.sum() > 300
    assert kstest(ranks, "uniform").pvalue > 0.001


def test_draws_are_conditioned_on_a_selected_count_being_positive():
    """Each subject has a remainder of 2 over a selected and an unselected unit, and a selected count with no total."""
    subject_count, rate = 40_000, np.array([0.2, 0.8, 0.3])
    group_index = (2 * np.arange(subject_count)[:, None] + [0, 0, 1]).ravel()
    latent_counts = LatentCounts(
        group_index,
        np.tile([True, False, True], subject_count),
        np.tile([2, np.nan], subject_count),
        np.arange(subject_count).repeat(2),
    )
    sampled_counts = (
        latent_counts.sample_counts(np.tile(rate, subject_count), np.random.default_rng(2))
        .reshape(subject_count, 3)
        .astype(int)
    )
    assert (sampled_counts[:, 0] + sampled_counts[:, 1] == 2).all()
    probabilities = np.outer([0.64, 0.32, 0.04], [*poisson.pmf([0, 1], 0.3), poisson.sf(1, 0.3)]).ravel()[1:]
    frequencies = np.bincount(3 * sampled_counts[:, 0] + np.minimum(sampled_counts[:, 2], 2), minlength=9)
    assert frequencies[0] == 0
    assert chisquare(frequencies[1:], subject_count * probabilities / probabilities.sum()).pvalue > 0.001


def test_sample_multinomial_matches_expected_frequencies():
    rate, rng = np.array([1.0, 5.0, 2.0, 0.5, 7.0, 1.5, 3.0]), np.random.default_rng(3)
    counts = sample_multinomial(np.array([10**6, 0, 9]), np.array([0, 0, 2, 0, 1, 0, 0]), rate, rng)
    first_group_indices = [0, 1, 3, 5, 6]
    assert (counts[2], counts[4]) == (9, 0)
    assert chisquare(counts[first_group_indices], 10**6 * rate[first_group_indices] / 11).pvalue > 0.001


def test_imputation_count_above_draw_count_raises_model_error():
    data, partners = make_survey_data()
    with pytest.raises(ModelError, match="count must be a whole number from 1 to 8"):
        make_known_fit(make_survey_model(), data, {}, {"partner": partners}).imputations(9)


def test_missing_value_is_conditioned_on_correlated_residual():
    rng, subject_count = np.random.default_rng(1), 2000
    data = pd.DataFrame({"id": np.arange(subject_count)})
    eyes = data.assign(
        eye=1,
        y=rng.normal(size=subject_count),
        z=np.where(data["id"] < 10, rng.normal(size=subject_count), np.nan),
    )
    outcomes = [{"formula": f"{name} ~ 1", "per": "eye"} for name in "yz"]
    model = {"units": {"eye": {"within": "id"}}, "outcome": outcomes, "correlated_residuals": True}
    imputed = make_known_fit(model, data, {"correlation residual y z": 0.8}, {"eye": eyes}).imputations(1)[
        10:
    ]
    assert kstest((imputed["z"] - 0.8 * imputed["y"]) / 0.6, "norm").pvalue > 0.001
