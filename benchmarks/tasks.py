"""The tasks that are timed in Python. Each prepares its input and returns the call to time."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import longwise

if TYPE_CHECKING:
    import pandas as pd

FitArguments = tuple[Path, dict[str, Any]]  # a model file, and the options of `fit`


def prepare_fit(fit_arguments: FitArguments) -> Callable[[], pd.DataFrame]:
    path, options = fit_arguments
    return lambda: longwise.fit(path, progress=False, **{"threads": 1, "chains": 1} | options).summary


def prepare_default_fit(path_and_seed: tuple[Path, int]) -> Callable[[], pd.DataFrame]:
    def fit_until_converged() -> pd.DataFrame:
        path, seed = path_and_seed
        fit = longwise.fit(path, seed=seed, threads=1, progress=False)
        if not fit.converged:
            raise RuntimeError(f"{path} did not converge with seed {seed}, so its timing is invalid.")
        return fit.summary

    return fit_until_converged


def prepare_gradient(path: Path, seconds: float) -> Callable[[], float]:
    """Return a call that measures the median CPU seconds per gradient, over at least `seconds`."""
    import numpy as np

    from longwise.api.fitting import load_and_prepare_model
    from longwise.inference.density.model_density import ModelDensity
    from longwise.inference.density.target import DensityTarget

    prepared_model = load_and_prepare_model(path)
    target = DensityTarget(ModelDensity(prepared_model.design, prepared_model.priors, allow_compression=True))
    position = np.random.default_rng(0).normal(0, 0.1, len(target.active_mask)) * target.active_mask
    gradient = np.zeros_like(position)
    if not np.isfinite(target.evaluate_log_density(position, gradient)):
        raise RuntimeError(
            "The log density at the benchmark position is not finite, so its timing is invalid."
        )

    def measure_median_seconds() -> float:
        timestamps = [time.process_time()]
        while len(timestamps) < 6 or timestamps[-1] < timestamps[0] + seconds:
            target.evaluate_log_density(position, gradient)
            timestamps.append(time.process_time())
        return float(np.median(np.diff(timestamps)))

    return measure_median_seconds
