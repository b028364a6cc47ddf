"""`patch` and `unpatch`: applying the list of transforms to the modules of a model."""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Mapping, Sequence

from torch import nn

from torchact._core.runtime.recomputation import invalidate_checkpoints
from torchact.hf import hub_kernels
from torchact.hf.fusing import Fused, get_fusion, get_roles
from torchact.hf.report import Report
from torchact.hf.rewrite.transform import Fusion, Transform
from torchact.hf.transforms import TRANSFORMS
from torchact.hf.transforms.mlp import LAYER_NAME


def patch(
    model: nn.Module,
    *,
    recompute: bool = False,
    mlp: bool = True,
    norm: bool = True,
    residual: bool = True,
    rope: bool = True,
    experts: bool = True,
    loss: bool = True,
    logits: bool = True,
    fp8: bool = False,
    lora: bool = True,
    unpad: bool = False,
    cuda_graphs: bool = False,
) -> Report:
    """Make a `transformers` model run the fused kernels, in place, and return a `hf.Report`.

    The patch reads the code of the model's modules, fuses what it recognises, and leaves the rest
    alone. Parameters, their names and checkpoints do not change. Where no kernel can run, as on a
    CPU, the model runs its stock code, except inside `portable`. Patching again replaces the
    earlier patch. [The guide](transformers.md) has the details.

    Args:
        model: A `transformers` model, or any module that holds its parts.
        recompute: Use `act_linear` where the down projection is a plain linear layer, so that the
            activation's output is not saved for the backward pass. It needs `mlp`.
        mlp: Fuse the bias, activation, gating and dropout between the projections of an MLP.
        norm: Fuse hand-written norms, and let any norm join the sum before it or the rotary
            embedding after it.
        residual: Fuse residual sums with the bias and dropout before them.
        rope: Fuse rotary embedding.
        experts: Run the experts of a mixture as `moe.feed_forward`.
        loss: Run transformers' causal and masked language-model losses as `cross_entropy`.
        logits: If False, a model in training mode that is given labels runs its head and its loss
            as `linear_cross_entropy`. It then never stores the logits, and returns None for them.
            It needs `loss`.
        fp8: Run the large linear layers inside the transformer layers as `fp8_linear`. This changes
            the numbers. [Train in fp8](fp8.md) says which layers and calls count as large.
        lora: Run PEFT's plain LoRA layers as `lora_linear`, whether the adapters are added before
            or after the patch.
        unpad: In training mode and without a cache, run a language model's layers on the unmasked
            tokens alone. All shapes stay padded, but outputs at masked positions are unspecified.
        cuda_graphs: In training mode and without a cache, replay each layer's passes as CUDA
            graphs, so that a step does not wait for Python. They hold their memory until `unpatch`.
            [Their guide](padding-and-graphs.md) says where this and `unpad` fall back.

    Example:
        >>> import torchact, transformers
        >>> config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2)
        >>> model = transformers.GPT2LMHeadModel(config)
        >>> torchact.hf.patch(model, logits=False).kinds[""]
        ('logits', 'loss')
    """
    options = {name: value for name, value in locals().items() if name != "model"}
    for name, value in options.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    transforms = [transform for transform in TRANSFORMS if transform.is_enabled(options)]

    _remove_transforms(model)
    hub_kernels.disable_defaults(model, model.modules())
    kinds: dict[nn.Module, set[str]] = collections.defaultdict(set)
    reasons: dict[nn.Module, list[str]] = collections.defaultdict(list)
    for transform in transforms:
        for module, reason in transform.install(model):
            if reason:
                reasons[module].append(reason)
            else:
                kinds[module].add(transform.name)
    _replace_classes(model, transforms, kinds, reasons)

    report = Report()
    replaced_layers: list[nn.Module] = []
    for name, module in model.named_modules():
        if kinds[module]:
            report.changed[name] = type(module).__name__
            report.kinds[name] = tuple(sorted(kinds[module]))
        if reasons[module]:
            report.left[name] = "; ".join(reasons[module])
        report._classes[name] = type(module).__name__
        for transform in transforms:
            if transform.name in kinds[module]:
                replaced_layers += transform.get_replaced_layers(module)
    hub_kernels.disable_defaults(model, replaced_layers)
    return report


