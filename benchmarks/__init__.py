"""Timings of every feature, and of the targets beside the peers. `python -m benchmarks --help` lists them."""
