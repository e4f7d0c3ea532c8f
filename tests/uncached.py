"""Compiled functions for tests. They bypass the cache, so that they add nothing to the user's cache directory."""

from longwise.compiled.cache import CompiledFunction
from longwise.compiled.linker import link_object_code


class UncachedFunction(CompiledFunction):
    def _load_or_compile(self):
        return link_object_code(self._compile_object_code())
