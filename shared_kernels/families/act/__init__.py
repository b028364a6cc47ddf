"""`y = residual + dropout(activation(x + bias) [* (up + up_bias)])`, with every stage optional.

The backward pass can recompute `y`, without the residual, for callers that did not save it.
"""
