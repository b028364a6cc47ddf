"""Imports that the fork server runs once for all task processes. They do not initialize CUDA."""

import atexit
import gc
import importlib.util

import torch._inductor.codecache
import triton.runtime.cache

for name in (
    "benchmarks.suites",
    "torch._inductor.compile_fx",
    "torch._inductor.codegen.triton",
    "torch._inductor.fx_passes.joint_graph",
    "torch._inductor.runtime.triton_heuristics",
    "torch._dynamo.backends.inductor",
):
    importlib.import_module(name)
if not importlib.util.find_spec("torchao"):  # transformers would import it, and it starts CUDA
    importlib.import_module("transformers.modeling_utils")

# Each hashes its library's files.
triton.runtime.cache.triton_key()
torch._inductor.codecache.torch_key()
gc.freeze()
atexit.register(gc.unfreeze)  # or Triton's bindings report leaks
