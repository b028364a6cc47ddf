"""What a user does with each kind of stored artefact: load it, and run both passes.

`make.py` records what these functions return at the release, and the tests repeat them. Each takes
the artefact's name, its bytes and the stored inputs, and returns a tree of arrays.
"""

import functools
import importlib.metadata
import io
import pickle
from unittest import mock

import jax
import numpy as np
import torch
from flax import nnx, serialization

import jaxact
import torchact
from tests.released import models
from tests.support import frameworks
from tests.support.fake_graphs import emulate_graphs
from torchact.hf.transforms import fp8

KEY = 2**40 + 7
WIDTH, HIDDEN = 16, 24
TRANSFORMERS = "transformers" + importlib.metadata.version("transformers").rpartition(".")[0]


@torchact.formula.activation
def STAR(x, scale=0.9, shift=-0.4):
    return scale * torchact.relu(x) ** 2 + torchact.formula.sin(x) * shift


def _gradients(y, leaves, inputs):
    """`y` and the gradient of each leaf."""
    dy = torch.from_numpy(np.resize(inputs["dy"], y.shape)).to(y)
    return [y, *torch.autograd.grad(y, leaves, dy)]


def _jax_gradients(function, arguments, inputs):
    @jax.jit
    def both_passes(*arguments):
        y, pull = jax.vjp(function, *arguments)
        return y, pull(np.resize(inputs["dy"], y.shape))

    return both_passes(*arguments)


def _leaves(inputs, names):
    return [torch.tensor(inputs[name], requires_grad=True) for name in names]


def _labels(x):
    return x.argmax(-1)


# The arrays that a function takes, and how it is called. Any other is an activation.
_DROP = {"p": 0.25, "key": KEY}
_TURN = {"pairs": "halves"}
_CALLS = {
    "add_layer_norm": ("x up bias", lambda f, x, r, w: f(x, r, w, -w, eps=1e-3, **_DROP)[0]),
    "add_rms_norm": ("x up bias", lambda f, x, r, w: f(x, r, w, eps=1e-3, **_DROP)[0]),
    "layer_norm": ("x bias", lambda f, x, w: f(x, w, -w, eps=1e-3)),
    "rms_norm": ("x bias", lambda f, x, w: f(x, w, eps=1e-3)),
    "rms_norm_rope": ("x bias up", lambda f, x, w, t: f(x, w, t, -t, eps=1e-3, **_TURN)),
    "rope": ("x up", lambda f, x, t: f(x, t, -t, **_TURN)),
    "act_linear": ("x weight", lambda f, x, w: f(x, w, activation="gelu", **_DROP)),
    "bias_act": ("x bias", lambda f, x, b: f(x, b, "mish")),
    "bias_act_dropout": ("x bias up", lambda f, x, b, r: f(x, b, "gelu", residual=r, **_DROP)),
    "bias_dropout": ("x bias", lambda f, x, b: f(x, b, **_DROP)),
    "bias_dropout_add": ("x bias up", lambda f, x, b, r: f(x, b, r, **_DROP)),
    "bias_gelu": ("x bias", lambda f, x, b: f(x, b)),
    "dropout": ("x", lambda f, x: f(x, **_DROP)),
    "cross_entropy": ("x", lambda f, x: f(x, _labels(x), label_smoothing=0.1)),
    "linear_cross_entropy": ("x weight", lambda f, x, w: f(x, w, _labels(x))),
    "linear_log_probs": ("x weight", lambda f, x, w: f(x, w, _labels(x)).log_probs),
    "fp8_linear": ("x weight bias", lambda f, x, w, b: f(x, w, b)),
    "fp8_dot_general": ("x weight", lambda f, x, w: f(x, w, (((2,), (0,)), ((), ())))),
    "lora_linear": ("x weight", lambda f, x, w: f(x, w, w.T / 4, -w, scale=0.5, **_DROP)),
    "gated": ("x up", lambda f, x, up: f(x, up, activation="silu", limit=1.5)),
    **dict.fromkeys(
        ["bilinear", "geglu", "glu", "reglu", "swiglu"], ("x up", lambda f, x, up: f(x, up))
    ),
}


def _path_inside(portable, api, x):
    with portable():
        return api.backend(x)


