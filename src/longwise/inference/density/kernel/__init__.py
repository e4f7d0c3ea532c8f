"""The compiled log density and gradient. docs/method.md derives the formulas and defines the symbols.

A name ending in `_bar` is an adjoint: the derivative of the log density with respect to the name before it. A
function named `reverse_*` is the reverse-mode derivative of the corresponding forward pass.
"""
