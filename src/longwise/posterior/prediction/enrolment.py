"""Determines which enrolment constraints apply to new rows, and adjusts the predicted means for them."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray
from longwise.design import Design
from longwise.model.constraints import find_unresolved_constraints, get_remainder_totals, mark_constraints
from longwise.model.predictors import index_entries
from longwise.model.structure import MAIN, Response
from longwise.posterior.prediction.observed_values import find_informative_values
from longwise.posterior.segments import make_segment_sum_matrix


def select_applicable_constraints(
    fitted: Design, design: Design, is_known: BoolArray, has_all_units: BoolArray
) -> Design:
    """Remove from `design` the constraints that do not apply to its rows.

    A subject in the row mask `is_known` satisfied the rule in the fit, so its constraint applies only if the
    new rows equal the fitted ones. No constraint applies to a row outside `has_all_units`, whose sum is
    incomplete.
    """
    if not design.constraint_count:
        return design
    is_applicable = ~_find_constraints_with_rows(design, is_known) | _hash_constraints(design).isin(
        _hash_constraints(fitted)
    )
    is_applicable = np.append(is_applicable, False)
    responses = []
    for response in design.responses:
        if response.table != MAIN:
            is_applicable[
                response.constraint_index[
                    ~has_all_units[design.records[response.table].row[response.records]]
                ]
            ] = False
    for response in design.responses:
        responses.append(
            replace(
                response,
                constraint_index=np.where(
                    is_applicable[response.constraint_index], response.constraint_index, -1
                ),
            )
        )
    return replace(design, responses=tuple(responses))


def _find_constraints_with_rows(design: Design, row_mask: BoolArray) -> BoolArray:
    """Return a mask of the constraints that include an observation in the rows of `row_mask`."""
    masks = [row_mask[design.records[response.table].row[response.records]] for response in design.responses]
    return mark_constraints(design, masks)[:-1]


def _hash_constraints(design: Design) -> pd.Index:
    """Return a hash of each constraint's subject and of the times and covariates of its observations."""
    hash_sums = np.zeros(design.constraint_count + 1, np.uint64)
    id_columns = [*(design.subject or ()), *(group.time for group in design.groups.values() if group.time)]
    row_hashes = pd.util.hash_pandas_object(
        design.records[MAIN].frame[id_columns].astype(str), index=False
    ).to_numpy()
    for response_index, response in enumerate(design.responses):
        records, observation_indices = (
            design.records[response.table],
            np.flatnonzero(response.constraint_index >= 0),
        )
        columns = pd.DataFrame(response.predictors[0].matrix[observation_indices].round(9) + 0.0)
        columns = columns.assign(
            response=response_index, row_hash=row_hashes[records.row[response.records[observation_indices]]]
        )
        hashes = pd.util.hash_pandas_object(columns, index=False).to_numpy()
        np.add.at(
            hash_sums,
            response.constraint_index[observation_indices],
            hashes * records.size[response.records[observation_indices]].astype(np.uint64),
        )
    return pd.Index(hash_sums[:-1])


def _mark_positive_constraints(design: Design) -> BoolArray:
    """Mark the constraints that include a positive count, or a count of a positive remainder."""
    masks = [
        (response.y > 0) | (get_remainder_totals(design, response.remainder) > 0)
        for response in design.responses
    ]
    return mark_constraints(design, masks)


def _retain_constraints(design: Design, get_retained_mask: Callable[[Response], BoolArray]) -> Design:
    responses = (
        replace(
            response, constraint_index=np.where(get_retained_mask(response), response.constraint_index, -1)
        )
        for response in design.responses
    )
    return replace(design, responses=tuple(responses))


def select_unmet_constraints(design: Design) -> Design:
    """Drop the constraints whose sum is known to be positive, and restrict the others to the missing counts."""
    is_unresolved = find_unresolved_constraints(design)
    return _retain_constraints(
        design, lambda response: np.isnan(response.y) & is_unresolved[response.constraint_index]
    )


def remove_constraints(design: Design) -> Design:
    return _retain_constraints(design, lambda response: np.zeros(len(response.y), bool))


def select_informative_constraints(design: Design, is_known: BoolArray) -> Design:
    """Retain the constraints that enter the likelihood of the observed counts.

    Those include an observed count, are not violated, and have no row in `is_known`, whose subjects satisfied
    them in the fit.
    """
    is_observed = [find_informative_values(response) for response in design.responses]
    has_missing = mark_constraints(design, [~mask for mask in is_observed])
    is_active = (
        mark_constraints(design, is_observed)
        & (_mark_positive_constraints(design) | has_missing)
        & np.append(~_find_constraints_with_rows(design, is_known), False)
    )
    return _retain_constraints(design, lambda response: is_active[response.constraint_index])


def list_joint_responses(design: Design, requested: Collection[int]) -> list[int]:
    """Return `requested` and the responses that share an enrolment constraint or correlated residuals with them."""
    is_summed, joint_indices = np.zeros(design.constraint_count + 1, bool), set(requested)
    for index in requested:
        is_summed[design.responses[index].constraint_index] = True
    is_summed[-1] = False
    joint_indices.update(
        *(
            response_indices
            for response_indices in design.correlated_residuals
            if joint_indices & set(response_indices)
        )
    )
    return [
        index
        for index, response in enumerate(design.responses)
        if index in joint_indices or is_summed[response.constraint_index].any()
    ]


def list_dependent_responses(design: Design, requested: Collection[int]) -> list[int]:
    """Return the closure of `requested` under `list_joint_responses` and under sharing an outcome, and so its totals."""
    outcomes = {design.responses[index].outcome for index in list_joint_responses(design, requested)}
    indices = [index for index, response in enumerate(design.responses) if response.outcome in outcomes]
    return indices if len(indices) == len(requested) else list_dependent_responses(design, indices)


def compute_enrolled_means(design: Design, rates: list[FloatArray]) -> list[FloatArray]:
    """Return the Poisson means conditional on a positive sum: each of `rates` over 1 - exp(-sum of rates)."""
    if not design.constraint_count or not rates:
        return rates
    constraint_indices = [
        response.constraint_index[index_entries(design, response).observation_index]
        for response in design.responses
    ]
    used_constraints = np.unique(np.concatenate([[-1], *constraint_indices]))
    segment_indices = [
        np.searchsorted(used_constraints, constraint_index) for constraint_index in constraint_indices
    ]
    rate_sums = sum(
        (make_segment_sum_matrix(segment_index, len(used_constraints)) @ rate.T).T
        for segment_index, rate in zip(segment_indices, rates, strict=True)
    )
    positive_probability = np.where(used_constraints < 0, 1, -np.expm1(-rate_sums))
    return [
        rate / positive_probability[:, segment_index]
        for segment_index, rate in zip(segment_indices, rates, strict=True)
    ]
