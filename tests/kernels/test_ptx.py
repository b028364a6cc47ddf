"""What the kernels compile to, checked without a GPU."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
import torch

import jaxact
import torchact
from shared_kernels.families.grouped_matmul.calls import matmul_call
from tests.support import reference
from tests.support.offline import lower_for_cuda, record_compiled_kernels
from torchact._core.autograd import passes
from torchact._core.runtime import keys

every_gpu = pytest.mark.parametrize(
    "capability", [90, *(pytest.param(other, marks=pytest.mark.slow) for other in (80, 100))]
)


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def compile_both_passes(function, *tensors, capability=90):
    with record_compiled_kernels(capability) as kernels:
        y = function(*tensors)
        y.backward(torch.empty_like(y))
    return kernels


def code(kernel):
    """A kernel's PTX without its debugging sections, where an offset can read "0xf64"."""
    return re.split(r"\.section\s+\.debug", kernel.asm["ptx"])[0]


def check_ptx(kernel, tiles_read, bias_gradients=0):
    ptx = code(kernel)
    assert "f64" not in ptx
    assert not re.search(r"\b(add|sub|mul)\.f32", ptx), "ptxas may fuse what has no .rn"
    assert not re.search(r"\b(atom|red)\.", ptx)
    assert ".local" not in ptx
    loads = re.findall(r"ld\.global\S*", ptx)
    wide = [load for load in loads if re.search(r"v4\.b32|v2\.b64", load)]
    assert len(wide) + len(re.findall(r"cp\.async\.cg.* 0x10\b", ptx)) >= tiles_read
    assert not [load for load in loads if "b16" in load]
    # Only a row of sums is written in narrower pieces: partial and held in the cache, or final.
    stores = [store for store in re.findall(r"st\.global\S*", ptx) if "evict_last" not in store]
    narrow = [store for store in stores if not re.search(r"v4\.b32|v2\.b64", store)]
    assert len(stores) > len(narrow) == bias_gradients, stores


@every_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.sampled(cpu=3)
def test_every_stage(capability, dtype):
    def function(x, bias, residual):
        return torchact.bias_act_dropout(x, bias, "gelu", 0.1, key=1, residual=residual)

    tensors = (tensor(*shape, dtype=dtype) for shape in ((999, 768), (768,), (999, 768)))
    forward, backward, column_sum = compile_both_passes(function, *tensors, capability=capability)
    assert f"sm_{capability}" in forward.asm["ptx"]
    check_ptx(forward, 3)
    check_ptx(backward, 3, bias_gradients=1)
    assert "f64" not in code(column_sum)


@every_gpu
@pytest.mark.costly(2)
def test_an_odd_width_still_moves_whole_vectors(capability):
    function = lambda x, bias: torchact.bias_act_dropout(x, bias, "gelu", 0.1, key=1)
    tensors = tensor(999, 4099), tensor(4099)
    for kernel in compile_both_passes(function, *tensors, capability=capability)[:2]:
        ptx = code(kernel)
        assert re.search(r"cp\.async\.cg.* 0x10\b", ptx)
        assert re.search(r"st\.global\.v4\.b32", ptx)
        assert "f64" not in ptx


@pytest.mark.parametrize("name", reference.ACTIVATIONS)
@pytest.mark.versions(3)
def test_every_activation(name):
    for kernel in compile_both_passes(getattr(torchact, name), tensor(999, 768)):
        check_ptx(kernel, 1)


@pytest.mark.parametrize("layout", reference.LAYOUTS)
def test_packed_input_takes_one_launch_each_way(layout):
    x = tensor(99, 2, 768) if layout == "stacked" else tensor(99, 1536)
    function = lambda x: torchact.swiglu(x, packed=layout, beta=1.702, limit=7, p=0.1, key=0)
    forward, backward = compile_both_passes(function, x)
    check_ptx(forward, 2)
    check_ptx(backward, 3)


@pytest.mark.parametrize("width", [256, 259])
def test_new_lengths_keys_and_probabilities_compile_nothing(width):
    compiled = set()
    cases = [(1, 0.1, 1), (1789, 1 / 65536, 2**64 - 1), (1987, 1e-9, 0), (2012, 1 - 1e-9, 16)]
    for rows, p, key in cases:
        function = lambda x, b, p=p, key=key: torchact.bias_act_dropout(x, b, "silu", p, key=key)
        kernels = compile_both_passes(function, tensor(rows, width), tensor(width))
        compiled |= {kernel.hash for kernel in kernels}
    assert len(compiled) == 3


