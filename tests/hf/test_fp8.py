"""`patch(model, fp8=True)`, on models that count as large because the limits are lowered."""

import copy
import io
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch import nn
from torch._inductor.utils import run_and_get_code

import torchact
from shared_kernels.composites import fp8_linear
from tests.support.frameworks import assert_close, assert_same_bits
from torchact.hf.transforms import fp8

PROJECTIONS = [f"self_attn.{n}_proj" for n in "qkvo"] + [
    f"mlp.{n}_proj" for n in ("gate", "up", "down")
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 64}


@pytest.fixture
def small_is_large():
    with mock.patch.multiple(
        fp8, MIN_MODEL_WIDTH=32, MIN_LAYER_WIDTH=16, MIN_WEIGHT_SIZE=256, MIN_TOKEN_COUNT=8
    ):
        yield


def llama(device="cpu"):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **SIZES)
    return transformers.LlamaForCausalLM(config).to(device, torch.bfloat16).train()


def step(model, length=11):
    tokens = (torch.arange(2 * length, device=model.device) * 7 % 64).reshape(2, length)
    model.zero_grad()
    (loss := model(tokens, labels=tokens).loss).backward()
    return loss.detach(), [p.grad for p in model.parameters() if p.requires_grad]


def in_fp8(report):
    return [name for name, kinds in report.kinds.items() if "fp8" in kinds]


def casts_during(function, *arguments):
    """The shape of each matrix that is cast, with its casts."""
    with mock.patch.object(fp8_linear, "cast_to_fp8", wraps=fp8_linear.cast_to_fp8) as spy:
        function(*arguments)
    return [(tuple(call.args[2].shape), *call.args[3]) for call in spy.call_args_list]


class ByFunction(nn.Linear):
    def forward(self, x):
        return torchact.fp8_linear(x, self.weight, self.bias)


@pytest.mark.usefixtures("small_is_large")
@pytest.mark.parametrize("device", DEVICES)
def test_the_layers_inside_the_blocks_run_fp8_linear(device):
    model, by_hand, stock = llama(device), llama(device), llama(device)
    names = in_fp8(torchact.hf.patch(model, fp8=True))
    assert names == [f"model.layers.{i}.{name}" for i in range(2) for name in PROJECTIONS]
    for name in names:
        by_hand.get_submodule(name).__class__ = ByFunction
    torchact.hf.patch(by_hand)
    assert_same_bits(step(model)[0], step(by_hand)[0])
    assert_close(step(model), step(by_hand), 2**-6)  # attention's gradient may add in any order
    assert_close(step(model), step(stock), 0.25)
    assert_same_bits(model.state_dict(), stock.state_dict())
    torchact.hf.unpatch(model)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))


@pytest.mark.parametrize(
    ("width", "inner", "kv_heads", "expected"),
    [
        (4096, 14336, 8, PROJECTIONS),
        (1024, 3072, 8, []),
        (1152, 6912, 1, []),
        (2048, 8192, 4, "q o gate up down"),
    ],
)
def test_which_layers_are_large_enough(width, inner, kv_heads, expected):
    if isinstance(expected, str):
        expected = [n for n in PROJECTIONS if n.split(".")[1][:-5] in expected.split()]
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_key_value_heads": kv_heads}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, num_attention_heads=width // 128, **sizes
    )
    with torch.device("meta"):
        report = torchact.hf.patch(transformers.LlamaForCausalLM(config), fp8=True)
    assert in_fp8(report) == [f"model.layers.0.{name}" for name in expected]
    assert ("large enough to gain from fp8" in str(report)) == (not expected)


@pytest.mark.usefixtures("small_is_large")
def test_it_is_off_by_default_and_for_a_few_tokens():
    model = llama()
    assert not in_fp8(torchact.hf.patch(model))
    expected = step(model, 3)
    torchact.hf.patch(model, fp8=True)
    assert_same_bits(step(model, 3), expected)


@pytest.mark.usefixtures("small_is_large")
def test_layers_that_read_one_input_share_its_cast():
    model, tokens = llama(), torch.zeros(2, 11, dtype=torch.long)
    torchact.hf.patch(model, fp8=True)
    of_inputs = [own for own in casts_during(model, tokens) if own[0][0] == 22]
    both = "by_row", "by_col"
    assert of_inputs == 2 * [*3 * [((22, 32), *both)], ((22, 48), *both)]


