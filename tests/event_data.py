"""Small data with events, and the models that the tests of hazards share."""

import numpy as np
import pandas as pd

DEATH = {"name": "death", "time": "end", "indicator": "status == 'dead'"}
MARKER = {"formula": "y ~ t + (1 + t | id)"}


def make_event_data(subject_count=12, seed=0):
    """Return visits at t = 0, 1, 2, 3 until each subject's `end`. The last subject has no measurement."""
    rng, index = np.random.default_rng(seed), np.arange(subject_count)
    end = rng.uniform(0.5, 4, subject_count).round(3)
    subjects = pd.DataFrame(
        {
            "id": [f"s{i:02}" for i in index],
            "site": [f"site{i % 3}" for i in index],
            "nurse": [f"nurse{i // 3 % 2}" for i in index],
            "arm": np.where(index % 2, "drug", "control"),
            "age": rng.normal(50, 10, subject_count).round(),
            "entry": (end * rng.uniform(0, 0.6, subject_count) * (index % 3 > 0)).round(3),
            "end": end,
            "status": np.resize(["dead", "dead", "alive", "moved", "dead"], subject_count),
        }
    )
    data = (
        subjects.merge(pd.DataFrame({"t": np.arange(4.0)}), how="cross")
        .query("t < end")
        .reset_index(drop=True)
    )
    row_count, is_measured = len(data), data["id"] != subjects["id"].iloc[-1]
    outcomes = {
        "y": rng.normal(1 + 0.3 * data["t"]),
        "z": rng.normal(size=row_count),
        "n": rng.poisson(2, row_count),
        "grade": rng.integers(1, 4, row_count),
        "flag": rng.integers(0, 2, row_count),
    }
    return data.assign(
        **{name: pd.Series(values, dtype=float).where(is_measured) for name, values in outcomes.items()},
        x=rng.normal(size=row_count),
        relapse_time=data["t"] + 0.4,
        relapse=rng.integers(0, 2, row_count),
    )


def make_joint_model(formula="value(y)", outcomes=(MARKER,), **event_keys):
    event = DEATH | {"formula": formula} | event_keys
    return {"subject": "id", "time": "t", "outcome": list(outcomes), "event": [event]}


def simulate_joint_data(rng, subject_count, association=1.5):
    """Return y = (0 + b0) + (-0.5 + b1) t + noise at t = 0..5, under the hazard 0.05 exp(-association * mean)."""
    intercept, slope = rng.normal(0, 0.5, subject_count), rng.normal(-0.5, 0.5, subject_count)
    rate, growth = 0.05 * np.exp(-association * intercept), -association * slope
    with np.errstate(invalid="ignore"):
        end = np.log1p(growth * rng.exponential(size=subject_count) / rate) / growth
    subjects = pd.DataFrame({"id": np.arange(subject_count), "end": np.fmin(end, 5.0)})
    subjects["status"] = np.where(subjects["end"] < 5, "dead", "alive")
    data = subjects.merge(pd.DataFrame({"t": np.arange(6.0)}), how="cross").query("t <= end")
    return data.assign(y=rng.normal(intercept[data["id"]] + slope[data["id"]] * data["t"], 1.0))
