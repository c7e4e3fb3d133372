"""Kernels in, template out: which buffer holds each value, and what each step is given."""
