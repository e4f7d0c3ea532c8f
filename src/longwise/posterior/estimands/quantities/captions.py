"""The title and the caption of a quantity's table."""

from collections.abc import Iterator

import pandas as pd

from longwise.families.bounded import BOUND_KEYS, TRUNCATION_DEFAULTS
from longwise.formula.expressions import iterate_by_columns, iterate_columns
from longwise.posterior.estimands.covariates.labels import format_value
from longwise.posterior.estimands.quantities.contrasts import get_range_ends
from longwise.posterior.estimands.quantities.plan import DerivedQuantity, QuantityPlan
from longwise.posterior.estimands.results import (
    describe_intervals,
)

WITHHELD = "withheld"


def format_caption(plan: QuantityPlan, table: pd.DataFrame) -> str:
    null_values = " or ".join(map(format_value, table["no_effect"].dropna().unique().tolist()))
    mark_clause = f"; * marks an interval that excludes {null_values}" * bool(null_values)
    return (
        f"{describe_quantity(plan)} {', '.join(_list_caption_clauses(plan, table))}, "
        f"as {describe_intervals(plan.request.level)}{mark_clause}. {format_withheld_note(plan)}".strip()
        + _format_arm_caution(plan)
    )


def describe_quantity(plan: QuantityPlan) -> str:
    request, context = plan.request, plan.context
    qualifier = "least-squares " * bool(request.weights)
    description = qualifier + (f"slopes in {context.get_label(request.slope)}" if request.slope else "means")
    if not request.slope and not all(quantity.expression.is_plain for quantity in plan.quantities):
        description = f"functions of the {qualifier}means"
    if not request.slope and all(quantity.expression.is_probability for quantity in plan.quantities):
        description = f"{qualifier}probabilities"
    if not plan.is_contrast:
        by_clause = f" by {context.join_labels(plan.grid.varied)}" * bool(plan.grid.varied)
        return f"{description}{by_clause}"[0].upper() + f"{description}{by_clause}"[1:]
    names = dict.fromkeys(format_contrast_name(plan, quantity.contrast_kind) for quantity in plan.quantities)
    plural_name = " or ".join(
        name.replace(" of ", "s of ", 1) if " of " in name else f"{name}s" for name in names
    )
    comparisons = [
        f"{context.get_label(name)}: "
        + (
            f"{context.format_level_label(name, values[0])} "
            if len(values := plan.grid.varied[name]) == 1
            else "each "
        )
        + f"against {WITHHELD if context.is_identifying(name, reference) else context.format_level_label(name, reference)}"
        for name, reference in plan.grid.references.items()
    ]
    comparisons += ["each covariate against its reference"] * bool(request.each)
    operands = f" of {description}" * bool(request.slope or request.weights)
    return f"{plural_name.capitalize()}{operands} ({'; '.join(comparisons)})"


def format_contrast_name(plan: QuantityPlan, contrast_kind: str) -> str:
    depth = len(plan.request.compare) + bool(plan.request.each) if contrast_kind else 0
    outer = contrast_kind.removeprefix("odds ")
    return (
        " of ".join([outer, *[f"{outer}s"] * (depth - 2), f"{contrast_kind}s"])
        if depth > 1
        else contrast_kind
    )


