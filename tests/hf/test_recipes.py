"""The programs of docs/recipes.md, run as they stand, with the patch and without it.

They load a model by its hub name. A folder of that name holds a tiny one, and is found first.
"""

import collections
import contextlib
import math
import os
import re
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

import torchact.hf
from tests.hf import checkpoints, spies
from tests.support.markers import linux_only
from tests.support.processes import ROOT, run_python

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
PROGRAMS = {
    section.partition("\n")[0]: programs
    for section in PAGE.split("\n## ")
    if (programs := re.findall(r"(?ms)^```python\n(.*?)^```$", section))
}
IN_LAYERS = {"rms_norm", "add_rms_norm", "rope", "gated"}
WITH_LORA = {*IN_LAYERS, "linear_cross_entropy", "lora_linear_siblings"}

on_both_paths = pytest.mark.parametrize(
    "path", ["portable", pytest.param("kernels", marks=pytest.mark.cuda)]
)


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_model(tmp_path, monkeypatch):
    checkpoints.save_llama(tmp_path / NAME)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


class Run(NamedTuple):
    names: dict
    calls: collections.Counter
    losses: list[float]


def run(program, is_patched=True):
    printed = []
    names = {"__name__": "recipe", "print": lambda text: printed.append(str(text))}
    torch.manual_seed(0)
    stock = mock.patch.multiple(torchact.hf, patch=mock.Mock(), patch_trainer=mock.Mock())
    with contextlib.nullcontext() if is_patched else stock:
        calls = spies.fused_calls(exec, compile(program, "recipe", "exec"), names)
    if "trainer" in names:
        losses = [log["loss"] for log in names["trainer"].state.log_history if "loss" in log]
    else:
        losses = [float(loss) for loss in re.findall(r": loss (\d\S+)", "\n".join(printed))]
    return Run(names, calls, losses)


def run_beside_stock(program, fused):
    """The patched run, once it is known to have called `fused` and to have stock's losses."""
    stock, patched = run(program, is_patched=False), run(program)
    assert not stock.calls
    assert set(patched.calls) == fused
    assert len(patched.losses) == 3
    # With a GPU, the programs train in bfloat16.
    close = {"rel": 1e-2} if torch.cuda.is_available() else {"abs": 2e-4}
    assert patched.losses == pytest.approx(stock.losses, **close)
    return patched


def test_each_program_has_a_test():
    titles = [
        "Trainer",
        "TRL",
        "LoRA",
        "FSDP2",
        "Beside Liger-Kernel",
        "A decoder in Flax",
    ]
    expected = dict.fromkeys(titles, 1) | {"TRL": 3, "LoRA": 2}
    assert {title: len(programs) for title, programs in PROGRAMS.items()} == expected


@on_both_paths
def test_trainer(path):
    model = run_beside_stock(PROGRAMS["Trainer"][0], {*IN_LAYERS, "linear_cross_entropy"}).names[
        "model"
    ]
    saved, first = map(AutoModelForCausalLM.from_pretrained, ("trained", NAME))
    assert type(saved) is modeling_llama.LlamaForCausalLM
    for name, weight in saved.state_dict().items():
        assert torch.equal(weight, model.state_dict()[name].cpu())
        assert not torch.equal(weight, first.state_dict()[name])


def get_trl_program(index, dtype="float32"):
    """With mixed precision where there is a GPU, as the page advises, and weights of `dtype`."""
    options = f"bf16={torch.cuda.is_available()}, model_init_kwargs={{'dtype': '{dtype}'}}"
    return PROGRAMS["TRL"][index].replace("bf16=False", options)


@on_both_paths
def test_sft(path):
    run_beside_stock(get_trl_program(0), {*IN_LAYERS, "lora_linear_siblings"})


@on_both_paths
def test_dpo(path):
    losses = run_beside_stock(get_trl_program(1), IN_LAYERS).losses
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4)
    assert losses[-1] < math.log(2) - 2e-3
    log = run(get_trl_program(1, "bfloat16")).names["trainer"].state.log_history[0]
    assert [log["rewards/chosen"], log["rewards/rejected"]] == [0, 0]


@on_both_paths
def test_grpo(path):
    """Rounding can change a sampled token, so the losses are not compared with stock's."""
    result = run(get_trl_program(2))
    assert set(result.calls) == IN_LAYERS
    first, _, last, _ = result.names["trainer"].state.log_history
    assert first["kl"] == 0 < last["kl"]


@on_both_paths
def test_lora(path):
    import peft

    losses = run_beside_stock(PROGRAMS["LoRA"][0], WITH_LORA).losses
    assert losses[-1] < losses[0] - 0.1
    adapter = peft.load_peft_weights("adapter")
    assert adapter
    assert all(weight.any() for weight in adapter.values())


