"""Runs the warm-up, then samples until convergence. Decisions depend on draw counts only, so runs are reproducible."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Protocol

import numpy as np

from longwise import limits
from longwise.blas import limit_blas_threads
from longwise.compiled.background import compile_in_background
from longwise.design import Design
from longwise.design.priors.draws import find_fixed_parameters
from longwise.errors import LimitError, ModelError
from longwise.inference.chain_runner import ChainRunner
from longwise.inference.chains import make_chains
from longwise.inference.diagnostics import Diagnostics, compute_diagnostics
from longwise.inference.effect_draws import StackedEffects
from longwise.inference.precompile import list_background_functions
from longwise.inference.samples import (
    Samples,
    check_convergence,
    discount_weakly_identified_sds,
    estimate_draw_multipliers,
)
from longwise.inference.scheduler import Scheduler, open_scheduler
from longwise.inference.settings import Settings
from longwise.model.parameters import list_parameters
from longwise.priors.structure import Priors

MAX_RETRIES = 3
_FIRST_CHECK_DRAW_COUNT = 1000  # over all chains
_DRAW_GROWTH_FACTOR = 1.2
# Bounds on the draws, over all chains, whose latent effects are stored, and on the number of stored values.
_MAX_EFFECT_DRAWS, _MIN_EFFECT_DRAWS, _MAX_EFFECT_VALUES = 1000, 40, 24_000_000
_CHECKPOINT_SECONDS, _CHECKPOINT_FRACTION = 3.5, 1 / 30


@dataclass(frozen=True)
class Progress:
    text: str
    fraction: float
    remaining_seconds: float | None


class CheckpointStore(Protocol):
    def load(self) -> Mapping[str, np.ndarray] | None: ...
    def save(self, state: Mapping[str, np.ndarray]) -> None: ...


def sample_posterior(
    design: Design,
    priors: Priors,
    settings: Settings,
    *,
    progress: Callable[[Progress], None] | None = None,
    checkpoints: CheckpointStore | None = None,
    store_effects: bool = True,
    other_imputations: Sequence[Design] = (),
) -> Samples:
    """Run `settings.chains` chains on `design`, and as many on each of `other_imputations`."""
    with limit_blas_threads():
        return _SamplingRun(
            [design, *other_imputations], priors, settings, progress, checkpoints, store_effects
        ).run_to_completion()


class _SamplingRun:
    def __init__(
        self,
        designs: Sequence[Design],
        priors: Priors,
        settings: Settings,
        progress: Callable[[Progress], None] | None,
        checkpoints: CheckpointStore | None,
        store_effects: bool,
    ) -> None:
        self._settings, self._progress, self._checkpoints = settings, progress, checkpoints
        design = designs[0]
        chain_count = settings.chains * len(designs)
        self._is_free = find_free_parameters(design, priors)
        self._is_sd = np.array([parameter.kind == "sd" for parameter in list_parameters(design)])[
            self._is_free
        ]
        self._max_draw_count = _compute_max_draw_count(
            settings, chain_count, len(self._is_free) + design.imputed_value_count
        )
        seeds = [seed.spawn(2) for seed in np.random.SeedSequence(settings.seed).spawn(chain_count)]
        rng_batches = batched(
            (np.random.default_rng(seed) for seed, _ in seeds), settings.chains, strict=True
        )
        has_spare_core = settings.threads > 1 and settings.method == "hmc"
        with compile_in_background(list_background_functions(design) if has_spare_core else []):
            chains = [
                chain
                for imputation, rngs in zip(designs, rng_batches, strict=True)
                for chain in make_chains(imputation, priors, settings, list(rngs))
            ]
        max_effect_draws = _compute_max_effect_draws(design, chain_count) * store_effects
        self._group_names = list(design.groups) if max_effect_draws else []
        self._initial_draw_count = min(
            math.ceil(_FIRST_CHECK_DRAW_COUNT / settings.chains), self._max_draw_count
        )
        self._runners = [
            ChainRunner(chain, effects_seed, max_effect_draws, self._initial_draw_count)
            for chain, (_, effects_seed) in zip(chains, seeds, strict=True)
        ]
        self._target_draw_count, self._retry_count = self._initial_draw_count, 0
        self._expected_draw_count = settings.draws or min(2 * self._initial_draw_count, self._max_draw_count)
        self._slowest_index: int | None = None  # the free parameter that was furthest from convergence
        if checkpoints and (state := checkpoints.load()):
            self._restore_checkpoint(state)
        self._start_time = self._checkpoint_time = time.monotonic()
        self._initial_cost = self._sum_completed_cost()

    def run_to_completion(self) -> Samples:
        with open_scheduler(
            self._runners, self._settings.threads, has_checkpoints=self._checkpoints is not None
        ) as scheduler:
            self._share_adaptation(scheduler)
            while True:
                self._advance_chains(scheduler, self._runners, self._target_draw_count)
                samples = self._collect_samples()
                if not self._set_next_target(samples):
                    break
        if time.monotonic() - self._start_time > _CHECKPOINT_SECONDS / 2:
            self._save_checkpoint()  # writing the results takes time too, and may fail
        return samples

    def _share_adaptation(self, scheduler: Scheduler) -> None:
        """Warm up each imputation's first chain, and start the others from it before it draws again."""
        if self._runners[0].chain.can_share_adaptation:
            leaders = self._runners[:: self._settings.chains]
            self._advance_chains(scheduler, leaders, 0)
            for index, runner in enumerate(self._runners):
                if not runner.completed_cost:
                    runner.follow_leader(leaders[index // self._settings.chains])

    def _advance_chains(self, scheduler: Scheduler, runners: list[ChainRunner], draw_count: int) -> None:
        while not all(runner.has_draws(draw_count) for runner in runners):
            try:
                scheduler.advance(runners, draw_count, self._handle_time_slice)
            except KeyboardInterrupt:
                if not any(runner.is_running for runner in self._runners):
                    self._save_checkpoint()
                raise
            if self._is_checkpoint_due():
                self._save_checkpoint()

    def _set_next_target(self, samples: Samples) -> bool:
        """Set the next target draw count, restarting after a divergence. Return False if the run is complete."""
        if samples.divergence_count and self._retry_count < MAX_RETRIES:
            for runner in self._runners:
                runner.discard_draws()
                runner.chain.reduce_step_size()
            self._target_draw_count, self._retry_count = self._initial_draw_count, self._retry_count + 1
            return True
        if self._target_draw_count >= self._max_draw_count:
            return False
        if self._settings.draws is None:
            diagnostics = self._diagnose_draws(samples)
            if check_convergence(diagnostics).all():
                return False
            self._expected_draw_count = math.ceil(
                min(
                    self._target_draw_count
                    * max(float(estimate_draw_multipliers(diagnostics).max()), _DRAW_GROWTH_FACTOR),
                    self._max_draw_count,
                )
            )
        self._target_draw_count = min(
            math.ceil(self._target_draw_count * _DRAW_GROWTH_FACTOR), self._max_draw_count
        )
        return True

    def _diagnose_draws(self, samples: Samples) -> Diagnostics:
        """Return the stopping rule's diagnostics of all free parameters, or only of the slowest if it still fails."""
        if (index := self._slowest_index) is not None:
            draws = samples.values[..., np.flatnonzero(self._is_free)[[index]]]
            diagnostics = discount_weakly_identified_sds(
                compute_diagnostics(draws, samples.imputation_count), draws, self._is_sd[[index]]
            )
            if not check_convergence(diagnostics).all():
                return diagnostics
        diagnostics = discount_weakly_identified_sds(
            samples.diagnostics, samples.values[..., self._is_free], self._is_sd
        )
        self._slowest_index = int(estimate_draw_multipliers(diagnostics).argmax())
        return diagnostics

    def _collect_samples(self) -> Samples:
        first_runner = self._runners[0]
        statistics = np.array([runner.statistics for runner in self._runners], float)
        values, imputed = np.split(
            np.array([runner.values for runner in self._runners]), [len(self._is_free)], axis=2
        )
        effects = StackedEffects(self._group_names, [runner.effects for runner in self._runners])
        return Samples(
            settings=self._settings,
            values=np.ascontiguousarray(values),
            is_free=self._is_free,
            statistics=dict(
                zip(first_runner.chain.statistic_names, np.moveaxis(statistics, 2, 0), strict=True)
            ),
            effects=effects,
            effect_draw_indices=np.arange(len(first_runner.effects)) * first_runner.stride,
            retry_count=self._retry_count,
            imputed=imputed.copy() if imputed.size else None,
        )

    def _sum_completed_cost(self) -> float:
        return sum(runner.completed_cost for runner in self._runners)

    def _handle_time_slice(self) -> bool:
        """Report progress, and return whether the chains should pause for a checkpoint."""
        if self._progress:
            self._progress(self._estimate_progress())
        return self._is_checkpoint_due()

    def _estimate_progress(self) -> Progress:
        runners, completed_cost = self._runners, self._sum_completed_cost()
        remaining_cost: float = sum(
            max(self._expected_draw_count, self._target_draw_count) - len(runner.values) for runner in runners
        )
        remaining_cost += sum(
            total_cost - completed
            for completed, total_cost in (runner.chain.warm_up_progress for runner in runners)
        )
        text = f"Sampling: {sum(len(runner.values) for runner in runners):,} draws"
        if self._retry_count:
            text += f", with smaller steps after a divergence ({self._retry_count} of {MAX_RETRIES})"
        seconds_per_draw = (time.monotonic() - self._start_time) / max(
            completed_cost - self._initial_cost, 1e-9
        )
        return Progress(
            text if all(runner.is_warmed_up for runner in runners) else "Warming up",
            completed_cost / (completed_cost + remaining_cost),
            remaining_cost * seconds_per_draw
            if completed_cost - self._initial_cost > 0.02 * remaining_cost
            else None,
        )

    def _is_checkpoint_due(self) -> bool:
        now = time.monotonic()
        interval = max(_CHECKPOINT_SECONDS, _CHECKPOINT_FRACTION * (now - self._start_time))
        return self._checkpoints is not None and now - self._checkpoint_time >= interval

    def _save_checkpoint(self) -> None:
        if self._checkpoints:
            self._checkpoint_time = time.monotonic()
            state = {"run": np.array([self._target_draw_count, self._retry_count, self._expected_draw_count])}
            for i, runner in enumerate(self._runners):
                state |= {f"{i}.{name}": array for name, array in runner.get_state().items()}
            self._checkpoints.save(state)

    def _restore_checkpoint(self, state: Mapping[str, np.ndarray]) -> None:
        self._target_draw_count, self._retry_count, self._expected_draw_count = map(int, state["run"])
        for i, runner in enumerate(self._runners):
            prefix = f"{i}."
            runner.restore_state(
                {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)},
                self._group_names,
            )


def find_free_parameters(design: Design, priors: Priors) -> np.ndarray:
    is_free = ~find_fixed_parameters(design, priors)
    if not is_free.any():
        raise ModelError("Every parameter is fixed by its prior, so there is nothing to estimate.")
    return is_free


def _compute_max_draw_count(settings: Settings, chain_count: int, value_count: int) -> int:
    draw_capacity = limits.MAX_RETAINED_VALUES // (chain_count * value_count)
    if settings.draws and settings.draws > draw_capacity:
        raise LimitError(
            f"{chain_count} chains of {settings.draws:,} draws of {value_count:,} parameters exceed the "
            f"limit of {limits.MAX_RETAINED_VALUES:,} retained values. Request at most {draw_capacity:,} draws."
        )
    return settings.draws or min(settings.max_draws, draw_capacity)


def _compute_max_effect_draws(design: Design, chain_count: int) -> int:
    """Return an even limit for each chain. Thinning retains between half of that many draws and all of them."""
    effect_count = sum(len(group.labels) * len(group.effects) for group in design.groups.values())
    effect_draw_count = (
        min(max(_MAX_EFFECT_VALUES // effect_count, _MIN_EFFECT_DRAWS), _MAX_EFFECT_DRAWS)
        if effect_count
        else 0
    )
    return 2 * math.ceil(effect_draw_count / chain_count / 2)
