"""The keys of the model file, and their types."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    StrictBool,
)

from longwise.spec.estimands import EstimandSpec
from longwise.spec.quantities import BaselineSpec, CovarianceSpec, CovariateSetting, QuantitySpec
from longwise.spec.source import TableSource
from longwise.spec.survival import HazardRatioSpec, SurvivalSpec

DEFAULT_ORIGIN = "the model"
DEFAULT_NODE_COUNT, MAX_NODE_COUNT = 20, 320


def _wrap_single_value(value: Any) -> Any:
    return [value] if isinstance(value, str | Mapping | BaseModel) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_wrap_single_value)]
Value = StrictBool | FiniteFloat | str
TimeUnit = Literal["seconds", "minutes", "hours", "days", "weeks", "months", "years"]


class Outcome(BaseModel):
    """One `[[outcome]]`. Its family adds keys of its own, such as `trials` or `zero`."""

    model_config = ConfigDict(frozen=True, extra="allow", ser_json_inf_nan="constants")

    formula: str
    family: str = "gaussian"
    per: str | None = None
    by: str | None = None
    total: str | dict[str, str] | None = None
    # For the model of a covariate in `mi()`: whether it has one value for each subject. None infers it.
    subject_level: StrictBool | None = None
    residual: str | None = None

    @property
    def family_keys(self) -> dict[str, Any]:
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}


class EventSpec(BaseModel):
    """One `[[event]]`: a proportional hazard."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    time: str | None = None
    indicator: str | None = None
    formula: str = "1"
    baseline: Literal["spline", "weibull"] = "spline"
    entry: str | None = None
    recurrent: StrictBool = False
    terminal: StrictBool | None = None
    dropout: StrictBool = False
    nodes: int = Field(DEFAULT_NODE_COUNT, ge=2, le=MAX_NODE_COUNT, strict=True)

    @property
    def is_terminal(self) -> bool:
        """Whether a subject's measurements end at the event's time."""
        return not self.recurrent if self.terminal is None else self.terminal


class Units(TableSource):
    """One `[units.NAME]`: a table whose rows are nested in the main table's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    within: Names
    type: str | None = None
    counts: str | dict[str, str] | None = None
    unlisted: dict[str, Value] = Field(default_factory=dict)

    @property
    def count_columns(self) -> tuple[str, ...]:
        """The column of unit counts for each type, or an empty tuple if every unit is listed."""
        return (self.counts,) if isinstance(self.counts, str) else tuple((self.counts or {}).values())


class Enrolled(BaseModel):
    """One `[[enrolled]]`: a sum of counts that had to be positive for a subject to enter."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    at_least_one: Names
    where: str | None = None
    subject: Names = ()


class ModelSchema(TableSource):
    """The top-level keys of a model file. The subclass `Model` adds the checks across keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")

    outcome: Annotated[tuple[Outcome, ...], BeforeValidator(_wrap_single_value)] = ()
    event: Annotated[tuple[EventSpec, ...], BeforeValidator(_wrap_single_value)] = ()
    units: dict[str, Units] = Field(default_factory=dict)
    enrolled: Annotated[tuple[Enrolled, ...], BeforeValidator(_wrap_single_value)] = ()
    terms: dict[str, str] = Field(default_factory=dict)
    reference: dict[str, Value] = Field(default_factory=dict)
    levels: dict[str, tuple[Value, ...]] = Field(default_factory=dict)
    priors: dict[str, Any] = Field(default_factory=dict)
    subject: Names = ()
    independent: Names = ()
    correlated_residuals: StrictBool = False
    time_unit: TimeUnit | None = None
    redcap: StrictBool = False
    contradictory_totals: Literal["refuse", "missing"] = "refuse"
    time: str | None = None
    arm: str | None = None
    # The column that numbers stacked multiple imputations. None detects it, and False states that there is none.
    imputation: str | Literal[False] | None = None
    # The remaining keys affect only the derived tables.
    labels: dict[str, str] = Field(default_factory=dict)
    profile: dict[str, CovariateSetting] = Field(default_factory=dict)
    baseline: BaselineSpec | None = None
    quantity: Annotated[tuple[QuantitySpec, ...], BeforeValidator(_wrap_single_value)] = ()
    estimand: Annotated[tuple[EstimandSpec, ...], BeforeValidator(_wrap_single_value)] = ()
    covariance: Annotated[tuple[CovarianceSpec, ...], BeforeValidator(_wrap_single_value)] = ()
    hazard_ratio: Annotated[tuple[HazardRatioSpec, ...], BeforeValidator(_wrap_single_value)] = ()
    survival: Annotated[tuple[SurvivalSpec, ...], BeforeValidator(_wrap_single_value)] = ()

    @cached_property
    def origin(self) -> str:
        """The model's name in messages: its file name. Like `base_directory`, it is not stored or compared."""
        return DEFAULT_ORIGIN

    @cached_property
    def base_directory(self) -> Path:
        """The directory for relative data paths: that of the model file, or else the working directory."""
        return Path()

    @property
    def has_requests(self) -> bool:
        return any(
            (self.time, self.arm, self.labels, self.profile, self.baseline, self.quantity, self.covariance)
        ) or bool(self.hazard_ratio or self.survival)

    def list_requested_columns(self) -> list[str]:
        """Return the main table's columns that the derived tables need, whether or not a formula uses them."""
        baseline = self.baseline or BaselineSpec()
        compared = (estimand.compare for estimand in self.estimand)
        return list(filter(None, (self.time, self.arm, baseline.by, *baseline.columns, *compared)))

    def flatten_priors(self) -> dict[tuple[str, ...], str]:
        """Return the text of each prior in `[priors]`, by the path of its nested key."""
        return dict(_flatten_table(self.priors, ()))


def _flatten_table(table: Mapping[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten_table(value, (*path, str(key)))
        else:
            yield (*path, str(key)), value
