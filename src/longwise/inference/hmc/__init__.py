"""Adaptive Hamiltonian Monte Carlo. It depends on a log density and its gradient only, and not on the model."""
