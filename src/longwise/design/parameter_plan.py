"""Enumerates a model's coefficients and random effects, and the columns that each multiplies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from longwise import limits
from longwise.arrays import BoolArray
from longwise.design.effects import (
    EffectStructure,
    GroupTermEffects,
    assign_group_names,
    build_effect_structures,
)
from longwise.design.encoding.coding import DesignColumn, code_terms, format_term
from longwise.design.encoding.constrained import is_constrained_to_zero
from longwise.design.encoding.encoder import PredictorLayout
from longwise.design.encoding.rank import ColumnBlock, ObservedLevels, find_inestimable_columns
from longwise.design.encoding.variables import FactorVariable
from longwise.design.events.baseline import label_event_coefficient
from longwise.design.outcomes import OutcomeData, check_matrix_size
from longwise.design.roles.roles import Roles
from longwise.errors import DataError, LimitError, ModelError
from longwise.formula import GroupTerm, RightSide
from longwise.formula.expressions import iterate_columns
from longwise.formula.smooths import find_smooth
from longwise.model.structure import Effect, Parameter, Smooth
from longwise.spec.events import EventEquation

SMOOTH_WEIGHT = "smooth_weight"


@dataclass(frozen=True, eq=False)
class ParameterPlan:
    coefficients: tuple[Parameter, ...]
    coefficient_columns: tuple[tuple[str, ...], ...]
    layouts: dict[str, tuple[PredictorLayout, ...]]
    effects: dict[str, EffectStructure]  # by group
    smooths: tuple[Smooth, ...] = ()


@dataclass(eq=False)
class _PredictorBuilder:
    """The mutable state of one predictor of one response, while its columns are coded."""

    outcome_data: OutcomeData
    response: str
    record_mask: BoolArray
    predictor_name: str  # empty for the mean
    right_side: RightSide
    fixed: dict[Parameter, DesignColumn] = field(default_factory=dict)
    random: dict[str, dict[Effect, DesignColumn]] = field(default_factory=dict)
    observed_levels: list[ObservedLevels] = field(default_factory=list)

    @property
    def has_cutpoints(self) -> bool:
        """Whether cutpoints replace the intercept. It is then coded for the rank check, but gets no coefficient."""
        return self.outcome_data.equation.family.support == "ordered"


def plan_parameters(
    outcomes: Sequence[OutcomeData], roles: Roles, warnings: list[str], *, read_outcomes: bool
) -> ParameterPlan:
    builders = [
        _PredictorBuilder(
            outcome_data,
            response,
            record_mask,
            predictor.label,
            outcome_data.equation.right_sides[predictor_index],
        )
        for outcome_data in outcomes
        for response, record_mask in outcome_data.get_response_masks().items()
        for predictor_index, predictor in enumerate(outcome_data.equation.family.predictors)
    ]
    for builder in builders:
        builder.fixed = _code_fixed_terms(builder, roles)
    _check_size(builders)
    if read_outcomes:
        _check_observed(builders)
        _drop_inestimable_coefficients(builders, warnings)
    for builder in (builder for builder in builders if builder.has_cutpoints):
        builder.fixed = {key: column for key, column in builder.fixed.items() if column.term}
    group_names = assign_group_names(outcome_data.equation for outcome_data in outcomes)
    all_term_effects = [
        term_effects
        for builder in builders
        for term_effects in _code_group_terms(builder, group_names, warnings, read_outcomes=read_outcomes)
    ]
    _check_size(builders)
    effects = build_effect_structures(all_term_effects, outcomes[0].scope.model)
    columns = {key: column for builder in builders for key, column in builder.fixed.items()}
    coefficients = sorted(columns, key=lambda key: (key.kind == SMOOTH_WEIGHT, not key.outcome))
    if not coefficients and not effects and not any(builder.has_cutpoints for builder in builders):
        raise ModelError(
            f"{outcomes[0].equation.location}: the formula has no terms. Write 1 for an intercept."
        )
    index_by_parameter = {key: index for index, key in enumerate(coefficients)}
    layouts: dict[str, tuple[PredictorLayout, ...]] = {}
    for builder in builders:
        layouts[builder.response] = (
            *layouts.get(builder.response, ()),
            _build_layout(builder, index_by_parameter, effects),
        )
    coefficient_columns = (
        dict.fromkeys(name for node in columns[key].term for name in iterate_columns(node))
        for key in coefficients
    )
    return ParameterPlan(
        tuple(coefficients),
        tuple(map(tuple, coefficient_columns)),
        layouts,
        effects,
        _list_smooths(builders, index_by_parameter),
    )


def _list_smooths(
    builders: Sequence[_PredictorBuilder], index_by_parameter: dict[Parameter, int]
) -> tuple[Smooth, ...]:
    """Return one smooth for each call of `s`, or for each level of its `by`."""
    indices_by_sd: dict[Parameter, list[int]] = {}
    for builder in builders:
        variables = builder.outcome_data.variables
        for key, column in builder.fixed.items():
            if smooth := find_smooth(column.term):
                by_labels = (
                    variables[node].format_label(index) for node, index in column.components if node != smooth
                )
                sd = key._replace(kind="smooth_sd", term=":".join([smooth.label, *by_labels]))
                indices_by_sd.setdefault(sd, []).append(index_by_parameter[key])
    return tuple(Smooth(sd, np.array(indices)) for sd, indices in indices_by_sd.items())


def _code_fixed_terms(builder: _PredictorBuilder, roles: Roles) -> dict[Parameter, DesignColumn]:
    response_terms = (
        tuple(dict.fromkeys([(), *builder.right_side.terms]))
        if builder.has_cutpoints
        else builder.right_side.terms
    )
    coded_columns = code_terms((*response_terms, *builder.right_side.shared), builder.outcome_data.variables)
    fixed: dict[Parameter, DesignColumn] = {}
    for outcome, terms in ((builder.response, response_terms), ("", builder.right_side.shared)):
        for column in (column for term in terms for column in coded_columns[frozenset(term)]):
            if is_constrained_to_zero(column, builder.outcome_data.variables, roles):
                continue
            kind = SMOOTH_WEIGHT if find_smooth(column.term) else "coefficient"
            key: Parameter | None = Parameter(kind, builder.predictor_name, outcome, column.label)
            if key and isinstance(equation := builder.outcome_data.equation, EventEquation):
                key = label_event_coefficient(equation, column, key)
            if key is None:
                continue
            if key in fixed:
                raise column.term[0].make_error(
                    f"two terms give the coefficient '{column.label}'. Remove or rename one."
                )
            fixed[key] = column
    return fixed


def _check_size(builders: Sequence[_PredictorBuilder]) -> None:
    location = builders[0].outcome_data.scope.model.origin
    if len({builder.response for builder in builders}) > limits.MAX_OUTCOMES:
        raise LimitError(
            f"{location}: with their types, the outcomes exceed the limit of {limits.MAX_OUTCOMES}."
        )
    if (count := len({key for builder in builders for key in builder.fixed})) > limits.MAX_COEFFICIENTS:
        raise LimitError(
            f"{location}: {count:,} coefficients exceed the limit of {limits.MAX_COEFFICIENTS:,}."
        )
    check_matrix_size(_count_matrix_entries(builders), location)


def _count_matrix_entries(builders: Sequence[_PredictorBuilder]) -> int:
    column_counts = (len(builder.fixed) + sum(map(len, builder.random.values())) for builder in builders)
    return sum(
        column_count * int(builder.record_mask.sum())
        for column_count, builder in zip(column_counts, builders, strict=True)
    )


def _check_observed(builders: Sequence[_PredictorBuilder]) -> None:
    for builder in builders:
        outcome_data, table = builder.outcome_data, builder.outcome_data.scope.table.name
        if not (builder.record_mask & outcome_data.is_informative).any():
            cause = (
                ""
                if np.isnan(outcome_data.y[builder.record_mask]).all()
                else " in rows whose covariates are all known"
            )
            raise DataError(
                f"{table}: the outcome '{builder.response}' has no values{cause}. "
                "Check its columns and the codes in `missing`, or take it out of the model."
            )
        for node in outcome_data.equation.iterate_variables():
            if (
                isinstance(variable := outcome_data.variables[node], FactorVariable)
                and len(variable.levels.names) == 1
            ):
                raise DataError(
                    f"{node.token.location}: the term '{node.label}' is constant in {table}, with the one "
                    f"level '{variable.levels.names[0]}', so its effect cannot be estimated. Remove it."
                )


def _build_column_block(
    builder: _PredictorBuilder,
    columns: Sequence[DesignColumn],
    keys: Sequence[object],
    record_mask: BoolArray,
) -> ColumnBlock:
    informative_records = np.flatnonzero(record_mask & builder.outcome_data.is_informative)
    return ColumnBlock(builder.response, builder.outcome_data.variables, informative_records, columns, keys)


def _drop_inestimable_coefficients(builders: Sequence[_PredictorBuilder], warnings: list[str]) -> None:
    blocks = []
    for builder in builders:  # A smooth's penalty identifies its weights.
        columns = {key: column for key, column in builder.fixed.items() if key.kind != SMOOTH_WEIGHT}
        blocks.append(_build_column_block(builder, [*columns.values()], [*columns], builder.record_mask))
    inestimable = find_inestimable_columns(blocks)
    for builder in builders:
        dropped = {key: builder.fixed.pop(key) for key in list(builder.fixed) if key in inestimable}
        builder.observed_levels += {column.term: inestimable[key] for key, column in dropped.items()}.values()
        for term in dict.fromkeys(column.term for column in dropped.values()):
            term_columns = [column for column in dropped.values() if column.term == term]
            warnings.append(
                _format_dropped_warning(builder, term_columns, "coefficient", builder.record_mask)
            )


def _format_dropped_warning(
    builder: _PredictorBuilder, columns: Sequence[DesignColumn], noun: str, record_mask: BoolArray
) -> str:
    term, informative_records = (
        columns[0].term,
        np.flatnonzero(record_mask & builder.outcome_data.is_informative),
    )
    factor = builder.outcome_data.variables[term[0]]
    unobserved_text = f"some levels of {format_term(term)}"
    consequence = ""
    if len(term) == 1 and isinstance(factor, FactorVariable):
        observed_codes = set(np.unique(factor.codes[informative_records]).tolist())
        unobserved_text = ", ".join(
            factor.format_label(level) for level in factor.levels.order if level not in observed_codes
        )
        new_reference = next(
            (column for column in columns if column.components[0][1] in observed_codes), None
        )
        consequence = f" Its reference is {new_reference.label} instead." if new_reference else ""
    labels = ", ".join(column.label for column in columns)
    prefix = f"{builder.predictor_name} " * bool(builder.predictor_name)
    return f"{builder.response} has no values at {unobserved_text}, so it has no {prefix}{noun} {labels}.{consequence}"


def _code_group_terms(
    builder: _PredictorBuilder, group_names: dict[object, str], warnings: list[str], *, read_outcomes: bool
) -> Iterator[GroupTermEffects]:
    equation = builder.outcome_data.equation
    for group in builder.right_side.groups:
        name = group_names[group.kind, frozenset(group.columns)]
        # A unit group has one covariance for all unit types.
        is_unit_group = equation.spec.per in group.columns
        effect_outcome = equation.name if is_unit_group else builder.response
        columns = [
            column
            for coded_columns in code_terms(group.terms, builder.outcome_data.variables).values()
            for column in coded_columns
        ]
        if len(columns) > limits.MAX_GROUP_EFFECTS:
            raise LimitError(
                f"{equation.location}: {name} has more effects than the limit of {limits.MAX_GROUP_EFFECTS}."
            )
        check_matrix_size(len(columns) * len(builder.record_mask), equation.location)
        if read_outcomes:
            columns = _drop_inestimable_effects(
                builder, group, columns, builder.record_mask | is_unit_group, warnings
            )
        effects = {
            Effect(
                effect_outcome, f"{builder.predictor_name}:" * bool(builder.predictor_name) + column.label
            ): column
            for column in columns
        }
        loading = builder.random.setdefault(name, {})
        if duplicates := loading.keys() & effects.keys():
            raise group.node.make_error(
                f"the effect '{min(duplicates).term}' of {name} is in this formula twice. Remove one."
            )
        loading |= effects
        yield GroupTermEffects(name, effect_outcome, builder.predictor_name, tuple(effects), group)


def _drop_inestimable_effects(
    builder: _PredictorBuilder,
    group: GroupTerm,
    columns: list[DesignColumn],
    record_mask: BoolArray,
    warnings: list[str],
) -> list[DesignColumn]:
    if group.terms == ((),):
        return columns
    inestimable = find_inestimable_columns([_build_column_block(builder, columns, columns, record_mask)])
    for term in group.terms:
        if dropped := [column for column in columns if column in inestimable and column.term == term]:
            builder.observed_levels.append(inestimable[dropped[0]])
            warnings.append(_format_dropped_warning(builder, dropped, f"{group.name} effect", record_mask))
    return [column for column in columns if column not in inestimable]


def _build_layout(
    builder: _PredictorBuilder,
    index_by_parameter: dict[Parameter, int],
    effects: dict[str, EffectStructure],
) -> PredictorLayout:
    loadings = {
        name: (
            tuple(columns.values()),
            np.array([effects[name][0].index(effect) for effect in columns], np.int64),
        )
        for name, columns in builder.random.items()
    }
    coefficients = np.array([index_by_parameter[key] for key in builder.fixed], np.int64)
    layout = PredictorLayout(
        tuple(builder.fixed.values()),
        coefficients,
        builder.right_side.offsets,
        loadings,
        tuple(builder.observed_levels),
    )
    return _center_layout(layout, builder) if builder.has_cutpoints else layout


def _center_layout(layout: PredictorLayout, builder: _PredictorBuilder) -> PredictorLayout:
    """Centre the columns and offset, so that a covariate such as a year does not shift the cutpoints far from 0."""
    outcome_data = builder.outcome_data
    is_used = builder.record_mask & (
        outcome_data.is_informative if outcome_data.is_informative.any() else outcome_data.is_included
    )
    predictor = layout.build_predictor(outcome_data.variables, np.flatnonzero(is_used))
    sums = np.append(predictor.matrix.sum(axis=0), predictor.offset.sum())
    return replace(layout, centre=sums / max(int(is_used.sum()), 1))
