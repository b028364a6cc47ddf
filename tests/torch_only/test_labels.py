"""A label outside the vocabulary stops the program, as in `F.cross_entropy`."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torchact
from tests.support.compiler import enable_triton_in_dynamo
from tests.support.processes import run_python

CLASS_COUNT = 8
MESSAGE = r"labels must be in \[0, 8\) or equal ignore_index=-100"
LOSSES = {
    "cross_entropy": lambda x, labels: torchact.cross_entropy(x, labels),
    "linear_cross_entropy": lambda x, labels: torchact.linear_cross_entropy(x, x.T @ x, labels),
    "linear_log_probs": lambda x, labels: torchact.linear_log_probs(x, x.T @ x, labels).log_probs,
}
every_loss = pytest.mark.parametrize("name", LOSSES)


def create_inputs(label, device="cpu"):
    x = torch.linspace(-1, 1, 4 * CLASS_COUNT, device=device).reshape(4, CLASS_COUNT)
    return x, torch.tensor([0, -100, label, CLASS_COUNT - 1], device=device)


@every_loss
@pytest.mark.parametrize("label", [CLASS_COUNT, -1, 2**32 + 1, 2**32 - 100])
def test_the_error_names_the_label(name, label):
    x, labels = create_inputs(label)
    with pytest.raises(IndexError, match=f"{MESSAGE}, got {label}$"):
        LOSSES[name](x.requires_grad_(), labels)


def test_ignore_index_is_the_only_exception():
    x, labels = create_inputs(CLASS_COUNT)
    with pytest.raises(IndexError, match="ignore_index=8, got -100"):
        torchact.cross_entropy(x, labels, ignore_index=CLASS_COUNT)
    with pytest.raises(IndexError, match=MESSAGE):
        torchact.cross_entropy(x, labels.short(), token_weights=torch.zeros(4))
    with pytest.raises(IndexError, match=MESSAGE):
        torchact.cross_entropy(x[2], labels[2])


def export(function):
    class Model(torch.nn.Module):
        def forward(self, x, labels):
            return function(x, labels)

    return torch.export.export(Model(), create_inputs(1)).run_decompositions().module()


def trace_portable(function):
    with torchact.portable():
        return make_fx(function)(*create_inputs(1))


TRANSFORMS = {
    "compile": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
    "export": export,
    "portable trace": trace_portable,
    "grad": lambda function: torch.func.grad(lambda *inputs: function(*inputs).sum()),
    "vmap": lambda function: lambda x, labels: torch.vmap(function)(x[None], labels[None]),
}


@every_loss
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_preserves_the_check(name, transform):
    torch.compiler.reset()
    with enable_triton_in_dynamo():
        function = TRANSFORMS[transform](LOSSES[name])
        assert function(*create_inputs(1)).isfinite().all()
        with pytest.raises((IndexError, RuntimeError), match=MESSAGE):
            function(*create_inputs(CLASS_COUNT))


@pytest.mark.cuda
def test_the_check_does_not_synchronize():
    x, labels = create_inputs(1, "cuda")
    expected = torchact.cross_entropy(x, labels)  # compiles the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = torchact.cross_entropy(x, labels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert actual == expected


DEVICE_ASSERTION = """
import os, sys, torch
from tests.torch_only.test_labels import CLASS_COUNT, LOSSES, create_inputs

name, mode = sys.argv[1:]
x, labels = create_inputs(1, "cuda")
run_step = lambda: LOSSES[name](x, labels)
run_step()
if mode == "graph":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_step()
    run_step = graph.replay
    run_step()
torch.cuda.synchronize()
print("valid labels passed", flush=True)
labels[2] = CLASS_COUNT
try:
    run_step()
    torch.cuda.synchronize()
except RuntimeError as error:
    print(error, flush=True)
os._exit(0)  # the destructors would abort in the failed CUDA context
"""


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "mode"),
    [("cross_entropy", "eager"), ("linear_log_probs", "eager"), ("linear_cross_entropy", "graph")],
)
def test_cuda_fails_a_device_side_assertion(name, mode):
    """The assertion invalidates the CUDA context, so it runs in a subprocess."""
    output = run_python("-c", DEVICE_ASSERTION, name, mode)
    assert "valid labels passed" in output
    assert "device-side assert" in output
