"""The lowering rules, by family of op. The docstring of `lowering` says which file holds what."""
