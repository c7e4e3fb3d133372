"""Questions that several passes ask of stages and kernels."""
