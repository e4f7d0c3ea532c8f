"""The imputation model's posterior, which excludes the values observed after some intercurrent events."""

import warnings
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from longwise.arrays import BoolArray
from longwise.errors import ConvergenceWarning, ModelError
from longwise.inference.run import sample_posterior
from longwise.model.structure import Response
from longwise.posterior.result import Posterior

# The last refit of each posterior, with the bytes of its `is_excluded`.
_REFITS: WeakKeyDictionary[Posterior, tuple[bytes, Posterior]] = WeakKeyDictionary()


def fit_imputation_model(posterior: Posterior, is_excluded: BoolArray) -> Posterior:
    """Return `posterior`, refitted with its priors and settings if the main rows in `is_excluded` have values."""
    design, prepared_model = posterior.design, posterior.prepared_model
    if not any(
        _find_observed(response)[is_excluded[response.records]].any() for response in design.responses
    ):
        return posterior
    key, refit = _REFITS.get(posterior, (b"", posterior))
    if key != is_excluded.tobytes():
        responses = tuple(
            replace(response, y=np.where(is_excluded[response.records], np.nan, response.y))
            for response in design.responses
        )
        design = replace(design, responses=responses)
        samples = sample_posterior(design, prepared_model.priors, posterior.samples.settings)
        refit = Posterior(replace(prepared_model, design=design), samples, posterior.versions)
        _REFITS[posterior] = is_excluded.tobytes(), refit
    if not refit.converged:
        message = f"The imputation model, without the values after intercurrent events: {refit.verdict}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return refit


def _find_observed(response: Response) -> BoolArray:
    return ~np.isnan(response.y)


def check_remaining_values(response: Response, is_excluded: BoolArray, location: str) -> None:
    """Raise an error if, without the main rows in `is_excluded`, only the prior would determine some mean."""
    is_observed = _find_observed(response)
    is_retained = is_observed & ~is_excluded[response.records]
    for predictor in response.predictors if (is_retained != is_observed).any() else ():
        matrix = predictor.matrix / np.maximum(np.linalg.norm(predictor.matrix, axis=0), np.finfo(float).tiny)
        if np.linalg.matrix_rank(matrix[is_retained]) < np.linalg.matrix_rank(matrix[is_observed]):
            raise ModelError(
                f"{location}: events: without the values after these events, some coefficients of "
                f"{response.name} have no data, as when every subject of an arm has an event before one visit."
            )
