"""Cross-lagged models of diary data: a comparison with JAGS, and the cost of four outcomes in long series."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy.linalg import solve_discrete_lyapunov

from benchmarks import markdown, race, targets
from benchmarks.inputs import ModelKeys, write_case
from benchmarks.jobs import Job
from benchmarks.options import Options

_BEEPS_PER_DAY, _SLOTS_PER_DAY = 6, 10  # a night is a gap of five slots
_MISSED_PROPORTION = 0.25
_MIN_SPEED_RATIO = 20


def _make_cross_lag_model(names: Sequence[str]) -> ModelKeys:
    return {
        "outcome": [{"formula": f"{name} ~ 1 + (1 | id)", "residual": "var1(slot | id)"} for name in names]
    }


def _simulate_diary(
    rng: np.random.Generator,
    means: pd.DataFrame,
    transition: np.ndarray,
    innovation: np.ndarray,
    day_count: int,
) -> pd.DataFrame:
    """Simulate a stationary series around each row of `means`. A missed beep has a row without values."""
    subject_count, origin = len(means), np.zeros(len(transition))
    states = [rng.multivariate_normal(origin, solve_discrete_lyapunov(transition, innovation), subject_count)]
    for _ in range(day_count * _SLOTS_PER_DAY - 1):
        states.append(states[-1] @ transition.T + rng.multivariate_normal(origin, innovation, subject_count))
    values = (np.stack(states, axis=1) + means.to_numpy()[:, None]).reshape(-1, len(origin))
    values[rng.random(len(values)) < _MISSED_PROPORTION] = np.nan
    subject, slot = np.divmod(np.arange(len(values)), len(states))
    data = pd.DataFrame(values.round(2), columns=means.columns).assign(id=subject, slot=slot)
    return data[slot % _SLOTS_PER_DAY < _BEEPS_PER_DAY]


def _simulate_affect(rng: np.random.Generator) -> pd.DataFrame:
    means = pd.DataFrame(
        rng.multivariate_normal([59, 17], [[180, -64], [-64, 200]], 60), columns=["happy", "sad"]
    )
    transition, innovation = np.array([[0.28, -0.12], [-0.11, 0.36]]), np.array([[330, -110], [-110, 270]])
    return _simulate_diary(rng, means, transition, innovation, day_count=8)


JOBS = {
    "affect-var1": Job(
        _make_cross_lag_model(["happy", "sad"])
        | {
            "priors": {
                "coefficients": "normal(mean=0, sd=100)",
                "id.sd": "half_normal(sd=50)",
                "id.correlation": "lkj(eta=1)",
                "residual.transition": "normal(mean=0, sd=0.5)",
                "residual.innovation": "inverse_wishart(df=4, scale=100)",
            }
        },
        [
            "coefficient happy Intercept",
            "coefficient sad Intercept",
            "sd id happy Intercept",
            "sd id sad Intercept",
            "correlation id happy Intercept sad Intercept",
            "sd residual happy",
            "sd residual sad",
            "correlation residual happy sad",
            *(
                f"transition residual {now} {earlier}"
                for now in ("happy", "sad")
                for earlier in ("happy", "sad")
            ),
        ],
        _simulate_affect,
        "simulated in the shape of Rowland and Wenzel's diaries: 60 people, six beeps a day for eight days",
    )
}


def _compare_with_jags(options: Options, name: str) -> None:
    draws = options.draws or options.select_size(4_000, 100)
    markdown.print_heading(
        "Cross-lags",
        f"{race.METHOD.format(draws)} JAGS has the same priors and the same exact likelihood: it spans a gap by a "
        "power of the transition, and samples no missed values.",
    )
    peers = dict(race.iterate_installed_peers(options, {"JAGS": "jags.R"}))
    race.benchmark_job(options, name, JOBS[name], peers, draws, min_speed_ratio=_MIN_SPEED_RATIO)


def _benchmark_long_series(options: Options) -> None:
    subject_count, day_count = options.select_size(125, 20), options.select_size(40, 3)
    rng, names = np.random.default_rng(options.seed), ["y1", "y2", "y3", "y4"]
    covariance = 0.7 * np.eye(4) + 0.3
    transition = 0.4 * np.eye(4) + 0.15 * np.eye(4, k=1) - 0.1 * np.eye(4, k=-1)
    means = pd.DataFrame(rng.multivariate_normal(np.zeros(4), covariance, subject_count), columns=names)
    data = _simulate_diary(rng, means, transition, covariance, day_count)
    path = write_case(options.make_directory(), _make_cross_lag_model(names), {"data.csv": data})
    targets.print_convergence_header(
        "Long diaries",
        "Four Gaussian outcomes under a residual `var1`, with a quarter of the times missed, by",
    )
    name = f"{subject_count} people at {day_count * _BEEPS_PER_DAY} times"
    cost = targets.fit_to_convergence(options, name, path, path)
    markdown.print_target_header()
    markdown.print_upper_target("Wall s", cost.wall, 30, valid=not cost.result)
    markdown.print_upper_target("Peak memory, MB", cost.megabytes, 1_000)


def benchmark_diaries(options: Options) -> None:
    for name, _ in options.filter_by_name(JOBS):
        _compare_with_jags(options, name)
    if options.is_selected("long diaries"):
        _benchmark_long_series(options)


SECTIONS: dict[str, Callable[[Options], None]] = {"diaries": benchmark_diaries}
