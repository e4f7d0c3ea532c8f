"""The missing values of `mi()` covariates as coordinates on the tape, whose terms the kernel adds like crossed effects.

A covariate's own likelihood is a location family, so p(x | eta) = p(c | eta - (x - c)) for its placeholder c. The
kernel therefore reads c as the outcome, and the tape subtracts x - c from the predictor.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.compiled.tape import TracedVector
from longwise.design import Design
from longwise.inference.density.coordinates import CoordinateAllocator
from longwise.model.imputed import list_placeholders, make_unsupported_error
from longwise.model.structure import Response

# The weight, in draws, of the median over all missing values in the adaptation of each one's scale.
_SHRINKAGE_DRAW_COUNT = 6
_MAX_STEP_IN_SDS = 3.0  # the largest update of a location, in sds of the covariate


class PredictorShift(NamedTuple):
    """The sum of one predictor's imputed terms, on the observations where it is not 0."""

    values: TracedVector
    element_index: IntArray  # (observations,): the index in `values`, or -1


def substitute_placeholders(design: Design) -> Design:
    """Return `design` with each imputed value's placeholder as the outcome of its own response."""
    covariates = {covariate.name: covariate for covariate in design.imputed_covariates}

    def fill_outcomes(response: Response) -> Response:
        if not (covariate := covariates.get(response.name)):
            return response
        return replace(response, y=np.where(np.isnan(response.y), covariate.mean, response.y))

    return replace(design, responses=tuple(map(fill_outcomes, design.responses))) if covariates else design


def remove_imputed_terms(design: Design, feature: str) -> Design:
    """Return `design` as an ordinary model. Raise if one of its observations has an imputed covariate."""
    if not design.imputed_covariates:
        return design
    predictors = (predictor for response in design.responses for predictor in response.predictors)
    if any(term.is_nonzero.any() for predictor in predictors for term in predictor.imputed_terms):
        raise make_unsupported_error(feature)
    responses = tuple(
        replace(response, predictors=tuple(replace(p, imputed_terms=()) for p in response.predictors))
        for response in design.responses
    )
    for original, response in zip(design.responses, responses, strict=True):
        vars(response)["parameters"] = original.parameters  # the cached property of the fitted data
    return replace(design, responses=responses, imputed_covariates=())


class ImputedCoordinates:
    """Traces x = location + scale * u. Warm-up adapts location and scale, so that u is nearly standard normal."""

    def __init__(self, design: Design, coordinates: CoordinateAllocator, coefficients: TracedVector) -> None:
        covariates, self._tape = design.imputed_covariates, coordinates.tape
        self._sds = np.repeat(
            [covariate.sd for covariate in covariates], [covariate.value_count for covariate in covariates]
        )
        self._latents = coordinates.allocate("imputed", len(self._sds))
        self._location = self._tape.ensure_traced(list_placeholders(covariates))
        self._scale = self._tape.ensure_traced(self._sds)
        # The sums of 1, u, u^2, g and g^2 for the gradient g. They are on the tape, which a checkpoint stores.
        self._sums = self._tape.allocate_vector(5 * len(self._sds))
        self.values: TracedVector = self._location + self._scale * self._latents
        coordinates.add_log_prior(np.log(self._scale))
        self.shifts: dict[tuple[int, int], PredictorShift] = {}  # by response index and predictor index
        for response_index, response in enumerate(design.responses):
            for predictor_index in range(len(response.predictors)):
                if terms := list(self._trace_terms(design, response, predictor_index, coefficients)):
                    self.shifts[response_index, predictor_index] = self._sum_terms(terms, len(response.y))

    def _trace_terms(
        self, design: Design, response: Response, predictor_index: int, coefficients: TracedVector
    ) -> Iterator[tuple[IntArray, TracedVector]]:
        """Yield the observation indices and the values of each term of a predictor."""
        for term in response.predictors[predictor_index].imputed_terms:
            rows = np.flatnonzero(term.is_nonzero)
            product: Any = self._tape.record_matrix_product(
                term.matrix[rows], coefficients.take(term.coefficients)
            )
            for indices, placeholders in zip(
                term.value_indices[rows].T, term.placeholders[rows].T, strict=True
            ):
                product = product * (self.values.take(indices) - placeholders)
            yield rows, product
        for covariate in design.imputed_covariates:
            if covariate.name == response.name and covariate.value_count and not predictor_index:
                indices = covariate.value_index[response.records]
                yield np.flatnonzero(indices >= 0), covariate.mean - self.values.take(indices[indices >= 0])

    def _sum_terms(
        self, terms: list[tuple[IntArray, TracedVector]], observation_count: int
    ) -> PredictorShift:
        rows, elements = np.unique(np.concatenate([rows for rows, _ in terms]), return_inverse=True)
        tape_indices = np.concatenate([values.tape_indices for _, values in terms])
        element_index = np.full(observation_count, -1)
        element_index[rows] = np.arange(len(rows))
        return PredictorShift(
            self._tape.record_linear_map(len(rows), elements, tape_indices, np.ones(len(elements))),
            element_index,
        )

    def accumulate_draw(self, tape_values: FloatArray, position: FloatArray, gradient: FloatArray) -> None:
        u, g = position[self._latents.tape_indices], gradient[self._latents.tape_indices]
        if np.isfinite(g).all():
            tape_values[self._sums.tape_indices] += np.concatenate([np.ones_like(u), u, u * u, g, g * g])

    @np.errstate(all="ignore")
    def adapt_transform(self, tape_values: FloatArray) -> None:
        """Fit a normal density to the accumulated draws and gradients, by minimising the Fisher divergence.

        Its variance is sqrt(Var(u) / Var(g)), and its mean is E[u] + variance * E[g].
        """
        sums = tape_values[self._sums.tape_indices].reshape(5, -1)
        tape_values[self._sums.tape_indices] = 0
        draw_count, (u, u_squared, g, g_squared) = sums[0, 0], sums[1:] / sums[0]
        scale = tape_values[self._scale.tape_indices]
        variance = np.sqrt((u_squared - u * u) / (g_squared - g * g))
        log_ratio = np.log(np.sqrt(variance) * scale / self._sds)
        if not np.isfinite(log_ratio).all():
            return
        weight = draw_count / (draw_count + _SHRINKAGE_DRAW_COUNT)
        log_ratio = np.minimum(weight * log_ratio + (1 - weight) * np.median(log_ratio), 0)
        max_step = _MAX_STEP_IN_SDS * self._sds
        tape_values[self._location.tape_indices] += np.clip(scale * (u + variance * g), -max_step, max_step)
        tape_values[self._scale.tape_indices] = self._sds * np.exp(log_ratio)
