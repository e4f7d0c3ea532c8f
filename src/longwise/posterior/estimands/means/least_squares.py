"""The covariate patterns of least-squares means (Searle, Speed and Milliken, 1980), as emmeans defines them.

A numeric covariate is held at its mean over the analysed rows, and the means are averaged over the levels of the
factors. A numeric covariate with two values counts as a factor.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from longwise import limits
from longwise.arrays import FloatArray
from longwise.errors import LimitError, ModelError
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.means.imputed import list_mean_indices
from longwise.posterior.estimands.means.profiles import CovariateProfile
from longwise.spec.quantities import FactorWeights


def check_least_squares_model(context: EstimandContext, location: str) -> None:
    for name in filter(context.get_source_table, context.design.covariates):
        raise ModelError(
            f"{location}: weights: least-squares means are not defined for '{name}', a covariate of units. "
            'Use over = "subjects" instead.'
        )


def compute_least_squares_weights(
    context: EstimandContext,
    profiles: Sequence[CovariateProfile],
    factor_weights: FactorWeights,
    excluded_subjects: Sequence[int],
    location: str,
) -> tuple[pd.DataFrame, FloatArray]:
    """Return the patterns of the covariates that `profiles` do not set, and their weights, which sum to 1."""
    frame = _select_analysed_rows(context, profiles)
    factors = _list_factors(context, frame)
    means = {name: context.compute_row_mean(frame[name]) for name in frame if name not in factors}
    means |= list_mean_indices(context.design, means)
    if not factors:
        return pd.DataFrame(means, index=[0]), np.ones(1)
    if not (is_excluded := np.isin(context.subject_index[frame.index], excluded_subjects)).all():
        frame = frame[~is_excluded]
    if factor_weights == "proportional":
        row_weights = pd.Series(context.row_weights[frame.index], frame.index)
        counts = row_weights.groupby([frame[name] for name in factors], observed=True).sum()
    else:
        levels = [sorted(frame[name].dropna().unique()) for name in factors]
        if math.prod(map(len, levels)) > limits.MAX_DERIVED_ROWS:
            raise LimitError(
                f"{location}: weights: {', '.join(factors)} have more than {limits.MAX_DERIVED_ROWS:,} "
                'combinations of levels. Set some of them in `at`, or use weights = "proportional".'
            )
        counts = pd.Series(1, pd.MultiIndex.from_product(levels, names=factors))
    return counts.index.to_frame(index=False).assign(**means), (counts / counts.sum()).to_numpy()


def describe_least_squares_grid(
    context: EstimandContext,
    profiles: Sequence[CovariateProfile],
    columns: Sequence[str],
    factor_weights: FactorWeights,
) -> str:
    """Format the `columns` that are equal in all `profiles` or are held at their means, and the averaged factors."""
    frame = _select_analysed_rows(context, profiles)
    factors = [name for name in _list_factors(context, frame) if name in columns]
    clauses = []
    for name in (name for name in columns if name not in factors):
        mean = _describe_mean(context, name) if name in frame else None
        values = {profile.get(name, mean) for profile in profiles}
        if len(values) == 1 and (value := values.pop()) is not None:
            clauses.append(context.format_assignment(name, value))
    average = f"averaged over {context.join_labels(factors)} with {factor_weights} weights"
    return ", ".join(clauses + [average] * bool(factors))


def _describe_mean(context: EstimandContext, column: str) -> Any:
    """Return the mean of `column` on the analysed rows, or a description if it differs between the draws."""
    if list_mean_indices(context.design, [column]):
        return "its mean with the imputed values"
    contexts = context.imputations or [context]
    return pd.Series(
        [each.compute_row_mean(each.get_values(column).iloc[each.analysed_rows]) for each in contexts]
    ).mean()


def _select_analysed_rows(context: EstimandContext, profiles: Sequence[CovariateProfile]) -> pd.DataFrame:
    """Return the covariates that `profiles` do not set, on the main rows that have a value of any outcome."""
    determinants = {name for dependency in context.dependencies.values() for name in dependency.determinants}
    unset_columns = [
        name
        for name in context.input_columns
        if (name in context.design.covariates or name in determinants)
        and name not in context.dependencies
        and not all(name in profile for profile in profiles)
    ]
    rows = context.analysed_rows
    return pd.DataFrame({name: context.get_values(name).iloc[rows] for name in unset_columns}, index=rows)


def _list_factors(context: EstimandContext, frame: pd.DataFrame) -> list[str]:
    return [name for name in frame if context.is_factor(name) or frame[name].nunique() == 2]
