"""Count the models in the installed transformers that `torchact.hf.patch` fuses.

    python -m tools.hf_coverage            every causal language model, on the meta device
    python -m tools.hf_coverage --check    and a tiny one of each against stock, with gradients
    python -m tools.hf_coverage --all      every type of model, not only causal language models

With `--check`, the exit status is 1 if a patched model differs from stock, or if no tiny model
reaches a forward that is fused. It takes minutes, so `--resume FILE` keeps each result as it comes:
a later run does only the types that are missing there or that it names, and reports on them all.
"""

from __future__ import annotations

import argparse
import collections
import functools
import hashlib
import inspect
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configurations ask the hub for kernels

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

import torchact.hf
from tests.hf import spies, tiny

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
KINDS = ("mlp", "norm", "residual", "rope", "experts")
"""The kinds of fusion inside the layers of a model."""
LOSSES = {"loss": "cross_entropy", "logits": "linear_cross_entropy"}
"""The function that each of these kinds of fusion calls."""

type Result = dict[str, Any]
"""What `survey` and `check` found for one type of model."""


def fingerprint(module: nn.Module) -> str:
    methods = (getattr(type(module), name, None) for name in ("forward", "_apply_gate"))
    codes = [inspect.unwrap(method).__code__ for method in methods if method]
    return hashlib.sha256(repr([(c.co_code, c.co_names) for c in codes]).encode()).hexdigest()[:16]


def on_meta(model_type: str, config: Any) -> Any:
    auto = transformers.AutoModelForCausalLM if model_type in CAUSAL else transformers.AutoModel
    with torch.device("meta"):
        return auto.from_config(config)


def survey(model_type: str) -> Result:
    """Of the default configuration, or of a tiny one if transformers cannot build that."""
    try:
        model = on_meta(model_type, transformers.AutoConfig.for_model(model_type))
    except Exception:
        try:
            model = on_meta(model_type, tiny.configuration(model_type))
        except Exception as error:
            return {"unbuilt": repr(error)}
    report = torchact.hf.patch(model, logits=False)
    # Besides the model's own loss only the repeated layers count, and no pooler.
    in_layers = [kinds for name, kinds in report.kinds.items() if re.search(r"\.\d+\b", name)]
    return {
        "kinds": sorted(set(report.kinds.get("", ())).union(*in_layers)),
        "has_experts": any(re.search(r"\bexperts\b", n) for n, _ in model.named_parameters()),
        "forwards": {
            fingerprint(model.get_submodule(name)): kind
            for name, kind in report.changed.items()
            if "loss" not in report.kinds[name]
        },
    }


@torchact.portable()  # or a patched model would run stock's operations on the CPU
def compare(build: Callable[[], Any]) -> Result:
    """The fused forwards that ran in a model that matches stock.

    None do if stock does not run, or if a rounding error is enough to change its results.
    """
    try:
        model = build()
        before = tiny.output_and_gradients(model)
        next(model.parameters()).data.mul_(1 + 2**-22)
        expected = tiny.output_and_gradients(model)
        tiny.assert_same_results(before, expected)
    except Exception as error:
        return {"ran": [], "unrun": repr(error)}
    try:
        for recompute in (False, True):
            report = torchact.hf.patch(model, recompute=recompute)
            tiny.assert_same_results(tiny.output_and_gradients(model), expected)
    except Exception as error:
        return {"ran": [], "wrong": repr(error)}
    ran: set[str] = set()
    for name in report.changed:
        model.get_submodule(name).register_forward_hook(lambda m, *_: ran.add(fingerprint(m)))
    tiny.output(model)
    return {"ran": sorted(ran)}


@torchact.portable()
def check_loss(model_type: str, kinds: Collection[str]) -> Result:
    """The kinds, of "loss" and "logits", that ran in a tiny model and matched stock."""
    try:
        model = tiny.build(model_type)
        tiny.sharpen(model)
        expected = tiny.loss_and_gradients(model)
    except Exception:
        return {"losses": []}
    ran, only_loss = [], dict.fromkeys(KINDS, False)
    for kind in [kind for kind in LOSSES if kind in kinds]:
        try:
            torchact.hf.patch(model, logits=kind != "logits", **only_loss)
            with spies.spying() as called:
                tiny.assert_same_results(tiny.loss_and_gradients(model), expected)
        except Exception as error:
            return {"losses": ran, "wrong": f"{kind}: {error!r}"}
        ran += [kind] * called[LOSSES[kind]].called
    return {"losses": ran}


@torchact.portable()
def check_unpad(model_type: str) -> Result:
    """Whether a tiny model matches stock under each padding, and what of it ran unpadded."""
    try:
        model = tiny.make_deterministic(tiny.build(model_type))
        options = {"output_router_logits": True} if hasattr(model, "router_aux_loss_coef") else {}
        run = functools.partial(tiny.compute_padded_results, model, **options)
        expected = {padding: run(padding) for padding in tiny.PADDINGS}
        for parameter in model.parameters():
            parameter.data.mul_(1 + 2**-22 * torch.randn_like(parameter))
        for padding, results in expected.items():
            tiny.assert_same_results(run(padding), results)
    except Exception:
        return {"unpad": "not run"}
    torchact.hf.patch(model, unpad=True)
    try:
        with torchact.hf.record_fusions() as record:
            for padding, results in expected.items():
                tiny.assert_same_results(run(padding), results)
    except Exception as error:
        return {"unpad": "wrong", "wrong": f"unpad, {padding} padding: {error!r}"}
    reasons = sorted(reason for reason in record.fallbacks if reason.startswith("unpad"))
    extent = "none" if not record.counts["unpad"] else "in part" if reasons else "whole"
    return {"unpad": extent, "unpad_reasons": reasons}


