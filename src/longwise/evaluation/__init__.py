"""Model evaluation: predictive checks, misfit detection, prior sensitivity, cross-validation and shrinkage."""
