"""The true parameter values of a planned trial, and the reference design that defines the parameters."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.design import Design, build_design, load_tables
from longwise.design.encoding.variables import FactorLevels
from longwise.design.priors.keys import format_list
from longwise.errors import ModelError
from longwise.formula.expressions import iterate_by_columns
from longwise.model.parameters import flatten_values, list_parameters
from longwise.model.structure import MAIN, Group, Parameter
from longwise.posterior.result import Posterior
from longwise.simulation.values import VALUE_COLUMNS, ValueMatcher, format_parameter_label
from longwise.studies.trial import TrialSimulator, TrialSize
from longwise.tables import read_table

_MAX_ASSURANCE_DRAWS = 1_000


class TrueValues:
    """The stated values, and for other parameters an earlier fit's posterior means or, with `assurance`, its
    draws.

    Every replicate is simulated and fitted with the encodings of `reference_design`, so each parameter has the
    same definition across the grid.
    """

    def __init__(
        self,
        trial: TrialSimulator,
        population_size: TrialSize,
        value_spec: Any,
        earlier_fit: Posterior | None,
        *,
        assurance: bool,
    ) -> None:
        if assurance and earlier_fit is None:
            raise ModelError("assurance draws the parameters from an earlier fit. Give one as fit.")
        rng = np.random.default_rng(0)
        covariate_design = trial.build_covariate_design(population_size, rng)
        self.parameters = list_parameters(covariate_design)
        matcher = ValueMatcher(
            _read_values_table(value_spec)
            if isinstance(value_spec, Path)
            else {}
            if value_spec is None
            else value_spec
        )
        stated_values = matcher.match_stated_values(covariate_design)
        self.draws = np.where(
            np.isnan(stated_values),
            _get_fitted_values(self.parameters, earlier_fit, assurance),
            stated_values,
        )
        known_values = {
            parameter: value
            for parameter, value in zip(self.parameters, self.draws[0], strict=True)
            if not np.isnan(value)
        }
        resolved_values = flatten_values(
            covariate_design,
            ValueMatcher(known_values).resolve_values(
                covariate_design, range(len(covariate_design.responses))
            ),
        )
        self.draws = np.where(np.isnan(self.draws), resolved_values, self.draws)  # values fixed by a prior
        simulation = trial.simulate_data(population_size, known_values, rng)
        design = build_design(
            trial.model, load_tables(trial.model, simulation.data, simulation.units), read_outcomes=False
        )
        self.reference_design = _build_reference_design(design, earlier_fit.design if earlier_fit else None)
        self._step = _get_process_step(earlier_fit.design if earlier_fit else design) or _get_process_step(
            design
        )
        self.notes = _format_notes(self.parameters, stated_values, earlier_fit, assurance)

    def draw_values(self, design_step: float | None, rng: np.random.Generator) -> dict[Parameter, float]:
        """Draw one replicate's values. A discrete process's transition is converted to the time step `design_step`."""
        values = dict(zip(self.parameters, self.draws[rng.integers(len(self.draws))], strict=True))
        step_ratio = design_step / self._step if design_step and self._step else 1
        for group in self.reference_design.groups.values():
            if group.has_discrete_time and step_ratio != 1:
                _convert_transition(group, values, step_ratio, design_step or 1)
        return values


def _convert_transition(group: Group, values: dict[Parameter, float], step_ratio: float, step: float) -> None:
    """Replace the transition of `group` in `values` by its power `step_ratio`, the transition over `step`."""
    parameters = [key for key in values if key[:2] == (group.process.parameter_kind, group.name)]
    elements, transition = group.list_transition_elements(), np.zeros((len(group.effects),) * 2)
    for parameter, element in zip(parameters, elements, strict=True):
        transition[element] = values[parameter]
        if step_ratio % 1 and (values[parameter] < 0 or group.has_cross_lags):
            reason = "belongs to a process with cross-lags" if group.has_cross_lags else "is negative"
            raise ModelError(
                f"'{format_parameter_label(parameter)}' {reason}, so it has no value for steps of {step:g}."
            )
    power = group.process.compute_transition(transition, step_ratio)
    values.update(zip(parameters, (float(power[element]) for element in elements), strict=True))


def compute_trial_step(trial: TrialSimulator, size: TrialSize) -> float | None:
    return _get_process_step(trial.build_covariate_design(size, np.random.default_rng(0)))


def _get_process_step(design: Design) -> float | None:
    processes = (
        group for group in design.groups.values() if group.has_discrete_time and np.isfinite(group.gap).any()
    )
    return next((group.step for group in processes), None)


def _read_values_table(path: Path) -> pd.DataFrame:
    if not path.is_file():
        raise ModelError(
            f"values: there is no table at {path}. To use an earlier fit, give its directory as fit."
        )
    table = read_table(path)
    value_columns = {name: table.read_numbers(name) for name in VALUE_COLUMNS if table.has_column(name)}
    label_columns = {
        name: table.read_covariate(name).astype(object)
        for name in Parameter._fields
        if table.has_column(name)
    }
    return pd.DataFrame(label_columns | value_columns)


def _get_fitted_values(
    parameters: list[Parameter], earlier_fit: Posterior | None, assurance: bool
) -> FloatArray:
    """Return values of shape (draws, parameters), with NaN for the parameters that `earlier_fit` does not have."""
    if earlier_fit is None:
        return np.full((1, len(parameters)), np.nan)
    draws = np.concatenate(earlier_fit.samples.values)
    selected_draws = (
        draws[:: -(-len(draws) // _MAX_ASSURANCE_DRAWS)] if assurance else draws.mean(axis=0, keepdims=True)
    )
    indices = {parameter: index for index, parameter in enumerate(list_parameters(earlier_fit.design))}
    return np.pad(selected_draws, ((0, 0), (0, 1)), constant_values=np.nan)[
        :, [indices.get(parameter, -1) for parameter in parameters]
    ]


def _build_reference_design(design: Design, earlier_design: Design | None) -> Design:
    """Return `design` without its data or its `by=` centres, and with the centring and knots of `earlier_design`."""
    earlier_states = earlier_design.encoder.transform_states if earlier_design else {}
    transform_states = {
        table: _merge_transform_states(states, earlier_states.get(table, {}))
        for table, states in design.encoder.transform_states.items()
    }
    earlier_encoders = earlier_design.event_encoders if earlier_design else {}
    event_encoders = {
        name: replace(
            encoder,
            transform_state=_merge_transform_states(
                encoder.transform_state,
                earlier_encoders[name].transform_state if name in earlier_encoders else {},
            ),
            marker_transform_state=transform_states[MAIN],
        )
        for name, encoder in design.event_encoders.items()
    }
    empty_arrays: dict[str, Any] = dict.fromkeys(
        ("records", "y", "remainder", "constraint_index", "log_jacobian"), np.empty(0)
    )
    responses = tuple(
        replace(
            response,
            data={},
            predictors=(),
            residual=response.residual and response.residual.drop_rows(),
            **empty_arrays,
        )
        for response in design.responses
    )
    groups = {
        name: replace(group, labels=group.labels.head(0), level={}, gap=group.gap[:0])
        for name, group in design.groups.items()
    }
    return replace(
        design,
        records={},
        responses=responses,
        groups=groups,
        events=(),
        event_encoders=event_encoders,
        encoder=replace(design.encoder, transform_states=transform_states),
    )


def _merge_transform_states(states: dict[Any, Any], earlier_states: dict[Any, Any]) -> dict[Any, Any]:
    return {
        node: _merge_transform_state(state, earlier_states.get(node))
        for node, state in states.items()
        if not any(iterate_by_columns(node))
    }


def _merge_transform_state(planned_state: Any, earlier_state: Any) -> Any:
    """Prefer `earlier_state`, except for factors: those use the planned levels, and must have the same reference."""
    if not isinstance(planned_state, FactorLevels):
        return planned_state if planned_state is None or earlier_state is None else earlier_state
    if (
        isinstance(earlier_state, FactorLevels)
        and (earlier_reference := earlier_state.names[earlier_state.reference])
        != planned_state.names[planned_state.reference]
    ):
        raise ModelError(
            f"The earlier fit measures {planned_state.label} against '{earlier_reference}', but the plan against "
            f"'{planned_state.names[planned_state.reference]}'. Give the plan that level, and name it under [reference]."
        )
    return planned_state


def _format_notes(
    parameters: list[Parameter], stated_values: FloatArray, earlier_fit: Posterior | None, assurance: bool
) -> list[str]:
    if earlier_fit is None:
        return []
    source = "drawn from the earlier fit's posterior" if assurance else "the earlier fit's posterior means"
    overrides = [
        f"{format_parameter_label(parameter)} = {value:g}"
        for parameter, value in zip(parameters, stated_values, strict=True)
        if not np.isnan(value)
    ]
    notes = [f"The true values are {source}{', but for ' + format_list(overrides) if overrides else ''}."]
    if unused_labels := [
        format_parameter_label(parameter)
        for parameter in list_parameters(earlier_fit.design)
        if parameter not in parameters
    ]:
        notes.append(f"The planned trial does not use the earlier fit's {format_list(unused_labels)}.")
    return notes + ["The earlier fit had NOT converged."] * (not earlier_fit.converged)
