"""A model's log density and its gradient, in coordinates in which the posterior is close to standard normal."""
