"""Bounded caches: in memory, for sizes that change, and on disk."""
