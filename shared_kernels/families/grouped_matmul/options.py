"""The options that the kernels are compiled for."""

from typing import NamedTuple

STACKS = ("gates", "matrices")
"""The stacks of matrices, in the order of their columns in the result."""


class Options(NamedTuple):
    """How the operands are read."""

    transposed: bool = False
    """Whether `matrices`, and so its gradient, has the shape (E, N, D) and not (E, D, N)."""
    tf32: bool = False
    """Whether float32 operands are rounded to TensorFloat-32, which the tensor cores take."""
    gathers: bool = False
    """Whether `x` holds tokens, which are gathered into rows by the arrays of `Routes`."""
    gated: bool = False
    """Whether the stack `gates` gives the first half of the columns, and `matrices` the second."""
