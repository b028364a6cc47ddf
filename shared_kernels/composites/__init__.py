"""The composites. Each file or directory declares an `execution.composite.Composite`."""
