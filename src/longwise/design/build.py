"""Builds a `Design` from a model and its tables."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from longwise.design.design import Design
from longwise.design.encoding.encoder import Covariate, Encoder
from longwise.design.encoding.expressions import ExpressionEvaluator
from longwise.design.encoding.levels import sort_levels
from longwise.design.encoding.scope import Scope, format_count, is_date, is_text
from longwise.design.encoding.variables import FactorVariable, LevelOrders, Variables, get_factor_source
from longwise.design.enrolment import assign_constraints
from longwise.design.events.reader import EventReader
from longwise.design.events.roles import resolve_joint_roles
from longwise.design.groups import build_groups
from longwise.design.imputed import CovariateModels
from longwise.design.lags import (
    add_lag_columns,
    add_unlagged_columns,
    check_lag_sources,
    check_outcome_lags,
    list_lag_columns,
)
from longwise.design.level_checks import check_levels, check_references
from longwise.design.outcomes import (
    OutcomeData,
    build_outcome_data,
    list_covariate_columns,
    list_missing_value_warnings,
)
from longwise.design.parameter_plan import ParameterPlan, plan_parameters
from longwise.design.repetition import check_leading_zeros, check_outcome_varies
from longwise.design.residual_process import prepare_process_responses
from longwise.design.residuals import build_residual
from longwise.design.roles.resolution import resolve_roles
from longwise.design.roles.roles import Roles
from longwise.design.row_selection import RowSelector
from longwise.design.stacked_columns import check_single_imputation
from longwise.design.stored import StoredDesign
from longwise.design.totals import assign_remainders
from longwise.design.units import UnitScope
from longwise.errors import ModelError
from longwise.families.categorical import CategoricalFamily
from longwise.formula.expressions import iterate_columns
from longwise.model.covariance.structured import StructuredGaussianFamily, StructuredResidual
from longwise.model.structure import MAIN, Response
from longwise.spec import Model
from longwise.spec.equations import (
    EnrolmentRule,
    infer_subject_columns,
    parse_enrolment_rules,
    parse_equations,
)
from longwise.spec.events import parse_events
from longwise.tables import Table, read_tables


def load_tables(model: Model, data: Any = None, units: Mapping[str, Any] | None = None) -> dict[str, Table]:
    """Return the main table under `MAIN`, and the unit tables by name.

    Data frames or paths in `data` and `units` override the files that `model` names.
    """
    if not isinstance(units or {}, Mapping):
        raise ModelError('units must map each table\'s name to its data, as in units={"partner": partners}.')
    return add_lags(
        model,
        read_tables(
            model, model.units, model.base_directory, {MAIN: data, **(units or {})}, RowSelector(model)
        ),
    )


def add_lags(
    model: Model, tables: Mapping[str, Table], fitted_table: Table | None = None, roles: Roles | None = None
) -> dict[str, Table]:
    """Return `tables` with the main table's `lag()` columns. New data pass the fit's main table and `roles`."""
    equations = parse_equations(model)
    if not (names := list_lag_columns(equations, tables[MAIN])):
        return dict(tables)
    check_lag_sources(model, equations, names)
    if roles is None:
        unlagged_tables = {**tables, MAIN: add_unlagged_columns(tables[MAIN], names)}
        subject = infer_subject_columns(model, equations)
        evaluators = _build_evaluators(model, unlagged_tables, subject, None, read_outcomes=False)
        roles = resolve_roles(equations, {table: evaluator.scope for table, evaluator in evaluators.items()})
    fitted_scope = Scope(fitted_table, model) if fitted_table else None
    return {
        **tables,
        MAIN: add_lag_columns(Scope(tables[MAIN], model, roles.subject), names, roles, fitted_scope),
    }


def build_design(
    model: Model,
    tables: Mapping[str, Table],
    *,
    read_outcomes: bool = True,
    reference_design: Design | None = None,
    stored: StoredDesign | None = None,
) -> Design:
    """Apply `model` to `tables`.

    With `read_outcomes=False`, for simulation, no outcome or total is read and no term is dropped or
    rejected. With `reference_design`, that design's parameters, centring, splines, levels and roles are
    reused. With `stored`, the stored fit's roles and level orders are reused, and data that the fit accepted
    are accepted.
    """
    if not (reference_design or stored):
        check_single_imputation(model, tables[MAIN])
    equations = parse_equations(copy_ordinal_levels(model, reference_design))
    rules = parse_enrolment_rules(model, equations)
    declared_ids = model.subject or (rules[0].subject if rules else infer_subject_columns(model, equations))
    evaluators = _build_evaluators(model, tables, declared_ids, reference_design, read_outcomes=read_outcomes)
    scopes = {table: evaluator.scope for table, evaluator in evaluators.items()}
    event_equations = parse_events(model)
    roles = (
        reference_design.roles
        if reference_design
        else (stored and stored.roles) or resolve_joint_roles(equations, event_equations, scopes)
    )
    variables = {
        table: Variables(evaluator, model, _get_level_orders(model, roles, stored, table))
        for table, evaluator in evaluators.items()
    }
    covariate_models = CovariateModels(equations, variables[MAIN], roles.subject, read_outcomes=read_outcomes)
    outcomes = [
        covariate_models.outcomes.get(equation.name)
        or build_outcome_data(equation, variables[equation.spec.per or MAIN], read_outcomes=read_outcomes)
        for equation in equations
    ]
    _require_unlisted(outcomes, rules)
    analysis_outcomes = [
        outcome for outcome in outcomes if outcome.equation.name not in covariate_models.outcomes
    ]
    warnings = [*_list_data_warnings(analysis_outcomes, scopes)] if read_outcomes else []
    warnings += covariate_models.list_warnings()
    if reference_design:
        _exclude_inestimable_records(outcomes, _get_parameter_plan(reference_design), warnings)
    remainders = assign_remainders(outcomes, warnings) if read_outcomes else np.empty(0)
    event_reader = EventReader(
        event_equations,
        analysis_outcomes,
        variables[MAIN],
        roles,
        reference_design.event_encoders if reference_design else {},
        read_outcomes=read_outcomes,
    )
    outcomes_and_events = [*outcomes, *event_reader.outcomes]
    plan = (
        _get_parameter_plan(reference_design)
        if reference_design
        else plan_parameters(outcomes_and_events, roles, warnings, read_outcomes=read_outcomes)
    )
    _exclude_inestimable_records(outcomes, plan, warnings)
    references = (
        {response.outcome: response.residual for response in reference_design.responses}
        if reference_design
        else {}
    )
    residuals = [
        build_residual(
            outcome, roles, references.get(outcome.equation.name), warnings, read_outcomes=read_outcomes
        )
        for outcome in outcomes
    ]
    groups = build_groups(
        plan.effects,
        outcomes_and_events,
        variables,
        warnings,
        check_identifiability=read_outcomes and not reference_design,
    )
    constraint_rules = assign_constraints(
        rules, outcomes, scopes[MAIN], warnings, read_outcomes=read_outcomes
    )
    responses = tuple(
        response
        for outcome, residual in zip(outcomes, residuals, strict=True)
        for response in _build_responses(outcome, plan, residual)
    )
    responses = prepare_process_responses(responses, groups, scopes[MAIN], reference_design)
    responses = tuple(
        covariate_models.add_terms(response, plan.layouts[response.name]) for response in responses
    )
    events, event_encoders = event_reader.build_events(plan.layouts)
    warnings += event_reader.warnings
    warnings += check_references(model, outcomes_and_events, scopes)
    for column in (*declared_ids, *roles.subject, *(column for rule in rules for column in rule.subject)):
        for scope in scopes.values():
            scope.read_ids(column)
    scopes[MAIN].used_columns.update(
        dict.fromkeys(filter(tables[MAIN].has_column, model.list_requested_columns()))
    )
    warnings += roles.list_warnings()
    if read_outcomes and not reference_design:
        check_levels(model, outcomes_and_events, scopes)
    if read_outcomes and not reference_design and not stored:
        check_leading_zeros(scopes[MAIN], roles, groups.values())
        check_outcome_lags(outcomes, scopes[MAIN], roles, warnings)
        for outcome in outcomes:
            check_outcome_varies(outcome, scopes[MAIN], roles.subject)
    equation_by_response = {
        name: outcome.equation for outcome in outcomes for name in outcome.get_response_masks()
    }
    layouts = {name: plan.layouts[name] for name in equation_by_response}
    transform_states = {
        table: table_variables.evaluator.transform_state for table, table_variables in variables.items()
    }
    return Design(
        records={table: scope.build_records() for table, scope in scopes.items()},
        responses=responses,
        coefficients=plan.coefficients,
        smooths=plan.smooths,
        groups=groups,
        remainders=remainders,
        constraint_count=len(constraint_rules),
        correlated_residuals=_find_correlated_residuals(model, responses, covariate_models.outcomes),
        imputed_covariates=covariate_models.covariates,
        warnings=tuple(dict.fromkeys(warnings)),
        model=model,
        encoder=Encoder(model, equation_by_response, layouts, transform_states),
        events=events,
        event_encoders=event_encoders,
        roles=roles,
        covariates=_describe_covariates(outcomes_and_events),
        coefficient_columns=plan.coefficient_columns,
        constraint_rules=constraint_rules,
        used_columns={table: list(scope.used_columns) for table, scope in scopes.items()},
    )


def copy_ordinal_levels(model: Model, reference_design: Design | None) -> Model:
    """Return `model` with each ordinal outcome's levels and scores set to those in `reference_design`."""
    families = (
        {response.outcome: response.family for response in reference_design.responses}
        if reference_design
        else {}
    )
    outcomes = tuple(
        equation.spec.model_copy(update=_get_category_keys(family))
        if isinstance(family := families.get(equation.name), CategoricalFamily)
        else equation.spec
        for equation in parse_equations(model)
    )
    return model if outcomes == model.outcome else model.model_copy(update={"outcome": outcomes})


