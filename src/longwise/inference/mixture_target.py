"""An HMC target that also holds the components of mixture priors. `density.mixtures` describes the method."""

from collections.abc import Mapping, Sequence

import numpy as np

from longwise.inference.density.mixtures import MixtureState, MixtureTrace
from longwise.inference.density.model_density import ModelDensity
from longwise.inference.density.target import DensityTarget
from longwise.inference.hmc import initialization
from longwise.inference.hmc.kernel import HMCKernel, Involution

_FINITE_DIFFERENCE_STEP, _MAX_LBFGS_ITERATIONS = 1e-6, 200


class MixtureTarget(DensityTarget):
    """Until `fit_components`, each mixture prior is replaced by its unimodal envelope."""

    def __init__(self, density: ModelDensity, trace: MixtureTrace) -> None:
        super().__init__(density)
        self._position_slice, self.mixtures = trace.position_slice, MixtureState(trace, self._tape)
        self.mixtures.select_envelopes()

    def draw_involutions(self, rng: np.random.Generator, is_exhaustive: bool) -> Sequence[Involution]:
        return [*super().draw_involutions(rng, is_exhaustive), *self.mixtures.draw_swaps(rng)]

    def fit_components(self, kernel: HMCKernel) -> None:
        """Expand the log density at the kernel's position, then select the component with the highest mode."""
        position, gradient = kernel.position[self._position_slice], kernel.gradient[self._position_slice]
        self.mixtures.select_envelopes(False)
        center, evaluations = position.copy(), []
        for displacement in [*_FINITE_DIFFERENCE_STEP * np.eye(len(center)), 0]:
            position[:] = center + displacement
            kernel.evaluate_density()
            evaluations.append(np.concatenate([gradient, self.mixtures.get_coefficients()]))
        derivatives = (np.array(evaluations[:-1]) - evaluations[-1]).T / _FINITE_DIFFERENCE_STEP
        hessian, jacobian = np.split(np.nan_to_num(derivatives, posinf=0, neginf=0), [len(center)])
        self.mixtures.fit_approximation(center, gradient, -hessian, jacobian)
        for term_index, component_count in enumerate(self.mixtures.component_counts):
            log_densities = []
            for component_index in range(component_count):
                self.mixtures.set_component(term_index, component_index)
                log_densities.append(kernel.evaluate_density())
            self.mixtures.set_component(term_index, int(np.nan_to_num(log_densities, nan=-np.inf).argmax()))
        initialization.maximize_lbfgs(kernel, _MAX_LBFGS_ITERATIONS)

    def get_state(self) -> dict[str, np.ndarray]:
        return super().get_state() | self.mixtures.get_state()

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().restore_state(state)
        self.mixtures.restore_state(state)
