"""Caches, memory and launching. It is handed the function that compiles."""