def norm(x, weight):
    return torchact.add_layer_norm(x, x, weight, weight, eps=1e-5, p=0.1, key=1)[0]


def rotary(x, weight):
    table = torch.empty(len(x), x.shape[-1], dtype=x.dtype)
    return torchact.rms_norm_rope(x, weight, table, table, eps=1e-6, pairs="interleaved")


@pytest.mark.parametrize(
    ("function", "width", "capability"), [(norm, 768, 80), (norm, 2048, 100), (rotary, 128, 90)]
)
@pytest.mark.versions(3)
def test_row_kernels_move_vectors_and_serve_any_number_of_rows(function, width, capability):
    compiled = {}
    for rows in (1, 16, 1789):
        tensors = tensor(rows, width), tensor(width)
        compiled |= {
            k.hash: k for k in compile_both_passes(function, *tensors, capability=capability)
        }
    forward, backward, _ = compiled.values()
    check_ptx(forward, 3)
    check_ptx(backward, 3)


@pytest.mark.slow
def test_a_wide_row_fits_the_shared_memory_of_a_small_gpu():
    kernels = compile_both_passes(norm, tensor(3, 16384), tensor(16384), capability=86)
    assert max(kernel.metadata.shared for kernel in kernels) <= 99 * 1024


def gradient(function):
    return jax.value_and_grad(lambda *arrays: function(*arrays).astype("float32").sum(), (0, 1))


def arrays(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]


@pytest.mark.parametrize(
    ("shape", "calls"), [((999, 768), 3), ((999, 259), 3), ((1, 1), 2), ((1, 259), 2)], ids=str
)
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.sampled(cpu=2)
@pytest.mark.costly(2)
def test_jax_lowers_to_triton_calls(shape, calls, x64):
    """One row needs no column sum, and jax-triton turns each size of 1 into a constant."""
    function = gradient(lambda x, b: jaxact.bias_act_dropout(x, b, "swish", 0.1, key=1))
    with jax.enable_x64(x64):
        text = lower_for_cuda(function, *arrays(shape, shape[1:]))
    assert text.count("custom_call @triton_kernel_call") == calls
    assert "f64" not in re.sub(r'"[^"]*"', "", text)  # the strings hold compressed kernels


@pytest.mark.parametrize(
    "shape", [(2**31 + 24,), (2**31 + 27,), (2**31 + 1, 2), (65537, 65536)], ids=str
)
@pytest.mark.costly(2)
def test_jax_lowers_sizes_beyond_32_bits(shape):
    def function(x, bias):
        return jaxact.tanh(jaxact.bias_dropout(x, bias, key=1))

    text = lower_for_cuda(gradient(function), *arrays(shape, shape[-1:]))
    assert text.count("custom_call @triton_kernel_call") == (5 if len(shape) > 1 else 4)


@pytest.mark.parametrize("rows", [1, 999, 2**31])
@pytest.mark.versions(3)
def test_jax_lowers_the_row_kernels(rows):
    def function(x, weight):
        y, h = jaxact.add_layer_norm(x, x, weight, weight, eps=1e-5, p=0.1, key=1)
        table = jax.lax.stop_gradient(h)
        return jaxact.rms_norm_rope(y, weight, table, table, eps=1e-6, pairs="halves")

    text = lower_for_cuda(gradient(function), *arrays((rows, 64), (64,)))
    assert text.count("custom_call @triton_kernel_call") == 6


def expert_layer(m, x, weights, experts):
    routes = m.moe.route(experts, 128)
    by_row = {"row_scale": m.moe.sort(weights, routes), "group_sizes": routes.group_sizes}
    rows = m.swiglu(m.moe.dispatch(x, routes), packed="gate_first", **by_row)
    return m.moe.combine(rows, routes)


def test_expert_kernels_move_vectors_and_serve_any_number_of_tokens():
    compiled = []
    for tokens in (16, 1789):
        layer = functools.partial(expert_layer, torchact, experts=torch.zeros(tokens, 8).int())
        compiled.append(compile_both_passes(layer, tensor(tokens, 1024), tensor(tokens, 8)))
    assert [k.hash for k in compiled[0]] == [k.hash for k in compiled[1]]
    wide = [k.name for k in compiled[0] if re.search(r"st\.global\S*(v4\.b32|v2\.b64)", code(k))]
    steps = ["scatter", "scaled_forward", "gather", "scatter", "scaled_backward", "gather"]
    assert [name for name in wide if "route" not in name] == [f"twinact_{s}" for s in steps]
    assert not [k for k in compiled[0] if re.search(r"\.local|f64|(atom|red)\S*\.b?f\d", code(k))]


