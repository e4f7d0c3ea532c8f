"""The Python half of the R package in r/. It converts arguments and results, and computes nothing itself."""
