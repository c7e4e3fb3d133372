"""The conditions under which a recording stands for its function."""
