"""The expectation of an outcome's mean, or of a product of means, over the random effects.

A mean that is proportional to exp(eta) is integrated in closed form, by exponential tilting of the other
predictors: E[exp(a) f(b)] = exp(E a + var a / 2) E[f(b + cov(a, b))]. The remaining dimensions use the
trapezoid rule, whose error for a smooth function against a Gaussian density decreases exponentially in
1 / step, for any variance.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.errors import ModelError
from longwise.families.functionals import FunctionalFamily
from longwise.posterior.estimands.dual import Dual, get_tangent, get_value, map_linear
from longwise.posterior.estimands.means.nominal import integrate_softmax
from longwise.posterior.estimands.means.predictor_distribution import (
    LowerTriangle,
    PredictorDistribution,
    apply_cholesky_factor,
    compute_cholesky_factor,
    get_symmetric_entry,
)
from longwise.posterior.estimands.means.reference_grid import EncodedResponse

_GRID_HALF_WIDTH = 6.0  # In standard deviations.
_MAX_SHIFT = 25.0
_TOLERANCE = 1e-4  # Refinement stops at this relative change in the integral, and the smaller step is used.
_MAX_NODE_COUNT = 200_000
_MIN_STEP = 0.01
_PROBE_COUNT = 8
_STENCIL_STEP = 1e-3  # A fraction of the predictor's scale.
_STENCIL = {-2: 1 / 12, -1: -2 / 3, 1: 2 / 3, 2: -1 / 12}
_BLOCK_SIZE = 1 << 17  # Number of values evaluated per block.


def compute_expectation(
    distribution: PredictorDistribution,
    encoded_responses: Sequence[EncodedResponse],
    shift: FloatArray | float = 0.0,
) -> Any:
    """Return the expected product of the means of `encoded_responses`, as (draws, rows).

    At most one response may be unit-level. `shift` is added to the first linear predictor. The result is a
    `Dual` if the responses have tangents.
    """
    first_indices = np.cumsum([0, *(len(encoded.predictors) for encoded in encoded_responses)])[:-1].tolist()
    means = [mean for encoded in encoded_responses for mean in distribution.compute_means(encoded)]
    means[0] = means[0] + shift
    parameters = [distribution.get_family_parameters(encoded) for encoded in encoded_responses]
    if len(encoded_responses) == 1 and is_linear(distribution, encoded_responses[0]):
        return _compute_mean(encoded_responses[0], means, parameters[0], encoded_responses[0].data)
    covariance = distribution.compute_covariances(encoded_responses)
    for index, encoded in zip(first_indices, encoded_responses, strict=True):
        unbounded_index = encoded.family.find_unbounded_predictor(encoded.data)
        if (
            unbounded_index is not None
            and get_value(covariance[index + unbounded_index][index + unbounded_index]).any()
        ):
            name = distribution.context.design.responses[encoded.response_index].name
            raise ModelError(
                f"The population mean of '{name}' is infinite, since its log-normal sd has random effects in "
                '`dispersion`. Use mean = "typical" or scale = "link".'
            )
    family = encoded_responses[0].family
    if (
        isinstance(family, FunctionalFamily)
        and family.nominal_categories
        and distribution.covariances
        and len(means) > 1
    ):
        return integrate_softmax(means, compute_cholesky_factor(covariance), family.nominal_categories)
    tilted_indices = [
        index
        for index, encoded in zip(first_indices, encoded_responses, strict=True)
        if is_exponential(distribution, encoded)
    ]
    log_factor = sum(
        means[i] + sum(get_symmetric_entry(covariance, i, j) for j in tilted_indices) / 2
        for i in tilted_indices
    )
    means = [
        np.zeros((1, 1))
        if i in tilted_indices
        else mean + sum(get_symmetric_entry(covariance, i, j) for j in tilted_indices)
        for i, mean in enumerate(means)
    ]
    integrated_indices = [
        i
        for index, encoded in zip(first_indices, encoded_responses, strict=True)
        for i in range(index, index + encoded.family.count_mean_predictors(encoded.data))
        if i not in tilted_indices and get_value(covariance[i][i]).any()
    ]
    cholesky_factor = compute_cholesky_factor(
        [[covariance[i][j] for j in integrated_indices if j <= i] for i in integrated_indices]
    )
    log_link_axes = [
        integrated_indices.index(index)
        for index, encoded in zip(first_indices, encoded_responses, strict=True)
        if index in integrated_indices and encoded.family.link == "log"
    ]
    integrand = _MeanIntegrand(
        encoded_responses,
        parameters,
        [encoded.data for encoded in encoded_responses],
        means,
        integrated_indices,
        cholesky_factor,
        log_link_axes,
    )
    return np.exp(log_factor) * (
        integrand.integrate(_select_step(integrand)) if integrated_indices else integrand.evaluate(means)
    )


def is_linear(distribution: PredictorDistribution, encoded: EncodedResponse) -> bool:
    """Return whether the mean is a multiple of the response's first predictor, and depends on no other."""
    return (
        encoded.family.count_mean_predictors(encoded.data) == 1
        and encoded.family.link == "identity"
        and _is_proportional(
            encoded, distribution.get_family_parameters(encoded), np.positive, (-1e15, 1.0, 1e15)
        )
    )


