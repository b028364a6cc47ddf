import pytest
import torch
from transformers.modeling_layers import GradientCheckpointingLayer

import torchact
from tests.hf import tiny


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compile_layers(model, backend, **options):
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile(fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("family", ["qwen3", "bert", "gpt2"])
@pytest.mark.slow
@pytest.mark.costly(2)
def test_compiled_layers_match_stock(pt, family):
    model = tiny.build(family, pt.device)
    expected = tiny.output_and_gradients(model)
    torchact.hf.patch(model, recompute=family == "gpt2")
    compile_layers(model, "inductor" if pt.device == "cuda" else "aot_eager")
    tiny.assert_same_results(tiny.output_and_gradients(model), expected, 1e-3)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {}),
        ("phi3", {"resid_pdrop": 0.1}),
        ("gemma2", {}),
        ("bart", {}),
        ("lfm2", {}),
        ("apertus", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.costly(2)
def test_the_graph_of_a_layer_holds_the_fused_calls(family, changes):
    def backend(graph, inputs):
        counts.append(sum("torchact.run" in str(node.target) for node in graph.graph.nodes))
        return graph

    counts = []
    model = tiny.build(family, **changes).train()
    torchact.hf.patch(model)
    compile_layers(model, backend)
    tiny.output(model)
    assert (
        counts[0]
        == {"qwen3": 5, "phi3": 6, "gemma2": 7, "bart": 3, "lfm2": 5, "apertus": 5}[family]
    )


@pytest.mark.parametrize(("family", "dynamic"), [("bert", False), ("gpt2", False), ("bert", True)])
@pytest.mark.versions(2)
@pytest.mark.costly(2)
def test_compiled_layers_drop_and_round_as_eager_ones_do(family, dynamic):
    """On the CPU, where one seed gives both the same keys."""
    model = tiny.build(family).train()
    torchact.hf.patch(model)
    with torch.autocast("cpu", torch.bfloat16):
        expected = tiny.output(model)
        compile_layers(model, "eager", dynamic=dynamic)
        torch.testing.assert_close(tiny.output(model), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_each_class_has_its_own_budget_of_recompilations():
    layer = tiny.build("bert").bert.encoder.layer[0]
    torchact.hf.patch(layer)
    parts = layer.attention.output, layer.intermediate, layer.output
    first, second, third = (
        torch.compile(part, fullgraph=True, backend="eager", dynamic=False) for part in parts
    )
    with torch._dynamo.config.patch(recompile_limit=2):
        for training, length in ((True, 3), (False, 4)):
            layer.train(training)
            x = torch.randn(2, length, 128, requires_grad=True)
            y = third(second(first(x, x)), x)
    torchact.hf.unpatch(layer)
    torch.testing.assert_close(y, layer.output(layer.intermediate(parts[0](x, x)), x))


@pytest.mark.parametrize(
    ("family", "path", "method"),
    [
        ("bert", "bert.encoder.layer.0.output/dense", "forward"),
        ("bert", "bert.encoder.layer.0.output/dropout", "forward"),
        ("bert", "bert.encoder.layer.0.output/LayerNorm", "forward"),
        ("qwen3", "model.layers.0.mlp/act_fn", "forward"),
        ("apertus", "model.layers.0.mlp/act_fn", "_xielu_python"),
        ("gemma2", "model.norm/", "_norm"),
    ],
)
@pytest.mark.versions(2)
def test_a_method_that_is_set_on_a_module_after_compiling_is_called(family, path, method):
    def results(is_patched):
        model = tiny.build(family)
        if is_patched:
            torchact.hf.patch(model)
        parent, child = path.split("/")
        module = model.get_submodule(parent)
        x = torch.randn(2, 3, model.config.hidden_size)
        inputs = (torch.randn(2, 3, tiny.INNER), x) if family == "bert" else (x,)
        run = torch.compile(module, fullgraph=True, backend="eager") if is_patched else module
        before = run(*inputs)
        original = getattr(module.get_submodule(child), method)
        setattr(module.get_submodule(child), method, lambda h: original(h).cos())
        return before, run(*inputs)

    torch.testing.assert_close(results(True), results(False), rtol=1e-4, atol=1e-5)
