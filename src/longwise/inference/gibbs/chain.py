"""One chain of either Gibbs sampler: its warm-up, thinning and checkpoint state."""

import json
import math
from collections.abc import Callable, Mapping

import numpy as np

from longwise.arrays import FloatArray
from longwise.compiled.random import make_random_state
from longwise.inference.gibbs.model import GibbsModel
from longwise.inference.gibbs.structs import METROPOLIS_STEP_KINDS, GibbsRun

# The warm-up runs in stages of `_STAGE_DRAW_COUNT` draws. The thinning doubles after each stage, until the lag-1
# autocorrelation is at most `_MAX_AUTOCORRELATION`.
_STAGE_DRAW_COUNT, _MAX_AUTOCORRELATION = 100, 0.8
# Lag k is compared with `_MAX_AUTOCORRELATION ** k`. The longer lag detects a slow component under fast noise.
_CHECKED_LAGS = 1, 5
_INITIAL_THINNING, _MAX_THINNING = 2, 1024
_GREEDY_DRAW_COUNT = 25


class GibbsChain:
    statistic_names = ("diverging", "sweeps", *(f"acceptance_{kind}" for kind in METROPOLIS_STEP_KINDS))
    can_defer_effects = can_share_adaptation = False

    def __init__(self, model: GibbsModel, rng: np.random.Generator, extra_steps: bool) -> None:
        self._model, self._rng, self._state = model, rng, model.initialize_state(rng)
        self._proposal_counts, self._acceptance_counts = np.zeros((2, len(METROPOLIS_STEP_KINDS)))
        self._run = GibbsRun(
            rng=make_random_state(rng),
            extra_steps=extra_steps,
            proposal_counts=self._proposal_counts,
            acceptance_counts=self._acceptance_counts,
        )
        self._trace = np.zeros((_STAGE_DRAW_COUNT, len(model.compute_reported_values(self._state))))
        self._thinning, self._stage_draw_count = _INITIAL_THINNING, 0

    @property
    def warm_up_progress(self) -> tuple[float, float]:
        earlier_stage_cost = _STAGE_DRAW_COUNT * (1 - _INITIAL_THINNING / self._thinning)
        return earlier_stage_cost + self._stage_draw_count, earlier_stage_cost + _STAGE_DRAW_COUNT

    def run_warm_up_step(self) -> None:
        is_first_stage = self._thinning == _INITIAL_THINNING
        adaptation_rate = 1 / math.sqrt(self._thinning * (self._stage_draw_count + 1))
        self._trace[self._stage_draw_count] = self._run_sweeps(
            adaptation_rate, is_first_stage and self._stage_draw_count < _GREEDY_DRAW_COUNT
        )
        self._stage_draw_count += 1
        if (
            self._stage_draw_count == _STAGE_DRAW_COUNT
            and self._thinning < _MAX_THINNING
            and (is_first_stage or self._is_autocorrelated())
        ):
            self._thinning, self._stage_draw_count = 2 * self._thinning, 0

    def _is_autocorrelated(self) -> bool:
        centered = self._trace - self._trace.mean(axis=0)
        # A fixed parameter may vary by rounding error.
        is_varying = np.ptp(self._trace, axis=0) > 1e-12 * np.abs(self._trace[0])
        is_autocorrelated = [
            (centered[lag:] * centered[:-lag]).sum(axis=0)
            > _MAX_AUTOCORRELATION**lag * (centered**2).sum(axis=0)
            for lag in _CHECKED_LAGS
        ]
        return bool((is_varying & is_autocorrelated).any())

    def _run_sweeps(self, adaptation_rate: float, is_greedy: bool) -> FloatArray:
        self._proposal_counts[:] = self._acceptance_counts[:] = 0
        self._run.set_fields(adaptation_rate=adaptation_rate, is_greedy=is_greedy)
        self._model.run_sweeps(self._run, self._state.model_struct, self._thinning)
        return self._model.compute_reported_values(self._state)

    def draw_samples(self, max_count: int) -> tuple[FloatArray, FloatArray]:
        values = self._run_sweeps(0.0, False)
        acceptance_rates = self._acceptance_counts / np.where(
            self._proposal_counts > 0, self._proposal_counts, np.nan
        )
        return values[None], np.array([[False, self._thinning, *acceptance_rates]])

    def capture_effects(self, index: int) -> Callable[[np.random.Generator], dict[str, FloatArray]]:
        return lambda _: self._model.compute_effects(self._state)

    def follow_leader(self, leader: GibbsChain) -> None:
        """Do nothing, because each chain chooses its own thinning."""

    def reduce_step_size(self) -> None:
        """Do nothing, because a Gibbs draw never diverges."""

    def make_worker(self) -> Callable[[], object] | None:
        return None

    def get_state(self) -> dict[str, np.ndarray]:
        state = {name: array.copy() for name, array in self._state.get_arrays().items()}
        return state | {
            "trace": self._trace.copy(),
            "counts": np.array([self._thinning, self._stage_draw_count]),
            "generator": np.array(json.dumps(self._rng.bit_generator.state)),
        }

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, array in self._state.get_arrays().items():
            array[...] = state[name]
        self._trace[...] = state["trace"]
        self._thinning, self._stage_draw_count = map(int, state["counts"])
        self._rng.bit_generator.state = json.loads(str(state["generator"]))
