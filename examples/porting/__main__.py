"""Print the loss of both sides and the gap between their gradients, with one key and with two."""

from __future__ import annotations

import os


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # share the GPU
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
    import jax
    import torch

    from examples.porting import compare

    shape = (2, 2) if jax.device_count() >= 4 else (1, 1)
    mesh = jax.make_mesh(shape, ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    weights, flax = compare.in_flax(mesh, key=7)
    print(f"Flax on a {shape} mesh of {jax.default_backend()}s, key 7: loss {flax.loss:.6f}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for key in (7, 8):
        found = compare.in_pytorch(weights, device, key)
        gap = compare.gradient_gap(flax, found)
        print(f"PyTorch on {device}, key {key}: loss {found.loss:.6f}, gradients {gap:.0e} apart")


if __name__ == "__main__":
    main()
