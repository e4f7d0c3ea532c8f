"""Phrases about a model that several sections of the report share."""

from collections.abc import Iterable, Iterator

import numpy as np

from longwise.design import Design
from longwise.design.encoding.scope import format_count
from longwise.model.structure import Group
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.means.outcomes import get_facet_labels, make_response_key
from longwise.spec.equations import Equation

MAX_LISTED_NAMES = 8
_PROPER_NAMES = {
    "gaussian": "Gaussian",
    "poisson": "Poisson",
    "bernoulli": "Bernoulli",
    "student t": "Student-t",
}


def format_enumeration(names: Iterable[str], max_count: int = MAX_LISTED_NAMES) -> str:
    """Join the distinct `names` as "a, b and c". Beyond `max_count`, the last item counts the omitted names."""
    *leading_names, last_name = names = list(dict.fromkeys(names))
    if len(names) > max_count:
        leading_names, last_name = names[: max_count - 1], f"{len(names) - max_count + 1:,} more"
    if len(names) > 2 and any(", " in name for name in names):
        return f"{'; '.join(leading_names)}; and {last_name}"
    return f"{', '.join(leading_names)} and {last_name}" if leading_names else last_name


def get_outcome_facets(context: EstimandContext) -> dict[str, tuple[str, str]]:
    """Return the outcome label and the unit type label of each response, by response name."""
    return {
        response.name: get_facet_labels(context, make_response_key(context, response_index))
        for response_index, response in enumerate(context.design.responses)
    }


def get_outcome_labels(context: EstimandContext) -> dict[str, str]:
    return {name: ": ".join(filter(None, facets)) for name, facets in get_outcome_facets(context).items()}


def format_family(equation: Equation) -> str:
    name = equation.spec.family.replace("_", " ").replace("zero ", "zero-").replace("log n", "log-n")
    for lowercase_name, proper_name in _PROPER_NAMES.items():
        name = name.replace(lowercase_name, proper_name)
    link = {"ordered": "cumulative ", "nominal": "multinomial "}.get(
        equation.family.support, ""
    ) + equation.family.link.replace("cloglog", "complementary log-log")
    return f"{name}, with the {link} link"


def format_group_structure(group: Group) -> str:
    series = ":".join(group.columns)
    if group.is_process:
        text = f"a stationary {group.process.description} over {group.time} within each {series}"
        text += f", with its own parameters for each {group.by}" * bool(group.by)
        return "residuals that follow " * group.is_residual_process + text
    kinds = ("intercepts" if effect.term.endswith("Intercept") else "slopes" for effect in group.effects)
    return f"random {format_enumeration(kinds)} for {group.name}"


def format_assumptions(design: Design) -> Iterator[str]:
    for response in design.responses:
        if residual := response.residual:
            variances = "a variance for each visit" if residual.sd_count > 1 else "one variance"
            yield (
                f"Within each {':'.join(residual.columns)}, the covariance of the residuals of {response.name} over "
                f"{residual.time} is {residual.structure.description}, with {variances}"
                f"{f', and is estimated separately for each {residual.by}' * bool(residual.by)}."
            )
    for response_indices in design.correlated_residuals:
        names = format_enumeration(design.responses[index].name for index in response_indices)
        yield f"The residuals of {names} are correlated."
    if len(design.remainders):
        yield f"Counts that were not listed enter the likelihood exactly, through {len(design.remainders):,} totals."
    for rule, subject_count in zip(design.model.enrolled, np.bincount(design.constraint_rules), strict=False):
        condition = f" where {rule.where}" * bool(rule.where)
        yield (
            f"For {format_count(subject_count, 'subject')} the likelihood is conditional on enrolment, which needed "
            f"{' + '.join(rule.at_least_one)} to be at least 1{condition}."
        )


def format_prior_group(key: str, design: Design) -> str:
    """Return " (name)" if the prior's `key` starts with a group name or "residual", and otherwise ""."""
    name = key.strip('"').partition(".")[0]
    return f" ({name})" * (name in design.groups or name == "residual")
