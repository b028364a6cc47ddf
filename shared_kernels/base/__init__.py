"""The lowest layer: how a family is declared, its shapes and strides, and the array namespace."""
