"""The binomial and Bernoulli families: y ~ Binomial(trials, F(eta)), where F is the inverse link."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import betaln, expit

from longwise.arrays import FloatArray
from longwise.compiled.cache import inlined
from longwise.compiled.elementary import log, maximum
from longwise.compiled.simd import SimdVector, splat
from longwise.compiled.special import compute_beta_log_tail, compute_logistic
from longwise.families.base import (
    ArraySequence,
    DataColumns,
    Family,
    GaussianSites,
    LinkName,
    SupportViolations,
)
from longwise.families.kernels import KernelSource
from longwise.families.links import (
    PROBABILITY_LINKS,
    LogOddsFunction,
    compute_cloglog_log_odds,
    compute_probit_log_odds,
    convert_logistic_site,
    read_link,
)
from longwise.families.terms import LikelihoodArguments, LikelihoodTerm, make_term

_MAX_TAIL_LOG_ODDS = 60.0


@inlined
def _compute_log_density(y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    p, q, log_p, log_q = compute_logistic(arguments.eta)
    failures = arguments.auxiliary_data - y
    return make_term(y * log_p + failures * log_q, y * q - failures * p, 0.0, 0.0)


@inlined
def _compute_log_tail(y: SimdVector, arguments: LikelihoodArguments) -> tuple[SimdVector, LikelihoodTerm]:
    a, b = y + 1.0, arguments.auxiliary_data - y
    side, log_tail, gradient, _ = compute_beta_log_tail(a, b, arguments.eta - log(a / b), 0.0, 0.0)
    return -side, make_term(log_tail, gradient, 0.0, 0.0)


@inlined
def _replace_eta(arguments: LikelihoodArguments, eta: SimdVector) -> LikelihoodArguments:
    return LikelihoodArguments(
        eta,
        arguments.zero_eta,
        arguments.first_parameter,
        arguments.second_parameter,
        arguments.auxiliary_data,
    )


@inlined
def _compute_linked_log_density(
    log_odds_function: LogOddsFunction, y: SimdVector, arguments: LikelihoodArguments
) -> LikelihoodTerm:
    log_odds, derivative = log_odds_function(arguments.eta)
    term = _compute_log_density(y, _replace_eta(arguments, log_odds))
    return make_term(term.value, term.eta * derivative, 0.0, 0.0)


@inlined
def _compute_linked_log_tail(
    log_odds_function: LogOddsFunction, y: SimdVector, arguments: LikelihoodArguments
) -> tuple[SimdVector, LikelihoodTerm]:
    """Beyond `_MAX_TAIL_LOG_ODDS` the log tail is linear in the log odds, and its formula would underflow."""
    log_odds, derivative = log_odds_function(arguments.eta)
    clamped = maximum(-maximum(-log_odds, splat(-_MAX_TAIL_LOG_ODDS)), splat(-_MAX_TAIL_LOG_ODDS))
    side, term = _compute_log_tail(y, _replace_eta(arguments, clamped))
    return side, make_term(term.value + term.eta * (log_odds - clamped), term.eta * derivative, 0.0, 0.0)


@inlined
def _compute_probit_log_density(y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    return _compute_linked_log_density(compute_probit_log_odds, y, arguments)


@inlined
def _compute_probit_log_tail(
    y: SimdVector, arguments: LikelihoodArguments
) -> tuple[SimdVector, LikelihoodTerm]:
    return _compute_linked_log_tail(compute_probit_log_odds, y, arguments)


@inlined
def _compute_cloglog_log_density(y: SimdVector, arguments: LikelihoodArguments) -> LikelihoodTerm:
    return _compute_linked_log_density(compute_cloglog_log_odds, y, arguments)


@inlined
def _compute_cloglog_log_tail(
    y: SimdVector, arguments: LikelihoodArguments
) -> tuple[SimdVector, LikelihoodTerm]:
    return _compute_linked_log_tail(compute_cloglog_log_odds, y, arguments)


_KERNELS_BY_LINK = {
    "logit": KernelSource(_compute_log_density, _compute_log_tail, column_count=2).build_kernels(),
    "probit": KernelSource(
        _compute_probit_log_density, _compute_probit_log_tail, column_count=2
    ).build_kernels(),
    "cloglog": KernelSource(
        _compute_cloglog_log_density, _compute_cloglog_log_tail, column_count=2
    ).build_kernels(),
}


def _get_trials(y: FloatArray, data: DataColumns) -> FloatArray:
    return data.get("trials", np.ones_like(y))


def compute_logistic_site(successes: FloatArray, trials: FloatArray | float) -> tuple[FloatArray, FloatArray]:
    """Return the site precision and mean from one Newton step at the proportion (successes + 0.5) / (trials + 1)."""
    p = (successes + 0.5) / (trials + 1)
    site_precision = trials * p * (1 - p)
    return site_precision, np.log(p / (1 - p)) + (successes - trials * p) / np.maximum(site_precision, 1e-9)


class _BinaryTrialsFamily(Family):
    setting_keys: tuple[str, ...] = ("link",)

    def __init__(self, link: LinkName = "logit") -> None:
        self.link, self.kernel = link, _KERNELS_BY_LINK[link].unbounded

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.link,)

    def apply_settings(self, settings: Mapping[str, Any]) -> Family:
        return type(self)(read_link(settings))

    def estimate_location_and_scale(self, y: FloatArray, data: DataColumns) -> tuple[float, float]:
        log_odds = np.log((np.nansum(y) + 0.5) / (np.nansum(_get_trials(y, data) - y) + 0.5))
        return float(
            log_odds if self.link == "logit" else PROBABILITY_LINKS[self.link].quantile(expit(log_odds))
        ), 1.0

    def initialize_sites(self, y: FloatArray, data: DataColumns) -> GaussianSites:
        return [convert_logistic_site(self.link, *compute_logistic_site(y, _get_trials(y, data)))]

    def build_kernel_data(self, y: FloatArray, data: DataColumns) -> ArraySequence:
        return [y, _get_trials(y, data)]

    def mean(self, eta: ArraySequence, parameters: ArraySequence, data: DataColumns) -> FloatArray:
        return data.get("trials", 1.0) * PROBABILITY_LINKS[self.link].cdf(eta[0])

    def draw_samples(
        self, rng: np.random.Generator, eta: ArraySequence, parameters: ArraySequence, data: DataColumns
    ) -> FloatArray:
        probability = PROBABILITY_LINKS[self.link].cdf(eta[0])
        return np.asarray(rng.binomial(np.asarray(data.get("trials", 1), np.int64), probability), float)


class BernoulliFamily(_BinaryTrialsFamily):
    name = "bernoulli"
    support = "binary"

    def find_violations(self, y: FloatArray, data: DataColumns) -> SupportViolations:
        yield (y != 0) & (y != 1) & ~np.isnan(y), "", "a value must be 0 or 1 (or no or yes, FALSE or TRUE)"


class BinomialFamily(_BinaryTrialsFamily):
    name = "binomial"
    support = "count"
    data_keys = required_keys = ("trials",)

    def __init__(self, link: LinkName = "logit") -> None:
        super().__init__(link)
        self.bounded_kernel = _KERNELS_BY_LINK[link].bounded

    def find_violations(self, y: FloatArray, data: DataColumns) -> SupportViolations:
        trials = data["trials"]
        is_invalid = (trials < 0) | (trials > np.floor(trials)) | (trials > 2**53)
        yield is_invalid, "trials", "the number of trials must be a whole number, 0 or more"
        yield (y < 0) | (y % 1 > 0), "", "the number of successes must be a whole number, 0 or more"
        yield y > trials, "", "there cannot be more successes than trials"

    def get_support_interval(self, data: DataColumns) -> tuple[float, FloatArray | float]:
        return -1.0, data["trials"]

    def compute_log_constant(self, y: FloatArray, data: DataColumns) -> FloatArray:
        return -np.log1p(data["trials"]) - betaln(y + 1, data["trials"] - y + 1)
