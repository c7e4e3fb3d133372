"""Random whole programs, run fused and eagerly. Run this package as a module to try many."""
