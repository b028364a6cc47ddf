"""`python -m torchact.hf`, on tiny saved models."""

import dataclasses
import http.server
import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import torchact
from tests.hf import checkpoints, spies
from tests.support.fake_graphs import emulate_graphs
from tests.support.processes import get_python_path
from torchact.hf.cli import batches, main, reference, tolerance
from torchact.hf.transforms import fp8
from torchact.hf.transforms import mlp as mlp_transform

pytestmark = [pytest.mark.slow, pytest.mark.outside_portable]

ON_CPU = ["--device", "cpu", "--batch", "2", "--length", "32"]
NOISY_MIXTRAL = {"initializer_range": 0.1, "num_local_experts": 8}
DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return checkpoints.save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def run_cli(capsys):
    """A function that runs the command, asserts its exit status and returns its output."""

    def run_main(expected_status, *arguments):
        capsys.readouterr()
        try:
            status = main.main([*map(str, arguments)])
        except SystemExit as error:
            status = error.code
        output = capsys.readouterr()
        assert status == expected_status, output.out + output.err
        return output

    return run_main


def edit_config(directory, **changes):
    file = Path(directory, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return directory


@DTYPES
def test_a_correct_patch_matches(dtype, llama, run_cli):
    with spies.spying() as spy:
        output = run_cli(0, llama, *ON_CPU, "--dtype", dtype)
    assert spy["gated"].call_count == 2 * 5  # for each layer and batch, and never in stock
    x = spy["gated"].call_args.args[0]
    assert (x.shape, x.dtype) == ((2, 32, 96), getattr(torch, dtype))
    assert "fused 2 × LlamaMLP: mlp" in output.out
    assert "In one training step, 12 calls ran fused, 0 fell back" in output.out
    assert "  fused 5 × norm\n" in output.out
    assert "20 of 20 gradients" in output.out
    assert "measured neither time nor memory" in output.out
    assert "Comparing batch 5 of 5 ..." in output.err
    assert "..." not in output.out


@pytest.mark.parametrize(
    ("options", "runs", "does_not_run"),
    [
        (["--no-logits", "--recompute"], {"linear_cross_entropy", "act_linear"}, {"gated"}),
        (["--no-rope", "--no-loss"], {"gated"}, {"rope", "cross_entropy"}),
    ],
)
def test_the_options_reach_the_patch(options, runs, does_not_run, llama, run_cli):
    calls = set(spies.fused_calls(run_cli, 0, llama, *ON_CPU, *options))
    assert runs <= calls
    assert not does_not_run & calls


def test_unpad_and_cuda_graphs_run_in_the_comparison(llama, run_cli):
    with emulate_graphs():
        text = run_cli(0, llama, *ON_CPU, "--unpad", "--cuda-graphs").out
    assert "  fused 2 × unpad\n" in text
    assert "  fused 2 × cuda_graphs\n" in text


def test_every_option_of_the_patch_is_offered(run_cli):
    text = run_cli(0, "--help").out
    for name in list(inspect.signature(torchact.hf.patch).parameters)[1:]:
        assert re.search(rf"--(no-)?{name.replace('_', '-')} +\w", text)


@pytest.mark.parametrize(
    ("model_type", "kind", "dtype", "function"),
    [
        ("gpt2", "CausalLM", "float32", "linear_cross_entropy"),
        ("bert", "MaskedLM", "bfloat16", "add_layer_norm"),
        ("t5", "Seq2SeqLM", "float32", "bias_act_dropout"),
        ("qwen3_moe", "CausalLM", "bfloat16", "feed_forward"),
    ],
)
def test_each_model_task(model_type, kind, dtype, function, tmp_path, run_cli):
    """The first three have dropout."""
    auto = getattr(transformers, f"AutoModelFor{kind}")
    directory = checkpoints.save_model(tmp_path, model_type, auto, decoder_start_token_id=0)
    options = "--dtype", dtype, "--no-logits", "--random-tokens"
    assert spies.fused_calls(run_cli, 0, directory, *ON_CPU, *options)[function]


def scale_gradient(x, factor):
    return x.detach() + (x - x.detach()) * factor


FAULTS = {
    "another activation": ("gated", lambda f, x, **k: f(x, **k | {"activation": "gelu"})),
    "other pairs": ("rope", lambda f, *a, **k: f(*a, **k | {"pairs": "interleaved"})),
    "a loss 2% off": ("cross_entropy", lambda f, *a, **k: (y := f(*a, **k)) + 0.02 * y.detach()),
    "a gradient 15% off": ("rms_norm", lambda f, x, w, **k: f(x, scale_gradient(w, 1.15), **k)),
    "no gradient": ("rms_norm", lambda f, x, w, **k: f(x, w.detach(), **k)),
    "a NaN": ("gated", lambda f, *a, **k: f(*a, **k) * torch.nan),
}


def inject_fault(name, fault):
    original = getattr(torchact, name)
    return mock.patch.object(torchact, name, lambda *a, **k: fault(original, *a, **k))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_patch_fails_even_in_bfloat16(fault, llama, run_cli):
    with inject_fault(*FAULTS[fault]):
        output = run_cli(1, llama, *ON_CPU, "--dtype", "bfloat16").out
    assert "DOES NOT MATCH" in output
    if "gradient" in fault:
        assert re.search(r"loss .* ok\n", output)
        assert re.search(r"gradient of \S+norm.weight .* MISMATCH\n", output)


@pytest.mark.parametrize(
    ("faulty_dtypes", "status"),
    [((), 0), ((torch.bfloat16, torch.float32), 1), ((torch.bfloat16,), 2)],
    ids=["no fault", "any dtype", "bfloat16 only"],
)
def test_routing_noise_does_not_hide_wrong_expert_gradients(
    faulty_dtypes, status, tmp_path, run_cli
):
    """In bfloat16 some tokens go to other experts, so stock's own error exceeds the fault."""
    directory = checkpoints.save_model(tmp_path, "mixtral", **NOISY_MIXTRAL)
    feed_forward = torchact.moe.feed_forward

    def run_faulty_experts(x, experts, weights, up, down, **options):
        factor = 1.15 if x.dtype in faulty_dtypes else 1
        up, down = scale_gradient(up, factor), scale_gradient(down, factor)
        return feed_forward(x, experts, weights, up, down, **options)

    with mock.patch.object(torchact.moe, "feed_forward", run_faulty_experts):
        output = run_cli(status, directory, *ON_CPU, "--dtype", "bfloat16", "--random-tokens")
    assert "repeated in float32" in output.out
    assert bool(re.search(r"experts\S+ .* MISMATCH", output.out)) == (status == 1)
    assert bool(re.search(r"inconclusive.* 4 gradients.*experts", output.err)) == (status == 2)


@pytest.mark.parametrize("scales_norm", [True, False])
def test_rounding_noise_does_not_hide_wrong_norm_gradients(scales_norm, tmp_path, run_cli):
    """The fault of 15% is either along the gradient or, with alternating signs, across it."""
    directory = checkpoints.save_llama(tmp_path, initializer_range=0.3)
    factor = 1 + 0.15 * (1 if scales_norm else -1) ** torch.arange(64)
    with inject_fault("rms_norm", lambda f, x, w, **k: f(x, scale_gradient(w, factor.to(w)), **k)):
        output = run_cli(1, directory, *ON_CPU, "--dtype", "bfloat16").out
    assert re.search(r"gradient of \S+norm.weight .* MISMATCH\n", output)


def test_a_gradient_that_is_analytically_zero_needs_no_float32_run(tmp_path, run_cli):
    """Softmax cancels the bias of BERT's keys, so its gradient is rounding noise alone."""
    directory = checkpoints.save_model(tmp_path, "bert", transformers.AutoModelForMaskedLM)
    output = run_cli(0, directory, *ON_CPU, "--dtype", "bfloat16", "--random-tokens").out
    assert "repeated in float32" not in output


def test_float32_shows_a_fault_of_one_part_in_a_thousand(llama, run_cli):
    with inject_fault("gated", lambda f, *a, **k: f(*a, **k) * 1.001):
        run_cli(1, llama, *ON_CPU)


def test_the_reference_of_float32_has_a_loss_in_float64():
    """One likely token among many unlikely ones is the worst case for a sum in float32."""
    config = transformers.PhiConfig(
        vocab_size=50_000,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    model, tokens = transformers.PhiForCausalLM(config), torch.zeros(1, 4, dtype=torch.long)
    model.lm_head.bias.data[0] = 17
    exact = torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1].double(), tokens[0, 1:])
    expected = reference.Reference(model, batches.Batch(tokens, tokens))
    assert expected.loss == pytest.approx(exact.item(), rel=1e-5)
    assert expected.measure_errors().loss > 1e-4


