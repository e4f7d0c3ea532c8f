"""Resolves the roles of a model with events, which always needs its subjects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from longwise.design.encoding.scope import Scope
from longwise.design.roles.names import is_subject_name
from longwise.design.roles.resolution import resolve_roles
from longwise.design.roles.roles import Roles
from longwise.errors import ModelError
from longwise.formula.expressions import iterate_columns
from longwise.model.structure import MAIN
from longwise.spec.equations import Equation
from longwise.spec.events import EventEquation

# The fractions of rows that may repeat an id and its time, or all of the preceding row's values.
_MAX_REPEATED_IDS, _MAX_REPEATED_ROWS = 0.1, 0.5


def resolve_joint_roles(
    outcomes: Sequence[Equation], events: Sequence[EventEquation], scopes: Mapping[str, Scope]
) -> Roles:
    """In an event model alone with no `subject` key, each row is a subject, and a group is a shared frailty."""
    model = scopes[MAIN].model
    if not outcomes and not model.subject and not any(event.recurrent for event in model.event):
        _check_rows_are_subjects(events[0], scopes[MAIN])
        ungrouped = [
            replace(event, right_sides=(replace(event.right_sides[0], groups=()),)) for event in events
        ]
        return resolve_roles(ungrouped, scopes)
    roles = resolve_roles([*outcomes, *events], scopes)
    if events and not roles.subject:
        raise ModelError(
            f'{events[0].location}: it is not clear who the subjects are. Name their column: subject = "id".'
        )
    return roles


def _check_rows_are_subjects(equation: EventEquation, scope: Scope) -> None:
    """Raise if the table looks like a long one, whose events would be counted once for each visit."""
    time, table = equation.event.time or "", scope.table
    if not table.has_column(time):
        return

    def read_codes(columns: Sequence[str]) -> pd.DataFrame:
        return pd.DataFrame(
            {name: table.get_column(name).codes for name in columns if table.has_column(name)}
        )

    covariates = [name for node in equation.iterate_variables() for name in iterate_columns(node)]
    rows = read_codes([*equation.data_columns, *covariates])
    id_columns = [
        name
        for name in filter(is_subject_name, table.columns)
        if read_codes([name, time]).duplicated().mean() > _MAX_REPEATED_IDS
    ]
    # A sorted table of subjects repeats rows too: at the end of follow-up, or if its times are coarse.
    rows = rows[rows[time] != rows[time].mode().iloc[0]]
    is_repeated = (rows == rows.shift()).all(axis=1)
    is_long = is_repeated.mean() > _MAX_REPEATED_ROWS and rows[time].nunique() > (~is_repeated).sum() / 2
    if id_columns or is_long:
        raise ModelError(
            f"{equation.location}: the rows of {table.name} repeat their values of '{time}', so it is not clear "
            f'who the subjects are. Name their column, as in subject = "{next(iter(id_columns), "id")}". If each '
            'row is at risk separately, name the columns that identify it, as in subject = ["id", "eye"].'
        )
