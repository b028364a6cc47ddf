"""The down projection of a LoRA adapter, with the dropout of its input applied in registers.

    h = scale · dropout(x) · aᵀ

Neither the mask nor the dropped `x` is written to memory: each kernel draws the mask again.

The adapters of sibling projections are one call. `a` then has a leading axis, along which `x`
broadcasts and the mask does not, so each adapter has its own mask and the first has that of `x`.
"""
