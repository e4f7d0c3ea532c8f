"""Simulated example data sets."""
