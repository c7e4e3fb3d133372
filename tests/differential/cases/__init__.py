"""Acceptance cases: programs that must give the same results fused as in eager PyTorch.

Each case_* function takes a device and expects torch.manual_seed(0) to have been called.
"""
