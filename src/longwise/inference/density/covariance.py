"""Records covariances on the tape: log sds and partial correlations, their priors, and upper Cholesky factors.

Matrices are NumPy object arrays, whose elements are `TracedVector`s or floats.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.tape import Tape, TracedVector, softplus, sum_elements
from longwise.inference.density.coordinates import CoordinateAllocator
from longwise.inference.density.reflection import (
    AutocorrelationCoordinate,
    CorrelationCoordinates,
    ProcessCoordinates,
)
from longwise.inference.density.transitions import (
    compute_matrix_powers,
    estimate_start_diagonal,
    solve_lyapunov,
    trace_transition,
)
from longwise.model.structure import Group, Response
from longwise.priors.distributions import LKJ, Beta, Distribution, Fixed, InverseWishart
from longwise.priors.structure import BlockPrior, CovariancePrior

_START_SD, _START_AUTOCORRELATION = 0.6, 0.5
_MIN_VECTORIZED_SIZE = 4


def make_object_array(values: Any) -> np.ndarray:
    array = np.empty(len(values), object)
    array[:] = list(values)
    return array


def compute_upper_cholesky(covariance: np.ndarray) -> np.ndarray:
    """Return the upper triangular S with S S' = `covariance`."""
    factor = np.zeros(covariance.shape).astype(object)
    for j in reversed(range(len(factor))):
        residual_column = covariance[: j + 1, j] - factor[: j + 1, j + 1 :] @ factor[j, j + 1 :]
        factor[j, j] = np.sqrt(residual_column[j])
        factor[:j, j] = residual_column[:j] / factor[j, j]
    return factor


def compute_gram_matrix(factor: np.ndarray) -> np.ndarray:
    """Return `factor @ factor.T` for scalar elements, in four steps of the tape if `factor` is large."""
    tape = next((element.tape for element in factor.flat if isinstance(element, TracedVector)), None)
    if tape is None or len(factor) < _MIN_VECTORIZED_SIZE:
        return factor @ factor.T
    is_nonzero = np.array(
        [[isinstance(element, TracedVector) or element != 0 for element in row] for row in factor]
    )
    tape_indices = np.zeros(factor.shape, np.int64)
    tape_indices[is_nonzero] = [tape.ensure_traced(element).start for element in factor[is_nonzero]]
    rows, columns = np.tril_indices(len(factor))
    pair, inner = np.nonzero(is_nonzero[rows] & is_nonzero[columns])
    products = tape.record_gather(tape_indices[rows[pair], inner]) * tape.record_gather(
        tape_indices[columns[pair], inner]
    )
    sums = tape.record_linear_map(len(rows), pair, products.tape_indices, np.ones(len(pair)))
    gram = np.zeros((len(factor),) * 2).astype(object)
    for index in np.unique(pair).tolist():
        gram[rows[index], columns[index]] = gram[columns[index], rows[index]] = sums.get_slice(index)
    return gram


