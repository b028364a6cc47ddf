"""A mixture-of-experts layer after its router.

    z = x[t] · up[e] + bias[e], for the expert e = experts[t, k]
    y[t] = Σₖ weights[t, k] · (dropout(act(z)) · down[e] + out_bias[e])

With `gate`, z has x[t] · gate[e] + gate_bias[e] as its first half.

`passes` computes it on one device, and `declaration` checks its arguments and names its axes.
"""
