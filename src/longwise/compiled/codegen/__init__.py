"""Translates Python functions to object code with Numba. Each module lowers what its namesake in `compiled` declares."""
