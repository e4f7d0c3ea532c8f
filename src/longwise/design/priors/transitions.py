"""Resolves the priors of the elements of a latent process's transition matrix."""

from collections.abc import Sequence

from longwise.design.priors.keys import (
    ParameterLabel,
    PriorStatements,
    format_list,
    group_by_statement,
    select_most_specific,
)
from longwise.errors import DataError
from longwise.model.processes.base import TransitionPrior
from longwise.model.structure import Group
from longwise.priors.distributions import Distribution, Fixed
from longwise.priors.parser import parse_prior
from longwise.priors.structure import BlockPrior, CovariancePrior, PriorNote


def resolve_transition_priors(
    group: Group, blocks: Sequence[BlockPrior], statements: PriorStatements, notes: list[PriorNote]
) -> tuple[Distribution | Fixed, ...]:
    """Return a prior for each of `group.list_transition_elements()`, and append their descriptions to `notes`."""
    process, elements = group.process, group.list_transition_elements()
    key, quantity = f"{group.name}.{process.parameter_kind}", f"{process.parameter_kind} {process.unit_text}"
    labels = [ParameterLabel(*group.effects[row]) for row, _ in elements]
    names = list(map(str, labels))
    if (
        group.has_cross_lags
    ):  # The key's last two parts name the outcome now and the outcome one step earlier.
        labels = [
            ParameterLabel(group.effects[row].outcome, group.effects[column].outcome)
            for row, column in elements
        ]
        names = [" on ".join(label) for label in labels]
    priors: dict[int, Distribution | Fixed] = {}
    statement_by_index = select_most_specific(statements.find(key, dict(enumerate(labels))))
    for statement, indices in group_by_statement(statement_by_index).items():
        prior = statement.resolve_scalar_prior(*process.bounds)
        priors |= dict.fromkeys(indices, prior)
        notes.append(
            statement.make_note(
                f"{quantity} of {format_list(dict.fromkeys(names[i] for i in indices))}", prior
            )
        )

    scales = CovariancePrior(tuple(blocks)).compute_scales()
    indices_by_default: dict[TransitionPrior, list[int]] = {}
    for index in sorted(set(range(len(elements))) - priors.keys()):
        try:
            default = process.get_default_prior(*elements[index], scales, group.median_gap)
        except ValueError as error:
            raise DataError(
                f"{group.name}: the median gap in '{group.time}' is {group.median_gap:.3g}, so {error}."
            ) from None
        indices_by_default.setdefault(default, []).append(index)
    for default, indices in indices_by_default.items():
        distribution = parse_prior(key, default.text)
        assert isinstance(distribution, Distribution)
        priors |= dict.fromkeys(indices, distribution)
        applies_to = f"{quantity} of {format_list(dict.fromkeys(names[i] for i in indices))}{default.comment}"
        notes.append(PriorNote(key, applies_to, str(distribution), True))
    return tuple(priors[index] for index in range(len(elements)))
