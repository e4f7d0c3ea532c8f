"""The resolved priors of a model: defaults are applied, and each prior refers to its parameters by index."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.priors.distributions import LKJ, Distribution, Fixed, InverseWishart, MultivariateNormal
from longwise.priors.rules import DEFAULT_PRIOR_RULES, PriorRules


@dataclass(frozen=True)
class ScalarPrior:
    """A density on `parameter ** power`: for an sd, power 2 is the variance and -2 the precision."""

    distribution: Distribution | Fixed
    power: Literal[1, 2, -2] = 1


@dataclass(frozen=True, eq=False)
class CoefficientPrior:
    """A scalar distribution applies to each of the coefficients. `is_standardized` is false for a `Fixed` one."""

    indices: IntArray
    distribution: Distribution | MultivariateNormal | Fixed
    is_standardized: bool  # whether the density is on the standardised coefficients or the original ones


@dataclass(frozen=True, eq=False)
class SmoothPrior:
    """A smooth's weights are independent N(0, sd^2). The last two fields only choose the sampler's coordinates."""

    coefficients: IntArray
    sd: ScalarPrior
    scale: float  # a plausible sd, and the weights' diagonal entries in `Priors.basis`
    information: FloatArray  # each weight's approximate Fisher information


@dataclass(frozen=True, eq=False)
class BlockPrior:
    """The prior of one block of correlated effects: either `matrix`, or `sds` with `correlation`.

    For a latent process, `matrix` and `correlation` describe its innovation, and `sds` are stationary. With
    cross-lags, `sds` describe the innovation too.
    """

    effects: tuple[int, ...]
    basis: FloatArray  # original effects = basis @ standardised effects
    matrix: InverseWishart | Fixed | None = None  # on the covariance of the original effects
    sds: tuple[ScalarPrior, ...] = ()
    correlation: LKJ | Fixed | None = None  # None for one effect
    # Whether `sds` and `correlation` describe the standardised effects. If not, `basis` is diagonal.
    is_standardized: bool = False


@dataclass(frozen=True, eq=False)
class CovariancePrior:
    blocks: tuple[BlockPrior, ...]
    transition: tuple[Distribution | Fixed, ...] = ()  # one for each of `Group.list_transition_elements()`

    def compute_scales(self) -> FloatArray:
        """Return each effect's sd if the standardised effects are independent with unit variance."""
        scales = np.empty(sum(len(block.effects) for block in self.blocks))
        for block in self.blocks:
            scales[list(block.effects)] = np.linalg.norm(block.basis, axis=1)
        return scales


@dataclass(frozen=True, eq=False)
class StructuredResidualPrior:
    """The prior of each stratum of a residual structure: either `matrix`, or `sds` and `correlations`."""

    scale: float  # of the outcome
    matrix: BlockPrior | None = None
    sds: tuple[ScalarPrior, ...] = ()
    correlations: tuple[Distribution | Fixed, ...] = ()  # see `CovarianceStructure.convert_from_prior_scale`


@dataclass(frozen=True)
class PriorNote:
    """One row of the table of priors that is displayed with a result."""

    key: str
    applies_to: str
    distribution: str
    default: bool


@dataclass(frozen=True, eq=False)
class Separation:
    """A direction in which the likelihood has no maximum.

    Each vector has the coefficients, followed by the family parameters of each response.
    """

    # A generic direction in which the likelihood never decreases. It is nonzero for exactly the parameters that
    # only the prior bounds, and a unit step moves a separated row's predictor by about 1 or more.
    direction: FloatArray
    margin: FloatArray  # a linear function: how extreme the separated rows are, in steps of `direction`
    warnings: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Priors:
    # original coefficients = shift + basis @ standardised coefficients. The standardised coefficients are those
    # of centred and scaled covariates and outcome, so their location is about 0 and their scale about 1.
    # A fixed coefficient's row and column of `basis` are 0, and its value is in `shift`.
    # The row of a coefficient whose prior has a bound is diagonal.
    shift: FloatArray
    basis: FloatArray
    coefficients: tuple[CoefficientPrior, ...]  # every coefficient outside `smooths` is in exactly one
    groups: dict[str, CovariancePrior]
    # Indexed by response and family parameter; None where `residuals` or `structured_residuals` covers it.
    family_parameters: tuple[tuple[ScalarPrior | None, ...], ...]
    residuals: tuple[BlockPrior, ...]  # one for each set of `Design.correlated_residuals`
    notes: tuple[PriorNote, ...]
    warnings: tuple[str, ...] = ()  # about results that the prior determines, rather than the data
    separation: Separation | None = None
    rules: PriorRules = DEFAULT_PRIOR_RULES  # a refit passes these to `resolve_priors`
    structured_residuals: dict[int, StructuredResidualPrior] = field(
        default_factory=dict
    )  # by response index
    smooths: tuple[SmoothPrior, ...] = ()
