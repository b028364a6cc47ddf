"""What `patch_trainer` knows about the trainers of TRL, including its private names.

TRL itself is never imported.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from shared_kernels import __version__
from torchact._core.runtime.modules import get_package
from torchact._core.runtime.state import state

OUTPUT_READERS = ("_compute_loss", "_get_per_token_logps_and_entropies", "compute_ref_log_probs")
"""The methods besides those of `Trainer` that get the outputs of a model."""

_COMPARING_TRAINERS = ("DPOTrainer", "GRPOTrainer", "KTOTrainer", "RLOOTrainer")
_TRAINERS = ("SFTTrainer", *_COMPARING_TRAINERS)
_REFERENCE_COLUMNS = {"ref_chosen_logps", "ref_rejected_logps", "ref_logps", "ref_KL_logps"}


def _get_trl_class_name(trainer: Any) -> str | None:
    """The name of the first class of TRL that `trainer` is an instance of."""
    classes = (cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl."))
    return next((cls.__name__ for cls in classes), None)


def compares_models(trainer: Any) -> bool:
    """Whether `trainer` compares its model's log-probabilities with those of a reference."""
    return _get_trl_class_name(trainer) in _COMPARING_TRAINERS


def has_chunked_head(model: nn.Module) -> bool:
    """Whether TRL has set its own `forward` on `model`, possibly under other wrappers."""
    forward = vars(model).get("forward")
    function = inspect.unwrap(forward, stop=lambda f: get_package(f) == "trl")  # type: ignore[arg-type]
    return get_package(function) == "trl"


def _has_precomputed(trainer: Any) -> bool:
    return bool(getattr(trainer.args, "precompute_ref_log_probs", False))


def check_trainer(trainer: Any) -> None:
    """Raise if `trainer` is one of TRL's, and patching it could leave a stock model to compare."""
    if (name := _get_trl_class_name(trainer)) is None:
        return
    if name not in _TRAINERS:
        raise TypeError(
            f"of TRL's trainers, patch_trainer takes {', '.join(_TRAINERS)}, got {name}; "
            "call torchact.hf.patch on each of its models, with the same options"
        )
    if not _has_precomputed(trainer):
        return
    has_adapters = hasattr(trainer.model, "peft_config")
    if not all(hasattr(trainer, n) for n in ("_precompute_ref_logps", "_precompute_model_hash")):
        reason = "this version of TRL has no known method for that"
    elif trainer.ref_model is None and trainer.is_fsdp_enabled:
        reason = "under FSDP the trainer has no reference model any more"
    elif trainer.ref_model is None and trainer.state.global_step and not has_adapters:
        reason = "training has changed the model that was the reference"
    else:
        return
    raise ValueError(
        "the reference log-probabilities were precomputed without the patch and must be computed "
        f"again, but {reason}; pass a ref_model, or set precompute_ref_log_probs=False"
    )


def recompute_reference_log_probs(trainer: Any, options: Mapping[str, bool]) -> None:
    """Replace those that `trainer` has precomputed, now that it is patched with `options`."""
    if not (compares_models(trainer) and _has_precomputed(trainer)):
        return
    args = trainer.args
    # TRL names its cache files by the weights alone, so it would load stock's values again.
    settings = __version__, sorted(options.items()), args.device.type, state.portable
    trainer._precompute_model_hash = f"{trainer._precompute_model_hash} {settings}"

    def recompute(dataset: Any, name: str, batch_size: int) -> Any:
        if isinstance(dataset, dict):
            return {key: recompute(each, key, batch_size) for key, each in dataset.items()}
        dataset = dataset.remove_columns(sorted(_REFERENCE_COLUMNS & {*dataset.column_names}))
        batch_size = args.precompute_ref_batch_size or batch_size
        return trainer._precompute_ref_logps(dataset, name, batch_size)

    if trainer.train_dataset is not None:
        train_batch_size = args.per_device_train_batch_size
        trainer.train_dataset = recompute(trainer.train_dataset, "train", train_batch_size)
    if trainer.eval_dataset is not None:
        eval_batch_size = args.per_device_eval_batch_size
        trainer.eval_dataset = recompute(trainer.eval_dataset, "eval", eval_batch_size)
