"""Identifies the subject, time, baseline and arm; `resolution.resolve_roles` is the entry point."""
