"""Subject-level random effects and fitted curves.

They identify participants, so a report includes them only on request.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.errors import ModelError, format_suggestion
from longwise.model.parameters import ParameterValues
from longwise.model.predictors import compute_linear_predictors, index_entries
from longwise.model.structure import MAIN, RESIDUAL_PROCESS, Response, join_labels
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.results import compute_statistics
from longwise.posterior.result import Posterior
from longwise.simulation.effects import Effects
from longwise.simulation.outcomes import get_family_arguments


def count_stored_draws(posterior: Posterior) -> tuple[int, int]:
    """Return the number of chains, and the number of draws per chain whose random effects are stored."""
    samples = posterior.samples
    if not posterior.design.groups or not samples.effects:
        raise ModelError("This fit has no latent effects. Add a group, such as (1 | id), to its formula.")
    return len(samples.values), len(samples.effect_draw_indices)


def get_stored_draw(posterior: Posterior, chain: int, draw_index: int) -> tuple[ParameterValues, Effects]:
    """Return the global parameters and random effects of one stored draw. Without groups, every draw is stored."""
    samples = posterior.samples
    global_index = samples.effect_draw_indices[draw_index] if samples.effects else draw_index
    effects = {name: array[chain, draw_index] for name, array in samples.effects.items()}
    return samples.build_values(posterior.design, chain, global_index), effects


def prepend_labels(labels: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Join `labels` and `table` by row. A label column whose name is also in `table` gets the suffix `_`."""
    return labels.reset_index(drop=True).rename(columns={name: f"{name}_" for name in table}).join(table)


def summarize_effects(posterior: Posterior, group: str | None = None) -> pd.DataFrame:
    """Return one row per level and effect of `group`, by default the subjects' group, on the link scale."""
    chain_count, draw_count = count_stored_draws(posterior)
    design, groups = posterior.design, posterior.design.groups
    if group is None:
        group = min(
            groups, key=lambda name: (groups[name].columns != design.subject, groups[name].is_process)
        )
    if group not in groups:
        raise ModelError(
            f"There is no group '{group}'.{format_suggestion(group, groups)} The groups are {', '.join(groups)}."
        )
    labels = groups[group].labels
    names = pd.DataFrame(list(groups[group].effects), columns=["outcome", "term"])
    table = compute_statistics(
        posterior.samples.effects[group].reshape(chain_count, draw_count, -1).astype(float),
        0.0,
        imputation_count=posterior.samples.imputation_count,
    )
    names = names.iloc[np.tile(np.arange(len(names)), len(labels))].reset_index(drop=True)
    return prepend_labels(
        labels.iloc[np.repeat(np.arange(len(labels)), len(groups[group].effects))], names.join(table)
    )


def summarize_curves(posterior: Posterior, subjects: str | Iterable[str] | None = None) -> pd.DataFrame:
    """Return each outcome's mean at each row of `subjects`, given their random effects.

    For a unit-level outcome it is the average over the row's units.
    """
    chain_count, draw_count = count_stored_draws(posterior)
    context, design = EstimandContext(posterior.prepared_model), posterior.design
    labels = pd.DataFrame(
        {name: context.table.read_ids(name) for name in design.subject or ()}, index=range(len(context.table))
    )
    is_requested = np.ones(len(labels), bool) if subjects is None else _select_subject_rows(labels, subjects)
    if context.time:
        labels[context.time] = context.get_values(context.time)
    entry_rows = [
        design.records[response.table].row[index_entries(design, response).record_index]
        for response in design.responses
    ]
    rows = [np.unique(main_rows[is_requested[main_rows]]) for main_rows in entry_rows]
    means = [np.empty((chain_count, draw_count, len(response_rows))) for response_rows in rows]
    imputations = [posterior.select_imputation(index) for index in range(context.imputation_count)]
    for chain, draw_index in np.ndindex(chain_count, draw_count):
        imputation_index, own_chain = divmod(chain, chain_count // len(imputations))
        imputation = imputations[imputation_index]
        values, effects = get_stored_draw(imputation, own_chain, draw_index)
        effects.pop(RESIDUAL_PROCESS, None)
        for response_index, eta in enumerate(compute_linear_predictors(imputation.design, values, effects)):
            response = imputation.design.responses[response_index]
            mean = response.family.mean(
                eta,
                *get_family_arguments(
                    response, values.family[response_index], index_entries(design, response)
                ),
            )
            means[response_index][chain, draw_index] = (
                np.bincount(entry_rows[response_index], mean)[rows[response_index]]
                / np.bincount(entry_rows[response_index])[rows[response_index]]
            )
    tables = [
        prepend_labels(
            labels.iloc[response_rows],
            _tabulate_observed(
                [imputation.design.responses[index] for imputation in imputations], response_rows
            ).join(
                compute_statistics(mean, imputation_count=len(imputations)).drop(
                    columns=["no_effect", "p_above", "p_below", "marked"]
                )
            ),
        )
        for index, (response_rows, mean) in enumerate(zip(rows, means, strict=True))
        if len(response_rows) and index in design.analysis_responses and response.family.support != "nominal"
    ]
    if not tables:
        raise ModelError("curves: no outcome has a mean at these rows. For a nominal outcome, use predict.")
    return pd.concat(tables, ignore_index=True)


def _tabulate_observed(imputations: list[Response], rows: np.ndarray) -> pd.DataFrame:
    """`imputations` has one response in each data set. A value on which they disagree was not observed."""
    response = imputations[0]
    y = np.where(np.ptp([imputation.y for imputation in imputations], axis=0) > 0, np.nan, response.y)
    observed_values: FloatArray = np.full(len(rows), np.nan)
    if response.table == MAIN:
        observed_values = y[np.searchsorted(response.records, rows)]
    return pd.DataFrame({"outcome": response.name, "observed": observed_values})


def _select_subject_rows(labels: pd.DataFrame, subjects: str | Iterable[str]) -> np.ndarray:
    """Return a mask of the rows of `subjects`. A subject with several id columns is written `a:b`."""
    ids = join_labels(labels, ":")
    names = [
        str(name)
        for name in (
            subjects if isinstance(subjects, Iterable) and not isinstance(subjects, str) else [subjects]
        )
    ]
    if not names:
        raise ModelError("subjects is empty. Omit it to select all subjects.")
    if unknown := set(names) - set(ids):
        raise ModelError(f"The fit has no subject '{min(unknown)}'.")
    return ids.isin(names).to_numpy()
