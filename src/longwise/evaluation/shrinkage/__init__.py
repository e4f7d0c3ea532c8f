"""Compares pooled, separate and hierarchical estimates of a Gaussian outcome."""
