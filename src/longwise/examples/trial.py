"""A simulated trial like the one that Zhu & Weiss (2013) analysed, whose own data are not public."""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import combinations
from math import log, sqrt

import numpy as np
import pandas as pd

from longwise.errors import ModelError
from longwise.examples import trial_estimates as paper
from longwise.model.processes.ar1 import AR1Process
from longwise.model.structure import Parameter
from longwise.simulation import Simulation, simulate
from longwise.spec import Model

MIN_SUBJECTS = 10  # so that every reference level occurs
ParameterValuePairs = Iterator[tuple[Parameter, float]]


@dataclass(frozen=True, eq=False)
class ExampleTrial:
    model_text: str  # a model file whose table paths are the keys of `files`
    simulation: Simulation

    @property
    def files(self) -> dict[str, pd.DataFrame]:
        return {"visits.csv": self.simulation.data, "partners.csv": self.simulation.units["partner"]}

    @property
    def truth(self) -> pd.DataFrame:
        """The summary's first six columns, and the true `value` of each parameter."""
        return self.simulation.truth


def simulate_trial(
    subjects: int = 936, visits: int = 6, listed: int | None = 5, seed: int = 0
) -> ExampleTrial:
    """Simulate the trial, with the paper's estimates as the true values.

    Parameters
    ----------
    subjects
        The number of subjects, at least 10.
    visits
        The number of scheduled visits, including the baseline; at least 2.
    listed
        The maximum number of partners listed at each visit. None lists all of them.
    seed
        The seed of the random number generator.
    """
    if subjects < MIN_SUBJECTS or visits < 2:
        raise ModelError(f"The example trial needs at least {MIN_SUBJECTS} subjects and 2 visits.")
    model_text = files("longwise.examples").joinpath("trial.toml").read_text(encoding="utf-8")
    rng = np.random.default_rng(seed)
    rows = draw_attended_visits(draw_subjects(subjects, rng), visits, rng)
    partner_rule = {"shares": {"main": 0.0}, "first": {"main": paper.FIRST_PARTNER_IS_MAIN}}
    model = Model.model_validate(tomllib.loads(model_text))
    return ExampleTrial(
        model_text,
        simulate(
            model, rows, build_true_values(rows), units={"partner": partner_rule}, listed=listed, seed=rng
        ),
    )


def draw_subjects(subject_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Draw baseline covariates. Each has Table 2's proportions within each arm, independently of the others."""
    arm_sizes = _apportion_count(subject_count, list(paper.ARMS.values()))
    arm_frames = []
    for arm_index, (arm, arm_size) in enumerate(zip(paper.ARMS, arm_sizes, strict=True)):
        columns = {
            name: rng.permutation(
                np.repeat(
                    list(levels),
                    _apportion_count(arm_size, [counts[arm_index] for counts in levels.values()]),
                )
            )
            for name, levels in paper.BASELINE.items()
        }
        age = np.maximum(rng.normal(*paper.AGE_MEAN_AND_SD[arm_index], arm_size).round(), 18).astype(int)
        arm_frames.append(pd.DataFrame({"arm": arm, **columns, "age": age}))
    subjects = pd.concat(arm_frames).iloc[rng.permutation(subject_count)].reset_index(drop=True)
    subjects.insert(
        0,
        "subject",
        "S" + pd.Series(np.arange(1, subject_count + 1)).astype(str).str.zfill(len(str(subject_count))),
    )
    return subjects.assign(
        gender=np.where(
            subjects["risk"] == "FEM", "Female", "Male"
        ),  # Table 2 has equal counts of FEM and Female
        over40=(subjects["age"] > 40).astype(int),
        drugs_ever=rng.binomial(1, paper.DRUGS_EVER, subject_count),
    )


def draw_attended_visits(subjects: pd.DataFrame, visit_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return a row for each attended visit. All attend the baseline; later visits can be missed or lost to dropout."""
    dropout_visit = rng.geometric(paper.DROPOUT_PER_VISIT, (len(subjects), 1))
    is_attended = (np.arange(visit_count) < dropout_visit) & (
        rng.random((len(subjects), visit_count)) >= paper.MISSED_VISIT
    )
    is_attended[:, 0] = True
    subject_index, visit = np.nonzero(is_attended)
    rows = subjects.iloc[subject_index].reset_index(drop=True)
    rows.insert(1, "visit", visit)
    return rows.assign(
        working=rng.binomial(1, paper.WORKING, len(rows)),
        drugs_recent=rng.binomial(rows["drugs_ever"], paper.DRUGS_RECENT_IF_EVER),
    )


def build_true_values(rows: pd.DataFrame) -> dict[Parameter, float]:
    """Return the true parameter values for `rows`. After the fifth follow-up, the treatment effect is constant."""
    autocorrelations = zip(paper.OUTCOMES, paper.AUTOCORRELATIONS, strict=True)
    return {
        **{
            Parameter("coefficient", "", outcome, term): value
            for term, values in _iterate_coefficients(rows)
            for outcome, value in zip(paper.OUTCOMES, values, strict=True)
        },
        Parameter("coefficient", term="main"): log(paper.MAIN_PARTNER_RATIO),
        **dict(_iterate_covariance_parameters(AR1Process.name, paper.OUTCOMES, paper.VISIT_COVARIANCE)),
        **dict(
            _iterate_covariance_parameters("partner", ("protected", "unprotected"), paper.PARTNER_COVARIANCE)
        ),
        **{
            Parameter("autocorrelation", AR1Process.name, outcome, "Intercept"): value
            for outcome, value in autocorrelations
        },
    }


def _iterate_coefficients(rows: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    yield "Intercept", np.array(paper.INTERCEPTS)
    yield "arm[treatment]", np.zeros(len(paper.OUTCOMES))
    for visit in np.unique(rows["visit"])[1:]:
        yield f"visit[{visit}]", visit * np.array(paper.TRENDS_PER_VISIT)
        yield f"visit[{visit}]:arm[treatment]", np.log(paper.TREATMENT_RATIOS[:visit][-1])
    for (column, level), ratios in paper.LEVEL_RATIOS.items():
        if (rows[column] == level).any():
            yield f"{column}[{level}]", np.log(ratios)
    for column, ratios in paper.INDICATOR_RATIOS.items():
        yield column, np.log(ratios)


def _iterate_covariance_parameters(
    group: str, outcomes: Sequence[str], upper_triangle: Sequence[Sequence[float]]
) -> ParameterValuePairs:
    sd = [sqrt(row[0]) for row in upper_triangle]
    for outcome, value in zip(outcomes, sd, strict=True):
        yield Parameter("sd", group, outcome, "Intercept"), value
    for i, j in combinations(range(len(outcomes)), 2):
        parameter = Parameter("correlation", group, outcomes[i], "Intercept", outcomes[j], "Intercept")
        yield parameter, upper_triangle[i][j - i] / (sd[i] * sd[j])


def _apportion_count(count: int, weights: Sequence[int]) -> np.ndarray:
    """Return integers that are proportional to `weights` and sum to `count`."""
    return np.diff(np.round(count * np.cumsum([0, *weights]) / sum(weights))).astype(int)