def solve_upper(factor: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    solution = right_hand_side.astype(object)
    for a in reversed(range(len(factor))):
        solution[a] = (solution[a] - factor[a, a + 1 :] @ solution[a + 1 :]) / factor[a, a]
    return solution


def compute_trace_of_inverse(factor: np.ndarray, scale: FloatArray) -> Any:
    """Return tr(scale inv(S S')), where S is the upper triangular `factor`."""
    solution = solve_upper(factor, compute_upper_cholesky(scale).astype(float))
    return (solution * solution).sum()


def split_covariance(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sds and the correlation matrix of `covariance`."""
    sd = make_object_array([np.sqrt(variance) for variance in np.diag(covariance)])
    return sd, covariance / np.outer(sd, sd)


def _trace_correlation_factor(
    coordinates: CoordinateAllocator, kind: str, size: int, eta: float
) -> tuple[np.ndarray, Any]:
    """Return the upper Cholesky factor of a correlation matrix, and the matrix's log determinant.

    The partial correlations are tanh(y) for unconstrained coordinates y. The LKJ(`eta`) prior is added to the
    log prior.
    """
    factor, tape = np.eye(size).astype(object), coordinates.tape
    if size == 1:
        return factor, 0.0
    # Each row's coordinates run from its last column to its diagonal, and `depth` counts along them.
    rows, columns = np.triu_indices(size, 1)
    depth = columns - rows - 1
    unconstrained = coordinates.allocate(kind, len(rows))
    log_complement = 2 * (math.log(2) - unconstrained - softplus(-2 * unconstrained))  # log(1 - tanh^2)
    coordinates.add_log_prior((eta + (size - 2 - depth) / 2) * log_complement)
    # The length of the row that is left after each coordinate.
    later, offset = np.nonzero(np.arange(size) <= depth[:, None])
    remainder = np.exp(
        tape.record_linear_map(
            len(rows), later, log_complement.start + later - offset, np.full(len(later), 0.5)
        )
    )
    previous_remainder = tape.concatenate_vectors([1.0, remainder]).take(np.arange(len(rows)) * (depth > 0))
    elements = previous_remainder * np.tanh(unconstrained)
    for index, (row, column) in enumerate(zip(rows, size - 1 - depth, strict=True)):
        factor[row, column], factor[row, row] = elements.get_slice(index), remainder.get_slice(index)
    return factor, sum_elements(log_complement)


def trace_block_factor(
    coordinates: CoordinateAllocator, name: str, prior: BlockPrior, sd_ratios: np.ndarray
) -> np.ndarray:
    """Return the upper Cholesky factor of a block's standardised covariance, or process noise covariance.

    `sd_ratios` holds each effect's process noise sd divided by its stationary sd. The coordinates parameterise
    the latter.
    """
    size, inverse_basis = len(prior.effects), np.linalg.inv(prior.basis)
    if isinstance(prior.matrix, Fixed):
        return compute_upper_cholesky(inverse_basis @ prior.matrix.value @ inverse_basis.T)
    if isinstance(prior.matrix, InverseWishart):
        sd = [sd_ratio * _START_SD * np.exp(coordinates.allocate(f"{name} sd")) for sd_ratio in sd_ratios]
        correlation, log_determinant = _trace_correlation_factor(
            coordinates, f"{name} correlation", size, 1.0
        )
        factor, df = make_object_array(sd)[:, None] * correlation, prior.matrix.df
        # The inverse Wishart log density, with the Jacobian prod sd^(size + 1) from log sds and correlations.
        coordinates.add_log_prior(
            -df * sum(np.log(effect_sd) for effect_sd in sd) - (df + size + 1) / 2 * log_determinant
        )
        coordinates.add_log_prior(
            -0.5 * compute_trace_of_inverse(factor, inverse_basis @ prior.matrix.scale @ inverse_basis.T)
        )
        return factor
    unit_scales = np.ones(size) if prior.is_standardized else np.diag(prior.basis)
    sd = [
        sd_ratio
        * coordinates.trace_positive(f"{name} sd", sd_prior, _START_SD * unit_scale)
        / float(unit_scale)
        for sd_prior, unit_scale, sd_ratio in zip(prior.sds, unit_scales, sd_ratios, strict=True)
    ]
    if isinstance(prior.correlation, LKJ):
        correlation = _trace_correlation_factor(
            coordinates, f"{name} correlation", size, prior.correlation.eta
        )[0]
    else:
        correlation = compute_upper_cholesky(
            np.asarray(prior.correlation.value) if prior.correlation else np.eye(1)
        )
    return make_object_array(sd)[:, None] * correlation


@dataclass(frozen=True, eq=False)
class GroupCovariance:
    """The covariance of a group's standardised effects; for a latent process, the stationary covariance."""

    covariance: np.ndarray
    factor: np.ndarray
    transition: np.ndarray  # (effects, effects); empty unless the group is a latent process
    log_autocorrelation: np.ndarray  # car1 only: the autocorrelation per unit of time may round to 0 or 1
    # The autocorrelations are listed for ar1 only.
    process_coordinates: ProcessCoordinates = field(default_factory=ProcessCoordinates)

    def compute_diagonal_transition(self, gaps: TracedVector) -> np.ndarray:
        """Return the diagonal of the transition at finite `gaps`, for a process without cross-lags."""
        if len(self.log_autocorrelation):
            return make_object_array([np.exp(log_value * gaps) for log_value in self.log_autocorrelation])
        return make_object_array([autocorrelation**gaps for autocorrelation in np.diag(self.transition)])

    def compute_transition_table(self, gaps: TracedVector) -> tuple[np.ndarray, np.ndarray]:
        """Return the innovation covariance's upper Cholesky factor and the diagonal transition, at finite `gaps`."""
        transition = self.compute_diagonal_transition(gaps)
        return compute_upper_cholesky(self.covariance * (1 - np.outer(transition, transition))), transition

    def compute_full_transition_table(self, tape: Tape, gaps: FloatArray) -> tuple[np.ndarray, np.ndarray]:
        """Return the same for a transition with cross-lags, which is a matrix. `gaps` may include infinity."""
        powers = compute_matrix_powers(tape, self.transition, gaps)
        return compute_upper_cholesky(self.covariance - powers @ self.covariance @ powers.T), powers

    def rescale_transition(self, scales: FloatArray) -> np.ndarray:
        """Return the transition matrix of the effects multiplied by `scales`."""
        return self.transition * np.divide.outer(scales, scales) if self.transition.size else self.transition

    def select_effects(self, block: tuple[int, ...]) -> GroupCovariance:
        """Return the part for `block`, whose effects must be independent of the others."""
        index = np.ix_(block, block)
        return replace(
            self,
            covariance=self.covariance[index],
            factor=self.factor[index],
            transition=self.transition[index],
        )


def _trace_cross_lagged_covariance(
    coordinates: CoordinateAllocator, group: Group, prior: CovariancePrior, responses: Sequence[Response]
) -> GroupCovariance:
    transition = trace_transition(coordinates, group, prior, estimate_start_diagonal(group, responses))
    covariance = np.zeros(transition.shape).astype(object)
    for block in prior.blocks:
        index = np.ix_(block.effects, block.effects)
        factor = trace_block_factor(coordinates, group.name, block, np.ones(len(block.effects)))
        covariance[index] = solve_lyapunov(transition[index], factor @ factor.T)
    return GroupCovariance(covariance, compute_upper_cholesky(covariance), transition, make_object_array([]))


def trace_group_covariance(
    coordinates: CoordinateAllocator, group: Group, prior: CovariancePrior, responses: Sequence[Response]
) -> GroupCovariance:
    if group.has_cross_lags:
        return _trace_cross_lagged_covariance(coordinates, group, prior, responses)
    size, log_autocorrelation = len(group.effects), make_object_array([])
    # The process noise covariance divided elementwise by the stationary covariance.
    innovation_ratio = np.ones((size, size)).astype(object)
    median_gap = group.median_gap
    process = ProcessCoordinates()
    if group.is_process and not group.has_discrete_time:
        log_autocorrelation = make_object_array(
            [trace_log_autocorrelation(coordinates, entry, median_gap) for entry in prior.transition]
        )
        autocorrelation = make_object_array([np.exp(log_value) for log_value in log_autocorrelation])
        innovation_ratio = -np.add.outer(log_autocorrelation, log_autocorrelation)
    else:
        autocorrelation = make_object_array(
            [_trace_autocorrelation(coordinates, process, entry, median_gap) for entry in prior.transition]
        )
        innovation_ratio = (
            1 - np.outer(autocorrelation, autocorrelation) if group.is_process else innovation_ratio
        )
    sd_ratios = make_object_array([np.sqrt(ratio) for ratio in np.diag(innovation_ratio)])
    factor = np.zeros((size, size)).astype(object)
    for block in prior.blocks:
        effects, first_index = np.array(block.effects), len(coordinates.kinds)
        factor[np.ix_(effects, effects)] = trace_block_factor(
            coordinates, group.name, block, sd_ratios[effects]
        )
        is_correlation = [kind == f"{group.name} correlation" for kind in coordinates.kinds[first_index:]]
        if any(is_correlation):
            process.correlations.append(
                CorrelationCoordinates(effects, first_index + np.flatnonzero(is_correlation))
            )
    covariance = compute_gram_matrix(factor) / innovation_ratio
    return GroupCovariance(
        covariance,
        compute_upper_cholesky(covariance) if group.is_process else factor,
        np.diag(autocorrelation),
        log_autocorrelation,
        process,
    )


def _trace_autocorrelation(
    coordinates: CoordinateAllocator, process: ProcessCoordinates, prior: Distribution | Fixed, gap: float
) -> Any:
    """Return one ar1 autocorrelation, and append its coordinate to `process`.

    Coordinate 0 maps to a correlation of about 0.5 over `gap`. At 0.5 per step, the likelihood over long gaps
    would be flat.
    """
    if isinstance(prior, Fixed):
        fixed_value = float(prior.value)
        process.autocorrelations.append(AutocorrelationCoordinate(fixed_value, fixed_value))
        return fixed_value
    lower, upper = max(-1.0, prior.lower), prior.upper
    proportion = (_START_AUTOCORRELATION - lower) / (upper - lower)
    offset = math.log(gap) + (math.log(proportion / (1 - proportion)) if 0 < proportion < 0.95 else 0.0)
    unconstrained, orientation = coordinates.allocate("autocorrelation"), coordinates.tape.ensure_traced(1.0)
    process.autocorrelations.append(
        AutocorrelationCoordinate(lower, upper, unconstrained.start, offset, orientation.start)
    )
    value = coordinates.constrain_interval(
        orientation * (unconstrained + offset), lower, upper, (lower + upper) / 2
    )
    coordinates.add_log_prior(prior.log_density(value))
    return value


def trace_log_autocorrelation(
    coordinates: CoordinateAllocator, prior: Distribution | Fixed, gap: float
) -> Any:
    """Return the log of one car1 autocorrelation per unit of time.

    The coordinate parameterises the correlation over `gap`, so that it does not depend on the unit of time.
    """
    if isinstance(prior, Fixed):
        return math.log(prior.value)
    unconstrained = coordinates.allocate("autocorrelation")
    if prior.lower > 0 or prior.upper < 1:
        # Over a long gap these bounds underflow to 0, so the coordinate parameterises the decay rate instead.
        bounds = -math.log(min(prior.upper, 1.0)), -math.log(prior.lower) if prior.lower > 0 else math.inf
        rate = coordinates.constrain_interval(unconstrained, *bounds, -math.log(_START_AUTOCORRELATION) / gap)
        coordinates.add_log_prior(prior.log_density(np.exp(-rate)) - rate)
        return -rate
    log_gap_correlation = np.log(
        coordinates.constrain_interval(unconstrained, 0.0, 1.0, _START_AUTOCORRELATION)
    )
    log_autocorrelation = log_gap_correlation / gap
    # The factor x^(a - 1) is evaluated from log x, because x underflows to 0 if the gaps are short.
    if isinstance(prior, Beta):
        constant = math.lgamma(prior.a + prior.b) - math.lgamma(prior.a) - math.lgamma(1 + prior.b)
        coordinates.add_log_prior((prior.a - 1) * log_autocorrelation + constant)
        prior = Beta(1, prior.b)
    coordinates.add_log_prior(
        prior.log_density(np.exp(log_autocorrelation)) + log_autocorrelation - log_gap_correlation
    )
    return log_autocorrelation
