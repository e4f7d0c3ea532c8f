"""Estimands derived from a posterior: marginal means, contrasts, covariances, subject effects and imputations."""

from longwise.posterior.estimands.imputation import build_imputations
from longwise.posterior.estimands.requests import (
    compute_baseline,
    compute_covariance,
    compute_hazard_ratios,
    compute_quantity,
    compute_requested_results,
    compute_survival,
    prepare_cross_lag_results,
    validate_requests,
)
from longwise.posterior.estimands.results import DerivedResult, PlotSpec
from longwise.posterior.estimands.subjects import summarize_curves, summarize_effects

__all__ = [
    "DerivedResult",
    "PlotSpec",
    "build_imputations",
    "compute_baseline",
    "compute_covariance",
    "compute_hazard_ratios",
    "compute_quantity",
    "compute_requested_results",
    "compute_survival",
    "prepare_cross_lag_results",
    "summarize_curves",
    "summarize_effects",
    "validate_requests",
]
