"""Random whole programs, run fused and eagerly. `python -m tests.fuzz.run --help` runs many."""
