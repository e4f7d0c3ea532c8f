"""What the data determine about each covariate: its type, visits, reference values and dependencies."""
