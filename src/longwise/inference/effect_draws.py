"""The stored draws of the latent effects. They are computed on first use, with the same values at any time."""

from collections import deque
from collections.abc import Iterator, Mapping
from threading import Lock
from typing import Any

import numpy as np

from longwise.blas import limit_blas_threads
from longwise.inference.chains import EffectFunction


class EffectDraws:
    """One chain's draws, in single precision. The computed ones precede the pending ones."""

    def __init__(self, seed: np.random.SeedSequence) -> None:
        self._seed = seed
        self._computed: list[dict[str, np.ndarray]] = []
        self._pending: deque[tuple[EffectFunction, int]] = deque()

    def __len__(self) -> int:
        return len(self._computed) + len(self._pending)

    def add_draw(self, function: EffectFunction, draw_number: int) -> None:
        """`draw_number` selects the generator that `function` receives."""
        self._pending.append((function, draw_number))

    def thin_draws(self) -> None:
        """Keep every second draw, from the first."""
        self._pending = deque(list(self._pending)[len(self._computed) % 2 :: 2])
        self._computed = self._computed[::2]

    def compute_pending(self) -> None:
        while self._pending:
            function, draw_number = self._pending[0]
            seed = np.random.SeedSequence(self._seed.entropy, spawn_key=(*self._seed.spawn_key, draw_number))
            with np.errstate(all="ignore"):
                effects = function(np.random.default_rng(seed))
            self._computed.append({name: values.astype(np.float32) for name, values in effects.items()})
            self._pending.popleft()

    def list_draws(self, group_name: str) -> list[np.ndarray]:
        self.compute_pending()
        return [draw[group_name] for draw in self._computed]

    def stack_draws(self) -> dict[str, np.ndarray]:
        """Return (draws, levels, effects) by group."""
        self.compute_pending()
        return {name: np.stack(self.list_draws(name)) for name in (self._computed or [{}])[0]}

    def restore_draws(self, stacks: Mapping[str, np.ndarray]) -> None:
        self._pending.clear()
        self._computed = [dict(zip(stacks, draw, strict=True)) for draw in zip(*stacks.values(), strict=True)]


class StackedEffects(Mapping[str, np.ndarray]):
    """All chains' effects, (chains, draws, levels, effects) by group. It is copied and pickled as a dict."""

    def __init__(self, group_names: list[str], chains: list[EffectDraws]) -> None:
        self._group_names, self._chains, self._lock = group_names, chains, Lock()
        self._arrays: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        with self._lock:
            if self._chains:
                with limit_blas_threads():
                    self._arrays = {
                        key: np.array([chain.list_draws(key) for chain in self._chains])
                        for key in self._group_names
                    }
                self._chains = []
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self._group_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._group_names)

    def __len__(self) -> int:
        return len(self._group_names)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
