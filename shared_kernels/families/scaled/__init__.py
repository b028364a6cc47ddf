"""The act family with a scale for each row, or a separate bias for each group of rows.

    y = residual + dropout(row_scale · act(x + bias[group]) [· up])

The options, the packing and the activations are the act family's. The kernels are not, because
a program here takes a segment of one group, and sums along rows as well as down columns.
"""
