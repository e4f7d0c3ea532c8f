"""Roles, captions and descriptive tables of a diary with days, beeps, an arm and missed prompts."""

import numpy as np
import pandas as pd
import pytest
from known_posteriors import make_known_fit

from longwise.api.fitting import load_and_prepare_model
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.dropout.patterns import build_dropout_result


@pytest.fixture
def diary():
    subject, day, beep = (axis.ravel() for axis in np.indices((20, 6, 5)))
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": subject,
            "arm": np.where(subject % 2, "drug", "control"),
            "day": day + 1,
            "beep": beep + 1,
            "counter": 12 * day + beep,
            "hour": 9 + 2 * beep,
            "stress": rng.normal(size=len(day)),
            "y": rng.normal(size=len(day)),
        }
    )


def compute_results(terms, data, coefficients, **keys):
    values = {f"coefficient y {term}": value for term, value in coefficients.items()}
    fit = make_known_fit(f"y ~ {terms} + (1 | id)", data, values, jitter=1e-9, **keys)
    return {result.title: result for result in fit.results()}


@pytest.mark.parametrize(
    ("time", "terms", "keys"),
    [
        ("day", "hour", {"residual": "var1(beep | id:day)"}),
        ("day", "ar1(beep | id:day)", {}),
        ("counter", "factor(beep)", {}),
        ("counter", "hour", {}),
    ],
)
def test_arms_are_compared_over_interacting_time_not_beep(diary, time, terms, keys):
    results = compute_results(f"arm * {time} + {terms}", diary, {f"arm[drug]:{time}": 0.5}, **keys)
    table = results["Arms compared"].table
    assert table["estimate"].iloc[-1] == pytest.approx(0.5 * diary[time].max())
    assert results["Differences in mean slope"].table["estimate"].item() == pytest.approx(0.5)
    assert "Baseline characteristics" not in results


def test_momentary_covariate_that_interacts_with_arm_is_not_time(diary):
    results = compute_results("arm * stress + beep", diary, {})
    assert "beep" in results["Arms compared"].table


def test_caption_omits_time_that_result_does_not_depend_on(diary):
    result = compute_results("arm", diary, {}, time="counter")["Arms compared"]
    assert "counter" not in result.caption + result.table["at"].item()
    result = compute_results("stress * hour", diary, {}, time="counter")["Effects of the covariates"]
    assert "counter = 0" in result.caption


@pytest.mark.parametrize("trend", ["counter", "arm * counter"])
def test_cyclic_covariate_has_effect_beside_trend(diary, trend):
    data = diary.assign(evening=(diary.beep > 3).astype(int))
    results = compute_results(f"{trend} + evening", data, {"counter": 0.1, "evening": 2}, time="counter")
    effects = results["Effects of the covariates"].table.set_index("covariate")["estimate"]
    assert effects["evening"] == pytest.approx(2)


def test_smoothed_covariate_has_curve_and_no_single_increment(diary):
    results = compute_results("s(hour) + stress", diary, {}, time="counter")
    assert results["Effects of the covariates"].table["covariate"].tolist() == ["stress"]
    assert results["Smooth of hour"].priority == results["Effects of the covariates"].priority


def test_missed_last_prompt_is_not_dropout(diary):
    occasion = np.tile(np.arange(30), 20)
    # Everyone misses two consecutive prompts in ten, which include the last prompt of four subjects.
    is_missed = (occasion + diary.id) % 10 < 2
    has_left = diary.id.between(4, 9) & (diary.day > 3)
    data = diary[~is_missed & ~has_left]
    prepared_model = load_and_prepare_model("y ~ arm + (1 | id)", data, time="counter")
    table = build_dropout_result(EstimandContext(prepared_model)).table
    counts = table[table["group"] == "Total (n=20)"].set_index("status")["n"]
    assert counts.to_dict() == {"Seen in the last 3 times": 14, "Dropped out": 6}