def is_exponential(distribution: PredictorDistribution, encoded: EncodedResponse) -> bool:
    """Return whether the mean is a multiple of the exponential of the response's first predictor."""
    return encoded.family.link == "log" and _is_proportional(
        encoded, distribution.get_family_parameters(encoded), np.exp, (-30.0, 0.0, 30.0)
    )


def _compute_mean(
    encoded: EncodedResponse,
    etas: Sequence[Any],
    parameters: Sequence[FloatArray],
    data: dict[str, FloatArray],
) -> Any:
    """Return the family's mean at `etas`, as a `Dual` if any of them is one.

    A truncated mean or a tail probability is computed by a kernel, which does not accept a `Dual`. Its partial derivative
    in each predictor is a fourth-order central difference, with a step proportional to the predictor's scale.
    """
    family = encoded.family
    is_compiled = data or (isinstance(family, FunctionalFamily) and family.is_compiled)
    if not (is_compiled and any(isinstance(eta, Dual) for eta in etas)):
        return family.mean(etas, parameters, data)
    values = list(map(get_value, etas))
    step = _STENCIL_STEP * data.get("known_sd", 1.0) / np.sqrt(family.compute_site_scale(parameters))
    tangent = sum(
        weight
        / step
        * get_tangent(eta)
        * family.mean(
            [*values[:index], values[index] + multiple * step, *values[index + 1 :]], parameters, data
        )
        for index, eta in enumerate(etas)
        for multiple, weight in _STENCIL.items()
    )
    return Dual(family.mean(values, parameters, data), tangent)


def _is_proportional(
    encoded: EncodedResponse,
    parameters: Sequence[FloatArray],
    function: Callable[..., FloatArray],
    points: Sequence[float],
) -> bool:
    """Return whether `family.mean` is a multiple of `function` of the first predictor, tested at `points`."""
    eta = np.array(points)[:, None]
    other_etas = [np.zeros_like(eta)] * (len(encoded.predictors) - 1)
    ratio = encoded.family.mean(
        [eta, *other_etas], [parameter[:1] for parameter in parameters], encoded.data
    ) / function(eta)
    return bool(np.allclose(ratio, ratio[:1], rtol=1e-9, atol=0))