def _replace_classes(
    model: nn.Module,
    transforms: Sequence[Transform],
    kinds: Mapping[nn.Module, set[str]],
    reasons: Mapping[nn.Module, list[str]],
) -> None:
    """Give the modules that `transforms` match their fused classes; fill `kinds` and `reasons`."""
    excluded = {m: why for t in transforms for m, why in t.exclude_modules(model).items()}
    fusions: dict[nn.Module, Fusion] = {}
    skip_reasons: dict[nn.Module, str | None] = {}
    for (stock, switches), modules in _group_modules(model, transforms):
        match_class = functools.cache(functools.partial(get_fusion, stock, switches=switches))
        hidden = {name for m in modules for name, child in m.named_children() if child in excluded}
        for module in modules:
            roles = tuple(item for item in get_roles(module) if item[0] not in hidden)
            fusions[module] = match_class(roles)
            skip_reasons[module] = _get_skip_reason(module, fusions[module]) or excluded.get(module)
        patched = [m for m in modules if fusions[m].methods and not skip_reasons[m]]
        # All get one class, since tools such as FSDP's wrap policies find layers by their class.
        all_roles = {name: role for m in reversed(patched) for name, role in fusions[m].roles}
        for module in patched:
            module.__class__ = match_class(tuple(sorted(all_roles.items()))).fused_class

    for module, fusion in fusions.items():
        if skip_reasons[module] and not _get_class_skip_reason(module) and fusion.wrapper_kinds:
            module.__class__ = get_fusion(
                fusion.stock, (), frozenset(fusion.wrapper_kinds)
            ).fused_class
            kinds[module].update(fusion.wrapper_kinds)
        elif isinstance(module, Fused):
            kinds[module].update(fusion.kinds)
            for name, kind in fusion.child_kinds.items():
                if isinstance(child := getattr(module, name), Fused):
                    kinds[child].add(kind)
    for module, fusion in fusions.items():
        if not (kinds[module] or fusion.is_rewritten):  # at most a branch, which no parent uses
            module.__class__ = fusion.stock
        if reason := (fusion.kinds and skip_reasons[module]) or _explain_mismatch(module, fusion):
            reasons[module].insert(0, reason)


def _group_modules(
    model: nn.Module, transforms: Sequence[Transform]
) -> list[tuple[tuple[type[nn.Module], frozenset[str]], list[nn.Module]]]:
    """The modules by class and by the transforms that select them, children before parents."""
    switches = collections.defaultdict(set)
    for transform in transforms:
        for module in transform.select_modules(model):
            switches[module].add(transform.name)
    groups = collections.defaultdict(list)
    for module, names in switches.items():
        groups[type(module), frozenset(names)].append(module)
    return sorted(groups.items(), key=lambda group: max(map(_get_height, group[1])))


def _get_height(module: nn.Module) -> int:
    return 1 + max(map(_get_height, module.children()), default=0)


def _get_class_skip_reason(module: nn.Module) -> str | None:
    """Why `module` cannot get a subclass."""
    if "forward" in vars(module):
        return "its forward has been replaced"
    if _is_derived_by_torch(type(module)):
        return "PyTorch has changed its class; patch before wrappers such as fully_shard"
    return None


def _get_skip_reason(module: nn.Module, fusion: Fusion) -> str | None:
    """Why `module` must keep its methods, whatever `fusion` has matched in its class."""
    if reason := _get_class_skip_reason(module):
        return reason
    matched = (transform for transform in fusion.transforms if transform.name in fusion.kinds)
    return next(filter(None, (t.get_skip_reason(module, fusion) for t in matched)), None)


def _explain_mismatch(module: nn.Module, fusion: Fusion) -> str | None:
    """Why `module` lacks a fusion that its names suggest. Names never decide what is fused."""
    for transform in fusion.transforms:
        if reason := transform.explain_mismatch(module, fusion):
            return reason
    is_expected = fusion.unreadable_reason and fusion.has_class_name(LAYER_NAME)
    return fusion.describe_mismatch("a layer") if is_expected else None


def unpatch(model: nn.Module) -> None:
    """Undo `hf.patch`, in place. A model that is not patched stays as it is.

    Example:
        >>> import torchact, transformers
        >>> config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2)
        >>> model = transformers.GPT2LMHeadModel(config)
        >>> report = torchact.hf.patch(model, logits=False)
        >>> torchact.hf.unpatch(model)
        >>> type(model) is transformers.GPT2LMHeadModel
        True
    """
    _remove_transforms(model)
    hub_kernels.disable_defaults(model, ())


def _remove_transforms(model: nn.Module) -> None:
    """Restore each module of `model`, or none if the class of one cannot be restored."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    patched = {module: name for name, module in model.named_modules() if isinstance(module, Fused)}
    names = {type(module): name for module, name in reversed(patched.items())}
    stock_classes = {cls: _get_stock_class(cls, name) for cls, name in reversed(names.items())}
    invalidate_checkpoints(patched)
    for module in patched:
        module.__class__ = stock_classes[type(module)]
    for transform in TRANSFORMS:
        transform.uninstall(model)


def _get_stock_class(cls: type, name: str) -> type:
    """The class that the module `name`, of class `cls`, would have without the patch."""
    if not issubclass(cls, Fused):
        return cls
    if cls.__bases__[0] is Fused:
        return cls._fusion.stock
    if not _is_derived_by_torch(cls):
        raise ValueError(
            f"{name} has become a {cls.__name__} since it was patched; "
            "call unpatch before whatever changed its class"
        )
    bases = tuple(_get_stock_class(base, name) for base in cls.__bases__)
    return type(cls.__name__, bases, dict(vars(cls)))


def _is_derived_by_torch(cls: type) -> bool:
    """Whether PyTorch created `cls` at run time, for `fully_shard` or a parametrization."""
    module_name = cls.__module__
    return module_name.startswith("torch.") and cls.__name__ not in vars(sys.modules[module_name])