@DTYPES
def test_the_reference_restores_the_model(dtype, llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=dtype)
    tensors = lambda: [x.clone() for x in (*model.parameters(), *model.buffers())]
    before, tokens = tensors(), torch.arange(16).view(2, 8)
    expected = reference.Reference(model, batches.Batch(tokens, tokens))
    with reference.emulate_fp8([model.model.layers[0].mlp.up_proj]):
        expected.measure_errors()
    torch.testing.assert_close(tensors(), before, rtol=0, atol=0)
    assert all(expected.measure_errors().gradients.values())


@pytest.mark.parametrize(
    ("stock", "patched", "passed"),
    [
        ([0.01, 0.01, 0.01], [0.7, 0.02, 0.5], True),  # outliers in the patched model
        ([0.7, 0.01, 0.01], [0.04, 0.04, 0.04], False),  # an outlier in stock
        ([0.01, 0.01, 0.01], [0.01, torch.nan, 0.01], False),
    ],
)
def test_outliers_are_ignored_but_a_nan_fails(stock, patched, passed):
    runs = (
        [reference.Errors(0, e, {"weight": e}, {}) for e in errors] for errors in (stock, patched)
    )
    assert tolerance.compare_errors(*runs, tolerance.TOLERANCES[torch.bfloat16]).passed == passed


