"""The fused loss and `logits=False`, against stock."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torchact
from tests.hf import tiny
from tests.hf.spies import fused_calls, spying
from torchact.hf.analysis.source import Source, UnreadableError
from torchact.hf.transforms import lm_head

either_way = pytest.mark.parametrize("logits", [True, False], ids=["logits", "no logits"])
CALLS = {True: "cross_entropy", False: "linear_cross_entropy"}


def pair(family="llama", device="cpu", logits=False, **settings):
    """A stock model and a patched copy."""
    stock = tiny.sharpen(tiny.build(family, device, **settings))
    torchact.hf.patch(model := copy.deepcopy(stock), logits=logits)
    return stock, model


def assert_like_stock(model, stock, call, tolerance=2e-4, **options):
    with spying() as spies:
        found = tiny.loss_and_gradients(model, **options)
    assert [name for name in CALLS.values() if spies[name].called] == ([call] if call else [])
    tiny.assert_same_results(found, tiny.loss_and_gradients(stock, **options), tolerance)


FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {"vocab_size": 67},
    "gemma2": {"final_logit_softcapping": 5.0},
    "recurrent_gemma": {"logits_soft_cap": 5.0},
    "granite": {"logits_scaling": 4.0},
    "hyperclovax": {"logits_scaling": 0.25},
    "cohere": {},
    "phi": {},  # its head has a bias
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
}


@either_way
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(cpu=2, cuda=2)
def test_loss_and_gradients(pt, family, logits):
    stock, model = pair(family, pt.device, logits, **FAMILIES[family])
    assert_like_stock(model, stock, CALLS[logits])


def test_skip_logits_overrides_the_mode(pt):
    stock, model = pair("gemma2", pt.device, final_logit_softcapping=5.0)
    inputs = tiny.labelled(stock)
    expected = stock(**inputs)
    with torch.no_grad(), spying() as spies:
        actual = model(**inputs, skip_logits=True)
    assert actual.logits is None
    assert spies["linear_cross_entropy"].called
    torch.testing.assert_close(actual.loss, expected.loss, atol=0, rtol=2e-4)
    for outputs in (
        model(**tiny.inputs(stock), skip_logits=True),
        model.train()(**inputs, skip_logits=False),
    ):
        torch.testing.assert_close(outputs.logits, expected.logits, atol=1e-3, rtol=0)


def test_the_logits_that_a_caller_gets():
    stock, model = pair("gemma2", final_logit_softcapping=5.0)
    given = tiny.labelled(stock)
    expected = stock(**given).logits
    torch.testing.assert_close(model(**given).logits, expected, atol=1e-3, rtol=0)
    assert model.train()(**given).logits is None
    torch.testing.assert_close(model(**tiny.inputs(stock)).logits, expected, atol=1e-3, rtol=0)
    torchact.hf.patch(model, mlp=False, norm=False, residual=False, rope=False)
    (found := model(**given)).loss.backward()
    assert torch.equal(found.logits, expected)


@either_way
@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50), "shift_labels": torch.arange(24).view(2, 12)},
        {"ignore_index": 5, "labels": torch.arange(24).view(2, 12) % 7},
        {"ignore_index": torch.tensor(-100)},
        {"ignore_index": np.int64(5), "labels": torch.arange(24).view(2, 12) % 7},
        {"logits_to_keep": 4, "labels": torch.arange(8).view(2, 4)},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_arguments_of_the_loss(logits, options):
    stock, model = pair(logits=logits)
    assert_like_stock(model, stock, CALLS[logits], **options)


@either_way
def test_labels_that_do_not_fit_get_stocks_error(logits):
    with pytest.raises(ValueError, match="batch_size"):
        tiny.loss_and_gradients(pair(logits=logits)[1], labels=torch.zeros(2, 5).long())


def test_a_masked_language_model():
    torch.manual_seed(0)
    stock = transformers.AutoModelForMaskedLM.from_config(tiny.configuration("modernbert")).eval()
    report = torchact.hf.patch(model := copy.deepcopy(stock), logits=False)
    assert "loss" in report.kinds[""]
    assert_like_stock(model, stock, CALLS["logits" not in report.kinds[""]])


@either_way
def test_a_vision_language_model(logits):
    config = tiny.configuration("llava", image_token_index=2)
    torch.manual_seed(0)
    stock = transformers.LlavaForConditionalGeneration(config).eval()
    torchact.hf.patch(model := copy.deepcopy(stock), logits=logits)
    tokens, side = tiny.inputs(stock)["input_ids"], config.vision_config.image_size
    tokens[:, :4] = 2
    images = {"input_ids": tokens, "pixel_values": torch.randn(2, 3, side, side)}
    assert_like_stock(model, stock, CALLS[logits], **images)


@either_way
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]], ids=" ".join)
def test_lora(logits, targets):
    import peft

    stock, model = pair(logits=logits)
    for each in (stock, model):
        torch.manual_seed(0)
        peft.get_peft_model(each, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    assert_like_stock(model, stock, CALLS[logits or "lm_head" in targets])


def test_a_head_that_is_watched_or_wrapped_is_called():
    stock, model = pair()
    hooks = [m.lm_head.register_forward_hook(lambda _, x, y: y * 2) for m in (stock, model)]
    assert_like_stock(model, stock, "cross_entropy")
    assert "its head has hooks" in torchact.hf.patch(copy.deepcopy(model), logits=False).left[""]
    for hook, each in zip(hooks, (stock, model), strict=True):
        hook.remove()
        each.lm_head = nn.Sequential(each.lm_head, nn.Tanh())
    assert_like_stock(model, stock, "cross_entropy")
    report = torchact.hf.patch(model, logits=False)
    assert (report.kinds[""], "its head is a Sequential" in report.left[""]) == (("loss",), True)


@pytest.mark.parametrize("scaling", [-2.0, torch.tensor(2.0)], ids=["negative", "tensor"])
def test_a_factor_that_the_kernels_do_not_take(scaling):
    stock, model = pair("cohere")
    stock.logit_scale = model.logit_scale = scaling
    assert_like_stock(model, stock, "cross_entropy")


def test_a_loss_of_the_users_own_is_kept():
    stock, model = pair()
    own = lambda logits, **_: logits.square().mean()
    stock.loss_function = model.loss_function = own
    assert_like_stock(model, stock, None)
    assert "a loss function of its own" in torchact.hf.patch(model).left[""]
    torchact.hf.unpatch(model)
    assert model.loss_function is own


@pytest.mark.parametrize("name", ["loss_function", "_loss_function"])
def test_a_loss_of_the_class_is_kept(name):
    model = tiny.build("llama")
    own = staticmethod(lambda **_: torch.tensor(42.0))
    model.__class__ = type("Own", (type(model),), {name: own})
    assert "a loss function of its own" in torchact.hf.patch(model).left[""]
    assert model(**tiny.labelled(model)).loss == 42


@either_way
@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)])
def test_the_loss_of_no_tokens_is_zero(logits, count):
    model = pair(logits=logits)[1].train()
    given = tiny.labelled(model)
    given["labels"] = torch.full_like(given["labels"], -100)
    (loss := model(**given, num_items_in_batch=count).loss).backward()
    assert loss == 0
    assert not model.lm_head.weight.grad.any()


@either_way
@pytest.mark.parametrize("count", [0, torch.tensor(0)])
def test_real_labels_over_a_count_of_zero_give_infinity(logits, count):
    for model in pair(logits=logits):
        assert model.train()(**tiny.labelled(model), num_items_in_batch=count).loss == torch.inf


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("return_dict", [False, True])
def test_the_entries_of_the_output_keep_their_indices(family, return_dict):
    stock, model = pair(family)
    options = tiny.labelled(stock) | {"use_cache": True, "output_hidden_states": True}
    expected, actual = (m.train()(**options, return_dict=return_dict)[:] for m in (stock, model))
    assert actual[1] is None
    assert list(map(type, actual[2:])) == list(map(type, expected[2:]))
    assert len(actual) >= 4


def test_changes_to_the_stock_loss_after_the_patch(monkeypatch):
    stock, model = pair()
    stock.loss_type = model.loss_type = "ForMaskedLM"
    assert_like_stock(model, stock, "linear_cross_entropy")
    original = F.cross_entropy
    monkeypatch.setattr(F, "cross_entropy", lambda *a, **k: original(*a, **k, label_smoothing=0.5))
    assert_like_stock(model, stock, None)


REASONS = {
    "bamba": "uses the logits for more than the loss",
    "bert": "its head is a BertOnlyMLMHead",
    "git": "does not take its logits straight from a head",
    "trocr": "does not call loss_function",
}


@pytest.mark.parametrize("family", REASONS)
def test_the_report_says_why_a_head_stays(family):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny.configuration(family))
    report = torchact.hf.patch(model, logits=False)
    assert REASONS[family] in report.left[""]
    assert "logits" not in report.kinds.get("", ())


FORWARD = """
logits = self.a(x)
{}
if labels is not None:
    loss = self.loss_function(logits, labels, 8)
