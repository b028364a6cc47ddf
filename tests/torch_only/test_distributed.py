"""DTensor and FSDP2 on four processes over gloo. Run as a script, this file starts them."""

import contextlib
import copy
import gc
import importlib
import itertools
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import torchact
from tests.contract.cases import CASES, passes
from tests.support import experts_reference, fp8_reference, reference
from tests.support.chunks import limit_chunk_bytes
from tests.support.compiler import enable_triton_in_dynamo
from tests.support.frameworks import Torch, assert_close
from tests.support.processes import run_python
from torchact.fp8 import fp8_linear_siblings

DROP = {"p": 0.25, "key": 5}
WHOLE = (Replicate(), Replicate())


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def spread(mesh, tensor, placements=WHOLE):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None).requires_grad_()


def compare(function, tensors, dy, expected):
    y = function(*tensors)
    gradients = torch.autograd.grad(
        y,
        tensors,
        spread(
            y.device_mesh,
            dy,
            y.placements
            if not any(p.is_partial() for p in y.placements)
            else [Replicate()] * y.device_mesh.ndim,
        ),
    )
    for got, true in zip((y, *gradients), expected, strict=True):
        torch.testing.assert_close(
            got.full_tensor(), torch.tensor(true).float(), rtol=1e-5, atol=1e-4
        )


def fused(x, bias, residual, **options):
    return torchact.bias_act_dropout(x, bias, "gelu", residual=residual, **DROP, **options)


def check_any_axis_even_or_not(mesh):
    choices = [Replicate(), Shard(0), Shard(1), Shard(2)]
    for shape, placements in itertools.product(
        [(4, 4, 32), (3, 1, 21)], itertools.product(choices, repeat=2)
    ):
        x, bias, residual, dy = (
            randn(*shape),
            randn(shape[-1], seed=1),
            randn(*shape, seed=2),
            randn(*shape, seed=3),
        )
        tensors = (
            spread(mesh, x, placements),
            spread(mesh, bias),
            spread(mesh, residual, placements[::-1]),
        )
        compare(fused, tensors, dy, reference.fused(x, bias, residual, dy, "gelu", **DROP))


def check_the_forward_pass_needs_no_communication(mesh):
    x = spread(mesh, torch.ones(8, 64), (Shard(0), Shard(1)))
    with CommDebugMode() as communication:
        y = torchact.bias_dropout(x, spread(mesh, torch.zeros(64)), key=5, broadcast_dims=(0,))
    assert communication.get_total_counts() == 0
    assert y.placements == x.placements
    assert (y.full_tensor().detach().numpy() == 2 * reference.mask((8, 64), 0.5, 5, (0,))).all()


def check_partial_input(mesh):
    x, bias, dy = randn(4, 16), randn(16, seed=1), randn(4, 16, seed=2)
    parts = DTensor.from_local(x / 4, mesh, (Partial(), Partial())).requires_grad_()
    expected = reference.fused(x, bias, None, dy, "gelu", **DROP)[:3]
    compare(lambda x, bias: fused(x, bias, None), (parts, spread(mesh, bias)), dy, expected)


def check_a_sharded_packed_axis(mesh):
    for layout, width, axis in itertools.product(reference.LAYOUTS, (16, 3), (-1, -2)):
        gate, up, dy = (randn(4, width, seed=i).numpy() for i in range(3))
        biases = gate[0], up[0]
        y, d_gate, d_up, sums = reference.gated(gate, up, biases, dy, "silu", **DROP)
        x, bias = (torch.tensor(reference.pack(layout, *pair)) for pair in ((gate, up), biases))
        tensors = spread(mesh, x, (Shard(0), Shard(x.ndim + axis))), spread(mesh, bias)
        expected = y, reference.pack(layout, d_gate, d_up), reference.pack(layout, *sums)
        function = lambda x, b, layout=layout: torchact.swiglu(x, packed=layout, bias=b, **DROP)
        compare(function, tensors, torch.tensor(dy), expected)