def test_fp8_has_a_separate_tolerance(llama, run_cli, monkeypatch):
    monkeypatch.setattr(fp8, "MIN_MODEL_WIDTH", 1)
    monkeypatch.setattr(fp8, "MIN_LAYER_WIDTH", 1)
    monkeypatch.setattr(fp8, "MIN_WEIGHT_SIZE", 64 * 96)  # the layers of the MLPs
    assert "at least 1024 tokens in a batch, got 64" in run_cli(2, llama, *ON_CPU, "--fp8").err
    assert "runs torchact.fp8_linear" in run_cli(0, llama, "--fp8", "--code", "Linear").out
    for module in (fp8, main):
        monkeypatch.setattr(module, "MIN_TOKEN_COUNT", 1)
    output = run_cli(0, llama, *ON_CPU, "--fp8").out
    base_error, fp8_error = (float(e) for e in re.findall(r"all gradients +\S+ +(\S+)", output))
    assert base_error < 1e-4 < 1e-2 < fp8_error
    emulated_error = float(re.findall(r"all gradients +(\S+)", output)[1])
    assert emulated_error == pytest.approx(fp8_error, rel=0.3)

    original = torchact.fp8.fp8_linear_siblings
    faulty = lambda *a: tuple(scale_gradient(y, 0.5) for y in original(*a))
    monkeypatch.setattr(torchact.fp8, "fp8_linear_siblings", faulty)
    without, with_fp8 = run_cli(1, llama, *ON_CPU, "--fp8").out.split(
        "The table above is without fp8"
    )
    assert "MISMATCH" not in without
    assert "MISMATCH" in with_fp8


