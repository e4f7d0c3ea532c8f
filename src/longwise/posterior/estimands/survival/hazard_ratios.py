"""Hazard ratios of an event's covariates and associations, at stated values of whatever they interact with."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.errors import LimitError, ModelError, format_suggestion
from longwise.formula.expressions import iterate_columns
from longwise.formula.syntax import COMPARISONS
from longwise.model.parameters import ParameterValues
from longwise.model.predictors import compute_fixed_predictor
from longwise.model.structure import HazardRows
from longwise.posterior.estimands.covariates.labels import format_value
from longwise.posterior.estimands.results import (
    MAX_FINDINGS,
    DerivedResult,
    PlotSpec,
    Priority,
    compute_statistics,
    describe_estimates,
    describe_intervals,
    format_estimates,
    pivot_texts,
)
from longwise.posterior.estimands.survival.catalog import EventCatalog
from longwise.spec.survival import HazardRatioSpec

_MAX_ROW_COUNT = 2_000
_MIN_PERIOD_COUNT = 5  # in the follow-up, of the period that sets the default increment of a slope or an area


class _Comparison(NamedTuple):
    description: str
    value: Any
    reference: Any


def _format_association(kind: str, outcome: str) -> str:
    return f"{kind}({outcome})"


def _round_to_spread(value: float, spread: float) -> float:
    """Round `value` to the second significant digit of `spread`, so that it is no subject's own value."""
    return float(round(value, 1 - int(np.floor(np.log10(spread or abs(value) or 1)))))


