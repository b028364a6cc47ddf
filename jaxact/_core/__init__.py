"""Glue between JAX and any kernel family. Nothing here is public, or names a family."""
