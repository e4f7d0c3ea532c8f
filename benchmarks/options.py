"""The command-line options that every benchmark section receives."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, eq=False)
class Options:
    scratch_directory: Path
    only: Sequence[str] = ()
    exclude: Sequence[str] = ()
    seed: int = 1
    repeats: int = 3
    draws: int | None = None
    data: dict[str, Path] = field(default_factory=dict)  # per job: a CSV file that replaces its default data
    no_peers: bool = False
    all_released: bool = False
    tiny: bool = False

    def make_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch_directory))

    def select_size(self, default: int, tiny: int) -> int:
        return tiny if self.tiny else default

    def select_sizes(self, small: int, large: int) -> list[int]:
        return [30] if self.tiny else [small, large]

    def is_selected(self, name: str) -> bool:
        is_included = not self.only or any(text in name for text in self.only)
        return is_included and not any(text in name for text in self.exclude)

    def filter_by_name[Item](self, items: Mapping[str, Item]) -> list[tuple[str, Item]]:
        return [(name, item) for name, item in items.items() if self.is_selected(name)]

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.select_size(self.repeats, 1))
