"""The interface of a transform, and the record of what transforms have matched in one class."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.jit import ScriptModule
from transformers import PreTrainedModel

from torchact._core.runtime.modules import CodeSnapshot, get_package
from torchact.hf.analysis.source import Source, UnreadableError
from torchact.hf.rewrite.rewriter import Rewriter

type Roles = tuple[tuple[str, str], ...]
"""The name and the role of each child that has one. Pickles store the role strings."""


@dataclass(eq=False)
class Fusion:
    """What the transforms named in `switches` match in the class `stock`, given its `roles`."""

    stock: type[nn.Module]
    roles: Roles
    switches: frozenset[str]
    transforms: Sequence[Transform]
    stock_forward: CodeSnapshot
    fused_class: type[nn.Module]
    """The subclass of `stock` with `methods`, or `stock` itself if there are none."""
    methods: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """The methods that the patched class overrides."""
    kinds: set[str] = field(default_factory=set)
    """The names of the transforms that matched."""
    child_kinds: dict[str, str] = field(default_factory=dict)
    """For each child whose last operations `methods` fuse, the transform that does so."""
    matches: dict[str, Any] = field(default_factory=dict)
    """What each transform stores for its own guards and reasons, under its name."""
    role: str | None = None
    """The role that a patched module has in its parent."""
    listing: list[str | ast.FunctionDef] = field(default_factory=list)
    """Comments and rewritten functions that show a user what the patched class runs."""
    wrapper_kinds: set[str] = field(default_factory=set)
    """Those of `kinds` that run around `forward`, whatever the others have made of it."""
    is_rewritten: bool = False
    """Whether any of `methods` is an edited copy of a stock method."""
    unreadable_reason: str | None = None

    def parse_method(self, name: str = "forward") -> Source:
        """A new `Source` of the stock method `name`. Raises `UnreadableError`."""
        source = Source(inspect.getattr_static(self.stock, name))
        names = (node for node in ast.walk(source.tree) if isinstance(node, ast.Name))
        rebinds_self = any(n.id == "self" and isinstance(n.ctx, ast.Store) for n in names)
        if source.parameter_names[:1] != ["self"] or rebinds_self:
            raise UnreadableError("is not an ordinary method")
        return source

    def replace_forward(self, kind: str, forward: Callable[..., Any], listing: Any) -> None:
        """Run `forward` in place of stock's, unless it returns `NotImplemented` for a call."""
        self.methods["forward"] = forward
        self.kinds.add(kind)
        self.listing.append(listing)

    def has_class_name(self, pattern: Any) -> bool:
        """Whether the regular expression `pattern` occurs in the name of `stock` or of a base."""
        return any(pattern.search(base.__name__) for base in self.stock.__mro__)

    def describe_mismatch(self, expected: str) -> str:
        """The reason to report for a `forward` that was not recognized as `expected`."""
        return f"its forward {self.unreadable_reason or f'matches no known pattern of {expected}'}"


class Transform:
    """One kind of fusion. A subclass overrides the hooks of its scope; the others do nothing.

    Scope   Hooks                               What it changes
    method  match_statement, match_expression   chains of calls inside a module's methods
    module  match_class                         a module's whole `forward`
    layer   get_wrapper                         what runs around a `forward`, fused or not
    model   install, uninstall                  attributes of modules, without a new class
    """

    name: ClassVar[str]
    """Its keyword in `patch`, and its kind in a report. Pickles store it."""
    flag_help: ClassVar[str]
    """The help of the flag of `python -m torchact.hf` that changes the default of that keyword."""
    wrapper_attributes: ClassVar[Mapping[str, Any]] = {}
    """Further members of each class that `get_wrapper` has a wrapper for."""

    def is_enabled(self, options: Mapping[str, bool]) -> bool:
        """Whether the keywords of `patch` ask for it. Raises `ValueError` if they conflict."""
        return options.get(self.name, True)

    def select_modules(self, model: nn.Module) -> Iterable[nn.Module]:
        """The modules of `model` whose classes the method and module hooks are called for."""
        return filter(_is_layer, model.modules())

    def exclude_modules(self, model: nn.Module) -> Mapping[nn.Module, str]:
        """The modules of `model` that must be neither patched nor skipped, with the reasons."""
        return {}

    def get_role(self, child: Any) -> str | None:
        """The role by which matchers can recognize a call of `child`, an attribute of a module."""
        return None

    def match_statement(self, rewriter: Rewriter, block: list[ast.stmt], index: int) -> None:
        """Commit a chain to `rewriter` if one ends at the statement `block[index]`."""

    def match_expression(self, rewriter: Rewriter, node: ast.expr) -> None:
        """Commit a chain to `rewriter` if one ends at `node`."""

    def run_siblings(self, layers: Sequence[Any], x: Tensor) -> dict[int, Tensor]:
        """At call time, `layer(x)` for those of the sibling `layers` that it computes, by index."""
        return {}

    def match_class(self, fusion: Fusion) -> None:
        """Record in `fusion` what matches `fusion.stock`, usually with `replace_forward`."""

    def get_wrapper(self, stock: type[nn.Module]) -> Callable[..., Any] | None:
        """A function `(forward, module, *args, **kwargs)` to run in place of `forward`, or None."""
        return None

    def install(self, model: nn.Module) -> Iterable[tuple[nn.Module, str | None]]:
        """Change `model`. Yields (module, None) if changed, and (module, reason) if skipped."""
        return ()

    def uninstall(self, model: nn.Module) -> None:
        """Undo `install`, if that has run on `model`."""

    def get_skip_reason(self, module: nn.Module, fusion: Fusion) -> str | None:
        """Why `module` must keep its class, although this transform matches that class."""
        return None

    def explain_mismatch(self, module: nn.Module, fusion: Fusion) -> str | None:
        """Why this transform does not match `module`, if its names suggest that it would."""
        return None

    def get_replaced_layers(self, module: nn.Module) -> Iterable[nn.Module]:
        """The layers in a patched `module` whose code is replaced, and so needs no Hub kernel."""
        return ()


def _is_layer(module: nn.Module) -> bool:
    """Whether `module` has code of its own and is neither a whole model nor an embedding."""
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    is_builtin = get_package(forward) in ("torch", "torchact")
    # transformers looks models up by their class. Sums of embeddings are not residual sums.
    has_embedding = any(isinstance(child, nn.Embedding) for child in module.children())
    return not (is_builtin or has_embedding or isinstance(module, (PreTrainedModel, ScriptModule)))
