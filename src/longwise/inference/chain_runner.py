"""Advances one chain and stores its draws: every draw of the global parameters, and thinned latent effects."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from longwise.arrays import FloatArray
from longwise.errors import ModelError
from longwise.inference.chains import MarkovChain
from longwise.inference.effect_draws import EffectDraws

_CHAIN_KEY_PREFIX = "chain."


@contextmanager
def _handle_overflow() -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except np.linalg.LinAlgError:
        raise ModelError(
            "The sampler overflowed numerically on these data. Check the scale of the priors and offsets: "
            "an exposure must be given as its log, such as offset(log(days))."
        ) from None


class _RowBuffer:
    """A two-dimensional array that grows by rows, in amortised constant time for each."""

    def __init__(self) -> None:
        self._memory = self.rows = np.empty((0, 0))

    def append_rows(self, rows: FloatArray) -> None:
        start, stop = len(self.rows), len(self.rows) + len(rows)
        if stop > len(self._memory):
            self._memory = np.empty((stop + stop // 2, len(rows[0])))
            if start:
                self._memory[:start] = self.rows
        self._memory[start:stop] = rows
        self.rows = self._memory[:stop]


class ChainRunner:
    def __init__(
        self,
        chain: MarkovChain,
        effects_seed: np.random.SeedSequence,
        max_effect_draws: int,
        min_draw_count: int,
    ) -> None:
        self.chain, self._effects_seed, self._max_effect_draws = chain, effects_seed, max_effect_draws
        # The initial stride skips the effects that thinning would discard before `min_draw_count` draws.
        self._initial_stride = (
            1 << ((min_draw_count - 1) // max_effect_draws).bit_length() if max_effect_draws else 1
        )
        self.is_running = False
        self.total_draw_count = 0  # including discarded draws
        self.discard_draws()

    def discard_draws(self) -> None:
        self._values, self._statistics = _RowBuffer(), _RowBuffer()
        self.effects = EffectDraws(self._effects_seed)  # of every `stride`-th draw, from the first
        self.stride = self._initial_stride

    @property
    def values(self) -> FloatArray:
        return self._values.rows

    @property
    def statistics(self) -> FloatArray:
        return self._statistics.rows

    @property
    def is_warmed_up(self) -> bool:
        completed_cost, total_cost = self.chain.warm_up_progress
        return completed_cost >= total_cost

    @property
    def completed_cost(self) -> float:
        """The cost of the warm-up and of all draws so far, in units of one draw's cost."""
        return self.chain.warm_up_progress[0] + self.total_draw_count

    def has_draws(self, draw_count: int) -> bool:
        return self.is_warmed_up and len(self.values) >= draw_count

    def advance(self, draw_count: int, timeout_seconds: float) -> None:
        """Run until `draw_count` draws are stored or `timeout_seconds` have passed. The timeout affects no result."""
        deadline = time.monotonic() + timeout_seconds
        try:
            with _handle_overflow():
                while not self.is_warmed_up and time.monotonic() < deadline:
                    self.chain.run_warm_up_step()
                while len(self.values) < draw_count and time.monotonic() < deadline:
                    self._store_next_draws(draw_count - len(self.values))
        finally:
            self.is_running = False

    def follow_leader(self, leader: ChainRunner) -> None:
        with _handle_overflow():
            self.chain.follow_leader(leader.chain)

    def _store_next_draws(self, max_count: int) -> None:
        values, statistics = self.chain.draw_samples(max_count)
        for index in range(len(values) if self._max_effect_draws else 0):
            draw_index = len(self.values) + index
            if draw_index == self.stride * self._max_effect_draws:
                self.effects.thin_draws()
                self.stride *= 2
            if draw_index % self.stride == 0:
                self.effects.add_draw(self.chain.capture_effects(index), self.total_draw_count + index)
        if not self.chain.can_defer_effects:
            self.effects.compute_pending()
        self._values.append_rows(values)
        self._statistics.append_rows(statistics)
        self.total_draw_count += len(values)

    def get_state(self) -> dict[str, np.ndarray]:
        fields = {
            "values": self.values,
            "statistics": self.statistics,
            "counts": [self.total_draw_count, self.stride],
        }
        state = {name: np.array(array) for name, array in fields.items()}
        state |= {f"effects.{i}": array for i, array in enumerate(self.effects.stack_draws().values())}
        return state | {_CHAIN_KEY_PREFIX + name: array for name, array in self.chain.get_state().items()}

    def restore_state(self, state: Mapping[str, np.ndarray], group_names: list[str]) -> None:
        self._values, self._statistics = _RowBuffer(), _RowBuffer()
        if len(state["values"]):
            self._values.append_rows(state["values"])
            self._statistics.append_rows(state["statistics"])
        self.total_draw_count, self.stride = map(int, state["counts"])
        self.effects.restore_draws(
            {name: state[f"effects.{i}"] for i, name in enumerate(group_names) if f"effects.{i}" in state}
        )
        self.chain.restore_state(
            {
                name.removeprefix(_CHAIN_KEY_PREFIX): state[name]
                for name in state
                if name.startswith(_CHAIN_KEY_PREFIX)
            }
        )