def check_act_linear(mesh):
    x, weight, bias, d_out = (
        randn(4, 16),
        randn(6, 16, seed=1),
        randn(16, seed=2),
        randn(4, 6, seed=3),
    )
    y, dx, d_bias, _ = reference.fused(x, bias, None, d_out @ weight, "gelu", **DROP)
    tensors = (
        spread(mesh, x, (Shard(0), Shard(1))),
        spread(mesh, weight, (Replicate(), Shard(1))),
        spread(mesh, bias),
    )
    function = lambda x, w, b: torchact.act_linear(x, w, activation="gelu", bias=b, **DROP)
    compare(function, tensors, d_out, (y @ weight.numpy().T, dx, d_out.numpy().T @ y, d_bias))


def check_fp8_linear(mesh):
    """Split by tokens, and by the weight's outputs or inputs. No value is small enough to tell a
    shard's scale from that of the whole vector."""
    x, weight, bias, d_y = (
        randn(*shape, seed=i).sign() * (1 + randn(*shape).abs())
        for i, shape in enumerate([(4, 16), (6, 16), (6,), (4, 6)])
    )
    (y, _), (d_x, _), (d_weight, _) = fp8_reference.compute_linear_matmuls(
        x.numpy(), weight.numpy(), d_y.numpy()
    )
    expected = y + bias.numpy(), d_x, d_weight, d_y.sum(0).numpy()
    for of_x, of_weight, of_y in [(Replicate(), 0, Shard(1)), (Shard(1), 1, Replicate())]:
        tensors = (
            spread(mesh, x, (Shard(0), of_x)),
            spread(mesh, weight, (Replicate(), Shard(of_weight))),
            spread(mesh, bias),
        )
        assert torchact.fp8_linear(*tensors).placements == (Shard(0), of_y)
        compare(torchact.fp8_linear, tensors, d_y, expected)


def check_fp8_siblings(mesh):
    """Each weight is split along its own outputs, of which the last has too few for two shards."""
    x, *weights = (
        randn(rows, 16, seed=i).sign() * (1 + randn(rows, 16).abs())
        for i, rows in enumerate([4, 6, 3, 1])
    )
    d_y = randn(4, 10).sign() * (1 + randn(4, 10).abs())
    passes = fp8_reference.compute_linear_matmuls(
        x.numpy(), torch.cat(weights).numpy(), d_y.numpy()
    )
    (y, _), (d_x, _), (d_weights, _) = passes
    x = spread(mesh, x, (Shard(0), Replicate()))
    weights = [spread(mesh, weight, (Replicate(), Shard(0))) for weight in weights]
    outputs = fp8_linear_siblings(x, weights, [None] * 3)
    assert {output.placements for output in outputs} == {(Shard(0), Shard(1))}
    actual = torch.cat([output.full_tensor() for output in outputs], 1)
    actual.backward(d_y)
    actual_d_weights = torch.cat([weight.grad.full_tensor() for weight in weights])
    assert_close([actual, x.grad.full_tensor(), actual_d_weights], [y, d_x, d_weights])


def check_replicas_agree_without_a_key(mesh):
    torch.manual_seed(dist.get_rank())
    x = spread(mesh, torch.ones(8, 64), (Replicate(), Shard(0)))
    y = torchact.dropout(x)
    y.sum().backward()
    whole = y.full_tensor().detach()
    copies = [torch.empty_like(whole) for _ in range(4)]
    dist.all_gather(copies, whole)
    assert all(torch.equal(other, whole) for other in copies)
    assert len(whole.unique(dim=0)) == 8
    assert torch.equal(x.grad.full_tensor(), whole)


