"""The likelihood of a Gaussian model with its effects integrated out, at a lower cost than the tree's passes.

`series` orders the observations, `patterns` groups the series that have one covariance, and `kernel` runs a Kalman
filter on them. `residual_process` needs no filter, for series whose residual process is fully observed.
"""
