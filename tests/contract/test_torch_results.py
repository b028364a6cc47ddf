"""No result is a view, so hooks and in-place operations behave as on PyTorch's own results."""

import contextlib
import dataclasses

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torchact
from tests.contract.cases import every_case
from tests.support.compiler import enable_triton_in_dynamo
from tests.support.frameworks import assert_close
from torchact import nn

pytestmark = pytest.mark.quick

ROUTES = {
    "eager": contextlib.nullcontext,
    "operator": lambda: FlopCounterMode(display=False),
    "portable": torchact.portable,
    "no_grad": torch.no_grad,
}


@dataclasses.dataclass
class ResultRecorder:
    """A proxy for a package that records what its functions return, before a case reshapes it."""

    package: object
    results: list

    def __getattr__(self, name):
        attribute = getattr(self.package, name)
        if name == "moe":
            return ResultRecorder(attribute, self.results)
        if name == "silu":  # passed as an activation, and never called
            return attribute

        def call(*arguments, **options):
            result = attribute(*arguments, **options)
            tensors = result if isinstance(result, tuple) else (result,)
            self.results += [(name, tensor) for tensor in tensors if tensor is not None]
            return result

        return call


@every_case
def test_no_result_is_a_view(pt_all, case):
    tensors = {name: tensor.requires_grad_() for name, tensor in case.arrays(pt_all).items()}
    for route, context in ROUTES.items():
        recorder = ResultRecorder(torchact, [])
        with context():
            case.function(recorder, 1, **tensors)
        assert recorder.results
        assert not [name for name, result in recorder.results if result._is_view()], route


def create_labels(x):
    return torch.zeros(x.shape[:-1], dtype=torch.int64, device=x.device)


def create_weight(x):
    return torch.linspace(-1, 1, 256, device=x.device).reshape(16, 16).to(x.dtype)


def get_head_arguments(x):
    return x, create_weight(x), create_labels(x)


def compute_log_probs(x):
    return torchact.linear_log_probs(*get_head_arguments(x), entropy=True)


def apply_module(module, x):
    return module.to(x.device)(x)


FUNCTIONS = {
    "scalar": lambda x: torchact.gelu(x[0, 0, 0]),
    "cross_entropy": lambda x: torchact.cross_entropy(x, create_labels(x)),
    "cross_entropy, one token": lambda x: torchact.cross_entropy(
        x[0, 0], create_labels(x[0, 0]), reduction="none"
    ),
    "linear_cross_entropy": lambda x: torchact.linear_cross_entropy(*get_head_arguments(x)),
    "linear_cross_entropy, one token": lambda x: torchact.linear_cross_entropy(
        *get_head_arguments(x[0, 0]), reduction="sum"
    ),
    "log_probs": lambda x: compute_log_probs(x).log_probs,
    "logsumexp": lambda x: compute_log_probs(x).logsumexp,
    "entropy": lambda x: compute_log_probs(x).entropy,
    "entropy, one token": lambda x: compute_log_probs(x[0, 0]).entropy,
    "fp8_linear": lambda x: torchact.fp8_linear(x.bfloat16(), create_weight(x).bfloat16()),
    "GLU": lambda x: nn.GLU(dim=0)(x),
    "PReLU": lambda x: apply_module(nn.PReLU(3), x),
    "PReLU, channels last": lambda x: apply_module(nn.PReLU(16), x.mT),
    "PReLU, matrix": lambda x: apply_module(nn.PReLU(16), x[0]),
    "MLP": lambda x: apply_module(nn.MLP(16, 16), x),
    "MoE": lambda x: apply_module(nn.MoE(16, 16, 3, 2), x),
}


def assert_in_place_update_works(function, x):
    """A hook that was registered before the update runs, and the gradient is doubled."""
    torch.manual_seed(0)
    (expected,) = torch.autograd.grad((function(x) * 2).sum(), x)
    torch.manual_seed(0)
    result, hook_calls = function(x), []
    assert not result._is_view()
    result.register_hook(hook_calls.append)
    result *= 2
    assert_close(torch.autograd.grad(result.sum(), x)[0], expected)
    assert len(hook_calls) == 1


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_in_place_update_preserves_hooks_and_gradients(pt, name):
    assert_in_place_update_works(FUNCTIONS[name], pt.randn(2, 3, 16))


@pytest.mark.parametrize("name", ["linear_cross_entropy", "entropy", "fp8_linear", "GLU"])
def test_a_compiled_result_is_not_a_view(pt, name):
    torch.compiler.reset()
    compiled = torch.compile(FUNCTIONS[name], fullgraph=True, backend="aot_eager")
    with enable_triton_in_dynamo():
        assert_in_place_update_works(compiled, pt.randn(2, 3, 16))


def create_jagged(values):
    offsets = torch.tensor([0, 2, 5], device=values.device)
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def test_a_jagged_result_is_not_a_view(pt):
    assert not torchact.gelu(create_jagged(pt.randn(5, 16)))._is_view()


@pytest.mark.parametrize("convert", [torch.clone, create_jagged], ids=["dense", "jagged"])
def test_modifying_the_saved_input_of_a_norm_raises_as_in_pytorch(pt, convert):
    x = convert(pt.randn(5, 16))
    y, h = torchact.add_layer_norm(x, x, eps=1e-5)
    with torch.no_grad():
        h.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
