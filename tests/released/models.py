"""Store patched models of this release: `python -m tests.released.models ARCHIVE`.

Each release stores all of them again, on the oldest supported versions, because the roles in a
pickle depend on the release that patched it. This module uses only the interface of release 0.1.0,
so it also runs as a script with any earlier release on the path.
"""

import argparse
import pickle
import zipfile
from pathlib import Path

import torch
import transformers

import torchact
import torchact.hf

WIDTH = 16
COMMON_CONFIG = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 4,
    "max_position_embeddings": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
BUILDERS = {
    "bert": lambda: transformers.BertModel(
        transformers.BertConfig(**COMMON_CONFIG, intermediate_size=24), add_pooling_layer=False
    ),
    "gpt2": lambda: transformers.GPT2Model(transformers.GPT2Config(**COMMON_CONFIG, n_inner=24)),
    "t5": lambda: transformers.T5Model(
        transformers.T5Config(
            vocab_size=4,
            d_model=WIDTH,
            d_kv=8,
            d_ff=24,
            num_layers=1,
            num_heads=2,
            feed_forward_proj="gated-gelu",
            use_cache=False,
        )
    ),
    "mixtral": lambda: transformers.MixtralModel(
        transformers.MixtralConfig(
            **COMMON_CONFIG, intermediate_size=24, num_key_value_heads=1, num_local_experts=3
        )
    ),
    # Its MLP has the role "biased branch", which none of the others has.
    "gpt_neox": lambda: transformers.GPTNeoXModel(
        transformers.GPTNeoXConfig(**COMMON_CONFIG, intermediate_size=24)
    ),
}


def run_model(model, inputs):
    """The last hidden state for `inputs["x"]`, and the gradients of x and of every parameter."""
    x = torch.tensor(inputs["x"], requires_grad=True)
    decoder_inputs = {"decoder_inputs_embeds": x.flip(1)} if model.config.is_encoder_decoder else {}
    with torchact.portable():  # or the model would run stock's operations on the CPU
        y = model(inputs_embeds=x, **decoder_inputs).last_hidden_state
        leaves = [x, *(parameter for _, parameter in sorted(model.named_parameters()))]
        dx, *gradients = torch.autograd.grad(
            y, leaves, torch.tensor(inputs["dy"]), materialize_grads=True
        )
    # One vector has one tolerance, which suits gradients that are 0 up to rounding (key biases).
    return [y, dx, torch.cat([gradient.flatten() for gradient in gradients])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "archive", help="such as tests/released/0.3.0-models-torch2.11.zip; it must not exist"
    )
    options = parser.parse_args()

    torch.manual_seed(0)
    inputs = {name: torch.randn(2, 3, WIDTH).numpy() for name in ("x", "dy")}
    release = Path(options.archive).name.partition("-")[0]
    versions = f"transformers{transformers.__version__.rpartition('.')[0]}-{release}"
    files, results = {}, {}
    for name, build_model in BUILDERS.items():
        model = build_model().eval()
        with torch.no_grad():
            for parameter in model.parameters():  # zero biases would hide mistakes
                parameter += 0.1 * torch.randn_like(parameter)
        torchact.hf.patch(model)
        path = f"patched_backbone/{versions}-{name}"
        files[path] = pickle.dumps(model)
        results[path] = [tensor.detach().numpy() for tensor in run_model(model, inputs)]

    files |= {"inputs": pickle.dumps(inputs), "results": pickle.dumps(results), "schemas": "{}"}
    with zipfile.ZipFile(options.archive, "x") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 9)


if __name__ == "__main__":
    main()
