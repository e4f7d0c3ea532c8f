"""Simulates models and tables from a seed, and writes them as model and CSV files."""

import json
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from longwise.examples.trial import simulate_trial

ModelKeys = dict[str, Any]
Tables = dict[str, pd.DataFrame]
VISIT_COUNT = 5


def write_case(directory: Path, model: ModelKeys, tables: Tables) -> Path:
    """Write `tables` and the model file, and return the latter's path. Its `data` key defaults to data.csv."""
    for name, table in tables.items():
        table.to_csv(directory / name, index=False)
    return write_toml(directory / "model.toml", {"data": "data.csv"} | model)


def write_toml(path: Path, keys: Mapping[str, Any]) -> Path:
    path.write_text("\n".join(_format_toml_pairs(keys)), encoding="utf-8")
    return path


def _format_toml_pairs(keys: Mapping[str, Any]) -> list[str]:
    return [f"{json.dumps(key)} = {_format_toml_value(value)}" for key, value in keys.items()]


def _format_toml_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{', '.join(_format_toml_pairs(value))}}}"
    return f"[{', '.join(map(_format_toml_value, value))}]" if isinstance(value, list) else json.dumps(value)


def make_model(formula: str, family: str = "gaussian", **keys: Any) -> ModelKeys:
    return {"outcome": [{"formula": formula, "family": family, **keys}]}


def simulate_trial_case(subject_count: int, seed: int, *, requests: bool = False) -> tuple[ModelKeys, Tables]:
    """Return the example trial. If `requests`, its model retains the keys that request derived tables."""
    trial = simulate_trial(subject_count, seed=seed)
    dropped_keys = () if requests else ("quantity", "covariance", "baseline", "profile", "labels")
    return {
        key: value for key, value in tomllib.loads(trial.model_text).items() if key not in dropped_keys
    }, trial.files


def _draw_negative_binomial(rng: np.random.Generator, eta: np.ndarray) -> np.ndarray:
    return rng.negative_binomial(3, 3 / (3 + np.exp(eta)))


def _draw_poisson(rng: np.random.Generator, eta: np.ndarray) -> np.ndarray:
    return rng.poisson(np.exp(eta))


def _add_excess_zeros(draw_counts: Callable[..., np.ndarray], *, hurdle: bool) -> Callable[..., np.ndarray]:
    def draw_with_zeros(rng: np.random.Generator, eta: np.ndarray) -> np.ndarray:
        counts = draw_counts(rng, eta)
        while hurdle and (is_zero := counts == 0).any():
            counts[is_zero] = draw_counts(rng, eta[is_zero])
        return counts * (rng.random(len(eta)) > 0.25)

    return draw_with_zeros


TRIAL_COUNT = 10


def _draw_beta(rng: np.random.Generator, eta: np.ndarray) -> np.ndarray:
    return np.clip(rng.beta(20 * expit(eta), 20 * expit(-eta)), 1e-12, 1 - 1e-12)


OUTCOME_SAMPLERS: dict[str, Callable[[np.random.Generator, np.ndarray], np.ndarray]] = {
    "gaussian": lambda rng, eta: rng.normal(eta, 0.5),
    "student_t": lambda rng, eta: eta + 0.5 * rng.standard_t(4, len(eta)),
    "log_normal": lambda rng, eta: rng.lognormal(eta, 0.5),
    "gamma": lambda rng, eta: rng.gamma(4, np.exp(eta) / 4),
    "poisson": _draw_poisson,
    "negative_binomial": _draw_negative_binomial,
    "zero_inflated_poisson": _add_excess_zeros(_draw_poisson, hurdle=False),
    "zero_inflated_negative_binomial": _add_excess_zeros(_draw_negative_binomial, hurdle=False),
    "hurdle_poisson": _add_excess_zeros(_draw_poisson, hurdle=True),
    "hurdle_negative_binomial": _add_excess_zeros(_draw_negative_binomial, hurdle=True),
    "bernoulli": lambda rng, eta: rng.binomial(1, expit(eta)),
    "binomial": lambda rng, eta: rng.binomial(TRIAL_COUNT, expit(eta)),
    "ordinal": lambda rng, eta: 1 + np.digitize(rng.logistic(eta), [-0.5, 0.5, 1.5, 2.5]),
    "nominal": lambda rng, eta: (np.outer(eta, [0, 0.5, 1]) + rng.gumbel(size=(len(eta), 3))).argmax(axis=1),
    "beta": _draw_beta,
    "ordered_beta": lambda rng, eta: np.choose(
        np.digitize(rng.logistic(eta), [-2, 4]), [0, _draw_beta(rng, eta), 1]
    ),
    "beta_binomial": lambda rng, eta: rng.binomial(TRIAL_COUNT, _draw_beta(rng, eta)),
    "hurdle_gamma": lambda rng, eta: rng.gamma(4, np.exp(eta) / 4) * (rng.random(len(eta)) > 0.3),
    "hurdle_log_normal": lambda rng, eta: rng.lognormal(eta, 0.5) * (rng.random(len(eta)) > 0.3),
}


