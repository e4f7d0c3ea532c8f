"""Removes cached machine code that has not been used for a long time."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

MAX_UNUSED_SECONDS = 30 * 24 * 3600
_DIGEST_DIRECTORY = re.compile(r"[0-9a-f]{20}(-single)?")  # 0.2.0 added the suffix
_CODE_SUFFIXES = {".o", ".nbi", ".nbc"}  # 0.2.0 wrote the last two


def prune_cache(cache_directory: Path) -> None:
    """Remove each digest's directory that has been unused for `MAX_UNUSED_SECONDS`.

    Loading a function updates its directory's modification time, and a process keeps what it loaded in memory.
    LONGWISE_CACHE may name a directory with other contents, so only one that holds machine code alone is removed.
    """
    for directory in cache_directory.iterdir():
        with suppress(OSError):  # another process may be pruning too
            if _DIGEST_DIRECTORY.fullmatch(directory.name) and _is_expired(directory):
                shutil.rmtree(directory)


def _is_expired(directory: Path) -> bool:
    cutoff = time.time() - MAX_UNUSED_SECONDS
    if directory.stat().st_mtime > cutoff:
        return False
    # 0.2.0 does not update the directory, but reading a file updates its access time on most file systems.
    return all(
        _CODE_SUFFIXES & set(path.suffixes) and max(path.stat().st_atime, path.stat().st_mtime) < cutoff
        for path in directory.rglob("*")
        if not path.is_dir()
    )
