"""Resolves the priors of a residual structure over visits. Every stratum gets the same priors."""

import numpy as np

from longwise.design.priors.covariances import (
    CovariancePriorTarget,
    extract_scalar_sd_prior,
    resolve_block_priors,
)
from longwise.design.priors.keys import (
    ParameterLabel,
    PriorStatement,
    PriorStatements,
    format_list,
    select_most_specific,
)
from longwise.errors import DataError
from longwise.model.covariance.structured import StructuredResidual
from longwise.priors.distributions import LKJ, Beta, Distribution, Fixed, Uniform
from longwise.priors.structure import PriorNote, StructuredResidualPrior

_MIN_GAP = 0.01  # a correlation of 0.001 over this gap is 1e-300 per unit of time


def resolve_structured_prior(
    name: str,
    residual: StructuredResidual,
    scale: float,
    default_sd: Distribution,
    statements: PriorStatements,
    notes: list[PriorNote],
) -> StructuredResidualPrior:
    """Return the priors of the response `name`, whose values have the scale `scale`."""
    size, has_matrix_prior = residual.sd_count, residual.structure.has_matrix_prior
    blocks = [tuple(range(size))] if has_matrix_prior else [(index,) for index in range(size)]
    target = CovariancePriorTarget(
        "residual",
        "residual",
        [ParameterLabel(name, term) for term in residual.format_sd_terms()],
        {block: scale * np.eye(len(block)) for block in blocks},
        [default_sd] * size,
        reads_correlation_keys=has_matrix_prior,
    )
    block_priors = resolve_block_priors(target, statements, notes)
    if has_matrix_prior:
        return StructuredResidualPrior(scale, matrix=block_priors[0])
    return StructuredResidualPrior(
        scale,
        sds=tuple(map(extract_scalar_sd_prior, block_priors)),
        correlations=_resolve_correlation_priors(name, residual, statements, notes),
    )


def _resolve_correlation_priors(
    name: str, residual: StructuredResidual, statements: PriorStatements, notes: list[PriorNote]
) -> tuple[Distribution | Fixed, ...]:
    if not residual.correlations:
        return ()
    first = residual.correlations[0]
    key = f"residual.{first.kind}"
    default: Distribution = Uniform(first.lower, 1)
    description, default_text = "partial " * bool(first.lag) + first.kind, ""
    if residual.structure.spacing == "time":
        gap = float(f"{residual.median_gap:.3g}")
        if gap < _MIN_GAP:
            raise DataError(
                f"{residual.structure.name}: the median gap in '{residual.time}' is {gap:g}, so an autocorrelation "
                "per unit of time could round to 0. Give the times in a smaller unit, such as days."
            )
        default = Beta(gap, 1)  # so that autocorrelation ** gap is uniform
        description, default_text = (
            f"{description} per unit of time",
            f"; uniform over the median gap, {gap:g}",
        )
    labels = [
        ParameterLabel(name, residual.format_correlation_terms(correlation)[0])
        for correlation in residual.correlations
    ]
    statement_by_index = select_most_specific(statements.find(key, dict(enumerate(labels))))
    priors, labels_by_note = [], dict[PriorNote, list[ParameterLabel]]()
    for index, label in enumerate(labels):
        statement = statement_by_index.get(index)
        priors.append(_resolve_stated_prior(statement, residual) if statement else default)
        note = statement.make_note("", priors[-1]) if statement else PriorNote(key, "", str(default), True)
        labels_by_note.setdefault(note, []).append(label)
    for note, note_labels in labels_by_note.items():
        suffix = " with the next visit" * bool(first.visit_pair) + default_text * note.default
        applies_to = f"{description} of {format_list(note_labels)}{suffix}"
        notes.append(PriorNote(note.key, applies_to, note.distribution, note.default))
    return tuple(priors)


def _resolve_stated_prior(statement: PriorStatement, residual: StructuredResidual) -> Distribution | Fixed:
    first = residual.correlations[0]
    if first.kind == "correlation" and statement.prior == LKJ(1):
        return Uniform(first.lower, 1)
    if isinstance(statement.prior, LKJ):
        raise statement.make_error(
            f"{residual.structure.name} takes a distribution of one number, such as normal(mean=0, sd=0.5)."
        )
    return statement.resolve_scalar_prior(first.lower, 1)
