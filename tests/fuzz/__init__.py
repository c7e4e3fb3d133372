"""Random whole programs, run fused and eagerly. `python -m tests.fuzz --help` runs many."""