def simulate_panel(
    subject_count: int, seed: int, family: str = "gaussian", effects: str = ""
) -> pd.DataFrame:
    """Simulate outcomes y and y2 with random intercepts and the named `effects`: slope, site, rater or process."""
    rng = np.random.default_rng(seed)
    subject, visit = np.divmod(np.arange(subject_count * VISIT_COUNT), VISIT_COUNT)
    site, rater = subject // 10, rng.integers(max(subject_count // 10, 5), size=len(subject))
    x, is_treated = rng.normal(size=len(subject)), subject % 2
    lags = abs(np.arange(VISIT_COUNT) - np.arange(VISIT_COUNT)[:, None])

    def draw_group_effects(level: np.ndarray, sd: float) -> np.ndarray:
        return rng.normal(0, sd, level.max() + 1)[level]

    def draw_outcome() -> np.ndarray:
        latent = {
            "slope": draw_group_effects(subject, 0.2) * visit,
            "site": draw_group_effects(site, 0.4),
            "rater": draw_group_effects(rater, 0.4),
            "process": rng.multivariate_normal(np.zeros(VISIT_COUNT), 0.5 * 0.6**lags, subject_count).ravel(),
        }
        eta = 1 - 0.1 * visit * is_treated + 0.2 * x + sum(latent[name] for name in effects.split())
        return OUTCOME_SAMPLERS[family](
            rng, eta if "process" in effects else eta + draw_group_effects(subject, 0.7)
        )

    return pd.DataFrame(
        {
            "id": np.char.add("S", subject.astype(str)),
            "site": np.char.add("site", site.astype(str)),
            "rater": np.char.add("R", rater.astype(str)),
            "arm": np.where(is_treated, "drug", "control"),
            "visit": visit,
            "time": visit + rng.uniform(-0.2, 0.2, len(subject)),
            "x": x,
            "y": draw_outcome(),
            "y2": draw_outcome(),
        }
    ).round(4 if family in ("gaussian", "student_t") else 8)


def make_visits(subject_count: int, visit_count: int) -> pd.DataFrame:
    subject, time = np.divmod(np.arange(subject_count * visit_count), visit_count)
    return pd.DataFrame({"id": subject, "time": time})


def simulate_series(
    rng: np.random.Generator, subject_count: int, time_count: int, transition: np.ndarray, noise_sd: float
) -> tuple[list[str], pd.DataFrame]:
    """Return the outcomes' names, and a vector autoregression around each subject's means."""
    names, burn_in = [f"y{index}" for index in range(len(transition))], 50
    states = rng.normal(size=(subject_count, burn_in + time_count, len(names)))
    for step in range(1, states.shape[1]):
        states[:, step] += states[:, step - 1] @ transition
    values = rng.normal(states[:, burn_in:], noise_sd) + rng.normal(size=(subject_count, 1, len(names)))
    return names, make_visits(subject_count, time_count).join(
        pd.DataFrame(values.reshape(-1, len(names)), columns=names)
    )
