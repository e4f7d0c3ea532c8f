"""The report's Model section, in words that need no training in statistics."""

from collections.abc import Iterator
from itertools import islice

from longwise.design import Design
from longwise.design.encoding.scope import format_count
from longwise.formula.expressions import iterate_columns
from longwise.model.structure import Group
from longwise.posterior.data_summary import find_reference_levels
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.result import Posterior
from longwise.posterior.summary import format_effect_name
from longwise.report.content import ReportBlock
from longwise.report.event_text import describe_events
from longwise.report.phrases import (
    format_assumptions,
    format_enumeration,
    format_family,
    format_group_structure,
    get_outcome_labels,
)
from longwise.report.privacy import PrivacyFilter
from longwise.spec.equations import Equation

_MAX_INTERACTIONS = 4
_VALUE_KINDS = {
    "continuous": "a continuous measurement",
    "count": "a count",
    "binary": "a yes-or-no outcome",
    "ordered": "a rating in ordered categories",
    "nominal": "a choice among unordered categories",
}


def build_model_blocks(
    posterior: Posterior, context: EstimandContext, privacy_filter: PrivacyFilter
) -> Iterator[ReportBlock]:
    design, model = posterior.design, posterior.model
    equations = {equation.location: equation for equation in design.encoder.equations.values()}.values()
    formulas = [
        (_describe_outcome(equation, context), _format_source(equation, privacy_filter))
        for equation in equations
    ]
    formulas += describe_events(context, privacy_filter)
    if model.terms:
        terms = (
            f"{{{name}}} = {' '.join(privacy_filter.redact_source(text).split())}"
            for name, text in model.terms.items()
        )
        formulas.append(("The formulas share these terms.", "\n".join(terms)))
    items = [
        *(_describe_group(group, context) for group in design.groups.values()),
        *format_assumptions(design),
    ]
    if references := list(_format_reference_levels(design)):
        items.append(f"Reference levels: {', '.join(references)}.")
    yield ReportBlock(formulas=formulas, items=items)


def _describe_outcome(equation: Equation, context: EstimandContext) -> str:
    spec, kind = equation.spec, _VALUE_KINDS[equation.family.support]
    label = get_outcome_labels(context).get(equation.name) or context.get_label(equation.name)
    clauses = [f"{label} is modelled as {kind} ({format_family(equation)})"]
    clauses += [f"it is measured on each {spec.per}"] * bool(spec.per)
    clauses += [f"each {spec.by} has its own coefficients and effects"] * bool(spec.by)
    if spec.total:
        clauses.append(
            f"its sum over all units, listed or not, is {format_enumeration(equation.total_columns)}"
        )
    return f"{'; '.join(clauses)}.{_describe_covariates(equation, context)}"


def _describe_covariates(equation: Equation, context: EstimandContext) -> str:
    """Return sentences on the covariates of the first predictor, and on their interactions."""
    right_side = equation.right_sides[0]
    terms = [
        [
            context.get_label(name)
            for name in dict.fromkeys(name for node in term for name in iterate_columns(node))
            if name in context.design.covariates
        ]
        for term in (*right_side.terms, *right_side.shared)
    ]
    if not (labels := [label for term in terms for label in term]):
        return ""
    interactions = (
        f" The effect of {term[-1]} can change with {' and '.join(term[:-1])}."
        for term in dict.fromkeys(map(tuple, terms))
        if len(term) > 1
    )
    sentences = [
        f" It can depend on {format_enumeration(labels, 30)}.",
        *islice(interactions, _MAX_INTERACTIONS + 1),
    ]
    if len(sentences) > _MAX_INTERACTIONS + 1:
        sentences[-1] = " The formula has further interactions."
    return "".join(sentences)


def _format_source(equation: Equation, privacy_filter: PrivacyFilter) -> str:
    """Return the redacted formula and family keys."""
    spec = equation.spec
    settings = (
        f"{key} = {privacy_filter.redact_source(str(value))}" for key, value in spec.family_keys.items()
    )
    return "\n".join([" ".join(privacy_filter.redact_source(spec.formula).split()), *settings])


def _explain_group(group: Group, context: EstimandContext) -> str:
    series = group.name if group.kind == "units" else context.join_labels(group.columns)
    if group.has_cross_lags:
        return f"Within each {series}, an outcome can follow from its own and the others' earlier values."
    if group.is_process:
        return f"Within each {series}, values that are close in {context.get_label(group.time)} can be more alike."
    slopes = [
        context.get_label(effect.term) for effect in group.effects if not effect.term.endswith("Intercept")
    ]
    parts = ["average level"] * (len(slopes) < len(group.effects))
    parts += [f"effect of {format_enumeration(slopes)}"] if slopes else []
    subject = f"combination of {series}" if len(group.columns) > 1 and group.kind == "group" else series
    return f"Each {subject} can have a different {' and '.join(parts)}."


def _describe_group(group: Group, context: EstimandContext) -> str:
    is_univariate = len(context.design.responses) + len(context.design.events) == 1
    effects = format_enumeration(
        context.get_label(effect.outcome)
        if all(effect.term == "Intercept" for effect in group.effects)
        else format_effect_name("" if is_univariate else context.get_label(effect.outcome), effect.term)
        for effect in group.effects
    )
    level_count = format_count(len(group.labels), "state" if group.is_process else "level")
    text = f"{_explain_group(group, context)} The model has {format_group_structure(group)} ({level_count})"
    if len(group.effects) == 1:
        return f"{text}, normally distributed, for {effects}."
    block_count = len(group.blocks)
    dependence = (
        "correlated"
        if block_count == 1
        else "independent"
        if block_count == len(group.effects)
        else "correlated in blocks"
    )
    autocorrelation_note = " Each series has its own autocorrelation." * (
        group.is_process and not group.has_cross_lags
    )
    return f"{text}. They are normal and {dependence}, for {effects}.{autocorrelation_note}"


def _format_reference_levels(design: Design) -> Iterator[str]:
    """Yield each reference level, with the names of its responses if the factor has several reference levels."""
    for factor, responses_by_level in find_reference_levels(design).items():
        if factor in design.covariates:  # The levels of factor(expression) are not checked for disclosure.
            for level, names in responses_by_level.items():
                yield f"{factor}[{level}]" + f" (for {format_enumeration(names)})" * (
                    len(responses_by_level) > 1
                )
