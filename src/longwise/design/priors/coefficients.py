"""Resolves the priors of the coefficients."""

from dataclasses import replace

import numpy as np

from longwise.arrays import FloatArray
from longwise.design.design import Design
from longwise.design.events.baseline import SHAPE_KIND
from longwise.design.priors.defaults import find_standardised_priors, get_default_coefficient_priors
from longwise.design.priors.keys import (
    ParameterLabel,
    PriorStatement,
    PriorStatements,
    format_list,
    group_by_statement,
    select_most_specific,
)
from longwise.design.priors.scaling import compute_coefficient_basis, iterate_predictors
from longwise.design.priors.smooths import mark_penalized_coefficients
from longwise.priors.distributions import Distribution, Fixed, MultivariateNormal, Normal
from longwise.priors.mixtures import Mixture
from longwise.priors.rules import PriorRules
from longwise.priors.scalars import LogNormal
from longwise.priors.structure import CoefficientPrior, PriorNote

_DEFAULT_SHAPE_PRIOR = LogNormal(0, 1)


def resolve_coefficient_priors(
    design: Design, statements: PriorStatements, notes: list[PriorNote], rules: PriorRules
) -> tuple[FloatArray, FloatArray, tuple[CoefficientPrior, ...]]:
    """Return the `shift`, `basis` and `coefficients` fields of `Priors`."""
    labels = [ParameterLabel(coefficient.outcome, coefficient.term) for coefficient in design.coefficients]
    names = [
        f"{coefficient.group} {label}".strip()
        for coefficient, label in zip(design.coefficients, labels, strict=True)
    ]
    # The smooths' weights come last. They are held at 0 here, so the others are standardised without them.
    is_penalized = mark_penalized_coefficients(design)
    fixed_values, labels = np.where(is_penalized, 0.0, np.nan), labels[: np.count_nonzero(~is_penalized)]
    shapes = {
        index: label for index, label in enumerate(labels) if design.coefficients[index].kind == SHAPE_KIND
    }
    other_labels = {index: label for index, label in enumerate(labels) if index not in shapes}
    statement_by_index = select_most_specific(_find_statements(design, statements, other_labels))
    is_bounded = np.zeros(len(fixed_values), dtype=bool)
    priors = _resolve_shape_priors(shapes, statements, notes)
    for prior in priors:
        is_bounded[prior.indices] = True
        fixed_values[prior.indices] = (
            prior.distribution.value if isinstance(prior.distribution, Fixed) else np.nan
        )
    for statement, indices in group_by_statement(statement_by_index).items():
        distribution = _resolve_distribution(statement, indices, labels)
        if isinstance(distribution, Mixture) and distribution.required_link:
            _check_mixture_link(design, statement, indices, distribution.required_link)
        priors.append(CoefficientPrior(np.array(indices), distribution, is_standardized=False))
        if isinstance(distribution, Fixed):
            fixed_values[indices] = distribution.value
        elif isinstance(distribution, Distribution):
            is_bounded[indices] = np.isfinite(distribution.support).any()
        general_description = (
            "all coefficients" if len(indices) == len(other_labels) else "all other coefficients"
        )
        is_general = statement.key == "coefficients"
        notes.append(
            statement.make_note(
                general_description if is_general else format_list(names[index] for index in indices)
            )
        )
    remaining = {index: label for index, label in other_labels.items() if index not in statement_by_index}
    priors += _resolve_standardised_priors(design, statements, notes, rules, remaining)
    return *compute_coefficient_basis(design, fixed_values, is_bounded, rules), tuple(priors)


def _resolve_shape_priors(
    labels: dict[int, ParameterLabel], statements: PriorStatements, notes: list[PriorNote]
) -> list[CoefficientPrior]:
    """Return the priors of the Weibull shapes, which are the positive coefficients of log(time)."""
    statement_by_index, priors = select_most_specific(statements.find(SHAPE_KIND, labels)), []
    for index, label in labels.items():
        statement, applies_to = statement_by_index.get(index), f"shape of {label}"
        prior = statement.resolve_scalar_prior(0, np.inf) if statement else _DEFAULT_SHAPE_PRIOR
        priors.append(CoefficientPrior(np.array([index]), prior, is_standardized=False))
        default_note = PriorNote(SHAPE_KIND, applies_to, str(prior), default=True)
        notes.append(statement.make_note(applies_to, prior) if statement else default_note)
    return priors