def _get_category_keys(family: CategoricalFamily) -> dict[str, list[Any]]:
    scores = {"scores": list(family.stated_scores)} if family.stated_scores else {}
    return {"levels": list(family.levels), **scores}


def _get_level_orders(model: Model, roles: Roles, stored: StoredDesign | None, table: str) -> LevelOrders:
    if stored:
        return stored.get_level_orders(table)
    return {**model.levels, **({roles.time: roles.visit_order} if roles.time and roles.visit_order else {})}


def _build_evaluators(
    model: Model,
    tables: Mapping[str, Table],
    subject: tuple[str, ...],
    reference_design: Design | None,
    *,
    read_outcomes: bool,
) -> dict[str, ExpressionEvaluator]:
    def make_evaluator(table: str, scope: Scope, parent: ExpressionEvaluator | None) -> ExpressionEvaluator:
        transform_state = dict(reference_design.encoder.transform_states[table]) if reference_design else {}
        return ExpressionEvaluator(
            scope, transform_state, parent, is_fitting=read_outcomes and not reference_design
        )

    id_columns = dict.fromkeys(
        [*subject, *(column for units in model.units.values() for column in units.within)]
    )
    main = make_evaluator(MAIN, Scope(tables[MAIN], model, tuple(id_columns)), None)
    units = {
        name: make_evaluator(
            name, UnitScope(name, tables[name], main.scope, read_outcomes=read_outcomes), main
        )
        for name in model.units
    }
    return {MAIN: main, **units}


