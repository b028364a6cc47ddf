"""`patch_trainer`: patching the models of a trainer, with the options that it cannot notice."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from torchact._core.compat import hooks
from torchact._core.runtime.modules import get_package
from torchact.hf import trl_trainers
from torchact.hf.patching import patch, unpatch
from torchact.hf.report import Report
from torchact.hf.rewrite.wrapping import enable_in_evaluation
from torchact.hf.transforms import lm_head, loss

_OUTPUT_READERS = ("compute_loss", "training_step", *trl_trainers.OUTPUT_READERS)
"""The methods of a trainer that get the outputs of its model in a training step."""

_POLICY_KINDS = {"lora", "logits", "loss"}
"""The kinds of fusion that a policy may have while its reference lacks them."""


def patch_trainer(trainer: Any, **options: bool) -> Report:
    """Patch the model of `trainer` and its reference model, and return the model's `hf.Report`.

    `trainer` is a `Trainer` of transformers, or TRL's trainer for SFT, DPO, GRPO, KTO or RLOO.
    `options` are the keywords of `hf.patch`. `unpad=True` and `logits=False` are the defaults
    wherever the trainer cannot tell the difference. The printed report says why if they are not,
    and whose code runs the head. [The recipes](recipes.md#trainer) have complete programs.

    Reference log-probabilities that TRL has precomputed are computed again. Only `trainer` and its
    models are changed, and `hf.unpatch` restores each of those models.

    Example:
        >>> import tempfile, torchact, transformers
        >>> config = transformers.LlamaConfig(
        ...     hidden_size=64, intermediate_size=64, num_hidden_layers=1, vocab_size=64
        ... )
        >>> arguments = transformers.TrainingArguments(tempfile.gettempdir())
        >>> trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments)
        >>> torchact.hf.patch_trainer(trainer).kinds[""]
        ('logits', 'loss', 'unpad')
    """
    _check_trainer(trainer)
    patch(nn.Module(), **options)  # raises for bad options, before anything has changed
    trl_trainers.check_trainer(trainer)

    report, resolved = _patch_models(trainer, trainer.model, options)
    trl_trainers.recompute_reference_log_probs(trainer, resolved)
    _wrap_method(trainer, "prediction_step", _run_prediction_step)
    if trainer.model_init is not None:  # `train` then replaces the model
        _wrap_method(trainer, "call_model_init", _create_patched_model, options)
    return report


def _check_trainer(trainer: Any) -> None:
    from transformers import Trainer  # importing it takes a second

    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"trainer must be a transformers.Trainer, got {type(trainer).__name__}; "
            "for a model, call torchact.hf.patch"
        )
    if getattr(trainer.args, "use_liger_kernel", False):
        raise ValueError(
            "use_liger_kernel=True would replace the patched layers when training starts; "
            "set it to False"
        )


def _patch_models(
    trainer: Any, model: nn.Module, requested: Mapping[str, bool]
) -> tuple[Report, dict[str, bool]]:
    """Patch `model` and the reference of `trainer`. Returns the report and the options used."""
    base = _unwrap_adapters(model)
    has_trl_head = trl_trainers.has_chunked_head(base)
    reason = _get_output_reader(trainer, base)
    defaults = {"unpad": reason is None, "logits": not _can_omit_logits(trainer, base, requested)}
    options = defaults | dict(requested)
    if has_trl_head:  # it stores no logits, and never calls the model's loss
        options |= {"loss": False, "logits": True}

    report, notes = patch(model, **options), []
    if reason and "unpad" not in requested:
        notes.append(f"padding is kept, since {reason}; unpad=True overrides this")
    if isinstance(reference := getattr(trainer, "ref_model", None), nn.Module):
        unequal = _find_unequal_kinds(model, report, reference, patch(reference, **options))
        if refused := sorted(kind for kind in unequal if requested.get(kind)):
            unpatch(model)
            unpatch(reference)
            raise ValueError(
                f"{refused[0]}=True applies to only one of the model and its reference, so they "
                "would round differently; one of them is already sharded or has a replaced forward"
            )
        if unequal:
            options |= dict.fromkeys(unequal, False)
            options["recompute"] = options.get("recompute", False) and "mlp" not in unequal
            report, _ = patch(model, **options), patch(reference, **options)
            names = ", ".join(sorted(unequal))
            notes.append(f"off, since only one of the model and its reference can have it: {names}")
        notes.append("the reference model is patched with the same options")
    if options["unpad"] and trl_trainers.compares_models(trainer):
        # A reference runs in evaluation mode, and equal weights must give equal bits.
        for each in filter(None, (model, reference)):
            enable_in_evaluation(each)
    name = next(name for name, module in model.named_modules() if module is base)
    if has_trl_head and report.left.get(name) == "its forward has been replaced":
        del report.left[name]  # by TRL, as the note on the head says
    report._notes += [_describe_head(trainer, base, report), *notes]
    return report, options


def _unwrap_adapters(model: nn.Module) -> Any:
    """The model inside PEFT's wrapper, or `model` itself."""
    is_peft = get_package(type(model).forward) == "peft" and hasattr(model, "get_base_model")
    return model.get_base_model() if is_peft else model  # type: ignore[operator]


