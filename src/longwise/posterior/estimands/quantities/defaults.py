"""The default quantities of a model without `[[quantity]]`: population means, averaged over the subjects'
covariates.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from longwise.design.encoding.scope import format_level
from longwise.design.outcomes import list_covariate_columns
from longwise.model.structure import Response
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariates.cycles import find_periodicity
from longwise.posterior.estimands.covariates.info import MAX_DISCRETE_LEVELS
from longwise.posterior.estimands.covariates.reference_values import thin_values
from longwise.posterior.estimands.means.outcomes import is_log_transformed, is_probability
from longwise.posterior.estimands.quantities.contrasts import count_whole_cycles
from longwise.posterior.estimands.quantities.functionals import list_functional_quantities
from longwise.posterior.estimands.quantities.smooths import list_smooth_quantities
from longwise.posterior.estimands.results import Priority

_MAX_ROUND_TIMES, _MAX_VISITS = 6, 8
_MAX_GROUP_LEVELS = 8
QuantityKeys = dict[str, Any]  # The keys of a `[[quantity]]` table.


class DefaultQuantity(NamedTuple):
    keys: QuantityKeys
    shows_levels: bool = False  # If true, each level's n and mean are tabulated with the difference.
    priority: Priority = Priority.SUPPORTING


def select_times(context: EstimandContext, time: str) -> list[str]:
    """Return at most `_MAX_VISITS` visits including the last, or evenly spaced values of a continuous time."""
    levels = context.list_levels(time)
    if context.is_continuous(time):
        levels = levels[:: max(math.ceil((len(levels) - 1) / (_MAX_ROUND_TIMES - 1)), 1)]
    else:
        levels = thin_values(levels, _MAX_VISITS)
    return [format_level(level) for level in levels]


def list_default_quantities(context: EstimandContext) -> Iterator[DefaultQuantity]:
    builder = _DefaultQuantityBuilder(context)
    for default in builder.list_tables():
        yield default._replace(keys=builder.add_common_keys(default.keys))


def _has_infinite_mean(response: Response) -> bool:
    """Whether the population mean is infinite, as that of a log-normal with effects in its dispersion is."""
    predictor_index = response.family.find_unbounded_predictor(response.data)
    return predictor_index is not None and bool(response.predictors[predictor_index].loadings)


class _DefaultQuantityBuilder:
    def __init__(self, context: EstimandContext) -> None:
        self.context, self.design = context, context.design
        self.time, arm = (name if self._is_modelled(name) else None for name in (context.time, context.arm))
        # Without a time, a difference that changes with a within-subject covariate has no single value.
        self.is_arm_ambiguous = context.time is None and not all(
            context.get_source_table(name) or context.is_constant_within_subjects(name)
            for name in self._find_interactions(arm) - {arm}
        )
        self.arm = None if self.is_arm_ambiguous else arm
        self.groups = [
            name
            for name in sorted(self.design.roles.groups)
            if self.time
            and name not in context.dependencies
            and 1 < len(context.list_levels(name)) <= _MAX_GROUP_LEVELS
        ]

    def _is_modelled(self, column: str | None) -> bool:
        return column is not None and (
            column in self.design.covariates or bool(self.context.find_dependent_columns(column))
        )

    def _find_interactions(self, column: str | None) -> set[str]:
        return {name for term in self.design.coefficient_columns if column in term for name in term}

    def add_common_keys(self, keys: QuantityKeys) -> QuantityKeys:
        """Add the keys of every default table: columns in `[profile]` are fixed, and the others are averaged over."""
        context, profile = self.context, self.context.model.profile
        varied = {*keys.get("vary", ()), *keys.get("compare", ()), context.time, *context.dependencies}
        fixed_values = {name: value for name, value in profile.items() if name not in varied}
        rate = context.offset_columns.isdisjoint(profile)
        defaults = {
            "over": "profile" if self._is_subject_average_slow() else "subjects",
            "mean": "typical" if any(map(_has_infinite_mean, self.design.responses)) else "population",
            "rate": rate,
        }
        return defaults | keys | {"at": keys.get("at", {}) | fixed_values}

    def _is_subject_average_slow(self) -> bool:
        """Return whether a nominal outcome needs a multidimensional integral for each subject's covariates."""
        context = self.context
        return any(
            response.family.support == "nominal"
            and len(response.predictors) > 1
            and response.predictors[0].loadings
            for response in self.design.responses
        ) and any(context.is_continuous(name) for name in self.design.covariates.keys() - {context.time})

    def list_tables(self) -> Iterator[DefaultQuantity]:
        arms = [self.arm] if self.arm else []
        if self.arm:
            yield from self._compare_levels(self.arm, "Arms compared", "between arms")
        if not self.time:
            keys = {"title": "Means by arm" if self.arm else "Means", "vary": arms}
            yield DefaultQuantity(keys, priority=Priority.PROFILE)
        elif self.arm or not self.groups:
            yield from self._list_profiles(arms, "")
        for group in self.groups:
            suffix = f"by {self.context.get_label(group)}"
            yield from self._compare_levels(group, f"Groups compared {suffix}", suffix)
            yield from self._list_profiles([group], f" {suffix}")
        covariates = self._select_covariates()
        smooth_keys = list(list_smooth_quantities(self.context))
        stepped_columns = [name for name in covariates if not self._is_shown_by_curve(name, smooth_keys)]
        for keys in smooth_keys:
            is_effect = next(iter(keys["vary"])) in covariates
            yield DefaultQuantity(
                keys, priority=Priority.COVARIATE_EFFECT if is_effect else Priority.SUPPORTING
            )
        if stepped_columns:
            cycle_values = self._get_cycle_defaults() if self.time in stepped_columns else {}
            yield DefaultQuantity(
                {"title": "Effects of the covariates", "each": stepped_columns, "at": cycle_values},
                priority=Priority.COVARIATE_EFFECT,
            )
        times = {self.time: select_times(self.context, self.time)} if self.time else {}
        yield from map(DefaultQuantity, list_functional_quantities(self.context, times, self.arm, covariates))

    def _is_shown_by_curve(self, column: str, smooth_keys: list[QuantityKeys]) -> bool:
        """Return whether each outcome that uses `column` has a smooth of it, which one increment misrepresents."""
        if column == self.time and count_whole_cycles(self.context, column):
            return False  # An increment of one period gives the trend.
        smoothed_names = {
            name for keys in smooth_keys if next(iter(keys["vary"])) == column for name in keys["of"]
        }
        equations = self.design.encoder.equations
        return bool(smoothed_names) and all(
            response.name in smoothed_names or column not in list_covariate_columns(equations[response.name])
            for response in self.design.responses
        )

    def _list_visits(self, time: str) -> list[str]:
        context = self.context
        if context.is_continuous(time):
            return select_times(context, time)
        counts = context.visits.count_subjects_by_fitted_value(time)
        return [format_level(visit) for visit in counts.index[counts > 1]]

    def _compare_levels(self, factor: str, title: str, suffix: str) -> Iterator[DefaultQuantity]:
        context, time = self.context, self.time
        visits = self._list_visits(time) if time else []
        comparison_keys: QuantityKeys = {"compare": [factor], "vary": {time: visits} if time else {}}
        difference_keys = comparison_keys | {"title": title, "contrast": "difference"}
        yield DefaultQuantity(difference_keys, shows_levels=True, priority=self._get_priority([factor]))
        change_keys: QuantityKeys = {}
        if time and context.visits.baseline is not None:
            ranks = context.rank_times(
                [context.visits.baseline, *(context.parse_value(time, visit, "time") for visit in visits)]
            )
            if later_visits := [
                visit for visit, rank in zip(visits, ranks[1:], strict=True) if rank > ranks[0]
            ]:
                baseline_profile = {time: format_level(context.visits.baseline)}
                change_keys = {
                    "compare": [factor, time],
                    "vary": {time: later_visits},
                    "at": baseline_profile,
                }
                yield DefaultQuantity(
                    change_keys | {"title": f"{title} in change from baseline", "contrast": "difference"}
                )
        responses = self.design.analysis_responses.values()
        names_by_contrast = {
            "ratio": [
                response.name
                for response in responses
                if response.family.link == "log" or is_log_transformed(context, response)
            ],
            "odds ratio": [response.name for response in responses if is_probability(context, response)],
        }
        for contrast, names in names_by_contrast.items():
            ratio_keys: QuantityKeys = {"of": names, "contrast": contrast}
            if names:
                yield DefaultQuantity(
                    comparison_keys | ratio_keys | {"title": f"{contrast.capitalize()}s {suffix}"}
                )
            if names and change_keys:
                yield DefaultQuantity(change_keys | ratio_keys | {"title": f"Ratios of {contrast}s {suffix}"})
        if ordinal_names := [
            response.name
            for response in responses
            if response.family.support == "ordered" and response.family.link == "logit"
        ]:  # Odds are proportional only at fixed effects and covariates, not in an average over them.
            keys = {"of": ordinal_names, "contrast": "odds ratio", "over": "profile", "mean": "typical"}
            yield DefaultQuantity(comparison_keys | keys | {"title": f"Odds of a higher category {suffix}"})

    def _get_priority(self, factors: list[str]) -> Priority:
        """Return the priority of a comparison of `factors`, which their profiles share."""
        if not factors:
            return Priority.PROFILE
        return Priority.ARM_COMPARISON if self.arm in factors else Priority.GROUP_COMPARISON

    def _list_profiles(self, factors: list[str], suffix: str) -> Iterator[DefaultQuantity]:
        context, time = self.context, self.time
        assert time
        title = f"Profiles over time{suffix}"
        yield DefaultQuantity(
            {"title": title, "vary": [time, *factors]}, priority=self._get_priority(factors)
        )
        if context.rules:
            keys = {"title": f"{title}, given enrolment", "vary": [time, *factors], "enrolled": True}
            yield DefaultQuantity(keys | {"at": self._get_unit_defaults()})
        identity_link_names = [
            response.name
            for response in self.design.analysis_responses.values()
            if response.family.link == "identity"
        ]
        if identity_link_names and not context.is_factor(time) and self._has_trend(time):
            slope_keys = {"of": identity_link_names, "slope": time, "at": self._get_cycle_defaults()}
            yield DefaultQuantity(slope_keys | {"title": f"Mean slopes{suffix}", "vary": factors})
            if factors:
                yield DefaultQuantity(
                    slope_keys | {"title": f"Differences in mean slope{suffix}", "compare": factors}
                )

    def _has_trend(self, time: str) -> bool:
        """Return whether `time`, or a column that is monotone in it, has a trend that is separable from any cycle."""
        context = self.context
        dependencies = context.find_dependent_columns(time).items()
        trend_columns = [
            name
            for name, dependency in dependencies
            if name not in context.cyclic_columns and dependency.is_monotone()
        ]
        if self._has_inseparable_cycle(time) or any(
            find_periodicity(self.design, name).period is not None for name in trend_columns
        ):
            return False
        return time in self.design.covariates or bool(trend_columns)

    def _has_inseparable_cycle(self, time: str) -> bool:
        """Return whether every change in `time` that a default table could show includes part of a cycle."""
        period = find_periodicity(self.design, time).period
        return period is not None and not count_whole_cycles(self.context, time)

    def _get_cycle_defaults(self) -> QuantityKeys:
        """Return a fixed value for each cyclic column, so that a change over the time excludes the cycle."""
        return {name: format_level(self.context.get_default(name)) for name in self.context.cyclic_columns}

    def _get_unit_defaults(self) -> QuantityKeys:
        """Return a default for each unit-level covariate, which an enrolment rule on units requires in `at`."""
        context = self.context
        tables = {
            response.table
            for response in self.design.responses
            if response.table and any(rule.includes_outcome(response.outcome) for rule in context.rules)
        }
        types = {context.model.units[table].type for table in tables}
        names = [
            name
            for name in context.input_columns
            if context.get_source_table(name) in tables and name not in types
        ]
        return {name: format_level(context.get_default(name)) for name in names}

    def _select_covariates(self) -> list[str]:
        """Return the covariates whose effects no other default table shows."""
        context, time = self.context, self.time
        compared = {*filter(None, [context.arm]), *self.groups}
        excluded_columns = {*compared, *context.id_columns, *context.averaged_columns}
        for determinant in compared | ({time} & self.design.covariates.keys()):
            # A cyclic column is fixed in the effect of the time, so it needs a row of its own.
            dependent_columns = context.find_dependent_columns(determinant or "")
            excluded_columns.update(dependent_columns.keys() - set(context.cyclic_columns))
        if time and (
            compared & self._find_interactions(time)
            or not self.design.roles.is_time_ordered
            or self._has_inseparable_cycle(time)
            or (
                context.is_factor(time) and (self.arm or len(context.list_levels(time)) > MAX_DISCRETE_LEVELS)
            )
        ):
            excluded_columns.add(time)
        estimated = {name for term in self.design.coefficient_columns for name in term}
        return [name for name in self.design.covariates if name in estimated - excluded_columns]
