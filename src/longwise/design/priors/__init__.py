"""Resolves the stated and default priors of a `Design`; `resolution.resolve_priors` is the entry point."""
