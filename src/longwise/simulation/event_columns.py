"""The columns that record simulated events, and values of them that make each indicator true or false."""

from collections.abc import Sequence
from itertools import islice, product
from typing import Any

import numpy as np
import pandas as pd

from longwise.design import Design
from longwise.errors import ModelError
from longwise.formula.expressions import iterate_columns
from longwise.spec import Model
from longwise.spec.events import EventEquation, parse_events

_CENSORED_TEXT, _MAX_CANDIDATES = "censored", 10_000


def list_indicator_columns(equations: Sequence[EventEquation]) -> list[str]:
    indicators = (equation.indicator for equation in equations if equation.indicator)
    return list(dict.fromkeys(name for indicator in indicators for name in iterate_columns(indicator)))


def list_simulated_event_columns(model: Model) -> list[str]:
    """Return the events' time and indicator columns, except for a time that is also that of the visits."""
    equations = parse_events(model)
    times = (
        equation.event.time
        for equation in equations
        if not (model.outcome and equation.event.time == model.time)
    )
    return list(dict.fromkeys([*filter(None, times), *list_indicator_columns(equations)]))


def _list_candidates(column: str, equations: Sequence[EventEquation]) -> list[Any]:
    """Return the constants that the indicators compare `column` with, and values that equal none of them."""
    nodes = [
        node
        for equation in equations
        for comparison in (equation.indicator.walk() if equation.indicator else ())
        if any(child.kind == "name" and child.value == column for child in comparison.children)
        and not comparison.is_infix("and", "or", "&", "|")
        for node in comparison.walk()
    ]
    if texts := [node.value for node in nodes if node.kind == "text"]:
        return list(dict.fromkeys([_CENSORED_TEXT, *texts, "event"]))
    numbers = [float(node.value) for node in nodes if node.kind == "number"]
    neighbours = [number + step for step in (-1, 1) for number in numbers]
    candidates = [*(numbers if len(equations) > 1 else ()), 0.0, 1.0, *numbers, *neighbours]
    return [int(number) if number % 1 == 0 else number for number in dict.fromkeys(candidates)]


def find_indicator_values(design: Design, equations: Sequence[EventEquation]) -> pd.DataFrame:
    """Return values of the indicators' columns: in row k only `equations[k]` occurs, and in the last row none does."""
    columns = list_indicator_columns(equations)
    combinations = product(*(_list_candidates(column, equations) for column in columns))
    candidates = pd.DataFrame(islice(combinations, _MAX_CANDIDATES), columns=columns)
    is_true = np.column_stack(
        [
            design.encoder.evaluate_condition(equation.event.indicator or "", candidates) == 1
            for equation in equations
        ]
    )
    patterns = np.eye(len(equations) + 1, len(equations), dtype=bool)
    is_match = (is_true == patterns[:, None]).all(axis=2)
    if not is_match.any(axis=1).all():
        raise ModelError(
            f"{equations[0].location}: to simulate {', '.join(equation.name for equation in equations)}, some values "
            f"of {', '.join(columns)} must make each indicator true alone, and some must make all of them false."
        )
    return candidates.iloc[is_match.argmax(axis=1)].reset_index(drop=True)
