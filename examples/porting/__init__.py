"""One decoder in NNX and in PyTorch, with weights copied across: `python -m examples.porting`."""