@pytest.mark.usefixtures("small_is_large")
@pytest.mark.parametrize("how", ["in place", "unseen", "inference"])
def test_an_input_that_has_changed_is_cast_again(how):
    torchact.hf.patch(model := llama(), fp8=True)
    mlp = model.model.layers[0].mlp
    with torch.inference_mode(how == "inference"):
        x = torch.ones(8, 32, dtype=torch.bfloat16)
        mlp.gate_proj(x)
        (x.data if how == "unseen" else x).neg_()
        layer = mlp.gate_proj if how == "unseen" else mlp.up_proj
        assert_same_bits(layer(x), torchact.fp8_linear(x, layer.weight))


@pytest.mark.usefixtures("small_is_large")
def test_a_trained_layer_after_a_frozen_one():
    torchact.hf.patch(model := llama(), fp8=True)
    expected = step(model)[1][2]
    model.model.layers[0].self_attn.q_proj.requires_grad_(False)
    assert_same_bits(step(model)[1][1], expected)


@pytest.mark.usefixtures("small_is_large")
@pytest.mark.parametrize("patch_first", [False, True])
def test_under_lora_only_the_frozen_layers_are_cast_and_never_for_their_gradient(patch_first):
    model = llama()
    if patch_first:
        torchact.hf.patch(model, fp8=True)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "up_proj"]))
    if not patch_first:
        names = in_fp8(torchact.hf.patch(model, fp8=True))
        assert len(names) == 14
        assert not [name for name in names if "lora" in name]
    of_tokens = [own[1:] for own in casts_during(step, model) if own[0][0] == 22]
    assert set(of_tokens) == {("by_row",)}
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)


@pytest.mark.usefixtures("small_is_large")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_copies_and_pickles(reentrant):
    torchact.hf.patch(model := llama(), fp8=True)
    expected, stored = step(model), io.BytesIO()
    torch.save(model, stored)
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    for twin in (loaded, copy.deepcopy(model)):
        twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert casts_during(step, twin)
        assert_same_bits(step(twin), expected)


@pytest.mark.usefixtures("small_is_large")
@pytest.mark.parametrize("device", DEVICES)
def test_gpt2_has_transposed_weights_and_biases_and_runs_under_autocast(device):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=64)
    model = transformers.GPT2LMHeadModel(config).to(device).eval()
    with torch.autocast(device, torch.bfloat16):
        expected = step(model)
        assert len(in_fp8(torchact.hf.patch(model, fp8=True))) == 4
        assert casts_during(step, model)
        assert_close(step(model), expected, 0.25)


@pytest.mark.usefixtures("small_is_large")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_the_compiler_shares_the_casts_too(device):
    torchact.hf.patch(model := llama(device), fp8=True)
    mlp, x = model.model.layers[0].mlp, torch.randn(24, 32, device=device).bfloat16()
    y, programs = run_and_get_code(torch.compile(mlp, fullgraph=True), x.requires_grad_())
    assert_same_bits(y, mlp(x))
    (program,) = programs
    assert program.count('["by_col","float8_e4m3fn"]') == 2


@pytest.mark.usefixtures("small_is_large")
def test_a_new_pass_is_noticed_after_a_second_cast_was_added():
    mlp, x = llama().model.layers[0].mlp, torch.ones(8, 32, dtype=torch.bfloat16)
    assert len(in_fp8(torchact.hf.patch(mlp, fp8=True))) == 3  # a part of a layer, on its own
    mlp.gate_proj.requires_grad_(False)
    mlp.gate_proj(x), mlp.up_proj(x)
    x.data.neg_()
    assert_same_bits(mlp.gate_proj(x), torchact.fp8_linear(x, mlp.gate_proj.weight))


@pytest.mark.usefixtures("small_is_large")
def test_heads_stay_as_they_are_also_inside_a_list():
    model = llama()
    model.more_heads = nn.ModuleList([nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 64))])
    names = in_fp8(torchact.hf.patch(nn.Sequential(model), fp8=True))
    assert names == [f"0.model.layers.{i}.{name}" for i in range(2) for name in PROJECTIONS]
