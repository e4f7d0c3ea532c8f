"""The base class of both Gibbs samplers: a model's constant arrays, from which each chain's state is built."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.cache import CompiledFunction
from longwise.compiled.memory import Struct
from longwise.design import Design
from longwise.inference.gibbs.blocks import STATE_FIELDS, build_group_blocks
from longwise.inference.gibbs.observations import ObservationMatrices
from longwise.inference.gibbs.priors import build_coefficient_space
from longwise.inference.gibbs.structs import GibbsBlock, GibbsCoefficients
from longwise.model.parameters import ParameterValues, flatten_values
from longwise.priors.matrices import split_covariance
from longwise.priors.structure import Priors


@dataclass(frozen=True, eq=False)
class GibbsState:
    """One chain's structs."""

    model_struct: Struct
    coefficients: GibbsCoefficients
    blocks: list[GibbsBlock]
    residual_blocks: list[GibbsBlock]  # a normal model's residual variances

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return views of the arrays that hold the chain's complete state."""
        blocks = enumerate(self.blocks + self.residual_blocks)
        arrays = {f"{name}.{i}": block.get_array(name) for i, block in blocks for name in STATE_FIELDS}
        return arrays | {"coefficients": self.coefficients.get_array("values")}


class GibbsModel(ABC):
    run_sweeps: ClassVar[CompiledFunction]  # (run, GibbsState.model_struct, sweep_count)

    def __init__(self, design: Design, priors: Priors) -> None:
        self.design, self.space = design, build_coefficient_space(design, priors)
        self.observations = ObservationMatrices(design, self.space)
        self.blocks = build_group_blocks(design, priors, self.observations)

    @abstractmethod
    def initialize_state(self, rng: np.random.Generator) -> GibbsState: ...

    @abstractmethod
    def get_family_values(self, state: GibbsState) -> tuple[FloatArray, ...]: ...

    def compute_reported_values(self, state: GibbsState) -> FloatArray:
        """Return the parameter values, in the order of `list_parameters(design)`."""
        sizes = {name: len(group.effects) for name, group in self.design.groups.items()}
        covariance = {name: np.zeros((size, size)) for name, size in sizes.items()}
        autocorrelation: dict[str, FloatArray] = {name: np.zeros(size) for name, size in sizes.items()}
        for block, struct in zip(self.blocks, state.blocks, strict=True):
            covariance[block.name][np.ix_(block.effects, block.effects)] = block.compute_covariance(struct)
            autocorrelation[block.name][block.effects] = struct.get_array("autocorrelation")
        sd_and_correlation = {name: split_covariance(matrix) for name, matrix in covariance.items()}
        values = ParameterValues(
            coefficients=self.space.shift + self.space.basis @ state.coefficients.get_array("values"),
            sd={name: pair[0] for name, pair in sd_and_correlation.items()},
            correlation={name: pair[1] for name, pair in sd_and_correlation.items()},
            transition={name: np.diag(diagonal) for name, diagonal in autocorrelation.items()},
            family=self.get_family_values(state),
            residual_correlation=(),
        )
        return np.array(flatten_values(self.design, values))

    def compute_effects(self, state: GibbsState) -> dict[str, FloatArray]:
        groups = self.design.groups
        effects: dict[str, FloatArray] = {
            name: np.zeros((len(group.labels), len(group.effects))) for name, group in groups.items()
        }
        for block, struct in zip(self.blocks, state.blocks, strict=True):
            effects[block.name][:, block.effects] = struct.get_array("values") @ block.basis.T
        return effects
