"""The structs of the Poisson model.

Given the imputed counts, the log likelihood is the sum over observations of y log(rate) - exposure * rate, minus
the sum over enrolment constraints of log(1 - exp(-S)), where S is the constraint's total rate.
"""

from longwise.compiled.memory import FloatPointer, IntPointer, Pointer, Struct
from longwise.inference.gibbs.structs import GibbsBlock, GibbsCoefficients


class GibbsSparseRows(Struct):
    """A matrix in compressed sparse row form."""

    count: int
    starts: IntPointer
    columns: IntPointer  # increasing within a row
    values: FloatPointer


class GibbsRegression(Struct):
    """Coefficients that are proposed together, and the observations that depend on them, sorted by constraint."""

    size: int
    coefficient_indices: IntPointer
    observations: IntPointer
    rows: GibbsSparseRows  # (observations, size)


class GibbsCoefficientTranslation(Struct):
    """Coefficients whose change one block's effects can cancel. A *component* is a (coefficient, effect) pair."""

    block: int
    size: int
    coefficient_indices: IntPointer
    component_count: int
    component_coefficient: IntPointer  # (components): the index into `coefficient_indices`
    component_effect: IntPointer  # (components)
    slots: IntPointer
    rows: GibbsSparseRows  # (slots, size): each slot's decrease when a coefficient increases by 1
    moments: FloatPointer  # (classes, 3, components, components): as a block's, of those decreases


class GibbsEffectTranslation(Struct):
    """Slots of the block `outer` whose change the effects of the block `inner` can cancel."""

    outer: int
    inner: int
    slots: IntPointer
    rows: GibbsSparseRows  # (slots, inner levels); a row may repeat a level
    outer_effects: IntPointer  # (slots)
    inner_effects: IntPointer  # for each entry of `rows`


class GibbsPools(Struct):
    """Sets of unit effects, each on one observation, whose likelihood depends only on the sum of their rates."""

    block: int
    count: int
    starts: IntPointer
    slots: IntPointer


class GibbsLatentCounts(Struct):
    """The counts to impute, by *source*: a positive remainder, or one missing count.

    A constraint is *unresolved* if no observed count satisfies it. The sources of those constraints come first.
    """

    count: int
    starts: IntPointer  # each source's range in `observations`
    selected_ends: IntPointer  # the end of the leading observations that the source's constraint selects
    observations: IntPointer
    totals: IntPointer  # 0 for a missing count
    unresolved_count: int
    unresolved_starts: IntPointer  # each unresolved constraint's range of sources


class GibbsCounts(Struct):
    coefficients: GibbsCoefficients
    block_count: int
    blocks: Pointer[GibbsBlock]
    design: GibbsSparseRows  # (observations, coefficients)
    offset: FloatPointer
    constraint_count: int
    constraint_index: IntPointer  # (observations), or -1
    latent_counts: GibbsLatentCounts
    regression_count: int
    regressions: Pointer[GibbsRegression]
    coefficient_translation_count: int
    coefficient_translations: Pointer[GibbsCoefficientTranslation]
    effect_translation_count: int
    effect_translations: Pointer[GibbsEffectTranslation]
    pool_count: int
    pools: Pointer[GibbsPools]
    # Derived from the chain's state, or imputed, at the start of each sweep.
    y: FloatPointer
    exposure: FloatPointer  # 1, except for a missing count
    rates: FloatPointer
    constraint_rates: FloatPointer
    # Workspace.
    proposed_rates: FloatPointer  # (observations)
    pending_rate_changes: FloatPointer  # (constraints), 0 between steps
    constraint_gradient: FloatPointer  # (coefficients)
    sampled_counts: IntPointer  # (observations)
