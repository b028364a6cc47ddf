"""The suite `finetune` on a CPU, with tiny models."""

import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F

import torchact
from benchmarks import tables, timing
from benchmarks.__main__ import merge_rows
from benchmarks.finetune import attention, checks, long_run
from benchmarks.finetune.jobs import IGNORE_INDEX, JOBS, LAYOUTS, count_tokens, make_batch
from benchmarks.finetune.tasks import Finetune, select_tasks
from benchmarks.hf_models import Model
from tests.support.fake_graphs import emulate_graphs

TINY_SETTINGS = {
    "num_hidden_layers": 3,
    "hidden_size": 32,
    "intermediate_size": 48,
    "vocab_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}


def run_reference_varlen(query, key, value, offsets, *_, scale, **options):
    """`varlen_attn` has no CPU kernel."""
    outputs = [
        F.scaled_dot_product_attention(
            *(x[start:end].transpose(0, 1) for x in (query, key, value)),
            is_causal=options["window_size"] == (-1, 0),
            scale=scale,
            enable_gqa=True,
        )
        for start, end in itertools.pairwise(offsets.tolist())
    ]
    return torch.cat(outputs, 1).transpose(0, 1)


@pytest.fixture(autouse=True)
def mock_cuda(monkeypatch):
    def record_gpu_events(run):
        run()
        return [("kernel", 3.0)] * 8

    monkeypatch.setattr(attention, "varlen_attn", run_reference_varlen)
    monkeypatch.setattr(timing, "record_gpu_events", record_gpu_events)
    for name in (
        "synchronize",
        "reset_peak_memory_stats",
        "max_memory_allocated",
        "max_memory_reserved",
    ):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", lambda enabled: None)
    monkeypatch.setattr("benchmarks.finetune.measurement.MIN_TIMED_SECONDS", 0)
    monkeypatch.setattr("gc.freeze", lambda: None)


def run_task(job_name, implementation):
    job = JOBS[job_name]
    model = Model(job.model.type, job.model.settings | TINY_SETTINGS)
    job = dataclasses.replace(job, model=model, sequence_count=2, median_length=20, max_length=40)
    with torchact.portable(), emulate_graphs():
        return Finetune(job, implementation, LAYOUTS, "cpu").prepare()()


@pytest.mark.parametrize(
    ("job_name", "implementation"),
    [
        ("1.7b-chat", "twinact"),
        ("8b-chat", "twinact-no-lora"),
        ("8b-chat", "floor"),
        ("8b-short", "twinact-graphs"),
        ("0.6b-full", "stock"),
    ],
)
@pytest.mark.slow
def test_both_layouts_match_stock_and_are_timed(job_name, implementation):
    packed, padded = run_task(job_name, implementation)
    for row in (packed, padded):
        assert not row.keys() & {"failed", "fallbacks"}
        assert row["error"]["gradient"] < 0.03
        assert (row["kernel_time"], row["launch_count"]) == (6.0, 2)
    assert packed["tokens"] < padded["tokens"]


def test_attention_across_sequences_fails_only_the_packed_row(monkeypatch):
    def ignore_boundaries(query, key, value, offsets, *args, **options):
        return run_reference_varlen(query, key, value, offsets[[0, -1]], **options)

    monkeypatch.setattr(attention, "varlen_attn", ignore_boundaries)
    packed, padded = run_task("8b-chat", "stock")
    assert "relative errors" in packed["failed"]
    assert "time" not in packed
    assert padded["error"]["loss"] < checks.TOLERANCES["loss"]
    table = tables.format_finetune([packed, padded])
    assert "| stock | packed | failed |" in table
    assert f"| stock | padded | {padded['time'] / 1e3:.1f}, " in table
    assert padded["launch_count"] == 2


def test_both_layouts_have_the_same_tokens_and_labels():
    packed, padded = (make_batch([16, 21], layout, 64, "cpu") for layout in LAYOUTS)
    mask = padded["attention_mask"].bool()
    assert mask.shape == (2, 24)
    for name in ("input_ids", "labels"):
        assert torch.equal(padded[name][mask], packed[name][0])
    assert (padded["labels"] != IGNORE_INDEX).sum(1).tolist() == [12, 16]
    assert packed["position_ids"].tolist() == [[*range(16), *range(21)]]


@pytest.mark.parametrize(
    ("job_name", "expected"), [("8b-chat", 0.53), ("1.7b-chat", 0.42), ("8b-short", 0.72)]
)
def test_the_batches_have_the_distributions_share_of_real_tokens(job_name, expected):
    batches = JOBS[job_name].sample_lengths()
    packed, padded = (sum(count_tokens(each, layout) for each in batches) for layout in LAYOUTS)
    assert packed / padded == pytest.approx(expected, abs=0.03)


def test_filters_select_tasks():
    def describe_tasks(*args, **kwargs):
        tasks = select_tasks(*args, **kwargs)
        return [(task.job.rank, task.implementation, *task.layouts) for task in tasks]

    assert describe_tasks(["8b-chat"], ["twinact"]) == [
        (16, "twinact", "packed", "padded"),
        *((rank, "twinact", "packed") for rank in (8, 64, 128)),
    ]
    assert describe_tasks(["8b-chat"], ["stock"], ["padded"], [64]) == [(64, "stock", "padded")]
    assert describe_tasks(["0.6b-full"], ["floor", "compiled"], ranks=[8]) == [
        (None, "compiled", layout) for layout in LAYOUTS
    ]


def test_a_row_replaces_only_its_stored_row_of_the_same_device():
    def make_row(implementation, time):
        key = {"job": "8b-chat", "rank": 16, "layout": "packed", "implementation": implementation}
        return key | {"time": time}

    environment = {"device": "H100", "date": "1"}
    stored = merge_rows(None, environment, [make_row("stock", 1), make_row("floor", 2)])
    rows = [make_row("floor", 3)]
    merged = merge_rows(stored, environment | {"date": "2"}, rows)
    assert merged["results"] == [make_row("stock", 1), *rows]
    assert merge_rows(stored, environment | {"device": "H200"}, rows)["results"] == rows


def test_the_steady_state_ends_before_a_batch_with_more_tokens_or_a_longer_sequence():
    all_lengths = [[4, 4], [6, 1], [1, 1], [5, 3], [2, 2], [5, 5], [1, 1]]
    assert long_run.find_steady_state_interval(all_lengths) == (2, 5)
