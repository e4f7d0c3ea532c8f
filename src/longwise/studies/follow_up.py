"""Selects the part of a simulated trial that is observed: after dropout, and at an interim look."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from longwise.arrays import BoolArray, FloatArray
from longwise.errors import ModelError, format_suggestion
from longwise.simulation.dataset import SimulatedTables
from longwise.spec import Model
from longwise.spec.equations import parse_equations
from longwise.studies.cohort import CohortGenerator
from longwise.studies.plan import DropoutSpec


class OutcomeDropout:
    """Diggle and Kenward's selection model: a logistic hazard of dropout at each visit after the first."""

    def __init__(self, spec: DropoutSpec, model: Model, cohort: CohortGenerator) -> None:
        if model.units:
            raise ModelError("[dropout] is not available for a model with [units]. Use rows.dropout.")
        if not model.outcome or any(event.recurrent for event in model.event):
            raise ModelError("[dropout] needs an outcome, and no recurrent event. Use follow_up.loss_rate.")
        outcome_names = [equation.name for equation in parse_equations(model)]
        self._spec, self._outcome = spec, spec.outcome or outcome_names[0]
        if self._outcome not in outcome_names or (spec.outcome is None and len(outcome_names) > 1):
            raise ModelError(
                f"dropout.outcome must be one of: {', '.join(outcome_names)}."
                f"{format_suggestion(spec.outcome or '', outcome_names)}"
            )
        self._subject_column, self._cohort = cohort.require_subject_column(), cohort
        cohort.require_ordered_time()

    def apply(self, simulation: SimulatedTables, rng: np.random.Generator) -> tuple[SimulatedTables, float]:
        """Return `simulation` without the visits from each dropout on, and the proportion of subjects who drop out."""
        spec, data = self._spec, simulation.data
        if not pd.api.types.is_numeric_dtype(data[self._outcome]):
            raise ModelError(f"dropout.outcome: the values of '{self._outcome}' must be numbers.")
        # A visit with several rows, such as one for each eye, has their mean.
        times = self._cohort.read_ordered_times(data)
        visits = data.groupby([self._subject_column, times], observed=True)[self._outcome]
        deviations = visits.mean().astype(float) - spec.center
        by_subject = deviations.groupby(level=0, observed=True)
        previous_deviations = by_subject.ffill().groupby(level=0, observed=True).shift()
        hazard = expit(
            logit(spec.probability)
            + spec.previous * previous_deviations.fillna(0)
            + spec.current * deviations.fillna(0)
        )
        is_dropout = (hazard > rng.random(len(hazard))) & (by_subject.cumcount() > 0)
        dropouts_by_subject = is_dropout.groupby(level=0, observed=True)
        is_absent = (dropouts_by_subject.cumsum() > 0).to_numpy()[visits.ngroup()]
        retained = replace(simulation, data=data[~is_absent].reset_index(drop=True))
        return retained, float(dropouts_by_subject.any().mean())


def draw_accrual_times(data: pd.DataFrame, cohort: CohortGenerator, rng: np.random.Generator) -> FloatArray:
    """Return for each row the proportion of the trial that is recruited when its subject, or cluster, is.

    The declared arms recruit in proportion, as under block randomisation.
    """
    unit_index = pd.factorize(data[next(iter(cohort.cluster_columns), cohort.require_subject_column())])[0]
    units = data[cohort.arm_columns].iloc[np.unique(unit_index, return_index=True)[1]]
    arm_index = (
        units.groupby(cohort.arm_columns).ngroup().to_numpy() if cohort.arm_columns else 0 * units.index
    )
    keys = pd.Series(rng.random(len(units))).groupby(np.asarray(arm_index))
    positions_in_arm = (keys.rank() - 0.5) / keys.transform("size")
    ranks = np.argsort(np.lexsort((rng.random(len(units)), positions_in_arm)))
    return (ranks[unit_index] + 0.5) / len(units)


def select_subjects(
    simulation: SimulatedTables, is_selected: BoolArray, subject_column: str
) -> SimulatedTables:
    """Return the rows in `is_selected`, which are whole subjects, and their units."""
    if is_selected.all():
        return simulation
    data = simulation.data[is_selected].reset_index(drop=True)
    for name in (name for name, frame in simulation.units.items() if subject_column not in frame):
        raise ModelError(f"interim needs the subject, '{subject_column}', in units.{name}.within.")
    units = {
        name: frame[frame[subject_column].isin(data[subject_column])].reset_index(drop=True)
        for name, frame in simulation.units.items()
    }
    return replace(simulation, data=data, units=units)
