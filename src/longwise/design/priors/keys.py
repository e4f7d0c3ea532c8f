"""Matches the keys of [priors] to parameters. Where several keys match one, the most specific applies."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longwise.arrays import FloatArray
from longwise.errors import ModelError, format_suggestion
from longwise.priors.distributions import Distribution, Fixed, Truncated
from longwise.priors.mixtures import Mixture
from longwise.priors.parser import Prior, make_prior_error, parse_prior
from longwise.priors.scalars import truncate_distribution
from longwise.priors.structure import PriorNote

PriorTexts = Mapping[str, str] | Mapping[tuple[str, ...], str]
WILDCARD = "*"
# Longer lists of names are truncated in notes and messages.
MAX_LISTED_NAMES = 4


class ParameterLabel(NamedTuple):
    """The names by which a key selects a parameter. A field is empty if the parameter has no outcome, or no term."""

    outcome: str
    term: str

    def __str__(self) -> str:
        return " ".join(name for name in self if name)


@dataclass(frozen=True, eq=False)
class PriorStatement:
    """One entry of [priors], with the indices of the parameters that its key selects."""

    key: str
    quantity: str  # the key without its outcome and term
    text: str
    prior: Prior
    indices: tuple[int, ...]
    specificity: tuple[int, int]  # of its term, then of its outcome; higher is more specific

    def make_error(self, reason: str) -> ModelError:
        return make_prior_error(self.key, reason)

    def resolve_scalar_prior(self, lower: float, upper: float) -> Distribution | Fixed:
        """Return the prior, truncated to the open interval from `lower` to `upper`."""
        interval_text = f"above {lower:g}" if np.isinf(upper) else f"between {lower:g} and {upper:g}"
        if isinstance(self.prior, Fixed):
            if np.ndim(self.prior.value):
                raise self.make_error("'value' must be one number here.")
            if not lower < self.prior.value < upper:
                raise self.make_error(f"'value' must lie {interval_text}, not at {self.prior.value:g}.")
            return self.prior
        if not isinstance(self.prior, Distribution):
            raise self.make_error(
                f"{self.text.split('(')[0]} is not a distribution of one number, as needed here."
            )
        if truncated := truncate_distribution(self.prior, lower, upper):
            return truncated
        raise self.make_error(
            f"the parameter lies {interval_text}, where {self.text} has next to no probability."
        )

    def resolve_matrix(
        self, argument: str, value: FloatArray, labels: Sequence[ParameterLabel]
    ) -> FloatArray:
        """Return `value` as a square matrix over `labels`. A scalar gives that multiple of the identity."""
        size = len(labels)
        if np.ndim(value) == 0:
            return value * np.eye(size)
        if value.shape != (size, size):
            raise self.make_error(
                f"'{argument}' is {' x '.join(map(str, value.shape))}, but must be {size} x {size}, "
                f"with a row for each of: {format_list(labels, 20)}."
            )
        return value

    def make_note(self, applies_to: str, resolved: object = None) -> PriorNote:
        text = self.text
        if isinstance(self.prior, Mixture):
            text = str(self.prior)
            applies_to = ", ".join(filter(None, [applies_to, self.prior.scale_description]))
        if isinstance(resolved, Distribution) and (isinstance(resolved, Truncated) or resolved != self.prior):
            text += f", truncated to ({resolved.lower:g}, {resolved.upper:g})"
        return PriorNote(self.key, applies_to, text, default=False)


class PriorStatements:
    """The parsed entries of [priors]. Each model component retrieves its entries with `find`."""

    def __init__(self, texts: PriorTexts) -> None:
        self._texts: dict[str, str] = {}
        self._priors: dict[str, Prior] = {}
        for path, text in texts.items():
            key = path if isinstance(path, str) else ".".join(path)
            if key in self._priors:
                raise make_prior_error(key, "this key is given twice, once in quotes. Keep one of the two.")
            self._priors[key] = parse_prior(key, text)
            self._texts[key] = " ".join(text.split())
        self._valid_keys: dict[str, None] = {}
        self._quantities: dict[str, None] = {}

    def find(self, quantity: str, labels: Mapping[int, ParameterLabel]) -> list[PriorStatement]:
        """Return the entries `quantity`, `quantity.OUTCOME`, `quantity.TERM` and `quantity.OUTCOME.TERM`."""
        if not labels:
            return []
        self._quantities[quantity] = None
        matches = []
        for suffix, indices_by_specificity in _list_key_suffixes(labels).items():
            key = quantity + suffix
            self._valid_keys[key] = None
            if key not in self._priors:
                continue
            if len({tuple(indices) for indices in indices_by_specificity.values()}) > 1:
                raise make_prior_error(
                    key,
                    f"'{suffix[1:]}' is both an outcome and a term. Write '{key}.{WILDCARD}' for the outcome, "
                    f"or '{quantity}.{WILDCARD}{suffix}' for the term.",
                )
            if isinstance(self._priors[key], Mixture) and quantity.partition(".")[0] != "coefficients":
                raise make_prior_error(key, "a mixture prior applies only to coefficients.")
            specificity = max(indices_by_specificity)
            matches.append(
                PriorStatement(
                    key,
                    quantity,
                    self._texts[key],
                    self._priors[key],
                    (*indices_by_specificity[specificity],),
                    specificity,
                )
            )
        return matches

    def check_unknown_keys(self) -> None:
        for key in self._priors:
            if key not in self._valid_keys:
                prefixes = dict.fromkeys(quantity.rsplit(".", 1)[0] for quantity in self._quantities)
                raise make_prior_error(
                    key,
                    f"the model has no such parameter.{format_suggestion(key, self._valid_keys)} "
                    f"Its keys begin with: {', '.join(prefixes)}.",
                )


def select_most_specific(statements: Iterable[PriorStatement]) -> dict[int, PriorStatement]:
    """Return the most specific statement for each parameter index that has one."""
    statement_by_index: dict[int, PriorStatement] = {}
    for statement in sorted(statements, key=lambda statement: statement.specificity, reverse=True):
        for index in statement.indices:
            other = statement_by_index.setdefault(index, statement)
            if other is not statement and other.specificity == statement.specificity:
                raise make_conflict_error(statement, other)
    return statement_by_index


def make_conflict_error(statement: PriorStatement, other: PriorStatement) -> ModelError:
    return statement.make_error(f"'{other.key}' gives a prior for the same parameter. Keep one of the two.")


def group_by_statement(statement_by_index: Mapping[int, PriorStatement]) -> dict[PriorStatement, list[int]]:
    """Return the parameter indices of each statement, with the least specific statement first."""
    indices_by_statement: dict[PriorStatement, list[int]] = {}
    for index in sorted(statement_by_index, key=lambda index: (statement_by_index[index].specificity, index)):
        indices_by_statement.setdefault(statement_by_index[index], []).append(index)
    return indices_by_statement


def format_list(labels: Iterable[object], max_count: int = MAX_LISTED_NAMES) -> str:
    names = [str(label) for label in labels]
    return ", ".join(names[:max_count]) + (
        f" and {len(names) - max_count} more" if len(names) > max_count else ""
    )


def _list_key_suffixes(labels: Mapping[int, ParameterLabel]) -> dict[str, dict[tuple[int, int], list[int]]]:
    """Return, for each valid key suffix, the parameter indices that it selects at each specificity."""
    suffixes: dict[str, dict[tuple[int, int], list[int]]] = {}
    for index, label in labels.items():
        for outcome, outcome_specificity in _list_name_patterns(label.outcome).items():
            for term, term_specificity in _list_name_patterns(label.term).items():
                short_suffix = "".join(f".{name}" for name in (outcome, term) if name != WILDCARD)
                for suffix in (short_suffix, f".{outcome}.{term}"):
                    indices_by_specificity = suffixes.setdefault(suffix, {})
                    indices = indices_by_specificity.setdefault((term_specificity, outcome_specificity), [])
                    if indices[-1:] != [index]:
                        indices.append(index)
    return suffixes


def _list_name_patterns(name: str) -> dict[str, int]:
    """Return the patterns that match `name`, with their specificity: `arm[treated]`, then `arm`, then `*`."""
    return {WILDCARD: 0, re.sub(r"\[[^]]*]", "", name): 1, name: 2} if name else {WILDCARD: 0}
