"""What a context tells its user: counts, and dumps of what was fused."""
