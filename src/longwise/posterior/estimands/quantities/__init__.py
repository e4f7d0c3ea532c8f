"""Derived quantities and contrasts."""
