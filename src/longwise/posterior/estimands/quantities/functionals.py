"""The default tables of probabilities, of means given an event, and of transformed outcomes on their own scale."""

from collections.abc import Iterator
from typing import Any

from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.means.functional_syntax import (
    find_back_transform_obstacle,
    get_outcome_column,
    list_category_probabilities,
    quote_name,
)

_MAX_CATEGORIES = 12


def list_functional_quantities(
    context: EstimandContext, times: dict[str, list[str]], arm: str | None, covariates: list[str]
) -> Iterator[dict[str, Any]]:
    """Yield the keys of each `[[quantity]]`. `times` maps the time column, if there is one, to its values."""
    design = context.design
    vary: dict[str, list[Any]] = times | ({arm: []} if arm else {})
    any_event, given_event, zero_part, categories, columns = {}, {}, {}, list[str](), list[str]()
    outcome_names = [response.name for response in design.responses]
    for response in design.responses:
        equation, name = design.encoder.equations[response.name], quote_name(response.name)
        label = context.get_label(response.name)
        if response.family.has_zero_part and equation.left_side.kind == "name":
            any_event[f"{label} above 0"] = f"probability({name} > 0)"
            given_event[f"{label} when above 0"] = f"positive_mean({name})"
            zero_part[f"zero part of {label}"] = f"zero_probability({name})"
        probabilities = list_category_probabilities(response)
        if response.family.support == "ordered" and len(probabilities) <= _MAX_CATEGORIES:
            categories += probabilities
        if response.name == response.outcome and not find_back_transform_obstacle(equation, response):
            columns.append(get_outcome_column(equation))
    columns = [quote_name(name) for name in columns if columns.count(name) == 1 and name not in outcome_names]
    tables = {
        "Probability of any event": any_event,
        "Mean given an event": given_event,
        "Probability of each category": categories,
        "Original scale: means": columns,
    }
    yield from ({"title": title, "of": of, "vary": vary, "rate": False} for title, of in tables.items() if of)
    comparison = {"compare": [arm], "vary": times, "rate": False}
    if arm and columns:
        yield comparison | {
            "title": "Original scale: differences in means",
            "of": columns,
            "contrast": "difference",
        }
    if arm and any_event:
        yield comparison | {"title": "Odds of any event, against the reference arm", "of": any_event}
    zero_columns = {
        name
        for coefficient, names in zip(design.coefficients, design.coefficient_columns, strict=True)
        for name in names
        if coefficient.group == "zero"
    }
    if each := [name for name in covariates if name in zero_columns]:
        yield {"title": "Odds ratios of the zero part", "of": zero_part, "each": each, "rate": False}
