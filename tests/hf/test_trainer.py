"""`patch_trainer` on real trainers, against the same trainers without it."""

import contextlib
import math
import sys

import pytest
import torch
import transformers

from tests.hf import checkpoints, spies
from torchact.hf import patch_trainer, record_fusions, unpatch

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

PROMPTS = ["1+1=", "What is 12 times 12? ", "Say: ", "The capital of France is "]
CHOSEN = ["2", "It is 144.", "a longer answer than most", "Paris."]
REJECTED = ["eleven, I believe", "24", "no", "a large city."]
COLUMNS = {
    "SFT": {"prompt": PROMPTS, "completion": CHOSEN},
    "DPO": {"prompt": PROMPTS, "chosen": CHOSEN, "rejected": REJECTED},
    "KTO": {"prompt": PROMPTS, "completion": CHOSEN, "label": [True, False] * 2},
    "GRPO": {"prompt": PROMPTS},
    "RLOO": {"prompt": PROMPTS},
}
ZERO_METRICS = {
    "DPO": ["rewards/chosen", "rewards/rejected"],
    "KTO": ["rewards/chosen", "rewards/rejected", "kl"],
    "GRPO": ["kl"],
    "RLOO": ["kl"],
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return checkpoints.save_llama(tmp_path_factory.mktemp("llama"), hidden_size=128)


@pytest.fixture(autouse=True)
def _isolate_trainers(tmp_path, monkeypatch):
    """accelerate keeps the device and the precision of its first trainer in a singleton."""
    from accelerate.state import AcceleratorState

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def get_arguments(device="cpu", **changes):
    return {
        "output_dir": "trained",
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": device == "cpu",
        "bf16": False,
    } | changes


def make_trainer(llama, device="cpu", cls=transformers.Trainer, arguments=None, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    dataset = [tokenizer(prompt + answer) for prompt, answer in zip(PROMPTS, CHOSEN, strict=True)]
    if "model_init" not in options:
        options.setdefault("model", transformers.AutoModelForCausalLM.from_pretrained(llama))
    return cls(
        args=transformers.TrainingArguments(**get_arguments(device, **arguments or {})),
        train_dataset=dataset,
        eval_dataset=dataset,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        **options,
    )


def reward_by_code_points(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def make_trl_trainer(method, llama, device="cpu", dtype="float32", lora=False, cls=None, **changes):
    """A trainer that loads the model, and its reference if it needs one, by name."""
    import datasets
    import peft
    import trl

    options = {"peft_config": peft.LoraConfig(target_modules="all-linear")} if lora else {}
    arguments = get_arguments(device, bf16=dtype == "bfloat16", **changes)
    arguments["model_init_kwargs"] = {"dtype": dtype, "device_map": None}
    if method in ("GRPO", "RLOO"):
        options["reward_funcs"] = reward_by_code_points
        arguments |= {"beta": 0.1, "num_generations": 2, "max_completion_length": 4}
    dataset = datasets.Dataset.from_dict(COLUMNS[method])
    config = getattr(trl, f"{method}Config")(**arguments)
    torch.manual_seed(0)
    cls = cls or getattr(trl, f"{method}Trainer")
    return cls(llama, args=config, train_dataset=dataset, eval_dataset=dataset, **options)


def train(trainer):
    """The log of each training step."""
    trainer.train()
    return [log for log in trainer.state.log_history if "loss" in log]


def assert_same_curves(actual, expected):
    assert len(actual) == 2
    for name in ("loss", "grad_norm"):
        values = [[log[name] for log in logs] for logs in (actual, expected)]
        assert values[0] == pytest.approx(values[1], rel=1e-3, abs=2e-4)


def get_kinds(report):
    return set().union(*report.kinds.values())


def test_trainer_follows_stock_without_logits_or_padding(pt, llama):
    stock, trainer = make_trainer(llama, pt.device), make_trainer(llama, pt.device)
    assert "head: torchact.linear_cross_entropy" in str(patch_trainer(trainer))
    with record_fusions() as record:
        assert_same_curves(train(trainer), train(stock))
    assert (record.counts["logits"], record.counts["unpad"]) == (2, 4)
    assert not record.fallbacks


@pytest.mark.parametrize("lora", [False, True])
def test_an_evaluation_of_the_loss_alone_stores_no_logits(pt, llama, lora):
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    trainer = make_trainer(llama, pt.device, model=model)
    expected = trainer.predict(trainer.eval_dataset)
    patch_trainer(trainer)
    patch_trainer(trainer)
    with spies.spying() as spy:
        loss = trainer.evaluate()["eval_loss"]
    assert (spy["linear_cross_entropy"].call_count, spy["cross_entropy"].call_count) == (1, 0)
    assert loss == pytest.approx(expected.metrics["test_loss"], rel=1e-4)

    logits = trainer.predict(trainer.eval_dataset).predictions
    assert logits == pytest.approx(expected.predictions, abs=1e-3)  # also at masked positions
    trainer.compute_metrics = lambda result: {"width": result.predictions.shape[-1]}
    assert trainer.evaluate()["eval_width"] == 256
    trainer.compute_metrics = None
    unpatch(model)
    assert not spies.fused_calls(trainer.evaluate)


class MeanLogitTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).logits.square().mean()


class Wrapper(torch.nn.Module):
    def __init__(self, llama):
        super().__init__()
        self.inner = transformers.AutoModelForCausalLM.from_pretrained(llama)

    def forward(self, input_ids, attention_mask, labels):
        outputs = self.inner(input_ids, attention_mask, labels=labels, use_cache=False)
        return {"loss": outputs.logits.square().mean()}


def add_logit_hook(trainer):
    def replace_loss(model, inputs, outputs):
        outputs["loss"] = outputs.logits.square().mean()

    trainer.model.register_forward_hook(replace_loss)
    return trainer


READERS = {
    "MeanLogitTrainer.compute_loss": lambda llama: make_trainer(llama, cls=MeanLogitTrainer),
    "compute_loss_func": lambda llama: make_trainer(
        llama, compute_loss_func=lambda outputs, *_, **__: outputs.logits.square().mean()
    ),
    "Wrapper": lambda llama: make_trainer(llama, model=Wrapper(llama)),
    "a forward hook": lambda llama: add_logit_hook(make_trainer(llama)),
}


@pytest.mark.parametrize("reader", READERS)
def test_code_that_reads_all_logits_gets_stocks(llama, reader):
    stock, trainer = READERS[reader](llama), READERS[reader](llama)
    report = patch_trainer(trainer)
    assert "mlp" in get_kinds(report)
    assert f"padding is kept, since {reader}" in str(report)
    assert "head: the model's own" in str(report)
    assert_same_curves(train(trainer), train(stock))
    assert {"unpad", "logits"} <= get_kinds(patch_trainer(trainer, unpad=True, logits=False))


def test_options_override_the_defaults(llama):
    report = patch_trainer(make_trainer(llama), unpad=False, loss=False, rope=False)
    assert get_kinds(report) == {"mlp", "norm", "residual"}
    assert "padding" not in str(report)


def test_a_model_from_model_init_is_patched(llama):
    load_model = lambda: transformers.AutoModelForCausalLM.from_pretrained(llama)
    trainer = make_trainer(llama, model_init=load_model)
    patch_trainer(trainer, rope=False)
    patch_trainer(trainer, mlp=False)
    assert {"gated", "rope", "linear_cross_entropy"} - {*spies.fused_calls(trainer.train)} == {
        "gated"
    }


def test_bad_input_changes_nothing(llama):
    import trl

    trainer = make_trainer(llama)
    with pytest.raises(TypeError, match=r"transformers\.Trainer, got LlamaForCausalLM"):
        patch_trainer(trainer.model)
    with pytest.raises(TypeError, match="unpadding"):
        patch_trainer(trainer, unpadding=True)
    with pytest.raises(TypeError, match="logits must be True or False"):
        patch_trainer(trainer, logits=None)
    with pytest.raises(ValueError, match="needs loss=True"):
        patch_trainer(trainer, logits=False, loss=False)
    trainer.args.use_liger_kernel = True
    with pytest.raises(ValueError, match="use_liger_kernel"):
        patch_trainer(trainer)
    trainer.args.use_liger_kernel, trainer.__class__ = False, trl.RewardTrainer
    with pytest.raises(TypeError, match="got RewardTrainer"):
        patch_trainer(trainer)
    assert type(trainer.model) is transformers.LlamaForCausalLM
    assert "prediction_step" not in vars(trainer)


def snapshot_globals(*classes):
    modules = [sys.modules[cls.__module__] for cls in classes]
    return [dict(vars(scope)) for scope in (*classes, *modules)]


@pytest.mark.parametrize(("method", "lora"), [("SFT", True), ("DPO", False)])
def test_trl_follows_stock(pt, llama, method, lora):
    stock, trainer = (make_trl_trainer(method, llama, pt.device, lora=lora) for _ in range(2))
    classes = type(trainer), transformers.Trainer, transformers.LlamaForCausalLM
    expected_globals = snapshot_globals(*classes)
    report = patch_trainer(trainer, logits=False)
    assert snapshot_globals(*classes) == expected_globals
    assert "head: TRL's chunked head" in str(report)
    assert not report.left
    assert get_kinds(report) == {"mlp", "norm", "residual", "rope", "unpad", *["lora"] * lora}
    with record_fusions() as record:
        logs = train(trainer)
    assert set(record.counts) == get_kinds(report)
    assert not record.fallbacks
    assert_same_curves(logs, train(stock))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], abs=1e-3)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("method", ZERO_METRICS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.sampled(cpu=2)
def test_the_policy_starts_equal_to_its_reference(pt, llama, dtype, method, lora):
    trainer = make_trl_trainer(method, llama, pt.device, dtype, lora, max_steps=1)
    patch_trainer(trainer)
    with record_fusions() as record:
        evaluation = trainer.evaluate()
    assert record.counts["unpad"] >= 4  # two layers of two models
    (log,) = train(trainer)
    names = ZERO_METRICS[method]
    assert [log[name] for name in names] == [0] * len(names)
    assert [evaluation[f"eval_{name}"] for name in names] == [0] * len(names)
    assert 0 < log["grad_norm"] < math.inf


@pytest.mark.cuda
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_policy_that_replays_cuda_graphs_equals_its_reference(llama, lora):
    trainer = make_trl_trainer("DPO", llama, "cuda", "bfloat16", lora, max_steps=6, learning_rate=0)
    patch_trainer(trainer, cuda_graphs=True)
    with record_fusions() as record:
        assert [log["rewards/chosen"] for log in train(trainer)] == [0] * 6
    assert record.counts["cuda_graphs"], record


def test_a_stock_reference_would_differ(llama):
    trainer = make_trl_trainer("DPO", llama, dtype="bfloat16", max_steps=1)
    assert "the reference model is patched" in str(patch_trainer(trainer))
    unpatch(trainer.ref_model)
    assert train(trainer)[0]["rewards/chosen"] != 0


def test_what_the_reference_cannot_have_is_off_in_the_policy(llama):
    trainer = make_trl_trainer("DPO", llama, dtype="bfloat16", max_steps=1)
    for layer in trainer.ref_model.model.layers:
        layer.mlp.forward = layer.mlp.forward  # as a device_map does
    with pytest.raises(ValueError, match="mlp=True applies to only one"):
        patch_trainer(trainer, mlp=True)
    assert not spies.fused_calls(trainer.evaluate)
    report = patch_trainer(trainer)
    assert "can have it: mlp" in str(report)
    assert "norm" in get_kinds(report)
    assert train(trainer)[0]["rewards/chosen"] == 0


@pytest.mark.parametrize(("method", "lora"), [("DPO", False), ("KTO", True)])
def test_precomputed_log_probabilities_are_computed_again(llama, method, lora):
    options = {"precompute_ref_log_probs": True, "train_sampling_strategy": "sequential"}
    trainer = make_trl_trainer(method, llama, "cpu", "bfloat16", lora, max_steps=1, **options)
    column = {"DPO": "ref_chosen_logps", "KTO": "ref_logps"}[method]
    stock_values = list(trainer.train_dataset[column])
    patch_trainer(trainer, norm=False)
    patch_trainer(trainer)
    assert list(trainer.train_dataset[column]) != stock_values
    assert trainer.evaluate()["eval_rewards/chosen"] == 0
    assert train(trainer)[0]["rewards/chosen"] == 0
    is_lost = pytest.raises(ValueError, match="training has changed the model")
    with contextlib.nullcontext() if lora else is_lost:
        patch_trainer(trainer)


def test_a_subclass_with_its_own_loss_keeps_the_padding(llama):
    import trl

    class CustomTrainer(trl.DPOTrainer):
        def _compute_loss(self, model, inputs, return_outputs):
            return super()._compute_loss(model, inputs, return_outputs)

    report = patch_trainer(make_trl_trainer("DPO", llama, cls=CustomTrainer))
    assert "unpad" not in get_kinds(report)
    assert "CustomTrainer._compute_loss may read all positions" in str(report)
