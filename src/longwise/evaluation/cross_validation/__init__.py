"""Leave-one-subject-out cross-validation, for comparing fits."""
