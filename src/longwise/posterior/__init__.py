"""The result of a fit: its summary, its netCDF format, its estimands and its predictions."""
