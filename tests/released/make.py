"""Store what users of this release may have saved: `python -m tests.released.make ARCHIVE`.

It stores what no archive beside it has yet. Run it at the release on the oldest supported versions,
whose files the newer ones can read; then on the newest, for what those cannot write. An archive is
never made again, which would only compare the code with itself. Each release runs `models.py` too.
"""

import argparse
import inspect
import io
import json
import pickle
import zipfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import peft
import torch
import transformers
from flax import nnx, serialization

import jaxact
import torchact
from tests.released import uses
from tests.released.models import COMMON_CONFIG
from tests.released.uses import HIDDEN, KEY, WIDTH
from tests.support.frameworks import normal
from torchact.hf.transforms import fp8

SHAPES = {
    **dict.fromkeys(["x", "up", "dy"], (2, 3, WIDTH)),
    "bias": WIDTH,
    "weight": (WIDTH, WIDTH),
}
INPUTS = {name: normal(shape, seed=seed) for seed, (name, shape) in enumerate(SHAPES.items())}


def _saved(value, save=torch.save):
    buffer = io.BytesIO()
    save(value, buffer)
    return buffer.getvalue()


def _randomised(module):
    """Zero biases would hide mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return module


def _randomised_tree(tree):
    return jax.tree.map(lambda leaf: leaf + normal(leaf.shape, scale=0.3), tree)


def functions():
    for package, api in (("jax", jaxact), ("torch", torchact)):
        objects = {name: getattr(api, name) for name in api.__all__}
        objects = {name: value for name, value in objects.items() if not inspect.ismodule(value)}
        objects["Formula"] = uses.STAR
        for name, packed in [
            ("swiglu", "gate_first"),
            ("glu", "gate_last"),
            ("geglu", "interleaved"),
            ("linear", None),
        ]:
            objects[f"get_activation-{name}"] = api.get_activation(name, packed)
        objects["Activation-leaky_relu"] = api.Activation("leaky_relu", negative_slope=0.2)
        objects["Activation-gelu"] = api.Activation("gelu", approximate=True)
        for name, value in objects.items():
            yield f"function/{package}-{name}", pickle.dumps(value)


def torch_modules():
    nn = torchact.nn
    plain = ("ReLU", "SiLU", "Mish", "Softsign", "Sigmoid", "Tanh")
    modules = {
        **{name: getattr(nn, name)() for name in plain},
        "GELU": nn.GELU("tanh"),
        "GLU": nn.GLU(0),
        "LeakyReLU": nn.LeakyReLU(0.2),
        "Dropout": nn.Dropout(0.25, broadcast_dims=(-1,)),
        "Gated": nn.Gated("swiglu", "interleaved", limit=1.5, up_offset=1.0, p=0.25),
        **{name: _randomised(build()) for name, build in uses.TORCH_MODULES.items()},
    }
    for name, module in modules.items():
        yield f"torch_module/{name}", _saved(module)
        if name in uses.TORCH_MODULES:
            yield f"state_dict/{name}", _saved(module.state_dict())


def patched_models():
    grouped = {"intermediate_size": HIDDEN, "num_key_value_heads": 1}
    models = {
        "llama": lambda: transformers.LlamaModel(
            transformers.LlamaConfig(**COMMON_CONFIG, intermediate_size=HIDDEN)
        ),
        "gpt2": lambda: transformers.GPT2Model(
            transformers.GPT2Config(**COMMON_CONFIG, n_inner=HIDDEN)
        ),
        "bert": lambda: transformers.BertModel(
            transformers.BertConfig(**COMMON_CONFIG, intermediate_size=HIDDEN),
            add_pooling_layer=False,
        ),
        "qwen3": lambda: transformers.Qwen3Model(
            transformers.Qwen3Config(**COMMON_CONFIG, **grouped, head_dim=8)
        ),
        "mixtral": lambda: transformers.MixtralModel(
            transformers.MixtralConfig(**COMMON_CONFIG, **grouped, num_local_experts=3)
        ),
    }
    for name in ("llama", "llama-recompute", "gpt2-recompute", "bert", "qwen3", "mixtral"):
        model = _randomised(models[name.split("-")[0]]()).eval()
        assert torchact.hf.patch(model, recompute=name.endswith("recompute")).changed
        yield f"patched_model/{uses.TRANSFORMERS}-{name}", pickle.dumps(model)

    config = transformers.LlamaConfig(**COMMON_CONFIG, intermediate_size=HIDDEN)
    for name, options in {"loss": {}, "head": {"logits": False}, "fp8": {"fp8": True}}.items():
        model = _randomised(transformers.LlamaForCausalLM(config)).train()
        with mock.patch.multiple(fp8, MIN_MODEL_WIDTH=1, MIN_LAYER_WIDTH=1, MIN_WEIGHT_SIZE=1):
            assert not torchact.hf.patch(model, **options).left
        yield f"patched_causal_model/{uses.TRANSFORMERS}-{name}", pickle.dumps(model)


def fine_tuned_models():
    """Stored after a step, when the layers hold their trials' results and their graphs."""
    config = transformers.LlamaConfig(**COMMON_CONFIG, intermediate_size=HIDDEN)
    adapters = peft.LoraConfig(r=2, target_modules="all-linear")
    for name, options in {"lora": {}, "graphs": {"unpad": True, "cuda_graphs": True}}.items():
        model = peft.inject_adapter_in_model(adapters, transformers.LlamaForCausalLM(config))
        assert not torchact.hf.patch(_randomised(model).train(), logits=False, **options).left
        assert uses.run_padded_step(model, INPUTS)[1:] == ([int(bool(options))] * 2, True)
        yield f"fine_tuned_model/{uses.TRANSFORMERS}-{name}", pickle.dumps(model)


