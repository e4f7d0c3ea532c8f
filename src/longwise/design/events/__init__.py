"""Builds the events of a design: their at-risk `intervals`, their `baseline`, and the hazard's `encoder`."""
