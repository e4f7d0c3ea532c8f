"""Quantiles of the sds and correlations that a covariance prior implies, estimated by simulation."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.errors import ModelError
from longwise.priors.matrices import LKJ, InverseWishart, split_covariance
from longwise.priors.scalars import Distribution, truncate_distribution
from longwise.priors.wishart import Wishart

PRIOR_DRAW_COUNT = 20_000
QUANTILES = {"lower": 0.025, "lower_quartile": 0.25, "median": 0.5, "upper_quartile": 0.75, "upper": 0.975}
_LABEL_COLUMNS = ["kind", "effect", "effect2"]


def summarize_wishart_prior(
    prior: Wishart | InverseWishart,
    names: Sequence[str] | None = None,
    draw_count: int = PRIOR_DRAW_COUNT,
    seed: int = 0,
) -> pd.DataFrame:
    """Return quantiles of each sd and correlation under a prior on a precision or a covariance matrix."""
    covariance_prior = prior.to_inverse_wishart() if isinstance(prior, Wishart) else prior
    dimension = len(covariance_prior.scale)
    if names is not None and len(names) != dimension:
        raise ModelError(f"The prior's matrix has {dimension} rows, but {len(names)} names were given.")
    sd, correlation = split_covariance(
        covariance_prior.draw_samples(np.random.default_rng(seed), (draw_count,))
    )
    labels = names or [str(index + 1) for index in range(dimension)]
    rows = [("sd", label, "") for label in labels]
    rows += [("correlation", *pair) for pair in combinations(labels, 2)]
    samples = np.hstack([sd, correlation[:, *np.triu_indices(dimension, 1)]])
    return build_quantile_table(pd.DataFrame(rows, columns=_LABEL_COLUMNS), samples)


def summarize_lkj_prior(
    prior: LKJ, names: Sequence[str], draw_count: int = PRIOR_DRAW_COUNT, seed: int = 0
) -> pd.DataFrame:
    """Return quantiles of each correlation. All have the same marginal distribution, so only one is sampled."""
    samples = prior.draw_samples(np.random.default_rng(seed), len(names), (draw_count,))[:, 0, 1:2]
    pairs = pd.DataFrame([("correlation", *pair) for pair in combinations(names, 2)], columns=_LABEL_COLUMNS)
    return build_quantile_table(pairs, np.broadcast_to(samples, (draw_count, len(pairs))))


def summarize_scalar_prior(
    prior: Distribution, power: int, names: Sequence[str], draw_count: int = PRIOR_DRAW_COUNT, seed: int = 0
) -> pd.DataFrame:
    """Return quantiles of each sd, where `prior` is the distribution of `sd ** power`."""
    truncated_prior = truncate_distribution(prior, 0, np.inf)
    if not (truncated_prior and truncated_prior.is_proper):
        raise ModelError(f"{prior} defines no proper distribution over positive values, so it implies no sd.")
    with np.errstate(divide="ignore"):  # a vague precision can underflow to 0
        samples = truncated_prior.draw_samples(np.random.default_rng(seed), (draw_count, 1)) ** (1 / power)
    labels = pd.DataFrame([("sd", name, "") for name in names], columns=_LABEL_COLUMNS)
    return build_quantile_table(labels, np.broadcast_to(samples, (draw_count, len(names))))


def build_quantile_table(labels: pd.DataFrame, draws: FloatArray) -> pd.DataFrame:
    """`labels` has a row for each column of `draws`. Means are omitted, since a vague prior may have none."""
    quantiles = np.quantile(draws, list(QUANTILES.values()), axis=0, method="nearest")
    return labels.assign(**dict(zip(QUANTILES, quantiles, strict=True)))
