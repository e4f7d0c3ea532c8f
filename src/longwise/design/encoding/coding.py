"""Treatment coding of terms as columns. A factor keeps its reference level if no earlier term spans it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from math import prod

import numpy as np

from longwise import limits
from longwise.arrays import FloatArray, IntArray
from longwise.design.encoding.variables import FactorVariable, Variables
from longwise.errors import LimitError
from longwise.formula import FormulaTerm, SyntaxNode

INTERCEPT = "Intercept"


@dataclass(frozen=True)
class DesignColumn:
    """A design-matrix column: the product of one level indicator or numeric column for each variable."""

    label: str
    term: FormulaTerm
    components: tuple[tuple[SyntaxNode, int], ...]


def code_terms(
    terms: Sequence[FormulaTerm], variables: Variables
) -> dict[frozenset[SyntaxNode], list[DesignColumn]]:
    """Return each distinct term's columns. Lower degrees come first, and the first variable varies fastest."""
    spanned: set[frozenset[SyntaxNode]] = set()
    columns_by_term: dict[frozenset[SyntaxNode], list[DesignColumn]] = {}
    capacity = limits.MAX_COEFFICIENTS
    for term in sorted(terms, key=len):
        if frozenset(term) in columns_by_term:
            continue
        columns = columns_by_term[frozenset(term)] = []
        for subterm in _find_subterms(term, variables, spanned):
            nodes = [
                node for node in term if node in subterm or not isinstance(variables[node], FactorVariable)
            ]
            candidates = [
                _list_components(node, variables, keep_reference=subterm.get(node, False)) for node in nodes
            ]
            capacity -= prod(map(len, candidates))
            if capacity < 0:
                raise _make_limit_error(term)
            columns += (
                _build_column(term, components[::-1], variables) for components in product(*candidates[::-1])
            )
    return columns_by_term


def _find_subterms(
    term: FormulaTerm, variables: Variables, spanned: set[frozenset[SyntaxNode]]
) -> list[dict[SyntaxNode, bool]]:
    """Return the subspaces that `term` adds to `spanned`, each as {factor: whether it keeps its reference level}.

    A term spans one product of contrasts for each subset of its factors. Two such products that differ by one
    factor merge into one, in which that factor has all its levels.
    """
    factors = [node for node in term if isinstance(variables[node], FactorVariable)]
    numeric_nodes = frozenset(term).difference(factors)
    subterms: list[dict[SyntaxNode, bool]] = []
    for subset in (subset for size in range(len(factors) + 1) for subset in combinations(factors, size)):
        if numeric_nodes.union(subset) not in spanned:
            spanned.add(numeric_nodes.union(subset))
            subterms.append(dict.fromkeys(subset, False))
    while merge := next(_find_merges(subterms), None):
        smaller, larger, factor = merge
        larger[factor] = True
        subterms.remove(smaller)
    return subterms


def _find_merges(
    subterms: list[dict[SyntaxNode, bool]],
) -> Iterator[tuple[dict[SyntaxNode, bool], dict[SyntaxNode, bool], SyntaxNode]]:
    for smaller, larger in combinations(subterms, 2):
        if len(larger) == len(smaller) + 1 and smaller.items() <= larger.items():
            (factor,) = larger.keys() - smaller.keys()
            if not larger[factor]:
                yield smaller, larger, factor


def _list_components(
    node: SyntaxNode, variables: Variables, *, keep_reference: bool
) -> list[tuple[SyntaxNode, int]]:
    variable = variables[node]
    if not isinstance(variable, FactorVariable):
        return [(node, index) for index in range(len(variable.labels))]
    return [(node, level) for level in variable.levels.order[0 if keep_reference else 1 :]]


def _build_column(
    term: FormulaTerm, components: tuple[tuple[SyntaxNode, int], ...], variables: Variables
) -> DesignColumn:
    return DesignColumn(
        ":".join(variables[node].format_label(index) for node, index in components) or INTERCEPT,
        term,
        components,
    )


def _make_limit_error(term: FormulaTerm) -> LimitError:
    return LimitError(
        f"{term[0].token.location}: with '{format_term(term)}' there are more coefficients than the limit of "
        f"{limits.MAX_COEFFICIENTS:,}. A factor with so many levels is better as a group, such as (1 | id)."
    )


def format_term(term: FormulaTerm) -> str:
    return ":".join(node.label for node in term) or INTERCEPT


def build_matrix(columns: Sequence[DesignColumn], variables: Variables, records: IntArray) -> FloatArray:
    """Return the design matrix, of shape (len(records), len(columns))."""
    transposed = np.ones((len(columns), len(records)))
    for values, column in zip(transposed, columns, strict=True):
        for node, index in column.components:
            values *= variables[node].get_column(index, records)
    return np.ascontiguousarray(transposed.T)
