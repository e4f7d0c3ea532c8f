"""Allocates the sampler's unconstrained coordinates, maps them to each parameter's support, and sums the log prior.

These functions run once, to record a tape. A value is a `TracedVector`, or a float if its prior is fixed.
"""

import math
from typing import Any

import numpy as np

from longwise.compiled.tape import Tape, TracedVector, softplus, sum_elements
from longwise.inference.density.mixtures import MixtureTrace
from longwise.inference.density.scale_transform import ScaleTransform
from longwise.priors.distributions import Distribution, Fixed
from longwise.priors.structure import ScalarPrior


class CoordinateAllocator:
    def __init__(self, tape: Tape, capacity: int) -> None:
        self.tape = tape
        self._inputs = tape.allocate_vector(capacity)
        # The kind of each coordinate. The Hessian underestimates the variances within one kind by a similar
        # factor.
        self.kinds: list[str] = []
        self.log_prior: Any = 0.0
        self.scale_transforms: list[ScaleTransform] = []
        self.mixture_trace: MixtureTrace | None = None

    def allocate(self, kind: str, count: int = 1) -> TracedVector:
        self.kinds += [kind] * count
        return self._inputs.get_slice(len(self.kinds) - count, count)

    def allocate_coefficients(self, count: int, has_mixture: bool) -> TracedVector:
        """Allocate `count` coordinates. If `has_mixture`, return their image under the components' affine map."""
        coordinates = self.allocate("coefficient", count)
        if not has_mixture:
            return coordinates
        self.mixture_trace = MixtureTrace(coordinates, len(self.kinds) - count)
        self.add_log_prior(self.mixture_trace.log_jacobian)
        return self.mixture_trace.mapped_coordinates

    def add_log_prior(self, log_density: Any) -> None:
        self.log_prior = self.log_prior + sum_elements(log_density)

    def constrain_interval(
        self, unconstrained: TracedVector, lower: float, upper: float, start: float, scale: float = 1.0
    ) -> TracedVector:
        """Map `unconstrained` to (`lower`, `upper`), and add the log Jacobian to the log prior.

        0 maps to `start`, unless `start` is outside the interval or in the top 5% of a finite one.
        """
        if math.isfinite(lower) and math.isfinite(upper):
            proportion = (start - lower) / (upper - lower)
            log_odds = unconstrained + (
                math.log(proportion / (1 - proportion)) if 0 < proportion < 0.95 else 0.0
            )
            lower_softplus, upper_softplus = softplus(-log_odds), softplus(log_odds)
            self.add_log_prior(-lower_softplus - upper_softplus)
            return lower + (upper - lower) * np.exp(-lower_softplus)
        if math.isfinite(lower) or math.isfinite(upper):
            bound, sign = (lower, 1.0) if math.isfinite(lower) else (upper, -1.0)
            distance = sign * (start - bound)
            self.add_log_prior(unconstrained)
            return bound + sign * (distance if distance > 0 else max(abs(bound), scale)) * np.exp(
                unconstrained
            )
        return start + unconstrained

    def constrain_softplus(self, unconstrained: TracedVector, lower: float, upper: float) -> TracedVector:
        """Map a standardised location to (`lower`, `upper`), and add the log Jacobian to the log prior.

        Unlike `constrain_interval`, the map is the identity far from the bounds, for any width of the interval.
        """
        value = x = unconstrained + min(max(0.0, lower), upper)
        if math.isfinite(lower):
            self.add_log_prior(-(lower_softplus := softplus(lower - x)))
            # The two expressions are equal. The first is accurate far from a distant bound, and the second near
            # the bound.
            value = x + lower_softplus if lower < -10 else lower + softplus(x - lower)
        if math.isfinite(upper):
            self.add_log_prior(-(upper_softplus := softplus(x - upper)))
            value = value - upper_softplus
        return value

    def trace_scalar(self, kind: str, distribution: Distribution | Fixed, lower: float, start: float) -> Any:
        """Return a parameter with the prior `distribution`, bounded below by `lower`."""
        if isinstance(distribution, Fixed):
            return float(distribution.value)
        return self._constrain_with_prior(self.allocate(kind), distribution, lower, start)

    def _constrain_with_prior(
        self, unconstrained: TracedVector, distribution: Distribution, lower: float, start: float
    ) -> TracedVector:
        value = self.constrain_interval(
            unconstrained, max(lower, distribution.lower), distribution.upper, start
        )
        self.add_log_prior(distribution.log_density(value))
        return value

    def trace_positive(self, kind: str, prior: ScalarPrior, start: float) -> Any:
        """Return a scale parameter whose `prior.power`-th power has the prior `prior.distribution`."""
        if isinstance(prior.distribution, Fixed):
            return float(prior.distribution.value) ** (1 / prior.power)
        transform = ScaleTransform(self.allocate(kind), prior.power)
        self.scale_transforms.append(transform)
        self.add_log_prior(transform.log_jacobian)
        value = self._constrain_with_prior(transform.log_value, prior.distribution, 0.0, start**prior.power)
        return value if prior.power == 1 else value ** (1 / prior.power)
