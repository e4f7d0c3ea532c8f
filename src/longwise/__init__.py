"""Bayesian multilevel, multivariate longitudinal models.

>>> fit = longwise.fit("y ~ time + (1 + time | id)", data)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from longwise.errors import ConvergenceWarning, DataError, LimitError, LongwiseError, ModelError, StoreError

if TYPE_CHECKING:
    from longwise.api.evaluation import compare as compare
    from longwise.api.evaluation import prior_checks as prior_checks
    from longwise.api.fit import Fit as Fit
    from longwise.api.fit import load as load
    from longwise.api.fitting import fit as fit
    from longwise.api.studies import appendix_a as appendix_a
    from longwise.api.studies import calibrate as calibrate
    from longwise.api.studies import power as power
    from longwise.api.summaries import check as check
    from longwise.api.summaries import prior as prior
    from longwise.examples.visits import simulate_example_data as simulate_example_data
    from longwise.priors.wishart import Wishart as Wishart
    from longwise.simulation import simulate as simulate

# Public names are imported on first access, to keep the command's start-up time low.
_MODULE_BY_NAME = {
    "Fit": "api.fit",
    "Wishart": "priors.wishart",
    "appendix_a": "api.studies",
    "calibrate": "api.studies",
    "check": "api.summaries",
    "compare": "api.evaluation",
    "fit": "api.fitting",
    "load": "api.fit",
    "power": "api.studies",
    "prior": "api.summaries",
    "prior_checks": "api.evaluation",
    "simulate": "simulation",
    "simulate_example_data": "examples.visits",
}

__all__ = ["ConvergenceWarning", "DataError", "LimitError", "LongwiseError", "ModelError", "StoreError"]
__all__ += list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("longwise")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'longwise' has no attribute '{name}'")
    return getattr(import_module(f"longwise.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
