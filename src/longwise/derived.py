"""Single derived results of a fit, each with its `title`, `caption`, tidy `table` and `wide` table."""

from typing import Any

from longwise.posterior import estimands
from longwise.posterior.estimands import DerivedResult
from longwise.posterior.result import Posterior

__all__ = ["baseline", "covariance", "estimand", "hazard_ratios", "quantity", "survival"]


def quantity(posterior: Posterior, **keys: Any) -> DerivedResult:
    """Estimate means, totals, slopes, expressions of them, or their contrasts.

    Parameters
    ----------
    posterior : Fit
        The fitted model.
    **keys
        The keys of a `[[quantity]]` table, such as `of`, `vary` and `compare`.
    """
    return estimands.compute_quantity(posterior, **keys)


def estimand(posterior: Posterior, **keys: Any) -> DerivedResult:
    """Compare the arms at one visit under an assumption about what follows dropout, by multiple imputation.

    Parameters
    ----------
    posterior : Fit
        The fitted model.
    **keys
        The keys of an `[[estimand]]` table, such as `at`, `strategy` and `delta`.
    """
    from longwise.posterior.estimands.dropout.requests import compute_estimand

    return compute_estimand(posterior, **keys)


def hazard_ratios(posterior: Posterior, **keys: Any) -> DerivedResult:
    """Estimate the hazard ratios of the events' covariates and associations.

    Parameters
    ----------
    posterior : Fit
        The fitted model.
    **keys
        The keys of a `[[hazard_ratio]]` table, such as `of`, `per` and `at`.
    """
    return estimands.compute_hazard_ratios(posterior, **keys)


def survival(posterior: Posterior, **keys: Any) -> DerivedResult:
    """Estimate survival, cumulative incidence, restricted means or counts by arm, and compare the arms.

    Parameters
    ----------
    posterior : Fit
        The fitted model.
    **keys
        The keys of a `[[survival]]` table, such as `measure`, `times` and `by`.
    """
    return estimands.compute_survival(posterior, **keys)


def covariance(posterior: Posterior, **keys: Any) -> DerivedResult:
    """Estimate the outcomes' covariances or correlations on the link scale.

    Parameters
    ----------
    posterior : Fit
        The fitted model.
    **keys
        The keys of a `[[covariance]]` table, such as `correlation`, `component` and `lag`.
    """
    return estimands.compute_covariance(posterior, **keys)


def baseline(posterior: Posterior, **keys: Any) -> DerivedResult:
    """Describe the subjects at baseline, or else at their first visit, by arm.

    Parameters
    ----------
    posterior : Fit
        The fitted model.
    **keys
        The keys of the `[baseline]` table, such as `columns` and `by`. They override the model's.
    """
    return estimands.compute_baseline(posterior, **keys)
