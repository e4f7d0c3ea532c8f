import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from scipy.stats import multivariate_normal, norm
from study_models import make_outcome

import longwise
from longwise.errors import ModelError
from longwise.inference.settings import Settings
from longwise.studies.decisions import Look
from longwise.studies.follow_up import draw_accrual_times
from longwise.studies.plan import PowerPlan
from longwise.studies.power import PowerStudy
from longwise.studies.trial import TrialSimulator

RUN_OPTIONS = {"seed": 1, "chains": 1, "workers": 1, "progress": False}
ARMS = {"arm": {"control": 1, "drug": 1}}
TWO_GROUPS = {
    "outcome": make_outcome("y ~ arm"),
    "priors": {"coefficients": "flat()", "residual.sd": "fixed(value=1)"},
}
PLAN_KEYS = {
    "contrast": "arm[drug]",
    "values": {"Intercept": 0, "arm[drug]": 0.5},
    "rows": {"arms": ARMS},
    "subjects": 40,
    "replicates": 2,
}
GROWTH_MODEL = {"outcome": make_outcome("y ~ week * arm + (1 | id)")}
GROWTH_KEYS = {
    "contrast": {"compare": "arm", "at": {"week": 2}},
    "values": {"Intercept": 1, "week": 0, "arm[drug]": 0.2, "week:arm[drug]": 0.4}
    | {"sd id Intercept": 1, "sd residual": 1},
    "rows": {"arms": ARMS, "time": "week", "times": [0, 1, 2]},
    "subjects": 20,
    "replicates": 2,
}


def build_study(model, **keys):
    plan = PowerPlan(**keys)
    trial = TrialSimulator(longwise.spec.load_model_spec(model), plan)
    return PowerStudy(trial, plan, None, Settings(seed=1, chains=1))


def compute_two_look_probabilities(drift, efficacy, futility, final):
    """Return P(success), P(early efficacy) and P(early futility), for z statistics at half and at all of the data."""
    means = drift * np.sqrt([0.5, 1])
    upper, lower, critical_value = norm.ppf([efficacy, futility, final])
    joint = multivariate_normal(means, [[1, 0.5**0.5], [0.5**0.5, 1]])
    late_success = joint.cdf([upper, np.inf], lower_limit=[lower, critical_value])
    early_efficacy = norm.sf(upper - means[0])
    return early_efficacy + late_success, early_efficacy, norm.cdf(lower - means[0])