@pytest.mark.slow
def test_jax_lowers_an_expert_layer():
    layer = gradient(functools.partial(expert_layer, jaxact))
    text = lower_for_cuda(layer, *arrays((1, 64), (1, 2)), jax.ShapeDtypeStruct((1, 2), jnp.int32))
    assert text.count("custom_call @triton_kernel_call") == 10


def whole_layer(m, x, weights, up, down, experts):
    return m.moe.feed_forward(x, experts, weights, up, down, activation="silu", packed="gate_first")


@pytest.mark.parametrize(
    ("capability", "shared_kib"),
    [
        (90, 227),
        *(pytest.param(*gpu, marks=pytest.mark.slow) for gpu in ((86, 99), (80, 163), (100, 227))),
    ],
)
@pytest.mark.costly(2)
def test_grouped_products_stream_vectors_and_serve_any_number_of_tokens(capability, shared_kib):
    """At widths that fill no tile, and in float16, for which one product has a float32 result."""
    compiled = {}
    for tokens in (16, 1789):
        layer = functools.partial(whole_layer, torchact, experts=torch.zeros(tokens, 2).int())
        shapes = (tokens, 520), (tokens, 2), (8, 520, 656), (8, 328, 520)
        tensors = (tensor(*shape, dtype=torch.float16) for shape in shapes)
        kernels = compile_both_passes(layer, *tensors, capability=capability)
        compiled |= {k.hash: k for k in kernels if re.search("matmul|wgrad", k.name)}
    assert len(compiled) == 6
    for kernel in compiled.values():
        assert kernel.metadata.shared <= shared_kib * 1024
        assert re.search(r"\b(wgmma|mma\.sync|tcgen05\.mma)", ptx := code(kernel))
        assert set(re.findall(r"(?:ld|st)\.global\S*", ptx)) <= {
            "ld.global.b32",
            "st.global.v4.b32",
        }
        assert not re.search(r"\b(atom|red)\.", ptx)
        # Unless a whole warp reduces a group's bounds, the compiler cannot tell that all threads
        # share them, and the loop over the group's rows is slower.
        assert "wgrad" not in kernel.name or "redux.sync.max" in ptx


def test_a_separate_gate_is_read_in_vectors():
    """For the rows' gradient, an address moves between the stacks and can lose its alignment."""
    call = matmul_call(False, False, gated=True)
    call = call.replace(results=(("d_x", "bfloat16"),), backward=True)
    stack, sizes = tensor(8, 72, 72), torch.zeros(8).int()
    arrays = {"gates": stack, "matrices": stack, "group_sizes": sizes, "d_y": tensor(16, 144)}
    with record_compiled_kernels() as kernels:
        passes.run_by_name((), call, arrays)
    assert set(re.findall(r"ld\.global\S*", code(kernels[-1]))) == {"ld.global.b32"}


@pytest.mark.parametrize(("tokens", "width"), [(1, 1), (999, 200)])
@pytest.mark.costly(2)
def test_jax_lowers_the_whole_expert_layer(tokens, width):
    """jax-triton turns each size of 1 into a constant."""
    shapes = (tokens, width), (tokens, 1), (1, width, 2 * width), (1, width, width)
    loss = lambda arrays, experts: whole_layer(jaxact, *arrays, experts).astype("float32").sum()
    experts = jax.ShapeDtypeStruct((tokens, 1), jnp.int32)
    text = lower_for_cuda(jax.value_and_grad(loss), arrays(*shapes), experts)
    assert text.count("custom_call @triton_kernel_call") == 19


@pytest.mark.parametrize("capability", [90, 89, 100])
def test_fp8_casts_move_vectors_at_any_number_of_tokens(capability):
    compiled = {}
    for tokens in (16, 1789):
        tensors = tensor(tokens, 528), tensor(528, 528)
        kernels = compile_both_passes(torchact.fp8_linear, *tensors, capability=capability)
        compiled |= {k.hash: k for k in kernels if k.name == "twinact_fp8_cast"}
    assert len(compiled) == 3  # by row, by column, and both
    for ptx in map(code, compiled.values()):
        assert "cvt.rn.satfinite.e4m3x2" in ptx
        assert set(re.findall(r"st\.global\S*", ptx)) <= {"st.global.v2.b32", "st.global.v4.b32"}


