"""Acceptance cases: programs that must do the same whether or not their calls are replayed.

Each case_* function takes a device and `wrap`, which is the identity or makes a function replay. It
expects torch.manual_seed(0) to have been called.
"""