def check_compiled(mesh):
    x, bias, dy = randn(4, 32), randn(32, seed=1), randn(4, 32, seed=2)
    function = torch.compile(
        lambda x, bias: fused(x, bias, None), fullgraph=True, backend="aot_eager"
    )
    expected = reference.fused(x, bias, None, dy, "gelu", **DROP)[:3]
    compare(function, (spread(mesh, x, (Shard(0), Shard(1))), spread(mesh, bias)), dy, expected)


def check_a_plain_tensor_among_dtensors(mesh):
    with pytest.raises(TypeError, match="bias is a plain tensor"):
        torchact.bias_gelu(spread(mesh, randn(4, 8)), randn(8))


def check_every_family(mesh):
    # PyTorch 2.11 has no matrix product for a sharded sequence, so `act_linear` has its own check.
    cases = [case for case in CASES.values() if "all" not in case.inexact and not case.mixes_rows]
    cases = [case for case in cases if not case.is_loss]  # these have the next checks
    for case, placements in itertools.product(cases, [(Shard(0), Shard(1)), (Shard(2), Shard(0))]):
        tensors = case.arrays(Torch("cpu"), (4, 3))
        expected = passes(case.in_torch, tensors, 5)
        spread_out = {
            n: spread(mesh, t, placements if t.ndim == 3 else WHOLE) for n, t in tensors.items()
        }
        found = passes(case.in_torch, spread_out, 5)
        assert found["y0"].placements == placements
        assert_close({name: tensor.full_tensor() for name, tensor in found.items()}, expected)


