"""`patch(unpad=True)` against stock, on padded batches."""

import copy
import itertools
import pickle
import types
import warnings
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torchact
from tests.hf import tiny
from torchact._core.compat import attention
from torchact.hf.transforms.unpad import masks

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def build_model(model_type, device="cpu", **changes):
    return tiny.make_deterministic(tiny.build(model_type, device, **changes))


def run_reference_varlen(query, key, value, offsets, max_length, window, p, scale):
    sequence = torch.bucketize(torch.arange(len(query)), offsets, right=True)
    distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
    left, right = (len(query) if size < 0 else size for size in window)
    mask = (sequence[:, None] == sequence) & (distance <= left) & (-distance <= right)
    assert offsets[-1] == len(query)
    assert offsets.diff().max() <= max_length
    operands = (x.transpose(0, 1)[None] for x in (query, key, value))
    output = F.scaled_dot_product_attention(*operands, mask, p, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


@pytest.fixture
def varlen():
    """Variable-length attention on the CPU."""
    spy = mock.Mock(wraps=run_reference_varlen)
    with mock.patch.multiple(attention, run_varlen=spy, supports_varlen=lambda *_: True):
        yield spy


def assert_matches_stock(model, padding, tolerance=2e-4, **options):
    """Returns the record of the patched model's step."""
    torchact.hf.unpatch(model)
    expected = tiny.compute_padded_results(model, padding, **options)
    torchact.hf.patch(model, unpad=True)
    with torchact.hf.record_fusions() as record:
        actual = tiny.compute_padded_results(model, padding, **options)
    tiny.assert_same_results(actual, expected, tolerance)
    return record


def get_reasons(record):
    return " ".join(reason for reason in record.fallbacks if reason.startswith("unpad"))


@pytest.mark.parametrize("padding", tiny.PADDINGS)
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert", "modernbert", "gemma3_text"])
def test_whole_layers_match_stock(model_type, padding, varlen):
    windows = {"gemma3_text": {"sliding_window": 3}, "modernbert": {"local_attention": 4}}
    model = build_model(model_type, **windows.get(model_type, {}))
    record = assert_matches_stock(model, padding)
    assert record.counts["unpad"] == model.config.num_hidden_layers
    assert varlen.called or padding != "right"


@pytest.mark.parametrize("padding", tiny.PADDINGS)
def test_eager_attention_matches_stock(padding):
    """Its additive mask makes a query without keys attend to every token."""
    model = build_model("llama")
    model.set_attn_implementation("eager")
    assert bool(assert_matches_stock(model, padding).counts["unpad"]) == (padding == "right")


@pytest.mark.cuda
@pytest.mark.parametrize("padding", tiny.PADDINGS)
@pytest.mark.parametrize("model_type", ["qwen3", "bert", "modernbert", "gemma3_text", "mixtral"])
def test_flash_attention_matches_stock(model_type, padding):
    windows = {"gemma3_text": {"sliding_window": 3}, "modernbert": {"local_attention": 4}}
    model = build_model(model_type, "cuda", **windows.get(model_type, {}))
    with (
        mock.patch.object(attention, "run_varlen", wraps=attention.run_varlen) as spy,
        torch.nn.attention.sdpa_kernel([*map(torch.nn.attention.SDPBackend, (0, 1, 2))]),
        torch.autocast("cuda", torch.float16),
    ):
        record = assert_matches_stock(model, padding, 4e-2)
    assert record.counts["unpad"] == model.config.num_hidden_layers
    assert spy.called or padding != "right"


@pytest.mark.cuda
def test_a_forward_pass_waits_for_the_gpu_once_more_than_stock():
    model = build_model("qwen3", "cuda").bfloat16()
    arguments = tiny.inputs(model) | {"attention_mask": torch.tensor(tiny.PADDINGS["left"]).cuda()}
    wait_counts = []
    for unpad in (False, True):
        torchact.hf.patch(model, unpad=unpad)
        model(**arguments)
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            model(**arguments).logits.sum().backward()
            torch.cuda.set_sync_debug_mode("default")
        wait_counts.append(sum("called a synchronizing" in str(w.message) for w in caught))
    assert wait_counts[1] == wait_counts[0] + 1


def test_padding_costs_no_matmul_in_the_layers():
    model = build_model("llama")
    torchact.hf.patch(model, unpad=True)
    counts = []
    for length in (6, 6, 12):  # the first step has the trials too
        mask = torch.arange(length).expand(2, -1) < torch.tensor([[4], [3]])
        with torch.profiler.profile(with_flops=True) as profile:
            model.model(mask.long(), mask, use_cache=False)[0].sum().backward()
        counts.append(sum(event.flops for event in profile.events() if event.name == "aten::mm"))
    assert counts[1] == counts[2] > 0


@pytest.mark.parametrize("padding", tiny.PADDINGS)
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2", "mpt"])
@pytest.mark.slow
def test_a_layer_that_mixes_tokens_outside_attention_matches_stock(model_type, padding):
    changes = {"layer_types": ["conv", "full_attention"] * 2} if model_type == "lfm2" else {}
    record = assert_matches_stock(build_model(model_type, **changes), padding)
    assert get_reasons(record)
    assert record.counts["unpad"] or model_type == "mpt" or padding == "left"


class Mixer(nn.Module):
    def __init__(self, inner, mix):
        super().__init__()
        self.inner, self.mix = inner, mix

    def forward(self, x):
        return self.inner(x) + self.mix(x)


MIXERS = {
    "mean": lambda x: x.mean(1, keepdim=True),
    "cumsum": lambda x: x.cumsum(1),
    "roll": lambda x: x.roll(-1, 1),
    "shift": lambda x: F.pad(x, (0, 0, 1, -1)),
    "batch": lambda x: x.flip(0),
    "position": lambda x: torch.arange(x.shape[1])[:, None] / 10,
    "transposed": lambda x: x.mT.softmax(-1).mT,
    "reshaped": lambda x: x.reshape(len(x), x.shape[2], -1).mT,
    "gram": lambda x: x @ x.mT @ x / 100,
    "length": lambda x: x / x.shape[1],
    "drop path": lambda x: x * (torch.rand(len(x), 1, 1) < 1),
    "maximum": lambda x: x / x.max(),
}


@pytest.mark.parametrize("padding", ["right", "interior"])
@pytest.mark.parametrize("name", MIXERS)
def test_user_code_that_mixes_tokens_in_a_later_layer_matches_stock(name, padding):
    model = build_model("llama")
    layer = model.model.layers[-1]
    layer.mlp = Mixer(layer.mlp, MIXERS[name])
    assert "may mix tokens" in get_reasons(assert_matches_stock(model, padding))


class GatedMixer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.is_enabled, self.gate = inner, False, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.inner(x) + (self.gate * x.roll(-1, 1) if self.is_enabled else 0)


def test_a_mixer_behind_a_flag_and_a_zero_weight_is_noticed():
    model = build_model("llama")
    model.model.layers[-1].mlp = GatedMixer(model.model.layers[-1].mlp)
    stock = copy.deepcopy(model)
    assert not get_reasons(assert_matches_stock(model, "right"))
    for each in (model, stock):
        each.model.layers[-1].mlp.is_enabled = True
    tiny.assert_same_results(*(tiny.compute_padded_results(m, "right") for m in (model, stock)))


def test_a_head_of_the_users_own_keeps_the_padding():
    class RewardModel(transformers.LlamaForCausalLM):
        def forward(self, **kwargs):
            return self.model(**kwargs).last_hidden_state.mean(1)

    model = RewardModel(tiny.configuration("llama"))
    arguments = tiny.inputs(model.model) | {"attention_mask": torch.tensor(tiny.PADDINGS["right"])}
    expected = model(**arguments)
    assert "may read padding" in torchact.hf.patch(model, unpad=True).left[""]
    torch.testing.assert_close(model(**arguments), expected, rtol=0, atol=1e-5)


def test_a_copy_of_a_model_with_a_replaced_forward_runs_its_own_weights():
    model = build_model("llama")
    model.forward = types.MethodType(type(model).forward, model)
    assert assert_matches_stock(model, "left").counts["unpad"]
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.zero_()
    assert not twin(**tiny.inputs(twin)).logits.any()
    torchact.hf.unpatch(twin)
    assert twin.forward.__self__ is twin
    assert twin.forward.__func__ is model.__class__.forward


def test_a_layer_that_is_skipped_does_not_end_unpadding():
    model = build_model("opt")
    torchact.hf.patch(model, unpad=True)
    counts = []
    for model.model.decoder.layerdrop in (0.0, 1.0, 0.0):
        with torchact.hf.record_fusions() as record:
            tiny.compute_padded_results(model, "right")
        counts.append(record.counts["unpad"])
    assert counts == [2, 0, 2]


def test_a_batch_that_is_all_padding_has_no_gradient(varlen):
    model, ids = build_model("llama"), torch.zeros(2, 4, dtype=torch.int64)
    torchact.hf.patch(model, unpad=True)
    model(ids, ids, labels=ids - 100, use_cache=False).loss.backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_a_mixer_that_is_added_after_a_step_is_noticed():
    model = build_model("llama")
    stock = copy.deepcopy(model)
    assert_matches_stock(model, "left")
    for each in (model, stock):
        each.model.layers[-1].mlp = Mixer(each.model.layers[-1].mlp, MIXERS["cumsum"])
    tiny.assert_same_results(*(tiny.compute_padded_results(m, "left") for m in (model, stock)))


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize(
    "labels",
    [[[-100, -100, 5, 6, 7], [3, 4, 5, -100, -100]], [[0, 0, 5, 6, 7], [3, 4, 5, 0, -100]]],
)
def test_a_masked_position_with_a_target_is_computed(labels, logits, varlen):
    model = build_model("gpt2")
    ids = torch.tensor([[0, 0, 5, 6, 7], [3, 4, 5, 0, 0]])
    arguments = {"attention_mask": ids != 0, "labels": torch.tensor(labels), "use_cache": False}
    expected = model(ids, **arguments).loss
    model.lm_head.register_forward_hook(lambda *_: None)  # so `logits=False` leaves the model
    torchact.hf.patch(model, unpad=True, logits=logits)
    with torchact.hf.record_fusions() as record:
        torch.testing.assert_close(model(ids, **arguments).loss, expected)
    assert record.counts["unpad"]


@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize(
    ("model_type", "head"),
    [
        ("bert", "SequenceClassification"),
        ("llama", "SequenceClassification"),
        ("bert", "QuestionAnswering"),
    ],
)
def test_a_head_that_reads_masked_positions_matches_stock(model_type, head, padding):
    config = tiny.configuration(model_type, pad_token_id=0, use_cache=False)
    model = tiny.make_deterministic(
        getattr(transformers, f"AutoModelFor{head}").from_config(config)
    )
    names = ["labels"] if head == "SequenceClassification" else ["start_positions", "end_positions"]
    arguments = tiny.inputs(model) | dict.fromkeys(names, torch.tensor([1, 0]))
    arguments["attention_mask"] = torch.tensor(tiny.PADDINGS[padding])
    expected = model(**arguments).loss
    report = torchact.hf.patch(model, unpad=True)
    with torchact.hf.record_fusions() as record:
        torch.testing.assert_close(model(**arguments).loss, expected)
    assert bool(record.counts["unpad"]) == ("" not in report.left) == (len(names) == 1)


def test_the_router_loss_and_recorded_outputs_keep_their_shapes():
    model = build_model("mixtral", router_aux_loss_coef=1.0)
    options = {"output_router_logits": True, "output_hidden_states": True}
    assert assert_matches_stock(model, "right", **options).counts["unpad"]
    outputs = model(
        **tiny.inputs(model), attention_mask=torch.tensor(tiny.PADDINGS["left"]), **options
    )
    assert {logits.shape[0] for logits in outputs.router_logits} == {tiny.BATCH * tiny.LENGTH}
    assert {x.shape[:2] for x in outputs.hidden_states} == {(tiny.BATCH, tiny.LENGTH)}
    assert outputs.logits.isfinite().all()


def test_packed_rows_get_variable_length_attention(varlen):
    model = build_model("llama")
    arguments = {"position_ids": torch.tensor([[0, 1, 0, 0, 1]]), "use_cache": False}
    expected = model(torch.arange(5)[None], **arguments).logits
    torchact.hf.patch(model, unpad=True)
    torch.testing.assert_close(model(torch.arange(5)[None], **arguments).logits, expected)
    assert varlen.call_args.args[3].tolist() == [0, 2, 3, 5]


@pytest.mark.parametrize("device", DEVICES)
def test_a_window_of_two(device):
    sequence, index = torch.tensor([0, 0, 0, 1, 1]), torch.arange(5)
    distance = index[:, None] - index
    mask = (sequence[:, None] == sequence) & (distance >= 0) & (distance < 2)
    is_computed = torch.ones(1, 5, dtype=torch.bool)
    queries = masks.describe_queries(mask[None, None], is_computed)
    sequences = masks.find_sequences(*(x.numpy() for x in (is_computed, *queries)))
    value = (2.0**index)[:, None, None].repeat(1, 1, 8).to(device, torch.float16)
    offsets = torch.tensor([*sequences.starts, 5], dtype=torch.int32, device=device)
    run = attention.run_varlen if device == "cuda" else run_reference_varlen
    output = run(0 * value, 0 * value, value, offsets, 3, sequences.window, 0.0, None)
    assert output[:, 0, 0].tolist() == [1, 1.5, 3, 8, 12]


def test_sequences_are_found_only_for_masks_that_they_reproduce():
    found_count, is_computed = 0, torch.ones(1, 3, dtype=torch.bool)
    for bits in itertools.product([False, True], repeat=9):
        mask = torch.tensor(bits).view(3, 3)
        queries = masks.describe_queries(mask[None, None], is_computed)
        if sequences := masks.find_sequences(*(x.numpy() for x in (is_computed, *queries))):
            value, offsets = torch.eye(3)[:, None], torch.tensor([*sequences.starts, 3])
            weights = run_reference_varlen(
                value, value, value, offsets, 3, sequences.window, 0.0, 1.0
            )
            assert np.array_equal((weights[:, 0] > 0).numpy() & sequences.has_keys[:, None], mask)
            found_count += 1
    assert found_count > 20


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_lora_with_checkpointing_and_two_forward_passes(use_reentrant, varlen):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny.build("qwen3"), config).train()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    gradients = []
    for unpad in (False, True):
        torchact.hf.patch(model, unpad=unpad, logits=False)
        ids = tiny.inputs(model.get_base_model())["input_ids"]
        batch_masks = [torch.tensor(tiny.PADDINGS[padding]) for padding in ("right", "left")]
        sum(
            model(ids, m, labels=ids.masked_fill(m == 0, -100), use_cache=False).loss
            for m in batch_masks
        ).backward()
        gradients.append([p.grad for p in model.parameters() if p.requires_grad])
        model.zero_grad()
    torch.testing.assert_close(*gradients)
    assert varlen.called


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_vl"])
def test_image_tokens_match_stock(model_type, varlen):
    config = tiny.configuration(model_type)
    config.image_token_id = config.image_token_index = 2
    ids = torch.randint(3, tiny.VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
    ids[:, 2:6] = 2
    if model_type == "gemma3":
        config.mm_tokens_per_image, side = 4, config.vision_config.image_size
        images = {
            "pixel_values": torch.randn(2, 3, side, side),
            "token_type_ids": (ids == 2).long(),
        }
    else:
        config.vision_config.hidden_size = config.text_config.hidden_size
        images = {
            "pixel_values": torch.randn(32, 1176),
            "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
        }
        images["mm_token_type_ids"] = (ids == 2).int()
    model = tiny.make_deterministic(transformers.AutoModelForImageTextToText.from_config(config))
    with mock.patch.object(
        tiny, "inputs", lambda _: {"input_ids": ids, "use_cache": False, **images}
    ):
        assert (
            assert_matches_stock(model, "right").counts["unpad"]
            == config.text_config.num_hidden_layers
        )


def test_hooks_inside_a_layer_a_cache_and_evaluation_keep_the_padding():
    model = build_model("llama")
    arguments = tiny.inputs(model) | {"attention_mask": torch.tensor(tiny.PADDINGS["right"])}
    expected = model(**arguments).logits
    torchact.hf.patch(model, unpad=True)
    with torchact.hf.record_fusions() as record:
        torch.testing.assert_close(model(**arguments | {"use_cache": True}).logits, expected)
        with model.model.layers[1].mlp.register_forward_hook(lambda *_: None):
            torch.testing.assert_close(model(**arguments).logits, expected)
        torch.testing.assert_close(copy.deepcopy(model).eval()(**arguments).logits, expected)
        assert not record.counts["unpad"]
        model(**arguments)
        pickle.loads(pickle.dumps(model))(**arguments)
    assert record.counts["unpad"] == 2 * model.config.num_hidden_layers
    assert "use_cache=False" in get_reasons(record)
    assert "has hooks" in get_reasons(record)


def test_a_forward_that_is_replaced_after_a_step_sees_the_padding():
    model = build_model("llama")
    stock = copy.deepcopy(model)
    assert_matches_stock(model, "left")
    for each in (model, stock):
        mlp = each.model.layers[-1].mlp
        mlp.forward = lambda x, forward=mlp.forward: forward(x.cumsum(1))
    tiny.assert_same_results(*(tiny.compute_padded_results(m, "left") for m in (model, stock)))
    del model.model.layers[-1].mlp.forward
    with torchact.hf.record_fusions() as record:
        tiny.compute_padded_results(model, "left")
    assert record.counts["unpad"] == model.config.num_hidden_layers
