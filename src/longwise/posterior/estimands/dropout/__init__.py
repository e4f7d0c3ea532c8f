"""Estimands after dropout: reference-based multiple imputation (Carpenter, Roger and Kenward, 2013).

`grid` completes the data to one row for each subject and visit, and `events` assigns each subject a strategy, which
`strategies` applies to the predictors. `gaussian` or `conditional` imputes, and `analysis` compares the arms and pools.
"""