class Gathers(TorchDispatchMode):
    """The shapes that are sent by all-gather."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "all_gather" in function.__name__:
            self.shapes.append(args[0].shape)
        return function(*args, **kwargs or {})


def losses(x, weight, bias, logits, temperature, labels):
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "ignore_index": 2}
    found = torchact.linear_log_probs(x, weight, labels, bias, entropy=True, ignore_index=2)
    several = torch.cat([labels[..., None], labels[..., None] + 9], 2)
    return (
        torchact.cross_entropy(logits, labels, **options),
        torchact.cross_entropy(logits, labels, reduction="none", softcap=2.0),
        torchact.linear_cross_entropy(x, weight, labels, bias, **options),
        torchact.linear_log_probs(x, weight, several, bias, temperature=temperature).log_probs,
        *found,
    )


def check_losses(mesh, function=losses, layouts=None):
    """The vocabulary is uneven, and of four shards the last is wholly masked."""
    tensors = [
        randn(*shape, seed=i) for i, shape in enumerate([(4, 3, 8), (43, 8), (43,), (4, 3, 43)])
    ]
    tensors[2][33:] = tensors[3][..., 33:] = -torch.inf
    tensors.append(torch.tensor(0.7))
    labels, whole = torch.arange(12).view(4, 3) * 2, Replicate()

    def both_passes(function, *arguments):
        results = function(*arguments)
        total = sum(result.square().sum() for result in results[:-1])
        return *results, *torch.autograd.grad(total, arguments[:-1])

    expected = both_passes(losses, *(t.clone().requires_grad_() for t in tensors), labels)
    for rows, classes in layouts or [
        ((Shard(0), whole), (whole, Shard(0))),
        ((whole, whole), (Shard(0), Shard(0))),
        ((Shard(0), Shard(1)), (whole, whole)),
        ((Shard(0), Shard(1)), (whole, Shard(0))),
    ]:
        of_logits = [Shard(2) if c.is_shard() else r for r, c in zip(rows, classes, strict=True)]
        placements = rows, classes, classes, of_logits, WHOLE
        given = [spread(mesh, *pair) for pair in zip(tensors, placements, strict=True)]
        spread_labels = distribute_tensor(labels, mesh, rows, src_data_rank=None)
        with (
            limit_chunk_bytes(1024),
            Gathers() if function is losses else contextlib.nullcontext() as sent,
        ):
            found = both_passes(function, *given, spread_labels)
        assert_close([tensor.full_tensor() for tensor in found], expected)
        assert found[4].placements == rows
        # Compiled by PyTorch 2.11, the losses return replicated results for each token.
        if function is losses or torch.__version__ >= "2.16":
            assert found[3].placements == rows
        assert not {11, 21, 22} & {size for shape in getattr(sent, "shapes", []) for size in shape}


def check_invalid_labels(mesh):
    """Every rank has an invalid label, so that none waits in a collective for one that raised."""
    logits = spread(mesh, randn(4, 8), (Shard(0), Shard(1)))
    labels = torch.tensor([7, 8, 8, 0])
    labels = distribute_tensor(labels, mesh, (Shard(0), Replicate()), src_data_rank=None)
    with pytest.raises(IndexError, match=r"labels must be in \[0, 8\)"):
        torchact.cross_entropy(logits, labels)


def check_compiled_losses(mesh):
    compiled = torch.compile(losses, fullgraph=True, backend="aot_eager")
    with enable_triton_in_dynamo():
        check_losses(mesh, compiled, [((Shard(0), Replicate()), (Replicate(), Shard(0)))])


def check_a_result_that_is_not_used(mesh):
    x, weight = spread(mesh, randn(4, 8), (Shard(0), Shard(1))), spread(mesh, randn(8))
    torchact.add_rms_norm(x, x, weight, eps=1e-6)[1].sum().backward()
    assert (x.grad.full_tensor() == 2).all()
    assert weight.grad is None or not weight.grad.full_tensor().any()


def check_experts(mesh):
    def layer(m, experts, x, weights, bias):
        routes = m.moe.route(experts, 3)
        rows = m.bias_act_dropout(m.moe.dispatch(x, routes), bias, group_sizes=routes.group_sizes)
        return m.moe.combine(rows, routes, weights)

    experts, dy = (
        torch.tensor(experts_reference.make_expert_indices(6, 2, 3, "uneven")),
        randn(6, 8),
    )
    tensors = randn(6, 8, seed=1), randn(6, 2, seed=2), randn(3, 8, seed=3)
    expected = Torch("cpu").vjp(
        lambda m, *t: layer(m, experts, *t), *(t.numpy() for t in tensors), dy=dy.numpy()
    )
    chosen = distribute_tensor(experts, mesh, (Shard(0), Replicate()), src_data_rank=None)
    spread_out = [spread(mesh, tensor, (Shard(0), Shard(1))) for tensor in tensors]
    compare(lambda *tensors: layer(torchact, chosen, *tensors), spread_out, dy, expected)


def check_split_experts_are_not_gathered(mesh):
    def layer(experts, x, weights, up, down, out_bias):
        options = {"activation": "silu", "packed": "gate_first", "out_bias": out_bias, **DROP}
        return torchact.moe.feed_forward(x, experts, weights, up.mT, down, **options)

    experts, dy = torch.tensor(experts_reference.make_expert_indices(6, 2, 5)), randn(6, 8)
    shapes = (6, 8), (6, 2), (5, 12, 8), (5, 6, 8), (5, 8)
    tensors = [randn(*shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]
    expected = Torch("cpu").vjp(
        lambda _, *t: layer(experts, *t), *(t.numpy() for t in tensors), dy=dy.numpy()
    )
    by_token, by_expert = (Shard(0), Replicate()), (Replicate(), Shard(0))
    chosen = distribute_tensor(experts, mesh, by_token, src_data_rank=None)
    shards = [spread(mesh, t, by_token if len(t) == 6 else by_expert) for t in tensors]
    with CommDebugMode() as communication:
        assert layer(chosen, *shards).placements == by_token
    assert [str(op) for op in communication.get_comm_counts()] == ["c10d_functional.all_reduce"]
    compare(lambda *tensors: layer(chosen, *tensors), shards, dy, expected)

    # In four ranks' shards of two, the last rank has none of the five experts.
    line = init_device_mesh("cpu", (4,))
    chosen = distribute_tensor(experts, line, [Replicate()], src_data_rank=None)
    shards = [spread(line, t, [Replicate() if len(t) == 6 else Shard(0)]) for t in tensors]
    compare(lambda *tensors: layer(chosen, *tensors), shards, dy, expected)


def check_a_split_hidden_axis_is_not_gathered(mesh):
    """The two shards are uneven, and the second starts inside a group of the dropout mask."""

    def layer(experts, x, weights, gate, up, down, out_bias):
        options = {"activation": "silu", "gate": gate, "out_bias": out_bias, **DROP}
        return torchact.moe.feed_forward(x, experts, weights, up, down, **options)

    experts, dy = torch.tensor(experts_reference.make_expert_indices(6, 2, 5)), randn(6, 8)
    shapes = (6, 8), (6, 2), (5, 8, 7), (5, 8, 7), (5, 7, 8), (5, 8)
    tensors = [randn(*shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]
    expected = Torch("cpu").vjp(
        lambda _, *t: layer(experts, *t), *(t.numpy() for t in tensors), dy=dy.numpy()
    )
    by_token = Shard(0), Replicate()
    placements = by_token, by_token, *[(Replicate(), Shard(i)) for i in (2, 2, 1)], WHOLE
    chosen = distribute_tensor(experts, mesh, by_token, src_data_rank=None)
    shards = [spread(mesh, *pair) for pair in zip(tensors, placements, strict=True)]
    with CommDebugMode() as communication:
        assert layer(chosen, *shards).placements == by_token
    assert [str(op) for op in communication.get_comm_counts()] == ["c10d_functional.all_reduce"]
    compare(lambda *tensors: layer(chosen, *tensors), shards, dy, expected)


def check_fsdp(_):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torchact.nn.MLP(8, 16, "swiglu", 0.25), torchact.nn.BiasActDropout(8, "gelu", 0.25)
    )
    sharded, mesh = copy.deepcopy(model), init_device_mesh("cpu", (4,))
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh)
    for twin in (model, sharded):
        torch.manual_seed(1)
        optimizer, losses = torch.optim.SGD(twin.parameters(), 0.1), []
        for _ in range(5):
            losses.append((twin(randn(32, 8)) - 1).square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        assert losses[-1] < losses[0]
    for got, true in zip(sharded.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(got.full_tensor(), true)


@torchact.portable()  # or the layers would run stock's operations on the CPU
def check_fsdp_around_patched_layers(_):
    from tests.hf import spies, tiny

    stock, mesh = tiny.build("bert"), init_device_mesh("cpu", (4,))
    model, expected = copy.deepcopy(stock), tiny.output(stock)
    torchact.hf.patch(model)
    for layer in model.bert.encoder.layer:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    for change, norms in ((id, 4), (torchact.hf.unpatch, 0), (torchact.hf.patch, 4)):
        change(model)
        assert spies.fused_calls(tiny.output, model)["add_layer_norm"] == norms
        torch.testing.assert_close(tiny.output(model), expected, rtol=0, atol=1e-4)
    (kind,) = {type(layer) for layer in model.bert.encoder.layer}
    assert kind.__bases__ == (FSDPModule, type(stock.bert.encoder.layer[0]))


@torchact.portable()
def check_a_patched_loss_under_ddp_and_fsdp(_):
    """Each rank has its own tokens. The head is sharded with the model, alone, or with the norm."""
    from tests.hf import spies, tiny

    stock, mesh = tiny.build("llama").train(), init_device_mesh("cpu", (4,))
    tokens = torch.randint(3, 64, (4, 2, 12), generator=torch.Generator().manual_seed(0))
    mine, template = tokens[dist.get_rank()], copy.deepcopy(stock)
    stock(tokens.flatten(0, 1), labels=tokens.flatten(0, 1)).loss.backward()
    for logits, layout in itertools.product((True, False), ("ddp", "root", "alone", "with norm")):
        model = copy.deepcopy(template)
        torchact.hf.patch(model, logits=logits)
        if layout in ("alone", "with norm"):
            fully_shard([model.model.norm, model.lm_head][layout == "alone" :], mesh=mesh)
        wrapped = (
            DistributedDataParallel(model) if layout == "ddp" else fully_shard(model, mesh=mesh)
        )
        with spies.spying() as called:
            wrapped(mine, labels=mine).loss.backward()
        assert called["cross_entropy" if logits else "linear_cross_entropy"].called, layout
        found = [p.grad if layout == "ddp" else p.grad.full_tensor() for p in model.parameters()]
        assert_close(found, [p.grad for p in stock.parameters()], 2e-4)


@torchact.portable()
def check_lora_under_ddp_and_fsdp(_):
    """Each rank has its own tokens."""
    from tests.hf import spies, tiny
    from tests.hf.test_lora import make_pair

    stock, patched = make_pair(tiny.build("llama").train())
    tokens = torch.randint(3, 64, (4, 2, 12), generator=torch.Generator().manual_seed(0))
    local, mesh = tokens[dist.get_rank()], init_device_mesh("cpu", (4,))
    stock(tokens.flatten(0, 1), labels=tokens.flatten(0, 1)).loss.backward()
    for is_sharded in (False, True):
        model = copy.deepcopy(patched)
        for module in (*model.model.layers, model) if is_sharded else ():
            fully_shard(module, mesh=mesh)
        wrapped = model if is_sharded else DistributedDataParallel(model)
        calls = spies.fused_calls(lambda m: m(local, labels=local).loss.backward(), wrapped)
        assert calls["lora_linear_siblings"] == 8
        actual = [p.grad for p in model.parameters() if p.requires_grad]
        actual = [gradient.full_tensor() for gradient in actual] if is_sharded else actual
        assert_close(actual, [p.grad for p in stock.parameters() if p.requires_grad], 2e-4)


CHECKS = {name: check for name, check in globals().items() if name.startswith("check_")}


COSTLY = {
    "sampled": ["check_compiled_losses"],
    "once": [
        "check_compiled",
        "check_compiled_losses",
        "check_fsdp_around_patched_layers",
        "check_a_patched_loss_under_ddp_and_fsdp",
        "check_lora_under_ddp_and_fsdp",
    ],
}
"""What each `--grid` leaves out. Each of four processes traces these, or imports transformers."""

LAZY_IMPORTS = {
    "check_compiled": ["torch._inductor.compile_fx"],
    "check_fsdp_around_patched_layers": ["tests.hf.tiny", "torchact.hf"],
    "check_lora_under_ddp_and_fsdp": ["peft", "tests.hf.test_lora"],
}
"""The large modules that a check loads. Importing them before the fork saves three imports."""


def worker(rank, folder, names):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
    mesh, failures = init_device_mesh("cpu", (2, 2)), {}
    for name in names:
        try:
            CHECKS[name](mesh)
            failures[name] = ""
        except Exception:
            failures[name] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.long
def test_on_four_processes(tmp_path, pytestconfig):
    names = [name for name in CHECKS if name not in COSTLY.get(pytestconfig.getoption("grid"), ())]
    run_python("-m", __name__, str(tmp_path), *names, timeout=900, CUDA_VISIBLE_DEVICES="")
    for rank in range(4):
        failures = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(failures) == names
        assert not any(failures.values()), "\n".join(failures.values())


if __name__ == "__main__":
    # Forked, so that the frameworks are imported once.
    arguments = sys.argv[1], sys.argv[2:]
    for check_name in sys.argv[2:]:
        for module_name in LAZY_IMPORTS.get(check_name, ()):
            importlib.import_module(module_name)
    gc.freeze()  # or each process's first collection copies every page
    torch.multiprocessing.start_processes(worker, arguments, nprocs=4, start_method="fork")