@every_gpu
@pytest.mark.parametrize("rank", [16, 128])
@pytest.mark.sampled(cpu=2)
def test_lora_kernels_use_tensor_cores_at_any_number_of_tokens(capability, rank):
    compiled, function = {}, functools.partial(torchact.lora_linear, p=0.1, key=1)
    for tokens in (16, 1789):
        tensors = tensor(tokens, 1024), tensor(8, 1024), tensor(rank, 1024), tensor(8, rank)
        kernels = compile_both_passes(function, *tensors, capability=capability)
        compiled |= {k.hash: k for k in kernels if k.name.startswith("twinact_dropout_matmul")}
    assert len(compiled) == 3
    for ptx in map(code, compiled.values()):
        assert "mma" in ptx
        assert not re.search(r"\b(atom|red)\.|ld\.global\S*\.b16", ptx)


@pytest.mark.parametrize(("tokens", "width"), [(1, 1), (999, 260)])
def test_jax_lowers_the_fp8_layer(tokens, width):
    loss = lambda arrays: jaxact.fp8_linear(*arrays).astype("float32").sum()
    text = lower_for_cuda(jax.value_and_grad(loss), arrays((tokens, width), (width, width)))
    assert text.count("custom_call @triton_kernel_call") == 10
    assert text.count("lhs_precision_type = f8E4M3FN") == (3 if tokens > 1 else 0)


def test_vmap_adds_no_launch():
    one = gradient(lambda x, b, key: jaxact.geglu(x, bias=b, packed="interleaved", p=0.1, key=key))
    keys = jax.ShapeDtypeStruct((3, 5, 2), jnp.uint32)
    text = lower_for_cuda(jax.vmap(jax.vmap(one)), *arrays((3, 5, 700, 64), (3, 5, 64)), keys)
    assert text.count("custom_call @triton_kernel_call") == 3


def test_a_new_probability_compiles_no_triton_kernel_in_jax(monkeypatch):
    def lower(p):
        return lower_for_cuda(lambda x: jaxact.dropout(x, p, key=0), *arrays((7, 24)))

    lower(0.5)
    monkeypatch.setattr(
        "shared_kernels.families.act.kernels.twinact_act_forward.parse",
        lambda: pytest.fail("compiled"),
    )
    for p in (0.1, 1 / 65536, 1e-9, 1 - 1e-9):
        assert "triton_kernel_call" in lower(p)


def test_portable_lowers_to_no_kernel():
    with jaxact.portable():
        assert "triton" not in lower_for_cuda(jaxact.gelu, *arrays((8,)))
    assert "triton" in lower_for_cuda(jaxact.gelu, *arrays((8,)))


def test_a_key_in_memory_takes_the_kernels_of_one_on_the_host():
    """So capturing a CUDA graph, which draws on the device, compiles nothing after a warm-up."""
    compiled = set()
    for key in ((1, 2), torch.tensor([1, 2], dtype=torch.int32)):
        with mock.patch.object(keys, "generate_key", return_value=key):
            kernels = compile_both_passes(torchact.dropout, tensor(99, 256))
        compiled |= {kernel.hash for kernel in kernels}
    assert len(compiled) == 2


def test_jax_asks_for_ptx_that_cuda_12_assembles(monkeypatch):
    from triton.backends.nvidia.compiler import CUDABackend

    made, make_ptx = [], CUDABackend.make_ptx
    monkeypatch.setattr(CUDABackend, "make_ptx", lambda *a: made.append(make_ptx(*a)) or made[-1])
    lower_for_cuda(lambda x: jaxact.swish(x, 1.234), *arrays((8,)))
    assert re.search(r"\.version (\S+)", made[0])[1] == "8.7"


def test_a_gpu_too_old_for_the_kernels_takes_the_portable_path():
    x = torch.linspace(-2, 2, 8)
    with record_compiled_kernels(60) as kernels, pytest.warns(UserWarning, match="sm_60"):
        torch.testing.assert_close(torchact.gelu(x), torch.nn.functional.gelu(x))
        assert (kernels, torchact.backend(x)) == ([], "portable")
    as_old = mock.patch("jaxact._core.launcher.get_capability", return_value=60)
    with as_old, pytest.warns(UserWarning, match="sm_60"):
        assert "triton" not in lower_for_cuda(jaxact.gelu, *arrays((9,)))


@pytest.mark.slow
def test_the_oldest_gpu_that_is_claimed_assembles():
    function = lambda x, weight: norm(torchact.bias_gelu(x, weight), weight)
    assert len(compile_both_passes(function, tensor(999, 256), tensor(256), capability=70)) == 6
