"""Selects the Gibbs sampler that supports a model."""

from longwise.design import Design
from longwise.inference.gibbs.counts.model import CountModel
from longwise.inference.gibbs.model import GibbsModel
from longwise.inference.gibbs.normal import NormalModel
from longwise.inference.gibbs.priors import make_unsupported_error
from longwise.priors.structure import Priors

_POISSON = "poisson"
_GAUSSIAN = "gaussian"


def build_gibbs_model(design: Design, priors: Priors) -> GibbsModel:
    if design.events:
        raise make_unsupported_error(f"the event '{design.events[0].name}'", "It has no model of a hazard.")
    if design.smooths:
        raise make_unsupported_error(f"the smooth {design.smooths[0].sd.term}", "It supports ns() and bs().")
    first_response = design.responses[0]
    for response in design.responses:
        family = response.family
        if response.residual:
            raise make_unsupported_error(
                f"'residual' in the outcome '{response.outcome}'", "It requires independent residuals."
            )
        requirement = f"It requires that outcomes are all {_POISSON} or all {_GAUSSIAN}"
        if family.name not in (_POISSON, _GAUSSIAN):
            raise make_unsupported_error(
                f"the family {family.name} of '{response.outcome}'", f"{requirement}."
            )
        if family.name != first_response.family.name:
            description = (
                f"'{first_response.outcome}' ({first_response.family.name}) and "
                f"'{response.outcome}' ({family.name}) together"
            )
            raise make_unsupported_error(description, f"{requirement}.")
        if keys := [*family.predictor_names[1:], *sorted(response.data.keys() - {"known_sd"})]:
            raise make_unsupported_error(
                f"'{keys[0]}' in the outcome '{response.outcome}'", f"{requirement}, with no such key."
            )
    if first_response.family.name == _GAUSSIAN:
        _validate_normal_model(design)
        return NormalModel(design, priors)
    for group in design.groups.values():
        if group.is_process and group.kind != "ar1":
            raise make_unsupported_error(group.kind, "It supports ar1, for integer times.")
    return CountModel(design, priors)


def _validate_normal_model(design: Design) -> None:
    requirement = (
        f"With {_GAUSSIAN} outcomes it supports one group, such as (1 + time | subject), "
        "and independent residuals."
    )
    for name, group in design.groups.items():
        if group.is_process:
            raise make_unsupported_error(f"{name} with a {_GAUSSIAN} outcome", requirement)
    if len(design.groups) > 1:
        raise make_unsupported_error(
            f"the groups {' and '.join(map(repr, design.groups))} together", requirement
        )
    for members in design.correlated_residuals:
        names = " and ".join(repr(design.responses[member].name) for member in members)
        raise make_unsupported_error(f"the correlated residuals of {names}", requirement)
