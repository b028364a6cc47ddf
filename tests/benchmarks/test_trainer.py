"""The suite `trainer` on a CPU, with a tiny model."""

import dataclasses

import pytest
import torch

import torchact
from benchmarks import tables, timing, trainer
from benchmarks.finetune.jobs import JOBS
from benchmarks.hf_models import Model

TINY_SETTINGS = {
    "num_hidden_layers": 1,
    "hidden_size": 128,
    "intermediate_size": 64,
    "vocab_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}


@pytest.mark.slow
def test_the_runs_and_the_heads_fill_the_table(monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(trainer, "LEARNING_RATE", 2e-3)  # or so small a model would learn nothing
    monkeypatch.setattr(trainer, "TOKEN_IDS", (16, 18))
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", lambda enabled: None)
    monkeypatch.setattr(timing, "kernel_times", lambda jobs, repeats: [2000.0, 1000.0])
    job = JOBS["1.7b-chat"]
    model = Model(job.model.type, job.model.settings | TINY_SETTINGS)
    job = dataclasses.replace(job, model=model, sequence_count=2, median_length=20, max_length=40)
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        with torchact.portable():
            stock, patched = trainer.StockAndPatched(job, "cpu").prepare()()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert len(patched["losses"]) == 17
    assert patched["losses"] != stock["losses"]
    assert patched["samples_per_second"] == pytest.approx(2e6 / patched["time"], rel=0.01)
    table = tables.format_trainer([*trainer.Heads(job, "cpu").prepare()(), patched, stock])
    assert table.index("| stock |") < table.index("| twinact |")
    assert "| frozen | 2.0 | 1.0 |" in table


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([9, 8.2, 7], [9, 8, 7]), ([9, float("nan"), 7], [9, 8, 7]), ([9, 9, 9], [9, 9, 9])],
    ids=["different", "NaN", "stock does not learn"],
)
def test_a_curve_that_proves_no_match_is_refused(actual, expected):
    trainer.check_loss_curve([9, 8.05, 7], [9, 8, 7])
    with pytest.raises(AssertionError, match="differ from stock's"):
        trainer.check_loss_curve(actual, expected)
