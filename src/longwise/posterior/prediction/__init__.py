"""Posterior predictions for the fitted rows or for new data. docs/prediction.md describes the options."""
