"""Matches a model's [priors] to its parameters, and adds defaults that follow the scale of the data."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from longwise.arrays import BoolArray
from longwise.design.design import Design
from longwise.design.priors.coefficients import resolve_coefficient_priors
from longwise.design.priors.covariances import (
    CovariancePriorTarget,
    extract_scalar_sd_prior,
    resolve_block_priors,
    resolve_strata_priors,
)
from longwise.design.priors.defaults import get_default_sd_priors
from longwise.design.priors.events import list_covariate_responses
from longwise.design.priors.keys import (
    ParameterLabel,
    PriorStatement,
    PriorStatements,
    PriorTexts,
    format_list,
    select_most_specific,
)
from longwise.design.priors.residual_variation import check_residual_variation
from longwise.design.priors.scaling import (
    compute_effect_basis,
    estimate_location_and_scale,
    iterate_predictors,
)
from longwise.design.priors.separation import find_separation
from longwise.design.priors.smooths import resolve_smooth_priors
from longwise.design.priors.structured import resolve_structured_prior
from longwise.design.priors.transitions import resolve_transition_priors
from longwise.errors import ModelError
from longwise.families import FamilyParameter
from longwise.model.structure import Group, Response
from longwise.priors.distributions import Distribution, Fixed
from longwise.priors.parser import parse_prior
from longwise.priors.rules import DEFAULT_PRIOR_RULES, PriorRules
from longwise.priors.scalars import truncate_distribution
from longwise.priors.structure import (
    BlockPrior,
    CovariancePrior,
    PriorNote,
    Priors,
    ScalarPrior,
    StructuredResidualPrior,
)

RESIDUAL = "residual"
FamilyParameterIndex = tuple[int, int]  # (response index, index among its family's parameters)


def resolve_priors(design: Design, texts: PriorTexts, defaults: PriorRules = DEFAULT_PRIOR_RULES) -> Priors:
    """`texts` maps each full key of [priors], such as `subject.sd`, or its path, to the prior's text.

    `defaults` fills in the rest. To refit a stored fit's model, pass that fit's `Priors.defaults`.
    """
    statements, notes = PriorStatements(texts), list[PriorNote]()
    shift, basis, coefficients = resolve_coefficient_priors(design, statements, notes, defaults)
    is_fixed = ~basis.any(axis=1)  # includes the smooths' weights, which their penalty bounds
    smooths = resolve_smooth_priors(design, statements, notes, defaults)
    for smooth in smooths:
        basis[smooth.coefficients, smooth.coefficients] = smooth.scale
    groups = {
        name: _resolve_group_prior(design, group, statements, notes, defaults, is_fixed)
        for name, group in design.groups.items()
    }
    residuals, family = _resolve_residual_priors(design, statements, notes, defaults)
    structured_residuals = dict(_resolve_structured_priors(design, statements, notes, defaults))
    family |= _resolve_family_priors(design, statements, notes)
    statements.check_unknown_keys()
    family_priors = tuple(
        tuple(
            family.get((response_index, parameter_index))
            for parameter_index in range(len(response.parameters))
        )
        for response_index, response in enumerate(design.responses)
    )
    for response, response_priors in zip(design.responses, family_priors, strict=True):
        has_fixed_parameter = any(
            prior and isinstance(prior.distribution, Fixed) for prior in response_priors
        )
        if response.family.support == "continuous" and not (response.data or has_fixed_parameter):
            check_residual_variation(design, response)
    if any(prior.is_standardized for prior in coefficients) or any(
        block.is_standardized for prior in groups.values() for block in prior.blocks
    ):
        notes.append(_make_scale_note(design, defaults))
    separation = find_separation(
        replace(design, responses=(*design.responses, *list_covariate_responses(design))), is_fixed
    )
    warnings = (*_list_identifiability_warnings(design, family), *(separation.warnings if separation else ()))
    return Priors(
        shift,
        basis,
        coefficients,
        groups,
        family_priors,
        residuals,
        tuple(notes),
        warnings,
        separation,
        defaults,
        structured_residuals,
        smooths=smooths,
    )


def _make_scale_note(design: Design, rules: PriorRules) -> PriorNote:
    """Return the note that defines "outcome scales" and "the outcome's centre" for the other notes."""
    descriptions = (
        "{}: centre {:.3g}, scale {:.3g}".format(response.name, *estimate_location_and_scale(response, rules))
        for response, predictor_index, _ in iterate_predictors(design)
        if not predictor_index
    )
    return PriorNote(
        "", "each outcome's centre and scale, on its linear predictor", "; ".join(descriptions), True
    )


def _resolve_group_prior(
    design: Design,
    group: Group,
    statements: PriorStatements,
    notes: list[PriorNote],
    rules: PriorRules,
    is_fixed: BoolArray,
) -> CovariancePrior:
    labels = [ParameterLabel(*effect) for effect in group.effects]
    bases = {block: compute_effect_basis(design, group.name, block, rules) for block in group.blocks}
    sds = get_default_sd_priors(design, rules, group, is_fixed)
    target = CovariancePriorTarget(group.name, group.kind, labels, bases, standardised_sds=sds)
    blocks = (resolve_strata_priors if group.by else resolve_block_priors)(target, statements, notes)
    transition = resolve_transition_priors(group, blocks, statements, notes) if group.is_process else ()
    return CovariancePrior(tuple(blocks), transition)


def _group_family_parameters(design: Design) -> dict[str, dict[FamilyParameterIndex, FamilyParameter]]:
    """Return the family parameters of all responses, grouped by their key in [priors]."""
    by_key: dict[str, dict[FamilyParameterIndex, FamilyParameter]] = {}
    for response_index, response in enumerate(design.responses):
        for parameter_index, parameter in enumerate(() if response.residual else response.parameters):
            by_key.setdefault(parameter.prior_key, {})[response_index, parameter_index] = parameter
    return by_key


def _get_default_prior(parameter: FamilyParameter) -> Distribution:
    prior = parse_prior(parameter.prior_key, parameter.default_prior)
    truncated = isinstance(prior, Distribution) and truncate_distribution(
        prior, _get_lower_bound(parameter), np.inf
    )
    if not truncated:
        raise ModelError(f"'{parameter.prior_key}' has no default prior. Give it one under [priors].")
    return truncated


def _get_lower_bound(parameter: FamilyParameter) -> float:
    return 0 if parameter.support == "positive" else -np.inf


def _resolve_residual_priors(
    design: Design, statements: PriorStatements, notes: list[PriorNote], rules: PriorRules
) -> tuple[tuple[BlockPrior, ...], dict[FamilyParameterIndex, ScalarPrior]]:
    """Resolve the residual sds as the effects of one group, in blocks of one unless they are correlated."""
    sds = _group_family_parameters(design).get(RESIDUAL, {})
    responses = [response_index for response_index, _ in sds]
    correlated_sets = [tuple(map(responses.index, members)) for members in design.correlated_residuals]
    singletons = [
        (index,) for index in range(len(sds)) if not any(index in block for block in correlated_sets)
    ]
    scales = np.array(
        [
            estimate_location_and_scale(design.responses[response_index], rules)[1]
            for response_index in responses
        ]
    )
    covariance = CovariancePriorTarget(
        RESIDUAL,
        RESIDUAL,
        [ParameterLabel(design.responses[response_index].name, "") for response_index in responses],
        {block: np.diag(scales[list(block)]) for block in correlated_sets + singletons},
        [_get_default_prior(parameter) for parameter in sds.values()],
        reads_correlation_keys=not any(response.residual for response in design.responses)
        and RESIDUAL not in design.groups,
    )
    blocks, parameter_indices = resolve_block_priors(covariance, statements, notes), list(sds)
    return (
        tuple(
            replace(block, effects=tuple(range(len(block.effects))))
            for block in blocks[: len(correlated_sets)]
        ),
        {
            parameter_indices[block.effects[0]]: extract_scalar_sd_prior(block)
            for block in blocks[len(correlated_sets) :]
        },
    )


def _resolve_structured_priors(
    design: Design, statements: PriorStatements, notes: list[PriorNote], rules: PriorRules
) -> Iterator[tuple[int, StructuredResidualPrior]]:
    """Each sd of a residual structure has the default prior of an independent residual's sd."""
    for index, response in enumerate(design.responses):
        if response.residual:
            (sd,) = response.family.list_parameters(response.y, response.data)
            scale = estimate_location_and_scale(response, rules)[1]
            yield (
                index,
                resolve_structured_prior(
                    response.name, response.residual, scale, _get_default_prior(sd), statements, notes
                ),
            )


