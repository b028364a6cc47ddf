"""`h = residual + dropout(x + x_bias)` and `y = norm(h) · (weight + offset) + bias`.

The sum is optional. The backward pass saves only the norm's input: with a row in registers, its
mean and variance cost less to recompute than a second array would cost the host. A row that is
too wide for the registers is read twice, by `streaming`.
"""
