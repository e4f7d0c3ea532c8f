"""Marginal means on a reference grid."""