class _EventContrasts:
    """Builds each hazard ratio of one event as a vector whose product with the coefficients is its logarithm.

    A variable is a covariate's column, the time, or an association's label such as `value(y)`.
    """

    def __init__(
        self, catalog: EventCatalog, name: str, request: HazardRatioSpec, mean_coefficients: FloatArray
    ) -> None:
        self._catalog, self._context, self._name, self._request = catalog, catalog.context, name, request
        self._mean_coefficients = mean_coefficients
        equation = catalog.equations[name]
        (right_side,) = equation.right_sides
        self.associations = {key: _format_association(*key) for key in equation.associations.values()}
        # Per unit of a clock in days, a slope's ratio would be enormous and an area's would round to 1.
        max_time = catalog.design.event_encoders[name].max_time
        period = 10.0 ** max(np.floor(np.log10(max_time / _MIN_PERIOD_COUNT)), 0)
        increments = {"value": 1.0, "slope": 1 / period, "area": period}
        self._default_increments = {label: increments[kind] for (kind, _), label in self.associations.items()}
        self._terms = [
            [
                variable
                for node in term
                for variable in (
                    [self.associations[equation.associations[node]]]
                    if node in equation.associations
                    else iterate_columns(node)
                )
                if variable in (*catalog.design.covariates, self._context.time, *self.associations.values())
            ]
            for term in (*right_side.terms, *right_side.shared)
        ]
        self.variables = list(dict.fromkeys(variable for term in self._terms for variable in term))
        strata = {column for node in equation.strata for column in iterate_columns(node)}
        self._excluded = {*strata, self._context.time, *self._context.id_columns}
        self._frame, self._times = (
            catalog.select_subject_frame([name]),
            catalog.list_default_times([name])[1:],
        )

    def _is_discrete(self, variable: str) -> bool:
        return variable not in (self._context.time, *self.associations.values()) and (
            self._context.is_factor(variable) or self._context.is_indicator(variable)
        )

    def _get_default(self, variable: str) -> Any:
        context, stated_value = self._context, self._request.at.get(variable)
        if variable in self.associations.values() or variable == context.time:
            if isinstance(stated_value, str) or (variable == context.time and (stated_value or 1) < 0):
                raise ModelError(
                    f"hazard_ratio: at: {variable} must be a number, and a time cannot be negative."
                )
            if stated_value is not None:
                return float(stated_value)
            return self._times[0] if variable == context.time else self._compute_marker_mean(variable)
        if stated_value is not None:
            return context.parse_value(variable, stated_value, "hazard_ratio: at")
        value = context.get_default(variable)
        if isinstance(value, float) and not (
            self._is_discrete(variable) or variable in context.model.profile
        ):
            return _round_to_spread(value, self._frame[variable].std(ddof=0))
        return value

    def _compute_marker_mean(self, label: str) -> float:
        """Return the association's mean over the subjects and the default times, to two significant digits."""
        hazard = self._catalog.design.encode_hazard(self._name, self._frame, self._times)
        predictor = next(
            term.predictor
            for term in hazard.associations
            if self.associations[term.kind, term.outcome] == label
        )
        return float(f"{np.nanmean(compute_fixed_predictor(predictor, self._mean_coefficients)):.2g}")

    def _list_moderator_values(self, variable: str) -> list[Any]:
        if variable in self._request.at:
            return [self._get_default(variable)]
        if variable == self._context.time:
            return self._times.tolist()
        return (
            self._context.list_levels(variable)
            if self._is_discrete(variable)
            else [self._get_default(variable)]
        )

    def _encode(self, profiles: list[dict[str, Any]]) -> FloatArray:
        """Return the derivative of each profile's log hazard in the coefficients. It is NaN if inestimable."""
        values = pd.DataFrame(profiles)
        times = values.get(self._context.time, pd.Series(self._times[0], values.index)).to_numpy(float)
        columns = {name: values[name].array for name in values if name in self._frame}
        hazard: HazardRows = self._catalog.design.encode_hazard(
            self._name,
            self._frame.iloc[[0] * len(values)].assign(**columns),
            np.maximum(times, 1e-9 * self._times[0])[:, None],
        )
        matrix = np.zeros((len(values), len(self._mean_coefficients)))
        matrix[:, hazard.linear.coefficients] = hazard.linear.matrix
        for term in hazard.associations:
            marker_values = values[self.associations[term.kind, term.outcome]].to_numpy(float)
            matrix[:, term.coefficient] += term.multiplier * marker_values
        return matrix + 0 * hazard.linear.offset[:, None]

    def _is_linear(self, variable: str, profiles: list[dict[str, Any]]) -> bool:
        values = self._frame[variable]
        grid = [values.min() + (values.max() - values.min()) * fraction for fraction in (0, 0.23, 0.58, 1)]
        matrix = self._encode([profile | {variable: value} for profile in profiles for value in grid])
        steps = np.diff(matrix.reshape(len(profiles), len(grid), -1), axis=1)
        slopes = np.nan_to_num(steps / np.array([0.23, 0.35, 0.42])[:, None])
        return bool(np.allclose(slopes, slopes[:, :1], rtol=1e-6, atol=1e-9 * np.abs(slopes).max()))

    def _compare_condition(self, variable: str, profile: dict[str, Any]) -> _Comparison | None:
        """If `variable` enters only through one condition, such as `I(age > 60)`, compare true with false."""
        nodes = {
            node
            for node in self._catalog.equations[self._name].iterate_variables()
            if variable in iterate_columns(node)
        }
        if len(nodes) != 1 or not any(part.is_infix(*COMPARISONS) for node in nodes for part in node.walk()):
            return None
        values = self._frame[variable].drop_duplicates().tolist()
        matrix = np.nan_to_num(self._encode([profile | {variable: value} for value in values]))
        patterns, indices = np.unique(matrix[:, np.ptp(matrix, axis=0) > 0], axis=0, return_index=True)
        if len(patterns) != 2 or patterns.any(axis=1).all():
            return None
        false_index, true_index = indices[np.argsort(patterns.any(axis=1))]
        return _Comparison(f"{nodes.pop().label} true against false", values[true_index], values[false_index])

    def _list_comparisons(self, variable: str, profiles: list[dict[str, Any]]) -> list[_Comparison]:
        context, reference = self._context, profiles[0][variable]
        if self._is_discrete(variable):
            if context.is_identifying(variable, reference):
                return []
            return [
                _Comparison(
                    " against ".join(
                        context.format_level_label(variable, value) for value in (level, reference)
                    ),
                    level,
                    reference,
                )
                for level in context.list_levels(variable)
                if level != reference
            ]
        if comparison := self._compare_condition(variable, profiles[0]):
            return [comparison]
        if variable == context.arm and variable not in self._request.per:
            levels = sorted(
                self._frame[variable].unique().tolist(),
                key=lambda level: (level != self._request.at.get(variable), level),
            )
            if len(levels) == 2 and not any(context.is_identifying(variable, level) for level in levels):
                description = f"{format_value(levels[1])} against {format_value(levels[0])}"
                return [_Comparison(description, levels[1], levels[0])]
        increment = self._request.per.get(variable, self._default_increments.get(variable, 1.0))
        description = "per unit" if increment == 1 else f"per {increment:.10g} units"
        if variable in self.associations.values():
            outcome = next(key[1] for key, label in self.associations.items() if label == variable)
            if (link := self._catalog.design.encoder.equations[outcome].family.link) != "identity":
                description += f" on the {link} scale"
            return [_Comparison(description, reference + increment, reference)]
        value = context.shift_value(variable, reference, increment)
        if self._is_linear(variable, profiles):
            return [_Comparison(description, value, reference)]
        if variable not in self._request.per and isinstance(reference, float):
            lower, upper = self._frame[variable].quantile([0.25, 0.75])
            if lower < upper:
                value = _round_to_spread(upper, min(upper - lower, abs(upper) or np.inf))
                if variable not in self._request.at:
                    reference = _round_to_spread(lower, min(upper - lower, abs(lower) or np.inf))
        return [_Comparison(f"{format_value(value)} against {format_value(reference)}", value, reference)]

    def iterate_rows(self) -> Iterator[tuple[dict[str, str], FloatArray]]:
        """Yield the labels and the contrast vector of each hazard ratio."""
        context = self._context
        defaults = {variable: self._get_default(variable) for variable in self.variables}
        for variable in (variable for variable in self.variables if variable not in self._excluded):
            moderators = [
                other
                for other in self.variables
                if other != variable and any({variable, other} <= set(term) for term in self._terms)
            ]
            levels = list(map(self._list_moderator_values, moderators))
            if np.prod(list(map(len, levels)), dtype=float) > _MAX_ROW_COUNT:
                raise LimitError(
                    f"hazard_ratio: {variable} has more than {_MAX_ROW_COUNT:,} hazard ratios. Fix some of "
                    f"{', '.join(moderators)} with `at`."
                )
            profiles = [defaults | dict(zip(moderators, values, strict=True)) for values in product(*levels)]
            for comparison in self._list_comparisons(variable, profiles) if profiles else ():
                numerators, denominators = (
                    self._encode([profile | {variable: value} for profile in profiles])
                    for value in (comparison.value, comparison.reference)
                )
                for profile, contrast in zip(profiles, numerators - denominators, strict=True):
                    condition = self._format_condition({name: profile[name] for name in moderators})
                    row = f"{self._get_label(variable)}, {comparison.description}"
                    row += f", at {condition}" * bool(condition)
                    labels = {
                        "event": self._name,
                        "covariate": variable,
                        "comparison": comparison.description,
                    }
                    yield (
                        labels | {"at": condition, "label": context.get_label(self._name), "row": row},
                        contrast,
                    )

    def _get_label(self, variable: str) -> str:
        labels = self._context.model.labels
        for (kind, outcome), label in self.associations.items():
            if label == variable and outcome in labels and variable not in labels:
                return f"{labels[outcome]} ({kind})"
        return self._context.get_label(variable)

    def _format_condition(self, values: Mapping[str, Any]) -> str:
        return ", ".join(
            self._context.format_assignment(name, value)
            if self._is_discrete(name)
            else f"{self._get_label(name)} = {format_value(value)}"
            for name, value in values.items()
        )