def _get_method_package(trainer: Any, name: str) -> str:
    return get_package(inspect.unwrap(getattr(trainer, name)))


def _has_external_loss(trainer: Any) -> bool:
    """Whether `trainer` withholds the labels from its model, and computes a loss from logits."""
    return callable(trainer.compute_loss_func) or trainer.label_smoother is not None


def _get_output_reader(trainer: Any, base: nn.Module) -> str | None:
    """What might read more of the outputs of `base` than its labelled positions, or None."""
    if not isinstance(base, PreTrainedModel):
        return f"{type(base).__name__}, which is no model of transformers, may read all positions"
    packages = ("transformers", "trl") if trl_trainers.has_chunked_head(base) else ("transformers",)
    for name in _OUTPUT_READERS:
        if hasattr(trainer, name) and _get_method_package(trainer, name) not in packages:
            return f"{type(trainer).__name__}.{name} may read all positions"
    if _has_external_loss(trainer):
        return "compute_loss_func or label smoothing may read all positions"
    if hooks.forward_hooks(base) or hooks.forward_hooks(trainer.model):
        return "a forward hook of the model may read all positions"
    if trainer.compute_metrics is not None and trl_trainers.compares_models(trainer):
        return "compute_metrics may read all positions"
    return None


def _can_omit_logits(trainer: Any, base: nn.Module, requested: Mapping[str, bool]) -> bool:
    """Whether only `trainer` gets the logits of a training step, and it reads the loss alone."""
    has_inner_head = any(map(loss.calls_loss_function, map(type, [*base.modules()][1:])))
    is_unread = _get_output_reader(trainer, base) is None and not has_inner_head
    return is_unread and requested.get("loss", True)


def _describe_head(trainer: Any, base: nn.Module, report: Report) -> str:
    """The line of `report` that says whose code runs the head of `base`."""
    kinds = {kind for each in report.kinds.values() for kind in each}
    if _has_external_loss(trainer):
        return "head: the model's own; the trainer computes the loss from its logits"
    if trl_trainers.has_chunked_head(base):
        return "head: TRL's chunked head, which stores no logits"
    if "logits" in kinds:
        return "head: torchact.linear_cross_entropy, which stores no logits"
    fused_loss = "; torchact.cross_entropy computes the model's loss" if "loss" in kinds else ""
    return f"head: the model's own{fused_loss}"


def _find_unequal_kinds(
    model: Any, report: Report, reference: Any, reference_report: Report
) -> set[str]:
    """The kinds of fusion that only one of two models with the same architecture has."""
    model_types = {
        getattr(getattr(m, "config", None), "model_type", "") for m in (model, reference)
    }
    first, second = (set().union(*r.kinds.values()) for r in (report, reference_report))
    return (first ^ second) - _POLICY_KINDS if len(model_types) == 1 else set()


def _wrap_method(trainer: Any, name: str, wrapper: Callable[..., Any], *arguments: Any) -> None:
    """Set `wrapper(method, trainer, *arguments, ...)` on `trainer`, in place of an earlier one."""
    method = getattr(trainer, name)
    if isinstance(method, functools.partial) and method.func is wrapper:
        method = method.args[0]
    setattr(trainer, name, functools.partial(wrapper, method, trainer, *arguments))


def _run_prediction_step(
    method: Any, trainer: Any, /, model: Any, inputs: Any, prediction_loss_only: bool,
    *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    """`prediction_step`, which asks a model without training logits for its loss alone."""
    if prediction_loss_only and lm_head.accepts_skip_logits(_unwrap_adapters(trainer.model)):
        inputs = {**inputs, lm_head.SKIP_LOGITS: True}
    return method(model, inputs, prediction_loss_only, *args, **kwargs)


def _create_patched_model(
    method: Any, trainer: Any, options: Mapping[str, bool], /, *args: Any, **kwargs: Any
) -> nn.Module:
    """`call_model_init`, whose new model is patched like the one that it replaces."""
    model: nn.Module = method(*args, **kwargs)
    _patch_models(trainer, model, options)
    return model
