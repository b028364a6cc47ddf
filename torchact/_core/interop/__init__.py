"""Adapters to PyTorch's tools and tensor types. Each turns a call into ordinary ones."""
