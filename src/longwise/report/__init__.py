"""The report of a fit: a self-contained HTML page, with its tables and figures as separate files."""
