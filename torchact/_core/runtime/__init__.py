"""The execution mode of a call, and PyTorch's devices, keys, tensors and matmuls."""
