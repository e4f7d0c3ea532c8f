"""The numeric form of a model: its arrays, its parameters and its latent processes."""
