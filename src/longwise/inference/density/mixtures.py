"""Samples the component of each mixture prior as discrete state, with coordinates that follow the component.

The posterior's location and scale differ between components, so it can have separate modes, and no single step size
suits it. The coefficients' coordinates u therefore pass through an affine map x = shift + matrix @ u, which depends
on the components and gives u about the same posterior under each. A proposal then changes a component and keeps u.
The map comes from a quadratic approximation of the log density, whose error affects only the acceptance rate.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.compiled.replay import TapeState
from longwise.compiled.tape import TracedVector, sum_elements
from longwise.priors.mixtures import Mixture, compute_log_add_exp
from longwise.priors.scalars import Normal

_MIN_EIGENVALUE, _MAX_CACHED_MAPS = 1e-6, 64


class MixtureTerm(NamedTuple):
    """The prior of one coefficient. Its log density on the tape is the alternative whose selector is 1.

    The alternatives are each weighted component, `envelope`, and the mixture itself, which is selected initially.
    """

    mixture: Mixture
    envelope: Normal  # has the moments of the components under equal weights
    coefficient_address: int  # an index into the tape's values
    selector_addresses: IntArray


class MixtureTrace:
    """The affine map and the mixture priors on a tape. Initially the map is the identity."""

    def __init__(self, coordinates: TracedVector, first_position_index: int) -> None:
        tape, size = coordinates.tape, coordinates.size
        self.position_slice = slice(first_position_index, first_position_index + size)
        self.matrix_entries = slice(tape.entry_count, tape.entry_count + size * size)
        rows, columns = np.divmod(np.arange(size * size), size)
        product = tape.record_linear_map(size, rows, coordinates.start + columns, np.eye(size).ravel())
        self.shift, self.log_jacobian = tape.allocate_vector(size), tape.allocate_vector(1)
        self.mapped_coordinates = product + self.shift
        self.terms: list[MixtureTerm] = []

    def trace_log_prior(self, mixture: Mixture, coefficients: TracedVector) -> Any:
        """Return the sum of the log densities of `coefficients`, each of which has a component of its own."""
        tape, log_prior = coefficients.tape, 0.0
        means, sds = np.array([(component.mean, component.sd) for component in mixture.components]).T
        envelope = Normal(float(means.mean()), math.sqrt(means.var() + (sds**2).mean()))
        for index in range(coefficients.size):
            coefficient = coefficients.get_slice(index)
            log_densities = mixture.compute_component_log_densities(coefficient)
            alternatives = tape.concatenate_vectors(
                [
                    *log_densities,
                    envelope.log_density(coefficient),
                    reduce(compute_log_add_exp, log_densities),
                ]
            )
            selectors = tape.ensure_traced(np.eye(alternatives.size)[-1])
            self.terms.append(MixtureTerm(mixture, envelope, coefficient.start, selectors.tape_indices))
            log_prior = log_prior + sum_elements(selectors * alternatives)
        return log_prior


class MixtureState:
    """One chain's components, and the quadratic approximation from which it computes their affine maps.

    The approximation is in whitened coordinates v, where x = center + whitening @ v. In them the log density without
    the mixture priors is `gradient @ v - v @ precision @ v / 2`, and the coefficients that have mixture priors
    are `coefficients + loadings @ v`.
    """

    def __init__(self, trace: MixtureTrace, tape: TapeState) -> None:
        self._trace, self._values, self._weights = trace, tape.get_array("values"), tape.get_array("weights")
        size, term_count = trace.shift.size, len(trace.terms)
        self.is_fitted = np.zeros((), bool)
        self.component_indices = np.zeros(term_count, np.int64)
        self._center, self._gradient = np.zeros((2, size))
        self._whitening, self._precision = np.zeros((2, size, size))
        self._coefficients, self._loadings = np.zeros(term_count), np.zeros((term_count, size))
        self._moments = [
            np.array([(component.mean, component.sd) for component in term.mixture.components])
            for term in trace.terms
        ]
        self.component_counts = [len(moments) for moments in self._moments]
        self._maps: dict[bytes, tuple[FloatArray, FloatArray, float]] = {}

    def get_coefficients(self) -> FloatArray:
        """Return the coefficients that have mixture priors, at the last evaluation."""
        return self._values[[term.coefficient_address for term in self._trace.terms]]

    def select_envelopes(self, is_selected: bool = True) -> None:
        """Replace each mixture prior by its envelope, or by a flat prior if `is_selected` is false."""
        for term in self._trace.terms:
            self._values[term.selector_addresses] = 0
            self._values[term.selector_addresses[-2]] = is_selected

    def fit_approximation(
        self, center: FloatArray, gradient: FloatArray, negative_hessian: FloatArray, jacobian: FloatArray
    ) -> None:
        """Store the expansion at `center`. `jacobian` is that of `get_coefficients`, and the priors are flat."""
        eigenvalues, eigenvectors = np.linalg.eigh(negative_hessian + negative_hessian.T)
        precision = eigenvectors * np.maximum(eigenvalues / 2, _MIN_EIGENVALUE) @ eigenvectors.T
        scaled_jacobian = jacobian / np.array([[term.envelope.sd] for term in self._trace.terms])
        whitening = _compute_inverse_square_root(precision + scaled_jacobian.T @ scaled_jacobian)[0]
        self._center[:], self._whitening[:] = center, whitening
        self._gradient[:], self._precision[:] = whitening @ gradient, whitening @ precision @ whitening
        self._coefficients[:], self._loadings[:] = self.get_coefficients(), jacobian @ whitening
        self.is_fitted[...] = True

    def set_component(self, term_index: int, component_index: int) -> None:
        """Update `component_indices`, and write their selectors and their affine map to the tape."""
        self.component_indices[term_index] = component_index
        trace, key = self._trace, self.component_indices.tobytes()
        for term, index in zip(trace.terms, self.component_indices, strict=True):
            self._values[term.selector_addresses] = 0
            self._values[term.selector_addresses[index]] = 1
        if key not in self._maps:
            if len(self._maps) >= _MAX_CACHED_MAPS:
                self._maps.clear()
            self._maps[key] = self._compute_map()
        shift, matrix, log_jacobian = self._maps[key]
        self._weights[trace.matrix_entries] = matrix.ravel()
        self._values[trace.shift.tape_indices], self._values[trace.log_jacobian.start] = shift, log_jacobian

    def _compute_map(self) -> tuple[FloatArray, FloatArray, float]:
        """Return the shift, the matrix and its log determinant. u = `center` maps to the approximate mode."""
        means, sds = np.array(
            [moments[index] for moments, index in zip(self._moments, self.component_indices, strict=True)]
        ).T
        scaled_loadings = self._loadings / sds[:, None]
        root, log_determinant = _compute_inverse_square_root(
            self._precision + scaled_loadings.T @ scaled_loadings
        )
        mode = root @ root @ (self._gradient + (means - self._coefficients) / sds @ scaled_loadings)
        matrix = np.linalg.solve(self._whitening, root @ self._whitening).T
        return self._center + self._whitening @ mode - matrix @ self._center, matrix, log_determinant

    def draw_swaps(self, rng: np.random.Generator) -> list[ComponentSwap]:
        """Return, for each coefficient and in random order, swaps that together connect all pairs of components."""
        return [
            ComponentSwap(self, term_index, int(index_sum), component_count)
            for term_index, component_count in enumerate(self.component_counts if self.is_fitted else ())
            for index_sum in rng.permutation(component_count)
        ]

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the arrays that the tape's values and weights do not determine."""
        return {
            "mixture_is_fitted": self.is_fitted,
            "mixture_components": self.component_indices,
            "mixture_center": self._center,
            "mixture_gradient": self._gradient,
            "mixture_whitening": self._whitening,
            "mixture_precision": self._precision,
            "mixture_coefficients": self._coefficients,
            "mixture_loadings": self._loadings,
        }

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, array in self.get_state().items():
            array[...] = state[name]
        self._maps.clear()


@dataclass(frozen=True, eq=False)
class ComponentSwap:
    """An involution that replaces one coefficient's component k by (`index_sum` - k) modulo `component_count`."""

    state: MixtureState
    term_index: int
    index_sum: int
    component_count: int

    def propose(self, position: FloatArray) -> float:
        """Return the log Jacobian, 0, or -inf to skip a swap of a component with itself. `position` is unchanged."""
        return 0.0 if self._swap_component() else -math.inf

    def reject(self) -> None:
        self._swap_component()

    def _swap_component(self) -> bool:
        current_index = int(self.state.component_indices[self.term_index])
        proposed_index = (self.index_sum - current_index) % self.component_count
        if proposed_index != current_index:
            self.state.set_component(self.term_index, proposed_index)
        return proposed_index != current_index


def _compute_inverse_square_root(matrix: FloatArray) -> tuple[FloatArray, float]:
    """Return the symmetric inverse square root of a positive definite `matrix`, and its log determinant."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    scales = np.maximum(eigenvalues, 1e-15 * eigenvalues.max()) ** -0.5
    return eigenvectors * scales @ eigenvectors.T, float(np.log(scales).sum())
