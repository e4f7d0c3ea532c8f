"""Parse a model's `[[event]]` tables, and validate them without data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from longwise.errors import ModelError, format_suggestion
from longwise.families import FAMILIES
from longwise.families.nominal import NominalFamily
from longwise.formula import SyntaxNode, parse_condition, parse_right_side
from longwise.formula.events import EventTermRewriter
from longwise.formula.expressions import iterate_columns
from longwise.formula.tokens import tokenize
from longwise.spec.equations import Equation, parse_equations
from longwise.spec.schema import EventSpec, ModelSchema, Outcome


@dataclass(frozen=True, kw_only=True)
class EventEquation(Equation):
    """One parsed `[[event]]`. Its right side is coded as that of a Poisson outcome, whose rate is the hazard."""

    event: EventSpec
    indicator: SyntaxNode | None  # None for dropout
    associations: dict[SyntaxNode, tuple[str, str]]  # by the variable that replaces the call: kind, outcome
    strata: tuple[SyntaxNode, ...]  # the factors, whose own terms are not in the right side
    # The variables and terms that `design.events.baseline` adds to the right side.
    baseline_variables: frozenset[SyntaxNode] = frozenset()
    absorbed_terms: frozenset[frozenset[SyntaxNode]] = frozenset()

    def iterate_variables(self) -> Iterator[SyntaxNode]:
        """Yield the covariates, which exclude the associations and the baseline's functions of time."""
        for node in (*super().iterate_variables(), *self.strata):
            if node not in self.associations and node not in self.baseline_variables:
                yield node

    @property
    def data_columns(self) -> tuple[str, ...]:
        """The columns of the times and the indicator."""
        indicator_columns = iterate_columns(self.indicator) if self.indicator else ()
        return tuple(dict.fromkeys(filter(None, (self.event.time, self.event.entry, *indicator_columns))))


def parse_events(model: ModelSchema) -> tuple[EventEquation, ...]:
    outcomes = parse_equations(model) if model.event else ()
    return tuple(
        _parse_event(event, f"{model.origin}: event {number}", model, outcomes)
        for number, event in enumerate(model.event, 1)
    )


def _parse_event(
    event: EventSpec, location: str, model: ModelSchema, outcomes: Sequence[Equation]
) -> EventEquation:
    _check_keys(event, location)
    rewriter = EventTermRewriter()
    right_side = parse_right_side(event.formula, f"{location}: formula", model.terms, rewriter.rewrite_tree)
    terms = tuple(term for term in right_side.terms if not term or not set(term) <= rewriter.strata.keys())
    used_variables = {
        node for variable in right_side.iterate_variables() for node in variable.walk() if node.kind == "name"
    }
    token = tokenize("1", location, {})[0]
    return EventEquation(
        location,
        Outcome(formula=event.formula, family="poisson"),
        FAMILIES["poisson"],
        SyntaxNode("name", event.name, (), (), event.name, token, 1),
        (replace(right_side, terms=terms),),
        {},
        event=event,
        indicator=parse_condition(event.indicator, f"{location}: indicator") if event.indicator else None,
        associations={
            node: (call.kind, _find_outcome(call.outcome, outcomes).name)
            for node, call in rewriter.associations.items()
            if node in used_variables
        },
        strata=tuple(rewriter.strata),
    )


def _check_keys(event: EventSpec, location: str) -> None:
    if not event.name.strip():
        raise ModelError(f"{location}: name is empty.")
    if event.dropout:
        for key in (key for key in ("time", "indicator", "entry", "recurrent") if getattr(event, key)):
            raise ModelError(
                f"{location}: dropout = true derives the event from the measurements, so it cannot have the "
                f"key '{key}'. Keep one of them."
            )
        return
    for key, example in ("time", '"follow_up"'), ("indicator", "\"status == 'dead'\""):
        if not getattr(event, key):
            raise ModelError(f"{location}: the key '{key}' is missing. Add it, as in {key} = {example}.")


def _find_outcome(left_side: SyntaxNode, outcomes: Sequence[Equation]) -> Equation:
    for outcome in outcomes:
        if outcome.left_side == left_side:
            return outcome
    names = [outcome.name for outcome in outcomes]
    advice = format_suggestion(left_side.label, names) or f" The outcomes are {', '.join(names)}." * bool(
        names
    )
    raise left_side.make_error(f"the model has no outcome '{left_side.label}'.{advice}")


def check_events(model: ModelSchema, outcomes: Sequence[Equation], events: Sequence[EventEquation]) -> None:
    names = [outcome.name for outcome in outcomes]
    for equation in events:
        if equation.name in names:
            raise ModelError(
                f"{equation.location}: '{equation.name}' already names an outcome or an event. Choose another name."
            )
        names.append(equation.name)
        if equation.event.dropout and not outcomes:
            raise ModelError(f"{equation.location}: dropout = true needs an [[outcome]] that is measured.")
        _check_terms(equation, model)
        for node, (_, name) in equation.associations.items():
            _check_marker(node, next(outcome for outcome in outcomes if outcome.name == name))


def _check_terms(equation: EventEquation, model: ModelSchema) -> None:
    (right_side,) = equation.right_sides
    nested_nodes = [
        *right_side.offsets,
        *(node for group in right_side.groups for term in group.terms for node in term),
        *(child for variable in right_side.iterate_variables() for child in variable.children),
    ]
    for node in (node for root in nested_nodes for node in root.walk() if node in equation.associations):
        raise node.make_error(
            f"{node.label} is valid only as a term or in an interaction, as in {node.label} * arm, and not "
            "inside a function, an offset or a group term."
        )
    for term in (*right_side.terms, *right_side.shared):
        if len(factors := [node for node in term if node in equation.associations]) > 1:
            raise factors[1].make_error(
                f"{factors[0].label} can interact with a covariate, but not with {factors[1].label}."
            )
    for node in equation.iterate_variables():
        if node.is_call_to("mi"):
            raise node.make_error("mi() is not supported in an event's formula. Supply multiple imputations.")
        if equation.event.time != model.time and equation.event.time in set(iterate_columns(node)):
            raise node.make_error(
                f"'{equation.event.time}' is the event's own time, so it cannot be a covariate. For an effect "
                "that changes over time, use the column that the top-level key `time` names."
            )
    for group in (group for group in right_side.groups if group.kind != "group"):
        raise group.node.make_error("an event's formula cannot have a latent process.")


def _check_marker(node: SyntaxNode, marker: Equation) -> None:
    prefix = f"{node.label} needs the trajectory of '{marker.name}' between visits, which is undefined"
    if marker.spec.per:
        raise node.make_error(f'{prefix} for an outcome with per = "{marker.spec.per}".')
    if isinstance(marker.family.unwrapped, NominalFamily):
        raise node.make_error(f"{prefix} for the family nominal, with one predictor for each category.")
    for group in marker.right_sides[0].groups:
        if group.kind != "group" and not group.is_residual:
            raise node.make_error(
                f"{prefix} under the latent process {group.node.label}. Give each subject a curve instead, as "
                "in (1 + ns(time, df=3) | id), or declare the process as the outcome's `residual`."
            )
    for variable in marker.right_sides[0].iterate_variables():
        if variable.is_call_to("mi"):
            raise node.make_error(f"{prefix} under {variable.label}. Supply multiple imputations instead.")
