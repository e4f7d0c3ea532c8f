"""Applies an outcome's `residual` structure to its data: the visits, their positions, the strata and the series."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.encoding.scope import format_count, format_level, is_date, is_text
from longwise.design.encoding.variables import FactorVariable
from longwise.design.outcomes import OutcomeData
from longwise.design.priors.keys import format_list
from longwise.design.roles.roles import Roles
from longwise.errors import DataError, LimitError, format_suggestion
from longwise.formula import SyntaxNode
from longwise.formula.residual import ResidualTerm
from longwise.model.covariance import STRUCTURES
from longwise.model.covariance.base import CovarianceStructure
from longwise.model.covariance.structured import StructuredResidual
from longwise.model.processes.steps import compute_common_step, round_to_steps
from longwise.model.structure import join_labels

_MAX_LISTED_PAIRS = 8


class _Levels(NamedTuple):
    """The distinct values of a column in increasing order, and each row's value. A factor's values are its codes."""

    names: dict[float, str]
    row_values: FloatArray  # NaN where missing


def build_residual(
    outcome: OutcomeData,
    roles: Roles,
    reference: StructuredResidual | None,
    warnings: list[str],
    *,
    read_outcomes: bool,
) -> StructuredResidual | None:
    """Return the structure of the included records of `outcome`, or None if it has no key `residual`.

    Records at a visit or in a stratum that has no parameters are excluded from `outcome`. With `reference`,
    the parameters are those of that fit, and its series keep their indices.
    """
    term = outcome.equation.residual
    if term is None:
        return None
    structure = _get_structure(outcome, term)
    visit_levels = _read_levels(outcome, term.visit_node)
    stratum_levels = (
        _read_levels(outcome, term.by_node) if term.by_node else _Levels({0.0: ""}, np.zeros(len(outcome.y)))
    )
    is_used = outcome.is_informative if read_outcomes and not reference else outcome.is_included
    visit_values, stratum_values = (
        np.unique(levels.row_values[is_used]) for levels in (visit_levels, stratum_levels)
    )
    visit_names = {value: visit_levels.names[value] for value in visit_values}
    strata = reference.strata if reference else tuple(map(stratum_levels.names.__getitem__, stratum_values))
    can_add_visits = structure.can_extrapolate and not structure.has_visit_sds
    if can_add_visits:
        visit_names = {
            value: visit_levels.names[value] for value in visit_levels.row_values[outcome.is_included]
        }
    if reference:
        visit_names = visit_names if can_add_visits else {}
        visit_names |= dict(zip(reference.times.tolist(), reference.visits, strict=True))
    times = np.array(sorted(visit_names))
    visit_index = pd.Index(times).get_indexer(pd.Index(visit_levels.row_values))
    stratum_index = pd.Index(strata).get_indexer(
        pd.Index(stratum_levels.row_values).map(stratum_levels.names)
    )
    _exclude_records(outcome, (visit_index < 0) | (stratum_index < 0), warnings)

    records = np.flatnonzero(outcome.is_included)
    row_series_index, series_labels = _index_series(outcome, term, reference)
    series_index, visit_index, stratum_index = (
        index[records] for index in (row_series_index, visit_index, stratum_index)
    )
    _check_series(outcome, term, records, series_index, visit_index, stratum_index)
    step = 1.0
    if structure.spacing == "steps" and not isinstance(outcome.variables[term.visit_node], FactorVariable):
        step = _find_step(outcome, term, records, series_index, times[visit_index], reference)
        warnings.append(
            f"{structure.name}: one step is {step:.15g}{_format_unit(outcome, term)} of {term.time}."
        )
    elif structure.spacing == "time" and (unit := _format_unit(outcome, term)):
        warnings.append(f"{structure.name}: {term.time} is measured in{unit}.")
    residual = StructuredResidual(
        structure=structure,
        columns=term.columns,
        time=term.time,
        by=term.by_node.value if term.by_node else "",
        visits=tuple(visit_names[time] for time in times),
        times=times,
        step=step,
        strata=strata,
        series_index=series_index,
        visit_index=visit_index,
        stratum_index=stratum_index,
        row_series_index=row_series_index,
        series_labels=series_labels,
    )
    _check_size(residual, outcome)
    if not reference:
        _check_positions(residual, outcome, term, roles)
    if read_outcomes and not reference:
        warnings += _list_uninformed_correlations(residual, outcome, ~np.isnan(outcome.y[records]))
    return residual


def _get_structure(outcome: OutcomeData, term: ResidualTerm) -> CovarianceStructure:
    equation = outcome.equation
    if term.kind not in STRUCTURES:
        hint = format_suggestion(term.kind, STRUCTURES)
        raise term.node.make_error(
            f"there is no structure '{term.kind}'.{hint} The structures are {', '.join(STRUCTURES)} and var1."
        )
    if not equation.family.has_gaussian_residual:
        raise term.node.make_error(
            f"only a gaussian outcome has residuals, and this one is {equation.family.name}. Use effects such as "
            f"(1 | {':'.join(term.columns)}) in the formula instead."
        )
    if keys := sorted(
        equation.spec.model_dump(exclude_none=True).keys()
        - {"formula", "family", "residual", "subject_level"}
    ):
        raise term.node.make_error(f"this cannot be combined with the key '{keys[0]}'.")
    if outcome.scope.model.correlated_residuals:
        raise term.node.make_error(
            "this cannot be combined with correlated_residuals. To correlate outcomes, give each an effect such as "
            f'(1 | {":".join(term.columns)}), or residual = "var1({term.time} | {":".join(term.columns)})".'
        )
    return STRUCTURES[term.kind]


def _read_levels(outcome: OutcomeData, node: SyntaxNode) -> _Levels:
    variable = outcome.variables[node]
    if isinstance(variable, FactorVariable):
        names = {float(code): name for code, name in enumerate(variable.levels.names)}
        return _Levels(names, np.where(variable.is_known, variable.codes, np.nan))
    values, known_rows = variable.values[:, 0], np.flatnonzero(variable.is_known)
    distinct_values, first_indices = np.unique(values[known_rows], return_index=True)
    cells = outcome.scope.read_covariate(node.value).take(known_rows[first_indices])
    return _Levels(dict(zip(distinct_values.tolist(), map(format_level, cells), strict=True)), values)


def _exclude_records(outcome: OutcomeData, is_excluded: BoolArray, warnings: list[str]) -> None:
    if value_count := np.count_nonzero(is_excluded & outcome.is_informative):
        warnings.append(
            f"{outcome.equation.name}: {format_count(value_count, 'value')} left out, at levels that the fit lacks."
        )
    outcome.is_included = outcome.is_included & ~is_excluded


def _index_series(
    outcome: OutcomeData, term: ResidualTerm, reference: StructuredResidual | None
) -> tuple[IntArray, tuple[str, ...]]:
    """Return each row's series index, and the label of each series."""
    level_index, first_rows = outcome.scope.factorize_ids(term.columns)
    ids = pd.DataFrame({column: outcome.scope.read_ids(column).take(first_rows) for column in term.columns})
    labels = join_labels(ids, "\x1f").tolist()
    all_labels = tuple(dict.fromkeys([*(reference.series_labels if reference else ()), *labels]))
    return pd.Index(all_labels).get_indexer(pd.Index(labels))[level_index], all_labels


