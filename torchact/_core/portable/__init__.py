"""The portable path: a pass in plain `torch` operations, on any device."""
