"""Real weights have the outliers that random ones lack."""

import copy
import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import torchact
from tests.hf.spies import fused_calls
from tests.support.hub import skip_if_model_is_missing

pytestmark = pytest.mark.slow

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (AutoModelForCausalLM, "model.layers"),
    "google-bert/bert-base-uncased": (AutoModelForMaskedLM, "bert.encoder.layer"),
}
TEXT = "One set of kernels gives the same bits in both frameworks."


@functools.cache
def pretrained(name):
    """The model in float32 and evaluation mode, and a sentence's tokens."""
    skip_if_model_is_missing(name)
    model = MODELS[name][0].from_pretrained(name, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_same_logits(name):
    model, tokens = pretrained(name)
    expected = model(tokens).logits
    report = torchact.hf.patch(model)
    try:
        assert list(report.left) == ([""] if "bert" in name else [])  # BERT has a loss of its own
        assert fused_calls(model, tokens).total() >= 3 * model.config.num_hidden_layers
        torch.testing.assert_close(model(tokens).logits, expected, rtol=0, atol=1e-3)
    finally:
        torchact.hf.unpatch(model)


def first_layer(name):
    """Cheap to train: one layer, 64 of its neurons, and 64 tokens that hold the sentence."""
    model, tokens = pretrained(name)
    layers = MODELS[name][1]
    unwanted = {id(layer): None for layer in model.get_submodule(layers)[1:]}
    model = copy.deepcopy(model, unwanted)
    model.set_submodule(layers, model.get_submodule(layers)[:1])
    kept, tokens = tokens.unique(return_inverse=True)
    with torch.no_grad():
        embedding = model.get_input_embeddings().weight
        embedding[: len(kept)] = embedding[kept]
    model.resize_token_embeddings(64, mean_resizing=False)
    wide = model.config.intermediate_size
    for parameter in model.parameters():
        part = tuple(slice(64 if size == wide else size) for size in parameter.shape)
        parameter.data = parameter.data[part].contiguous()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.out_features, module.in_features = module.weight.shape
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0  # the masks would differ
    return model, tokens


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "lora-checkpointing-autocast"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.costly(2)
def test_fifty_steps_follow_the_loss_of_stock(name, extras):
    import peft

    start, tokens = first_layer(name)

    def losses(patched):
        model = copy.deepcopy(start).train()
        if patched:
            torchact.hf.patch(model, recompute=extras, logits=not extras)
        if extras:
            torch.manual_seed(0)
            model.gradient_checkpointing_enable()
            peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        trained = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.Adam(trained, 5e-4 if extras else 3e-5, fused=True)
        for _ in range(50):
            with torch.autocast("cpu", torch.bfloat16, enabled=extras):
                loss = model(tokens, labels=tokens.roll(3), use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()
        assert bool(fused_calls(model, tokens, use_cache=False)) == patched

    stock, ours = list(losses(False)), list(losses(True))
    assert stock[-1] < 0.5 * stock[0]
    assert ours == pytest.approx(stock, abs=(0.02 if extras else 1e-4) * stock[0])
