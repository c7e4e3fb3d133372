"""Acceptance cases: programs that must give the same results fused as in eager PyTorch."""
