"""Resolves a `[[survival]]` request, and computes the draws of its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.errors import LimitError, ModelError
from longwise.model.parameters import ParameterValues
from longwise.posterior.estimands.survival.catalog import EventCatalog
from longwise.posterior.estimands.survival.standardization import (
    Scenario,
    StandardizedCurves,
    Standardizer,
    build_time_grid,
)
from longwise.posterior.estimands.survival.times import subdivide_times
from longwise.spec.survival import SurvivalSpec

MAX_GROUP_COUNT = 12
TOTAL, DIRECT, INDIRECT = "total", "direct", "through the markers"


@dataclass(frozen=True, eq=False)
class CurveDraws:
    """One measure of one event over some times: in one group, or contrasted with the reference group."""

    name: str
    measure: str
    level: Any  # the value of `by`, or None
    contrast: str  # "", "difference" or "ratio"
    effect: str  # "", or under `mediation` one of TOTAL, DIRECT and INDIRECT
    draws: FloatArray  # (draws, times)


class SurvivalPlan:
    """`values` has the chains' draws along one axis. They are thinned to no fewer than `request.draws`.

    `curve_times` subdivides the default times, and with `is_curve` stated ones too.
    """

    def __init__(
        self,
        catalog: EventCatalog,
        request: SurvivalSpec,
        values: ParameterValues,
        chain_count: int,
        location: str,
        *,
        is_curve: bool = False,
    ) -> None:
        self.catalog, self.context, self.request, self.location = catalog, catalog.context, request, location
        self.names = catalog.select_names(request.of, location)
        if not request.of and request.measure not in (None, "hazard_ratio"):
            self.names = [name for name in self.names if self._has_measure(name)] or self.names
        for name in (name for name in self.names if not self._has_measure(name)):
            raise ModelError(
                f"{location}: '{name}' is {'' if catalog.events[name].is_recurrent else 'not '}recurrent, so it has "
                f'no measure "{request.measure}". Use "{catalog.get_default_measure(name)}".'
            )
        self._columns = catalog.list_columns(self.names)
        self.fixed_values = {
            column: self.context.parse_value(self._require_column(column, "at"), value, f"{location}: at")
            for column, value in request.at.items()
        }
        self.by, self.levels = self._resolve_groups()
        if request.mediation and not self.list_mediated_events():
            raise ModelError(
                f"{location}: mediation needs an association, such as value(y), with an outcome whose formula has "
                f"'{self.by}'."
            )
        default_times = catalog.list_default_times(self.names, request.start)
        self.start = float(default_times[0])
        if request.times and (min(request.times) < self.start or max(request.times) == self.start):
            raise ModelError(
                f"{location}: times must be after start = {self.start:g}. Before it, too few subjects are at risk "
                "for a default; `start` sets another."
            )
        self.table_times = np.unique(request.times) if request.times else default_times
        self.curve_times = self.table_times
        if is_curve or not request.times:
            self.table_times = np.union1d(self.start, self.table_times)
            self.curve_times = subdivide_times(self.table_times)
        draw_indices = np.arange(len(values.coefficients)).reshape(chain_count, -1)
        self.draw_stride = max(draw_indices.size // max(request.draws, 50 * chain_count), 1)
        self.chain_count = chain_count
        self._values = values.select_draws(draw_indices[:, :: self.draw_stride].ravel())
        self._curves: dict[tuple[Any, Any], list[StandardizedCurves]] = {}

    def _has_measure(self, name: str) -> bool:
        measure = self.request.measure
        return measure in (None, "hazard_ratio") or self.catalog.events[name].is_recurrent == (
            measure == "count"
        )

    def _require_column(self, column: str, key: str) -> str:
        self.context.require_column(column, f"{self.location}: {key}")
        if column == self.context.time or not self.catalog.is_used(column, self._columns):
            raise ModelError(
                f"{self.location}: {key}: '{column}' is not a covariate of {' or '.join(self.names)}, or of an "
                f"associated outcome. The covariates are: {', '.join(self._columns) or 'none'}."
            )
        return column

    def _resolve_groups(self) -> tuple[str | None, list[Any]]:
        """Return the column `by` and its levels, with the reference first, or (None, [None])."""
        context, request = self.context, self.request
        by = self._require_column(request.by, "by") if request.by else None
        if request.by is None and context.arm and self.catalog.is_used(context.arm, self._columns):
            is_default = context.arm not in request.at and not context.is_continuous(context.arm)
            by = (
                context.arm
                if is_default and 1 < len(context.list_levels(context.arm)) <= MAX_GROUP_COUNT
                else None
            )
        if by is None:
            if request.contrast or request.mediation or request.measure == "hazard_ratio":
                raise ModelError(f"{self.location}: a comparison needs groups. Name their column as `by`.")
            return None, [None]
        if context.is_continuous(by):
            raise ModelError(
                f"{self.location}: by: '{by}' is continuous. Give one value at a time with `at`."
            )
        levels = context.list_levels(by)
        if len(levels) > MAX_GROUP_COUNT:
            raise LimitError(
                f"{self.location}: by: '{by}' has {len(levels):,} levels; the limit is {MAX_GROUP_COUNT}."
            )
        reference = self.fixed_values.pop(by, context.get_default(by))
        return by, sorted(levels, key=lambda level: level != reference)

    def list_mediated_events(self) -> list[str]:
        """Return the events that are associated with an outcome that depends on `by`."""
        catalog, by = self.catalog, self.by
        return [name for name in self.names if by and catalog.is_used(by, catalog.list_marker_columns(name))]

    def _build_values(self, level: Any) -> dict[str, Any]:
        return self.catalog.expand_values(self.fixed_values | ({self.by: level} if self.by else {}))

    @cached_property
    def _standardizers(self) -> list[Standardizer]:
        """One for each stacked imputation, which has its own covariates and its own consecutive draws."""
        catalogs = list(map(EventCatalog, self.context.imputations)) or [self.catalog]
        draw_indices = np.array_split(np.arange(len(self._values.coefficients)), len(catalogs))
        return [
            Standardizer(
                catalog.design,
                catalog.select_subject_frame(self.names).assign(**self._build_values(self.levels[0])),
                self._columns,
                self._values.select_draws(indices),
                {name: catalog.absorbing_events[name] for name in self.names},
                build_time_grid(self.start, self.curve_times),
            )
            for catalog, indices in zip(catalogs, draw_indices, strict=True)
            if len(indices)
        ]

    def _compute_draws(
        self, name: str, measure: str, times: FloatArray, level: Any, marker_level: Any
    ) -> FloatArray:
        scenario = Scenario(self._build_values(level), self._build_values(marker_level))
        if measure == "hazard_ratio":
            parts = (part.compute_mean_log_hazard(name, scenario, times) for part in self._standardizers)
            return np.exp(np.concatenate(list(parts)))
        if (key := (level, marker_level)) not in self._curves:
            self._curves[key] = [part.compute_curves(scenario) for part in self._standardizers]
        return np.concatenate([curves.evaluate(name, measure, times) for curves in self._curves[key]])

    def iterate_curves(
        self, names: Sequence[str], measure: str | None, times: FloatArray, *, mediation: bool
    ) -> Iterator[CurveDraws]:
        """Yield each group's curve and then the contrasts, or under `mediation` only the parts of each contrast."""
        reference = self.levels[0]
        labels = set[str]()
        for name in names:
            event_measure = measure or self.catalog.get_default_measure(name)
            if event_measure in ("survival", "restricted_mean"):  # Competing events share these.
                if (label := self.catalog.format_absorbing_label(name)) in labels:
                    continue
                labels.add(label)
            default_contrast = "ratio" if event_measure == "count" else "difference"
            contrast = (
                "ratio" if event_measure == "hazard_ratio" else self.request.contrast or default_contrast
            )
            draws = {
                level: self._compute_draws(name, event_measure, times, level, level) for level in self.levels
            }
            for level in () if mediation or event_measure == "hazard_ratio" else self.levels:
                yield CurveDraws(name, event_measure, level, "", "", draws[level])
            for level in self.levels[1:]:
                pairs = {"": (draws[level], draws[reference])}
                if mediation:
                    direct = self._compute_draws(name, event_measure, times, level, reference)
                    pairs = {
                        TOTAL: pairs[""],
                        DIRECT: (direct, draws[reference]),
                        INDIRECT: (draws[level], direct),
                    }
                for effect, pair in pairs.items():
                    with np.errstate(all="ignore"):
                        contrast_draws = np.divide(*pair) if contrast == "ratio" else np.subtract(*pair)
                    yield CurveDraws(name, event_measure, level, contrast, effect, contrast_draws)
