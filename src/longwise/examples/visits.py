"""The small data set of the README's examples."""

import numpy as np
import pandas as pd

_PATIENT_COUNT = 80
_WEEKS = (0, 2, 4, 8, 12)


def simulate_example_data(seed: int = 0) -> pd.DataFrame:
    """Simulate a trial of 80 patients with five visits each, to try longwise on.

    The mean `score` starts at 50. It falls by 0.3 a week on placebo, and by 0.8 a week on the drug. The
    patients' intercepts and slopes are independent, with sds of 6 and 0.4. The residual sd is 3.

    Parameters
    ----------
    seed : int
        The seed of the random number generator.

    Returns
    -------
    pandas.DataFrame
        A row for each visit, with the columns `patient`, `arm`, `week` and `score`.
    """
    rng = np.random.default_rng(seed)
    patient_index = np.repeat(np.arange(_PATIENT_COUNT), len(_WEEKS))
    week, arm_index = np.tile(_WEEKS, _PATIENT_COUNT), patient_index % 2
    intercept = rng.normal(50, 6, _PATIENT_COUNT)[patient_index]
    slope = rng.normal(-0.3, 0.4, _PATIENT_COUNT)[patient_index] - 0.5 * arm_index
    return pd.DataFrame(
        {
            "patient": patient_index + 1,
            "arm": pd.Categorical.from_codes(arm_index, ["placebo", "drug"]),
            "week": week,
            "score": rng.normal(intercept + slope * week, 3).round(1),
        }
    )
