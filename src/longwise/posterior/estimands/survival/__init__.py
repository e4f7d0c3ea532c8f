"""Results of event models: hazard ratios, and standardised survival curves beside nonparametric ones."""
