"""With `unpad=True`, hidden states stay packed between layers only where no code could see them."""

from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

import torchact
from tests.hf import tiny
from tests.hf.test_unpad import MIXERS, Mixer, assert_matches_stock, build_model, get_reasons
from torchact.hf.transforms.unpad.packing import Packing


def count_pads(model):
    """The number of times that hidden states are padded in a step, which must match stock's."""
    with mock.patch.object(Packing, "pad", autospec=True, side_effect=Packing.pad) as pad:
        record = assert_matches_stock(model, "right")
    assert record.counts["unpad"] == model.config.num_hidden_layers
    return sum(call.args[1].ndim == 3 for call in pad.call_args_list)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "bert"])
def test_hidden_states_are_padded_once(model_type):
    assert count_pads(build_model(model_type)) == 1


def test_a_hook_on_a_layer_sees_padded_states_on_both_sides():
    model, shapes = build_model("llama", num_hidden_layers=4), []
    model.model.layers[2].register_forward_hook(
        lambda _, args, y: shapes.extend([args[0].shape, y.shape])
    )
    assert count_pads(model) == 3
    assert len(shapes) == 4
    assert len(set(shapes)) == 1


def test_a_checkpoint_saves_packed_states():
    model = build_model("llama")
    checkpoint = mock.Mock(side_effect=lambda function, *args: function(*args))
    assert_matches_stock(model, "right")
    for layer in model.model.layers:
        layer.gradient_checkpointing = layer.training = True
        layer._gradient_checkpointing_func = checkpoint
    tiny.compute_padded_results(model, "right")
    token_count = sum(map(sum, tiny.PADDINGS["right"]))
    assert [call.args[1].shape[:2] for call in checkpoint.call_args_list] == [(1, token_count)] * 2


class SkipLayer(GradientCheckpointingLayer):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, hidden_states, embeddings, attention_mask, **kwargs):
        return self.linear(hidden_states).tanh() * embeddings


def pass_embeddings(self, input_ids, attention_mask, **kwargs):
    h = embeddings = self.embed_tokens(input_ids)
    for layer in self.layers:
        h = layer(h, embeddings, attention_mask, **kwargs)
    return BaseModelOutputWithPast(h)


def leave_early(self, input_ids, attention_mask, **kwargs):
    h = embeddings = self.embed_tokens(input_ids)
    for index, layer in enumerate([*self.layers, None]):
        if index == len(self.layers):
            break
        h = layer(h, embeddings, attention_mask, **kwargs)
    return BaseModelOutputWithPast(h)


def read_in_the_loop(self, input_ids, attention_mask, **kwargs):
    h = embeddings = self.embed_tokens(input_ids)
    for layer in self.layers:
        h = layer(h, embeddings, attention_mask, **kwargs)
        embeddings = embeddings + h
    return BaseModelOutputWithPast(h)


def read_in_a_closure(self, input_ids, attention_mask, **kwargs):
    h = embeddings = self.embed_tokens(input_ids)
    add_states = lambda x: x + h
    for layer in self.layers:
        h = layer(h, add_states(embeddings), attention_mask, **kwargs)
    return BaseModelOutputWithPast(h)


@pytest.mark.parametrize(
    ("forward", "pad_count"),
    [(pass_embeddings, 1), (leave_early, 1), (read_in_the_loop, 2), (read_in_a_closure, 2)],
)
def test_other_loops_match_stock(forward, pad_count):
    model = build_model("llama")
    model.model.layers = nn.ModuleList([SkipLayer(model.config.hidden_size) for _ in range(2)])
    with mock.patch.object(transformers.LlamaModel, "forward", forward):
        assert count_pads(model) == pad_count


def call_inner_layers(self, input_ids, attention_mask, **kwargs):
    h = embeddings = self.embed_tokens(input_ids)
    for layer in [*self.layers, *self.inner.layers]:
        h = layer(h, embeddings, attention_mask, **kwargs)
    return BaseModelOutputWithPast(h)


def test_a_layer_of_an_inner_model_keeps_the_padding():
    model = build_model("llama")
    model.model.inner = transformers.LlamaModel(model.config)
    for stack in (model.model, model.model.inner):
        stack.layers = nn.ModuleList([SkipLayer(model.config.hidden_size)])
    stack.layers[0].linear = Mixer(stack.layers[0].linear, MIXERS["cumsum"])
    with mock.patch.object(transformers.LlamaModel, "forward", call_inner_layers):
        assert "inner model" in get_reasons(assert_matches_stock(model, "left"))


def test_a_compiled_loop_matches_stock():
    torch.compiler.reset()
    model = build_model("bert", num_hidden_layers=1)
    expected = tiny.compute_padded_results(model, "right")
    torchact.hf.patch(model, unpad=True, mlp=False, norm=False, residual=False)
    model.base_model.encoder.compile(backend="eager", fullgraph=True)
    tiny.assert_same_results(tiny.compute_padded_results(model, "right"), expected)


def test_a_reentrant_checkpoint_does_not_fail_the_trial_of_a_causal_mixer():
    model = build_model("llama").train()
    layer = model.model.layers[0]
    layer.mlp = Mixer(layer.mlp, MIXERS["cumsum"])
    model.gradient_checkpointing_enable({"use_reentrant": True})
    torchact.hf.patch(model, unpad=True)
    with torchact.hf.record_fusions() as record:
        model(**tiny.inputs(model), attention_mask=torch.tensor(tiny.PADDINGS["right"]))
    assert "may mix tokens" in get_reasons(record)
    assert "may read the padding" not in get_reasons(record)
