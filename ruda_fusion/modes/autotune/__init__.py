"""Measuring a device. It runs plain PyTorch ops, so call it where nothing is being recorded."""