def _check_series(
    outcome: OutcomeData,
    term: ResidualTerm,
    records: IntArray,
    series_index: IntArray,
    visit_index: IntArray,
    stratum_index: IntArray,
) -> None:
    """Reject two values at one visit of a series, and a series in two strata. Rows without a value may repeat."""
    scope, series_name = outcome.scope, ":".join(term.columns)
    frame = pd.DataFrame(
        {"series": series_index, "visit": visit_index, "stratum": stratum_index}, index=records
    )
    observed = frame[~np.isnan(outcome.y[records])]
    if (is_repeated := observed.duplicated(["series", "visit"])).any():
        record = int(is_repeated.idxmax())
        raise scope.make_cell_error(
            record,
            term.time,
            f"{scope.format_row_id(record, term.columns)} has two rows with a value of {outcome.equation.name} at "
            f"this {term.time}, and {term.node.label} allows one. Remove one, or add the column that separates the "
            f"series, as in {term.kind}({term.time} | {series_name}:period)",
        )
    if (
        term.by_node
        and (is_changed := frame["stratum"] != frame.groupby("series")["stratum"].transform("first")).any()
    ):
        raise scope.make_cell_error(
            int(is_changed.idxmax()),
            term.by_node.value,
            f"the `by` of {term.node.label} must be constant within each {series_name}, and it changes here",
        )


