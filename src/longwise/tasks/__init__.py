"""Runs independent tasks on local processes or a cluster, with checkpoints."""