def list_hazard_contrasts(
    catalog: EventCatalog, request: HazardRatioSpec, values: ParameterValues, location: str
) -> list[tuple[dict[str, str], FloatArray]]:
    """Return the labels of each hazard ratio, and the vector whose product with the coefficients is its log."""
    context, names = catalog.context, catalog.select_names(request.of, location)
    builders = [_EventContrasts(catalog, name, request, values.coefficients.mean(axis=0)) for name in names]
    variables = list(dict.fromkeys(variable for builder in builders for variable in builder.variables))
    associations = {label for builder in builders for label in builder.associations.values()}
    for key, variable in (*product(["at"], request.at), *product(["per"], request.per)):
        if variable not in variables:
            hint = format_suggestion(variable, variables) or f" They have {', '.join(variables) or 'none'}."
            raise ModelError(f"{location}: {key}: the events' formulas have no term '{variable}'.{hint}")
        if key == "per" and variable not in associations and context.is_factor(variable):
            raise ModelError(f"{location}: per: '{variable}' is a factor, so it has no unit.")
    rows = [row for builder in builders for row in builder.iterate_rows() if row[1].any()]
    if context.is_private:
        shift = context.single_subject_parameter_shift[: values.coefficients.shape[-1]]
        rows = [row for row in rows if not abs(row[1] @ shift) > 1e-9]
    return rows


