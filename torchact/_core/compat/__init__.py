"""Wrappers around the private APIs of PyTorch and of Triton's launcher."""
