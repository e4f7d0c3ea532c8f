"""Covariances and correlations of outcomes."""
