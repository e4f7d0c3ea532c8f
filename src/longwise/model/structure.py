"""A model applied to its data, as arrays in the user's units: the input of the samplers and of simulation."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.families import Family, FamilyParameter
from longwise.model.covariance.structured import StructuredResidual
from longwise.model.imputed import ImputedCovariate, ImputedTerm
from longwise.model.processes import PROCESSES, LatentProcess

MAIN = ""  # the name of the main table among `ModelStructure.records`
RESIDUAL_PROCESS = "residual"  # the name of the group whose states are residuals


class Parameter(NamedTuple):
    """A parameter's label, which fills the first six columns of the summary."""

    kind: str
    group: str = ""
    outcome: str = ""
    term: str = ""
    outcome2: str = ""
    term2: str = ""


@dataclass(frozen=True, eq=False)
class Records:
    """The records on which outcomes are measured: the main table's rows, or the units of one unit table.

    Listed units come first, in their table's order. Each later record represents all the unlisted units of
    one type in one row of the main table.
    """

    frame: pd.DataFrame  # the columns that the model uses; for units, the main table's columns too
    row: IntArray  # the row index in the main table
    type: IntArray  # index into `types`; 0 if there are no types
    size: IntArray  # the number of units that the record represents
    unlisted: BoolArray
    types: tuple[str, ...] = ()
    added_rows: tuple[int, ...] = ()  # the records that only hold a joined table's event, and are no visits

    def __len__(self) -> int:
        return len(self.row)


@dataclass(frozen=True, eq=False)
class Loading:
    """Adds `matrix @ b[level, effects]` to a predictor, where b holds one group's effects."""

    matrix: FloatArray  # (observations, len(effects))
    effects: IntArray  # indices into `Group.effects`


@dataclass(frozen=True, eq=False)
class Predictor:
    """The linear predictor eta = matrix @ alpha[coefficients] + offset + the sum of the groups' loadings."""

    matrix: FloatArray  # (observations, len(coefficients))
    coefficients: IntArray  # indices into `ModelStructure.coefficients`
    offset: FloatArray  # (observations,)
    loadings: dict[str, Loading]  # by the group's name
    # If cutpoints replace the intercept: the mean subtracted from each column, then the mean of the offset.
    centre: FloatArray | None = None
    imputed_terms: tuple[
        ImputedTerm, ...
    ] = ()  # further summands of eta, for the missing values under `mi()`


@dataclass(frozen=True, eq=False)
class Response:
    """One outcome, or with `by` one unit type of an outcome, such as `protected[pos]`.

    It has an *observation* for each record whose covariates are complete, even if its value is missing.
    """

    name: str
    outcome: str  # the name without the type
    table: str  # a key of `ModelStructure.records`
    family: Family
    records: IntArray  # (observations,), increasing
    y: FloatArray  # (observations,); NaN where missing or unlisted
    data: dict[str, FloatArray]  # the columns that the family's keys name
    predictors: tuple[Predictor, ...]  # one for each of `family.predictor_names`
    # (observations,): the index in `ModelStructure.remainders` of the sum that includes this latent count, or -1.
    remainder: IntArray
    constraint_index: IntArray  # (observations,): the enrolment constraint that includes this count, or -1
    log_jacobian: FloatArray  # (observations,): log |dy / d column| for a transformed outcome, else 0
    residual: StructuredResidual | None = None  # the residuals' covariance over visits

    @property
    def has_residual_process(self) -> bool:
        """Whether the residuals are the states of a process across outcomes."""
        return RESIDUAL_PROCESS in self.predictors[0].loadings

    @cached_property
    def parameters(self) -> tuple[FamilyParameter, ...]:
        if self.residual:
            return self.residual.list_parameters()
        return self.family.list_parameters(self.y, self.data)


@dataclass(frozen=True, eq=False)
class Smooth:
    """The penalised part of one curve: coefficients that are independent N(0, sd^2), where sd is a parameter."""

    sd: Parameter
    coefficients: IntArray  # indices into `ModelStructure.coefficients`


@dataclass(frozen=True, eq=False)
class Association:
    """Adds `alpha[coefficient] * multiplier * predictor` to a log hazard."""

    coefficient: int
    kind: str  # "value", "slope" or "area"
    outcome: str
    multiplier: FloatArray  # (rows * times,): the interacting covariates, or 1
    predictor: Predictor  # the outcome's trajectory, its derivative or its integral


@dataclass(frozen=True, eq=False)
class HazardRows:
    """A log hazard at `times`, which `model.events` evaluates. Each predictor has the rows of `times.ravel()`."""

    times: FloatArray  # (rows, times)
    linear: Predictor  # the baseline, the covariates and the frailties
    associations: tuple[Association, ...]
    shape_index: IntArray | None  # (rows,): for a Weibull, the coefficient that is its shape

    @property
    def predictors(self) -> tuple[Predictor, ...]:
        return self.linear, *(association.predictor for association in self.associations)


