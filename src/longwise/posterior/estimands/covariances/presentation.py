"""Conversion of covariance and correlation draws to tables, titles and captions."""

from itertools import combinations

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.families.observation_variance import describe_observation_variance
from longwise.model.parameters import ParameterValues
from longwise.model.structure import MAIN, RESIDUAL_PROCESS
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariances.plan import CovariancePlan, has_gaussian_residual
from longwise.posterior.estimands.covariates.labels import format_value
from longwise.posterior.estimands.results import (
    INTERVAL_DESCRIPTION,
    DerivedResult,
    PlotSpec,
    compute_statistics,
    describe_intervals,
    format_estimates,
    format_threshold_probabilities,
    pivot_texts,
)
from longwise.posterior.summary import format_effect_name


def build_covariance_result(plan: CovariancePlan, values: ParameterValues, chain_count: int) -> DerivedResult:
    context, request = plan.context, plan.request
    entries = [*plan.compute_entries(values), *plan.list_autocorrelations(values)]
    statistic_name = "correlation" if request.correlation else "covariance"
    is_autocorrelation = np.array([entry.section == "autocorrelation" for entry in entries])
    is_variance = np.array([entry.first == entry.second for entry in entries]) & ~is_autocorrelation
    names = [
        [
            context.design.responses[variable.response_key.response_index].name
            for variable in (entry.first, entry.second)
        ]
        for entry in entries
    ]
    fixed_values = plan.format_fixed_values()
    draws = stack_draws([entry.draws for entry in entries], chain_count)
    table = pd.DataFrame(
        {
            "kind": np.where(is_autocorrelation, "autocorrelation", statistic_name),
            "units": [
                "" if has_no_units else entry.section
                for has_no_units, entry in zip(is_autocorrelation, entries, strict=True)
            ],
            **dict(zip(("outcome", "outcome2"), zip(*names, strict=True), strict=True)),
            "lag": [entry.second.time_offset - entry.first.time_offset for entry in entries],
            "section": [_format_section(plan, entry.section) for entry in entries],
            "row": [entry.first.label for entry in entries],
            "column": [entry.second.label for entry in entries],
            "at": fixed_values,
        }
    ).join(
        compute_statistics(
            draws,
            np.where(is_variance, np.nan, 0),
            imputation_count=plan.context.imputation_count,
            level=request.level,
            threshold=request.threshold,
        )
    )
    texts = {"": format_estimates(table, show_marks=False)} | format_threshold_probabilities(table)
    wide = pivot_texts(
        [
            [": ".join(filter(None, (section, header))) for header in texts for section in table["section"]],
            _format_row_labels(plan, table) * len(texts),
        ],
        table["column"].tolist() * len(texts),
        [text for header in texts for text in texts[header]],
    )
    title = request.title or _format_title(
        plan, statistic_name
    ) + f", at lag {format_value(request.lag)}" * bool(request.lag)
    plot = PlotSpec(
        "heat map", x="column", y="row", panel="section", value_label=statistic_name, reference=0.0
    )
    return DerivedResult(
        "",
        title,
        _format_caption(plan, statistic_name, fixed_values),
        table,
        wide,
        plot if request.correlation else None,
        draws,
    )


def _list_has_residual(context: EstimandContext) -> list[bool]:
    return [
        response.has_residual_process or has_gaussian_residual(context, index)
        for index, response in enumerate(context.design.responses)
    ]


def _format_title(plan: CovariancePlan, statistic_name: str) -> str:
    if plan.component in ("between", "within"):
        return f"{statistic_name.capitalize()}s {plan.component} subjects"
    if plan.component or all(_list_has_residual(plan.context)):
        return f"Total {statistic_name}s"
    return f"{statistic_name.capitalize()}s of the linear predictors"


def _format_row_labels(plan: CovariancePlan, table: pd.DataFrame) -> list[str]:
    process = next((group for group in plan.context.design.groups.values() if group.is_process), None)
    step_label = (
        f"per {format_value(process.step)} of {plan.context.get_label(process.time)}" if process else ""
    )
    return table["row"].where(table["kind"] != "autocorrelation", step_label).tolist()


