"""The tasks of each benchmark suite."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from benchmarks import (
    cpu,
    expert_layer,
    experts,
    formulas,
    fp8_layer,
    fp8_training,
    head,
    lora_layer,
    trainer,
)
from benchmarks.blocks import FlaxBlock, Recompute
from benchmarks.comparison import PROCESS_BYTES
from benchmarks.finetune import long_run
from benchmarks.finetune.tasks import select_tasks
from benchmarks.host import CHAIN_CALLS, BySize, Chain, NewLength
from benchmarks.models import EXPERT_STEP, MODELS
from benchmarks.norms import Norm
from benchmarks.operations import Operation
from benchmarks.rotary import Rotary
from benchmarks.steps import PATCH_OPTIONS, STEPS
from benchmarks.stock import TORCH

_BIAS_GELU_DROPOUT = {"activation": "gelu", "bias": True, "p": 0.1}
_FUSED = [
    {"activation": "gelu", "bias": True},
    _BIAS_GELU_DROPOUT,
    {"bias": True, "p": 0.1, "residual": True},
]
_COMMON = [*_FUSED, {"activation": "gelu"}, {"activation": "silu", "layout": "pair"}]
_LAYOUTS = ("pair", "gate_first", "gate_last", "interleaved", "stacked")
_GATES = [("silu", 11008), ("gelu_tanh", 14336)]
_CLAMPED = {"bias": True, "limit": 7.0, "p": 0.1}

_MODEL_WIDTHS = (128, 768, 1024, 2560, 4096, 5120, 8192, 16384)
_ADD = {"residual": True}
_DROPOUT_ADD = {"residual": True, "p": 0.1}
_NORMS = [("rms_norm", {}), ("layer_norm", {}), ("rms_norm", _ADD), ("layer_norm", _DROPOUT_ADD)]


@dataclasses.dataclass(frozen=True)
class TaskGroup:
    """Operations that share a process, whose start takes longer than their own preparation."""

    tasks: tuple[Operation, ...]

    @property
    def memory(self) -> int:
        return sum(task.memory - PROCESS_BYTES for task in self.tasks) + PROCESS_BYTES

    def prepare(self) -> Callable[[], list[dict[str, Any]]]:
        measures = [task.prepare() for task in self.tasks]
        return lambda: [measure() for measure in measures]


def _group_by_shapes(shapes: list[tuple[Any, ...]], options: dict[str, Any]) -> TaskGroup:
    return TaskGroup(tuple(Operation(*shape, **options) for shape in shapes))


def _norm_tasks() -> list[Norm]:
    """Every width at 96 MiB, where fixed costs matter most, and one at 512 MiB too."""
    tasks = [
        Norm(function, width, **stages, mebibytes=(96, 512) if width == 4096 else (96,))
        for width in _MODEL_WIDTHS
        for function, stages in _NORMS
    ]
    return [
        *tasks,
        Norm("rms_norm", 1024, **_DROPOUT_ADD),
        Norm("layer_norm", 4096, **_ADD),
        Norm("layer_norm", 768, **_DROPOUT_ADD, x_bias=True),
    ]


SUITES = {
    "steps": STEPS,
    "finetune": select_tasks(),
    "patch_options": PATCH_OPTIONS,
    "long_runs": long_run.TASKS,
    "trainer": trainer.TASKS,
    "lora_layers": lora_layer.TASKS,
    "models": MODELS,
    "expert_step": [EXPERT_STEP],
    "head": head.TASKS,
    "expert_layers": expert_layer.TASKS,
    "fp8_layers": fp8_layer.TASKS,
    "fp8_training": fp8_training.TASKS,
    "flax_block": [FlaxBlock(p, stored=False) for p in (0.1, 0.0)],
    "recompute": [Recompute("torchact", gated=False), Recompute("jaxact", gated=True)],
    "operations": [
        Operation(16384, 8192, **options)
        for options in [*_FUSED, *({"activation": name} for name in TORCH.activations if name)]
    ],
    "gated": [
        Operation(8192, width, activation=activation, layout=layout, **options)
        for options, gates in (({}, _GATES), (_CLAMPED, _GATES[::-1]))
        for layout, (activation, width) in zip(_LAYOUTS, itertools.cycle(gates))
    ],
    "shapes": [
        *(_group_by_shapes([(65536, 768), (4096, 14336)], options) for options in _COMMON),
        _group_by_shapes([(16384, 3072, "float16"), (8192, 3072, "float32")], _BIAS_GELU_DROPOUT),
        _group_by_shapes([(393216, 128)], _BIAS_GELU_DROPOUT),
    ],
    "norms": _norm_tasks(),
    "rotary": [
        Rotary(function, head, layout, (6, 16) if head == 128 else (6,))
        for function, head, layout in itertools.product(
            ("rope", "rms_norm_rope"), (64, 128, 256), ("transposed", "packed")
        )
    ],
    "experts": experts.STEPS,
    "formulas": formulas.TASKS,
    "awkward": [
        Operation(16384, 4099, **_BIAS_GELU_DROPOUT),
        *(Operation(16384, w, strided=True, **_BIAS_GELU_DROPOUT) for w in (4096, 4099)),
        *(Norm(f, w, **stages) for f, stages in _NORMS[::3] for w in (4099, 32768, 65536)),
    ],
    "small": [_group_by_shapes([(1, 14336), (256, 3072)], options) for options in _COMMON[1:]],
    "host": [*map(Chain, CHAIN_CALLS), BySize(), NewLength()],
    "cpu": cpu.TASKS,
}
"""The suites that run by default and appear in the report."""

GRID = [
    Operation(rows, width, **options)
    for options in _COMMON
    for rows in (1, 256, 4096, 16384, 65536)
    for width in (128, 768, 3072, 4096, 4099, 11008, 14336)
]
"""For tuning: every common operation on every shape."""
