"""A PyTorch device of our own, in pure Python. Its tensors are plain, and have no local memory.

A storage has only a size, and a made-up address that names a slot (`slots.py`). The device's
kernels (`kernels.py`) find each op's result layouts (`inference.py`), and append the op to a trace
(`recorder.py`, `traces.py`). A `Runtime` (`runtime.py`) holds the slots' memory and runs the
traces. `remote/` has one that sends them to a server.

`module.py` registers the device with PyTorch. Importing this package registers nothing.
"""