def flax_modules():
    for name, build in uses.LINEN_MODULES.items():
        module = build()
        variables = module.init(jax.random.key(0), INPUTS["x"], **uses.mode(module, True))
        variables = jax.tree.map(np.asarray, _randomised_tree(variables))
        if variables:
            yield f"linen_checkpoint/{name}", serialization.to_bytes(variables)
        # The default initializers are closures, which pickle refuses.
        fields = [
            field for field in ("kernel_init", "up_init", "down_init") if field in dir(module)
        ]
        module = module.clone(**dict.fromkeys(fields, jax.nn.initializers.ones))
        yield f"linen_module/{name}", pickle.dumps((module, variables))

    for name, build in uses.NNX_MODULES.items():
        module = build(nnx.Rngs(params=1, dropout=2))
        nnx.update(module, _randomised_tree(nnx.state(module, nnx.Param)))
        module(INPUTS["x"])  # advances its stream of keys
        state = jax.tree.map(
            lambda leaf: np.asarray(jax.random.key_data(leaf) if uses.is_key(leaf) else leaf),
            nnx.to_pure_dict(nnx.state(module)),
        )
        yield f"nnx_checkpoint/{name}", serialization.msgpack_serialize(state)
        yield f"nnx_module/{name}", pickle.dumps(module)