def _list_caption_clauses(plan: QuantityPlan, table: pd.DataFrame) -> Iterator[str]:
    request, context = plan.request, plan.context
    if not context.design.groups:
        yield "for the population"
    elif plan.mean_kind == "typical":
        yield "for a typical subject (all latent effects 0)"
    else:
        yield "for the population (averaged over the latent effects)"
    if ending_events := [event.name for event in context.design.events if event.is_terminal]:
        labels = " or ".join(map(context.get_label, ending_events))
        yield f"as if each subject's trajectory continued after {labels} (not among those who remain)"
    if request.slope and not plan.is_point_slope:
        lower, upper, _ = get_range_ends(context, request.slope)
        yield f"on average from {format_value(lower)} to {format_value(upper)}"
    if exposures := list_exposures(plan, plan.quantities):
        yield f"per unit of exposure ({context.join_labels(exposures)})"
    if context.rules and request.scale != "link":
        yield f"{'with' if request.enrolled else 'without'} the enrolment condition"
    if request.scale == "link":
        yield "on the link scale"
    equations = context.design.encoder.equations
    responses = [(quantity, response.name) for quantity in plan.quantities for response in quantity.responses]
    transformed = dict.fromkeys(
        name
        for quantity, name in responses
        if equations[name].left_side.kind != "name"
        and not (quantity.log_base or quantity.expression.functional)
    )
    if transformed:
        yield f"on the scale of {context.join_labels(transformed)}"
    ordinal_names = [
        response.name
        for quantity in plan.quantities
        for response in quantity.responses
        if response.family.support == "ordered" and not quantity.expression.has_functional
    ]
    if (
        ordinal_names
        and request.scale != "link"
        and all(quantity.contrast_kind != "odds ratio" for quantity in plan.quantities)
    ):
        yield f"for the mean score of {context.join_labels(dict.fromkeys(ordinal_names))}"
    if geometric := [quantity.scale for quantity in plan.quantities if quantity.log_base]:
        yield f"for the {' and the '.join(geometric)}"
    censoring_keys = set(BOUND_KEYS) - TRUNCATION_DEFAULTS.keys()
    if censored := dict.fromkeys(
        name for _, name in responses if censoring_keys & equations[name].family_data.keys()
    ):
        yield f"with the mean of {context.join_labels(censored)} taken before censoring"
    if within_columns := _list_within_subject_columns(plan):
        yield f"with each subject's own mean of {context.join_labels(within_columns)} unchanged"
    if plan.is_subject_average and (references := _list_references(plan, table)):
        yield f"with the references {', '.join(references)}"
    if fixed_values := plan.format_fixed_values(plan.quantities):
        yield fixed_values if fixed_values.startswith("averaged over ") else f"at {fixed_values}"


def list_exposures(plan: QuantityPlan, quantities: list[DerivedQuantity]) -> list[str]:
    """Return the exposures by which the means of `quantities` are divided: `days` for `offset(log(days))`."""
    equations, labels = plan.context.design.encoder.equations, []
    for response in (response for quantity in quantities for response in quantity.responses):
        if plan.is_rate and plan.context.get_exposure_columns(response):
            labels += [
                node.children[0].label if node.is_call_to("log") else f"exp({node.label})"
                for node in equations[response.name].right_sides[0].offsets
            ]
    return list(dict.fromkeys(labels))


def _list_within_subject_columns(plan: QuantityPlan) -> list[str]:
    """Return the contrasted columns that are in a term such as `center(x, by=id)` or `mean(x, by=id)`."""
    equations = plan.context.design.encoder.equations.values()
    nodes = (node for equation in equations for node in equation.iterate_variables())
    columns = {name for node in nodes if any(iterate_by_columns(node)) for name in iterate_columns(node)}
    return [name for name in (*plan.request.each, *plan.request.compare) if name in columns]


def _list_references(plan: QuantityPlan, table: pd.DataFrame) -> list[str]:
    """Return the reference level of each factor in `each` that has a row in `table`."""
    bases = {
        contrast.covariate: contrast.signed_profiles[-1][1].get(contrast.covariate)
        for contrast in plan.grid.contrasts
    }
    return [
        plan.context.format_assignment(name, base)
        for name, base in bases.items()
        if name and plan.context.is_factor(name) and (table["covariate"] == name).any()
    ]


def _format_arm_caution(plan: QuantityPlan) -> str:
    """Return a caution if `each` includes an arm that interacts with the time.

    At baseline that row estimates random imbalance, which could be misread as the treatment effect.
    """
    context = plan.context
    has_interaction = any(
        {context.arm, context.time} <= set(term) for term in context.design.coefficient_columns
    )
    if not (context.arm and context.time and has_interaction and context.arm in plan.request.each):
        return ""
    return (
        f" The difference between arms changes with {context.get_label(context.time)}; this is not the overall "
        "effect of treatment."
    )


def format_withheld_note(plan: QuantityPlan) -> str:
    names = plan.context.join_labels(plan.grid.withheld_columns)
    return f"Levels of {names} that only one subject has are withheld." * bool(names)
