"""examples/fine_tune.py, on a pretrained model and on bad input."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import fine_tune
from tests.hf import checkpoints, spies
from tests.support.hub import skip_if_model_is_missing

pytestmark = [pytest.mark.slow, pytest.mark.outside_portable]

TEXT = "One set of kernels gives the same bits in both frameworks, and in both passes.\n" * 8


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    return str(tmp_path / "text")


def losses(output):
    """Stock's column and the patched model's."""
    rows = re.findall(r"(?m)^ +\d+ +(\S+) +(\S+) +\S+$", output)
    return ([float(row[i]) for row in rows] for i in (0, 1))


def test_a_pretrained_model_converges_like_stock(text, tmp_path, capsys):
    name, folder = "distilbert/distilgpt2", str(tmp_path / "model")
    skip_if_model_is_missing(name)
    # Without dropout, since the two runs would draw different masks.
    model = AutoModelForCausalLM.from_pretrained(name, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    model.save_pretrained(folder)

    shape = ["--steps", "4", "--batch", "1", "--length", "18", "--learning-rate", "2e-4"]
    calls = spies.fused_calls(fine_tune.main, [text, "--model", folder, *shape])
    assert calls["linear_cross_entropy"] == 4  # in each patched step, and in no step of stock
    assert calls["bias_act_dropout"] == calls["add_layer_norm"] == 4 * model.config.n_layer
    stock, patched = losses(capsys.readouterr().out)
    assert len(stock) == 4
    assert stock[-1] < 0.5 * stock[0]
    assert patched == pytest.approx(stock, abs=0.1 if torch.cuda.is_available() else 1e-3)


@pytest.mark.cuda
def test_time_and_memory_on_a_gpu(text, tmp_path, capsys):
    folder = checkpoints.save_llama(tmp_path / "model")
    shape = ["--steps", "6", "--batch", "2", "--length", "64", "--learning-rate", "1e-3"]
    assert spies.fused_calls(fine_tune.main, [text, "--model", folder, *shape])["gated"] == 12
    output = capsys.readouterr().out
    stock, patched = losses(output)
    assert stock[-1] < stock[0]
    assert patched == pytest.approx(stock, rel=1e-2)
    assert len(re.findall(r"[1-9]\d* ms a step", output)) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "cannot read nowhere"),
        (["binary"], "cannot read binary as UTF-8 text"),
        (["text", "--model", "."], "cannot load ."),
        (["text", "--steps", "0"], "--steps must be at least 1, got 0"),
        (["text", "--length", "513"], "--length must be at most 512"),
        (["text", "--length", "512"], f"text has {len(TEXT)} tokens, and one batch needs"),
    ],
)
def test_bad_input(arguments, message, text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "binary").write_bytes(b"\xff\xfe")
    with pytest.raises(SystemExit):
        fine_tune.main(["--model", checkpoints.save_llama(tmp_path / "model"), *arguments])
    assert message in capsys.readouterr().err
