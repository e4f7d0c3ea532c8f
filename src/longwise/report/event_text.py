"""The report's prose on events: their counts, their models and their sentences in the methods paragraph."""

from collections.abc import Iterator

import pandas as pd

from longwise.design import Design
from longwise.design.encoding.scope import format_count
from longwise.design.events.competing import find_competing_events
from longwise.formula.expressions import iterate_columns
from longwise.posterior.data_summary import count_events, list_linked_events
from longwise.posterior.estimands.context import EstimandContext
from longwise.report.content import ReportBlock, ReportTable
from longwise.report.phrases import format_enumeration
from longwise.report.privacy import PrivacyFilter
from longwise.spec.events import EventEquation, parse_events

_ASSOCIATION_NAMES = {"value": "current value", "slope": "current slope", "area": "area under the trajectory"}
_BASELINE_NAMES = {"spline": "penalised spline", "weibull": "Weibull"}


def build_event_count_blocks(context: EstimandContext) -> Iterator[ReportBlock]:
    if not context.design.events:
        return
    counts = count_events(context.design, context.subject_index)
    wide = pd.DataFrame(
        {
            "Subjects": counts["subjects"].map("{:,}".format),
            "Events": counts["events"].map("{:,}".format),
            "Subjects without one": counts["event-free"].map("{:,}".format),
            "Total time at risk": counts["time at risk"].map("{:,.10g}".format),
        }
    ).set_axis(pd.Index(counts["event"].map(context.get_label), name="Event"))
    caption = (
        "A subject without the event was censored or had a competing event. The analysis assumes that, given the "
        "model's covariates and outcomes, censoring says nothing about a subject's risk."
    )
    yield ReportBlock("Events", caption, tables=[ReportTable(wide)], files={"events": counts})


def _list_dependencies(equation: EventEquation, context: EstimandContext) -> list[str]:
    strata = {name for node in equation.strata for name in iterate_columns(node)}
    columns = (name for node in equation.iterate_variables() for name in iterate_columns(node))
    return [
        *(context.get_label(name) for name in columns if name not in strata),
        *(
            f"the {_ASSOCIATION_NAMES[kind]} of {context.get_label(outcome)}"
            for kind, outcome in equation.associations.values()
        ),
        *(f"a normal frailty for {':'.join(group.columns)}" for group in equation.iterate_groups()),
    ]


def _describe_baseline(equation: EventEquation) -> str:
    strata = [name for node in equation.strata for name in iterate_columns(node)]
    by_clause = f" for each level of {format_enumeration(strata)}" if strata else ""
    return f"a {_BASELINE_NAMES[equation.event.baseline]} baseline hazard{by_clause}"


def describe_events(context: EstimandContext, privacy_filter: PrivacyFilter) -> Iterator[tuple[str, str]]:
    """Yield a description and the redacted source of each event, for the Model section."""
    competitors = find_competing_events(context.design, context.subject_index)
    for equation in parse_events(context.model):
        spec, dependencies = equation.event, _list_dependencies(equation, context)
        kind = "an event that can recur" if spec.recurrent else "the time to an event"
        text = f"{context.get_label(spec.name)} is modelled as {kind}, with {_describe_baseline(equation)}."
        text += f" Its hazard can depend on {format_enumeration(dependencies, 30)}." if dependencies else ""
        if names := competitors[spec.name]:
            text += f" It cannot occur after {' or '.join(map(context.get_label, names))}."
        text += " It occurs between a subject's last measurement and the next scheduled visit." * spec.dropout
        settings = (
            f"{key} = {' '.join(privacy_filter.redact_source(source).split())}"
            for key in ("time", "indicator", "entry", "formula")
            if (source := getattr(spec, key))
        )
        yield text, "\n".join(settings)


def format_event_sentences(context: EstimandContext) -> Iterator[str]:
    """Yield the methods paragraph's sentences on the hazards."""
    design = context.design
    competitors = find_competing_events(design, context.subject_index)
    counts = count_events(design, context.subject_index).set_index("event")
    for equation in parse_events(context.model):
        spec, dependencies = equation.event, _list_dependencies(equation, context)
        kind = "recurrent-event intensity" if spec.recurrent else "hazard"
        kind = f"cause-specific {kind}" if competitors[spec.name] and not spec.recurrent else kind
        event_count, subject_count = counts.loc[spec.name, ["events", "subjects"]].astype(int)
        censoring = "interval censored between visits" if spec.dropout else "right censored"
        yield (
            f"The {kind} of {spec.name} ({format_count(event_count, 'event')} among "
            f"{format_count(subject_count, 'subject')}) had {_describe_baseline(equation)}"
            + (
                f", and its logarithm depended on {format_enumeration(dependencies, 30)}"
                if dependencies
                else ""
            )
            + f"; its times were {censoring}"
            + f", with subjects at risk from {spec.entry}" * bool(spec.entry)
            + "."
        )
    if design.events:
        effects = " and over the distribution of the random effects" * bool(design.groups)
        yield (
            "Hazards were integrated by Gauss-Legendre quadrature, and censoring was assumed to be non-informative. "
            f"Survival curves were standardised over the subjects' covariates{effects}."
        )


def format_missingness_sentence(design: Design) -> str:
    if not design.responses:
        return ""
    if names := list_linked_events(design):
        return (
            f"Loss of outcomes to {format_enumeration(names)} could depend on the shared random effects; other "
            "missing outcomes were assumed to be missing at random."
        )
    return "Missing outcomes were assumed to be missing at random."
