"""Simulates diaries from a vector autoregression, independently of the package."""

import numpy as np
import pandas as pd
from scipy.linalg import solve_discrete_lyapunov

TRANSITION = np.array([[0.7, 0.2], [-0.1, 0.4]])
INNOVATION = np.array([[1.0, 0.3], [0.3, 2.0]])
STATIONARY = solve_discrete_lyapunov(TRANSITION, INNOVATION)


def simulate_diary(rng, subject_count, time_count, missing_rate=0.0):
    """Return rows with the outcomes y and w around subject means. A missed time has no values."""
    states = [rng.multivariate_normal([0, 0], STATIONARY, subject_count)]
    for _ in range(time_count - 1):
        states.append(states[-1] @ TRANSITION.T + rng.multivariate_normal([0, 0], INNOVATION, subject_count))
    means = rng.multivariate_normal([1, -1], [[1, 0.4], [0.4, 1]], subject_count)
    values = (np.stack(states, axis=1) + means[:, None]).reshape(-1, 2)
    values[rng.random(len(values)) < missing_rate] = np.nan
    subject, time = np.divmod(np.arange(len(values)), time_count)
    return pd.DataFrame(
        {
            "id": subject,
            "t": time,
            "arm": np.where(subject % 2, "drug", "control"),
            "x": rng.normal(size=len(values)),
            "y": values[:, 0],
            "w": values[:, 1],
        }
    )


def make_residual_model(right_side="1 + (1 | id)", residual="var1(t | id)", **keys):
    return {"outcome": [{"formula": f"{name} ~ {right_side}", "residual": residual} for name in "yw"], **keys}
