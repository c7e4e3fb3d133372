"""The graph, its scalar operations, the kernel description, and their printer."""