@dataclass(frozen=True, eq=False)
class _MeanIntegrand:
    encoded_responses: Sequence[EncodedResponse]
    parameters: list[list[FloatArray]]
    data: list[dict[str, FloatArray]]
    means: list[FloatArray]
    integrated_indices: list[int]  # The predictors that are integrated numerically.
    cholesky_factor: LowerTriangle  # Of the covariance of those predictors.
    # Indices into `integrated_indices` of the predictors in which the mean may grow like exp(eta).
    log_link_axes: list[int]

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*(mean.shape for mean in self.means))

    def evaluate(self, etas: Sequence[FloatArray]) -> FloatArray:
        product: FloatArray = np.ones(1)
        eta_iterator = iter(etas)
        for encoded, parameters, data in zip(self.encoded_responses, self.parameters, self.data, strict=True):
            response_etas = np.broadcast_arrays(*(next(eta_iterator) for _ in encoded.predictors))
            product = product * _compute_mean(encoded, response_etas, parameters, data)
        return product

    def build_nodes(self, step: float) -> list[FloatArray]:
        """Return the nodes of each standard normal axis, extended to cover the mode shift that exp(eta) causes."""
        axis_nodes: list[FloatArray] = []
        for axis in range(len(self.integrated_indices)):
            shifts = [
                np.nan_to_num(get_value(self.cholesky_factor[i][axis]))
                for i in self.log_link_axes
                if i >= axis
            ]
            lower_bound = max(sum(shift.min(initial=0) for shift in shifts), -_MAX_SHIFT) - _GRID_HALF_WIDTH
            upper_bound = min(sum(shift.max(initial=0) for shift in shifts), _MAX_SHIFT) + _GRID_HALF_WIDTH
            axis_nodes.append(step * np.arange(np.floor(lower_bound / step), np.ceil(upper_bound / step) + 1))
        return axis_nodes

    def integrate(self, step: float) -> FloatArray:
        nodes = np.stack([coordinates.ravel() for coordinates in np.meshgrid(*self.build_nodes(step))])
        weights = np.exp(-0.5 * (nodes**2).sum(axis=0))
        total, block_length = np.zeros(self.shape), max(_BLOCK_SIZE // int(np.prod(self.shape)), 1)
        for start in range(0, len(weights), block_length):
            deviations = dict(
                zip(
                    self.integrated_indices,
                    apply_cholesky_factor(
                        self.cholesky_factor, list(nodes[:, start : start + block_length, None, None])
                    ),
                    strict=True,
                )
            )
            values = self.evaluate([mean + deviations.get(i, 0) for i, mean in enumerate(self.means)])
            total = total + map_linear(
                partial(np.tensordot, weights[start : start + block_length], axes=1), values
            )
        return total / weights.sum()

    def select_probe(self) -> _MeanIntegrand:
        """Return the integrand on the `_PROBE_COUNT` draws with the largest variances, and on as many rows."""
        total_variance = np.nan_to_num(
            sum((get_value(entry) ** 2).max(axis=1) for row in self.cholesky_factor for entry in row)
        )
        rows = np.unique(np.linspace(0, self.shape[1] - 1, _PROBE_COUNT).astype(int))
        probe_indices = np.ix_(np.argsort(total_variance)[-_PROBE_COUNT:], rows)

        def select_entries(array: FloatArray) -> FloatArray:
            return np.broadcast_to(get_value(array), self.shape)[probe_indices]

        return replace(
            self,
            parameters=[list(map(select_entries, parameters)) for parameters in self.parameters],
            data=[{key: select_entries(column) for key, column in data.items()} for data in self.data],
            means=list(map(select_entries, self.means)),
            cholesky_factor=[list(map(select_entries, row)) for row in self.cholesky_factor],
        )


def _select_step(integrand: _MeanIntegrand) -> float:
    """Reduce the trapezoid step until the probe's integral converges, within `_MIN_STEP` and `_MAX_NODE_COUNT`."""
    probe, step = integrand.select_probe(), 1.0
    value = probe.integrate(step)
    while (
        step > _MIN_STEP
        and np.prod([len(nodes) for nodes in probe.build_nodes(0.7 * step)]) <= _MAX_NODE_COUNT
    ):
        step *= 0.7
        value, previous_value = probe.integrate(step), value
        if np.allclose(value, previous_value, rtol=_TOLERANCE, atol=0, equal_nan=True):
            break
    return step