def test_fp8_noise_does_not_hide_wrong_gradients(tmp_path, run_cli, monkeypatch):
    for name, value in {
        "MIN_MODEL_WIDTH": 1,
        "MIN_LAYER_WIDTH": 1,
        "MIN_WEIGHT_SIZE": 64 * 96,
    }.items():
        monkeypatch.setattr(fp8, name, value)
    original = torchact.fp8.fp8_linear_siblings
    directory = checkpoints.save_llama(tmp_path, initializer_range=0.2)
    options = "--device", "cpu", "--batch", "32", "--length", "32", "--fp8"
    run_cli(0, directory, *options)

    def run_faulty_siblings(x, weights, biases):
        return original(x, [scale_gradient(weight, 1.15) for weight in weights], biases)

    monkeypatch.setattr(torchact.fp8, "fp8_linear_siblings", run_faulty_siblings)
    assert re.search("inconclusive.* 6 gradients", run_cli(2, directory, *options).err)


def test_inconclusive_where_noise_would_hide_any_fault(tmp_path, run_cli):
    directory = checkpoints.save_llama(tmp_path, initializer_range=1.0, num_hidden_layers=4)
    assert "--dtype float32" in run_cli(2, directory, *ON_CPU, "--dtype", "bfloat16").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch", "0"], "--batch must be at least 1, got 0"),
        (["--length", "513"], "takes at most 512 tokens"),
        (["--recompute", "--no-mlp"], "needs mlp=True"),
        (["--fp8"], "a model of width 2048 or more"),
        (["--code", "--batch", "2"], "takes no --batch"),
        (["--code", "Llama"], "The patched classes are: LlamaForCausalLM, "),
        ([f"--no-{k}" for k in ("mlp", "norm", "residual", "rope", "loss")], "changes nothing"),
    ],
)
def test_bad_options(arguments, message, llama, run_cli):
    assert message in run_cli(2, llama, *arguments).err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["LlamaForTokenClassification"]}, "is a LlamaForTokenClassification."),
        ({"model_type": "unheard_of"}, "cannot read the configuration"),
        ({"intermediate_size": 32}, "cannot load"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "is quantized"),
    ],
)
def test_a_model_that_cannot_be_checked(changes, message, tmp_path, run_cli):
    assert (
        message in run_cli(2, edit_config(checkpoints.save_llama(tmp_path), **changes), *ON_CPU).err
    )


def test_a_model_too_large_for_the_gpu_is_rejected_before_loading(tmp_path, run_cli):
    directory = edit_config(checkpoints.save_llama(tmp_path), intermediate_size=2**36)
    arguments = dataclasses.replace(main.parse_arguments([directory]), device=torch.device("cuda"))
    with (
        mock.patch.object(main, "parse_arguments", return_value=arguments),
        mock.patch.object(torch.cuda, "mem_get_info", return_value=(2**30, 2**36)),
    ):
        message = run_cli(2).err
    assert re.search("is too large: its 26,388,279,.* has 1.0 GiB free", message)


def test_a_missing_model(tmp_path, run_cli):
    assert "is not a directory with a config.json" in run_cli(2, tmp_path).err
    assert "(no such directory) from the Hugging Face Hub" in run_cli(2, tmp_path / "nowhere").err
    Path(checkpoints.save_llama(tmp_path), "model.safetensors").unlink()
    assert re.search("cannot load .*model.safetensors", run_cli(2, tmp_path).err)


@pytest.mark.parametrize("architectures", [["LLaMAForCausalLM"], ["MistralForCausalLM"], None])
def test_the_model_type_decides_if_the_architecture_is_not_its_own(
    architectures, tmp_path, run_cli
):
    directory = edit_config(checkpoints.save_llama(tmp_path), architectures=architectures)
    assert "LlamaForCausalLM: loss" in run_cli(0, directory, *ON_CPU).out


def test_code_takes_a_model_that_is_no_language_model(tmp_path, run_cli):
    directory = checkpoints.save_model(
        tmp_path, "vit", transformers.AutoModelForImageClassification
    )
    assert "def forward" in run_cli(0, directory, "--code").out
    assert "is a ViTForImageClassification." in run_cli(2, directory).err
    assert "def forward" in run_cli(0, edit_config(directory, architectures=None), "--code").out