def build_hazard_ratio_result(
    catalog: EventCatalog, request: HazardRatioSpec, values: ParameterValues, chain_count: int, location: str
) -> DerivedResult | None:
    """Return None if the events have no covariate or association. `values` has the chains' draws along one axis."""
    context, names = catalog.context, catalog.select_names(request.of, location)
    if not (rows := list_hazard_contrasts(catalog, request, values, location)):
        return None
    associations = {
        _format_association(*key) for name in names for key in catalog.equations[name].associations.values()
    }
    labels, contrasts = zip(*rows, strict=True)
    with np.errstate(over="ignore"):
        draws = np.exp(values.coefficients @ np.transpose(contrasts)).reshape(chain_count, -1, len(rows))
    statistics = compute_statistics(
        draws, 1.0, level=request.level, imputation_count=context.imputation_count
    )
    table = pd.DataFrame(labels).join(statistics)
    direction = context.separation.direction[: values.coefficients.shape[-1]] if context.separation else 0
    is_prior_dependent = np.abs((np.nan_to_num(contrasts) * direction).sum(axis=1)) > 1e-9
    table["marked"] &= ~is_prior_dependent
    wide = pivot_texts(
        [list(table["label"]), list(table["row"])], ["Hazard ratio"] * len(table), format_estimates(table)
    )
    is_competing = any(set(catalog.absorbing_events[name]) - {name} for name in names)
    caption = (
        f"{'Cause-specific hazard' if is_competing else 'Hazard'} ratios with the other terms of the event's formula"
        f"{' and the latent effects' * bool(context.design.groups)} held fixed, as {describe_intervals(request.level)}; "
        "* marks an interval that excludes 1."
    )
    if associations:
        caption += (
            " An association is on the scale of the outcome's linear predictor, without measurement error. A "
            "covariate's hazard ratio excludes any effect that passes through that outcome."
        )
    if any(not label.startswith("value(") for label in associations):
        caption += f" Slopes and areas are in the time unit of {catalog.get_time_label()}."
    if is_prior_dependent.any():
        names_text = "; ".join(table["row"][is_prior_dependent])
        caption += (
            f" A group has no events, so only the prior bounds the ratio for {names_text}. It is not marked."
        )
    plot = PlotSpec("forest", None, "row", None, "label", "hazard ratio", True, 1.0, request.level)
    findings = _list_findings(catalog, table[~is_prior_dependent], associations, request.level)
    return DerivedResult(
        "", request.title or "Hazard ratios", caption, table, wide, plot, draws, Priority.EVENT, findings
    )


def _list_findings(
    catalog: EventCatalog, table: pd.DataFrame, associations: set[str], level: float
) -> tuple[str, ...]:
    """Return a sentence on each hazard ratio of the arm or an association, or else on each one."""
    rows = table[table["covariate"].isin({catalog.context.arm, *associations})]
    rows = rows if len(rows) else table
    if len(rows) > MAX_FINDINGS:
        return ()
    findings = []
    for (_, row), estimate in zip(rows.iterrows(), describe_estimates(rows, level), strict=True):
        markers = dict.fromkeys(
            outcome for _, outcome in catalog.equations[row["event"]].associations.values()
        )
        condition = f", given {catalog.context.join_labels(markers)}" * (
            bool(markers) and row["covariate"] not in associations
        )
        finding = f"The hazard ratio of {row['label']} for {row['row']}{condition}, is {estimate}."
        if condition and catalog.is_used(row["covariate"], catalog.list_marker_columns(row["event"])):
            labels = catalog.context.join_labels(markers)
            finding += f" This is the direct effect only, without the part through {labels}."
        findings.append(finding)
    return tuple(findings)
