"""Averages over subjects whose covariates `mi()` imputes, each at its value in the same posterior draw."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.design.encoding.coding import DesignColumn, build_matrix
from longwise.design.encoding.encoder import Encoder, PredictorLayout
from longwise.design.encoding.scope import Scope
from longwise.design.encoding.variables import Variables
from longwise.design.imputed import build_imputed_terms
from longwise.formula import SyntaxNode
from longwise.formula.expressions import iterate_columns
from longwise.model.structure import MAIN, Predictor
from longwise.posterior.estimands.context import EstimandContext


def get_index_column(column: str) -> str:
    """Return the name of the reference grid's column of indices among the imputed values of `column`."""
    return f"imputed index of {column}"


def add_imputed_indices(context: EstimandContext, frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame`, which has the main table's rows, with a placeholder and an index for each imputed value."""
    for covariate in (
        covariate for covariate in context.design.imputed_covariates if covariate.column in frame
    ):
        values = frame[covariate.column]
        if covariate.is_subject_level:
            values = values.groupby(context.subject_index).transform("first")
        frame = frame.assign(
            **{
                covariate.column: values.mask(covariate.value_index >= 0, values.median()),
                get_index_column(covariate.column): covariate.value_index,
            }
        )
    return frame


def list_mean_indices(design: Design, columns: Container[str]) -> dict[str, int]:
    """Return, by index column, the index that `append_covariate_means` gives to the mean of each of `columns`."""
    return {
        get_index_column(covariate.column): design.imputed_value_count + index
        for index, covariate in enumerate(design.imputed_covariates)
        if covariate.column in columns and design.imputed_value_count
    }


def append_covariate_means(context: EstimandContext, imputed: FloatArray | None) -> FloatArray | None:
    """Append to `imputed`, (draws, values), each covariate's mean on the analysed rows, for least-squares means."""
    if imputed is None or not imputed.size:
        return None
    design, means = context.design, []
    for covariate in design.imputed_covariates:
        response = next(response for response in design.responses if response.name == covariate.name)
        values = pd.Series(response.y, response.records).reindex(range(len(covariate.value_index)))
        if covariate.is_subject_level:
            values = values.groupby(context.subject_index).transform("first")
        observed, indices = values.iloc[context.analysed_rows], covariate.value_index[context.analysed_rows]
        counts = np.bincount(indices[indices >= 0], minlength=imputed.shape[1])
        means.append((observed.sum() + imputed @ counts) / (observed.count() + counts.sum()))
    return np.column_stack([imputed, *means])


def encode_grid(encoder: Encoder, response: str, frame: pd.DataFrame, scope: Scope) -> tuple[Predictor, ...]:
    """Encode `frame`, whose columns `scope` caches, with the terms of the imputed values that it indexes."""
    predictors, layouts = encoder.encode(response, scope), encoder.layouts[response]
    if not _get_value_indices(layouts, frame):
        return predictors
    variables = Variables(encoder._build_evaluator(scope, MAIN), encoder.model)
    build_columns = partial(build_matrix, variables=variables, records=np.arange(len(frame)))
    return add_imputed_terms(predictors, layouts, frame, variables, build_columns)


def add_imputed_terms(
    predictors: Sequence[Predictor],
    layouts: Sequence[PredictorLayout],
    frame: pd.DataFrame,
    variables: Variables,
    build_columns: Callable[[Sequence[DesignColumn]], FloatArray],
) -> tuple[Predictor, ...]:
    """Return `predictors`, which encode the reference grid `frame`, with the terms of its imputed values."""
    value_indices = _get_value_indices(layouts, frame)
    placeholders = {call: variables[call].get_column(0, np.arange(len(frame))) for call in value_indices}
    return tuple(
        replace(
            predictor, imputed_terms=build_imputed_terms(layout, value_indices, placeholders, build_columns)
        )
        for predictor, layout in zip(predictors, layouts, strict=True)
    )


def _get_value_indices(layouts: Sequence[PredictorLayout], frame: pd.DataFrame) -> dict[SyntaxNode, IntArray]:
    nodes = dict.fromkeys(
        node for layout in layouts for column in layout.columns for node, _ in column.components
    )
    return {
        node: frame[index_column].to_numpy(np.int64)
        for node in nodes
        if node.is_call_to("mi") and (index_column := get_index_column(next(iterate_columns(node)))) in frame
    }
