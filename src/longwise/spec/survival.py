"""The model-file keys that request results of events, and the keys of a simulated follow-up."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, StrictBool

from longwise.spec.estimands import convert_to_list
from longwise.spec.quantities import (
    DEFAULT_INTERVAL_LEVEL,
    Columns,
    CovariateSetting,
    IntervalLevel,
    ResultSpec,
)

Measure = Literal["survival", "incidence", "restricted_mean", "count", "hazard_ratio"]
PositiveFloat = Annotated[FiniteFloat, Field(gt=0)]
NonNegativeFloat = Annotated[FiniteFloat, Field(ge=0)]
Times = Annotated[tuple[NonNegativeFloat, ...], BeforeValidator(convert_to_list), Field(max_length=200)]


class HazardRatioSpec(ResultSpec):
    """One `[[hazard_ratio]]`: the hazard ratios of the covariates and associations in the events' formulas."""

    of: Columns = ()
    at: dict[str, CovariateSetting] = Field(default_factory=dict)
    per: dict[str, PositiveFloat] = Field(default_factory=dict)  # the increment, by covariate or association
    level: IntervalLevel = DEFAULT_INTERVAL_LEVEL


class SurvivalSpec(ResultSpec):
    """One `[[survival]]`: a measure of the events at some times, standardised over the subjects."""

    of: Columns = ()
    measure: Measure | None = None
    times: Times = ()
    start: NonNegativeFloat | None = None
    by: str | Literal[False] | None = None
    at: dict[str, CovariateSetting] = Field(default_factory=dict)
    contrast: Literal["difference", "ratio"] | None = None
    mediation: StrictBool = False
    level: IntervalLevel = DEFAULT_INTERVAL_LEVEL
    draws: Annotated[int, Field(ge=100, strict=True)] = 1000


class FollowUpSpec(BaseModel):
    """`[follow_up]`: when a simulated subject is censored."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    duration: PositiveFloat | str | None = None  # a time, or a column of times; None is the latest visit
    accrual: NonNegativeFloat = 0  # each subject's duration is shortened by a uniform time up to this
    loss_rate: NonNegativeFloat = 0  # the constant hazard of independent loss to follow-up
