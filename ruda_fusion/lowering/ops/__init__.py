"""The table of lowerings, by family."""
