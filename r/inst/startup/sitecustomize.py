"""Imports NumPy before reticulate does, so that on Linux it binds to its own LAPACK and not to R's.

NumPy's OpenBLAS exports some helper routines, such as dlarf1f_, without a prefix. R's copies would take
precedence and round differently, and a seed would then give other draws in R than in Python.
"""

import os
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

# This module shadows any other of its name, so it runs that one first.
other_paths = [path for path in sys.path if Path(path).resolve() != Path(__file__).resolve().parent]
if (spec := PathFinder.find_spec(__name__, other_paths)) and spec.loader:
    spec.loader.exec_module(module_from_spec(spec))

flags = sys.getdlopenflags()
sys.setdlopenflags(flags | getattr(os, "RTLD_DEEPBIND", 0))
try:
    with suppress(ImportError):  # the R package reports a Python without the library
        import numpy  # noqa: F401
finally:
    sys.setdlopenflags(flags)
