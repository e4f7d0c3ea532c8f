"""The model-file keys that request an estimand: a treatment effect under an assumption about what follows dropout."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, FiniteFloat

from longwise.spec.quantities import CovariateSetting, IntervalLevel, ResultSpec

Strategy = Literal[
    "missing_at_random", "jump_to_reference", "copy_reference", "copy_increments", "last_mean_carried_forward"
]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
MAX_IMPUTATIONS = 100_000


def convert_to_list(value: Any) -> Any:
    """Convert a scalar, a range or an array to a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple | range) else [value]


class EstimandSpec(ResultSpec):
    """One `[[estimand]]`: a comparison of the arms at one visit, for each strategy and each delta."""

    of: str | None = None
    compare: str | None = None
    reference: CovariateSetting | None = None
    at: dict[str, CovariateSetting] = Field(default_factory=dict)
    strategy: Annotated[tuple[Strategy, ...], BeforeValidator(convert_to_list), Field(min_length=1)] = (
        "missing_at_random",
    )
    delta: Annotated[tuple[FiniteFloat, ...], BeforeValidator(convert_to_list), Field(min_length=1)] = (0.0,)
    # The intercurrent events: a file's name, or its rows. A fit replaces the name by the rows, to store them.
    events: str | tuple[dict[str, CovariateSetting], ...] = ()
    contrast: Literal["ratio", "difference", "odds ratio"] | None = None
    level: IntervalLevel = 0.95
    imputations: Annotated[int, Field(ge=2, le=MAX_IMPUTATIONS)] = 1000
    seed: Annotated[int, Field(ge=0)] = 0