def _require_unlisted(outcomes: Sequence[OutcomeData], rules: Sequence[EnrolmentRule]) -> None:
    """Require the covariates of unlisted units, for each outcome that a total or an enrolment rule sums."""
    for outcome in outcomes:
        is_summed = outcome.equation.spec.total or any(
            rule.includes_outcome(outcome.equation.name) for rule in rules
        )
        if is_summed and isinstance(outcome.scope, UnitScope):
            outcome.scope.require_unlisted(
                list_covariate_columns(outcome.equation), f"the formula of {outcome.equation.name}"
            )


def _list_data_warnings(outcomes: Sequence[OutcomeData], scopes: Mapping[str, Scope]) -> Iterator[str]:
    for scope in scopes.values():
        yield from scope.table.notes
        if isinstance(scope, UnitScope) and scope.is_count_missing.any():
            yield (
                f"{scope.name}: the number of units is missing in "
                f"{format_count(scope.is_count_missing.sum(), 'row')}, "
                "whose listed units are used and whose totals are not."
            )
    for outcome in outcomes:
        yield from list_missing_value_warnings(outcome)


def _get_parameter_plan(design: Design) -> ParameterPlan:
    effects = {name: (group.effects, group.blocks) for name, group in design.groups.items()}
    return ParameterPlan(
        design.coefficients, design.coefficient_columns, design.encoder.layouts, effects, design.smooths
    )


