"""Compiled code: SIMD vectors, pointers and structs, a machine code cache, and a reverse-mode tape.

No other package imports Numba or llvmlite. `codegen` holds the Numba extensions, and is imported at a cache miss.
"""