def _check_mixture_link(design: Design, statement: PriorStatement, indices: list[int], link: str) -> None:
    """Raise unless each coefficient in `indices` belongs to the mean of outcomes that have `link`."""
    for response, predictor_index, predictor in iterate_predictors(design):
        if np.isin(predictor.coefficients, indices).any() and (
            predictor_index or response.family.link != link
        ):
            raise statement.make_error(
                f"this mixture is for a coefficient of a mean with the {link} link, and this one of "
                f"'{response.name}' is not. Use mixnorm, on the coefficient's own scale."
            )


def _resolve_standardised_priors(
    design: Design,
    statements: PriorStatements,
    notes: list[PriorNote],
    rules: PriorRules,
    labels: dict[int, ParameterLabel],
) -> list[CoefficientPrior]:
    """Return the priors of the coefficients in `labels`, which have none in the user's units."""
    defaults = get_default_coefficient_priors(design, rules, labels)
    prefix = "other " * (
        len(labels) < sum(parameter.kind == "coefficient" for parameter in design.coefficients)
    )
    descriptions = {
        "intercept": (
            f"{prefix}intercepts",
            " at the covariates' means, in scales from the outcome's centre",
        ),
        "coefficients": (
            "other coefficients",
            ", in outcome scales per sd of the centred, decorrelated covariate",
        ),
    }
    priors = []
    for quantity, (description, units) in descriptions.items():
        members = {
            index: label
            for index, label in labels.items()
            if (label.term == "Intercept") == (quantity == "intercept")
        }
        stated_priors = find_standardised_priors(statements, quantity, members, Normal)
        indices_by_prior: dict[tuple[PriorStatement | None, Normal], list[int]] = {}
        for index in members:
            indices_by_prior.setdefault(stated_priors.get(index, (None, defaults[index])), []).append(index)
        for (statement, distribution), indices in indices_by_prior.items():
            priors.append(CoefficientPrior(np.array(indices), distribution, is_standardized=True))
            coefficients = [design.coefficients[index] for index in indices]
            predictor_labels = dict.fromkeys(
                f"{coefficient.outcome or 'shared terms'} {coefficient.group}".strip()
                for coefficient in coefficients
            )
            applies_to = (
                description + f" of {format_list(predictor_labels)}" * (len(indices_by_prior) > 1) + units
            )
            default_note = PriorNote("coefficients", applies_to, str(distribution), default=True)
            notes.append(statement.make_note(applies_to) if statement else default_note)
    return priors


def _find_statements(
    design: Design, statements: PriorStatements, labels: dict[int, ParameterLabel]
) -> list[PriorStatement]:
    """Return the statements on coefficients. A bare term selects the main formula's; `coefficients.zero.TERM` the zero
    part's.
    """
    predictor_names = [coefficient.group for coefficient in design.coefficients]
    main_predictor_names = {
        predictor.label
        for response in design.responses
        for predictor in response.family.predictors
        if predictor.uses_main_formula
    } | {"" for _ in design.events}
    mean_labels = {
        index: label if predictor_names[index] in main_predictor_names else ParameterLabel(label.outcome, "")
        for index, label in labels.items()
    }
    matches = statements.find("coefficients", mean_labels)
    for predictor_name in dict.fromkeys(filter(None, predictor_names)):
        predictor_labels = {
            index: label for index, label in labels.items() if predictor_names[index] == predictor_name
        }
        # A key that names the predictor is more specific than one that names any outcome.
        matches += [
            replace(statement, specificity=(statement.specificity[0], statement.specificity[1] + 3))
            for statement in statements.find(f"coefficients.{predictor_name}", predictor_labels)
        ]
    return matches


def _resolve_distribution(
    statement: PriorStatement, indices: list[int], labels: list[ParameterLabel]
) -> Distribution | MultivariateNormal | Fixed:
    prior = statement.prior
    if not isinstance(prior, MultivariateNormal):
        return statement.resolve_scalar_prior(-np.inf, np.inf)
    if overridden := sorted(set(statement.indices) - set(indices)):
        raise statement.make_error(
            f"it is a joint prior, so {labels[overridden[0]]} cannot have another one too."
        )
    joint_labels = [labels[index] for index in indices]
    if prior.mean.shape not in ((), (len(joint_labels),)):
        raise statement.make_error(
            f"'mean' must be one number, or one for each of: {format_list(joint_labels, 20)}."
        )
    argument = "precision" if "precision" in statement.text else "covariance"
    precision = statement.resolve_matrix(argument, prior.precision, joint_labels)
    return MultivariateNormal(np.full(len(joint_labels), prior.mean), precision)
