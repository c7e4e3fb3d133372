"""`autotune=True`, and the measurements of a device that it and the dumps rest on.

All of it runs plain PyTorch ops, so it must be called where nothing is being recorded.
"""
