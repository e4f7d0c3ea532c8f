"""A model's global parameters in the user's units, as named arrays and as the flat vector of the summary."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np

from longwise.arrays import FloatArray, IntArray
from longwise.model.covariance.structured import ResidualParameter
from longwise.model.structure import ModelStructure, Parameter


@dataclass(frozen=True)
class ParameterValues:
    """Constrained values of the global parameters.

    Every array may have leading axes, such as chain and draw. For a latent process, `sd` and `correlation`
    describe the stationary distribution.
    """

    coefficients: FloatArray  # (..., coefficients)
    sd: dict[str, FloatArray]  # by group: (..., effects)
    correlation: dict[str, FloatArray]  # by group: (..., effects, effects)
    transition: dict[
        str, FloatArray
    ]  # by latent process: (..., effects, effects), over one step or unit of time
    # By response: (..., `Response.parameters`). Cutpoints are on the scale of the centred predictor.
    family: tuple[FloatArray, ...]
    # By set of correlated residuals: (..., responses, responses).
    residual_correlation: tuple[FloatArray, ...]
    # These two describe the data under each posterior draw, and are not in the flat vector.
    imputed: FloatArray | None = field(default=None, kw_only=True)  # (..., missing values under `mi()`)
    imputation_index: IntArray | None = field(default=None, kw_only=True)  # (...), among stacked imputations
    smooth_sd: tuple[FloatArray, ...] = ()  # by smooth: (..., 1)

    def compute_covariance(self, group: str) -> FloatArray:
        sd = self.sd[group]
        return sd[..., :, None] * self.correlation[group] * sd[..., None, :]

    def select_draws(self, index: Any) -> ParameterValues:
        """Apply `index` to the leading axis of every array."""

        def select(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: select(array) for name, array in value.items()}
            return tuple(map(select, value)) if isinstance(value, tuple) else value[index]

        return ParameterValues(
            **{name: select(value) for name, value in vars(self).items() if value is not None}
        )


def list_parameters(structure: ModelStructure) -> list[Parameter]:
    """Return the parameters in the order of every flat vector, including those that a prior fixes."""
    return [parameter for parameter, _, _ in _iterate_entries(structure, _allocate_values(structure, ()))]


def flatten_values(structure: ModelStructure, values: ParameterValues) -> list[Any]:
    """Return a scalar, or an array over the leading axes, for each entry of `list_parameters(structure)`."""
    return [
        array[..., *index][()]
        for _, array, index in _iterate_entries(structure, _shift_cutpoints(structure, values, 1))
    ]


def unflatten_values(structure: ModelStructure, flat: FloatArray) -> ParameterValues:
    """Invert `flatten_values`. The last axis of `flat` runs over `list_parameters(structure)`."""
    values = _allocate_values(structure, flat.shape[:-1])
    for flat_index, (parameter, array, index) in enumerate(_iterate_entries(structure, values)):
        array[..., *index] = flat[..., flat_index]
        if parameter.kind == "correlation":
            array[..., *index[::-1]] = flat[..., flat_index]
    return _shift_cutpoints(structure, values, -1)


def _shift_cutpoints(structure: ModelStructure, values: ParameterValues, sign: int) -> ParameterValues:
    """Convert cutpoints from the centred predictor to the user's covariates (`sign=1`), or back (`sign=-1`)."""
    family = list(values.family)
    for response_index, response in enumerate(structure.responses):
        predictor = response.predictors[0]
        if predictor.centre is not None:
            contributions = values.coefficients[..., predictor.coefficients] * predictor.centre[:-1]
            family[response_index] = family[response_index] + sign * (
                contributions.sum(axis=-1, keepdims=True) + predictor.centre[-1]
            )
    return replace(values, family=tuple(family))


def _allocate_values(structure: ModelStructure, shape: Sequence[int]) -> ParameterValues:
    def make_identity(size: int) -> FloatArray:
        return np.tile(np.eye(size), (*shape, 1, 1))

    sizes = {name: len(group.effects) for name, group in structure.groups.items()}
    return ParameterValues(
        coefficients=np.zeros((*shape, len(structure.coefficients))),
        sd={name: np.zeros((*shape, size)) for name, size in sizes.items()},
        correlation={name: make_identity(size) for name, size in sizes.items()},
        transition={
            name: np.zeros((*shape, size, size))
            for name, size in sizes.items()
            if structure.groups[name].is_process
        },
        family=tuple(np.zeros((*shape, len(response.parameters))) for response in structure.responses),
        smooth_sd=tuple(np.zeros((*shape, 1)) for _ in structure.smooths),
        residual_correlation=tuple(make_identity(len(members)) for members in structure.correlated_residuals),
    )


def _iterate_entries(
    structure: ModelStructure, values: ParameterValues
) -> Iterator[tuple[Parameter, Any, tuple[int, ...]]]:
    """Yield each parameter, with its array in `values` and its index on that array's trailing axes."""
    for i, coefficient in enumerate(structure.coefficients):
        yield coefficient, values.coefficients, (i,)
    for smooth, array in zip(structure.smooths, values.smooth_sd, strict=True):
        yield smooth.sd, array, (0,)
    for name, group in structure.groups.items():
        effects = [
            effect._replace(term="") if group.is_residual_process and effect.term == "Intercept" else effect
            for effect in group.effects
        ]
        for i, effect in enumerate(effects):
            yield Parameter("sd", name, *effect), values.sd[name], (i,)
        for i, j in (pair for block in group.blocks for pair in combinations(block, 2)):
            label = Parameter("correlation", name, *effects[i], *effects[j])
            yield label, values.correlation[name], (i, j)
        for i, j in group.list_transition_elements():
            terms = effects[i] if group.process.is_diagonal else (*effects[i], *effects[j])
            yield Parameter(group.process.parameter_kind, name, *terms), values.transition[name], (i, j)
    for response, array in zip(structure.responses, values.family, strict=True):
        for i, parameter in enumerate(response.parameters):
            label = Parameter(parameter.kind, parameter.group, response.name, parameter.term)
            if isinstance(parameter, ResidualParameter) and parameter.kind == "correlation":
                label = label._replace(outcome2=response.name, term2=parameter.second_term)
            yield label, array, (i,)
    for members, array in zip(structure.correlated_residuals, values.residual_correlation, strict=True):
        names = [structure.responses[member].name for member in members]
        for i, j in combinations(range(len(names)), 2):
            yield Parameter("correlation", "residual", names[i], "", names[j]), array, (i, j)
