"""Record a whole function, replay it without its Python, and save it to a file."""
