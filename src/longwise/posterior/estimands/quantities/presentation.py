"""Conversion of a quantity's draws to its tidy table, wide table and plot specification."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray
from longwise.errors import ModelError
from longwise.model.parameters import ParameterValues
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.quantities.captions import (
    WITHHELD,
    describe_quantity,
    format_caption,
    format_contrast_name,
    format_withheld_note,
    list_exposures,
)
from longwise.posterior.estimands.quantities.contrasts import Contrast
from longwise.posterior.estimands.quantities.plan import NO_EFFECT, DerivedQuantity, QuantityPlan
from longwise.posterior.estimands.quantities.prior_dependence import (
    PRIOR_DEPENDENCE_CAPTION,
    find_prior_dependent_estimates,
)
from longwise.posterior.estimands.quantities.screening import find_withheld_contrasts
from longwise.posterior.estimands.results import (
    STATISTIC_COLUMNS,
    THRESHOLD_COLUMNS,
    DerivedResult,
    PlotSpec,
    compute_statistics,
    format_estimates,
    format_threshold_probabilities,
    pivot_texts,
)

_MAX_WIDE_COLUMNS = 7
_RESERVED_COLUMNS = (
    "quantity",
    "label",
    "covariate",
    "level",
    "row",
    "series",
    "contrast",
    "subject",
    "enrolled",
    "scale",
    "at",
)
_SINGLE_SUBJECT_CAPTION = (
    " Estimates that rest on one subject's values alone are withheld. If that is for a rare reference level, "
    "choose another in [reference]."
)
TableRow = tuple[DerivedQuantity, Contrast]


def build_quantity_result(plan: QuantityPlan, values: ParameterValues, chain_count: int) -> DerivedResult:
    """Tabulate `plan`. The table is empty if the model has none of the effects, or if all levels are withheld."""
    table_rows: list[TableRow] = []
    statistic_tables, draw_arrays, withheld_flags = [], [], list[bool]()
    has_suppressed_mark = False
    for quantity, draws, is_withheld, is_prior_dependent in _evaluate_quantities(plan, values):
        # Under `each`, a covariate that is not in an outcome's formula gets no row.
        retained_indices = np.flatnonzero(
            ((draws != NO_EFFECT.get(quantity.contrast_kind)).any(axis=0) | (not plan.request.each))
            & plan.select_contrasts(quantity)
        )
        if len(retained_indices):
            has_moments = plan.mean_kind == "typical" or all(
                response.family.link != "log" for response in quantity.responses
            )
            if functional := quantity.expression.functional:
                has_moments = functional.get_link() != "log"
            retained_draws = np.where(is_withheld, np.nan, draws)[:, retained_indices].reshape(
                chain_count, -1, len(retained_indices)
            )
            draw_arrays.append(retained_draws)
            statistic_tables.append(
                compute_statistics(
                    retained_draws,
                    quantity.no_effect,
                    has_moments=has_moments,
                    imputation_count=plan.context.imputation_count,
                    level=plan.request.level,
                    threshold=plan.request.threshold,
                )
            )
            has_suppressed_mark |= bool(
                (statistic_tables[-1]["marked"] & is_prior_dependent[retained_indices]).any()
            )
            statistic_tables[-1]["marked"] &= ~is_prior_dependent[retained_indices]
            withheld_flags += is_withheld[retained_indices].tolist()
            table_rows += [(quantity, plan.grid.contrasts[index]) for index in retained_indices]
    title = plan.request.title or describe_quantity(plan)
    if not statistic_tables:
        return DerivedResult(
            "",
            title,
            format_withheld_note(plan) or "The model allows no such effect.",
            make_empty_table(),
            pd.DataFrame(),
        )
    table = _build_label_columns(plan, table_rows).join(pd.concat(statistic_tables, ignore_index=True))
    texts = [
        WITHHELD if is_withheld else text
        for is_withheld, text in zip(withheld_flags, format_estimates(table), strict=True)
    ]
    caption = (
        format_caption(plan, table)
        + _SINGLE_SUBJECT_CAPTION * any(withheld_flags)
        + PRIOR_DEPENDENCE_CAPTION * has_suppressed_mark
    )
    if probabilities := format_threshold_probabilities(table):
        wide = _build_long_table(plan, table_rows, {"Estimate": texts} | probabilities)
    else:
        wide = _build_wide_table(plan, table_rows, texts)
    return DerivedResult(
        "", title, caption, table, wide, _build_plot_spec(plan, table), np.concatenate(draw_arrays, axis=2)
    )


def make_empty_table() -> pd.DataFrame:
    return pd.DataFrame(columns=["quantity", *STATISTIC_COLUMNS])


def _evaluate_quantities(
    plan: QuantityPlan, values: ParameterValues
) -> Iterator[tuple[DerivedQuantity, FloatArray, BoolArray, BoolArray]]:
    """Yield each quantity with its draws, the mask of withheld contrasts and the mask of prior-dependent ones."""
    if plan.grid.contrasts:
        draws, null_values = plan.compute_draws(values), [quantity.no_effect for quantity in plan.quantities]
        separation = None if np.isnan(null_values).all() else plan.context.separation
        prior_dependent = find_prior_dependent_estimates(
            separation, values, plan.compute_draws, draws, null_values, plan.request.level
        )
        yield from zip(
            plan.quantities, draws, find_withheld_contrasts(plan, values), prior_dependent, strict=True
        )


def escape_column_name(name: str) -> str:
    """Return the tidy table's column for the covariate `name`."""
    return f"{name}_" if name in (*_RESERVED_COLUMNS, *STATISTIC_COLUMNS, *THRESHOLD_COLUMNS) else name