class _Program(torch.nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        self.layers = torch.nn.ModuleDict(children)

    def forward(self, x, up, bias, key, step):
        return self.function(x, up, bias, key, step, **self.layers)


def _vmapped(x, up, bias, key, step):
    def one(x, up, step):
        return torchact.bias_act_dropout(x, bias, "silu", 0.25, key=step, residual=up)

    return torch.vmap(one)(x, up, step + torch.arange(2))


def _losses(x, up, bias, key, step):
    labels, weight = (torch.arange(6).view(2, 3) + step) % 6, up.flatten(0, 1)
    total = torchact.linear_cross_entropy(x, weight, labels, bias[:6], z_loss=0.01)
    each = torchact.cross_entropy(x, labels, reduction="none", label_smoothing=0.1, softcap=3.0)
    return total + each + torchact.linear_log_probs(x, weight, labels, entropy=True).entropy


def _expert_layer(x, up, bias, key, step):
    moe, experts = torchact.moe, (torch.arange(12).view(2, 3, 2) + step) % 4
    matrices = up[0, :, :, None] * bias / 8
    y = moe.feed_forward(
        x, experts, up[..., :2], matrices, matrices.mT, activation="silu", p=0.25, key=key
    )
    return moe.matmul(y.flatten(0, 1), matrices, experts[0, :, 0] % 3)


def _fp8(x, up, bias, key, step):
    return torchact.fp8_linear(x, up.flatten(0, 1), bias[:6])


def _lora(x, up, bias, key, step):
    weight, lora_a, lora_b = up.flatten(0, 1), up[0, :2], up[1, :, :4].reshape(6, 2)
    return torchact.lora_linear(x, weight, lora_a, lora_b, bias[:6], scale=0.5, p=0.25, key=key)


def _separate_gate(x, up, bias, key, step):
    experts, matrices = (torch.arange(12).view(2, 3, 2) + step) % 3, up[0, :, :, None] * bias / 8
    return torchact.moe.feed_forward(
        x, experts, up[..., :2], matrices, matrices.mT, gate=matrices.cos(), activation="silu"
    )


def _several_labels(x, up, bias, key, step):
    labels, temperature = (torch.arange(12).view(2, 3, 2) + step) % 6, 1 + bias.square().mean()
    return torchact.linear_log_probs(x, up.flatten(0, 1), labels, temperature=temperature).log_probs


def _checked_labels(x, up, bias, key, step):
    labels = (torch.arange(6).view(2, 3) + step) % 6
    return torchact.linear_cross_entropy(x, up.flatten(0, 1), labels, bias[:6])


_LAYERS = {
    "losses": _losses,
    "expert-layer": _expert_layer,
    "fp8": _fp8,
    "lora": _lora,
    "separate-gate": _separate_gate,
    "several-labels": _several_labels,
    "checked-labels": _checked_labels,
}
"""Stored both as exported programs and as graphs."""


def programs():
    def tensor_key(x, up, bias, key, step):
        return torchact.bias_dropout_add(x, bias, up, 0.25, key=key)

    def pair(x, up, bias, key, step):
        options = {"limit": 1.5, "limit_after": True, "up_offset": 1.0, "p": 0.25, "key": key}
        return torchact.swiglu(x, up, beta=1.702, bias=(bias, 2 * bias), **options)

    def packed(x, up, bias, key, step):
        y = torchact.geglu(x, packed="gate_first", bias=bias)
        y = y + torchact.glu(up, packed="gate_last") + torchact.reglu(x, packed="interleaved")
        return y + torchact.bilinear(up.unflatten(-1, (2, -1)), packed="stacked")

    def norms(x, up, bias, key, step):
        y, h = torchact.add_layer_norm(x, up, bias, -bias, eps=1e-3, x_bias=bias, p=0.25, key=key)
        return y + torchact.rms_norm(h, bias, eps=1e-3, weight_offset=1.0)

    def rotary(x, up, bias, key, step):
        y = torchact.rms_norm_rope(x, bias, up.cos(), up.sin(), eps=1e-3, pairs="halves")
        return torchact.rope(y, bias[:8], bias[8:], pairs="interleaved", rotary_dim=8)

    def formulas(x, up, bias, key, step):
        y = torchact.bias_act_dropout(x, bias, uses.STAR, 0.25, key=key, params={"scale": bias})
        return torchact.gated(y, up, activation="xielu", params={"alpha_n": bias[:1], "beta": 0.25})

    def experts(x, up, bias, key, step):
        moe, weights, biases = torchact.moe, up[0, :, :2], bias * up[1]
        routes = moe.route((torch.arange(6).view(3, 2) + step) % 4, 3)
        scale = moe.sort(weights, routes)
        rows = torchact.bias_act_dropout(moe.dispatch(x[0], routes), bias, "gelu", row_scale=scale)
        rows = torchact.swiglu(rows, rows + 1, bias=(biases, None), group_sizes=routes.group_sizes)
        return moe.combine(rows, routes, weights, bias=biases)

    functions = {
        **{function.__name__: function for function in (norms, rotary, formulas, experts)},
        **_LAYERS,
        "run-gated": pair,
        "run-packed": packed,
        "integer-key": lambda x, up, bias, key, step: torchact.bias_act_dropout(
            x, bias, "gelu", 0.25, key=KEY, residual=up
        ),
        "tensor-key": tensor_key,
        "dynamic-batch": tensor_key,
        "gated": pair,
        "packed": packed,
        "broadcast_dims": lambda x, up, bias, key, step: torchact.bias_dropout_add(
            torchact.dropout(x, 0.5, key=key, broadcast_dims=(-1,)),
            *(bias, up, 0.25),
            key=KEY,
            broadcast_dims=(0,),
        ),
        "vmap": _vmapped,
    }
    if torch.__version__ >= "2.16":  # 2.11 cannot save a program with a uint32 tensor in it
        functions["fold_in"] = lambda x, up, bias, key, step: tensor_key(
            x, up, bias, torchact.fold_in(torchact.fold_in(key, step), 5), step
        )
        functions["fold_in-integer-key"] = lambda x, up, bias, key, step: tensor_key(
            x, up, bias, torchact.fold_in(KEY, step), step
        )
    modules = {name: _Program(function) for name, function in functions.items()}
    modules["MLP"] = _Program(
        lambda x, up, bias, key, step, mlp: mlp(x + up + bias, key=key),
        mlp=_randomised(torchact.nn.MLP(WIDTH, 8, "swiglu", 0.25)),
    )
    for name, module in modules.items():
        batch = {0: torch.export.Dim("batch")} if name == "dynamic-batch" else None
        arguments = tuple(tensor.detach() for tensor in uses.program_arguments(INPUTS))
        program = torch.export.export(
            module, arguments, dynamic_shapes=(batch, batch, None, None, None)
        )
        if name == "vmap":  # PyTorch cannot save the steps of a transform, only what they come to
            program = program.run_decompositions({})
        assert "torchact.run" in str(program.graph)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it has the paths of this machine
        yield f"program/{name}", _saved(program, torch.export.save)


def graphs():
    def activations(x, up, bias, key, step):
        y = torchact.gelu(x, approximate=True) + torchact.leaky_relu(up, bias)
        y = torchact.swiglu(y, up, limit=1.5, p=0.25, key=torchact.fold_in(key, step))
        return torchact.bias_act_dropout(y, bias, uses.STAR, 0.25, key=KEY, params={"scale": bias})

    def norms(x, up, bias, key, step):
        y, h = torchact.add_layer_norm(x, up, bias, -bias, eps=1e-3, x_bias=bias, p=0.25, key=key)
        return y + torchact.rms_norm(h, bias, eps=1e-3, weight_offset=1.0)

    def rotary(x, up, bias, key, step):
        y = torchact.rms_norm_rope(x, bias, up.cos(), up.sin(), eps=1e-3, pairs="halves")
        return torchact.rope(y, bias[:8], bias[8:], pairs="interleaved", rotary_dim=8)

    def projection(x, up, bias, key, step):
        return torchact.act_linear(x, bias[:, None] * bias, up, activation="silu", out_bias=bias)

    def experts(x, up, bias, key, step):
        moe, weights = torchact.moe, up[0, :, :2]
        routes = moe.route((torch.arange(6).view(3, 2) + step) % 4, 3)
        rows = moe.dispatch(x[0], routes)
        rows = torchact.bias_act_dropout(rows, bias, "gelu", row_scale=moe.sort(weights, routes))
        return moe.combine(rows, routes, weights)

    def layers(x, up, bias, key, step, mlp, norm):
        return mlp(norm(x + bias, residual=up)[0], key=key)

    modules = {f.__name__: _Program(f) for f in (activations, norms, rotary, projection, experts)}
    modules |= {name: _Program(function) for name, function in _LAYERS.items()}
    for name in ("modules", "hooked-modules"):
        mlp, norm = torchact.nn.MLP(WIDTH, 8, "swiglu", 0.25), torchact.nn.LayerNorm(WIDTH)
        modules[name] = _Program(layers, mlp=_randomised(mlp), norm=_randomised(norm))
    norm.register_forward_hook(lambda *arguments: None)  # so that it is traced, and is no leaf
    for name, module in modules.items():
        yield f"graph/{name}", pickle.dumps(torch.fx.symbolic_trace(module))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "archive", help="such as tests/released/0.2.0-torch2.11.zip; it must not exist"
    )
    options = parser.parse_args()
    archives = Path(__file__).parent.glob("*.zip")
    stored = {name for path in archives for name in zipfile.ZipFile(path).namelist()}

    torch.manual_seed(0)
    makers = (
        functions, torch_modules, patched_models, fine_tuned_models, flax_modules, programs, graphs,
    )  # fmt: skip
    files = {name: data for maker in makers for name, data in maker() if name not in stored}
    results = {name: uses.use(name, data, INPUTS) for name, data in files.items()}
    files["inputs"], files["results"] = pickle.dumps(INPUTS), pickle.dumps(results)
    files["schemas"] = json.dumps(uses.schemas(), indent=1)
    with zipfile.ZipFile(options.archive, "x") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 9)


if __name__ == "__main__":
    main()
