"""The density kernel's parameters at given values of the globals."""

from dataclasses import replace

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled import replay
from longwise.compiled.tape import Tape
from longwise.design import Design
from longwise.inference.density.coordinates import CoordinateAllocator
from longwise.inference.density.covariance import GroupCovariance, compute_upper_cholesky, make_object_array
from longwise.inference.density.parameters import ParameterOffsets, ParameterTransform
from longwise.inference.density.standardization import StandardizedDesign
from longwise.inference.density.subjects import standardize_coefficients
from longwise.inference.density.tree import GroupTree
from longwise.model.covariance.queries import get_residual_sds
from longwise.model.parameters import ParameterValues
from longwise.priors.distributions import Fixed
from longwise.priors.matrices import join_covariance
from longwise.priors.structure import BlockPrior, Priors


class KernelParameterMap(ParameterTransform):
    """A tape like that of `ParameterTransform`, whose inputs are parameter values instead of sampler coordinates.

    Its output has the same layout, without the crossed effects at the end.
    """

    def __init__(self, design: Design, priors: Priors, tree: GroupTree, values: ParameterValues) -> None:
        """`values` gives the shapes of the inputs."""
        self._design, self._priors = design, priors
        self.tape = Tape()
        self.offsets = ParameterOffsets(StandardizedDesign(design, priors))
        self._parts = []
        self._coordinates = CoordinateAllocator(self.tape, 0)
        self._standardizer = standardize_coefficients(priors, priors.shift + np.eye(len(priors.shift)))
        self._input_start = self.tape.size
        draw_ndim = values.coefficients.ndim - 1
        inputs = iter([self._allocate_array(array.shape[draw_ndim:]) for array in self._list_inputs(values)])

        self._append_parameters([1.0])
        self._append_parameters(standardized := next(inputs))
        if design.events:
            vector = self.tape.concatenate_vectors(list(standardized))
            self._add_hazard_parameters(
                design, self.tape.record_matrix_product(priors.basis, vector) + priors.shift
            )
        family = [next(inputs) for _ in design.responses]
        residuals = [
            BlockPrior(prior.effects, prior.basis, Fixed(next(inputs))) for prior in priors.residuals
        ]
        self._add_likelihoods(design, replace(priors, residuals=tuple(residuals)), tree, family)
        groups = {}
        for name in design.groups:
            inverse_basis = np.linalg.inv(self.offsets.standardized_design.bases[name])
            covariance = inverse_basis @ next(inputs) @ inverse_basis.T
            group = GroupCovariance(
                covariance, compute_upper_cholesky(covariance), next(inputs), make_object_array([])
            )
            groups[name] = replace(group, transition=group.rescale_transition(np.diag(inverse_basis)))
        self._add_factors(design, tree, groups)
        self.parameters = self.tape.concatenate_vectors(self._parts)
        self._tape_state = self.tape.make_state()

    def _allocate_array(self, shape: tuple[int, ...]) -> np.ndarray:
        return make_object_array([self.tape.allocate_vector(1) for _ in np.ndindex(shape)]).reshape(shape)

    def _list_inputs(self, values: ParameterValues) -> list[FloatArray]:
        design, priors = self._design, self._priors
        inputs = [(values.coefficients - priors.shift) @ self._standardizer, *values.family]
        for members, correlation in zip(
            design.correlated_residuals, values.residual_correlation, strict=True
        ):
            inputs.append(join_covariance(get_residual_sds(design, values, members), correlation))
        for name in design.groups:
            inputs += [
                values.compute_covariance(name),
                values.transition.get(name, values.coefficients[..., :0]),
            ]
        return inputs

    def flatten_inputs(self, values: ParameterValues) -> FloatArray:
        """Return the tape's inputs as (..., inputs), with the leading axes of `values`."""
        draw_shape = values.coefficients.shape[:-1]
        return np.concatenate(
            [array.reshape(*draw_shape, -1) for array in self._list_inputs(values)], axis=-1
        )

    def compute_parameters(self, inputs: FloatArray) -> FloatArray:
        """The kernel's parameters at one draw of `flatten_inputs`. The next call overwrites the result."""
        memory = self._tape_state.get_array("values")
        memory[self._input_start :][: len(inputs)] = inputs
        replay.run_forward(self._tape_state, len(self.tape.steps))
        return memory[self.parameters.start :][: self.parameters.size]
