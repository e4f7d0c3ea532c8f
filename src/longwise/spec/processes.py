"""Converts a process that the outcome key `residual` names into a group term of the outcome's predictor."""

from dataclasses import replace

from longwise.formula import RightSide
from longwise.formula.residual import ResidualTerm
from longwise.formula.terms import make_process_term
from longwise.model.processes import PROCESSES
from longwise.spec.schema import ModelSchema, Outcome


def is_residual_process(residual: ResidualTerm) -> bool:
    """Return whether `residual` spans outcomes. The structures of one outcome are in `model.covariance`."""
    return residual.kind in PROCESSES and not PROCESSES[residual.kind].is_diagonal


def add_residual_process(
    right_side: RightSide, residual: ResidualTerm, outcome: Outcome, model: ModelSchema
) -> RightSide:
    """Return `right_side` with the group term of `residual`, after checking that `outcome` can have it."""
    kind = residual.kind
    conflicts = [
        *[f"the family {outcome.family}"] * (outcome.family != "gaussian"),
        *(f"'{key}'" for key in outcome.family_keys),
        *["'per'"] * (outcome.per is not None),
        *["correlated_residuals"] * model.correlated_residuals,
    ]
    if conflicts:
        raise residual.node.make_error(
            f"{kind} as a residual structure cannot be combined with {conflicts[0]}. For a latent process, add "
            f"{residual.node.label} to the formula instead."
        )
    if residual.visit_node.kind != "name":
        raise residual.visit_node.make_error(f"{kind} needs a column of whole-number times, or of dates.")
    term = make_process_term(residual.node, residual.time, residual.columns, residual.by_node)
    return replace(right_side, groups=(*right_side.groups, replace(term, is_residual=True)))
