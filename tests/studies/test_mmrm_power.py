import numpy as np
import pytest
from small_fits import run_small_fit
from trial_data import load_beat_the_blues

import longwise

RUN_OPTIONS = {"seed": 1, "chains": 2, "workers": 1, "progress": False}


def test_last_visit_difference_has_two_sample_standard_error():
    values = {"Intercept": 0, "week[2]": 1, "arm[drug]": 0.2, "week[2]:arm[drug]": 0.8}
    values |= {
        "sd residual week[1]": 1,
        "sd residual week[2]": 3,
        "correlation residual week[1] week[2]": 0.6,
    }
    result = longwise.power(
        {"outcome": {"formula": "y ~ factor(week) * arm", "residual": "us(factor(week) | id)"}},
        contrast={"compare": "arm", "at": {"week": 2}},
        values=values,
        rows={"time": "week", "times": [1, 2], "arms": {"arm": {"control": 1, "drug": 1}}},
        subjects=200,
        success={"above": 0},
        interim={"fraction": 0.5, "efficacy": 0.95, "futility": 0.5},
        replicates=4,
        **RUN_OPTIONS,
    )
    trials = result.replicates
    assert result.sound
    assert result.summary.loc[0, ["truth", "truth_null"]].tolist() == pytest.approx([1, 0])
    # A sample sd from 100 subjects has a relative standard error of 1 / sqrt(200).
    relative_sd = trials["sd"] / (3 * np.sqrt(4 / trials["recruited"]))
    assert relative_sd.mean() == pytest.approx(1, abs=4 / np.sqrt(200 * len(trials)))


def test_pilot_with_text_visits_supports_dropout_and_interim_look():
    data = load_beat_the_blues()
    data["visit"] = data["month"].map({2: "Month 2", 4: "Month 4", 6: "Month 6", 8: "Month 12"})
    pilot = run_small_fit("bdi ~ baseline + visit * treatment", data, residual="us(visit | id)")
    result = longwise.power(
        pilot,
        contrast={"compare": "treatment", "at": {"visit": "Month 12"}, "weights": "proportional"},
        subjects=120,
        success={"above": 0},
        interim={"fraction": 0.5, "futility": 0.3},
        dropout={"probability": 0.1, "center": 15, "previous": 0.05},
        replicates=2,
        **RUN_OPTIONS,
    )
    assert not result.failed, result.verdict
    assert result.summary.loc[0, "truth_null"] == pytest.approx(0)
    assert 0.1 < result.summary.loc[0, "dropout"] < 0.5
