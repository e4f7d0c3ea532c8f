"""Warnings that name the levels at which an outcome is separated. They contain counts, but no ids."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, IntArray
from longwise.design.design import Design
from longwise.design.encoding.scope import format_count, format_level
from longwise.design.priors.keys import format_list
from longwise.families.monotonicity import describe_observations
from longwise.families.ordinal import OrdinalFamily
from longwise.model.structure import MAIN, Response

_CONSEQUENCE = (
    "This is separation: only the prior bounds some coefficients on one side, so an estimate that rests on "
    "them is not marked as excluding no effect. Pool levels, or state a prior that you can justify."
)


def format_separation_warnings(
    design: Design,
    response: Response,
    predictor_index: int,
    is_informative: BoolArray,
    is_separated: BoolArray,
    is_unbounded: BoolArray,
) -> Iterator[str]:
    """Describe the separation of the predictor `response.predictors[predictor_index]`.

    `is_informative` and `is_separated` are masks over the observations, and `is_unbounded` over the coefficients.
    """
    if isinstance(family := response.family, OrdinalFamily):
        categories = family.get_category_indices(response.y[is_informative])
        if empty_categories := [*family.labels[: categories.min()], *family.labels[categories.max() + 1 :]]:
            yield (
                f"{response.name}: no row has the category {format_list(empty_categories)}, so only the prior bounds the "
                "cutpoint next to it."
            )
    if not is_separated.any():
        return
    coefficients = response.predictors[predictor_index].coefficients
    terms = sorted({(), *(design.coefficient_columns[index] for index in coefficients)}, key=_get_term_order)
    findings, is_explained = [], np.zeros(len(is_separated), bool)
    patterns = describe_observations(response.family, predictor_index, response.y, response.data)
    for term in terms:
        labels_by_pattern: dict[str, list[str]] = {}
        for label, indices in _iterate_levels(design, response, term, is_informative, is_separated):
            if not is_explained[indices].all() and len(set(patterns[indices])) == 1:
                is_explained[indices] = True
                rows = format_count(len(indices), "row")
                labels_by_pattern.setdefault(patterns[indices[0]], []).append(f"{label} ({rows})")
        findings += [f"{pattern} {format_list(labels)}" for pattern, labels in labels_by_pattern.items()]
    if unexplained_count := np.count_nonzero(is_separated & ~is_explained):
        unbounded = coefficients[is_unbounded[coefficients]]
        columns = dict.fromkeys(name for index in unbounded for name in design.coefficient_columns[index])
        rows = format_count(unexplained_count, "other row" if findings else "row")
        findings.append(f"{rows} predicted perfectly by {format_list(columns) or 'the intercept'}")
    yield f"{response.name}: {'; '.join(findings)}. {_CONSEQUENCE}"


def _get_term_order(term: tuple[str, ...]) -> tuple[int, tuple[str, ...]]:
    return len(term), term


def _iterate_levels(
    design: Design,
    response: Response,
    term: tuple[str, ...],
    is_informative: BoolArray,
    is_separated: BoolArray,
) -> Iterator[tuple[str, IntArray]]:
    """Yield the label and the observations of each level of `term` whose observations are all separated.

    A level that only one subject has is omitted, since naming it would disclose that subject's outcome.
    """
    indices = np.flatnonzero(is_informative)
    if not term:
        if is_separated[indices].all():
            yield "in the data", indices
        return
    records = design.records[response.table]
    frame = records.frame[list(term)].iloc[response.records[indices]].reset_index(drop=True)
    if any(design.covariates[name].kind != "factor" and frame[name].nunique() > 2 for name in term):
        return
    subject_ids = design.records[MAIN].frame[list(design.subject or ())]
    main_rows = records.row[response.records[indices]]
    for key, members in frame.groupby(list(term), observed=True).indices.items():
        if is_separated[indices[members]].all() and _has_several_subjects(subject_ids, main_rows[members]):
            values = key if isinstance(key, tuple) else (key,)
            pairs = (f"{name} = {format_level(value)}" for name, value in zip(term, values, strict=True))
            yield f"at {' and '.join(pairs)}", indices[members]


def _has_several_subjects(subject_ids: pd.DataFrame, rows: IntArray) -> bool:
    """Where `subject_ids` has no columns, each row is a subject."""
    rows = np.unique(rows)
    return len(rows if subject_ids.columns.empty else subject_ids.iloc[rows].drop_duplicates()) > 1