def check(model_type: str, forwards: Collection[str]) -> Result:
    """Compare a tiny model, and then, each alone, modules with the `forwards` that it missed."""
    result = compare(lambda: tiny.build(model_type))
    if {*forwards} <= {*result["ran"]}:
        return result
    try:
        model = on_meta(model_type, tiny.configuration(model_type))
    except Exception:
        return result
    fused = {*torchact.hf.patch(model, loss=False).changed}
    keys = {name: fingerprint(model.get_submodule(name)) for name in fused}
    torchact.hf.unpatch(model)
    tried = set()
    for name, module in model.named_modules():  # parents first: some children fuse only in them
        if name not in fused or keys[name] in result["ran"] or type(module) in tried:
            continue
        tried.add(type(module))
        if sum(p.numel() for p in module.parameters()) < tiny.MOST_PARAMETERS:
            alone = compare(functools.partial(tiny.Part, module))
            result["ran"] += alone["ran"]
            if "wrong" in alone:
                result["wrong"] = f"{name}: {alone['wrong']}"
    return result


def print_counts(models: dict[str, Result]) -> None:
    for title, wanted in (("models", (0, 1)), ("without experts", (0,)), ("with experts", (1,))):
        kinds = [model["kinds"] for model in models.values() if model["has_experts"] in wanted]
        counts = collections.Counter(kind for found in kinds for kind in found)
        counts["either"] = sum("mlp" in found or "experts" in found for found in kinds)
        names = {kind: kind for kind in KINDS} | {"either": "mlp or experts"}
        shares = (
            f"{v} {counts[k]} ({counts[k] / max(len(kinds), 1):.0%})" for k, v in names.items()
        )
        print(f"{len(kinds)} {title}: {', '.join(shares)}")
    causal = [model for model_type, model in models.items() if model_type in CAUSAL]
    for kind in LOSSES if causal else ():
        fused, ran = (sum(kind in m.get(key, ()) for m in causal) for key in ("kinds", "losses"))
        print(f"{len(causal)} causal models: {kind} {fused} ({fused / len(causal):.0%})", end="")
        print(f", and checked against stock {ran} ({ran / len(causal):.0%})" if ran else "")
    print("neither:", *(t for t, m in models.items() if not {"mlp", "experts"} & {*m["kinds"]}))


def print_checks(models: dict[str, Result]) -> bool:
    """Returns whether all is well."""
    wrong, unrun = ([t for t in models if key in models[t]] for key in ("wrong", "unrun"))
    for model_type in wrong:
        print(f"{model_type} differs from stock: {models[model_type]['wrong']}")
    ran = {key for model in models.values() for key in model["ran"]}
    forwards = {k: f"{name} ({t})" for t, m in models.items() for k, name in m["forwards"].items()}
    missed = sorted(name for key, name in forwards.items() if key not in ran)
    print(f"{len(models) - len(unrun) - len(wrong)} tiny models match stock, {len(wrong)} differ")
    for title, selected in (("causal", {*models} & {*CAUSAL}), ("other", {*models} - {*CAUSAL})):
        extents = collections.Counter(models[t]["unpad"] for t in sorted(selected))
        print(f"{title} models unpadded:", ", ".join(f"{k} {n}" for k, n in extents.items()))
    print("no tiny model runs:", *unrun)
    print(f"{len(forwards) - len(missed)} of {len(forwards)} distinct fused forwards ran")
    print("did not run:", *missed)
    return not wrong and not missed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("types", nargs="*", help="only these model types")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--resume", type=Path, metavar="FILE")
    options = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")

    file = options.resume
    stored = json.loads(file.read_text()) if file and file.exists() else {}
    results: dict[str, Result] = stored.setdefault(transformers.__version__, {})
    for model_type in options.types:
        results.pop(model_type, None)
    every = {*CAUSAL, *(modeling_auto.MODEL_MAPPING_NAMES if options.all else ())}
    for model_type in sorted({*results, *(options.types or every)}):
        result = results[model_type] = results.get(model_type) or survey(model_type)
        if options.check and "kinds" in result and "ran" not in result:
            result |= check(model_type, result["forwards"])
            result |= check_loss(model_type, result["kinds"]) if "loss" in result["kinds"] else {}
        if options.check and "kinds" in result and "unpad" not in result:
            result |= check_unpad(model_type)
        if file:
            file.with_suffix(".part").write_text(json.dumps(stored))
            file.with_suffix(".part").replace(file)

    models = {t: result for t, result in sorted(results.items()) if "kinds" in result}
    print(f"transformers {transformers.__version__}")
    print_counts(models)
    print(
        "not counted, since they need a configuration or a package:",
        *sorted({*results} - {*models}),
    )
    return int(options.check and not print_checks(models))


if __name__ == "__main__":
    sys.exit(main())
