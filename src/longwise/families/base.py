"""The interface of a likelihood family. Code outside this package contains no family-specific formula."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.compiled.cache import CompiledFunction
from longwise.families.evaluation import KernelResult, evaluate_kernel
from longwise.families.kernels import KernelPair

LinkName = Literal["identity", "log", "logit", "probit", "cloglog"]
ArraySequence = Sequence[FloatArray]
DataColumns = Mapping[str, FloatArray]
SupportViolations = Iterator[tuple[BoolArray, str, str]]
GaussianSites = Sequence[tuple[FloatArray, FloatArray]]
# The half-open interval (lower, upper]. Either bound may be infinite.
Interval = tuple[FloatArray, FloatArray]

# The key of [[outcome]], valid in every family, whose column multiplies each row's log likelihood.
WEIGHTS_KEY = "weights"
MEAN_PREDICTOR_NAME = "mean"


class FamilyPredictor(NamedTuple):
    """A parameter of the likelihood that has a linear predictor. `link` maps the parameter to that predictor."""

    name: str
    link: LinkName
    # Whether the outcome's `formula` defines it. Otherwise the key `name` does, with "1" as its default.
    uses_main_formula: bool = False

    @property
    def label(self) -> str:
        """The prefix of its coefficients and effects in the summary; empty for the mean."""
        return "" if self.name == MEAN_PREDICTOR_NAME else self.name


@dataclass(frozen=True)
class FamilyParameter:
    """A parameter of the likelihood that has no linear predictor, such as a residual sd or a shape."""

    kind: str
    group: str = ""
    term: str = ""
    prior_key: str = "shape"
    default_prior: str = ""
    initial_value: float = 1.0
    # An "increasing" parameter is greater than the preceding parameter.
    support: Literal["positive", "real", "increasing"] = "positive"


class Family(ABC):
    """A likelihood with one or more linear predictors.

    In every method, `y` is the outcome (NaN where unobserved), `data` maps each of `data_keys` to its column,
    `eta` has one array for each of `predictors`, and `parameters` has one array for each
    `FamilyParameter`. All these arrays broadcast together.
    """

    name: str
    link: LinkName
    support: Literal["count", "binary", "ordered", "nominal", "continuous"]
    # The keys of [[outcome]] whose value is a column name or a constant, and the subset that is required.
    data_keys: tuple[str, ...] = ()
    required_keys: tuple[str, ...] = ()
    # The keys of [[outcome]] that `apply_settings` reads. They do not refer to data.
    setting_keys: tuple[str, ...] = ()
    other_predictors: tuple[FamilyPredictor, ...] = ()  # those after the first
    # Whether a sum of counts is in the same family, as totals and enrolment constraints require.
    is_additive: bool = False
    # Whether the likelihood is Gaussian in the predictor, so that its Gaussian site is exact.
    is_conjugate: bool = False
    # Whether y is the first predictor plus a Gaussian residual, before any censoring or truncation.
    has_gaussian_residual: bool = False
    kernel: CompiledFunction
    # The kernel for censored or truncated observations; None if the family supports neither.
    bounded_kernel: CompiledFunction | None = None
    # Whether the first predictor is the log of a mean. A log-normal's is the mean of a log.
    has_log_mean: bool = False
    has_finite_variance: bool = True  # at all parameter values
    # Whether a separate predictor models zeros, and whether it models all of them.
    has_zero_part: bool = False
    is_hurdle: bool = False
    # The kernels in which the first parameter, an sd, a scale or a shape, has a linear predictor.
    dispersion_kernels: KernelPair | None = None
    dispersion_site_precision: float = 0.5  # one observation's information about the log of that parameter
    # How the untruncated mean depends on that parameter. An "unbounded" mean grows faster than any power of it.
    dispersion_effect: Literal["none", "bounded", "unbounded"] = "none"

    @property
    def predictors(self) -> tuple[FamilyPredictor, ...]:
        return FamilyPredictor(MEAN_PREDICTOR_NAME, self.link, uses_main_formula=True), *self.other_predictors

    @property
    def predictor_names(self) -> tuple[str, ...]:
        return tuple(predictor.name for predictor in self.predictors)

    @property
    def unwrapped(self) -> Family:
        """The family without censoring, truncation or a dispersion formula."""
        return self

    @property
    def point_masses(self) -> tuple[float, ...]:
        """The values of a continuous outcome that have a positive probability."""
        return ()

    @property
    def has_probability_link(self) -> bool:
        """Whether the inverse link of the first predictor is the probability of an event or of categories."""
        return self.link not in ("identity", "log") and self.support != "continuous"

    def is_thresholded(self, predictor_index: int, data: DataColumns) -> bool:
        """Return whether the predictor's information in a row is one thresholded latent variable."""
        if predictor_index:
            return self.predictors[predictor_index].link == "logit"
        return self.has_probability_link and not np.any(data.get("trials", 1) > 1)

    def count_mean_predictors(self, data: DataColumns) -> int:
        """Return the number of leading predictors on which `mean` depends."""
        return len(self.predictors)

    def find_unbounded_predictor(self, data: DataColumns) -> int | None:
        """Return the index of a predictor over whose Gaussian effects the expectation of `mean` is infinite."""
        return None

    def apply_settings(self, settings: Mapping[str, Any]) -> Family:
        """Return the family configured by an outcome's `setting_keys`. Raise ValueError if one is invalid."""
        return self

    def find_violations(self, y: FloatArray, data: DataColumns) -> SupportViolations:
        """For each constraint on the data, yield the mask of invalid rows, the key ("" for `y`) and a message."""
        yield from ()

    def list_parameters(self, y: FloatArray, data: DataColumns) -> tuple[FamilyParameter, ...]:
        return ()

    def get_residual_sd_index(self, data: DataColumns) -> int | None:
        """Return the index in `list_parameters` of the sd s for which y = eta + s * (a standard normal residual).

        Return None if the family has no such parameter, or if the sd is known or has its own formula.
        """
        return None

    @abstractmethod
    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        """Return a location and a scale of the first predictor, from which the default priors are derived."""

    def estimate_predictor_location_and_scale(
        self, predictor_index: int, y: FloatArray, data: DataColumns
    ) -> tuple[float, float]:
        """Return the location and the scale of any predictor."""
        return (0.0, 1.0) if predictor_index else self.estimate_location_and_scale(y, data)

    @abstractmethod
    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        """For each predictor, return the precision and the mean of each observation's Gaussian site."""

    def compute_site_scale(self, parameters: Sequence[Any]) -> Any:
        """Return the factor, such as 1 / sd^2, that multiplies the site precisions of the first predictor."""
        return 1.0

    def build_kernel_data(self, y: FloatArray, data: DataColumns) -> Sequence[FloatArray]:
        """Return the data columns that `kernel` reads for each observation."""
        return [y]

    def compute_log_constant(self, y: FloatArray, data: DataColumns) -> FloatArray:
        """Return the term of each log density that depends on no parameter, which `kernel` omits."""
        return np.zeros_like(y)

    def log_density(
        self, y: FloatArray, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        """Return the normalised, unweighted log density of each observation, or NaN where `y` is NaN."""
        unnormalized = evaluate_kernel(
            self.kernel, self.build_kernel_data(y, data), eta, parameters
        ).log_density
        return np.where(np.isnan(y), np.nan, unnormalized + self.compute_log_constant(y, data))

    @abstractmethod
    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        """Return E[Y | eta] of the truncated, uncensored outcome."""

    @abstractmethod
    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        """Draw one truncated, uncensored outcome for each element of the predictors."""

    def is_censored(self, y: FloatArray, data: DataColumns) -> BoolArray:
        """Return the mask of rows in which `y` is only a bound on the true value."""
        return np.zeros(np.shape(y), bool)

    def apply_censoring(self, y: FloatArray, data: DataColumns) -> FloatArray:
        """Return `y` clipped to the censoring limits, as a data set would record it."""
        return y

    def get_support_interval(self, data: DataColumns) -> tuple[float, FloatArray | float]:
        """Return the interval (lower, upper] that contains the support."""
        return -1.0 if self.support == "count" else -np.inf, np.inf

    def build_interval_data(self, interval: Interval, data: DataColumns) -> list[FloatArray]:
        """Return the bounds of `interval` on the kernel's scale. A bound outside the support becomes infinite."""
        support_lower, support_upper = self.get_support_interval(data)
        with np.errstate(divide="ignore", invalid="ignore"):
            lower, upper = (self.build_kernel_data(bound, data)[0] for bound in interval)
        return [
            np.where(interval[0] <= support_lower, -np.inf, lower),
            np.where(interval[1] >= support_upper, np.inf, upper),
        ]

    def compute_log_interval_probability(
        self, interval: Interval, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> KernelResult:
        """Return log P(lower < Y <= upper) and its gradients, as the likelihood of a censored observation."""
        assert self.bounded_kernel
        ones, no_truncation = np.ones(()), (np.array(-np.inf), np.array(np.inf))
        columns = [
            ones,
            self.build_kernel_data(ones, data)[-1],
            ones,
            *self.build_interval_data(interval, data),
            *no_truncation,
        ]
        return evaluate_kernel(self.bounded_kernel, columns, eta, parameters)

    def compute_truncated_mean(
        self, interval: Interval, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        """Return E[Y | Y in interval].

        This default requires the score, d log p(y) / d eta, to be proportional to y - mean. The gradient of the
        interval's log probability is the conditional expectation of the score, which then gives that of Y.
        """
        mean = self.mean(eta, parameters, data)
        step = 1 + np.abs(mean)
        score = evaluate_kernel(
            self.kernel, self.build_kernel_data(mean + step, data), eta, parameters
        ).predictor_gradients[0]
        return (
            mean
            + step
            / score
            * self.compute_log_interval_probability(interval, eta, parameters, data).predictor_gradients[0]
        )


class FamilyWrapper(Family):
    """The base class of a modified family. It has the traits of `inner`."""

    def __init__(self, inner: Family) -> None:
        self.inner = inner
        for trait in _INHERITED_TRAITS:
            setattr(self, trait, getattr(inner, trait))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.inner,)

    @property
    def unwrapped(self) -> Family:
        return self.inner.unwrapped

    @property
    def point_masses(self) -> tuple[float, ...]:
        return self.inner.point_masses


_INHERITED_TRAITS = (
    "name",
    "link",
    "support",
    "data_keys",
    "other_predictors",
    "has_gaussian_residual",
    "has_log_mean",
    "has_finite_variance",
    "has_zero_part",
    "is_hurdle",
)


def get_weights(y: FloatArray, data: DataColumns) -> FloatArray:
    """Return the factor of each observation's log likelihood."""
    return data[WEIGHTS_KEY] if WEIGHTS_KEY in data else np.ones_like(y)


def drop_missing(y: FloatArray) -> FloatArray:
    return y[~np.isnan(y)]
