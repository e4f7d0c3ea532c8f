"""The rows of a private table that depend on one subject's values alone."""

from dataclasses import replace

import numpy as np

from longwise.arrays import BoolArray, FloatArray
from longwise.model.parameters import ParameterValues, flatten_values, unflatten_values
from longwise.posterior.estimands.disclosure import find_changed_estimates
from longwise.posterior.estimands.quantities.plan import QuantityPlan


def find_withheld_contrasts(plan: QuantityPlan, values: ParameterValues) -> list[BoolArray]:
    """Return a mask over the contrasts for each quantity."""
    pairs = zip(plan.quantities, _evaluate_shift(plan, values), strict=True)
    return [
        find_changed_estimates(plan.compute_contrasts(quantity, profile_values))
        for quantity, profile_values in pairs
    ]


def find_withheld_profiles(plan: QuantityPlan, values: ParameterValues) -> list[BoolArray]:
    """Return a mask of the shape (contrasts, profiles per contrast) for each quantity."""
    return list(map(find_changed_estimates, _evaluate_shift(plan, values)))


def _evaluate_shift(plan: QuantityPlan, values: ParameterValues) -> list[FloatArray]:
    """Return each quantity's profile values at one draw, without and with `EstimandContext.single_subject_shift`.

    Every subject contributes to an average over the subjects, which discloses no more than a sample mean
    does. The subjects that determine the shift are therefore excluded here: a profile's value changes only if
    their data also determine the predictions for other subjects, as at a visit that no one else in their arm
    attended.
    """
    context = plan.context
    if not context.is_private or not context.single_subject_parameter_shift.any():
        return [np.ones((2, *plan.profile_indices.shape))] * len(plan.quantities)
    shift, subject_indices = context.single_subject_shift
    first_draw = np.array([draws[0] for draws in flatten_values(context.design, values)])
    distribution = plan.get_distribution(
        replace(
            unflatten_values(context.design, np.array([first_draw, first_draw + shift])),
            imputed=values.select_draws([0, 0]).imputed,
        )
    )
    means = plan.exclude_subjects(subject_indices)
    return [plan.evaluate_profiles(quantity, distribution, means) for quantity in plan.quantities]