def _resolve_family_priors(
    design: Design, statements: PriorStatements, notes: list[PriorNote]
) -> dict[FamilyParameterIndex, ScalarPrior]:
    priors = {}
    for key, parameters in _group_family_parameters(design).items():
        if key == RESIDUAL:
            continue
        labels = [
            ParameterLabel(design.responses[response_index].name, parameter.term)
            for (response_index, _), parameter in parameters.items()
        ]
        statement_by_index = select_most_specific(statements.find(key, dict(enumerate(labels))))
        labels_by_note: dict[PriorNote, list[ParameterLabel]] = {}
        for index, (parameter_index, parameter) in enumerate(parameters.items()):
            statement = statement_by_index.get(index)
            prior = (
                _resolve_stated_prior(statement, parameter) if statement else _get_default_prior(parameter)
            )
            note = (
                statement.make_note(parameter.kind, prior)
                if statement
                else PriorNote(key, parameter.kind, str(prior), True)
            )
            labels_by_note.setdefault(note, []).append(labels[index])
            priors[parameter_index] = ScalarPrior(prior)
        notes += [
            replace(note, applies_to=f"{note.applies_to} of {format_list(note_labels)}")
            for note, note_labels in labels_by_note.items()
        ]
    return priors


def _resolve_stated_prior(statement: PriorStatement, parameter: FamilyParameter) -> Distribution | Fixed:
    prior = statement.resolve_scalar_prior(_get_lower_bound(parameter), np.inf)
    if parameter.support == "increasing" and (isinstance(prior, Fixed) or np.isfinite(prior.support).any()):
        raise statement.make_error(
            "these parameters are ordered, and need a prior with no bounds, such as normal."
        )
    if parameter.support == "positive" and isinstance(prior, Distribution) and not prior.is_proper:
        raise statement.make_error(
            "an improper prior on it can make the posterior improper. Give a proper one."
        )
    return prior


def _list_identifiability_warnings(
    design: Design, family: Mapping[FamilyParameterIndex, ScalarPrior]
) -> Iterator[str]:
    """Check Cowles's condition: effects and residual are identified only with more measurements than effects."""
    for response_index, parameter_index in _group_family_parameters(design).get(RESIDUAL, {}):
        if (response_index, parameter_index) in family and isinstance(
            family[response_index, parameter_index].distribution, Fixed
        ):
            continue
        response = design.responses[response_index]
        for name, loading in response.predictors[0].loadings.items():
            group, effect_count = design.groups[name], len(loading.effects)
            if not group.is_process and 0 < _count_max_observations(response, group) <= effect_count:
                yield (
                    f"No level of '{name}' has more measurements of '{response.name}' than effects "
                    f"({effect_count}), so the prior decides how the variance is split between '{name}' and the "
                    "residual."
                )


def _count_max_observations(response: Response, group: Group) -> int:
    levels = group.level[response.table][response.records[~np.isnan(response.y)]]
    return int(np.bincount(levels).max(initial=0))
