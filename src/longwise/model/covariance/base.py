"""The interface of a residual covariance structure over visits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from longwise.arrays import FloatArray, IntArray

# Vectors to be concatenated along their last axis, and an index into the result for each pair of visits.
type CorrelationTable = tuple[list[Any], IntArray]
type VisitSpacing = Literal["none", "order", "steps", "time"]


class CorrelationParameter(NamedTuple):
    """One correlation parameter of a structure. Its prior's support is the interval from `lower` to 1."""

    kind: Literal["correlation", "autocorrelation"]
    visit_pair: tuple[int, int] | None = None  # if it belongs to one pair of visits: their indices
    lag: int | None = None  # if it belongs to one lag: the number of steps
    lower: float = -1.0


@dataclass(frozen=True)
class CovarianceStructure(ABC):
    """Cov(e_j, e_k) = sd_j sd_k R_jk, where a subclass defines the correlation matrix R.

    In every method, `positions` has each visit's position in increasing order, in the unit that `spacing` names.
    Each of `parameters` is an array of shape (..., 1), or a scalar on the density's tape, so the methods may use
    only arithmetic operators on them.
    """

    name: str
    has_visit_sds: bool = False  # whether each visit has its own sd

    description: ClassVar[str]  # for the methods text
    # What R depends on: nothing, the visits' order, integer steps between them, or real time.
    spacing: ClassVar[VisitSpacing]
    # Whether the parameters are all the correlations, whose prior is then a distribution of matrices.
    has_matrix_prior: ClassVar[bool] = False
    # Whether R is defined at positions that the fitted data lack.
    can_extrapolate: ClassVar[bool] = False

    @abstractmethod
    def list_correlations(self, positions: FloatArray) -> list[CorrelationParameter]: ...

    @abstractmethod
    def tabulate_correlations(
        self, parameters: Sequence[Any], positions: FloatArray, first: IntArray, second: IntArray
    ) -> CorrelationTable:
        """Return R at the pairs of visit indices (`first`, `second`), where `first` < `second` elementwise."""

    def convert_from_prior_scale(self, values: Sequence[Any]) -> list[Any]:
        """Return the parameters, given the quantities that have independent scalar priors."""
        return list(values)

    def convert_to_prior_scale(self, parameters: Sequence[Any]) -> list[Any]:
        """Invert `convert_from_prior_scale`."""
        return list(parameters)
