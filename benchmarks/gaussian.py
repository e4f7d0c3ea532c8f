"""Gaussian models with many outcomes, coefficients or times, and their fits to incomplete data."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import targets
from benchmarks.inputs import ModelKeys, make_visits, simulate_series, write_case
from benchmarks.options import Options

_MISSED_PROPORTION, _MISSING_VALUE_PROPORTION = 0.15, 0.05

# A simulator takes a generator and the size that `--tiny` reduces. It returns the outcomes' keys and the data.
type Case = tuple[list[ModelKeys], pd.DataFrame]
type Simulator = Callable[[np.random.Generator, int], Case]


def simulate_two_series(rng: np.random.Generator, subject_count: int) -> Case:
    names, data = simulate_series(rng, subject_count, 14, np.array([[0.7, 0.4], [0, 0.1]]), 0)
    return [{"formula": f"{name} ~ 1 + (1 | id) + ar1(time | id)"} for name in names], data


def simulate_long_series(rng: np.random.Generator, time_count: int) -> Case:
    _, data = simulate_series(rng, 20, time_count, np.array([[0.6]]), 0.7)
    return [{"formula": "y0 ~ 1 + (1 | id) + ar1(time | id)"}], data


def _simulate_cross_lags(rng: np.random.Generator, time_count: int, *, is_latent: bool) -> Case:
    names, data = simulate_series(
        rng, 125, time_count, 0.5 * np.eye(4) + 0.1 * np.eye(4, k=1), 0.7 * is_latent
    )
    if is_latent:
        return [{"formula": f"{name} ~ 1 + (1 | id) + var1(time | id)"} for name in names], data
    return [{"formula": f"{name} ~ 1 + (1 | id)", "residual": "var1(time | id)"} for name in names], data


def simulate_many_outcomes(rng: np.random.Generator, outcome_count: int) -> Case:
    data, names = make_visits(150, 4), [f"y{index}" for index in range(outcome_count)]
    effects = 0.6 * rng.normal(size=(150, 1)) + 0.8 * rng.normal(size=(150, outcome_count))
    data[names] = rng.normal(effects[data["id"]])
    return [{"formula": f"{name} ~ time + (1 | id)"} for name in names], data


def simulate_many_coefficients(rng: np.random.Generator, covariate_count: int) -> Case:
    data = make_visits(4 * covariate_count, 5)
    covariates = pd.DataFrame(rng.normal(size=(len(data), covariate_count)).round(6)).add_prefix("x")
    effects = rng.normal(size=4 * covariate_count)[data["id"]]
    data["y0"] = rng.normal(covariates @ rng.normal(0, 0.1, covariate_count) + effects)
    return [{"formula": f"y0 ~ {' + '.join(covariates)} + (1 | id)"}], data.join(covariates)


def _simulate_mmrm(rng: np.random.Generator, subject_count: int) -> Case:
    _, data = simulate_series(rng, subject_count, 10, np.array([[0.6]]), 0)
    data["arm"] = np.where(data["id"] % 2, "drug", "control")
    return [{"formula": "y0 ~ factor(time) * arm + (1 | id)", "residual": "ar1h(time | id)"}], data


# By name: the simulator, its size, and its size under `--tiny`.
JOBS: dict[str, tuple[Simulator, int, int]] = {
    "two outcomes with ar1, 200 subjects at 14 times": (simulate_two_series, 200, 20),
    "30 outcomes with correlated intercepts, 150 subjects": (simulate_many_outcomes, 30, 3),
    "200 covariates, 4,000 rows": (simulate_many_coefficients, 200, 8),
    "ar1, 20 subjects at 500 times": (simulate_long_series, 500, 10),
    "ar1, 20 subjects at 5,000 times": (simulate_long_series, 5_000, 20),
    "MMRM with subjects' intercepts, 1,000 subjects at 10 visits": (_simulate_mmrm, 1_000, 30),
    "residual var1, four outcomes, 125 subjects at 240 times": (
        partial(_simulate_cross_lags, is_latent=False),
        240,
        6,
    ),
    "latent var1, four outcomes, 125 subjects at 240 times": (
        partial(_simulate_cross_lags, is_latent=True),
        240,
        6,
    ),
}


def write_gaussian_case(
    options: Options, simulate: Simulator, size: int, *, has_missing_values: bool = False
) -> Path:
    rng = np.random.default_rng(options.seed)
    outcomes, data = simulate(rng, size)
    if has_missing_values:
        data, names = data[rng.random(len(data)) > _MISSED_PROPORTION].copy(), list(data.filter(regex="^y"))
        data[names] = data[names].mask(rng.random((len(data), len(names))) < _MISSING_VALUE_PROPORTION)
    return write_case(options.make_directory(), {"outcome": outcomes}, {"data.csv": data})


def benchmark_incomplete_data(options: Options) -> None:
    targets.print_convergence_header(
        "Gaussian models of incomplete data",
        f"{_MISSED_PROPORTION:.0%} of the rows and {_MISSING_VALUE_PROPORTION:.0%} of other values are missing.",
    )
    for name, (simulate, size, tiny_size) in options.filter_by_name(JOBS)[
        : options.select_size(len(JOBS), 1)
    ]:
        path, warm_up_path = (
            write_gaussian_case(options, simulate, case_size, has_missing_values=True)
            for case_size in (options.select_size(size, tiny_size), tiny_size)
        )
        targets.fit_to_convergence(options, name, path, warm_up_path)


SECTIONS: dict[str, Callable[[Options], None]] = {"gaussian": benchmark_incomplete_data}
