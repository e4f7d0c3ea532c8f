"""Prior distributions and their parser, independent of any model. `design.priors` assigns them to parameters."""
