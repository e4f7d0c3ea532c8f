"""The validated settings of a sampling run."""

import secrets
from dataclasses import dataclass, field

from longwise import limits
from longwise.errors import ModelError, format_suggestion

METHODS = ("hmc", "gibbs")
DEFAULT_MAX_DRAWS = 20_000


def count_available_cores() -> int:
    """Return the CPU count that the affinity mask and any cgroup quota allow, at most `limits.THREADS`."""
    from loky import cpu_count  # slow to import, and not needed when `threads` is given

    return min(int(cpu_count()), limits.MAX_THREADS)


def generate_seed() -> int:
    return secrets.randbelow(10**9)


@dataclass(frozen=True)
class Settings:
    seed: int = field(default_factory=generate_seed)
    chains: int = 4
    draws: int | None = None  # for each chain; None runs until converged
    max_draws: int = DEFAULT_MAX_DRAWS
    method: str = "hmc"
    extra_steps: bool = True  # gibbs only: False runs only the steps of the published samplers
    threads: int = field(default_factory=count_available_cores)  # the one setting that no result depends on

    def __post_init__(self) -> None:
        bounds = {
            "seed": (0, limits.MAX_SEED),
            "chains": (1, limits.MAX_CHAINS),
            "threads": (1, limits.MAX_THREADS),
        }
        bounds |= dict.fromkeys(
            ("max_draws", "draws") if self.draws is not None else ("max_draws",), (4, limits.MAX_DRAWS)
        )
        for name, (minimum, maximum) in bounds.items():
            object.__setattr__(
                self, name, limits.validate_integer(name, getattr(self, name), minimum, maximum)
            )
        if self.method not in METHODS:
            hint = format_suggestion(str(self.method), METHODS)
            raise ModelError(f"method must be {' or '.join(METHODS)}, not {self.method!r}.{hint}")
        if not isinstance(self.extra_steps, bool):
            raise ModelError(f"extra_steps must be True or False, not {self.extra_steps!r}.")
        if not self.extra_steps and self.method != "gibbs":
            raise ModelError(
                f"Only the method gibbs has extra steps, so extra_steps=False is invalid with method={self.method!r}."
            )
