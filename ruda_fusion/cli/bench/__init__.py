"""The `bench` command's parts: load a workload, check it against eager PyTorch, and time it."""
