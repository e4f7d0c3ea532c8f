"""The links of a probability p = F(eta): logit, probit and complementary log-log.

Kernels convert eta to the log odds of p, so that one logistic formula serves every link.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from longwise.arrays import FloatArray
from longwise.compiled.cache import inlined
from longwise.compiled.elementary import exp, maximum
from longwise.compiled.simd import SimdVector, select_less, splat
from longwise.compiled.special import absolute, compute_log1mexp, compute_normal_log_tail
from longwise.families.base import LinkName

# Maps eta to the log odds and their derivative.
LogOddsFunction = Callable[[SimdVector], tuple[SimdVector, SimdVector]]
# Beyond this magnitude of eta, log p is eta or 0 to rounding error under the complementary log-log link,
# so the log odds are extrapolated linearly.
_MAX_CLOGLOG_ETA = 40.0


@inlined
def compute_probit_log_odds(eta: SimdVector) -> tuple[SimdVector, SimdVector]:
    log_tail, tail_derivative = compute_normal_log_tail(absolute(eta))
    log_complement, complement_derivative = compute_log1mexp(log_tail)
    sign = select_less(eta, 0.0, -1.0, 1.0)
    return sign * (log_complement - log_tail), (complement_derivative - 1.0) * tail_derivative


@inlined
def compute_cloglog_log_odds(eta: SimdVector) -> tuple[SimdVector, SimdVector]:
    clamped_eta = maximum(-maximum(-eta, splat(-_MAX_CLOGLOG_ETA)), splat(-_MAX_CLOGLOG_ETA))
    rate = exp(clamped_eta)
    log_p = compute_log1mexp(-rate)[0]
    derivative = exp(clamped_eta - log_p)
    return log_p + rate + derivative * (eta - clamped_eta), derivative


class ProbabilityLink(NamedTuple):
    """F is the distribution function of a latent residual."""

    cdf: Callable[[FloatArray], FloatArray]
    survival: Callable[[FloatArray], FloatArray]  # 1 - F
    quantile: Callable[[FloatArray], FloatArray]
    variance: float
    variance_text: str
    distribution_name: str


PROBABILITY_LINKS: dict[str, ProbabilityLink] = {
    "logit": ProbabilityLink(expit, lambda x: expit(-x), logit, math.pi**2 / 3, "π²/3", "logistic"),
    "probit": ProbabilityLink(ndtr, lambda x: ndtr(-x), ndtri, 1.0, "1", "normal"),
    "cloglog": ProbabilityLink(
        lambda x: -np.expm1(-np.exp(-np.maximum(-x, -_MAX_CLOGLOG_ETA))),
        lambda x: np.exp(-np.exp(-np.maximum(-x, -_MAX_CLOGLOG_ETA))),
        lambda p: np.log(-np.log1p(-p)),
        math.pi**2 / 6,
        "π²/6",
        "extreme-value",
    ),
}


def read_link(settings: Mapping[str, Any]) -> LinkName:
    link = settings.get("link", "logit")
    if not isinstance(link, str) or link not in PROBABILITY_LINKS:
        raise ValueError(f"link must be one of {', '.join(map('"{}"'.format, PROBABILITY_LINKS))}")
    return link  # type: ignore[return-value]


def convert_logistic_site(
    link: LinkName, site_precision: FloatArray, site_mean: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Convert a Gaussian site of the log odds to one of eta, by matching the latent residuals' medians and sds."""
    sd_ratio = math.sqrt(PROBABILITY_LINKS[link].variance / PROBABILITY_LINKS["logit"].variance)
    return site_precision / sd_ratio**2, site_mean * sd_ratio + PROBABILITY_LINKS[link].quantile(
        np.array(0.5)
    )
