"""Compiles functions into the cache on a second core, while this process compiles others.

Compilation holds a global lock, so it needs a process. The two processes share only the cache, whose writes are
atomic: if the second fails or is late, this one compiles the function itself.
"""

import gc
import pkgutil
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from longwise.compiled.cache import is_cache_empty, register_compile_callback


class _BackgroundCompiler:
    """A process that compiles the functions named on its standard input, and exits at the end of that input."""

    def __init__(self) -> None:
        self._process: Any = None
        self._context_count = 0
        self._lock = threading.Lock()

    def submit_functions(self, function_names: Sequence[str], *, is_final: bool) -> None:
        """Start the process if there is none. With `is_final`, it exits and frees its memory when it is done."""
        with self._lock, suppress(OSError):  # the process cannot start, or has failed
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            if not self._process.stdin.closed:
                self._process.stdin.write("".join(f"{name}\n" for name in function_names).encode())
            if is_final:
                self._process.stdin.close()

    def __enter__(self) -> None:
        with self._lock:
            self._context_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._context_count -= 1
            if self._process and not self._context_count:
                with self._process as process:
                    process.kill()
                self._process = None


_COMPILER = _BackgroundCompiler()


@contextmanager
def use_background_compiler(initial_function_names: Sequence[str] = ()) -> Iterator[None]:
    """Let a `compile_in_background` within this context continue until this context exits.

    If the cache is empty, start at once to compile `initial_function_names`.
    """
    with _COMPILER:
        if initial_function_names and is_cache_empty():
            _COMPILER.submit_functions(initial_function_names, is_final=False)
        yield


@contextmanager
def compile_in_background(function_names: Sequence[str]) -> Iterator[None]:
    """At the context's first cache miss, start to compile each `CompiledFunction` named as `module:name`, in order."""

    def submit_functions() -> None:
        if function_names:
            _COMPILER.submit_functions(function_names, is_final=True)

    with _COMPILER, register_compile_callback(submit_functions):
        yield


if __name__ == "__main__":
    gc.disable()  # the process is short-lived, and keeps most of what it allocates
    for line in sys.stdin:
        _ = pkgutil.resolve_name(line.strip()).address
