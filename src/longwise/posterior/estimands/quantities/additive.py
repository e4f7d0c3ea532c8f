"""Finds the contrasts of `each` that are the same for every subject, so that one subject gives their average.

A step in an additive covariate adds one constant to every subject's linear predictor. That adds a constant to
a linear mean, and multiplies an exponential mean by a constant. Averaging such contrasts over the subjects
would cost rows times the square of the number of covariates.
"""

from collections.abc import Sequence

import numpy as np

from longwise.arrays import BoolArray
from longwise.formula.expressions import iterate_by_columns, iterate_columns
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.means.integrals import is_exponential, is_linear
from longwise.posterior.estimands.means.predictor_distribution import PredictorDistribution
from longwise.posterior.estimands.means.reference_grid import EncodedResponse
from longwise.posterior.estimands.quantities.contrasts import Contrast
from longwise.spec.quantities import QuantitySpec

_MIN_ADDITIVE_CONTRASTS = 8  # With fewer, a second reference grid costs more than it saves.


def find_additive_contrasts(
    context: EstimandContext, request: QuantitySpec, contrasts: Sequence[Contrast]
) -> BoolArray:
    """Return a mask of the `contrasts` that step an additive covariate in an average over subjects."""
    is_additive = np.zeros(len(contrasts), bool)
    if not request.each or request.over != "subjects" or request.slope or request.enrolled:
        return is_additive
    columns = _find_additive_columns(context)
    is_additive[:] = [contrast.covariate in columns for contrast in contrasts]
    if not is_additive.all():
        # The other contrasts keep one additive step. If all their profiles set the same column, their average
        # would also include the subjects who lack that column.
        is_additive[is_additive.argmax()] = False
    return is_additive & (is_additive.sum() >= _MIN_ADDITIVE_CONTRASTS)


def _find_additive_columns(context: EstimandContext) -> set[str]:
    """Return the main table's covariates that occur only in first predictors, in fixed terms of no other column."""
    excluded = {context.time, *context.dependencies}
    excluded.update(name for dependency in context.dependencies.values() for name in dependency.determinants)
    for equation in context.design.encoder.equations.values():
        first, *others = equation.right_sides
        nodes = [*first.offsets, *(node for side in others for node in side.iterate_variables())]
        nodes += [node for group in first.groups for term in group.terms for node in term]
        nodes += equation.residual.iterate_variables() if equation.residual else ()
        for term in (*first.terms, *first.shared):
            columns = {name for node in term for name in (*iterate_columns(node), *iterate_by_columns(node))}
            if len(columns) > 1:
                excluded |= columns
        excluded.update(name for node in nodes for name in iterate_columns(node))
    return {name for name in context.design.covariates if not context.get_source_table(name)} - excluded


def is_contrast_constant(
    distribution: PredictorDistribution, encoded: EncodedResponse, contrast_kind: str, *, is_link_scale: bool
) -> bool:
    """Return whether the "difference" or "ratio" for a shift of the first predictor is the same on every row."""
    if is_link_scale:
        return contrast_kind == "difference"
    if encoded.data:  # The bounds of a truncated family may differ between rows.
        return False
    if contrast_kind == "difference":
        return is_linear(distribution, encoded)
    return contrast_kind == "ratio" and is_exponential(distribution, encoded)
