"""How a pass runs: as kernel launches or in array operations, and which passes give gradients."""