def _find_step(
    outcome: OutcomeData,
    term: ResidualTerm,
    records: IntArray,
    series_index: IntArray,
    times: FloatArray,
    reference: StructuredResidual | None,
) -> float:
    """Return the greatest common divisor of the gaps within series. The gaps must be multiples of a reference's."""
    order = np.lexsort((times, series_index))
    gaps = np.where(np.diff(series_index[order], prepend=-1) > 0, 0, np.diff(times[order], prepend=0))
    unit, step = _format_unit(outcome, term), reference.step if reference else 1.0
    step_counts, is_integer = round_to_steps(gaps, step, unit.strip() or None)
    if (is_invalid := ~is_integer | (step_counts == 0) & (gaps > 0)).any():
        reason = (
            f"{term.kind} needs a multiple of {step:.15g}{unit} between visits. For irregular times write car1, "
            f"and for visits that are one step apart {term.kind}(factor({term.time}) | {':'.join(term.columns)})"
        )
        raise outcome.scope.make_cell_error(int(records[order][is_invalid].min()), term.time, reason)
    return step if reference else compute_common_step(step_counts)


def _format_unit(outcome: OutcomeData, term: ResidualTerm) -> str:
    return f" {outcome.scope.model.time_unit}" if is_date(outcome.scope.read_covariate(term.time)) else ""


def _check_size(residual: StructuredResidual, outcome: OutcomeData) -> None:
    structure, location = residual.structure, f"{outcome.equation.location}: residual"
    series_length = np.bincount(np.unique([residual.series_index, residual.visit_index], axis=1)[0]).max(
        initial=0
    )
    if series_length > limits.MAX_RESIDUAL_VISITS:
        raise LimitError(
            f"{location}: a series of {series_length} visits exceeds the limit of {limits.MAX_RESIDUAL_VISITS}. "
            f'For long series write residual = "var1({residual.time} | {":".join(residual.columns)})".'
        )
    count = len(residual.visits) * (structure.has_visit_sds or structure.spacing == "order")
    if structure.spacing == "steps" and not structure.can_extrapolate:
        count = int(residual.positions.max(initial=0)) + 1
    if count > limits.MAX_RESIDUAL_VISITS:
        raise LimitError(
            f"{location}: {structure.name} has parameters for each visit, and {residual.time} has {count:,}, which "
            f"exceeds the limit of {limits.MAX_RESIDUAL_VISITS}. Use a column of planned visits, or car1."
        )


def _check_positions(
    residual: StructuredResidual, outcome: OutcomeData, term: ResidualTerm, roles: Roles
) -> None:
    """Reject a structure that needs an order or a spacing of the visits which the data do not give."""
    structure, has_text = residual.structure, is_text(outcome.scope.read_covariate(term.time))
    if structure.spacing == "time" and isinstance(outcome.variables[term.visit_node], FactorVariable):
        raise term.node.make_error(
            f"{term.kind} needs numeric times or dates. For visits one step apart write ar1."
        )
    has_order = term.time in outcome.scope.model.levels or (roles.time == term.time and roles.visit_order)
    if structure.spacing != "none" and has_text and not has_order and len(residual.visits) > 2:
        labels = ", ".join(f'"{visit}"' for visit in residual.visits)
        raise term.node.make_error(
            f"{term.kind} depends on the order of the visits, and the labels of {term.time} do not determine one. "
            f"Add levels.{term.time} = [{labels}], rearranged from the earliest to the latest."
        )
    if structure.spacing == "steps" and not structure.can_extrapolate and (residual.positions % 1).any():
        raise term.node.make_error(f"{term.kind} needs the same grid of {term.time} for every series.")


def _list_uninformed_correlations(
    residual: StructuredResidual, outcome: OutcomeData, is_observed: BoolArray
) -> Iterator[str]:
    """Name the correlations of pairs of visits, or of lags, at which no series has two values."""
    name, series_name = outcome.equation.name, ":".join(residual.columns)
    if np.bincount(residual.series_index[is_observed]).max() < 2:
        raise DataError(
            f"{outcome.equation.location}: residual: no {series_name} has values of {name} at two visits, so there "
            "is no correlation to estimate. Check those columns, or remove the key."
        )
    if not any(correlation.visit_pair or correlation.lag for correlation in residual.correlations):
        return
    lags = residual.positions - residual.positions[:, None]
    for stratum_index, stratum in enumerate(residual.strata):
        is_selected = is_observed & (residual.stratum_index == stratum_index)
        incidence = np.zeros((len(residual.series_labels), len(residual.visits)))
        incidence[residual.series_index[is_selected], residual.visit_index[is_selected]] = 1
        pair_counts = incidence.T @ incidence
        labels = [
            " and ".join(filter(None, residual.format_correlation_terms(correlation)))
            for correlation in residual.correlations
            if not pair_counts[correlation.visit_pair or lags == correlation.lag].any()
        ]
        if labels:
            condition = f" with {residual.by} {stratum}" * bool(residual.by)
            yield (
                f"{name}: no {series_name}{condition} has a pair of values at {format_list(labels, _MAX_LISTED_PAIRS)}, so "
                "the data do not estimate the residual correlation there."
            )
