"""Collects each group's random effects over all outcomes, and partitions them into correlated blocks."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from longwise import limits
from longwise.errors import LimitError
from longwise.formula import GroupTerm
from longwise.model.structure import Effect
from longwise.spec import Model
from longwise.spec.equations import Equation, parse_equations
from longwise.spec.imputed import list_covariate_outcomes

EffectStructure = tuple[tuple[Effect, ...], tuple[tuple[int, ...], ...]]  # effects, and blocks


@dataclass(frozen=True)
class GroupTermEffects:
    """The effects that one group term adds to one predictor."""

    group: str
    outcome: str
    predictor_name: str
    effects: tuple[Effect, ...]
    term: GroupTerm


@dataclass(frozen=True, eq=False)
class _CorrelatedSet:
    """Effects that one formula declares to be correlated."""

    effects: tuple[Effect, ...]
    term_effects: GroupTermEffects

    @property
    def predictor(self) -> tuple[str, str]:
        return self.term_effects.outcome, self.term_effects.predictor_name


def assign_group_names(equations: Iterable[Equation]) -> dict[object, str]:
    """Return names by (kind, set of columns). `a:b` and `b:a` are one group, with the name that occurs first."""
    names: dict[object, str] = {}
    for group in (group for equation in equations for group in equation.iterate_groups()):
        names.setdefault((group.kind, frozenset(group.columns)), group.name)
    return names


def build_effect_structures(
    all_term_effects: Sequence[GroupTermEffects], model: Model
) -> dict[str, EffectStructure]:
    structures, covariate_outcomes = {}, list_covariate_outcomes(parse_equations(model))
    for name in dict.fromkeys(term_effects.group for term_effects in all_term_effects):
        group_terms = [
            term_effects for term_effects in dict.fromkeys(all_term_effects) if term_effects.group == name
        ]
        effects = tuple(effect for term_effects in group_terms for effect in term_effects.effects)
        if len(effects) > limits.MAX_GROUP_EFFECTS:
            raise LimitError(
                f"{model.origin}: {name} has more effects than the limit of {limits.MAX_GROUP_EFFECTS}."
            )
        correlated_sets = [
            correlated_set
            for term_effects in group_terms
            for correlated_set in _split_correlated_sets(term_effects)
        ]
        is_independent = any(term_effects.term.name in model.independent for term_effects in group_terms)
        blocks = (
            [[correlated_set] for correlated_set in correlated_sets]
            if is_independent
            else [
                block
                for sets in _separate_covariate_models(correlated_sets, covariate_outcomes)
                for block in _merge_into_blocks(sets)
            ]
        )
        block_indices = (
            sorted(effects.index(effect) for correlated_set in block for effect in correlated_set.effects)
            for block in blocks
        )
        structures[name] = effects, tuple(sorted(map(tuple, block_indices)))
    return structures


def _split_correlated_sets(term_effects: GroupTermEffects) -> list[_CorrelatedSet]:
    if term_effects.term.is_correlated:
        return [_CorrelatedSet(term_effects.effects, term_effects)]
    return [_CorrelatedSet((effect,), term_effects) for effect in term_effects.effects]


def _separate_covariate_models(
    correlated_sets: list[_CorrelatedSet], covariate_outcomes: Sequence[str]
) -> list[list[_CorrelatedSet]]:
    """Partition the sets, so that the effects of each covariate in `mi()` correlate with no other outcome's.

    Such a correlation would turn the covariate's coefficient into its within-subject effect.
    """
    partition: dict[str | None, list[_CorrelatedSet]] = {}
    for correlated_set in correlated_sets:
        outcome = correlated_set.term_effects.outcome
        partition.setdefault(outcome if outcome in covariate_outcomes else None, []).append(correlated_set)
    return list(partition.values())


def _merge_into_blocks(correlated_sets: list[_CorrelatedSet]) -> list[list[_CorrelatedSet]]:
    """Merge the sets into covariance blocks.

    Predictors whose effects form one correlated set share one block. The sets of any other predictor merge
    with those that have a term in common.
    """
    set_counts = Counter(correlated_set.predictor for correlated_set in correlated_sets)

    def get_merge_keys(correlated_set: _CorrelatedSet) -> set[str | None]:
        is_only_set = (
            set_counts[correlated_set.predictor] == 1 and correlated_set.term_effects.term.is_correlated
        )
        return {effect.term for effect in correlated_set.effects} | ({None} if is_only_set else set())

    blocks: list[list[_CorrelatedSet]] = []
    for correlated_set in correlated_sets:
        linked = [
            block
            for block in blocks
            if any(get_merge_keys(correlated_set) & get_merge_keys(other) for other in block)
        ]
        blocks = [block for block in blocks if block not in linked]
        blocks.append([*(other for block in linked for other in block), correlated_set])
    for block in blocks:
        _check_consistent(block)
    return blocks


def _check_consistent(block: list[_CorrelatedSet]) -> None:
    set_counts = Counter(correlated_set.predictor for correlated_set in block)
    terms = {effect.term for correlated_set in block for effect in correlated_set.effects}
    for correlated_set in block:
        if set_counts[correlated_set.predictor] > 1 or (
            len(terms) > 1 and not correlated_set.term_effects.term.is_correlated
        ):
            name = correlated_set.term_effects.group
            raise correlated_set.term_effects.term.node.make_error(
                f"this keeps effects of {name} apart that another outcome correlates, and {name} has one "
                "covariance. "
                f'Split its effects alike in every formula, or add independent = ["{name}"] at the top of '
                "the model."
            )