@pytest.mark.parametrize("includes_base_model", [False, True])
def test_an_adapter_directory(includes_base_model, llama, tmp_path, run_cli):
    import peft

    if includes_base_model:
        checkpoints.save_llama(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path)
    output = run_cli(0, tmp_path, *ON_CPU).out
    assert "fused 4 × Linear: lora" in output
    assert "8 of 8 gradients are within tolerance" in output
    message = f"error: {tmp_path} is an adapter with its own rank, so it takes no --lora-rank"
    assert message in run_cli(2, tmp_path, "--lora-rank", "4").err
    assert "torchact.lora_linear" in run_cli(0, tmp_path, "--code").out


def test_an_adapter_of_another_type(llama, tmp_path, run_cli):
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    peft.get_peft_model(model, peft.IA3Config()).save_pretrained(tmp_path)
    assert "of type IA3, not LORA. Pass its base model" in run_cli(2, tmp_path).err


@DTYPES
@pytest.mark.filterwarnings("error:.*checkpointing_enable:FutureWarning")
def test_new_adapters_with_checkpointing(dtype, llama, run_cli, monkeypatch):
    options = *ON_CPU, "--dtype", dtype, "--lora-rank", "4", "--checkpointing"
    original, is_recomputed = torchact.lora.lora_linear_siblings, set()

    def run_siblings(*arguments, factor=1.0):
        is_recomputed.add(torch._C._current_graph_task_id() != -1)
        return [scale_gradient(y, factor) for y in original(*arguments)]

    monkeypatch.setattr(torchact.lora, "lora_linear_siblings", run_siblings)
    assert "28 of 28 gradients are within tolerance" in run_cli(0, llama, *options).out
    assert is_recomputed == {False, True}
    faulty = lambda *arguments: run_siblings(*arguments, factor=1.15)
    monkeypatch.setattr(torchact.lora, "lora_linear_siblings", faulty)
    run_cli(1, llama, *options)


@pytest.mark.parametrize(
    ("error_code", "allowed_files"),
    [("", []), ("GatedRepo", []), ("", ["config.json"])],
)
@pytest.mark.costly(2)
def test_http_403_is_reported(error_code, allowed_files, llama, tmp_path):
    """The Hub client reads its endpoint on import, so the command runs in a subprocess."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            body = Path(llama, name).read_bytes() if name in allowed_files else b""
            self.send_response(200 if body else 403)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", "1" * 40)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("X-Error-Code", error_code)
            self.send_header("X-Error-Message", "denied by policy")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not re.match("(?i)HF_|.*_proxy", k)}
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        environment["HF_HOME"] = str(tmp_path)
        environment["PYTHONPATH"] = get_python_path()
        result = subprocess.run(
            [sys.executable, "-m", "torchact.hf", "owner/model", *ON_CPU, "--random-tokens"],
            env=environment,
            capture_output=True,
            text=True,
        )
        server.shutdown()
    message = result.stderr.rpartition("\nerror: ")[2].partition("nanobind: leaked")[0]
    assert result.returncode == 2
    assert re.search("403 .*denied by policy", message), message
    assert "connect" not in message


def test_a_model_that_needs_more_than_tokens(tmp_path, run_cli):
    directory = checkpoints.save_model(tmp_path, "xmod", default_language=None)
    assert "Pass --random-tokens" in run_cli(2, directory, *ON_CPU).err
    message = run_cli(2, directory, *ON_CPU, "--random-tokens").err
    assert "even without the patch: Input language unknown" in message


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_batch_that_is_too_large(on_gpu, llama, run_cli):
    def run_out_of_memory(*_, **__):
        if on_gpu:
            raise torch.OutOfMemoryError
        torch.empty(2**50)

    with mock.patch.object(torch.nn.functional, "embedding", run_out_of_memory):
        assert "ran out of memory on 2 × 32 tokens" in run_cli(2, llama, *ON_CPU).err


REMOTE_CODE = """
import os
from transformers import LlamaConfig, LlamaForCausalLM

