"""The keys of a plan file, which are also the Python functions' keywords."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, StrictBool, ValidationError

from longwise import limits
from longwise.errors import LimitError
from longwise.spec.messages import convert_validation_error
from longwise.spec.survival import FollowUpSpec

ALL_KEYWORD = "all"


def _convert_numpy(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _wrap_scalar(value: Any) -> Any:
    value = _convert_numpy(value)
    return [value] if isinstance(value, int | float | str | Mapping) else value


def _wrap_duration(value: Any) -> Any:
    return {"duration": value} if isinstance(value, int | float | str) else value


def _make_integer_field(minimum: int, maximum: int) -> Any:
    return Field(strict=True, ge=minimum, le=maximum)


SubjectCount = Annotated[
    int, _make_integer_field(2, limits.MAX_STUDY_SUBJECTS), BeforeValidator(_convert_numpy)
]
VisitCount = Annotated[int, _make_integer_field(1, limits.MAX_STUDY_VISITS), BeforeValidator(_convert_numpy)]
ListedCount = Annotated[
    Annotated[int, _make_integer_field(0, limits.MAX_UNITS_PER_ROW)] | None,
    BeforeValidator(lambda value: None if value == ALL_KEYWORD else _convert_numpy(value)),
]
ReplicateCount = Annotated[
    int, _make_integer_field(2, limits.MAX_REPLICATES), BeforeValidator(_convert_numpy)
]
Probability = Annotated[float, Field(ge=0, lt=1)]
PositiveProbability = Annotated[float, Field(gt=0, lt=1)]
NonNegativeFloat = Annotated[FiniteFloat, Field(ge=0)]
_SEQUENCE_VALIDATOR = BeforeValidator(_wrap_scalar)


class _PlanSection(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class NormalCovariateSpec(_PlanSection):
    mean: FiniteFloat = 0
    sd: NonNegativeFloat


class CohortSpec(_PlanSection):
    """`[rows]`: the subjects of the trial and their visit schedule. Each mapping is keyed by column name."""

    pilot: Any = None  # a table, or its path, whose subjects are resampled
    subject: str | None = None
    time: str | None = None
    times: Annotated[tuple[FiniteFloat, ...], _SEQUENCE_VALIDATOR] = ()
    visit: str | None = None  # a column that numbers the visits from 0
    clusters: dict[str, SubjectCount] = {}  # the number of subjects in each cluster
    arms: dict[str, Any] = {}
    shares: dict[str, Any] = {}
    normal: dict[str, NormalCovariateSpec] = {}
    visit_shares: dict[str, Any] = {}
    visit_counts: dict[str, Annotated[NonNegativeFloat, Field(le=limits.MAX_UNITS_PER_ROW)]] = {}
    dropout: Probability = 0
    missed: Probability = 0


class AnalysisSpec(_PlanSection):
    """`[analysis]`: model keys that the fits use instead of those of the data-generating model."""

    priors: dict[str, Any] | None = None
    enrolled: Any = None


class SuccessSpec(_PlanSection):
    """`[success]`: the posterior probability that the contrast is `above` or `below` must exceed `probability`."""

    above: FiniteFloat | None = None
    below: FiniteFloat | None = None
    probability: PositiveProbability = 0.975


class InterimSpec(_PlanSection):
    """`[[interim]]`: a look at `fraction` of the subjects. The boundaries are on the probability of `[success]`."""

    fraction: PositiveProbability
    efficacy: PositiveProbability | None = None
    futility: PositiveProbability | None = None


class DropoutSpec(_PlanSection):
    """`[dropout]`: the hazard of dropout is `probability` where the outcome is at `center`."""

    outcome: str | None = None
    probability: PositiveProbability
    center: FiniteFloat
    previous: FiniteFloat = 0  # the log odds ratio per unit of the outcome at the previous visit
    current: FiniteFloat = 0  # the same, for the value that is not observed


class StudyPlan(_PlanSection):
    rows: CohortSpec = CohortSpec()
    units: dict[str, Any] = {}
    missing: Probability = 0
    analysis: AnalysisSpec = AnalysisSpec()
    follow_up: Annotated[FollowUpSpec | None, BeforeValidator(_wrap_duration)] = None
    replicates: ReplicateCount = 500


class CalibrationPlan(StudyPlan):
    subjects: SubjectCount | None = None
    visits: VisitCount | None = None
    listed: ListedCount = None
    most_units: Annotated[int, _make_integer_field(1, limits.MAX_SIMULATED_UNITS)] = 10_000


class PowerPlan(StudyPlan):
    contrast: Any
    subjects: Annotated[tuple[SubjectCount, ...], _SEQUENCE_VALIDATOR]
    visits: Annotated[tuple[VisitCount, ...], _SEQUENCE_VALIDATOR] = ()
    listed: Annotated[tuple[ListedCount, ...], _SEQUENCE_VALIDATOR] = ()
    values: Any = None
    fit: Any = None
    no_effect: FiniteFloat | None = None
    assurance: StrictBool = False
    success: SuccessSpec | None = None
    interim: Annotated[tuple[InterimSpec, ...], _SEQUENCE_VALIDATOR] = ()
    null_values: dict[str, Any] | None = None
    dropout: DropoutSpec | None = None


def resolve_plan_paths(plan_keys: Mapping[str, Any], base_directory: Path) -> dict[str, Any]:
    """Resolve relative paths against `base_directory`. A `rows` that is not a mapping is the pilot table."""
    keys = dict(plan_keys)
    if "rows" in keys:
        keys["rows"] = dict(keys["rows"]) if isinstance(keys["rows"], Mapping) else {"pilot": keys["rows"]}
    for section, key in (keys.get("rows", {}), "pilot"), (keys, "values"), (keys, "fit"):
        if isinstance(section.get(key), str | Path):
            section[key] = base_directory / section[key]
    return keys


def validate_plan[PlanType: StudyPlan](
    plan_type: type[PlanType], keys: Mapping[str, Any], origin: str
) -> PlanType:
    try:
        return plan_type.model_validate(keys)
    except ValidationError as error:
        raise convert_validation_error(error, plan_type, origin) from None


def check_size(size: int, limit: int, noun: str) -> None:
    if size > limit:
        raise LimitError(f"The plan asks for {size:,} {noun}, which is past the limit of {limit:,}.")
