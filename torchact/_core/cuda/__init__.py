"""Launching the Triton kernels on an NVIDIA GPU."""
