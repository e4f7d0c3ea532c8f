"""An estimand's tables for publication, its caption, and its tipping point."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from longwise.design.encoding.scope import format_count
from longwise.posterior.estimands.dropout.plan import EstimandPlan
from longwise.posterior.estimands.dropout.strategies import REFERENCE_BASED_STRATEGIES
from longwise.posterior.estimands.quantities.captions import WITHHELD
from longwise.posterior.estimands.results import (
    MAX_FINDINGS,
    DerivedResult,
    PlotSpec,
    Priority,
    describe_estimates,
    format_estimates,
    format_mean,
    pivot_texts,
)

_PRIVATE_COLUMNS = ["estimate", "se", "lower", "upper", "df", "p_value", "mcse", "mean", "reference_mean"]
_INFORMATION_ANCHORING = (
    "Under a reference-based strategy Rubin's variance is information-anchored: it exceeds the estimator's "
    "sampling variance on purpose, so that the assumption adds no information."
)


def find_tipping_point(rows: pd.DataFrame) -> float:
    """Return the delta nearest to 0 at which a limit of the interval equals `no_effect`, or NaN if none does.

    It is interpolated linearly between the deltas of `rows`, on the log scale for a ratio.
    """
    rows = rows.sort_values("delta")
    deltas, limits = rows["delta"].to_numpy(), rows[["lower", "upper"]].to_numpy().T
    limits = limits if rows["contrast"].iloc[0] == "difference" else np.log(limits)
    crossings = [
        deltas[index] + (deltas[index + 1] - deltas[index]) * limit[index] / (limit[index] - limit[index + 1])
        for limit in limits
        for index in np.flatnonzero((limit[:-1] > 0) != (limit[1:] > 0))
    ]
    return float(min(crossings, key=abs, default=np.nan))


def build_estimand_result(
    plan: EstimandPlan, table: pd.DataFrame, *, is_private: bool, notices: list[str]
) -> DerivedResult:
    """Format the `table` of `plan.estimate_contrasts`. If `is_private`, estimates that rest on one subject are withheld."""
    context, request, schedule = plan.context, plan.request, plan.schedule
    table = table.assign(no_effect=float(plan.contrast != "difference"))
    observed_counts = np.minimum(
        table["n"] - table["imputed"], table["reference_n"] - table["reference_imputed"]
    )
    is_withheld = (observed_counts == 1) & is_private
    table.loc[is_withheld, _PRIVATE_COLUMNS] = np.nan
    for column, count_column in ("arm", "n"), ("reference", "reference_n"):
        is_identifying = (table[count_column] == 1) & is_private
        if is_identifying.any():
            table[column] = table[column].astype(object).mask(is_identifying, WITHHELD)
    arm_labels, reference_labels = (
        table[column].map(lambda arm: context.format_full_label(schedule.arm_column, arm))
        for column in ("arm", "reference")
    )
    table["comparison"] = arm_labels + " vs " + reference_labels
    is_tipping_point = len(set(request.delta)) > 1
    if is_tipping_point:
        for _, rows in table.groupby(["strategy", "comparison"]):
            table.loc[rows.index, "tipping_point"] = find_tipping_point(rows)
    visit = context.format_full_label(schedule.time_column, schedule.visits.iloc[plan.visit_index])
    kind = "Tipping point" if is_tipping_point else "Estimand"
    title = request.title or f"{kind}: {context.get_label(plan.grid.outcome)} at {visit}"
    caption = " ".join([*_describe_method(plan), *_describe_tipping_points(table), *notices])
    plot = PlotSpec(
        "tipping point" if is_tipping_point else "estimand",
        x="delta",
        colour="strategy",
        panel="comparison",
        value_label=plan.contrast,
        level=request.level,
    )
    result = DerivedResult("", title, caption, table, _build_wide_table(plan, table, is_withheld), plot)
    if is_tipping_point:
        return result
    findings = _list_findings(plan, table.dropna(subset="estimate"), visit)
    return replace(result, priority=Priority.ESTIMAND, findings=tuple(findings))


def _list_findings(plan: EstimandPlan, table: pd.DataFrame, visit: str) -> Iterator[str]:
    estimates = describe_estimates(table, plan.request.level) if len(table) <= MAX_FINDINGS else []
    for row, estimate in zip(table.itertuples(), estimates, strict=False):
        delta_text = f" and delta = {row.delta:.4g}" * bool(row.delta)
        yield (
            f"{plan.context.get_label(plan.grid.outcome)} at {visit}, {row.comparison}, with the strategy "
            f"{format_strategy(row.strategy)}{delta_text}: the {plan.contrast} is {estimate}."
        )


def format_strategy(strategy: str) -> str:
    return strategy.replace("_", " ")


def _build_wide_table(plan: EstimandPlan, table: pd.DataFrame, is_withheld: pd.Series) -> pd.DataFrame:
    scale = 1 if plan.contrast == "difference" else table["mean"] / table["estimate"]
    limits = table["lower"] * scale, table["upper"] * scale
    cells = {
        "Mean": list(map(format_mean, table["mean"], *limits, strict=True)),
        "Reference mean": list(map(format_mean, table["reference_mean"], *limits, strict=True)),
        f"{plan.contrast.capitalize()} ({100 * plan.request.level:g}% interval)": format_estimates(
            table.assign(marked=False)
        ),
        "SE" if plan.contrast == "difference" else "SE of log": [f"{se:#.3g}" for se in table["se"]],
        "p": ["<0.001" if p_value < 0.001 else f"{p_value:.3f}" for p_value in table["p_value"]],
    }
    has_delta = any(plan.request.delta)
    labels = [
        table["comparison"].tolist(),
        [format_strategy(strategy).capitalize() for strategy in table["strategy"]],
        [f"delta = {delta:.4g}" * has_delta for delta in table["delta"]],
    ]
    return pivot_texts(
        [level * len(cells) for level in labels],
        [column for column in cells for _ in range(len(table))],
        [text for texts in cells.values() for text in np.where(is_withheld, WITHHELD, texts).tolist()],
    )


def _describe_method(plan: EstimandPlan) -> Iterator[str]:
    request, grid, context = plan.request, plan.grid, plan.context
    predictors = " and ".join(
        filter(None, ["the arm", ", ".join(map(context.get_label, plan.list_adjusted_columns()))])
    )
    analysis = {
        "identity": f"an ANCOVA on {predictors}",
        "log": f"a log-linear regression on {predictors}, standardised over the subjects, with a robust variance",
        "logit": f"a logistic regression on {predictors}, standardised over the subjects, with a robust variance",
    }[plan.link]
    yield (
        f"Missing values were imputed {request.imputations:,} times from the model, and each data set of "
        f"{format_count(grid.shape[0], 'subject')} was analysed by {analysis}. Results are pooled by Rubin's "
        "rules, with Barnard and Rubin's degrees of freedom."
    )
    stated_strategies = set(plan.stated_events.strategy) - {""}
    if stated_strategies:
        yield (
            "Subjects in the table of intercurrent events follow its strategies "
            f"({', '.join(map(format_strategy, sorted(stated_strategies)))}), and other dropouts the row's. Values "
            "observed after an event are analysed, and unless its strategy is missing at random the imputation "
            "model is fitted without them."
        )
    if any(request.delta):
        link = grid.response.family.link
        yield (
            f"Delta is added to the {'values' if link == 'identity' else f'{link} of the means'} imputed after "
            "dropout outside the reference arm."
        )
    if set(REFERENCE_BASED_STRATEGIES) & {*request.strategy, *stated_strategies}:
        yield _INFORMATION_ANCHORING


def list_assumptions(plan: EstimandPlan) -> Iterator[str]:
    """Yield what was left out or assumed beyond the request."""
    grid = plan.grid
    if omitted_count := plan.schedule.subject_count - grid.shape[0]:
        yield f"{format_count(omitted_count, 'subject')} left out, for a missing arm or subject-level covariate."
    if columns := [name for name in grid.treatment_columns if name != plan.schedule.arm_column]:
        yield f"Taken as part of the treatment, and so not adjusted for: {', '.join(columns)}."
    first_index = plan.is_measured_visit.argmax()
    if any(
        ((events.strategy == "last_mean_carried_forward") & (events.visit_index <= first_index)).any()
        for events in map(plan.assign_events, plan.request.strategy)
    ):
        yield "For a subject with no visit before dropout, the mean carried forward is that of the first visit."


def _describe_tipping_points(table: pd.DataFrame) -> Iterator[str]:
    if "tipping_point" not in table:
        return
    curves = table.dropna(subset="estimate").drop_duplicates(["strategy", "comparison"])
    for comparison, strategy, delta in curves[["comparison", "strategy", "tipping_point"]].to_numpy():
        conclusion = (
            "does not change over these deltas" if np.isnan(delta) else f"changes at delta = {delta:.3g}"
        )
        yield f"For {comparison} under {format_strategy(strategy)}, the conclusion {conclusion}."