@pytest.mark.parametrize("replicate_count", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_operating_characteristics_match_group_sequential_probabilities(replicate_count):
    result = longwise.power(
        TWO_GROUPS,
        **PLAN_KEYS | {"replicates": replicate_count},
        success={"above": 0, "probability": 0.8},
        interim={"fraction": 0.5, "efficacy": 0.9, "futility": 0.4},
        **RUN_OPTIONS,
    )
    row = result.summary.iloc[0]
    for success_column, suffix, effect in ("power", "", 0.5), ("type_1_error", "_null", 0):
        expected = compute_two_look_probabilities(effect / np.sqrt(4 / 40), 0.9, 0.4, 0.8)
        columns = success_column, f"early_efficacy{suffix}", f"early_futility{suffix}"
        for column, probability in zip(columns, expected, strict=True):
            standard_error = np.sqrt(probability * (1 - probability) / replicate_count)
            assert row[column] == pytest.approx(probability, abs=3.5 * standard_error), column
        stop_probability = expected[1] + expected[2]
        standard_error = 20 * np.sqrt(stop_probability * (1 - stop_probability) / replicate_count)
        assert row[f"expected_subjects{suffix}"] == pytest.approx(
            40 - 20 * stop_probability, abs=3.5 * standard_error
        )
        assert row[f"expected_subjects{suffix}_mcse"] == pytest.approx(standard_error, rel=0.2)
    trials = result.replicates
    assert (trials["recruited"] == 20 * trials["look"]).all()
    # Arms are balanced at the interim look, and the posterior probability is that of the z test.
    assert (trials["sd"] / np.sqrt(4 / trials["recruited"])).mean() == pytest.approx(1, abs=0.02)
    assert np.abs(trials["probability"] - norm.cdf(trials["mean"] / trials["sd"])).max() < 4 * 0.5 / 20
    assert "type I error %" in result.formatted_summary


def test_non_inferiority_rule_puts_null_at_margin():
    result = longwise.power(
        TWO_GROUPS,
        **PLAN_KEYS | {"values": {"Intercept": 0, "arm[drug]": 0}},
        success={"below": 5},
        **RUN_OPTIONS,
    )
    assert result.summary.loc[0, ["truth", "truth_null", "power"]].tolist() == [0, 5, 1]
    assert result.title == "Power for P(coefficient y arm[drug] < 5) > 0.975"


def test_null_of_derived_contrast_zeroes_treatment_coefficients():
    result = longwise.power(GROWTH_MODEL, **GROWTH_KEYS, success={"above": 0}, **RUN_OPTIONS)
    assert result.summary.loc[0, ["truth", "truth_null"]].tolist() == pytest.approx([1, 0])
    assert any("arm[drug] = 0" in note and "week:arm[drug] = 0" in note for note in result.notes)


def test_extreme_boundary_gets_more_draws_only_near_it():
    look, settings = Look(0.5, 0.998, 0.3), Settings(seed=1, chains=4)
    assert look.refine_settings(settings, 0.997, 1000).draws == 3125
    assert look.refine_settings(settings, 0.9, 1000) is None
    assert look.refine_settings(settings, 0.3, 1000) is None


@pytest.mark.parametrize("coefficient", ["previous", "current"])
def test_dropout_hazard_follows_selection_model(coefficient):
    dropout = {"probability": 0.2, "center": 1, coefficient: 0.8}
    study = build_study(GROWTH_MODEL, **GROWTH_KEYS, dropout=dropout)
    rng = np.random.default_rng(1)
    size = study._sizes[0]._replace(subjects=4000)
    complete = study._trial.simulate_data(size, GROWTH_KEYS["values"], rng)
    observed, proportion = study._dropout.apply(complete, rng)
    y = complete.data.pivot(index="id", columns="week", values="y").to_numpy()
    is_seen = observed.data.pivot(index="id", columns="week", values="y").notna().to_numpy()
    assert is_seen[:, 0].all()
    assert not (is_seen[:, 2] & ~is_seen[:, 1]).any()
    assert proportion == pytest.approx(1 - is_seen[:, 2].mean())
    is_at_risk = is_seen[:, :-1]
    hazard = expit(logit(0.2) + 0.8 * ((y[:, :-1] if coefficient == "previous" else y[:, 1:]) - 1))[
        is_at_risk
    ]
    residuals = ~is_seen[:, 1:][is_at_risk] - hazard
    for covariate in np.ones(len(hazard)), y[:, :-1][is_at_risk], y[:, 1:][is_at_risk]:
        assert abs(residuals @ covariate) < 4 * np.sqrt(hazard * (1 - hazard) @ covariate**2)


def test_dropout_and_interim_look_combine():
    result = longwise.power(
        GROWTH_MODEL,
        **GROWTH_KEYS,
        success={"above": 0},
        interim=[{"fraction": 0.6, "futility": 0.5}],
        dropout={"probability": 0.3, "center": 1, "previous": -0.2},
        missing=0.05,
        **RUN_OPTIONS,
    )
    assert not result.failed
    assert set(result.replicates["recruited"]) <= {12, 20}
    assert 0 < result.summary.loc[0, "dropout"] < 1
    printed = repr(result)
    assert all(
        str(cell) in printed for cell in [*result.formatted_summary, *result.formatted_summary.iloc[0]]
    )


def test_clusters_are_recruited_whole_and_arms_in_proportion():
    model = {"outcome": make_outcome("y ~ arm + (1 | site)")}
    rows = {"arms": {"arm": {"control": 1, "drug": 2}}, "clusters": {"site": 5}}
    plan = PowerPlan(contrast="arm[drug]", subjects=60, rows=rows)
    cohort, rng = TrialSimulator(longwise.spec.load_model_spec(model), plan).cohort, np.random.default_rng(1)
    data = cohort.draw_rows(60, None, rng)
    recruited = data[draw_accrual_times(data, cohort, rng) < 0.5]
    assert recruited["arm"].value_counts().to_dict() == {"drug": 20, "control": 10}
    assert pd.unique(recruited["site"].value_counts()).tolist() == [5]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"interim": {"fraction": 0.5, "futility": 0.1}}, "interim needs a rule"),
        ({"success": {"above": 0, "below": 1}}, "exactly one of above and below"),
        ({"success": {"above": 0, "probability": 95}}, "success.probability is 95"),
        ({"success": {"above": 0}, "interim": {"fraction": 0.5}}, "give efficacy, futility or both"),
        (
            {"success": {"above": 0}, "interim": {"fraction": 0.5, "efficacy": 0.1, "futility": 0.9}},
            "exceeds",
        ),
        (
            {"success": {"above": 0}, "interim": [{"fraction": 0.5, "futility": 0.1}] * 2},
            "above the previous",
        ),
        ({"success": {"above": -1}}, r"under \[null_values\]"),
        (
            {"success": {"above": 0}, "null_values": {"week:arm[drug]": 0}},
            "is 0.2 at these values.*0 or less",
        ),
        ({"null_values": {"slope": 0}}, "null_values: The model has no parameter 'slope'"),
        ({"dropout": {"outcome": "z", "probability": 0.1, "center": 0}}, "dropout.outcome must be one of: y"),
    ],
)
def test_invalid_plan_is_refused(keys, message):
    with pytest.raises(ModelError, match=message):
        longwise.power(GROWTH_MODEL, **GROWTH_KEYS, **keys, **RUN_OPTIONS)
