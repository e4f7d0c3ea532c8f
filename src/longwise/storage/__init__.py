"""The output directory: its lock, atomic writes, checkpoints and result files."""
