"""A power study's contrast of events: a hazard ratio, or a comparison of two groups' survival."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from longwise.arrays import FloatArray
from longwise.errors import ModelError
from longwise.model.parameters import ParameterValues
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.survival.catalog import EventCatalog
from longwise.posterior.estimands.survival.hazard_ratios import list_hazard_contrasts
from longwise.posterior.estimands.survival.plan import SurvivalPlan
from longwise.posterior.estimands.survival.presentation import MEASURE_LABELS, label_curve
from longwise.posterior.result import PreparedModel
from longwise.spec.quantities import parse_result_spec
from longwise.spec.survival import HazardRatioSpec, SurvivalSpec

_LOCATION = "contrast"


@dataclass(frozen=True)
class EventContrast:
    request: HazardRatioSpec | SurvivalSpec
    compare: tuple[str]  # the covariate or the association that is compared

    def compute_draws(
        self, prepared_model: PreparedModel, values: ParameterValues
    ) -> tuple[tuple[str, float], FloatArray]:
        """Return the contrast's name and its value of no effect, and its value for each draw of `values`."""
        catalog = EventCatalog(EstimandContext(prepared_model), _LOCATION)
        if isinstance(self.request, HazardRatioSpec):
            rows = [
                (
                    (f"the hazard ratio of {labels['label']} for {labels['row']}", 1.0),
                    np.exp(values.coefficients @ vector),
                )
                for labels, vector in list_hazard_contrasts(catalog, self.request, values, _LOCATION)
                if labels["covariate"] == self.compare[0]
            ]
        else:
            request = self.request.model_copy(update={"draws": len(values.coefficients)})
            plan, rows = SurvivalPlan(catalog, request, values, 1, _LOCATION), []
            for curve in plan.iterate_curves(plan.names, request.measure, plan.table_times, mediation=False):
                if curve.contrast:
                    labels = label_curve(plan, curve)
                    name = (
                        f"the {MEASURE_LABELS[curve.measure]} of {labels['label']} at {request.times[0]:g}, "
                        f"{labels['group']},"
                    )
                    rows.append(((name, float(curve.contrast == "ratio")), curve.draws[:, 0]))
        if len(rows) != 1:
            raise ModelError(
                f"{_LOCATION}: there are {len(rows)} comparisons of '{self.compare[0]}', and power needs one. Name one "
                "event in `of`, fix what it interacts with in `at`, or give a coefficient's label instead."
            )
        return rows[0]


def parse_event_contrast(keys: Mapping[str, Any], prepared_model: PreparedModel) -> EventContrast:
    """`keys` are those of `[[survival]]`, or those of `[[hazard_ratio]]` and a term's name as `hazard_ratio`."""
    if "hazard_ratio" in keys:
        other_keys = {key: value for key, value in keys.items() if key != "hazard_ratio"}
        return EventContrast(parse_result_spec(HazardRatioSpec, other_keys), (str(keys["hazard_ratio"]),))
    request = parse_result_spec(SurvivalSpec, keys)
    if len(request.times) != 1 or request.mediation:
        raise ModelError(f"{_LOCATION}: give one time, as in times = 5, and no mediation.")
    if not (by := request.by or prepared_model.design.roles.arm):
        raise ModelError(f"{_LOCATION}: the model has no arm. Name the column to compare as `by`.")
    return EventContrast(request.model_copy(update={"by": by}), (by,))
