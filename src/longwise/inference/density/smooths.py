"""The weights of a penalised smooth on the tape, with a parameterisation between centred and non-centred.

Given their sd, weight j has the prior N(0, sd^2) and an approximate Fisher information d_j. Its coordinate is the
weight over its approximate posterior sd, sd / sqrt(1 + sd^2 d_j). That is centred where the data dominate and
non-centred where the prior does, so there is no funnel in either case.
"""

from typing import Any

import numpy as np

from longwise.compiled.tape import TracedVector
from longwise.inference.density.coordinates import CoordinateAllocator
from longwise.priors.structure import SmoothPrior


def trace_smooth(coordinates: CoordinateAllocator, prior: SmoothPrior) -> tuple[Any, TracedVector]:
    """Return the sd and the weights over `prior.scale`, and add their log prior and log Jacobian."""
    sd = coordinates.trace_positive("smooth_sd", prior.sd, prior.scale)
    whitened = coordinates.allocate("smooth_weight", len(prior.coefficients))
    shrinkage = 1 / np.sqrt(1 + coordinates.tape.ensure_traced(prior.information) * (sd * sd))
    standardized = whitened * shrinkage
    coordinates.add_log_prior(np.log(shrinkage) - 0.5 * standardized * standardized)
    return sd, coordinates.tape.ensure_traced(standardized * (sd / prior.scale))