os.environ["REMOTE_CODE_RAN"] = "yes"

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_if_trusted(tmp_path, run_cli, monkeypatch):
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    directory = checkpoints.save_llama(tmp_path / "model")
    Path(directory, "own.py").write_text(REMOTE_CODE)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("REMOTE_CODE_RAN", "no")
    for model_type in ("llama", "own"):
        edit_config(directory, model_type=model_type, architectures=["OwnModel"], auto_map=classes)
        assert "pass --trust-remote-code" in run_cli(2, directory, *ON_CPU).err
    assert os.environ["REMOTE_CODE_RAN"] == "no"
    assert "OwnModel: loss" in run_cli(0, directory, *ON_CPU, "--trust-remote-code").out
    assert os.environ["REMOTE_CODE_RAN"] == "yes"


def test_the_printed_code_is_what_runs(llama, run_cli):
    text = run_cli(0, llama, "--no-lora", "--code", "LlamaMLP").out
    assert text.count("def forward") == 1
    names = {f"_torchact_{name}": value for name, value in vars(mlp_transform).items()}
    exec(text[text.index("def forward") :], names)
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    torchact.hf.patch(model)
    mlp, x = model.model.layers[0].mlp, torch.randn(2, 64)
    assert spies.fused_calls(names["forward"], mlp, x) == {"gated": 1}
    with torchact.portable():
        assert torch.equal(names["forward"](mlp, x), mlp(x))


@pytest.mark.parametrize(
    ("model_type", "parts"),
    [
        ("gpt2", ["_defer_head(", "linear_cross_entropy", "_call_branch(", "If its parent fuses"]),
        (
            "qwen3_moe",
            ["moe.feed_forward", "torchact.rms_norm", "_apply_rotary(", "_add_and_normalize("],
        ),
    ],
)
def test_the_code_of_a_whole_model_needs_no_weights(model_type, parts, tmp_path, run_cli):
    Path(checkpoints.save_model(tmp_path, model_type), "model.safetensors").unlink()
    text = run_cli(0, tmp_path, "--no-logits", "--code").out
    assert [part for part in parts if part not in text] == []


def test_the_module_exits_with_the_status(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["torchact.hf", str(tmp_path)])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module("torchact.hf", run_name="__main__")


@pytest.mark.cuda
@DTYPES
def test_on_a_gpu(dtype, tmp_path, run_cli):
    directory = checkpoints.save_llama(
        tmp_path, vocab_size=8192, hidden_size=256, intermediate_size=1024
    )
    with spies.spying() as spy:
        run_cli(0, directory, "--dtype", dtype, "--no-logits")
    assert spy["linear_cross_entropy"].call_count == 5 + 3 + 10  # to compare, warm up and time
    assert torchact.backend(spy["gated"].call_args.args[0]) == "triton"
    del spy  # the spies keep their arguments, which would count as memory

    output = run_cli(0, directory, "--dtype", dtype, "--no-logits").out
    times, peaks, transient = (
        [float(value.replace(",", "")) for value in row]
        for row in re.findall(r"([\d,.]+) (?:ms|MiB) +([\d,.]+) (?:ms|MiB)", output)
    )
    assert min(times) > 0
    assert 0 < transient[1] < 0.9 * transient[0]
    assert peaks[0] - transient[0] > 0
    with inject_fault(*FAULTS["another activation"]):
        assert "step time" not in run_cli(1, directory, "--dtype", dtype).out


@pytest.mark.cuda
def test_fp8_on_a_gpu(tmp_path, run_cli, monkeypatch):
    monkeypatch.setattr(fp8, "MIN_MODEL_WIDTH", 1024)
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with fp8")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    directory = checkpoints.save_llama(tmp_path, **sizes, initializer_range=0.02)
    output = run_cli(0, directory, "--fp8").out
    base_error, fp8_error = (float(e) for e in re.findall(r"all gradients +\S+ +(\S+)", output))
    assert fp8_error > 2 * base_error
    assert "step time" in output
    assert "needs --dtype bfloat16" in run_cli(2, directory, "--fp8", "--dtype", "float32").err


def test_an_unexpected_error_is_no_mismatch(llama, run_cli):
    with mock.patch.object(
        main.comparison, "compare_with_stock", side_effect=OSError("no C compiler")
    ):
        assert "OSError: no C compiler" in run_cli(2, llama, *ON_CPU).err
