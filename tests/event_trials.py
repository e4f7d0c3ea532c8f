"""Small simulated trials with events, shared by several test packages."""

import numpy as np
import pandas as pd

MARKER = "y ~ t + t:arm + (1 + t | id)"
MARKER_VALUES = {
    "y Intercept": 0.0,
    "y t": 0.3,
    "y t:arm[drug]": -0.2,
    "sd id y Intercept": 0.8,
    "sd id y t": 0.25,
    "correlation id y Intercept y t": 0.3,
    "sd residual y": 0.3,
}


def make_event(name="death", formula="1", **keys):
    defaults = {"time": "end", "indicator": f"status == '{name}'", "baseline": "weibull"}
    return {"name": name, "formula": formula} | defaults | keys


def make_joint_model(*events, marker=MARKER):
    return {"subject": "id", "time": "t", "arm": "arm", "outcome": {"formula": marker}, "event": list(events)}


def make_schedule(subject_count, times=range(6), seed=0):
    subject_index = np.repeat(np.arange(subject_count), len(times))
    return pd.DataFrame(
        {
            "id": subject_index,
            "t": np.tile(np.array(times, float), subject_count),
            "arm": np.where(subject_index % 2, "drug", "control"),
            "age": np.random.default_rng(seed).normal(0, 1, subject_count).round(3)[subject_index],
        }
    )
