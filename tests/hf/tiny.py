"""A tiny model of any type that transformers has, made by shrinking its default configuration."""

import contextlib
import copy
import inspect
import itertools
import re

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

BATCH, LENGTH, VOCABULARY, INNER = 2, 12, 64, 48
MOST_PARAMETERS = 50e6

_LAYERS = r"(num_(hidden_|decoder_|encoder_)?|n_|encoder_|decoder_)layers?|depth"
_HEADS = r"(num_|n_|(en|de)coder_)(attention_)?heads?"
_WIDTH = r"(hidden|embedding|projection)_size|d_model|n_embd|(embed_|emb_|word_embed_proj_)?dim"
_SIZES = {
    r".*(intermediate|ffn|ffn_hidden)_(size|dim)(_mlp)?|d_ff|dff|d_inner|n_inner|hidden_dim": INNER,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|num_(key_value|kv)_heads": 1,
    r"\w+_lora_rank|(mamba_)?chunk_size|mamba_chunk_size": 16,
    r"linear_num_(key_|value_)?heads": 2,
    r"max_source_positions": LENGTH,
    r"num_kv_shared_layers": 0,
}
_MISSING = {"num_key_value_heads": 1, "num_experts_per_tok": 2, "n_routed_experts": 4}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": "auto", "mamba_d_state": 8}
_EXCEPTIONS = {
    "bailing_hybrid": {"num_group": 1, "num_expert_group": 1},
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "bros": {"dim_bbox_sinusoid_emb_2d": 32, "dim_bbox_sinusoid_emb_1d": 4},
    "data2vec-vision": {"out_indices": [1]},
    "diffllama": {"num_key_value_heads": 2},
    "dory": {
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 1),
        "num_hidden_layers": 3,
        "initializer_range": 0.5,  # its learnt scales are divided by this
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "gemma3n_text": {"hidden_size": 64, "hidden_size_per_layer_input": 16, "laurel_rank": 8},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "jamba": {"attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "indexed_attention"],
        "index_layers": [1],
        "index_num_heads": 1,
        "kv_source_layers": [0, 1],
        "mlp_only_layers": [0],
    },
    "layoutlmv3": {"coordinate_size": 16, "shape_size": 32},
    "lilt": {"hidden_size": 192},
    "mamba2": {"hidden_size": 64, "num_heads": 2, "n_groups": 1},
    "ministral": {"head_dim": 128},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "phi4_multimodal_audio": {"depthwise_separable_out_channel": 128, "ext_pw_out_channel": 128},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 512},
    "rwkv": {"hidden_size": 32, "attention_hidden_size": 32},
    "xmod": {"default_language": "en_XX"},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "zamba2": {
        "num_hidden_layers": 2,
        "layers_block_type": ["linear_attention", "hybrid"],
        "hybrid_layer_ids": [1],
        "attention_hidden_size": 320,
        "mamba_headdim": 40,
        "mamba_d_state": 8,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(settings):
    """Two heads of the usual width, and a layer of each type."""

    def sizes(pattern):
        return [k for k, v in settings.items() if re.fullmatch(pattern, k) and type(v) is int]

    small = {
        name: _shrunk(value) if isinstance(value, dict) and name.endswith("config") else value
        for name, value in settings.items()
    }
    for name in sizes(_LAYERS):
        count = settings[name]
        lists = [k for k, v in settings.items() if isinstance(v, list) and len(v) == count > 3]
        kinds = [[str(settings[k][i]) for k in lists] for i in range(count)]
        kept = sorted({0, count - 1, *map(kinds.index, kinds)})[:4]
        small |= {name: len(kept), **{k: [settings[k][i] for i in kept] for k in lists}}
        if own := {int(i): v for i, v in (settings.get("per_layer_config") or {}).items()}:
            small["per_layer_config"] = {n: own[i] for n, i in enumerate(kept) if i in own}
    if heads := sizes(_HEADS):
        count = settings[heads[0]]
        small |= {name: -(-2 * settings[name] // count // 16) * 16 for name in sizes(_WIDTH)}
        small |= dict.fromkeys(heads, 2)
    for pattern, size in _SIZES.items():
        small |= dict.fromkeys(sizes(pattern), size)
    small |= {name: None for name in ("out_features", "out_indices") if name in settings}
    small |= {k: size for k, size in _MISSING.items() if settings.get(k, 0) is None}
    if heads and sizes("kv_lora_rank"):
        small["num_key_value_heads"] = 2
    is_staged = "depths" in settings or "hidden_sizes" in settings
    if sizes("image_size") and sizes("patch_size") and not is_staged:
        small["image_size"] = 2 * settings["patch_size"]
    small |= {name: min(settings[name], 2) for name in sizes(r"\w+_token_(id|index)")}
    return small | _EXCEPTIONS.get(settings.get("model_type"), {})


def configuration(model_type, **changes):
    default = AutoConfig.for_model(model_type)
    return type(default).from_dict(_shrunk(default.to_dict()) | changes)


def build(model_type, device="cpu", **changes):
    """In evaluation mode. It has a head if it can be a causal language model by itself."""
    config = configuration(model_type, **changes)
    has_head = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder
    auto = AutoModelForCausalLM if has_head or model_type == "trocr" else AutoModel
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"{model_type} still has {size} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if (parameter.ndim == 1 or name.endswith("_bias")) and parameter.is_floating_point():
                parameter += 0.2 * torch.randn_like(parameter)  # zeros and ones hide mistakes
    for module in model.modules():
        for name in ("limit", "swiglu_limit") if hasattr(module, "_apply_gate") else ():
            if hasattr(module, name):
                setattr(module, name, 0.3)  # and so does a clamp that is never reached
    return model.to(device).eval()


class Part(nn.Module):
    """A module of a model on the meta device, as a model of its own with random weights.

    It is for those that text alone does not reach, such as the layers of an image or audio tower.
    """

    def __init__(self, module):
        super().__init__()
        torch.manual_seed(0)
        self.module = copy.deepcopy(module).to_empty(device="cpu").float().eval()
        for tensor in (*self.parameters(), *self.buffers()):
            noise = torch.randn(tensor.shape)
            is_matrix = tensor.ndim > 1
            tensor.data.copy_(noise / tensor[0].numel() ** 0.5 if is_matrix else 1 + 0.2 * noise)

        _, *others = inspect.signature(module.forward).parameters.values()
        needed = [p.name for p in others if p.default is p.empty and p.kind != p.VAR_KEYWORD]
        widths = dict.fromkeys(p.shape[-1] for p in self.parameters() if p.ndim)
        for width, leading in itertools.product(widths, [(BATCH, LENGTH), (BATCH, 4, 4)]):
            self.x = torch.randn(*leading, width)
            self.others = {n: self.x.flip(1) if n.endswith("states") else None for n in needed}
            with contextlib.suppress(Exception):
                self()
                return
        raise ValueError(f"no input fits {type(module).__name__}")

    def forward(self):
        y = self.module(self.x, **self.others)
        return y if isinstance(y, tuple) else (y,)


def inputs(model):
    """Random inputs for the arguments that `model` cannot do without."""
    if isinstance(model, Part):
        return {}
    generator, config = torch.Generator().manual_seed(0), model.config
    takes = inspect.signature(model.forward).parameters
    first = next(iter(takes))

    def normal(*shape):
        return torch.randn(BATCH, *shape, generator=generator)

    tokens = torch.randint(3, VOCABULARY, (BATCH, LENGTH), generator=generator)
    given = {"input_ids": tokens} if "input_ids" in takes and first != "input_features" else {}
    if "decoder_input_ids" in takes:
        given["decoder_input_ids"] = tokens
    if first == "pixel_values" or (hasattr(model, "logit_scale") and "pixel_values" in takes):
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", 64)
        side = min(side, 224) if isinstance(side, int) else side[0]
        given["pixel_values"] = normal(getattr(vision, "num_channels", 3), side, side)
    if first == "input_features":
        given["input_features"] = normal(config.num_mel_bins, 2 * LENGTH)
    if first == "input_values":
        given["input_values"] = normal(4000)
    if first == "query_embeds":
        given["query_embeds"] = normal(LENGTH, config.hidden_size)
        given["encoder_hidden_states"] = normal(LENGTH, config.encoder_hidden_size)
    if config.model_type == "bros":
        given["bbox"] = normal(LENGTH, 4)
    if "use_cache" in takes:
        given["use_cache"] = False
    return {k: v.to(model.device) if torch.is_tensor(v) else v for k, v in given.items()}


def output(model, **options):
    torch.manual_seed(0)
    return model(**inputs(model), **options)[0]


def output_and_gradients(model):
    """The first output, and the gradient of each parameter for a random cotangent."""
    y = output(model)
    cotangent = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(y, parameters.values(), cotangent, allow_unused=True)
    return y.detach(), {n: g for n, g in zip(parameters, gradients, strict=True) if g is not None}


def sharpen(model):
    """Make the logits large enough for a cap to show."""
    if (weight := getattr(model.get_output_embeddings(), "weight", None)) is not None:
        weight.data *= 10 / weight.norm(dim=1).mean()
    return model


def labelled(model):
    """`inputs` with labels, of which the first few are ignored."""
    given = inputs(model)
    return given | {
        "labels": given["input_ids"].index_fill(1, torch.arange(3, device=model.device), -100)
    }


def loss_and_gradients(model, **options):
    """Only the model itself is put into training mode, so that its layers drop nothing."""
    model.training = True
    try:
        loss = model(**labelled(model) | options).loss
    finally:
        model.training = False
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(loss, parameters.values(), allow_unused=True)
    return loss.detach(), {
        n: g for n, g in zip(parameters, gradients, strict=True) if g is not None
    }


def assert_same_results(actual, expected, tolerance=2e-4):
    """Each gradient is held to its own size, unless it is only the rounding noise of the others."""
    (y, gradients), (expected_y, expected_gradients) = actual, expected
    torch.testing.assert_close(
        y, expected_y, rtol=0, atol=tolerance * expected_y.abs().max().item()
    )
    assert gradients.keys() == expected_gradients.keys()
    largest = {name: g.abs().max().item() for name, g in expected_gradients.items() if g.numel()}
    for name, size in largest.items():
        bound = tolerance * max(size, 1e-2 * max(largest.values()))
        error = (gradients[name] - expected_gradients[name]).abs().max().item()
        assert error <= bound, f"the gradient of {name} is off by {error:.1e} of {size:.1e}"


PADDINGS = {
    "right": [[1] * 12, [1] * 7 + [0] * 5],
    "left": [[0] * 2 + [1] * 10, [0] * 6 + [1] * 6],
    "interior": [[1, 1, 0, 0, 1, 1, 1, 0, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1, 0, 0, 0, 1, 1, 1]],
}


def make_deterministic(model):
    """Training mode, but only for the model and its stacks, so that nothing is dropped."""
    for module in model.modules():
        module.training = isinstance(module, PreTrainedModel)
        for name in ("dropout", "layerdrop", "embedding_dropout") if module.training else ():
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model


def compute_padded_results(model, padding, **options):
    """On a padded batch: the loss, pooled output and outputs of unmasked tokens, and gradients."""
    arguments, takes = inputs(model), inspect.signature(model.forward).parameters
    mask = torch.tensor(PADDINGS.get(padding, padding), device=model.device)
    if "labels" in takes:
        arguments["labels"] = arguments["input_ids"].masked_fill(mask == 0, -100)
    torch.manual_seed(0)
    outputs = model(**arguments, attention_mask=mask, **options)
    tokenwise = outputs["logits"] if "logits" in outputs else outputs[0]
    parts = [tokenwise[mask.bool()], outputs.get("loss"), outputs.get("pooler_output")]
    y = torch.cat([part.flatten().float() for part in parts if part is not None])
    cotangent = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    scalar = (y * cotangent).mean() + outputs.get("loss", 0)
    gradients = torch.autograd.grad(scalar, parameters.values(), materialize_grads=True)
    return y.detach(), dict(zip(parameters, gradients, strict=True))
