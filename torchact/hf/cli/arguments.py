"""Parsing the command line."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torchact.hf import patch
from torchact.hf.transforms import TRANSFORMS

_DESCRIPTION = """
Try torchact.hf.patch on a language model. This prints what the patch fuses, and compares the loss
and the gradients of the patched model with those of stock, which is the model without the patch. On
a GPU it also measures the time and the peak memory of a training step.
"""
_EPILOG = """
The exit status is 0 if the patched model matches stock, 1 if it does not, and 2 if the model could
not be checked.
"""
_PATCH_HELP = {transform.name: transform.flag_help for transform in TRANSFORMS}
_DEFAULTS = {"cuda": ("bfloat16", 8, 512), "cpu": ("float32", 2, 64)}
"""The default dtype, batch size and sequence length for each device type."""


@dataclass(frozen=True)
class Arguments:
    """The parsed command line, with defaults filled in. `--help` describes each field."""

    model: str
    trust_remote_code: bool
    patch_options: dict[str, bool]
    """The keyword arguments of `patch` that differ from their defaults."""
    code: list[str] | None
    """The module or class names after `--code`. An empty list selects all patched modules."""
    device: torch.device
    dtype: torch.dtype
    batch_size: int
    length: int
    random_tokens: bool
    lora_rank: int | None
    checkpointing: bool


def parse_arguments(argv: Sequence[str] | None) -> Arguments:
    """Parse `argv`, or `sys.argv` if it is None. Invalid arguments exit with status 2."""
    parser = argparse.ArgumentParser(
        prog="python -m torchact.hf",
        usage="%(prog)s MODEL [options]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        allow_abbrev=False,
    )
    parser.add_argument(
        "model", metavar="MODEL", help="the Hub name or the directory of a model or a LoRA adapter"
    )
    parser.add_argument(
        "--lora-rank",
        type=int,
        metavar="RANK",
        help="add adapters to all linear layers, and train only those",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the model's custom Python code"
    )
    parser.add_argument(
        "--code",
        nargs="*",
        metavar="NAME",
        help="check nothing and load no weights, but print the code that patched modules run: "
        "all of them, or those with these module or class names",
    )

    group = parser.add_argument_group("options of the patch")
    keywords = [p for p in inspect.signature(patch).parameters.values() if p.kind is p.KEYWORD_ONLY]
    for keyword in keywords:
        group.add_argument(
            f"--{'no-' * keyword.default}{keyword.name}".replace("_", "-"),
            dest=keyword.name,
            action="store_false" if keyword.default else "store_true",
            help=_PATCH_HELP[keyword.name],
        )

    group = parser.add_argument_group("options of the comparison")
    defaults = [
        f"default: {a} on a GPU, {b} on a CPU" for a, b in zip(*_DEFAULTS.values(), strict=True)
    ]
    group.add_argument("--device", choices=list(_DEFAULTS), help="default: cuda if there is one")
    group.add_argument("--dtype", choices=["bfloat16", "float32"], help=defaults[0])
    group.add_argument("--batch", type=int, help=f"sequences in a batch; {defaults[1]}")
    group.add_argument("--length", type=int, help=f"tokens in a sequence; {defaults[2]}")
    group.add_argument(
        "--random-tokens",
        action="store_true",
        default=None,
        help="use random tokens instead of text, for a model without a tokenizer",
    )
    group.add_argument(
        "--checkpointing", action="store_true", default=None, help="use gradient checkpointing"
    )

    args = parser.parse_args(argv)
    for name in ("device", "dtype", "batch", "length", "random_tokens", "checkpointing"):
        if args.code is not None and getattr(args, name) is not None:
            flag = name.replace("_", "-")
            parser.error(f"--code does not run the model, so it takes no --{flag}")
    for name, minimum in (("batch", 1), ("length", 2), ("lora_rank", 1)):
        if (value := getattr(args, name)) is not None and value < minimum:
            parser.error(f"--{name.replace('_', '-')} must be at least {minimum}, got {value}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch sees none")

    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    dtype, batch_size, length = _DEFAULTS[device]
    return Arguments(
        model=args.model,
        trust_remote_code=args.trust_remote_code,
        patch_options={
            k.name: not k.default for k in keywords if getattr(args, k.name) != k.default
        },
        code=args.code,
        device=torch.device(device),
        dtype=getattr(torch, args.dtype or dtype),
        batch_size=args.batch or batch_size,
        length=args.length or length,
        random_tokens=bool(args.random_tokens),
        lora_rank=args.lora_rank,
        checkpointing=bool(args.checkpointing),
    )
