"""The kernel families. Each folder declares one, with its checks, kernels and portable form."""