def _exclude_inestimable_records(
    outcomes: Sequence[OutcomeData], plan: ParameterPlan, warnings: list[str]
) -> None:
    """Exclude the records at factor levels for which their response has no coefficient."""
    for outcome in outcomes:
        for name, is_in_response in outcome.get_response_masks().items():
            for layout in plan.layouts[name]:
                is_excluded = (
                    is_in_response & outcome.is_included & ~layout.find_estimable_records(outcome.variables)
                )
                outcome.is_included &= ~is_excluded
                if excluded_count := np.count_nonzero(is_excluded & ~np.isnan(outcome.y)):
                    warnings.append(
                        f"{name}: {format_count(excluded_count, 'value')} left out, at levels that the fit lacks."
                    )


def _build_responses(
    outcome: OutcomeData, plan: ParameterPlan, residual: StructuredResidual | None
) -> Iterator[Response]:
    for name, is_in_response in outcome.get_response_masks().items():
        record_indices = np.flatnonzero(is_in_response & outcome.is_included)
        yield Response(
            name=name,
            outcome=outcome.equation.name,
            table=outcome.table,
            family=StructuredGaussianFamily() if residual else outcome.equation.family,
            records=record_indices,
            y=outcome.y[record_indices],
            data={key: values[record_indices] for key, values in outcome.data.items()},
            predictors=tuple(
                layout.build_predictor(outcome.variables, record_indices) for layout in plan.layouts[name]
            ),
            remainder=outcome.remainder[record_indices],
            constraint_index=outcome.constraint_index[record_indices],
            log_jacobian=outcome.log_jacobian[record_indices],
            residual=residual,
        )


def _find_correlated_residuals(
    model: Model, responses: Sequence[Response], excluded_names: Container[str]
) -> tuple[tuple[int, ...], ...]:
    """Return the index sets of Gaussian responses that have the same table and, with `by`, the same unit type."""
    if not model.correlated_residuals:
        return ()
    indices_by_records: dict[tuple[str, str], list[int]] = {}
    for index, response in enumerate(responses):
        if response.name not in excluded_names and response.family.has_gaussian_residual:
            indices_by_records.setdefault(
                (response.table, response.name.removeprefix(response.outcome)), []
            ).append(index)
    correlated_sets = tuple(tuple(members) for members in indices_by_records.values() if len(members) > 1)
    is_unmodified = not any(
        responses[member].data or len(responses[member].predictors) > 1
        for members in correlated_sets
        for member in members
    )
    if (
        not correlated_sets
        or not is_unmodified
        or any(unit_type and (table, "") in indices_by_records for table, unit_type in indices_by_records)
    ):
        raise ModelError(
            f"{model.origin}: correlated_residuals needs two or more gaussian outcomes on one table, with "
            "the same `by`, and with no known sd, dispersion, weights, censoring or truncation."
        )
    return correlated_sets


def _describe_covariates(outcomes: Sequence[OutcomeData]) -> dict[str, Covariate]:
    covariates: dict[str, Covariate] = {}
    for outcome in outcomes:
        for node in outcome.equation.iterate_variables():
            variable = outcome.variables[node]
            for column in iterate_columns(node):
                table = MAIN if outcome.scope.is_inherited(column) else outcome.table
                if isinstance(variable, FactorVariable) and get_factor_source(node).kind == "name":
                    levels = variable.levels
                    reference = levels.values[levels.reference] if levels.values else None
                    covariates[column] = Covariate("factor", table, levels.values, levels.names, reference)
                elif column not in covariates:
                    covariates[column] = _describe_plain_covariate(outcome, column, table)
    return covariates


def _describe_plain_covariate(outcome: OutcomeData, column: str, table: str) -> Covariate:
    values = outcome.scope.read_covariate(column)
    if is_text(values):  # The column occurs only in comparisons, as in I(arm == 'placebo').
        levels = sort_levels(list(values.cat.categories), outcome.variables.level_orders.get(column, ()))
        return Covariate("factor", table, levels, levels, next(iter(levels), None))
    return Covariate("date" if is_date(values) else "number", table)
