"""Generate the starting model file that `longwise init` writes."""
