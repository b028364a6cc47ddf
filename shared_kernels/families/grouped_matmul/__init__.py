"""The grouped matmul: each group of rows is multiplied by its own matrix.

    y[r] = x[r] · matrices[g], where g is the group that holds row r

Only the device knows the sizes of the groups. A first small kernel splits them into tiles, and a
second multiplies the tiles. That one also gives the gradient of `x`, from the transposed matrices,
and a third gives the gradient of the matrices.

With routes, `x` holds tokens, and each row is read from its token. No copy in the order of the rows
is made. No sum is split between programs, so neither the tiles nor the other rows change a result.

With `gates`, a second stack, y[r] = x[r] · [gates[g], matrices[g]], and each is read where it lies.
"""
