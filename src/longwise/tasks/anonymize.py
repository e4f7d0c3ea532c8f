"""Removes participants' ids from what a comparison or a study sends to its workers."""

from collections.abc import Collection
from dataclasses import replace

import pandas as pd

from longwise.design import Design
from longwise.formula.expressions import iterate_by_columns, iterate_columns
from longwise.model.structure import Response
from longwise.priors.structure import Priors
from longwise.spec import Model
from longwise.spec.equations import parse_enrolment_rules, parse_equations
from longwise.spec.events import parse_events


def anonymize_design(design: Design) -> Design:
    """Return only the arrays that sampling needs: no table, label, coefficient name or model text."""

    def drop_columns(frame: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame(index=pd.RangeIndex(len(frame)))

    return Design(
        records={
            name: replace(records, frame=drop_columns(records.frame))
            for name, records in design.records.items()
        },
        responses=tuple(map(_anonymize_response, design.responses)),
        coefficients=tuple(
            coefficient._replace(term=str(index)) for index, coefficient in enumerate(design.coefficients)
        ),
        groups={
            name: replace(group, labels=drop_columns(group.labels)) for name, group in design.groups.items()
        },
        smooths=tuple(
            replace(smooth, sd=smooth.sd._replace(term=str(index)))
            for index, smooth in enumerate(design.smooths)
        ),
        remainders=design.remainders,
        constraint_count=design.constraint_count,
        correlated_residuals=design.correlated_residuals,
        imputed_covariates=design.imputed_covariates,
        events=design.events,
    )


def _anonymize_response(response: Response) -> Response:
    if (residual := response.residual) is None:
        return response
    visits, strata = (tuple(map(str, range(len(labels)))) for labels in (residual.visits, residual.strata))
    times = residual.times - residual.times[0]
    return replace(
        response, residual=replace(residual, visits=visits, strata=strata, times=times, series_labels=())
    )


def anonymize_priors(priors: Priors) -> Priors:
    """Return the same distributions without their descriptions, which name coefficients."""
    return replace(priors, notes=(), warnings=(), separation=None)


def find_id_columns(model: Model) -> set[str]:
    """Return the columns that only group rows, so that recoding them leaves the model's meaning unchanged."""
    equations = parse_equations(model)
    events = parse_events(model)
    groups = [group for equation in (*equations, *events) for group in equation.iterate_id_terms()]
    rules = parse_enrolment_rules(model, equations)
    nodes = [node for equation in equations for node in (equation.left_side, *equation.iterate_variables())]
    nodes += [node for event in events for node in event.iterate_variables()]
    nodes += [rule.where for rule in rules if rule.where]
    id_columns = {*model.subject, *(name for node in nodes for name in iterate_by_columns(node))}
    id_columns.update(*(group.columns for group in groups), *(rule.subject for rule in rules))
    id_columns.update(*(units.within for units in model.units.values()))
    value_columns = {name for node in nodes for name in iterate_columns(node)} | {
        group.time for group in groups
    }
    return id_columns - value_columns - set(model.list_requested_columns())


def anonymize_ids(frame: pd.DataFrame, id_columns: Collection[str]) -> pd.DataFrame:
    """Return a copy in which each id is its rank, as text of a fixed width so that it sorts in the same order."""
    recoded = {}
    for name in frame.columns.intersection(list(id_columns)):
        codes, ids = pd.factorize(frame[name], sort=True)
        labels = [str(rank).zfill(len(str(len(ids)))) for rank in range(1, len(ids) + 1)]
        recoded[name] = pd.Categorical.from_codes(codes, pd.Index(labels))
    return frame.assign(**recoded)
