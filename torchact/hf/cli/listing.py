"""Formatting the code that patched modules run, for `--code`."""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence

from torch import nn

from torchact.hf.cli.console import CannotCheckError
from torchact.hf.fusing import Fused
from torchact.hf.report import Report

_LEGEND = "# Each `_torchact_NAME` is the function NAME in torchact.hf; see its docstring."


def format_code(model: nn.Module, report: Report, selected: Sequence[str]) -> str:
    """The code of each distinct class among the `selected` module or class names, or among all."""
    for name in selected:
        if name not in report.changed and name not in report.changed.values():
            classes = ", ".join(dict.fromkeys(report.changed.values())) or "none"
            raise CannotCheckError(
                f"{name} is not the name or the class of a patched module. "
                f"The patched classes are: {classes}."
            )
    sections: dict[tuple[type, tuple[str, ...]], str] = {}
    for name, class_name in report.changed.items():
        module, kinds = model.get_submodule(name), report.kinds[name]
        is_selected = not selected or name in selected or class_name in selected
        if not is_selected or (type(module), kinds) in sections:
            continue
        entries = [f"{class_name}{name and f', such as {name}'}: {', '.join(kinds)}"]
        if "loss" in kinds:
            function = "linear_cross_entropy" if "logits" in kinds else "cross_entropy"
            entries.append(f"Its loss_function calls torchact.{function}.")
        listing = module._fusion.listing if isinstance(module, Fused) else []
        sections[type(module), kinds] = "\n".join(map(_format_entry, [*entries, *listing]))
    has_functions = any("_torchact_" in section for section in sections.values())
    return "\n\n".join([*[_LEGEND] * has_functions, *sections.values()])


def _format_entry(entry: str | ast.FunctionDef) -> str:
    """A comment, or a function without its decorators, annotations and docstring."""
    if isinstance(entry, str):
        return f"# {entry}"
    function = copy.deepcopy(entry)
    function.decorator_list, function.returns = [], None
    function.body = function.body[ast.get_docstring(function) is not None :]
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(ast.fix_missing_locations(function))
