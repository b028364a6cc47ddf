"""Moving tokens to their experts and back: `route`, `dispatch`, `sort` and `combine`.

Each of a token's top-k choices has a row in the array that is sorted by expert, and `places` holds
those row indices. Two kernels move all the data. One scatters a token to its rows, and is
`dispatch` and the gradient of `combine`. The other gathers and sums them, and is `combine` and the
gradient of `dispatch`. Both work token by token, so no two programs write the same element. `sort`
is `dispatch` for tokens of one column and one choice.
"""