def _build_label_columns(plan: QuantityPlan, table_rows: list[TableRow]) -> pd.DataFrame:
    context, varied = plan.context, list(plan.grid.varied)
    columns: dict[str, object] = {
        "quantity": [quantity.name for quantity, _ in table_rows],
        "label": [quantity.label for quantity, _ in table_rows],
        **{
            escape_column_name(name): [contrast.values[name] for _, contrast in table_rows] for name in varied
        },
    }
    if plan.request.each:
        columns["covariate"] = [contrast.covariate for _, contrast in table_rows]
        columns["level"] = [contrast.level for _, contrast in table_rows]
    if axis := select_axis_column(plan):
        columns["series"] = [
            _format_varied_values(context, contrast, [name for name in varied if name != axis])
            for _, contrast in table_rows
        ]
    else:
        columns["row"] = [_format_row_label(plan, contrast) for _, contrast in table_rows]
    fixed_values = {quantity: plan.format_fixed_values([quantity]) for quantity in plan.quantities}
    return pd.DataFrame(
        columns
        | {
            "contrast": [format_contrast_name(plan, quantity.contrast_kind) for quantity, _ in table_rows],
            "subject": plan.mean_kind,
            "enrolled": plan.request.enrolled,
            "scale": [
                quantity.scale
                + " per unit of exposure" * bool(list_exposures(plan, [quantity]))
                + f" per unit of {plan.request.slope}" * bool(plan.request.slope)
                for quantity, _ in table_rows
            ],
            "at": [fixed_values[quantity] for quantity, _ in table_rows],
        }
    )


def _format_row_label(plan: QuantityPlan, contrast: Contrast) -> str:
    varied_values = _format_varied_values(plan.context, contrast, list(plan.grid.varied))
    return ": ".join(
        filter(None, (varied_values, plan.context.get_label(contrast.covariate), contrast.level))
    )


def _format_varied_values(context: EstimandContext, contrast: Contrast, names: list[str]) -> str:
    return ", ".join(context.format_full_label(name, contrast.values[name]) for name in names)


def select_axis_column(plan: QuantityPlan) -> str | None:
    """Return the varied column for the horizontal axis of a profile plot, or None."""
    context, varied = plan.context, plan.grid.varied
    ordered_time = context.time if context.design.roles.is_time_ordered else None
    ordered_columns = [
        name
        for name, values in varied.items()
        if len(values) > 1
        and (name == ordered_time or not (context.is_factor(name) or context.is_indicator(name)))
    ]
    return (
        None
        if plan.request.each or not ordered_columns
        else min(ordered_columns, key=lambda name: name != context.time)
    )


def _build_long_table(
    plan: QuantityPlan, table_rows: list[TableRow], texts: dict[str, list[str]]
) -> pd.DataFrame:
    """Return a table with one row for each estimate, and one column for each key of `texts`."""
    row_labels = [(*quantity.facets, _format_row_label(plan, contrast)) for quantity, contrast in table_rows]
    return pivot_texts(
        list(zip(*row_labels * len(texts), strict=True)),
        [header for header in texts for _ in table_rows],
        [text for header in texts for text in texts[header]],
    )


def _build_wide_table(plan: QuantityPlan, table_rows: list[TableRow], texts: list[str]) -> pd.DataFrame:
    context, varied = plan.context, plan.grid.varied
    outcome_labels, unit_labels = zip(*(quantity.facets for quantity, _ in table_rows), strict=True)
    contrasts = [contrast for _, contrast in table_rows]
    # A compared column with one value other than its reference is named in the caption instead.
    names = [name for name in varied if len(varied[name]) > 1 or name not in plan.grid.references]
    if plan.request.each:
        sections = [
            ", ".join(filter(None, (unit_label, _format_varied_values(context, contrast, names))))
            for unit_label, contrast in zip(unit_labels, contrasts, strict=True)
        ]
        covariates = [context.get_label(contrast.covariate) for contrast in contrasts]
        return pivot_texts(
            [sections, covariates, [contrast.level for contrast in contrasts]], outcome_labels, texts
        )
    header_columns = sorted(
        (name for name in names if len(varied[name]) <= _MAX_WIDE_COLUMNS),
        key=lambda name: name != context.time,
    )[:1]
    row_labels = [
        _format_varied_values(context, contrast, [name for name in names if name not in header_columns])
        for contrast in contrasts
    ]
    headers = [
        _format_varied_values(context, contrast, header_columns) or "Estimate" for contrast in contrasts
    ]
    return pivot_texts([outcome_labels, unit_labels, row_labels], headers, texts)


def _build_plot_spec(plan: QuantityPlan, table: pd.DataFrame) -> PlotSpec:
    contrast_kinds = {quantity.contrast_kind for quantity in plan.quantities}
    null_values = table["no_effect"].dropna().unique()
    shared_options: dict[str, Any] = {
        "level": plan.request.level,
        "value_label": " or ".join(table["contrast"].unique())
        or f"{plan.mean_kind} {'slope' if plan.request.slope else 'mean'}",
        "is_log_scale": contrast_kinds <= {"ratio", "odds ratio"}
        and bool((table["lower"].dropna() > 0).all()),
        "reference": float(null_values[0])
        if len(null_values) == 1 and table["no_effect"].notna().all()
        else None,
    }
    if axis := select_axis_column(plan):
        colour = "series" if table["series"].nunique() > 1 else None
        return PlotSpec("profile", x=escape_column_name(axis), colour=colour, panel="label", **shared_options)
    if table["row"].nunique() == 1:
        return PlotSpec("forest", y="label", **shared_options)
    return PlotSpec("forest", y="row", panel="label", **shared_options)


def require_rows(result: DerivedResult, location: str) -> DerivedResult:
    if result.table.empty:
        raise ModelError(f"{location}: each: no formula of these outcomes has those covariates.")
    return result