def _format_section(plan: CovariancePlan, section: str) -> str:
    tables = {response.table for response in plan.context.design.responses} - {MAIN}
    unit = tables.pop() if len(tables) == 1 else "unit"
    return {"different units": f"Not the same {unit}", "same unit": f"Same {unit}"}.get(
        section, section.capitalize()
    )


def _format_caption(plan: CovariancePlan, statistic_name: str, fixed_values: str) -> str:
    context, lag = plan.context, plan.request.lag
    has_residuals = plan.component in ("within", "total") or (
        plan.component is None and any(_list_has_residual(context))
    )
    groups = [name for name in plan.groups if name != RESIDUAL_PROCESS]
    sources = [f"the effects of {', '.join(map(context.get_label, groups))}"] * bool(groups) + [
        "the residuals"
    ] * has_residuals
    component_description = {
        "between": "of the subjects' own means",
        "within": "of the deviations from each subject's own mean",
        "total": "of single observations",
        None: "on the link scale",
    }[plan.component]
    clauses = [
        f"{statistic_name.capitalize()}s {component_description}, given the covariates",
        f"from {' and '.join(sources)}" * bool(sources),
        f"each column's outcome {format_value(lag)} later in {context.get_label(context.time or '')} than each row's"
        * bool(lag),
        f"at {fixed_values}" * bool(fixed_values),
    ]
    return f"{', '.join(filter(None, clauses))}, as {describe_intervals(plan.request.level)}.{describe_scales(plan)}"


def describe_scales(plan: CovariancePlan) -> str:
    """Return one sentence for each scale that differs from its outcomes' original scale."""
    outcomes_by_scale: dict[str, list[str]] = {}
    for response in plan.context.design.responses if plan.component else ():
        scale = describe_observation_variance(response.family, response.data)
        if plan.component == "between" or response.has_residual_process:
            scale = f"the {response.family.link} scale" * (response.family.link != "identity")
        outcomes_by_scale.setdefault(scale, []).append(plan.context.get_label(response.outcome))
    return "".join(
        f" For {', '.join(dict.fromkeys(names))}, this is on {scale}."
        for scale, names in outcomes_by_scale.items()
        if scale
    )


def stack_draws(draws: list[FloatArray], chain_count: int) -> FloatArray:
    """Stack arrays of the shape (chains * draws,) into (chains, draws, arrays)."""
    return np.stack(draws, axis=1).reshape(chain_count, -1, len(draws))


def build_effect_correlation_result(
    context: EstimandContext, group_name: str, values: ParameterValues, chain_count: int
) -> DerivedResult:
    """Tabulate the correlations between the random effects of one group, such as its intercepts and slopes."""
    group, is_univariate = context.design.groups[group_name], len(context.design.responses) == 1
    labels = [
        format_effect_name("" if is_univariate else context.get_label(outcome), context.get_label(term))
        for outcome, term in group.effects
    ]
    pairs = sorted(
        [(i, i) for i in range(len(labels))]
        + [pair for block in group.blocks for pair in combinations(block, 2)]
    )
    table = pd.DataFrame(
        [(group_name, labels[i], labels[j]) for i, j in pairs], columns=["group", "row", "column"]
    )
    draws = stack_draws([values.correlation[group_name][:, i, j] for i, j in pairs], chain_count)
    table = table.join(
        compute_statistics(
            draws,
            np.array([np.nan if i == j else 0 for i, j in pairs]),
            imputation_count=context.imputation_count,
        )
    )
    wide = pivot_texts([table["row"].tolist()], table["column"].tolist(), format_estimates(table))
    caption = (
        f"Correlations between the latent effects of {context.get_label(group_name)}, as {INTERVAL_DESCRIPTION}; "
        "* marks an interval that excludes 0."
    )
    plot = PlotSpec("heat map", x="column", y="row", value_label="correlation", reference=0.0)
    return DerivedResult(
        "",
        f"Correlations of the effects of {group_name}",
        caption,
        table,
        wide[[label for label in labels if label in wide]],
        plot,
    )