@on_both_paths
def test_qlora(path):
    program, loading = PROGRAMS["LoRA"]
    if not hasattr(modeling_llama.LlamaModel, "activation_checkpointing_enable"):
        loading = loading.replace("model.activation_", "model.gradient_")
    result = run_beside_stock(re.sub("model = AutoModel.*", loading, program), WITH_LORA)
    assert result.losses[-1] < result.losses[0] - 0.1
    layer = result.names["model"].get_submodule("base_model.model.model.layers.0.mlp.up_proj")
    assert layer.base_layer.weight.dtype == torch.uint8


def train_one_rank(rank, count):
    """The process group is made here, so that it needs no port and serves both runs."""
    os.environ["LOCAL_RANK"] = str(rank)
    on_gpu = torch.cuda.is_available()
    store = f"file://{os.getcwd()}/store"
    dist.init_process_group("nccl" if on_gpu else "gloo", store, rank=rank, world_size=count)
    with (
        mock.patch.multiple(
            dist, init_process_group=mock.Mock(), destroy_process_group=mock.Mock()
        ),
        contextlib.nullcontext() if on_gpu else torchact.portable(),
    ):
        result = run_beside_stock(PROGRAMS["FSDP2"][0], {*IN_LAYERS, "linear_cross_entropy"})
    assert result.losses[-1] < result.losses[0] - 0.1
    for weight in result.names["model"].parameters():
        assert weight.to_local().numel() * count == weight.numel()
    dist.destroy_process_group()
    print(f"rank {rank} trained", flush=True)


@pytest.mark.parametrize("count", [2, pytest.param(1, marks=pytest.mark.cuda)])
def test_fsdp2(count, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if count == 2 else {}
    assert run_python("-m", __name__, str(tmp_path), str(count), **hidden).count("trained") == count


@on_both_paths
@linux_only
def test_beside_liger(path):
    from liger_kernel.transformers.model import llama

    loss = llama.lce_maybe_trainable_lm_head
    with mock.patch.object(llama, "lce_maybe_trainable_lm_head", wraps=loss) as ligers_loss:
        result = run_beside_stock(PROGRAMS["Beside Liger-Kernel"][0], IN_LAYERS)
    assert result.names["model"].forward.__func__ is llama.lce_forward
    assert ligers_loss.called == torch.cuda.is_available()
    assert result.losses[-1] < result.losses[0] - 0.1


@linux_only
def test_liger_keeps_what_both_are_given():
    import liger_kernel.transformers as liger

    model = AutoModelForCausalLM.from_pretrained(NAME)
    with mock.patch.dict(vars(modeling_llama)):  # Liger replaces names in that module
        liger.apply_liger_kernel_to_llama(model=model)
        report = torchact.hf.patch(model, logits=False)
    assert not {"mlp", "norm", "rope", "logits"} & set().union(*report.kinds.values())
    for name in ("", "model.norm", "model.layers.0.mlp"):
        assert report.left[name] == "its forward has been replaced"


def test_a_decoder_in_flax():
    import jax
    import jax.numpy as jnp
    import optax
    from flax import nnx

    @nnx.jit
    def stock_loss(model, tokens, labels):
        """The usual decoder, on the weights of `model`."""

        def norm(module, x):
            return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * module.scale[...]

        def rotated(x):
            first, second = jnp.split(x, 2, -1)
            angles = jnp.arange(x.shape[1])[:, None, None] / 1e4 ** (jnp.arange(8) / 8)
            turned = (first + 1j * second) * jnp.exp(1j * angles)
            return jnp.concatenate([turned.real, turned.imag], -1)

        h = model.embed(tokens)
        for layer in model.layers:
            qkv = jnp.split(layer.qkv(norm(layer.attention_norm, h)), 3, -1)
            q, k, v = (x.reshape(*h.shape[:2], 4, 16) for x in qkv)
            y = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
            h += layer.out(y.reshape(h.shape))
            x, mlp = norm(layer.mlp_norm, h), layer.mlp
            h += mlp.down_proj(jax.nn.silu(mlp.gate_proj(x)) * mlp.up_proj(x))
        logits = model.embed.attend(norm(model.norm, h))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    names, _, losses = run(PROGRAMS["A decoder in Flax"][0])
    assert losses[-1] < 0.5 * losses[0]
    model, batch = names["model"], (names["text"][:, :-1], names["text"][:, 1:])
    expected = float(stock_loss(model, *batch))
    loss = names["train_step"](model, names["optimizer"], *batch)
    assert float(loss) == pytest.approx(expected, rel=1e-4)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    count = int(sys.argv[2])
    if count == 1:
        train_one_rank(0, 1)
    else:  # forked, so that the frameworks are imported once
        torch.multiprocessing.start_processes(train_one_rank, (count,), count, start_method="fork")