_WITHOUT_GRADIENTS = {
    "Activation": lambda f, api, x: api.bias_act(x, None, f("smelu", beta=0.5)),
    "LogProbs": lambda f, api, x: f(x, -x, None, _labels(x)),
    "backend": lambda f, api, x: f(x),
    "dropout_mask": lambda f, api, x: f((3, 11), 0.25, KEY),
    "fold_in": lambda f, api, x: f(KEY, 3),
    "get_activation": lambda f, api, x: f("gelu_new")(x),
    "is_gated": lambda f, api, x: [f("swiglu"), f("silu")],
    "portable": _path_inside,
}


def function(name, data, inputs):
    package, name = name.split("-", 1)
    framework, loaded = frameworks.create_framework(package, "cpu"), pickle.loads(data)
    with framework.device_context():
        if name in _WITHOUT_GRADIENTS:
            return _WITHOUT_GRADIENTS[name](loaded, framework.api, framework.array(inputs["x"]))
        names, call = _CALLS.get(name, ("x", lambda f, x: f(x)))
        if isinstance(loaded, framework.api.Activation) or name == "Formula":
            call = lambda activation, x: framework.api.bias_act(x, None, activation)
        arrays = [inputs[name] for name in names.split()]
        if package == "jax":
            return _jax_gradients(functools.partial(call, loaded), arrays, inputs)
        leaves = _leaves(inputs, names.split())
        return _gradients(call(loaded, *leaves), leaves, inputs)


def _run_module(module, inputs):
    (x,) = _leaves(inputs, ["x"])
    drops = isinstance(
        module,
        torchact.nn.Dropout | torchact.nn.Gated | torchact.nn.BiasActDropout | torchact.nn.MLP,
    )
    options = {"key": KEY} if drops else {}
    parameters = [parameter for _, parameter in sorted(module.named_parameters())]
    trained = _gradients(module(x, **options), [x, *parameters], inputs)
    return trained, module.eval()(x, **options)


def torch_module(name, data, inputs):
    return _run_module(torch.load(io.BytesIO(data), weights_only=False), inputs)


TORCH_MODULES = {
    "BiasActDropout": lambda: torchact.nn.BiasActDropout(WIDTH, "gelu", 0.25, broadcast_dims=[1]),
    "FusedDropoutBias": lambda: torchact.nn.FusedDropoutBias(0.25, WIDTH, "squared_relu"),
    "MLP": lambda: torchact.nn.MLP(WIDTH, HIDDEN, "gelu_new", 0.25, out_features=8),
    "gated-MLP": lambda: torchact.nn.MLP(WIDTH, HIDDEN, "swiglu", bias=False),
    "RMSNorm": lambda: torchact.nn.RMSNorm(WIDTH, 1e-3, weight_offset=1.0),
    "LayerNorm": lambda: torchact.nn.LayerNorm(WIDTH, 1e-3),
    "MoE": lambda: torchact.nn.MoE(WIDTH, HIDDEN, 3, 2),
    "PReLU": lambda: torchact.nn.PReLU(init=0.1),
    "XIELU": lambda: torchact.nn.XIELU(),
    "learnable-MLP": lambda: torchact.nn.MLP(
        WIDTH, HIDDEN, torchact.nn.Learnable(STAR, {"scale": 0.5}, HIDDEN), 0.25
    ),
}


def state_dict(name, data, inputs):
    module = TORCH_MODULES[name]()
    module.load_state_dict(torch.load(io.BytesIO(data)))
    return _run_module(module, inputs)


class _UnpicklerWithoutKernels(pickle.Unpickler):
    """Loads each object of the package `kernels` as a mock."""

    def find_class(self, module, name):
        if module.partition(".")[0] == "kernels":
            return lambda *arguments: mock.Mock(__setstate__=mock.Mock())
        return super().find_class(module, name)


def load_model(name, data):
    """Unpickle a patched model, whichever version of transformers stored it.

    Stock's own pickles do not all run on another version, so stock's state is converted: a module
    gets the attributes that only the installed version sets, and new `_kernel_funcs`, whose objects
    belong to one version of the package `kernels`. Classes, roles and weights stay as stored.
    """
    if name.startswith(f"{TRANSFORMERS}-"):
        return pickle.loads(data)
    model = _UnpicklerWithoutKernels(io.BytesIO(data)).load()
    if model.config._experts_implementation == "auto":  # the default of 5.27, which 5.17 refuses
        model.config._experts_implementation = None
    fresh_modules = dict(type(model)(model.config).named_modules())  # it has no LoRA adapters
    for path, module in model.named_modules():
        state = vars(module)
        state.pop("_kernel_funcs", None)
        state.update(vars(fresh_modules.get(path, module)) | state)
    return model


