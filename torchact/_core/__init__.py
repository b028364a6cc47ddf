"""Glue between PyTorch and any kernel family. Nothing here is public, or names a family."""