return dict(loss=loss, logits=logits)
"""


@pytest.mark.parametrize(
    "line",
    ["x.mul_(2)", "labels = None", "logits = logits + 1", "logits[..., 0] = 0", "z = logits"],
)
def test_other_code_before_the_loss_keeps_the_head(define, line):
    read = lambda line: lm_head.rewrite_forward(Source(type(define(FORWARD.format(line))).forward))
    assert read("logits = torch.tanh(logits / 2)")[1] == "a"
    with pytest.raises(UnreadableError):
        read(line)


@pytest.mark.parametrize(
    "ending",
    [
        "return self.finish(loss=loss, logits=logits)",
        "if not return_dict:\n    return self.finish((loss, logits))",
        "if not return_dict:\n    both = (loss, logits)\nreturn self.finish(both)",
    ],
)
def test_other_code_that_is_handed_the_logits_keeps_the_head(define, ending):
    code = FORWARD.format("").replace("return dict(loss=loss, logits=logits)", ending)
    with pytest.raises(UnreadableError, match="uses the logits for more than the loss"):
        lm_head.rewrite_forward(Source(type(define(code)).forward))


def test_the_switches():
    model = tiny.build("llama")
    assert torchact.hf.patch(model, logits=False).kinds[""] == ("logits", "loss")
    assert torchact.hf.patch(model).kinds[""] == ("loss",)
    assert type(model) is transformers.LlamaForCausalLM
    assert "" not in torchact.hf.patch(model, loss=False).kinds
    assert model.loss_function is transformers.loss.loss_utils.ForCausalLMLoss
    with pytest.raises(ValueError, match="needs loss=True"):
        torchact.hf.patch(model, loss=False, logits=False)
    with pytest.raises(TypeError, match="logits must be True or False"):
        torchact.hf.patch(model, logits=None)


@pytest.mark.outside_portable
def test_without_kernels_the_loss_is_stocks():
    stock, model = pair()
    assert_like_stock(model, stock, None, tolerance=0)


@either_way
def test_copies_and_saved_models(tmp_path, logits):
    stock, model = pair(logits=logits)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.loss_type = stock.loss_type = "ForMaskedLM"
        assert_like_stock(twin, stock, CALLS[logits])
    model.save_pretrained(tmp_path)
    assert type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) is type(stock)
    prompt = {"inputs": torch.tensor([[5, 6]]), "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(**prompt), stock.generate(**prompt))


@either_way
def test_a_patched_model_is_freed_without_the_collector(logits):
    model = tiny.build("llama").train()
    gc.disable()
    try:
        torchact.hf.patch(model, logits=logits)
        tokens = torch.tensor([[5, 6, 7]])
        model(tokens, labels=tokens).loss.backward()
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


@either_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_a_loss_scale(pt, logits, dtype):
    def step(model):
        with torch.autocast(pt.device, dtype):
            loss = model.train()(**tiny.labelled(model)).loss
        (loss * 2**10).backward()
        return loss.detach(), {name: p.grad for name, p in model.named_parameters()}

    stock, model = pair("llama", pt.device, logits)
    tiny.assert_same_results(step(model), step(stock), 0.06 if dtype == torch.bfloat16 else 0.01)


@either_way
@pytest.mark.slow
@pytest.mark.costly(2)
def test_compiled_as_a_whole(pt, logits):
    stock, model = pair("gemma2", pt.device, logits, final_logit_softcapping=5.0)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model.compile(backend=backend, fullgraph=True)
    with torchact.portable() if pt.device == "cpu" else pt.device_context():
        found = tiny.loss_and_gradients(model, num_items_in_batch=torch.tensor(7))
    tiny.assert_same_results(found, tiny.loss_and_gradients(stock, num_items_in_batch=7))
    assert ('"family":"softmax"' if logits else '"family":"head"') in graphs[0]


@either_way
@pytest.mark.slow
def test_trainer_with_accumulation_and_checkpointing(pt, tmp_path, logits):
    tokens = torch.randint(3, 64, (8, 12), generator=torch.Generator().manual_seed(0))
    data = [
        {"input_ids": t, "labels": t.masked_fill(torch.arange(12) < i, -100)}
        for i, t in enumerate(tokens)
    ]
    settings = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=2,
        gradient_checkpointing=True, optim="sgd", learning_rate=0.1, logging_steps=1,
        save_strategy="no", report_to=[], disable_tqdm=True, use_cpu=pt.device == "cpu",
    )  # fmt: skip

    def train(model):
        trainer = transformers.Trainer(model, settings, train_dataset=data)
        trainer.train()
        return [(log["loss"], log["grad_norm"]) for log in trainer.state.log_history[:2]]

    stock, model = pair("llama", pt.device, logits)
    logs = []
    assert fused_calls(lambda: logs.extend(train(model)))[CALLS[logits]] == 4
    torch.testing.assert_close(logs, train(stock), rtol=1e-3, atol=0)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=1e-5)


@either_way
@pytest.mark.slow
def test_trainer_stops_at_a_label_outside_the_vocabulary(tmp_path, logits):
    _, model = pair(logits=logits)
    tokens = torch.arange(3, 15)
    data = [{"input_ids": tokens, "labels": tokens.masked_fill(tokens == 9, tiny.VOCABULARY)}]
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=1, save_strategy="no", report_to=[], disable_tqdm=True, use_cpu=True
    )
    assert model.config.vocab_size == tiny.VOCABULARY
    with pytest.raises((IndexError, RuntimeError, ValueError), match="labels"):
        transformers.Trainer(model, settings, train_dataset=data).train()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
