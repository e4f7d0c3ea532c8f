"""Limits BLAS to one thread, which makes results bitwise independent of the core count."""

import sys
from contextlib import AbstractContextManager
from functools import lru_cache

from threadpoolctl import ThreadpoolController


def limit_blas_threads() -> AbstractContextManager[object]:
    return _find_libraries(len(sys.modules)).limit(limits=1)


@lru_cache(maxsize=1)
def _find_libraries(module_count: int) -> ThreadpoolController:
    """The search takes milliseconds. Only an import loads a new library, so `module_count` is the cache key."""
    return ThreadpoolController()
