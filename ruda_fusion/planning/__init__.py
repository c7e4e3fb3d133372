"""Kernels in, template out: order, buffers and lifetimes."""