@dataclass(frozen=True, eq=False)
class HazardQuadrature:
    hazard: HazardRows  # at (rows, intervals * nodes) times
    weights: FloatArray  # (rows, intervals, nodes)


@dataclass(frozen=True, eq=False)
class Event:
    """The intervals (start, stop] in which subjects are at risk of one event. Each array has one entry for each."""

    name: str
    rows: IntArray  # a row of the main table that has the subject's covariates and levels
    start: FloatArray
    stop: FloatArray
    count: FloatArray  # 1 if the interval ends with the event, else 0
    is_interval_censored: BoolArray  # whether the event occurred at an unknown time in the interval
    quadrature: HazardQuadrature
    hazard_at_stop: HazardRows
    subject_rows: IntArray  # one row for each subject with complete covariates, even if never at risk
    hazard_ratio_coefficients: IntArray  # the coefficients that are log hazard ratios
    is_recurrent: bool
    is_terminal: bool

    @property
    def group_names(self) -> set[str]:
        """The groups on whose effects the hazard depends."""
        return {name for predictor in self.hazard_at_stop.predictors for name in predictor.loadings}


class Effect(NamedTuple):
    outcome: str
    term: str


@dataclass(frozen=True, eq=False)
class Group:
    """Gaussian random effects with one covariance: a vector of `effects` for each level.

    The levels of a latent process are its states, sorted by series and then by time. The levels of a unit
    group are its listed units and then its unlisted units: a record has `size` consecutive levels, starting
    at `level[table][record]`.
    """

    name: str  # as written, or the name of the latent process
    kind: str  # "group", "units", or a key of `PROCESSES`
    effects: tuple[Effect, ...]
    blocks: tuple[tuple[int, ...], ...]  # a partition of the effects; those in one block are correlated
    labels: pd.DataFrame  # one row for each level: its ids, and for a latent process its time
    level: dict[str, IntArray]  # by table that has the group's columns: each record's level index
    # For a latent process: the steps or the time since the previous level; infinite at a series' start.
    gap: FloatArray = field(default_factory=lambda: np.empty(0))
    step: float = 1.0  # the length of a discrete process's step, in the time column's units
    columns: tuple[str, ...] = ()  # the id columns of a level, or of a latent process's series
    time: str = ""  # the time column of a latent process
    by: str = ""  # the factor at each of whose levels a latent process has its own block of effects

    @property
    def is_process(self) -> bool:
        return self.kind in PROCESSES

    @property
    def process(self) -> LatentProcess:
        return PROCESSES[self.kind]

    @property
    def has_discrete_time(self) -> bool:
        return self.is_process and self.process.is_discrete

    @property
    def has_cross_lags(self) -> bool:
        return self.is_process and not self.process.is_diagonal

    @property
    def is_residual_process(self) -> bool:
        """Whether the states are the outcomes' residuals, with no further noise."""
        return self.is_process and self.name == RESIDUAL_PROCESS

    @property
    def median_gap(self) -> float:
        finite_gaps = self.gap[np.isfinite(self.gap)]
        return float(np.median(finite_gaps)) if len(finite_gaps) else 1.0

    def list_transition_elements(self) -> list[tuple[int, int]]:
        """Return the (row, column) of each parameter in the transition matrix; none unless `is_process`."""
        return self.process.list_free_elements(self.blocks) if self.is_process else []


def join_labels(labels: pd.DataFrame, separator: str = ", ") -> pd.Series:
    """Return one string for each row of `labels`. The missing id of an unlisted unit gives an empty field."""
    first, *others = (column.astype(str).where(column.notna(), "") for _, column in labels.items())
    return first.str.cat(others, sep=separator) if others else first


@dataclass(frozen=True, eq=False)
class ModelStructure:
    """The arrays that define the likelihood. They do not refer to formulas, encoders or roles."""

    records: dict[str, Records]
    responses: tuple[Response, ...]
    coefficients: tuple[Parameter, ...]
    groups: dict[str, Group]
    # Each remainder is a total minus the observed listed counts: the sum of the latent counts that index it.
    remainders: FloatArray
    # A constraint is one enrolment rule for one subject: the observations that index it have a positive sum.
    constraint_count: int
    # Index sets of one table's Gaussian responses, whose residuals on the same record are correlated.
    correlated_residuals: tuple[tuple[int, ...], ...] = ()
    smooths: tuple[Smooth, ...] = ()
    warnings: tuple[str, ...] = ()  # exclusions and assumptions, with counts and without ids
    imputed_covariates: tuple[ImputedCovariate, ...] = ()
    events: tuple[Event, ...] = ()

    @property
    def imputed_value_count(self) -> int:
        return sum(covariate.value_count for covariate in self.imputed_covariates)

    @property
    def analysis_responses(self) -> dict[int, Response]:
        """The responses by index, without those that model a covariate in `mi()`."""
        names = {covariate.name for covariate in self.imputed_covariates}
        return {
            index: response for index, response in enumerate(self.responses) if response.name not in names
        }