def patched_backbone(name, data, inputs):
    return models.run_model(load_model(name, data), inputs)


@torchact.portable()  # or the model would run stock's operations on the CPU
def patched_model(name, data, inputs):
    model = load_model(name, data)
    (x,) = _leaves(inputs, ["x"])
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = model(inputs_embeds=x).last_hidden_state
    # How many arrays of the MLP's width are kept shows that it is fused, and whether it recomputes.
    wide = {t.data_ptr() for t in kept if t.numel() == x.numel() // WIDTH * HIDDEN}
    biases = [p for name, p in sorted(model.named_parameters()) if name.endswith("dense.bias")]
    gradients = _gradients(y, [x, *biases], inputs)
    torchact.hf.unpatch(model)
    return gradients, len(wide), model(inputs_embeds=x).last_hidden_state


@torchact.portable()
@mock.patch.object(fp8, "MIN_TOKEN_COUNT", 1)
def patched_causal_model(name, data, inputs):
    """The loss with its gradient, and whether there are logits."""
    model, (x,) = load_model(name, data), _leaves(inputs, ["x"])
    outputs = model(inputs_embeds=x, labels=_labels(x) % 4)
    return _gradients(outputs.loss, [x], inputs), outputs.logits is None


@torchact.portable()
def run_padded_step(model, inputs):
    """The loss of a padded batch with its gradients, and the calls of each layer-level fusion."""
    (x,), mask = _leaves(inputs, ["x"]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    labels = (_labels(x) % 4).masked_fill(mask == 0, -100)
    with emulate_graphs(), torchact.hf.record_fusions() as record:
        loss = model(inputs_embeds=x, attention_mask=mask, labels=labels).loss
        counts = [record.counts[kind] for kind in ("unpad", "cuda_graphs")]
        trained = [p for _, p in sorted(model.named_parameters()) if p.requires_grad]
        return _gradients(loss, [x, *trained], inputs), counts, record.counts["lora"] > 0


def fine_tuned_model(name, data, inputs):
    return run_padded_step(load_model(name, data), inputs)


LINEN_MODULES = {
    "Dropout": lambda: jaxact.linen.Dropout(0.25, broadcast_dims=(0,)),
    "BiasActDropout": lambda: jaxact.linen.BiasActDropout(jaxact.Activation("swish", beta=2), 0.25),
    "MLP": lambda: jaxact.linen.MLP(HIDDEN, jaxact.gelu, 0.25, out_features=8),
    "gated-MLP": lambda: jaxact.linen.MLP(HIDDEN, "swiglu", use_bias=False),
    "RMSNorm": lambda: jaxact.linen.RMSNorm(1e-3, weight_offset=1.0),
    "LayerNorm": lambda: jaxact.linen.LayerNorm(1e-3),
    "MoE": lambda: jaxact.linen.MoE(HIDDEN, 3, 2),
    "XIELU-MLP": lambda: jaxact.linen.MLP(HIDDEN, jaxact.linen.XIELU(), 0.25),
    "learnable-MLP": lambda: jaxact.linen.MLP(
        HIDDEN, jaxact.linen.Learnable(STAR, {"scale": 0.5}, HIDDEN), 0.25
    ),
}


def mode(module, deterministic):
    """The keyword for dropout, if the module has any."""
    return {} if isinstance(module, jaxact.linen.MoE) else {"deterministic": deterministic}


def _run_linen(module, variables, inputs):
    def apply(variables, x):
        rngs = {"dropout": jax.random.key(5)}
        return module.apply(variables, x, **mode(module, False), rngs=rngs)

    return _jax_gradients(apply, (variables, inputs["x"]), inputs)


def linen_module(name, data, inputs):
    return _run_linen(*pickle.loads(data), inputs)


def linen_checkpoint(name, data, inputs):
    module = LINEN_MODULES[name]()
    target = jax.eval_shape(
        lambda: module.init(jax.random.key(0), inputs["x"], **mode(module, True))
    )
    return _run_linen(module, serialization.from_bytes(target, data), inputs)


NNX_MODULES = {
    "Dropout": lambda rngs: jaxact.nnx.Dropout(0.25, broadcast_dims=(0,), rngs=rngs),
    "BiasActDropout": lambda rngs: jaxact.nnx.BiasActDropout(WIDTH, "mish", 0.25, rngs=rngs),
    "MLP": lambda rngs: jaxact.nnx.MLP(WIDTH, HIDDEN, "gelu", 0.25, out_features=8, rngs=rngs),
    "gated-MLP": lambda rngs: jaxact.nnx.MLP(WIDTH, HIDDEN, "swiglu", use_bias=False, rngs=rngs),
    "RMSNorm": lambda rngs: jaxact.nnx.RMSNorm(WIDTH, weight_offset=1.0, rngs=rngs),
    "LayerNorm": lambda rngs: jaxact.nnx.LayerNorm(WIDTH, epsilon=1e-3, rngs=rngs),
    "MoE": lambda rngs: jaxact.nnx.MoE(WIDTH, HIDDEN, 3, 2, rngs=rngs),
    "XIELU-MLP": lambda rngs: jaxact.nnx.MLP(WIDTH, HIDDEN, jaxact.nnx.XIELU(), rngs=rngs),
    "learnable-MLP": lambda rngs: jaxact.nnx.MLP(
        WIDTH, HIDDEN, jaxact.nnx.Learnable(STAR, {"scale": 0.5}, HIDDEN), 0.25, rngs=rngs
    ),
}


def _run_nnx(module, inputs):
    """The mask comes from the module's own stream of keys."""
    graph, parameters, rest = nnx.split(module, nnx.Param, ...)
    apply = lambda parameters, x: nnx.merge(graph, parameters, rest, copy=True)(x)
    return _jax_gradients(apply, (parameters, inputs["x"]), inputs)


def nnx_module(name, data, inputs):
    return _run_nnx(pickle.loads(data), inputs)


def is_key(leaf):
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def nnx_checkpoint(name, data, inputs):
    graph, state = nnx.split(nnx.eval_shape(lambda: NNX_MODULES[name](nnx.Rngs(0))))
    restored = jax.tree.map(
        lambda like, stored: (
            jax.random.wrap_key_data(stored) if is_key(like) else jax.numpy.asarray(stored)
        ),
        nnx.to_pure_dict(state),
        serialization.msgpack_restore(data),
    )
    nnx.replace_by_pure_dict(state, restored)
    return _run_nnx(nnx.merge(graph, state), inputs)


def program_arguments(inputs, batch=2, step=3):
    """x, up, bias, key and step, as every exported program takes them."""
    x, up = (np.resize(inputs[name], (batch, *inputs[name].shape[1:])) for name in ("x", "up"))
    arrays = [torch.tensor(array, requires_grad=True) for array in (x, up, inputs["bias"])]
    return *arrays, torch.tensor([step, 99], dtype=torch.int32), torch.tensor(step)


def program(name, data, inputs):
    module = torch.export.load(io.BytesIO(data)).module()
    arguments = program_arguments(inputs, 5 if name == "dynamic-batch" else 2, step=11)
    y = module(*arguments)
    return _gradients(y, [*arguments[:3], *module.parameters()], inputs)


def graph(name, data, inputs):
    module, arguments = pickle.loads(data), program_arguments(inputs)
    y = module(*arguments)
    return _gradients(y, [*arguments[:3], *module.parameters()], inputs)


def operator_call(name, data, inputs, device="cpu"):
    operator = torch.ops.torchact.fold_in if name == "fold_in" else torch.ops.torchact.fused
    return operator(*torch.load(io.BytesIO(data), map_location=device).values())


USES = {
    use.__name__: use
    for use in (
        function, torch_module, state_dict, patched_backbone, patched_model, patched_causal_model,
        fine_tuned_model, linen_module, linen_checkpoint, nnx_module, nnx_checkpoint, program,
        graph, operator_call,
    )
}  # fmt: skip


def use(path, data, inputs, **options):
    """The results for the artefact "kind/name", as a list of NumPy arrays."""
    kind, name = path.split("/")
    with jax.default_device(jax.devices("cpu")[0]):
        results = USES[kind](name, data, inputs, **options)
    return [frameworks.to_numpy(leaf) for leaf in jax.tree.leaves(results)]


def schemas():
    """The schema of each `torchact::` operator, by name."""
    found = torch._C._jit_get_all_schemas()
    return {schema.name: str(schema) for schema in found if schema.name.startswith("torchact::")}
