"""Loading a workload, checking it against eager PyTorch, and timing it."""
