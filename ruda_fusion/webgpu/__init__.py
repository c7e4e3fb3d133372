"""The `wgpu` device: any GPU, through the wgpu library's Vulkan, Metal or DirectX.

It is a `Runtime` (`runtime.py`) behind the device layer of `tensors/`. Each op is inferred
(`calls.py`), each trace goes through the one compiler and its WGSL backend (`plans.py`), and the
kernels are launched in batches (`launches.py`) on buffers from a pool (`memory.py`).
"""
