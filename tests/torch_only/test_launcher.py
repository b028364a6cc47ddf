"""Launching from PyTorch: devices, streams, and what is kept from one call to the next."""

import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import torchact
from shared_kernels.execution.launch import Launch, Plan
from tests.contract.cases import CASES
from tests.support.fake_gpu import use_fake_gpu
from tests.support.frameworks import Torch, assert_close, assert_same_bits
from tests.torch_only.functions import fused, with_gradients
from torchact._core.autograd import passes
from torchact._core.compat import driver
from torchact._core.cuda import launch_cache, launcher


def test_the_launch_moves_to_the_device_of_x(monkeypatch):
    """With one GPU or none, the second GPU is a stand-in that records what is asked of it."""
    current, seen = [0], []

    @contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(driver, "current_device", lambda: current[-1])
    monkeypatch.setattr(driver, "current_stream", lambda index: f"stream of {index}")
    start = lambda x, y, z, stream, address: seen.append((current[-1], stream))
    monkeypatch.setattr(
        driver, "load_kernel", lambda kernel: driver.LoadedKernel(start, [], kernel)
    )
    monkeypatch.setattr(launcher, "data_ptr", id)
    x = mock.Mock(get_device=lambda: 1, data_ptr=lambda: 16)
    one = Launch(mock.Mock(arg_names=["x"]), (1, 1, 1), 1, {}, {}, {})
    launcher.BoundPlan(Plan([one], {}), {"x": x}, [])([x], ())
    assert seen == [(1, "stream of 1")]
    assert current == [0]


@pytest.mark.cuda
def test_side_streams():
    x, bias = (torch.randn(s, device="cuda", requires_grad=True) for s in ((512, 512), (512,)))
    expected = with_gradients(fused, x, bias, 1)
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a launch on another stream would overtake the copy
        results = with_gradients(fused, late.copy_(x.detach()).requires_grad_(), bias, 1)
    stream.synchronize()
    assert_same_bits(results, expected)


@pytest.mark.parametrize("name", CASES)
def test_a_new_length_finds_its_launchers_ready(name):
    case, compiled = CASES[name], []

    def both_passes(length):
        arrays = {n: t.requires_grad_() for n, t in case.arrays(Torch("cpu"), (1, length)).items()}
        sum(result.sum() for result in case.in_torch(arrays, 7)).backward()

    def compile_kernel(one, arguments):
        compiled.append(one.kernel.fn)
        return lambda *arguments: None

    def zeros(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype).zero_()

    with use_fake_gpu(compile_kernel, zeros):
        both_passes(2000)
        first = len(compiled)
        for length in (2001, 2048, 3003):
            both_passes(length)
    assert len(compiled) == first > 0


def test_a_compiled_graph_goes_straight_to_the_launches(pt_kernels):
    x, bias = pt_kernels.randn(4, 8), pt_kernels.randn(8)
    expected = with_gradients(torchact.bias_gelu, x, bias)
    compiled = torch.compile(torchact.bias_gelu, fullgraph=True, backend="aot_eager")
    for _ in range(2):  # PyTorch watches the first call
        with_gradients(compiled, x, bias)
    with mock.patch.multiple(passes, run_pass=None, bind_plan=None):
        assert_same_bits(with_gradients(compiled, x, bias), expected)


def test_the_table_of_known_calls_is_bounded(monkeypatch):
    monkeypatch.setattr(launch_cache, "_MAX_KEYS", 5)
    with mock.patch.dict(launch_cache.CACHE, clear=True):
        for length in range(1, 20):
            launch_cache.put("call", [torch.ones(length)], length)
            assert launch_cache.get("call", [torch.ones(length)]) == length
            assert len(launch_cache.CACHE) <= 5


class Compiled:
    """As much of Triton's `CompiledKernel` as a launcher reads."""

    function, packed_metadata = 1, ()

    def __init__(self, run):
        self.run, self.launches = run, []

    def __getitem__(self, grid):
        return lambda *arguments, stream: self.launches.append((grid, stream, arguments))


def test_a_launcher_keeps_its_kernel_loaded():
    run = mock.Mock(global_scratch_size=0, profile_scratch_size=0)
    kernel = weakref.ref(compiled := Compiled(run))
    ready = driver.load_kernel(compiled)
    del compiled
    gc.collect()
    assert kernel() is not None
    del ready
    assert kernel() is None


def test_a_launcher_takes_the_public_way_if_triton_has_changed():
    compiled = Compiled(SimpleNamespace())
    ready = driver.load_kernel(compiled)
    ready.launch(4, 2, 1, "stream", *ready.leading, "x", 5)
    assert compiled.launches == [((4, 2, 1), "stream", ("x", 5))]


@pytest.mark.cuda
def test_threads_make_the_same_first_call():
    x, barrier = torch.randn(8, 264, device="cuda"), threading.Barrier(4)

    def call(_):
        barrier.wait()
        return torchact.leaky_relu(x, 0.3125)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, range(4)))
    gc.collect()
    for y in (*results, torchact.leaky_relu(x, 0.3125), torchact.leaky_relu(x[:5], 0.3125)):
        assert_close(y, torch.nn.functional.leaky_relu(x[: len(y)], 0.3125))


@pytest.mark.parametrize("place", ["arrays", "results"])
def test_a_stored_call_may_only_name_the_arrays_of_its_family(place):
    call = {"family": "act", "options": {"activation": "relu"}}
    call |= {"arrays": ["x"], "results": [["y", "float32"]]}
    x = torch.tensor([-1.0, 2.0])
    assert torch.ops.torchact.run(json.dumps(call), [x])[0].tolist() == [0, 2]
    call[place] = ["x=print(1)"] if place == "arrays" else [["y=print(1)", "float32"]]
    with pytest.raises(ValueError, match="does not know the call"):
        torch.ops.torchact.run(json.dumps(call), [x])
