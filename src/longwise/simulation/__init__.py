"""Simulation of data from a model at fixed parameter values."""

from longwise.simulation.dataset import Simulation, simulate
from longwise.simulation.outcomes import draw_outcomes

__all__ = ["Simulation", "draw_outcomes", "simulate"]
