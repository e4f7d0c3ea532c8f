"""The order of the steps. Imputation comes first, so that the imputed counts are not part of a chain's state."""

from longwise.compiled.cache import CompiledFunction, kernel
from longwise.inference.gibbs.counts.coefficients import update_coefficients
from longwise.inference.gibbs.counts.effects import (
    redistribute_rates,
    rescale_effects,
    update_effects_newton,
    update_effects_random_walk,
)
from longwise.inference.gibbs.counts.imputation import impute_counts
from longwise.inference.gibbs.counts.rates import compute_rates
from longwise.inference.gibbs.counts.reflection import reflect_autocorrelations
from longwise.inference.gibbs.counts.structs import GibbsCounts
from longwise.inference.gibbs.counts.translation_moves import translate_coefficients, translate_effects
from longwise.inference.gibbs.covariances import update_moments, update_parameters, update_precisions
from longwise.inference.gibbs.structs import FIXED, GibbsRun

# The covariances mix slowest, and the extra steps improve their ESS at a lower cost than the paper's eight steps.
_EXTRA_ROUNDS = 4


@kernel
def _update_covariances(run: GibbsRun, model: GibbsCounts) -> None:
    for i in range(model.block_count):
        update_moments(model.blocks[i])
        update_parameters(run, model.blocks[i])


@kernel
def _run_published_steps(run: GibbsRun, model: GibbsCounts) -> None:
    impute_counts(run.rng, model)
    for i in range(model.regression_count):
        update_coefficients(run, model, model.regressions[i])
    for i in range(model.block_count):
        update_effects_random_walk(run, model, model.blocks[i])
    _update_covariances(run, model)


@kernel
def _run_extra_steps(run: GibbsRun, model: GibbsCounts) -> None:
    for i in range(model.pool_count):
        redistribute_rates(run, model, model.pools[i])
    impute_counts(run.rng, model)
    for i in range(model.block_count):
        update_effects_newton(run, model, model.blocks[i])
    for i in range(model.effect_translation_count):
        translate_effects(run, model, model.effect_translations[i])
    for i in range(model.coefficient_translation_count):
        translate_coefficients(run, model, model.coefficient_translations[i])
    _update_covariances(run, model)


@CompiledFunction
def sweep_counts(run: GibbsRun, model: GibbsCounts, sweep_count: int) -> float:
    for i in range(model.block_count):
        update_precisions(model.blocks[i], model.blocks[i].covariance)
    for _ in range(sweep_count):
        compute_rates(model)
        _run_published_steps(run, model)
        for i in range(model.block_count):
            if model.blocks[i].is_process:
                reflect_autocorrelations(run, model, model.blocks[i])
        if run.extra_steps and model.block_count:
            for _ in range(_EXTRA_ROUNDS):
                _run_extra_steps(run, model)
            for i in range(model.block_count):
                if model.blocks[i].prior_kind != FIXED:
                    rescale_effects(run, model, model.blocks[i])
    return 0.0
