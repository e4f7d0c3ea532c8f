"""The likelihood of residuals with a covariance structure over visits.

A response with no effects but those of groups such as sites is evaluated directly, by `patterns`. Any other joins
the tree, by `split`.
"""
